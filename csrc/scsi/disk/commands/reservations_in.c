/* PERSISTENT RESERVE IN, and the older RESERVE and RELEASE. */
#include "scsi/disk/commands/handlers.h"
#include "scsi/disk/port.h"
#include "scsi/disk/reservations.h"

#define STATUS_HEADER 24

/* False, with the outcome set, if RESERVE or RELEASE must not act. Registrations prevail (SPC-4 5.12.3). */
static bool may_act(struct disk_task *task)
{
	const struct disk_lun *lun = task->lun;
	const struct iserd_reservations *head = &lun->reservations->head;
	if (task->cdb[1] & 0x1f)
		return refuse_cdb_field(task, 1); /* for a third party, or of an extent */
	if (!head->count && !lun->saving)
		return true;
	bool has_access = head->type && !(*itl_flags(task->nexus, lun) & ITL_NO_WRITES);
	return refuse_with_status(task, has_access ? SCSI_GOOD : SCSI_RESERVATION_CONFLICT);
}

bool reserve_run(struct disk_task *task)
{
	if (task->nexus->read_only)
		return refuse(task, SENSE_WRITE_PROTECTED);
	if (may_act(task))
		task->lun->reserved_by = task->nexus;
	return TASK_FINISHED;
}

bool release_run(struct disk_task *task)
{
	if (may_act(task) && task->lun->reserved_by == task->nexus)
		task->lun->reserved_by = NULL;
	return TASK_FINISHED;
}

static void reply_header(struct disk_task *task, uint32_t length)
{
	uint8_t header[8];
	put_be32(header, task->lun->reservations->head.generation);
	put_be32(header + 4, length);
	disk_task_reply(task, header, sizeof header);
}

static void read_keys(struct disk_task *task, struct disk_reservations *state)
{
	uint8_t key[8];
	reply_header(task, state->head.count * (uint32_t)sizeof key);
	for (uint32_t i = 0; i < state->head.count; i++) {
		put_be64(key, state->registrations[i].key);
		disk_task_reply(task, key, sizeof key);
	}
}

static void read_reservation(struct disk_task *task, struct disk_reservations *state)
{
	uint8_t reservation[16] = {[13] = (uint8_t)state->head.type};
	const struct iserd_registration *holder = sole_holder(state);
	put_be64(reservation, holder ? holder->key : 0);
	uint32_t length = state->head.type ? sizeof reservation : 0;
	reply_header(task, length);
	disk_task_reply(task, reservation, length);
}

static void report_capabilities(struct disk_task *task, struct disk_reservations *state)
{
	enum {
		COEXISTS_WITH_RESERVE = 0x10,
		ALL_PORTS = 0x04,
		HAS_TYPES = 0x80,
		ALLOWS_QUERIES = 0x30
	};
	uint8_t data[8] = {[1] = sizeof data, [4] = 0xea, [5] = 0x01}; /* all six types */
	data[2] = COEXISTS_WITH_RESERVE | ALL_PORTS | (task->lun->args.saves_reservations != 0);
	data[3] = HAS_TYPES | ALLOWS_QUERIES | (state->head.persistent != 0);
	disk_task_reply(task, data, sizeof data);
}

static void read_full_status(struct disk_task *task, struct disk_reservations *state)
{
	uint32_t length = 0;
	for (uint32_t i = 0; i < state->head.count; i++)
		length += STATUS_HEADER + state->registrations[i].id_length;
	reply_header(task, length);
	for (uint32_t i = 0; i < state->head.count; i++) {
		const struct iserd_registration *registration = &state->registrations[i];
		uint8_t head[STATUS_HEADER] = {0};
		put_be64(head, registration->key);
		head[12] = (registration->all_ports ? 0x02 : 0) | holds(state, registration);
		head[13] = holds(state, registration) ? (uint8_t)state->head.type : 0;
		uint16_t group = registration->portal_group ? registration->portal_group
							    : task->lun->args.portal_group;
		put_be16(head + 18, relative_port(port_protocol(registration->id), group));
		put_be32(head + 20, registration->id_length);
		disk_task_reply(task, head, sizeof head);
		disk_task_reply(task, registration->id, registration->id_length);
	}
}

bool reservations_in_run(struct disk_task *task)
{
	static void (*const actions[4])(struct disk_task *, struct disk_reservations *) = {
		read_keys, read_reservation, report_capabilities, read_full_status};
	if (task->lun->reserved_by)
		return refuse_with_status(task, SCSI_RESERVATION_CONFLICT);
	if (gateway_knows_reservations(task))
		actions[task->cdb[1] & 3](task, task->lun->reservations);
	return TASK_FINISHED;
}
