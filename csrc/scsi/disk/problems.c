/* A problem is logged when it begins and when it is over. Good I/O does no work here. */
#include "scsi/disk/problems.h"

#include <errno.h>
#include <inttypes.h>

#include "base/log.h"
#include "scsi/disk/lun.h"
#include "scsi/disk/task.h"

#define REVIEW_INTERVAL SECOND
#define STUCK_AFTER (5 * SECOND)
/* A full store still takes writes to blocks that it has, so one success does not end a problem. */
#define OVER_AFTER_SUCCESS (5 * SECOND)
#define OVER_AFTER_SILENCE (60 * SECOND)

static enum iserd_lun_cause cause_of(const struct block_request *block)
{
	if (block->op == BLOCK_READ || block->op == BLOCK_STATUS)
		return ISERD_LUN_READ_ERROR;
	if (block->error == ENOSPC || block->error == EDQUOT || block->error == EFBIG)
		return ISERD_LUN_FULL;
	return block->error == EROFS || block->error == EPERM ? ISERD_LUN_WRITE_PROTECTED
							      : ISERD_LUN_WRITE_ERROR;
}

enum sense problems_sense(const struct block_request *block)
{
	static const enum sense by_cause[ISERD_LUN_CAUSES] = {
		[ISERD_LUN_FULL] = SENSE_OUT_OF_SPACE,
		[ISERD_LUN_WRITE_PROTECTED] = SENSE_WRITE_PROTECTED,
		[ISERD_LUN_READ_ERROR] = SENSE_READ_ERROR,
		[ISERD_LUN_WRITE_ERROR] = SENSE_WRITE_ERROR,
	};
	return by_cause[cause_of(block)];
}

static uint64_t good_bytes(const struct disk_lun *lun, enum iserd_lun_cause cause)
{
	uint64_t bytes = 0;
	lun_for_each_part(part, lun)
		bytes += part->stats.kinds[cause == ISERD_LUN_READ_ERROR ? ISERD_IO_READ : ISERD_IO_WRITE]
				 .bytes;
	return bytes;
}

/* True if the problem was not going on. */
static bool note(struct iserd_lun_problem *record, uint64_t since, uint64_t now)
{
	bool begins = !record->ongoing;
	if (begins)
		*record = (struct iserd_lun_problem){.since = since, .ongoing = true};
	record->last = max64(record->last, now);
	return begins;
}

void problems_note_failure(struct lun_queue *part, const struct block_request *block)
{
	struct disk_lun *lun = part->lun;
	INVARIANT(target_is_locked(lun->target));
	struct lun_problems *problems = &lun->problems;
	enum iserd_lun_cause cause = cause_of(block);
	struct iserd_lun_problem *record = &problems->records[cause];
	uint64_t now = part->queue->reactor->now;
	bool begins = note(record, now, now);
	record->count++;
	record->error = block->error;
	record->offset = block->offset;
	problems->good_bytes[cause] = good_bytes(lun, cause);

	int flush_error = lun->store->flush_error;
	if (flush_error && (block->op == BLOCK_FLUSH || block->flags & BLOCK_FUA)) {
		if (!problems->logged_flush_error)
			log_error(
				"%s: a flush failed: %s; writes may be lost, so every later flush fails too",
				lun->args.name, errno_text(flush_error));
		problems->logged_flush_error = true;
	} else if (begins) {
		log_error("%s: cannot %s %" PRIu64 " bytes at offset %" PRIu64 ": %s", lun->args.name,
			  cause == ISERD_LUN_READ_ERROR ? "read" : "write", (uint64_t)block->length,
			  block->offset, errno_text(block->error));
	}
	if (!timer_is_running(&part->review))
		problems_start_review(part);
}

/* Returns whether it goes on. */
static bool review_failures(struct disk_lun *lun, const struct disk_queue *queue, enum iserd_lun_cause cause)
{
	struct iserd_lun_problem *record = &lun->problems.records[cause];
	bool has_succeeded = good_bytes(lun, cause) != lun->problems.good_bytes[cause];
	uint64_t quiet = queue_time_since(queue, record->last);
	if (record->ongoing && quiet >= (has_succeeded ? OVER_AFTER_SUCCESS : OVER_AFTER_SILENCE)) {
		record->ongoing = false;
		log_info("%s: no %s has failed for %" PRIu64 " s, after %" PRIu64 " did (%s)", lun->args.name,
			 cause == ISERD_LUN_READ_ERROR ? "read" : "write", quiet / SECOND, record->count,
			 errno_text(record->error));
	}
	return record->ongoing;
}

/* Returns whether the store has any request, or still counts as stuck. */
static bool review_requests(struct disk_lun *lun, const struct disk_queue *queue)
{
	uint64_t oldest = lun->flushing ? lun->flush_submitted : FOREVER;
	uint64_t stuck = queue_time_since(queue, oldest) >= STUCK_AFTER;
	lun_for_each_task(task, lun) {
		oldest = min64(oldest, task->submitted);
		stuck += queue_time_since(queue, task->submitted) >= STUCK_AFTER;
	}
	struct iserd_lun_problem *record = &lun->problems.records[ISERD_LUN_STUCK];
	if (stuck) {
		if (note(record, oldest, queue->reactor->now))
			log_warn("%s is stuck: its store has not answered a request for %" PRIu64 " s",
				 lun->args.name, queue_time_since(queue, oldest) / SECOND);
		record->count = max64(record->count, stuck);
	} else if (record->ongoing && queue->reactor->now >= record->last) {
		record->ongoing = false;
		log_info("%s: its store answers again, after %" PRIu64 " s", lun->args.name,
			 queue_time_since(queue, record->since) / SECOND);
	}
	return oldest != FOREVER || record->ongoing;
}

static void review(struct timer *timer)
{
	struct lun_queue *part = container_of(timer, struct lun_queue, review);
	queue_lock_all(part->queue);
	bool goes_on = review_requests(part->lun, part->queue);
	for (enum iserd_lun_cause cause = ISERD_LUN_FULL; cause < ISERD_LUN_CAUSES; cause++)
		goes_on |= review_failures(part->lun, part->queue, cause);
	queue_unlock(part->queue);
	if (goes_on)
		problems_start_review(part);
}

void problems_start_review(struct lun_queue *part)
{
	part->review.fire = review;
	timer_start(part->queue->reactor, &part->review, REVIEW_INTERVAL);
}
