/* SCSI commands at an iSCSI target: their PDUs, data-out, data-in and status, over TCP and over iSER. */
#include "iscsi/target_internal.h"

#define ATTRIBUTE_MASK 0x07

/* ASC and ASCQ, all under ABORTED COMMAND (RFC 7143 11.4.7.2, SPC-4 annex D). */
enum transfer_error {
	ERROR_UNEXPECTED_UNSOLICITED_DATA = 0x0c0c,
	ERROR_INCORRECT_AMOUNT_OF_DATA = 0x0c0d,
	ERROR_NO_KEY = 0x0e03,
	ERROR_DATA_SEQUENCE = 0x4705,
	ERROR_DATA_OFFSET = 0x4b05,
};

static void set_error(struct iscsi_task *task, enum transfer_error error)
{
	if (!task->error)
		task->error = error;
}

/* NULL if all are in use. */
static struct iscsi_pdu *take_spare(struct target_session *session)
{
	struct iscsi_spare *spare = list_pop(&session->spares, struct iscsi_spare, node);
	return spare ? &spare->pdu : NULL;
}

/* iSER: moves the buffer from `offset` to `end` in one operation. */
static inline void post_rdma(struct iscsi_task *task, enum fabric_opcode opcode, uint32_t end,
			     void (*done)(struct fabric_work *work))
{
	struct target_task *base = &task->base;
	bool is_data_in = opcode == FABRIC_WRITE;
	/* The other fields are zero from the start, or the provider's. */
	task->rdma.opcode = opcode;
	task->rdma.data = base->buffer.data + base->offset;
	task->rdma.length = end - base->offset;
	task->rdma.remote_key = is_data_in ? task->read_key : task->write_key;
	task->rdma.remote_address = is_data_in ? task->read_address : task->write_address;
	task->rdma.done = done;
	base->offset = end;
	fabric_post(iscsi_task_conn(task)->fabric, &task->rdma);
}

/* Data-in and status. */

/* Makes `pdu` the next Data-In, and returns its data. */
static const uint8_t *start_data_in(struct iscsi_task *task, struct iscsi_pdu *pdu, uint32_t length,
				    unsigned flags)
{
	struct target_task *base = &task->base;
	iscsi_pdu_start(pdu, ISCSI_DATA_IN, flags, (uint32_t)base->tag);
	put_be32(pdu->bhs + BHS_TRANSFER_TAG, ISCSI_NO_TAG);
	put_be32(pdu->bhs + BHS_DATA_SN, task->data_sn++);
	put_be32(pdu->bhs + BHS_BUFFER_OFFSET, base->offset);
	base->offset += length;
	return base->buffer.data + base->offset - length;
}

bool iscsi_send_data(struct target_task *base)
{
	struct iscsi_task *task = iscsi_task_of(base);
	struct iscsi_conn *conn = iscsi_task_conn(task);
	/* The response follows the Write in order, so its completion covers both. */
	if (conn->is_iser)
		post_rdma(task, FABRIC_WRITE, base->outgoing, NULL);
	const uint32_t burst = conn->params.max_burst;
	while (base->offset < base->outgoing) {
		uint32_t left = base->outgoing - base->offset;
		uint32_t left_in_burst = min32(left, burst - base->offset % burst);
		uint32_t length = min32(left_in_burst, conn->params.max_send_segment);
		if (length == left && base->disk.status == SCSI_GOOD)
			break; /* the last segment goes with the status */
		struct iscsi_pdu *pdu = take_spare(base->session);
		if (!pdu)
			return false;
		unsigned flags = length == left_in_burst ? ISCSI_FINAL : 0;
		iscsi_send(conn, pdu, start_data_in(task, pdu, length, flags), length);
	}
	return true;
}

static void put_status(struct iscsi_task *task)
{
	const struct disk_task *disk = &task->base.disk;
	uint8_t *bhs = task->pdu.bhs;
	uint32_t moved = disk->transferred;
	uint32_t expected = disk->direction == SCSI_DATA_IN    ? task->base.room
			    : disk->direction == SCSI_DATA_OUT ? disk->offered
							       : task->expected;
	bhs[BHS_STATUS] = disk->status;
	if (likely(moved == expected))
		return;
	bhs[BHS_FLAGS] |= moved > expected ? ISCSI_OVERFLOW : ISCSI_UNDERFLOW;
	put_be32(bhs + BHS_RESIDUAL, moved > expected ? moved - expected : expected - moved);
}

uint32_t iscsi_wrap_sense(struct iscsi_task *task)
{
	const struct disk_task *disk = &task->base.disk;
	put_be16(task->reply_data, disk->sense_length);
	memcpy(task->reply_data + 2, disk->sense, disk->sense_length);
	return 2U + disk->sense_length;
}

bool iscsi_send_status(struct target_task *base)
{
	struct iscsi_task *task = iscsi_task_of(base);
	const uint8_t *data = task->reply_data;
	uint32_t length = base->outgoing - base->offset;
	if (length) {
		data = start_data_in(task, &task->pdu, length, ISCSI_FINAL | ISCSI_HAS_STATUS);
	} else {
		iscsi_pdu_start(&task->pdu, ISCSI_RESPONSE, ISCSI_FINAL, (uint32_t)base->tag);
		/* ExpDataSN counts the Data-In or R2T PDUs that went before. */
		put_be32(task->pdu.bhs + BHS_DATA_SN, base->outgoing ? task->data_sn : task->r2t_sn);
		task->pdu.work.invalidates = iscsi_task_conn(task)->peer_wants_invalidation && task->keys;
		task->pdu.work.unhurried = target_response_is_unhurried(base->session);
		task->pdu.work.remote_key =
			task->keys & ISER_READ_KEY_VALID ? task->read_key : task->write_key;
		length = unlikely(base->disk.sense_length) ? iscsi_wrap_sense(task) : 0;
	}
	put_status(task);
	iscsi_respond(task, data, length);
	return true;
}

/* Solicited data-out. */

static bool send_r2t(struct target_task *base)
{
	struct iscsi_task *task = iscsi_task_of(base);
	struct iscsi_conn *conn = iscsi_task_conn(task);
	struct iscsi_pdu *pdu = take_spare(base->session);
	if (!pdu)
		return false;
	uint32_t length = min32(target_command_data_out(base) - base->offset, conn->params.max_burst);
	base->state = TARGET_SOLICITED;
	task->burst_end = base->offset + length;
	task->data_sn = 0;
	iscsi_pdu_start(pdu, ISCSI_R2T, ISCSI_FINAL, (uint32_t)base->tag);
	memcpy(pdu->bhs + BHS_LUN, base->disk.lun_field, sizeof base->disk.lun_field);
	put_be32(pdu->bhs + BHS_TRANSFER_TAG, base->index);
	put_be32(pdu->bhs + BHS_DATA_SN, task->r2t_sn++);
	put_be32(pdu->bhs + BHS_BUFFER_OFFSET, base->offset);
	put_be32(pdu->bhs + BHS_DESIRED_LENGTH, length);
	iscsi_send(conn, pdu, NULL, 0);
	return true;
}

static void on_fetched(struct fabric_work *work)
{
	struct target_task *base = &container_of(work, struct iscsi_task, rdma)->base;
	if (target_command_read_done(base))
		target_command_execute(base);
}

/* On TCP this runs again after each burst. */
void iscsi_fetch_data(struct target_task *base)
{
	struct iscsi_task *task = iscsi_task_of(base);
	if (unlikely(task->error)) {
		target_command_fail(base, task->error);
		return;
	}
	uint32_t wanted = target_command_data_out(base);
	if (unlikely(task->staged) && wanted)
		memcpy(base->buffer.data, base->staging, min32(base->offset, wanted));
	task->staged = false;
	if (base->offset >= wanted) {
		target_command_execute(base);
	} else if (iscsi_task_conn(task)->is_iser) {
		base->state = TARGET_FETCHING;
		base->reads++;
		post_rdma(task, FABRIC_READ, wanted, on_fetched);
	} else if (!send_r2t(base)) {
		target_task_queue(base, send_r2t);
	}
}

/* Incoming PDUs. */

static uint8_t *place_at_offset(const struct iscsi_task *task)
{
	const struct target_task *base = &task->base;
	return task->error ? NULL : (task->staged ? base->staging : base->buffer.data) + base->offset;
}

void iscsi_ask_receipt(struct target_session *session, uint64_t receipt)
{
	struct iscsi_target *target = iscsi_target_of(session);
	if (target->receipt)
		return;
	target->receipt = receipt;
	target->receipt_stat_sn = target->conn->stat_sn;
}

/* ExpStatSN acknowledges every earlier status. One beyond what has been sent proves nothing. */
static void check_receipt(struct iscsi_target *target, const uint8_t *bhs)
{
	uint32_t acknowledged = get_be32(bhs + BHS_EXP_STAT_SN) - target->receipt_stat_sn;
	if (!acknowledged || acknowledged > target->conn->stat_sn - target->receipt_stat_sn)
		return;
	target_session_confirm(&target->session, target->receipt);
	target->receipt = 0;
}

uint8_t *iscsi_begin_command(struct iscsi_target *target, const uint8_t *bhs, uint32_t length)
{
	const struct iserd_iscsi_params *params = &target->conn->params;
	if (unlikely(target->receipt))
		check_receipt(target, bhs);
	/* A command can take long, so it may not use the tasks that are reserved for pings and aborts. */
	if (unlikely(bhs[0] & ISCSI_IMMEDIATE) && iscsi_unpromised_tasks(target) <= IMMEDIATE_RESERVE) {
		iscsi_reject(target, bhs, REJECT_IMMEDIATE);
		return NULL;
	}
	struct iscsi_task *task = target->arriving = iscsi_admit(target, bhs);
	if (unlikely(!task))
		return NULL;
	struct target_task *base = &task->base;
	struct disk_task *disk = &base->disk;
	uint8_t flags = bhs[BHS_FLAGS];
	task->expected = get_be32(bhs + BHS_EXPECTED_LENGTH);
	base->room = (flags & (ISCSI_READS | ISCSI_WRITES)) == ISCSI_READS ? task->expected : 0;
	disk->offered = flags & ISCSI_WRITES ? task->expected : 0;
	disk->attribute = flags & ATTRIBUTE_MASK;
	memcpy(disk->cdb, bhs + BHS_CDB, sizeof disk->cdb);
	memcpy(disk->lun_field, bhs + BHS_LUN, sizeof disk->lun_field);
	task->data_sn = task->r2t_sn = task->error = 0;
	task->burst_end = min32(disk->offered, min32(params->first_burst, target->session.staging_size));
	if (unlikely(length > (params->immediate_data ? task->burst_end : 0)))
		set_error(task, ERROR_UNEXPECTED_UNSOLICITED_DATA);
	target_command_start(base);
	/* Unsolicited data comes whether the CDB asks for it or not. */
	target_command_claim(base, disk->length ? max32(disk->length, task->burst_end) : 0);
	task->staged = !base->buffer.data;
	return length ? place_at_offset(task) : NULL;
}

static void read_keys(struct iscsi_task *task, const uint8_t *iser)
{
	const struct target_task *base = &task->base;
	task->read_key = get_be32(iser + ISER_READ_KEY);
	task->read_address = get_be64(iser + ISER_READ_ADDRESS);
	task->write_key = get_be32(iser + ISER_WRITE_KEY);
	task->write_address = get_be64(iser + ISER_WRITE_ADDRESS);
	task->keys = iser[0] & (ISER_READ_KEY_VALID | ISER_WRITE_KEY_VALID);
	bool reads = base->disk.direction == SCSI_DATA_IN && base->room;
	bool fetches = base->offset < target_command_data_out(base);
	if (unlikely((reads && !(task->keys & ISER_READ_KEY_VALID)) ||
		     (fetches && !(task->keys & ISER_WRITE_KEY_VALID))))
		set_error(task, ERROR_NO_KEY);
}

void iscsi_end_command(struct iscsi_task *task, const struct iscsi_incoming *pdu)
{
	struct iscsi_target *target = iscsi_target_of(task->base.session);
	task->base.offset = pdu->length;
	if (pdu->iser) {
		/* The login never grants unsolicited Data-Out on iSER. */
		read_keys(task, pdu->iser);
	} else if (!(pdu->bhs[BHS_FLAGS] & ISCSI_FINAL) && !target->conn->params.initial_r2t &&
		   pdu->length < task->burst_end) {
		list_append(&target->unsolicited, &task->in_unsolicited);
		return;
	}
	target_command_received(&task->base);
}

static struct iscsi_task *find_write(struct iscsi_target *target, const uint8_t *bhs)
{
	uint32_t tag = get_be32(bhs + BHS_TASK_TAG), index = get_be32(bhs + BHS_TRANSFER_TAG);
	if (index < target->session.task_count) {
		struct target_task *base = target_task_at(&target->session, index);
		return base->state == TARGET_SOLICITED && base->tag == tag ? iscsi_task_of(base) : NULL;
	}
	if (index == ISCSI_NO_TAG)
		list_for_each(task, &target->unsolicited, struct iscsi_task, in_unsolicited)
			if (task->base.tag == tag)
				return task;
	return NULL;
}

/* Data for no task is dropped silently: it was already on its way when its command was aborted. */
uint8_t *iscsi_begin_data_out(struct iscsi_target *target, const uint8_t *bhs, uint32_t length)
{
	struct iscsi_task *task = target->arriving = find_write(target, bhs);
	if (unlikely(!task))
		return NULL;
	if (get_be32(bhs + BHS_DATA_SN) != task->data_sn++)
		set_error(task, ERROR_DATA_SEQUENCE);
	if (get_be32(bhs + BHS_BUFFER_OFFSET) != task->base.offset)
		set_error(task, ERROR_DATA_OFFSET);
	if (!range_fits(task->base.offset, length, task->burst_end))
		set_error(task, ERROR_INCORRECT_AMOUNT_OF_DATA);
	return place_at_offset(task);
}

/* A broken sequence fails its command, but only at its end: until then the initiator is still sending. */
void iscsi_end_data_out(struct iscsi_task *task, const struct iscsi_incoming *pdu)
{
	struct target_task *base = &task->base;
	if (likely(!task->error))
		base->offset += pdu->length;
	if (!(pdu->bhs[BHS_FLAGS] & ISCSI_FINAL))
		return;
	if (base->state == TARGET_SOLICITED) {
		if (base->offset != task->burst_end)
			set_error(task, ERROR_INCORRECT_AMOUNT_OF_DATA);
		base->state = TARGET_READY;
	}
	list_remove(&task->in_unsolicited);
	target_command_received(base);
}
