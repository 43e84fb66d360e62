/* A listener makes its few calls on the reactor, so that its port is free as soon as it has stopped. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "fabric/address.h"
#include "fabric/verbs/conn.h"
#include "fabric/verbs/explain.h"
#include "fabric/verbs/verbs.h"

/* All the initiators of a large site may reconnect at once. */
#define BACKLOG 1024

struct verbs_listener {
	struct fabric_listener *owner; /* NULL once stopped */
	struct verbs_user user;        /* joined unless it listens on every address */
	struct iserd_endpoint portal;
	struct rdma_event_channel *channel;
	struct rdma_cm_id *id;
	struct watch watch;
};

static void destroy(struct verbs_listener *listener)
{
	if (listener->id)
		(void)rdma_destroy_id(listener->id);
	if (listener->channel)
		rdma_destroy_event_channel(listener->channel);
	verbs_device_leave(&listener->user);
	listener->owner = NULL;
	if (!verbs_user_has_events(&listener->user))
		free(listener);
}

static void stop(struct fabric_listener *owner)
{
	struct verbs_listener *listener = owner->state;
	watch_stop(listener->user.reactor, &listener->watch);
	destroy(listener);
}

static void lose(struct verbs_listener *listener, const char *reason)
{
	struct fabric_listener *owner = listener->owner;
	fabric_unlisten(owner);
	owner->lost(owner, reason);
}

static void on_async_events(struct task *task)
{
	struct verbs_listener *listener = container_of(task, struct verbs_listener, user.event_task);
	const char *failure = verbs_explain_async_events(verbs_user_take_events(&listener->user));
	if (!listener->owner)
		free(listener);
	else if (failure)
		lose(listener, failure);
}

void verbs_refuse_request(struct rdma_cm_id *id, struct rdma_event_channel *channel)
{
	(void)rdma_reject(id, NULL, 0);
	(void)rdma_destroy_id(id);
	if (channel)
		rdma_destroy_event_channel(channel);
}

/* The owner may stop the listener in its callbacks, so nothing of it is used after them. */
static void take_request(struct verbs_listener *listener, struct rdma_cm_event *event)
{
	struct rdma_cm_id *id = event->id;
	struct rdma_conn_param request = event->param.conn;
	uint8_t private_data[FABRIC_PRIVATE_MAX];
	request.private_data_len = (uint8_t)min32(request.private_data_len, sizeof private_data);
	if (request.private_data_len)
		memcpy(private_data, request.private_data, request.private_data_len);
	request.private_data = private_data;
	rdma_ack_cm_event(event);

	struct reason why = {0};
	struct rdma_event_channel *channel = verbs_cm_open_channel(&why);
	if (channel && rdma_migrate_id(id, channel))
		reason_set(&why, "cannot give it an event channel: %s", errno_text(errno));
	if (reason_is_set(&why))
		log_warn("an RDMA connection was rejected: %s", why.text);
	else if (verbs_conn_adopt(listener->user.reactor, listener->owner, &listener->portal, id, &request))
		return;
	verbs_refuse_request(id, channel);
}

/* One event in each turn, so that a burst of requests does not hold up I/O. */
static void on_ready(struct watch *watch, uint32_t events)
{
	(void)events;
	struct verbs_listener *listener = container_of(watch, struct verbs_listener, watch);
	struct rdma_cm_event *event;
	if (rdma_get_cm_event(listener->channel, &event))
		return;
	if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
		take_request(listener, event);
		return;
	}
	struct reason why = {0};
	verbs_explain_event(&why, event->event, event->status);
	if (event->event == RDMA_CM_EVENT_DEVICE_REMOVAL && listener->user.device)
		verbs_device_mark_removed(listener->user.device);
	rdma_ack_cm_event(event);
	lose(listener, why.text);
}

/* Whether the connection manager can bind the address, at a port of its choice. */
static bool has_address(struct verbs_listener *listener)
{
	struct iserd_endpoint any_port = listener->portal;
	struct sockaddr_storage address;
	struct rdma_cm_id *id;
	any_port.port = 0;
	fabric_address_of(&address, &any_port);
	if (rdma_create_id(listener->channel, &id, NULL, RDMA_PS_TCP))
		return false;
	bool bound = rdma_bind_addr(id, (void *)&address) == 0;
	(void)rdma_destroy_id(id);
	return bound;
}

static int bind_and_listen(struct verbs_listener *listener)
{
	const struct iserd_endpoint *local = &listener->portal;
	struct sockaddr_storage address;
	fabric_address_of(&address, local);
	if (rdma_create_id(listener->channel, &listener->id, NULL, RDMA_PS_TCP))
		return errno;
	struct rdma_cm_id *id = listener->id;
	int on = 1;
	/* Leaves the same port of IPv4 to a listener of its own. */
	if (local->is_ipv6)
		(void)rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &on, sizeof on);
	int error = rdma_bind_addr(id, (void *)&address) ? errno : verbs_cm_set_tos(id, local);
	/* Linux also reports this for a port in use, if either listener takes every address. */
	if (error == EADDRNOTAVAIL && has_address(listener))
		return EADDRINUSE;
	if (!error && id->verbs)
		error = verbs_device_join(&listener->user, id->verbs, id->port_num);
	if (error)
		return error;
	if (rdma_listen(id, BACKLOG))
		return errno;
	return watch_start(listener->user.reactor, &listener->watch, listener->channel->fd, EPOLLIN);
}

bool verbs_listen(struct reactor *reactor, const struct iserd_endpoint *local, struct fabric_listener *owner,
		  struct reason *why)
{
	struct verbs_listener *listener = calloc(1, sizeof *listener);
	if (!listener) {
		reason_set(why, "out of memory");
		return false;
	}
	listener->owner = owner;
	listener->portal = *local;
	listener->user.reactor = reactor;
	listener->user.event_task.run = on_async_events;
	listener->watch.ready = on_ready;
	listener->channel = verbs_cm_open_channel(why);
	int error = listener->channel ? bind_and_listen(listener) : ENODEV;
	if (error) {
		verbs_explain_listen(why, error);
		destroy(listener);
		return false;
	}
	owner->state = listener;
	owner->stop = stop;
	return true;
}
