/* What all the nexuses of one initiator share: its limits, and its counters. Private to scsi/disk. */
#pragma once

#include "scsi/disk/queue.h"

/* With "*" in `allow` there can be any number of names, so a target remembers only so many that have left. */
#define ABSENT_INITIATORS 512

/* Apart from `throttle`, it changes only under all the mutexes. */
struct disk_initiator {
	struct list_node node; /* in the target's `initiators`; among the absent, the longest absent first */
	struct disk_port port; /* any one of its own */
	uint32_t nexuses;
	bool is_named; /* as in its latest access */
	struct throttle throttle;
	struct iserd_io_stats past; /* of the nexuses that have been destroyed */
	uint32_t index;             /* only for disk_target_initiators */
};

/* These need all the mutexes. Joining fails if memory is short. */
bool initiator_join(struct disk_nexus *nexus);
void initiator_set_access(struct disk_nexus *nexus, const struct disk_access *access);
void initiator_leave(struct disk_nexus *nexus);

/* For a target that has no nexus. */
void initiators_free(struct disk_target *target);
