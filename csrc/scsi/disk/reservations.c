/* Who is registered and what that allows; PERSISTENT RESERVE IN; and the older RESERVE and RELEASE. */
#include "scsi/disk/reservations.h"

#include <errno.h>
#include <stdlib.h>

struct iserd_registration *registration_of(struct disk_reservations *state, const struct disk_port *port)
{
	for (uint32_t i = 0; i < state->head.count; i++)
		if (port_is(port, state->registrations[i].id, state->registrations[i].id_length))
			return &state->registrations[i];
	return NULL;
}

struct iserd_registration *sole_holder(struct disk_reservations *state)
{
	for (uint32_t i = 0; i < state->head.count; i++)
		if (state->registrations[i].holder)
			return &state->registrations[i];
	return NULL;
}

static bool is_consistent(const struct disk_reservations *state)
{
	unsigned type = state->head.type, holders = 0;
	for (uint32_t i = 0; i < state->head.count; i++) {
		const struct iserd_registration *registration = &state->registrations[i];
		if (!registration->key || !registration->id_length ||
		    registration->id_length > sizeof registration->id)
			return false;
		holders += registration->holder != 0;
	}
	if (type == NOT_RESERVED)
		return holders == 0;
	return is_reservation_type(type) && state->head.count && holders == !is_held_by_all(type);
}

int reservations_restore(struct disk_lun *lun, const uint8_t *saved, size_t size)
{
	struct disk_reservations *state = calloc(1, max64(size, sizeof *state));
	lun->reservations = state;
	if (!state)
		return ENOMEM;
	if (!size)
		return 0;
	memcpy(state, saved, size);
	uint32_t count = state->head.count;
	return count <= ISERD_REGISTRATIONS_MAX && size == disk_reservations_size(count) &&
			       is_consistent(state)
		       ? 0
		       : EBADMSG;
}

void reservations_update_view(struct disk_nexus *nexus, const struct disk_lun *lun)
{
	const struct iserd_registration *own = registration_of(lun->reservations, &nexus->port);
	unsigned type = lun->reservations->head.type;
	uint16_t *view = view_of(nexus, lun);
	*view &= (uint16_t) ~(VIEW_NO_READS | VIEW_NO_WRITES | VIEW_REGISTERED);
	if (own)
		*view |= VIEW_REGISTERED;
	if (type == NOT_RESERVED || (own && (own->holder || admits_registrants(type))))
		return;
	*view |= VIEW_NO_WRITES;
	if (type == EXCLUSIVE_ACCESS || type == EXCLUSIVE_ACCESS_REGISTRANTS || type == EXCLUSIVE_ACCESS_ALL)
		*view |= VIEW_NO_READS;
}

/* Ends a RESERVE or RELEASE that must not act: SPC-4 5.12.3 lets persistent reservations prevail. */
static bool is_overruled(struct disk_task *task)
{
	const struct disk_lun *lun = task->lun;
	const struct iserd_reservations *head = &lun->reservations->head;
	if (task->cdb[1] & 0x1f) {
		refuse_cdb_field(task, 1); /* for a third party, or of an extent */
		task_finish(task);
	} else if (head->count || lun->saving) {
		bool has_access = head->type && !(*view_of(task->nexus, lun) & VIEW_NO_WRITES);
		task_end_with(task, has_access ? SCSI_GOOD : SCSI_RESERVATION_CONFLICT);
	} else {
		return false;
	}
	return true;
}

void reserve_run(struct disk_task *task)
{
	if (task->nexus->read_only) {
		task_fail(task, SENSE_WRITE_PROTECTED);
	} else if (!is_overruled(task)) {
		task->lun->reserved_by = task->nexus;
		task_finish(task);
	}
}

void release_run(struct disk_task *task)
{
	if (is_overruled(task))
		return;
	if (task->lun->reserved_by == task->nexus)
		task->lun->reserved_by = NULL;
	task_finish(task);
}

static void reply_header(struct disk_task *task, uint32_t length)
{
	uint8_t header[8];
	put_be32(header, task->lun->reservations->head.generation);
	put_be32(header + 4, length);
	task_reply(task, header, sizeof header);
}

static void read_keys(struct disk_task *task, struct disk_reservations *state)
{
	uint8_t key[8];
	reply_header(task, state->head.count * (uint32_t)sizeof key);
	for (uint32_t i = 0; i < state->head.count; i++) {
		put_be64(key, state->registrations[i].key);
		task_reply(task, key, sizeof key);
	}
}

static void read_reservation(struct disk_task *task, struct disk_reservations *state)
{
	uint8_t reservation[16] = {[13] = (uint8_t)state->head.type};
	const struct iserd_registration *holder = sole_holder(state);
	put_be64(reservation, holder ? holder->key : 0);
	uint32_t length = state->head.type ? sizeof reservation : 0;
	reply_header(task, length);
	task_reply(task, reservation, length);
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
	task_reply(task, data, sizeof data);
}

static void read_full_status(struct disk_task *task, struct disk_reservations *state)
{
	enum {
		HEAD = 24
	};
	uint32_t length = 0;
	for (uint32_t i = 0; i < state->head.count; i++)
		length += HEAD + state->registrations[i].id_length;
	reply_header(task, length);
	for (uint32_t i = 0; i < state->head.count; i++) {
		const struct iserd_registration *registration = &state->registrations[i];
		uint8_t head[HEAD] = {0};
		put_be64(head, registration->key);
		head[12] = (registration->all_ports ? 0x02 : 0) | holds(state, registration);
		head[13] = holds(state, registration) ? (uint8_t)state->head.type : 0;
		put_be16(head + 18, relative_port(registration->id));
		put_be32(head + 20, registration->id_length);
		task_reply(task, head, sizeof head);
		task_reply(task, registration->id, registration->id_length);
	}
}

void reservations_in_run(struct disk_task *task)
{
	static void (*const actions[4])(struct disk_task *, struct disk_reservations *) = {
		read_keys, read_reservation, report_capabilities, read_full_status};
	if (task->lun->reserved_by) {
		task_end_with(task, SCSI_RESERVATION_CONFLICT);
		return;
	}
	actions[task->cdb[1] & 3](task, task->lun->reservations);
	task_finish(task);
}
