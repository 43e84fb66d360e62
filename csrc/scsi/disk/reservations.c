#include "scsi/disk/reservations.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "scsi/disk/nexus.h"
#include "scsi/disk/port.h"

uint16_t registration_group(const struct disk_lun *lun)
{
	return lun->args.sharing ? lun->args.portal_group : 0;
}

/* A host may use one initiator port with every gateway, and each of those is a nexus of its own. */
struct iserd_registration *registration_of(struct disk_reservations *state, const struct disk_port *port,
					   uint16_t portal_group)
{
	struct iserd_registration *each = state->registrations;
	for (; each < state->registrations + state->head.count; each++)
		if (port_is(port, each->id, each->id_length) &&
		    (each->portal_group == portal_group || each->all_ports))
			return each;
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

int reservations_parse(const uint8_t *saved, size_t size, struct disk_reservations **parsed)
{
	struct disk_reservations *state = calloc(1, max64(size, sizeof *state));
	*parsed = state;
	if (!state)
		return ENOMEM;
	if (!size)
		return 0;
	memcpy(state, saved, size);
	uint32_t count = state->head.count;
	bool is_whole = count <= ISERD_REGISTRATIONS_MAX && size == disk_reservations_size(count);
	return is_whole && is_consistent(state) ? 0 : EBADMSG;
}

void reservations_update_itl(struct disk_nexus *nexus, const struct disk_lun *lun)
{
	const struct iserd_registration *own =
		registration_of(lun->reservations, &nexus->port, registration_group(lun));
	unsigned type = lun->reservations->head.type;
	uint16_t *itl = itl_flags(nexus, lun);
	*itl &= (uint16_t) ~(ITL_NO_READS | ITL_NO_WRITES | ITL_REGISTERED);
	if (own)
		*itl |= ITL_REGISTERED;
	if (type == NOT_RESERVED || (own && (own->holder || admits_registrants(type))))
		return;
	*itl |= ITL_NO_WRITES;
	if (type == EXCLUSIVE_ACCESS || type == EXCLUSIVE_ACCESS_REGISTRANTS || type == EXCLUSIVE_ACCESS_ALL)
		*itl |= ITL_NO_READS;
}

/* The unit attention for a registrant that the change has removed, or for one that stays. */
static uint16_t attention_for(const struct iserd_reservations *old, const struct iserd_reservations *next,
			      bool is_removed)
{
	bool preempts = next->action == PREEMPT || next->action == PREEMPT_AND_ABORT;
	if (is_removed)
		return preempts                ? UA_REGISTRATIONS_PREEMPTED
		       : next->action == CLEAR ? UA_RESERVATIONS_PREEMPTED
					       : 0;
	return old->type != next->type && (preempts || admits_registrants(old->type))
		       ? UA_RESERVATIONS_RELEASED
		       : 0;
}

struct disk_reservations *reservations_replace(struct disk_lun *lun, struct disk_reservations *next,
					       const struct disk_nexus *cause)
{
	INVARIANT(target_is_locked(lun->target));
	struct disk_reservations *old = lun->reservations;
	lun->reservations = next;
	list_for_each(nexus, &lun->target->nexuses, struct disk_nexus, node) {
		uint16_t *itl = itl_flags(nexus, lun);
		bool was_registered = *itl & ITL_REGISTERED;
		reservations_update_itl(nexus, lun);
		bool is_removed = was_registered && !(*itl & ITL_REGISTERED);
		if (was_registered && nexus != cause)
			*itl |= attention_for(&old->head, &next->head, is_removed);
		if (is_removed && next->head.action == PREEMPT_AND_ABORT)
			nexus_preempt_tasks(nexus, lun);
	}
	return old;
}
