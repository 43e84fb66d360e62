/*
 * The event loop. Everything registered with a reactor belongs to its thread; only reactor_post and
 * reactor_stop may be called from another. Nothing here allocates after creation.
 *
 * One turn: wait, run ready watches, due timers, and then deferred tasks until none is left.
 */
#pragma once

#include <sys/epoll.h>

#include "base/list.h"

struct reactor;

struct watch {
	int fd;
	uint32_t events; /* level-triggered EPOLL* bits */
	void (*ready)(struct watch *watch, uint32_t events);
};

struct timer {
	struct list_node node;
	uint64_t due;
	void (*fire)(struct timer *timer);
};

struct task {
	struct list_node node;
	void (*run)(struct task *task);
};

/* Work that can be found without a system call, such as a completion queue, for busy polling. */
struct poller {
	struct list_node node;
	bool (*poll)(struct poller *poller); /* whether it found any */
	/* Optional; runs before each turn that is not polled. It asks for an event, and then polls. */
	bool (*arm)(struct poller *poller);
};

/* The part that other layers reach; reactor.c keeps the rest. */
struct reactor {
	uint64_t now; /* read once a turn */
	struct list deferred;
	struct workers *workers; /* for slow calls that belong to no store; see reactor/workers.h */
	/* State that a layer keeps once per reactor. The layer clears it when its last user goes. */
	struct verbs_cq *verbs_cqs;
	struct shared_ring *ring;
	struct sim_network *sim_network;
	struct sim_gate *sim_gate;
	/* On a virtual clock the owner sets `now`, and offloaded jobs run on this thread, in order. */
	bool virtual_clock;
};

/* NULL, with errno set, on failure. `poll_time` is for reactor/polling.h. */
struct reactor *reactor_create(bool virtual_clock, uint64_t poll_time);
void reactor_destroy(struct reactor *reactor);

/* Runs turns until reactor_stop. */
void reactor_run(struct reactor *reactor);
void reactor_stop(struct reactor *reactor);
/* One turn, waiting at most `timeout`. Returns whether anything ran. */
bool reactor_turn(struct reactor *reactor, uint64_t timeout);
/*
 * One turn on a virtual clock, with no wait, and with no system call unless the reactor has had a watch.
 * From then on a post wakes nobody, so the owner steps again after each. Returns whether anything ran.
 */
bool reactor_step(struct reactor *reactor);
/* When the earliest timer is due, or FOREVER. */
uint64_t reactor_next_deadline(const struct reactor *reactor);
/* The real monotonic clock, whatever the reactor's. */
uint64_t monotonic_now(void);

/* Returns 0 or an errno value. The caller sets `ready` first, and still owns `fd`. */
int watch_start(struct reactor *reactor, struct watch *watch, int fd, uint32_t events);
void watch_change(struct reactor *reactor, struct watch *watch, uint32_t events);
/* No event is delivered afterwards, even one already collected, so the watch may be freed at once. */
void watch_stop(struct reactor *reactor, struct watch *watch);

/* Restarts a running timer. A delay of FOREVER stops it. */
void timer_start(struct reactor *reactor, struct timer *timer, uint64_t delay);

static inline void timer_stop(struct timer *timer)
{
	list_remove(&timer->node);
}

static inline bool timer_is_running(const struct timer *timer)
{
	return list_is_linked(&timer->node);
}

/* Runs `task` once, later in this turn. This lets a batch share one system call or one doorbell. */
static inline void task_defer(struct reactor *reactor, struct task *task)
{
	if (!list_is_linked(&task->node))
		list_append(&reactor->deferred, &task->node);
}

/* Runs `task` in the next turn, after that turn's events. It is for work that has used up its budget. */
void task_yield(struct reactor *reactor, struct task *task);

/* Runs `task` within 50 microseconds if the reactor is polling anyway, and otherwise later in this turn. */
void task_linger(struct reactor *reactor, struct task *task);

/* Runs `task` in reactor_destroy, after the reactor's thread has ended. */
void task_at_destruction(struct reactor *reactor, struct task *task);

static inline void task_cancel(struct task *task)
{
	list_remove(&task->node);
}

/* From any thread. The task cannot be cancelled, and is not posted again before it has run. */
void reactor_post(struct reactor *reactor, struct task *task);

/* `poll` runs only while the reactor spins, so a poller also needs a watch. */
void poller_start(struct reactor *reactor, struct poller *poller);

static inline void poller_stop(struct poller *poller)
{
	list_remove(&poller->node);
}
