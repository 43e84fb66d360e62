/*
 * A deferred error says that the target has lost a write that it had acknowledged, and need not say which.
 * With a journal the unflushed writes go out again. Otherwise the next flush fails, as fsync does on Linux.
 */
#include <errno.h>
#include <string.h>

#include "volume/internal.h"

/* So many replays that no flush confirms show a store that will not take the writes. */
#define MOST_REPLAYS 3

static void lose_write(struct volume *volume)
{
	struct deferred_errors *errors = &volume->deferred;
	bool has_copies = !list_is_empty(&volume->journal.list);
	if (has_copies && ++errors->replays > MOST_REPLAYS) {
		errors->replays = MOST_REPLAYS;
		volume->journal.failed = true;
		volume_complain(volume,
				"the target keeps losing writes that it has acknowledged; flushes fail");
		return;
	}
	errors->count += !has_copies;
	if (!has_copies)
		volume->lost_write_changed(volume);
	volume_complain(volume, "the target has lost a write that it had acknowledged (a deferred error); %s",
			has_copies ? "sending the unflushed writes again" : "the next flush fails");
	/* This also has each write go again that is waiting for a flush of its own. */
	volume_suspect_restart(volume);
}

void deferred_flush_failed(struct volume_request *flush)
{
	struct volume *volume = flush->volume;
	/* After the journal's own flush, its records stay and each waiting write learns the error itself. */
	if (!flush->internal || flush == &volume->journal.flush)
		return;
	volume->deferred.count++;
	volume->lost_write_changed(volume);
}

static bool is_at(const struct lun_place *place, uint64_t path, const uint8_t lun[8])
{
	return place->path == path && memcmp(place->lun, lun, sizeof place->lun) == 0;
}

/* Returns whether the LUN is some volume's. */
static bool tell_volumes(struct peer *peer, const struct lun_place *place)
{
	bool told = false;
	list_for_each(volume, &peer->volume_list, struct volume, in_peer) {
		bool concerned = false;
		for (uint32_t index = 0; index < ISERD_ROUTES; index++)
			concerned |= is_at(place, volume->routes[index].path, volume->routes[index].lun);
		if (concerned)
			lose_write(volume);
		told |= concerned;
	}
	return told;
}

static uint32_t find_unclaimed(const struct peer *peer, uint64_t path, const uint8_t lun[8])
{
	uint32_t index = 0;
	while (index < peer->unclaimed_count && !is_at(&peer->unclaimed[index], path, lun))
		index++;
	return index;
}

void peer_deferred_error(struct peer *peer, uint64_t path, const uint8_t lun[8])
{
	struct lun_place place = {.path = path};
	memcpy(place.lun, lun, sizeof place.lun);
	if (tell_volumes(peer, &place) || find_unclaimed(peer, path, lun) < peer->unclaimed_count)
		return;
	if (peer->unclaimed_count < PEER_UNCLAIMED)
		peer->unclaimed[peer->unclaimed_count++] = place;
	else
		peer->unclaimed_overflow = true;
}

void deferred_claim(const struct route *route)
{
	struct peer *peer = route->volume->peer;
	uint32_t index = find_unclaimed(peer, route->path, route->lun);
	if (index < peer->unclaimed_count)
		peer->unclaimed[index] = peer->unclaimed[--peer->unclaimed_count];
	else if (!peer->unclaimed_overflow)
		return;
	lose_write(route->volume);
}

void deferred_report(struct volume_request *flush)
{
	struct deferred_errors *errors = &flush->volume->deferred;
	if (flush->errors_reported == errors->count)
		return;
	errors->reported = errors->count;
	flush->block.error = EIO;
	flush->volume->lost_write_changed(flush->volume);
}
