/* A LUN's persistent reservations (SPC-4 5.12): who is registered, and what that allows. */
#pragma once

#include "scsi/disk/device.h"

enum reservation_type {
	NOT_RESERVED = 0,
	WRITE_EXCLUSIVE = 1,
	EXCLUSIVE_ACCESS = 3,
	WRITE_EXCLUSIVE_REGISTRANTS = 5,
	EXCLUSIVE_ACCESS_REGISTRANTS = 6,
	WRITE_EXCLUSIVE_ALL = 7,
	EXCLUSIVE_ACCESS_ALL = 8,
};

/* The service actions of PERSISTENT RESERVE OUT. */
enum reservation_action {
	REGISTER,
	RESERVE,
	RELEASE,
	CLEAR,
	PREEMPT,
	PREEMPT_AND_ABORT,
	REGISTER_IGNORING_KEY,
	REGISTER_AND_MOVE,
};

static inline bool admits_registrants(unsigned type)
{
	return type >= WRITE_EXCLUSIVE_REGISTRANTS;
}

/* With these types every registrant holds the reservation, and none is marked as its holder. */
static inline bool is_held_by_all(unsigned type)
{
	return type >= WRITE_EXCLUSIVE_ALL;
}

static inline bool is_reservation_type(unsigned type)
{
	return type == WRITE_EXCLUSIVE || type == EXCLUSIVE_ACCESS ||
	       (type >= WRITE_EXCLUSIVE_REGISTRANTS && type <= EXCLUSIVE_ACCESS_ALL);
}

static inline bool holds(const struct disk_reservations *state, const struct iserd_registration *registration)
{
	return registration && (registration->holder || is_held_by_all(state->head.type));
}

/* The `portal_group` of the registrations that are made here. */
uint16_t registration_group(const struct disk_lun *lun);

/* Each may return NULL. */
struct iserd_registration *registration_of(struct disk_reservations *state, const struct disk_port *port,
					   uint16_t portal_group);
struct iserd_registration *sole_holder(struct disk_reservations *state);

/* From their saved form. Returns 0, ENOMEM or EBADMSG. The caller frees `*parsed` in any case. */
int reservations_parse(const uint8_t *saved, size_t size, struct disk_reservations **parsed);
/*
 * Under all the mutexes. Puts `next` in force, with the unit attentions and aborts that its action calls for.
 * `cause` may be NULL, and gets no unit attention. Returns the old state, for the caller to free.
 */
struct disk_reservations *reservations_replace(struct disk_lun *lun, struct disk_reservations *next,
					       const struct disk_nexus *cause);
void reservations_update_itl(struct disk_nexus *nexus, const struct disk_lun *lun);
