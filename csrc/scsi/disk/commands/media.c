/* Commands that read, write and compare blocks (SBC-3 5). */
#include "scsi/disk/commands/handlers.h"

#define FUA 0x08

enum byte_check {
	READ_BACK,
	COMPARE_ALL,
	COMPARE_WITH_ONE = 3
};

static bool forces_access(const struct disk_task *task)
{
	/* In a six-byte CDB the bit is part of the address. */
	return (task->cdb[1] & FUA) && task->cdb[0] >= 0x20;
}

static enum byte_check byte_check(const struct disk_task *task)
{
	return task->cdb[1] >> 1 & 3;
}

static uint16_t count_field(const struct disk_task *task)
{
	return task->cdb[0] < 0x80 ? 7 : task->cdb[0] < 0xa0 ? 10 : 6;
}

bool transfer_decode(struct disk_task *task)
{
	if (unlikely(range_bytes(task) > DISK_MAX_TRANSFER))
		return refuse_cdb_field(task, count_field(task));
	task->length = (uint32_t)range_bytes(task);
	return true;
}

static bool read_blocks(struct disk_task *task)
{
	task->transferred = task->length;
	return disk_task_submit(task, whole_range(task, BLOCK_READ, task->data), NULL);
}

bool read_run(struct disk_task *task)
{
	if (unlikely(!task->blocks))
		return TASK_FINISHED;
	if (unlikely(forces_access(task)) && task->lun->mode.write_cache)
		return disk_task_submit(task, (struct block_request){.op = BLOCK_FLUSH}, read_blocks);
	return read_blocks(task);
}

static bool write_blocks(struct disk_task *task, uint8_t *data, bool force, disk_step *step)
{
	struct block_request block = whole_range(task, BLOCK_WRITE, data);
	block.flags = force || !task->lun->mode.write_cache ? BLOCK_FUA : 0;
	return disk_task_submit(task, block, step);
}

/* If the initiator offers too little data, the blocks that it sent are written and it gets an overflow. */
static bool write_received(struct disk_task *task, bool force, disk_step *step)
{
	if (unlikely(task->received & (task->lun->args.block_size - 1)))
		return refuse(task, SENSE_INVALID_INFORMATION_UNIT);
	task->blocks = task->received >> task->lun->block_shift;
	return likely(task->blocks) ? write_blocks(task, task->data, force, step) : TASK_FINISHED;
}

bool write_run(struct disk_task *task)
{
	return write_received(task, forces_access(task), NULL);
}

bool synchronize_run(struct disk_task *task)
{
	return disk_task_submit(task, (struct block_request){.op = BLOCK_FLUSH}, NULL);
}

/* Compares the chunk just read with the data-out, which repeats every `period` bytes. */
static bool chunk_matches(struct disk_task *task, uint64_t period)
{
	uint64_t length = task->request.block.length, stride = min64(period, length);
	for (uint64_t at = 0; at < length; at += stride) {
		uint64_t position = (task->progress + at) % period;
		const uint8_t *found = task->scratch.data + at, *expected = task->data + position;
		if (memcmp(found, expected, stride) == 0)
			continue;
		size_t same = 0;
		while (found[same] == expected[same])
			same++;
		refuse(task, SENSE_MISCOMPARE);
		sense_add_information(task, (uint32_t)(position + same));
		return false;
	}
	return true;
}

/* Moves past the chunk just done. False at the end of the range. */
static bool advance(struct disk_task *task)
{
	task->progress += task->request.block.length;
	return task->progress != range_bytes(task);
}

static bool read_chunk(struct disk_task *task)
{
	return disk_task_submit(task, next_chunk(task, BLOCK_READ), task->on_chunk);
}

/* Reads the range's first chunk into a scratch buffer. `on_chunk` runs after this and each later read. */
static bool start_reading(struct disk_task *task, disk_step *on_chunk)
{
	task->progress = 0;
	task->on_chunk = on_chunk;
	return task->blocks ? disk_task_claim_scratch(task, range_bytes(task), read_chunk) : TASK_FINISHED;
}

static bool verify_chunk(struct disk_task *task)
{
	uint64_t period = byte_check(task) == COMPARE_ALL ? range_bytes(task) : task->lun->args.block_size;
	bool matches = byte_check(task) == READ_BACK || chunk_matches(task, period);
	if (!matches || !advance(task))
		return TASK_FINISHED;
	/* The range may be the whole disk, so other commands get their turn with the buffer. */
	pool_release(&task->part->scratch, &task->scratch);
	return disk_task_claim_scratch(task, range_bytes(task) - task->progress, read_chunk);
}

bool verify_decode(struct disk_task *task)
{
	switch (byte_check(task)) {
	case READ_BACK:
		return true;
	case COMPARE_ALL:
		return transfer_decode(task);
	case COMPARE_WITH_ONE:
		task->length = task->blocks ? task->lun->args.block_size : 0;
		return true;
	}
	return refuse_cdb_field(task, 1);
}

bool verify_run(struct disk_task *task)
{
	return start_reading(task, verify_chunk);
}

bool write_and_verify_run(struct disk_task *task)
{
	return write_received(task, true, verify_run);
}

bool compare_and_write_decode(struct disk_task *task)
{
	/* With any other amount of data, it is unclear where the second half begins. */
	if (task->blocks > COMPARE_AND_WRITE_BLOCKS || task->offered != 2 * range_bytes(task))
		return refuse_cdb_field(task, 13);
	task->length = task->offered;
	return true;
}

static bool compare_chunk(struct disk_task *task)
{
	if (!chunk_matches(task, range_bytes(task)))
		return TASK_FINISHED;
	if (advance(task))
		return read_chunk(task);
	return write_blocks(task, task->data + range_bytes(task), forces_access(task), NULL);
}

bool compare_and_write_run(struct disk_task *task)
{
	return start_reading(task, compare_chunk);
}

static bool or_next(struct disk_task *task)
{
	return advance(task) ? read_chunk(task) : disk_task_end_writing(task, forces_access(task));
}

static bool or_chunk(struct disk_task *task)
{
	struct block_request block = next_chunk(task, BLOCK_WRITE);
	const uint8_t *bits = task->data + task->progress;
	for (uint64_t i = 0; i < block.length; i++)
		block.data[i] |= bits[i];
	return disk_task_submit(task, block, or_next);
}

bool or_write_run(struct disk_task *task)
{
	return start_reading(task, or_chunk);
}
