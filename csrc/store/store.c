#include "store/store.h"

#include <errno.h>

#define LONGEST_EXTENT (2048 * MIB)

static void answer(struct store_request *request, int error)
{
	request->block.error = error;
	request->block.done(&request->block);
}

static void keep_first_error(struct store *store, int error)
{
	int none = 0;
	if (error)
		atomic_compare_exchange_strong(&store->first->flush_error, &none, error);
}

static void on_back_at_channel(struct task *message)
{
	struct store_request *request = container_of(message, struct store_request, message);
	request->block.done(&request->block);
}

static void answer_after_flush(struct store *first, struct store_request *request)
{
	if (request->store == first) {
		answer(request, first->flush_error);
		return;
	}
	request->block.error = first->flush_error;
	request->message = (struct task){.run = on_back_at_channel};
	reactor_post(request->store->reactor, &request->message);
}

/* A flush covers only what was complete when it began, so flushes that come later share the next one. */
static void start_flush(struct store *store)
{
	if (store->flush_busy || list_is_empty(&store->awaiting_flush))
		return;
	store->flush_busy = true;
	list_move_all(&store->flushing, &store->awaiting_flush);
	if (store->flush_error)
		answer(&store->flush, store->flush_error);
	else
		store->ops->submit(store, &store->flush);
}

static void flushed(struct block_request *block)
{
	struct store *store = container_of(block, struct store, flush.block);
	INVARIANT(store->flush_busy);
	keep_first_error(store, block->error);
	for (struct store_request *request;
	     (request = list_pop(&store->flushing, struct store_request, node));)
		answer_after_flush(store, request);
	store->flush_busy = false;
	start_flush(store);
}

static void join_next_flush(struct store *first, struct store_request *request)
{
	list_append(&first->awaiting_flush, &request->node);
	start_flush(first);
}

static void on_arrival_at_first(struct task *message)
{
	struct store_request *request = container_of(message, struct store_request, message);
	join_next_flush(request->store->first, request);
}

static void await_flush(struct store *store, struct store_request *request)
{
	if (store == store->first) {
		join_next_flush(store, request);
		return;
	}
	request->message = (struct task){.run = on_arrival_at_first};
	reactor_post(store->first->reactor, &request->message);
}

void store_init(struct store *store, const struct store_ops *ops, struct reactor *reactor, uint64_t size)
{
	*store = (struct store){.ops = ops, .reactor = reactor, .first = store, .size = size};
	store->flush = (struct store_request){.block = {.op = BLOCK_FLUSH, .done = flushed}, .store = store};
	list_init(&store->flushing);
	list_init(&store->awaiting_flush);
}

struct store *store_open_channel(struct store *first, struct reactor *reactor, uint32_t index)
{
	INVARIANT(first == first->first && index);
	struct store *channel = first->ops->open_channel(first, reactor, index);
	if (channel)
		channel->first = first;
	return channel;
}

void store_submit(struct store *store, struct store_request *request)
{
	INVARIANT(request->block.op == BLOCK_FLUSH ||
		  range_fits(request->block.offset, request->block.length, store->size));
	request->store = store;
	request->moved = 0;
	if (unlikely(request->block.op == BLOCK_FLUSH))
		await_flush(store, request);
	else
		store->ops->submit(store, request);
}

void store_complete(struct store_request *request, int error)
{
	struct store *store = request->store;
	bool is_fua = unlikely(request->block.flags & BLOCK_FUA) && !store->writes_through;
	if (unlikely(is_fua) && store->has_fua && request->block.op == BLOCK_WRITE) {
		/* The device may have failed in the flush that is part of such a write. */
		if (error == EIO)
			keep_first_error(store, error);
		answer(request, error ? error : store->first->flush_error);
	} else if (unlikely(is_fua) && !error) {
		await_flush(store, request);
	} else {
		answer(request, error);
	}
}

int store_grow(struct store *store, uint64_t size)
{
	int error = store->ops->grow(store, size);
	if (!error)
		store->size = size;
	return error;
}

struct store_length store_measure(struct store *store)
{
	return store->ops->measure ? store->ops->measure(store)
				   : (struct store_length){.found = store->size, .intact = store->size};
}

bool store_add_extent(struct block_request *block, uint32_t *count, uint64_t length, bool hole)
{
	struct block_extent *extents = (struct block_extent *)(void *)block->data;
	while (length && *count < block->extents) {
		uint32_t part = (uint32_t)min64(length, LONGEST_EXTENT);
		extents[(*count)++] = (struct block_extent){.length = part, .hole = hole, .zero = hole};
		length -= part;
	}
	return *count < block->extents;
}
