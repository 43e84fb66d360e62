/* A target session's life: setup, the watchdog and teardown. */
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "iserd/disk.h"
#include "scsi/target_internal.h"

/* A silent initiator is pinged after one whole tick, and times out two ticks later. */
#define TICK_SECONDS 15
#define PING_AT_TICK 2
#define TIMEOUT_AT_TICK 4

static void free_memory(struct target_session *session)
{
	arena_unmap(&session->shares);
	arena_unmap(&session->staging);
	free(session->tasks);
}

int target_session_init(struct target_session *session, struct disk_queue *disk, const struct disk_port *port,
			const struct disk_access *access)
{
	size_t staging_size = align_up((size_t)TARGET_TASKS * session->staging_size, ARENA_PAGE);
	session->tasks = calloc((size_t)TARGET_TASKS, session->transport->task_size);
	int error = session->tasks ? arena_map(&session->staging, staging_size) : ENOMEM;
	if (!error)
		error = arena_map(&session->shares, ISERD_LUNS * sizeof(struct target_share));
	if (!error)
		session->nexus = disk_nexus_create(disk, port, access, &target_disk_handler);
	if (!session->nexus) {
		free_memory(session);
		return error ? error : ENOMEM;
	}
	/* Most sessions touch only the first few pages. */
	(void)madvise(session->staging.base, staging_size, MADV_NOHUGEPAGE);
	arena_avoid_huge_pages(&session->shares);
	list_init(&session->free_tasks);
	list_init(&session->spares);
	list_init(&session->waiting);
	list_init(&session->added_buffers);
	list_init(&session->backlog);
	session->serve.run = target_serve_queues;
	session->scan_timer.fire = target_scan_tasks;
	session->buffers = session->first_buffers;
	session->task_count = TARGET_TASKS;
	for (; session->free_count < TARGET_TASKS; session->free_count++) {
		struct target_task *task = target_task_at(session, session->free_count);
		*task = (struct target_task){.session = session, .index = session->free_count};
		task->staging = session->staging.base + (size_t)task->index * session->staging_size;
		list_append(&session->free_tasks, &task->node);
	}
	return 0;
}

void target_session_set_access(struct target_session *session, const struct disk_access *access)
{
	if (!session->draining)
		disk_nexus_set_access(session->nexus, access);
}

/* The watchdog. */

bool target_session_is_busy(const struct target_session *session)
{
	for (uint32_t i = 0; i < session->task_count; i++)
		if (target_task_is_in_task_set(target_task_at(session, i)))
			return true;
	return session->unsent || disk_nexus_reserves(session->nexus);
}

static void on_tick(struct timer *timer)
{
	struct target_session *session = container_of(timer, struct target_session, watchdog);
	if (target_session_is_closing(session))
		return;
	timer_start(session->reactor, timer, TICK_SECONDS * SECOND);
	session->ticks++;
	/* An initiator whose logout waits for a store has nothing more to say, and gets no ping. */
	session->silent_ticks = session->draining && !session->drained ? 0 : session->silent_ticks + 1;
	if (session->silent_ticks >= TIMEOUT_AT_TICK) {
		struct reason why = {0};
		reason_set(&why, "the initiator has not answered a ping for %u s",
			   (session->silent_ticks - PING_AT_TICK) * TICK_SECONDS);
		session->transport->timed_out(session, session->silent_ticks * TICK_SECONDS, why.text);
	} else if (session->silent_ticks == PING_AT_TICK || session->ticks == PING_AT_TICK) {
		session->transport->ping(session, session->silent_ticks == PING_AT_TICK);
	}
}

void target_session_start_watchdog(struct target_session *session)
{
	session->watchdog.fire = on_tick;
	timer_start(session->reactor, &session->watchdog, TICK_SECONDS * SECOND);
}

/* Teardown. The session ends once it has both closed and drained, in either order. */

static void end(struct target_session *session)
{
	INVARIANT(session->free_count == session->task_count && !session->set_aside);
	INVARIANT(!session->active && !session->held_count && !session->aborted_tasks && !session->unsent);
	INVARIANT(!session->throttled_in_window);
	task_cancel(&session->serve);
	timer_stop(&session->scan_timer);
	disk_nexus_destroy(session->nexus);
	target_free_additions(session);
	free_memory(session);
	session->transport->ended(session);
}

static void on_drained(struct disk_barrier *barrier)
{
	struct target_session *session = container_of(barrier, struct target_session, drain);
	session->drained = true;
	if (session->closed)
		end(session);
	else
		session->transport->managed(session->logout, TARGET_COMPLETE);
}

static void drain(struct target_session *session)
{
	session->draining = true;
	session->drain.confirmed = on_drained;
	disk_nexus_drain(session->nexus, &session->drain);
}

void target_log_out(struct target_task *task)
{
	INVARIANT(task->state == TARGET_TAKEN && !task->session->draining);
	task->state = TARGET_MANAGING;
	task->session->logout = task;
	drain(task->session);
}

void target_session_closed(struct target_session *session)
{
	INVARIANT(!session->closed);
	session->closed = true;
	timer_stop(&session->watchdog);
	target_end_tasks(session);
	if (session->drained)
		end(session);
	else if (!session->draining)
		drain(session);
}
