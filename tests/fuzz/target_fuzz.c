/* What an initiator can send to the target, over TCP and iSER: PDUs, CDBs and their parameter lists. */
#include <unistd.h>

#include "fabric/keys.h"
#include "scsi/protocol.h"
#include "support/disk_rig.h"
#include "support/iscsi_peer.h"
#include "support/rdma_peer.h"
#include "support/rig.h"

/* The first step's verb holds these above enum iscsi_peer_flag. */
enum {
	NO_IMMEDIATE_DATA = PEER_FLAGS,
	IGNORES_R2T = 2 * PEER_FLAGS,
	READ_ONLY = 4 * PEER_FLAGS,
	BEFORE_LOGIN = 8 * PEER_FLAGS,
};

/* With the top bit of a verb set, the engine does not run after the step. */
enum verb {
	DATA_OUT = DISK_VERBS, /* for the last R2T */
	REQUEST,               /* opcode and flags of a request about the last command, then flips and data */
	RAW,
	RECONNECT,
	SET_ACCESS,
	HANG_UP,
	VERBS,
};

unsigned fuzz_progress;
static struct disk_rig disk;
static unsigned mode;
static uint64_t session;
static uint32_t cmd_sn, last_tag;
static struct peer_pdu r2t;
static int idle_fd = -1; /* keeps the session before this one alive */

static struct peer_pdu data_out(void)
{
	struct peer_pdu pdu = {.bhs = {ISCSI_DATA_OUT, ISCSI_FINAL}};
	memcpy(pdu.bhs + BHS_LUN, r2t.bhs + BHS_LUN, BHS_CMD_SN - BHS_LUN);
	memcpy(pdu.bhs + BHS_BUFFER_OFFSET, r2t.bhs + BHS_BUFFER_OFFSET, 4);
	return pdu;
}

static void on_pdu(const struct peer_pdu *pdu)
{
	unsigned opcode = bhs_opcode(pdu->bhs);
	fuzz_progress += opcode == ISCSI_RESPONSE && pdu->bhs[BHS_STATUS] == SCSI_GOOD;
	if (opcode != ISCSI_R2T)
		return;
	r2t = *pdu;
	if (!(mode & IGNORES_R2T))
		iscsi_peer_send(data_out(), NULL, get_be32(r2t.bhs + BHS_DESIRED_LENGTH));
}

static struct peer_pdu request(unsigned opcode, uint8_t flags)
{
	struct peer_pdu pdu = {.bhs = {(uint8_t)opcode, flags}};
	put_be32(pdu.bhs + BHS_TASK_TAG, ++last_tag);
	put_be32(pdu.bhs + BHS_CMD_SN, cmd_sn);
	cmd_sn += !(opcode & ISCSI_IMMEDIATE);
	return pdu;
}

static void close_idle(void)
{
	if (idle_fd >= 0)
		close(idle_fd);
	idle_fd = -1;
}

static void log_in(unsigned flags)
{
	close_idle();
	idle_fd = iscsi_peer_hold_open();
	iscsi_peer_close();
	mode = flags;
	cmd_sn = last_tag = 0;
	r2t = (struct peer_pdu){0};
	put_be32(r2t.bhs + BHS_TRANSFER_TAG, ISCSI_NO_TAG);
	int fd = iscsi_peer_open(flags, false, on_pdu);
	struct iserd_endpoint local = iscsi_peer_endpoint();
	session = rig_call(.op = ISERD_OP_ISCSI_ADOPT, .fd = fd, WITH_ARGS(local));
	iscsi_peer_establish();
	if (flags & BEFORE_LOGIN)
		return;
	iscsi_peer_send(request(ISCSI_LOGIN_REQUEST | ISCSI_IMMEDIATE, ISCSI_FINAL), NULL, 0);
	rig_call(.op = ISERD_OP_ISCSI_RECEIVE, .handle = session);
	struct iserd_start_target_args start = {
		.disk = DISK_RIG_ID,
		.params = iscsi_peer_params(!(flags & NO_IMMEDIATE_DATA)),
		.access = {.read_only = !!(flags & READ_ONLY), .all_luns = true},
		.isid = {[5] = flags & PEER_ISER},
		.initiator_name = RIG_INITIATOR,
	};
	rig_call(.op = ISERD_OP_ISCSI_START_TARGET, .handle = session, WITH_ARGS(start));
}

static void send_command(struct step *step)
{
	struct disk_step fields;
	step_take(step, (uint8_t *)&fields, sizeof fields);
	uint32_t length = get_be24(fields.length);
	for (unsigned left = disk_step_count(&fields); left; left--) {
		struct peer_pdu pdu = request(ISCSI_COMMAND, ISCSI_FINAL ^ fields.flags);
		pdu.bhs[BHS_LUN + 1] = fields.lun;
		put_be32(pdu.bhs + BHS_EXPECTED_LENGTH, length);
		memcpy(pdu.bhs + BHS_CDB, fields.cdb, sizeof fields.cdb);
		bool writes = fields.flags & STEP_WRITES;
		pdu.iser[0] = writes ? ISER_WRITE_KEY_VALID : ISER_READ_KEY_VALID;
		put_be32(pdu.iser + (writes ? ISER_WRITE_KEY : ISER_READ_KEY), KEY_OF_ARENA);
		put_be64(pdu.iser + (writes ? ISER_WRITE_ADDRESS : ISER_READ_ADDRESS),
			 rdma_peer_spare_room());
		struct step rest = *step;
		iscsi_peer_send_spoilt(pdu, &rest, 0);
	}
}

static void send_request(struct step *step)
{
	uint8_t opcode = step_take_byte(step);
	struct peer_pdu pdu = request(opcode, step_take_byte(step));
	put_be32(pdu.bhs + BHS_REFERENCED_TAG, last_tag - 1);
	put_be32(pdu.bhs + BHS_REFERENCED_CMD_SN, cmd_sn - 1);
	iscsi_peer_send_spoilt(pdu, step, 0);
}

static void set_access(uint8_t setting)
{
	/* A LUN, and the number under which it is seen. */
	uint16_t luns[] = {setting >> 3 & 1, setting >> 5 & 1};
	bool renumbered = setting >> 4 & 1;
	struct iserd_set_access_args access = {
		.access = {.read_only = setting & 1, .all_luns = setting >> 1 & 1, .renumbered = renumbered},
		.luns_changed = setting >> 2 & 1};
	rig_call(.op = ISERD_OP_ISCSI_SET_ACCESS, .handle = session, WITH_ARGS(access), .data = luns,
		 .data_size = renumbered ? sizeof luns : sizeof *luns);
}

static void perform(unsigned verb, struct step *step)
{
	if (verb == VERB_COMMAND)
		send_command(step);
	else if (verb < DISK_VERBS)
		disk_rig_perform(&disk, verb, step);
	else if (verb == DATA_OUT)
		iscsi_peer_send_spoilt(data_out(), step, get_be32(r2t.bhs + BHS_DESIRED_LENGTH));
	else if (verb == REQUEST)
		send_request(step);
	else if (verb == RAW)
		iscsi_peer_send_raw(step);
	else if (verb == RECONNECT)
		log_in(step_take_byte(step));
	else if (verb == SET_ACCESS)
		set_access(step_take_byte(step));
	else
		iscsi_peer_close();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct script script = {data, data + size};
	struct step step;
	if (!script_next(&script, &step))
		return 0;
	fuzz_progress = 0;
	rig_start();
	disk_rig_start(&disk);
	log_in(step.verb);
	for (unsigned steps = 0; steps < 40 && script_next(&script, &step); steps++) {
		perform((step.verb & 0x7f) % VERBS, &step);
		if (!(step.verb & 0x80))
			iscsi_peer_settle();
	}
	disk_rig_resume(&disk);
	rig_stop();
	iscsi_peer_close();
	close_idle();
	return 0;
}

static void begin_seed(struct seed *seed, unsigned number)
{
	seed_step(seed, (uint8_t[]){0, PEER_ISER, PEER_DIGESTS}[number % 3], NULL, 0);
}

static void seed_task_management(struct seed *seed, uint8_t flags, uint8_t function)
{
	seed_step(seed, flags, NULL, 0);
	seed_command(seed, 0, 0, "00", NULL);
	seed_command(seed, 0, 0, "00", NULL);
	seed_step(seed, VERB_STALL_STORE, "\1", 1);
	seed_command(seed, STEP_READS, 4096, "28 00 00000000 00 0008", NULL);
	seed_command(seed, STEP_WRITES | 2, 65536, "2a 00 00000000 00 0080", NULL);
	seed_step(seed, DATA_OUT, NULL, 0);
	seed_step(seed, REQUEST, (uint8_t[]){ISCSI_TASK_REQUEST | ISCSI_IMMEDIATE, ISCSI_FINAL | function},
		  2);
	seed_step(seed, REQUEST, (uint8_t[]){ISCSI_NOP_OUT, ISCSI_FINAL, 0, 'h', 'i'}, 5);
	seed_step(seed, RECONNECT, (uint8_t[]){flags ^ PEER_ISER}, 1);
	seed_command(seed, STEP_WRITES, 512, "2a 00 00000000 00 0001", NULL);
	seed_step(seed, VERB_STALL_STORE, "\0", 1);
	seed_step(seed, SET_ACCESS, "\5", 1);
	seed_step(seed, REQUEST, (uint8_t[]){ISCSI_LOGOUT_REQUEST, ISCSI_FINAL}, 2);
	seed_finish(seed);
}

void fuzz_make_seeds(struct seed *seed)
{
	disk_rig_make_seeds(seed, begin_seed);
	for (uint8_t function = 1; function <= 7; function++)
		seed_task_management(seed, function % 2 ? IGNORES_R2T | PEER_NARROW : PEER_ISER, function);
}
