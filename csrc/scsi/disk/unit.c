/* Commands that ask about the unit or the target, and touch no block. */
#include "scsi/disk/commands.h"

void request_sense_run(struct disk_task *task)
{
	uint8_t data[SENSE_FIXED_LENGTH];
	enum sense sense = task->lun ? nexus_take_attention(task->nexus, task->lun) : SENSE_NO_SUCH_LUN;
	task_answer(task, data, sense_write(data, sense, task->cdb[1] & 0x01));
}

static void list_luns(struct disk_task *task, bool wants_ordinary)
{
	struct disk_nexus *nexus = task->nexus;
	uint32_t count = 0;
	list_for_each(lun, &nexus->target->luns, struct disk_lun, node)
		count += wants_ordinary && nexus_sees(nexus, lun);
	uint8_t field[8] = {0};
	put_be32(field, count * (uint32_t)sizeof field);
	task_reply(task, field, sizeof field);
	if (!wants_ordinary)
		return;
	list_for_each(lun, &nexus->target->luns, struct disk_lun, node) {
		lun_field_write(field, lun->args.id);
		if (nexus_sees(nexus, lun))
			task_reply(task, field, sizeof field);
	}
	nexus->luns_changed = false;
}

void report_luns_run(struct disk_task *task)
{
	enum {
		ORDINARY,
		WELL_KNOWN,
		ALL
	};
	if (task->cdb[2] > ALL)
		refuse_cdb_field(task, 2);
	else
		list_luns(task, task->cdb[2] != WELL_KNOWN);
	task_finish(task);
}

bool read_capacity_10_decode(struct disk_task *task)
{
	task->length = 8;
	return true;
}

void read_capacity_10_run(struct disk_task *task)
{
	uint8_t data[8];
	/* The largest value sends the initiator to READ CAPACITY (16). */
	put_be32(data, (uint32_t)min64(task->lun->blocks - 1, UINT32_MAX));
	put_be32(data + 4, task->lun->args.block_size);
	task_answer(task, data, sizeof data);
}

void read_capacity_16_run(struct disk_task *task)
{
	const struct disk_lun *lun = task->lun;
	uint8_t data[32] = {0};
	put_be64(data, lun->blocks - 1);
	put_be32(data + 8, lun->args.block_size);
	/* ESXi lists no disk with a larger one. The Block Limits page has the store's own as a granularity.
	 */
	uint32_t physical_block_size = min32(lun->args.physical_block_size, 4096);
	data[13] = (uint8_t)__builtin_ctz(max32(physical_block_size >> lun->block_shift, 1));
	data[14] = (lun->store->thin ? 0x80 : 0) | (lun->store->holes_zero ? 0x40 : 0);
	task_answer(task, data, sizeof data);
}

void report_port_groups_run(struct disk_task *task)
{
	enum {
		PLAIN_HEADER,
		EXTENDED_HEADER
	};
	/* One group, which is active and optimized and has no other state. */
	static const uint8_t group[16] = {
		[1] = 0x01, [3] = PORT_GROUP, [7] = 2, [11] = RELATIVE_PORT_ISCSI, [15] = RELATIVE_PORT_SRP,
	};
	unsigned format = task->cdb[1] >> 5;
	if (format > EXTENDED_HEADER) {
		refuse_cdb_field(task, 1);
		task_finish(task);
		return;
	}
	uint32_t header_length = format == EXTENDED_HEADER ? 8 : 4;
	uint8_t header[8] = {[4] = EXTENDED_HEADER << 4};
	put_be32(header, header_length - 4 + (uint32_t)sizeof group);
	task_reply(task, header, header_length);
	task_answer(task, group, sizeof group);
}

/* The disk is shared, so it keeps running. To stop it still writes the cache back, as a shutdown expects. */
void start_stop_run(struct disk_task *task)
{
	enum {
		START = 0x01,
		EJECT = 0x02,
		NO_FLUSH = 0x04,
		POWER_CONDITION = 0xf0
	};
	uint8_t options = task->cdb[4];
	if (!(options & POWER_CONDITION) && (options & (EJECT | START)) == EJECT)
		refuse_cdb_field(task, 4);
	if (task->status != SCSI_GOOD || (options & (START | NO_FLUSH)))
		task_finish(task);
	else
		synchronize_run(task);
}

/* Whichever lists are asked for, in whichever format: they are empty. */
void read_defects_run(struct disk_task *task)
{
	bool is_long = task->cdb[0] == 0xb7;
	uint8_t header[8] = {0, task->cdb[is_long ? 1 : 2] & 0x1f};
	task_answer(task, header, is_long ? 8 : 4);
}
