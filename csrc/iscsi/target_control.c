/* The requests of a target's session other than commands and their data, and what it sends unasked. */
#include "iscsi/target_session.h"

/* On TCP the initiator is the one to close after a logout; closing first could cut off the answer. */
#define LOGOUT_LINGER (2 * SECOND)
#define FUNCTION_MASK 0x7f
#define ISCSI_SNACK 0x10
#define PING_TAG 0
#define ASYNC_SCSI_EVENT 0
#define REPORTED_LUNS_DATA_HAS_CHANGED 0x3f0e

enum task_function {
	ABORT_TASK = 1,
	ABORT_TASK_SET = 2,
	CLEAR_TASK_SET = 4,
	LUN_RESET = 5,
	TARGET_WARM_RESET = 6,
	TARGET_COLD_RESET = 7,
	TASK_REASSIGN = 8,
};

enum task_response {
	FUNCTION_COMPLETE = 0,
	NO_SUCH_TASK = 1,
	NO_SUCH_LUN = 2,
	REASSIGNMENT_UNSUPPORTED = 4,
	FUNCTION_UNSUPPORTED = 5,
	FUNCTION_UNAUTHORIZED = 6,
};

enum logout_reason {
	CLOSE_SESSION,
	CLOSE_CONNECTION,
	REMOVE_FOR_RECOVERY,
};

#define LOGOUT_RECOVERY_UNSUPPORTED 2

void target_reject(struct iscsi_target *session, const uint8_t *bhs, enum target_reject_reason reason)
{
	struct target_task *task = target_take_task(session);
	if (!task)
		return;
	iscsi_pdu_start(&task->pdu, ISCSI_REJECT, ISCSI_FINAL, ISCSI_NO_TAG);
	task->pdu.bhs[BHS_RESPONSE] = reason;
	memcpy(task->reply_data, bhs, ISCSI_BHS_SIZE);
	target_answer(task, task->reply_data, ISCSI_BHS_SIZE);
}

void target_send_nop(struct iscsi_target *session, bool ping)
{
	struct target_task *task = target_take_task(session);
	if (!task)
		return;
	iscsi_pdu_start(&task->pdu, ISCSI_NOP_IN, ISCSI_FINAL, ISCSI_NO_TAG);
	put_be32(task->pdu.bhs + BHS_TRANSFER_TAG, ping ? PING_TAG : ISCSI_NO_TAG);
	session->pinged |= ping;
	target_answer(task, NULL, 0);
}

void iscsi_target_announce_luns(struct iscsi_target *session)
{
	if (!session->conn->admitted || session->draining || session->is_ipxe)
		return;
	session->luns_unannounced = !session->answers_pings;
	if (session->luns_unannounced) {
		if (!session->pinged)
			target_send_nop(session, true);
		return;
	}
	struct target_task *task = target_take_task(session);
	if (!task)
		return;
	iscsi_pdu_start(&task->pdu, ISCSI_ASYNC, ISCSI_FINAL, ISCSI_NO_TAG);
	task->pdu.bhs[BHS_ASYNC_EVENT] = ASYNC_SCSI_EVENT;
	disk_task_set_sense(&task->disk, SCSI_UNIT_ATTENTION, REPORTED_LUNS_DATA_HAS_CHANGED);
	target_answer(task, task->reply_data, target_wrap_sense(task));
}

static void echo(struct iscsi_target *session, const struct iscsi_incoming *pdu)
{
	/* Without a tag it is the answer to our ping, or asks for none. */
	struct target_task *task =
		get_be32(pdu->bhs + BHS_TASK_TAG) == ISCSI_NO_TAG ? NULL : target_admit(session, pdu->bhs);
	if (!task)
		return;
	uint32_t limit = session->conn->is_iser ? ISER_REPLY_MAX : session->conn->params.max_send_segment;
	uint32_t length = pdu->data ? min32(pdu->length, min32(limit, session->landing_size)) : 0;
	if (length)
		memcpy(target_landing(task), pdu->data, length);
	iscsi_pdu_start(&task->pdu, ISCSI_NOP_IN, ISCSI_FINAL, task->tag);
	memcpy(task->pdu.bhs + BHS_LUN, pdu->bhs + BHS_LUN, sizeof task->disk.lun_field);
	put_be32(task->pdu.bhs + BHS_TRANSFER_TAG, ISCSI_NO_TAG);
	target_answer(task, target_landing(task), length);
}

/* Task management. The request's header is kept in `reply_data`. */

static void on_cold_reset_sent(struct iscsi_pdu *pdu)
{
	struct target_task *task = container_of(pdu, struct target_task, pdu);
	iscsi_pass_to_control(task->session->conn, &(struct iscsi_incoming){.bhs = task->reply_data});
	target_free_task(task);
}

/*
 * Once it has this answer the initiator takes back the aborted commands' buffers. So it goes through the
 * backlog, behind their last data, and waits for RDMA Reads that would otherwise meet a dead key.
 */
static bool send_task_response(struct target_task *task)
{
	if (task->session->abandoned)
		return false;
	target_answer(task, NULL, 0);
	if ((task->reply_data[BHS_FLAGS] & FUNCTION_MASK) == TARGET_COLD_RESET &&
	    task->pdu.bhs[BHS_RESPONSE] == FUNCTION_COMPLETE)
		task->pdu.sent = on_cold_reset_sent;
	return true;
}

static void respond(struct target_task *task, enum task_response response)
{
	iscsi_pdu_start(&task->pdu, ISCSI_TASK_RESPONSE, ISCSI_FINAL, task->tag);
	task->pdu.bhs[BHS_RESPONSE] = response;
	target_queue(task, send_task_response);
}

static void on_confirmed(struct disk_barrier *barrier)
{
	respond(container_of(barrier, struct target_task, barrier),
		barrier->no_such_lun ? NO_SUCH_LUN : FUNCTION_COMPLETE);
}

static void ask_disk(struct target_task *task, enum disk_function function, struct disk_task *victim)
{
	task->state = TARGET_MANAGING;
	task->barrier.confirmed = on_confirmed;
	disk_manage(task->session->nexus, function, task->reply_data + BHS_LUN, victim, &task->barrier);
}

static void abort_task(struct target_task *task, const uint8_t *bhs)
{
	struct iscsi_target *session = task->session;
	uint32_t tag = get_be32(bhs + BHS_REFERENCED_TAG);
	for (struct target_task *victim = session->tasks; victim < session->tasks + TARGET_TASKS; victim++) {
		if (target_is_in_task_set(victim) && victim->tag == tag) {
			ask_disk(task, DISK_ABORT_TASK, &victim->disk);
			return;
		}
	}
	/* A command that was numbered but never sent counts as received and aborted (RFC 7143 11.5.1). */
	struct iscsi_conn *conn = session->conn;
	uint32_t number = get_be32(bhs + BHS_REFERENCED_CMD_SN);
	bool unsent = number - conn->cmd_sn < conn->max_cmd_sn + 1 - conn->cmd_sn &&
		      sn_before(number, get_be32(bhs + BHS_CMD_SN));
	if (unsent && number == conn->cmd_sn)
		conn->cmd_sn++;
	respond(task, unsent ? FUNCTION_COMPLETE : NO_SUCH_TASK);
}

static void manage(struct iscsi_target *session, const uint8_t *bhs)
{
	struct target_task *task = target_admit(session, bhs);
	if (!task)
		return;
	memcpy(task->reply_data, bhs, ISCSI_BHS_SIZE);
	switch (bhs[BHS_FLAGS] & FUNCTION_MASK) {
	case ABORT_TASK:
		abort_task(task, bhs);
		break;
	case ABORT_TASK_SET:
		ask_disk(task, DISK_ABORT_TASK_SET, NULL);
		break;
	case CLEAR_TASK_SET:
		ask_disk(task, DISK_CLEAR_TASK_SET, NULL);
		break;
	case LUN_RESET:
		ask_disk(task, DISK_LUN_RESET, NULL);
		break;
	case TARGET_WARM_RESET:
		ask_disk(task, DISK_TARGET_RESET, NULL);
		break;
	case TARGET_COLD_RESET:
		/* It ends every session, also those on LUNs that a masked initiator has no say over. */
		if (session->may_reset_all)
			ask_disk(task, DISK_TARGET_RESET, NULL);
		else
			respond(task, FUNCTION_UNAUTHORIZED);
		break;
	case TASK_REASSIGN:
		respond(task, REASSIGNMENT_UNSUPPORTED);
		break;
	default:
		respond(task, FUNCTION_UNSUPPORTED);
	}
}

/* Logout. */

static void on_linger_over(struct timer *timer)
{
	iscsi_close(container_of(timer, struct iscsi_target, watchdog)->conn, "%s", TARGET_LOGGED_OUT);
}

/* iSER tells when the answer has left. iserd's initiator waits for this close, which LIO makes too. */
static void on_iser_logout_answered(struct iscsi_pdu *pdu)
{
	struct target_task *task = container_of(pdu, struct target_task, pdu);
	iscsi_close(task->session->conn, "%s", TARGET_LOGGED_OUT);
	target_free_task(task);
}

static bool send_logout_response(struct target_task *task)
{
	struct iscsi_target *session = task->session;
	if (session->abandoned)
		return false;
	target_answer(task, NULL, 0);
	if (session->conn->is_iser)
		task->pdu.sent = on_iser_logout_answered;
	session->watchdog.fire = on_linger_over;
	timer_start(session->conn->reactor, &session->watchdog, LOGOUT_LINGER);
	return true;
}

void target_confirm_logout(struct target_task *task)
{
	target_queue(task, send_logout_response);
}

static void log_out(struct iscsi_target *session, const uint8_t *bhs)
{
	unsigned reason = bhs[BHS_FLAGS] & FUNCTION_MASK;
	if (reason > REMOVE_FOR_RECOVERY) {
		target_reject(session, bhs, TARGET_REJECT_FIELD);
		return;
	}
	struct target_task *task = target_admit(session, bhs);
	if (!task)
		return;
	iscsi_pdu_start(&task->pdu, ISCSI_LOGOUT_RESPONSE, ISCSI_FINAL, task->tag);
	if (reason == REMOVE_FOR_RECOVERY) {
		task->pdu.bhs[BHS_RESPONSE] = LOGOUT_RECOVERY_UNSUPPORTED;
		target_answer(task, NULL, 0);
		return;
	}
	session->logout = task;
	target_drain(session);
}

static void pass_text(struct iscsi_target *session, const struct iscsi_incoming *pdu)
{
	if (pdu->length > ISCSI_LOGIN_SEGMENT) {
		target_reject(session, pdu->bhs, TARGET_REJECT_FIELD);
	} else if (target_take_sequence(session, pdu->bhs)) {
		target_open_window(session);
		iscsi_pass_to_control(session->conn, pdu);
	}
}

void target_control(struct iscsi_target *session, const struct iscsi_incoming *pdu)
{
	switch (bhs_opcode(pdu->bhs)) {
	case ISCSI_NOP_OUT:
		echo(session, pdu);
		session->answers_pings = true;
		if (session->luns_unannounced)
			iscsi_target_announce_luns(session);
		break;
	case ISCSI_TASK_REQUEST:
		manage(session, pdu->bhs);
		break;
	case ISCSI_TEXT_REQUEST:
		pass_text(session, pdu);
		break;
	case ISCSI_LOGOUT_REQUEST:
		log_out(session, pdu->bhs);
		break;
	case ISCSI_LOGIN_REQUEST:
		iscsi_close(session->conn, "the initiator sent a login request after its login");
		break;
	case ISCSI_SNACK:
		target_reject(session, pdu->bhs, TARGET_REJECT_PROTOCOL);
		break;
	default:
		target_reject(session, pdu->bhs, TARGET_REJECT_UNSUPPORTED);
	}
}
