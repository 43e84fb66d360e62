#include "store/mapping.h"

#include <sys/mman.h>

#include "base/bytes.h"
#include "store/guarded_copy.h"

/* Leaves the address space to others, however large the sparse files are. */
#define LARGEST_MAPPING (MIB * MIB)

void mapping_open(struct mapping *mapping, const struct mapping *first, int fd,
		  const struct file_traits *traits)
{
	/* The bitmap is sized for the largest file, so it never moves. Only used pages are resident. */
	if (!first)
		(void)arena_map(&mapping->own_bitmap, LARGEST_MAPPING / ARENA_PAGE / 8);
	mapping->known = first ? first->known : (_Atomic uint8_t *)mapping->own_bitmap.base;
	if (!mapping->known || !guarded_copy_prepare())
		return;
	mapping->limit = align_down(LARGEST_MAPPING / (1 + traits->more_channels), ARENA_PAGE);
	uint64_t size = min64(traits->size, mapping->limit);
	void *base = mmap(NULL, size, PROT_READ | (traits->writable ? PROT_WRITE : 0), MAP_SHARED, fd, 0);
	if (base == MAP_FAILED)
		return;
	(void)madvise(base, size, MADV_DONTDUMP);
	(void)madvise(base, size, MADV_DONTFORK);
	mapping->file = (struct arena){.base = base, .size = size};
}

void mapping_close(struct mapping *mapping)
{
	arena_unmap(&mapping->file);
	arena_unmap(&mapping->own_bitmap);
}

void mapping_grow(struct mapping *mapping, uint64_t size)
{
	if (!mapping->file.base)
		return;
	size = min64(size, mapping->limit);
	void *base = mremap(mapping->file.base, mapping->file.size, size, MREMAP_MAYMOVE);
	if (base != MAP_FAILED)
		mapping->file = (struct arena){.base = base, .size = size};
}

static bool is_known(const struct mapping *mapping, uint64_t offset, uint64_t length)
{
	for (uint64_t page = offset / ARENA_PAGE; page * ARENA_PAGE < offset + length; page++)
		if (!(atomic_load_explicit(&mapping->known[page / 8], memory_order_relaxed) >> page % 8 & 1))
			return false;
	return true;
}

bool mapping_copy(struct mapping *mapping, const struct block_request *block)
{
	if (!range_fits(block->offset, block->length, mapping->file.size) ||
	    !is_known(mapping, block->offset, block->length))
		return false;
	uint8_t *mapped = mapping->file.base + block->offset;
	if (likely(block->op == BLOCK_READ
			   ? guarded_copy(&mapping->file, block->data, mapped, block->length)
			   : guarded_copy(&mapping->file, mapped, block->data, block->length)))
		return true;
	mapping_forget(mapping, block->offset, block->length);
	return false;
}

void mapping_learn(struct mapping *mapping, const struct block_request *block)
{
	uint64_t end = min64(block->offset + block->length, mapping->file.size);
	for (uint64_t at = block->offset, next; at < end; at = next) {
		uint64_t page = at / ARENA_PAGE;
		next = min64((page + 1) * ARENA_PAGE, end);
		if (block->op == BLOCK_WRITE ||
		    !bytes_are_zero(block->data + (at - block->offset), next - at))
			atomic_fetch_or(&mapping->known[page / 8], (uint8_t)(1U << page % 8));
	}
}

void mapping_forget(struct mapping *mapping, uint64_t offset, uint64_t length)
{
	/* Clearing whole bytes only costs a neighbouring page a system call. Bytes that are 0 are not
	 * written, which keeps the bitmap sparse. */
	const uint64_t span = 8 * (uint64_t)ARENA_PAGE;
	uint64_t end = mapping->known ? min64(offset + length, LARGEST_MAPPING) : 0;
	for (uint64_t byte = offset / span; byte * span < end; byte++)
		if (mapping->known[byte])
			atomic_store_explicit(&mapping->known[byte], 0, memory_order_relaxed);
}
