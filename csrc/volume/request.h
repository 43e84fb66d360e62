/*
 * A block request inside a volume.
 *
 * A request is cut into pieces, one command each. If a piece does not get through, the request waits for
 * its other pieces, and then makes another pass over its range from that piece on. That is safe because
 * overlapping writes run one after another, and none runs while an earlier one is in doubt.
 *
 * Its state, an enum iserd_request_state, names what it awaits:
 *
 *   submit --> ADMISSION --> OVERLAP --> JOURNAL    writes only, and each only if it has to wait
 *                                           |
 *        +----------------------------------+
 *        v
 *   +-> send --- no piece is free ---> PIECE --> send
 *   |    |
 *   |    +------ some are sent ------> TARGET --> done, or failed
 *   |    |                               |
 *   |    +------ none may be sent --+    +--> send: the next pass, or a write's own flush
 *   |                               v
 *   +---------------------------- DISPATCH --> done with no command, or failed
 *   |                               v
 *   +-------------------- PATH, REPLAY, FENCE, RETRY --> failed: `hold` is over, or the volume closes
 *
 * "send" is a step and not a state. A request that is refused at submission goes straight to DISPATCH.
 *
 *   State      `node` is in                 Ended by
 *   ADMISSION  volume->unadmitted           an earlier write leaving `writers`
 *   OVERLAP    no list                      the last earlier write to its blocks, on any queue
 *   JOURNAL    no list                      the journal's pool granting `record`
 *   PIECE      the share's piece_waiters    another request's piece ending
 *   TARGET     no list                      its last piece ending
 *   the rest   queue->parked, oldest first  volume_kick, which also moves it among these five
 */
#pragma once

#include "base/arena.h"
#include "block/path.h"
#include "volume/ranges.h"

/* The state before submission and after `done`. It has no gauge. */
#define REQUEST_IDLE ISERD_REQUEST_STATES

enum request_origin {
	FROM_CLIENT,
	FROM_OWNER,   /* a flush for a drain or for the control plane */
	FROM_JOURNAL, /* a flush that makes room */
	FROM_REPLAY,
};

/* How a write becomes durable. */
enum request_commit {
	COMMIT_LATER, /* by some later flush */
	COMMIT_BY_FUA,
	COMMIT_BY_FLUSH, /* by a flush of its own, before it ends */
};

/* A request's search for a command that the LUN accepts. Meanwhile it sends one piece at a time. */
struct trial {
	uint64_t start;
	uint32_t length;  /* of the piece that was last refused; 0 with no trial */
	uint32_t longest; /* for the next pieces; 0 leaves that to the volume */
	uint8_t method;   /* of that piece */
	uint8_t dropped;  /* the methods that its refusal has ruled out */
	uint8_t given_up; /* all methods ruled out so far; kept after the trial */
	bool repeating;   /* its range has been served in another way, and it is sent once more */
};

struct request_retries {
	uint64_t first_at, not_before;
	uint64_t parked_at;
	/* From `first_at` to the last time that the disk was busy, not ready or silent. */
	uint32_t transient_milliseconds;
	uint32_t count;  /* passes since the last progress */
	uint8_t pieces;  /* those of this pass whose outcome counts as a retry */
	uint8_t bounded; /* BLOCK_RETRY outcomes so far */
	uint8_t vague;   /* REFUSED_VAGUELY outcomes so far */
	uint8_t losses;  /* BLOCK_UNANSWERED outcomes so far */
	uint8_t probed;  /* the routes that it has taken down to be validated */
	uint8_t failed;  /* the routes that have failed the command in `failure`; 0 if there is none */
	bool has_flush_error : 1;
	bool was_unreachable : 1; /* an outcome since `first_at` has said so */
	bool has_moved : 1;       /* its flush has succeeded on a route other than one that had failed it */
};

/* The command that a request follows from route to route. Valid only while `retries.failed` is not 0. */
struct request_failure {
	uint64_t offset;
	uint64_t since; /* when the first command that failed was sent */
	enum block_op op;
	uint8_t suspects; /* those of the routes that may be to blame */
	/* Of its last try. */
	uint8_t route;
	enum block_outcome outcome;
	struct iserd_answer answer;
};

/* An error of the store that a flush has met. Valid only with `retries.has_flush_error`. */
struct flush_error {
	const struct block_result *result; /* a constant */
	uint64_t at;
	uint32_t route;
};

/* A client zeroes it once, and fills in `block`. The rest belongs to the volume. */
struct volume_request {
	struct block_request block;
	struct volume *volume;
	struct volume_queue *queue;
	struct group_member *home; /* NULL unless another queue has passed it on; see forward.c */
	enum iserd_request_state state;
	enum request_origin origin;
	enum block_op op; /* that of `block`, or BLOCK_FLUSH while a write sends its own flush */
	enum request_commit commit;
	struct list_node node;
	uint64_t submitted_at;

	uint64_t start, end; /* the range; a trim leaves partial blocks out */
	uint64_t cursor;     /* where the next piece begins */
	uint64_t resume_at;  /* the lowest piece of this pass that did not get through, or FOREVER */
	uint64_t furthest;   /* the furthest start of a pass: getting beyond it is progress */
	uint64_t epoch;      /* the volume's, when this pass began */
	uint32_t pieces;     /* in flight */
	bool has_ended;      /* on its way home: it needs no other pass */
	struct request_retries retries;
	struct request_failure failure;
	struct trial trial;

	/* For a write. */
	struct list_node in_writers;
	uint32_t blockers, blocked;  /* the overlapping writes before it, and after it */
	struct buffer record;        /* its place in the journal */
	struct list_node in_blocked; /* while it waits for a write of another queue */
	struct range_claim claim;    /* only in a group */

	/* For a flush. */
	uint64_t covers;          /* volume_writes_done() when it was sent */
	uint32_t losses_reported; /* `losses_reported` when it was submitted */
	struct flush_error flush_error;
};

/* One command of a request. A waiting request holds no piece. */
struct piece {
	struct block_command command;
	struct volume_request *request;
	struct piece *next_free;
	struct route *route;
	struct list_node in_route;
	uint64_t sent_at;
	struct buffer scratch;     /* for a partial block, the path's list, or data from outside the arena */
	uint64_t epoch;            /* the volume's, when the piece was cut */
	uint32_t times_turned_off; /* for a flush: the cache's, when it was sent */
	uint32_t polled;           /* for a flush: the queues whose poll it awaits */
	uint64_t poll;             /* that poll's number, or 0 if it has asked for none */
	bool is_ahead_of_check;    /* a read on an unconfirmed route; see swap_check.c */
	const struct block_result *unchecked; /* its answer, while that waits for the check */
};
