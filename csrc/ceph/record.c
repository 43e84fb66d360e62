/* The RADOS object beside an image. Its record is an omap value, which even a full pool takes. */
#include <errno.h>
#include <string.h>

#include "ceph/client.h"

static const char *const key = "record";

int ceph_record_read(struct ceph_client *client, struct ceph_bytes *record)
{
	void *operation = ceph.rados_create_read_op(), *values = NULL;
	ceph.rados_read_op_omap_get_vals2(operation, "", key, 1, &values, NULL, NULL);
	int error = -ceph.rados_read_op_operate(operation, client->pool, client->object, 0);
	char *found = NULL, *value = NULL;
	size_t size = 0;
	error = error ? error : -ceph.rados_omap_get_next2(values, &found, &value, NULL, &size);
	if (!error && found)
		error = ceph_bytes_append(record, value, size);
	ceph.rados_omap_get_end(values);
	ceph.rados_release_read_op(operation);
	return error == ENOENT ? 0 : error;
}

/* Releases the operation. */
static int write_object(struct ceph_client *client, void *operation)
{
	int error = -ceph.rados_write_op_operate(operation, client->pool, client->object, NULL, 0);
	ceph.rados_release_write_op(operation);
	return error;
}

int ceph_record_replace(struct ceph_client *client, const char *old, size_t old_size, const char *next,
			size_t next_size)
{
	void *operation = ceph.rados_create_write_op();
	size_t key_size = strlen(key);
	/* A key that is missing compares as empty. */
	ceph.rados_write_op_omap_cmp2(operation, key, CEPH_COMPARE_EQUAL, old, key_size, old_size, NULL);
	ceph.rados_write_op_omap_set2(operation, &key, &next, &key_size, &next_size, 1);
	return write_object(client, operation);
}

static void on_notice(void *context, uint64_t id, uint64_t cookie, uint64_t notifier, void *message,
		      size_t size)
{
	(void)notifier;
	struct ceph_client *client = context;
	client->notified(client, (struct iserd_ceph_notice){.id = id, .cookie = cookie}, message, size);
}

static int start_watch(struct ceph_client *client)
{
	uint64_t cookie = 0;
	int error = -ceph.rados_watch2(client->pool, client->object, &cookie, on_notice, NULL, client);
	client->watch = error ? 0 : cookie;
	return error;
}

int ceph_record_watch(struct ceph_client *client)
{
	if (client->watch && ceph.rados_watch_check(client->pool, client->watch) >= 0)
		return 0;
	if (client->watch)
		(void)ceph.rados_unwatch2(client->pool, client->watch);
	int error = start_watch(client);
	if (error != ENOENT)
		return error;
	void *operation = ceph.rados_create_write_op();
	ceph.rados_write_op_create(operation, CEPH_CREATE_IF_MISSING, NULL);
	error = write_object(client, operation);
	return error ? error : start_watch(client);
}

static int list_answers(char *reply, size_t size, struct ceph_bytes *lines)
{
	struct notify_ack_t *acks = NULL;
	struct notify_timeout_t *silent = NULL;
	size_t count = 0, silent_count = 0;
	int error = -ceph.rados_decode_notify_response(reply, size, &acks, &count, &silent, &silent_count);
	if (error)
		return error;
	const struct ceph_ack *each = (const void *)acks;
	for (size_t i = 0; i < count && !error; i++) {
		error = ceph_bytes_append(lines, each[i].payload, each[i].length);
		error = error ? error : ceph_bytes_append(lines, "\n", 1);
	}
	ceph.rados_free_notify_response(acks, count, silent);
	return error;
}

int ceph_record_notify(struct ceph_client *client, const char *message, size_t size, uint32_t seconds,
		       struct ceph_bytes *lines)
{
	char *reply = NULL;
	size_t reply_size = 0;
	int error = -ceph.rados_notify2(client->pool, client->object, message, (int)size,
					(uint64_t)seconds * 1000, &reply, &reply_size);
	/* With a reply, a timeout is that of some watcher. Without one, it is the cluster's. */
	if (!error || (error == ETIMEDOUT && reply_size))
		error = list_answers(reply, reply_size, lines);
	ceph.rados_buffer_free(reply);
	return error;
}

int ceph_record_acknowledge(struct ceph_client *client, struct iserd_ceph_notice notice, const char *answer,
			    size_t size)
{
	return -ceph.rados_notify_ack(client->pool, client->object, notice.id, notice.cookie, answer,
				      (int)size);
}
