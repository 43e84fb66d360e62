/*
 * One connection's data path: its send queue, receive queue and memory windows. Nothing here knows the
 * connection manager. resources.c fills the struct in on a worker; after that it belongs to the reactor.
 */
#pragma once

#include "fabric/fabric.h"
#include "fabric/verbs/cq.h"

/* A work request on the send queue. */
struct verbs_send_entry {
	struct fabric_work *work; /* only if it has a `done` */
	bool is_read, bounced, finished;
};

struct verbs_send_queue {
	struct list waiting; /* of struct fabric_work, not yet given to the device */
	struct verbs_send_entry *entries;
	uint32_t depth, entry_mask, max_inline, max_inline_invalidating;
	/* Positions in `entries`: retired <= swept <= posted. Before `swept`, only Reads are unfinished. */
	uint32_t retired, swept, posted;
	uint32_t unsignalled;   /* requests since the last signalled one */
	uint32_t awaited;       /* signalled requests that have not completed */
	uint32_t signal_length; /* from this size on, each request is signalled */
	/* Registered memory for copied Sends: a short slot for each entry, and one long bounce buffer. */
	uint8_t *heads, *bounce;
	struct ibv_mr *mr;
	bool bounce_busy;
	bool has_unreaped; /* no signalled request follows the last unhurried Send */
};

struct verbs_receive {
	struct list_node node; /* in `consumed` or `early`, unless it is posted */
	uint8_t *data;
	uint32_t local_key, length;
};

struct verbs_receive_queue {
	struct verbs_receive *entries;
	uint32_t size, count, posted;
	struct list consumed; /* to be posted again */
	struct list early;    /* arrived before the connection was reported as established */
};

/* A command's key: a type 2 memory window. */
struct verbs_window {
	struct list_node node; /* in `pending` */
	struct ibv_mw *mw;
	struct ibv_mw_bind_info binding;
	struct fabric_work *revoked; /* set while it waits to be invalidated */
};

struct verbs_windows {
	struct verbs_window *slots;
	uint32_t *bound_keys; /* by slot; 0 unless the window is bound */
	uint32_t count;       /* 0 if the connection uses the arena's key */
	struct list pending;  /* to be bound or invalidated */
	bool proven;          /* a command with a window of its own has been answered */
};

struct verbs_io {
	struct fabric_conn base;
	struct verbs_device *device;
	struct verbs_cq_member member;
	struct ibv_qp *qp;
	struct arena arena;
	struct ibv_mr *arena_mr; /* belongs to the protection domain */
	struct task flush;
	bool established;
	struct verbs_send_queue sq;
	struct verbs_receive_queue rq;
	struct verbs_windows windows;

	/* A signalled empty Write, whose completion implies those of the unhurried Sends before it. */
	struct fabric_work reaper;
	struct timer reap_timer;

	/* Empty Writes that make a siw listener notice the first message. */
	struct fabric_work wakeup;
	struct timer wakeup_timer;
	uint64_t wakeup_delay;

	/* Runs for each completion on a closing connection. */
	void (*draining)(struct verbs_io *io);
};

void verbs_io_init(struct verbs_io *io);
/* Posts `count` receives in memory that has just been registered. */
void verbs_io_add_receives(struct verbs_io *io, const struct ibv_mr *mr, uint8_t *memory, uint32_t count);
/* Reports the connection as established, and then delivers the messages that came before. */
void verbs_io_start(struct verbs_io *io, bool is_passive, const uint8_t *private_data, uint32_t length);
/* The connection is closing. Drops the work that the device has not got. */
void verbs_io_stop(struct verbs_io *io);

/* For struct fabric_ops. */
void verbs_io_post(struct fabric_conn *base, struct fabric_work *work);
void verbs_io_hurry(struct fabric_conn *base);
uint32_t verbs_io_grant_key(struct fabric_conn *base, uint32_t slot, uint8_t *data, uint32_t length,
			    bool peer_writes);
bool verbs_io_revoke_key(struct fabric_conn *base, uint32_t slot, struct fabric_work *work);

/* Receive buffers start on cache lines. */
static inline size_t verbs_receive_stride(const struct verbs_io *io)
{
	return align_up(io->rq.size, 64);
}
