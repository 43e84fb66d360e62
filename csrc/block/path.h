/*
 * The paths from a volume to its remote disk: block commands go in, and outcomes come out.
 *
 * scsi/path.h is the only implementation, so the volume calls it directly. Paths are numbered from 0 to
 * ISERD_ROUTES - 1. The owner of the volume brings them up, and then tells the volume.
 */
#pragma once

#include "base/log.h"
#include "block/request.h"
#include "iserd/initiator.h"

/* The ways to serve a range, as bits. Of those that suit a request, the volume uses the lowest. */
enum block_method {
	METHOD_NONE = 0,
	METHOD_UNMAP = 1,
	METHOD_WRITE_SAME_UNMAP = 2,
	METHOD_WRITE_SAME = 4,
	METHOD_TRANSFER = 8, /* a read or a write; also stands for the operations that have no choice */
};

/* docs/errors.md says which answer has which outcome, and what the volume then does. */
enum block_outcome {
	BLOCK_DONE,
	BLOCK_RESEND,      /* it never left, or the answer may come from another disk */
	BLOCK_UNANSWERED,  /* the link ended after it left, so it may still take effect */
	BLOCK_TIMED_OUT,   /* it has been aborted for lack of an answer */
	BLOCK_BUSY,        /* it was not run, for lack of room */
	BLOCK_NOT_READY,   /* it was not run, for a reason that passes */
	BLOCK_PATH_ERROR,  /* it was aborted, or damaged on its way */
	BLOCK_CHANGED,     /* the disk has changed, and the path is now down */
	BLOCK_RETRY,       /* the answer says nothing about this command; worth a few more tries */
	BLOCK_UNREACHABLE, /* the target cannot use its store: on this path, for now, or for these blocks */
	BLOCK_IO_ERROR,    /* it would fail again on this path, and the disk's store is at fault */
	BLOCK_FAILED,      /* it would fail again on any path */
};

/* Whether an answer is a reason to validate the path again. */
enum block_probe {
	PROBE_NOT,
	PROBE_MEANWHILE, /* the path goes on carrying I/O */
	PROBE_FIRST,     /* the path should carry nothing until then */
	PROBE_AND_START, /* the same, and the disk must be started */
};

/* What a failure may also mean. The volume tries to work around that before it acts on the outcome. */
enum block_refusal {
	REFUSED_NOTHING,
	REFUSED_LENGTH,  /* the command may be too long */
	REFUSED_FIELD,   /* it may be too long, or the disk may lack its method */
	REFUSED_OPCODE,  /* the disk lacks the command */
	REFUSED_VAGUELY, /* a flush failed with no reason, so the disk may have no cache */
};

struct block_result {
	enum block_outcome outcome;
	enum block_refusal refusal;
	enum block_probe probe;
	/* If the request fails of this: its errno value, the cause for the record, and the words for the log.
	 */
	int error;
	enum iserd_export_cause cause;
	const char *problem;
};

/* For a flush: whether the answer may be the store's only report of lost writes. */
static inline bool block_result_is_store_error(const struct block_result *result)
{
	return result->outcome == BLOCK_IO_ERROR || result->probe == PROBE_MEANWHILE ||
	       result->cause == ISERD_EXPORT_NO_SPACE;
}

/* The room in `data` that METHOD_UNMAP and BLOCK_STATUS need for the path's own lists. */
#define BLOCK_LIST_SIZE 4088

struct block_command {
	enum block_op op; /* zeroes that are written out are a BLOCK_WRITE */
	enum block_method method;
	uint64_t offset, length; /* in bytes; a range inside one block stands for that whole block */
	uint8_t *data;           /* in the link's arena; one block of zeroes for the WRITE_SAME methods */
	bool fua;
	bool urgent; /* it goes ahead of the disk's other commands that wait for the link */
	void (*done)(struct block_command *command, const struct block_result *result);
	uint64_t link;       /* set by the path: the ID of the link that took the command */
	uint64_t driver[16]; /* private to the path */
};

enum block_path_end {
	PATH_CLOSED,     /* by the volume or its owner */
	PATH_CHANGED,    /* the disk reported a change, so the path must be validated again */
	PATH_LOGGED_OUT, /* the link is ending in good order */
	PATH_LOST,
};

/* The volume fills this in. */
struct block_paths {
	const struct iserd_volume_args *disk;
	void *user;
	/* Runs before any of that path's commands comes back because of it. */
	void (*path_down)(void *user, uint32_t index, enum block_path_end why);
	/* The disk has lost a write that it had acknowledged. It does not say which. */
	void (*write_lost)(void *user);
	/* Whether this path is known to be at fault for its silence, because another one works. */
	bool (*is_mute)(void *user, uint32_t index);
	/* The path stays up, but may lead to another disk by now. */
	void (*doubt)(void *user, uint32_t index);
};

/* Only on a path that is up. `done` never runs inside this call. */
void block_path_submit(struct block_paths *paths, uint32_t index, struct block_command *block);
/* The same for a command that reads the first `length` bytes of the page in which the disk names itself. */
void block_path_identify(struct block_paths *paths, uint32_t index, struct block_command *block);
/* The same for a command that does nothing. Its answer brings what the disk has to report on this path. */
void block_path_test(struct block_paths *paths, uint32_t index, struct block_command *block);
/* How many commands the path's link has queued or sent, for any disk. Only on a path that is up. */
uint32_t block_path_load(struct block_paths *paths, uint32_t index);
/* Takes the path down, if it is up. Its commands end with BLOCK_RESEND unless the link fails them. */
void block_path_close(struct block_paths *paths, uint32_t index);
/* The same, as PATH_CHANGED. */
void block_path_invalidate(struct block_paths *paths, uint32_t index, bool needs_start);
/* Ends the commands that have not left yet with BLOCK_RESEND. Only on a path that is up, and it stays up. */
void block_path_recall(struct block_paths *paths, uint32_t index);
/* The same, and begins to abort those that have left. */
void block_path_withdraw(struct block_paths *paths, uint32_t index);

/* For a BLOCK_STATUS that is done. Returns how many extents it wrote, from 0 to `room`. */
uint32_t block_command_extents(const struct block_command *block, struct block_extent *extents,
			       uint32_t room);
/* For a command that has ended. */
struct iserd_answer block_command_answer(const struct block_command *block);
/* Names such a command and its answer, for the log. */
struct reason block_command_describe(const struct block_command *block);
