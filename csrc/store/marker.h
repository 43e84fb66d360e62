/*
 * Tells, without a system call, whether a file has ever been truncated to below its last page.
 *
 * The marker is a random number in a private copy of that page. Truncation makes Linux discard such copies,
 * while writes, punched holes and reclaim leave them alone. So it stays gone if the file grows back.
 */
#pragma once

#include "store/guarded_copy.h"

/* A zeroed struct is no marker. */
struct marker {
	struct arena page;
	uint64_t offset; /* of the page in the file; 0 with no marker */
	uint64_t number;
};

/* Where the marker of a file of `size` bytes goes. */
uint64_t marker_offset(uint64_t size);

/*
 * Reads the page, so it may wait for a device. Gives no marker if that fails. With `in_memory`, nothing else
 * may write to the page meanwhile.
 */
struct marker marker_place(int fd, uint64_t offset, bool in_memory);
void marker_remove(struct marker *marker);

/* On a thread that has called guarded_copy_prepare. */
static inline bool marker_holds(const struct marker *marker)
{
	uint64_t found = 0;
	return guarded_copy(&marker->page, &found, marker->page.base, sizeof found) &&
	       found == marker->number;
}
