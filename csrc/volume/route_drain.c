/*
 * Taking a route out of use in good order, so that its target's port can be switched off.
 *
 * The route goes down for the volume at once, while its path stays open. So its commands end as usual, and
 * none is sent twice. Then its writes are flushed through the same path, and the path is closed.
 */
#include "volume/internal.h"

/* Commands that take longer are aborted, and go to another route. */
#define PATIENCE (3 * SECOND)
/* How long the route's flush may keep others from succeeding. */
#define LONGEST_FLUSH_WAIT (3 * SECOND)

static void on_flushed(struct block_command *command, const struct block_result *result)
{
	struct route *route = container_of(command, struct route, drain.flush);
	struct route_drain *drain = &route->drain;
	struct volume_queue *queue = drain->queue;
	struct volume *volume = queue->volume;
	drain->is_flushing = false;
	/* If the route has been up again since, the flush may not cover its writes. */
	drain->has_flushed = result->outcome == BLOCK_DONE && drain->is_open && drain->has_tried_flush;
	drain->has_lost = block_result_is_store_error(result) && volume_has_unflushed_writes(volume);
	if (drain->has_lost)
		lost_writes_unasked_flush_failed(volume);
	volume->counts->drain_flushes--;
	if (drain->has_flushed) {
		route->wrote = false;
		/* With no route left, a stop could not flush. A journal may be in the middle of a replay. */
		if (!queue->best && !volume_keeps_journal(volume))
			raise_to(&volume->counts->flushed, drain->covers);
	}
	if (--queue->tests == 0 && volume->closing)
		volume_kick(volume);
}

static void send_flush(struct volume_queue *queue, struct route *route)
{
	struct route_drain *drain = &route->drain;
	struct write_counts *counts = queue->volume->counts;
	raise_to(&counts->drain_flushes_until, queue->reactor->now + LONGEST_FLUSH_WAIT);
	counts->drain_flushes++;
	drain->queue = queue;
	drain->covers = volume_writes_done(queue->volume);
	drain->is_flushing = drain->has_tried_flush = true;
	drain->flush = (struct block_command){
		.op = BLOCK_FLUSH, .method = METHOD_TRANSFER, .length = 1, .done = on_flushed};
	queue->tests++;
	block_path_submit(queue->paths, route->index, &drain->flush);
}

static bool has_commands(const struct volume_queue *queue, const struct route *route)
{
	return !list_is_empty(&route->pieces) || route->test.in_flight || route->swap_check.buffer.data ||
	       route == queue->poll.route;
}

enum iserd_drain_state volume_drain_route(struct volume_queue *queue, uint32_t index)
{
	struct route *route = &queue->routes[index];
	struct route_drain *drain = &route->drain;
	const struct volume *volume = queue->volume;
	if (route->up) {
		drain->is_open = true;
		drain->has_tried_flush = drain->has_flushed = drain->has_lost = false;
		drain->abort_at = queue->reactor->now + PATIENCE;
		routes_take_down(queue, route, PATH_CLOSED);
		block_path_recall(queue->paths, index);
	}
	if (has_commands(queue, route)) {
		if (drain->is_open && queue->reactor->now >= drain->abort_at) {
			drain->abort_at = queue->reactor->now + PATIENCE;
			block_path_withdraw(queue->paths, index);
		}
		return ISERD_DRAIN_COMMANDS;
	}
	if (drain->is_open && !drain->is_flushing && !drain->has_tried_flush && route->wrote &&
	    cache_may_hold_writes(volume))
		send_flush(queue, route);
	if (drain->is_flushing)
		return ISERD_DRAIN_FLUSH;
	block_path_close(queue->paths, index);
	if (drain->has_lost)
		return ISERD_DRAIN_LOST;
	return drain->has_flushed || !volume_has_unflushed_writes(volume) ? ISERD_DRAIN_DONE
									  : ISERD_DRAIN_UNFLUSHED;
}
