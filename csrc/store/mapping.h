/*
 * A tmpfs file mapped into memory, where a copy takes a third of the time of pread or pwrite.
 *
 * Touching a hole through a mapping fills it, even to read. So only pages that are known to exist are
 * copied this way, and the caller makes a system call for the rest. A zeroed struct maps nothing.
 */
#pragma once

#include "base/arena.h"
#include "store/file.h"

struct mapping {
	struct arena file;
	uint64_t limit; /* on the size of `file` */
	/* One bit for each page. A file's channels share it, so that a hole made by one is known to all. */
	_Atomic uint8_t *known;
	struct arena own_bitmap; /* the first channel's is `known` */
};

/*
 * On the thread that will copy. `first` is NULL, or the mapping of the file's first channel, which outlives
 * this one. If the file cannot be mapped, every copy is declined.
 */
void mapping_open(struct mapping *mapping, const struct mapping *first, int fd,
		  const struct file_traits *traits);
void mapping_close(struct mapping *mapping);
void mapping_grow(struct mapping *mapping, uint64_t size);

/* Does a read or a write, or declines it: also part-way, if the file was truncated or its tmpfs is full. */
bool mapping_copy(struct mapping *mapping, const struct block_request *block);
/* Notes the pages that a finished read or write has shown to exist. */
void mapping_learn(struct mapping *mapping, const struct block_request *block);
/* Notes that a range may now be a hole. */
void mapping_forget(struct mapping *mapping, uint64_t offset, uint64_t length);
