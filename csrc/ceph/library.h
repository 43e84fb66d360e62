/*
 * librados and librbd. They are loaded at the first use, so that iserd builds and runs without them.
 * tests/c/ceph/library_test.c compares everything here with Ceph's own headers.
 */
#pragma once

#include <sys/types.h>

#include "base/log.h"

#define CEPH_FEATURE_EXCLUSIVE_LOCK (1U << 2)
#define CEPH_LOCK_EXCLUSIVE 0
#define CEPH_ZEROES_ALLOCATED 1
#define CEPH_COMPARE_EQUAL 1
#define CEPH_CREATE_IF_MISSING 0

struct ceph_watcher {
	char *address;
	int64_t id;
	uint64_t cookie;
};

struct ceph_option {
	char *name, *value;
	unsigned source;
};

struct ceph_ack {
	uint64_t notifier, cookie;
	char *payload;
	uint64_t length;
};

#ifndef CEPH_LIBRBD_H
typedef unsigned rbd_lock_mode_t;
typedef struct ceph_watcher rbd_image_watcher_t;
typedef struct ceph_option rbd_config_option_t;
#endif
struct notify_ack_t;
struct notify_timeout_t;

/* Each row has a name, a result and parameters. Ceph's handles are all `void *`. */
/* clang-format off */
#define CEPH_FUNCTIONS(F) \
	F(rados_create2, int, void **, const char *, const char *, uint64_t) \
	F(rados_conf_read_file, int, void *, const char *) \
	F(rados_conf_get, int, void *, const char *, char *, size_t) \
	F(rados_conf_set, int, void *, const char *, const char *) \
	F(rados_connect, int, void *) \
	F(rados_shutdown, void, void *) \
	F(rados_cluster_fsid, int, void *, char *, size_t) \
	F(rados_mon_command, int, void *, const char **, size_t, const char *, size_t, char **, size_t *, char **, \
	  size_t *) \
	F(rados_getaddrs, int, void *, char **) \
	F(rados_blocklist_add, int, void *, char *, uint32_t) \
	F(rados_wait_for_latest_osdmap, int, void *) \
	F(rados_buffer_free, void, char *) \
	F(rados_ioctx_create, int, void *, const char *, void **) \
	F(rados_ioctx_destroy, void, void *) \
	F(rados_ioctx_get_id, int64_t, void *) \
	F(rados_ioctx_set_namespace, void, void *, const char *) \
	F(rados_set_pool_full_try, void, void *) \
	F(rados_create_read_op, void *, void) \
	F(rados_release_read_op, void, void *) \
	F(rados_read_op_omap_get_vals2, void, void *, const char *, const char *, uint64_t, void **, \
	  unsigned char *, int *) \
	F(rados_read_op_operate, int, void *, void *, const char *, int) \
	F(rados_omap_get_next2, int, void *, char **, char **, size_t *, size_t *) \
	F(rados_omap_get_end, void, void *) \
	F(rados_create_write_op, void *, void) \
	F(rados_release_write_op, void, void *) \
	F(rados_write_op_create, void, void *, int, const char *) \
	F(rados_write_op_omap_cmp2, void, void *, const char *, uint8_t, const char *, size_t, size_t, int *) \
	F(rados_write_op_omap_set2, void, void *, const char *const *, const char *const *, const size_t *, \
	  const size_t *, size_t) \
	F(rados_write_op_operate, int, void *, void *, const char *, time_t *, int) \
	F(rados_watch2, int, void *, const char *, uint64_t *, \
	  void (*)(void *, uint64_t, uint64_t, uint64_t, void *, size_t), void (*)(void *, uint64_t, int), void *) \
	F(rados_watch_check, int, void *, uint64_t) \
	F(rados_watch_flush, int, void *) \
	F(rados_unwatch2, int, void *, uint64_t) \
	F(rados_notify2, int, void *, const char *, const char *, int, uint64_t, char **, size_t *) \
	F(rados_notify_ack, int, void *, const char *, uint64_t, uint64_t, const char *, int) \
	F(rados_decode_notify_response, int, char *, size_t, struct notify_ack_t **, size_t *, \
	  struct notify_timeout_t **, size_t *) \
	F(rados_free_notify_response, void, struct notify_ack_t *, size_t, struct notify_timeout_t *) \
	F(rbd_open, int, void *, const char *, void **, const char *) \
	F(rbd_close, int, void *) \
	F(rbd_get_id, int, void *, char *, size_t) \
	F(rbd_get_size, int, void *, uint64_t *) \
	F(rbd_get_features, int, void *, uint64_t *) \
	F(rbd_get_data_pool_id, int64_t, void *) \
	F(rbd_snap_get_id, int, void *, const char *, uint64_t *) \
	F(rbd_config_image_list, int, void *, rbd_config_option_t *, int *) \
	F(rbd_config_image_list_cleanup, void, rbd_config_option_t *, int) \
	F(rbd_resize2, int, void *, uint64_t, bool, int (*)(uint64_t, uint64_t, void *), void *) \
	F(rbd_is_exclusive_lock_owner, int, void *, int *) \
	F(rbd_lock_acquire, int, void *, rbd_lock_mode_t) \
	F(rbd_lock_release, int, void *) \
	F(rbd_lock_break, int, void *, rbd_lock_mode_t, const char *) \
	F(rbd_lock_get_owners, int, void *, rbd_lock_mode_t *, char **, size_t *) \
	F(rbd_lock_get_owners_cleanup, void, char **, size_t) \
	F(rbd_watchers_list, int, void *, rbd_image_watcher_t *, size_t *) \
	F(rbd_watchers_list_cleanup, void, rbd_image_watcher_t *, size_t) \
	F(rbd_diff_iterate2, int, void *, const char *, uint64_t, uint64_t, uint8_t, uint8_t, \
	  int (*)(uint64_t, size_t, int, void *), void *) \
	F(rbd_aio_create_completion, int, void *, void (*)(void *, void *), void **) \
	F(rbd_aio_read, int, void *, uint64_t, size_t, char *, void *) \
	F(rbd_aio_write, int, void *, uint64_t, size_t, const char *, void *) \
	F(rbd_aio_write_zeroes, int, void *, uint64_t, size_t, void *, int, int) \
	F(rbd_aio_get_return_value, ssize_t, void *) \
	F(rbd_aio_release, void, void *)

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member. */
#define CEPH_DECLARE(name, result, ...) result (*name)(__VA_ARGS__);
/* clang-format on */

struct ceph_library {
	CEPH_FUNCTIONS(CEPH_DECLARE)
};

/* Valid once ceph_library_load has succeeded. */
extern struct ceph_library ceph;

/* On any thread that may wait. After a failure, the next call tries again. */
bool ceph_library_load(struct reason *why);
