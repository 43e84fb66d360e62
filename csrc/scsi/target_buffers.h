/* The memory through which a target session's data passes. An SRP host's channels share theirs. */
#pragma once

#include "base/arena.h"

struct target_buffers {
	struct pool pool;
	struct arena arena;
	uint64_t claimed; /* bytes, with the claims that wait */
	uint64_t overdue; /* of those, the ones that a store has kept for too long */
};

/* `buffers` is zeroed. Returns 0 or an errno value, and target_buffers_destroy follows either. */
static inline int target_buffers_init(struct target_buffers *buffers, size_t size)
{
	int error = arena_map(&buffers->arena, size);
	if (error)
		return error;
	arena_prefer_huge_pages_for_bulk(&buffers->arena, size);
	return pool_init(&buffers->pool, buffers->arena.base, size);
}

static inline void target_buffers_destroy(struct target_buffers *buffers)
{
	INVARIANT(!buffers->claimed && !buffers->overdue);
	pool_destroy(&buffers->pool);
	arena_unmap(&buffers->arena);
}
