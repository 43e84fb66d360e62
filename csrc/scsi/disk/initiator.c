#include "scsi/disk/initiator.h"

#include <stdlib.h>

#include "base/stats.h"
#include "scsi/disk/nexus.h"
#include "scsi/disk/port.h"

static struct disk_initiator *find_or_add(struct disk_target *target, const struct disk_port *port)
{
	list_for_each(known, &target->initiators, struct disk_initiator, node)
		if (ports_share_initiator(&known->port, port))
			return known;
	struct disk_initiator *added = calloc(1, sizeof *added);
	if (added) {
		added->port = *port;
		list_append(&target->initiators, &added->node);
	}
	return added;
}

bool initiator_join(struct disk_nexus *nexus)
{
	INVARIANT(target_is_locked(nexus->target));
	nexus->initiator = find_or_add(nexus->target, &nexus->port);
	if (nexus->initiator)
		nexus->initiator->nexuses++;
	return nexus->initiator;
}

void initiator_set_access(struct disk_nexus *nexus, const struct disk_access *access)
{
	nexus->is_limited = throttle_is_set(access->throttle);
	nexus->initiator->is_named = access->is_named;
	throttle_configure(&nexus->initiator->throttle, access->throttle);
}

/* Those without an entry of their own go first, so that no crowd of them resets the others' counters. */
static void forget_one_if_crowded(struct disk_target *target)
{
	struct disk_initiator *oldest = NULL;
	uint32_t absent = 0;
	list_for_each(each, &target->initiators, struct disk_initiator, node) {
		absent += !each->nexuses;
		if (!each->nexuses && (!oldest || (oldest->is_named && !each->is_named)))
			oldest = each;
	}
	if (!oldest || absent <= ABSENT_INITIATORS)
		return;
	list_remove(&oldest->node);
	free(oldest);
}

void initiator_leave(struct disk_nexus *nexus)
{
	struct disk_initiator *initiator = nexus->initiator;
	INVARIANT(target_is_locked(nexus->target) && initiator->nexuses);
	stats_add(&initiator->past, &nexus->stats);
	if (--initiator->nexuses)
		return;
	list_remove(&initiator->node);
	list_append(&nexus->target->initiators, &initiator->node);
	forget_one_if_crowded(nexus->target);
}

void initiators_free(struct disk_target *target)
{
	for (struct disk_initiator *each;
	     (each = list_pop(&target->initiators, struct disk_initiator, node));)
		free(each);
}

static void describe(const struct disk_target *target, struct iserd_initiator_stats *all)
{
	list_for_each(initiator, &target->initiators, struct disk_initiator, node) {
		struct iserd_initiator_stats *stats = &all[initiator->index];
		stats->io = initiator->past;
		stats->throttled = throttle_stats(&initiator->throttle);
		port_name_initiator(&initiator->port, stats);
	}
	list_for_each(nexus, &target->nexuses, struct disk_nexus, node) {
		struct iserd_initiator_stats *stats = &all[nexus->initiator->index];
		stats->sessions += !nexus->draining;
		stats_add(&stats->io, &nexus->stats);
		for (const struct list_node *at = nexus->tasks.head.next; at != &nexus->tasks.head;
		     at = at->next)
			stats->io.in_flight++;
	}
}

struct iserd_initiator_stats *disk_target_initiators(struct disk_target *target, uint32_t *count)
{
	queue_lock_all(target->queues);
	*count = 0;
	list_for_each(initiator, &target->initiators, struct disk_initiator, node)
		initiator->index = (*count)++;
	struct iserd_initiator_stats *all = calloc(max32(*count, 1), sizeof *all);
	if (all)
		describe(target, all);
	queue_unlock(target->queues);
	return all;
}
