/*
 * Writes that share a block run one after another, in order of arrival. That makes it safe to resend a
 * write and to rewrite part of a block. It also keeps a write from a client's dead connection ahead of
 * whatever that client sends on another.
 *
 * A queue orders its own writes here. Between queues, the group's table of ranges does that.
 */
#include "volume/internal.h"

/* No earlier write of its own queue is in its way. */
static inline void begin_unless_blocked(struct volume_request *request)
{
	struct volume *volume = request->volume;
	if (likely(!request->claim.was_blocked) ||
	    !range_is_blocked(&volume->member->group->ranges, &request->claim)) {
		journal_reserve(request);
		return;
	}
	if (request->state != ISERD_AWAITS_OVERLAP)
		request_set_state(request, ISERD_AWAITS_OVERLAP);
	list_append(&volume->blocked, &request->in_blocked);
}

void writers_recheck(struct volume *volume)
{
	struct list blocked;
	list_init(&blocked);
	list_move_all(&blocked, &volume->blocked);
	for (struct volume_request *request;
	     (request = list_pop(&blocked, struct volume_request, in_blocked));)
		begin_unless_blocked(request);
}

void volume_claim(struct volume_queue *queue, struct volume_request *request)
{
	const struct volume *volume = queue->volume;
	const struct block_request *block = &request->block;
	uint64_t size = volume->args.block_size;
	/* Any other is refused, or has nothing to do. A claim covers whole blocks. */
	if (block->length && range_fits(block->offset, block->length, volume->args.size))
		range_claim(&volume->member->group->ranges, &request->claim, volume->member->index,
			    align_down(block->offset, size), align_up(block->offset + block->length, size));
}

void volume_unclaim(struct volume_queue *queue, struct volume_request *request)
{
	struct group_member *member = queue->volume->member;
	uint32_t waiters =
		request->claim.is_held ? range_release(&member->group->ranges, &request->claim) : 0;
	if (unlikely(waiters))
		group_tell(member, waiters, NEWS_RANGES);
}

static void admit(struct volume_request *request)
{
	struct volume *volume = request->volume;
	INVARIANT(!request->blockers && !request->blocked);
	list_for_each(earlier, &volume->writers, struct volume_request, in_writers) {
		if (unlikely(request_overlaps(request, earlier->start, earlier->end))) {
			earlier->blocked++;
			request->blockers++;
		}
	}
	list_append(&volume->writers, &request->in_writers);
	volume->writer_count++;
	if (request->blockers)
		request_set_state(request, ISERD_AWAITS_OVERLAP);
	else
		begin_unless_blocked(request);
}

void writers_join(struct volume_request *request)
{
	struct volume *volume = request->volume;
	uint64_t most = VOLUME_WRITERS + CLIENT_WRITERS * request->queue->stats.clients;
	if (unlikely(volume->member) && !request->claim.is_held)
		volume_claim(request->queue, request);
	if (likely(volume->writer_count < most && list_is_empty(&volume->unadmitted)))
		admit(request);
	else
		request_set_state(request, ISERD_AWAITS_ADMISSION);
}

/* Beginning a request never ends one, so the list stays whole during the walk. */
void writers_leave(struct volume_request *request)
{
	struct volume *volume = request->volume;
	for (struct volume_request *later = request; request->blocked;) {
		later = list_next(&volume->writers, later, struct volume_request, in_writers);
		if (!request_overlaps(request, later->start, later->end))
			continue;
		INVARIANT(later->state == ISERD_AWAITS_OVERLAP && later->blockers > 0);
		request->blocked--;
		if (--later->blockers == 0)
			begin_unless_blocked(later);
	}
	list_remove(&request->in_writers);
	volume->writer_count--;
	if (unlikely(volume->member)) {
		atomic_store_explicit(&volume->member->writes_done, volume->writes_done,
				      memory_order_release);
		volume_unclaim(request->queue, request);
	}
	if (!list_is_empty(&volume->unadmitted))
		admit(list_first(&volume->unadmitted, struct volume_request, node));
}
