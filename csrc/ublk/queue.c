#include "ublk/queue.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

_Static_assert(UBLK_LONGEST_REQUEST <= CLIENT_RESERVE, "no request is served in parts");

static size_t descriptors_size(uint32_t depth)
{
	return align_up(depth * sizeof(struct ublksrv_io_desc), (uint64_t)getpagesize());
}

static void destroy(struct ublk_queue *queue)
{
	INVARIANT(!queue->is_attached);
	watch_stop(queue->reactor, &queue->watch);
	poller_stop(&queue->poller);
	task_cancel(&queue->enter);
	task_cancel(&queue->settle);
	task_cancel(&queue->leftover);
	timer_stop(&queue->retry);
	io_uring_queue_exit(&queue->ring);
	if (queue->descriptors)
		munmap((void *)queue->descriptors, descriptors_size(UBLK_DEPTH));
	free(queue);
}

static void on_reactor_destroyed(struct task *task)
{
	destroy(container_of(task, struct ublk_queue, leftover));
}

/* Takes a queue that has ended to its next step. */
static void settle(struct task *task)
{
	struct ublk_queue *queue = container_of(task, struct ublk_queue, settle);
	if (queue->is_attached && !queue->client.requests) {
		queue->is_attached = false;
		client_detach(&queue->client);
	}
	if (queue->is_closed && !queue->is_attached && !queue->live_tags)
		destroy(queue);
}

void ublk_end(struct ublk_queue *queue, int error)
{
	void (*ended)(void *owner, int error) = queue->ended;
	queue->ended = NULL;
	queue->is_serving = false;
	task_defer(queue->reactor, &queue->enter);
	task_defer(queue->reactor, &queue->settle);
	if (ended)
		ended(queue->owner, error);
}

static void on_drain(struct volume_client *client)
{
	ublk_end(container_of(client, struct ublk_queue, client), 0);
}

/* The kernel takes every answer at once, so there is nothing more to give up. */
static void on_abort(struct volume_client *client, const char *problem)
{
	(void)problem;
	on_drain(client);
}

static uint64_t stuck_at(struct volume_client *client)
{
	(void)client;
	return CLIENT_NOT_STUCK;
}

static void on_resume(struct volume_client *client)
{
	struct ublk_queue *queue = container_of(client, struct ublk_queue, client);
	task_defer(queue->reactor, &queue->enter);
}

static void on_ready(struct watch *watch, uint32_t events)
{
	(void)events;
	ublk_enter(container_of(watch, struct ublk_queue, watch));
}

static bool on_poll(struct poller *poller)
{
	struct ublk_queue *queue = container_of(poller, struct ublk_queue, poller);
	if (!io_uring_cq_ready(&queue->ring))
		return false;
	ublk_enter(queue);
	return true;
}

static void on_enter(struct task *task)
{
	ublk_enter(container_of(task, struct ublk_queue, enter));
}

static void on_retry(struct timer *timer)
{
	ublk_enter(container_of(timer, struct ublk_queue, retry));
}

int ublk_open(struct ublk_queue **opened, struct reactor *reactor, struct volume_queue *volume,
	      void (*ended)(void *owner, int error), void *owner)
{
	static const struct volume_client_ops ops = {on_drain, on_abort, stuck_at, on_resume};
	if (volume && volume->volume->draining)
		return ESHUTDOWN;
	struct ublk_queue *queue = calloc(1, sizeof *queue);
	if (!queue)
		return ENOMEM;
	/*
	 * The kernel hands requests over when this thread next leaves a system call, and ends a wait to that
	 * end. IORING_SETUP_DEFER_TASKRUN does not suit epoll, which learns of such work late or never.
	 */
	int error = -io_uring_queue_init(UBLK_DEPTH, &queue->ring,
					 IORING_SETUP_COOP_TASKRUN | IORING_SETUP_SUBMIT_ALL);
	if (error) {
		free(queue);
		return error;
	}
	queue->reactor = reactor;
	queue->watch.ready = on_ready;
	queue->poller.poll = queue->poller.arm = on_poll;
	queue->enter.run = on_enter;
	queue->settle.run = settle;
	queue->leftover.run = on_reactor_destroyed;
	queue->retry.fire = on_retry;
	queue->ended = ended;
	queue->owner = owner;
	list_init(&queue->waiting);
	list_init(&queue->unsubmitted);
	error = watch_start(reactor, &queue->watch, queue->ring.ring_fd, EPOLLIN);
	if (!error && volume)
		error = client_attach(&queue->client, volume, &ops);
	if (error) {
		destroy(queue);
		return error;
	}
	queue->is_attached = queue->is_serving = volume != NULL;
	poller_start(reactor, &queue->poller);
	*opened = queue;
	return 0;
}

/* The ring keeps the channel open, which spares each command the look-up of a descriptor. */
static int connect_channel(struct ublk_queue *queue, int fd, uint16_t index)
{
	off_t offset = (off_t)(UBLKSRV_CMD_BUF_OFFSET + index * descriptors_size(UBLK_MAX_QUEUE_DEPTH));
	void *descriptors = mmap(NULL, descriptors_size(UBLK_DEPTH), PROT_READ, MAP_SHARED, fd, offset);
	if (descriptors == MAP_FAILED)
		return errno;
	queue->descriptors = descriptors;
	queue->index = index;
	return -io_uring_register_files(&queue->ring, &fd, 1);
}

int ublk_fetch(struct ublk_queue *queue, int fd, uint16_t index)
{
	int error = queue->descriptors ? EALREADY : connect_channel(queue, fd, index);
	close(fd);
	if (error)
		return error;
	ublk_fetch_all(queue);
	ublk_enter(queue);
	return queue->live_tags == UBLK_DEPTH ? 0 : EBUSY;
}

void ublk_set_failing(struct ublk_queue *queue, bool fails)
{
	queue->fails = fails;
	task_defer(queue->reactor, &queue->enter);
}

/*
 * The ring of a live device stays open for as long as its thread runs. Otherwise Linux 6.12 can hand that
 * thread one more request after it has taken the others back, and then waits for it for ever.
 */
void ublk_close(struct ublk_queue *queue)
{
	queue->ended = NULL;
	queue->is_closed = true;
	task_at_destruction(queue->reactor, &queue->leftover);
	ublk_end(queue, 0);
}
