/* Listeners on a fabric as objects. */
#include <errno.h>
#include <stdlib.h>

#include "engine/target_ops.h"

/* Connections that the control plane has not taken yet. It takes none while it has too many logins. */
#define BACKLOG 64

static struct object *(*const takers[ISERD_PROTOCOLS])(struct fabric_conn *conn) = {
	[ISERD_PROTOCOL_ISER] = take_iser_connection,
	[ISERD_PROTOCOL_SRP] = take_srp_connection,
};

/* A connection that the control plane has not taken yet. It has exactly one of `held` and `object`. */
struct arrival {
	struct list_node node;
	struct iserd_endpoint remote;
	uint32_t protocol;
	struct fabric_conn *held;
	struct object *object; /* on the portal's reactor, which in a simulated engine is every shard's */
};

struct portal_object {
	struct object object;
	struct fabric_listener listener;
	uint32_t protocol;
	uint16_t port;
	bool refusing; /* the last connection was refused, and that has been logged */
	struct reason lost;
	struct call *waiting;
	struct list arrivals;
	uint32_t count;
};

static void answer(struct portal_object *portal)
{
	const struct arrival *first = list_first(&portal->arrivals, struct arrival, node);
	if (first)
		reply_portal_wait(call_unpark(&portal->waiting), &first->remote);
	else if (reason_is_set(&portal->lost))
		call_fail(call_unpark(&portal->waiting), ENETDOWN, "%s", portal->lost.text);
}

/* NULL if memory is short. */
static struct arrival *new_arrival(struct fabric_conn *conn, uint32_t protocol)
{
	struct arrival *arrival = malloc(sizeof *arrival);
	if (!arrival)
		return NULL;
	*arrival = (struct arrival){.remote = conn->remote, .protocol = protocol};
	if (conn->is_held)
		arrival->held = conn;
	else
		arrival->object = takers[protocol](conn);
	if (arrival->held || arrival->object)
		return arrival;
	free(arrival);
	return NULL;
}

static bool on_incoming(struct fabric_listener *listener, struct fabric_conn *conn)
{
	struct portal_object *portal = container_of(listener, struct portal_object, listener);
	struct arrival *arrival = portal->count < BACKLOG ? new_arrival(conn, portal->protocol) : NULL;
	if (!arrival && !portal->refusing)
		log_warn("rejecting connections to RDMA port %u: too many have not logged in yet",
			 portal->port);
	portal->refusing = !arrival;
	if (!arrival)
		return false;
	list_append(&portal->arrivals, &arrival->node);
	portal->count++;
	answer(portal);
	return true;
}

static void on_lost(struct fabric_listener *listener, const char *reason)
{
	struct portal_object *portal = container_of(listener, struct portal_object, listener);
	reason_set(&portal->lost, "%s", reason);
	answer(portal);
}

static void close_portal(struct object *object, struct call *call)
{
	struct portal_object *portal = container_of(object, struct portal_object, object);
	fabric_unlisten(&portal->listener);
	call_fail(portal->waiting, ECANCELED, "the portal has been closed");
	for (struct arrival *arrival; (arrival = list_pop(&portal->arrivals, struct arrival, node));) {
		if (arrival->held)
			fabric_discard_held(arrival->held);
		else
			arrival->object->type->close(arrival->object, NULL);
		free(arrival);
	}
	free(portal);
	reply_close(call);
}

const struct object_type portal_type = {.close = close_portal};

void op_portal_listen(struct call *call, const struct iserd_listen_args *args)
{
	if (args->protocol >= ISERD_PROTOCOLS) {
		call_fail(call, EINVAL, "there is no protocol %u", args->protocol);
		return;
	}
	struct portal_object *portal = call_new_object(call, portal);
	if (!portal)
		return;
	portal->protocol = args->protocol;
	portal->port = args->endpoint.port;
	portal->listener.incoming = on_incoming;
	portal->listener.lost = on_lost;
	portal->listener.holds_connections = args->spreads;
	list_init(&portal->arrivals);
	struct reason why = {0};
	if (fabric_listen(call->reactor, &args->endpoint, &portal->listener, &why)) {
		reply_portal_listen(call, &portal->object);
	} else {
		free(portal);
		call_fail(call, EADDRNOTAVAIL, "%s", why.text);
	}
}

void op_portal_wait(struct call *call, struct portal_object *portal)
{
	call_park(&portal->waiting, call);
	answer(portal);
}

/* On the connection's reactor. */
static void hand_over(struct call *call, void *context)
{
	struct arrival arrival = *(struct arrival *)context;
	free(context);
	if (arrival.held) {
		arrival.held->reactor = call->reactor;
		arrival.object = takers[arrival.protocol](arrival.held);
		if (arrival.object)
			fabric_start_held(arrival.held);
		else
			fabric_discard_held(arrival.held);
	}
	if (arrival.object)
		reply_portal_accept(call, arrival.object);
	else
		call_fail(call, ENOMEM, "out of memory");
}

void op_portal_accept(struct call *call, struct portal_object *portal, const uint32_t *reactor)
{
	struct shard *shard = call_find_shard(call, *reactor);
	struct arrival *arrival = list_first(&portal->arrivals, struct arrival, node);
	if (!shard || !arrival || (!arrival->held && shard_reactor(shard) != call->reactor)) {
		call_fail(call, EINVAL, "no connection waits that can go to reactor %u", *reactor);
		return;
	}
	list_remove(&arrival->node);
	portal->count--;
	call_move(call, shard, hand_over, arrival);
}
