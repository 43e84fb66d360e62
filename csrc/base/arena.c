#include "base/arena.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#define NO_RUN UINT32_MAX

/* A card translates a region in pages of one size, so the tail is padded to a whole huge page. */
int arena_map(struct arena *arena, size_t size)
{
	size_t slack = size < ARENA_HUGE_PAGE ? 0 : ARENA_HUGE_PAGE;
	size_t mapped = slack ? align_up(size, ARENA_HUGE_PAGE) : size;
	uint8_t *start = mmap(NULL, mapped + slack, PROT_READ | PROT_WRITE,
			      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (start == MAP_FAILED)
		return errno;
	size_t before = slack ? -(uintptr_t)start % ARENA_HUGE_PAGE : 0;
	uint8_t *base = start + before;
	if (before)
		munmap(start, before);
	if (slack)
		munmap(base + mapped, slack - before);
	/* Users' data belongs in no core dump and no child process. */
	(void)madvise(base, mapped, MADV_DONTDUMP);
	(void)madvise(base, mapped, MADV_DONTFORK);
	*arena = (struct arena){base, size, mapped - size};
	return 0;
}

void arena_prefer_huge_pages(const struct arena *arena)
{
	if (arena->size >= ARENA_HUGE_PAGE)
		(void)madvise(arena->base, arena->size + arena->padding, MADV_HUGEPAGE);
}

void arena_prefer_huge_pages_for_bulk(const struct arena *arena, size_t size)
{
	if (size > ARENA_HUGE_PAGE)
		(void)madvise(arena->base + ARENA_HUGE_PAGE, size - ARENA_HUGE_PAGE, MADV_HUGEPAGE);
}

void arena_avoid_huge_pages(const struct arena *arena)
{
	(void)madvise(arena->base, arena->size + arena->padding, MADV_NOHUGEPAGE);
}

void arena_unmap(struct arena *arena)
{
	if (arena->base)
		munmap(arena->base, arena->size + arena->padding);
	*arena = (struct arena){0};
}

static void flip_pages(struct pool *pool, uint32_t first, uint32_t count)
{
	while (count) {
		uint32_t shift = first % 64, bits = min32(count, 64 - shift);
		pool->free_pages[first / 64] ^= (~0ULL >> (64 - bits)) << shift;
		first += bits;
		count -= bits;
	}
}

int pool_init(struct pool *pool, uint8_t *base, size_t size)
{
	uint32_t pages = (uint32_t)(size / ARENA_PAGE);
	*pool = (struct pool){.base = base, .words = (pages + 63) / 64, .free_count = pages};
	list_init(&pool->waiters);
	pool->free_pages = calloc(max32(pool->words, 1), sizeof *pool->free_pages);
	if (!pool->free_pages)
		return ENOMEM;
	flip_pages(pool, 0, pages);
	return 0;
}

void pool_destroy(struct pool *pool)
{
	free(pool->free_pages);
	pool->free_pages = NULL;
}

/* The first run of `count` free pages. */
static uint32_t find_run(const struct pool *pool, uint32_t count)
{
	uint32_t start = 0, length = 0;
	for (uint32_t word = pool->first_free_word; word < pool->words; word++) {
		uint64_t bits = pool->free_pages[word];
		for (uint32_t at = 0; at < 64;) {
			uint64_t rest = bits >> at;
			if (!(rest & 1)) {
				length = 0;
				at = rest ? at + (uint32_t)__builtin_ctzll(rest) : 64;
				continue;
			}
			uint32_t free_here = ~rest ? (uint32_t)__builtin_ctzll(~rest) : 64;
			if (!length)
				start = word * 64 + at;
			length += free_here;
			if (length >= count)
				return start;
			at += free_here;
		}
	}
	return NO_RUN;
}

static uint32_t pages_of(const struct buffer *buffer)
{
	return (buffer->size - 1) / ARENA_PAGE + 1;
}

__attribute__((noinline)) static bool take_run(struct pool *pool, struct buffer *buffer)
{
	if (pages_of(buffer) > pool->free_count)
		return false;
	while (pool->first_free_word < pool->words && !pool->free_pages[pool->first_free_word])
		pool->first_free_word++;
	uint32_t first = find_run(pool, pages_of(buffer));
	if (first == NO_RUN)
		return false;
	flip_pages(pool, first, pages_of(buffer));
	pool->free_count -= pages_of(buffer);
	buffer->data = pool->base + (size_t)first * ARENA_PAGE;
	return true;
}

/* One page, the commonest claim, needs no search for a run. */
static inline bool take(struct pool *pool, struct buffer *buffer)
{
	uint32_t word = pool->first_free_word;
	if (buffer->size > ARENA_PAGE || word == pool->words || !pool->free_pages[word])
		return take_run(pool, buffer);
	uint64_t bits = pool->free_pages[word];
	pool->free_pages[word] = bits & (bits - 1);
	pool->free_count--;
	buffer->data = pool->base + ((size_t)word * 64 + (size_t)__builtin_ctzll(bits)) * ARENA_PAGE;
	return true;
}

bool pool_take(struct pool *pool, struct buffer *buffer, uint32_t size)
{
	buffer->size = size;
	return take(pool, buffer);
}

bool pool_claim(struct pool *pool, struct buffer *buffer, uint32_t size)
{
	INVARIANT(!list_is_linked(&buffer->waiting));
	buffer->data = NULL;
	buffer->size = size;
	if (likely(!pool_has_waiters(pool) && take(pool, buffer)))
		return true;
	pool->waits++;
	list_append(&pool->waiters, &buffer->waiting);
	return false;
}

__attribute__((noinline)) static void grant_waiters(struct pool *pool)
{
	if (pool->granting)
		return; /* the loop below, further up the stack, will see the freed pages */
	pool->granting = true;
	for (struct buffer *next;
	     (next = list_first(&pool->waiters, struct buffer, waiting)) && take(pool, next);) {
		list_remove(&next->waiting);
		next->granted(next);
	}
	pool->granting = false;
}

void pool_release(struct pool *pool, struct buffer *buffer)
{
	if (buffer->data) {
		uint32_t first = (uint32_t)((size_t)(buffer->data - pool->base) / ARENA_PAGE);
		INVARIANT(first / 64 < pool->words && !(pool->free_pages[first / 64] >> first % 64 & 1));
		if (buffer->size <= ARENA_PAGE) {
			pool->free_pages[first / 64] |= 1ULL << first % 64;
			pool->free_count++;
		} else {
			flip_pages(pool, first, pages_of(buffer));
			pool->free_count += pages_of(buffer);
		}
		pool->first_free_word = min32(pool->first_free_word, first / 64);
		buffer->data = NULL;
	} else {
		list_remove(&buffer->waiting);
	}
	if (unlikely(pool_has_waiters(pool)))
		grant_waiters(pool);
}
