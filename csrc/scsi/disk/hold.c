#include "scsi/disk/hold.h"

#include "scsi/disk/nexus.h"
#include "scsi/disk/port.h"
#include "scsi/disk/remote_io.h"
#include "scsi/disk/task.h"

/* With this many lost nexuses in a target, their reads hold up every initiator, so that no more follow. */
#define LOST_NEXUSES_MAX 64

void hold_for_nexus(struct disk_nexus *nexus)
{
	list_for_each(task, &nexus->tasks, struct disk_task, in_nexus) {
		if (task->state != TASK_RUNNING)
			continue;
		atomic_store(&task->abandoned, true);
		task->lun->blocked_count += !task->blocks_others;
		task->blocks_others = true;
	}
}

bool hold_is_abandoned(const struct disk_task *task)
{
	const struct disk_task *copy = remote_io_origin(task);
	return atomic_load(&task->abandoned) || (copy && atomic_load(&copy->abandoned));
}

bool hold_spares(const struct disk_task *task)
{
	/* An INQUIRY without data is how an SRP initiator pings. */
	return task->cdb[0] == REPORT_LUNS || (task->cdb[0] == SCSI_INQUIRY && !task->length);
}

static bool holds(const struct disk_task *old, const struct disk_task *task)
{
	if (old->command->flags & MODIFIES)
		return true;
	/* A change of reservations is a write too. PREEMPT AND ABORT waits for copies, so they must go on. */
	if (old->command->flags & ONE_AT_A_TIME)
		return task->attribute != DISK_FOR_COPY;
	/*
	 * A read or a flush harms no data, but keeps its session's memory. An initiator that sent it again
	 * after each login would leave one more session behind each time.
	 */
	return (old->command->flags & ANY_STORE_USE) && (task->command->flags & ANY_STORE_USE) &&
	       (ports_share_initiator(&old->nexus->port, &task->nexus->port) ||
		task->lun->target->lost_nexuses >= LOST_NEXUSES_MAX);
}

const struct disk_task *hold_find_cause(const struct disk_task *task)
{
	if (task->lun->ignores_old_writes || hold_spares(task))
		return NULL;
	lun_for_each_task(old, task->lun)
		if (old->state == TASK_RUNNING && hold_is_abandoned(old) && holds(old, task))
			return old;
	return NULL;
}

/* A short hold refuses nothing. In a long one, the LUN gets only its share of the session's commands. */
bool hold_is_full(const struct disk_task *task)
{
	const struct disk_task *cause = hold_find_cause(task);
	if (!cause || task->attribute == DISK_FOR_COPY ||
	    queue_time_since(task->queue, cause->started) < DISK_OVERDUE)
		return false;
	uint32_t waiting = 0;
	list_for_each(other, &task->nexus->tasks, struct disk_task, in_nexus)
		waiting += other->lun == task->lun && other->state == TASK_BLOCKED;
	return waiting >= disk_nexus_share(task->nexus);
}

void disk_lun_hold_for_old_writes(struct disk_lun *lun, bool holds_commands)
{
	queue_lock_all(lun_first_queue(lun));
	lun->ignores_old_writes = !holds_commands;
	queue_unlock(lun_first_queue(lun));
	lun_recheck(lun->parts);
}
