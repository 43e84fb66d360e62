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

/* A link ID of 0 stands for any link. Returns whether the LUN is some volume's. */
static bool tell_volumes(struct peer *peer, uint64_t link_id, const uint8_t lun[8])
{
	bool told = false;
	list_for_each(volume, &peer->volume_list, struct volume, in_peer) {
		bool concerned = false;
		for (const struct route *route = volume->routes; route < volume->routes + ISERD_ROUTES;
		     route++)
			concerned |= route->link_id && (!link_id || route->link_id == link_id) &&
				     memcmp(route->lun, lun, sizeof route->lun) == 0;
		if (concerned)
			lose_write(volume);
		told |= concerned;
	}
	return told;
}

static uint32_t find_unclaimed(const struct peer *peer, const uint8_t lun[8])
{
	uint32_t index = 0;
	while (index < peer->unclaimed_count && memcmp(peer->unclaimed[index], lun, 8) != 0)
		index++;
	return index;
}

void peer_deferred_error(struct peer *peer, uint64_t link_id, const uint8_t lun[8])
{
	/* The first commands of a new link are probes, which come before it is anybody's route. */
	if (tell_volumes(peer, link_id, lun) || tell_volumes(peer, 0, lun))
		return;
	if (find_unclaimed(peer, lun) == peer->unclaimed_count && peer->unclaimed_count < PEER_UNCLAIMED)
		memcpy(peer->unclaimed[peer->unclaimed_count++], lun, 8);
}

void deferred_claim(struct volume *volume, const uint8_t lun[8])
{
	struct peer *peer = volume->peer;
	uint32_t index = find_unclaimed(peer, lun);
	if (index == peer->unclaimed_count)
		return;
	memmove(peer->unclaimed[index], peer->unclaimed[--peer->unclaimed_count], 8);
	lose_write(volume);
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
