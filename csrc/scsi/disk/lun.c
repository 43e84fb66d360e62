/* A logical unit's life: added, changed and removed while initiators are logged in. */
#include "scsi/disk/lun.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/stats.h"
#include "scsi/disk/nexus.h"
#include "scsi/disk/remote_io.h"
#include "scsi/disk/reservations.h"
#include "scsi/disk/task.h"

#define SCRATCH_SIZE (4 * SCRATCH_CHUNK)

void lun_wake(struct lun_queue *part)
{
	struct disk_queue *queue = part->queue;
	INVARIANT(target_is_locked(queue->target));
	if (part->is_closed)
		return;
	if (queue == queue->target->locker) {
		lun_recheck(part);
	} else if (!list_is_linked(&part->woken)) {
		list_append(&queue->woken_luns, &part->woken);
		queue_wake(queue);
	}
}

void lun_wake_all(struct disk_lun *lun)
{
	lun_for_each_part(part, lun)
		lun_wake(part);
}

static void flushed(struct block_request *block)
{
	struct disk_lun *lun = container_of(block, struct disk_lun, flush.block);
	queue_lock_all(lun_first_queue(lun));
	if (block->error)
		problems_note_failure(lun->parts, block);
	lun->flushing = false;
	queue_unlock(lun_first_queue(lun));
	lun_recheck(lun->parts);
}

static void free_lun(struct disk_lun *lun)
{
	lun_for_each_part(part, lun) {
		pool_destroy(&part->scratch);
		arena_unmap(&part->scratch_memory);
	}
	free(lun->parts);
	free(lun->reservations);
	free(lun);
}

/* The first part closes last, and frees the LUN. */
static void store_closed(struct task *task)
{
	struct lun_queue *part = container_of(task, struct lun_queue, store_closed);
	struct disk_lun *lun = part->lun;
	struct disk_target *target = lun->target;
	struct disk_queue *queue = part->queue;
	task_cancel(&part->recheck);
	timer_stop(&part->review);
	queue_lock_all(queue);
	list_remove(&part->woken);
	bool is_last = --lun->open_parts == 0;
	lun_wake(lun->parts);
	/* Once this unlocks, the first queue may free the LUN and release the target. */
	disk_target_retain(target);
	queue_unlock(queue);
	disk_target_release(target);
	if (!is_last)
		return;
	struct disk_lun_owner *owner = lun->owner;
	int flush_error = lun->flush.block.error;
	INVARIANT(part == lun->parts && !lun->blocked_count && !lun->copies && !lun->saving);
	free_lun(lun);
	disk_target_release(target);
	owner->closed(owner, flush_error);
}

/* Unlocks. */
static void close_part(struct lun_queue *part)
{
	part->is_closed = true;
	queue_unlock(part->queue);
	if (part->store)
		store_close(part->store, &part->store_closed);
	else
		task_defer(part->queue->reactor, &part->store_closed);
	part->store = NULL;
}

/* Unlocks. */
static void start_flush(struct disk_lun *lun)
{
	lun->flush_wanted = false;
	lun->flushing = true;
	lun->flush.block = (struct block_request){.op = BLOCK_FLUSH, .done = flushed};
	lun->flush_submitted = lun_first_queue(lun)->reactor->now;
	lun_submit(lun->parts, &lun->flush);
}

/* The last flush follows the last write of every queue. */
static bool must_stay_open(const struct lun_queue *part)
{
	const struct disk_lun *lun = part->lun;
	return !list_is_empty(&part->tasks) || lun->remote_ios || lun->change.apply ||
	       (part == lun->parts && lun->open_parts > 1);
}

static void recheck(struct task *task)
{
	struct lun_queue *part = container_of(task, struct lun_queue, recheck);
	struct disk_lun *lun = part->lun;
	bool is_first = part == lun->parts;
	queue_lock_all(part->queue);
	disk_tasks_unblock(part);
	const struct disk_reservations *to_save = is_first ? lun->to_save : NULL;
	if (to_save)
		lun->to_save = NULL;
	bool is_claimed = is_first && lun->gateway.has_new_claim;
	if (is_claimed)
		lun->gateway.has_new_claim = false;
	bool waits = part->is_closed || (is_first && lun->flushing) || (lun->closing && must_stay_open(part));
	if (!waits && is_first && lun->flush_wanted)
		start_flush(lun);
	else if (!waits && lun->closing)
		close_part(part);
	queue_unlock(part->queue);
	if (to_save)
		lun->owner->save(lun->owner, to_save);
	if (is_claimed)
		lun->owner->claimed(lun->owner);
}

void lun_set_mode(struct disk_lun *lun, struct lun_mode mode)
{
	INVARIANT(target_is_locked(lun->target));
	/* Initiators send no flush to a disk without a cache, so its contents are flushed now. */
	if (lun->mode.write_cache && !mode.write_cache) {
		lun->flush_wanted = true;
		lun_wake(lun->parts);
	}
	lun->mode = mode;
}

void lun_reset_mode(struct disk_lun *lun)
{
	lun_set_mode(lun, (struct lun_mode){.write_cache = lun->args.settings.write_cache});
}

/* Changes. Each follows every call that the control plane has sent to any of the reactors before it. */

static void finish_change(struct disk_lun *lun)
{
	struct lun_change *change = &lun->change;
	queue_lock_all(lun_first_queue(lun));
	if (lun->closing) {
		change->error = ECANCELED;
		lun_wake_all(lun);
	}
	if (!change->error)
		change->apply(lun);
	change->apply = NULL;
	queue_unlock(lun_first_queue(lun));
	if (lun->owner->ready)
		lun->owner->ready(lun->owner, change->error);
}

static void pass_change_on(struct disk_lun *lun)
{
	struct lun_change *change = &lun->change;
	change->at = (change->at + 1) % lun->target->queue_count;
	reactor_post(lun->target->queues[change->at].reactor, &change->message);
}

/* Gives the queue a channel to the store, of the new size. */
static void on_change(struct task *message)
{
	struct disk_lun *lun = container_of(message, struct disk_lun, change.message);
	struct lun_change *change = &lun->change;
	struct lun_queue *part = &lun->parts[change->at];
	if (part == lun->parts) {
		finish_change(lun);
		return;
	}
	if (!part->store)
		part->store = store_open_channel(lun->store, part->queue->reactor, change->at);
	if (!part->store)
		change->error = ENOMEM;
	else if (change->settings.size > part->store->size && !change->error)
		change->error = store_grow(part->store, change->settings.size);
	pass_change_on(lun);
}

static void start_change(struct disk_lun *lun, const struct iserd_lun_settings *settings,
			 void (*apply)(struct disk_lun *lun))
{
	queue_lock_all(lun_first_queue(lun));
	lun->change = (struct lun_change){.message.run = on_change, .settings = *settings, .apply = apply};
	queue_unlock(lun_first_queue(lun));
	if (lun->target->queue_count == 1)
		finish_change(lun);
	else
		pass_change_on(lun);
}

static void set_limits(struct disk_lun *lun, struct iserd_throttle limits)
{
	lun->is_limited = throttle_is_set(limits);
	throttle_configure(&lun->throttle, limits);
}

static void attach(struct disk_lun *lun)
{
	struct disk_target *target = lun->target;
	if (target->by_id[lun->args.id]) {
		lun->change.error = EEXIST;
		return;
	}
	struct list_node *before = target->luns.head.prev;
	while (before != &target->luns.head &&
	       container_of(before, struct disk_lun, node)->args.id > lun->args.id)
		before = before->prev;
	list_insert_after(before, &lun->node);
	target->by_id[lun->args.id] = lun;
	directory_add(lun);
	list_for_each(nexus, &target->nexuses, struct disk_nexus, node) {
		nexus_reset_itl(nexus, lun);
		nexus->luns_changed |= nexus_sees(nexus, lun);
		nexus->lun_count += nexus_sees(nexus, lun);
	}
}

static int init_part(struct lun_queue *part, struct disk_lun *lun)
{
	part->lun = lun;
	part->queue = &lun->target->queues[part - lun->parts];
	part->recheck.run = recheck;
	part->store_closed.run = store_closed;
	list_init(&part->tasks);
	int error = arena_map(&part->scratch_memory, SCRATCH_SIZE);
	return error ? error : pool_init(&part->scratch, part->scratch_memory.base, SCRATCH_SIZE);
}

int disk_lun_open(struct disk_target *target, const struct iserd_lun_args *args, struct store *store,
		  const uint8_t *saved, size_t saved_size, struct disk_lun_owner *owner,
		  struct disk_lun **opened)
{
	if (target->by_id[args->id])
		return EEXIST;
	struct disk_lun *lun = calloc(1, sizeof *lun);
	struct lun_queue *parts = lun ? calloc_cache_lines(target->queue_count * sizeof *parts) : NULL;
	if (!parts) {
		free(lun);
		return ENOMEM;
	}
	lun->target = target;
	lun->owner = owner;
	lun->parts = parts;
	lun->open_parts = target->queue_count;
	lun->store = parts->store = store;
	lun->args = *args;
	lun->block_shift = (uint32_t)__builtin_ctz(args->block_size);
	lun->blocks = args->settings.size >> lun->block_shift;
	lun->args.name[sizeof args->name - 1] = 0;
	lun->mode.write_cache = args->settings.write_cache;
	set_limits(lun, args->settings.throttle);
	gateway_init(lun);

	int error = reservations_parse(saved, saved_size, &lun->reservations);
	lun_for_each_part(part, lun)
		error = error ? error : init_part(part, lun);
	if (error) {
		free_lun(lun);
		return error;
	}
	disk_target_retain(target);
	*opened = lun;
	start_change(lun, &args->settings, attach);
	return 0;
}

static void detach(struct disk_nexus *nexus, const struct disk_lun *lun)
{
	nexus->luns_changed |= nexus_sees(nexus, lun);
	nexus->lun_count -= nexus_sees(nexus, lun);
	list_for_each(task, &nexus->tasks, struct disk_task, in_nexus) {
		if (task->lun != lun)
			continue;
		if (task->abort_state == ABORT_NONE)
			task->abort_state = ABORT_LUN_REMOVED;
		/* The transport may keep these for any length of time, so the LUN does not wait for them. */
		if (task->state < TASK_BLOCKED)
			task->lun = NULL;
	}
}

void disk_lun_close(struct disk_lun *lun)
{
	struct disk_target *target = lun->target;
	queue_lock_all(lun_first_queue(lun));
	lun->closing = true;
	lun->flush_wanted = true;
	if (target->by_id[lun->args.id] == lun) {
		target->by_id[lun->args.id] = NULL;
		list_remove(&lun->node);
		directory_remove(lun);
		list_for_each(nexus, &target->nexuses, struct disk_nexus, node)
			detach(nexus, lun);
	}
	lun_end_saving(lun, ISERD_SAVE_FAILED);
	gateway_end_claims(lun);
	lun_wake_all(lun);
	queue_unlock(lun_first_queue(lun));
}

static void apply_settings(struct disk_lun *lun)
{
	const struct iserd_lun_settings *settings = &lun->change.settings;
	struct iserd_lun_settings *current = &lun->args.settings;
	if (settings->size > current->size) {
		current->size = settings->size;
		lun->blocks = settings->size >> lun->block_shift;
		lun_raise_attention(lun, UA_CAPACITY_CHANGED, NULL);
	}
	if (settings->read_only != current->read_only || settings->write_cache != current->write_cache)
		lun_raise_attention(lun, UA_MODE_CHANGED, NULL);
	if (settings->write_cache != current->write_cache) {
		struct lun_mode mode = lun->mode;
		mode.write_cache = settings->write_cache;
		lun_set_mode(lun, mode);
	}
	current->read_only = settings->read_only;
	current->write_cache = settings->write_cache;
	set_limits(lun, settings->throttle);
	directory_set_realm(lun, settings->realm);
}

int disk_lun_configure(struct disk_lun *lun, const struct iserd_lun_settings *settings)
{
	if (lun->change.apply)
		return EBUSY;
	if (settings->size < lun->args.settings.size || settings->size % lun->args.block_size ||
	    !(lun->args.writable || settings->read_only))
		return EINVAL;
	int error = settings->size > lun->store->size ? store_grow(lun->store, settings->size) : 0;
	if (!error)
		start_change(lun, settings, apply_settings);
	return error;
}

void disk_lun_saved(struct disk_lun *lun, enum iserd_save_outcome outcome)
{
	queue_lock_all(lun_first_queue(lun));
	if (!lun->to_save)
		lun_end_saving(lun, outcome);
	queue_unlock(lun_first_queue(lun));
}

void disk_lun_stats(const struct disk_lun *lun, struct iserd_lun_stats *stats)
{
	struct store_length length = store_measure(lun->store);
	*stats = (struct iserd_lun_stats){
		.flush_error = lun->store->flush_error, .length = length.found, .intact = length.intact};
	queue_lock_all(lun_first_queue(lun));
	lun_for_each_part(part, lun)
		stats_add(&stats->io, &part->stats);
	stats->throttled = throttle_stats(&lun->throttle);
	memcpy(stats->problems, lun->problems.records, sizeof stats->problems);
	queue_unlock(lun_first_queue(lun));
}
