/* A SCSI target device, as its administrator sees it. Calls and callbacks run on its first reactor. */
#pragma once

#include "iserd/disk.h"
#include "scsi/disk/disk.h"

/* It has a queue on each of the reactors, and starts with one reference. NULL if memory is short. */
struct disk_target *disk_target_create(struct reactor *const *reactors, uint32_t count);
/* These three run on any thread. */
struct disk_queue *disk_target_queue(struct disk_target *target, uint32_t index);
void disk_target_retain(struct disk_target *target);
void disk_target_release(struct disk_target *target);

/* One for each initiator that it remembers. The caller frees them. NULL if memory is short. */
struct iserd_initiator_stats *disk_target_initiators(struct disk_target *target, uint32_t *count);

/* Persistent reservations, in the form in which they are saved. */
struct disk_reservations {
	struct iserd_reservations head;
	struct iserd_registration registrations[];
};

static inline size_t disk_reservations_size(uint32_t count)
{
	return sizeof(struct disk_reservations) + count * sizeof(struct iserd_registration);
}

struct disk_lun_owner {
	/* Saves `reservations`, and later calls disk_lun_saved. They stay valid until then. */
	void (*save)(struct disk_lun_owner *owner, const struct disk_reservations *reservations);
	/* The LUN and its store are gone. `flush_error` is 0, or says why writes may have been lost. */
	void (*closed)(struct disk_lun_owner *owner, int flush_error);
	/*
	 * Optional. An open or a configure that returns 0 has taken effect on every queue, or has failed with
	 * this errno value. With one queue it runs inside that call. A LUN that failed to open must be
	 * closed.
	 */
	void (*ready)(struct disk_lun_owner *owner, int error);
	/* For a shared image: disk_lun_find_claim may have something new. */
	void (*claimed)(struct disk_lun_owner *owner);
};

/*
 * Adds a LUN, which on success keeps its target and owns `store`. `saved` is a struct disk_reservations
 * at any alignment, unless its size is 0. Returns 0, ENOMEM, EEXIST, or EBADMSG if `saved` is inconsistent.
 */
int disk_lun_open(struct disk_target *target, const struct iserd_lun_args *args, struct store *store,
		  const uint8_t *saved, size_t saved_size, struct disk_lun_owner *owner,
		  struct disk_lun **opened);
/* Removes the LUN at once; `closed` runs once its tasks have ended and it has been flushed. */
void disk_lun_close(struct disk_lun *lun);

/* For the simulation: INQUIRY runs as an ORDERED task. */
void disk_lun_order_inquiries(struct disk_lun *lun, bool orders);
/* For the simulation: without the hold, a lost session's writes can land after later commands. */
void disk_lun_hold_for_old_writes(struct disk_lun *lun, bool holds_commands);
/* Returns 0, or an errno value and then nothing has changed. It is EBUSY until the last `ready` has run. */
int disk_lun_configure(struct disk_lun *lun, const struct iserd_lun_settings *settings);
/* Ignored unless a `save` is waiting for it. */
void disk_lun_saved(struct disk_lun *lun, enum iserd_save_outcome outcome);
void disk_lun_stats(const struct disk_lun *lun, struct iserd_lun_stats *stats);

/* These are for a shared LUN. It starts inactive, and refuses most commands until it is active. */

/* Fills in `report`, which is zeroed, except for the store's failure. */
void disk_lun_update(struct disk_lun *lun, const struct iserd_gateway_view *view,
		     struct iserd_gateway_report *report);
/* Commands that are running go on. A store that answers STORE_NOT_OWNED makes the LUN inactive too. */
void disk_lun_set_active(struct disk_lun *lun, bool active);
bool disk_lun_uses_store(struct disk_lun *lun);
/* Saved reservations take effect only by this call, also the LUN's own. It takes and returns what the open
 * does. */
int disk_lun_adopt(struct disk_lun *lun, const uint8_t *saved, size_t saved_size);
/*
 * A claim is a SET TARGET PORT GROUPS that waits until the LUN is active, or until it is refused. This names
 * the initiator of the oldest, in a zeroed struct. False if there is none.
 */
bool disk_lun_find_claim(struct disk_lun *lun, struct iserd_initiator_stats *initiator);
void disk_lun_refuse_claims(struct disk_lun *lun);
