/*
 * What every front end needs from a volume: a fair share of requests, buffers and the export's limits,
 * detection of a stall that harms other clients, and notice of the volume's end.
 *
 * A buffer is borrowed from the peer's `data` if that has room now. Otherwise it comes from the client's own
 * reserve, and the volume copies the data. So a client only ever waits for its own requests.
 *
 * A request that waits for a limit is not admitted. So it holds no memory, no place in the order of writes
 * and no clock of the volume's, and a drain does not wait for it.
 */
#pragma once

#include "volume/volume.h"

/* The kernel's queue depth for NBD. */
#define CLIENT_DEPTH 128
/* One client may hold this much, or else a single larger buffer. */
#define CLIENT_QUOTA (16 * MIB)
/* The same two, while another client of the peer is light. Its requests queue behind these. */
#define CLIENT_SHORT_DEPTH 32
#define CLIENT_SHORT_QUOTA (2 * MIB)
/* Holds any request that Linux sends by default. Only the pages that are touched take memory. */
#define CLIENT_RESERVE (2 * MIB)
#define CLIENT_NOT_STUCK UINT64_MAX

struct volume_client;

struct volume_client_ops {
	/* The volume refuses new requests from now on. Answer the others, and then detach. */
	void (*drain)(struct volume_client *client);
	/* Give up on answering, and detach once the volume has ended the requests. `problem` may be NULL. */
	void (*abort)(struct volume_client *client, const char *problem);
	/* If a transfer waits for the client, how many bytes it has moved in all; else CLIENT_NOT_STUCK. */
	uint64_t (*stuck_at)(struct volume_client *client);
	/* Call client_admit again, but not from inside this call. */
	void (*resume)(struct volume_client *client);
};

struct volume_client {
	const struct volume_client_ops *ops;
	struct volume_queue *queue;
	struct list_node node;

	uint32_t requests, depth; /* admitted and not yet released, and their limit */
	uint64_t buffered, quota; /* the same for the bytes of their buffers */
	uint64_t heavy_until;
	bool gave_way;     /* a request was refused for the sake of a light client */
	bool lacks_memory; /* a request was refused for that */

	struct arena reserve_memory;
	struct pool reserve;
	uint64_t reserved; /* the part of `buffered` that is in there */

	uint64_t stuck_at; /* at the last tick */
	uint32_t still_ticks;
	struct timer tick, close_timer;

	struct throttle_claim claim;
	struct timer limit_timer; /* runs while a request waits for a limit */
};

/* The volume is not draining. Returns 0 or an errno value. */
int client_attach(struct volume_client *client, struct volume_queue *queue,
		  const struct volume_client_ops *ops);
/* It has no request. The volume's close waits for this. */
void client_detach(struct volume_client *client);
/* Call this when a transfer waits for the client. If that goes on, it may be aborted. */
void client_watch(struct volume_client *client);
/* Call these around each batch of client_admit. They tell light clients from heavy ones. */
void client_begin_batch(struct volume_client *client);
void client_end_batch(struct volume_client *client);

/* For the two below. */
bool client_admit_slow(struct volume_client *client, struct buffer *buffer, uint32_t size, enum block_op op);
void client_release_slow(struct volume_client *client, struct buffer *buffer);

/*
 * Admits one more request, with a buffer of `size` bytes, which may be 0. If this returns false, call it
 * again for the same request after the next client_release or `resume`.
 *
 * A client that has no other request waits only for a limit, but its buffer may then have only CLIENT_RESERVE
 * bytes. It must serve that request in parts.
 */
static inline bool client_admit(struct volume_client *client, struct buffer *buffer, uint32_t size,
				enum block_op op)
{
	struct volume_queue *queue = client->queue;
	if (unlikely(op > BLOCK_WRITE || !size || client->requests >= client->depth ||
		     client->buffered + size > client->quota || client->lacks_memory || queue->is_limited ||
		     !queue->best || (op == BLOCK_WRITE && queue->volume->writer_count >= VOLUME_WRITERS) ||
		     queue->share.buffered + size > queue->peer->data_share ||
		     !pool_take(&queue->peer->data, buffer, size)))
		return client_admit_slow(client, buffer, size, op);
	queue->share.buffered += size;
	client->buffered += size;
	client->requests++;
	return true;
}

/* Once for each request that was admitted. */
static inline void client_release(struct volume_client *client, struct buffer *buffer)
{
	struct volume_queue *queue = client->queue;
	INVARIANT(client->requests > 0 && buffer->size <= client->buffered);
	client->requests--;
	client->buffered -= buffer->size;
	if (unlikely(!arena_holds(&queue->peer->arena, buffer->data, 1))) {
		client_release_slow(client, buffer);
		return;
	}
	queue->share.buffered -= buffer->size;
	pool_release(&queue->peer->data, buffer);
}
