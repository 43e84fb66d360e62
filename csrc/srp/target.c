/* An SRP channel at the target: its login, the dispatch of IUs, the target's own requests, and its end. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "srp/target_internal.h"

/* Receives beyond the request limit: for the answer to a request of ours, and for a logout. */
#define EXTRA_RECEIVES 2
/* A response and a transfer for each command, and the spares. */
#define SEND_DEPTH (2 * TARGET_QUEUE_DEPTH + TARGET_SPARES)

/* The target's own requests. */

static void send_due_request(struct srp_session *session);

static void on_request_sent(struct fabric_work *work)
{
	struct srp_session *session = container_of(work, struct srp_session, request_work);
	session->request_is_unsent = false;
	send_due_request(session);
}

static uint32_t put_announcement(uint8_t *iu, uint64_t tag)
{
	struct disk_task notice;
	disk_task_set_sense(&notice, SCSI_UNIT_ATTENTION, ASC_REPORTED_LUNS_CHANGED);
	srp_start_unit(iu, SRP_EVENT_SIZE, SRP_EVENT_REQUEST, tag);
	put_be32(iu + SRP_EVENT_SENSE_LENGTH, notice.sense_length);
	memcpy(iu + SRP_EVENT_SIZE, notice.sense, notice.sense_length);
	return SRP_EVENT_SIZE + notice.sense_length;
}

/* Every initiator must answer a credit request, so it also serves as a ping. */
static void send_due_request(struct srp_session *session)
{
	if (session->awaited_response || session->request_is_unsent || !session->channel->established ||
	    !(session->credit_request_is_due || session->announcement_is_due))
		return;
	uint32_t size = SRP_HEADER_SIZE;
	if (session->announcement_is_due)
		size = put_announcement(session->request, ++session->request_tag);
	else
		srp_start_unit(session->request, size, SRP_CREDIT_REQUEST, ++session->request_tag);
	/* Both kinds carry credits. */
	put_be32(session->request + SRP_CREDIT_DELTA, session->owed);
	session->granted += session->owed;
	session->owed = 0;
	session->awaited_response = session->announcement_is_due ? SRP_EVENT_RESPONSE : SRP_CREDIT_RESPONSE;
	session->credit_request_is_due = session->announcement_is_due = false;
	session->request_is_unsent = true;
	session->request_receipt = session->receipt;
	session->request_work = (struct fabric_work){.opcode = FABRIC_SEND,
						     .head = session->request,
						     .head_length = size,
						     .done = on_request_sent};
	fabric_post(session->channel->fabric, &session->request_work);
}

static void on_request_answered(struct srp_session *session, const uint8_t *iu)
{
	uint64_t tag = get_be64(iu + SRP_TAG);
	if (iu[0] != session->awaited_response || tag != session->request_tag) {
		fabric_close(session->channel->fabric,
			     "the initiator answered a request that is not outstanding (tag 0x%" PRIx64 ")",
			     tag);
		return;
	}
	session->awaited_response = 0;
	target_session_confirm(&session->base, session->request_receipt);
	send_due_request(session);
}

static void ask_receipt(struct target_session *base, uint64_t receipt)
{
	struct srp_session *session = srp_session_of(base);
	session->credit_request_is_due |= receipt != session->receipt;
	session->receipt = receipt;
	send_due_request(session);
}

static void ping(struct target_session *base, bool is_silent)
{
	srp_session_of(base)->credit_request_is_due |= is_silent;
	send_due_request(srp_session_of(base));
}

/* No response may be due that could carry the credit, so `send_credits` follows in this turn. */
static void set_aside(struct target_task *base)
{
	srp_session_of(base->session)->owed++;
	srp_session_of(base->session)->credit_request_is_due = true;
}

static void send_credits(struct target_session *base)
{
	send_due_request(srp_session_of(base));
}

static void close_session(struct target_session *base, const char *reason)
{
	srp_target_close(srp_session_of(base)->channel, reason);
}

static void timed_out(struct target_session *base, uint32_t seconds, const char *reason)
{
	(void)seconds;
	close_session(base, reason);
}

void srp_target_set_access(struct srp_target *channel, const struct disk_access *access, bool announce)
{
	struct srp_session *session = channel->session;
	if (!session || srp_target_is_closing(channel))
		return;
	target_session_set_access(&session->base, access);
	session->announcement_is_due |= announce;
	send_due_request(session);
}

static void on_received(struct fabric_conn *fabric, const uint8_t *iu, uint32_t size)
{
	struct srp_session *session = ((struct srp_target *)fabric->owner)->session;
	target_session_heard(&session->base);
	if (likely(size >= SRP_COMMAND_SIZE && iu[0] == SRP_COMMAND))
		srp_handle_command(session, iu, size);
	else if (size >= SRP_MANAGEMENT_SIZE && iu[0] == SRP_MANAGEMENT)
		srp_handle_management(session, iu);
	else if (size < SRP_HEADER_SIZE || iu[0] == SRP_COMMAND || iu[0] == SRP_MANAGEMENT)
		fabric_close(fabric, "the initiator sent an IU of only %u bytes", size);
	else if (iu[0] == SRP_CREDIT_RESPONSE || iu[0] == SRP_EVENT_RESPONSE)
		on_request_answered(session, iu);
	else if (iu[0] == SRP_INITIATOR_LOGOUT)
		fabric_close(fabric, "the initiator logged out");
	else
		fabric_close(fabric, "the initiator sent an IU of the unexpected type 0x%02x", iu[0]);
}

/* The login, and the session that it starts. */

void srp_target_reject(struct srp_target *channel, uint32_t rejection)
{
	uint8_t iu[SRP_LOGIN_REJECT_SIZE];
	fabric_reject(channel->fabric, iu, srp_put_login_reject(iu, channel->request.tag, rejection));
}

static void on_requested(struct fabric_conn *fabric, const uint8_t *private_data, uint32_t length)
{
	struct srp_target *channel = fabric->owner;
	uint32_t rejection = srp_get_login_request(&channel->request, private_data, length, &channel->reason);
	if (rejection) {
		srp_target_reject(channel, rejection);
		return;
	}
	channel->requested = true;
	channel->changed(channel);
}

static void free_session(struct srp_session *session)
{
	srp_pool_leave(session->pool);
	free(session);
}

static void ended(struct target_session *base)
{
	struct srp_target *channel = srp_session_of(base)->channel;
	free_session(channel->session);
	channel->session = NULL;
	channel->changed(channel);
}

static const struct target_transport transport = {
	.task_size = sizeof(struct srp_task),
	.fetch_data = srp_fetch_data,
	.send_data = srp_send_data,
	.send_status = srp_send_status,
	.discard = srp_discard,
	.managed = srp_managed,
	.set_aside = set_aside,
	.ask_receipt = ask_receipt,
	.ping = ping,
	.timed_out = timed_out,
	.close = close_session,
	.queues_served = send_credits,
	.ended = ended,
};

static int get_resources(struct srp_session *session, const struct srp_target *channel,
			 struct disk_queue *disk, const struct disk_access *access)
{
	int error = srp_pool_join(&session->pool, channel, disk);
	if (error)
		return error;
	session->base = (struct target_session){
		.transport = &transport,
		.reactor = channel->fabric->reactor,
		.close_reason = &channel->fabric->reason,
		.fabric = channel->fabric,
		.first_buffers = &session->pool->buffers,
		.staging_size = SRP_IU_MAX,
		.queues_data = true,
		.queues_status = true,
		/*
		 * By SAM, a reset ends its own channel's commands without a status. But Linux's initiator
		 * would then wait for each to time out, whereas on TASK ABORTED it retries at once.
		 */
		.reports_aborts = true,
	};
	struct disk_port port;
	disk_port_srp(&port, channel->request.login.initiator_port);
	return target_session_init(&session->base, disk, &port, access);
}

void srp_target_accept(struct srp_target *channel, struct disk_queue *disk, const struct disk_access *access,
		       bool closed_channels)
{
	struct srp_session *session = calloc(1, sizeof *session);
	int error = session ? get_resources(session, channel, disk, access) : ENOMEM;
	if (error) {
		if (session)
			free_session(session);
		reason_set(&channel->reason, "cannot get a channel's memory: %s", errno_text(error));
		srp_target_reject(channel, ISERD_SRP_NO_RESOURCES);
		return;
	}
	channel->session = session;
	session->channel = channel;
	session->closed_channels = closed_channels;
	for (size_t i = 0; i < TARGET_SPARES; i++)
		list_append(&session->base.spares, &session->spares[i].node);
	fabric_accept(channel->fabric,
		      &(struct fabric_params){
			      .memory = {.arena = session->pool->buffers.arena,
					 .receive_size = channel->request.login.max_iu,
					 .receive_count = TARGET_QUEUE_DEPTH + EXTRA_RECEIVES},
			      .max_receives = TARGET_QUEUE_DEPTH + EXTRA_RECEIVES,
			      .send_depth = SEND_DEPTH,
			      .reads = true,
		      });
}

static uint32_t introduce(struct fabric_conn *fabric, uint8_t private_data[FABRIC_PRIVATE_MAX])
{
	const struct srp_target *channel = fabric->owner;
	struct srp_session *session = channel->session;
	session->granted = session->limit =
		min32(max32(fabric->max_receives, EXTRA_RECEIVES + 1) - EXTRA_RECEIVES, TARGET_QUEUE_DEPTH);
	return srp_put_login_response(private_data,
				      &(struct srp_login_response){
					      .tag = channel->request.tag,
					      .request_limit = session->limit,
					      .max_iu = channel->request.login.max_iu,
					      .max_reply = SRP_REPLY_MAX,
					      .formats = ISERD_SRP_DIRECT | ISERD_SRP_INDIRECT,
					      .closed_channels = session->closed_channels,
					      .kept_channels = channel->request.login.multi_channel,
					      .immediate_data = channel->request.immediate_offset != 0,
				      });
}

static void on_established(struct fabric_conn *fabric, const uint8_t *private_data, uint32_t length)
{
	(void)private_data;
	(void)length;
	struct srp_target *channel = fabric->owner;
	channel->established = true;
	target_session_start_watchdog(&channel->session->base);
	channel->changed(channel);
}

static void on_closed(struct fabric_conn *fabric, const char *reason)
{
	struct srp_target *channel = fabric->owner;
	reason_set(&channel->reason, "%s", reason);
	channel->fabric = NULL;
	channel->closed = true;
	/* The session has not begun to drain, so `ended` cannot run inside this call. */
	if (channel->session)
		target_session_closed(&channel->session->base);
	channel->changed(channel);
}

void srp_target_close(struct srp_target *channel, const char *reason)
{
	if (channel->fabric)
		fabric_close(channel->fabric, "%s", reason);
}

static const struct fabric_handler handler = {
	.requested = on_requested,
	.introduce = introduce,
	.established = on_established,
	.received = on_received,
	.closed = on_closed,
};

void srp_target_take(struct srp_target *channel, struct fabric_conn *fabric)
{
	fabric->handler = &handler;
	fabric->owner = channel;
	channel->fabric = fabric;
}

bool srp_target_adopt(struct srp_target *channel, struct reactor *reactor, int fd, bool crc,
		      struct reason *why)
{
	channel->fabric = fabric_adopt(reactor, fd, crc, &handler, channel, why);
	return channel->fabric != NULL;
}
