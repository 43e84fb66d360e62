/* A queue's requests: each is fetched, given its buffer, filled, submitted to the volume, and answered. */
#include <errno.h>

#include "ublk/queue.h"

static inline void queue_command(struct ublk_tag *tag, enum ublk_tag_state state, uint32_t number,
				 int32_t result, const void *data)
{
	struct ublk_queue *queue = tag->queue;
	struct io_uring_sqe *entry = io_uring_get_sqe(&queue->ring);
	INVARIANT(entry);
	ublk_prepare_io(
		entry, 0, number,
		(struct ublksrv_io_cmd){
			.q_id = queue->index, .tag = tag->number, .result = result, .addr = (uintptr_t)data});
	entry->flags = IOSQE_FIXED_FILE;
	tag->state = state;
	list_append(&queue->unsubmitted, &tag->node);
	task_defer(queue->reactor, &queue->enter);
}

static inline void release(struct ublk_tag *tag)
{
	struct ublk_queue *queue = tag->queue;
	if (unlikely(!tag->is_admitted))
		return;
	tag->is_admitted = false;
	client_release(&queue->client, &tag->buffer);
	if (unlikely(!queue->is_serving))
		task_defer(queue->reactor, &queue->settle);
}

static void wait(struct ublk_tag *tag)
{
	tag->state = UBLK_TAG_WAITING;
	list_append(&tag->queue->waiting, &tag->node);
}

/*
 * The driver insists on an address even where it copies nothing. It also takes no answer to a write before
 * it has copied the data, so a write that is to fail is copied to memory that nobody reads.
 */
static void fail(struct ublk_tag *tag, int error)
{
	static uint8_t sink[UBLK_LONGEST_REQUEST];
	if (tag->needs_data)
		queue_command(tag, UBLK_TAG_COPYING, UBLK_IO_NEED_GET_DATA, 0, sink);
	else
		queue_command(tag, UBLK_TAG_COMMITTING, UBLK_IO_COMMIT_AND_FETCH_REQ,
			      error == ENOSPC ? -ENOSPC : -EIO, sink);
}

static void on_done(struct block_request *block)
{
	struct ublk_tag *tag = container_of(block, struct ublk_tag, request.block);
	if (likely(!block->error)) {
		queue_command(tag, UBLK_TAG_COMMITTING, UBLK_IO_COMMIT_AND_FETCH_REQ,
			      block->op <= BLOCK_WRITE ? (int32_t)block->length : 0, block->data);
	} else if (block->error == ESHUTDOWN) {
		release(tag);
		wait(tag);
		ublk_end(tag->queue, 0);
	} else {
		fail(tag, block->error);
	}
}

void ublk_fetch_all(struct ublk_queue *queue)
{
	for (uint16_t number = 0; number < UBLK_DEPTH; number++) {
		struct ublk_tag *tag = &queue->tags[number];
		tag->queue = queue;
		tag->number = number;
		tag->request.block.done = on_done;
		queue_command(tag, UBLK_TAG_FETCHING, UBLK_IO_FETCH_REQ, 0, NULL);
	}
	queue->live_tags = UBLK_DEPTH;
}

/* False for a request that the device has not offered. */
static inline bool decode(const struct ublksrv_io_desc *descriptor, struct block_request *block)
{
	uint32_t flags = descriptor->op_flags;
	block->offset = descriptor->start_sector << UBLK_SECTOR_SHIFT;
	block->length = (uint64_t)descriptor->nr_sectors << UBLK_SECTOR_SHIFT;
	block->flags = flags & UBLK_IO_F_FUA ? BLOCK_FUA : 0;
	switch (ublksrv_get_op(descriptor)) {
	case UBLK_IO_OP_READ:
		block->op = BLOCK_READ;
		return block->length <= UBLK_LONGEST_REQUEST;
	case UBLK_IO_OP_WRITE:
		block->op = BLOCK_WRITE;
		return block->length <= UBLK_LONGEST_REQUEST;
	case UBLK_IO_OP_FLUSH:
		block->op = BLOCK_FLUSH;
		block->offset = block->length = 0;
		return true;
	case UBLK_IO_OP_DISCARD:
		block->op = BLOCK_TRIM;
		return true;
	case UBLK_IO_OP_WRITE_ZEROES:
		block->op = BLOCK_ZERO;
		block->flags |= flags & UBLK_IO_F_NOUNMAP ? BLOCK_KEEP_ALLOCATED : 0;
		return true;
	default:
		return false;
	}
}

static inline void submit(struct ublk_tag *tag)
{
	tag->state = UBLK_TAG_IN_VOLUME;
	volume_submit(tag->queue->client.queue, &tag->request);
}

static void end_tag(struct ublk_tag *tag, int result)
{
	release(tag);
	tag->state = UBLK_TAG_ENDED;
	tag->queue->live_tags--;
	ublk_end(tag->queue, result == UBLK_IO_RES_ABORT ? 0 : -result);
}

static inline void on_completion(struct ublk_tag *tag, int result)
{
	struct ublk_queue *queue = tag->queue;
	struct block_request *block = &tag->request.block;
	INVARIANT(tag->state == UBLK_TAG_FETCHING || tag->state == UBLK_TAG_COPYING);
	if (unlikely(result < 0)) {
		end_tag(tag, result);
		return;
	}
	/* A copy that ran short of memory shortens the request, or gives the tag another one. */
	bool is_valid = decode(&queue->descriptors[tag->number], block);
	tag->needs_data = result == UBLK_IO_RES_NEED_GET_DATA;
	bool has_data = !tag->needs_data && block->op == BLOCK_WRITE;
	if (has_data && likely(is_valid && tag->is_admitted && queue->is_serving)) {
		INVARIANT(block->length <= tag->buffer.size);
		submit(tag);
		return;
	}
	release(tag);
	if (unlikely(!is_valid || (has_data && queue->is_serving)))
		fail(tag, EIO);
	else
		wait(tag);
}

static inline bool start(struct ublk_tag *tag)
{
	struct block_request *block = &tag->request.block;
	uint32_t size = block->op <= BLOCK_WRITE ? (uint32_t)block->length : 0;
	if (unlikely(!client_admit(&tag->queue->client, &tag->buffer, size, block->op)))
		return false;
	list_remove(&tag->node);
	tag->is_admitted = true;
	block->data = tag->buffer.data;
	if (tag->needs_data)
		queue_command(tag, UBLK_TAG_COPYING, UBLK_IO_NEED_GET_DATA, 0, block->data);
	else
		submit(tag);
	return true;
}

static inline void start_waiting(struct ublk_queue *queue)
{
	struct ublk_tag *tag;
	if (unlikely(!queue->is_serving)) {
		while (queue->fails && (tag = list_pop(&queue->waiting, struct ublk_tag, node)))
			fail(tag, EIO);
	} else if (!list_is_empty(&queue->waiting)) {
		client_begin_batch(&queue->client);
		while ((tag = list_first(&queue->waiting, struct ublk_tag, node)) && start(tag))
			;
		client_end_batch(&queue->client);
	}
}

/* The driver has copied a read's data by the time that the kernel has consumed its answer. */
static inline void submit_commands(struct ublk_queue *queue)
{
	int consumed = io_uring_submit(&queue->ring);
	for (; consumed > 0; consumed--) {
		struct ublk_tag *tag = list_pop(&queue->unsubmitted, struct ublk_tag, node);
		if (tag->state == UBLK_TAG_COMMITTING) {
			tag->state = UBLK_TAG_FETCHING;
			release(tag);
		}
	}
	/* Entries stay behind when the kernel is short of memory. */
	if (unlikely(!list_is_empty(&queue->unsubmitted)))
		timer_start(queue->reactor, &queue->retry, MILLISECOND);
}

void ublk_enter(struct ublk_queue *queue)
{
	task_cancel(&queue->enter);
	if (!list_is_empty(&queue->unsubmitted))
		submit_commands(queue);
	unsigned head, count = 0;
	struct io_uring_cqe *completion;
	io_uring_for_each_cqe(&queue->ring, head, completion)
	{
		on_completion(&queue->tags[completion->user_data], completion->res);
		count++;
	}
	io_uring_cq_advance(&queue->ring, count);
	start_waiting(queue);
}
