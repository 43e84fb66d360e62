/* An iSCSI session at the target: its CmdSN window, the dispatch of its PDUs, and its start and end. */
#include <errno.h>
#include <stdlib.h>

#include "iscsi/target_internal.h"

#define EARLY_REQUEST "the initiator sent a request before its login was answered"

/* The window. */

/* The window never promises a task that is not free now, so a request inside it is never refused. */
void iscsi_open_window(struct iscsi_target *target)
{
	struct iscsi_conn *conn = target->conn;
	uint32_t tasks = target->session.free_count - min32(target->session.free_count, IMMEDIATE_RESERVE);
	uint32_t last = conn->cmd_sn + min32(target->window - target->in_window, tasks) - 1;
	if (sn_before(conn->max_cmd_sn, last))
		conn->max_cmd_sn = last;
}

/* A closed window that opens is announced in a NOP-In, as there may be no response due to carry it. */
static void reopen_window(struct target_session *session)
{
	struct iscsi_target *target = iscsi_target_of(session);
	if (iscsi_window_left(target->conn))
		return;
	iscsi_open_window(target);
	if (iscsi_window_left(target->conn))
		iscsi_send_nop_in(target, false);
}

void iscsi_leave_window(struct iscsi_task *task)
{
	struct iscsi_target *target = iscsi_target_of(task->base.session);
	INVARIANT(target->in_window >= task->in_window);
	target->in_window -= task->in_window;
	task->in_window = false;
}

uint32_t iscsi_unpromised_tasks(const struct iscsi_target *target)
{
	INVARIANT(target->session.free_count >= iscsi_window_left(target->conn));
	return target->session.free_count - iscsi_window_left(target->conn);
}

bool iscsi_take_cmd_sn(struct iscsi_target *target, const uint8_t *bhs)
{
	struct iscsi_conn *conn = target->conn;
	if (unlikely(bhs[0] & ISCSI_IMMEDIATE))
		return true;
	uint32_t number = get_be32(bhs + BHS_CMD_SN);
	if (unlikely(number - conn->cmd_sn >= iscsi_window_left(conn)))
		return false;
	/* One connection delivers in order, so a number that was skipped will never come. */
	conn->cmd_sn = number + 1;
	return true;
}

/* Tasks. */

struct iscsi_task *iscsi_take_task(struct iscsi_target *target, uint32_t tag, bool in_window)
{
	if (unlikely(!in_window && !iscsi_unpromised_tasks(target))) {
		iscsi_close(target->conn, "the initiator sends requests and does not read the answers");
		return NULL;
	}
	struct iscsi_task *task = iscsi_task_of(target_task_take(&target->session, tag));
	task->in_window = in_window;
	target->in_window += in_window;
	task->pdu.work.invalidates = task->pdu.work.unhurried = false;
	return task;
}

struct iscsi_task *iscsi_admit(struct iscsi_target *target, const uint8_t *bhs)
{
	if (unlikely(!iscsi_take_cmd_sn(target, bhs)))
		return NULL;
	return iscsi_take_task(target, get_be32(bhs + BHS_TASK_TAG), !(bhs[0] & ISCSI_IMMEDIATE));
}

void iscsi_on_response_sent(struct iscsi_pdu *pdu)
{
	struct iscsi_task *task = container_of(pdu, struct iscsi_task, pdu);
	target_task_free(&task->base);
	if (unlikely(!iscsi_window_left(iscsi_task_conn(task))))
		target_session_wake(task->base.session);
}

void iscsi_respond(struct iscsi_task *task, const uint8_t *data, uint32_t length)
{
	struct iscsi_target *target = iscsi_target_of(task->base.session);
	task->base.state = TARGET_RESPONDING;
	iscsi_leave_window(task);
	iscsi_open_window(target);
	task->pdu.sent = iscsi_on_response_sent;
	iscsi_send(target->conn, &task->pdu, data, length);
}

static void discard(struct target_task *base)
{
	struct iscsi_target *target = iscsi_target_of(base->session);
	struct iscsi_task *task = iscsi_task_of(base);
	if (target->arriving == task) {
		target->arriving = NULL;
		iscsi_discard_segment(target->conn);
	}
	list_remove(&task->in_unsolicited);
	iscsi_leave_window(task);
}

static void set_aside(struct target_task *base)
{
	iscsi_leave_window(iscsi_task_of(base));
}

static void on_spare_sent(struct iscsi_pdu *pdu)
{
	struct iscsi_spare *spare = container_of(pdu, struct iscsi_spare, pdu);
	target_return_spare(spare->session, &spare->node);
}

/* The connection's callbacks. */

static uint8_t *place(struct iscsi_conn *conn, const uint8_t *bhs, uint32_t length)
{
	struct iscsi_target *target = conn->session;
	target_session_heard(&target->session);
	if (unlikely(!conn->expanded))
		iscsi_close(conn, "%s", EARLY_REQUEST);
	if (unlikely(target->session.draining || iscsi_is_closing(conn)))
		return NULL;
	if (likely(bhs_opcode(bhs) == ISCSI_COMMAND))
		return iscsi_begin_command(target, bhs, length);
	return bhs_opcode(bhs) == ISCSI_DATA_OUT ? iscsi_begin_data_out(target, bhs, length) : NULL;
}

static void received(struct iscsi_conn *conn, const struct iscsi_incoming *pdu)
{
	struct iscsi_target *target = conn->session;
	if (!pdu->length)
		place(conn, pdu->bhs, 0);
	struct iscsi_task *task = target->arriving;
	target->arriving = NULL;
	unsigned opcode = bhs_opcode(pdu->bhs);
	if (likely(task && opcode == ISCSI_COMMAND))
		iscsi_end_command(task, pdu);
	else if (task)
		iscsi_end_data_out(task, pdu);
	else if (opcode != ISCSI_COMMAND && opcode != ISCSI_DATA_OUT && !target->session.draining &&
		 !iscsi_is_closing(conn))
		iscsi_handle_control(target, pdu);
}

static void closed(struct iscsi_conn *conn)
{
	struct iscsi_target *target = conn->session;
	target->arriving = NULL;
	timer_stop(&target->logout_timer);
	if (target->session.logout)
		conn->reason = (struct reason){LOGGED_OUT}; /* however the connection then ended */
	target_session_closed(&target->session);
}

/* The start and the end. */

static void ended(struct target_session *session)
{
	struct iscsi_target *target = iscsi_target_of(session);
	target->ended(target->owner);
}

static void close_session(struct target_session *session, const char *reason)
{
	iscsi_close(iscsi_target_of(session)->conn, "%s", reason);
}

static const struct target_transport transport = {
	.task_size = sizeof(struct iscsi_task),
	.fetch_data = iscsi_fetch_data,
	.send_data = iscsi_send_data,
	.send_status = iscsi_send_status,
	.discard = discard,
	.managed = iscsi_managed,
	.set_aside = set_aside,
	.ask_receipt = iscsi_ask_receipt,
	.ping = iscsi_ping,
	.timed_out = iscsi_timed_out,
	.close = close_session,
	.queues_served = reopen_window,
	.ended = ended,
};

static int get_resources(struct iscsi_target *target, const struct iscsi_conn *conn,
			 const struct iscsi_target_setup *setup)
{
	target->session = (struct target_session){
		.transport = &transport,
		.reactor = conn->reactor,
		.close_reason = &conn->reason,
		.fabric = conn->fabric,
		.first_buffers = &target->buffers,
		/*
		 * Unsolicited data cannot be made to wait for a buffer, as the data that would free one may
		 * be behind it on the wire. Staging also holds the data of a ping while it is echoed.
		 */
		.staging_size = max32(conn->is_iser ? 0 : conn->params.first_burst, ISCSI_LOGIN_SEGMENT),
		.queues_data = !conn->is_iser, /* Data-In needs spares, and an RDMA Write does not */
	};
	int error = target_buffers_init(&target->buffers, DISK_MAX_TRANSFER);
	return error ? error : target_session_init(&target->session, setup->disk, setup->port, setup->access);
}

static bool may_write_everything(const struct disk_access *access)
{
	return access->all_luns && !access->read_only;
}

struct iscsi_target *iscsi_target_start(struct iscsi_conn *conn, const struct iscsi_target_setup *setup,
					struct reason *why)
{
	/* The control plane would take a waiting PDU for one that the session has checked. */
	if (conn->inbox.size) {
		reason_set(why, "%s", EARLY_REQUEST);
		return NULL;
	}
	struct iscsi_target *target = calloc(1, sizeof *target);
	int error = target ? get_resources(target, conn, setup) : ENOMEM;
	if (error) {
		reason_set(why, "cannot get a session's memory: %s", errno_text(error));
		iscsi_target_free(target);
		return NULL;
	}
	target->conn = conn;
	target->ended = setup->ended;
	target->owner = setup->owner;
	target->may_reset_all = may_write_everything(setup->access);
	list_init(&target->unsolicited);
	for (struct iscsi_spare *spare = target->spares; spare < target->spares + TARGET_SPARES; spare++) {
		spare->session = &target->session;
		spare->pdu.sent = on_spare_sent;
		list_append(&target->session.spares, &spare->node);
	}

	uint32_t receives =
		min32(ISER_TARGET_RECEIVES, conn->fabric ? conn->fabric->max_receives : UINT32_MAX);
	target->window = max32(receives - min32(receives / 2, IMMEDIATE_RESERVE), 1);
	conn->max_cmd_sn = conn->cmd_sn - 1;
	iscsi_open_window(target);
	static const struct iscsi_session_ops session_ops = {place, received, closed};
	iscsi_attach_session(conn, &session_ops, target);
	iscsi_expand(conn, &target->buffers.arena, receives);
	iscsi_start_watchdog(target, setup->isid);
	return target;
}

void iscsi_target_free(struct iscsi_target *target)
{
	if (!target)
		return;
	target_buffers_destroy(&target->buffers);
	free(target);
}

void iscsi_target_set_access(struct iscsi_target *target, const struct disk_access *access)
{
	target->may_reset_all = may_write_everything(access);
	target_session_set_access(&target->session, access);
}
