/*
 * Makes up for what stuck stores keep, so that no number of them uses up a session.
 *
 * A timer scans tasks that wait. A command that the disk has had for too long is overdue, and so is task
 * management that waits for one. Each is set aside: it gives up its place in the transport's flow control,
 * and the session gets another task. If overdue commands keep buffers that others need, the session gets
 * other buffers. The shares bound all of this. It is the only work for I/O that allocates.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "scsi/target_internal.h"

#define SCAN_INTERVAL (250 * MILLISECOND)
/* A task's age counts the scans that have seen it wait. The first may come at once. */
#define OVERDUE_AGE (DISK_OVERDUE / SCAN_INTERVAL + 1)
#define MOST_AGE (10 * SECOND / SCAN_INTERVAL)
#define SLOW_GRACE (2 * SECOND)
/* A session adds at most one set of buffers for each LUN, and this many more. */
#define SPARE_BUFFERS 2

struct added_buffers {
	struct target_buffers buffers;
	struct target_session *session;
	struct list_node node;
	struct fabric_arena registration;
};

/* Tasks. */

static bool add_task(struct target_session *session)
{
	size_t task_size = session->transport->task_size, added = session->task_count - TARGET_TASKS;
	struct target_task **table = reallocarray(session->added_tasks, added + 1, sizeof(void *));
	if (!table)
		return false;
	session->added_tasks = table;
	struct target_task *task = table[added] = malloc(task_size + session->staging_size);
	if (!task)
		return false;
	memset(task, 0, task_size);
	task->session = session;
	task->index = session->task_count++;
	task->staging = (uint8_t *)task + task_size;
	list_append(&session->free_tasks, &task->node);
	session->free_count++;
	return true;
}

void target_set_aside(struct target_task *task)
{
	struct target_session *session = task->session;
	if (task->set_aside || target_session_is_closing(session) ||
	    (session->task_count == TARGET_TASKS + session->set_aside && !add_task(session)))
		return;
	task->set_aside = true;
	session->set_aside++;
	session->transport->set_aside(task);
}

/* The ID of a LUN that has gone may be given to another, which starts with a whole share. */
static void move_to_no_lun(struct target_task *task)
{
	struct target_share *from = task->share, *to = &task->session->no_lun;
	from->active--;
	from->overdue--;
	from->bytes -= task->buffer_size;
	to->active++;
	to->overdue++;
	to->bytes += task->buffer_size;
	task->share = to;
}

static void check_command(struct target_task *task)
{
	bool has_lun = disk_task_has_lun(&task->disk);
	if (has_lun && !task->overdue && disk_nexus_lun_count(task->session->nexus) == 1)
		return;
	if (!task->overdue) {
		task->overdue = true;
		task->share->overdue++;
		task->buffers->overdue += task->buffer_size;
	}
	if (!has_lun)
		move_to_no_lun(task);
	target_set_aside(task);
}

static void check_management(struct target_task *task)
{
	task->share->managing += !task->overdue;
	task->overdue = true;
	target_set_aside(task);
}

void target_end_overdue(struct target_task *task)
{
	task->overdue = false;
	if (task->state == TARGET_MANAGING) {
		task->share->managing--;
	} else {
		task->share->overdue--;
		task->share->slow_until = task->session->reactor->now + SLOW_GRACE;
		task->buffers->overdue -= task->buffer_size;
	}
}

/* Buffers. */

static void use_buffers(struct target_session *session, struct target_buffers *buffers)
{
	session->buffers = buffers;
	for (uint32_t i = 0; i < session->task_count; i++)
		if (target_task_at(session, i)->state == TARGET_CLAIMING)
			target_claim_again(target_task_at(session, i));
	target_session_wake(session);
}

static void on_registered(struct fabric_arena *registration)
{
	struct added_buffers *added = container_of(registration, struct added_buffers, registration);
	added->session->is_registering = false;
	use_buffers(added->session, &added->buffers);
}

static bool add_buffers(struct target_session *session)
{
	struct added_buffers *added = calloc(1, sizeof *added);
	if (!added)
		return false;
	if (target_buffers_init(&added->buffers, session->first_buffers->arena.size)) {
		target_buffers_destroy(&added->buffers);
		free(added);
		return false;
	}
	log_info("a session gets other buffers, since stores that do not answer keep %" PRIu64
		 " KiB of its own",
		 session->buffers->overdue / KIB);
	added->session = session;
	added->registration = (struct fabric_arena){.arena = added->buffers.arena, .added = on_registered};
	list_append(&session->added_buffers, &added->node);
	session->is_registering = session->fabric && !fabric_add_arena(session->fabric, &added->registration);
	if (!session->is_registering)
		use_buffers(session, &added->buffers);
	return true;
}

/* False if the session has no others, and can get none. */
static bool replace_buffers(struct target_session *session)
{
	struct target_buffers *free_buffers = session->first_buffers->overdue ? NULL : session->first_buffers;
	uint32_t count = 0;
	list_for_each(added, &session->added_buffers, struct added_buffers, node) {
		count++;
		if (!free_buffers && !added->buffers.overdue)
			free_buffers = &added->buffers;
	}
	if (!free_buffers)
		return count < disk_nexus_lun_count(session->nexus) + SPARE_BUFFERS && add_buffers(session);
	use_buffers(session, free_buffers);
	return true;
}

static bool holds_healthy_lun(const struct target_session *session)
{
	list_for_each(share, &session->waiting, struct target_share, node)
		if (!share->overdue)
			return true;
	return false;
}

/* Whether it is plain without waiting that overdue commands keep what others need. */
static bool is_short_of_buffers(const struct target_session *session)
{
	const struct target_buffers *buffers = session->buffers;
	const struct buffer *next = list_first(&buffers->pool.waiters, struct buffer, waiting);
	if (buffers->overdue >= BORROWED_BYTES / 2)
		return next || holds_healthy_lun(session);
	return next && next->size + buffers->overdue > buffers->arena.size;
}

void target_check_buffers(struct target_session *session, uint32_t oldest_claim)
{
	if (!session->buffers->overdue || session->is_registering ||
	    (oldest_claim < OVERDUE_AGE && !is_short_of_buffers(session)))
		return;
	/* A new session has new buffers, and the disk lets none of its commands into the stuck stores. */
	if (!replace_buffers(session) && oldest_claim >= MOST_AGE)
		session->transport->close(session, "stores that do not answer have all of its buffers");
}

/* The scan. */

static bool is_waiting(const struct target_task *task)
{
	return task->state == TARGET_CLAIMING || task->state == TARGET_EXECUTING ||
	       (task->state == TARGET_MANAGING && task != task->session->logout);
}

void target_scan_tasks(struct timer *timer)
{
	struct target_session *session = container_of(timer, struct target_session, scan_timer);
	bool goes_on = session->held_count;
	uint32_t oldest_claim = 0;
	for (uint32_t i = 0; i < session->task_count; i++) {
		struct target_task *task = target_task_at(session, i);
		if (!is_waiting(task))
			continue;
		goes_on = true;
		if (task->age < MOST_AGE)
			task->age++;
		if (task->state == TARGET_CLAIMING)
			oldest_claim = max32(oldest_claim, task->age);
		else if (task->age >= OVERDUE_AGE && task->state == TARGET_EXECUTING)
			check_command(task);
		else if (task->age >= OVERDUE_AGE)
			check_management(task);
	}
	if (goes_on)
		timer_start(session->reactor, timer, SCAN_INTERVAL);
	if (!goes_on || target_session_is_closing(session))
		return;
	target_check_buffers(session, oldest_claim);
	target_session_wake(session);
}

void target_restart_scans(struct target_session *session)
{
	timer_start(session->reactor, &session->scan_timer, SCAN_INTERVAL);
}

void target_free_additions(struct target_session *session)
{
	for (uint32_t i = TARGET_TASKS; i < session->task_count; i++)
		free(target_task_at(session, i));
	free(session->added_tasks);
	for (struct added_buffers *added;
	     (added = list_pop(&session->added_buffers, struct added_buffers, node));) {
		target_buffers_destroy(&added->buffers);
		free(added);
	}
}
