/* Commands that ask about the unit or the target, and touch no block. */
#include "scsi/disk/commands/handlers.h"

bool request_sense_run(struct disk_task *task)
{
	uint8_t data[SENSE_FIXED_LENGTH];
	enum sense sense = task->lun ? nexus_take_attention(task->nexus, task->lun) : SENSE_NO_SUCH_LUN;
	return disk_task_reply(task, data, sense_write(data, sense, task->cdb[1] & 0x01));
}

/* It is sent to LUN 0 but asks about the target, so it does not queue behind that LUN's commands. */
bool report_luns_decode(struct disk_task *task)
{
	task->attribute = DISK_HEAD_OF_QUEUE;
	return true;
}

bool report_luns_run(struct disk_task *task)
{
	enum {
		ORDINARY,
		WELL_KNOWN,
		ALL
	};
	struct disk_nexus *nexus = task->nexus;
	uint8_t field[8] = {0};
	if (task->cdb[2] > ALL)
		return refuse_cdb_field(task, 2);
	if (task->cdb[2] == WELL_KNOWN)
		return disk_task_reply(task, field, sizeof field);
	uint32_t count = nexus->lun_count;
	put_be32(field, count * (uint32_t)sizeof field);
	disk_task_reply(task, field, sizeof field);
	for (uint16_t number = 0; count && number < ISERD_LUNS; number++) {
		if (!nexus_lun_at(nexus, number))
			continue;
		lun_field_write(field, number);
		disk_task_reply(task, field, sizeof field);
		count--;
	}
	nexus->luns_changed = false;
	return TASK_FINISHED;
}

bool read_capacity_10_decode(struct disk_task *task)
{
	task->length = 8;
	return true;
}

bool read_capacity_10_run(struct disk_task *task)
{
	uint8_t data[8];
	/* The largest value tells the initiator to use READ CAPACITY (16). */
	put_be32(data, (uint32_t)min64(task->lun->blocks - 1, UINT32_MAX));
	put_be32(data + 4, task->lun->args.block_size);
	return disk_task_reply(task, data, sizeof data);
}

bool read_capacity_16_run(struct disk_task *task)
{
	const struct disk_lun *lun = task->lun;
	uint8_t data[32] = {0};
	put_be64(data, lun->blocks - 1);
	put_be32(data + 8, lun->args.block_size);
	/* ESXi lists no disk with larger physical blocks. The Block Limits page reports the real size. */
	uint32_t physical_block_size = min32(lun->args.physical_block_size, 4096);
	data[13] = (uint8_t)__builtin_ctz(max32(physical_block_size >> lun->block_shift, 1));
	data[14] = (lun->store->thin ? 0x80 : 0) | (lun->store->holes_zero ? 0x40 : 0);
	return disk_task_reply(task, data, sizeof data);
}

/* The disk is shared, so it keeps running. A stop still flushes the cache, as a shutdown expects. */
bool start_stop_run(struct disk_task *task)
{
	enum {
		START = 0x01,
		EJECT = 0x02,
		NO_FLUSH = 0x04,
		POWER_CONDITION = 0xf0
	};
	uint8_t options = task->cdb[4];
	if (!(options & POWER_CONDITION) && (options & (EJECT | START)) == EJECT)
		return refuse_cdb_field(task, 4);
	return options & (START | NO_FLUSH) ? TASK_FINISHED : synchronize_run(task);
}

/* READ DEFECT DATA: every list is empty, in every format. */
bool read_defects_run(struct disk_task *task)
{
	bool is_long = task->cdb[0] == 0xb7;
	uint8_t header[8] = {0, task->cdb[is_long ? 1 : 2] & 0x1f};
	return disk_task_reply(task, header, is_long ? 8 : 4);
}
