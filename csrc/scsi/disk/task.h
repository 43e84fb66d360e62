/* A task inside the disk: its states, its command, and a handler's tools. Private to scsi/disk. */
#pragma once

#include "scsi/disk/sense.h"

enum disk_task_state {
	TASK_STARTED,  /* with the transport, which is getting its buffer and data */
	TASK_ABORTING, /* the same, and the transport has been asked to abort it */
	TASK_BLOCKED,  /* executed, but other tasks must end first */
	TASK_RUNNING,
};

/* How an aborted task ends. A higher value replaces a lower one. */
enum abort_state {
	ABORT_NONE,
	ABORT_LUN_REMOVED, /* with LOGICAL UNIT NOT SUPPORTED */
	ABORT_WITH_STATUS, /* with TASK ABORTED: another nexus aborted it */
	ABORT_SILENTLY,    /* with no status: its own nexus aborted it */
};

/* The attribute of the reads and writes that EXTENDED COPY makes. No transport can set it. */
#define DISK_FOR_COPY 0x80

#define REPORT_LUNS 0xa0

enum command_flag {
	ANY_LUN = 1 << 0,         /* it also runs on an absent LUN, and reports no unit attention */
	PASSES_RESERVE = 1 << 1,  /* another nexus's RESERVE does not stop it */
	READS = 1 << 2,           /* an exclusive-access reservation stops it */
	CONTROLS = 1 << 3,        /* every persistent reservation stops it */
	MODIFIES = 1 << 4,        /* every persistent reservation stops it, and so does write protection */
	HAS_RANGE = 1 << 5,       /* the CDB has an LBA and a count, in the usual places */
	ATOMIC = 1 << 6,          /* nothing else touches its blocks meanwhile */
	ONE_AT_A_TIME = 1 << 7,   /* among commands with this flag */
	ORDERED = 1 << 8,         /* whatever its attribute */
	MAY_BE_SHORT = 1 << 9,    /* it accepts less data-out than the CDB names */
	NEEDS_THIN = 1 << 10,     /* only thin LUNs have it */
	COPIES_LIST = 1 << 11,    /* its handler gets a private copy of the parameter list */
	USES_STORE = 1 << 12,     /* although it has no range and modifies nothing */
	CHANGES_LUN = 1 << 13,    /* its handler changes what the queues share, so it has all their mutexes */
	ON_STANDBY = 1 << 14,     /* a gateway runs it even if the LUN is not active there */
	NEEDS_GATEWAYS = 1 << 15, /* only LUNs that move between gateways have it */
	RESERVES = 1 << 16,       /* a snapshot lacks it, since no gateway owns that */
	ANY_STORE_USE = HAS_RANGE | MODIFIES | USES_STORE,
};

/*
 * A command's handler, or a later step of it. It returns TASK_FINISHED once the outcome is set, and the
 * caller then ends the task. `refuse` returns that too. After TASK_PENDING the caller must not touch the
 * task, which may have ended already: its next step continues it, or its handler calls disk_task_finish.
 * It is called with the mutex of the task's queue, and unlocks exactly if it returns TASK_PENDING.
 */
typedef bool disk_step(struct disk_task *task);
#define TASK_FINISHED false
#define TASK_PENDING true

/* A row of the table in commands/table.c. */
struct disk_command {
	/* Optional: checks the CDB and sets `length`. False if it refused the command. */
	bool (*decode)(struct disk_task *task);
	disk_step *run;
	uint32_t flags;    /* enum command_flag */
	uint8_t direction; /* enum scsi_direction */
	uint8_t kind;      /* enum iserd_io_kind */
	/* Where the CDB has its allocation length or parameter list length, if it does. */
	uint8_t length_at, length_size;
	/* The opcode, the service action if any, and the bits that it understands. */
	uint8_t usage[SCSI_CDB_MAX];
	bool has_action;
};

/* In commands/table.c. Sets `command`, and any `length` and range. False if it refused the task. */
bool disk_task_decode(struct disk_task *task);
/* Unlocks. */
void disk_task_finish(struct disk_task *task);
/* From any queue, for a task that waits for nothing else: its own queue soon finishes it. */
void disk_task_post_finish(struct disk_task *task);
/*
 * Runs the part's blocked tasks that may run now, ends those that were aborted, and wakes the other parts
 * that have such tasks. It has all the mutexes before and after, but not throughout.
 */
void disk_tasks_unblock(struct lun_queue *part);
/* Appends to the data-in, as far as the allocation length allows. Returns TASK_FINISHED. */
bool disk_task_reply(struct disk_task *task, const void *bytes, size_t length);

/* A step ends by returning the result of one of these. */

/* Passes `request` to the store. Then `step` runs in a later turn; if NULL or on failure, the task ends. */
bool disk_task_submit_request(struct disk_task *task, disk_step *step);

/* The same for `block`. It is inline, so that the block is built in place. */
static inline bool disk_task_submit(struct disk_task *task, struct block_request block, disk_step *step)
{
	task->request.block = block;
	return disk_task_submit_request(task, step);
}

/* Runs `step`, now or later, with `size` bytes in `scratch`: at most SCRATCH_CHUNK. */
bool disk_task_claim_scratch(struct disk_task *task, uint64_t size, disk_step *step);
/* Ends a command that wrote in steps: with a flush if `force` is set or the LUN's write cache is off. */
bool disk_task_end_writing(struct disk_task *task, bool force);
