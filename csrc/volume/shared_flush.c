/*
 * One SYNCHRONIZE CACHE covers the writes of every queue, but its success does not show that they are safe.
 * The target reports a lost write to the session that sent it. And another queue's flush may have taken the
 * store's only error, with an answer that its reactor has not read yet.
 *
 * So a flush that has succeeded polls each other queue that has written or is flushing. That queue sends TEST
 * UNIT READY, whose answer brings a deferred error and follows all earlier answers. Flushes share a poll if
 * it is sent after they have all succeeded.
 */
#include "volume/internal.h"

/* It grows with each write that the queue's sessions may have carried. */
static uint64_t writes_of(const struct group_member *member)
{
	return member->writes_done + member->writes_carried;
}

static uint32_t queues_to_poll(const struct piece *flush)
{
	const struct group_member *own = flush->request->volume->member;
	struct volume_group *group = own->group;
	/* A write's own flush answers only for that write, which went on this queue. */
	bool covers_all = flush->request->block.op == BLOCK_FLUSH;
	uint32_t queues = 0;
	for (struct group_member *other = group->members; other < group->members + group->size; other++)
		if (other != own &&
		    (other->flushes || (covers_all && writes_of(other) != other->writes_polled)))
			queues |= 1U << other->index;
	return queues;
}

bool shared_flush_waits(struct piece *flush)
{
	struct volume *volume = flush->request->volume;
	if (!volume->member || flush->poll)
		return false;
	flush->polled = queues_to_poll(flush);
	if (!flush->polled)
		return false;
	flush->poll = ++volume->member->group->polls;
	list_append(&volume->queue.polling, &flush->in_route);
	group_tell(volume->member, flush->polled, NEWS_POLL);
	/* A queue that has left the group meanwhile tells nobody. */
	volume_kick(volume);
	return true;
}

static bool is_answered(const struct piece *flush)
{
	struct volume_group *group = flush->request->volume->member->group;
	for (uint32_t left = flush->polled; left; left &= left - 1)
		if (group->members[__builtin_ctz(left)].poll_answered < flush->poll)
			return false;
	return true;
}

void shared_flush_resume(struct volume_queue *queue)
{
	static const struct block_result done = {.outcome = BLOCK_DONE};
	list_for_each_safe(flush, &queue->polling, struct piece, in_route)
		if (is_answered(flush))
			flush->command.done(&flush->command, &done);
}

static void answer(struct volume_queue *queue)
{
	raise_to(&queue->volume->member->poll_answered, queue->poll.number);
	group_tell(queue->volume->member, ALL_QUEUES, NEWS_OBSTACLES);
}

static void on_tested(struct block_command *command, const struct block_result *result)
{
	struct volume_queue *queue = container_of(command, struct volume_queue, poll.command);
	/* Otherwise the next flush polls again. */
	if (result->outcome == BLOCK_DONE)
		queue->volume->member->writes_polled = queue->poll.writes;
	queue->poll.route = NULL;
	if (--queue->tests == 0 && queue->volume->closing)
		volume_kick(queue->volume);
	/* It may never have left, so it shows nothing. */
	bool is_void = result->outcome == BLOCK_RESEND && !queue->volume->closing;
	if (!is_void)
		answer(queue);
	if (is_void || queue->poll.is_wanted)
		shared_flush_poll(queue);
}

void shared_flush_poll(struct volume_queue *queue)
{
	struct flush_poll *poll = &queue->poll;
	poll->is_wanted = poll->route;
	if (poll->route)
		return;
	poll->number = queue->volume->member->group->polls;
	/* Without a route there is nobody to ask. The probe of the next one meets any deferred error. */
	if (!queue->best) {
		answer(queue);
		return;
	}
	poll->writes = writes_of(queue->volume->member);
	poll->route = queue->best;
	poll->command = (struct block_command){.urgent = true, .done = on_tested};
	queue->tests++;
	block_path_test(queue->paths, poll->route->index, &poll->command);
}
