/*
 * A client of a Ceph cluster, with one image open. Ceph blocklists whole clients, so no two LUNs share one.
 *
 * Every call here waits for the cluster, up to Ceph's timeouts, and returns 0 or an errno value. They may run
 * side by side, between ceph_client_open and ceph_client_close. ESHUTDOWN means that the client has been
 * blocklisted. After ETIMEDOUT, what was asked may still happen.
 */
#pragma once

#include "ceph/library.h"
#include "iserd/ceph.h"

/* It starts zeroed, except for `notified`. */
struct ceph_client {
	/* On a thread of librados, until ceph_client_close has returned. It must not wait. */
	void (*notified)(struct ceph_client *client, struct iserd_ceph_notice notice, const void *message,
			 size_t size);

	void *cluster, *pool, *image;
	char *snapshot; /* NULL for the image itself */
	struct iserd_ceph_image about;
	char object[sizeof "iserd." +
		    ISERD_CEPH_ID_MAX]; /* has the gateways' record, and carries their messages */
	uint64_t watch;
};

/* `conf`, `name_space` and `snapshot` may be empty. */
struct ceph_names {
	const char *conf, *user, *pool, *name_space, *image, *snapshot;
};

/* A result that its receiver frees. */
struct ceph_bytes {
	char *data;
	size_t size;
};

/* client.c */

/* ENXIO if the cluster says that it lacks the pool, the image or the snapshot. */
int ceph_client_open(struct ceph_client *client, const struct ceph_names *names, struct reason *why);
/* Also after a failed open. It releases the lock. */
void ceph_client_close(struct ceph_client *client);
/* ENOENT if the snapshot has been removed. */
int ceph_client_measure(struct ceph_client *client, uint64_t *size);
/* It never shrinks the image. */
int ceph_client_enlarge(struct ceph_client *client, uint64_t size);
/* Asks the OSDs that have this part of the image about it. */
int ceph_client_probe(struct ceph_client *client, struct iserd_image_range range);
/* The command and its answer are JSON. */
int ceph_client_ask(struct ceph_client *client, const char *command, struct ceph_bytes *answer);
/* Returns 0 or ENOMEM, and never waits. */
int ceph_bytes_append(struct ceph_bytes *bytes, const char *more, size_t size);

/* lock.c: RBD's exclusive lock. Once it has been acquired here, librbd gives it to no other client. */

/* `address` stays empty if nobody holds it. Ceph counts a client as watching for 30 s after its death. */
int ceph_lock_holder(struct ceph_client *client, struct ceph_bytes *address, bool *is_watching);
int ceph_lock_is_held(struct ceph_client *client, bool *is_held);
/* The caller has found it free. EROFS if another gateway has been quicker. */
int ceph_lock_acquire(struct ceph_client *client);
int ceph_lock_release(struct ceph_client *client);
/* The caller has blocklisted the holder. EBUSY or ENOENT if that is not the client at `address`. */
int ceph_lock_break(struct ceph_client *client, const char *address);
/* An OSD that serves a later request of this client refuses the client at `address` from then on. */
int ceph_blocklist(struct ceph_client *client, const char *address);

/* record.c: what the gateways of an image share. The control plane gives the bytes their meaning. */

/* `record` stays empty if there is none. */
int ceph_record_read(struct ceph_client *client, struct ceph_bytes *record);
/* In one step. ECANCELED if the record is no longer `old`. */
int ceph_record_replace(struct ceph_client *client, const char *old, size_t old_size, const char *next,
			size_t next_size);
/* Has `notified` called from now on. Call it now and then, since Ceph drops a watch that it takes for dead.
 */
int ceph_record_watch(struct ceph_client *client);
/* To every watcher, this client included. Those that do not answer in time are left out. */
int ceph_record_notify(struct ceph_client *client, const char *message, size_t size, uint32_t seconds,
		       struct ceph_bytes *lines);
int ceph_record_acknowledge(struct ceph_client *client, struct iserd_ceph_notice notice, const char *answer,
			    size_t size);
