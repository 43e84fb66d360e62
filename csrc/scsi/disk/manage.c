/*
 * Task management (SAM-5 7). A request to the store cannot be cancelled. So an abort marks the task, starts
 * nothing more for it, and waits for it to end. A barrier is such a wait.
 */
#include "scsi/disk/hold.h"
#include "scsi/disk/nexus.h"
#include "scsi/disk/port.h"
#include "scsi/disk/remote_io.h"
#include "scsi/disk/task.h"

static bool concerns(const struct disk_barrier *barrier, const struct disk_task *task)
{
	if (barrier->only_task)
		return task == barrier->only_task || remote_io_origin(task) == barrier->only_task;
	if (barrier->only_lun)
		return task->lun == barrier->only_lun && task != barrier->except_task;
	return !barrier->every_nexus || (task->lun && nexus_sees(barrier->nexus, task->lun));
}

static bool covers(const struct disk_barrier *barrier, const struct disk_nexus *nexus)
{
	const struct disk_port *port = &barrier->nexus->port;
	/* An SRP initiator treats its channels as one I_T nexus, with one set of tasks. */
	return barrier->every_nexus || nexus == barrier->nexus ||
	       (barrier->only_lun && port_is(&nexus->port, port->id, port->length));
}

static bool must_wait(const struct disk_barrier *barrier)
{
	const struct disk_target *target = barrier->nexus->target;
	list_for_each(nexus, &target->nexuses, struct disk_nexus, node) {
		if (!covers(barrier, nexus) || barrier->no_such_lun)
			continue;
		list_for_each(task, &nexus->tasks, struct disk_task, in_nexus)
			if (task->abort_state && task->state >= TASK_BLOCKED && concerns(barrier, task))
				return true;
	}
	if (!barrier->drains)
		return false;
	list_for_each(other, &target->barriers, struct disk_barrier, node)
		if (other->nexus == barrier->nexus && other != barrier)
			return true;
	return false;
}

static void confirm(struct task *task)
{
	struct disk_barrier *barrier = container_of(task, struct disk_barrier, task);
	barrier->confirmed(barrier);
}

void barriers_check(struct disk_queue *queue)
{
	list_for_each_safe(barrier, &queue->target->barriers, struct disk_barrier, node) {
		if (must_wait(barrier))
			continue;
		if (barrier->nexus->queue != queue) {
			queue_wake(barrier->nexus->queue);
			continue;
		}
		list_remove(&barrier->node);
		task_defer(queue->reactor, &barrier->task);
		/* A drain earlier in the list may have been waiting for this one. */
		queue_check_barriers(queue);
	}
}

static void prepare(struct disk_barrier *barrier, struct disk_nexus *nexus)
{
	INVARIANT(target_is_locked(nexus->target));
	*barrier =
		(struct disk_barrier){.confirmed = barrier->confirmed, .task.run = confirm, .nexus = nexus};
	list_append(&nexus->target->barriers, &barrier->node);
	queue_check_barriers(nexus->target->locker);
}

static void mark_aborted(struct disk_task *task, enum abort_state how)
{
	task->abort_state = (uint8_t)max32(task->abort_state, how);
	if (task->state == TASK_BLOCKED)
		lun_wake(task->part);
}

static struct disk_task *first_to_abort(const struct disk_nexus *nexus)
{
	list_for_each(task, &nexus->tasks, struct disk_task, in_nexus)
		if (task->state == TASK_STARTED && task->abort_state == ABORT_SILENTLY)
			return task;
	return NULL;
}

/* It has all the mutexes before and after, but not throughout. */
static void abort_tasks(const struct disk_barrier *barrier)
{
	struct disk_nexus *own = barrier->nexus;
	list_for_each(nexus, &own->target->nexuses, struct disk_nexus, node) {
		if (!covers(barrier, nexus))
			continue;
		list_for_each(task, &nexus->tasks, struct disk_task, in_nexus)
			if (concerns(barrier, task))
				mark_aborted(task, nexus == own ? ABORT_SILENTLY : ABORT_WITH_STATUS);
	}
	/* The callback may end or execute any task, so it comes last and the search restarts each time. */
	for (struct disk_task *task; (task = first_to_abort(own));) {
		task->state = TASK_ABORTING;
		queue_unlock(own->queue);
		own->handler->abort(task);
		queue_lock_all(own->queue);
	}
}

/* SAM-5 6.3.3. Persistent reservations stay. */
static void reset(struct disk_lun *lun)
{
	lun->reserved_by = NULL;
	lun_reset_mode(lun);
	lun_raise_attention(lun, UA_DEVICE_RESET, NULL);
}

void disk_manage(struct disk_nexus *nexus, enum disk_function function, const uint8_t lun_field[8],
		 struct disk_task *task, struct disk_barrier *barrier)
{
	queue_lock_all(nexus->queue);
	prepare(barrier, nexus);
	/* A read-only nexus may abort its own tasks, but not reset others' tasks, RESERVE or mode pages. */
	barrier->every_nexus =
		function != DISK_ABORT_TASK && function != DISK_ABORT_TASK_SET && !nexus->read_only;
	if (function == DISK_ABORT_TASK) {
		barrier->only_task = task;
	} else if (function == DISK_TARGET_RESET) {
		list_for_each(lun, &nexus->target->luns, struct disk_lun, node)
			if (barrier->every_nexus && nexus_sees(nexus, lun))
				reset(lun);
	} else {
		struct disk_lun *lun = nexus_find_lun(nexus, lun_field);
		barrier->only_lun = lun;
		barrier->no_such_lun = !lun;
		if (lun && barrier->every_nexus && function == DISK_LUN_RESET)
			reset(lun);
	}
	if (!barrier->no_such_lun)
		abort_tasks(barrier);
	queue_unlock(nexus->queue);
}

void disk_barrier_cancel(struct disk_barrier *barrier)
{
	struct disk_queue *queue = barrier->nexus->queue;
	queue_lock_all(queue);
	list_remove(&barrier->node);
	queue_unlock(queue);
	task_cancel(&barrier->task);
	queue_check_barriers(queue); /* the nexus's drain may wait for it */
}

void disk_nexus_drain(struct disk_nexus *nexus, struct disk_barrier *barrier)
{
	INVARIANT(!nexus->draining);
	queue_lock_all(nexus->queue);
	prepare(barrier, nexus);
	barrier->drains = true;
	nexus->draining = true;
	nexus->target->lost_nexuses++;
	abort_tasks(barrier);
	/* The hold keeps the next holder's commands behind this one's writes. */
	hold_for_nexus(nexus);
	list_for_each(lun, &nexus->target->luns, struct disk_lun, node)
		if (lun->reserved_by == nexus)
			lun->reserved_by = NULL;
	queue_unlock(nexus->queue);
}

void nexus_preempt_tasks(struct disk_nexus *nexus, struct disk_lun *lun)
{
	list_for_each(task, &nexus->tasks, struct disk_task, in_nexus)
		if (task->lun == lun &&
		    !(task->state == TASK_RUNNING && task->command->flags & ONE_AT_A_TIME))
			mark_aborted(task, ABORT_WITH_STATUS);
}

void barrier_await_lun(struct disk_barrier *barrier, struct disk_task *waiter)
{
	prepare(barrier, waiter->nexus);
	barrier->every_nexus = true;
	barrier->only_lun = waiter->lun;
	barrier->except_task = waiter;
}
