/*
 * A target that restarts may lose its cache, and then still acknowledge a flush. So each
 * acknowledged write is kept until a flush covers it, and whenever the routes change, all of them are
 * sent again, in order, before anything else. A flush counts only if the routes did not change meanwhile.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "volume/internal.h"

struct journal_record {
	struct list_node node;
	struct buffer buffer;
	uint64_t number; /* `writes_done` after it */
	struct block_request
		block; /* the write, with `data` in `buffer` and the `error` of its last replay */
};

static void begin_without_record(struct volume_request *request)
{
	request->commit = COMMIT_BY_FLUSH;
	request_begin(request);
}

static void flush_if_full(struct volume *volume);

static void on_flushed(struct block_request *block)
{
	struct volume *volume = container_of(block, struct volume, journal.flush.block);
	struct journal *journal = &volume->journal;
	journal->flushing = false;
	if (!block->error) {
		flush_if_full(volume);
		return;
	}
	/* No room will be freed. Each waiting write tries a flush of its own, and so meets the error. */
	for (struct buffer *claim; (claim = list_pop(&journal->pool.waiters, struct buffer, waiting));)
		begin_without_record(container_of(claim, struct volume_request, record));
}

static void flush_if_full(struct volume *volume)
{
	struct journal *journal = &volume->journal;
	bool full = journal->bytes >= journal->arena.size / 2 || pool_has_waiters(&journal->pool);
	if (!full || !journal->bytes || journal->flushing)
		return;
	journal->flushing = true;
	journal->flush.block = (struct block_request){.op = BLOCK_FLUSH, .done = on_flushed};
	volume_submit_internal(volume, &journal->flush, FROM_JOURNAL);
}

static void on_room(struct buffer *buffer)
{
	request_begin(container_of(buffer, struct volume_request, record));
}

void journal_reserve(struct volume_request *request)
{
	struct volume *volume = request->volume;
	struct journal *journal = &volume->journal;
	if (likely(!volume_keeps_journal(volume)) || request->commit == COMMIT_BY_FLUSH) {
		request_begin(request);
		return;
	}
	uint64_t size = request->block.op == BLOCK_WRITE ? request->block.length : 1;
	request->record.granted = on_room;
	if (size > journal->arena.size / 2) {
		begin_without_record(request);
	} else if (pool_claim(&journal->pool, &request->record, (uint32_t)size)) {
		request_begin(request);
	} else {
		request_set_state(request, ISERD_AWAITS_JOURNAL);
		flush_if_full(volume);
	}
}

void journal_settle(struct volume_request *request)
{
	struct volume *volume = request->volume;
	struct journal *journal = &volume->journal;
	const struct block_request *block = &request->block;
	if (likely(!request->record.data))
		return;
	if (block->error) {
		pool_release(&journal->pool, &request->record);
		return;
	}
	struct journal_record *record =
		&journal->records[(size_t)(request->record.data - journal->arena.base) / ARENA_PAGE];
	*record = (struct journal_record){
		.buffer = request->record, .number = volume->writes_done, .block = *block};
	record->block.data = record->buffer.data;
	request->record.data = NULL;
	if (block->op == BLOCK_WRITE)
		memcpy(record->buffer.data, block->data, block->length);
	list_append(&journal->list, &record->node);
	journal->bytes += align_up(record->buffer.size, ARENA_PAGE);
	flush_if_full(volume);
}

int journal_flushed(struct volume *volume, uint64_t covered)
{
	struct journal *journal = &volume->journal;
	if (journal->failed) {
		/* The records stay and are sent again, so that a later flush can succeed. */
		if (volume->last_flush_sent)
			lost_writes_flush_failed(&volume->last_flush);
		volume_suspect_restart(volume);
		return EIO;
	}
	journal->replays_after_loss = 0;
	raise_to(&volume->counts->flushed, covered);
	for (struct journal_record *record;
	     (record = list_first(&journal->list, struct journal_record, node)) &&
	     record->number <= covered;) {
		list_remove(&record->node);
		journal->bytes -= align_up(record->buffer.size, ARENA_PAGE);
		/* Releasing may begin a write, which will take this record's place. */
		struct buffer buffer = record->buffer;
		pool_release(&journal->pool, &buffer);
	}
	return 0;
}

void journal_rewind(struct journal *journal)
{
	journal->next = list_first(&journal->list, struct journal_record, node);
	journal->failed = false;
	journal->is_incomplete = journal->next;
}

void journal_give_up(struct journal *journal)
{
	journal->failed = journal->is_incomplete = true;
	list_for_each(record, &journal->list, struct journal_record, node)
		record->block.error = EIO;
}

bool journal_forbids_read(const struct volume_request *request)
{
	const struct journal *journal = &request->volume->journal;
	bool is_outdated = false;
	if (!journal->failed || request->op != BLOCK_READ)
		return false;
	list_for_each(record, &journal->list, struct journal_record, node) {
		uint64_t start = record->block.offset, end = start + record->block.length;
		if (!request_overlaps(request, start, end))
			continue;
		if (record->block.error)
			is_outdated = true;
		else if (start <= request->start && request->end <= end)
			is_outdated = false;
	}
	return is_outdated;
}

static void on_replayed(struct block_request *block)
{
	struct volume *volume = container_of(block, struct volume, journal.replay.block);
	struct journal *journal = &volume->journal;
	journal->replaying = false;
	if (journal->replay.epoch == volume->epoch && volume->queue.best) {
		if (block->error)
			log_error("export %s: an unflushed write could not be sent again; flushes fail until "
				  "it is",
				  volume->name);
		journal->failed |= block->error != 0;
		volume->queue.stats.replayed_writes += !block->error;
		journal->next->block.error = block->error;
		journal->next = list_next(&journal->list, journal->next, struct journal_record, node);
		journal->is_incomplete = journal->next || journal->failed;
		if (!journal->next)
			journal->retries = (struct replay_retries){0};
	} else if (journal->replay.retries.failed) {
		retries_note_broken_replay(volume);
	}
	journal_replay_if_due(volume);
	if (!journal->replaying || journal->retries.are_exhausted)
		volume_kick(volume);
}

void journal_replay_if_due(struct volume *volume)
{
	struct journal *journal = &volume->journal;
	if (!journal->next || journal->replaying || volume->queue.pieces || !volume->queue.best)
		return;
	journal->replaying = true;
	journal->replay.block = journal->next->block;
	journal->replay.block.error = 0;
	journal->replay.block.done = on_replayed;
	volume_submit_internal(volume, &journal->replay, FROM_REPLAY);
}

int journal_init(struct volume *volume)
{
	struct journal *journal = &volume->journal;
	list_init(&journal->list);
	if (!volume_keeps_journal(volume))
		return 0;
	uint64_t size = align_up(volume->args.replay_size, ARENA_PAGE);
	journal->records = calloc(size / ARENA_PAGE, sizeof *journal->records);
	int error = journal->records ? arena_map(&journal->arena, size) : ENOMEM;
	return error ? error : pool_init(&journal->pool, journal->arena.base, size);
}

void journal_destroy(struct journal *journal)
{
	pool_destroy(&journal->pool);
	arena_unmap(&journal->arena);
	free(journal->records);
}
