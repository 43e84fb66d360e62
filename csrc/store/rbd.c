#include "store/rbd.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "ceph/client.h"
#include "store/rbd_extents.h"

#define LEASE_CHECK (10 * MILLISECOND)

struct rbd_store {
	struct store store;
	struct workers *workers; /* for BLOCK_STATUS, which librbd has only as a call that waits */

	pthread_mutex_t lock; /* for `completed`. `collect` is posted exactly while that has requests. */
	struct list completed;
	struct task collect;

	struct list unconfirmed; /* ended, and waiting for the lease; earliest first */
	struct timer lease_timer;

	/* A channel uses these fields of the first store. */
	_Atomic(struct ceph_client *) client; /* NULL while it is stopped */
	_Atomic int failure;
	atomic_bool has_failed_write;
	_Atomic uint64_t intact; /* UINT64_MAX until the image has shrunk */
	uint64_t length;
	struct iserd_image_range timed_out; /* under `lock` */
};

static struct rbd_store *rbd_of(const struct store *store)
{
	return container_of(store, struct rbd_store, store);
}

/* Blocklisted, cut off from the cluster, or without the lock. */
static bool ends_ownership(int error)
{
	return error == ESHUTDOWN || error == ETIMEDOUT || error == EROFS;
}

static void answer_confirmed(struct rbd_store *channel)
{
	const struct rbd_store *first = rbd_of(channel->store.first);
	for (struct store_request *request;
	     (request = list_first(&channel->unconfirmed, struct store_request, node));) {
		bool is_confirmed = request->time < first->store.lease_end;
		if (!is_confirmed && first->client) {
			timer_start(channel->store.reactor, &channel->lease_timer, LEASE_CHECK);
			return;
		}
		list_remove(&request->node);
		store_complete(request, is_confirmed ? request->block.error : STORE_NOT_OWNED);
	}
}

static void on_lease_timer(struct timer *timer)
{
	answer_confirmed(container_of(timer, struct rbd_store, lease_timer));
}

static void stop_for(struct rbd_store *first, struct block_request *block)
{
	pthread_mutex_lock(&first->lock);
	if (block->error == ETIMEDOUT && !first->timed_out.length)
		first->timed_out = (struct iserd_image_range){block->offset, block->length};
	pthread_mutex_unlock(&first->lock);
	first->failure = block->error;
	first->client = NULL;
	block->error = STORE_NOT_OWNED;
}

/* `now` is no earlier than the request's end. */
static void await_lease(struct rbd_store *channel, struct store_request *request, uint64_t now)
{
	struct rbd_store *first = rbd_of(channel->store.first);
	if (unlikely(ends_ownership(request->block.error)))
		stop_for(first, &request->block);
	if (unlikely(request->block.error) && block_op_modifies(request->block.op))
		first->has_failed_write = true;
	request->time = now;
	list_append(&channel->unconfirmed, &request->node);
}

static void collect(struct task *task)
{
	struct rbd_store *channel = container_of(task, struct rbd_store, collect);
	struct list batch;
	list_init(&batch);
	pthread_mutex_lock(&channel->lock);
	list_move_all(&batch, &channel->completed);
	pthread_mutex_unlock(&channel->lock);
	/* Not the reactor's time: the process may have been frozen since this turn began. */
	uint64_t now = monotonic_now();
	for (struct store_request *request; (request = list_pop(&batch, struct store_request, node));)
		await_lease(channel, request, now);
	answer_confirmed(channel);
}

/* On a thread of librbd. */
static void on_completion(void *completion, void *context)
{
	struct store_request *request = context;
	struct block_request *block = &request->block;
	struct rbd_store *channel = rbd_of(request->store);
	ssize_t result = ceph.rbd_aio_get_return_value(completion);
	ceph.rbd_aio_release(completion);
	bool is_short = block->op == BLOCK_READ && (uint64_t)result != block->length;
	block->error = result < 0 ? (int)-result : is_short ? EIO : 0;
	pthread_mutex_lock(&channel->lock);
	if (list_is_empty(&channel->completed))
		reactor_post(channel->store.reactor, &channel->collect);
	list_append(&channel->completed, &request->node);
	pthread_mutex_unlock(&channel->lock);
}

static int start_io(void *image, const struct block_request *block, void *completion)
{
	if (block->op == BLOCK_READ)
		return ceph.rbd_aio_read(image, block->offset, block->length, (char *)block->data,
					 completion);
	if (block->op == BLOCK_WRITE)
		return ceph.rbd_aio_write(image, block->offset, block->length, (char *)block->data,
					  completion);
	/* A trim too, since a discard may skip parts of its range. Both free whatever they can. */
	int flags = block->flags & BLOCK_KEEP_ALLOCATED ? CEPH_ZEROES_ALLOCATED : 0;
	return ceph.rbd_aio_write_zeroes(image, block->offset, block->length, completion, flags, 0);
}

static void find_extents(struct job *job)
{
	struct store_request *request = container_of(job, struct store_request, job);
	struct ceph_client *client = rbd_of(request->store->first)->client;
	request->block.error = client ? rbd_find_extents(client, &request->block) : STORE_NOT_OWNED;
}

static void on_extents_found(struct job *job)
{
	struct store_request *request = container_of(job, struct store_request, job);
	await_lease(rbd_of(request->store), request, monotonic_now());
	answer_confirmed(rbd_of(request->store));
}

static void submit(struct store *store, struct store_request *request)
{
	struct block_request *block = &request->block;
	struct ceph_client *client = rbd_of(store->first)->client;
	uint64_t intact = rbd_of(store->first)->intact;
	if (block->op == BLOCK_STATUS && block->offset < intact)
		block->length = min64(block->length, intact - block->offset);
	if (unlikely(block->op == BLOCK_FLUSH)) {
		store_complete(request, 0);
	} else if (unlikely(!client)) {
		store_complete(request, STORE_NOT_OWNED);
	} else if (unlikely(!range_fits(block->offset, block->length, intact))) {
		store_complete(request, EIO);
	} else if (unlikely(block->op == BLOCK_STATUS)) {
		request->job = (struct job){.work = find_extents, .done = on_extents_found};
		workers_submit(rbd_of(store)->workers, &request->job);
	} else {
		void *completion = NULL;
		int result = ceph.rbd_aio_create_completion(request, on_completion, &completion);
		result = result < 0 ? result : start_io(client->image, block, completion);
		if (likely(result >= 0))
			return;
		if (completion)
			ceph.rbd_aio_release(completion);
		store_complete(request, -result);
	}
}

static int grow(struct store *store, uint64_t size)
{
	(void)store;
	(void)size;
	return 0;
}

static struct store_length measure(struct store *store)
{
	const struct rbd_store *first = rbd_of(store->first);
	return (struct store_length){.found = first->length, .intact = min64(first->intact, store->size)};
}

static void close_store(struct store *store, struct task *closed)
{
	struct rbd_store *channel = rbd_of(store);
	INVARIANT(list_is_empty(&channel->completed) && list_is_empty(&channel->unconfirmed));
	timer_stop(&channel->lease_timer);
	workers_destroy(channel->workers);
	pthread_mutex_destroy(&channel->lock);
	task_defer(store->reactor, closed);
	free(channel);
}

static struct store *open_channel(struct store *first, struct reactor *reactor, uint32_t index)
{
	(void)index;
	return rbd_store_open(reactor, first->size);
}

struct store *rbd_store_open(struct reactor *reactor, uint64_t size)
{
	static const struct store_ops ops = {submit, grow, close_store, measure, open_channel};
	struct rbd_store *rbd = calloc(1, sizeof *rbd);
	struct workers *workers = rbd ? workers_create(reactor, 2) : NULL;
	if (!workers) {
		free(rbd);
		return NULL;
	}
	store_init(&rbd->store, &ops, reactor, size);
	rbd->store.method = "librbd";
	rbd->store.thin = rbd->store.holes_zero = rbd->store.writes_through = true;
	rbd->workers = workers;
	pthread_mutex_init(&rbd->lock, NULL);
	list_init(&rbd->completed);
	list_init(&rbd->unconfirmed);
	rbd->collect.run = collect;
	rbd->lease_timer.fire = on_lease_timer;
	rbd->intact = UINT64_MAX;
	rbd->length = size;
	return &rbd->store;
}

void rbd_store_start(struct store *store, struct ceph_client *client)
{
	rbd_of(store)->timed_out.length = 0;
	rbd_of(store)->failure = 0;
	rbd_of(store)->has_failed_write = false;
	rbd_of(store)->client = client;
}

void rbd_store_stop(struct store *store)
{
	rbd_of(store)->client = NULL;
}

int rbd_store_failure(const struct store *store)
{
	return rbd_of(store)->failure;
}

bool rbd_store_has_doubts(const struct store *store)
{
	return rbd_of(store)->has_failed_write;
}

struct iserd_image_range rbd_store_timed_out(struct store *store)
{
	struct rbd_store *first = rbd_of(store);
	pthread_mutex_lock(&first->lock);
	struct iserd_image_range range = first->timed_out;
	pthread_mutex_unlock(&first->lock);
	return range;
}

void rbd_store_note_length(struct store *store, uint64_t length)
{
	struct rbd_store *first = rbd_of(store);
	first->length = length;
	if (length < store->size)
		first->intact = min64(first->intact, length);
}
