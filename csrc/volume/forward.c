/*
 * A target may refuse or lose the sessions of one queue and keep those of another. The queue that has no
 * route then passes its requests to one that has, and gets them back when they have ended.
 *
 * So does, for a while, a queue whose commands fail on all its routes. The commonest cause is a LUN with a
 * short queue, which another session of the export keeps full.
 *
 * A write keeps its place in the order at its own queue. The other one copies the data, since that is in
 * another arena.
 */
#include "volume/internal.h"

#define SHORTEST_BYPASS (5 * SECOND)
#define LONGEST_BYPASS (300 * SECOND)
/* A bypass lasts this many times as long as the failed command took, so that trying again costs little. */
#define BYPASS_FACTOR 10

static void leave_queue(struct volume_request *request)
{
	struct volume_queue *queue = request->queue;
	if (request->state != REQUEST_IDLE)
		request_set_state(request, REQUEST_IDLE);
	if (--queue->requests == 0 && queue->volume->draining)
		volume_kick(queue->volume);
}

static void send_home(struct volume_request *request, bool has_ended)
{
	leave_queue(request);
	request->has_ended = has_ended;
	/* A volume does not leave its group while it has requests away. */
	bool is_passed = group_pass(request->home, request);
	INVARIANT(is_passed);
	(void)is_passed;
}

void forward_return(struct volume_request *request)
{
	/* A deferred error of the write would come to this queue's session. */
	request->volume->member->writes_carried += block_op_modifies(request->block.op);
	send_home(request, true);
}

/* The next one after its own, so that several queues without a route do not all choose the same. */
static struct group_member *find_routed(const struct group_member *own)
{
	struct volume_group *group = own->group;
	uint32_t routed = group_routed(own);
	for (uint32_t step = 1; step < group->size; step++)
		if (routed & 1U << (own->index + step) % group->size)
			return &group->members[(own->index + step) % group->size];
	return NULL;
}

static void end_bypass(struct timer *timer)
{
	struct volume_queue *queue = container_of(timer, struct volume_queue, bypass_timer);
	timer_stop(timer);
	queue->is_bypassed = false;
	group_publish_routes(queue);
	volume_kick(queue->volume);
}

void forward_begin_bypass(const struct piece *piece)
{
	struct volume_queue *queue = piece->request->queue;
	if (queue->is_bypassed || !queue->best || !find_routed(queue->volume->member))
		return;
	uint64_t duration = BYPASS_FACTOR * (queue->reactor->now - piece->sent_at);
	queue->is_bypassed = true;
	queue->bypass_timer.fire = end_bypass;
	timer_start(queue->reactor, &queue->bypass_timer,
		    min64(max64(duration, SHORTEST_BYPASS), LONGEST_BYPASS));
	group_publish_routes(queue);
	volume_kick(queue->volume);
	for_each_route(route, queue)
		if (route->up && !route->unconfirmed)
			block_path_recall(queue->paths, route->index);
}

void forward_review_bypass(struct volume_queue *queue)
{
	if (queue->is_bypassed && (!queue->best || !find_routed(queue->volume->member)))
		end_bypass(&queue->bypass_timer);
}

bool forward_request(struct volume_request *request)
{
	struct volume_queue *queue = request->queue;
	if (request->home) {
		send_home(request, false);
		return true;
	}
	struct group_member *to = find_routed(queue->volume->member);
	if (!to)
		return false;
	retries_resume_after_outage(request);
	leave_queue(request);
	queue->forwarded++;
	request->home = queue->volume->member;
	request->has_ended = false;
	if (!group_pass(to, request))
		forward_receive(queue, request);
	return true;
}

void forward_receive(struct volume_queue *queue, struct volume_request *request)
{
	struct volume *volume = queue->volume;
	if (request->home == volume->member) {
		request->home = NULL;
		queue->forwarded--;
	}
	request->queue = queue;
	request->volume = volume;
	queue->requests++;
	if (request->has_ended) {
		request_complete(request);
		return;
	}
	/* What it knew of routes was about another queue's. */
	request->retries.failed = request->retries.probed = 0;
	volume_watch_queue(queue);
	request_begin(request);
}
