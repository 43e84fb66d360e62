/* A target's normal session: it takes over a connection that has logged in, and serves a disk on it. */
#pragma once

#include "iscsi/conn.h"
#include "scsi/disk/disk.h"

struct iscsi_target;

struct iscsi_target_setup {
	struct disk_queue *disk;
	const struct disk_port *port;
	const struct disk_access *access;
	/* The connection has closed and no write of the session's can land any more. May free the session. */
	void (*ended)(void *owner);
	void *owner;
	uint8_t isid[6];
};

/*
 * Call it before the last login response, with `conn->params` set. Send that response once `conn->expanded`.
 * NULL, with `why` set, on failure. To end the session, close the connection.
 *
 * Text requests go to the control plane. So does an answered cold reset, since it ends other sessions too.
 */
struct iscsi_target *iscsi_target_start(struct iscsi_conn *conn, const struct iscsi_target_setup *setup,
					struct reason *why);
/* Only once `ended` has run. */
void iscsi_target_free(struct iscsi_target *target);

void iscsi_target_set_access(struct iscsi_target *target, const struct disk_access *access);
/*
 * Asks the initiator to rescan its LUNs now, since an idle one would never fetch the unit attention.
 * Firmware may fail on that message, so it goes only to an initiator that answers pings.
 */
void iscsi_target_announce_luns(struct iscsi_target *target);
