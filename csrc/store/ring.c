#include "store/ring.h"

#include <errno.h>
#include <liburing.h>
#include <stdlib.h>

#define SUBMISSIONS 256
/* The kernel keeps completions that do not fit, at some cost, until there is room. */
#define COMPLETIONS 4096
#define SLOW (100 * MILLISECOND)
/* By default a thread gets four of the kernel's workers for each CPU, and one stalled file could use all. */
#define KERNEL_WORKERS (1U << 22)

struct shared_ring {
	struct io_uring uring;
	struct reactor *reactor;
	struct watch watch;
	struct task enter;
	struct timer retry;
	struct list ready; /* the files that have a queued request, and room for it */
	uint32_t files;
};

struct ring {
	struct shared_ring *shared;
	struct list_node ready;
	int fd, flush_fd;
	bool direct;
	const struct ring_handler *handler;
	struct list queued, issued; /* both oldest first */
	uint32_t issued_count;
};

bool ring_is_slow(const struct ring *ring)
{
	const struct store_request *oldest = list_first(&ring->issued, struct store_request, node);
	return oldest && ring->shared->reactor->now - oldest->time > SLOW;
}

static void prepare(struct ring *ring, struct io_uring_sqe *entry, struct store_request *request)
{
	struct block_request *block = &request->block;
	if (block->op == BLOCK_FLUSH) {
		io_uring_prep_fsync(entry, ring->flush_fd, IORING_FSYNC_DATASYNC);
	} else {
		io_uring_prep_rw(block->op == BLOCK_READ ? IORING_OP_READ : IORING_OP_WRITE, entry, ring->fd,
				 block->data + request->moved, (unsigned)(block->length - request->moved),
				 block->offset + request->moved);
		if (ring->direct && (block->flags & BLOCK_FUA))
			entry->rw_flags = RWF_DSYNC;
	}
	/* The kernel first tries on the calling thread, and some drivers block there. */
	if (ring_is_slow(ring))
		entry->flags |= IOSQE_ASYNC;
	io_uring_sqe_set_data(entry, request);
}

static void settle(struct ring *ring, struct store_request *request, int result)
{
	if (result == -EAGAIN || result == -EINTR || result == -ECANCELED) {
		ring->handler->refused(request);
	} else if (result < 0 || request->block.op == BLOCK_FLUSH) {
		ring->handler->ended(request, -result);
	} else if (result == 0) {
		ring->handler->ended(request, EIO);
	} else {
		request->moved += (uint64_t)result;
		if (request->moved < request->block.length)
			ring_submit(ring, request);
		else
			ring->handler->ended(request, 0);
	}
}

static void schedule(struct ring *ring)
{
	if (list_is_empty(&ring->queued) || ring->issued_count == RING_DEPTH || list_is_linked(&ring->ready))
		return;
	list_append(&ring->shared->ready, &ring->ready);
	task_defer(ring->shared->reactor, &ring->shared->enter);
}

static void reap(struct shared_ring *shared)
{
	for (struct io_uring_cqe *completion; io_uring_peek_cqe(&shared->uring, &completion) == 0;) {
		struct store_request *request = io_uring_cqe_get_data(completion);
		struct ring *ring = request->ring;
		int result = completion->res;
		io_uring_cqe_seen(&shared->uring, completion);
		list_remove(&request->node);
		INVARIANT(ring->issued_count > 0);
		ring->issued_count--;
		schedule(ring);
		settle(ring, request, result);
	}
}

/* Issues the file's requests until it reaches its depth, or the submission queue is full. */
static void issue(struct ring *ring)
{
	for (struct io_uring_sqe *entry; ring->issued_count < RING_DEPTH && !list_is_empty(&ring->queued) &&
					 (entry = io_uring_get_sqe(&ring->shared->uring));) {
		struct store_request *request = list_pop(&ring->queued, struct store_request, node);
		prepare(ring, entry, request);
		request->ring = ring;
		request->time = ring->shared->reactor->now;
		list_append(&ring->issued, &request->node);
		ring->issued_count++;
	}
}

static void enter(struct task *task)
{
	struct shared_ring *shared = container_of(task, struct shared_ring, enter);
	while (io_uring_sq_space_left(&shared->uring) && !list_is_empty(&shared->ready)) {
		struct ring *ring = list_pop(&shared->ready, struct ring, ready);
		issue(ring);
		schedule(ring);
	}
	(void)io_uring_submit(&shared->uring);
	/* Entries stay behind when the kernel is short of memory. */
	if (io_uring_sq_ready(&shared->uring)) {
		task_cancel(task);
		timer_start(shared->reactor, &shared->retry, MILLISECOND);
	} else if (!list_is_empty(&shared->ready)) {
		task_defer(shared->reactor, task);
	}
	reap(shared);
}

static void retry(struct timer *timer)
{
	enter(&container_of(timer, struct shared_ring, retry)->enter);
}

static void completions_ready(struct watch *watch, uint32_t events)
{
	(void)events;
	reap(container_of(watch, struct shared_ring, watch));
}

void ring_submit(struct ring *ring, struct store_request *request)
{
	list_append(&ring->queued, &request->node);
	schedule(ring);
}

/* Optional. Kernels differ in which CPUs they give their workers by default. */
static void place_kernel_workers(struct io_uring *uring)
{
	cpu_set_t cpus;
	if (helper_thread_cpus(&cpus))
		(void)io_uring_register_iowq_aff(uring, sizeof cpus, &cpus);
}

static struct shared_ring *shared_ring_create(struct reactor *reactor)
{
	struct shared_ring *shared = malloc(sizeof *shared);
	if (!shared)
		return NULL;
	*shared = (struct shared_ring){.reactor = reactor,
				       .watch.ready = completions_ready,
				       .enter.run = enter,
				       .retry.fire = retry};
	list_init(&shared->ready);
	struct io_uring_params parameters = {.flags = IORING_SETUP_CQSIZE, .cq_entries = COMPLETIONS};
	if (io_uring_queue_init_params(SUBMISSIONS, &shared->uring, &parameters) == 0) {
		place_kernel_workers(&shared->uring);
		unsigned limits[2] = {KERNEL_WORKERS, 0};
		if (io_uring_register_iowq_max_workers(&shared->uring, limits) == 0 &&
		    watch_start(reactor, &shared->watch, shared->uring.ring_fd, EPOLLIN) == 0)
			return shared;
		io_uring_queue_exit(&shared->uring);
	}
	free(shared);
	return NULL;
}

struct ring *ring_create(struct reactor *reactor, int fd, int flush_fd, bool direct,
			 const struct ring_handler *handler)
{
	struct ring *ring = malloc(sizeof *ring);
	if (ring && !reactor->ring)
		reactor->ring = shared_ring_create(reactor);
	if (!ring || !reactor->ring) {
		free(ring);
		return NULL;
	}
	*ring = (struct ring){.shared = reactor->ring,
			      .fd = fd,
			      .flush_fd = flush_fd,
			      .direct = direct,
			      .handler = handler};
	list_init(&ring->queued);
	list_init(&ring->issued);
	ring->shared->files++;
	return ring;
}

void ring_destroy(struct ring *ring)
{
	struct shared_ring *shared = ring->shared;
	INVARIANT(!ring->issued_count && list_is_empty(&ring->queued) && !list_is_linked(&ring->ready));
	free(ring);
	if (--shared->files)
		return;
	shared->reactor->ring = NULL;
	watch_stop(shared->reactor, &shared->watch);
	task_cancel(&shared->enter);
	timer_stop(&shared->retry);
	io_uring_queue_exit(&shared->uring);
	free(shared);
}
