/* The decoders and handlers that the command table names. */
#pragma once

#include "scsi/disk/internal.h"

/* Limits that the Block Limits page reports. */
#define COMPARE_AND_WRITE_BLOCKS 255U
#define UNMAP_BLOCKS (1U << 20)
#define UNMAP_DESCRIPTORS 256U
#define WRITE_SAME_BLOCKS (1U << 15)

/* inquiry.c */
bool inquiry_decode(struct disk_task *task);
void inquiry_run(struct disk_task *task);
#define DESIGNATOR_NAA 3

/* unit.c */
void request_sense_run(struct disk_task *task);
void report_luns_run(struct disk_task *task);
void read_capacity_10_run(struct disk_task *task);
bool read_capacity_10_decode(struct disk_task *task);
void read_capacity_16_run(struct disk_task *task);
void report_port_groups_run(struct disk_task *task);
void start_stop_run(struct disk_task *task);
void read_defects_run(struct disk_task *task);

/* mode.c */
void mode_sense_run(struct disk_task *task);
void mode_select_run(struct disk_task *task);

/* media.c */
bool transfer_decode(struct disk_task *task);
void read_run(struct disk_task *task);
void write_run(struct disk_task *task);
void synchronize_run(struct disk_task *task);
bool verify_decode(struct disk_task *task);
void verify_run(struct disk_task *task);
void write_and_verify_run(struct disk_task *task);
bool compare_and_write_decode(struct disk_task *task);
void compare_and_write_run(struct disk_task *task);
void or_write_run(struct disk_task *task);

/* provision.c */
bool unmap_decode(struct disk_task *task);
void unmap_run(struct disk_task *task);
bool write_same_decode(struct disk_task *task);
void write_same_run(struct disk_task *task);
void lba_status_run(struct disk_task *task);

/* reservations.c */
void reserve_run(struct disk_task *task);
void release_run(struct disk_task *task);
void reservations_in_run(struct disk_task *task);

/* reservations_out.c */
void reservations_out_run(struct disk_task *task);

/* copy.c */
void copy_run(struct disk_task *task);
void copy_status_run(struct disk_task *task);
void copy_parameters_run(struct disk_task *task);
