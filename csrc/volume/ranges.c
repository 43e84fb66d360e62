#include "volume/ranges.h"

/* A bucket stands for regions of this size, so a write of up to 1 MiB is in at most two. */
#define REGION_SHIFT 20
#define ALL_LOCKS UINT32_MAX

_Static_assert(RANGE_LOCKS == 32, "a set of locks has 32 bits");

void range_table_init(struct range_table *table)
{
	for (struct range_lock *lock = table->locks; lock < table->locks + RANGE_LOCKS; lock++)
		pthread_mutex_init(&lock->mutex, NULL);
	list_init(&table->wide);
	for (uint32_t bucket = 0; bucket < RANGE_BUCKETS; bucket++)
		list_init(&table->buckets[bucket]);
}

void range_table_destroy(struct range_table *table)
{
	INVARIANT(list_is_empty(&table->wide));
	for (struct range_lock *lock = table->locks; lock < table->locks + RANGE_LOCKS; lock++)
		pthread_mutex_destroy(&lock->mutex);
}

/* Where a claim is in the table. */
struct span {
	uint32_t buckets[2], count; /* no bucket: it is wide */
	uint32_t locks;
};

/* Multiplied, so that streams which are a round distance apart do not move through the buckets together. */
static inline uint32_t bucket_of(uint64_t region)
{
	return (uint32_t)(region * 0x9e3779b97f4a7c15ULL >> 32) % RANGE_BUCKETS;
}

static inline struct span lock_span(struct range_table *table, const struct range_claim *claim)
{
	uint64_t first = claim->start >> REGION_SHIFT, last = (claim->end - 1) >> REGION_SHIFT;
	struct span span = {.locks = ALL_LOCKS};
	if (likely(last - first < 2)) {
		uint32_t one = bucket_of(first), other = bucket_of(last);
		span = (struct span){{one, other},
				     1 + (one != other),
				     1U << one % RANGE_LOCKS | 1U << other % RANGE_LOCKS};
	}
	for (uint32_t left = span.locks; left; left &= left - 1)
		pthread_mutex_lock(&table->locks[__builtin_ctz(left)].mutex);
	return span;
}

static inline void unlock_span(struct range_table *table, const struct span *span)
{
	for (uint32_t left = span->locks; left; left &= left - 1)
		pthread_mutex_unlock(&table->locks[__builtin_ctz(left)].mutex);
}

static inline bool waits_in(const struct list *list, const struct range_claim *claim)
{
	list_for_each(entry, list, struct range_entry, node) {
		struct range_claim *other = entry->claim;
		if (other->start < claim->end && claim->start < other->end && other->queue != claim->queue &&
		    other->ticket < claim->ticket) {
			atomic_fetch_or(&other->waiters, 1U << claim->queue);
			return true;
		}
	}
	return false;
}

static inline bool waits(const struct range_table *table, const struct range_claim *claim,
			 const struct span *span)
{
	for (uint32_t index = 0; index < (span->count ? span->count : RANGE_BUCKETS); index++)
		if (waits_in(&table->buckets[span->count ? span->buckets[index] : index], claim))
			return true;
	return waits_in(&table->wide, claim);
}

/* Claims that overlap share a lock, so no counter has to be shared by all. */
static inline uint64_t take_ticket(struct range_table *table, const struct span *span)
{
	uint64_t ticket = 0;
	for (uint32_t left = span->locks; left; left &= left - 1)
		ticket = max64(ticket, table->locks[__builtin_ctz(left)].last_ticket + 1);
	for (uint32_t left = span->locks; left; left &= left - 1)
		table->locks[__builtin_ctz(left)].last_ticket = ticket;
	return ticket;
}

void range_claim(struct range_table *table, struct range_claim *claim, uint32_t queue, uint64_t start,
		 uint64_t end)
{
	INVARIANT(!claim->is_held && start < end);
	claim->start = start;
	claim->end = end;
	claim->queue = (uint8_t)queue;
	claim->is_held = true;
	claim->entries[0].claim = claim->entries[1].claim = claim;
	atomic_store_explicit(&claim->waiters, 0, memory_order_relaxed);
	struct span span = lock_span(table, claim);
	claim->ticket = take_ticket(table, &span);
	claim->was_blocked = waits(table, claim, &span);
	list_append(span.count ? &table->buckets[span.buckets[0]] : &table->wide, &claim->entries[0].node);
	if (span.count == 2)
		list_append(&table->buckets[span.buckets[1]], &claim->entries[1].node);
	unlock_span(table, &span);
}

bool range_is_blocked(struct range_table *table, struct range_claim *claim)
{
	struct span span = lock_span(table, claim);
	claim->was_blocked = waits(table, claim, &span);
	unlock_span(table, &span);
	return claim->was_blocked;
}

uint32_t range_release(struct range_table *table, struct range_claim *claim)
{
	INVARIANT(claim->is_held);
	struct span span = lock_span(table, claim);
	list_remove(&claim->entries[0].node);
	list_remove(&claim->entries[1].node);
	unlock_span(table, &span);
	claim->is_held = claim->was_blocked = false;
	return atomic_load_explicit(&claim->waiters, memory_order_relaxed);
}
