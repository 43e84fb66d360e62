/*
 * What a lost nexus has left in a store holds up later commands to that LUN, and nothing else. So its
 * successor's login is answered at once, and still no command can tell that an old write has yet to land.
 * Private to scsi/disk.
 */
#pragma once

#include "scsi/disk/disk.h"

/* All but hold_is_abandoned and hold_spares need all the mutexes. */

/* The nexus is lost, and its tasks have been aborted. */
void hold_for_nexus(struct disk_nexus *nexus);
/* Whether its nexus is lost, or that of the copy for which it reads or writes. */
bool hold_is_abandoned(const struct disk_task *task);
/* Whether it is about the target and shows nothing of its LUN. Such a command never waits. */
bool hold_spares(const struct disk_task *task);
/* For an executed task: an abandoned one that it must wait for, or NULL. */
const struct disk_task *hold_find_cause(const struct disk_task *task);
/* For a task that would have to wait: whether it is to get TASK SET FULL instead. */
bool hold_is_full(const struct disk_task *task);
