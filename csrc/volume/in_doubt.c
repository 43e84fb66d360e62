/*
 * Closing a link does not stop a write that is already on its way. Its blocks take no other write until
 * the control plane has proof that it cannot land, or else until the quarantine is over.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "volume/internal.h"

static void remove_write(struct peer *peer, uint32_t index)
{
	struct volume *volume = peer->in_doubt[index].volume;
	INVARIANT(!volume || volume->in_doubt_count > 0);
	if (volume)
		volume->in_doubt_count--;
	peer->in_doubt[index] = peer->in_doubt[--peer->in_doubt_count];
}

static void remove_expired(struct peer *peer)
{
	for (uint32_t index = peer->in_doubt_count; index--;)
		if (peer->in_doubt[index].expiry <= peer->reactor->now)
			remove_write(peer, index);
}

/* The table grows, so that no volume's writes take the room of another's. Only a lost link gets here. */
static bool make_room(struct peer *peer)
{
	if (peer->in_doubt_count < peer->in_doubt_room)
		return true;
	uint32_t room = peer->in_doubt_room + VOLUME_IN_DOUBT;
	struct in_doubt_write *larger = realloc(peer->in_doubt, room * sizeof *larger);
	if (!larger)
		return false;
	peer->in_doubt = larger;
	peer->in_doubt_room = room;
	return true;
}

void in_doubt_add(const struct piece *piece)
{
	const struct block_command *command = &piece->command;
	struct volume *volume = piece->request->volume;
	struct peer *peer = piece->request->queue->peer;
	uint64_t now = peer->reactor->now, expiry = now + min64(volume->args.quarantine, FOREVER - now);
	remove_expired(peer);
	if (volume->in_doubt_count == VOLUME_IN_DOUBT || !make_room(peer)) {
		volume->all_in_doubt_until = max64(volume->all_in_doubt_until, expiry);
		shared_doubts_add(volume, NULL, expiry);
		return;
	}
	shared_doubts_add(volume, command, expiry);
	volume->in_doubt_count++;
	peer->in_doubt[peer->in_doubt_count++] =
		(struct in_doubt_write){.volume = volume,
					.origin = {command->link, volume->id},
					.range = {command->offset, command->offset + command->length},
					.expiry = expiry,
					.replayed = piece->request->origin == FROM_REPLAY};
}

int volume_inherit_in_doubt(struct volume *volume, const void *ranges, uint32_t count)
{
	struct iserd_range *copy = count ? calloc(count, sizeof *copy) : NULL;
	if (count && !copy)
		return ENOMEM;
	if (count)
		memcpy(copy, ranges, count * sizeof *copy);
	free(volume->inherited);
	volume->inherited = copy;
	volume->inherited_count = count;
	volume_kick(volume);
	return 0;
}

uint64_t in_doubt_expiry(const struct volume_request *request)
{
	const struct volume *volume = request->volume;
	struct peer *peer = request->queue->peer;
	uint64_t expiry = volume->all_in_doubt_until;
	if (unlikely(volume->member))
		expiry = max64(expiry, shared_doubts_expiry(request));
	if (likely(!(volume->in_doubt_count | volume->inherited_count)))
		return expiry;
	for (uint32_t index = 0; index < volume->inherited_count; index++)
		if (request_overlaps(request, volume->inherited[index].start, volume->inherited[index].end))
			return FOREVER;
	remove_expired(peer);
	for (uint32_t index = 0; index < peer->in_doubt_count; index++) {
		const struct in_doubt_write *write = &peer->in_doubt[index];
		/* A client's in-doubt write is newer than the whole journal, so it may land on a replay. */
		if (write->volume == volume && (write->replayed || request->origin != FROM_REPLAY) &&
		    request_overlaps(request, write->range.start, write->range.end))
			expiry = max64(expiry, write->expiry);
	}
	return expiry;
}

void in_doubt_release(struct volume *volume)
{
	struct peer *peer = volume->queue.peer;
	for (uint32_t index = 0; index < peer->in_doubt_count; index++)
		if (peer->in_doubt[index].volume == volume)
			peer->in_doubt[index].volume = NULL;
	peer->unlisted_until = max64(peer->unlisted_until, volume->all_in_doubt_until);
	free(volume->inherited);
}

static bool is_by(const struct in_doubt_write *write, const struct iserd_write_origin *origin)
{
	return write->origin.link == origin->link && write->origin.volume == origin->volume;
}

/* NULL if it has closed. */
static const struct volume *find_volume(const struct peer *peer, uint64_t id)
{
	list_for_each(queue, &peer->shares, struct volume_queue, share.node)
		if (queue->volume->id == id)
			return queue->volume;
	return NULL;
}

void peer_fenced(struct peer *peer, const struct iserd_write_origin *origin)
{
	for (uint32_t index = peer->in_doubt_count; index--;) {
		if (!is_by(&peer->in_doubt[index], origin))
			continue;
		if (peer->in_doubt[index].volume)
			volume_kick(peer->in_doubt[index].volume);
		remove_write(peer, index);
	}
	const struct volume *volume = find_volume(peer, origin->volume);
	if (volume && volume->member)
		shared_doubts_fenced(volume, origin->link);
}

static bool has_write_in_flight(const struct share *share, uint64_t link)
{
	const struct piece *pieces = share_pieces(share);
	for (const struct piece *piece = pieces; piece < pieces + share->pieces_used; piece++)
		if (piece->command.link == link && block_op_modifies(piece->command.op))
			return true;
	return false;
}

void peer_list_in_doubt(struct peer *peer, const struct iserd_write_origin *origin,
			struct iserd_in_doubt *list)
{
	uint64_t now = peer->reactor->now, expiry = now;
	const struct volume *volume = find_volume(peer, origin->volume);
	uint64_t unlisted_until = volume ? volume->all_in_doubt_until : peer->unlisted_until;
	*list = (struct iserd_in_doubt){.in_flight = volume &&
						     has_write_in_flight(&volume->queue.share, origin->link)};
	remove_expired(peer);
	for (uint32_t index = 0; index < peer->in_doubt_count; index++) {
		if (!is_by(&peer->in_doubt[index], origin))
			continue;
		INVARIANT(list->count < ARRAY_SIZE(list->ranges));
		expiry = max64(expiry, peer->in_doubt[index].expiry);
		list->ranges[list->count++] = peer->in_doubt[index].range;
	}
	if (unlisted_until > now) {
		expiry = max64(expiry, unlisted_until);
		list->ranges[0] = (struct iserd_range){0, UINT64_MAX};
		list->count = 1;
	}
	list->quarantine_left = expiry - now;
}
