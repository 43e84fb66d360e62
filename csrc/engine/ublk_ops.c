/* The queues of ublk devices as objects. */
#include <errno.h>
#include <stdlib.h>

#include "engine/volume_ops.h"
#include "ublk/ublk.h"

struct ublk_object {
	struct object object;
	struct ublk_queue *queue;
	struct call *watching;
	bool has_ended;
	int error;
};

static void tell_watcher(struct ublk_object *ublk)
{
	struct call *call = call_unpark(&ublk->watching);
	if (ublk->error)
		call_fail(call, ublk->error, "the ublk driver refused a command: %s",
			  errno_text(ublk->error));
	else
		reply_ublk_watch(call);
}

static void on_ended(void *owner, int error)
{
	struct ublk_object *ublk = owner;
	ublk->has_ended = true;
	ublk->error = error;
	tell_watcher(ublk);
}

static void close_ublk(struct object *object, struct call *call)
{
	struct ublk_object *ublk = container_of(object, struct ublk_object, object);
	call_fail(call_unpark(&ublk->watching), EBADF, "it has been closed");
	ublk_close(ublk->queue);
	free(ublk);
	reply_close(call);
}

const struct object_type ublk_type = {.close = close_ublk};

/* Fails the call if it returns NULL. */
static struct object *open_queue(struct call *call, struct volume_queue *volume)
{
	struct ublk_object *ublk = call_new_object(call, ublk);
	if (!ublk)
		return NULL;
	int error = ublk_open(&ublk->queue, call->reactor, volume, on_ended, ublk);
	if (!error)
		return &ublk->object;
	free(ublk);
	call_fail(call, error, "cannot set up a ublk queue: %s", errno_text(error));
	return NULL;
}

void op_ublk_open(struct call *call, struct volume_object *volume)
{
	struct object *object = open_queue(call, volume_object_queue(volume));
	if (object)
		reply_ublk_open(call, object);
}

void op_ublk_open_empty(struct call *call)
{
	struct object *object = open_queue(call, NULL);
	if (object)
		reply_ublk_open_empty(call, object);
}

void op_ublk_fetch(struct call *call, struct ublk_object *ublk, const uint32_t *index)
{
	int error = ublk_fetch(ublk->queue, call_take_fd(call), (uint16_t)*index);
	if (error)
		call_fail(call, error, "cannot serve ublk queue %u: %s", *index,
			  errno_text(ublk->error ? ublk->error : error));
	else
		reply_ublk_fetch(call);
}

void op_ublk_set_failing(struct call *call, struct ublk_object *ublk, const uint32_t *fails)
{
	ublk_set_failing(ublk->queue, *fails);
	reply_ublk_set_failing(call);
}

void op_ublk_watch(struct call *call, struct ublk_object *ublk)
{
	call_park(&ublk->watching, call);
	if (ublk->has_ended)
		tell_watcher(ublk);
}
