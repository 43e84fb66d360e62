/* An I_T nexus: one initiator port's session with a target. Private to scsi/disk. */
#pragma once

#include "scsi/disk/lun.h"
#include "scsi/disk/sense.h"

/* The state of one LUN for one nexus (an I_T_L nexus). Unit attentions come first, by falling priority. */
enum itl_flag {
	UA_POWER_ON = 1 << 0,
	UA_DEVICE_RESET = 1 << 1,
	UA_MODE_CHANGED = 1 << 2,
	UA_CAPACITY_CHANGED = 1 << 3,
	UA_RESERVATIONS_PREEMPTED = 1 << 4,
	UA_RESERVATIONS_RELEASED = 1 << 5,
	UA_REGISTRATIONS_PREEMPTED = 1 << 6,
	UA_ACCESS_CHANGED = 1 << 7,
	UA_ANY = (1 << 8) - 1,

	/* What the persistent reservation means for this nexus, worked out when it changes. */
	ITL_NO_READS = 1 << 8,
	ITL_NO_WRITES = 1 << 9,
	ITL_REGISTERED = 1 << 10,

	ITL_UNMASKED = 1 << 11,
	ITL_GATED = 1 << 12, /* its commands must pass gateway_admits */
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
	struct disk_queue *queue;
	const struct disk_nexus_handler *handler;
	struct list_node node;
	struct list tasks;          /* started and not ended */
	_Atomic uint32_t lun_count; /* those that it sees; its session reads this without a mutex */
	bool read_only, draining;
	bool renumbered;   /* it addresses LUNs through `ids`, and not by their IDs */
	bool luns_changed; /* a unit attention that any one LUN delivers */
	bool is_limited;   /* its initiator has a limit */
	/* Counts of the target's activations; see gateway.h. Only its own reactor uses them. */
	uint64_t confirmed, receipt_due;
	struct disk_initiator *initiator;
	struct iserd_io_stats stats; /* without `in_flight` */
	struct disk_port port;
	struct copy_status copies[256]; /* by list identifier */
	uint16_t itl[ISERD_LUNS];       /* enum itl_flag, by LUN ID */
	/* By number, and by LUN ID. An entry counts only if the other table agrees, and the LUN is unmasked.
	 */
	uint16_t ids[ISERD_LUNS], numbers[ISERD_LUNS];
};

static inline uint16_t *itl_flags(struct disk_nexus *nexus, const struct disk_lun *lun)
{
	return &nexus->itl[lun->args.id];
}

static inline bool nexus_sees(const struct disk_nexus *nexus, const struct disk_lun *lun)
{
	return nexus->itl[lun->args.id] & ITL_UNMASKED;
}

/* The number with which the nexus addresses a LUN that it sees. */
static inline uint16_t nexus_lun_number(const struct disk_nexus *nexus, const struct disk_lun *lun)
{
	return nexus->renumbered ? nexus->numbers[lun->args.id] : lun->args.id;
}

static inline bool nexus_may_write(const struct disk_nexus *nexus, const struct disk_lun *lun)
{
	return !nexus->read_only && !lun->args.settings.read_only;
}

/* NULL if there is none, or the nexus may not see it. */
struct disk_lun *nexus_find_lun(const struct disk_nexus *nexus, const uint8_t field[8]);
struct disk_lun *nexus_lun_at(const struct disk_nexus *nexus, uint32_t number);
void lun_field_write(uint8_t field[8], uint16_t number);
/* Sets the nexus's flags for a LUN as after a power-on. Masking stays. */
void nexus_reset_itl(struct disk_nexus *nexus, const struct disk_lun *lun);
/* Under all the mutexes. Raises a unit attention for every nexus but `except`. */
void lun_raise_attention(const struct disk_lun *lun, unsigned attention, const struct disk_nexus *except);
/* Clears and returns the most urgent unit attention, or SENSE_NONE. */
enum sense nexus_take_attention(struct disk_nexus *nexus, const struct disk_lun *lun);

/* These three are in manage.c, and need all the mutexes. */

/* Confirms the queue's barriers that need wait no longer, and wakes the other queues that have some. */
void barriers_check(struct disk_queue *queue);
/* For PREEMPT AND ABORT: aborts the nexus's tasks on the LUN. It calls nothing back. */
void nexus_preempt_tasks(struct disk_nexus *nexus, struct disk_lun *lun);
/* Waits for every aborted task of the LUN, other than `waiter`. */
void barrier_await_lun(struct disk_barrier *barrier, struct disk_task *waiter);
