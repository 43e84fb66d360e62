/* Data memory: one mapping, registered once, and pools of pages within it. */
#pragma once

#include "base/list.h"

#define ARENA_PAGE 4096U
#define ARENA_HUGE_PAGE ((size_t)2 * 1024 * 1024)

/* Zeroed, and resident only where touched or registered. */
struct arena {
	uint8_t *base;
	size_t size;
	size_t padding; /* mapped beyond `size` */
};

/* Returns 0 or an errno value. An arena of at least one huge page is aligned to huge pages. */
int arena_map(struct arena *arena, size_t size);
/* For an arena that is about to be pinned whole. */
void arena_prefer_huge_pages(const struct arena *arena);
/*
 * For the pool in an arena's first `size` bytes. A light load stays in its first huge page's worth, which
 * keeps small pages so that little is resident. Bulk transfers are copied faster on huge ones.
 */
void arena_prefer_huge_pages_for_bulk(const struct arena *arena, size_t size);
/* For an arena of which often only a few pages are touched, on a host that prefers huge pages. */
void arena_avoid_huge_pages(const struct arena *arena);
void arena_unmap(struct arena *arena);

static inline bool arena_holds(const struct arena *arena, const void *data, size_t length)
{
	return range_fits((uintptr_t)data - (uintptr_t)arena->base, length, arena->size);
}

/* A claim on a pool. The owner sets `granted`; the pool sets `data` and `size`. */
struct buffer {
	uint8_t *data;
	uint32_t size;
	struct list_node waiting;
	void (*granted)(struct buffer *buffer);
};

/*
 * Hands out whole buffers, lowest address first so that the same few pages stay in cache.
 * Claims that must wait are served in order, so small ones cannot delay a large one for ever.
 */
struct pool {
	uint8_t *base;
	uint64_t *free_pages; /* one bit for each page */
	uint32_t words, free_count;
	uint32_t first_free_word; /* no free page lies below it */
	bool granting;
	struct list waiters;
	uint64_t waits; /* how many claims have had to wait */
};

/* `base` and `size` are whole pages. Returns 0 or an errno value. */
int pool_init(struct pool *pool, uint8_t *base, size_t size);
void pool_destroy(struct pool *pool);

/* True if `buffer` is ready now; otherwise `granted` runs later. `size` is above 0 and fits the pool. */
bool pool_claim(struct pool *pool, struct buffer *buffer, uint32_t size);
/* Takes a buffer only if there is room now, and ahead of any claim that waits. `size` is above 0. */
bool pool_take(struct pool *pool, struct buffer *buffer, uint32_t size);
/* Frees a buffer, or cancels a waiting claim, or does nothing. It may run `granted` for other claims. */
void pool_release(struct pool *pool, struct buffer *buffer);

static inline uint64_t pool_free_bytes(const struct pool *pool)
{
	return (uint64_t)pool->free_count * ARENA_PAGE;
}

static inline bool pool_has_waiters(const struct pool *pool)
{
	return !list_is_empty(&pool->waiters);
}
