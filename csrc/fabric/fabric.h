/*
 * A reliable RDMA connection, whoever provides it. iSER and SRP see only this header.
 *
 * - A connection belongs to one reactor, and has a protection domain of its own, unless it starts
 *   with an arena that is not exposed: then it may share one with the others that have that arena.
 * - No callback runs inside a call into this interface, except fabric_start_held.
 * - Posting cannot fail. Work queues without limit, in its caller's memory, and goes out in order at
 *   the end of the turn, after the receives that were consumed have been posted again.
 * - Every failure, and fabric_close, leads to one `closed`. From the failure on no other callback
 *   runs, and work is dropped without its `done`. Until `closed` the device may still touch buffers.
 */
#pragma once

#include "base/arena.h"
#include "base/log.h"
#include "iserd/initiator.h"
#include "reactor/reactor.h"

#define FABRIC_PRIVATE_MAX 56
/* What `introduce` may write instead on InfiniBand's native connection manager, which adds no header. */
#define FABRIC_NATIVE_REQUEST_MAX 92
#define FABRIC_HEAD_MAX 256
/* The most that a Send may carry from outside the arena: a login PDU's data. */
#define FABRIC_COPY_MAX 8192

struct fabric_conn;

enum fabric_opcode {
	FABRIC_SEND,  /* `head`, then `data`, as one message */
	FABRIC_WRITE, /* `data`, in the arena, to the peer's memory; may be empty */
	FABRIC_READ,  /* the peer's memory to `data`, in the arena */
};

/* The provider owns a posted work and its buffers until `done` or `closed`. */
struct fabric_work {
	enum fabric_opcode opcode;
	/* A Send also invalidates `remote_key`, where the provider can. Only if the peer asked for that. */
	bool invalidates;
	/* The peer's answer will show that this Send arrived, so it may finish, out of order, once copied. */
	bool answered;
	/* Nothing waits for this Send's `done`, so it may come with that of later work, or 10 ms late. */
	bool unhurried;
	/* For a command, how many are in flight; otherwise 0. A deep queue allows a short batching delay. */
	uint8_t depth;
	uint32_t head_length, length;
	uint32_t remote_key;
	uint64_t remote_address;
	const uint8_t *head; /* any memory */
	uint8_t *data;
	/* Optional; may post the work again. Sends and Writes finish in order, and so do Reads. */
	void (*done)(struct fabric_work *work);

	struct list_node node; /* the provider's, as is `position` */
	uint64_t position;
};

/* An empty Write or Read needs no key, but an iWARP card may refuse 0. Linux's drivers send 1. */
static inline uint32_t fabric_remote_key(const struct fabric_work *work)
{
	return likely(work->length) ? work->remote_key : 1;
}

/* What a connection keeps registered. */
struct fabric_memory {
	struct arena arena; /* may be empty; outlives the connection */
	bool exposed;       /* the peer is given keys into it; never so for a target */
	uint32_t receive_size, receive_count;
};

/* A further arena, for a connection that gives out no keys. It outlives the connection. */
struct fabric_arena {
	struct arena arena;
	void (*added)(struct fabric_arena *arena);

	struct fabric_arena *next; /* the connection's, as is `registration` */
	void *registration;
};

struct fabric_params {
	struct fabric_memory memory;
	uint32_t max_receives; /* in all, after any fabric_expand */
	uint32_t send_depth;   /* the most work that the device should have at once */
	uint32_t key_slots;    /* above 0 asks for a key per command, where the provider has them */
	bool reads;            /* this end issues RDMA Reads; otherwise it serves them */
};

struct fabric_handler {
	/* Listening side: answer, now or later, with fabric_accept, fabric_reject or fabric_close. */
	void (*requested)(struct fabric_conn *conn, const uint8_t *private_data, uint32_t length);
	/* Fills in this end's request or acceptance, once `conn`'s limits are known. Returns its length. */
	uint32_t (*introduce)(struct fabric_conn *conn, uint8_t private_data[FABRIC_PRIVATE_MAX]);
	/* Precedes every `received`, even if the first message arrives first. Post only after it. */
	void (*established)(struct fabric_conn *conn, const uint8_t *private_data, uint32_t length);
	/* Optional. The peer refused, with this private data; `closed` follows. */
	void (*rejected)(struct fabric_conn *conn, const uint8_t *private_data, uint32_t length);
	/* The message is valid only during the call. */
	void (*received)(struct fabric_conn *conn, const uint8_t *message, uint32_t length);
	/* Optional. fabric_expand has finished. */
	void (*expanded)(struct fabric_conn *conn);
	/* Nothing touches the owner's memory any more. `conn` is freed when this returns. */
	void (*closed)(struct fabric_conn *conn, const char *reason);
};

/* `accept`, `reject`, `post` and `hurry` are not called on a connection that is closing. */
struct fabric_ops {
	void (*accept)(struct fabric_conn *conn, const struct fabric_params *params);
	void (*reject)(struct fabric_conn *conn, const uint8_t *private_data, uint32_t length);
	void (*expand)(struct fabric_conn *conn, const struct fabric_memory *memory);
	/* Registers the first of `added_arenas`. NULL for a provider that registers nothing. */
	void (*add_arena)(struct fabric_conn *conn);
	void (*post)(struct fabric_conn *conn, struct fabric_work *work);
	void (*hurry)(struct fabric_conn *conn); /* NULL for a provider that ignores `unhurried` */
	uint32_t (*grant_key)(struct fabric_conn *conn, uint32_t slot, uint8_t *data, uint32_t length,
			      bool peer_writes);
	bool (*revoke_key)(struct fabric_conn *conn, uint32_t slot, struct fabric_work *work);
	void (*close)(struct fabric_conn *conn); /* `reason` is set; called at most once by fabric_close */
	/* NULL for a provider that holds no connection. */
	void (*start_held)(struct fabric_conn *conn);
	void (*discard_held)(struct fabric_conn *conn);
};

struct fabric_conn {
	const struct fabric_ops *ops;
	const struct fabric_handler *handler;
	void *owner;
	struct reactor *reactor;
	/* Known by `requested` or `established`. The built-in iWARP has them on the listening side only. */
	struct iserd_endpoint local, remote;
	struct reason reason; /* set from the first failure on */
	bool is_held;         /* see `holds_connections` */
	/* Known from `introduce` on. */
	uint32_t max_receives; /* may be fewer than asked for, on a small device; postings are cut to fit */
	bool per_command_keys; /* then the peer may also Send with Invalidate */
	bool sends_plainly;    /* this end ignores `invalidates` */
	const char *device;    /* the name of its RDMA device, if it has one */
	const char *key_fallback; /* why it lacks the per-command keys that were asked for */
	uint32_t read_depth;      /* the most RDMA Reads that this end may have in flight, once established */
	struct fabric_arena *added_arenas; /* the newest first */
};

/*
 * Connects, under a deadline of the provider's. `fd` is a connected socket for the built-in iWARP and
 * -1 otherwise, and is taken either way. NULL, with `why` set, if it fails at once.
 */
struct fabric_conn *fabric_connect(struct reactor *reactor, const struct iserd_endpoint *remote, int fd,
				   const struct fabric_params *params, const struct fabric_handler *handler,
				   void *owner, struct reason *why);

/* The listening side of the built-in iWARP: takes an accepted socket, on which `requested` follows. */
struct fabric_conn *fabric_adopt(struct reactor *reactor, int fd, bool crc,
				 const struct fabric_handler *handler, void *owner, struct reason *why);

/* The listening side of the other providers. The owner sets the first group of fields. */
struct fabric_listener {
	/* Sets the connection's `handler` and `owner`, and `requested` follows; false rejects it. */
	bool (*incoming)(struct fabric_listener *listener, struct fabric_conn *conn);
	/* Its device or address has gone, and it has stopped. The owner may listen again later. */
	void (*lost)(struct fabric_listener *listener, const char *reason);
	/*
	 * Asks for connections that belong to no reactor yet, and have `is_held` set. Nothing happens to one
	 * until it is started or discarded, so `incoming` need not give it an owner. The sim carrier ignores
	 * this.
	 */
	bool holds_connections;

	void (*stop)(struct fabric_listener *listener); /* the provider's, as is `state` */
	void *state;
};

bool fabric_listen(struct reactor *reactor, const struct iserd_endpoint *local,
		   struct fabric_listener *listener, struct reason *why);

/* Idempotent. The listener may be freed at once; its connections carry on. */
static inline void fabric_unlisten(struct fabric_listener *listener)
{
	if (listener->state)
		listener->stop(listener);
	listener->state = NULL;
}

/* On the thread of its `reactor`, which is set like its `handler` and `owner`. `requested` may run inside. */
static inline void fabric_start_held(struct fabric_conn *conn)
{
	conn->is_held = false;
	conn->ops->start_held(conn);
}

/* On any thread. Rejects the request and frees the connection, with no callback. */
static inline void fabric_discard_held(struct fabric_conn *conn)
{
	conn->ops->discard_held(conn);
}

static inline bool fabric_is_closing(const struct fabric_conn *conn)
{
	return reason_is_set(&conn->reason);
}

/* Idempotent, and the providers start their teardown with it too. Work that is not yet `done` may be lost. */
void fabric_close(struct fabric_conn *conn, const char *format, ...) PRINTF_LIKE(2, 3);

static inline void fabric_accept(struct fabric_conn *conn, const struct fabric_params *params)
{
	if (!fabric_is_closing(conn))
		conn->ops->accept(conn, params);
}

/* `closed` follows. */
static inline void fabric_reject(struct fabric_conn *conn, const uint8_t *private_data, uint32_t length)
{
	if (!fabric_is_closing(conn))
		conn->ops->reject(conn, private_data, length);
}

/*
 * Once, on an established connection that has no arena: adds one, and more receives of the same size.
 * So a peer costs little memory until it has logged in.
 */
static inline void fabric_expand(struct fabric_conn *conn, const struct fabric_memory *memory)
{
	conn->ops->expand(conn, memory);
}

/*
 * For RDMA Reads and Writes, on an established connection that is not closing, and one at a time. True if the
 * arena may be used now. Otherwise `added` follows, or the connection closes.
 */
static inline bool fabric_add_arena(struct fabric_conn *conn, struct fabric_arena *arena)
{
	arena->next = conn->added_arenas;
	conn->added_arenas = arena;
	if (conn->ops->add_arena)
		conn->ops->add_arena(conn);
	return !conn->ops->add_arena;
}

/* The added arena that holds the work's data, or NULL. */
static inline const struct fabric_arena *fabric_find_arena(const struct fabric_conn *conn,
							   const struct fabric_work *work)
{
	const struct fabric_arena *added = conn->added_arenas;
	while (added && !arena_holds(&added->arena, work->data, work->length))
		added = added->next;
	return added;
}

static inline void fabric_post(struct fabric_conn *conn, struct fabric_work *work)
{
	if (unlikely(work->opcode == FABRIC_READ && !conn->read_depth))
		fabric_close(conn, "the peer serves no RDMA Reads, so its data cannot be fetched");
	if (likely(!fabric_is_closing(conn)))
		conn->ops->post(conn, work);
}

/* Something waits for the Sends that were posted as `unhurried` after all. */
static inline void fabric_hurry(struct fabric_conn *conn)
{
	if (conn->ops->hurry && !fabric_is_closing(conn))
		conn->ops->hurry(conn);
}

/*
 * A key with which the peer can reach `data` at its own address, valid for Sends posted after this.
 * Without per-command keys it is the whole arena's. `slot` is below `key_slots` and holds no live key.
 */
static inline uint32_t fabric_grant_key(struct fabric_conn *conn, uint32_t slot, uint8_t *data,
					uint32_t length, bool peer_writes)
{
	return conn->ops->grant_key(conn, slot, data, length, peer_writes);
}

/* True if the slot's buffer may be reused now. Otherwise `work`, of which only `done` is read, says when. */
static inline bool fabric_revoke_key(struct fabric_conn *conn, uint32_t slot, struct fabric_work *work)
{
	return !conn->per_command_keys || conn->ops->revoke_key(conn, slot, work);
}

/* Whether it connects through InfiniBand's native connection manager. */
static inline bool fabric_is_native(const struct fabric_conn *conn)
{
	return conn->remote.carrier == ISERD_CARRIER_INFINIBAND;
}

/* For the user, once the connection is established. */
void fabric_describe(const struct fabric_conn *conn, struct iserd_link_rdma *rdma);
