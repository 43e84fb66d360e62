/*
 * A limit on the operations and the bytes in a second, which any number of threads can share.
 *
 * Each of the two rates is a row of time slices. A claimant takes the next free slice, waits for it to begin,
 * and then has that slice's worth of credit for itself. It takes one slice at a time, so those who wait get
 * equal parts whatever their depth, size of request or thread. A large request saves up over several slices.
 * Nothing is ever owed, so a new rate applies from the next slice on.
 *
 * Slices that nobody took stay available for THROTTLE_BURST, which also makes up for a late wake-up.
 */
#pragma once

#include <stdatomic.h>

#include "base/common.h"
#include "iserd/core.h"

#define THROTTLE_SLICE (5 * MILLISECOND)
#define THROTTLE_BURST (100 * MILLISECOND)

struct throttle_rate {
	_Atomic uint64_t per_second; /* 0: no limit */
	_Atomic uint64_t next_slice; /* when the first one that is free begins */
	_Atomic uint64_t awaited;    /* the length of all slices that were taken before they began */
};

/* Zeroed, it limits nothing. */
struct throttle {
	struct throttle_rate operations, bytes;
};

struct throttle_credit {
	uint64_t thousandths; /* of an operation or a byte */
	uint64_t slice_at;    /* when the slice that it waits for begins, or 0 */
};

/* One claimant's part of a throttle. It starts zeroed, belongs to one thread, and needs no release. */
struct throttle_claim {
	struct throttle_credit operations, bytes;
};

static inline bool throttle_is_set(struct iserd_throttle limits)
{
	return limits.iops || limits.bandwidth;
}

void throttle_configure(struct throttle *throttle, struct iserd_throttle limits);
struct iserd_throttle throttle_limits(const struct throttle *throttle);
struct iserd_throttled throttle_stats(const struct throttle *throttle);

/* Saves up for one operation of so many bytes. Returns 0 once it has enough, or else when to call again. */
uint64_t throttle_save(struct throttle *throttle, struct throttle_claim *claim, uint32_t bytes, uint64_t now);
/* Pays for the operation that throttle_save has just had enough for. */
void throttle_spend(struct throttle_claim *claim, uint32_t bytes);
/* Whether so much work takes longer than this at the full rates. */
bool throttle_takes_longer(const struct throttle *throttle, uint64_t operations, uint64_t bytes,
			   uint64_t seconds);
