/*
 * The table in which the queues of one export order their writes. Each write claims its bytes when it
 * arrives, and may begin once no earlier claim of another queue overlaps them. Its own queue orders the rest.
 *
 * Claims are hashed by their place on the disk, so writes to different places seldom share a lock or a
 * cache line. Any thread may call these functions.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "base/cache_line.h"
#include "base/list.h"

#define RANGE_BUCKETS 1024
/* A wide claim takes all of them, so they are few. */
#define RANGE_LOCKS 32

struct range_entry {
	struct list_node node;
	struct range_claim *claim;
};

/* It starts zeroed. Only its queue's thread uses it, except through the table. */
struct range_claim {
	uint64_t start, end;
	uint64_t ticket; /* of two claims that overlap, the earlier has the lower one */
	struct range_entry entries[2];
	_Atomic uint32_t waiters; /* the set of queues that wait for its release */
	uint8_t queue;
	bool is_held;
	bool was_blocked; /* when the table was last asked */
};

struct range_lock {
	alignas(CACHE_LINE) pthread_mutex_t mutex;
	uint64_t last_ticket;
};

struct range_table {
	struct range_lock locks[RANGE_LOCKS];
	/* The claims that span more than two buckets. Any one lock allows reading, and all of them a change.
	 */
	alignas(CACHE_LINE) struct list wide;
	alignas(CACHE_LINE) struct list buckets[RANGE_BUCKETS];
};

void range_table_init(struct range_table *table);
void range_table_destroy(struct range_table *table);

/* `start` is below `end`. Sets `was_blocked`. */
void range_claim(struct range_table *table, struct range_claim *claim, uint32_t queue, uint64_t start,
		 uint64_t end);
/* Whether the claim must still wait. If so, the release of a claim before it will name its queue. */
bool range_is_blocked(struct range_table *table, struct range_claim *claim);
/* Returns the set of queues that must ask again. */
uint32_t range_release(struct range_table *table, struct range_claim *claim);
