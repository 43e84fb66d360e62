/* A client's life, its requests and their buffers, and what happens when it is slow. */
#include "volume/client.h"

#include "volume/internal.h"

#define TICK (500 * MILLISECOND)
/* A client that moves nothing for this many ticks is aborted, but only if memory is short. */
#define STILL_TICKS 10
/* Memory is short for this long after a client has found `data` full, or while reserves hold this much. */
#define SHORTAGE (5 * SECOND)
#define MOST_OUTSIDE (256 * MIB)

/* A client is light if it has stayed within these for a while. */
#define LIGHT_DEPTH 4
#define LIGHT_BYTES (256 * KIB)
#define HEAVY_FOR SECOND
/* For how long after a light client's request the others keep their queues short. */
#define LIGHT_FOR (100 * MILLISECOND)

void client_begin_batch(struct volume_client *client)
{
	const struct peer *peer = client->queue->peer;
	bool gives_way = peer_has_light_client(peer) && peer->light_client != client;
	client->depth = gives_way ? CLIENT_SHORT_DEPTH : CLIENT_DEPTH;
	client->quota = gives_way ? CLIENT_SHORT_QUOTA : CLIENT_QUOTA;
}

static inline void count_as_heavy(struct volume_client *client)
{
	struct peer *peer = client->queue->peer;
	client->heavy_until = peer->reactor->now + HEAVY_FOR;
	if (peer->light_client == client)
		peer->light_until = 0;
}

void client_end_batch(struct volume_client *client)
{
	struct peer *peer = client->queue->peer;
	uint64_t now = peer->reactor->now;
	if (client->requests > LIGHT_DEPTH || client->buffered > LIGHT_BYTES) {
		count_as_heavy(client);
	} else if (client->requests && now >= client->heavy_until && client->queue->best) {
		peer->light_until = now + LIGHT_FOR;
		peer->light_client = client;
	}
}

/* These limits only save the other volumes a copy. They would be served without them. */
static bool may_borrow(const struct volume_client *client, uint32_t size)
{
	const struct volume_queue *queue = client->queue;
	if (queue->peer->volumes == 1)
		return true;
	return queue->best && (!client->buffered || queue->share.buffered + size <= queue->peer->data_share);
}

static bool take_memory(struct volume_client *client, struct buffer *buffer, uint32_t size)
{
	struct volume_queue *queue = client->queue;
	struct peer *peer = queue->peer;
	if (may_borrow(client, size)) {
		if (pool_take(&peer->data, buffer, size)) {
			queue->share.buffered += size;
			return true;
		}
		peer->data.waits += !client->lacks_memory;
		peer->short_until = queue->reactor->now + SHORTAGE;
		client->lacks_memory = true;
	}
	if (!pool_take(&client->reserve, buffer, size))
		return false;
	client->reserved += size;
	peer->outside += size;
	return true;
}

static void on_limit_timer(struct timer *timer)
{
	struct volume_client *client = container_of(timer, struct volume_client, limit_timer);
	client->ops->resume(client);
}

static bool waits_for_limit(struct volume_client *client, uint32_t bytes)
{
	struct reactor *reactor = client->queue->reactor;
	uint64_t due = throttle_save(client->queue->volume->throttle, &client->claim, bytes, reactor->now);
	if (!due)
		return false;
	timer_start(reactor, &client->limit_timer, due - reactor->now);
	/* It has few requests only because of the limit, so no other client need give way to it. */
	count_as_heavy(client);
	/* It may read no reply until it has sent this request. */
	client->still_ticks = 0;
	return true;
}

bool client_admit_slow(struct volume_client *client, struct buffer *buffer, uint32_t size, enum block_op op)
{
	if (client->requests >= client->depth ||
	    (client->buffered && size && client->buffered + size > client->quota)) {
		/* Its requests may hang, and the light client may leave meanwhile. */
		client->gave_way = client->depth < CLIENT_DEPTH;
		if (client->gave_way)
			client_watch(client);
		return false;
	}
	if (block_op_modifies(op) && client->queue->volume->writer_count >= VOLUME_WRITERS &&
	    client->requests >= CLIENT_WRITERS)
		return false;
	/* A flush is free. Any other request is one operation, and only data counts as bytes. */
	bool is_charged = client->queue->is_limited && op != BLOCK_FLUSH;
	uint32_t bytes = op <= BLOCK_WRITE ? size : 0;
	if (is_charged && waits_for_limit(client, bytes))
		return false;
	*buffer = (struct buffer){0};
	if (size && !take_memory(client, buffer, size) &&
	    (client->requests || !take_memory(client, buffer, CLIENT_RESERVE)))
		return false;
	if (is_charged)
		throttle_spend(&client->claim, bytes);
	client->lacks_memory = false;
	client->buffered += buffer->size;
	client->requests++;
	return true;
}

void client_release_slow(struct volume_client *client, struct buffer *buffer)
{
	client->reserved -= buffer->size;
	client->queue->peer->outside -= buffer->size;
	pool_release(&client->reserve, buffer);
}

void client_watch(struct volume_client *client)
{
	if (timer_is_running(&client->tick))
		return;
	client->stuck_at = client->ops->stuck_at(client);
	timer_start(client->queue->reactor, &client->tick, TICK);
}

static bool holds_scarce_memory(const struct volume_client *client)
{
	const struct peer *peer = client->queue->peer;
	return (client->buffered > client->reserved && peer->reactor->now < peer->short_until) ||
	       (client->reserved && peer->outside > MOST_OUTSIDE);
}

static void on_tick(struct timer *timer)
{
	struct volume_client *client = container_of(timer, struct volume_client, tick);
	uint64_t stuck_at = client->ops->stuck_at(client);
	bool is_stuck = stuck_at != CLIENT_NOT_STUCK;
	/* A client may read no reply until it has sent a request, which stays unread while there is no path.
	 */
	bool is_still = is_stuck && stuck_at == client->stuck_at && client->queue->best;
	client->still_ticks = is_still ? client->still_ticks + 1 : 0;
	if (client->gave_way) {
		client->gave_way = false;
		client->ops->resume(client);
	}
	if (client->still_ticks >= STILL_TICKS && holds_scarce_memory(client))
		client->ops->abort(client, "it stopped reading or writing while others needed its buffers");
	else if (is_stuck)
		client_watch(client);
}

static void on_close_timer(struct timer *timer)
{
	struct volume_client *client = container_of(timer, struct volume_client, close_timer);
	client->ops->abort(client, NULL);
}

int client_attach(struct volume_client *client, struct volume_queue *queue,
		  const struct volume_client_ops *ops)
{
	INVARIANT(!queue->volume->draining);
	*client = (struct volume_client){.ops = ops,
					 .queue = queue,
					 .depth = CLIENT_DEPTH,
					 .quota = CLIENT_QUOTA,
					 .tick.fire = on_tick,
					 .close_timer.fire = on_close_timer,
					 .limit_timer.fire = on_limit_timer};
	int error = arena_map(&client->reserve_memory, CLIENT_RESERVE);
	if (!error)
		error = pool_init(&client->reserve, client->reserve_memory.base, CLIENT_RESERVE);
	if (error) {
		arena_unmap(&client->reserve_memory);
		return error;
	}
	arena_avoid_huge_pages(&client->reserve_memory);
	list_append(&queue->clients, &client->node);
	queue->stats.clients++;
	return 0;
}

void client_detach(struct volume_client *client)
{
	INVARIANT(!client->requests && !client->buffered);
	pool_destroy(&client->reserve);
	arena_unmap(&client->reserve_memory);
	timer_stop(&client->tick);
	timer_stop(&client->close_timer);
	timer_stop(&client->limit_timer);
	list_remove(&client->node);
	client->queue->stats.clients--;
	volume_kick(client->queue->volume);
}
