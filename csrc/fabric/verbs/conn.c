/* A connection's life, from its first CM event to `closed`. All of it runs on the reactor. */
#include "fabric/verbs/conn.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "fabric/address.h"
#include "fabric/verbs/explain.h"
#include "fabric/verbs/verbs.h"

/* For each wait on the peer: a route, the owner's answer to a request, the handshake. */
#define HANDSHAKE_TIME (10 * SECOND)
/* siw never flushes what was posted just after it failed. So draining has a deadline. */
#define DRAIN_TIME (250 * MILLISECOND)
/* A signal that comes just before the call blocks is lost, so it is repeated. */
#define INTERRUPT_INTERVAL (100 * MILLISECOND)

static void advance(struct verbs_conn *conn);

static struct verbs_conn *conn_of(struct fabric_conn *base)
{
	return container_of(base, struct verbs_conn, io.base);
}

static void run_work(struct job *job)
{
	struct verbs_conn *conn = container_of(job, struct verbs_conn, job);
	if (conn->work)
		conn->work(conn);
	else
		conn->cm_call(&conn->cm);
}

static void end_job(struct job *job)
{
	struct verbs_conn *conn = container_of(job, struct verbs_conn, job);
	void (*then)(struct verbs_conn *) = conn->then;
	if (conn->connect_worker)
		workers_destroy(conn->connect_worker);
	conn->connect_worker = NULL;
	/* Before `then` is cleared, so that closing starts no job in between. */
	if (reason_is_set(&conn->cm.failure))
		fabric_close(&conn->io.base, "%s", conn->cm.failure.text);
	conn->then = NULL;
	then(conn);
}

/* `then` always runs, also if the connection has failed meanwhile, and must lead to `advance`. */
static void start_job(struct verbs_conn *conn, void (*work)(struct verbs_conn *),
		      void (*then)(struct verbs_conn *))
{
	INVARIANT(!conn->then);
	conn->work = work;
	conn->then = then;
	conn->job.work = run_work;
	conn->job.done = end_job;
	workers_submit(conn->connect_worker ? conn->connect_worker : conn->io.base.reactor->workers,
		       &conn->job);
}

static void start_cm_job(struct verbs_conn *conn, void (*call)(struct verbs_cm *),
			 void (*then)(struct verbs_conn *))
{
	conn->cm_call = call;
	start_job(conn, NULL, then);
}

static void report_closed(struct verbs_conn *conn)
{
	conn->state = VERBS_DESTROYED;
	if (verbs_user_has_events(&conn->cm.user))
		return;
	conn->io.base.handler->closed(&conn->io.base, conn->io.base.reason.text);
	free(conn);
}

/* The ID goes last: the completion queue needs the device, which librdmacm holds only for its IDs. */
static void release_on_worker(struct verbs_conn *conn)
{
	if (conn->unused_cq)
		verbs_cq_destroy(conn->unused_cq);
	verbs_cm_release(&conn->cm);
}

static void release(struct verbs_conn *conn)
{
	if (conn->io.member.queue)
		conn->unused_cq = verbs_cq_leave(&conn->io.member);
	start_job(conn, release_on_worker, report_closed);
}

static void destroy(struct verbs_conn *conn)
{
	INVARIANT(conn->state == VERBS_DRAINING);
	conn->state = VERBS_DESTROYING;
	timer_stop(&conn->deadline);
	task_cancel(&conn->io.flush);
	start_job(conn, verbs_resources_destroy, release);
}

static void check_drained(struct verbs_io *io)
{
	struct verbs_conn *conn = conn_of(&io->base);
	if (conn->state == VERBS_DRAINING && !conn->then && !io->rq.posted && !io->sq.awaited)
		destroy(conn);
}

static void await_drain(struct verbs_conn *conn)
{
	timer_start(conn->io.base.reactor, &conn->deadline, DRAIN_TIME);
	check_drained(&conn->io);
}

static void disconnect(struct verbs_conn *conn)
{
	conn->state = VERBS_DRAINING;
	timer_stop(&conn->deadline);
	if (conn->watching)
		watch_stop(conn->io.base.reactor, &conn->cm_watch);
	start_cm_job(conn, verbs_cm_disconnect, await_drain);
}

static void explain_event(const struct verbs_conn *conn, struct reason *why, enum rdma_cm_event_type type,
			  int status)
{
	if (fabric_is_native(&conn->io.base))
		verbs_explain_native_event(why, type, status);
	else
		verbs_explain_event(why, type, status);
}

static void on_deadline(struct timer *timer)
{
	struct verbs_conn *conn = container_of(timer, struct verbs_conn, deadline);
	if (conn->state == VERBS_DRAINING) {
		destroy(conn);
	} else if (fabric_is_closing(&conn->io.base)) {
		verbs_cm_interrupt(&conn->cm);
		timer_start(conn->io.base.reactor, timer, INTERRUPT_INTERVAL);
	} else if (conn->cm.passive) {
		fabric_close(&conn->io.base, "the RDMA handshake timed out");
	} else {
		struct reason why = {0};
		explain_event(conn, &why, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
		fabric_close(&conn->io.base, "%s", why.text);
	}
}

static void close_conn(struct fabric_conn *base)
{
	struct verbs_conn *conn = conn_of(base);
	verbs_io_stop(&conn->io);
	if (conn->connect_worker)
		timer_start(base->reactor, &conn->deadline, 0);
	advance(conn);
}

static void use_memory(struct verbs_conn *conn, const struct verbs_region *receives)
{
	conn->io.arena = conn->params.memory.arena;
	verbs_io_add_receives(&conn->io, receives->mr, receives->memory.base, verbs_receives_to_add(conn));
}

static void finish_expansion(struct verbs_conn *conn)
{
	if (!fabric_is_closing(&conn->io.base))
		use_memory(conn, &conn->receives[1]);
	if (!fabric_is_closing(&conn->io.base) && conn->io.base.handler->expanded)
		conn->io.base.handler->expanded(&conn->io.base);
	advance(conn);
}

static void finish_arena(struct verbs_conn *conn)
{
	struct fabric_arena *arena = conn->io.base.added_arenas;
	if (!fabric_is_closing(&conn->io.base))
		arena->added(arena);
	advance(conn);
}

static void start_handshake(struct verbs_conn *conn)
{
	conn->state = VERBS_CONNECTING;
	timer_start(conn->io.base.reactor, &conn->deadline, HANDSHAKE_TIME);
	/* On iWARP, connecting blocks while the peer is silent. That must not hold up other connections. */
	if (!conn->cm.passive && verbs_device_is_iwarp(conn->cm.user.device))
		conn->connect_worker = workers_create(conn->io.base.reactor, 1);
	start_cm_job(conn, conn->cm.passive ? verbs_cm_accept : verbs_cm_connect, advance);
}

static void finish_build(struct verbs_conn *conn)
{
	struct fabric_conn *base = &conn->io.base;
	int error = fabric_is_closing(base) ? 0 : verbs_cq_start(conn->io.member.queue);
	if (error)
		fabric_close(base, "cannot watch the completion queue: %s", errno_text(error));
	base->per_command_keys = conn->io.windows.count > 0;
	if (!fabric_is_closing(base))
		use_memory(conn, &conn->receives[0]);
	if (!fabric_is_closing(base))
		conn->cm.private_length = (uint8_t)base->handler->introduce(base, conn->cm.private_data);
	if (!fabric_is_closing(base))
		start_handshake(conn);
	advance(conn);
}

static void start_build(struct verbs_conn *conn)
{
	INVARIANT(conn->state < VERBS_BUILDING);
	conn->state = VERBS_BUILDING;
	conn->io.device = conn->cm.user.device;
	conn->cm.issues_reads = conn->params.reads;
	timer_stop(&conn->deadline);
	if (!verbs_cq_join(&conn->io.member, conn->io.base.reactor, conn->cm.user.device,
			   verbs_resources_plan(conn))) {
		fabric_close(&conn->io.base, "out of memory");
		return;
	}
	atomic_store(&conn->cm.user.cq_context, conn->io.member.queue);
	start_job(conn, verbs_resources_build, finish_build);
}

static void establish(struct verbs_conn *conn)
{
	if (conn->state != VERBS_CONNECTING)
		return;
	conn->state = VERBS_ESTABLISHED;
	timer_stop(&conn->deadline);
	fabric_endpoint_of(&conn->io.base.local, ISERD_CARRIER_VERBS, &conn->cm.id->route.addr.src_storage);
	conn->io.base.read_depth = conn->cm.read_depth;
	verbs_io_start(&conn->io, conn->cm.passive, conn->cm.event.private_data,
		       conn->cm.passive ? 0 : conn->cm.event.length);
}

static void end_by_event(struct verbs_conn *conn)
{
	struct fabric_conn *base = &conn->io.base;
	const struct verbs_cm_event *event = &conn->cm.event;
	bool refused = event->type == RDMA_CM_EVENT_REJECTED && !conn->cm.passive &&
		       (event->status == VERBS_REJECT_BY_CONSUMER || event->status == -ECONNRESET ||
			(event->status < 0 && event->length));
	struct reason why = {0};
	explain_event(conn, &why, event->type, refused ? VERBS_REJECT_BY_CONSUMER : event->status);
	/* The peer's last message may still be in the completion queue. */
	if (event->type == RDMA_CM_EVENT_DISCONNECTED && conn->io.member.queue)
		verbs_cq_drain(conn->io.member.queue);
	if (refused && base->handler->rejected)
		base->handler->rejected(base, event->private_data, event->length);
	fabric_close(base, "%s", why.text);
}

static void handle_event(struct verbs_conn *conn)
{
	watch_change(conn->io.base.reactor, &conn->cm_watch, EPOLLIN);
	if (conn->cm.event.present && !fabric_is_closing(&conn->io.base)) {
		if (conn->cm.event.type == RDMA_CM_EVENT_ROUTE_RESOLVED)
			conn->wants_build = true;
		else if (conn->cm.event.type == RDMA_CM_EVENT_ESTABLISHED)
			establish(conn);
		else if (conn->cm.event.type != RDMA_CM_EVENT_ADDR_RESOLVED)
			end_by_event(conn);
	}
	advance(conn);
}

/* Starts the next job, if there is one and none runs. */
static void advance(struct verbs_conn *conn)
{
	if (conn->then || conn->state >= VERBS_DRAINING)
		return;
	if (fabric_is_closing(&conn->io.base)) {
		disconnect(conn);
	} else if (conn->wants_build) {
		conn->wants_build = false;
		start_build(conn);
	} else if (conn->cm_ready) {
		conn->cm_ready = false;
		start_cm_job(conn, verbs_cm_next_event, handle_event);
	} else if (conn->wants_expansion) {
		conn->wants_expansion = false;
		start_job(conn, verbs_resources_expand, finish_expansion);
	} else if (conn->wants_arena) {
		conn->wants_arena = false;
		start_job(conn, verbs_resources_add_arena, finish_arena);
	}
}

static void on_cm_ready(struct watch *watch, uint32_t events)
{
	(void)events;
	struct verbs_conn *conn = container_of(watch, struct verbs_conn, cm_watch);
	watch_change(conn->io.base.reactor, watch, 0);
	conn->cm_ready = true;
	advance(conn);
}

static void watch_channel(struct verbs_conn *conn)
{
	if (!fabric_is_closing(&conn->io.base)) {
		int error =
			watch_start(conn->io.base.reactor, &conn->cm_watch, conn->cm.channel->fd, EPOLLIN);
		conn->watching = !error;
		if (error)
			fabric_close(&conn->io.base, "cannot watch the connection: %s", errno_text(error));
	}
	advance(conn);
}

static void on_async_events(struct task *task)
{
	struct verbs_conn *conn = container_of(task, struct verbs_conn, cm.user.event_task);
	unsigned events = verbs_user_take_events(&conn->cm.user);
	const char *failure = verbs_explain_async_events(events);
	if (conn->state == VERBS_DESTROYED) {
		report_closed(conn);
		return;
	}
	if ((events & (VERBS_EVENT(IBV_EVENT_CQ_ERR) | VERBS_EVENT(IBV_EVENT_DEVICE_FATAL))) &&
	    conn->io.member.queue)
		verbs_cq_mark_failed(conn->io.member.queue);
	if (failure)
		fabric_close(&conn->io.base, "%s: %s", conn->cm.user.device->name, failure);
	/* The first message overtook the handshake's last, which may have been lost. */
	else if ((events & VERBS_EVENT(IBV_EVENT_COMM_EST)) && conn->state == VERBS_CONNECTING)
		(void)rdma_notify(conn->cm.id, IBV_EVENT_COMM_EST);
	/* Only logged: retransmission bridges a short outage, and ends the connection in a long one. */
	else if (events & VERBS_EVENT(IBV_EVENT_PORT_ACTIVE))
		log_info("port %u of %s is up", conn->cm.user.port, conn->cm.user.device->name);
	else if (events & VERBS_EVENT(IBV_EVENT_PORT_ERR))
		log_warn("port %u of %s is down", conn->cm.user.port, conn->cm.user.device->name);
}

static void accept_conn(struct fabric_conn *base, const struct fabric_params *params)
{
	struct verbs_conn *conn = conn_of(base);
	conn->params = *params;
	conn->wants_build = true;
	advance(conn);
}

static void reject_conn(struct fabric_conn *base, const uint8_t *private_data, uint32_t length)
{
	struct verbs_conn *conn = conn_of(base);
	conn->cm.private_length = (uint8_t)min32(length, FABRIC_PRIVATE_MAX);
	if (length)
		memcpy(conn->cm.private_data, private_data, conn->cm.private_length);
	fabric_close(base, "the connection was rejected");
}

static void expand_conn(struct fabric_conn *base, const struct fabric_memory *memory)
{
	struct verbs_conn *conn = conn_of(base);
	conn->params.memory = *memory;
	conn->wants_expansion = true;
	advance(conn);
}

static void add_arena(struct fabric_conn *base)
{
	conn_of(base)->wants_arena = true;
	advance(conn_of(base));
}

/* Ties a requested connection to its reactor, and passes the request on to its owner. */
static void start_requested(struct fabric_conn *base)
{
	struct verbs_conn *conn = conn_of(base);
	/* A copy, since a worker may fetch the next event at any time from here on. */
	struct verbs_cm_event request = conn->cm.event;
	conn->cm.user.reactor = base->reactor;
	int error = verbs_device_join(&conn->cm.user, conn->cm.id->verbs, conn->cm.id->port_num);
	if (error)
		fabric_close(base, "cannot use the RDMA device: %s", errno_text(error));
	watch_channel(conn);
	if (!fabric_is_closing(base)) {
		timer_start(base->reactor, &conn->deadline, HANDSHAKE_TIME);
		base->handler->requested(base, request.private_data, request.length);
	}
}

static void discard_held(struct fabric_conn *base)
{
	struct verbs_conn *conn = conn_of(base);
	verbs_refuse_request(conn->cm.id, conn->cm.channel);
	free(conn);
}

static const struct fabric_ops verbs_ops = {
	.accept = accept_conn,
	.reject = reject_conn,
	.expand = expand_conn,
	.add_arena = add_arena,
	.post = verbs_io_post,
	.hurry = verbs_io_hurry,
	.grant_key = verbs_io_grant_key,
	.revoke_key = verbs_io_revoke_key,
	.close = close_conn,
	.start_held = start_requested,
	.discard_held = discard_held,
};

static struct verbs_conn *create_conn(struct reactor *reactor)
{
	struct verbs_conn *conn = calloc(1, sizeof *conn);
	if (!conn)
		return NULL;
	conn->io.base.ops = &verbs_ops;
	conn->io.base.reactor = conn->cm.user.reactor = reactor;
	conn->cm.user.event_task.run = on_async_events;
	conn->cm_watch.ready = on_cm_ready;
	conn->deadline.fire = on_deadline;
	conn->cm.fabric = &conn->io.base;
	conn->io.draining = check_drained;
	verbs_io_init(&conn->io);
	return conn;
}

struct fabric_conn *verbs_connect(struct reactor *reactor, const struct iserd_endpoint *remote,
				  const struct fabric_params *params, const struct fabric_handler *handler,
				  void *owner, struct reason *why)
{
	struct verbs_conn *conn = create_conn(reactor);
	if (!conn) {
		reason_set(why, "out of memory");
		return NULL;
	}
	conn->io.base.handler = handler;
	conn->io.base.owner = owner;
	conn->io.base.remote = *remote;
	conn->params = *params;
	timer_start(reactor, &conn->deadline, HANDSHAKE_TIME);
	start_cm_job(conn, verbs_cm_resolve, watch_channel);
	return &conn->io.base;
}

bool verbs_conn_adopt(struct reactor *reactor, struct fabric_listener *listener,
		      const struct iserd_endpoint *portal, struct rdma_cm_id *id,
		      const struct rdma_conn_param *request)
{
	struct verbs_conn *conn = create_conn(reactor);
	if (!conn) {
		log_warn("an RDMA connection was rejected: out of memory");
		return false;
	}
	struct fabric_conn *base = &conn->io.base;
	conn->cm.passive = true;
	conn->state = VERBS_REQUESTED;
	conn->cm.id = id;
	conn->cm.channel = id->channel;
	conn->cm.peer_serves_reads = request->initiator_depth;
	conn->cm.peer_issues_reads = request->responder_resources;
	fabric_endpoint_of(&base->local, ISERD_CARRIER_VERBS, &id->route.addr.src_storage);
	base->local.tos = portal->tos;
	base->local.has_tos = portal->has_tos;
	fabric_endpoint_of(&base->remote, ISERD_CARRIER_VERBS, &id->route.addr.dst_storage);
	conn->cm.event.length = request->private_data_len;
	memcpy(conn->cm.event.private_data, request->private_data, request->private_data_len);
	bool is_held = base->is_held = listener->holds_connections;
	if (!listener->incoming(listener, base)) {
		free(conn);
		return false;
	}
	if (!is_held)
		start_requested(base);
	return true;
}
