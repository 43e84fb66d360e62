/* What a LUN needs of a Ceph client's object. */
#pragma once

#include "engine/operations.h"

/* The client stays open until the object has been released. NULL if the handle is not that of an open one. */
struct ceph_object *ceph_object_claim(const struct call *call, uint64_t handle);
struct ceph_client *ceph_object_client(struct ceph_object *object);
/* It takes NULL too. */
void ceph_object_release(struct ceph_object *object);
