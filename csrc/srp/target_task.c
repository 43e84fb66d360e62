/* An SRP channel's credits, responses and task management. */
#include "srp/target_internal.h"

struct target_task *srp_take_task(struct srp_session *session, const uint8_t *iu)
{
	if (unlikely(!session->granted)) {
		fabric_close(session->channel->fabric, "the initiator overran its request limit of %u",
			     session->limit);
		return NULL;
	}
	session->granted--;
	return target_task_take(&session->base, get_be64(iu + SRP_TAG));
}

/* The next response returns the credit of a command that gets none. */
void srp_discard(struct target_task *base)
{
	srp_session_of(base->session)->owed += !base->set_aside;
}

static void on_reply_sent(struct fabric_work *work)
{
	struct target_task *base = &container_of(work, struct srp_task, send)->base;
	srp_session_of(base->session)->responding--;
	target_task_free(base);
}

/* Sends `reply` with the credits that are owed. False if too many responses are unsent. */
static bool send_reply(struct target_task *base)
{
	struct srp_session *session = srp_session_of(base->session);
	struct srp_task *task = srp_task_of(base);
	if (unlikely(session->responding == session->limit))
		return false;
	base->state = TARGET_RESPONDING;
	session->responding++;
	uint32_t credits = session->owed + !base->set_aside;
	session->granted += credits;
	session->owed = 0;
	INVARIANT(session->granted <= session->limit);
	put_be32(task->reply + SRP_CREDIT_DELTA, credits);
	task->send = (struct fabric_work){
		.opcode = FABRIC_SEND,
		.unhurried = task->base.buffers && target_response_is_unhurried(base->session),
		.head = task->reply,
		.head_length = SRP_RESPONSE_SIZE + get_be32(task->reply + SRP_RESPONSE_DATA_LENGTH) +
			       get_be32(task->reply + SRP_RESPONSE_SENSE_LENGTH),
		.done = on_reply_sent,
	};
	fabric_post(session->channel->fabric, &task->send);
	return true;
}

static void put_residual(uint8_t *reply, bool is_in, uint32_t moved, uint32_t expected)
{
	if (likely(moved == expected))
		return;
	if (moved > expected)
		reply[SRP_RESPONSE_FLAGS] |= is_in ? SRP_IN_OVERFLOW : SRP_OUT_OVERFLOW;
	else
		reply[SRP_RESPONSE_FLAGS] |= is_in ? SRP_IN_UNDERFLOW : SRP_OUT_UNDERFLOW;
	put_be32(reply + (is_in ? SRP_RESPONSE_IN_RESIDUAL : SRP_RESPONSE_OUT_RESIDUAL),
		 moved > expected ? moved - expected : expected - moved);
}

bool srp_send_status(struct target_task *base)
{
	const struct disk_task *disk = &base->disk;
	uint8_t *reply = srp_task_of(base)->reply;
	uint32_t moved_in = disk->direction == SCSI_DATA_IN ? disk->transferred : 0;
	srp_start_unit(reply, SRP_RESPONSE_SIZE, SRP_RESPONSE, base->tag);
	reply[SRP_RESPONSE_STATUS] = disk->status;
	put_residual(reply, true, moved_in, base->room);
	put_residual(reply, false, disk->transferred - moved_in, disk->offered);
	if (unlikely(disk->sense_length)) {
		reply[SRP_RESPONSE_FLAGS] |= SRP_HAS_SENSE;
		put_be32(reply + SRP_RESPONSE_SENSE_LENGTH, disk->sense_length);
		memcpy(reply + SRP_RESPONSE_SIZE, disk->sense, disk->sense_length);
	}
	return send_reply(base);
}

/* Task management. */

static void confirm(struct target_task *base, enum srp_response_code code)
{
	uint8_t *reply = srp_task_of(base)->reply;
	srp_start_unit(reply, SRP_RESPONSE_SIZE + SRP_RESPONSE_DATA_SIZE, SRP_RESPONSE, base->tag);
	reply[SRP_RESPONSE_FLAGS] = SRP_HAS_RESPONSE_DATA;
	put_be32(reply + SRP_RESPONSE_DATA_LENGTH, SRP_RESPONSE_DATA_SIZE);
	reply[SRP_RESPONSE_SIZE + SRP_RESPONSE_DATA_SIZE - 1] = (uint8_t)code;
	target_confirm(base, send_reply);
}

/* A command that ABORT TASK does not find has finished, and its response is ahead of this one. */
void srp_managed(struct target_task *base, enum target_outcome outcome)
{
	confirm(base,
		outcome == TARGET_NO_SUCH_LUN || outcome == TARGET_REJECTED ? SRP_FAILED : SRP_COMPLETE);
}

void srp_handle_management(struct srp_session *session, const uint8_t *iu)
{
	static const enum disk_function disk_functions[] = {
		[SRP_ABORT_TASK] = DISK_ABORT_TASK,
		[SRP_ABORT_TASK_SET] = DISK_ABORT_TASK_SET,
		[SRP_CLEAR_TASK_SET] = DISK_CLEAR_TASK_SET,
		[SRP_LUN_RESET] = DISK_LUN_RESET,
	};
	uint8_t function = iu[SRP_MANAGEMENT_FUNCTION];
	struct target_task *base = srp_take_task(session, iu);
	if (!base)
		return;
	if (function < ARRAY_SIZE(disk_functions) && disk_functions[function])
		target_manage(base, disk_functions[function], iu + SRP_LUN,
			      get_be64(iu + SRP_MANAGEMENT_TASK_TAG));
	else
		confirm(base, SRP_UNSUPPORTED);
}
