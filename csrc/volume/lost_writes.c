/*
 * A target can report that it has lost a write which it had acknowledged, and need not say which one. With
 * a journal the unflushed writes are sent again. Otherwise the next flush fails, as fsync does on Linux.
 */
#include <errno.h>

#include "volume/internal.h"

/* After this many replays that no flush has confirmed, the store is taken to refuse the writes. */
#define MOST_REPLAYS 3

static void tell_owners(struct volume *volume)
{
	volume->changed(volume);
	if (volume->member)
		group_tell(volume->member, ALL_QUEUES, NEWS_LOST_WRITES);
}

static void count_loss(struct volume *volume)
{
	volume->counts->losses++;
	volume_problems_note_lost_write(&volume->queue);
	tell_owners(volume);
}

/* The caller changes this queue's epoch. The others do that in lost_writes_catch_up. */
static void count_error(struct volume *volume)
{
	volume->counts->errors++;
	volume->errors_seen++;
}

void lost_writes_catch_up(struct volume *volume)
{
	uint32_t errors = volume->counts->errors;
	volume->epoch += errors != volume->errors_seen;
	volume->errors_seen = errors;
}

static void lose_writes(struct volume *volume, const char *sign)
{
	bool has_copies = !list_is_empty(&volume->journal.list);
	if (has_copies && volume->journal.replays_after_loss == MOST_REPLAYS) {
		journal_give_up(&volume->journal);
		volume_problems_note_lost_write(&volume->queue);
		volume_warn(volume, "the target keeps losing writes that it has acknowledged; flushes fail");
		return;
	}
	count_error(volume);
	if (has_copies)
		volume->journal.replays_after_loss++;
	else
		count_loss(volume);
	volume_warn(volume, "the target %s; %s", sign,
		    has_copies ? "sending the unflushed writes again" : "the next flush fails");
	/* This also repeats each write that is waiting for a flush of its own. */
	volume_suspect_restart(volume);
}

void lost_writes_add(void *queue)
{
	lose_writes(((struct volume_queue *)queue)->volume,
		    "has lost a write that it had acknowledged (a deferred error)");
}

void lost_writes_unasked_flush_failed(struct volume *volume)
{
	lose_writes(volume, "has failed a flush that no client asked for, and may have lost writes");
}

bool lost_writes_may_be_hidden(const struct volume *volume)
{
	const struct write_counts *counts = volume->counts;
	return counts->suspected ||
	       (counts->drain_flushes && volume->queue.reactor->now < counts->drain_flushes_until);
}

void lost_writes_suspect(struct volume_request *flush, bool is_suspected)
{
	struct volume *volume = flush->volume;
	if (flush->retries.has_flush_error == is_suspected)
		return;
	flush->retries.has_flush_error = is_suspected;
	if (is_suspected)
		volume->counts->suspected++;
	else
		volume->counts->suspected--;
	tell_owners(volume);
}

void lost_writes_flush_failed(struct volume_request *flush)
{
	struct volume *volume = flush->volume;
	bool is_clients_flush = flush->origin == FROM_CLIENT && flush->block.op == BLOCK_FLUSH;
	if (flush->origin == FROM_OWNER)
		count_loss(volume);
	if (flush->origin != FROM_OWNER && !is_clients_flush && volume_has_unflushed_writes(volume)) {
		lost_writes_unasked_flush_failed(volume);
	} else {
		/* The error may be that of a write that awaits its own flush. */
		count_error(volume);
		volume->epoch++;
	}
	lost_writes_suspect(flush, false);
}

void lost_writes_report(struct volume_request *flush)
{
	struct write_counts *counts = flush->volume->counts;
	uint32_t losses = counts->losses;
	if (flush->losses_reported == losses)
		return;
	/* If another queue has just stored a higher count, one more flush fails. None is spared that should.
	 */
	counts->losses_reported = losses;
	flush->block.error = EIO;
	tell_owners(flush->volume);
}
