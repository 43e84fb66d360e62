/*
 * Whether the LUN has a write cache, and so whether a flush needs a command. Like Linux's sd, a volume
 * sends no flush and no FUA to a LUN that says it has none. A LUN that says nothing gets flushes until it
 * refuses one.
 */
#include "volume/internal.h"

void cache_configure(struct volume *volume, enum iserd_write_cache before)
{
	enum iserd_write_cache now = volume->args.write_cache;
	volume->cache.exists |= now == ISERD_CACHE_ON;
	volume->cache.times_turned_off += now == ISERD_CACHE_OFF && before != ISERD_CACHE_OFF;
}

bool cache_needs_flush(const struct volume *volume)
{
	bool has_written = volume_has_unflushed_writes(volume);
	/* Another queue may have learned of a cache sooner than this one. */
	if (has_written && volume->member)
		return true;
	return cache_may_hold_writes(volume) &&
	       (has_written || !(volume->args.read_only || volume->args.fenced));
}

void cache_flushed(const struct piece *piece)
{
	struct cache *cache = &piece->request->volume->cache;
	cache->exists = true;
	cache->flushed_after_turning_off = piece->times_turned_off;
}

bool cache_accept_refusal(const struct piece *piece)
{
	struct volume *volume = piece->request->volume;
	struct cache *cache = &volume->cache;
	bool is_off = volume->args.write_cache == ISERD_CACHE_OFF;
	if (cache->exists && !is_off)
		return false;
	cache->flushed_after_turning_off = piece->times_turned_off;
	if (!is_off && !cache->lacks_flush) {
		cache->lacks_flush = true;
		log_info("export %s: its LUN reports no cache and refuses to flush, so it is taken to have "
			 "none",
			 volume->name);
	}
	return true;
}
