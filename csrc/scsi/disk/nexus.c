/* Nexuses: their life, LUN masking and numbering, and unit attentions. */
#include "scsi/disk/nexus.h"

#include <stdlib.h>

#include "base/bytes.h"
#include "scsi/disk/initiator.h"
#include "scsi/disk/reservations.h"
#include "scsi/disk/task.h"

struct disk_lun *nexus_lun_at(const struct disk_nexus *nexus, uint32_t number)
{
	uint32_t id = number;
	if (nexus->renumbered) {
		id = nexus->ids[number];
		if (nexus->numbers[id] != number)
			return NULL;
	}
	return nexus->itl[id] & ITL_UNMASKED ? nexus->target->by_id[id] : NULL;
}

struct disk_lun *nexus_find_lun(const struct disk_nexus *nexus, const uint8_t field[8])
{
	/* One level, by peripheral or flat addressing. Linux puts the high bits of a number in either. */
	uint64_t address = get_be64(field);
	if (unlikely(address << 16 || address >> 63))
		return NULL;
	return nexus_lun_at(nexus, (uint32_t)(address >> 48) % ISERD_LUNS);
}

void lun_field_write(uint8_t field[8], uint16_t number)
{
	put_be64(field, (uint64_t)(number < 256 ? number : 0x4000 | number) << 48);
}

void nexus_reset_itl(struct disk_nexus *nexus, const struct disk_lun *lun)
{
	uint16_t *itl = itl_flags(nexus, lun);
	*itl = (*itl & ITL_UNMASKED) | UA_POWER_ON | (lun->args.sharing ? ITL_GATED : 0);
	reservations_update_itl(nexus, lun);
}

static void set_mask(struct disk_nexus *nexus, const struct disk_access *access)
{
	uint16_t unlisted = access->all_luns ? ITL_UNMASKED : 0;
	for (uint32_t id = 0; id < ISERD_LUNS; id++)
		nexus->itl[id] = (nexus->itl[id] & (uint16_t)~ITL_UNMASKED) | unlisted;
	nexus->renumbered = !access->all_luns && access->numbers;
	for (uint32_t i = 0; !access->all_luns && i < access->lun_count; i++) {
		uint16_t id = access->luns[i], number = access->numbers ? access->numbers[i] : id;
		if (id >= ISERD_LUNS || number >= ISERD_LUNS)
			continue;
		nexus->itl[id] |= ITL_UNMASKED;
		if (nexus->renumbered) {
			nexus->ids[number] = id;
			nexus->numbers[id] = number;
		}
	}
	uint32_t count = 0;
	list_for_each(lun, &nexus->target->luns, struct disk_lun, node)
		count += nexus_sees(nexus, lun);
	nexus->lun_count = count;
}

struct disk_nexus *disk_nexus_create(struct disk_queue *queue, const struct disk_port *port,
				     const struct disk_access *access,
				     const struct disk_nexus_handler *handler)
{
	struct disk_nexus *nexus = calloc(1, sizeof *nexus);
	if (!nexus)
		return NULL;
	struct disk_target *target = nexus->target = queue->target;
	nexus->queue = queue;
	nexus->handler = handler;
	nexus->port = *port;
	nexus->read_only = access->read_only;
	list_init(&nexus->tasks);
	queue_lock_all(queue);
	if (!initiator_join(nexus)) {
		queue_unlock(queue);
		free(nexus);
		return NULL;
	}
	disk_target_retain(target);
	nexus->confirmed = target->activations;
	initiator_set_access(nexus, access);
	set_mask(nexus, access);
	list_for_each(lun, &target->luns, struct disk_lun, node)
		nexus_reset_itl(nexus, lun);
	list_append(&target->nexuses, &nexus->node);
	queue_unlock(queue);
	return nexus;
}

#define UNSEEN UINT16_MAX

static uint16_t number_if_seen(const struct disk_nexus *nexus, const struct disk_lun *lun)
{
	return nexus_sees(nexus, lun) ? nexus_lun_number(nexus, lun) : UNSEEN;
}

/* A command that came under the LUN's old number must not take the unit attention of the new one. */
static void end_misaddressed_tasks(struct disk_nexus *nexus, const struct disk_lun *lun)
{
	list_for_each(task, &nexus->tasks, struct disk_task, in_nexus) {
		if (task->lun != lun || task->state == TASK_RUNNING || task->abort_state ||
		    task->attribute == DISK_FOR_COPY)
			continue;
		task->abort_state = ABORT_LUN_REMOVED;
		if (task->state == TASK_BLOCKED)
			lun_wake(task->part);
	}
}

void disk_nexus_set_access(struct disk_nexus *nexus, const struct disk_access *access)
{
	uint16_t old_numbers[ISERD_LUNS] = {0};
	queue_lock_all(nexus->queue);
	list_for_each(lun, &nexus->target->luns, struct disk_lun, node)
		old_numbers[lun->args.id] = number_if_seen(nexus, lun);
	set_mask(nexus, access);
	list_for_each(lun, &nexus->target->luns, struct disk_lun, node) {
		uint16_t number = number_if_seen(nexus, lun);
		if (number == old_numbers[lun->args.id]) {
			if (nexus->read_only != access->read_only)
				*itl_flags(nexus, lun) |= UA_MODE_CHANGED;
			continue;
		}
		nexus->luns_changed = true;
		nexus_reset_itl(nexus, lun);
		if (number != UNSEEN)
			end_misaddressed_tasks(nexus, lun);
		/* A nexus cannot send RELEASE to a LUN that it no longer sees. */
		else if (lun->reserved_by == nexus)
			lun->reserved_by = NULL;
	}
	nexus->read_only = access->read_only;
	initiator_set_access(nexus, access);
	queue_unlock(nexus->queue);
}

void disk_nexus_destroy(struct disk_nexus *nexus)
{
	queue_lock_all(nexus->queue);
	INVARIANT(nexus->draining && list_is_empty(&nexus->tasks));
	list_remove(&nexus->node);
	initiator_leave(nexus);
	nexus->target->lost_nexuses--;
	queue_unlock(nexus->queue);
	disk_target_release(nexus->target);
	free(nexus);
}

bool disk_nexus_reserves(const struct disk_nexus *nexus)
{
	bool reserves = false;
	queue_lock(nexus->queue);
	list_for_each(lun, &nexus->target->luns, struct disk_lun, node)
		reserves |= lun->reserved_by == nexus;
	queue_unlock(nexus->queue);
	return reserves;
}

uint32_t disk_nexus_lun_count(const struct disk_nexus *nexus)
{
	return nexus->lun_count;
}

uint32_t disk_nexus_share(const struct disk_nexus *nexus)
{
	uint32_t count = nexus->lun_count;
	return count <= 1 ? UINT32_MAX : min32(max32(DISK_SHARES / count, 1), DISK_SHARE_MAX);
}

void lun_raise_attention(const struct disk_lun *lun, unsigned attention, const struct disk_nexus *except)
{
	INVARIANT(target_is_locked(lun->target));
	list_for_each(nexus, &lun->target->nexuses, struct disk_nexus, node)
		if (nexus != except)
			*itl_flags(nexus, lun) |= (uint16_t)attention;
}

enum sense nexus_take_attention(struct disk_nexus *nexus, const struct disk_lun *lun)
{
	static const enum sense by_bit[] = {
		SENSE_POWER_ON,
		SENSE_DEVICE_RESET,
		SENSE_MODE_CHANGED,
		SENSE_CAPACITY_CHANGED,
		SENSE_RESERVATIONS_PREEMPTED,
		SENSE_RESERVATIONS_RELEASED,
		SENSE_REGISTRATIONS_PREEMPTED,
		SENSE_ACCESS_CHANGED,
	};
	uint16_t *itl = itl_flags(nexus, lun);
	if (*itl & UA_ANY) {
		int bit = __builtin_ctz(*itl);
		*itl &= (uint16_t) ~(1U << bit);
		return by_bit[bit];
	}
	if (!nexus->luns_changed)
		return SENSE_NONE;
	nexus->luns_changed = false;
	return SENSE_LUNS_CHANGED;
}
