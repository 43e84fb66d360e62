/* What the volume does about each outcome of a command. */
#include "volume/internal.h"

/* For BLOCK_RETRY. Linux tries as often. */
#define MOST_RETRIES 5
/* One refusal of a flush that gives no reason may be a passing fault, so it takes this many. */
#define VAGUE_REFUSALS 3
/* How long a flush that has failed waits for the test READs. */
#define LONGEST_WAIT_FOR_TESTS (5 * SECOND)

static enum piece_action fail(struct piece *piece, const struct block_result *result, const char *words)
{
	if (!piece->request->block.error)
		volume_problems_note_failure(piece, result->cause, words);
	piece->request->block.error = result->error;
	return PIECE_FAIL;
}

static enum piece_action fail_flush(struct piece *piece, const struct block_result *result)
{
	lost_writes_flush_failed(piece->request);
	return fail(piece, result, result->problem);
}

static bool has_waited_for_tests(const struct volume_request *flush)
{
	return flush->queue->reactor->now - flush->flush_error.at >= LONGEST_WAIT_FOR_TESTS;
}

/*
 * A store may report a failed flush only once, as fsync does, so a second flush can succeed although writes
 * are lost. A flush therefore moves to another route only if the first one fails a test READ too.
 */
static enum piece_action on_flush_error(struct piece *piece, const struct block_result *result)
{
	struct volume_request *request = piece->request;
	bool is_repeated = request->retries.has_flush_error;
	if (!retries_have_untried_route(piece) ||
	    (is_repeated &&
	     (piece->route->index != request->flush_error.route || has_waited_for_tests(request))))
		return fail_flush(piece, result);
	if (is_repeated)
		return PIECE_RETRY;
	lost_writes_suspect(request, true);
	request->flush_error =
		(struct flush_error){result, request->queue->reactor->now, piece->route->index};
	for_each_route(route, request->queue)
		route_test_send(request->queue, route);
	return PIECE_RETRY;
}

static bool has_result_since(const struct route_test *test, uint64_t then)
{
	return !test->in_flight && !test->stale && test->sent_at >= then;
}

static enum piece_action on_flush_after_error(struct piece *piece)
{
	const struct flush_error *error = &piece->request->flush_error;
	struct volume_queue *queue = piece->request->queue;
	struct route *suspect = &queue->routes[error->route];
	const struct route_test *test = &suspect->test, *control = &piece->route->test;
	bool have_results = has_result_since(test, error->at) && has_result_since(control, error->at);
	if (!have_results && !has_waited_for_tests(piece->request)) {
		/* Both again, since the store may have recovered in between. */
		if (!test->in_flight && !control->in_flight) {
			route_test_send(queue, suspect);
			route_test_send(queue, piece->route);
		}
		return PIECE_RETRY;
	}
	if (!have_results || !test->failed || control->failed) {
		/* This route has served the flush, so later ones should not fail on the other for ever. */
		if (piece->route != suspect)
			health_count_failure(queue, suspect);
		return fail_flush(piece, error->result);
	}
	lost_writes_suspect(piece->request, false);
	health_mark_sick(queue, suspect, ISERD_SICK_ERRORS);
	return PIECE_DONE;
}

/* The route that failed the flush may lead to a controller that has lost its cache. */
static void resend_writes_if_moved(const struct piece *piece)
{
	struct volume_request *request = piece->request;
	struct request_retries *retries = &request->retries;
	bool has_copies =
		!list_is_empty(&request->volume->journal.list) || request->commit == COMMIT_BY_FLUSH;
	if (!has_copies || retries->has_moved || !retries->failed ||
	    !(request->failure.suspects & ~route_bit(piece->route)))
		return;
	retries->has_moved = true;
	volume_suspect_restart(request->volume);
}

static enum piece_action on_success(struct piece *piece)
{
	if (piece->command.op == BLOCK_FLUSH) {
		enum piece_action action =
			piece->request->retries.has_flush_error ? on_flush_after_error(piece) : PIECE_DONE;
		if (action != PIECE_DONE)
			return action;
		if (shared_flush_waits(piece))
			return PIECE_WAIT;
		if (lost_writes_may_be_hidden(piece->request->volume))
			return PIECE_RETRY;
		lost_writes_catch_up(piece->request->volume);
		resend_writes_if_moved(piece);
		cache_flushed(piece);
	} else {
		piece->request->volume->limits.working |= piece->command.method;
	}
	retries_note_success(piece);
	return PIECE_DONE;
}

/* A request takes each path down only once. If the path then passes its probe, the answer is about blocks. */
static bool take_down_once(const struct piece *piece, bool needs_start)
{
	struct volume_request *request = piece->request;
	uint8_t *probed = request->origin == FROM_REPLAY ? &request->volume->journal.retries.probed
							 : &request->retries.probed;
	if (*probed & route_bit(piece->route))
		return false;
	*probed |= route_bit(piece->route);
	block_path_invalidate(request->queue->paths, piece->route->index, needs_start);
	return true;
}

static void probe(const struct piece *piece, enum block_probe probe)
{
	if (probe != PROBE_NOT && (probe < PROBE_FIRST || !take_down_once(piece, probe == PROBE_AND_START)))
		routes_probe_meanwhile(piece->request->queue, piece->route);
}

static enum piece_action act_on_outcome(struct piece *piece, const struct block_result *result)
{
	enum block_outcome outcome = result->outcome;
	enum block_op op = piece->command.op;
	if (outcome == BLOCK_DONE)
		return on_success(piece);
	if (outcome == BLOCK_RESEND)
		return PIECE_RESEND;
	/* The probe registers the path again, or finds that this host has been preempted. */
	if (result->cause == ISERD_EXPORT_RESERVED && piece->request->volume->args.probes_conflicts &&
	    take_down_once(piece, false))
		return PIECE_RESEND;
	bool is_flush_error = op == BLOCK_FLUSH && block_result_is_store_error(result);
	if (outcome == BLOCK_FAILED)
		return is_flush_error ? fail_flush(piece, result) : fail(piece, result, result->problem);
	if (outcome == BLOCK_UNANSWERED && block_op_modifies(op))
		in_doubt_add(piece);
	retries_note_failure(piece, outcome);
	probe(piece, result->probe);
	if (is_flush_error)
		return on_flush_error(piece, result);
	bool is_final = outcome == BLOCK_IO_ERROR ||
			(outcome == BLOCK_RETRY && piece->request->retries.bounded++ >= MOST_RETRIES) ||
			(result->probe == PROBE_MEANWHILE && volume_problems_know_bad_block(piece));
	if ((is_final && !retries_have_untried_route(piece)) || retries_are_exhausted(piece, outcome))
		return fail(piece, result, result->problem);
	bool may_be_session =
		outcome == BLOCK_BUSY || outcome == BLOCK_PATH_ERROR || outcome == BLOCK_TIMED_OUT;
	if (piece->request->volume->member && may_be_session && !retries_have_untried_route(piece))
		forward_begin_bypass(piece);
	return PIECE_RETRY;
}

enum piece_action outcome_apply(struct piece *piece, const struct block_result *result)
{
	struct volume_request *request = piece->request;
	bool may_lack_command = result->refusal == REFUSED_FIELD || result->refusal == REFUSED_OPCODE;
	if (result->refusal == REFUSED_NOTHING)
		return act_on_outcome(piece, result);
	if (piece->command.op == BLOCK_FLUSH) {
		if (result->refusal == REFUSED_VAGUELY && request->retries.vague < VAGUE_REFUSALS - 1) {
			request->retries.vague++;
			retries_note_failure(piece, result->outcome);
			return PIECE_RETRY;
		}
		if (request->retries.has_flush_error)
			return fail_flush(piece, request->flush_error.result);
		if (cache_accept_refusal(piece))
			return PIECE_DONE;
		if (may_lack_command)
			return fail(piece, result, "the LUN has a write cache, but cannot flush it");
	} else if (piece->command.op == BLOCK_STATUS) {
		if (may_lack_command) {
			request->volume->args.thin = false;
			return PIECE_RESEND;
		}
	} else if (limits_try_another_way(piece, result->refusal)) {
		return PIECE_RESEND;
	}
	return act_on_outcome(piece, result);
}
