/* A target's logical units. queue.h says which mutex guards what. Private to scsi/disk. */
#pragma once

#include "scsi/disk/gateway.h"
#include "scsi/disk/problems.h"
#include "scsi/disk/queue.h"

/* The most that a command of several steps moves at a time. */
#define SCRATCH_CHUNK (256 * KIB)

/* What MODE SELECT can change. */
struct lun_mode {
	bool write_cache, descriptor_sense, write_protect;
};

/* One queue's part of a LUN. */
struct lun_queue {
	alignas(CACHE_LINE) struct disk_lun *lun;
	struct disk_queue *queue;
	struct list tasks; /* executed and not ended, oldest first */
	struct list_node woken;
	bool is_closed; /* it has no store any more, and is not woken */
	struct iserd_io_stats stats;

	/* The rest is its own thread's alone. */
	struct store *store; /* the LUN's, or a channel to it; NULL unless that is open */
	struct timer review; /* runs while the store has requests, or a problem goes on */
	struct task recheck, store_closed;
	struct arena scratch_memory;
	struct pool scratch;
};

/* An open or a configure. It goes to each further queue in turn, and then takes effect on the first. */
struct lun_change {
	struct task message;
	uint32_t at; /* the index of the queue that has the message */
	int error;
	struct iserd_lun_settings settings;
	void (*apply)(struct disk_lun *lun); /* NULL unless a change is under way */
};

struct disk_lun {
	struct disk_target *target;
	struct disk_lun_owner *owner;
	struct lun_queue *parts; /* by the index of the queue */
	struct store *store;     /* the first queue's, for its traits */
	struct list_node node;
	uint64_t blocks;
	uint32_t block_shift;
	struct lun_mode mode;
	bool closing;
	bool is_limited;                           /* `throttle` has a limit */
	bool orders_inquiries, ignores_old_writes; /* only in a simulation */

	/*
	 * Blocked tasks, plus tasks that can block others. While it is 0, a plain task runs at once. It rises
	 * only under all the mutexes, and falls under any.
	 */
	_Atomic uint32_t blocked_count;
	uint64_t last_rank;

	struct disk_nexus *reserved_by; /* with RESERVE */
	struct disk_reservations *reservations;
	struct reservation_change *saving;
	const struct disk_reservations *to_save; /* set until the owner has been asked */

	_Atomic uint32_t copies;
	struct list_node in_directory; /* the directory's lock guards this, and the realm in `args` */
	_Atomic uint32_t remote_ios;   /* on their way to one of its queues */

	struct store_request flush; /* one that no command asked for, on the first queue */
	bool flushing, flush_wanted;
	uint64_t flush_submitted;
	uint32_t open_parts;
	struct lun_change change;
	struct lun_problems problems;
	struct lun_gateway gateway;

	struct iserd_lun_args args;
	struct throttle throttle; /* it needs no mutex */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): `part` and `task` are declared here. */
#define lun_for_each_part(part, lun)                                                                         \
	for (struct lun_queue *part = (lun)->parts; part < (lun)->parts + (lun)->target->queue_count; part++)
/* Under all the mutexes: the executed tasks of every queue. It is two loops, so `break` does not leave it. */
#define lun_for_each_task(task, lun)                                                                         \
	lun_for_each_part(task##_part, lun)                                                                  \
		list_for_each(task, &task##_part->tasks, struct disk_task, in_lun)
/* NOLINTEND(bugprone-macro-parentheses) */

/* By its first byte: only the IEEE Registered Extended type is long. */
static inline uint8_t naa_length(const uint8_t *naa)
{
	return naa[0] >> 4 == 6 ? ISERD_NAA_MAX : 8;
}

static inline struct disk_queue *lun_first_queue(const struct disk_lun *lun)
{
	return lun->target->queues;
}

/*
 * On the part's own reactor. Later in this turn, runs the tasks that are no longer blocked or wakes their
 * queues, and continues a save, a flush or a close.
 */
static inline void lun_recheck(struct lun_queue *part)
{
	task_defer(part->queue->reactor, &part->recheck);
}

/* The rest of these need all the mutexes. */

/* lun_recheck, from any queue. */
void lun_wake(struct lun_queue *part);
void lun_wake_all(struct disk_lun *lun);
void lun_set_mode(struct disk_lun *lun, struct lun_mode mode);
void lun_reset_mode(struct disk_lun *lun);
/* In commands/reservations_out.c. The save of `saving` is over, if there was one. */
void lun_end_saving(struct disk_lun *lun, enum iserd_save_outcome outcome);

/* Unlocks. `done` may run inside this call. */
static inline void lun_submit(struct lun_queue *part, struct store_request *request)
{
	queue_unlock(part->queue);
	if (unlikely(!timer_is_running(&part->review)))
		problems_start_review(part);
	store_submit(part->store, request);
}
