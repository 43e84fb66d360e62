/*
 * A queue's life (queue.c) and its requests (requests.c).
 *
 * Each of the kernel's tags has one command in the ring at a time, whose completion brings the tag's next
 * request.
 *
 *   FETCHING --> WAITING --> COPYING (writes only) --> IN_VOLUME --> COMMITTING --> FETCHING
 */
#pragma once

#include "ublk/driver.h"
#include "ublk/ublk.h"

enum ublk_tag_state {
	UBLK_TAG_ENDED,    /* the kernel has no command for it, and sends nothing more */
	UBLK_TAG_FETCHING, /* for its next request */
	UBLK_TAG_WAITING,  /* for a buffer, or for the next server */
	UBLK_TAG_COPYING,  /* the kernel is to fill its buffer */
	UBLK_TAG_IN_VOLUME,
	UBLK_TAG_COMMITTING, /* its answer has not been submitted, so the kernel may yet read its buffer */
};

struct ublk_tag {
	struct volume_request request;
	struct ublk_queue *queue;
	struct buffer buffer;
	struct list_node node; /* in `waiting` or `unsubmitted` */
	enum ublk_tag_state state;
	bool is_admitted;
	bool needs_data; /* the kernel takes no answer before it has been asked for the write's data */
	uint16_t number;
};

struct ublk_queue {
	struct volume_client client;
	struct reactor *reactor;
	struct io_uring ring;
	struct watch watch;
	struct poller poller;
	struct task enter, settle, leftover;
	struct timer retry;

	uint16_t index;
	const struct ublksrv_io_desc *descriptors; /* by tag; the kernel writes them */

	bool is_attached; /* `client` is in use */
	bool is_serving;  /* the volume takes new requests */
	bool fails, is_closed;
	uint32_t live_tags;
	struct list waiting;     /* oldest first */
	struct list unsubmitted; /* in the order of their entries in the ring */

	void (*ended)(void *owner, int error);
	void *owner;

	struct ublk_tag tags[UBLK_DEPTH];
};

/* The queue passes nothing more to its volume. */
void ublk_end(struct ublk_queue *queue, int error);

/* Queues the first command of every tag. */
void ublk_fetch_all(struct ublk_queue *queue);
/* Submits the commands that are queued, and starts the requests that have come. */
void ublk_enter(struct ublk_queue *queue);
