#include "scsi/disk/gateway.h"

#include "scsi/disk/nexus.h"
#include "scsi/disk/port.h"
#include "scsi/disk/task.h"

static bool is_active(const struct disk_lun *lun)
{
	return lun->gateway.state == ISERD_ACCESS_OPTIMIZED;
}

/* Not by the reactor's time: the process may have been frozen since this turn began. */
static bool has_lease(const struct disk_lun *lun)
{
	return monotonic_now() < lun->store->lease_end;
}

bool gateway_is_confirmed_owner(const struct disk_lun *lun)
{
	return is_active(lun) && has_lease(lun);
}

static bool refuse_as_inactive(struct disk_task *task)
{
	uint8_t state = task->lun->gateway.state;
	return refuse(task, state == ISERD_ACCESS_STANDBY       ? SENSE_STANDBY
			    : state == ISERD_ACCESS_UNAVAILABLE ? SENSE_UNAVAILABLE
								: SENSE_TRANSITIONING);
}

bool gateway_admits(struct disk_task *task)
{
	struct disk_lun *lun = task->lun;
	struct disk_nexus *nexus = task->nexus;
	unsigned flags = task->command->flags;
	if (flags & ANY_LUN)
		return true;
	bool is_confirmed = nexus->confirmed >= lun->gateway.activation;
	bool is_open = is_active(lun) && is_confirmed;
	bool is_served = (flags & ON_STANDBY) || is_open;
	if (is_open)
		*itl_flags(nexus, lun) &= (uint16_t)~ITL_GATED;
	if (task->attribute == DISK_FOR_COPY)
		return is_served || refuse_as_inactive(task);
	if (is_active(lun) && !is_confirmed)
		nexus->receipt_due = lun->target->activations;
	enum sense attention = nexus_take_attention(nexus, lun);
	if (attention)
		return refuse(task, attention);
	return is_served || (is_active(lun) ? refuse(task, SENSE_ACCESS_CHANGED) : refuse_as_inactive(task));
}

uint64_t disk_nexus_receipt_due(const struct disk_nexus *nexus)
{
	return nexus->receipt_due > nexus->confirmed ? nexus->receipt_due : 0;
}

void disk_nexus_confirm_receipt(struct disk_nexus *nexus, uint64_t receipt)
{
	nexus->confirmed = max64(nexus->confirmed, receipt);
}

bool gateway_knows_reservations(struct disk_task *task)
{
	const struct disk_lun *lun = task->lun;
	if (lun->args.sharing != ISERD_SHARED_IMAGE || has_lease(lun))
		return true;
	bool is_in_touch = is_active(lun) || lun->gateway.state == ISERD_ACCESS_STANDBY;
	return is_in_touch ? refuse_with_status(task, SCSI_BUSY) : refuse_as_inactive(task);
}

void gateway_init(struct disk_lun *lun)
{
	if (lun->args.sharing)
		lun->gateway.state = lun->gateway.view.inactive_state = ISERD_ACCESS_TRANSITIONING;
}

static void set_state(struct disk_lun *lun, uint32_t state)
{
	if (lun->gateway.state == state)
		return;
	/* The next owner has neither, so they end as in a reset. */
	if (is_active(lun)) {
		if (lun->reserved_by)
			*itl_flags(lun->reserved_by, lun) |= UA_DEVICE_RESET;
		lun->reserved_by = NULL;
		lun_reset_mode(lun);
	}
	lun->gateway.state = (uint8_t)state;
	lun_raise_attention(lun, UA_ACCESS_CHANGED | ITL_GATED, NULL);
}

void gateway_note_loss(struct disk_task *task)
{
	set_state(task->lun, task->lun->gateway.view.inactive_state);
	refuse_as_inactive(task);
}

/* Claims. */

static bool is_waiting_claim(const struct disk_task *task)
{
	return task->state == TASK_RUNNING && (task->command->flags & NEEDS_GATEWAYS) && task->progress;
}

bool gateway_claim(struct disk_task *task)
{
	struct disk_lun *lun = task->lun;
	if (!lun->gateway.view.takes_claims)
		return refuse(task, SENSE_ACTIVATION_FAILED);
	task->progress = 1;
	lun->gateway.has_new_claim = true;
	lun_wake(lun->parts);
	queue_unlock(task->queue);
	return TASK_PENDING;
}

void gateway_end_claims(struct disk_lun *lun)
{
	lun_for_each_task(task, lun) {
		if (!is_waiting_claim(task))
			continue;
		task->progress = 0;
		if (!is_active(lun))
			refuse(task, SENSE_ACTIVATION_FAILED);
		disk_task_post_finish(task);
	}
}

bool disk_lun_find_claim(struct disk_lun *lun, struct iserd_initiator_stats *initiator)
{
	const struct disk_task *oldest = NULL;
	queue_lock_all(lun_first_queue(lun));
	lun_for_each_task(task, lun)
		if (is_waiting_claim(task) && (!oldest || task->rank < oldest->rank))
			oldest = task;
	if (oldest)
		port_name_initiator(&oldest->nexus->port, initiator);
	queue_unlock(lun_first_queue(lun));
	return oldest != NULL;
}

void disk_lun_refuse_claims(struct disk_lun *lun)
{
	queue_lock_all(lun_first_queue(lun));
	gateway_end_claims(lun);
	queue_unlock(lun_first_queue(lun));
}

/* The control plane's side. */

void disk_lun_set_active(struct disk_lun *lun, bool active)
{
	queue_lock_all(lun_first_queue(lun));
	set_state(lun, active ? ISERD_ACCESS_OPTIMIZED : lun->gateway.view.inactive_state);
	if (active) {
		lun->gateway.activation = ++lun->target->activations;
		gateway_end_claims(lun);
	}
	queue_unlock(lun_first_queue(lun));
}

bool disk_lun_uses_store(struct disk_lun *lun)
{
	bool uses_store = false;
	queue_lock_all(lun_first_queue(lun));
	lun_for_each_task(task, lun)
		uses_store |= task->state == TASK_RUNNING && (task->command->flags & ANY_STORE_USE);
	queue_unlock(lun_first_queue(lun));
	return uses_store;
}

void disk_lun_update(struct disk_lun *lun, const struct iserd_gateway_view *view,
		     struct iserd_gateway_report *report)
{
	queue_lock_all(lun_first_queue(lun));
	lun->gateway.view = *view;
	lun->store->lease_end = view->lease_end;
	if (!is_active(lun))
		set_state(lun, view->inactive_state);
	if (!view->takes_claims)
		gateway_end_claims(lun);
	report->is_reserved = lun->reserved_by != NULL;
	lun_for_each_part(part, lun)
		report->transfers += part->stats.kinds[ISERD_IO_READ].operations +
				     part->stats.kinds[ISERD_IO_WRITE].operations;
	lun_for_each_task(task, lun)
		report->is_aborting |= task->abort_state && (task->command->flags & (MODIFIES | CONTROLS));
	queue_unlock(lun_first_queue(lun));
}
