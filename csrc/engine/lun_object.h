/* A LUN as an object. disk_ops.c has its life, and gateway_ops.c what only a shared one has. */
#pragma once

#include "engine/target_ops.h"

struct lun_object {
	struct object object;
	struct disk_lun_owner owner;
	struct disk_lun *lun;
	struct store *store;
	const struct disk_reservations *unsaved;
	struct call *opening, *configuring, *watching, *closing;

	/* For a LUN that could not be added: its store is closed before `opening` fails. */
	struct task store_closed;
	int error;

	bool is_shared;
	struct ceph_object *client; /* from the activation until the store has no request any more */
	struct call *awaiting_claim, *deactivating;
	struct timer drain_timer;
};

void gateway_claimed(struct disk_lun_owner *owner);
/* The LUN begins to close. It keeps its client until that has ended. */
void gateway_close(struct lun_object *lun);
