#include "store/length.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "base/bytes.h"

static bool has_shrunk(const struct length_guard *guard)
{
	return guard->record->cut != NOT_CUT;
}

struct length_record *length_record_create(uint32_t channels)
{
	struct length_record *record =
		calloc_cache_lines(sizeof *record + channels * sizeof record->writes[0]);
	if (!record)
		return NULL;
	atomic_init(&record->cut, NOT_CUT);
	record->channels = channels;
	return record;
}

void length_guard_init(struct length_guard *guard, int fd, const struct file_traits *traits,
		       struct length_record *record, uint32_t channel)
{
	INVARIANT(channel < record->channels);
	*guard = (struct length_guard){.fd = fd,
				       .is_device = traits->sector_size != 0,
				       .block_size = traits->block_size,
				       .size = traits->size,
				       .record = record,
				       .bounds = &record->writes[channel]};
}

void length_guard_grow(struct length_guard *guard, uint64_t size)
{
	guard->size = size;
}

/* The kernel's cached length, so that this never waits for a server. On failure, `expected`. */
static uint64_t ask_kernel(const struct length_guard *guard, uint64_t expected)
{
	if (guard->is_device) {
		/* A device that is unplugged or disconnected has no length, and may come back intact. */
		uint64_t bytes = 0;
		return ioctl(guard->fd, BLKGETSIZE64, &bytes) == 0 && bytes ? bytes : expected;
	}
	struct statx status;
	bool known = statx(guard->fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_SIZE, &status) == 0 &&
		     (status.stx_mask & STATX_SIZE);
	return known ? status.stx_size : expected;
}

/* A channel records any loss that its write has hidden before it withdraws that write's bound. */
static bool may_be_extended(const struct length_guard *guard, uint64_t found)
{
	const struct length_record *record = guard->record;
	for (uint32_t i = 0; i < record->channels; i++)
		if (found <= record->writes[i].in_progress)
			return !guard->is_device;
	return false;
}

static void record_cut(struct length_record *record, uint64_t cut)
{
	uint64_t known = record->cut;
	while (cut < known && !atomic_compare_exchange_weak(&record->cut, &known, cut))
		;
}

struct store_length length_guard_measure(struct length_guard *guard)
{
	uint64_t cut = guard->record->cut, intact = min64(guard->size, cut);
	/* The marker is checked first, so that the length is read after any truncation that it shows. */
	bool truncated = cut == NOT_CUT && guard->marker.page.base && !marker_holds(&guard->marker);
	uint64_t found = ask_kernel(guard, intact);
	if (truncated || found < intact) {
		/* If the file has or may have grown back, it is unknown where it was cut. */
		bool grew_back = found >= intact || may_be_extended(guard, found);
		record_cut(guard->record, grew_back ? 0 : align_down(found, guard->block_size));
	}
	if (has_shrunk(guard))
		marker_remove(&guard->marker);
	return (struct store_length){.found = found, .intact = min64(guard->size, guard->record->cut)};
}

void length_guard_mark(struct length_guard *guard, struct marker marker)
{
	length_guard_measure(guard);
	if (has_shrunk(guard)) {
		marker_remove(&marker);
	} else if (marker.page.base) {
		marker_remove(&guard->marker);
		guard->marker = marker;
	}
}

/* Whether the store still has everything before `end`. */
__attribute__((always_inline)) static inline bool reaches(struct length_guard *guard,
							  const struct block_request *block, uint64_t end)
{
	/* Past its end a device fails reads and writes by itself, but cuts other requests short. */
	bool is_known = guard->is_device ? block->op == BLOCK_READ || block->op == BLOCK_WRITE
					 : end <= guard->marker.offset && marker_holds(&guard->marker);
	if (unlikely(!is_known))
		length_guard_measure(guard);
	return end <= guard->record->cut;
}

/* Only the channel's own thread raises a bound, so this needs no locked instruction. */
static inline void raise_bound(_Atomic uint64_t *bound, uint64_t end)
{
	if (end > atomic_load_explicit(bound, memory_order_relaxed))
		atomic_store_explicit(bound, end, memory_order_release);
}

static uint64_t take_unflushed_end(struct length_record *record)
{
	uint64_t end = 0;
	for (uint32_t i = 0; i < record->channels; i++)
		end = max64(end, atomic_exchange(&record->writes[i].unflushed, 0));
	return end;
}

bool length_guard_admit(struct length_guard *guard, const struct block_request *block)
{
	if (block_op_modifies(block->op)) {
		uint64_t end = block->offset + block->length;
		if (unlikely(!reaches(guard, block, end)))
			return false;
		guard->writes++;
		raise_bound(&guard->bounds->in_progress, end);
	} else if (unlikely(block->op == BLOCK_FLUSH)) {
		guard->flushing_end = take_unflushed_end(guard->record);
	}
	return true;
}

static bool has_blank_block(const struct length_guard *guard, const struct block_request *block)
{
	for (uint64_t at = 0; at < block->length; at += guard->block_size)
		if (bytes_are_zero(block->data + at, guard->block_size))
			return true;
	return false;
}

/* Whoever copies the disk must read the lost blocks and fail, not skip them as holes. */
static void hide_holes(struct block_request *block)
{
	struct block_extent *extents = (struct block_extent *)(void *)block->data;
	for (uint32_t i = 0; i < block->extents; i++)
		extents[i].hole = extents[i].zero = false;
}

int length_guard_settle(struct length_guard *guard, struct block_request *block, int error)
{
	if (unlikely(error))
		length_guard_measure(guard);
	uint64_t end = block->op == BLOCK_FLUSH ? guard->flushing_end : block->offset + block->length;
	bool is_lost = end && !reaches(guard, block, end);
	if (block_op_modifies(block->op)) {
		INVARIANT(guard->writes > 0);
		if (--guard->writes == 0)
			atomic_store_explicit(&guard->bounds->in_progress, 0, memory_order_release);
		if (likely(!error && !is_lost))
			raise_bound(&guard->bounds->unflushed, end);
	}
	if (likely(!has_shrunk(guard)))
		return error;
	if (block->op == BLOCK_STATUS) {
		hide_holes(block);
		return error;
	}
	/* Someone may have cut it shorter and extended it part of the way, so any zeroes may be a loss. */
	if (is_lost || (block->op == BLOCK_READ && !error && has_blank_block(guard, block)))
		return EIO;
	return error;
}
