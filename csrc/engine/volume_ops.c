/* Volumes as objects, and their front ends. */
#include "engine/volume_ops.h"

#include <errno.h>
#include <stdlib.h>

#include "engine/peer_ops.h"
#include "load/load.h"
#include "nbd/nbd.h"

struct volume_object {
	struct object object;
	struct volume volume;
	struct scsi_paths paths;
	struct call *watching, *draining, *closing;
	struct iserd_invalidations invalidations;
	bool invalidations_changed;
};

struct volume_queue *volume_object_queue(struct volume_object *owner)
{
	return &owner->volume.queue;
}

static struct volume_object *owner_of(struct volume *volume)
{
	return container_of(volume, struct volume_object, volume);
}

static void tell_watcher(struct volume_object *owner, bool changed)
{
	owner->invalidations_changed |= changed;
	if (!owner->invalidations_changed || !owner->watching)
		return;
	owner->invalidations_changed = false;
	owner->invalidations.lost_write = volume_has_lost_write(&owner->volume);
	owner->invalidations.avoided = owner->volume.queue.avoided;
	for (uint32_t index = 0; index < ISERD_ROUTES; index++) {
		const struct iserd_route_problem *problem = &owner->volume.queue.stats.routes[index];
		owner->invalidations.sickness[index] =
			problem->ongoing ? problem->sickness : ISERD_NEVER_SICK;
	}
	reply_volume_watch(call_unpark(&owner->watching), &owner->invalidations);
}

static void on_invalidated(struct volume *volume, uint32_t index)
{
	struct volume_object *owner = owner_of(volume);
	owner->invalidations.counts[index]++;
	owner->invalidations.stops[index] = owner->paths.each[index].stops;
	tell_watcher(owner, true);
}

static void on_changed(struct volume *volume)
{
	tell_watcher(owner_of(volume), true);
}

static void on_drained(struct volume *volume, int error)
{
	struct call *call = call_unpark(&owner_of(volume)->draining);
	if (error == ENODATA)
		call_fail(call, error,
			  "the target has lost a write, which the disk's next flush will report");
	else if (error)
		call_fail(call, error, "its last flush failed, so writes may be lost: %s", errno_text(error));
	else
		reply_volume_drain(call);
}

static void on_closed(struct volume *volume)
{
	struct volume_object *object = owner_of(volume);
	list_remove(&object->paths.node);
	peer_put(volume->queue.peer);
	reply_close(object->closing);
	free(object);
}

static void close_volume(struct object *object, struct call *call)
{
	struct volume_object *volume = container_of(object, struct volume_object, object);
	call_fail(call_unpark(&volume->watching), EBADF, "it has been closed");
	on_drained(&volume->volume, ESHUTDOWN);
	volume->closing = call;
	volume_close(&volume->volume);
}

const struct object_type volume_type = {.close = close_volume};

static bool is_usable(const struct iserd_volume_args *args)
{
	uint32_t block = args->block_size;
	return block && block <= ISERD_MAX_BLOCK_SIZE && !(block & (block - 1)) && args->max_transfer &&
	       args->max_transfer <= ISERD_MAX_TRANSFER && args->size <= INT64_MAX &&
	       !((args->size | args->max_transfer | args->max_unmap | args->max_write_same) & (block - 1));
}

void op_volume_create(struct call *call, struct peer_object *peer, const struct iserd_volume_args *args)
{
	struct volume_object *volume = calloc(1, sizeof *volume);
	int error = !volume ? ENOMEM : is_usable(args) ? 0 : EINVAL;
	if (!error)
		error = volume_init(&volume->volume, &peer->peer, &volume->paths.block, args,
				    (const char *)call->data);
	if (error) {
		free(volume);
		call_fail(call, error, "cannot set up the export: %s", errno_text(error));
		return;
	}
	peer_hold(peer);
	scsi_paths_init(&volume->paths, &peer->deferred_errors);
	volume->object.type = &volume_type;
	volume->volume.invalidated = on_invalidated;
	volume->volume.changed = on_changed;
	volume->volume.drained = on_drained;
	volume->volume.closed = on_closed;
	/* Even if this closes the volume, it is freed only later. */
	reply_volume_create(call, &volume->object);
	volume->volume.id = volume->object.handle;
}

void op_volume_configure(struct call *call, struct volume_object *owner, const struct iserd_volume_args *args)
{
	if (!is_usable(args) || args->block_size != owner->volume.args.block_size) {
		call_fail(call, EINVAL, "the LUN's limits cannot be used");
		return;
	}
	volume_configure(&owner->volume, args);
	reply_volume_configure(call);
}

void op_volume_set_route(struct call *call, struct volume_object *owner, const struct iserd_route_args *args)
{
	struct volume *volume = &owner->volume;
	struct scsi_link *link = call_find_link(call, args->link);
	if (args->index >= ISERD_ROUTES ||
	    (link && ((struct link_binding *)link->owner)->peer != volume->queue.peer)) {
		call_fail(call, EINVAL, "the route belongs to another target");
		return;
	}
	if (!link || args->invalidations == owner->invalidations.counts[args->index]) {
		scsi_path_connect(&owner->paths.each[args->index], link, args->lun);
		volume_set_identity_page(&volume->queue, args->index, call->data, call->data_size);
		if (link)
			volume_set_route(&volume->queue, args->index, args->rank);
	}
	if (!link && args->is_removed)
		volume_forget_route(&volume->queue, args->index);
	if (args->was_reset)
		volume_suspect_restart(volume);
	reply_volume_set_route(call);
}

void op_volume_drain_route(struct call *call, struct volume_object *owner, const uint32_t *index)
{
	if (*index >= ISERD_ROUTES) {
		call_fail_errno(call, EINVAL);
		return;
	}
	uint32_t state = volume_drain_route(&owner->volume.queue, *index);
	reply_volume_drain_route(call, &state);
}

void op_volume_watch(struct call *call, struct volume_object *owner)
{
	call_park(&owner->watching, call);
	tell_watcher(owner, false);
}

void op_volume_set_in_doubt(struct call *call, struct volume_object *owner)
{
	uint32_t count = (uint32_t)(call->data_size / sizeof(struct iserd_range));
	if (volume_inherit_in_doubt(&owner->volume, call->data, count))
		call_fail(call, ENOMEM, "out of memory");
	else
		reply_volume_set_in_doubt(call);
}

void op_volume_drain(struct call *call, struct volume_object *owner)
{
	struct volume *volume = &owner->volume;
	if (volume->draining) {
		call_fail(call, EALREADY, "it is draining already");
		return;
	}
	owner->draining = call;
	volume_drain(volume);
}

void op_volume_stats(struct call *call, struct volume_object *owner)
{
	struct iserd_volume_stats stats;
	volume_read_stats(&owner->volume, &stats);
	reply_volume_stats(call, &stats);
}

struct volume_io {
	struct volume_request request;
	struct call *call;
};

_Static_assert(sizeof(struct iserd_extent) == sizeof(struct block_extent),
	       "extents cross the seam as they are");

static void on_io_done(struct block_request *block)
{
	struct volume_io *io = container_of(block, struct volume_io, request.block);
	if (block->error)
		call_fail_errno(io->call, block->error);
	else if (block->op == BLOCK_STATUS)
		call_reply_in_place(io->call, block->extents * sizeof(struct block_extent));
	else
		call_reply_in_place(io->call, block->op == BLOCK_READ && !io->call->lent ? block->length : 0);
	free(io);
}

void op_volume_io(struct call *call, struct volume_object *owner, const struct iserd_io_args *args)
{
	static const enum block_op ops[] = {
		[ISERD_VOLUME_READ] = BLOCK_READ,   [ISERD_VOLUME_WRITE] = BLOCK_WRITE,
		[ISERD_VOLUME_FLUSH] = BLOCK_FLUSH, [ISERD_VOLUME_TRIM] = BLOCK_TRIM,
		[ISERD_VOLUME_ZERO] = BLOCK_ZERO,   [ISERD_VOLUME_STATUS] = BLOCK_STATUS,
	};
	if (args->op >= ARRAY_SIZE(ops) ||
	    (ops[args->op] <= BLOCK_WRITE && args->length > ISERD_MAX_REQUEST) ||
	    (call->lent ? call->lent_size != args->length
			: call->data_size != (ops[args->op] == BLOCK_WRITE ? args->length : 0))) {
		call_fail_errno(call, EINVAL);
		return;
	}
	struct block_request block = {
		.op = ops[args->op],
		.flags = (args->fua ? BLOCK_FUA : 0) | (args->keep_allocated ? BLOCK_KEEP_ALLOCATED : 0),
		.offset = args->offset,
		.length = args->length,
		.data = call->lent ? call->lent : (uint8_t *)call->data,
		.extents = ISERD_MAX_EXTENTS,
		.done = on_io_done,
	};
	if (block.op == BLOCK_READ && !call->lent)
		block.data = call_result_space(call, args->length);
	else if (block.op == BLOCK_STATUS)
		block.data = call_result_space(call, ISERD_MAX_EXTENTS * sizeof(struct block_extent));
	struct volume_io *io = block.data ? calloc(1, sizeof *io) : NULL;
	if (!io) {
		call_fail(call, ENOMEM, "out of memory");
		return;
	}
	io->call = call;
	io->request.block = block;
	if (args->internal && block.op == BLOCK_FLUSH)
		volume_submit_internal(&owner->volume, &io->request, FROM_OWNER);
	else
		volume_submit(&owner->volume.queue, &io->request);
}

static void on_load_ended(void *call, const struct iserd_load_result *result, int error)
{
	if (error)
		call_fail_errno(call, error);
	else
		reply_volume_load(call, result);
}

void op_volume_load(struct call *call, struct volume_object *owner, const struct iserd_load_args *args)
{
	int error = load_start(&owner->volume, args, on_load_ended, call);
	if (error)
		on_load_ended(call, NULL, error);
}

static void on_client_ended(void *call, const char *problem)
{
	if (problem)
		call_fail(call, EPROTO, "%s", problem);
	else
		reply_nbd_serve(call, NULL, 0);
}

void op_nbd_serve(struct call *call, struct volume_object *owner, const struct iserd_nbd_args *args)
{
	int error = nbd_serve(&owner->volume.queue, call_take_fd(call), args, on_client_ended, call);
	if (error)
		call_fail_errno(call, error);
}
