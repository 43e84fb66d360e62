#include "store/rbd_extents.h"

#include "ceph/client.h"
#include "store/store.h"

#define GRANULE (4 * KIB)
/* Each object in the range costs a request to an OSD. These are 64 of the usual size. */
#define GRANULES 65536

/* librbd reports a striped image object by object, so its extents come in no order. */
struct allocation {
	uint64_t start, end;
	uint8_t has_data[GRANULES / 8];
};

static int mark(uint64_t offset, size_t length, int exists, void *context)
{
	struct allocation *map = context;
	uint64_t end = min64(offset + length, map->end);
	for (offset = align_down(max64(offset, map->start), GRANULE); exists && offset < end;
	     offset += GRANULE) {
		uint64_t index = (offset - map->start) / GRANULE;
		map->has_data[index / 8] |= (uint8_t)(1U << index % 8);
	}
	return 0;
}

static bool has_data(const struct allocation *map, uint64_t offset)
{
	uint64_t index = (offset - map->start) / GRANULE;
	return map->has_data[index / 8] >> index % 8 & 1;
}

int rbd_find_extents(struct ceph_client *client, struct block_request *block)
{
	struct allocation map = {.start = align_down(block->offset, GRANULE)};
	map.end = min64(block->offset + block->length, map.start + GRANULES * GRANULE);
	/* With a clone's parent, and from the objects themselves instead of the object map. */
	int result = ceph.rbd_diff_iterate2(client->image, NULL, map.start, map.end - map.start, true, false,
					    mark, &map);
	if (result < 0)
		return -result;
	uint32_t count = 0;
	for (uint64_t from = block->offset, to; from < map.end; from = to) {
		bool is_hole = !has_data(&map, from);
		for (to = from; to < map.end && has_data(&map, to) != is_hole;)
			to = min64(align_down(to, GRANULE) + GRANULE, map.end);
		if (!store_add_extent(block, &count, to - from, is_hole))
			break;
	}
	block->extents = count;
	return 0;
}
