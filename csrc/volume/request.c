/* A request's states, from submission to its end. request.h has the diagram. */
#include <errno.h>

#include "base/stats.h"
#include "volume/internal.h"

/* This many commands of full size fill any link, and leave pieces for other requests. */
#define PIECES_PER_REQUEST 16

static inline bool is_parked(enum iserd_request_state state)
{
	return state >= ISERD_AWAITS_DISPATCH && state != REQUEST_IDLE;
}

/* This relies on the order of the enum. */
static inline bool is_legal(enum iserd_request_state from, enum iserd_request_state to)
{
	if (to == REQUEST_IDLE)
		return from == ISERD_AWAITS_TARGET || is_parked(from);
	if (to < ISERD_AWAITS_PIECE)
		return from == REQUEST_IDLE || from < to; /* a write passes each of these at most once */
	return to <= ISERD_AWAITS_DISPATCH || is_parked(from);
}

static inline struct list *list_of(struct volume_request *request, enum iserd_request_state state)
{
	return is_parked(state)                  ? &request->queue->parked
	       : state == ISERD_AWAITS_PIECE     ? &request->queue->share.piece_waiters
	       : state == ISERD_AWAITS_ADMISSION ? &request->volume->unadmitted
						 : NULL;
}

inline void request_set_state(struct volume_request *request, enum iserd_request_state state)
{
	uint64_t *gauges = request->queue->stats.states;
	INVARIANT(is_legal(request->state, state));
	INVARIANT((state == ISERD_AWAITS_TARGET) == (request->pieces > 0));
	INVARIANT(list_is_linked(&request->node) == (list_of(request, request->state) != NULL));
	INVARIANT(request->state == REQUEST_IDLE || gauges[request->state] > 0);
	if (request->state != REQUEST_IDLE)
		gauges[request->state]--;
	if (state != REQUEST_IDLE)
		gauges[state]++;
	request->state = state;
	list_remove(&request->node);
	if (list_of(request, state))
		list_append(list_of(request, state), &request->node);
}

inline void request_complete(struct volume_request *request)
{
	struct volume *volume = request->volume;
	struct volume_queue *queue = request->queue;
	struct block_request *block = &request->block;
	if (list_is_linked(&request->in_writers)) {
		volume->writes_done +=
			!block->error && request->commit == COMMIT_LATER && cache_may_hold_writes(volume);
		journal_settle(request);
		writers_leave(request);
	} else if (unlikely(block->op == BLOCK_FLUSH) && request->origin == FROM_CLIENT && !block->error) {
		lost_writes_report(request);
	}
	if (unlikely(queue->problems.ongoing) && request->origin == FROM_CLIENT && !block->error)
		volume_problems_note_success(request);
	if (likely(request->origin == FROM_CLIENT))
		stats_record(&queue->stats.io, block_op_kind(block->op), block->length,
			     queue->reactor->now - request->submitted_at, block->error);
	if (--queue->requests == 0 && unlikely(volume->draining))
		volume_kick(volume);
	block->done(block);
}

static inline void finish(struct volume_request *request)
{
	request_set_state(request, REQUEST_IDLE);
	if (unlikely(request->home))
		forward_return(request);
	else
		request_complete(request);
}

/* Whether a flush's error was the route's fault can be found out only on the queue that met it. */
static bool needs_other_queue(const struct volume_request *request)
{
	return !request->queue->best || (request->queue->is_bypassed && !request->retries.has_flush_error);
}

/* The target would refuse it too, but only while it has a reservation, and until the host is unfenced. */
static inline bool is_fenced_off(const struct volume_request *request)
{
	return request->submitted_at < request->volume->unfenced_at && block_op_modifies(request->op);
}

/* What keeps the request from sending, or else ISERD_AWAITS_TARGET. Sets `until` if time ends that wait. */
static inline enum iserd_request_state obstacle(const struct volume_request *request, uint64_t *until)
{
	const struct volume_queue *queue = request->queue;
	if (unlikely(!queue->best | queue->confirming | queue->is_bypassed) &&
	    (needs_other_queue(request) ||
	     (queue->confirming && !(queue->reads_ahead && request->op == BLOCK_READ))))
		return ISERD_AWAITS_PATH;
	if (unlikely(request->volume->journal.is_incomplete) && request->origin != FROM_REPLAY &&
	    (request->volume->journal.next || journal_forbids_read(request)))
		return ISERD_AWAITS_REPLAY;
	if (unlikely(is_fenced_off(request)))
		return ISERD_AWAITS_PATH;
	uint64_t expiry = block_op_modifies(request->op) ? in_doubt_expiry(request) : 0;
	*until = max64(expiry, request->retries.not_before);
	if (likely(*until <= queue->reactor->now))
		return ISERD_AWAITS_TARGET;
	return expiry > queue->reactor->now ? ISERD_AWAITS_FENCE : ISERD_AWAITS_RETRY;
}

static void kick_by(struct volume_queue *queue, uint64_t due)
{
	if (due != FOREVER && (!timer_is_running(&queue->kick_timer) || due < queue->kick_timer.due))
		timer_start(queue->reactor, &queue->kick_timer, due - queue->reactor->now);
}

/* The request takes its place by age, so that one that has to try again is not passed by newer ones. */
static void park(struct volume_request *request)
{
	struct list *parked = &request->queue->parked;
	request_set_state(request, ISERD_AWAITS_DISPATCH);
	/* A kick looks at every parked request, so a mere pause between two tries does without one. */
	uint64_t until = FOREVER;
	if (request->retries.count && !request->block.error && request->cursor < request->end &&
	    !request->volume->closing && obstacle(request, &until) == ISERD_AWAITS_RETRY) {
		request_set_state(request, ISERD_AWAITS_RETRY);
		kick_by(request->queue, until);
	} else {
		volume_kick(request->volume);
	}
	request->retries.parked_at = request->queue->reactor->now;
	struct list_node *before = request->node.prev;
	while (before != &parked->head &&
	       container_of(before, struct volume_request, node)->submitted_at > request->submitted_at)
		before = before->prev;
	list_remove(&request->node);
	list_insert_after(before, &request->node);
}

static inline bool may_issue(const struct volume_request *request)
{
	uint64_t until;
	return request->cursor < request->end && !request->block.error && request->resume_at == FOREVER &&
	       request->pieces <
		       (unlikely(request->trial.length | request->retries.failed) ? 1 : PIECES_PER_REQUEST) &&
	       obstacle(request, &until) == ISERD_AWAITS_TARGET;
}

void request_advance(struct volume_request *request)
{
	bool has_pieces = true;
	if (unlikely(request->volume->args.swaps_silently | request->queue->doubted))
		swap_check_if_due(request->queue);
	while (likely(has_pieces) && may_issue(request))
		has_pieces = piece_issue(request);
	if (likely(request->pieces))
		request_set_state(request, ISERD_AWAITS_TARGET);
	else if (!has_pieces)
		request_set_state(request, ISERD_AWAITS_PIECE);
	else
		park(request);
}

/* Only a pass that began and ended in one epoch shows that the target did not restart in between. */
static bool must_start_over(const struct volume_request *request)
{
	const struct volume *volume = request->volume;
	if (likely(request->epoch == volume->epoch))
		return false;
	return request->commit == COMMIT_BY_FLUSH ||
	       (volume_keeps_journal(volume) &&
		(request->op == BLOCK_FLUSH || block_op_modifies(request->op)));
}

static void start_over(struct volume_request *request)
{
	request->op = request->block.op;
	request->cursor = request->start;
	request->trial = (struct trial){0};
	request->epoch = request->volume->epoch;
}

__attribute__((noinline)) static void plan_next_pass(struct volume_request *request)
{
	if (request->resume_at > request->furthest) {
		request->retries.count = 0;
		request->furthest = request->resume_at;
	}
	if (request->retries.pieces)
		retries_count(request);
	request->cursor = request->resume_at;
	request->resume_at = FOREVER;
	request->retries.pieces = 0;
}

/* Nothing is in flight. Returns whether the request has come to its end. */
static inline bool conclude_pass(struct volume_request *request)
{
	struct volume *volume = request->volume;
	if (unlikely(request->resume_at != FOREVER) && !request->block.error)
		plan_next_pass(request);
	if (unlikely(request->block.error)) {
		if (request->retries.has_flush_error)
			lost_writes_flush_failed(request);
		return true;
	}
	if (unlikely(must_start_over(request))) {
		if (request->origin == FROM_REPLAY)
			return true; /* the journal starts over as a whole */
		start_over(request);
	}
	request->epoch = volume->epoch;
	if (unlikely(request->trial.length))
		limits_review_trial(request);
	if (request->cursor < request->end)
		return false;
	if (request->op == BLOCK_FLUSH) {
		/* A write's own flush has polled no queue for lost writes, so a drain must still flush. */
		bool counts = !volume->member || request->block.op == BLOCK_FLUSH;
		request->block.error = journal_flushed(volume, counts ? request->covers : 0);
	} else if (request->commit == COMMIT_BY_FLUSH) {
		request->op = BLOCK_FLUSH;
		request->cursor = request->start;
		return false;
	}
	return true;
}

void request_piece_ended(struct volume_request *request)
{
	INVARIANT(request->state == ISERD_AWAITS_TARGET && request->pieces > 0);
	if (--request->pieces == 0 && conclude_pass(request))
		finish(request);
	else
		request_advance(request);
}

static int reason_to_give_up(const struct volume_request *request)
{
	struct volume_queue *queue = request->queue;
	const struct volume *volume = request->volume;
	if (volume->closing)
		return ESHUTDOWN;
	if (is_fenced_off(request))
		return EPERM;
	if (!queue->best && !volume->member)
		return queue->hold_expired || volume->args.refuse_waits ? EIO : 0;
	if (!queue->best) {
		bool may_be_served = volume->args.refuse_waits ? group_routed(volume->member)
							       : group_may_serve(volume->member);
		return may_be_served && !request->retries.has_flush_error ? 0 : EIO;
	}
	bool is_refused =
		volume->journal.next ? volume->journal.retries.are_exhausted : journal_forbids_read(request);
	if (!is_refused || request->origin == FROM_REPLAY)
		return 0;
	volume_problems_note_stuck_replay(queue);
	return EIO;
}

static bool is_outage(enum iserd_request_state state)
{
	return state == ISERD_AWAITS_PATH || state == ISERD_AWAITS_REPLAY || state == ISERD_AWAITS_FENCE;
}

void request_resume_parked(struct volume_queue *queue)
{
	timer_stop(&queue->kick_timer);
	/* Each round of the loop sets the request's state, which takes it off this list. */
	struct list parked;
	list_init(&parked);
	list_move_all(&parked, &queue->parked);
	for (struct volume_request *request; (request = list_first(&parked, struct volume_request, node));) {
		if (!request->block.error && request->start < request->end)
			request->block.error = reason_to_give_up(request);
		if (conclude_pass(request)) {
			finish(request);
			continue;
		}
		if (queue->volume->member && needs_other_queue(request) && forward_request(request))
			continue;
		uint64_t until = FOREVER;
		enum iserd_request_state state = obstacle(request, &until);
		if (is_outage(request->state) && !is_outage(state)) {
			retries_resume_after_outage(request);
			state = obstacle(request, &until);
		}
		if (state == ISERD_AWAITS_TARGET) {
			request_advance(request);
		} else {
			request_set_state(request, state);
			kick_by(queue, until);
		}
	}
}

void request_begin(struct volume_request *request)
{
	start_over(request);
	request_advance(request);
}

static inline void prepare(struct volume_queue *queue, struct volume_request *request,
			   enum request_origin origin)
{
	const struct block_request *block = &request->block;
	struct volume *volume = queue->volume;
	INVARIANT(!request->queue || request->state == REQUEST_IDLE);
	request->volume = volume;
	request->queue = queue;
	request->state = REQUEST_IDLE;
	request->origin = origin;
	request->op = block->op;
	request->commit = COMMIT_LATER;
	request->submitted_at = queue->reactor->now;
	request->start = request->furthest = block->offset;
	request->end = block->offset + block->length;
	if (block->op == BLOCK_FLUSH) {
		request->start = request->furthest = 0;
		request->end = 1;
		request->losses_reported = volume->counts->losses_reported;
	} else if (block->op == BLOCK_TRIM) {
		request->start = align_up(request->start, volume->args.block_size);
		request->end = max64(align_down(request->end, volume->args.block_size), request->start);
	}
	request->cursor = request->start;
	request->resume_at = FOREVER;
	request->retries = (struct request_retries){0};
	request->trial.length = 0;
	queue->requests++;
	volume_watch_queue(queue);
}

void volume_submit_internal(struct volume *volume, struct volume_request *request, enum request_origin origin)
{
	prepare(&volume->queue, request, origin);
	request_begin(request);
}

static enum request_commit commit_for(const struct volume *volume, const struct block_request *block)
{
	if (!(block->flags & BLOCK_FUA) && volume->args.durability != ISERD_DURABILITY_FUA)
		return COMMIT_LATER;
	/* With a journal, only a flush keeps an older record from being replayed over this write. */
	bool has_fua = block->op == BLOCK_WRITE && volume->args.has_fua && !volume_keeps_journal(volume);
	return has_fua ? COMMIT_BY_FUA : COMMIT_BY_FLUSH;
}

inline int volume_check(struct volume *volume, const struct block_request *request)
{
	if (unlikely(volume->draining))
		return ESHUTDOWN;
	if (request->op == BLOCK_FLUSH)
		return 0;
	if (unlikely(volume->args.read_only) && block_op_modifies(request->op)) {
		if (volume->args.write_protected && volume->was_writable)
			volume_problems_note_protection(&volume->queue, request);
		return EROFS;
	}
	if (unlikely(!range_fits(request->offset, request->length, volume->args.size)))
		return request->op == BLOCK_WRITE || request->op == BLOCK_ZERO ? ENOSPC : EINVAL;
	return request->op == BLOCK_STATUS && !(request->length && request->extents) ? EINVAL : 0;
}

void volume_submit(struct volume_queue *queue, struct volume_request *request)
{
	struct volume *volume = queue->volume;
	request->block.error = volume_check(volume, &request->block);
	prepare(queue, request, FROM_CLIENT);
	if (unlikely(request->block.error || request->start == request->end)) {
		volume_unclaim(queue, request);
		park(request);
	} else if (block_op_modifies(request->op)) {
		request->commit = commit_for(volume, &request->block);
		writers_join(request);
	} else {
		request_begin(request);
	}
}
