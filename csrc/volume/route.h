/*
 * How a queue uses the path of the same index, and what it knows of that path's health.
 *
 * An error or a delay alone does not show whether the path or the disk is at fault. So a route is judged
 * only by comparison: another one has served the command that it failed, or is much faster with the same I/O.
 *
 *   WELL --- too many faults, slow or mute ---> SICK --- it has rested, and passes test READs ---+
 *     ^                                           ^                                              |
 *     |                                           +------- one fault -------+                    |
 *     +---------------- no fault for some seconds -------------------- ON_TRIAL <----------------+
 */
#pragma once

#include "base/arena.h"
#include "block/path.h"

/* A read or write that takes this long is reason to compare its route with the others. */
#define ROUTE_LAG (250 * MILLISECOND)

enum route_state {
	ROUTE_WELL,
	ROUTE_SICK, /* it carries I/O only if there is no better one */
	ROUTE_ON_TRIAL,
};

/* How fast a route serves reads, or writes. */
struct pace {
	uint64_t commands, nanoseconds, bytes; /* served since the last tick */
	uint64_t served_at;                    /* the last tick before which there were some */
	uint64_t sent_at;                      /* when those had been sent, on average */
	/* In the last tick: the mean latency, or with nothing served the age of the oldest command. */
	uint64_t lag;
	uint64_t recent_bytes;  /* served in the last tick */
	uint32_t lagging_ticks; /* since it last was prompt */
	uint32_t times_slower;  /* comparisons that it has lost since then */
};

/* A READ of one block, which no client has asked for. */
struct route_test {
	struct block_command command;
	struct volume_queue *queue;
	uint64_t sent_at;
	uint64_t passed_at, took; /* when the last one that passed was sent, and how long it needed */
	uint32_t ticks;           /* for which it has been in flight */
	bool in_flight;
	bool stale;  /* it says nothing, because the route has gone down */
	bool failed; /* the last one did */
};

#define SWAP_CHECK_SIZE ARENA_PAGE

/* The check for another disk behind the LUN. See swap_check.c. */
struct swap_check {
	uint8_t *page; /* how the LUN named itself when it was validated; NULL if that takes a whole probe */
	uint32_t page_size;
	bool is_awaited;  /* it has been sent, and the route has stayed up */
	bool has_answers; /* some of the route's pieces wait for it */
	struct volume_queue *queue;
	struct buffer buffer; /* has data while the command is in flight */
	struct block_command command;
};

/* The I/O of a route that lags goes to another one for a moment, to see whether that does better. */
struct comparison {
	bool running;
	enum block_op op;
	uint64_t lag, bytes; /* the lagging route's pace when it began */
	uint32_t ticks;
	uint32_t futile; /* how many in a row have shown that the disk is slow on every route */
	uint64_t not_before;
};

/* See route_drain.c. */
struct route_drain {
	bool is_open; /* the route is down, but its path is still up */
	bool is_flushing, has_tried_flush, has_flushed, has_lost;
	uint64_t abort_at;
	uint64_t covers; /* volume_writes_done() when the flush was sent */
	struct volume_queue *queue;
	struct block_command flush;
};

/* It outlives probes and logins. */
struct health {
	enum route_state state;
	bool mute; /* it has answered nothing since it was found to be so */
	uint32_t own_faults;
	uint64_t fault_at, lost_at;
	uint64_t rests_until;
	uint32_t passes, trial_ticks, unconfirmed_ticks;
	uint32_t faults; /* since the last tick, whoever was at fault */
	uint64_t cost;   /* the recent time for each command, with a surcharge for faults */
	/* Its latest fault. */
	enum iserd_sickness symptom;
	struct iserd_answer answer;
	struct comparison comparison;
};

struct route {
	uint32_t index, rank;
	bool up;
	bool wrote;         /* since its link was last lost */
	bool unconfirmed;   /* since a pause in I/O, the LUN has not shown that it is the same disk */
	struct list pieces; /* in flight, oldest first */
	struct pace paces[BLOCK_WRITE + 1];
	uint64_t up_at;
	uint64_t measured_from; /* pieces that were sent earlier do not count as lag */
	uint32_t quiet_ticks;   /* in a row, in which it had pieces and served no read or write */
	struct health health;
	struct route_test test;
	struct swap_check swap_check;
	struct route_drain drain;
};

/* For sets of routes. */
static inline uint8_t route_bit(const struct route *route)
{
	_Static_assert(ISERD_ROUTES <= 8, "a set of routes has one byte");
	return (uint8_t)(1U << route->index);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `entry` is declared. */
#define for_each_route(entry, queue)                                                                         \
	for (struct route *entry = (queue)->routes; entry < (queue)->routes + ISERD_ROUTES; entry++)
/* NOLINTEND(bugprone-macro-parentheses) */
