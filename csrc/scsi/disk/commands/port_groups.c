/* REPORT and SET TARGET PORT GROUPS (SPC-4 5.15). A target is one group, and so is each other gateway. */
#include "scsi/disk/commands/handlers.h"
#include "scsi/disk/port.h"
#include "scsi/disk/reservations.h"

#define EXTENDED_HEADER 1 /* the second format of the report */
#define GROUP_LENGTH 16U
#define LIST_HEADER 4U
#define LIST_ENTRY 4U
#define STATE_MASK 0x0f
#define NON_OPTIMIZED 0x1

static void report_group(struct disk_task *task, uint16_t id, uint16_t portal_group, uint16_t state)
{
	enum {
		ONLY_OPTIMIZED = 0x01,
		EVERY_ACCESS_STATE = 0x8d
	};
	uint8_t group[GROUP_LENGTH] = {
		(uint8_t)state, task->lun->args.sharing ? EVERY_ACCESS_STATE : ONLY_OPTIMIZED, [7] = 2};
	put_be16(group + 2, id);
	put_be16(group + 10, relative_port(PROTOCOL_ISCSI, portal_group));
	put_be16(group + 14, relative_port(PROTOCOL_SRP, portal_group));
	disk_task_reply(task, group, sizeof group);
}

/*
 * Linux believes what one group says of another, and fails I/O to a group that it takes for inactive. So only
 * the owner calls others inactive: any other gateway's news may be old.
 */
static bool is_reported(const struct iserd_port_group *other, bool is_owner)
{
	return is_owner || other->state == ISERD_ACCESS_OPTIMIZED;
}

bool report_port_groups_run(struct disk_task *task)
{
	const struct disk_lun *lun = task->lun;
	const struct iserd_gateway_view *view = &lun->gateway.view;
	unsigned format = task->cdb[1] >> 5;
	if (format > EXTENDED_HEADER)
		return refuse_cdb_field(task, 1);
	uint32_t header_length = format == EXTENDED_HEADER ? 8 : 4;
	uint8_t header[8] = {[4] = EXTENDED_HEADER << 4};
	bool is_owner = view->other_count && gateway_is_confirmed_owner(lun);
	uint32_t count = 1;
	for (uint32_t i = 0; i < view->other_count; i++)
		count += is_reported(&view->others[i], is_owner);
	put_be32(header, header_length - 4 + count * GROUP_LENGTH);
	disk_task_reply(task, header, header_length);
	report_group(task, lun->args.port_group, lun->args.portal_group, lun->gateway.state);
	for (const struct iserd_port_group *other = view->others; other < view->others + view->other_count;
	     other++)
		if (is_reported(other, is_owner))
			report_group(task, other->id, other->id, other->state);
	return TASK_FINISHED;
}

/* A host may register a path only once that is active, so any registration of its own counts. */
static bool may_move(const struct disk_task *task)
{
	const struct disk_reservations *state = task->lun->reservations;
	for (uint32_t i = 0; i < state->head.count; i++) {
		struct disk_port port = {.length = state->registrations[i].id_length};
		memcpy(port.id, state->registrations[i].id, port.length);
		if (ports_share_initiator(&task->nexus->port, &port))
			return true;
	}
	return state->head.type == NOT_RESERVED;
}

/* A gateway can only take the LUN. The others then go on standby, whatever the list says of them. */
bool set_port_groups_run(struct disk_task *task)
{
	const struct disk_lun *lun = task->lun;
	task->progress = 0;
	if (task->length % LIST_ENTRY)
		return refuse(task, SENSE_PARAMETER_LIST_LENGTH);
	bool is_claim = false;
	for (uint32_t at = LIST_HEADER; at < task->length; at += LIST_ENTRY)
		is_claim |= get_be16(task->data + at + 2) == lun->args.port_group &&
			    (task->data[at] & STATE_MASK) <= NON_OPTIMIZED;
	if (!is_claim)
		return task->length > LIST_HEADER ? refuse_parameter(task, LIST_HEADER) : TASK_FINISHED;
	if (lun->gateway.state == ISERD_ACCESS_OPTIMIZED)
		return TASK_FINISHED;
	return may_move(task) ? gateway_claim(task) : refuse_with_status(task, SCSI_RESERVATION_CONFLICT);
}
