/* Connecting to a cluster, and opening an image in a way that is safe for gateways. */
#include "ceph/client.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OPTIONS_MAX 512
/* Ceph builds its table of options on the stack, which takes more than a worker has. */
#define OPENING_STACK (8 * MIB)

struct setting {
	const char *name, *value;
};

/* A pool or an image can override these, and is then refused. */
static const struct setting required[] = {
	/* A write must be in the cluster when it is answered, since the next one may go to another gateway.
	 */
	{"rbd_cache", "false"},
	{"rbd_persistent_cache_mode", "disabled"},
	/* The reactor submits the requests. */
	{"rbd_non_blocking_aio", "true"},
	/* librbd would shorten ceph_blocklist's entry to an hour. Ceph 16 fails with any other time set. */
	{"rbd_blocklist_on_break_lock", "false"},
};

static const struct setting chosen[] = {
	/* Ceph's lines would break the log's format. A `log_file` in its config still gets them. */
	{"log_to_stderr", "false"},
	{"err_to_stderr", "false"},
	/* The next owner loads the map again, so a timeout leaves it right. */
	{"rbd_invalidate_object_map_on_timeout", "false"},
	/* These two make a client find a monitor within seconds of its return. */
	{"client_mount_timeout", "10"},
	{"mon_client_hunt_interval_max_multiple", "1"},
};

/* Without a limit, a gateway that is cut off would keep its commands. 30 s outlast the failure of an OSD. */
static const struct setting unless_set[] = {
	{"rados_osd_op_timeout", "30"},
	{"rados_mon_op_timeout", "30"},
};

int ceph_bytes_append(struct ceph_bytes *bytes, const char *more, size_t size)
{
	char *data = realloc(bytes->data, bytes->size + size + 1);
	if (!data)
		return ENOMEM;
	if (size)
		memcpy(data + bytes->size, more, size);
	*bytes = (struct ceph_bytes){data, bytes->size + size};
	return 0;
}

/* A release that lacks an option lacks what it turns off too, so failures do not matter. */
static void apply(void *cluster, const struct setting *settings, size_t count)
{
	for (size_t i = 0; i < count; i++)
		(void)ceph.rados_conf_set(cluster, settings[i].name, settings[i].value);
}

static int configure(struct ceph_client *client, const struct ceph_names *names, struct reason *why)
{
	char user[256];
	(void)snprintf(user, sizeof user, "client.%s", names->user);
	int error = -ceph.rados_create2(&client->cluster, "ceph", user, 0);
	if (error) {
		reason_set(why, "cannot start a Ceph client: %s", errno_text(error));
		return error;
	}
	/* What is set here wins over the file, whatever the order. */
	apply(client->cluster, required, ARRAY_SIZE(required));
	apply(client->cluster, chosen, ARRAY_SIZE(chosen));
	error = -ceph.rados_conf_read_file(client->cluster, names->conf[0] ? names->conf : NULL);
	if (error) {
		reason_set(why, "cannot read Ceph's config file: %s; check `conf` and that file",
			   errno_text(error));
		return error;
	}
	for (size_t i = 0; i < ARRAY_SIZE(unless_set); i++) {
		char value[32] = "";
		(void)ceph.rados_conf_get(client->cluster, unless_set[i].name, value, sizeof value);
		if (strtod(value, NULL) <= 0)
			apply(client->cluster, &unless_set[i], 1);
	}
	return 0;
}

static int connect_to_cluster(struct ceph_client *client, struct reason *why)
{
	int error = -ceph.rados_connect(client->cluster);
	if (error == EACCES || error == EPERM)
		reason_set(why, "Ceph refuses the user or its key; check `user`, and its keyring");
	else if (error == ENOENT || error == EIO || error == EINVAL)
		reason_set(why,
			   "cannot connect to Ceph: %s; check that its config file names the monitors, and a "
			   "keyring with the key of `user`",
			   errno_text(error));
	else if (error == ETIMEDOUT)
		reason_set(why, "Ceph's monitors do not answer; check the network, and `ceph status`");
	else if (error)
		reason_set(why, "cannot connect to Ceph: %s", errno_text(error));
	return error;
}

static int open_image(struct ceph_client *client, const struct ceph_names *names, struct reason *why)
{
	int error = -ceph.rados_ioctx_create(client->cluster, names->pool, &client->pool);
	if (error == ENOENT)
		reason_set(why, "Ceph has no such pool; `ceph osd pool ls` lists them");
	if (error)
		return error;
	ceph.rados_ioctx_set_namespace(client->pool, names->name_space);
	/* A full pool then refuses only what needs room. It would otherwise hold trims and the lock too. */
	ceph.rados_set_pool_full_try(client->pool);
	if (names->snapshot[0] && !(client->snapshot = strdup(names->snapshot)))
		return ENOMEM;
	error = -ceph.rbd_open(client->pool, names->image, &client->image, client->snapshot);
	if (error)
		client->image = NULL;
	if (error == ENOENT && client->snapshot)
		reason_set(why,
			   "Ceph has no such image or snapshot; `rbd snap ls` lists an image's snapshots");
	else if (error == ENOENT)
		reason_set(why, "Ceph has no such image; create it with `rbd create`");
	return error;
}

static int check_options(struct ceph_client *client, struct reason *why)
{
	struct ceph_option options[OPTIONS_MAX];
	int count = OPTIONS_MAX, error = -ceph.rbd_config_image_list(client->image, options, &count);
	if (error)
		return error;
	for (const struct ceph_option *option = options; option < options + count; option++) {
		for (const struct setting *wanted = required; wanted < required + ARRAY_SIZE(required);
		     wanted++) {
			if (strcmp(option->name, wanted->name) != 0 ||
			    strcmp(option->value, wanted->value) == 0)
				continue;
			reason_set(why,
				   "the image or its pool overrides %s, which iserd needs to be %s; undo "
				   "that with "
				   "`rbd config image remove` or `rbd config pool remove`",
				   wanted->name, wanted->value);
			error = EINVAL;
		}
	}
	ceph.rbd_config_image_list_cleanup(options, count);
	return error;
}

static int check_features(struct ceph_client *client, struct reason *why)
{
	uint64_t features = 0;
	int error = -ceph.rbd_get_features(client->image, &features);
	if (error || client->snapshot || (features & CEPH_FEATURE_EXCLUSIVE_LOCK))
		return error;
	reason_set(why, "the image has no exclusive lock; run `rbd feature enable IMAGE exclusive-lock`");
	return EINVAL;
}

static int identify(struct ceph_client *client)
{
	struct iserd_ceph_image *about = &client->about;
	about->pool = ceph.rados_ioctx_get_id(client->pool);
	about->data_pool = ceph.rbd_get_data_pool_id(client->image);
	int result = ceph.rados_cluster_fsid(client->cluster, (char *)about->cluster, sizeof about->cluster);
	if (result >= 0)
		result = ceph.rbd_get_id(client->image, (char *)about->id, sizeof about->id);
	if (result >= 0 && client->snapshot)
		result = ceph.rbd_snap_get_id(client->image, client->snapshot, &about->snapshot);
	char *address = NULL;
	if (result >= 0)
		result = ceph.rados_getaddrs(client->cluster, &address);
	(void)snprintf((char *)about->client, sizeof about->client, "%s", address ? address : "");
	free(address);
	(void)snprintf(client->object, sizeof client->object, "iserd.%s", about->id);
	return result < 0 ? -result : ceph_client_measure(client, &about->size);
}

static int open_client(struct ceph_client *client, const struct ceph_names *names, struct reason *why)
{
	int error = ceph_library_load(why) ? configure(client, names, why) : ELIBACC;
	error = error ? error : connect_to_cluster(client, why);
	if (error)
		return error;
	error = open_image(client, names, why);
	if (error == ENOENT)
		return ENXIO;
	error = error ? error : check_features(client, why);
	error = error ? error : check_options(client, why);
	return error ? error : identify(client);
}

struct opening {
	struct ceph_client *client;
	const struct ceph_names *names;
	struct reason *why;
	int error;
};

static void *run_opening(void *argument)
{
	struct opening *opening = argument;
	opening->error = open_client(opening->client, opening->names, opening->why);
	return NULL;
}

int ceph_client_open(struct ceph_client *client, const struct ceph_names *names, struct reason *why)
{
	struct opening opening = {client, names, why, 0};
	pthread_attr_t attributes;
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, OPENING_STACK);
	pthread_t thread;
	int error = pthread_create(&thread, &attributes, run_opening, &opening);
	pthread_attr_destroy(&attributes);
	if (error) {
		reason_set(why,
			   "cannot start a thread: %s; raise RLIMIT_NPROC, or TasksMax=", errno_text(error));
		return error;
	}
	pthread_join(thread, NULL);
	return opening.error;
}

void ceph_client_close(struct ceph_client *client)
{
	if (client->watch)
		(void)ceph.rados_unwatch2(client->pool, client->watch);
	if (client->image) {
		(void)ceph.rados_watch_flush(client->cluster);
		(void)ceph.rbd_close(client->image);
	}
	if (client->pool)
		ceph.rados_ioctx_destroy(client->pool);
	if (client->cluster)
		ceph.rados_shutdown(client->cluster);
	free(client->snapshot);
}

int ceph_client_measure(struct ceph_client *client, uint64_t *size)
{
	uint64_t snapshot = 0;
	int error = client->snapshot ? -ceph.rbd_snap_get_id(client->image, client->snapshot, &snapshot) : 0;
	if (!error && snapshot != client->about.snapshot)
		error = ENOENT;
	return error ? error : -ceph.rbd_get_size(client->image, size);
}

static int ignore_progress(uint64_t done, uint64_t total, void *context)
{
	(void)done;
	(void)total;
	(void)context;
	return 0;
}

int ceph_client_enlarge(struct ceph_client *client, uint64_t size)
{
	return -ceph.rbd_resize2(client->image, size, false, ignore_progress, NULL);
}

static int ignore_extent(uint64_t offset, size_t length, int exists, void *context)
{
	(void)exists;
	return ignore_progress(offset, length, context);
}

int ceph_client_probe(struct ceph_client *client, struct iserd_image_range range)
{
	int result = ceph.rbd_diff_iterate2(client->image, NULL, range.offset, range.length, true, false,
					    ignore_extent, NULL);
	return result < 0 ? -result : 0;
}

int ceph_client_ask(struct ceph_client *client, const char *command, struct ceph_bytes *answer)
{
	char *output = NULL;
	size_t size = 0;
	int error = -ceph.rados_mon_command(client->cluster, &command, 1, "", 0, &output, &size, NULL, NULL);
	error = error ? error : ceph_bytes_append(answer, output, size);
	ceph.rados_buffer_free(output);
	return error;
}
