#include "store/sim.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/random.h"

#define SECTOR 512

struct sim_store {
	struct store store;
	struct sim_behaviour behaviour;
	struct random random;
	struct arena cached, stable;
	struct arena dirty;  /* one byte a sector: whether the two differ */
	uint64_t written;    /* no sector from this byte on is dirty */
	struct list pending; /* earliest first */
	struct timer timer;
};

/* A channel is a bare struct store, and its requests go to the first one's state. */
static struct sim_store *sim_of(struct store *store)
{
	return container_of(store->first, struct sim_store, store);
}

static void copy_dirty(struct sim_store *sim, struct arena *to, const struct arena *from, uint64_t offset,
		       uint64_t length)
{
	uint8_t *end = sim->dirty.base + (offset + length) / SECTOR;
	for (uint8_t *mark = sim->dirty.base + offset / SECTOR;
	     (mark = memchr(mark, 1, (size_t)(end - mark)));) {
		size_t at = (size_t)(mark - sim->dirty.base) * SECTOR;
		memcpy(to->base + at, from->base + at, SECTOR);
		*mark = 0;
	}
}

static int modify(struct sim_store *sim, const struct block_request *block)
{
	if (sim->behaviour.write_error)
		return sim->behaviour.write_error;
	if (block->op == BLOCK_WRITE)
		memcpy(sim->cached.base + block->offset, block->data, block->length);
	else
		memset(sim->cached.base + block->offset, 0, block->length);
	memset(sim->dirty.base + block->offset / SECTOR, 1, block->length / SECTOR);
	sim->written = max64(sim->written, block->offset + block->length);
	if (!(block->flags & BLOCK_FUA))
		return 0;
	if (!sim->behaviour.flush_error)
		copy_dirty(sim, &sim->stable, &sim->cached, block->offset, block->length);
	return sim->behaviour.flush_error;
}

static int perform(struct sim_store *sim, struct block_request *block)
{
	if (block_op_modifies(block->op))
		return modify(sim, block);
	if (block->op == BLOCK_FLUSH)
		return sim->behaviour.flush_error;
	if (block->op == BLOCK_READ) {
		memcpy(block->data, sim->cached.base + block->offset, block->length);
	} else {
		uint32_t count = 0;
		store_add_extent(block, &count, block->length, false);
		block->extents = count;
	}
	return 0;
}

static void schedule(struct sim_store *sim)
{
	struct reactor *reactor = sim->store.reactor;
	const struct store_request *first = list_first(&sim->pending, struct store_request, node);
	if (first && !sim->behaviour.stalled)
		timer_start(reactor, &sim->timer, max64(first->time, reactor->now) - reactor->now);
	else
		timer_stop(&sim->timer);
}

static void finish_first(struct timer *timer)
{
	struct sim_store *sim = container_of(timer, struct sim_store, timer);
	struct store_request *request = list_pop(&sim->pending, struct store_request, node);
	schedule(sim);
	store_complete(request, perform(sim, &request->block));
}

void sim_store_admit(struct store_request *request)
{
	struct store *store = request->store;
	struct sim_store *sim = sim_of(store);
	/* A flush promises nothing for writes that finish after it began, so it is made to cover none. */
	if (request->block.op == BLOCK_FLUSH && !sim->behaviour.flush_error)
		copy_dirty(sim, &sim->stable, &sim->cached, 0, sim->written);
	request->time = store->reactor->now + random_below(&sim->random, sim->behaviour.max_delay);
	if (block_op_modifies(request->block.op))
		request->time += sim->behaviour.write_delay;
	struct list_node *before = sim->pending.head.prev;
	while (before != &sim->pending.head &&
	       container_of(before, struct store_request, node)->time > request->time)
		before = before->prev;
	list_insert_after(before, &request->node);
	schedule(sim);
}

static void submit(struct store *store, struct store_request *request)
{
	struct sim_gate *gate = store->reactor->sim_gate;
	if (gate && request->block.op != BLOCK_FLUSH)
		gate->take(gate, request);
	else
		sim_store_admit(request);
}

static int grow(struct store *store, uint64_t size)
{
	(void)store;
	return size > SIM_STORE_MAX ? EFBIG : 0;
}

static void free_sim(struct sim_store *sim)
{
	arena_unmap(&sim->cached);
	arena_unmap(&sim->stable);
	arena_unmap(&sim->dirty);
	free(sim);
}

static void close_sim(struct store *store, struct task *closed)
{
	task_defer(store->reactor, closed);
	if (store == store->first)
		free_sim(sim_of(store));
	else
		free(store);
}

/* Nothing is locked, so it needs the first store's reactor. In a simulated engine all queues have that. */
static struct store *open_channel(struct store *first, struct reactor *reactor, uint32_t index)
{
	(void)index;
	struct store *channel = reactor == first->reactor ? malloc(sizeof *channel) : NULL;
	if (!channel)
		return NULL;
	store_init(channel, first->ops, reactor, first->size);
	channel->has_fua = first->has_fua;
	return channel;
}

static const struct store_ops sim_ops = {
	.submit = submit, .grow = grow, .close = close_sim, .open_channel = open_channel};

struct store *sim_store_open(struct reactor *reactor, uint64_t size)
{
	struct sim_store *sim = calloc(1, sizeof *sim);
	if (!sim)
		return NULL;
	if (size > SIM_STORE_MAX || arena_map(&sim->cached, SIM_STORE_MAX) ||
	    arena_map(&sim->stable, SIM_STORE_MAX) || arena_map(&sim->dirty, SIM_STORE_MAX / SECTOR)) {
		free_sim(sim);
		return NULL;
	}
	store_init(&sim->store, &sim_ops, reactor, size);
	sim->store.method = "a simulation";
	sim->store.thin = sim->store.holes_zero = sim->store.has_fua = true;
	list_init(&sim->pending);
	sim->timer.fire = finish_first;
	return &sim->store;
}

bool store_is_simulated(const struct store *store)
{
	return store->ops == &sim_ops;
}

void sim_store_behave(struct store *store, const struct sim_behaviour *behaviour)
{
	sim_of(store)->behaviour = *behaviour;
	sim_of(store)->random = (struct random){behaviour->seed};
	schedule(sim_of(store));
}

void sim_store_crash(struct store *store)
{
	struct sim_store *sim = sim_of(store);
	copy_dirty(sim, &sim->cached, &sim->stable, 0, sim->written);
}
