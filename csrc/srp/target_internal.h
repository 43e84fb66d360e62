/*
 * SRP as a transport of scsi/target_session.h. target.c has the login and the target's own requests,
 * target_task.c the credits, responses and task management, and target_command.c commands and their data.
 *
 * Each credit is with the initiator, with a request that has no response yet, or owed. Responses that have
 * not been sent are bounded by the same limit, so TARGET_TASKS, which is twice that, always suffice.
 * A request that is set aside returns its credit early, and the session adds a task for it.
 */
#pragma once

#include "scsi/target_session.h"
#include "srp/target_pool.h"

#define SRP_REPLY_MAX (SRP_RESPONSE_SIZE + DISK_SENSE_MAX)

/* One RDMA Read or Write. */
struct srp_rdma {
	struct fabric_work work;
	struct srp_task *task;
	struct list_node node; /* a spare's, while it is free */
};

struct srp_task {
	struct target_task base;
	struct srp_buffer remote; /* the initiator's buffer in the command's direction */
	uint32_t entry;           /* the offset in the table of the next descriptor to use */
	struct srp_rdma last_rdma;
	struct fabric_work send;
	uint8_t reply[SRP_REPLY_MAX];
};

struct srp_session {
	struct target_session base;
	struct srp_target *channel;
	struct srp_pool *pool;
	bool closed_channels; /* for the login response */

	uint32_t limit, granted, owed; /* credits */
	uint32_t responding;           /* responses that have been posted and not yet sent */

	/* The target may have one request of its own outstanding. */
	struct fabric_work request_work;
	uint8_t request[SRP_REPLY_MAX];
	uint64_t request_tag;
	uint64_t receipt, request_receipt; /* the latest that is due, and the one that the answer confirms */
	uint8_t awaited_response;          /* enum srp_opcode, or 0 */
	bool request_is_unsent, credit_request_is_due, announcement_is_due;

	struct srp_rdma spares[TARGET_SPARES];
};

static inline struct srp_task *srp_task_of(struct target_task *base)
{
	return container_of(base, struct srp_task, base);
}

static inline struct srp_session *srp_session_of(struct target_session *base)
{
	return container_of(base, struct srp_session, base);
}

/* target_task.c */

/* Spends a credit. NULL if the initiator had none, and then the channel closes. */
struct target_task *srp_take_task(struct srp_session *session, const uint8_t *iu);
bool srp_send_status(struct target_task *base);
void srp_discard(struct target_task *base);
void srp_handle_management(struct srp_session *session, const uint8_t *iu);
void srp_managed(struct target_task *base, enum target_outcome outcome);

/* target_command.c */

void srp_handle_command(struct srp_session *session, const uint8_t *iu, uint32_t size);
void srp_fetch_data(struct target_task *base);
bool srp_send_data(struct target_task *base);
