/*
 * A store on an RBD image. It serves requests only while it has a client, which holds the image's lock.
 *
 * librbd answers some requests from its object map, without asking an OSD, so the blocklist would not stop an
 * old owner from answering those wrongly. Hence a request that ends after the first store's `lease_end` waits
 * until the lease has been extended. A new owner serves nothing before the old one's lease is over.
 */
#pragma once

#include "iserd/ceph.h"
#include "store/store.h"

struct ceph_client;

/* NULL if memory is short. */
struct store *rbd_store_open(struct reactor *reactor, uint64_t size);

/* The rest take the first store, on its reactor. */

/* With no request in progress. The client stays open until the store has stopped and has none again. */
void rbd_store_start(struct store *store, struct ceph_client *client);
/* Requests fail with STORE_NOT_OWNED from now on. Those that librbd has still end in their own time. */
void rbd_store_stop(struct store *store);
/* 0, or the errno value with which the store has stopped by itself. */
int rbd_store_failure(const struct store *store);
/*
 * Whether a write since the start may still land. That holds for any that has failed: librbd reports only the
 * first error of a request's parts, and another part may have timed out.
 */
bool rbd_store_has_doubts(const struct store *store);
/* The first request that has timed out since the start. Without one, its length is 0. */
struct iserd_image_range rbd_store_timed_out(struct store *store);
/* The image's size, as it has just been found. */
void rbd_store_note_length(struct store *store, uint64_t length);
