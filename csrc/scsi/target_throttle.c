/*
 * Commands that wait for a limit, in a queue for each LUN of the session.
 *
 * They wait before they get a buffer or count against their LUN's share, and the disk has not run them. So an
 * abort, a logout or a new login drops them at once, and they are never overdue. Beside other LUNs, all but a
 * few are set aside, which leaves the window to those.
 *
 * A command is refused if it would wait until its initiator timed it out, or if nothing else keeps the window
 * open. TASK SET FULL makes the initiator send fewer.
 *
 * An initiator that has lost this connection may send its writes again on another, and go on. The copies that
 * wait here would then land on newer data. So a silent initiator is pinged, and without an answer its writes
 * are refused, well before a host would give up the path.
 */
#include "scsi/target_internal.h"

/* Initiators commonly time a command out after 30 s. */
#define LONGEST_WAIT_SECONDS 20
/* For each session. Each needs a task of its own, and no initiator has as many tags. */
#define MOST_SET_ASIDE 256
#define PING_AFTER SECOND
#define PING_TIMEOUT (2 * SECOND)

static struct target_task *oldest_of(const struct target_throttle *throttle)
{
	return list_first(&throttle->tasks, struct target_task, node);
}

static struct target_task *newest_of(const struct target_throttle *throttle)
{
	return container_of(throttle->tasks.head.prev, struct target_task, node);
}

void target_unthrottle(struct target_task *task)
{
	struct target_throttle *throttle = &task->share->throttle;
	INVARIANT(task->state == TARGET_THROTTLED && throttle->count);
	list_remove(&task->node);
	task->session->throttled_in_window -= !task->set_aside;
	throttle->bytes -= task->disk.length;
	throttle->ordered -= task->disk.attribute == DISK_ORDERED;
	if (!--throttle->count)
		timer_stop(&throttle->timer);
}

static bool has_neighbours(const struct target_session *session)
{
	return disk_nexus_lun_count(session->nexus) > 1;
}

/* For the newest command. Others may share the limit, which only the age of the oldest shows. */
static bool must_refuse(const struct target_task *task)
{
	const struct target_session *session = task->session;
	const struct target_throttle *throttle = &task->share->throttle;
	if (throttle->count == 1 || task->receiving)
		return false;
	if (!task->set_aside && session->throttled_in_window > DISK_SHARES && has_neighbours(session))
		return true;
	return task->throttled_at > oldest_of(throttle)->throttled_at + LONGEST_WAIT_SECONDS * SECOND ||
	       disk_limits_take_longer(&task->disk, throttle->count, throttle->bytes, LONGEST_WAIT_SECONDS);
}

static bool initiator_may_have_left(struct target_session *session)
{
	uint64_t now = session->reactor->now;
	if (session->pinged_at > session->heard_at)
		return now - session->pinged_at >= PING_TIMEOUT;
	if (now - session->heard_at >= PING_AFTER && !target_session_is_closing(session)) {
		session->pinged_at = now;
		session->transport->ping(session, true);
	}
	return false;
}

static void refuse(struct target_task *task)
{
	target_unthrottle(task);
	target_command_refuse(task);
}

static void on_timer(struct timer *timer)
{
	struct target_throttle *throttle = container_of(timer, struct target_throttle, timer);
	struct target_session *session = oldest_of(throttle)->session;
	bool may_have_left = initiator_may_have_left(session);
	while (throttle->count && !target_session_is_closing(session)) {
		struct target_task *task = oldest_of(throttle);
		if (may_have_left && !task->receiving && disk_task_writes(&task->disk)) {
			refuse(task);
			continue;
		}
		uint64_t due = disk_task_pay(&task->disk, &throttle->claims);
		if (due) {
			timer_start(session->reactor, timer, due - session->reactor->now);
			break;
		}
		target_unthrottle(task);
		target_start_or_hold(task);
		if (task->state == TARGET_READY && !task->receiving)
			session->transport->fetch_data(task);
	}
	while (throttle->count && !target_session_is_closing(session) && must_refuse(newest_of(throttle)))
		refuse(newest_of(throttle));
}

static void enqueue(struct target_task *task)
{
	struct target_session *session = task->session;
	struct target_throttle *throttle = &task->share->throttle;
	if (!throttle->count++)
		list_init(&throttle->tasks);
	throttle->bytes += task->disk.length;
	throttle->ordered += task->disk.attribute == DISK_ORDERED;
	task->state = TARGET_THROTTLED;
	task->throttled_at = session->reactor->now;
	if (task->disk.attribute == DISK_HEAD_OF_QUEUE)
		list_prepend(&throttle->tasks, &task->node);
	else
		list_append(&throttle->tasks, &task->node);
	if (session->throttled_in_window >= DISK_SHARE_MAX && session->set_aside < MOST_SET_ASIDE &&
	    has_neighbours(session)) {
		target_set_aside(task);
		target_session_wake(session);
	}
	session->throttled_in_window += !task->set_aside;
}

/* A command that is free waits only to keep the order around an ORDERED one. */
static bool passes_queue(const struct target_task *task)
{
	uint8_t attribute = task->disk.attribute;
	bool keeps_order = attribute == DISK_ORDERED ||
			   (attribute != DISK_HEAD_OF_QUEUE && task->share->throttle.ordered);
	return !keeps_order && !disk_task_is_charged(&task->disk);
}

bool target_throttle(struct target_task *task)
{
	struct target_throttle *throttle = &task->share->throttle;
	struct reactor *reactor = task->session->reactor;
	if (!throttle->count) {
		uint64_t due = disk_task_pay(&task->disk, &throttle->claims);
		if (!due)
			return false;
		throttle->timer.fire = on_timer;
		timer_start(reactor, &throttle->timer, due - reactor->now);
	} else if (passes_queue(task)) {
		return false;
	}
	enqueue(task);
	return true;
}
