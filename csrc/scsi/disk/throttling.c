/* What a command costs against the limits of its LUN and of its initiator. */
#include "scsi/disk/initiator.h"
#include "scsi/disk/nexus.h"
#include "scsi/disk/task.h"

#define EXTENDED_COPY 0x83

bool disk_task_writes(const struct disk_task *task)
{
	return (task->command->flags & MODIFIES) || task->cdb[0] == EXTENDED_COPY;
}

/* Flushes, probes and reservations are free, and so is a command that will end without any I/O. */
static bool is_charged(const struct disk_task *task)
{
	unsigned flags = task->command->flags;
	if (!task->lun || task->abort_state || task->status != SCSI_GOOD)
		return false;
	return ((flags & ANY_STORE_USE) && (flags & READS)) || disk_task_writes(task);
}

bool disk_task_is_charged(const struct disk_task *task)
{
	queue_lock(task->queue);
	bool charged = is_charged(task);
	queue_unlock(task->queue);
	return charged;
}

uint64_t disk_task_pay(struct disk_task *task, struct disk_claims *claims)
{
	uint64_t now = task->queue->reactor->now, due = 0;
	queue_lock(task->queue);
	if (is_charged(task)) {
		struct throttle *own = &task->nexus->initiator->throttle;
		due = max64(throttle_save(&task->lun->throttle, &claims->lun, task->length, now),
			    throttle_save(own, &claims->initiator, task->length, now));
		if (!due) {
			throttle_spend(&claims->lun, task->length);
			throttle_spend(&claims->initiator, task->length);
		}
	}
	/* The wait is no latency of the disk's, and must not make the store look stuck. */
	if (!due)
		task->started = now;
	queue_unlock(task->queue);
	return due;
}

bool disk_limits_take_longer(const struct disk_task *task, uint32_t commands, uint64_t bytes,
			     uint64_t seconds)
{
	queue_lock(task->queue);
	bool takes_longer =
		task->lun &&
		(throttle_takes_longer(&task->lun->throttle, commands, bytes, seconds) ||
		 throttle_takes_longer(&task->nexus->initiator->throttle, commands, bytes, seconds));
	queue_unlock(task->queue);
	return takes_longer;
}
