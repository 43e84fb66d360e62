#include "fabric/verbs/device.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/resource.h>
#include <unistd.h>

#include "reactor/workers.h"

#define DEVICE_FOLDER "/dev/infiniband"
#define MONITOR_STACK (256 * KIB)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct verbs_device *devices;
static int monitor_fd = -1, folder_fd = -1;

/* Without this nothing can be freed once its card is unplugged. setenv is only safe before threads start. */
__attribute__((constructor)) static void allow_destruction_after_removal(void)
{
	setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 0);
}

int verbs_set_nonblocking(int fd)
{
	return fcntl(fd, F_SETFL, O_NONBLOCK) ? errno : 0;
}

static void raise_events(struct verbs_user *user, unsigned events)
{
	if (atomic_fetch_or(&user->events, events) == 0)
		reactor_post(user->reactor, &user->event_task);
}

/*
 * The removal of rxe or siw waits until every process has closed the device, and librdmacm never closes
 * the last one it knows. So its descriptors are closed here, and calls on the context then fail.
 */
static void close_if_abandoned(struct verbs_device *device)
{
	struct ibv_context *context = device->context;
	if (!device->removed || !list_is_empty(&device->users) || context->cmd_fd < 0)
		return;
	int command_fd = context->cmd_fd, async_fd = context->async_fd;
	context->cmd_fd = context->async_fd = -1;
	close(command_fd);
	close(async_fd);
}

static void remove_device(struct verbs_device *device)
{
	if (device->removed)
		return;
	device->removed = true;
	(void)epoll_ctl(monitor_fd, EPOLL_CTL_DEL, device->context->async_fd, NULL);
	list_for_each(user, &device->users, struct verbs_user, node)
		raise_events(user, VERBS_EVENT_REMOVED);
	close_if_abandoned(device);
}

void verbs_device_mark_removed(struct verbs_device *device)
{
	pthread_mutex_lock(&lock);
	remove_device(device);
	pthread_mutex_unlock(&lock);
}

static bool concerns(const struct ibv_async_event *event, struct verbs_user *user)
{
	switch (event->event_type) {
	case IBV_EVENT_QP_FATAL:
	case IBV_EVENT_QP_REQ_ERR:
	case IBV_EVENT_QP_ACCESS_ERR:
	case IBV_EVENT_PATH_MIG_ERR:
	case IBV_EVENT_COMM_EST:
		return event->element.qp->qp_context == user;
	case IBV_EVENT_CQ_ERR:
		return event->element.cq->cq_context == atomic_load(&user->cq_context);
	case IBV_EVENT_PORT_ERR:
	case IBV_EVENT_PORT_ACTIVE:
		return event->element.port_num == user->port;
	case IBV_EVENT_DEVICE_FATAL:
		return true;
	default:
		/* Events of objects that we never make, or of addresses, which the CM reports. */
		return false;
	}
}

static void read_device_events(struct verbs_device *device)
{
	struct ibv_async_event event;
	if (device->removed)
		return;
	while (ibv_get_async_event(device->context, &event) == 0) {
		list_for_each(user, &device->users, struct verbs_user, node)
			if (concerns(&event, user))
				raise_events(user, VERBS_EVENT(event.event_type));
		ibv_ack_async_event(&event);
	}
	if (errno != EAGAIN && errno != EINTR)
		remove_device(device);
}

/* The CM reports a removal only to bound IDs, and perhaps only after we have closed the device. */
static void read_folder_events(void)
{
	_Alignas(struct inotify_event) char buffer[1024];
	ssize_t length = read(folder_fd, buffer, sizeof buffer);
	for (ssize_t at = 0; at < length;) {
		const struct inotify_event *event = (const void *)(buffer + at);
		for (struct verbs_device *device = devices; device; device = device->next)
			if (event->len && strcmp(event->name, device->context->device->dev_name) == 0)
				remove_device(device);
		at += (ssize_t)(sizeof *event + event->len);
	}
}

static void *monitor(void *unused)
{
	pthread_setname_np(pthread_self(), "iserd-rdma");
	for (;;) {
		struct epoll_event event;
		if (epoll_wait(monitor_fd, &event, 1, -1) != 1)
			continue;
		pthread_mutex_lock(&lock);
		if (event.data.ptr)
			read_device_events(event.data.ptr);
		else
			read_folder_events();
		pthread_mutex_unlock(&lock);
	}
	return unused;
}

static int watch_fd(int fd, struct verbs_device *device)
{
	struct epoll_event event = {.events = EPOLLIN, .data.ptr = device};
	return epoll_ctl(monitor_fd, EPOLL_CTL_ADD, fd, &event) ? errno : 0;
}

static void raise_memlock_limit(void)
{
	struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
	if (setrlimit(RLIMIT_MEMLOCK, &limit) == 0 || getrlimit(RLIMIT_MEMLOCK, &limit))
		return;
	limit.rlim_cur = limit.rlim_max;
	(void)setrlimit(RLIMIT_MEMLOCK, &limit);
}

static int start_monitor(void)
{
	monitor_fd = epoll_create1(EPOLL_CLOEXEC);
	if (monitor_fd < 0)
		return errno;
	int error = helper_thread_start(monitor, NULL, MONITOR_STACK);
	if (error) {
		close(monitor_fd);
		monitor_fd = -1;
		return error;
	}
	/* Optional: without it, only the connection manager's events reveal a removal. */
	folder_fd = inotify_init1(IN_CLOEXEC | IN_NONBLOCK);
	if (folder_fd >= 0)
		(void)watch_fd(folder_fd, NULL);
	raise_memlock_limit();
	return 0;
}

static struct verbs_device *find_device(const struct ibv_context *context)
{
	struct verbs_device *device = devices;
	while (device && device->context != context)
		device = device->next;
	return device;
}

/* Returns 0 or an errno value. */
static int add_device(struct ibv_context *context, struct ibv_context **pin)
{
	struct verbs_device *device = calloc(1, sizeof *device);
	int error = device ? abs(ibv_query_device(context, &device->limits)) : ENOMEM;
	if (!error)
		error = verbs_set_nonblocking(context->async_fd);
	if (!error)
		error = watch_fd(context->async_fd, device);
	if (error) {
		free(device);
		return error;
	}
	device->context = context;
	device->pin = pin;
	snprintf(device->name, sizeof device->name, "%s", ibv_get_device_name(context->device));
	verbs_node_of(&device->node, context->device);
	list_init(&device->users);
	device->next = devices;
	devices = device;
	return 0;
}

/* The only way to pin one context opens them all, so all are watched. Returns the error of `wanted`. */
static int add_new_devices(const struct ibv_context *wanted)
{
	int error = monitor_fd < 0 ? start_monitor() : 0;
	if (error)
		return error;
	/* The watch is added each time, because the folder is removed with its last device. */
	(void)inotify_add_watch(folder_fd, DEVICE_FOLDER, IN_DELETE);
	struct ibv_context **contexts = rdma_get_devices(NULL);
	if (!contexts)
		return errno == ENOMEM ? ENOMEM : ENODEV;
	bool added = false;
	for (struct ibv_context **context = contexts; *context; context++) {
		int outcome = find_device(*context) ? EEXIST : add_device(*context, contexts);
		added |= !outcome;
		if (*context == wanted)
			error = outcome;
	}
	if (!added)
		rdma_free_devices(contexts);
	return error;
}

int verbs_device_join(struct verbs_user *user, struct ibv_context *context, uint8_t port)
{
	pthread_mutex_lock(&lock);
	int error = find_device(context) ? 0 : add_new_devices(context);
	struct verbs_device *device = find_device(context);
	if (device && !device->removed) {
		user->device = device;
		user->port = port;
		list_append(&device->users, &user->node);
	} else if (!error) {
		error = ENODEV;
	}
	pthread_mutex_unlock(&lock);
	return error;
}

void verbs_device_leave(struct verbs_user *user)
{
	if (!user->device)
		return;
	pthread_mutex_lock(&lock);
	list_remove(&user->node);
	close_if_abandoned(user->device);
	pthread_mutex_unlock(&lock);
}

int verbs_device_claim_vector(struct verbs_device *device)
{
	/* Drivers give the first vectors to the CPUs of the card's node, one each. */
	int near = device->node.cpu_count ? device->node.cpu_count : VERBS_VECTORS_MAX, best = 0;
	pthread_mutex_lock(&lock);
	for (int vector = 1;
	     vector < device->context->num_comp_vectors && vector < near && vector < VERBS_VECTORS_MAX;
	     vector++)
		if (device->vector_load[vector] < device->vector_load[best])
			best = vector;
	device->vector_load[best]++;
	pthread_mutex_unlock(&lock);
	return best;
}

void verbs_device_release_vector(struct verbs_device *device, int vector)
{
	pthread_mutex_lock(&lock);
	device->vector_load[vector]--;
	pthread_mutex_unlock(&lock);
}

/*
 * A device's flags describe its kernel driver. Broadcom's library refuses the request or, from v47, takes it
 * and sends something else; erdma's refused it before v60. A plain Send is always right.
 */
bool verbs_device_can_invalidate(const struct verbs_device *device)
{
	static const uint32_t vendors[] = {
		0x0002c9, /* Mellanox: mlx4 and mlx5 */
		0x001425, /* Chelsio: cxgb4 */
		0x008086, /* Intel: irdma */
		0x626d74, /* siw */
		0xffffff, /* rxe */
	};
	bool is_known = false;
	for (size_t i = 0; i < ARRAY_SIZE(vendors); i++)
		is_known |= device->limits.vendor_id == vendors[i];
	return is_known &&
	       (device->limits.device_cap_flags & (IBV_DEVICE_MEM_MGT_EXTENSIONS | VERBS_TYPE_2_WINDOWS));
}
