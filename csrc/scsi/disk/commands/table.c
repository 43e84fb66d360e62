/*
 * The command table, which both decodes CDBs and answers REPORT SUPPORTED OPERATION CODES.
 *
 * To add a SCSI command: write its handler in the file of this folder that fits it, declare that in
 * handlers.h, and add a row to `commands` below. The row's flags (enum command_flag) get it the checks for
 * reservations, write protection and ordering. No transport needs a change.
 */
#include "scsi/disk/commands/handlers.h"

/* Enough for the longest answer: every registration in full, or every LUN. */
#define PARAMETER_DATA_MAX (256 * 1024)
#define ACTION_MASK 0x1f
#define NACA 0x04

/* Bytes of a usage map in which every bit counts. */
#define B2 0xff, 0xff
#define B3 B2, 0xff
#define B4 B2, B2
#define B8 B4, B4
#define RANGE_6(opcode) .usage = {opcode, 0x1f, B2, 0xff}
#define RANGE_10(opcode, options) .usage = {opcode, options, B4, 0, B2}
#define RANGE_12(opcode, options) .usage = {opcode, options, B4, B4}
#define RANGE_16(opcode, options) .usage = {opcode, options, B8, B4}
#define ACTION(...) .has_action = true, .usage = {__VA_ARGS__}
/* A direction, and the offset and size of the length field in the CDB. */
#define IN(at, size) SCSI_DATA_IN, ISERD_IO_OTHER, at, size
#define OUT(at, size) SCSI_DATA_OUT, ISERD_IO_OTHER, at, size
#define NO_DATA SCSI_NO_DATA, ISERD_IO_OTHER

/* Options in byte 1. The obsolete FUA_NV is still sent. */
#define DPO_FUA 0x1a
#define DPO_BYTCHK 0x16
#define IMMED 0x02

#define READ transfer_decode, read_run, HAS_RANGE | READS, SCSI_DATA_IN, ISERD_IO_READ
#define WRITER(run, flags) transfer_decode, run, HAS_RANGE | MODIFIES | (flags), SCSI_DATA_OUT, ISERD_IO_WRITE
#define WRITE WRITER(write_run, MAY_BE_SHORT)
#define WRITE_AND_VERIFY WRITER(write_and_verify_run, MAY_BE_SHORT)
#define VERIFY verify_decode, verify_run, HAS_RANGE | READS, OUT(0, 0)
#define WRITE_SAME write_same_decode, write_same_run, HAS_RANGE | MODIFIES, OUT(0, 0)
#define SYNCHRONIZE NULL, synchronize_run, HAS_RANGE | CONTROLS, SCSI_NO_DATA, ISERD_IO_FLUSH
#define MODE_SELECT NULL, mode_select_run, CONTROLS | ORDERED | COPIES_LIST | CHANGES_LUN
/* GOOD tells the initiator that the blocks need not have reached the cache. */
#define PRE_FETCH NULL, do_nothing, HAS_RANGE | READS, NO_DATA
#define RESERVATIONS_IN(action)                                                                              \
	NULL, reservations_in_run, ON_STANDBY, IN(7, 2), ACTION(0x5e, action, [7] = B2)
#define RESERVATIONS_OUT(action, type)                                                                       \
	NULL, reservations_out_run, ONE_AT_A_TIME | COPIES_LIST | CHANGES_LUN | ON_STANDBY | RESERVES,       \
		OUT(5, 4), ACTION(0x5f, action, type, [5] = B4)

static bool report_opcodes_run(struct disk_task *task);

static bool do_nothing(struct disk_task *task)
{
	(void)task;
	return TASK_FINISHED;
}

/* Sorted by opcode and service action. Each row is a struct disk_command. */
/* clang-format off */
static const struct disk_command commands[] = {
	{NULL, do_nothing, 0, NO_DATA, .usage = {SCSI_TEST_UNIT_READY}},
	{NULL, request_sense_run, ANY_LUN, IN(4, 1), .usage = {0x03, 0x01, 0, 0, 0xff}},
	{READ, RANGE_6(0x08)},
	{WRITE, RANGE_6(0x0a)},
	{inquiry_decode, inquiry_run, ANY_LUN, IN(3, 2), .usage = {SCSI_INQUIRY, 0x01, 0xff, B2}},
	{MODE_SELECT, OUT(4, 1), .usage = {0x15, 0x11, 0, 0, 0xff}},
	{NULL, reserve_run, CHANGES_LUN | RESERVES, NO_DATA, .usage = {0x16}},
	{NULL, release_run, PASSES_RESERVE | CHANGES_LUN, NO_DATA, .usage = {0x17}},
	{NULL, mode_sense_run, READS | ON_STANDBY, IN(4, 1), .usage = {0x1a, 0x08, B3}},
	{NULL, start_stop_run, USES_STORE, NO_DATA, .usage = {0x1b, 0x01, 0, 0, 0xf7}},
	/* PREVENT ALLOW MEDIUM REMOVAL, which has no effect as the medium is not removable. */
	{NULL, do_nothing, 0, NO_DATA, .usage = {0x1e, 0, 0, 0, 0x03}},
	{read_capacity_10_decode, read_capacity_10_run, PASSES_RESERVE | ON_STANDBY, IN(0, 0), .usage = {0x25}},
	{READ, RANGE_10(SCSI_READ_10, DPO_FUA)},
	{WRITE, RANGE_10(SCSI_WRITE_10, DPO_FUA)},
	{WRITE_AND_VERIFY, RANGE_10(0x2e, 0x12)},
	{VERIFY, RANGE_10(0x2f, DPO_BYTCHK)},
	{PRE_FETCH, RANGE_10(0x34, IMMED)},
	{SYNCHRONIZE, RANGE_10(SCSI_SYNCHRONIZE_CACHE_10, 0x06)},
	{NULL, read_defects_run, READS, IN(7, 2), .usage = {0x37, 0, 0x1f, [7] = B2}},
	{WRITE_SAME, RANGE_10(0x41, 0x08)},
	{unmap_decode, unmap_run, MODIFIES | NEEDS_THIN, OUT(7, 2), .usage = {SCSI_UNMAP, [7] = B2}},
	{MODE_SELECT, OUT(7, 2), .usage = {0x55, 0x11, [7] = B2}},
	{NULL, reserve_run, CHANGES_LUN | RESERVES, NO_DATA, .usage = {0x56}},
	{NULL, release_run, PASSES_RESERVE | CHANGES_LUN, NO_DATA, .usage = {0x57}},
	{NULL, mode_sense_run, READS | ON_STANDBY, IN(7, 2), .usage = {0x5a, 0x18, B2, [7] = B2}},
	{RESERVATIONS_IN(0)},
	{RESERVATIONS_IN(1)},
	{RESERVATIONS_IN(2)},
	{RESERVATIONS_IN(3)},
	{RESERVATIONS_OUT(0, 0)},
	{RESERVATIONS_OUT(1, 0xff)},
	{RESERVATIONS_OUT(2, 0xff)},
	{RESERVATIONS_OUT(3, 0)},
	{RESERVATIONS_OUT(4, 0xff)},
	{RESERVATIONS_OUT(5, 0xff)},
	{RESERVATIONS_OUT(6, 0)},
	{RESERVATIONS_OUT(7, 0)},
	{NULL, copy_run, CONTROLS | COPIES_LIST | CHANGES_LUN, OUT(10, 4), ACTION(0x83, 0x00, [10] = B4)},
	{NULL, copy_status_run, CONTROLS, IN(10, 4), ACTION(0x84, 0x00, 0xff, [10] = B4)},
	{NULL, copy_parameters_run, READS, IN(10, 4), ACTION(0x84, 0x03, [10] = B4)},
	{READ, RANGE_16(SCSI_READ_16, DPO_FUA)},
	{compare_and_write_decode, compare_and_write_run, HAS_RANGE | MODIFIES | ATOMIC, OUT(0, 0),
	 .usage = {0x89, DPO_FUA, B8, 0, 0, 0, 0xff}},
	{WRITE, RANGE_16(SCSI_WRITE_16, DPO_FUA)},
	{WRITER(or_write_run, ATOMIC), RANGE_16(0x8b, DPO_FUA)},
	{WRITE_AND_VERIFY, RANGE_16(0x8e, 0x12)},
	{VERIFY, RANGE_16(0x8f, DPO_BYTCHK)},
	{PRE_FETCH, RANGE_16(0x90, IMMED)},
	{SYNCHRONIZE, RANGE_16(0x91, 0x06)},
	{WRITE_SAME, RANGE_16(SCSI_WRITE_SAME_16, 0x09)},
	{NULL, read_capacity_16_run, PASSES_RESERVE | ON_STANDBY, IN(10, 4),
	 ACTION(SCSI_SERVICE_ACTION_IN_16, 0x10, [10] = B4)},
	{NULL, lba_status_run, READS | USES_STORE, IN(10, 4), ACTION(SCSI_SERVICE_ACTION_IN_16, 0x12, B8, B4)},
	{report_luns_decode, report_luns_run, ANY_LUN, IN(6, 4), .usage = {REPORT_LUNS, 0, 0xff, [6] = B4}},
	{NULL, report_port_groups_run, PASSES_RESERVE | ON_STANDBY, IN(6, 4), ACTION(0xa3, 0xea, [6] = B4)},
	{NULL, report_opcodes_run, READS | ON_STANDBY, IN(6, 4), ACTION(0xa3, 0x0c, 0x87, B3, B4)},
	{NULL, set_port_groups_run, NEEDS_GATEWAYS | ON_STANDBY | COPIES_LIST | CHANGES_LUN, OUT(6, 4),
	 ACTION(0xa4, 0x0a, [6] = B4)},
	{READ, RANGE_12(0xa8, DPO_FUA)},
	{WRITE, RANGE_12(0xaa, DPO_FUA)},
	{WRITE_AND_VERIFY, RANGE_12(0xae, 0x12)},
	{VERIFY, RANGE_12(0xaf, DPO_BYTCHK)},
	{NULL, read_defects_run, READS, IN(6, 4), .usage = {0xb7, 0x1f, B4, B4}},
};
/* clang-format on */

static const struct disk_command *const commands_end = commands + ARRAY_SIZE(commands);
static const struct disk_command unknown_command = {NULL, do_nothing, PASSES_RESERVE | ON_STANDBY, NO_DATA,
						    .usage = {0}};
static const struct disk_command *first_by_opcode[256];

static __attribute__((constructor)) void index_commands(void)
{
	for (size_t i = ARRAY_SIZE(commands); i-- > 0;)
		first_by_opcode[commands[i].usage[0]] = &commands[i];
}

static uint8_t cdb_length(uint8_t opcode)
{
	static const uint8_t by_group[8] = {6, 10, 10, 16, 16, 12, 16, 16};
	return by_group[opcode >> 5];
}

static bool is_offered(const struct disk_command *command, const struct disk_lun *lun)
{
	uint32_t flags = command->flags;
	if (likely(!(flags & (NEEDS_THIN | NEEDS_GATEWAYS | RESERVES))))
		return true;
	if (flags & RESERVES)
		return !lun || lun->args.sharing != ISERD_SHARED_SNAPSHOT;
	return lun && (flags & NEEDS_THIN ? lun->store->thin : lun->args.sharing == ISERD_SHARED_IMAGE);
}

/* A LUN has all the service actions of an opcode, or none. */
static const struct disk_command *first_offered(const struct disk_lun *lun, uint8_t opcode)
{
	const struct disk_command *first = first_by_opcode[opcode];
	return likely(first && is_offered(first, lun)) ? first : NULL;
}

/* `action` counts only where the opcode has service actions. */
static const struct disk_command *find_command(const struct disk_lun *lun, uint8_t opcode, uint16_t action)
{
	const struct disk_command *command = first_offered(lun, opcode);
	if (likely(command && !command->has_action))
		return command;
	for (; command && command < commands_end && command->usage[0] == opcode; command++)
		if ((command->usage[1] & ACTION_MASK) == action)
			return command;
	return NULL;
}

static bool decode_range(struct disk_task *task, uint8_t length)
{
	const uint8_t *cdb = task->cdb;
	uint64_t lba, blocks;
	if (length == 6) {
		lba = get_be24(cdb + 1) & 0x1fffff;
		blocks = cdb[4] ? cdb[4] : 256;
	} else if (unlikely(cdb[1] & ~task->command->usage[1])) {
		/* Mostly protection information and anchoring, which must not seem to be supported. */
		return refuse_cdb_field(task, 1);
	} else if (length == 16) {
		lba = get_be64(cdb + 2);
		blocks = get_be32(cdb + 10);
	} else {
		lba = get_be32(cdb + 2);
		blocks = length == 10 ? get_be16(cdb + 7) : get_be32(cdb + 6);
	}
	if (unlikely(!range_fits(lba, blocks, task->lun->blocks)))
		return refuse(task, SENSE_LBA_OUT_OF_RANGE);
	task->lba = lba;
	task->blocks = blocks;
	return true;
}

static bool decode_length(struct disk_task *task)
{
	const struct disk_command *command = task->command;
	uint32_t length = 0;
	for (uint8_t i = 0; i < command->length_size; i++)
		length = length << 8 | task->cdb[command->length_at + i];
	if (length > PARAMETER_DATA_MAX && command->direction == SCSI_DATA_OUT)
		return refuse(task, SENSE_PARAMETER_LIST_LENGTH);
	task->length = min32(length, PARAMETER_DATA_MAX);
	return true;
}

bool disk_task_decode(struct disk_task *task)
{
	uint8_t opcode = task->cdb[0];
	const struct disk_command *command = find_command(task->lun, opcode, task->cdb[1] & ACTION_MASK);
	task->command = command ? command : &unknown_command;
	if (unlikely(!task->lun) && !(task->command->flags & ANY_LUN))
		return refuse(task, SENSE_NO_SUCH_LUN);
	if (unlikely(!command))
		return first_offered(task->lun, opcode) ? refuse_cdb_field(task, 1)
							: refuse(task, SENSE_INVALID_OPCODE);
	uint8_t length = cdb_length(opcode);
	if (unlikely(task->cdb[length - 1] & NACA))
		return refuse_cdb_field(task, length - 1);
	if (unlikely(task->attribute == DISK_ACA))
		return refuse(task, SENSE_INVALID_MESSAGE);
	return (task->lun && command->flags & HAS_RANGE ? decode_range(task, length) : decode_length(task)) &&
	       (!command->decode || command->decode(task));
}

/* No timeout is reported, since the time depends on the store. */
static const uint8_t unspecified_timeouts[12] = {0, 10};

static bool report_all_opcodes(struct disk_task *task, size_t timeouts_length)
{
	uint32_t count = 0;
	for (const struct disk_command *command = commands; command < commands_end; command++)
		count += is_offered(command, task->lun);
	uint8_t header[4];
	put_be32(header, count * (uint32_t)(8 + timeouts_length));
	disk_task_reply(task, header, sizeof header);
	for (const struct disk_command *command = commands; command < commands_end; command++) {
		if (!is_offered(command, task->lun))
			continue;
		uint8_t descriptor[8] = {command->usage[0], [7] = cdb_length(command->usage[0])};
		descriptor[3] = command->has_action ? command->usage[1] & ACTION_MASK : 0;
		descriptor[5] = (timeouts_length ? 0x02 : 0) | command->has_action;
		disk_task_reply(task, descriptor, sizeof descriptor);
		disk_task_reply(task, unspecified_timeouts, timeouts_length);
	}
	return TASK_FINISHED;
}

static bool report_one_opcode(struct disk_task *task, const struct disk_command *command,
			      size_t timeouts_length)
{
	enum {
		UNSUPPORTED = 1,
		SUPPORTED = 3,
		HAS_TIMEOUTS = 0x80
	};
	if (!command)
		return disk_task_reply(task, (uint8_t[4]){0, UNSUPPORTED}, 4);
	uint8_t length = cdb_length(command->usage[0]);
	uint8_t header[4] = {0, SUPPORTED | (timeouts_length ? HAS_TIMEOUTS : 0), 0, length};
	disk_task_reply(task, header, sizeof header);
	disk_task_reply(task, command->usage, length);
	return disk_task_reply(task, unspecified_timeouts, timeouts_length);
}

static bool report_opcodes_run(struct disk_task *task)
{
	enum {
		ALL,
		BY_OPCODE,
		BY_ACTION,
		BY_EITHER
	};
	const uint8_t *cdb = task->cdb;
	size_t timeouts_length = cdb[2] & 0x80 ? sizeof unspecified_timeouts : 0;
	unsigned selection = cdb[2] & 0x07;
	const struct disk_command *first = first_offered(task->lun, cdb[3]);
	if (selection == ALL)
		return report_all_opcodes(task, timeouts_length);
	if (selection > BY_EITHER || (first && selection == (first->has_action ? BY_OPCODE : BY_ACTION)))
		return refuse_cdb_field(task, 2);
	return report_one_opcode(task, find_command(task->lun, cdb[3], get_be16(cdb + 4)), timeouts_length);
}
