/* What the files of this folder share. */
#pragma once

#include "base/bytes.h"
#include "base/log.h"
#include "scsi/disk/device.h"
#include "scsi/disk/sense.h"

/* The most that a command of several steps moves at a time. */
#define SCRATCH_CHUNK (256 * KIB)

struct disk_target {
	struct reactor *reactor;
	uint32_t holders;
	struct list nexuses;
	struct list luns; /* by rising ID */
	struct list barriers;
	struct task check_barriers;
	struct disk_lun *by_id[ISERD_LUNS];
};

/* What a nexus knows of one LUN. The unit attentions come first, by falling priority. */
enum view {
	VIEW_POWER_ON = 1 << 0,
	VIEW_DEVICE_RESET = 1 << 1,
	VIEW_MODE_CHANGED = 1 << 2,
	VIEW_CAPACITY_CHANGED = 1 << 3,
	VIEW_RESERVATIONS_PREEMPTED = 1 << 4,
	VIEW_RESERVATIONS_RELEASED = 1 << 5,
	VIEW_REGISTRATIONS_PREEMPTED = 1 << 6,
	VIEW_ATTENTIONS = (1 << 7) - 1,

	VIEW_UNMASKED = 1 << 7,
	/* What the persistent reservation means for this nexus, worked out when it changes. */
	VIEW_NO_READS = 1 << 8,
	VIEW_NO_WRITES = 1 << 9,
	VIEW_REGISTERED = 1 << 10,
};

/* The outcome of an EXTENDED COPY, kept for RECEIVE COPY RESULTS. */
struct copy_status {
	uint32_t sectors; /* of 512 bytes, written so far */
	uint16_t lun;
	uint8_t segments;
	uint8_t state; /* enum copy_state */
};

struct disk_nexus {
	struct disk_target *target;
	const struct disk_nexus_handler *handler;
	struct list_node node;
	struct list tasks;
	bool read_only, draining;
	bool luns_changed; /* a unit attention that any one LUN delivers */
	struct disk_port port;
	struct copy_status copies[256]; /* by list identifier */
	uint16_t views[ISERD_LUNS];     /* enum view */
};

/* What MODE SELECT can change. */
struct mode {
	bool write_cache, descriptor_sense, write_protect;
};

struct disk_lun {
	struct disk_target *target;
	struct disk_lun_owner *owner;
	struct store *store;
	struct list_node node;
	uint64_t blocks;
	uint32_t block_shift;
	struct mode mode;
	bool closing;
	bool orders_inquiries; /* only in a simulation */

	struct list tasks;      /* executed and not ended, oldest first */
	uint32_t complications; /* tasks that wait or fence; with none, a plain task runs at once */
	struct task review;

	struct disk_nexus *reserved_by; /* with RESERVE */
	struct disk_reservations *reservations;
	struct reservation_change *saving;

	struct arena scratch_memory;
	struct pool scratch;
	uint32_t copies;

	/* The directory's lock guards these two, and the realm in `args`. */
	struct list_node in_directory;
	uint32_t visitors;

	struct store_request flush; /* of its own accord */
	bool flushing, flush_wanted;
	struct task store_closed;
	uint64_t quiet_until; /* no failed read or write is logged before then */
	bool logged_flush_error;

	struct iserd_lun_args args;
	struct iserd_io_stats stats;
};

enum task_state {
	TASK_STARTED,
	TASK_ABANDONED, /* started, and the transport knows that it is aborted */
	TASK_WAITING,
	TASK_RUNNING,
};

/* How a task that was cut short ends. A higher one replaces a lower one. */
enum task_fate {
	FATE_NONE,
	FATE_LUN_GONE,
	FATE_ABORTED_STATUS,
	FATE_SILENCE,
};

/* The attribute of the reads and writes that a copy makes. No transport has it. */
#define DISK_FOR_COPY 0x80

enum command_flag {
	ANY_LUN = 1 << 0,        /* also a LUN that does not exist; and it reports no unit attention */
	PASSES_RESERVE = 1 << 1, /* another nexus's RESERVE does not stop it */
	READS = 1 << 2,          /* an exclusive-access reservation stops it */
	CONTROLS = 1 << 3,       /* every persistent reservation stops it */
	MODIFIES = 1 << 4,       /* and so does write protection */
	HAS_RANGE = 1 << 5,      /* an LBA and a count, in the usual places */
	ATOMIC = 1 << 6,         /* nothing else touches its blocks meanwhile */
	ONE_AT_A_TIME = 1 << 7,  /* among commands with this flag */
	ORDERED = 1 << 8,        /* whatever its attribute */
	MAY_BE_SHORT = 1 << 9,   /* it copes with less data-out than the CDB names */
	NEEDS_THIN = 1 << 10,    /* only thin LUNs have it */
};

struct disk_command {
	/* Optional: checks the CDB and sets `length`. False if it refused the command. */
	bool (*decode)(struct disk_task *task);
	/* Ends in task_finish, now or later. */
	void (*run)(struct disk_task *task);
	uint16_t flags;
	uint8_t direction; /* enum scsi_direction */
	uint8_t kind;      /* enum iserd_io_kind */
	/* Where the CDB has its allocation length or parameter list length, if it does. */
	uint8_t length_at, length_size;
	/* The opcode, the service action if any, and the bits that it understands. */
	uint8_t usage[SCSI_CDB_MAX];
	bool has_action;
};

/* commands.c: sets `command`, `length` and the range, or refuses the task. */
void command_decode(struct disk_task *task);

/* nexus.c */
static inline uint16_t *view_of(struct disk_nexus *nexus, const struct disk_lun *lun)
{
	return &nexus->views[lun->args.id];
}

static inline bool nexus_sees(const struct disk_nexus *nexus, const struct disk_lun *lun)
{
	return nexus->views[lun->args.id] & VIEW_UNMASKED;
}

/* NULL if there is none, or the nexus may not see it. */
static inline struct disk_lun *nexus_find_lun(const struct disk_nexus *nexus, const uint8_t field[8])
{
	/* One level, by peripheral or flat addressing. Linux puts the high bits of a number in either. */
	uint64_t address = get_be64(field);
	if (unlikely(address << 16 || address >> 63))
		return NULL;
	uint32_t id = (uint32_t)(address >> 48) % ISERD_LUNS;
	return nexus->views[id] & VIEW_UNMASKED ? nexus->target->by_id[id] : NULL;
}

void lun_field_write(uint8_t field[8], uint16_t id);
/* Starts the nexus's view of a LUN afresh. */
void nexus_meet_lun(struct disk_nexus *nexus, const struct disk_lun *lun);
/* Raises a unit attention for every nexus but `except`. */
void lun_announce(const struct disk_lun *lun, enum view attention, const struct disk_nexus *except);
/* Clears and returns the most urgent unit attention, or SENSE_NONE. */
enum sense nexus_take_attention(struct disk_nexus *nexus, const struct disk_lun *lun);

/* port.c */
bool port_is(const struct disk_port *port, const uint8_t *id, uint32_t length);
bool ports_share_initiator(const struct disk_port *a, const struct disk_port *b);
/* From a TransportID that an initiator wrote. False unless it names one port. */
bool port_parse(struct disk_port *port, const uint8_t *id, uint32_t length);

#define PROTOCOL_SRP 4
#define PROTOCOL_ISCSI 5
#define PORT_GROUP 1
#define RELATIVE_PORT_ISCSI 1
#define RELATIVE_PORT_SRP 2

/* The target port that an initiator port talks to: all portals of a protocol make up one. */
static inline uint16_t relative_port(const uint8_t *transport_id)
{
	return (transport_id[0] & 0x0f) == PROTOCOL_SRP ? RELATIVE_PORT_SRP : RELATIVE_PORT_ISCSI;
}

/* lun.c */
static inline bool lun_is_read_only(const struct disk_lun *lun, const struct disk_nexus *nexus)
{
	return nexus->read_only || lun->args.settings.read_only;
}

/* Has waiting tasks, or a close, looked at again. */
static inline void lun_review(struct disk_lun *lun)
{
	task_defer(lun->target->reactor, &lun->review);
}

void lun_set_mode(struct disk_lun *lun, struct mode mode);
void lun_reset_mode(struct disk_lun *lun);
void lun_log_failure(struct disk_lun *lun, const struct block_request *block);

/* task.c */
void task_finish(struct disk_task *task);
void task_fail(struct disk_task *task, enum sense sense);
void task_end_with(struct disk_task *task, enum scsi_status status);
/* Runs the waiting tasks that may run now, and ends those that were aborted. */
void tasks_resume(struct disk_lun *lun);
/* Appends to the data-in, as far as the allocation length allows. */
void task_reply(struct disk_task *task, const void *bytes, size_t length);
/* The same, and finishes the task. */
void task_answer(struct disk_task *task, const void *bytes, size_t length);

/* Passes `block` to the store. Then `step` runs, in a later turn; or the task ends, if NULL or on failure. */
void task_submit(struct disk_task *task, struct block_request block, void (*step)(struct disk_task *task));
/* Runs `step`, now or later, with `size` bytes in `scratch`: at most SCRATCH_CHUNK. */
void task_claim_scratch(struct disk_task *task, uint64_t size, void (*step)(struct disk_task *task));
/* Ends a command that wrote in steps, with a flush if it or the LUN asks for one. */
void task_finish_writing(struct disk_task *task, bool force);

static inline uint64_t task_offset(const struct disk_task *task)
{
	return task->lba << task->lun->block_shift;
}

static inline uint64_t task_bytes(const struct disk_task *task)
{
	return task->blocks << task->lun->block_shift;
}

/* manage.c */
void barriers_check(struct task *check);
/* Aborts what the nexus has on the LUN for another's sake. It calls nothing back. */
void nexus_preempt_tasks(struct disk_nexus *nexus, struct disk_lun *lun);
/* Waits for every aborted task of the LUN, other than `waiter`. */
void barrier_await_lun(struct disk_barrier *barrier, struct disk_task *waiter);

/* reservations.c */
int reservations_restore(struct disk_lun *lun, const uint8_t *saved, size_t size);
void reservations_update_view(struct disk_nexus *nexus, const struct disk_lun *lun);

/* visit.c */
void directory_add(struct disk_lun *lun);
void directory_remove(struct disk_lun *lun);
void directory_set_realm(struct disk_lun *lun, const uint8_t realm[32]);
bool directory_has_visitors(const struct disk_lun *lun);
