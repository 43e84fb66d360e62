/* What the operations on a target's portals, sessions, channels and disks share. */
#pragma once

#include "engine/operations.h"
#include "fabric/fabric.h"
#include "scsi/disk/device.h"

/*
 * The queue that the target with this ID has on the call's shard, or NULL. After success, pass `*target` to
 * disk_target_release: its handle belongs to another reactor, and may be closed at any time.
 */
struct disk_queue *call_find_disk_queue(const struct call *call, uint64_t id, struct disk_target **target);
/* `access` with the LUNs in the call's data. It is valid until the call ends. */
struct disk_access call_disk_access(const struct call *call, struct iserd_access access);

/* Each becomes the owner of a portal's connection and returns its object, or NULL if memory is short. */
struct object *take_iser_connection(struct fabric_conn *fabric);
struct object *take_srp_connection(struct fabric_conn *fabric);
