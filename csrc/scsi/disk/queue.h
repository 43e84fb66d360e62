/*
 * A target device and its queues. A queue is one reactor's part of the target. Private to scsi/disk.
 *
 * Each queue has a mutex, and together they are a big-reader lock:
 *
 * - A queue's nexuses, tasks and counters are guarded by its own mutex. A plain command needs no other.
 * - What the queues share is read under any one mutex, and changed only under all of them.
 * - A task is continued and ended only by its own reactor. Another one marks it, and wakes that queue.
 *
 * No mutex is held while a store or a session is called. So disk_task_submit and disk_task_finish unlock, and
 * whoever goes on after them locks again. A target with one queue takes no mutex.
 */
#pragma once

#include <pthread.h>

#include "base/cache_line.h"
#include "scsi/disk/device.h"

enum queue_locks {
	HOLDS_NONE,
	HOLDS_OWN,
	HOLDS_ALL,
};

struct disk_queue {
	alignas(CACHE_LINE) struct disk_target *target;
	struct reactor *reactor;
	uint32_t index;
	bool has_siblings;
	uint8_t holds; /* enum queue_locks; only its own thread looks at this */
	pthread_mutex_t mutex;

	/* Each of these two tasks holds a reference to the target until it has run. */
	struct task check_barriers;
	struct task wake; /* posted by another queue */
	bool is_woken;
	struct list woken_luns; /* of struct lun_queue, which `wake` rechecks */
};

struct disk_target {
	struct disk_queue *queues; /* device.h is called on the first */
	uint32_t queue_count;
	struct disk_queue *locker;   /* the last that took all the mutexes */
	_Atomic uint32_t references; /* its creator, each LUN and each nexus have one */
	struct list nexuses, initiators;
	uint32_t lost_nexuses; /* those that are draining */
	uint64_t activations;  /* of its shared LUNs, so far */
	struct list luns;      /* by rising ID */
	struct list barriers;
	struct disk_lun *by_id[ISERD_LUNS];
};

void queue_take_own(struct disk_queue *queue);
void queue_release_held(struct disk_queue *queue);

/* These three run on the queue's own reactor. */

static inline void queue_lock(struct disk_queue *queue)
{
	if (unlikely(queue->has_siblings))
		queue_take_own(queue);
}

/* It first releases what the queue holds, so anything read before may have changed. */
void queue_lock_all(struct disk_queue *queue);

/* Releases whatever the queue holds, which may be nothing. */
static inline void queue_unlock(struct disk_queue *queue)
{
	if (unlikely(queue->holds))
		queue_release_held(queue);
}

/* For INVARIANT, on the thread that is meant to hold them. */
static inline bool target_is_locked(const struct disk_target *target)
{
	return target->queue_count == 1 || target->locker->holds == HOLDS_ALL;
}

/* On its own reactor: later in this turn, the queue looks at every barrier of the target. */
void queue_check_barriers(struct disk_queue *queue);
/* Under all the mutexes: the queue soon does that, and rechecks its `woken_luns`. */
void queue_wake(struct disk_queue *queue);

/* Each reactor reads the clock for itself, so another's time can be ahead. */
static inline uint64_t queue_time_since(const struct disk_queue *queue, uint64_t then)
{
	return max64(queue->reactor->now, then) - then;
}
