/*
 * A target's session with one initiator, for every transport. It takes each command through the disk, and
 * has the queues, task management, the watchdog and teardown. A transport parses its own PDUs or IUs, keeps
 * its own flow control, and supplies a struct target_transport. Only the session calls the disk.
 *
 *   TAKEN ─┬─ [THROTTLED] ─ [HELD] ─ [CLAIMING] ─ READY ─ [SOLICITED or FETCHING] ─ EXECUTING ─┐
 *          └─ [MANAGING] ─ CONFIRMING ─────────────────────────────────────────────────────────┤
 *                                                                            FREE ─ RESPONDING ┘
 *
 * A task may skip the states in brackets. A session and its tasks belong to one reactor.
 * target_share.c and target_overdue.c keep a LUN whose store is stuck from holding up the others, and
 * target_throttle.c does the same for one that has reached a limit.
 */
#pragma once

#include "base/log.h"
#include "fabric/fabric.h"
#include "scsi/disk/disk.h"
#include "scsi/target_buffers.h"

#define TARGET_QUEUE_DEPTH 128
/* A response lets the initiator send another request, but keeps its own task until it has been sent. */
#define TARGET_TASKS (2 * TARGET_QUEUE_DEPTH)
/*
 * A spare is a PDU or an RDMA operation for a command that needs more than its task holds. On TCP this many
 * fill one batch of the socket, even with the default segment length of 8 KiB.
 */
#define TARGET_SPARES 64
/* Below both limits a session is far from any shortage of tasks, buffers or room in a LUN's share. */
#define TARGET_UNHURRIED_COMMANDS 32
#define TARGET_UNHURRIED_BYTES (256 * KIB)

enum target_task_state {
	TARGET_FREE,
	TARGET_TAKEN, /* the transport is decoding the request */
	/* From here to TARGET_EXECUTING a command is in the disk's task set. */
	TARGET_THROTTLED,  /* awaits a limit of its LUN or its initiator */
	TARGET_HELD,       /* awaits its turn, or room in its LUN's share */
	TARGET_CLAIMING,   /* awaits the buffer */
	TARGET_READY,      /* has its buffer, and awaits unsolicited data or its turn in the backlog */
	TARGET_SOLICITED,  /* awaits data-out that the initiator was asked to send */
	TARGET_FETCHING,   /* awaits RDMA Reads, or spares to post them with */
	TARGET_EXECUTING,  /* awaits the disk */
	TARGET_MANAGING,   /* task management or a logout: awaits the end of the commands it aborted */
	TARGET_CONFIRMING, /* the response to one: awaits its turn, and the RDMA Reads of those commands */
	TARGET_RESPONDING, /* awaits the sending of its data-in and status */
};

/* One LUN's commands in TARGET_THROTTLED. */
struct target_throttle {
	uint32_t count, ordered; /* all of them, and those with the ORDERED attribute */
	uint64_t bytes;
	/* These two are in use only while `count` is above 0. */
	struct list tasks; /* oldest first */
	struct timer timer;
	struct disk_claims claims;
};

/* What one LUN has of a session. It starts zeroed. */
struct target_share {
	uint32_t active;    /* commands that have left `held`, until their buffers are free */
	uint32_t gathering; /* of those, the ones that have not been executed */
	uint32_t ordered;   /* of those in turn, the ones with the ORDERED attribute */
	uint32_t overdue;   /* active commands that are overdue */
	uint32_t managing;  /* overdue task management */
	uint32_t held_count;
	uint64_t bytes;      /* that the active commands have claimed */
	uint64_t slow_until; /* the store has ended an overdue command, so until then it is not stuck */
	/* These two are valid only while `held_count` is above 0. */
	struct list held;      /* commands in TARGET_HELD, oldest first */
	struct list_node node; /* on the session's `waiting` */
	struct target_throttle throttle;
};

/* One request, until its response has been sent. It is the first member of the transport's own task. */
struct target_task {
	struct target_session *session;
	struct list_node node; /* on `free_tasks`, `held`, `backlog` or a throttle's `tasks` */
	/* Runs from the backlog. False if the task must keep waiting, and then so does every later one. */
	bool (*resume)(struct target_task *task);
	uint8_t state;    /* enum target_task_state */
	bool receiving;   /* the command or its unsolicited data is still arriving */
	bool aborted;     /* it is dropped when its RDMA Reads have ended */
	bool silenced;    /* ABORT TASK named it, so it gets no status if it is aborted */
	uint8_t age;      /* in scans */
	bool overdue;     /* the disk has had it for DISK_OVERDUE, and still has */
	bool set_aside;   /* it has given up its place in the transport's flow control */
	uint32_t index;   /* below the session's `task_count` */
	uint8_t *staging; /* `staging_size` bytes, for data that arrives before the task has a buffer */
	struct target_share *share;
	struct target_buffers *buffers; /* where `buffer` is claimed; NULL unless the command is active */
	uint64_t tag;
	uint64_t throttled_at;
	uint32_t room;     /* the size of the initiator's data-in buffer */
	uint32_t outgoing; /* the bytes of data-in to send, once known */
	uint32_t offset;   /* of the next byte to move; the transport advances it */
	uint32_t reads;    /* RDMA Reads under way; the transport adds those that it posts */
	uint32_t buffer_size;
	struct buffer buffer;
	struct disk_task disk;
	struct disk_barrier barrier;
};

enum target_outcome {
	TARGET_COMPLETE,
	TARGET_NO_SUCH_TASK,
	TARGET_NO_SUCH_LUN,
	TARGET_REJECTED, /* too many such requests already wait for the LUN's store */
};

struct target_transport {
	size_t task_size;

	/* The command has its buffer. Gets any data-out, and calls target_command_execute or _fail. */
	void (*fetch_data)(struct target_task *task);
	/* Sends the data-in from `offset` to `outgoing`. If false, it is called again from the backlog. */
	bool (*send_data)(struct target_task *task);
	/* Follows the data, and calls target_task_free once both have been sent. False as above. */
	bool (*send_status)(struct target_task *task);
	/* An aborted command ends without a status. The session frees its task next. */
	void (*discard)(struct target_task *task);
	/* target_manage or target_log_out has finished. Calls target_confirm with the response. */
	void (*managed)(struct target_task *task, enum target_outcome outcome);
	/* The task may wait for any length of time. Lets the initiator send another request in its place. */
	void (*set_aside)(struct target_task *task);
	/* Finds out whether the initiator receives what is sent next, and then calls target_session_confirm.
	 */
	void (*ask_receipt)(struct target_session *session, uint64_t receipt);

	/* The initiator is silent. Also runs once, without `is_silent`, early in an active session. */
	void (*ping)(struct target_session *session, bool is_silent);
	/* It has stayed silent for `seconds`. Closes the connection, or is called again at the next tick. */
	void (*timed_out)(struct target_session *session, uint32_t seconds, const char *reason);
	void (*close)(struct target_session *session, const char *reason);
	/* Optional. The waiting tasks have been served, which may have made room for new requests. */
	void (*queues_served)(struct target_session *session);
	/* The connection has closed, and none of its writes can land any more. May free the session. */
	void (*ended)(struct target_session *session);
};

/* The transport embeds it, zeroed, and sets the first group of fields before target_session_init. */
struct target_session {
	const struct target_transport *transport;
	struct reactor *reactor;
	const struct reason *close_reason;    /* the connection's: set once it begins to close */
	struct fabric_conn *fabric;           /* NULL on TCP; not valid once the connection is closing */
	struct target_buffers *first_buffers; /* other sessions may share them */
	uint32_t staging_size;
	/* Whether a response with data-in, and one without, waits behind the tasks in the backlog. */
	bool queues_data, queues_status;
	bool reports_aborts; /* commands that its own initiator aborted get TASK ABORTED, unless `silenced` */

	bool draining, drained, closed;
	struct disk_nexus *nexus;
	uint8_t *tasks;                   /* TARGET_TASKS of `task_size` bytes */
	struct arena staging;             /* `staging_size` bytes for each task; not registered */
	struct target_task **added_tasks; /* at least one for each task that is set aside */
	uint32_t task_count, free_count, set_aside;
	struct list free_tasks;
	struct list spares;  /* the free ones; the transport fills the list and takes from it */
	struct list backlog; /* tasks that await a turn, spares or flow control, in order */
	struct task serve;   /* serves `backlog` and `waiting` */

	struct target_buffers *buffers; /* for new claims: the first ones, or added ones */
	struct list added_buffers;
	bool is_registering; /* the last of those */
	struct timer scan_timer;

	struct arena shares;        /* a struct target_share for each LUN ID */
	struct target_share no_lun; /* for target resets, and the commands of LUNs that have gone */
	struct list waiting;        /* the shares that have held commands */
	uint32_t waiting_count;
	uint32_t active, held_count;  /* of all shares */
	uint32_t throttled_in_window; /* commands in TARGET_THROTTLED that are not set aside */

	uint32_t aborted_tasks; /* tasks with `aborted` set */
	uint64_t unsent;        /* bytes of data-in that are ready and have not been sent */

	struct timer watchdog;
	uint32_t ticks, silent_ticks;
	uint64_t heard_at, pinged_at; /* the second is of the last ping for the sake of throttled commands */
	struct target_task *logout;   /* the request, if one came; it stays set after the task is freed */
	struct disk_barrier drain;
};

/* target_session.c */

/* Returns 0 or an errno value. The session frees what it has allocated before `ended`, or on failure. */
int target_session_init(struct target_session *session, struct disk_queue *disk, const struct disk_port *port,
			const struct disk_access *access);
void target_session_start_watchdog(struct target_session *session);
void target_session_set_access(struct target_session *session, const struct disk_access *access);
/* Whether it has commands, unsent data or a LUN held by RESERVE: things that others may be waiting for. */
bool target_session_is_busy(const struct target_session *session);
/* Aborts every command, and `managed` follows. From now on the transport takes no request. */
void target_log_out(struct target_task *task);
/*
 * The connection has closed, and touches no buffer any more. From now on the session's writes are ahead of
 * every later command, so a login that replaces it may be answered. `ended` follows, perhaps inside this
 * call.
 */
void target_session_closed(struct target_session *session);

/* The transport calls this whenever it receives. */
static inline void target_session_heard(struct target_session *session)
{
	session->silent_ticks = 0;
	session->heard_at = session->reactor->now;
}

static inline void target_session_confirm(struct target_session *session, uint64_t receipt)
{
	disk_nexus_confirm_receipt(session->nexus, receipt);
}

static inline bool target_session_is_closing(const struct target_session *session)
{
	return session->closed || reason_is_set(session->close_reason);
}

/* The queues are served later in this turn, so never from inside a callback of the disk or the pool. */
static inline void target_session_wake(struct target_session *session)
{
	task_defer(session->reactor, &session->serve);
}

static inline void target_return_spare(struct target_session *session, struct list_node *spare)
{
	list_prepend(&session->spares, spare);
	if (!list_is_empty(&session->backlog))
		target_session_wake(session);
}

/* target_task.c: tasks */

static inline struct target_task *target_task_at(const struct target_session *session, uint32_t index)
{
	if (unlikely(index >= TARGET_TASKS))
		return session->added_tasks[index - TARGET_TASKS];
	return (struct target_task *)(void *)(session->tasks + index * session->transport->task_size);
}

static inline bool target_task_is_in_task_set(const struct target_task *task)
{
	return task->state >= TARGET_THROTTLED && task->state <= TARGET_EXECUTING;
}

/* The transport's flow control ensures that a task is free. */
struct target_task *target_task_take(struct target_session *session, uint64_t tag);
void target_task_free(struct target_task *task);
/* Puts the task at the end of the backlog. */
void target_task_queue(struct target_task *task, bool (*resume)(struct target_task *task));

/* target_task.c: commands. A transport calls the first three in order for each. */

/* Decodes the CDB. `room` and the transport's part of `disk` have been set. */
static inline void target_command_start(struct target_task *task)
{
	task->offset = 0;
	task->receiving = true;
	disk_task_start(task->session->nexus, &task->disk);
}

/* Gets a buffer of at least `disk.length` bytes, or none for 0. The state is READY if that did not wait. */
void target_command_claim(struct target_task *task, uint32_t buffer_size);

/* All unsolicited data has arrived. `fetch_data` follows, at once if the command has its buffer. */
static inline void target_command_received(struct target_task *task)
{
	task->receiving = false;
	if (likely(task->state == TARGET_READY))
		task->session->transport->fetch_data(task);
	else if (task->share->overdue)
		target_session_wake(task->session); /* it may have to be refused */
}

/* The bytes of data-out that the disk is to get. */
static inline uint32_t target_command_data_out(const struct target_task *task)
{
	return task->disk.direction == SCSI_DATA_OUT ? min32(task->disk.length, task->disk.offered) : 0;
}

/*
 * Whether nothing waits for the task and buffer of the command that is being answered. Its response then
 * needs no completion event of its own, which at a low queue depth saves one of two wake-ups.
 */
static inline bool target_response_is_unhurried(const struct target_session *session)
{
	return session->active < TARGET_UNHURRIED_COMMANDS &&
	       session->buffers->claimed < TARGET_UNHURRIED_BYTES && !session->held_count &&
	       list_is_empty(&session->backlog);
}

/* An RDMA Read has ended. True if it was the last under way and the command has not been aborted. */
bool target_command_read_done(struct target_task *task);
void target_command_execute(struct target_task *task);
/* Instead of executing it, answers the command with ABORTED COMMAND and this additional sense. */
void target_command_fail(struct target_task *task, uint16_t asc_ascq);

/* target_task.c: task management */

/* DISK_ABORT_TASK takes `tag`, and the others `lun_field`. `managed` follows, perhaps inside this call. */
void target_manage(struct target_task *task, enum disk_function function, const uint8_t lun_field[8],
		   uint64_t tag);
/*
 * Queues a response which says that the aborted commands have ended. The initiator then takes back their
 * buffers and keys, so `send` runs after their last data has been sent and their RDMA Reads have ended.
 */
void target_confirm(struct target_task *task, bool (*send)(struct target_task *task));
