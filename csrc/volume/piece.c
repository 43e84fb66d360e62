/* Cutting a request into SCSI commands, and carrying each one out. */
#include <string.h>

#include "base/bytes.h"
#include "volume/internal.h"

#define FUA_BIT 0x08
#define UNMAP_BIT 0x08
#define GET_LBA_STATUS 0x12
#define UNMAP_LIST_SIZE 24
#define LBA_STATUS_SIZE 4088

static void set_transfer(struct scsi_command *command, enum scsi_direction direction, uint8_t *data,
			 uint64_t length, enum iserd_io_kind kind)
{
	memset(command->cdb, 0, sizeof command->cdb);
	command->direction = direction;
	command->data = data;
	command->length = (uint32_t)length;
	command->kind = kind;
}

static inline void make_read_write(struct piece *piece, bool writes, uint8_t *data)
{
	const struct volume_request *request = piece->request;
	const struct volume *volume = request->volume;
	uint64_t length = piece->partial ? volume->args.block_size : piece->length;
	uint64_t lba = piece->start >> volume->block_shift, blocks = length >> volume->block_shift;
	uint8_t *cdb = piece->command.cdb;
	set_transfer(&piece->command, writes ? SCSI_DATA_OUT : SCSI_DATA_IN, data, length,
		     writes ? ISERD_IO_WRITE : ISERD_IO_READ);
	/* As in Linux, a disk gets one form for all its blocks, since it may lack the other. */
	if ((max64(volume->args.size, piece->start + piece->length) - 1) >> volume->block_shift <=
	    UINT32_MAX) {
		cdb[0] = writes ? SCSI_WRITE_10 : SCSI_READ_10;
		put_be32(cdb + 2, (uint32_t)lba);
		put_be16(cdb + 7, (uint16_t)blocks);
	} else {
		cdb[0] = writes ? SCSI_WRITE_16 : SCSI_READ_16;
		put_be64(cdb + 2, lba);
		put_be32(cdb + 10, (uint32_t)blocks);
	}
	if (writes && (request->block.flags & BLOCK_FUA) && !request->flush_after &&
	    volume->args.write_cache != ISERD_CACHE_OFF)
		cdb[1] = FUA_BIT;
}

static void make_write_same(struct piece *piece, bool unmaps)
{
	const struct volume *volume = piece->request->volume;
	uint8_t *cdb = piece->command.cdb;
	set_transfer(&piece->command, SCSI_DATA_OUT, volume->peer->zeroes, volume->args.block_size,
		     ISERD_IO_OTHER);
	cdb[0] = SCSI_WRITE_SAME_16;
	if (unmaps)
		cdb[1] = UNMAP_BIT;
	put_be64(cdb + 2, piece->start >> volume->block_shift);
	put_be32(cdb + 10, (uint32_t)(piece->length >> volume->block_shift));
}

static void make_unmap(struct piece *piece)
{
	uint32_t shift = piece->request->volume->block_shift;
	uint8_t *list = memset(piece->scratch.data, 0, UNMAP_LIST_SIZE);
	put_be16(list, UNMAP_LIST_SIZE - 2);
	put_be16(list + 2, UNMAP_LIST_SIZE - 8);
	put_be64(list + 8, piece->start >> shift);
	put_be32(list + 16, (uint32_t)(piece->length >> shift));
	set_transfer(&piece->command, SCSI_DATA_OUT, list, UNMAP_LIST_SIZE, ISERD_IO_OTHER);
	piece->command.cdb[0] = SCSI_UNMAP;
	put_be16(piece->command.cdb + 7, UNMAP_LIST_SIZE);
}

static void make_lba_status(struct piece *piece)
{
	uint8_t *cdb = piece->command.cdb;
	set_transfer(&piece->command, SCSI_DATA_IN, memset(piece->scratch.data, 0, LBA_STATUS_SIZE),
		     LBA_STATUS_SIZE, ISERD_IO_OTHER);
	cdb[0] = SCSI_SERVICE_ACTION_IN_16;
	cdb[1] = GET_LBA_STATUS;
	put_be64(cdb + 2, piece->start >> piece->request->volume->block_shift);
	put_be32(cdb + 10, LBA_STATUS_SIZE);
}

static uint8_t *request_bytes(const struct piece *piece)
{
	const struct block_request *block = &piece->request->block;
	return block->op == BLOCK_ZERO ? piece->request->volume->peer->zeroes
				       : block->data + (piece->start - block->offset);
}

static uint8_t *scratch_bytes(const struct piece *piece)
{
	return piece->scratch.data + (piece->start & (piece->request->volume->args.block_size - 1));
}

static void end_piece(struct piece *piece, enum verdict verdict)
{
	struct volume_request *request = piece->request;
	struct volume *volume = request->volume;
	struct peer *peer = volume->peer;
	if (unlikely(verdict == VERDICT_AGAIN || verdict == VERDICT_SET_BACK)) {
		request->resume_at = min64(request->resume_at, piece->start);
		request->set_back |= verdict == VERDICT_SET_BACK;
	}
	if (unlikely(piece->scratch.data))
		pool_release(&peer->scratch, &piece->scratch);
	piece->link_id = 0;
	list_prepend(&peer->free_pieces, &piece->command.node);
	if (unlikely(!list_is_empty(&peer->starved)))
		task_defer(peer->reactor, &peer->feed_task);
	if (--volume->pieces == 0 && unlikely(volume->journal.replay_due))
		volume_kick(volume);
	request_piece_ended(request);
}

static inline void send_piece(struct piece *piece)
{
	struct route *route = routes_pick(piece->request->volume);
	piece->route = route;
	piece->route_generation = route->generation;
	piece->link_id = route->link->id;
	route->wrote |= piece->command.direction == SCSI_DATA_OUT;
	memcpy(piece->command.lun, route->lun, sizeof route->lun);
	scsi_link_submit(route->link, &piece->command);
}

/* For a piece that has waited: what allowed it to be sent may no longer hold. */
static bool give_up_if_stale(struct piece *piece)
{
	bool stale = piece->epoch != piece->request->volume->epoch;
	if (stale)
		end_piece(piece, VERDICT_AGAIN);
	return stale;
}

/* Returns whether the piece is finished. Otherwise it has gone on to write the block that it read. */
static bool use_scratch(struct piece *piece)
{
	enum block_op op = piece->request->block.op;
	if (op == BLOCK_STATUS) {
		answer_read_extents(piece);
	} else if (op == BLOCK_READ) {
		memcpy(request_bytes(piece), scratch_bytes(piece), piece->length);
	} else if (piece->command.direction == SCSI_DATA_IN) {
		memcpy(scratch_bytes(piece), request_bytes(piece), piece->length);
		make_read_write(piece, true, piece->scratch.data);
		if (!give_up_if_stale(piece))
			send_piece(piece);
		return false;
	}
	return true;
}

static void on_answer(struct scsi_command *command)
{
	struct piece *piece = container_of(command, struct piece, command);
	bool plainly_good = command->outcome == SCSI_ANSWERED && command->status == SCSI_GOOD &&
			    !command->residual && !command->overflow && command->kind <= ISERD_IO_WRITE &&
			    piece->route_generation == piece->route->generation;
	enum verdict verdict = likely(plainly_good) ? VERDICT_DONE : answer_judge(piece);
	if (likely(!piece->scratch.data) || verdict != VERDICT_DONE || use_scratch(piece))
		end_piece(piece, verdict);
}

static void send_with_scratch(struct piece *piece)
{
	enum block_op op = piece->request->block.op;
	if (op == BLOCK_TRIM)
		make_unmap(piece);
	else if (op == BLOCK_STATUS)
		make_lba_status(piece);
	else if (op == BLOCK_READ || piece->partial)
		make_read_write(piece, false, piece->scratch.data);
	else
		make_read_write(piece, true,
				memcpy(piece->scratch.data, request_bytes(piece), piece->length));
	send_piece(piece);
}

static void on_scratch_granted(struct buffer *buffer)
{
	struct piece *piece = container_of(buffer, struct piece, scratch);
	if (!give_up_if_stale(piece))
		send_with_scratch(piece);
}

static struct piece *take_piece(struct peer *peer)
{
	struct piece *piece = list_pop(&peer->free_pieces, struct piece, command.node);
	if (likely(piece) || peer->pieces_used == PEER_PIECES)
		return piece;
	piece = &peer->pieces[peer->pieces_used++];
	piece->command.done = on_answer;
	piece->scratch.granted = on_scratch_granted;
	return piece;
}

/* Sets the piece's range: part of one block, or as many whole blocks as one command takes. */
static void cut(struct piece *piece, struct volume_request *request, uint32_t limit)
{
	const struct iserd_volume_args *args = &request->volume->args;
	enum block_op op = request->block.op;
	uint64_t left = request->end - request->cursor, into_block = request->cursor & (args->block_size - 1);
	piece->start = request->cursor;
	piece->partial = false;
	if (request->flushing || op == BLOCK_STATUS) {
		piece->length = left;
	} else if (unlikely(into_block || left < args->block_size)) {
		piece->partial = true;
		piece->length = min64(left, args->block_size - into_block);
	} else {
		piece->length = min64(align_down(left, args->block_size), limit);
	}
	request->cursor += piece->length;
}

/* A LUN that lacks a cache, trim or block status needs no command for those. */
static bool serve_without_target(struct volume_request *request)
{
	const struct iserd_volume_args *args = &request->volume->args;
	struct block_request *block = &request->block;
	if (request->flushing) {
		if (cache_needs_flush(request->volume))
			return false;
		request->covers = request->volume->writes_done;
	} else if (block->op == BLOCK_STATUS && !args->thin) {
		*(struct block_extent *)(void *)block->data =
			(struct block_extent){.length = (uint32_t)min64(block->length, 1U << 31)};
		block->extents = 1;
	} else if (block->op != BLOCK_TRIM || limits_method(request) != METHOD_NONE) {
		return false;
	}
	request->cursor = request->end;
	return true;
}

bool piece_issue(struct volume_request *request)
{
	struct volume *volume = request->volume;
	enum block_op op = request->block.op;
	if (unlikely(op > BLOCK_FLUSH || request->flushing) && serve_without_target(request))
		return true;
	struct piece *piece = take_piece(volume->peer);
	if (unlikely(!piece))
		return false;
	piece->request = request;
	piece->epoch = volume->epoch;
	request->pieces++;
	volume->pieces++;
	enum method method = METHOD_TRANSFER;
	uint32_t limit = volume->limits.longest[LIMIT_TRANSFER];
	if (unlikely(op > BLOCK_FLUSH || request->trial.length)) {
		method = limits_method(request);
		limit = limits_longest(request, method);
	}
	cut(piece, request, limit);

	if (request->flushing) {
		request->covers = volume->writes_done;
		piece->times_turned_off = volume->cache.times_turned_off;
		set_transfer(&piece->command, SCSI_NO_DATA, NULL, 0, ISERD_IO_FLUSH);
		piece->command.cdb[0] = SCSI_SYNCHRONIZE_CACHE_10;
	} else if (unlikely(piece->partial || request->bounce || method == METHOD_UNMAP ||
			    op == BLOCK_STATUS)) {
		uint64_t size =
			max64(request->bounce ? piece->length : LBA_STATUS_SIZE, volume->args.block_size);
		if (pool_claim(&volume->peer->scratch, &piece->scratch, (uint32_t)size))
			send_with_scratch(piece);
		return true;
	} else if (unlikely(method != METHOD_TRANSFER)) {
		make_write_same(piece, method == METHOD_WRITE_SAME_UNMAP);
	} else {
		make_read_write(piece, op != BLOCK_READ, request_bytes(piece));
	}
	send_piece(piece);
	return true;
}
