/* A LUN's record of what is wrong with its store, for `status` and the log. Private to scsi/disk. */
#pragma once

#include "iserd/disk.h"
#include "scsi/disk/sense.h"

struct lun_problems {
	struct iserd_lun_problem records[ISERD_LUN_CAUSES];
	/* The LUN's count of good bytes at each cause's last failure. A rise means a success since. */
	uint64_t good_bytes[ISERD_LUN_CAUSES];
	bool logged_flush_error;
};

/* On the part's reactor. Each queue that uses the store reviews the whole LUN. */
void problems_start_review(struct lun_queue *part);
/* Under all the mutexes. The part's store has failed this request. */
void problems_note_failure(struct lun_queue *part, const struct block_request *block);
/* The sense data that tells an initiator of that. */
enum sense problems_sense(const struct block_request *block);
