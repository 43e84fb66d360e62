/*
 * The in-doubt writes of all queues of an export. A write is entered here before it gives up its claim, so
 * the next write to its blocks finds it, on whichever queue. in_doubt.c keeps each queue's own.
 */
#include <stdlib.h>

#include "volume/internal.h"

/* With the group's lock. Drops the writes that have expired, and those that this queue sent on this link. */
static void prune(struct volume_group *group, uint64_t now, uint32_t queue, uint64_t link)
{
	uint64_t until = group->all_in_doubt_until;
	for (uint32_t index = group->doubt_count; index--;) {
		struct shared_doubt *write = &group->doubts[index];
		if (write->expiry <= now || (write->queue == queue && write->link == link))
			*write = group->doubts[--group->doubt_count];
		else
			until = max64(until, write->expiry);
	}
	group->doubts_until = until;
}

void shared_doubts_add(const struct volume *volume, const struct block_command *command, uint64_t expiry)
{
	if (!volume->member)
		return;
	struct volume_group *group = volume->member->group;
	pthread_mutex_lock(&group->lock);
	if (group->doubt_count == group->doubt_room)
		prune(group, volume->queue.reactor->now, ISERD_MAX_QUEUES, 0);
	if (command && group->doubt_count == group->doubt_room) {
		uint32_t room = group->doubt_room + ISERD_LINK_DEPTH;
		struct shared_doubt *larger = reallocarray(group->doubts, room, sizeof *larger);
		group->doubts = larger ? larger : group->doubts;
		group->doubt_room = larger ? room : group->doubt_room;
	}
	if (command && group->doubt_count < group->doubt_room)
		group->doubts[group->doubt_count++] =
			(struct shared_doubt){{command->offset, command->offset + command->length},
					      expiry,
					      command->link,
					      volume->member->index};
	else
		group->all_in_doubt_until = max64(group->all_in_doubt_until, expiry);
	raise_to(&group->doubts_until, expiry);
	pthread_mutex_unlock(&group->lock);
}

uint64_t shared_doubts_expiry(const struct volume_request *request)
{
	struct volume_group *group = request->volume->member->group;
	if (likely(group->doubts_until <= request->queue->reactor->now))
		return 0;
	pthread_mutex_lock(&group->lock);
	uint64_t expiry = group->all_in_doubt_until;
	for (uint32_t index = 0; index < group->doubt_count; index++) {
		const struct shared_doubt *write = &group->doubts[index];
		if (request_overlaps(request, write->range.start, write->range.end))
			expiry = max64(expiry, write->expiry);
	}
	pthread_mutex_unlock(&group->lock);
	return expiry;
}

void shared_doubts_fenced(const struct volume *volume, uint64_t link)
{
	struct volume_group *group = volume->member->group;
	pthread_mutex_lock(&group->lock);
	prune(group, volume->queue.reactor->now, volume->member->index, link);
	pthread_mutex_unlock(&group->lock);
	group_tell(volume->member, ALL_QUEUES, NEWS_OBSTACLES);
}
