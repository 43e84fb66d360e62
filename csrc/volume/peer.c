#include "volume/peer.h"

#include <errno.h>
#include <stdlib.h>

#define SCRATCH_SIZE (4 * MIB)
#define CONTROL_SIZE (3 * MIB / 2)
/* If fewer probes than this end in this time while others wait, `control` is held by some that hang. */
#define PROBE_WAIT (100 * MILLISECOND)
#define FEWEST_PROBES 16

/* A probe may use the reserve only as long as that leaves a page for each volume. */
static bool take_anywhere(struct peer *peer, struct buffer *buffer, uint32_t size)
{
	return pool_take(&peer->control, buffer, size) || pool_take(&peer->data, buffer, size) ||
	       pool_take(&peer->scratch, buffer, size) ||
	       (pool_free_bytes(&peer->reserve) >= size + (uint64_t)peer->volumes * ARENA_PAGE &&
		pool_take(&peer->reserve, buffer, size));
}

static void watch_probes(struct peer *peer)
{
	if (!pool_has_waiters(&peer->control) || timer_is_running(&peer->probe_timer))
		return;
	peer->probes_ended = 0;
	timer_start(peer->reactor, &peer->probe_timer, PROBE_WAIT);
}

static void on_probe_timer(struct timer *timer)
{
	struct peer *peer = container_of(timer, struct peer, probe_timer);
	peer->control_is_stuck = peer->probes_ended < FEWEST_PROBES;
	struct list served;
	list_init(&served);
	list_for_each_safe(buffer, &peer->control.waiters, struct buffer, waiting) {
		if (peer->control_is_stuck && take_anywhere(peer, buffer, buffer->size)) {
			list_remove(&buffer->waiting);
			list_append(&served, &buffer->waiting);
		}
	}
	for (struct buffer *buffer; (buffer = list_pop(&served, struct buffer, waiting));)
		buffer->granted(buffer);
	watch_probes(peer);
}

/* Probes stay within `control` while they move, so that thousands of them at a start touch little memory. */
bool peer_claim_for_probe(struct peer *peer, struct buffer *buffer, uint32_t size)
{
	if (pool_free_bytes(&peer->control) == CONTROL_SIZE)
		peer->control_is_stuck = false;
	if ((peer->control_is_stuck && take_anywhere(peer, buffer, size)) ||
	    pool_claim(&peer->control, buffer, size))
		return true;
	watch_probes(peer);
	return false;
}

void peer_release(struct peer *peer, struct buffer *buffer)
{
	struct pool *pool = buffer->data >= peer->control.base   ? &peer->control
			    : buffer->data >= peer->scratch.base ? &peer->scratch
			    : buffer->data >= peer->reserve.base ? &peer->reserve
								 : &peer->data;
	peer->probes_ended += pool == &peer->control;
	pool_release(pool, buffer);
}

/* An eighth of the buffer, but `data` keeps room for the largest request. */
static uint64_t reserve_within(uint64_t size)
{
	uint64_t spare = size - min64(size, (uint64_t)ISERD_MAX_REQUEST);
	return align_down(min64(size / 8, spare), ARENA_PAGE);
}

int peer_init(struct peer *peer, struct reactor *reactor, uint64_t buffer_size)
{
	peer->reactor = reactor;
	list_init(&peer->shares);
	peer->probe_timer.fire = on_probe_timer;

	uint64_t size = align_up(buffer_size, ARENA_PAGE), data_size = size - reserve_within(size);
	int error = arena_map(&peer->arena,
			      size + SCRATCH_SIZE + CONTROL_SIZE + ISERD_MAX_TRANSFER + ISERD_MAX_BLOCK_SIZE);
	if (error)
		return error;
	arena_prefer_huge_pages_for_bulk(&peer->arena, data_size);
	uint8_t *scratch = peer->arena.base + size, *control = scratch + SCRATCH_SIZE;
	peer->zeroes = control + CONTROL_SIZE;
	peer->sink = peer->zeroes + ISERD_MAX_TRANSFER;
	peer->data_share = size / 2;
	peer->in_doubt_room = VOLUME_IN_DOUBT;
	peer->in_doubt = calloc(peer->in_doubt_room, sizeof *peer->in_doubt);
	bool failed = !peer->in_doubt || pool_init(&peer->data, peer->arena.base, data_size) ||
		      pool_init(&peer->reserve, peer->arena.base + data_size, size - data_size) ||
		      pool_init(&peer->scratch, scratch, SCRATCH_SIZE) ||
		      pool_init(&peer->control, control, CONTROL_SIZE);
	return failed ? ENOMEM : 0;
}

void peer_destroy(struct peer *peer)
{
	INVARIANT(!peer->volumes && !peer->outside);
	timer_stop(&peer->probe_timer);
	pool_destroy(&peer->data);
	pool_destroy(&peer->reserve);
	pool_destroy(&peer->scratch);
	pool_destroy(&peer->control);
	arena_unmap(&peer->arena);
	free(peer->in_doubt);
}
