/* An image's exclusive lock, and the blocklist. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "ceph/client.h"

#define WATCHERS_MAX 256
/* A frozen client may thaw at any time, and Ceph's default of an hour would let it write again. */
#define BLOCKLIST_SECONDS (365 * 24 * 3600)

static int find_watcher(struct ceph_client *client, const char *address, bool *is_watching)
{
	struct ceph_watcher watchers[WATCHERS_MAX];
	size_t count = WATCHERS_MAX;
	int error = -ceph.rbd_watchers_list(client->image, watchers, &count);
	if (error)
		return error;
	for (size_t i = 0; i < count; i++)
		*is_watching |= strcmp(watchers[i].address, address) == 0;
	ceph.rbd_watchers_list_cleanup(watchers, count);
	return 0;
}

int ceph_lock_holder(struct ceph_client *client, struct ceph_bytes *address, bool *is_watching)
{
	rbd_lock_mode_t mode;
	char *holder = NULL;
	size_t count = 1;
	*is_watching = false;
	int error = -ceph.rbd_lock_get_owners(client->image, &mode, &holder, &count);
	if (error || !count)
		return error == ENOENT ? 0 : error;
	error = ceph_bytes_append(address, holder, strlen(holder));
	error = error ? error : find_watcher(client, holder, is_watching);
	ceph.rbd_lock_get_owners_cleanup(&holder, count);
	return error;
}

int ceph_lock_is_held(struct ceph_client *client, bool *is_held)
{
	int answer = 0, error = -ceph.rbd_is_exclusive_lock_owner(client->image, &answer);
	*is_held = answer;
	return error;
}

int ceph_lock_acquire(struct ceph_client *client)
{
	return -ceph.rbd_lock_acquire(client->image, CEPH_LOCK_EXCLUSIVE);
}

int ceph_lock_release(struct ceph_client *client)
{
	return -ceph.rbd_lock_release(client->image);
}

int ceph_lock_break(struct ceph_client *client, const char *address)
{
	return -ceph.rbd_lock_break(client->image, CEPH_LOCK_EXCLUSIVE, address);
}

int ceph_blocklist(struct ceph_client *client, const char *address)
{
	/* librados puts the address into JSON as it is. */
	if (strpbrk(address, "\"\\"))
		return EINVAL;
	int error = -ceph.rados_blocklist_add(client->cluster, (char *)address, BLOCKLIST_SECONDS);
	return error ? error : -ceph.rados_wait_for_latest_osdmap(client->cluster);
}
