/* Cutting a request into commands, and carrying each one out. */
#include <string.h>

#include "volume/client.h"
#include "volume/internal.h"

/* The bytes that the piece reads or writes. */
static inline uint8_t *request_bytes(const struct piece *piece)
{
	const struct volume_request *request = piece->request;
	return request->op <= BLOCK_WRITE
		       ? request->block.data + (piece->command.offset - request->block.offset)
		       : request->queue->peer->zeroes;
}

/* The same for the next piece of a read or a write. */
static inline uint8_t *next_bytes(const struct volume_request *request)
{
	return request->block.data + (request->cursor - request->block.offset);
}

static uint8_t *scratch_bytes(const struct piece *piece)
{
	return piece->scratch.data + (piece->command.offset & (piece->request->volume->args.block_size - 1));
}

static inline void end_piece(struct piece *piece, enum piece_action action)
{
	struct volume_request *request = piece->request;
	struct volume_queue *queue = request->queue;
	struct share *share = &queue->share;
	if (unlikely(action == PIECE_RESEND || action == PIECE_RETRY)) {
		request->resume_at = min64(request->resume_at, piece->command.offset);
		request->retries.pieces += action == PIECE_RETRY;
	}
	if (unlikely(piece->scratch.data))
		scratch_release(queue, &piece->scratch);
	piece->command.link = 0;
	piece->next_free = share->free_piece;
	share->free_piece = piece;
	if (unlikely(!list_is_empty(&share->piece_waiters)))
		task_defer(queue->reactor, &share->piece_task);
	INVARIANT(queue->pieces > 0);
	/* A replay starts only once nothing is in flight. */
	if (--queue->pieces == 0 && unlikely(request->volume->journal.next))
		volume_kick(request->volume);
	request_piece_ended(request);
}

static inline void send_piece(struct piece *piece, enum block_op op, uint8_t *data)
{
	struct volume_queue *queue = piece->request->queue;
	const struct iserd_volume_args *args = &piece->request->volume->args;
	bool is_retry = piece->request->retries.failed;
	struct route *route = unlikely(is_retry) ? retries_choose_route(piece->request)
			      : args->spread     ? routes_least_loaded(queue)
						 : queue->best;
	piece->route = route;
	piece->sent_at = queue->active_at = queue->reactor->now;
	piece->is_ahead_of_check = route->unconfirmed;
	list_append(&route->pieces, &piece->in_route);
	piece->command.urgent = is_retry;
	piece->command.op = op;
	piece->command.data = data;
	piece->command.fua = op == BLOCK_WRITE && piece->request->commit == COMMIT_BY_FUA &&
			     args->write_cache != ISERD_CACHE_OFF;
	route->wrote |= block_op_modifies(op);
	block_path_submit(queue->paths, route->index, &piece->command);
}

/* For a piece that has waited. If the routes have changed meanwhile, its request must check again. */
static void send_unless_stale(struct piece *piece, enum block_op op)
{
	if (piece->epoch == piece->request->volume->epoch)
		send_piece(piece, op, piece->scratch.data);
	else
		end_piece(piece, PIECE_RESEND);
}

/* "Data" is never a wrong answer to BLOCK_STATUS. */
static void report_all_as_data(struct block_request *block)
{
	*(struct block_extent *)(void *)block->data =
		(struct block_extent){.length = (uint32_t)min64(block->length, BLOCK_LONGEST_EXTENT)};
	block->extents = 1;
}

/* The command has succeeded. A write to part of a block goes on to write the block that it has read. */
static void use_scratch(struct piece *piece)
{
	struct block_request *block = &piece->request->block;
	if (block->op == BLOCK_STATUS) {
		block->extents = block_command_extents(&piece->command, (void *)block->data, block->extents);
		if (!block->extents)
			report_all_as_data(block);
	} else if (block->op == BLOCK_READ) {
		memcpy(request_bytes(piece), scratch_bytes(piece), piece->command.length);
	} else if (piece->command.op == BLOCK_READ) {
		memcpy(scratch_bytes(piece), request_bytes(piece), piece->command.length);
		send_unless_stale(piece, BLOCK_WRITE);
		return;
	}
	end_piece(piece, PIECE_DONE);
}

__attribute__((noinline)) static void end_with_result(struct piece *piece, const struct block_result *result)
{
	struct group_member *member = piece->request->volume->member;
	bool is_answer_to_flush = piece->command.op == BLOCK_FLUSH && !piece->poll;
	enum piece_action action = outcome_apply(piece, result);
	if (member && is_answer_to_flush)
		member->flushes--;
	if (action == PIECE_WAIT)
		return;
	if (piece->scratch.data && action == PIECE_DONE)
		use_scratch(piece);
	else
		end_piece(piece, action);
}

static void on_command_done(struct block_command *command, const struct block_result *result)
{
	struct piece *piece = container_of(command, struct piece, command);
	const struct volume_request *request = piece->request;
	bool has_moved_data = result->outcome == BLOCK_DONE && command->op <= BLOCK_WRITE;
	if (unlikely(piece->is_ahead_of_check)) {
		swap_check_keep(piece, result);
		return;
	}
	list_remove(&piece->in_route);
	if (likely(has_moved_data)) {
		struct pace *pace = &piece->route->paces[command->op];
		pace->commands++;
		pace->bytes += command->length;
		pace->nanoseconds += request->queue->reactor->now - piece->sent_at;
	}
	/* At its first try, that says nothing new about the disk. */
	if (likely(has_moved_data && !piece->scratch.data && !request->retries.failed))
		end_piece(piece, PIECE_DONE);
	else
		end_with_result(piece, result);
}

static void send_from_scratch(struct piece *piece)
{
	enum block_op op = piece->request->op;
	if (op != BLOCK_STATUS && piece_is_partial(piece))
		op = BLOCK_READ; /* a write reads the rest of its block first */
	else if (op == BLOCK_WRITE)
		memcpy(piece->scratch.data, request_bytes(piece), piece->command.length);
	send_piece(piece, op, piece->scratch.data);
}

/* Cuts a piece of `length` bytes at the request's cursor. The queue has a free one. */
static inline struct piece *cut(struct volume_request *request, enum block_method method, uint64_t length)
{
	struct share *share = &request->queue->share;
	struct piece *piece = share->free_piece;
	share->free_piece = piece->next_free;
	piece->request = request;
	piece->epoch = request->volume->epoch;
	piece->command.method = method;
	piece->command.offset = request->cursor;
	piece->command.length = length;
	request->cursor += length;
	request->pieces++;
	request->queue->pieces++;
	return piece;
}

/* Returns whether the queue has a free piece. Pieces are first touched here, when they are needed. */
static bool ensure_free_piece(struct share *share)
{
	if (!share->free_piece && share->pieces_used < VOLUME_PIECES) {
		share->free_piece = &share_pieces(share)[share->pieces_used++];
		share->free_piece->command.done = on_command_done;
	}
	return share->free_piece;
}

/* A LUN that lacks a cache, trim or block status needs no command for those. */
static bool serve_without_target(struct volume_request *request)
{
	const struct volume *volume = request->volume;
	/* Counted first: another queue may acknowledge a write right after the check. */
	uint64_t writes = request->op == BLOCK_FLUSH ? volume_writes_done(volume) : 0;
	if (request->op == BLOCK_FLUSH && !cache_needs_flush(volume) && !request->retries.has_flush_error)
		request->covers = writes;
	else if (request->op == BLOCK_STATUS && !volume->args.thin)
		report_all_as_data(&request->block);
	else if (request->op != BLOCK_TRIM || limits_method(request) != METHOD_NONE)
		return false;
	request->cursor = request->end;
	return true;
}

/* What the request's next piece is to cover. */
struct plan {
	enum block_method method;
	uint64_t length;
	uint32_t least_scratch, most_scratch; /* 0 if it needs none; if they differ, it may be cut shorter */
};

/* Part of one block, or as many whole blocks as one command takes. */
static struct plan plan_piece(const struct volume_request *request)
{
	uint32_t block_size = request->volume->args.block_size,
		 list_size = max32(BLOCK_LIST_SIZE, block_size);
	uint64_t left = request->end - request->cursor, into_block = request->cursor & (block_size - 1);
	if (request->op == BLOCK_FLUSH)
		return (struct plan){METHOD_TRANSFER, left, 0, 0};
	if (request->op == BLOCK_STATUS)
		return (struct plan){METHOD_TRANSFER, left, list_size, list_size};
	if (into_block || left < block_size)
		return (struct plan){METHOD_TRANSFER, min64(left, block_size - into_block), block_size,
				     block_size};
	enum block_method method = limits_method(request);
	uint32_t length = (uint32_t)min64(align_down(left, block_size), limits_longest(request, method));
	if (method == METHOD_UNMAP)
		return (struct plan){method, length, list_size, list_size};
	if (request->op <= BLOCK_WRITE &&
	    !arena_holds(&request->queue->peer->arena, next_bytes(request), length))
		return (struct plan){method, length, block_size, length};
	return (struct plan){method, length, 0, 0};
}

/* Whether the request must leave what is free to others: to those that wait, or to a light client. */
static bool gives_way(const struct volume_request *request, const struct plan *plan)
{
	const struct volume_queue *queue = request->queue;
	if (peer_has_light_client(queue->peer) && request->op <= BLOCK_WRITE &&
	    (uint64_t)request->pieces * request->volume->limits.longest[LIMIT_TRANSFER] >= CLIENT_SHORT_QUOTA)
		return true;
	if (list_is_empty(&queue->share.piece_waiters) || request == queue->share.resuming)
		return false;
	return plan->most_scratch || queue->pieces + queue->stats.states[ISERD_AWAITS_PIECE] >= VOLUME_PIECES;
}

__attribute__((noinline)) static bool issue_any(struct volume_request *request)
{
	struct volume *volume = request->volume;
	struct volume_queue *queue = request->queue;
	enum block_op op = request->op;
	if (serve_without_target(request))
		return true;
	struct plan plan = plan_piece(request);
	if (gives_way(request, &plan)) {
		/* The first waiter may have been refused long ago, with only stuck pieces in flight since. */
		if (!request->pieces)
			task_defer(queue->reactor, &queue->share.piece_task);
		return false;
	}
	if (!ensure_free_piece(&queue->share))
		return false;
	struct buffer *scratch = &queue->share.free_piece->scratch;
	if (plan.most_scratch && !scratch_take(queue, scratch, plan.least_scratch, plan.most_scratch))
		return false;
	bool is_shortened = plan.most_scratch && scratch->size < plan.most_scratch;
	struct piece *piece = cut(request, plan.method, is_shortened ? scratch->size : plan.length);
	if (plan.most_scratch) {
		send_from_scratch(piece);
	} else if (op == BLOCK_FLUSH) {
		request->covers = volume_writes_done(volume);
		piece->times_turned_off = volume->cache.times_turned_off;
		piece->poll = 0;
		if (volume->member)
			volume->member->flushes++;
		send_piece(piece, op, NULL);
	} else {
		send_piece(piece, op == BLOCK_ZERO && plan.method == METHOD_TRANSFER ? BLOCK_WRITE : op,
			   request_bytes(piece));
	}
	return true;
}

/* A short cut through issue_any for the common case: whole blocks, to or from the arena. */
bool piece_issue(struct volume_request *request)
{
	const struct volume *volume = request->volume;
	const struct volume_queue *queue = request->queue;
	if (unlikely(request->op > BLOCK_WRITE || request->trial.length || request->pieces > 1 ||
		     !queue->share.free_piece || !list_is_empty(&queue->share.piece_waiters) ||
		     ((request->cursor | request->end) & (volume->args.block_size - 1))))
		return issue_any(request);
	uint64_t length = min64(request->end - request->cursor, volume->limits.longest[LIMIT_TRANSFER]);
	uint8_t *data = next_bytes(request);
	if (unlikely(!arena_holds(&queue->peer->arena, data, length)))
		return issue_any(request);
	send_piece(cut(request, METHOD_TRANSFER, length), request->op, data);
	return true;
}
