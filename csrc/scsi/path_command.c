/* Block commands as SCSI commands (SBC-3): their CDBs, and the lists of UNMAP and GET LBA STATUS. */
#include <inttypes.h>

#include "base/bytes.h"
#include "scsi/path.h"

#define FUA_BIT 0x08
#define UNMAP_BIT 0x08
#define GET_LBA_STATUS 0x12
#define VITAL_PRODUCT_DATA 0x01
#define DEVICE_IDENTIFICATION 0x83
#define UNMAP_LIST_SIZE 24
#define LBA_STATUS_HEADER 8
#define LBA_STATUS_DESCRIPTOR 16
#define DEALLOCATED 1
#define ANCHORED 2

_Static_assert(sizeof(struct scsi_path_command) <= sizeof((struct block_command *)0)->driver,
	       "a block command has room for its SCSI command");

static inline void set_data(struct scsi_command *command, enum iserd_io_kind kind,
			    enum scsi_direction direction, uint32_t length)
{
	command->kind = kind;
	command->direction = direction;
	command->length = length;
}

static inline void build_transfer(struct scsi_command *command, const struct block_command *block,
				  const struct iserd_volume_args *disk)
{
	uint32_t shift = (uint32_t)__builtin_ctz(disk->block_size);
	bool writes = block->op == BLOCK_WRITE;
	uint8_t *cdb = command->cdb;
	set_data(command, writes ? ISERD_IO_WRITE : ISERD_IO_READ, writes ? SCSI_DATA_OUT : SCSI_DATA_IN,
		 max32((uint32_t)block->length, disk->block_size));
	uint64_t lba = block->offset >> shift, blocks = command->length >> shift;
	/* As in Linux, one CDB size serves all of a disk's blocks, since it may lack the other. */
	if ((max64(disk->size, block->offset + block->length) - 1) >> shift <= UINT32_MAX) {
		cdb[0] = writes ? SCSI_WRITE_10 : SCSI_READ_10;
		put_be32(cdb + 2, (uint32_t)lba);
		put_be16(cdb + 7, (uint16_t)blocks);
	} else {
		cdb[0] = writes ? SCSI_WRITE_16 : SCSI_READ_16;
		put_be64(cdb + 2, lba);
		put_be32(cdb + 10, (uint32_t)blocks);
	}
	cdb[1] = block->fua ? FUA_BIT : 0;
}

static void build_other(struct scsi_command *command, const struct block_command *block, uint32_t block_size)
{
	uint64_t lba = block->offset / block_size;
	uint32_t blocks = (uint32_t)(block->length / block_size);
	uint8_t *cdb = command->cdb;
	if (block->op == BLOCK_FLUSH) {
		set_data(command, ISERD_IO_FLUSH, SCSI_NO_DATA, 0);
		cdb[0] = SCSI_SYNCHRONIZE_CACHE_10;
	} else if (block->op == BLOCK_STATUS) {
		set_data(command, ISERD_IO_OTHER, SCSI_DATA_IN, BLOCK_LIST_SIZE);
		memset(block->data, 0, BLOCK_LIST_SIZE);
		cdb[0] = SCSI_SERVICE_ACTION_IN_16;
		cdb[1] = GET_LBA_STATUS;
		put_be64(cdb + 2, lba);
		put_be32(cdb + 10, BLOCK_LIST_SIZE);
	} else if (block->method == METHOD_UNMAP) {
		set_data(command, ISERD_IO_OTHER, SCSI_DATA_OUT, UNMAP_LIST_SIZE);
		uint8_t *list = memset(block->data, 0, UNMAP_LIST_SIZE);
		put_be16(list, UNMAP_LIST_SIZE - 2);
		put_be16(list + 2, UNMAP_LIST_SIZE - 8);
		put_be64(list + 8, lba);
		put_be32(list + 16, blocks);
		cdb[0] = SCSI_UNMAP;
		put_be16(cdb + 7, UNMAP_LIST_SIZE);
	} else {
		set_data(command, ISERD_IO_OTHER, SCSI_DATA_OUT, block_size);
		cdb[0] = SCSI_WRITE_SAME_16;
		cdb[1] = block->method == METHOD_WRITE_SAME_UNMAP ? UNMAP_BIT : 0;
		put_be64(cdb + 2, lba);
		put_be32(cdb + 10, blocks);
	}
}

static void on_answer(struct scsi_command *scsi)
{
	static const struct block_result done = {.outcome = BLOCK_DONE};
	struct scsi_path_command *command = container_of(scsi, struct scsi_path_command, scsi);
	struct block_command *block = container_of(command, struct block_command, driver);
	/* A short cut for the common case. The result is the same. */
	if (likely(scsi->outcome == SCSI_ANSWERED && scsi->status == SCSI_GOOD && !scsi->residual &&
		   !scsi->overflow && command->generation == command->path->generation))
		block->done(block, &done);
	else
		scsi_path_complete(command, block);
}

static inline struct scsi_path_command *begin_command(struct block_paths *paths, uint32_t index,
						      struct block_command *block)
{
	struct scsi_path *path = &container_of(paths, struct scsi_paths, block)->each[index];
	struct scsi_path_command *command = (void *)block->driver;
	INVARIANT(path->link && path->link->state == SCSI_LINK_UP);
	memset(command->scsi.cdb, 0, sizeof command->scsi.cdb);
	memcpy(command->scsi.lun, path->address.lun, sizeof command->scsi.lun);
	command->scsi.data = block->data;
	command->scsi.urgent = block->urgent;
	command->scsi.done = on_answer;
	command->path = path;
	command->generation = path->generation;
	block->link = path->link->id;
	return command;
}

void block_path_identify(struct block_paths *paths, uint32_t index, struct block_command *block)
{
	struct scsi_path_command *command = begin_command(paths, index, block);
	/* Like GET LBA STATUS, it may end early. What it leaves out reads as zeroes. */
	block->op = BLOCK_STATUS;
	memset(block->data, 0, block->length);
	set_data(&command->scsi, ISERD_IO_OTHER, SCSI_DATA_IN, (uint32_t)block->length);
	command->scsi.cdb[0] = SCSI_INQUIRY;
	command->scsi.cdb[1] = VITAL_PRODUCT_DATA;
	command->scsi.cdb[2] = DEVICE_IDENTIFICATION;
	put_be16(command->scsi.cdb + 3, (uint16_t)block->length);
	scsi_link_submit(command->path->link, &command->scsi);
}

void block_path_test(struct block_paths *paths, uint32_t index, struct block_command *block)
{
	struct scsi_path_command *command = begin_command(paths, index, block);
	block->op = BLOCK_STATUS;
	set_data(&command->scsi, ISERD_IO_OTHER, SCSI_NO_DATA, 0);
	command->scsi.cdb[0] = SCSI_TEST_UNIT_READY;
	scsi_link_submit(command->path->link, &command->scsi);
}

void block_path_submit(struct block_paths *paths, uint32_t index, struct block_command *block)
{
	struct scsi_path_command *command = begin_command(paths, index, block);
	if (likely(block->op <= BLOCK_WRITE))
		build_transfer(&command->scsi, block, paths->disk);
	else
		build_other(&command->scsi, block, paths->disk->block_size);
	scsi_link_submit(command->path->link, &command->scsi);
}

uint32_t block_command_extents(const struct block_command *block, struct block_extent *extents, uint32_t room)
{
	const struct scsi_path_command *command = (const void *)block->driver;
	const struct iserd_volume_args *disk = command->path->paths->block.disk;
	const uint8_t *list = block->data;
	uint64_t size = min64(BLOCK_LIST_SIZE - command->scsi.residual, (uint64_t)get_be32(list) + 4);
	uint64_t at = block->offset, end = at + min64(block->length, BLOCK_LONGEST_EXTENT);
	uint32_t count = 0;
	for (uint32_t next = LBA_STATUS_HEADER;
	     next + LBA_STATUS_DESCRIPTOR <= size && at < end && count < room;
	     next += LBA_STATUS_DESCRIPTOR) {
		uint64_t lba = get_be64(list + next), blocks = get_be32(list + next + 8);
		uint64_t wanted = at / disk->block_size;
		if (lba > wanted || wanted - lba >= blocks)
			break;
		uint64_t until = min64((lba + blocks) * disk->block_size, end);
		unsigned status = list[next + 12] & 0x0f;
		extents[count++] = (struct block_extent){
			.length = (uint32_t)(until - at),
			.hole = status == DEALLOCATED,
			.zero = (status == DEALLOCATED || status == ANCHORED) && disk->holes_zero,
		};
		at = until;
	}
	return count;
}

struct iserd_answer block_command_answer(const struct block_command *block)
{
	const struct scsi_command *scsi = (const void *)block->driver;
	if (scsi->outcome == SCSI_ANSWERED)
		return (struct iserd_answer){
			ISERD_ENDED_ANSWERED,
			{scsi->status, scsi->sense_key, scsi->asc, scsi->ascq, scsi->deferred}};
	return (struct iserd_answer){.ending = scsi->outcome == SCSI_FAILED    ? ISERD_ENDED_IN_TRANSPORT
					       : scsi->outcome == SCSI_ABORTED ? ISERD_ENDED_TIMED_OUT
									       : ISERD_ENDED_WITH_LINK};
}

struct reason block_command_describe(const struct block_command *block)
{
	const struct scsi_command *scsi = (const void *)block->driver;
	struct reason text = {0};
	if (scsi->outcome == SCSI_ANSWERED)
		reason_set(&text, "command 0x%02x at byte %" PRIu64 ": status 0x%02x, sense %x/%02x/%02x",
			   scsi->cdb[0], block->offset, scsi->status, scsi->sense_key, scsi->asc, scsi->ascq);
	else
		reason_set(&text, "command 0x%02x at byte %" PRIu64, scsi->cdb[0], block->offset);
	return text;
}
