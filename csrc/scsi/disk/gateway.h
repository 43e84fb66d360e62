/*
 * A LUN that several gateways serve: its ALUA state here, and what that admits. Private to scsi/disk.
 *
 * A session that a host has given up may still deliver writes, after the LUN has been to another gateway and
 * has come back. So after each activation, a nexus is served only once its initiator has confirmed the
 * receipt of something that was sent later. A host that has gone never does that.
 */
#pragma once

#include "iserd/disk.h"
#include "scsi/disk/sense.h"

struct lun_gateway {
	uint8_t state;       /* enum iserd_access_state; always optimized on a LUN that is not shared */
	uint64_t activation; /* the target's count of them, at this LUN's latest */
	bool has_new_claim;  /* the owner is yet to be told */
	struct iserd_gateway_view view;
};

/* These need the mutex of the task's queue. Those that return false have set the task's outcome. */

/* For a nexus with ITL_GATED. It does what `admit` does about unit attentions too. */
bool gateway_admits(struct disk_task *task);
/* For a command on persistent reservations: whether no other gateway can have changed them unnoticed. */
bool gateway_knows_reservations(struct disk_task *task);
/* Whether Ceph has lately confirmed that the LUN is this gateway's. */
bool gateway_is_confirmed_owner(const struct disk_lun *lun);

/* These need all the mutexes. */

void gateway_init(struct disk_lun *lun);
/* The store has answered the task's request with STORE_NOT_OWNED. */
void gateway_note_loss(struct disk_task *task);
/* For SET TARGET PORT GROUPS on an inactive LUN. It is a disk_step. */
bool gateway_claim(struct disk_task *task);
/* Ends those commands: with GOOD if the LUN is active. */
void gateway_end_claims(struct disk_lun *lun);
