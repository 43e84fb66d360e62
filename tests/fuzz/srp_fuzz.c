/* SRP's login and information units, against the initiator and against the target. */
#include "fabric/keys.h"
#include "scsi/protocol.h"
#include "srp/login.h"
#include "support/disk_rig.h"
#include "support/rdma_peer.h"
#include "support/rig.h"
#include "support/volume_rig.h"

/* The first step's verb holds these flags. Its bytes say which bits of the login to flip. */
enum {
	AGAINST_TARGET = 1,
	IMMEDIATE_DATA = 2,
	INDIRECT = 4,
	ONE_KEY = 8,
	REJECTS = 16,
};

/* Both roles' verbs start with these. With a verb's top bit set, the engine does not run after it. */
enum verb {
	UNIT, /* an opcode, then flips and more bytes, for a unit about the last command */
	RAW,
	RECONNECT,
	HANG_UP,
	OWN_VERBS,
};

enum initiator_verb {
	RESPOND = OWN_VERBS + VOLUME_VERBS,
	WRITE_DATA,
	INITIATOR_VERBS,
};

#define HEAD_MAX 128

unsigned fuzz_progress;
static struct volume_rig volume;
static struct disk_rig disk;
static unsigned mode;
static uint64_t last_tag;
/* What the initiator has sent and awaits a response to. */
static uint8_t requests[128][HEAD_MAX];
static uint32_t request_count;

static void spoil(uint8_t *head, uint32_t size, struct step *step)
{
	uint8_t flips[HEAD_MAX];
	step_take_flips(step, flips, size);
	flip_bits(head, flips, size);
}

/* Flips bits in `head`, and sends the rest of the step's bytes after it. */
static void send_spoilt(const uint8_t *head, uint32_t size, struct step step)
{
	static uint8_t unit[HEAD_MAX + SCRIPT_MAX];
	spoil(memcpy(unit, head, size), size, &step);
	uint32_t length = min32(step.length, SCRIPT_MAX);
	step_take(&step, unit + size, length);
	rdma_peer_send(unit, size + length);
}

static uint32_t length_after_flips(struct step step)
{
	uint8_t flips[1];
	step_take_flips(&step, flips, sizeof flips);
	return step.length;
}

static void on_message(const uint8_t *message, uint32_t length)
{
	if (mode & AGAINST_TARGET)
		fuzz_progress += message[0] == SRP_RESPONSE && message[SRP_RESPONSE_STATUS] == SCSI_GOOD;
	else if ((message[0] == SRP_COMMAND || message[0] == SRP_MANAGEMENT) &&
		 request_count < ARRAY_SIZE(requests))
		memcpy(memset(requests[request_count++], 0, HEAD_MAX), message, min32(length, HEAD_MAX));
}

static const struct iserd_srp_login login = {
	.initiator_port = {1}, .max_iu = SRP_IU_MAX, .formats = ISERD_SRP_DIRECT | ISERD_SRP_INDIRECT};

static void answer_initiator(struct step *step)
{
	struct iserd_srp_connect_args connect = {
		{{.carrier = ISERD_CARRIER_IWARP}, !(mode & ONE_KEY), 120}, rig_timeouts, login};
	uint64_t link = rig_call(.op = ISERD_OP_SRP_CONNECT, .handle = volume.peer,
				 .fd = rdma_peer_listen(on_message), WITH_ARGS(connect));
	struct srp_login_response response = {
		.tag = get_be64((const uint8_t *)rdma_peer.peer_introduction),
		.request_limit = 8,
		.max_iu = SRP_IU_MAX,
		.max_reply = SRP_IU_MAX,
		.formats = mode & INDIRECT ? ISERD_SRP_INDIRECT : ISERD_SRP_DIRECT,
		.immediate_data = mode & IMMEDIATE_DATA,
	};
	uint8_t unit[FABRIC_PRIVATE_MAX];
	uint32_t size = mode & REJECTS ? srp_put_login_reject(unit, response.tag, ISERD_SRP_BAD_FORMATS)
				       : srp_put_login_response(unit, &response);
	spoil(unit, size, step);
	size -= step_take_byte(step) % size;
	if (mode & REJECTS)
		fabric_reject(rdma_peer.conn, unit, size);
	else
		rdma_peer_accept(unit, size);
	rig_call(.op = ISERD_OP_SRP_ANSWER, .handle = link);
	volume_rig_route(&volume, link);
}

static void log_in_to_target(struct step *step)
{
	struct srp_login_request request = {
		.login = login, .immediate_offset = mode & IMMEDIATE_DATA ? SRP_IMMEDIATE_OFFSET : 0};
	struct iserd_endpoint local = {.carrier = ISERD_CARRIER_IWARP};
	struct iserd_srp_start_args start = {.disk = DISK_RIG_ID, .access.all_luns = true};
	uint8_t unit[FABRIC_PRIVATE_MAX];
	uint32_t size = srp_put_login_request(unit, &request), rejection = ISERD_SRP_CHANNEL_LIMIT;
	spoil(unit, size, step);
	size -= step_take_byte(step) % size;
	uint64_t channel = rig_call(.op = ISERD_OP_SRP_ADOPT, .fd = rdma_peer_connect(unit, size, on_message),
				    WITH_ARGS(local));
	rig_call(.op = ISERD_OP_SRP_REQUEST, .handle = channel);
	if (mode & REJECTS)
		rig_call(.op = ISERD_OP_SRP_REJECT, .handle = channel, WITH_ARGS(rejection));
	else
		rig_call(.op = ISERD_OP_SRP_START_TARGET, .handle = channel, WITH_ARGS(start));
}

static void open_channel(unsigned flags, struct step *step)
{
	rdma_peer_close();
	mode = (mode & AGAINST_TARGET) | (flags & ~(unsigned)AGAINST_TARGET);
	request_count = 0;
	(mode & AGAINST_TARGET ? log_in_to_target : answer_initiator)(step);
}

static void respond(struct step *step)
{
	uint8_t *request = requests[step_take_byte(step) % max32(request_count, 1)], head[SRP_RESPONSE_SIZE];
	uint32_t length = length_after_flips(*step);
	bool manages = request[0] == SRP_MANAGEMENT;
	srp_start_unit(head, sizeof head, SRP_RESPONSE, request_count ? get_be64(request + SRP_TAG) : 0);
	put_be32(head + SRP_CREDIT_DELTA, 1);
	if (length) {
		head[SRP_RESPONSE_FLAGS] = manages ? SRP_HAS_RESPONSE_DATA : SRP_HAS_SENSE;
		head[SRP_RESPONSE_STATUS] = manages ? SCSI_GOOD : SCSI_CHECK_CONDITION;
		put_be32(head + (manages ? SRP_RESPONSE_DATA_LENGTH : SRP_RESPONSE_SENSE_LENGTH), length);
	}
	if (request_count)
		memmove(request, requests[--request_count], HEAD_MAX);
	send_spoilt(head, sizeof head, *step);
}

static void write_data(const struct step *step)
{
	if (!request_count)
		return;
	uint32_t at = SRP_COMMAND_SIZE + (mode & INDIRECT ? SRP_INDIRECT_SIZE : 0);
	struct srp_extent extent = srp_get_extent(requests[request_count - 1] + at);
	rdma_peer_write(extent.key, extent.address, step->bytes, step->length);
}

/* Returns the size of the descriptor. */
static uint32_t describe_buffer(uint8_t *head, bool writes, uint32_t length)
{
	uint8_t *at = head + SRP_COMMAND_SIZE;
	struct srp_extent extent = {rdma_peer_spare_room(), KEY_OF_ARENA, length};
	head[SRP_COMMAND_FORMATS] =
		(uint8_t)((mode & INDIRECT ? SRP_INDIRECT : SRP_DIRECT) << (writes ? 4 : 0));
	if (!(mode & INDIRECT)) {
		srp_put_extent(at, extent);
		return SRP_EXTENT_SIZE;
	}
	/* Two halves. The table is also where its descriptor says, for a target that fetches it. */
	uint8_t *table = at + SRP_INDIRECT_SIZE, *copy = rdma_peer.arena.base + END_ARENA - ARENA_PAGE;
	head[writes ? SRP_COMMAND_OUT_COUNT : SRP_COMMAND_IN_COUNT] = 2;
	srp_put_extent(at, (struct srp_extent){(uintptr_t)copy, KEY_OF_ARENA, 2 * SRP_EXTENT_SIZE});
	put_be32(at + SRP_EXTENT_SIZE, length);
	srp_put_extent(table, (struct srp_extent){extent.address, extent.key, length / 2});
	srp_put_extent(table + SRP_EXTENT_SIZE,
		       (struct srp_extent){extent.address + length / 2, extent.key, length - length / 2});
	memcpy(copy, table, 2 * SRP_EXTENT_SIZE);
	return SRP_INDIRECT_SIZE + 2 * SRP_EXTENT_SIZE;
}

static void send_command(struct step *step)
{
	struct disk_step fields;
	step_take(step, (uint8_t *)&fields, sizeof fields);
	uint32_t length = get_be24(fields.length), size = SRP_COMMAND_SIZE;
	uint8_t head[HEAD_MAX];
	if (!rdma_peer.conn)
		return;
	srp_start_unit(head, sizeof head, SRP_COMMAND, 0);
	head[SRP_LUN + 1] = fields.lun;
	head[SRP_COMMAND_ATTRIBUTE] = fields.flags & STEP_ATTRIBUTE;
	memcpy(head + SRP_COMMAND_CDB, fields.cdb, sizeof fields.cdb);
	if (fields.flags & STEP_WRITES && length_after_flips(*step)) {
		head[SRP_COMMAND_FORMATS] = SRP_IMMEDIATE << 4;
		put_be32(head + SRP_COMMAND_SIZE, length);
		size = SRP_IMMEDIATE_OFFSET;
	} else if (fields.flags & (STEP_READS | STEP_WRITES)) {
		size += describe_buffer(head, fields.flags & STEP_WRITES, length);
	}
	for (unsigned left = disk_step_count(&fields); left; left--) {
		put_be64(head + SRP_TAG, ++last_tag);
		send_spoilt(head, size, *step);
	}
}

static void send_unit(struct step *step)
{
	uint8_t head[SRP_MANAGEMENT_SIZE], opcode = step_take_byte(step);
	srp_start_unit(head, sizeof head, opcode, ++last_tag);
	put_be64(head + SRP_MANAGEMENT_TASK_TAG, opcode == SRP_MANAGEMENT ? last_tag - 1 : 0);
	send_spoilt(head, sizeof head, *step);
}

static void perform(struct step *step)
{
	unsigned verb =
		(step->verb & 0x7f) % (mode & AGAINST_TARGET ? OWN_VERBS + DISK_VERBS : INITIATOR_VERBS);
	if (verb == UNIT)
		send_unit(step);
	else if (verb == RAW)
		rdma_peer_send(step->bytes, step->length);
	else if (verb == RECONNECT)
		open_channel(step_take_byte(step), step);
	else if (verb == HANG_UP)
		rdma_peer_close();
	else if (mode & AGAINST_TARGET && verb == OWN_VERBS + VERB_COMMAND)
		send_command(step);
	else if (mode & AGAINST_TARGET)
		disk_rig_perform(&disk, verb - OWN_VERBS, step);
	else if (verb == RESPOND)
		respond(step);
	else if (verb == WRITE_DATA)
		write_data(step);
	else
		volume_rig_perform(&volume, verb - OWN_VERBS, step);
	if (!(step->verb & 0x80))
		rig_settle();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct script script = {data, data + size};
	struct step step;
	if (!script_next(&script, &step))
		return 0;
	fuzz_progress = 0;
	last_tag = 0;
	mode = step.verb;
	if (mode & AGAINST_TARGET) {
		rig_start();
		disk_rig_start(&disk);
	} else {
		volume_rig_start(&volume, step.verb >> 5);
	}
	open_channel(mode, &step);
	for (unsigned steps = 0; steps < 60 && script_next(&script, &step); steps++)
		perform(&step);
	fuzz_progress += mode & AGAINST_TARGET ? 0 : rig_successes;
	if (mode & AGAINST_TARGET)
		disk_rig_resume(&disk);
	rig_stop();
	rdma_peer_close();
	return 0;
}

static void begin_target_seed(struct seed *seed, unsigned number)
{
	seed_step(seed, AGAINST_TARGET | IMMEDIATE_DATA | (number % 2 ? INDIRECT : 0), NULL, 0);
}

static void seed_management(struct seed *seed, uint8_t function)
{
	begin_target_seed(seed, function);
	seed_command(seed, 0, 0, "00", NULL);
	seed_command(seed, 0, 0, "00", NULL);
	seed_step(seed, OWN_VERBS + VERB_STALL_STORE, "\1", 1);
	seed_command(seed, STEP_WRITES, 65536, "2a 00 00000000 00 0080", NULL);
	seed_step(seed, UNIT, (uint8_t[]){SRP_MANAGEMENT, 1, SRP_MANAGEMENT_FUNCTION, function}, 4);
	seed_step(seed, OWN_VERBS + VERB_STALL_STORE, "\0", 1);
	seed_step(seed, OWN_VERBS + VERB_PASS_TIME, "\x28", 1);
	seed_step(seed, UNIT, (uint8_t[]){SRP_CREDIT_RESPONSE}, 1);
	seed_step(seed, UNIT, (uint8_t[]){SRP_INITIATOR_LOGOUT}, 1);
	seed_finish(seed);
}

static void seed_initiator(struct seed *seed, uint8_t flags)
{
	static const uint8_t extents[] = {0, 0, 0, 20, [19] = 2, 1, [23] = 0};
	seed_step(seed, flags, NULL, 0);
	seed_io(seed, ISERD_VOLUME_WRITE, 0, 36864);
	seed_step(seed, RESPOND, NULL, 0);
	seed_step(seed, RESPOND, NULL, 0);
	seed_io(seed, ISERD_VOLUME_STATUS, 0, 65536);
	seed_step(seed, WRITE_DATA, extents, sizeof extents);
	seed_step(seed, RESPOND, NULL, 0);
	seed_io(seed, ISERD_VOLUME_READ, 0, 4096);
	seed_step(seed, RESPOND, (uint8_t[]){0, 0, 0x72, SCSI_ABORTED_COMMAND, 0x47, 0}, 6);
	seed_step(seed, UNIT, (uint8_t[]){SRP_CREDIT_REQUEST}, 1);
	seed_step(seed, UNIT, (uint8_t[]){SRP_EVENT_REQUEST}, 1);
	seed_step(seed, OWN_VERBS + VERB_WAIT, "\x10", 1);
	seed_step(seed, RESPOND, (uint8_t[]){1, 0, 0, 0, 0, 0}, 6);
	seed_step(seed, UNIT, (uint8_t[]){SRP_TARGET_LOGOUT}, 1);
	seed_step(seed, RECONNECT, (uint8_t[]){REJECTS}, 1);
	seed_finish(seed);
}

void fuzz_make_seeds(struct seed *seed)
{
	seed->rig_verbs = OWN_VERBS;
	disk_rig_make_seeds(seed, begin_target_seed);
	for (unsigned function = SRP_ABORT_TASK; function <= SRP_LUN_RESET; function *= 2)
		seed_management(seed, (uint8_t)function);
	for (unsigned flags = 0; flags < REJECTS; flags += 2)
		seed_initiator(seed, (uint8_t)flags);
}
