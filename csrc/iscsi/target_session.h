/*
 * What the files of a target's session share. target.c keeps the tasks, the window and the session's life,
 * target_command.c moves SCSI commands and their data, target_control.c answers all other requests, and
 * target_watchdog.c decides when a silent initiator has gone.
 */
#pragma once

#include "iscsi/target.h"
#include "scsi/disk/gate.h"

#define TARGET_WINDOW 128
/* Room beyond the window, in tasks and in iSER receives, for immediate requests. */
#define TARGET_RESERVE (ISER_TARGET_RECEIVES - TARGET_WINDOW)
/* An answer reopens the window as it is queued, but keeps its task until it has left. */
#define TARGET_TASKS (2 * TARGET_WINDOW)
/* Fills one batch of the socket even with the default segment length of 8 KiB. */
#define TARGET_SPARE_PDUS 64
/* After login, iSER initiators post receives with room for this much data, whatever they declared. */
#define ISER_REPLY_MAX 128

#define TARGET_LOGGED_OUT "the initiator logged out"

enum target_state {
	TARGET_FREE,
	/* From here to TARGET_EXECUTING a command is in the disk's task set. */
	TARGET_HELD,      /* awaits its turn to claim a buffer */
	TARGET_CLAIMING,  /* awaits the buffer */
	TARGET_READY,     /* awaits unsolicited data, or its turn in the backlog */
	TARGET_SOLICITED, /* awaits the data that an R2T asked for */
	TARGET_FETCHING,  /* awaits an RDMA Read */
	TARGET_EXECUTING, /* awaits the disk */
	TARGET_MANAGING,  /* a task management request that awaits its barrier */
	TARGET_ANSWERING, /* awaits the departure of its last PDU */
};

/* One request, or one PDU sent unasked, until the last PDU about it has left. */
struct target_task {
	struct iscsi_target *session;
	struct list_node node;           /* on `free_tasks`, `held` or `backlog` */
	struct list_node in_unsolicited; /* while Data-Out that no R2T asked for is due */
	/* In the backlog. False if it must wait on, and then so does everything behind it. */
	bool (*resume)(struct target_task *task);
	uint8_t state;  /* enum target_state */
	bool in_window; /* holds a place in the CmdSN window */
	bool receiving; /* unsolicited data is still to come */
	bool landed;    /* that data is in the task's landing, as it had no buffer then */
	bool abandoned; /* aborted while fetching */
	uint8_t keys;   /* the valid bits of the iSER header */
	uint16_t fault; /* ASC and ASCQ, if the initiator broke the rules of the transfer */
	uint32_t tag;
	uint32_t expected;  /* the length that the initiator gave */
	uint32_t room;      /* of that, what it can take in */
	uint32_t offset;    /* of the next byte to move */
	uint32_t burst_end; /* of the Data-Out sequence under way */
	uint32_t outgoing;  /* the bytes of data-in, once known */
	uint32_t data_sn;   /* of the next data PDU in the sequence */
	uint32_t r2t_sn;
	uint32_t read_key, write_key;
	uint64_t read_address, write_address;
	struct buffer buffer;
	struct iscsi_pdu pdu; /* the last one */
	struct fabric_work rdma;
	struct disk_task disk;
	struct disk_barrier barrier;
	uint8_t reply_data[2 + DISK_SENSE_MAX];
};

/* For an R2T or a Data-In that is not its task's last PDU. */
struct target_spare {
	struct iscsi_target *session;
	struct list_node node;
	struct iscsi_pdu pdu;
};

struct iscsi_target {
	struct iscsi_conn *conn;
	struct disk_nexus *nexus;
	void (*ended)(void *owner);
	void *owner;
	bool may_reset_all; /* its initiator may write to every LUN */

	/*
	 * The pool, which alone is registered, and then a landing for each task. Unsolicited data cannot be
	 * made to wait, as the data that would free a buffer may be behind it on the wire.
	 */
	struct arena arena;
	struct pool pool;
	uint32_t landing_size;

	uint32_t window, windowed; /* its size, and the tasks that hold a place in it */
	uint32_t free_count;
	struct list free_tasks, free_spares;
	struct list held, backlog, unsolicited;
	struct task pump;             /* serves `backlog` and `held` */
	struct target_task *arriving; /* the task of the PDU that is being received */

	struct disk_gate gate; /* for `held` */
	uint32_t abandoned;    /* RDMA Reads under way for aborted commands */

	struct timer watchdog;
	uint32_t ticks, silent_ticks;
	bool is_ipxe;
	bool pinged;
	bool answers_pings;    /* it has sent a NOP-Out of either kind, or uses iSER */
	bool luns_unannounced; /* awaits `answers_pings` */

	struct target_task *logout; /* awaits the drain */
	struct disk_barrier drain;
	bool draining, drained, closed;

	struct target_task tasks[TARGET_TASKS];
	struct target_spare spares[TARGET_SPARE_PDUS];
};

static inline uint32_t target_task_index(const struct target_task *task)
{
	return (uint32_t)(task - task->session->tasks);
}

static inline uint8_t *target_landing(const struct target_task *task)
{
	const struct iscsi_target *session = task->session;
	return session->arena.base + DISK_MAX_TRANSFER +
	       (size_t)target_task_index(task) * session->landing_size;
}

static inline bool target_is_in_task_set(const struct target_task *task)
{
	return task->state >= TARGET_HELD && task->state <= TARGET_EXECUTING;
}

static inline void target_wake(struct iscsi_target *session)
{
	task_defer(session->conn->reactor, &session->pump);
}

/* target.c */

/* Free tasks that the window has not promised to anyone. */
uint32_t target_unpromised(const struct iscsi_target *session);
/* Uses up the request's CmdSN. False if that is outside the window: the request is to be ignored. */
bool target_take_sequence(struct iscsi_target *session, const uint8_t *bhs);
/* A task for a request. NULL if it is to be ignored, or if there is none left and the connection closes. */
struct target_task *target_admit(struct iscsi_target *session, const uint8_t *bhs);
/* A task outside the window. NULL if there is none left, and then the connection closes. */
struct target_task *target_take_task(struct iscsi_target *session);
/* Sends the task's own PDU, and frees the task once that has left. */
void target_answer(struct target_task *task, const uint8_t *data, uint32_t length);
void target_free_task(struct target_task *task);
void target_open_window(struct iscsi_target *session);
/* Has `resume` run soon, in order. */
void target_queue(struct target_task *task, bool (*resume)(struct target_task *task));
/* NULL if all are out; the backlog is served again when one returns. */
struct iscsi_pdu *target_take_spare(struct iscsi_target *session);
/* Takes no more requests and aborts every task. Idempotent. */
void target_drain(struct iscsi_target *session);

/* target_command.c. Each `begin` sees a header, sets `arriving` and gives the place for the data. */

extern const struct disk_nexus_handler target_disk_handler;
uint8_t *target_begin_command(struct iscsi_target *session, const uint8_t *bhs, uint32_t length);
void target_end_command(struct target_task *task, const struct iscsi_incoming *pdu);
uint8_t *target_begin_data(struct iscsi_target *session, const uint8_t *bhs, uint32_t length);
void target_end_data(struct target_task *task, const struct iscsi_incoming *pdu);
void target_serve_held(struct iscsi_target *session);
/* Forgets a command that has not been executed and whose buffer the fabric does not hold. */
void target_drop_command(struct target_task *task);

/* target_control.c */

enum target_reject_reason {
	TARGET_REJECT_PROTOCOL = 0x04,
	TARGET_REJECT_UNSUPPORTED = 0x05,
	TARGET_REJECT_IMMEDIATE = 0x06,
	TARGET_REJECT_FIELD = 0x09,
};

void target_control(struct iscsi_target *session, const struct iscsi_incoming *pdu);
void target_reject(struct iscsi_target *session, const uint8_t *bhs, enum target_reject_reason reason);
/* A NOP-In, which tells the initiator the window, and may ask it for a sign of life. */
void target_send_nop(struct iscsi_target *session, bool ping);
void target_confirm_logout(struct target_task *task);
/* Makes the data segment that carries the task's sense, in `reply_data`, and returns its length. */
uint32_t target_wrap_sense(struct target_task *task);

/* target_watchdog.c */

void target_start_watchdog(struct iscsi_target *session, const uint8_t isid[6]);
