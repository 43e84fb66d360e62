/*
 * One connection: it joins the connection manager's side (cm.h) to the data path (io.h).
 *
 * Its slow calls run as jobs on worker threads, one at a time. While a job runs, it owns `cm` and whatever
 * resources it builds or destroys.
 */
#pragma once

#include "fabric/verbs/cm.h"
#include "fabric/verbs/domain.h"
#include "fabric/verbs/io.h"
#include "reactor/workers.h"

/* A connection only moves down this list. Any state before VERBS_DRAINING can lead straight to it. */
enum verbs_state {
	VERBS_RESOLVING,  /* connecting side: awaits an address and a route */
	VERBS_REQUESTED,  /* listening side: awaits the owner's answer */
	VERBS_BUILDING,   /* awaits its queue pair */
	VERBS_CONNECTING, /* has sent its request or acceptance, and awaits the peer */
	VERBS_ESTABLISHED,
	VERBS_DRAINING, /* disconnected: awaits its flushed work */
	VERBS_DESTROYING,
	VERBS_DESTROYED, /* awaits an `event_task` that has already been posted */
};

/* Registered memory of our own, to which the peer never has a key. */
struct verbs_region {
	struct arena memory;
	struct ibv_mr *mr;
};

struct verbs_conn {
	struct verbs_io io;
	struct verbs_cm cm;
	enum verbs_state state;
	struct timer deadline;
	struct watch cm_watch;
	bool watching;
	/* Jobs that wait for their turn, in this order. */
	bool wants_build, cm_ready, wants_expansion, wants_arena;

	struct fabric_params params; /* `memory` is the latest to be registered */
	struct verbs_domain *domain;
	struct verbs_region sends, receives[2]; /* the second is for fabric_expand */
	struct verbs_cq *unused_cq;             /* to be destroyed with this connection */

	struct job job;
	void (*work)(struct verbs_conn *conn);
	void (*cm_call)(struct verbs_cm *cm);  /* in place of `work` */
	void (*then)(struct verbs_conn *conn); /* set while a job runs */
	struct workers *connect_worker;        /* a thread of its own, for a connect that may block */
};

/* Takes the ID of a connection that was requested at `portal`, unless it returns false. */
bool verbs_conn_adopt(struct reactor *reactor, struct fabric_listener *listener,
		      const struct iserd_endpoint *portal, struct rdma_cm_id *id,
		      const struct rdma_conn_param *request);

/* listener.c. Rejects a request that nothing uses yet, and destroys its ID and any channel of its own. */
void verbs_refuse_request(struct rdma_cm_id *id, struct rdma_event_channel *channel);

/* resources.c. The first runs on the reactor. The others run on a worker, and set `cm.failure`. */

/* Fits the queues to the device, and returns how many completions they can have outstanding. */
uint32_t verbs_resources_plan(struct verbs_conn *conn);
void verbs_resources_build(struct verbs_conn *conn);
void verbs_resources_expand(struct verbs_conn *conn);
void verbs_resources_add_arena(struct verbs_conn *conn);
void verbs_resources_destroy(struct verbs_conn *conn);

/* How many receives of `params.memory` still fit. */
static inline uint32_t verbs_receives_to_add(const struct verbs_conn *conn)
{
	return min32(conn->params.memory.receive_count, conn->io.base.max_receives - conn->io.rq.count);
}
