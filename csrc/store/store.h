/*
 * The storage behind a LUN. A store belongs to one reactor, and never blocks it on a device.
 *
 * Another reactor reaches the same storage through a channel, which is a store too. Reads and writes stay on
 * their channel. Flushes go to the first store, so each covers every channel and all share its failure.
 */
#pragma once

#include <stdatomic.h>

#include "block/request.h"
#include "reactor/workers.h"

struct store;

/* The error of a store that gateways share, when this one may not use it. No errno value is this large. */
#define STORE_NOT_OWNED 4096

/*
 * The caller fills in `block`, within the store's size and in whole blocks. Trimmed blocks read as zeroes
 * only if `holes_zero` is set. A short transfer is an error.
 */
struct store_request {
	struct block_request block;

	/* The rest is the store's. */
	struct store *store;
	struct list_node node;
	uint64_t moved; /* bytes transferred so far */
	uint64_t time;  /* when it went to the device; in a simulation, when it is due */
	union {
		struct job job;      /* on a thread */
		struct ring *ring;   /* in io_uring */
		struct task message; /* between a channel and the first store, for a flush */
	};
};

struct store_length {
	uint64_t found;  /* of the file or device */
	uint64_t intact; /* the store's size, or less once it has shrunk: no request may end beyond this */
};

struct store_ops {
	/* Ends in store_complete, now or later. Only one flush is in progress at a time. */
	void (*submit)(struct store *store, struct store_request *request);
	/* Returns 0 or an errno value. */
	int (*grow)(struct store *store, uint64_t size);
	/* Frees the store, and then defers `closed`. */
	void (*close)(struct store *store, struct task *closed);
	/* NULL if nobody else can change the length. */
	struct store_length (*measure)(struct store *store);
	struct store *(*open_channel)(struct store *first, struct reactor *reactor, uint32_t index);
};

struct store {
	const struct store_ops *ops;
	struct reactor *reactor;
	struct store *first; /* itself, unless it is a channel */
	const char *method;  /* how it does I/O, for the log */
	uint64_t size;
	bool thin, holes_zero;
	bool has_fua;        /* the back end honours BLOCK_FUA; otherwise a flush follows the write */
	bool writes_through; /* it has no cache, so BLOCK_FUA adds nothing and no flush can fail */
	/* If gateways share it: until then, no other one serves it. It is on the real clock. */
	_Atomic uint64_t lease_end;

	/*
	 * Linux reports lost writes to one flush and then forgets them, so a later flush would succeed
	 * without them. Hence the first failure is kept, and only one flush runs at a time. A channel
	 * uses these fields of the first store.
	 */
	_Atomic int flush_error;
	struct store_request flush;
	struct list flushing, awaiting_flush;
	bool flush_busy;
};

/*
 * On the thread of `reactor`, before any request, and one at a time. Each channel has its own `index`, from 1
 * on, and is closed before `first`. NULL if memory is short.
 */
struct store *store_open_channel(struct store *first, struct reactor *reactor, uint32_t index);

/* `done` may run inside this call. */
void store_submit(struct store *store, struct store_request *request);

/*
 * The file or device is already that large. Returns 0 or an errno value. Channels grow after the first store,
 * one at a time, and cannot fail. No request may use the new blocks before all have grown.
 */
int store_grow(struct store *store, uint64_t size);

/* If this or a request finds that the store has shrunk, the lost blocks fail until it is closed. */
struct store_length store_measure(struct store *store);

/* With no request in progress, and not from a request's `done`. It does not flush. */
static inline void store_close(struct store *store, struct task *closed)
{
	INVARIANT(!store->flush_busy && list_is_empty(&store->awaiting_flush));
	store->ops->close(store, closed);
}

/* For back ends. */
void store_init(struct store *store, const struct store_ops *ops, struct reactor *reactor, uint64_t size);
void store_complete(struct store_request *request, int error);
/* Adds to a BLOCK_STATUS answer that has `*count` extents so far. False once it is full. */
bool store_add_extent(struct block_request *block, uint32_t *count, uint64_t length, bool hole);
