/*
 * A SCSI target device, as a session sees it. A target has a queue on each of its reactors. A nexus and its
 * tasks belong to one queue, and are called and call back only on that reactor. Every guarantee here holds
 * across queues; queue.h says how.
 *
 * A command: disk_task_start; get a buffer of `length` bytes and fill it if the direction is out;
 * disk_task_execute; `done`. A started task ends in exactly one of `done` and disk_task_drop.
 *
 * device.h is the administrator's side. The other headers of this folder are private to it, and the commands
 * are in commands/, where table.c says how to add one.
 */
#pragma once

#include <stdatomic.h>

#include "base/arena.h"
#include "base/throttle.h"
#include "scsi/protocol.h"
#include "store/store.h"

#define DISK_MAX_TRANSFER (8 * 1024 * 1024)
#define DISK_SENSE_MAX 96
/* The commands of a nexus that are reserved for its LUNs: for all together, and the most for one. */
#define DISK_SHARES 32
#define DISK_SHARE_MAX 8
/* A command that takes longer than this may have to wait for any length of time. */
#define DISK_OVERDUE (500 * MILLISECOND)
/* An iSCSI TransportID with the longest name and an ISID. */
#define DISK_TRANSPORT_ID_MAX 248

struct disk_target;
struct disk_queue;
struct disk_lun;
struct disk_nexus;
struct disk_command;

/* An initiator port, by its TransportID (SPC-4 7.6.4). Reservations belong to it, and outlive a nexus. */
struct disk_port {
	uint16_t length;
	uint8_t id[DISK_TRANSPORT_ID_MAX];
};

/* `name` is in lower case, and is cut at 223 bytes. */
void disk_port_iscsi(struct disk_port *port, const char *name, const uint8_t isid[6]);
void disk_port_srp(struct disk_port *port, const uint8_t port_id[16]);

/* What one initiator may use. */
struct disk_access {
	bool read_only;
	bool all_luns;        /* present and future; otherwise: */
	const uint16_t *luns; /* in any order; copied */
	uint32_t lun_count;
	const uint16_t *numbers; /* under which it sees each of `luns`, all different; NULL for their IDs */
	/* These two concern all the nexuses of the initiator, and the latest access counts. */
	struct iserd_throttle throttle;
	bool is_named; /* it was not admitted as just anyone, so its counters are kept longer */
};

/* The values of iSCSI's ATTR field. */
enum disk_attribute {
	DISK_UNTAGGED,
	DISK_SIMPLE,
	DISK_ORDERED,
	DISK_HEAD_OF_QUEUE,
	DISK_ACA,
};

/* Embedded in the session's task. It needs no zeroing. */
struct disk_task {
	/* Set by the transport before disk_task_start. */
	uint8_t cdb[SCSI_CDB_MAX];
	uint8_t lun_field[8];
	uint32_t offered;  /* the size of the initiator's data-out buffer; 0 if it has none */
	uint8_t attribute; /* enum disk_attribute */

	/* Set by disk_task_start. A command that is already refused has no data and a length of 0. */
	uint8_t direction; /* enum scsi_direction; SCSI_NO_DATA exactly when `length` is 0 */
	bool is_limited;   /* its LUN or its initiator has a limit; see disk_task_pay */
	uint32_t length;   /* by the CDB, whatever the initiator expects; at most DISK_MAX_TRANSFER */

	/* The outcome, valid in `done`. */
	bool aborted;   /* send no status. A task that another nexus aborted has SCSI_TASK_ABORTED instead. */
	uint8_t status; /* enum scsi_status */
	uint8_t sense_length;
	/* For the residual. Data-in: the valid bytes in the buffer. Data-out: `length`. */
	uint32_t transferred;

	/* The rest, except `sense`, is private to the disk. */
	uint8_t state;       /* enum disk_task_state */
	uint8_t abort_state; /* enum abort_state */
	bool blocks_others;  /* other tasks may have to wait for it */
	bool owns_data;      /* `data` is its own copy of the parameter list */
	/* It was running when its nexus was lost. A copy's flag is read on other reactors. */
	atomic_bool abandoned;
	uint32_t received;
	struct disk_nexus *nexus;
	struct disk_queue *queue;
	struct disk_lun *lun;   /* NULL where the nexus has no such LUN */
	struct lun_queue *part; /* the queue's part of `lun`, once the task has been executed */
	uint64_t rank;          /* among the LUN's executed tasks: a lower one is older. Many may have 0. */
	const struct disk_command *command;
	void (*done)(struct disk_task *task);
	struct list_node in_nexus, in_lun;
	uint64_t started, lba, blocks;
	uint64_t submitted; /* when `request` went to the store; FOREVER unless it is there */
	uint8_t *data;
	struct store_request request;

	/* For commands of several steps. */
	uint64_t progress;
	bool (*step)(struct disk_task *task);
	bool (*on_chunk)(struct disk_task *task);
	struct task resume;
	struct buffer scratch;

	uint8_t sense[DISK_SENSE_MAX];
};

struct disk_nexus_handler {
	/*
	 * The disk has finished with the task and its buffer. May run inside any nexus's disk_task_execute,
	 * disk_manage or disk_nexus_drain. It must not call the last two, or destroy the nexus.
	 */
	void (*done)(struct disk_task *task);
	/*
	 * A task that was started but not yet executed has been aborted by its own nexus, so its
	 * data may never come. The session still drops or executes it, now or later; it will do no I/O.
	 */
	void (*abort)(struct disk_task *task);
};

/* A nexus keeps its target alive. NULL if memory is short. */
struct disk_nexus *disk_nexus_create(struct disk_queue *queue, const struct disk_port *port,
				     const struct disk_access *access,
				     const struct disk_nexus_handler *handler);
/* Applies to tasks not yet executed, and raises the unit attentions that the change calls for. */
void disk_nexus_set_access(struct disk_nexus *nexus, const struct disk_access *access);
/* Only once its drain has been confirmed and every task has ended. */
void disk_nexus_destroy(struct disk_nexus *nexus);
/* Whether it holds a LUN by RESERVE, which lasts as long as the nexus. */
bool disk_nexus_reserves(const struct disk_nexus *nexus);
/* How many LUNs it sees. */
uint32_t disk_nexus_lun_count(const struct disk_nexus *nexus);
/* How many commands each of them may always have. A single LUN has no limit. */
uint32_t disk_nexus_share(const struct disk_nexus *nexus);
/*
 * A shared LUN that has become active refuses a nexus until its initiator has shown that it is still there.
 * After a command with sense data, this is 0 or a number. Once the initiator is known to have received
 * something that was sent afterwards, the session passes that number to disk_nexus_confirm_receipt.
 */
uint64_t disk_nexus_receipt_due(const struct disk_nexus *nexus);
void disk_nexus_confirm_receipt(struct disk_nexus *nexus, uint64_t receipt);

/* Decodes the CDB and enters the task into the task set. Never calls back. */
void disk_task_start(struct disk_nexus *nexus, struct disk_task *task);
/*
 * `data` has room for `length` bytes, and is NULL only if that is 0. A page-aligned buffer saves a direct
 * store a copy. `received` is how many bytes of data-out it holds: the lesser of `length` and `offered`.
 * Task attributes order only the tasks that have been executed.
 */
void disk_task_execute(struct disk_task *task, uint8_t *data, uint32_t received);
/* Forgets a task that was started but not executed. `done` does not run. */
void disk_task_drop(struct disk_task *task);
/* For a started task: whether it would end at once if it were executed now, whatever its store does. */
bool disk_task_is_immediate(const struct disk_task *task);
/* False once its LUN has been removed, or masked or renumbered for its nexus. */
bool disk_task_has_lun(const struct disk_task *task);

/* What one queue of commands has saved up against the limits. It starts zeroed. */
struct disk_claims {
	struct throttle_claim lun, initiator;
};

/* These take a task that has been started and not executed. */

/* Whether it may change the blocks of a LUN. */
bool disk_task_writes(const struct disk_task *task);
/* Whether it counts against limits. */
bool disk_task_is_charged(const struct disk_task *task);
/* Returns 0 once the task has paid for its turn, or else when to call again. */
uint64_t disk_task_pay(struct disk_task *task, struct disk_claims *claims);
/* Whether the task's limits let so much work through only in more than this time. */
bool disk_limits_take_longer(const struct disk_task *task, uint32_t commands, uint64_t bytes,
			     uint64_t seconds);

#define ASC_REPORTED_LUNS_CHANGED 0x3f0e

/* Fills in CHECK CONDITION with fixed-format sense, for a task that is not in the task set. */
void disk_task_set_sense(struct disk_task *task, enum scsi_sense_key key, uint16_t asc_ascq);

enum disk_function {
	DISK_ABORT_TASK = 1, /* so that 0 can mean "none" in a transport's table */
	DISK_ABORT_TASK_SET,
	DISK_CLEAR_TASK_SET,
	DISK_LUN_RESET,
	DISK_TARGET_RESET, /* of the LUNs that the nexus sees */
};

/*
 * A wait for aborted tasks. `confirmed` runs from a deferred task, never inside the call, once each executed
 * task concerned has ended: none of their writes can land any more. On its own queue their `done` has run.
 */
struct disk_barrier {
	void (*confirmed)(struct disk_barrier *barrier);
	bool no_such_lun; /* the outcome: nothing was done */

	/* The rest is private to the disk. */
	struct list_node node;
	struct task task;
	struct disk_nexus *nexus;
	const struct disk_task *only_task, *except_task; /* only ever compared */
	const struct disk_lun *only_lun;
	bool every_nexus, drains;
};

/*
 * Task management. DISK_ABORT_TASK takes `task`, which has been started and has not ended, and ignores
 * `lun_field`; the others ignore `task`. A nexus's barriers are all confirmed before its drain is.
 */
void disk_manage(struct disk_nexus *nexus, enum disk_function function, const uint8_t lun_field[8],
		 struct disk_task *task, struct disk_barrier *barrier);
/* Nobody awaits the outcome of disk_manage any more. `confirmed` does not run, and the tasks stay aborted. */
void disk_barrier_cancel(struct disk_barrier *barrier);

/*
 * Nexus loss, for a logout too: aborts every task, and releases what RESERVE holds. Called once; no task is
 * started afterwards. A login that replaces this nexus may be answered at once: each LUN holds later
 * commands, from every nexus, until this one's writes to it have ended.
 */
void disk_nexus_drain(struct disk_nexus *nexus, struct disk_barrier *barrier);
