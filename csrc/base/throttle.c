#include "base/throttle.h"

/* Credit is in thousandths and a slice is whole milliseconds, so nothing is rounded. */
#define SCALE (SECOND / MILLISECOND)

void throttle_configure(struct throttle *throttle, struct iserd_throttle limits)
{
	throttle->operations.per_second = limits.iops;
	throttle->bytes.per_second = limits.bandwidth;
}

struct iserd_throttle throttle_limits(const struct throttle *throttle)
{
	return (struct iserd_throttle){throttle->operations.per_second, throttle->bytes.per_second};
}

struct iserd_throttled throttle_stats(const struct throttle *throttle)
{
	return (struct iserd_throttled){throttle->operations.awaited, throttle->bytes.awaited};
}

/* Returns when it begins. */
static uint64_t take_slice(struct throttle_rate *rate, uint64_t now)
{
	uint64_t oldest = now - min64(now, THROTTLE_BURST), next = rate->next_slice, start;
	do
		start = max64(next, oldest);
	while (!atomic_compare_exchange_weak(&rate->next_slice, &next, start + THROTTLE_SLICE));
	if (start > now)
		rate->awaited += THROTTLE_SLICE;
	return start;
}

static uint64_t save(struct throttle_rate *rate, struct throttle_credit *credit, uint64_t amount,
		     uint64_t now)
{
	uint64_t worth = rate->per_second * (THROTTLE_SLICE / MILLISECOND), cost = amount * SCALE;
	if (!worth) {
		*credit = (struct throttle_credit){0};
		return 0;
	}
	/* What was saved under a higher limit, or for a request that has gone, must not become a burst. */
	credit->thousandths = min64(credit->thousandths, cost + worth);
	while (credit->thousandths < cost) {
		if (!credit->slice_at)
			credit->slice_at = take_slice(rate, now);
		if (credit->slice_at > now)
			return credit->slice_at;
		credit->slice_at = 0;
		credit->thousandths += worth;
	}
	return 0;
}

uint64_t throttle_save(struct throttle *throttle, struct throttle_claim *claim, uint32_t bytes, uint64_t now)
{
	return max64(save(&throttle->operations, &claim->operations, 1, now),
		     save(&throttle->bytes, &claim->bytes, bytes, now));
}

/* Where there is no limit there is no credit either. */
void throttle_spend(struct throttle_claim *claim, uint32_t bytes)
{
	claim->operations.thousandths -= min64(claim->operations.thousandths, SCALE);
	claim->bytes.thousandths -= min64(claim->bytes.thousandths, bytes * SCALE);
}

bool throttle_takes_longer(const struct throttle *throttle, uint64_t operations, uint64_t bytes,
			   uint64_t seconds)
{
	struct iserd_throttle limits = throttle_limits(throttle);
	return (limits.iops && operations > limits.iops * seconds) ||
	       (limits.bandwidth && bytes > limits.bandwidth * seconds);
}
