/*
 * A remote disk as a block device that outlives its links. Clients (client.h) submit requests (request.h)
 * to a queue, which carries them out over its paths (block/path.h).
 *
 * A volume belongs to one reactor. struct volume_queue holds its routes, clients and waiting requests, and
 * struct volume what is known of the disk and its writes. An export with several queues has a volume for
 * each, and group.h has what those share.
 */
#pragma once

#include "base/throttle.h"
#include "volume/route.h"
#include "volume/share.h"

/* When a cause was last logged, and in which words. */
struct problem_log {
	const char *words;
	uint64_t at;
	bool is_open; /* its end has not been logged yet */
};

/* What goes with the records in a queue's `stats`. The sets have a bit for each enum iserd_export_cause. */
struct problems {
	uint32_t ongoing;
	uint32_t working; /* I/O of the kind that failed has succeeded since */
	struct problem_log logs[ISERD_EXPORT_CAUSES];
};

/* A command that another queue's flush has asked for. See shared_flush.c. */
struct flush_poll {
	struct route *route; /* NULL unless it is in flight */
	bool is_wanted;      /* another one is to follow */
	uint64_t number, writes;
	struct block_command command;
};

struct volume_queue {
	struct volume *volume;
	struct peer *peer;
	struct reactor *reactor;

	struct block_paths *paths;
	struct route routes[ISERD_ROUTES];
	struct route *best; /* NULL if no route is up */
	uint8_t carriers;   /* the routes that get new commands: `best`, and those as good */
	uint8_t avoided;    /* the other routes that are sick */
	uint32_t tests;     /* test READs, swap checks, polls and drains' flushes in flight */
	uint64_t test_offset;
	uint64_t next_probe_at;
	struct timer tick; /* runs while there are requests, problems or routes to check */
	struct problems problems;
	struct timer hold_timer;
	bool hold_expired;
	bool is_bypassed; /* it has a route, but other queues serve its requests for now; see forward.c */
	/* A route that would be used is unconfirmed; and every such route takes reads meanwhile. */
	bool confirming, reads_ahead;
	uint8_t doubted;    /* the routes to confirm before the next request, whatever the pause */
	uint64_t active_at; /* when it last sent a piece, or a route was confirmed */

	uint32_t requests, pieces;
	uint32_t forwarded; /* its requests that other queues have now */
	struct timer bypass_timer;
	struct list parked;
	struct task kick_task;
	struct timer kick_timer;

	struct list clients;
	bool is_limited; /* `args` has a throttle */
	struct share share;
	struct iserd_volume_stats stats;

	struct list polling; /* the pieces of flushes that have succeeded, and await polls */
	struct flush_poll poll;
};

/* A replay starts over whenever a path goes down, so it has a bound of its own. It is reset at its end. */
struct replay_retries {
	uint32_t count; /* how often one of its own commands has made it start over */
	uint64_t last_at, spent;
	uint8_t probed;     /* as in struct request_retries */
	bool are_exhausted; /* it goes on, but requests fail instead of waiting for it */
};

/* Acknowledged writes that no flush covers yet, for ISERD_DURABILITY_REPLAY. */
struct journal {
	struct arena arena;
	struct pool pool;
	struct journal_record *records; /* indexed by the first page of their data */
	struct list list;               /* oldest first */
	uint64_t bytes;
	struct journal_record *next; /* to replay. While there is one, nothing else is sent. */
	bool replaying, flushing, failed;
	bool is_incomplete; /* the replay has not ended, or has failed */
	struct volume_request replay, flush;
	struct replay_retries retries;
	uint32_t replays_after_loss; /* since the last flush that succeeded */
};

/* What is known about the LUN's write cache, besides what `args` says now. */
struct cache {
	bool exists;      /* the LUN has said so, or has carried out a flush */
	bool lacks_flush; /* the LUN says nothing, and has refused a flush */
	/* A cache that is turned off may still hold writes, so one more flush is sent. */
	uint32_t times_turned_off, flushed_after_turning_off;
};

enum limit {
	LIMIT_TRANSFER,
	LIMIT_WRITE_SAME,
	LIMIT_UNMAP,
	LIMITS
};

/* What one command may cover, in bytes, and which methods the LUN lacks although `args` has them. */
struct limits {
	uint32_t longest[LIMITS];                 /* the lower of what is stated and what is learned */
	uint32_t learned[LIMITS], logged[LIMITS]; /* 0: nothing */
	uint8_t lacking, logged_lacking, working; /* sets of enum block_method */
	struct timer timer;                       /* to forget what is learned */
};

/* What has become of an export's acknowledged writes. All its queues use the same one. */
struct write_counts {
	/* Values of volume_writes_done(): what a flush has covered, and what the log has called unflushed. */
	_Atomic uint64_t flushed, warned_of;
	/* How often the target has lost some, and how many of those times a client's flush has reported. */
	_Atomic uint32_t losses, losses_reported;
	_Atomic uint32_t suspected; /* flushes with `has_flush_error`, which may yet be a path's fault */
	_Atomic uint32_t errors;    /* losses and failed flushes; each may concern a write on any queue */
	/* The flushes in flight on routes that are being drained, and until when others wait for them. */
	_Atomic uint32_t drain_flushes;
	_Atomic uint64_t drain_flushes_until;
};

struct volume {
	struct volume_queue queue;
	struct group_member *member; /* NULL if the export has one queue */
	struct iserd_volume_args args;
	struct limits limits;
	char *name;
	uint64_t id;    /* names it in fences; its owner sets it */
	uint64_t epoch; /* changes whenever the target may have lost cached writes */

	struct list writers; /* admitted writes, in order of arrival */
	uint32_t writer_count;
	struct list unadmitted;
	struct list blocked; /* writes that wait only for those of other queues */

	uint32_t in_doubt_count; /* its entries in the peer's table */
	uint32_t inherited_count;
	struct iserd_range *inherited; /* the in-doubt writes of an earlier volume or daemon */
	uint64_t all_in_doubt_until;   /* set when it had too many to list */

	uint64_t writes_done; /* its own part of volume_writes_done() */
	struct write_counts *counts, own_counts;
	uint32_t errors_seen;                    /* of those in `counts` */
	struct throttle *throttle, own_throttle; /* like `counts`, a group has one for all */
	struct cache cache;
	struct journal journal;
	uint64_t warned_at;

	uint64_t unfenced_at; /* an earlier write is never sent; FOREVER while the host is fenced */
	bool was_writable;    /* so clients may have been offered a disk that they can write to */
	bool draining, closing, last_flush_sent;
	struct volume_request last_flush;

	/* The owner sets these. */
	void (*invalidated)(struct volume *volume, uint32_t route); /* its LUN must be validated again */
	void (*changed)(struct volume *volume); /* its lost writes, or its sick or avoided routes */
	void (*drained)(struct volume *volume, int error);
	void (*closed)(struct volume *volume);
};

/* Whether the target has lost a write, or may have, and no client's flush has reported that yet. */
static inline bool volume_has_lost_write(const struct volume *volume)
{
	const struct write_counts *counts = volume->counts;
	/* In this order, since a suspicion is lifted only after its loss has been counted. */
	return counts->suspected || counts->losses != counts->losses_reported;
}

/* `volume` is zeroed, and `paths` lives until `closed`. Returns 0 or an errno value. */
int volume_init(struct volume *volume, struct peer *peer, struct block_paths *paths,
		const struct iserd_volume_args *args, const char *name);
void volume_configure(struct volume *volume, const struct iserd_volume_args *args);
/* The path of this index is up, and has been checked to lead to this disk. */
void volume_set_route(struct volume_queue *queue, uint32_t index, uint32_t rank);
/* What block_path_identify read on that path when it was checked, if that alone names the disk. Copied. */
void volume_set_identity_page(struct volume_queue *queue, uint32_t index, const uint8_t *page, size_t size);
/* The route is down, and the next path of this index is another one. */
void volume_forget_route(struct volume_queue *queue, uint32_t index);
/* Takes the route down in good order. Call it again until it is done, or the route is set again. */
enum iserd_drain_state volume_drain_route(struct volume_queue *queue, uint32_t index);
/* The target may have lost its cache. Every change of the routes implies this. */
void volume_suspect_restart(struct volume *volume);
/* Replaces `inherited` with `count` of struct iserd_range, at any alignment. Returns 0 or ENOMEM. */
int volume_inherit_in_doubt(struct volume *volume, const void *ranges, uint32_t count);
void volume_read_stats(const struct volume *volume, struct iserd_volume_stats *stats);

/* Refuses new requests, finishes the others and flushes; then `drained` runs. */
void volume_drain(struct volume *volume);
/* Fails what waits and ends the clients. `closed` runs once all is released, never inside this call. */
void volume_close(struct volume *volume);

/* Why the volume would refuse this request, as an errno value; or 0. */
int volume_check(struct volume *volume, const struct block_request *request);
/* Takes any byte range, and data in any memory. `done` never runs inside this call. */
void volume_submit(struct volume_queue *queue, struct volume_request *request);
/*
 * For a volume in a group. Gives a write its place among those of the other queues, and sends nothing.
 * volume_submit or volume_unclaim follows before any other write is submitted.
 */
void volume_claim(struct volume_queue *queue, struct volume_request *request);
void volume_unclaim(struct volume_queue *queue, struct volume_request *request);
/* For a request that no client made. It is not checked, ordered or counted as I/O. */
void volume_submit_internal(struct volume *volume, struct volume_request *request,
			    enum request_origin origin);
