/* A task's way through a target session: a buffer, data-out, the disk, data-in, status; and its abort. */
#include "base/bytes.h"
#include "iserd/disk.h"
#include "scsi/target_internal.h"

/* How many requests for task management may wait for a LUN's store, beyond one for each of its commands. */
#define SPARE_MANAGEMENT 16

struct target_task *target_task_take(struct target_session *session, uint64_t tag)
{
	INVARIANT(session->free_count && !session->closed);
	struct target_task *task = list_pop(&session->free_tasks, struct target_task, node);
	session->free_count--;
	task->state = TARGET_TAKEN;
	task->silenced = false;
	task->age = 0;
	task->tag = tag;
	task->outgoing = 0;
	return task;
}

/* Harmless on a task that is no active command. */
static inline void leave_share(struct target_task *task)
{
	struct target_buffers *buffers = task->buffers;
	if (unlikely(!buffers))
		return;
	task->buffers = NULL;
	task->session->active--;
	task->share->active--;
	task->share->bytes -= task->buffer_size;
	buffers->claimed -= task->buffer_size;
	pool_release(&buffers->pool, &task->buffer);
}

void target_task_free(struct target_task *task)
{
	struct target_session *session = task->session;
	INVARIANT(task->state != TARGET_FREE && !task->reads && !task->overdue &&
		  session->unsent >= task->outgoing);
	list_remove(&task->node);
	task->state = TARGET_FREE;
	session->unsent -= task->outgoing;
	leave_share(task);
	if (unlikely(task->set_aside)) {
		task->set_aside = false;
		session->set_aside--;
	}
	list_prepend(&session->free_tasks, &task->node);
	session->free_count++;
	if (unlikely(session->held_count || !list_is_empty(&session->backlog)))
		target_session_wake(session);
}

void target_task_queue(struct target_task *task, bool (*resume)(struct target_task *task))
{
	INVARIANT(!list_is_linked(&task->node));
	task->resume = resume;
	list_append(&task->session->backlog, &task->node);
	target_session_wake(task->session);
}

/* Getting a buffer. */

/* An address that is not valid gets some LUN's share. That does no harm, since its command ends at once. */
static struct target_share *share_of(const struct target_session *session, const uint8_t lun_field[8])
{
	return (struct target_share *)(void *)session->shares.base + get_be16(lun_field) % ISERD_LUNS;
}

static bool fetch_data(struct target_task *task)
{
	INVARIANT(task->state == TARGET_READY && !task->receiving);
	task->session->transport->fetch_data(task);
	return true;
}

static void on_granted(struct buffer *buffer)
{
	struct target_task *task = container_of(buffer, struct target_task, buffer);
	INVARIANT(task->state == TARGET_CLAIMING);
	task->state = TARGET_READY;
	task->age = 0;
	if (!task->receiving)
		target_task_queue(task, fetch_data);
}

static inline bool claim_buffer(struct target_task *task)
{
	task->buffers = task->session->buffers;
	task->buffers->claimed += task->buffer_size;
	return !task->buffer_size || pool_claim(&task->buffers->pool, &task->buffer, task->buffer_size);
}

void target_claim_again(struct target_task *task)
{
	task->buffers->claimed -= task->buffer_size;
	pool_release(&task->buffers->pool, &task->buffer);
	task->age = 0;
	if (claim_buffer(task))
		on_granted(&task->buffer);
}

void target_start_gathering(struct target_task *task)
{
	struct target_share *share = task->share;
	task->session->active++;
	share->active++;
	share->gathering++;
	share->ordered += task->disk.attribute == DISK_ORDERED;
	share->bytes += task->buffer_size;
	task->buffer.granted = on_granted;
	task->state = likely(claim_buffer(task)) ? TARGET_READY : TARGET_CLAIMING;
	if (likely(task->state == TARGET_READY))
		return;
	if (task->session->fabric && !target_session_is_closing(task->session))
		fabric_hurry(task->session->fabric);
	target_start_scans(task->session);
	if (task->buffers->overdue)
		target_session_wake(task->session);
}

/* The command is about to be executed or dropped. */
static inline void stop_gathering(struct target_task *task)
{
	struct target_share *share = task->share;
	INVARIANT(task->state >= TARGET_CLAIMING && task->state <= TARGET_FETCHING && share->gathering);
	share->gathering--;
	share->ordered -= task->disk.attribute == DISK_ORDERED;
	if (unlikely(share->held_count))
		target_session_wake(task->session);
}

void target_command_claim(struct target_task *task, uint32_t buffer_size)
{
	const struct target_session *session = task->session;
	INVARIANT(task->state == TARGET_TAKEN && buffer_size >= task->disk.length);
	task->buffer_size = buffer_size;
	task->share = share_of(session, task->disk.lun_field);
	if (unlikely(task->disk.is_limited | task->share->throttle.count) && target_throttle(task))
		return;
	if (likely(!session->held_count && session->active < TARGET_QUEUE_DEPTH - DISK_SHARES &&
		   may_borrow_bytes(task) && !must_await_turn(task)))
		target_start_gathering(task);
	else
		target_start_or_hold(task);
}

/* Work that has begun goes first: the backlog, and then the held commands. */
void target_serve_queues(struct task *serve)
{
	struct target_session *session = container_of(serve, struct target_session, serve);
	struct target_task *task;
	while (!target_session_is_closing(session) &&
	       (task = list_pop(&session->backlog, struct target_task, node))) {
		if ((task->state == TARGET_CONFIRMING && session->aborted_tasks) || !task->resume(task)) {
			list_prepend(&session->backlog, &task->node);
			break;
		}
	}
	if (target_session_is_closing(session))
		return;
	target_serve_shares(session);
	if (!target_session_is_closing(session))
		target_check_buffers(session, 0);
	if (session->transport->queues_served)
		session->transport->queues_served(session);
}

/* The disk, and the response. */

static bool send_response(struct target_task *task)
{
	const struct target_transport *transport = task->session->transport;
	return (task->offset == task->outgoing || transport->send_data(task)) && transport->send_status(task);
}

static inline void respond(struct target_task *task)
{
	struct target_session *session = task->session;
	task->state = TARGET_RESPONDING;
	task->offset = 0;
	task->outgoing = task->disk.direction == SCSI_DATA_IN ? min32(task->disk.transferred, task->room) : 0;
	session->unsent += task->outgoing;
	bool waits = !list_is_empty(&session->backlog) &&
		     (task->outgoing ? session->queues_data : session->queues_status);
	if (unlikely(waits || !send_response(task)))
		target_task_queue(task, send_response);
}

static void end_aborted(struct target_task *task)
{
	struct target_session *session = task->session;
	if (session->reports_aborts && !task->silenced && !target_session_is_closing(session)) {
		task->disk.status = SCSI_TASK_ABORTED;
		task->disk.sense_length = 0;
		task->disk.transferred = 0;
		respond(task);
	} else {
		session->transport->discard(task);
		target_task_free(task);
	}
	target_session_wake(session); /* it may have been the head of a queue */
}

static void on_done(struct disk_task *disk)
{
	struct target_task *task = container_of(disk, struct target_task, disk);
	INVARIANT(task->state == TARGET_EXECUTING);
	if (unlikely(task->overdue))
		target_end_overdue(task);
	struct target_session *session = task->session;
	if (unlikely(disk->aborted || target_session_is_closing(session))) {
		end_aborted(task);
		return;
	}
	if (unlikely(disk->sense_length) && disk_nexus_receipt_due(session->nexus))
		session->transport->ask_receipt(session, disk_nexus_receipt_due(session->nexus));
	respond(task);
}

void target_command_execute(struct target_task *task)
{
	INVARIANT(task->state != TARGET_CLAIMING && !task->reads && !list_is_linked(&task->node));
	stop_gathering(task);
	task->state = TARGET_EXECUTING;
	disk_task_execute(&task->disk, task->buffer.data, target_command_data_out(task));
	if (task->state == TARGET_EXECUTING)
		target_start_scans(task->session);
}

void target_command_fail(struct target_task *task, uint16_t asc_ascq)
{
	stop_gathering(task);
	disk_task_drop(&task->disk);
	disk_task_set_sense(&task->disk, SCSI_ABORTED_COMMAND, asc_ascq);
	task->disk.transferred = 0;
	respond(task);
}

void target_command_refuse(struct target_task *task)
{
	disk_task_drop(&task->disk);
	task->disk.status = SCSI_TASK_SET_FULL;
	task->disk.sense_length = 0;
	task->disk.transferred = 0;
	respond(task);
}

/* Aborts. */

/* Aborts a command that has not been executed. No RDMA Read can write to its buffer any more. */
static void drop(struct target_task *task)
{
	struct target_session *session = task->session;
	if (task->state == TARGET_THROTTLED)
		target_unthrottle(task);
	else if (task->state == TARGET_HELD)
		target_unhold(task);
	else
		stop_gathering(task);
	list_remove(&task->node);
	leave_share(task);
	bool was_awaited = task->aborted;
	session->aborted_tasks -= was_awaited;
	task->aborted = false;
	task->reads = 0;
	disk_task_drop(&task->disk);
	end_aborted(task);
	/* Its status must precede the task management response, which is in the backlog by now. */
	if (was_awaited && task->state == TARGET_RESPONDING && list_is_linked(&task->node)) {
		list_remove(&task->node);
		list_prepend(&session->backlog, &task->node);
	}
}

static void on_abort(struct disk_task *disk)
{
	struct target_task *task = container_of(disk, struct target_task, disk);
	if (!task->reads) {
		drop(task);
		return;
	}
	INVARIANT(task->state == TARGET_FETCHING && !task->aborted);
	list_remove(&task->node);
	task->aborted = true;
	task->session->aborted_tasks++;
	target_session_wake(task->session);
}

const struct disk_nexus_handler target_disk_handler = {on_done, on_abort};

bool target_command_read_done(struct target_task *task)
{
	INVARIANT(task->state == TARGET_FETCHING && task->reads);
	if (--task->reads)
		return false;
	if (likely(!task->aborted))
		return true;
	drop(task);
	return false;
}

/* Nobody can be told of its end, and it would keep the session for as long as a store is stuck. */
static void cancel_management(struct target_task *task)
{
	disk_barrier_cancel(&task->barrier);
	if (task->overdue)
		target_end_overdue(task);
}

/* Responses that will never be sent are freed too, as other sessions may be waiting for their buffers. */
void target_end_tasks(struct target_session *session)
{
	for (uint32_t i = 0; i < session->task_count; i++) {
		struct target_task *task = target_task_at(session, i);
		if (task->state == TARGET_FREE || task->state == TARGET_EXECUTING)
			continue;
		if (task->state == TARGET_MANAGING && task != session->logout)
			cancel_management(task);
		if (target_task_is_in_task_set(task))
			drop(task);
		else
			target_task_free(task);
	}
}

/* Task management. */

static void on_confirmed(struct disk_barrier *barrier)
{
	struct target_task *task = container_of(barrier, struct target_task, barrier);
	INVARIANT(task->state == TARGET_MANAGING);
	if (task->overdue)
		target_end_overdue(task);
	task->session->transport->managed(task, barrier->no_such_lun ? TARGET_NO_SUCH_LUN : TARGET_COMPLETE);
}

static struct target_task *find_command(const struct target_session *session, uint64_t tag)
{
	for (uint32_t i = 0; i < session->task_count; i++) {
		struct target_task *task = target_task_at(session, i);
		if (target_task_is_in_task_set(task) && task->tag == tag)
			return task;
	}
	return NULL;
}

void target_manage(struct target_task *task, enum disk_function function, const uint8_t lun_field[8],
		   uint64_t tag)
{
	INVARIANT(task->state == TARGET_TAKEN);
	struct target_session *session = task->session;
	struct target_task *command = function == DISK_ABORT_TASK ? find_command(session, tag) : NULL;
	if (function == DISK_ABORT_TASK && !command) {
		session->transport->managed(task, TARGET_NO_SUCH_TASK);
		return;
	}
	task->share = command                         ? command->share
		      : function == DISK_TARGET_RESET ? &session->no_lun
						      : share_of(session, lun_field);
	bool may_wait = !command || command->state == TARGET_EXECUTING;
	if (may_wait && task->share->managing >= task->share->active + SPARE_MANAGEMENT) {
		session->transport->managed(task, TARGET_REJECTED);
		return;
	}
	if (command)
		command->silenced = true;
	task->state = TARGET_MANAGING;
	task->barrier.confirmed = on_confirmed;
	target_start_scans(session);
	disk_manage(session->nexus, function, lun_field, command ? &command->disk : NULL, &task->barrier);
}

void target_confirm(struct target_task *task, bool (*send)(struct target_task *task))
{
	task->state = TARGET_CONFIRMING;
	target_task_queue(task, send);
}
