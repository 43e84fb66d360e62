#include "load/load.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"

/* One of the requests that are kept in flight. */
struct load_slot {
	struct volume_request request;
	struct load *load;
	uint64_t sent_at;
};

struct load {
	struct volume *volume;
	struct iserd_load_args args;
	struct buffer buffer;
	struct random random;
	uint64_t started_at, sent, places, first_place;
	uint32_t busy_slots;
	int error;
	struct iserd_load_result result;
	void (*ended)(void *owner, const struct iserd_load_result *result, int error);
	void *owner;
	struct load_slot slots[];
};

static void send_next(struct load_slot *slot, uint64_t now)
{
	struct load *load = slot->load;
	uint64_t place = load->args.random ? random_next(&load->random) : load->first_place + load->sent;
	load->sent++;
	slot->request.block.offset = place % load->places * load->args.size;
	slot->sent_at = now;
	volume_submit(&load->volume->queue, &slot->request);
}

static void record(struct iserd_load_result *result, uint64_t latency)
{
	uint64_t floored = max64(latency, ISERD_LOAD_STEPS);
	uint32_t shift = (uint32_t)(__builtin_clzll(ISERD_LOAD_STEPS) - __builtin_clzll(floored));
	uint64_t bucket = (uint64_t)shift * ISERD_LOAD_STEPS + (floored >> shift) - ISERD_LOAD_STEPS;
	result->latency[min64(bucket, ISERD_LOAD_BUCKETS - 1)]++;
	result->latency_sum += latency;
	result->latency_max = max64(result->latency_max, latency);
	result->operations++;
}

static void on_done(struct block_request *block)
{
	struct load_slot *slot = container_of(block, struct load_slot, request.block);
	struct load *load = slot->load;
	/* The reactor's clock stands still during a turn, which would make latencies look too short. */
	uint64_t now = monotonic_now();
	if (!block->error)
		record(&load->result, now - slot->sent_at);
	else if (!load->error)
		load->error = block->error;
	load->result.elapsed = now - load->started_at;
	if (!load->error && load->sent < load->args.count && load->result.elapsed < load->args.duration) {
		send_next(slot, now);
	} else if (--load->busy_slots == 0) {
		pool_release(&load->volume->queue.peer->data, &load->buffer);
		load->ended(load->owner, &load->result, load->error == ESHUTDOWN ? 0 : load->error);
		free(load);
	}
}

/* Random data keeps a target that compresses, or skips zeroes, from looking faster than it is. */
static void fill_with_random_data(struct load *load)
{
	for (uint32_t at = 0; at < load->buffer.size; at += sizeof(uint64_t))
		memcpy(load->buffer.data + at, &(uint64_t){random_next(&load->random)}, sizeof(uint64_t));
}

int load_start(struct volume *volume, const struct iserd_load_args *args,
	       void (*ended)(void *owner, const struct iserd_load_result *result, int error), void *owner)
{
	uint32_t slots = (uint32_t)min64(args->depth, args->count);
	uint64_t stride = align_up(args->size, ARENA_PAGE);
	if (!slots || !args->size || args->size > volume->args.size || stride * slots > UINT32_MAX)
		return EINVAL;
	struct load *load = calloc(1, sizeof *load + slots * sizeof load->slots[0]);
	if (!load)
		return ENOMEM;
	*load = (struct load){.volume = volume,
			      .args = *args,
			      .random = {monotonic_now()},
			      .places = volume->args.size / args->size,
			      .busy_slots = slots,
			      .ended = ended,
			      .owner = owner};
	/* Each queue of an export goes through its own part of the disk. */
	load->first_place = load->places / max32(volume->args.group.size, 1) * volume->args.group.index;
	if (!pool_take(&volume->queue.peer->data, &load->buffer, (uint32_t)(stride * slots))) {
		free(load);
		return ENOBUFS;
	}
	if (args->writes)
		fill_with_random_data(load);
	load->started_at = monotonic_now();
	for (uint32_t index = 0; index < slots; index++) {
		struct load_slot *slot = &load->slots[index];
		slot->load = load;
		slot->request.block = (struct block_request){.op = args->writes ? BLOCK_WRITE : BLOCK_READ,
							     .length = args->size,
							     .data = load->buffer.data + index * stride,
							     .done = on_done};
		send_next(slot, load->started_at);
	}
	return 0;
}
