/* A call from the control plane, and the objects that calls act on. All of it runs on one reactor. */
#pragma once

#include "base/log.h"
#include "iserd.h"
#include "reactor/reactor.h"

struct shard; /* one reactor's share of the engine */

/*
 * A call ends exactly once, now or later: by call_fail(), or by its operation's reply_name() in
 * engine/operations.h. It is gone afterwards. Ending a NULL call does nothing.
 */
struct call {
	struct reactor *reactor;
	struct shard *shard;
	const uint8_t *data; /* followed by a NUL */
	size_t data_size;
	uint8_t *lent; /* the caller's own memory, or NULL */
	size_t lent_size;
};

/* The first member of every struct kind_object. */
struct object {
	const struct object_type *type;
	uint64_t handle;
	struct scsi_link *link; /* for the operations on a LINK; NULL until a login has made one */
};

struct object_type {
	/* The handle is gone. Fails the waiting calls, releases everything, and ends with reply_close(). */
	void (*close)(struct object *object, struct call *call);
	/* Optional: the type of the struct that this one starts with. Its operations apply too. */
	const struct object_type *base;
};

/* A zeroed struct kind_object with its type set. If memory is short, fails the call and returns NULL. */
#define call_new_object(call, kind)                                                                          \
	((struct kind##_object *)call_allocate_object(call, &kind##_type, sizeof(struct kind##_object)))
void *call_allocate_object(struct call *call, const struct object_type *type, size_t size);

/* Another object on the call's reactor. NULL if the handle is stale, or if `type` is given and differs. */
struct object *call_find(const struct call *call, uint64_t handle, const struct object_type *type);

/* The engine's shard with this index, or NULL. In a simulated engine all shards have one reactor. */
struct shard *call_find_shard(const struct call *call, uint32_t index);
struct reactor *shard_reactor(const struct shard *shard);
/*
 * Continues the call on that shard, where a handle that it gives then belongs. If the call is there already,
 * `arrived` runs inside this one.
 */
void call_move(struct call *call, struct shard *shard, void (*arrived)(struct call *call, void *context),
	       void *context);

/* The descriptor that came with the call, or -1. One that is not taken is closed with the call. */
int call_take_fd(struct call *call);
int call_take_second_fd(struct call *call);

void call_fail(struct call *call, int error, const char *format, ...) PRINTF_LIKE(3, 4);
/* Fails the call with the errno value's own text. */
void call_fail_errno(struct call *call, int error);

/* For BYTES that are built in place. Ask once. The space is 8-byte aligned, or NULL if memory is short. */
uint8_t *call_result_space(struct call *call, size_t size);
void call_reply_in_place(struct call *call, size_t size);

/* For the reply_name() functions only, which supply `op` and the result's type. */
void call_reply(struct call *call, enum iserd_op op, const void *value, size_t value_size, const void *bytes,
		size_t size);
/* If the object cannot be given a handle, it is closed and the call fails. */
void call_reply_handle(struct call *call, enum iserd_op op, struct object *object);

/* Keeps `call` in `*slot` for a later reply. A call that was waiting there fails. */
void call_park(struct call **slot, struct call *call);

/* Empties the slot. Returns NULL if no call was waiting. */
static inline struct call *call_unpark(struct call **slot)
{
	struct call *call = *slot;
	*slot = NULL;
	return call;
}
