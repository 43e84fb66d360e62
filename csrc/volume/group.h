/*
 * An export with several queues has a volume on each of their reactors. Those volumes form a group, which
 * holds all that they share:
 *
 * - the order of overlapping writes (ranges.h), and the writes in doubt (shared_doubts.c);
 * - the counts of writes that are unflushed or lost, so that a flush on any queue answers for all
 *   (shared_flush.c);
 * - the export's limits, of which each client takes a slice at a time (base/throttle.h);
 * - which queues have a route, so that one without can pass its requests to another (forward.c).
 *
 * A read on a queue that has a route touches none of this.
 */
#pragma once

#include "volume/volume.h"

/* What one member tells others. */
enum group_news {
	NEWS_RANGES = 1,      /* a claim that they waited for has been released */
	NEWS_OBSTACLES = 2,   /* parked requests may be able to go on, or must fail */
	NEWS_LOST_WRITES = 4, /* volume_has_lost_write may have changed */
	NEWS_POLL = 8,        /* a flush awaits shared_flush_poll */
};

#define ALL_QUEUES UINT32_MAX

struct group_member {
	/* Its own thread writes these, for the others to read. */
	alignas(CACHE_LINE) _Atomic uint64_t writes_done;
	_Atomic uint64_t writes_carried;               /* for other queues, which count them as done */
	_Atomic uint64_t writes_polled, poll_answered; /* as of its last poll */
	_Atomic uint32_t flushes;                      /* whose answer it has not acted on */
	struct volume_group *group;
	uint32_t index;

	/* The group's lock guards the rest. */
	alignas(CACHE_LINE) struct volume *volume; /* NULL unless it has joined and not left */
	struct task mail;
	bool is_posted;
	unsigned news;     /* enum group_news */
	struct list inbox; /* of requests that other queues have passed on, or back */
};

/* An in-doubt write of any member. */
struct shared_doubt {
	struct iserd_range range;
	uint64_t expiry, link;
	uint32_t queue;
};

struct volume_group {
	struct range_table ranges;

	/* Written seldom, and read for each write. */
	uint32_t size;
	_Atomic uint64_t doubts_until; /* the latest expiry */
	/* Two sets of queues: in the low half those with a route in use, in the high half those within
	 * `hold`. */
	_Atomic uint64_t serving;

	alignas(CACHE_LINE) struct throttle throttle;

	alignas(CACHE_LINE) struct write_counts counts;
	_Atomic uint64_t polls;
	pthread_mutex_t lock;
	struct shared_doubt *doubts;
	uint32_t doubt_count, doubt_room;
	uint64_t all_in_doubt_until; /* set if memory was short */

	/* The lock of the list of groups guards these. */
	struct list_node node;
	uint64_t key;
	uint32_t references;

	struct group_member members[];
};

/* group.c */
/* Joins the group that the volume's `args` name, if any. Returns 0 or an errno value. */
int group_join(struct volume *volume);
/* False if mail is on its way. The volume is kicked once that has come. */
bool group_leave(struct volume *volume);
/* Tells the other members in this set of queues. */
void group_tell(struct group_member *member, uint32_t queues, enum group_news news);
/* After a change of the queue's `best`, `is_bypassed` or `hold_expired`. */
void group_publish_routes(struct volume_queue *queue);
/* Hands the request to that member, unless it has left. From then on it belongs to that member's thread. */
bool group_pass(struct group_member *to, struct volume_request *request);

/* shared_doubts.c */
/* Does nothing for a volume in no group. Without a command, the whole disk is in doubt. */
void shared_doubts_add(const struct volume *volume, const struct block_command *command, uint64_t expiry);
/* As in_doubt_expiry. */
uint64_t shared_doubts_expiry(const struct volume_request *request);
/* The volume's writes on this link can no longer land. */
void shared_doubts_fenced(const struct volume *volume, uint64_t link);

/* shared_flush.c */
/* For the piece of a flush that has succeeded. If true, it waits for other queues, and then succeeds again.
 */
bool shared_flush_waits(struct piece *flush);
void shared_flush_resume(struct volume_queue *queue);
void shared_flush_poll(struct volume_queue *queue);

/* forward.c */
/* The piece has failed, and its queue has no other route to try. */
void forward_begin_bypass(const struct piece *piece);
/* Ends the bypass if no other queue has a route. */
void forward_review_bypass(struct volume_queue *queue);
/* For a parked request that its queue does not serve. False if no other queue takes it. */
bool forward_request(struct volume_request *request);
/* A request of another queue has come to its end here. */
void forward_return(struct volume_request *request);
/* For a request from the inbox. */
void forward_receive(struct volume_queue *queue, struct volume_request *request);

/* How many writes the export has acknowledged that may be in the LUN's cache. */
static inline uint64_t volume_writes_done(const struct volume *volume)
{
	if (!volume->member)
		return volume->writes_done;
	struct volume_group *group = volume->member->group;
	uint64_t sum = 0;
	for (uint32_t index = 0; index < group->size; index++)
		sum += atomic_load(&group->members[index].writes_done);
	return sum;
}

static inline bool volume_has_unflushed_writes(const struct volume *volume)
{
	return volume->counts->flushed != volume_writes_done(volume);
}

/* Whether any queue has a route, or still waits for one. */
static inline bool group_may_serve(const struct group_member *member)
{
	return member->group->serving;
}

/* The set of queues that have a route in use. */
static inline uint32_t group_routed(const struct group_member *member)
{
	return (uint32_t)member->group->serving;
}
