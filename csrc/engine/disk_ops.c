/* SCSI target devices and their LUNs as objects. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "engine/ceph_ops.h"
#include "engine/lun_object.h"
#include "store/file.h"
#include "store/rbd.h"
#include "store/sim.h"

struct disk_target_object {
	struct object object;
	struct disk_target *target;
	struct list_node in_directory;
	uint64_t id;
	uint32_t queue_count;
	const struct shard *shards[ISERD_MAX_QUEUES];
};

/* Every target that has a handle, for the logins on all reactors. */
static pthread_mutex_t directory_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list directory = {{&directory.head, &directory.head}};

static void close_target(struct object *object, struct call *call)
{
	struct disk_target_object *disk = container_of(object, struct disk_target_object, object);
	pthread_mutex_lock(&directory_lock);
	list_remove(&disk->in_directory);
	pthread_mutex_unlock(&directory_lock);
	disk_target_release(disk->target);
	free(disk);
	reply_close(call);
}

const struct object_type disk_target_type = {.close = close_target};

static struct disk_queue *queue_on(const struct disk_target_object *disk, const struct shard *shard)
{
	for (uint32_t index = 0; index < disk->queue_count; index++)
		if (disk->shards[index] == shard)
			return disk_target_queue(disk->target, index);
	return NULL;
}

struct disk_queue *call_find_disk_queue(const struct call *call, uint64_t id, struct disk_target **target)
{
	struct disk_queue *queue = NULL;
	pthread_mutex_lock(&directory_lock);
	list_for_each(disk, &directory, struct disk_target_object, in_directory) {
		queue = disk->id == id ? queue_on(disk, call->shard) : NULL;
		if (queue) {
			*target = disk->target;
			disk_target_retain(*target);
			break;
		}
	}
	pthread_mutex_unlock(&directory_lock);
	return queue;
}

struct disk_access call_disk_access(const struct call *call, struct iserd_access access)
{
	const uint16_t *luns = (const uint16_t *)(const void *)call->data;
	uint32_t count = (uint32_t)(call->data_size / sizeof *luns / (access.renumbered ? 2 : 1));
	return (struct disk_access){.read_only = access.read_only,
				    .all_luns = access.all_luns,
				    .luns = luns,
				    .lun_count = count,
				    .throttle = access.throttle,
				    .is_named = access.is_named,
				    .numbers = access.renumbered ? luns + count : NULL};
}

/* False if the arguments name too many reactors, or one that the engine lacks. */
static bool find_shards(struct disk_target_object *disk, struct reactor **reactors, const struct call *call,
			const struct iserd_disk_target_args *args)
{
	if (args->more_queues >= ISERD_MAX_QUEUES)
		return false;
	disk->queue_count = 1 + args->more_queues;
	for (uint32_t index = 0; index < disk->queue_count; index++) {
		disk->shards[index] = index ? call_find_shard(call, args->reactors[index - 1]) : call->shard;
		if (!disk->shards[index])
			return false;
		reactors[index] = shard_reactor(disk->shards[index]);
	}
	return true;
}

void op_disk_target_create(struct call *call, const struct iserd_disk_target_args *args)
{
	struct disk_target_object *disk = call_new_object(call, disk_target);
	if (!disk)
		return;
	struct reactor *reactors[ISERD_MAX_QUEUES];
	bool is_valid = find_shards(disk, reactors, call, args);
	disk->target = is_valid ? disk_target_create(reactors, disk->queue_count) : NULL;
	if (!disk->target) {
		free(disk);
		call_fail_errno(call, is_valid ? ENOMEM : EINVAL);
		return;
	}
	disk->id = args->id;
	pthread_mutex_lock(&directory_lock);
	list_append(&directory, &disk->in_directory);
	pthread_mutex_unlock(&directory_lock);
	reply_disk_target_create(call, &disk->object);
}

void op_disk_target_initiators(struct call *call, struct disk_target_object *disk)
{
	uint32_t count;
	struct iserd_initiator_stats *all = disk_target_initiators(disk->target, &count);
	if (all)
		reply_disk_target_initiators(call, all, count * sizeof *all);
	else
		call_fail_errno(call, ENOMEM);
	free(all);
}

static void close_lun(struct object *object, struct call *call)
{
	struct lun_object *lun = container_of(object, struct lun_object, object);
	call_fail(call_unpark(&lun->watching), ECANCELED, "the LUN has been closed");
	if (lun->is_shared)
		gateway_close(lun);
	lun->closing = call;
	disk_lun_close(lun->lun);
}

const struct object_type lun_type = {.close = close_lun};

static void fail_open(struct task *task)
{
	struct lun_object *lun = container_of(task, struct lun_object, store_closed);
	call_fail(lun->opening, lun->error, "%s",
		  lun->error == EBADMSG  ? "its saved reservations contradict each other"
		  : lun->error == EEXIST ? "the LUN that had its ID is still open"
					 : errno_text(lun->error));
	free(lun);
}

static void lun_closed(struct disk_lun_owner *owner, int flush_error)
{
	struct lun_object *lun = container_of(owner, struct lun_object, owner);
	if (lun->opening) {
		fail_open(&lun->store_closed);
		return;
	}
	ceph_object_release(lun->client);
	if (flush_error)
		call_fail_errno(lun->closing, flush_error);
	else
		reply_close(lun->closing);
	free(lun);
}

static void lun_ready(struct disk_lun_owner *owner, int error)
{
	struct lun_object *lun = container_of(owner, struct lun_object, owner);
	if (lun->opening && error) {
		lun->error = error;
		disk_lun_close(lun->lun);
	} else if (lun->opening) {
		reply_disk_lun_open(call_unpark(&lun->opening), &lun->object);
	} else if (error) {
		call_fail_errno(call_unpark(&lun->configuring), error);
	} else {
		reply_disk_lun_configure(call_unpark(&lun->configuring));
	}
}

/* Every watch reports the change until it is saved, so an abandoned watch loses nothing. */
static void answer_watch(struct lun_object *lun)
{
	const struct disk_reservations *unsaved = lun->unsaved;
	if (unsaved)
		reply_disk_lun_watch(call_unpark(&lun->watching), &unsaved->head, unsaved->registrations,
				     unsaved->head.count * sizeof unsaved->registrations[0]);
}

static void save_reservations(struct disk_lun_owner *owner, const struct disk_reservations *reservations)
{
	struct lun_object *lun = container_of(owner, struct lun_object, owner);
	lun->unsaved = reservations;
	answer_watch(lun);
}

static struct store *open_store(struct call *call, const struct iserd_lun_args *args, uint32_t queue_count)
{
	if (args->sharing)
		return rbd_store_open(call->reactor, args->settings.size);
	int fd = call_take_fd(call);
	if (fd < 0)
		return sim_store_open(call->reactor, args->settings.size);
	struct file_traits traits = {.size = args->settings.size,
				     .block_size = args->block_size,
				     .sector_size = args->sector_size,
				     .more_channels = queue_count - 1,
				     .writable = args->writable,
				     .direct = args->direct,
				     .in_memory = args->in_memory,
				     .markable = args->markable,
				     .thin = args->thin};
	return file_store_open(call->reactor, fd, call_take_second_fd(call), &traits);
}

void op_disk_lun_open(struct call *call, struct disk_target_object *disk, const struct iserd_lun_args *args)
{
	uint64_t size = args->settings.size;
	if (args->id >= ISERD_LUNS || (args->block_size != 512 && args->block_size != 4096) || !size ||
	    size % args->block_size || !(args->writable || args->settings.read_only)) {
		call_fail(call, EINVAL, "no LUN can have this ID, size or access");
		return;
	}
	struct lun_object *lun = malloc(sizeof *lun);
	struct store *store = lun ? open_store(call, args, disk->queue_count) : NULL;
	if (!store) {
		free(lun);
		call_fail(call, ENOMEM, "out of memory");
		return;
	}
	log_debug("%.*s does its I/O by %s", (int)sizeof args->name, args->name, store->method);
	*lun = (struct lun_object){.object.type = &lun_type,
				   .owner = {save_reservations, lun_closed, lun_ready, gateway_claimed},
				   .is_shared = args->sharing != ISERD_UNSHARED,
				   .store = store,
				   .opening = call,
				   .store_closed.run = fail_open};
	int error =
		disk_lun_open(disk->target, args, store, call->data, call->data_size, &lun->owner, &lun->lun);
	if (error) {
		lun->error = error;
		store_close(store, &lun->store_closed);
	}
}

void op_disk_lun_configure(struct call *call, struct lun_object *lun, const struct iserd_lun_settings *args)
{
	if (lun->configuring) {
		call_fail(call, EBUSY, "its last change has not taken effect yet");
		return;
	}
	lun->configuring = call;
	int error = disk_lun_configure(lun->lun, args);
	if (error)
		call_fail_errno(call_unpark(&lun->configuring), error);
}

void op_disk_lun_stats(struct call *call, struct lun_object *lun)
{
	struct iserd_lun_stats stats;
	disk_lun_stats(lun->lun, &stats);
	reply_disk_lun_stats(call, &stats);
}

void op_disk_lun_watch(struct call *call, struct lun_object *lun)
{
	call_park(&lun->watching, call);
	answer_watch(lun);
}

void op_disk_lun_saved(struct call *call, struct lun_object *lun, const uint32_t *outcome)
{
	lun->unsaved = NULL;
	disk_lun_saved(lun->lun, *outcome);
	reply_disk_lun_saved(call);
}

static bool require_simulated(struct call *call, const struct lun_object *lun)
{
	if (store_is_simulated(lun->store))
		return true;
	call_fail(call, EINVAL, "its store is a real one");
	return false;
}

void op_disk_lun_simulate(struct call *call, struct lun_object *lun, const struct iserd_simulate_args *args)
{
	if (!require_simulated(call, lun))
		return;
	sim_store_behave(lun->store, &(struct sim_behaviour){.seed = args->seed,
							     .max_delay = args->max_delay,
							     .write_delay = args->write_delay,
							     .stalled = args->stalled});
	disk_lun_order_inquiries(lun->lun, args->orders_inquiries);
	disk_lun_hold_for_old_writes(lun->lun, !args->orders_inquiries && !args->ignores_old_writes);
	reply_disk_lun_simulate(call);
}

void op_disk_lun_crash(struct call *call, struct lun_object *lun)
{
	if (!require_simulated(call, lun))
		return;
	sim_store_crash(lun->store);
	reply_disk_lun_crash(call);
}
