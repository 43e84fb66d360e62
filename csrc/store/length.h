/*
 * Keeps the blocks that a file or device loses by shrinking from coming back as zeroes.
 *
 * A write past a file's end makes it long again, so the length is checked before each write. Truncation can
 * still come between the two, so it is also checked after every request. A loss is kept until the store is
 * closed. Each channel has a guard of its own, which runs on its reactor, and a loss that one finds holds for
 * all.
 */
#pragma once

#include "base/cache_line.h"
#include "store/file.h"
#include "store/marker.h"

/* What the other guards must know of one channel's writes. They read it only for a flush or after a loss. */
struct write_bounds {
	alignas(CACHE_LINE) _Atomic uint64_t in_progress; /* how long they can make the file */
	_Atomic uint64_t unflushed; /* the end of those that the next flush must cover */
};

/* What the guards of one file share. */
struct length_record {
	_Atomic uint64_t cut; /* no request may end beyond this; NOT_CUT until the store has shrunk */
	uint32_t channels;
	struct write_bounds writes[];
};

#define NOT_CUT UINT64_MAX

struct length_guard {
	int fd;
	bool is_device;
	uint32_t block_size;
	uint64_t size; /* what the store should have */
	struct marker marker;
	struct length_record *record;
	struct write_bounds *bounds; /* this channel's */
	uint32_t writes;             /* in progress */
	uint64_t flushing_end;       /* of the writes that the flush in progress must cover */
};

/* NULL if memory is short. Release it with free. */
struct length_record *length_record_create(uint32_t channels);
void length_guard_init(struct length_guard *guard, int fd, const struct file_traits *traits,
		       struct length_record *record, uint32_t channel);
void length_guard_grow(struct length_guard *guard, uint64_t size);
/* Replaces the marker, unless the new one is empty. Without a marker, each check is a system call. */
void length_guard_mark(struct length_guard *guard, struct marker marker);
/* Asks the kernel for the length, and records any loss. */
struct store_length length_guard_measure(struct length_guard *guard);

/* False if the request must fail. Otherwise length_guard_settle must follow. */
bool length_guard_admit(struct length_guard *guard, const struct block_request *block);
/* Returns the outcome of a request that the kernel ended with `error`. */
int length_guard_settle(struct length_guard *guard, struct block_request *block, int error);
