/* What the files of the target session share. Transports see only target_session.h. */
#pragma once

#include "scsi/target_session.h"

/*
 * Reads are held while this much data-in is ready and unsent. A store in memory answers at once. Without the
 * limit, a deep queue would be read out whole, through cold buffers, before its first byte was sent.
 */
#define UNSENT_LIMIT (512 * KIB)
/* The LUNs' shares of the buffers, together. One command may exceed either limit by any amount. */
#define RESERVED_BYTES (2 * MIB)
#define BORROWED_BYTES ((uint64_t)DISK_MAX_TRANSFER - RESERVED_BYTES)

/* The disk orders only executed commands, so the order around an ORDERED one must be kept until then. */
static inline bool must_await_turn(const struct target_task *task)
{
	const struct target_share *share = task->share;
	return share->ordered || (task->disk.attribute == DISK_ORDERED && share->gathering) ||
	       (task->disk.direction == SCSI_DATA_IN && task->session->unsent >= UNSENT_LIMIT);
}

/* The LUN's own bytes count too, since some may be in buffers that have been replaced. */
static inline bool may_borrow_bytes(const struct target_task *task)
{
	return task->session->buffers->claimed < BORROWED_BYTES && task->share->bytes < BORROWED_BYTES;
}

/* target_task.c */

extern const struct disk_nexus_handler target_disk_handler;
void target_serve_queues(struct task *serve);
/* Counts the command against its LUN's share, and claims its buffer. */
void target_start_gathering(struct target_task *task);
/* Moves a claim that waits to the buffers that the session uses now. */
void target_claim_again(struct target_task *task);
/* Answers a command that was held or throttled with TASK SET FULL. */
void target_command_refuse(struct target_task *task);
/* Ends every task that awaits the connection, which has closed. */
void target_end_tasks(struct target_session *session);

/* target_share.c */

void target_start_or_hold(struct target_task *task);
void target_unhold(struct target_task *task);
/* Starts or refuses held commands, one for each LUN in turn. */
void target_serve_shares(struct target_session *session);

/* target_throttle.c */

/* For a new command. True if it must wait, and then target_start_or_hold follows later. */
bool target_throttle(struct target_task *task);
void target_unthrottle(struct target_task *task);

/* target_overdue.c */

/* The task gives up its place in the transport's flow control, unless memory is short. */
void target_set_aside(struct target_task *task);
void target_scan_tasks(struct timer *timer);
void target_restart_scans(struct target_session *session);
/* The disk has finished with an overdue task. */
void target_end_overdue(struct target_task *task);
/* Replaces the buffers if need be. `oldest_claim` is the age of a claim that waits, or 0. */
void target_check_buffers(struct target_session *session, uint32_t oldest_claim);
void target_free_additions(struct target_session *session);

/* A task has begun to wait. */
static inline void target_start_scans(struct target_session *session)
{
	if (unlikely(!timer_is_running(&session->scan_timer)))
		target_restart_scans(session);
}
