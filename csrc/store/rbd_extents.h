/* Which parts of an RBD image hold data. */
#pragma once

#include "block/request.h"

struct ceph_client;

/* Answers a BLOCK_STATUS, for the start of its range. It waits for the cluster. Returns 0 or an errno value.
 */
int rbd_find_extents(struct ceph_client *client, struct block_request *block);
