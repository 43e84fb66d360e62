/* A task's way through the disk: ordering, the checks that every command passes, the store, and its end. */
#include "scsi/disk/task.h"

#include <stdlib.h>
#include <string.h>

#include "base/stats.h"
#include "scsi/disk/hold.h"
#include "scsi/disk/nexus.h"

void disk_task_start(struct disk_nexus *nexus, struct disk_task *task)
{
	INVARIANT(!nexus->draining);
	struct disk_queue *queue = task->queue = nexus->queue;
	queue_lock(queue);
	task->nexus = nexus;
	task->lun = nexus_find_lun(nexus, task->lun_field);
	task->is_limited = task->lun && (task->lun->is_limited | nexus->is_limited);
	task->done = nexus->handler->done;
	task->state = TASK_STARTED;
	task->abort_state = ABORT_NONE;
	task->aborted = task->blocks_others = task->owns_data = false;
	atomic_init(&task->abandoned, false);
	task->status = SCSI_GOOD;
	task->sense_length = 0;
	task->length = task->transferred = 0;
	task->lba = task->blocks = 0;
	task->started = queue->reactor->now;
	task->submitted = FOREVER;
	task->scratch.size = 0;
	list_append(&nexus->tasks, &task->in_nexus);
	if (unlikely(!disk_task_decode(task))) {
		task->length = 0;
		/* Such a command skips its LUN's share, so it must not wait, whether it is valid or not. */
		if (hold_spares(task))
			task->attribute = DISK_HEAD_OF_QUEUE;
	}
	task->direction = task->length ? task->command->direction : SCSI_NO_DATA;
	queue_unlock(queue);
}

void disk_task_drop(struct disk_task *task)
{
	INVARIANT(task->state <= TASK_ABORTING);
	queue_lock(task->queue);
	list_remove(&task->in_nexus);
	queue_unlock(task->queue);
}

bool disk_task_is_immediate(const struct disk_task *task)
{
	queue_lock(task->queue);
	bool is_immediate = !task->lun || task->abort_state || hold_spares(task) ||
			    (!(task->command->flags & (ANY_STORE_USE | COPIES_LIST)) &&
			     task->attribute != DISK_ORDERED && !task->lun->blocked_count);
	queue_unlock(task->queue);
	return is_immediate;
}

bool disk_task_has_lun(const struct disk_task *task)
{
	queue_lock(task->queue);
	bool has_lun = task->lun && task->lun == nexus_find_lun(task->nexus, task->lun_field);
	queue_unlock(task->queue);
	return has_lun;
}

static void apply_abort(struct disk_task *task)
{
	task->aborted = task->abort_state == ABORT_SILENTLY;
	if (task->abort_state == ABORT_LUN_REMOVED)
		refuse(task, SENSE_NO_SUCH_LUN);
	else
		refuse_with_status(task, SCSI_TASK_ABORTED);
	queue_check_barriers(task->queue);
}

/* ILLEGAL REQUEST and UNIT ATTENTION are routine, so they are not counted as errors. */
static bool counts_as_error(const struct disk_task *task)
{
	uint8_t key = task->sense_length ? task->sense[task->sense[0] & 2 ? 1 : 2] : SCSI_NO_SENSE;
	return key == SCSI_MEDIUM_ERROR || key == SCSI_HARDWARE_ERROR || key == SCSI_DATA_PROTECT;
}

static inline void record(struct disk_task *task, uint64_t bytes, bool failed)
{
	enum iserd_io_kind kind = task->command->kind;
	uint64_t time = task->queue->reactor->now - task->started;
	stats_record(&task->part->stats, kind, bytes, time, failed);
	stats_record(&task->nexus->stats, kind, bytes, time, failed);
}

static void leave_lun(struct disk_task *task, struct disk_lun *lun)
{
	struct lun_queue *part = task->part;
	INVARIANT(lun->blocked_count >= task->blocks_others && part->stats.in_flight);
	list_remove(&task->in_lun);
	if (unlikely(lun->blocked_count || lun->closing)) {
		if (task->blocks_others)
			lun->blocked_count--;
		lun_recheck(part);
	}
	if (unlikely(task->scratch.size))
		pool_release(&part->scratch, &task->scratch);
	part->stats.in_flight--;
	if (likely(task->status == SCSI_GOOD))
		record(task, task->transferred, false);
	else
		record(task, 0, counts_as_error(task));
}

void disk_task_finish(struct disk_task *task)
{
	INVARIANT(task->state == TASK_RUNNING && list_is_linked(&task->in_nexus));
	if (unlikely(task->abort_state))
		apply_abort(task);
	if (task->direction == SCSI_DATA_OUT)
		task->transferred = task->length;
	else if (unlikely(task->status != SCSI_GOOD))
		task->transferred = 0;
	if (likely(task->lun))
		leave_lun(task, task->lun);
	if (unlikely(task->owns_data))
		free(task->data);
	list_remove(&task->in_nexus);
	queue_unlock(task->queue);
	task->done(task);
}

bool disk_task_reply(struct disk_task *task, const void *bytes, size_t length)
{
	length = min64(length, task->length - task->transferred);
	if (length)
		memcpy(task->data + task->transferred, bytes, length);
	task->transferred += (uint32_t)length;
	return TASK_FINISHED;
}

static inline bool conflicts_with_reservation(const struct disk_task *task, uint16_t itl)
{
	unsigned flags = task->command->flags;
	const struct disk_nexus *reserver = task->lun->reserved_by;
	if (reserver && reserver != task->nexus && !(flags & (ANY_LUN | PASSES_RESERVE)))
		return true;
	return ((itl & ITL_NO_READS) && (flags & READS)) ||
	       ((itl & ITL_NO_WRITES) && (flags & (CONTROLS | MODIFIES)));
}

/* The checks that are made just before a task runs. Their status replaces that of an invalid CDB. */
__attribute__((always_inline)) static inline bool admit(struct disk_task *task)
{
	struct disk_lun *lun = task->lun;
	struct disk_nexus *nexus = task->nexus;
	unsigned flags = task->command->flags;
	uint16_t itl = *itl_flags(nexus, lun);
	if (unlikely(!(itl & ITL_UNMASKED)))
		return refuse(task, SENSE_NO_SUCH_LUN);
	if (unlikely((itl & (UA_ANY | ITL_GATED)) || nexus->luns_changed)) {
		if (itl & ITL_GATED) {
			if (!gateway_admits(task))
				return false;
		} else if (!(flags & ANY_LUN) && task->attribute != DISK_FOR_COPY) {
			return refuse(task, nexus_take_attention(nexus, lun));
		}
	}
	if (unlikely(conflicts_with_reservation(task, itl)))
		return refuse_with_status(task, SCSI_RESERVATION_CONFLICT);
	if ((flags & MODIFIES) && unlikely(!nexus_may_write(nexus, lun)))
		return refuse(task, SENSE_WRITE_PROTECTED);
	if ((flags & MODIFIES) && unlikely(lun->mode.write_protect))
		return refuse(task, SENSE_SOFTWARE_WRITE_PROTECTED);
	/* A write for a copy from another target, whose nexus was lost while this was on its way. */
	if ((flags & MODIFIES) && unlikely(task->attribute == DISK_FOR_COPY) && hold_is_abandoned(task))
		return refuse_with_status(task, SCSI_TASK_ABORTED);
	if (unlikely(task->received < task->length) && task->direction == SCSI_DATA_OUT &&
	    !(flags & MAY_BE_SHORT))
		return refuse(task, SENSE_INVALID_INFORMATION_UNIT);
	return true;
}

/* On an iWARP card the sink of an RDMA Read stays writable, so a peer could change a list after its check. */
static bool copy_list(struct disk_task *task)
{
	uint8_t *list = malloc(task->length);
	if (!list)
		return refuse_with_status(task, SCSI_BUSY);
	task->data = memcpy(list, task->data, task->length);
	task->owns_data = true;
	return true;
}

/* Unlocks. */
__attribute__((always_inline)) static inline void run(struct disk_task *task)
{
	task->state = TASK_RUNNING;
	bool may_run = !task->abort_state && (!task->lun || admit(task)) && task->status == SCSI_GOOD;
	if (unlikely(task->command->flags & COPIES_LIST) && may_run && task->length)
		may_run = copy_list(task);
	if (unlikely(!may_run) || task->command->run(task) == TASK_FINISHED)
		disk_task_finish(task);
}

static bool is_ordered(const struct disk_task *task)
{
	return task->attribute == DISK_ORDERED || (task->command->flags & ORDERED);
}

static bool ignores_order(const struct disk_task *task)
{
	return task->attribute == DISK_FOR_COPY ||
	       (task->attribute == DISK_HEAD_OF_QUEUE && !(task->command->flags & ORDERED));
}

static bool exclude_each_other(const struct disk_task *a, const struct disk_task *b)
{
	if (a->command->flags & b->command->flags & ONE_AT_A_TIME)
		return true;
	return ((a->command->flags | b->command->flags) & ATOMIC) && a->lba < b->lba + b->blocks &&
	       b->lba < a->lba + a->blocks;
}

/* SAM-5 8.6, with one task set for all nexuses. */
static bool must_wait(const struct disk_task *task)
{
	if (hold_find_cause(task))
		return true;
	lun_for_each_task(other, task->lun) {
		if (other == task)
			continue;
		if (other->rank < task->rank && !ignores_order(task)) {
			if (is_ordered(task) || is_ordered(other) || other->attribute == DISK_HEAD_OF_QUEUE ||
			    exclude_each_other(task, other))
				return true;
		} else if (other->state == TASK_RUNNING && exclude_each_other(task, other)) {
			return true;
		}
	}
	return false;
}

static struct disk_task *first_runnable(const struct lun_queue *part)
{
	if (!part->lun->blocked_count)
		return NULL;
	list_for_each(task, &part->tasks, struct disk_task, in_lun)
		if (task->state == TASK_BLOCKED && (task->abort_state || !must_wait(task)))
			return task;
	return NULL;
}

void disk_tasks_unblock(struct lun_queue *part)
{
	/* From the start each time, since a task's `done` can change the list in any way. */
	for (struct disk_task *task; (task = first_runnable(part));) {
		part->lun->blocked_count--;
		run(task);
		queue_lock_all(part->queue);
	}
	lun_for_each_part(other, part->lun)
		if (other != part && !list_is_linked(&other->woken) && first_runnable(other))
			lun_wake(other);
}

/* False if the task is to run now. Otherwise it has unlocked. */
static bool block_if_needed(struct disk_task *task)
{
	/* A copy's nexus can be lost on another reactor, at any time. */
	task->blocks_others = is_ordered(task) || task->attribute == DISK_HEAD_OF_QUEUE ||
			      (task->attribute == DISK_FOR_COPY && (task->command->flags & MODIFIES)) ||
			      (task->command->flags & (ATOMIC | ONE_AT_A_TIME));
	if (task->blocks_others)
		task->lun->blocked_count++;
	if (task->abort_state || !must_wait(task))
		return false;
	if (hold_is_full(task)) {
		task->state = TASK_RUNNING;
		refuse_with_status(task, SCSI_TASK_SET_FULL);
		disk_task_finish(task);
		return true;
	}
	task->state = TASK_BLOCKED;
	task->lun->blocked_count++;
	queue_unlock(task->queue);
	return true;
}

static inline void enter_lun(struct disk_task *task, uint64_t rank)
{
	struct lun_queue *part = task->part = &task->lun->parts[task->queue->index];
	task->rank = rank;
	part->stats.in_flight++;
	list_append(&part->tasks, &task->in_lun);
}

/* For a task that may have to wait for those of any queue, or that changes what they share. */
static __attribute__((noinline)) void execute_in_order(struct disk_task *task)
{
	queue_lock_all(task->queue);
	/* The LUN may have been removed while the queue had no mutex. */
	if (task->lun)
		enter_lun(task, ++task->lun->last_rank);
	if (!task->lun || !block_if_needed(task))
		run(task);
}

void disk_task_execute(struct disk_task *task, uint8_t *data, uint32_t received)
{
	INVARIANT(task->state <= TASK_ABORTING && (data || !task->length));
	task->data = data;
	task->received = min32(received, task->length);
	queue_lock(task->queue);
	if (unlikely(!task->lun || task->lun->blocked_count || task->attribute > DISK_SIMPLE ||
		     (task->command->flags & (ATOMIC | ONE_AT_A_TIME | ORDERED | CHANGES_LUN)))) {
		execute_in_order(task);
	} else {
		/* No task is blocked now, so this one is older than any that will ask. */
		enter_lun(task, 0);
		run(task);
	}
}

static void resume(struct task *deferred)
{
	struct disk_task *task = container_of(deferred, struct disk_task, resume);
	queue_lock(task->queue);
	if (task->abort_state || !task->step || task->step(task) == TASK_FINISHED)
		disk_task_finish(task);
}

void disk_task_post_finish(struct disk_task *task)
{
	task->step = NULL;
	task->resume = (struct task){.run = resume};
	reactor_post(task->queue->reactor, &task->resume);
}

/* In the next turn, so that a long command on a fast store neither delays others nor grows the stack. */
static void resume_later(struct disk_task *task)
{
	task->resume = (struct task){.run = resume};
	task_yield(task->queue->reactor, &task->resume);
}

static void on_store_done(struct block_request *block)
{
	struct disk_task *task = container_of(block, struct disk_task, request.block);
	if (unlikely(block->error))
		queue_lock_all(task->queue);
	else
		queue_lock(task->queue);
	task->submitted = FOREVER;
	if (unlikely(block->error == STORE_NOT_OWNED)) {
		gateway_note_loss(task);
	} else if (unlikely(block->error)) {
		problems_note_failure(task->part, block);
		refuse(task, problems_sense(block));
	} else if (task->step) {
		resume_later(task);
		queue_unlock(task->queue);
		return;
	} else if (block_op_modifies(block->op) && !(block->flags & BLOCK_FUA)) {
		/* The write cache may have been turned off meanwhile. */
		if (disk_task_end_writing(task, false) == TASK_PENDING)
			return;
	}
	disk_task_finish(task);
}

bool disk_task_submit_request(struct disk_task *task, disk_step *step)
{
	task->request.block.done = on_store_done;
	task->step = step;
	task->submitted = task->queue->reactor->now;
	lun_submit(task->part, &task->request);
	return TASK_PENDING;
}

static void scratch_granted(struct buffer *buffer)
{
	resume_later(container_of(buffer, struct disk_task, scratch));
}

bool disk_task_claim_scratch(struct disk_task *task, uint64_t size, disk_step *step)
{
	task->step = step;
	task->scratch = (struct buffer){.granted = scratch_granted};
	bool ready = pool_claim(&task->part->scratch, &task->scratch, (uint32_t)min64(size, SCRATCH_CHUNK));
	if (ready)
		return step(task);
	queue_unlock(task->queue);
	return TASK_PENDING;
}

bool disk_task_end_writing(struct disk_task *task, bool force)
{
	if (!force && task->lun->mode.write_cache)
		return TASK_FINISHED;
	return disk_task_submit(task, (struct block_request){.op = BLOCK_FLUSH}, NULL);
}
