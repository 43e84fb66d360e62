/* A volume's life: creation, draining and closing. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "volume/internal.h"

/* A failing disk fails every request alike, and must not flood the log. */
#define COMPLAINT_INTERVAL SECOND

void volume_complain(struct volume *volume, const char *format, ...)
{
	uint64_t now = volume->peer->reactor->now;
	if (volume->complained_at && now - volume->complained_at < COMPLAINT_INTERVAL)
		return;
	volume->complained_at = max64(now, 1);
	struct reason reason = {0};
	va_list arguments;
	va_start(arguments, format);
	reason_vset(&reason, format, arguments);
	va_end(arguments);
	log_warn("export %s: %s", volume->name, reason.text);
}

static void end_drain(struct volume *volume, int error)
{
	volume->drained(volume, volume_has_lost_write(volume) ? ENODATA : error);
}

static void on_last_flush(struct block_request *block)
{
	end_drain(container_of(block, struct volume, last_flush.block), block->error);
}

static void send_last_flush(struct volume *volume)
{
	volume->last_flush_sent = true;
	if (volume->writes_flushed == volume->writes_done) {
		end_drain(volume, 0);
		return;
	}
	volume->last_flush.block = (struct block_request){.op = BLOCK_FLUSH, .done = on_last_flush};
	volume_submit_internal(volume, &volume->last_flush);
}

static void release(struct volume *volume)
{
	task_cancel(&volume->kick_task);
	timer_stop(&volume->kick_timer);
	timer_stop(&volume->hold_timer);
	timer_stop(&volume->limits.timer);
	volume->peer->volumes--;
	list_remove(&volume->in_peer);
	doubts_release(volume);
	journal_destroy(&volume->journal);
	free(volume->name);
}

/* The one place where whatever waits is looked at again. */
static void on_kick(struct task *task)
{
	struct volume *volume = container_of(task, struct volume, kick_task);
	journal_replay_if_due(volume);
	request_resume_parked(volume);
	if (volume->requests)
		return;
	if (volume->closing && list_is_empty(&volume->clients)) {
		release(volume);
		volume->closed(volume);
	} else if (volume->draining && !volume->closing && !volume->last_flush_sent) {
		send_last_flush(volume);
	}
}

void volume_kick(struct volume *volume)
{
	task_defer(volume->peer->reactor, &volume->kick_task);
}

static void on_kick_timer(struct timer *timer)
{
	volume_kick(container_of(timer, struct volume, kick_timer));
}

int volume_init(struct volume *volume, struct peer *peer, const struct iserd_volume_args *args,
		const char *name)
{
	volume->peer = peer;
	peer->volumes++;
	list_append(&peer->volume_list, &volume->in_peer);
	volume->args = *args;
	volume->deferred.count = args->lost_write;
	cache_configure(volume, args->write_cache);
	volume->block_shift = (uint32_t)__builtin_ctz(args->block_size);
	list_init(&volume->writers);
	list_init(&volume->unadmitted);
	list_init(&volume->parked);
	list_init(&volume->clients);
	volume->kick_task.run = on_kick;
	volume->kick_timer.fire = on_kick_timer;
	limits_init(volume);
	routes_init(volume);
	volume->name = strdup(name);
	int error = volume->name ? journal_init(volume) : ENOMEM;
	if (error)
		release(volume);
	return error;
}

void volume_configure(struct volume *volume, const struct iserd_volume_args *args)
{
	struct iserd_volume_args old = volume->args;
	volume->args = *args;
	volume->args.block_size = old.block_size;
	if (old.durability == ISERD_DURABILITY_REPLAY || args->durability == ISERD_DURABILITY_REPLAY)
		volume->args.durability = old.durability;
	volume->args.replay_size = old.replay_size;
	cache_configure(volume, old.write_cache);
	limits_configure(volume);
	if (!volume->best && args->hold != old.hold)
		routes_start_hold(volume, 0);
	volume_kick(volume);
}

void volume_read_stats(const struct volume *volume, struct iserd_volume_stats *stats)
{
	*stats = volume->stats;
	stats->io.in_flight = volume->requests;
	stats->buffer_waits = volume->peer->data.waits;
	list_for_each(request, &volume->parked, struct volume_request, waiting)
		stats->held++;
}

void volume_attach(struct volume *volume, struct volume_client *client)
{
	list_append(&volume->clients, &client->node);
	volume->stats.clients++;
}

void volume_detach(struct volume *volume, struct volume_client *client)
{
	list_remove(&client->node);
	volume->stats.clients--;
	volume_kick(volume);
}

void volume_drain(struct volume *volume)
{
	volume->draining = true;
	list_for_each_safe(client, &volume->clients, struct volume_client, node)
		client->drain(client);
	volume_kick(volume);
}

void volume_close(struct volume *volume)
{
	volume_drain(volume);
	volume->closing = true;
	for (uint32_t index = 0; index < ISERD_ROUTES; index++)
		volume_set_route(volume, index, NULL, NULL, 0);
	list_for_each_safe(client, &volume->clients, struct volume_client, node)
		client->end(client);
}

int volume_check(const struct volume *volume, const struct block_request *request)
{
	if (unlikely(volume->draining))
		return ESHUTDOWN;
	if (request->op == BLOCK_FLUSH)
		return 0;
	if (unlikely(volume->args.read_only) && block_op_modifies(request->op))
		return EROFS;
	if (unlikely(!range_fits(request->offset, request->length, volume->args.size)))
		return request->op == BLOCK_WRITE || request->op == BLOCK_ZERO ? ENOSPC : EINVAL;
	return request->op == BLOCK_STATUS && !(request->length && request->extents) ? EINVAL : 0;
}
