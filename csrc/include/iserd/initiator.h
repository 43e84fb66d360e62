/* Arguments and results of the initiator's calls. */
#pragma once

#include "iserd/core.h"

struct iserd_peer_args {
	uint64_t buffer_size;
};

/* The writes of one volume on one link, by their handles, which may have been closed since. */
struct iserd_write_origin {
	uint64_t link, volume;
};

struct iserd_range {
	uint64_t start, end; /* bytes */
};

/* The most commands that any link can have outstanding. src/proto/scsi/quirks.rs lowers it for some. */
#define ISERD_LINK_DEPTH 255

struct iserd_in_doubt {
	uint64_t quarantine_left;
	uint32_t in_flight; /* some still wait for their answers, so the list may grow */
	uint32_t count;
	struct iserd_range ranges[ISERD_LINK_DEPTH];
};

struct iserd_connect_args {
	struct iserd_endpoint endpoint;
	uint32_t per_command_keys;
	uint32_t depth; /* the most commands that this link may have outstanding, up to ISERD_LINK_DEPTH */
};

struct iserd_link_timeouts {
	uint64_t silence; /* a target that says nothing for this long, though pinged, is given up */
	uint64_t command; /* then a command is aborted */
};

struct iserd_start_initiator_args {
	struct iserd_link_timeouts timeouts;
	struct iserd_iscsi_params params;
};

#define ISERD_EXECUTE_MAX (256 * 1024)

struct iserd_execute_args {
	uint8_t cdb[16];
	uint8_t lun[8];
	uint32_t length; /* the most bytes to read */
};

struct iserd_execute_result {
	uint8_t status, sense_key, asc, ascq;
	uint8_t deferred; /* the sense is about an earlier command, and this one was not run */
};

/* The events of LINK_WATCH. */
#define ISERD_LINK_LOGOUT_REQUESTED 1U
#define ISERD_LINK_LUNS_CHANGED 2U /* or something about one of them did */

/* Each text ends with a zero byte. */
struct iserd_link_rdma {
	uint8_t device[64];    /* empty unless the link runs on verbs */
	uint8_t fallback[192]; /* why it has the arena's key, if it asked for one for each command */
	uint8_t per_command_keys;
};

enum iserd_durability {
	ISERD_DURABILITY_TARGET,
	ISERD_DURABILITY_FUA,
	ISERD_DURABILITY_REPLAY,
};

/* What a LUN's caching mode page says. Where paths differ, the highest applies. */
enum iserd_write_cache {
	ISERD_CACHE_OFF,
	ISERD_CACHE_UNSTATED,
	ISERD_CACHE_ON,
};

/* The largest transfer of one command on any link. A volume's `max_transfer` may be less. */
#define ISERD_MAX_TRANSFER (1024 * 1024)
#define ISERD_MAX_REQUEST (32 * 1024 * 1024)
#define ISERD_MAX_BLOCK_SIZE (64 * 1024)

/* The volumes of one export's queues. The first must exist before the others are created. */
struct iserd_volume_group {
	uint64_t key; /* no other group in the process has it */
	uint32_t index, size;
};

struct iserd_volume_args {
	uint32_t block_size; /* a power of two */
	uint32_t durability; /* enum iserd_durability */
	uint64_t replay_size;
	struct iserd_volume_group group;

	uint64_t size;
	uint64_t hold, quarantine;      /* UINT64_MAX: for ever */
	struct iserd_throttle throttle; /* for the clients of all its queues together */
	/* In bytes, each a multiple of the block size; 0 where the LUN lacks the command. */
	uint32_t max_transfer, max_unmap, max_write_same;
	uint32_t write_cache; /* enum iserd_write_cache */
	uint8_t read_only, has_fua;
	uint8_t write_protected;  /* `read_only` is the LUN's doing, and not the config's */
	uint8_t thin;             /* has GET LBA STATUS */
	uint8_t holes_zero;       /* unmapped blocks read as zeroes */
	uint8_t zero_unmaps;      /* WRITE SAME takes the UNMAP bit */
	uint8_t write_same_trims; /* and may serve a trim with it, whatever the blocks then read as */
	uint8_t spread;           /* among routes of equal rank, use the least loaded */
	uint8_t refuse_waits;     /* with no route, fail at once, because waiting cannot help */
	uint8_t lost_write;       /* VOLUME_CREATE: an earlier volume left a deferred error unreported */
	uint8_t swaps_silently;   /* another disk can take the LUN's place with no unit attention */
	uint8_t fenced;           /* this host has been preempted, so no write may be sent */
	uint8_t probes_conflicts; /* it is registered, so a reservation conflict may be only the path's */
};

#define ISERD_ROUTES 8

/* The link has been checked to lead to this disk; 0 clears the route. */
struct iserd_route_args {
	uint64_t link;
	uint8_t lun[8];
	uint32_t index;
	uint32_t rank;          /* the lowest is used */
	uint32_t invalidations; /* as known when the check began; if the route has had more, nothing is set */
	uint8_t was_reset;      /* the check met a unit attention, so the LUN may have lost its cache */
	uint8_t is_removed;     /* with no link: the next path at this index is another, with no past */
};

enum iserd_drain_state {
	ISERD_DRAIN_COMMANDS, /* some are still in flight */
	ISERD_DRAIN_FLUSH,    /* its flush is */
	ISERD_DRAIN_DONE,
	ISERD_DRAIN_UNFLUSHED, /* done, but the volume has writes that the route has not flushed */
	ISERD_DRAIN_LOST,      /* done, but the store has failed its flush */
};

struct iserd_invalidations {
	/* For each route, how often the volume has cleared it because its LUN reported a change. */
	uint32_t counts[ISERD_ROUTES];
	uint32_t stops[ISERD_ROUTES];    /* those among them where it asked for START UNIT */
	uint32_t lost_write;             /* there is a deferred error that no client's flush has reported */
	uint32_t avoided;                /* a bit for each route that carries no I/O because it is sick */
	uint32_t sickness[ISERD_ROUTES]; /* enum iserd_sickness; ISERD_NEVER_SICK once it is over */
};

enum iserd_volume_op {
	ISERD_VOLUME_READ,
	ISERD_VOLUME_WRITE,
	ISERD_VOLUME_FLUSH,
	ISERD_VOLUME_TRIM,
	ISERD_VOLUME_ZERO,
	ISERD_VOLUME_STATUS,
};

struct iserd_io_args {
	uint64_t offset, length;
	uint32_t op; /* enum iserd_volume_op */
	uint8_t fua, keep_allocated;
	uint8_t internal; /* a flush that no client asked for: it does not report a deferred error */
};

#define ISERD_MAX_EXTENTS 256

struct iserd_extent {
	uint32_t length;
	uint8_t hole, zero;
};

/* What a request in a volume awaits, in the order of its life. volume/request.h has the diagram. */
enum iserd_request_state {
	ISERD_AWAITS_ADMISSION, /* a write: a place among those that are checked for overlap */
	ISERD_AWAITS_OVERLAP,   /* a write: the end of earlier writes to its blocks, on any queue */
	ISERD_AWAITS_JOURNAL,   /* a write: room in the replay buffer */
	ISERD_AWAITS_PIECE,     /* a free command, of those that the target's volumes share */
	ISERD_AWAITS_TARGET,    /* the end of its commands, which may still be queued */
	/* In the states from here on, a request is parked. */
	ISERD_AWAITS_DISPATCH, /* the end of the reactor's turn, to complete or to get its next state */
	ISERD_AWAITS_PATH,     /* a validated path */
	ISERD_AWAITS_REPLAY,   /* the end of a replay */
	ISERD_AWAITS_FENCE,    /* a write: a fence for its blocks, or the end of their quarantine */
	ISERD_AWAITS_RETRY,    /* the end of a pause before its next try */
	ISERD_REQUEST_STATES,
};

/* How a command that did not succeed has ended. */
enum iserd_ending {
	ISERD_ENDED_NOT,      /* there is no such command */
	ISERD_ENDED_ANSWERED, /* with a status, and perhaps with sense data */
	ISERD_ENDED_IN_TRANSPORT,
	ISERD_ENDED_TIMED_OUT,
	ISERD_ENDED_WITH_LINK,
};

struct iserd_answer {
	uint8_t ending; /* enum iserd_ending */
	struct iserd_execute_result result;
};

/* Why an export's requests fail or stall. */
enum iserd_export_cause {
	ISERD_EXPORT_MEDIUM_ERROR,
	ISERD_EXPORT_STORE_ERROR, /* the target cannot reach its store, or has failed inside */
	ISERD_EXPORT_NO_SPACE,
	ISERD_EXPORT_WRITE_PROTECTED,
	ISERD_EXPORT_RESERVED,
	ISERD_EXPORT_REFUSED,    /* the LUN does not accept the command, or its answer makes no sense */
	ISERD_EXPORT_GAVE_UP,    /* no path has served the request, in all its tries */
	ISERD_EXPORT_LOST_WRITE, /* a deferred error */
	ISERD_EXPORT_STALLED,
	ISERD_EXPORT_CAUSES,
};

/* The latest episode of one cause. Times are on the reactor's clock. */
struct iserd_export_problem {
	uint64_t since, last;
	uint64_t count;  /* of failed requests; 0 if there has been no episode */
	uint64_t offset; /* of the last command, in bytes */
	uint32_t kind;   /* enum iserd_io_kind */
	uint32_t awaits; /* for a stall: the enum iserd_request_state of the oldest request */
	struct iserd_answer answer;
	uint8_t ongoing;
};

enum iserd_sickness {
	ISERD_NEVER_SICK,
	ISERD_SICK_ERRORS,
	ISERD_SICK_BUSY,
	ISERD_SICK_MUTE, /* its commands time out, or get no answer */
	ISERD_SICK_SLOW,
	ISERD_SICK_FLAPPING,
};

/* A route's latest sickness. Times are on the reactor's clock. */
struct iserd_route_problem {
	uint64_t since, last; /* `last` is the latest fault, or else the recovery */
	uint32_t sickness;    /* enum iserd_sickness */
	uint32_t relapses;
	struct iserd_answer answer;
	uint8_t ongoing;
};

struct iserd_volume_stats {
	struct iserd_io_stats io;
	uint64_t clients;
	uint64_t held;             /* requests that are parked now */
	uint64_t buffer_waits;     /* of the whole peer */
	uint64_t unflushed_writes; /* acknowledged and not yet flushed when a link was lost */
	uint64_t replayed_writes;
	struct iserd_throttled throttled;      /* of the whole export, so the same on each queue */
	uint64_t states[ISERD_REQUEST_STATES]; /* requests in each state now; their sum is `io.in_flight` */
	struct iserd_export_problem problems[ISERD_EXPORT_CAUSES];
	struct iserd_route_problem routes[ISERD_ROUTES];
};

struct iserd_nbd_args {
	uint8_t structured_replies;
	uint8_t block_status; /* base:allocation was selected, as context 1 */
};
