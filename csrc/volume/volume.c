/* A volume's life: creation, draining and closing. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "volume/client.h"
#include "volume/internal.h"

/* A failing disk fails every request alike, and must not flood the log. */
#define WARNING_INTERVAL SECOND
/* How long a client's last replies may take once the volume closes. */
#define CLOSE_TIMEOUT (2 * SECOND)
#define TICK SECOND

void volume_warn(struct volume *volume, const char *format, ...)
{
	uint64_t now = volume->queue.reactor->now;
	if (volume->warned_at && now - volume->warned_at < WARNING_INTERVAL)
		return;
	volume->warned_at = max64(now, 1);
	struct reason reason = {0};
	va_list arguments;
	va_start(arguments, format);
	reason_vset(&reason, format, arguments);
	va_end(arguments);
	log_warn("export %s: %s", volume->name, reason.text);
}

static void on_last_flush(struct block_request *block)
{
	struct volume *volume = container_of(block, struct volume, last_flush.block);
	volume->drained(volume, volume_has_lost_write(volume) ? ENODATA : block->error);
}

static void send_last_flush(struct volume *volume)
{
	volume->last_flush_sent = true;
	volume->last_flush.block = (struct block_request){.op = BLOCK_FLUSH, .done = on_last_flush};
	if (!volume_has_unflushed_writes(volume))
		on_last_flush(&volume->last_flush.block);
	else
		volume_submit_internal(volume, &volume->last_flush, FROM_OWNER);
}

static void release(struct volume *volume)
{
	struct volume_queue *queue = &volume->queue;
	INVARIANT(!queue->pieces && !queue->best && !volume->writer_count);
	task_cancel(&queue->kick_task);
	timer_stop(&queue->kick_timer);
	timer_stop(&queue->hold_timer);
	timer_stop(&queue->tick);
	timer_stop(&volume->limits.timer);
	in_doubt_release(volume);
	swap_check_destroy(queue);
	share_destroy(queue);
	journal_destroy(&volume->journal);
	free(volume->name);
}

/* The one place that resumes what is parked, and that takes a drain or a close to its next step. */
static void on_kick(struct task *task)
{
	struct volume_queue *queue = container_of(task, struct volume_queue, kick_task);
	struct volume *volume = queue->volume;
	swap_check_resend_stranded(queue);
	forward_review_bypass(queue);
	shared_flush_resume(queue);
	journal_replay_if_due(volume);
	request_resume_parked(queue);
	share_kick(queue);
	if (queue->requests || queue->forwarded)
		return;
	if (volume->closing && list_is_empty(&queue->clients) && !queue->tests && group_leave(volume)) {
		release(volume);
		volume->closed(volume);
	} else if (volume->draining && !volume->closing && !volume->last_flush_sent) {
		send_last_flush(volume);
	}
}

void volume_kick(struct volume *volume)
{
	task_defer(volume->queue.reactor, &volume->queue.kick_task);
}

static void on_kick_timer(struct timer *timer)
{
	volume_kick(container_of(timer, struct volume_queue, kick_timer)->volume);
}

void volume_start_tick(struct volume_queue *queue)
{
	timer_start(queue->reactor, &queue->tick, TICK);
}

static void on_tick(struct timer *timer)
{
	struct volume_queue *queue = container_of(timer, struct volume_queue, tick);
	bool has_unsettled_routes = health_tick(queue), has_problems = volume_problems_tick(queue);
	if (queue->requests || has_unsettled_routes || has_problems)
		volume_start_tick(queue);
}

static void configure_throttle(struct volume *volume)
{
	volume->queue.is_limited = throttle_is_set(volume->args.throttle);
	throttle_configure(volume->throttle, volume->args.throttle);
}

int volume_init(struct volume *volume, struct peer *peer, struct block_paths *paths,
		const struct iserd_volume_args *args, const char *name)
{
	volume->args = *args;
	volume->was_writable = !args->read_only;
	volume->unfenced_at = args->fenced ? FOREVER : 0;
	volume->counts = &volume->own_counts;
	volume->throttle = &volume->own_throttle;
	cache_configure(volume, args->write_cache);
	list_init(&volume->writers);
	list_init(&volume->unadmitted);
	list_init(&volume->blocked);
	limits_configure(volume);
	struct volume_queue *queue = &volume->queue;
	*queue = (struct volume_queue){
		.volume = volume, .peer = peer, .reactor = peer->reactor, .paths = paths};
	list_init(&queue->parked);
	list_init(&queue->polling);
	list_init(&queue->clients);
	queue->kick_task.run = on_kick;
	queue->kick_timer.fire = on_kick_timer;
	queue->tick.fire = on_tick;
	routes_init(queue);
	volume->name = strdup(name);
	int error = share_init(queue);
	if (!error)
		error = volume->name ? journal_init(volume) : ENOMEM;
	if (!error)
		error = group_join(volume);
	if (error) {
		release(volume);
		return error;
	}
	if (args->lost_write)
		volume->counts->losses = 1;
	configure_throttle(volume);
	return 0;
}

static void set_fenced(struct volume *volume, bool is_fenced)
{
	struct volume_queue *queue = &volume->queue;
	volume->unfenced_at = is_fenced ? FOREVER : queue->reactor->now;
	/* A path would send the commands that it has queued, and repeat those that meet a busy LUN. */
	for_each_route(route, queue)
		if (is_fenced && route->up)
			block_path_recall(queue->paths, route->index);
}

void volume_configure(struct volume *volume, const struct iserd_volume_args *args)
{
	struct iserd_volume_args old = volume->args;
	volume->args = *args;
	volume->args.block_size = old.block_size;
	if (old.durability == ISERD_DURABILITY_REPLAY || args->durability == ISERD_DURABILITY_REPLAY)
		volume->args.durability = old.durability;
	volume->args.replay_size = old.replay_size;
	volume->args.group = old.group;
	volume->was_writable |= !args->read_only;
	if (args->fenced != old.fenced)
		set_fenced(volume, args->fenced);
	cache_configure(volume, old.write_cache);
	limits_configure(volume);
	configure_throttle(volume);
	if (!volume->queue.best && args->hold != old.hold)
		routes_start_hold(&volume->queue, 0);
	volume_kick(volume);
}

void volume_read_stats(const struct volume *volume, struct iserd_volume_stats *stats)
{
	*stats = volume->queue.stats;
	stats->buffer_waits = volume->queue.peer->data.waits;
	stats->throttled = throttle_stats(volume->throttle);
	for (unsigned state = 0; state < ISERD_REQUEST_STATES; state++) {
		stats->io.in_flight += stats->states[state];
		stats->held += state >= ISERD_AWAITS_DISPATCH ? stats->states[state] : 0;
	}
	INVARIANT(stats->io.in_flight == volume->queue.requests);
}

void volume_drain(struct volume *volume)
{
	volume->draining = true;
	list_for_each_safe(client, &volume->queue.clients, struct volume_client, node)
		client->ops->drain(client);
	volume_kick(volume);
}

void volume_close(struct volume *volume)
{
	volume_drain(volume);
	volume->closing = true;
	for_each_route(route, &volume->queue) {
		/* A test on a mute route would otherwise keep the volume until it times out. */
		if (route->drain.is_open ||
		    (route->up && (route->test.in_flight || route->swap_check.is_awaited ||
				   route == volume->queue.poll.route)))
			block_path_withdraw(volume->queue.paths, route->index);
		block_path_close(volume->queue.paths, route->index);
	}
	list_for_each(client, &volume->queue.clients, struct volume_client, node)
		timer_start(volume->queue.reactor, &client->close_timer, CLOSE_TIMEOUT);
}
