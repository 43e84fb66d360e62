#include "scsi/disk/queue.h"

#include "scsi/disk/initiator.h"
#include "scsi/disk/nexus.h"

void queue_take_own(struct disk_queue *queue)
{
	INVARIANT(queue->holds == HOLDS_NONE);
	pthread_mutex_lock(&queue->mutex);
	queue->holds = HOLDS_OWN;
}

void queue_lock_all(struct disk_queue *queue)
{
	struct disk_target *target = queue->target;
	if (!queue->has_siblings)
		return;
	queue_unlock(queue);
	for (uint32_t i = 0; i < target->queue_count; i++)
		pthread_mutex_lock(&target->queues[i].mutex);
	queue->holds = HOLDS_ALL;
	target->locker = queue;
}

void queue_release_held(struct disk_queue *queue)
{
	bool holds_all = queue->holds == HOLDS_ALL;
	queue->holds = HOLDS_NONE;
	if (likely(!holds_all)) {
		pthread_mutex_unlock(&queue->mutex);
		return;
	}
	for (uint32_t i = queue->target->queue_count; i-- > 0;)
		pthread_mutex_unlock(&queue->target->queues[i].mutex);
}

static void on_check_barriers(struct task *task)
{
	struct disk_queue *queue = container_of(task, struct disk_queue, check_barriers);
	queue_lock_all(queue);
	barriers_check(queue);
	queue_unlock(queue);
	disk_target_release(queue->target);
}

void queue_check_barriers(struct disk_queue *queue)
{
	if (list_is_linked(&queue->check_barriers.node))
		return;
	disk_target_retain(queue->target);
	task_defer(queue->reactor, &queue->check_barriers);
}

static void on_wake(struct task *task)
{
	struct disk_queue *queue = container_of(task, struct disk_queue, wake);
	queue_lock(queue);
	queue->is_woken = false;
	for (struct lun_queue *part; (part = list_pop(&queue->woken_luns, struct lun_queue, woken));)
		lun_recheck(part);
	queue_unlock(queue);
	queue_check_barriers(queue);
	disk_target_release(queue->target);
}

void queue_wake(struct disk_queue *queue)
{
	INVARIANT(queue->has_siblings && target_is_locked(queue->target));
	if (queue->is_woken)
		return;
	queue->is_woken = true;
	disk_target_retain(queue->target);
	reactor_post(queue->reactor, &queue->wake);
}

struct disk_target *disk_target_create(struct reactor *const *reactors, uint32_t count)
{
	INVARIANT(count >= 1 && count <= ISERD_MAX_QUEUES);
	struct disk_target *target = calloc(1, sizeof *target);
	struct disk_queue *queues = target ? calloc_cache_lines(count * sizeof *queues) : NULL;
	if (!queues) {
		free(target);
		return NULL;
	}
	for (uint32_t i = 0; i < count; i++) {
		queues[i] = (struct disk_queue){.target = target,
						.reactor = reactors[i],
						.index = i,
						.has_siblings = count > 1,
						.check_barriers.run = on_check_barriers,
						.wake.run = on_wake};
		pthread_mutex_init(&queues[i].mutex, NULL);
		list_init(&queues[i].woken_luns);
	}
	target->queues = target->locker = queues;
	target->queue_count = count;
	atomic_init(&target->references, 1);
	list_init(&target->nexuses);
	list_init(&target->initiators);
	list_init(&target->luns);
	list_init(&target->barriers);
	return target;
}

struct disk_queue *disk_target_queue(struct disk_target *target, uint32_t index)
{
	INVARIANT(index < target->queue_count);
	return &target->queues[index];
}

void disk_target_retain(struct disk_target *target)
{
	target->references++;
}

void disk_target_release(struct disk_target *target)
{
	if (--target->references)
		return;
	INVARIANT(list_is_empty(&target->nexuses) && list_is_empty(&target->luns));
	for (uint32_t i = 0; i < target->queue_count; i++)
		pthread_mutex_destroy(&target->queues[i].mutex);
	initiators_free(target);
	free(target->queues);
	free(target);
}
