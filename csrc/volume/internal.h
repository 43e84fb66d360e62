/* What the parts of a volume call in each other. */
#pragma once

#include "volume/group.h"

/* volume.c */
/* Has every parked request looked at again, later in this turn. */
void volume_kick(struct volume *volume);
/* Logs a warning, at a limited rate. */
void volume_warn(struct volume *volume, const char *format, ...) PRINTF_LIKE(2, 3);
void volume_start_tick(struct volume_queue *queue);

/* Has the routes and problems looked at each second, for as long as there is reason to. */
static inline void volume_watch_queue(struct volume_queue *queue)
{
	if (unlikely(!timer_is_running(&queue->tick)))
		volume_start_tick(queue);
}

/* routes.c */
void routes_init(struct volume_queue *queue);
void routes_start_hold(struct volume_queue *queue, uint64_t at_least);
bool routes_prefer(const struct volume_queue *queue, const struct route *route, const struct route *other);
/* After a change of health. Commands that wait for a route that is left come back inside this call. */
void routes_reconsider(struct volume_queue *queue);
/* Has the route validated again while it stays in use, at a limited rate. */
void routes_probe_meanwhile(struct volume_queue *queue, const struct route *route);
/* The route is up. This does nothing to its path. */
void routes_take_down(struct volume_queue *queue, struct route *route, enum block_path_end why);
/* Of the carriers. */
struct route *routes_least_loaded(struct volume_queue *queue);
/* The route is up, and its LUN has just shown the volume's disk. */
void routes_confirm(struct volume_queue *queue, struct route *route);

/* swap_check.c */
/* Before a request sends anything, if the volume has `swaps_silently` or a route is doubted. */
void swap_check_if_due(struct volume_queue *queue);
/* For a piece that has ended ahead of its route's check. Its `done` runs again later. */
void swap_check_keep(struct piece *piece, const struct block_result *result);
/* Has those pieces sent again whose route has gone down, or is no longer used. */
void swap_check_resend_stranded(struct volume_queue *queue);
void swap_check_destroy(struct volume_queue *queue);

/* health.c */
/* A command has failed on the route. That alone is not held against it. */
void health_note_fault(struct route *route, enum iserd_sickness symptom, struct iserd_answer answer);
/* Its latest fault was the route's own. */
void health_count_failure(struct volume_queue *queue, struct route *route);
void health_mark_sick(struct volume_queue *queue, struct route *route, enum iserd_sickness sickness);
void health_route_down(const struct volume_queue *queue, struct route *route, bool is_lost);
void health_route_up(struct volume_queue *queue, struct route *route);
/* Returns whether it needs another tick. */
bool health_tick(struct volume_queue *queue);

/* lag.c */
void lag_tick(struct volume_queue *queue);
/* Whether the route is late with a test READ that another one has passed. */
bool lag_test_is_late(struct volume_queue *queue, const struct route *route);
void lag_test_was_prompt(struct volume_queue *queue, const struct route *prompt);

/* route_test.c */
/* Does nothing if the route has a test in flight, or may carry no I/O. */
void route_test_send(struct volume_queue *queue, struct route *route);

/* retries.c */
void retries_note_failure(const struct piece *piece, enum block_outcome outcome);
/* If this is the command that had failed, the routes that failed it are blamed. */
void retries_note_success(const struct piece *piece);
/* These two are for a piece whose failure has been noted. */
bool retries_have_untried_route(const struct piece *piece);
bool retries_are_exhausted(const struct piece *piece, enum block_outcome outcome);
/* For a request with a failed command. The queue has a route. */
struct route *retries_choose_route(const struct volume_request *request);
/* A pass has failed. Sets the pause before the next. */
void retries_count(struct volume_request *request);
/* The request has waited for a path, a fence or a replay. This may set a pause. */
void retries_resume_after_outage(struct volume_request *request);
/* A command of the replay has failed, and its path has gone down with it. */
void retries_note_broken_replay(struct volume *volume);

/* problems.c */
/* The piece fails its request. `words` is a constant. */
void volume_problems_note_failure(const struct piece *piece, enum iserd_export_cause cause,
				  const char *words);
void volume_problems_note_protection(struct volume_queue *queue, const struct block_request *write);
void volume_problems_note_stuck_replay(struct volume_queue *queue);
void volume_problems_note_lost_write(struct volume_queue *queue);
/* Only needed while a problem goes on. */
void volume_problems_note_success(const struct volume_request *request);
/* Whether a request has lately waited in vain for the store to serve these blocks. */
bool volume_problems_know_bad_block(const struct piece *piece);
/* Returns whether it needs another tick. */
bool volume_problems_tick(struct volume_queue *queue);

/* request.c */
/* The only place where a request changes its state, and joins or leaves that state's list. */
void request_set_state(struct volume_request *request, enum iserd_request_state state);
/* Starts the first pass. A write has had its turn, and has any room that it needs in the journal. */
void request_begin(struct volume_request *request);
/* The request has no state, and is at its own queue. Gives up all that it holds, and runs `done`. */
void request_complete(struct volume_request *request);
void request_piece_ended(struct volume_request *request);
void request_resume_parked(struct volume_queue *queue);
/* Sends what it can. It never ends the request: with nothing in flight, the request is left waiting. */
void request_advance(struct volume_request *request);

/* writers.c */
void writers_join(struct volume_request *request);
void writers_leave(struct volume_request *request);
/* Begins the writes that those of other queues no longer block. */
void writers_recheck(struct volume *volume);

/* in_doubt.c */
void in_doubt_add(const struct piece *piece);
/* When the last in-doubt write to the request's blocks expires; not after now if there is none. */
uint64_t in_doubt_expiry(const struct volume_request *request);
/* The volume is closing. Its in-doubt writes stay with the peer, for the control plane to collect. */
void in_doubt_release(struct volume *volume);

/* piece.c */
/* Sends the request's next piece and advances its cursor. False if its share allows none now. */
bool piece_issue(struct volume_request *request);

/* outcomes.c */
enum piece_action {
	PIECE_DONE,
	PIECE_RESEND, /* at once, and without counting a retry */
	PIECE_RETRY,  /* after a pause, and within a bound */
	PIECE_FAIL,   /* the request's error is set */
	PIECE_WAIT,   /* it has not ended yet, and its `done` runs again */
};

/* Notes what the result says about the disk, and decides what becomes of the piece's range. */
enum piece_action outcome_apply(struct piece *piece, const struct block_result *result);

/* limits.c */
/* After `args` has changed. */
void limits_configure(struct volume *volume);
/* How the request's next whole blocks are served. Only a trim can be left with no method. */
enum block_method limits_method(const struct volume_request *request);
uint32_t limits_longest(const struct volume_request *request, enum block_method method);
/* Whether the piece's range should be sent again, because shorter commands or other ones may serve it. */
bool limits_try_another_way(const struct piece *piece, enum block_refusal refusal);
/* For a request with a trial and nothing in flight. It may move the cursor back. */
void limits_review_trial(struct volume_request *request);

/* cache.c */
/* After `args` has changed. */
void cache_configure(struct volume *volume, enum iserd_write_cache before);
bool cache_needs_flush(const struct volume *volume);
void cache_flushed(const struct piece *piece);
/* For a refused flush. Returns true if that only shows that there is nothing to flush. */
bool cache_accept_refusal(const struct piece *piece);

static inline bool cache_may_hold_writes(const struct volume *volume)
{
	const struct cache *cache = &volume->cache;
	if (volume->args.write_cache == ISERD_CACHE_OFF)
		return cache->times_turned_off != cache->flushed_after_turning_off;
	return cache->exists || !cache->lacks_flush;
}

/* lost_writes.c */
/* The paths' `write_lost`. */
void lost_writes_add(void *queue);
/* The store has failed a flush that no client asked for, while there were unflushed writes. */
void lost_writes_unasked_flush_failed(struct volume *volume);
/* Whether another flush may have taken the error that one which has just succeeded should have met. */
bool lost_writes_may_be_hidden(const struct volume *volume);
/* Sets or clears the flush's `has_flush_error`. */
void lost_writes_suspect(struct volume_request *flush, bool is_suspected);
/* A target need not report a failed flush twice, so a failure that no client saw is kept for them. */
void lost_writes_flush_failed(struct volume_request *flush);
/* For a flush that has succeeded. Writes that await one start over if another queue has met an error. */
void lost_writes_catch_up(struct volume *volume);
/* Fails a client's flush if a write was lost that no flush had reported when this one was submitted. */
void lost_writes_report(struct volume_request *flush);

/* journal.c */
int journal_init(struct volume *volume);
void journal_destroy(struct journal *journal);
/* Calls request_begin, now or once there is room. */
void journal_reserve(struct volume_request *request);
/* Keeps a write that has succeeded, or gives its room back. */
void journal_settle(struct volume_request *request);
/* A flush has covered the writes up to this number. Returns an errno value if a replay had failed. */
int journal_flushed(struct volume *volume, uint64_t covered);
void journal_rewind(struct journal *journal);
/* The target may have lost any of the writes, and they are not sent again before the next flush. */
void journal_give_up(struct journal *journal);
/* Whether this is a read of blocks whose last write the target may lack, because its replay has failed. */
bool journal_forbids_read(const struct volume_request *request);
void journal_replay_if_due(struct volume *volume);

static inline bool volume_keeps_journal(const struct volume *volume)
{
	return volume->args.durability == ISERD_DURABILITY_REPLAY;
}

/* Sets a counter that several queues share, unless it is higher. Returns what it was. */
static inline uint64_t raise_to(_Atomic uint64_t *counter, uint64_t value)
{
	uint64_t old = *counter;
	while (old < value && !atomic_compare_exchange_weak(counter, &old, value))
		;
	return old;
}

/* Whether the request shares a block with this range of bytes. */
static inline bool request_overlaps(const struct volume_request *request, uint64_t start, uint64_t end)
{
	uint64_t size = request->volume->args.block_size;
	return align_down(start, size) < request->end && align_down(request->start, size) < end;
}

/* For a piece that reads or writes: whether it covers only part of a block. */
static inline bool piece_is_partial(const struct piece *piece)
{
	return piece->command.length < piece->request->volume->args.block_size;
}
