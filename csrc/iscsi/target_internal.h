/*
 * iSCSI and iSER as a transport of scsi/target_session.h. target.c has the CmdSN window and the connection's
 * callbacks, target_command.c moves SCSI commands and their data, target_control.c answers all other
 * requests, and target_watchdog.c decides whether a silent initiator has gone.
 */
#pragma once

#include "iscsi/target.h"
#include "scsi/target_session.h"

/* Tasks and iSER receives beyond the window, for immediate requests. */
#define IMMEDIATE_RESERVE (ISER_TARGET_RECEIVES - TARGET_QUEUE_DEPTH)

#define LOGGED_OUT "the initiator logged out"

/* One request, or one PDU that the target sends unasked. */
struct iscsi_task {
	struct target_task base;
	struct list_node in_unsolicited; /* while Data-Out that no R2T asked for is due */
	bool in_window;                  /* it holds a place in the CmdSN window */
	bool staged;        /* its unsolicited data goes to staging, as it had no buffer in time */
	uint8_t keys;       /* the valid bits of the iSER header */
	uint16_t error;     /* ASC and ASCQ, if the initiator broke the rules of the transfer */
	uint32_t expected;  /* the length that the initiator gave */
	uint32_t burst_end; /* of the Data-Out sequence under way */
	uint32_t data_sn;   /* of the next data PDU in the sequence */
	uint32_t r2t_sn;
	uint32_t read_key, write_key;
	uint64_t read_address, write_address;
	struct iscsi_pdu pdu; /* its last one */
	struct fabric_work rdma;
	uint8_t reply_data[2 + DISK_SENSE_MAX];
};

/* For an R2T or a Data-In that is not its task's last PDU. */
struct iscsi_spare {
	struct target_session *session;
	struct list_node node;
	struct iscsi_pdu pdu;
};

struct iscsi_target {
	struct target_session session;
	struct iscsi_conn *conn;
	void (*ended)(void *owner);
	void *owner;
	bool may_reset_all; /* its initiator may write to every LUN */

	struct target_buffers buffers;

	uint32_t window, in_window; /* its size, and the tasks that hold a place in it */
	struct list unsolicited;
	struct iscsi_task *arriving; /* the task of the PDU that is being received */

	/* Unless the first is 0, it is confirmed once the initiator acknowledges that StatSN. */
	uint64_t receipt;
	uint32_t receipt_stat_sn;

	bool is_ipxe;
	bool pinged;
	bool answers_pings;    /* it has sent a NOP-Out of either kind, or uses iSER */
	bool luns_unannounced; /* awaits `answers_pings` */

	struct timer logout_timer;

	struct iscsi_spare spares[TARGET_SPARES];
};

static inline struct iscsi_task *iscsi_task_of(struct target_task *base)
{
	return container_of(base, struct iscsi_task, base);
}

static inline struct iscsi_target *iscsi_target_of(struct target_session *session)
{
	return container_of(session, struct iscsi_target, session);
}

static inline struct iscsi_conn *iscsi_task_conn(const struct iscsi_task *task)
{
	return iscsi_target_of(task->base.session)->conn;
}

static inline uint32_t iscsi_window_left(const struct iscsi_conn *conn)
{
	return conn->max_cmd_sn + 1 - conn->cmd_sn;
}

/* target.c */

/* Free tasks beyond those that the window has promised to the initiator. */
uint32_t iscsi_unpromised_tasks(const struct iscsi_target *target);
/* Uses up the request's CmdSN. False if that is outside the window: the request is to be ignored. */
bool iscsi_take_cmd_sn(struct iscsi_target *target, const uint8_t *bhs);
void iscsi_open_window(struct iscsi_target *target);
void iscsi_leave_window(struct iscsi_task *task);
/* A task for a request. NULL if it is to be ignored, or if no task is left and the connection closes. */
struct iscsi_task *iscsi_admit(struct iscsi_target *target, const uint8_t *bhs);
/* NULL if none is left outside the window, and then the connection closes. */
struct iscsi_task *iscsi_take_task(struct iscsi_target *target, uint32_t tag, bool in_window);
/* Sends the task's own PDU, and frees the task once that has been sent. */
void iscsi_respond(struct iscsi_task *task, const uint8_t *data, uint32_t length);
void iscsi_on_response_sent(struct iscsi_pdu *pdu);

/* target_command.c. Each `begin` sees a header, sets `arriving` and returns the place for the data. */

uint8_t *iscsi_begin_command(struct iscsi_target *target, const uint8_t *bhs, uint32_t length);
void iscsi_end_command(struct iscsi_task *task, const struct iscsi_incoming *pdu);
uint8_t *iscsi_begin_data_out(struct iscsi_target *target, const uint8_t *bhs, uint32_t length);
void iscsi_end_data_out(struct iscsi_task *task, const struct iscsi_incoming *pdu);
void iscsi_ask_receipt(struct target_session *session, uint64_t receipt);
void iscsi_fetch_data(struct target_task *base);
bool iscsi_send_data(struct target_task *base);
bool iscsi_send_status(struct target_task *base);
/* Makes the data segment that carries the task's sense, in `reply_data`, and returns its length. */
uint32_t iscsi_wrap_sense(struct iscsi_task *task);

/* target_control.c */

enum iscsi_reject_reason {
	REJECT_PROTOCOL = 0x04,
	REJECT_UNSUPPORTED = 0x05,
	REJECT_IMMEDIATE = 0x06,
	REJECT_FIELD = 0x09,
};

void iscsi_handle_control(struct iscsi_target *target, const struct iscsi_incoming *pdu);
void iscsi_reject(struct iscsi_target *target, const uint8_t *bhs, enum iscsi_reject_reason reason);
/* A NOP-In, which tells the initiator the window. A ping also asks for an answer. */
void iscsi_send_nop_in(struct iscsi_target *target, bool ping);
void iscsi_managed(struct target_task *base, enum target_outcome outcome);

/* target_watchdog.c */

void iscsi_start_watchdog(struct iscsi_target *target, const uint8_t isid[6]);
void iscsi_ping(struct target_session *session, bool is_silent);
void iscsi_timed_out(struct target_session *session, uint32_t seconds, const char *reason);
