/* Keeps what different threads write out of each other's cache lines. */
#pragma once

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"

/* x86 fetches its lines of 64 bytes in pairs, and some ARM cores have lines of this size. */
#define CACHE_LINE 128

/* Like calloc, for a type that is aligned to CACHE_LINE. */
static inline void *calloc_cache_lines(size_t size)
{
	size = align_up(size, CACHE_LINE);
	void *memory = aligned_alloc(CACHE_LINE, size);
	return memory ? memset(memory, 0, size) : NULL;
}
