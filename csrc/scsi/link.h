/*
 * A link is an initiator's logged-in iSCSI session or SRP channel. Queueing, tags, timeouts and keepalive
 * are the same for every transport, so they are here. A transport supplies only its messages.
 *
 * link.c carries commands, link_luns.c keeps the table of LUNs, link_share.c decides whose turn it is,
 * link_watch.c finds the LUNs that have stalled, and link_recovery.c takes their commands back.
 */
#pragma once

#include "base/log.h"
#include "iserd/initiator.h"
#include "reactor/reactor.h"
#include "scsi/protocol.h"

/* The most commands that any link can have outstanding. Each link has a `depth` of its own. */
#define SCSI_LINK_DEPTH ISERD_LINK_DEPTH
/* One more slot is only for task management, which otherwise borrows the slots of commands. */
#define SCSI_LINK_SLOTS (SCSI_LINK_DEPTH + 1)
_Static_assert(SCSI_LINK_DEPTH == UINT8_MAX, "a tag has one byte for its slot");
#define SCSI_NO_SLOT UINT32_MAX

enum scsi_outcome {
	SCSI_ANSWERED,   /* `status`, `residual` and the sense fields are valid */
	SCSI_FAILED,     /* the transport reports that the target could not run it */
	SCSI_ABORTED,    /* it timed out or was withdrawn, and can no longer change the LUN or its buffer */
	SCSI_UNSENT,     /* the link ended before the command was sent */
	SCSI_UNANSWERED, /* the link ended after it was sent, so it may still take effect */
};

struct scsi_command {
	struct list_node node; /* the link's, between submit and done */
	uint8_t cdb[SCSI_CDB_MAX];
	uint8_t lun[8];
	uint8_t *data; /* in the link's arena */
	uint32_t length;
	enum scsi_direction direction;
	enum iserd_io_kind kind;
	bool urgent;       /* it waits ahead of the LUN's commands that are not */
	uint32_t sequence; /* the link's, like `submitted_at` and `refusals` */
	uint64_t submitted_at;
	void (*done)(struct scsi_command *command);

	enum scsi_outcome outcome;
	uint32_t residual; /* bytes that were not transferred */
	bool overflow;     /* the target wanted to transfer more */
	uint8_t status, sense_key, asc, ascq;
	bool deferred; /* the sense is about an earlier command, and this one was not run */
	uint8_t refusals;
};

/* The task management functions that a link uses. */
enum scsi_function {
	SCSI_NO_FUNCTION,
	SCSI_ABORT_TASK,
	SCSI_LUN_RESET,
};

enum scsi_function_response {
	SCSI_FUNCTION_COMPLETE,
	SCSI_FUNCTION_UNSUPPORTED,
	SCSI_FUNCTION_REFUSED, /* for any other reason, such as an unknown task */
	SCSI_FUNCTION_EXCESS,  /* the target takes no more requests at a time */
};

struct scsi_link;

struct scsi_link_ops {
	/* How many more commands the target's window or credit allows. */
	uint32_t (*room)(struct scsi_link *link);
	/* Optional: the target may have more room than it last said. Makes it say so. */
	void (*ask_for_room)(struct scsi_link *link);
	void (*send)(struct scsi_link *link, uint32_t slot);
	/* The same as `room` for task management. One request may use it up. */
	uint32_t (*management_room)(struct scsi_link *link);
	/* Sends the slot's `function`. Its answer goes to scsi_link_managed, and then the slot completes. */
	void (*manage)(struct scsi_link *link, uint32_t slot);
	/* The target has given the command or request up. Completes it as SCSI_ABORTED, unless it has its
	 * answer. */
	void (*aborted)(struct scsi_link *link, uint32_t slot);
	/*
	 * For an unanswered command that sends no data. Returns whether its buffer is now out of reach,
	 * whatever the target does. If so, the slot gets another command, to take the answer.
	 */
	bool (*detach)(struct scsi_link *link, uint32_t slot);
	/* Makes the target send some message. The previous ping may still be unanswered. */
	void (*ping)(struct scsi_link *link);
	/* Called with no command outstanding; ends in scsi_link_closed. */
	void (*logout)(struct scsi_link *link);
	/* Idempotent; ends in scsi_link_closed. */
	void (*close)(struct scsi_link *link, const char *reason);
};

struct scsi_slot {
	struct scsi_command *command;
	struct scsi_queue *queue;
	uint64_t sent_at;
	uint32_t tag; /* the slot's number in the low byte, under a generation; the top bit is never set */
	uint32_t aborted_tag; /* the last that was aborted here; the target may still send a message for it */
	uint32_t subject_tag; /* of the command that SCSI_ABORT_TASK is for */
	uint16_t marks;       /* enum slot_mark; 0 while the slot is free */
	uint8_t function;     /* enum scsi_function */
	uint8_t overdue_ticks;
};

/* What entitles a queue's next command to room on the link. The first is served first. */
enum scsi_claim {
	CLAIM_PROBE,         /* a probe of a LUN that has answered lately */
	CLAIM_NEW_PROBE,     /* of one that has not been asked lately */
	CLAIM_NEW_SHARE,     /* I/O of such a LUN, within its share */
	CLAIM_SUSPECT_PROBE, /* a probe of a LUN whose I/O has stalled */
	CLAIM_FIRST_TRIAL,   /* a stalled queue has nothing outstanding */
	CLAIM_TRIAL,         /* it has, but other commands might still work */
	CLAIM_SHARE,         /* I/O of a LUN that has answered lately, within its share */
	CLAIM_NEW_LOAN,      /* beyond the share, before the first answer */
	CLAIM_LOAN,
	CLAIM_NONE,
};

/* The queues that wait with one kind of claim, and the terms on which they are served. */
struct scsi_claimants {
	struct list queues;
	uint32_t keep;          /* this much room must be left for others */
	uint32_t most_doubtful; /* the link's `doubtful` must be less */
};

/* One LUN's I/O, or its probes. They are apart because a LUN may answer one kind and not the other. */
struct scsi_queue {
	struct list waiting; /* by `sequence` */
	uint32_t sent;
	uint32_t open;  /* `depth` while nothing else holds the queue back, or else 0 */
	uint32_t depth; /* what the LUN takes without answering BUSY or TASK SET FULL */
	bool answered;  /* since the last watch */
	bool active;    /* it has answered in the last seconds */
	bool proven;    /* the same, or since other LUNs stalled */
	bool stalled;   /* it has answered nothing for longer than `stall_after` */
	bool paused;
	bool refused; /* since the last watch */
	bool is_probes;
	enum scsi_claim claim;
	struct list_node node; /* among the claimants, unless `claim` is CLAIM_NONE */
	struct list_node pause_node;
	struct scsi_lun *lun;
	uint32_t answers; /* since `depth` last changed */
	uint32_t trials, failed_trials;
	/* Ticks of the watch without an answer: all, those with commands, and those with some outstanding. */
	uint32_t idle, silent, unanswered;
	uint32_t stall_after; /* for `unanswered` */
	uint32_t stalled_ticks;
};

/* What a link knows of a LUN. It is made at the LUN's first probe, and freed after a time of disuse. */
struct scsi_lun {
	struct scsi_lun *next;
	/* In the slots of task management and of detached commands. It also holds the LUN's address. */
	struct scsi_command stand_in;
	struct scsi_queue io, probes;
	struct list_node node;
	struct scsi_link *link;
	uint32_t users, unused_ticks;
	bool exported;  /* it has a share, which outlasts a short time without users */
	bool inherited; /* it stalled on the link before this one, and has not answered since */

	uint32_t managing;
	uint32_t abort_slot;    /* the request that the next abort waits for, or SCSI_NO_SLOT */
	uint32_t failing_ticks; /* since its commands timed out, or an abort last worked */
	enum {
		RESET_UNTRIED,
		RESET_DUE,
		RESET_SENT,
		RESET_REFUSED
	} reset;
	bool lacks_abort;  /* as the answer to its last abort said */
	bool is_resetting; /* it gets no commands meanwhile */
	struct scsi_lun_overdue {
		bool timed_out, abort_refused;
		bool holds_io; /* some that should have ended could not be detached */
		uint8_t ticks;
	} overdue; /* within one watch */
};

#define SCSI_LUN_BUCKETS 256

enum scsi_link_state {
	SCSI_LINK_UP,
	SCSI_LINK_DRAINING, /* a logout waits for the commands already sent */
	SCSI_LINK_LOGGING_OUT,
	SCSI_LINK_CLOSED,
};

struct scsi_link {
	const struct scsi_link_ops *ops;
	struct reactor *reactor;
	enum scsi_link_state state;
	uint64_t id;          /* names it in fences; its owner sets it, and `changed` */
	uint64_t session_key; /* the owner's too: the same for all links to one portal and target; not 0 */
	struct reason name;   /* the owner's too: that of the path, for the log */
	unsigned events;      /* ISERD_LINK_* not yet taken by the owner */
	struct reason end;    /* why it closed */
	void (*changed)(struct scsi_link *link);
	/* The owner's too: the LUN has lost a write that it had acknowledged. */
	void (*deferred_error)(struct scsi_link *link, const uint8_t lun[8]);
	void *owner;
	struct list users; /* of struct scsi_link_user */

	struct scsi_lun *luns[SCSI_LUN_BUCKETS]; /* chains, by the low byte of the LUN's number */
	struct list all_luns;
	struct scsi_lun target; /* for REPORT LUNS, and for any LUN that memory was short for */
	uint32_t listed_luns;   /* as many as the target lists */
	uint32_t exported_luns;

	struct scsi_claimants claimants[CLAIM_NONE];
	uint32_t claims;              /* a bit for each list in `claimants` that may have a queue */
	uint32_t share;               /* the commands that each exported LUN is sure of */
	uint32_t reserve;             /* the room that is not lent */
	uint32_t doubtful;            /* commands that are late, or were sent to a LUN not known to answer */
	uint32_t trials, most_trials; /* commands that were sent to stalled queues */
	bool newest_first;
	struct list paused; /* queues, until `resume` */
	struct timer resume;

	uint32_t submitted;
	uint32_t load;              /* commands waiting or sent */
	uint32_t depth, free_count; /* slots */
	uint8_t free_slots[SCSI_LINK_DEPTH];
	struct scsi_slot slots[SCSI_LINK_SLOTS];

	struct iserd_link_timeouts timeouts;
	struct timer tick;
	uint8_t silent_ticks;
	bool awaits_message;  /* beside `silent_ticks`, so that one store clears both */
	uint64_t progress_at; /* when a command was last sent or completed */
	struct timer watch;   /* runs while any LUN is in use */
	/* Since the last watch: a LUN that has not stalled met a full target; even with no other command. */
	bool was_refused, was_shut_out;
	bool served_new; /* since then, a LUN that had not been asked lately got room */
	uint32_t blocked_ticks;
	uint32_t trial_ticks; /* ticks that a trial gets at least, since other LUNs were that slow */
	uint32_t managing, most_managing; /* task management requests */
	uint32_t management_keep;         /* the room that they must leave */
	struct iserd_io_stats stats;
	struct iserd_link_rdma rdma; /* the transport sets it, if it runs on a fabric */
};

/* It starts zeroed but for its callbacks, and may join one link after another. */
struct scsi_link_user {
	struct list_node node;
	struct scsi_lun *lun;
	bool was_stalled; /* when it last left a link that it shared */
	/* The link stops taking commands. This runs before any of the user's commands is handed back. */
	void (*link_down)(struct scsi_link_user *user);
	/* Some command has met a unit attention on this LUN. The user may leave. */
	void (*attention)(struct scsi_link_user *user, const uint8_t lun[8]);
	/* Optional: any of the target's LUNs may be another disk by now. */
	void (*doubt)(struct scsi_link_user *user);
	/*
	 * Optional: whether another path to the disk has answered since this one went silent. Only then is it
	 * worth ending a session that others use, for the sake of commands that cannot be aborted.
	 */
	bool (*has_alternative)(struct scsi_link_user *user);
	/* Optional: whether the user may have commands for this disk on another link. */
	bool (*has_other_link)(struct scsi_link_user *user);
};

/* Gives the LUN a share of the link, which is up. */
void scsi_link_join(struct scsi_link *link, struct scsi_link_user *user, const uint8_t address[8]);
/* Harmless if the user is on no link. */
void scsi_link_leave(struct scsi_link_user *user);
/* If the target has more than one LUN, some room is kept for those that are not exported yet. */
void scsi_link_set_listed_luns(struct scsi_link *link, uint32_t count);
/* Has each user check its disk before it next uses it. */
void scsi_link_doubt_luns(struct scsi_link *link);

/*
 * Only on a link that is up. `done` never runs inside this call. While the LUN makes progress, a command
 * that meets BUSY or TASK SET FULL is sent again a few times, before any that was submitted later.
 */
void scsi_link_submit(struct scsi_link *link, struct scsi_command *command);
/* Completes, as SCSI_UNSENT, the LUN's I/O that has not been sent yet. The rest will not be sent again. */
void scsi_link_recall(struct scsi_link *link, const uint8_t lun[8]);
/* The same, and the I/O that has been sent is aborted without waiting for its timeout. */
void scsi_link_withdraw(struct scsi_link *link, const uint8_t lun[8]);
/* A target reports each unit attention to one command only. Its sender calls this to tell all users. */
void scsi_link_share_attention(struct scsi_link *link, const uint8_t lun[8]);
/* Lets the commands already sent finish, then logs out. */
void scsi_link_logout(struct scsi_link *link);

/* The rest is for transports. `link` is zeroed. `depth` is clamped to 1..SCSI_LINK_DEPTH. */
void scsi_link_init(struct scsi_link *link, struct reactor *reactor, const struct scsi_link_ops *ops,
		    const struct iserd_link_timeouts *timeouts, uint32_t depth);

/* Call this on every message from the target. */
static inline void scsi_link_heard(struct scsi_link *link)
{
	link->silent_ticks = 0;
	link->awaits_message = false;
}

/* The slot of the outstanding command with this tag, or SCSI_NO_SLOT. */
static inline uint32_t scsi_link_find(const struct scsi_link *link, uint32_t tag)
{
	uint32_t slot = tag & 0xff;
	return link->slots[slot].command && link->slots[slot].tag == tag ? slot : SCSI_NO_SLOT;
}

/* Whether this is the tag of an aborted command, whose last messages may have been on their way. */
static inline bool scsi_link_was_aborted(const struct scsi_link *link, uint32_t tag)
{
	return tag && link->slots[tag & 0xff].aborted_tag == tag;
}

/*
 * How many commands the slot's LUN has outstanding, which the fabric uses to decide on batching. Those of
 * other LUNs do not count, since they may hang. Large commands get 0: batching only helps small ones.
 */
static inline uint8_t scsi_slot_depth(const struct scsi_slot *slot)
{
	return slot->command->length <= 16 * KIB ? (uint8_t)slot->queue->sent : 0;
}

void scsi_link_serve_claims(struct scsi_link *link);

/* Sends waiting commands; call it when the window may have opened. */
static inline void scsi_link_pump(struct scsi_link *link)
{
	if (link->claims)
		scsi_link_serve_claims(link);
}

/* The command's outcome is set, and neither the device nor the target can touch its buffer any more. */
void scsi_link_complete(struct scsi_link *link, uint32_t index);
/* The LUN that the task management request in this slot is for. Only while it is being sent. */
const uint8_t *scsi_link_managed_lun(const struct scsi_link *link, uint32_t slot);
/* The target has answered the task management request in this slot. */
void scsi_link_managed(struct scsi_link *link, uint32_t slot, enum scsi_function_response response);
/* Passes ISERD_LINK_* on to the control plane. */
void scsi_link_notify(struct scsi_link *link, unsigned events);
/* For sense data that belongs to no command of the link's: that of an event or of a ping. */
void scsi_link_take_sense(struct scsi_link *link, const uint8_t lun[8], const uint8_t *sense,
			  uint32_t length);
/* The transport no longer touches any buffer. This completes every command, and then tells the owner. */
void scsi_link_closed(struct scsi_link *link, const char *reason);

/* Reads fixed or descriptor sense data, of any length, into the command. */
void scsi_command_set_sense(struct scsi_command *command, const uint8_t *sense, uint32_t length);
