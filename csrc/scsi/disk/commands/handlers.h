/* The decoders and handlers that table.c names. task.h says what a handler returns. */
#pragma once

#include "base/bytes.h"
#include "scsi/disk/nexus.h"
#include "scsi/disk/task.h"

static inline uint64_t range_offset(const struct disk_task *task)
{
	return task->lba << task->lun->block_shift;
}

static inline uint64_t range_bytes(const struct disk_task *task)
{
	return task->blocks << task->lun->block_shift;
}

static inline struct block_request whole_range(const struct disk_task *task, enum block_op op, uint8_t *data)
{
	return (struct block_request){
		.op = op, .offset = range_offset(task), .length = range_bytes(task), .data = data};
}

/* The part of the range at `progress`, in the scratch buffer. */
static inline struct block_request next_chunk(const struct disk_task *task, enum block_op op)
{
	return (struct block_request){.op = op,
				      .offset = range_offset(task) + task->progress,
				      .length = min64(range_bytes(task) - task->progress, task->scratch.size),
				      .data = task->scratch.data};
}

/* Limits that the Block Limits page reports. */
#define COMPARE_AND_WRITE_BLOCKS 255U
#define UNMAP_BLOCKS (1U << 20)
#define UNMAP_DESCRIPTORS 256U
#define WRITE_SAME_BLOCKS (1U << 15)

/* inquiry.c */
bool inquiry_decode(struct disk_task *task);
bool inquiry_run(struct disk_task *task);
#define DESIGNATOR_NAA 3

/* unit.c */
bool request_sense_run(struct disk_task *task);
bool report_luns_decode(struct disk_task *task);
bool report_luns_run(struct disk_task *task);
bool read_capacity_10_run(struct disk_task *task);
bool read_capacity_10_decode(struct disk_task *task);
bool read_capacity_16_run(struct disk_task *task);
bool start_stop_run(struct disk_task *task);
bool read_defects_run(struct disk_task *task);

/* port_groups.c */
bool report_port_groups_run(struct disk_task *task);
bool set_port_groups_run(struct disk_task *task);

/* mode.c */
bool mode_sense_run(struct disk_task *task);
bool mode_select_run(struct disk_task *task);

/* media.c */
bool transfer_decode(struct disk_task *task);
bool read_run(struct disk_task *task);
bool write_run(struct disk_task *task);
bool synchronize_run(struct disk_task *task);
bool verify_decode(struct disk_task *task);
bool verify_run(struct disk_task *task);
bool write_and_verify_run(struct disk_task *task);
bool compare_and_write_decode(struct disk_task *task);
bool compare_and_write_run(struct disk_task *task);
bool or_write_run(struct disk_task *task);

/* provision.c */
bool unmap_decode(struct disk_task *task);
bool unmap_run(struct disk_task *task);
bool write_same_decode(struct disk_task *task);
bool write_same_run(struct disk_task *task);
bool lba_status_run(struct disk_task *task);

/* reservations_in.c */
bool reserve_run(struct disk_task *task);
bool release_run(struct disk_task *task);
bool reservations_in_run(struct disk_task *task);

/* reservations_out.c */
bool reservations_out_run(struct disk_task *task);

/* copy.c */
bool copy_run(struct disk_task *task);
bool copy_status_run(struct disk_task *task);
bool copy_parameters_run(struct disk_task *task);
