/*
 * EXTENDED COPY's remote I/O: a read or write on any LUN of the process, with the rights of the copy's
 * initiator. The directory lists the LUNs of all reactors for it.
 */
#pragma once

#include "iserd/disk.h"
#include "scsi/disk/sense.h"

struct remote_io {
	/* Set by the caller. */
	const struct disk_task *origin; /* the copy */
	uint8_t naa[ISERD_NAA_MAX];     /* padded with NULs */
	uint32_t block_size;            /* the one that the initiator says the LUN has */
	bool writes;
	uint64_t lba;
	uint32_t blocks;
	uint8_t *data;
	void (*done)(struct task *message); /* later, on the origin's reactor */

	enum sense refusal; /* why it was not executed; with SENSE_NONE, `task` has the outcome */
	struct disk_task task;

	struct disk_lun *lun;
	struct disk_queue *queue; /* of that LUN's target; the message goes there */
	struct reactor *origin_reactor;
	struct task message;
};

void remote_io_start(struct remote_io *io);
/* The copy for which the task reads or writes, or NULL. It may belong to another reactor. */
const struct disk_task *remote_io_origin(const struct disk_task *task);

void directory_add(struct disk_lun *lun);
/* From now on the LUN's `remote_ios` can only fall. */
void directory_remove(struct disk_lun *lun);
void directory_set_realm(struct disk_lun *lun, const uint8_t realm[32]);
