#include "reactor/reactor.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#include "reactor/polling.h"
#include "reactor/workers.h"

#define EVENTS_PER_TURN 64
/* Registration pins pages, and destruction waits for the device. One slow job must not block all. */
#define GENERAL_WORKERS 4
#define CURSORS 160
#define LONGEST_LINGER (MILLISECOND / 20)

struct loop {
	struct reactor reactor;
	int epoll_fd;
	struct polling polling;
	struct list timers; /* earliest first */
	struct list yielded;
	struct list lingering;
	uint64_t linger_until;
	struct list pollers;
	struct list at_destruction;
	struct epoll_event events[EVENTS_PER_TURN];
	int event_count;
	bool has_watched; /* anything but the doorbell */

	struct watch doorbell;
	atomic_bool stopping;
	pthread_mutex_t posted_lock;
	struct list posted;
	bool is_stepped; /* it never waits, so a post need not ring */

	/*
	 * Entries of `timers` that never fire. Each marks where the last timer of some delay went, and the
	 * next one belongs close by. So starting a timer costs the same however many there are.
	 */
	struct timer cursors[CURSORS];
};

static struct loop *loop_of(const struct reactor *reactor)
{
	return container_of(reactor, struct loop, reactor);
}

uint64_t monotonic_now(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

static void take_posted(struct watch *doorbell, uint32_t events)
{
	(void)events;
	struct loop *loop = container_of(doorbell, struct loop, doorbell);
	eventfd_t count;
	/* Cleared before the list is taken, so a post in between rings again. */
	(void)eventfd_read(doorbell->fd, &count);
	pthread_mutex_lock(&loop->posted_lock);
	list_move_all(&loop->reactor.deferred, &loop->posted);
	pthread_mutex_unlock(&loop->posted_lock);
}

void reactor_post(struct reactor *reactor, struct task *task)
{
	struct loop *loop = loop_of(reactor);
	pthread_mutex_lock(&loop->posted_lock);
	INVARIANT(!list_is_linked(&task->node));
	/* Rung under the lock: once the task can be taken, the reactor may be destroyed. */
	if (list_is_empty(&loop->posted) && !loop->is_stepped)
		(void)eventfd_write(loop->doorbell.fd, 1);
	list_append(&loop->posted, &task->node);
	pthread_mutex_unlock(&loop->posted_lock);
}

struct reactor *reactor_create(bool virtual_clock, uint64_t poll_time)
{
	struct loop *loop = calloc(1, sizeof *loop);
	if (!loop)
		return NULL;
	struct reactor *reactor = &loop->reactor;
	reactor->virtual_clock = virtual_clock;
	reactor->now = virtual_clock ? 0 : monotonic_now();
	loop->polling.window = poll_time;
	list_init(&reactor->deferred);
	list_init(&loop->timers);
	list_init(&loop->yielded);
	list_init(&loop->lingering);
	list_init(&loop->pollers);
	list_init(&loop->at_destruction);
	list_init(&loop->posted);
	pthread_mutex_init(&loop->posted_lock, NULL);
	loop->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	loop->doorbell = (struct watch){.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), .ready = take_posted};
	reactor->workers = workers_create(reactor, GENERAL_WORKERS);
	if (loop->epoll_fd >= 0 && loop->doorbell.fd >= 0 && reactor->workers &&
	    watch_start(reactor, &loop->doorbell, loop->doorbell.fd, EPOLLIN) == 0)
		return reactor;
	int error = errno;
	reactor_destroy(reactor);
	errno = error;
	return NULL;
}

void reactor_destroy(struct reactor *reactor)
{
	struct loop *loop = loop_of(reactor);
	for (struct task *task; (task = list_pop(&loop->at_destruction, struct task, node));)
		task->run(task);
	if (reactor->workers)
		workers_destroy(reactor->workers);
	if (loop->doorbell.fd >= 0)
		close(loop->doorbell.fd);
	if (loop->epoll_fd >= 0)
		close(loop->epoll_fd);
	pthread_mutex_destroy(&loop->posted_lock);
	free(loop);
}

int watch_start(struct reactor *reactor, struct watch *watch, int fd, uint32_t events)
{
	struct epoll_event event = {.events = events, .data.ptr = watch};
	watch->fd = fd;
	watch->events = events;
	loop_of(reactor)->has_watched |= watch != &loop_of(reactor)->doorbell;
	return epoll_ctl(loop_of(reactor)->epoll_fd, EPOLL_CTL_ADD, fd, &event) ? errno : 0;
}

void watch_change(struct reactor *reactor, struct watch *watch, uint32_t events)
{
	if (watch->events == events)
		return;
	struct epoll_event event = {.events = events, .data.ptr = watch};
	watch->events = events;
	(void)epoll_ctl(loop_of(reactor)->epoll_fd, EPOLL_CTL_MOD, watch->fd, &event);
}

void watch_stop(struct reactor *reactor, struct watch *watch)
{
	struct loop *loop = loop_of(reactor);
	(void)epoll_ctl(loop->epoll_fd, EPOLL_CTL_DEL, watch->fd, NULL);
	for (int i = 0; i < loop->event_count; i++)
		if (loop->events[i].data.ptr == watch)
			loop->events[i].data.ptr = NULL;
}

/* Delays that differ by more than an eighth have different cursors. */
static struct timer *cursor_for(struct loop *loop, uint64_t delay)
{
	uint64_t scaled = (delay >> 20) + 8;
	unsigned shift = 60 - (unsigned)__builtin_clzll(scaled);
	return &loop->cursors[min64(8 * (uint64_t)shift + (scaled >> shift) - 8, CURSORS - 1)];
}

void timer_start(struct reactor *reactor, struct timer *timer, uint64_t delay)
{
	struct loop *loop = loop_of(reactor);
	timer_stop(timer);
	if (delay >= FOREVER - reactor->now)
		return;
	struct timer *cursor = cursor_for(loop, delay);
	struct list_node *head = &loop->timers.head;
	struct list_node *before = timer_is_running(cursor) ? cursor->node.prev : head;
	timer_stop(cursor);
	timer->due = cursor->due = reactor->now + delay;
	while (before != head && container_of(before, struct timer, node)->due > timer->due)
		before = before->prev;
	while (before->next != head && container_of(before->next, struct timer, node)->due <= timer->due)
		before = before->next;
	list_insert_after(before, &timer->node);
	list_insert_after(&timer->node, &cursor->node);
}

uint64_t reactor_next_deadline(const struct reactor *reactor)
{
	struct timer *first;
	while ((first = list_first(&loop_of(reactor)->timers, struct timer, node)) && unlikely(!first->fire))
		timer_stop(first);
	return first ? first->due : FOREVER;
}

void task_yield(struct reactor *reactor, struct task *task)
{
	if (!list_is_linked(&task->node))
		list_append(&loop_of(reactor)->yielded, &task->node);
}

void task_linger(struct reactor *reactor, struct task *task)
{
	struct loop *loop = loop_of(reactor);
	if (!polling_is_on(&loop->polling, reactor->now)) {
		task_defer(reactor, task);
	} else if (!list_is_linked(&task->node)) {
		if (list_is_empty(&loop->lingering))
			loop->linger_until = reactor->now + min64(loop->polling.window, LONGEST_LINGER);
		list_append(&loop->lingering, &task->node);
	}
}

void task_at_destruction(struct reactor *reactor, struct task *task)
{
	list_append(&loop_of(reactor)->at_destruction, &task->node);
}

void poller_start(struct reactor *reactor, struct poller *poller)
{
	list_append(&loop_of(reactor)->pollers, &poller->node);
}

static int wait_milliseconds(struct loop *loop, uint64_t timeout)
{
	struct reactor *reactor = &loop->reactor;
	if (!list_is_empty(&reactor->deferred) || !list_is_empty(&loop->yielded))
		return 0;
	uint64_t deadline = reactor_next_deadline(reactor);
	if (deadline != FOREVER)
		timeout = min64(timeout, deadline > reactor->now ? deadline - reactor->now : 0);
	if (timeout == FOREVER)
		return -1;
	return (int)min64((timeout + MILLISECOND - 1) / MILLISECOND, INT_MAX);
}

__attribute__((always_inline)) static inline bool run_what_is_due(struct loop *loop)
{
	struct reactor *reactor = &loop->reactor;
	bool ran = loop->event_count > 0;
	for (int i = 0; i < loop->event_count; i++) {
		struct watch *watch = loop->events[i].data.ptr;
		if (watch)
			watch->ready(watch, loop->events[i].events);
	}
	loop->event_count = 0;
	for (; reactor_next_deadline(reactor) <= reactor->now; ran = true) {
		struct timer *timer = list_pop(&loop->timers, struct timer, node);
		timer->fire(timer);
	}
	for (struct task *task; (task = list_pop(&reactor->deferred, struct task, node)); ran = true)
		task->run(task);
	return ran;
}

static bool turn(struct loop *loop, uint64_t timeout)
{
	struct reactor *reactor = &loop->reactor;
	loop->event_count =
		epoll_wait(loop->epoll_fd, loop->events, EVENTS_PER_TURN, wait_milliseconds(loop, timeout));
	if (!reactor->virtual_clock)
		reactor->now = monotonic_now();
	list_move_all(&reactor->deferred, &loop->yielded);
	return run_what_is_due(loop);
}

bool reactor_step(struct reactor *reactor)
{
	struct loop *loop = loop_of(reactor);
	INVARIANT(reactor->virtual_clock);
	/* A task that yields may wait for a socket. Other work goes first, which saves a system call. */
	bool has_yielded = !list_is_empty(&loop->yielded);
	list_move_all(&reactor->deferred, &loop->yielded);
	pthread_mutex_lock(&loop->posted_lock);
	loop->is_stepped = true;
	list_move_all(&reactor->deferred, &loop->posted);
	pthread_mutex_unlock(&loop->posted_lock);
	bool ran = run_what_is_due(loop);
	if (loop->has_watched && (!ran || has_yielded))
		loop->event_count = epoll_wait(loop->epoll_fd, loop->events, EVENTS_PER_TURN, 0);
	return (loop->event_count > 0 && run_what_is_due(loop)) || ran;
}

static bool run_pollers(struct loop *loop)
{
	bool found = false;
	list_for_each_safe(poller, &loop->pollers, struct poller, node)
		found |= poller->poll(poller);
	return found;
}

/* An event costs an interrupt and a system call, so none is asked for while the reactor spins. */
bool reactor_turn(struct reactor *reactor, uint64_t timeout)
{
	struct loop *loop = loop_of(reactor);
	bool found = false;
	list_for_each_safe(poller, &loop->pollers, struct poller, node)
		found |= poller->arm && poller->arm(poller);
	return turn(loop, found ? 0 : timeout) || found;
}

/* The thread that will answer may be waiting for this core. */
static void yield_core(struct loop *loop)
{
	uint64_t before = loop->reactor.now;
	sched_yield();
	loop->reactor.now = monotonic_now();
	polling_note_yield(&loop->polling, before, loop->reactor.now);
}

void reactor_run(struct reactor *reactor)
{
	struct loop *loop = loop_of(reactor);
	while (!atomic_load_explicit(&loop->stopping, memory_order_acquire)) {
		bool spinning = polling_is_on(&loop->polling, reactor->now);
		if (!spinning || reactor->now >= loop->linger_until)
			list_move_all(&reactor->deferred, &loop->lingering);
		bool busy = spinning && run_pollers(loop);
		busy |= spinning ? turn(loop, 0) : reactor_turn(reactor, FOREVER);
		if (busy && loop->polling.window)
			polling_note_work(&loop->polling, reactor->now, monotonic_now());
		else if (spinning)
			yield_core(loop);
	}
}

void reactor_stop(struct reactor *reactor)
{
	struct loop *loop = loop_of(reactor);
	atomic_store_explicit(&loop->stopping, true, memory_order_release);
	(void)eventfd_write(loop->doorbell.fd, 1);
}
