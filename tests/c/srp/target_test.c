/* The SRP target against an initiator that is scripted IU by IU, on the simulated fabric. */
#include "scsi/disk/device.h"
#include "srp/descriptors.h"
#include "srp/target.h"
#include "support/check.h"
#include "support/fabric_end.h"
#include "support/loop.h"

#define LIMIT 128
#define BLOCK 512
#define STORE_SIZE (4 * MIB)
#define TABLE_AT (END_ARENA - SRP_TABLE_MAX)

static const struct iserd_endpoint portal = {.carrier = ISERD_CARRIER_SIM, .port = 5555};
static const struct disk_access everything = {.all_luns = true};
static struct reactor *reactor;
static struct fabric_listener listener;
static struct srp_target channel;
static struct disk_target *disk;
static struct disk_lun *lun;

static struct store store;
static uint8_t stored[STORE_SIZE];
static struct list stalled;
static bool stalling, lun_closed;

static struct fabric_end initiator;
static struct fabric_handler handler;
static uint8_t login[SRP_LOGIN_REQUEST_SIZE];
static uint32_t login_size, key, sent, credits;
static struct end_work works[2 * LIMIT];
static uint8_t ius[ARRAY_SIZE(works)][1024];

static void carry_out(struct store_request *request)
{
	struct block_request *block = &request->block;
	if (block->op == BLOCK_READ)
		memcpy(block->data, stored + block->offset, block->length);
	else if (block->op == BLOCK_WRITE)
		memcpy(stored + block->offset, block->data, block->length);
	store_complete(request, 0);
}

static void submit(struct store *self, struct store_request *request)
{
	(void)self;
	if (stalling)
		list_append(&stalled, &request->node);
	else
		carry_out(request);
}

static void resume_store(void)
{
	stalling = false;
	for (struct store_request *request; (request = list_pop(&stalled, struct store_request, node));)
		carry_out(request);
	loop_settle(reactor);
}

static void close_store(struct store *self, struct task *closed)
{
	task_defer(self->reactor, closed);
}

static void on_lun_closed(struct disk_lun_owner *owner, int flush_error)
{
	(void)owner, (void)flush_error;
	lun_closed = true;
}

static void on_changed(struct srp_target *changed)
{
	(void)changed;
}

static bool on_incoming(struct fabric_listener *self, struct fabric_conn *conn)
{
	(void)self;
	srp_target_take(&channel, conn);
	return true;
}

static uint32_t introduce(struct fabric_conn *conn, uint8_t private_data[FABRIC_PRIVATE_MAX])
{
	(void)conn;
	memcpy(private_data, login, login_size);
	return login_size;
}

static void count_credits(struct fabric_end *end, const uint8_t *iu, uint32_t length)
{
	(void)end, (void)length;
	credits += get_be32(iu + SRP_CREDIT_DELTA);
}

static void open_ends(void)
{
	struct srp_login_request request = {
		.login = {.max_iu = 4176, .formats = ISERD_SRP_DIRECT | ISERD_SRP_INDIRECT},
		.tag = 77,
		.immediate_offset = SRP_IMMEDIATE_OFFSET};
	login_size = srp_put_login_request(login, &request);
	channel = (struct srp_target){.changed = on_changed};
	end_init(&initiator, false);
	initiator.params.memory.receive_size = 256;
	initiator.params.memory.receive_count = initiator.params.max_receives = LIMIT + 2;
	initiator.on_message = count_credits;
}

static void close_ends(void)
{
	resume_store();
	end_destroy(&initiator, reactor);
	loop_advance(reactor, SECOND);
	assert_true(channel.closed && !channel.session);
}

static int set_up(void **state)
{
	(void)state;
	static const struct store_ops ops = {.submit = submit, .close = close_store};
	static struct disk_lun_owner owner = {.closed = on_lun_closed};
	reactor = reactor_create(true, 0);
	disk = disk_target_create(&reactor, 1);
	list_init(&stalled);
	memset(&store, 0, sizeof store);
	store_init(&store, &ops, reactor, STORE_SIZE);
	fill_pattern(stored, STORE_SIZE, 1);
	struct iserd_lun_args args = {.settings = {.size = STORE_SIZE, .write_cache = true},
				      .block_size = BLOCK,
				      .physical_block_size = BLOCK,
				      .writable = true};
	assert_int_equal(disk_lun_open(disk, &args, &store, NULL, 0, &owner, &lun), 0);
	struct reason why = {0};
	listener = (struct fabric_listener){.incoming = on_incoming};
	assert_true(fabric_listen(reactor, &portal, &listener, &why));
	open_ends();
	return 0;
}

static int tear_down(void **state)
{
	(void)state;
	close_ends();
	fabric_unlisten(&listener);
	lun_closed = false;
	disk_lun_close(lun);
	disk_target_release(disk);
	loop_settle(reactor);
	assert_true(lun_closed);
	reactor_destroy(reactor);
	return 0;
}

static void request_login(void)
{
	handler = end_handler;
	handler.introduce = introduce;
	initiator.conn = fabric_connect(reactor, &portal, -1, &initiator.params, &handler, &initiator,
					&initiator.reason);
	loop_advance(reactor, MILLISECOND);
}

static uint8_t *start_iu(enum srp_opcode opcode, uint64_t tag)
{
	uint8_t *iu = ius[sent % ARRAY_SIZE(ius)];
	srp_start_unit(iu, sizeof ius[0], opcode, tag);
	return iu;
}

static void post_iu(uint32_t size)
{
	size_t index = sent++ % ARRAY_SIZE(ius);
	end_send(&initiator, &works[index], "", ius[index], size);
	credits--;
}

/* Returns the last IU that came back. */
static const uint8_t *send_iu(uint32_t size)
{
	post_iu(size);
	loop_advance(reactor, MILLISECOND);
	return initiator.message;
}

static uint8_t *start_command(enum scsi_opcode opcode, uint64_t tag, uint32_t blocks, enum srp_format format)
{
	uint8_t *iu = start_iu(SRP_COMMAND, tag);
	iu[SRP_COMMAND_FORMATS] = (uint8_t)(opcode == SCSI_WRITE_10 ? format << 4 : format);
	iu[SRP_COMMAND_CDB] = (uint8_t)opcode;
	put_be16(iu + SRP_COMMAND_CDB + 7, (uint16_t)blocks);
	return iu;
}

static struct srp_extent extent_at(size_t offset, uint32_t length)
{
	return (struct srp_extent){(uintptr_t)initiator.arena.base + offset, key, length};
}

static uint32_t start_direct(enum scsi_opcode opcode, uint64_t tag, uint32_t blocks, uint32_t length)
{
	srp_put_extent(start_command(opcode, tag, blocks, SRP_DIRECT) + SRP_COMMAND_SIZE,
		       extent_at(0, length));
	return SRP_IU_MIN;
}

/* One entry a block, in reverse order, of which `listed` are repeated in the IU. */
static uint32_t start_indirect(enum scsi_opcode opcode, uint32_t blocks, uint32_t listed)
{
	uint8_t *iu = start_command(opcode, 1, blocks, SRP_INDIRECT),
		*table = initiator.arena.base + TABLE_AT;
	uint8_t *head = iu + SRP_COMMAND_SIZE;
	for (size_t i = 0; i < blocks; i++)
		srp_put_extent(table + i * SRP_EXTENT_SIZE, extent_at((blocks - 1 - i) * BLOCK, BLOCK));
	iu[opcode == SCSI_WRITE_10 ? SRP_COMMAND_OUT_COUNT : SRP_COMMAND_IN_COUNT] = (uint8_t)listed;
	srp_put_extent(head, extent_at(TABLE_AT, blocks * SRP_EXTENT_SIZE));
	put_be32(head + SRP_EXTENT_SIZE, blocks * BLOCK);
	memcpy(head + SRP_INDIRECT_SIZE, table, (size_t)listed * SRP_EXTENT_SIZE);
	return SRP_COMMAND_SIZE + SRP_INDIRECT_SIZE + listed * SRP_EXTENT_SIZE;
}

static uint32_t start_immediate(uint64_t tag, uint32_t lba)
{
	uint8_t *iu = start_command(SCSI_WRITE_10, tag, 1, SRP_IMMEDIATE);
	put_be32(iu + SRP_COMMAND_CDB + 2, lba);
	put_be32(iu + SRP_COMMAND_SIZE, BLOCK);
	memset(iu + SRP_IMMEDIATE_OFFSET, (int)tag, BLOCK);
	return SRP_IMMEDIATE_OFFSET + BLOCK;
}

static void start_management(enum srp_function function, uint64_t victim)
{
	uint8_t *iu = start_iu(SRP_MANAGEMENT, 999);
	iu[SRP_MANAGEMENT_FUNCTION] = (uint8_t)function;
	put_be64(iu + SRP_MANAGEMENT_TASK_TAG, victim);
}

static void log_in(void)
{
	request_login();
	assert_true(channel.requested);
	srp_target_accept(&channel, disk_target_queue(disk, 0), &everything, false);
	loop_advance(reactor, MILLISECOND);
	struct srp_login_response response;
	assert_true(srp_get_login_response(&response, (const uint8_t *)initiator.peer_introduction,
					   SRP_LOGIN_RESPONSE_SIZE, &initiator.reason));
	assert_int_equal(response.tag, 77);
	assert_int_equal(credits = response.request_limit, LIMIT);
	key = fabric_grant_key(initiator.conn, 0, initiator.arena.base, END_ARENA, true);
	/* Takes any unit attention out of the way. */
	start_command(SCSI_TEST_UNIT_READY, 1, 0, SRP_NO_BUFFER);
	send_iu(SRP_COMMAND_SIZE);
	initiator.messages = 0;
}

static void assert_response(const uint8_t *iu, uint64_t tag, uint8_t status, uint8_t flags)
{
	assert_string_equal(channel.reason.text, "");
	assert_int_equal(iu[0], SRP_RESPONSE);
	assert_int_equal(get_be64(iu + SRP_TAG), tag);
	assert_int_equal(iu[SRP_RESPONSE_STATUS], status);
	assert_int_equal(iu[SRP_RESPONSE_FLAGS], flags);
}

static void assert_managed(enum srp_response_code code)
{
	assert_response(initiator.message, 999, SCSI_GOOD, SRP_HAS_RESPONSE_DATA);
	assert_int_equal(initiator.message[SRP_RESPONSE_SIZE + 3], code);
	assert_int_equal(credits, LIMIT);
}

/* The channel has ended, the disk is as it was, and the next login works. */
static void assert_ended(const char *cause)
{
	static uint8_t original[STORE_SIZE];
	loop_advance(reactor, MILLISECOND);
	assert_true(channel.closed && initiator.closed);
	assert_contains(channel.reason.text, cause);
	close_ends();
	fill_pattern(original, STORE_SIZE, 1);
	assert_int_equal(memcmp(stored, original, STORE_SIZE), 0);
	open_ends();
	log_in();
}

static void assert_rejected(uint32_t rejection, const char *cause)
{
	struct iserd_srp_answer answer;
	request_login();
	assert_true(srp_get_login_reject(&answer, (const uint8_t *)initiator.peer_introduction,
					 SRP_LOGIN_REJECT_SIZE));
	assert_int_equal(answer.rejection, rejection);
	assert_false(channel.requested);
	assert_contains(channel.reason.text, cause);
	close_ends();
	open_ends();
}

static void each_bad_login_has_its_rejection(void **state)
{
	(void)state;
	login_size = 4;
	assert_rejected(ISERD_SRP_NO_CHANNEL, "no SRP login");
	put_be32(login + 12, SRP_IU_MAX + 1);
	assert_rejected(ISERD_SRP_IU_TOO_LARGE, "IU length of 8277");
	put_be32(login + 12, SRP_IU_MIN - 1);
	assert_rejected(ISERD_SRP_NO_CHANNEL, "IU length of 63");
	put_be16(login + 8, 0x0016);
	assert_rejected(ISERD_SRP_BAD_FORMATS, "formats");
	login[10] = 2;
	assert_rejected(ISERD_SRP_NO_MULTI_CHANNEL, "multi-channel");
	log_in();
}

static void tables_scatter_and_gather_inside_or_outside_the_iu(void **state)
{
	(void)state;
	/* In the IU; partly in it; outside it; and with more entries than there are spares. */
	static const uint32_t shapes[][2] = {{1, 1}, {40, 40}, {40, 3}, {2, 0}, {3000, 8}};
	log_in();
	for (size_t i = 0; i < 2 * ARRAY_SIZE(shapes); i++) {
		size_t blocks = shapes[i / 2][0];
		fill_pattern(initiator.arena.base, blocks * BLOCK, 100 + i);
		uint32_t size = start_indirect(i % 2 ? SCSI_READ_10 : SCSI_WRITE_10, (uint32_t)blocks,
					       shapes[i / 2][1]);
		assert_response(send_iu(size), 1, SCSI_GOOD, 0);
		assert_int_equal(initiator.messages, i + 1);
		for (size_t block = 0; block < blocks; block++)
			assert_memory_equal(stored + block * BLOCK,
					    initiator.arena.base + (blocks - 1 - block) * BLOCK, BLOCK);
	}
}

static void residuals_and_sense_are_reported(void **state)
{
	(void)state;
	log_in();
	const uint8_t *reply = send_iu(start_direct(SCSI_READ_10, 2, 1, 700));
	assert_response(reply, 2, SCSI_GOOD, SRP_IN_UNDERFLOW);
	assert_int_equal(get_be32(reply + SRP_RESPONSE_IN_RESIDUAL), 188);
	assert_response(send_iu(start_direct(SCSI_READ_10, 3, 4, 1000)), 3, SCSI_GOOD, SRP_IN_OVERFLOW);
	assert_int_equal(get_be32(reply + SRP_RESPONSE_IN_RESIDUAL), 1048);
	assert_memory_equal(initiator.arena.base, stored, 1000);
	assert_int_equal(initiator.arena.base[1000] | initiator.arena.base[1001], 0);
	assert_response(send_iu(start_direct(SCSI_WRITE_10, 4, 1, 1024)), 4, SCSI_GOOD, SRP_OUT_UNDERFLOW);
	assert_int_equal(get_be32(reply + SRP_RESPONSE_OUT_RESIDUAL), 512);
	assert_response(send_iu(start_direct(SCSI_READ_10, 5, 9000, BLOCK)), 5, SCSI_CHECK_CONDITION,
			SRP_HAS_SENSE | SRP_IN_UNDERFLOW);
	assert_int_equal(initiator.length, SRP_RESPONSE_SIZE + get_be32(reply + SRP_RESPONSE_SENSE_LENGTH));
	assert_int_equal(reply[SRP_RESPONSE_SIZE + 2], SCSI_ILLEGAL_REQUEST);
}

/* Six reads use up the pool, so the writes behind them wait with their data. */
static void immediate_data_outlasts_a_wait_for_a_buffer(void **state)
{
	(void)state;
	log_in();
	stalling = true;
	for (uint64_t tag = 1; tag <= 6; tag++)
		post_iu(start_direct(SCSI_READ_10, tag, END_ARENA / BLOCK, END_ARENA));
	for (uint32_t tag = 7; tag <= LIMIT; tag++)
		post_iu(start_immediate(tag, tag));
	loop_advance(reactor, MILLISECOND);
	assert_int_equal(initiator.messages, 0);
	resume_store();
	loop_advance(reactor, MILLISECOND);
	assert_int_equal(credits, LIMIT);
	for (size_t tag = 7; tag <= LIMIT; tag++)
		assert_true(stored[tag * BLOCK] == tag && stored[tag * BLOCK + BLOCK - 1] == tag);
}

static void an_abort_waits_for_the_store_and_returns_both_credits(void **state)
{
	(void)state;
	log_in();
	stalling = true;
	send_iu(start_immediate(5, 0));
	start_management(SRP_ABORT_TASK, 5);
	send_iu(SRP_MANAGEMENT_SIZE);
	assert_int_equal(initiator.messages, 0);
	resume_store();
	loop_advance(reactor, MILLISECOND);
	assert_int_equal(initiator.messages, 1);
	assert_managed(SRP_COMPLETE);
}

static void an_abort_stops_a_write_that_is_being_fetched(void **state)
{
	(void)state;
	log_in();
	for (uint32_t listed = 0; listed <= 40; listed += 40) {
		post_iu(start_indirect(SCSI_WRITE_10, 40, listed));
		start_management(SRP_ABORT_TASK, 1);
		send_iu(SRP_MANAGEMENT_SIZE);
		assert_managed(SRP_COMPLETE);
	}
	assert_int_equal(initiator.messages, 2);
	start_iu(SRP_INITIATOR_LOGOUT, 0);
	send_iu(SRP_HEADER_SIZE);
	assert_ended("logged out");
}

static void a_reset_answers_every_command_before_itself(void **state)
{
	(void)state;
	log_in();
	stalling = true;
	for (uint64_t tag = 1; tag <= 9; tag++)
		post_iu(start_direct(SCSI_READ_10, tag, END_ARENA / BLOCK, END_ARENA));
	start_management(SRP_LUN_RESET, 0);
	assert_response(send_iu(SRP_MANAGEMENT_SIZE), 9, SCSI_TASK_ABORTED, SRP_IN_UNDERFLOW);
	resume_store();
	loop_advance(reactor, MILLISECOND);
	assert_int_equal(initiator.messages, 10);
	assert_managed(SRP_COMPLETE);

	start_management(SRP_ABORT_TASK, 12345);
	send_iu(SRP_MANAGEMENT_SIZE);
	assert_managed(SRP_COMPLETE);
	start_management(0x40, 0);
	send_iu(SRP_MANAGEMENT_SIZE);
	assert_managed(SRP_UNSUPPORTED);
	start_management(SRP_LUN_RESET, 0);
	ius[sent % ARRAY_SIZE(ius)][SRP_LUN + 1] = 9;
	send_iu(SRP_MANAGEMENT_SIZE);
	assert_managed(SRP_FAILED);
}

static void a_reset_answers_a_write_that_is_being_fetched_before_itself(void **state)
{
	(void)state;
	log_in();
	for (uint32_t listed = 0; listed <= 40; listed += 40) {
		post_iu(start_indirect(SCSI_WRITE_10, 40, listed));
		start_management(SRP_ABORT_TASK_SET, 0);
		send_iu(SRP_MANAGEMENT_SIZE);
		assert_managed(SRP_COMPLETE);
	}
	assert_int_equal(initiator.messages, 4);
}

static void a_channel_has_not_ended_while_a_write_can_land(void **state)
{
	(void)state;
	log_in();
	stalling = true;
	send_iu(start_immediate(5, 0));
	srp_target_close(&channel, "replaced");
	loop_advance(reactor, SECOND);
	assert_true(channel.closed && channel.session);
}

static void assert_refused_with(uint32_t size, size_t field, uint32_t value, const char *cause)
{
	put_be32(ius[sent % ARRAY_SIZE(ius)] + field, value);
	send_iu(size);
	assert_ended(cause);
}

static void bad_descriptors_end_the_channel(void **state)
{
	(void)state;
	const size_t head = SRP_COMMAND_SIZE, table_size = head + 12, total = head + 16, entry = head + 20;
	log_in();
	send_iu(start_direct(SCSI_WRITE_10, 1, 1, BLOCK) - 1);
	assert_ended("do not fit");
	send_iu(start_indirect(SCSI_WRITE_10, 4, 4) - 1);
	assert_ended("do not fit");
	assert_refused_with(start_direct(SCSI_WRITE_10, 1, 1, BLOCK), SRP_COMMAND_EXTRA_CDB - 3, 0xfc,
			    "do not fit");
	assert_refused_with(start_direct(SCSI_WRITE_10, 1, 1, BLOCK), 4, 0x00700000, "format 7");
	assert_refused_with(start_immediate(1, 0), 4, 0x00030000, "format 3");
	assert_refused_with(start_indirect(SCSI_WRITE_10, 4, 4), 4, 0x0020ff00, "do not fit");
	assert_refused_with(start_indirect(SCSI_WRITE_10, 4, 4), table_size, 48, "descriptor count, 4");
	assert_refused_with(start_indirect(SCSI_WRITE_10, 4, 0), table_size, 65, "whole entries");
	assert_refused_with(start_indirect(SCSI_WRITE_10, 4, 0), table_size, 0xfffffff0, "whole entries");
	assert_refused_with(start_indirect(SCSI_WRITE_10, 4, 4), total, 4096, "describes 2048 bytes");
	assert_refused_with(start_indirect(SCSI_WRITE_10, 4, 0), total, 4096, "describes 2048 bytes");
	assert_refused_with(start_immediate(1, 0), head, BLOCK + 1, "immediate data");
	assert_refused_with(start_immediate(1, 0), head, UINT32_MAX - 8, "immediate data");

	/* Lengths whose sum is right only in 32 bits, and an address that wraps. */
	uint32_t size = start_indirect(SCSI_WRITE_10, 2, 2);
	put_be32(ius[sent % ARRAY_SIZE(ius)] + entry + 12, UINT32_MAX);
	assert_refused_with(size, entry + 28, 1025, "describes 4294968320 bytes");
	size = start_direct(SCSI_WRITE_10, 1, 1, BLOCK);
	put_be32(ius[sent % ARRAY_SIZE(ius)] + head, UINT32_MAX);
	assert_refused_with(size, head + 4, UINT32_MAX - 8, "overflows");
}

static void bad_ius_end_the_channel(void **state)
{
	(void)state;
	log_in();
	start_iu(SRP_COMMAND, 1);
	send_iu(SRP_COMMAND_SIZE - 1);
	assert_ended("only 47 bytes");
	start_iu(SRP_MANAGEMENT, 1);
	send_iu(0);
	assert_ended("only 0 bytes");
	start_iu(SRP_RESPONSE, 1);
	send_iu(SRP_COMMAND_SIZE);
	assert_ended("type 0xc1");
	start_iu(SRP_CREDIT_RESPONSE, 0);
	send_iu(SRP_HEADER_SIZE);
	assert_ended("not outstanding");

	stalling = true;
	for (uint64_t tag = 0; tag < LIMIT; tag++)
		send_iu(start_direct(SCSI_READ_10, tag, 1, BLOCK));
	assert_false(channel.closed);
	send_iu(start_direct(SCSI_READ_10, LIMIT, 1, BLOCK));
	assert_ended("overran its request limit of 128");
}

static void the_target_has_one_request_outstanding_at_a_time(void **state)
{
	(void)state;
	log_in();
	loop_advance(reactor, 31 * SECOND);
	assert_int_equal(initiator.message[0], SRP_CREDIT_REQUEST);
	srp_target_set_access(&channel, &everything, true);
	loop_advance(reactor, SECOND);
	assert_int_equal(initiator.messages, 1);
	start_iu(SRP_CREDIT_RESPONSE, get_be64(initiator.message + SRP_TAG));
	assert_int_equal(send_iu(SRP_HEADER_SIZE)[0], SRP_EVENT_REQUEST);
	assert_int_equal(get_be16(initiator.message + SRP_EVENT_SIZE + 12), 0x3f0e);
	loop_advance(reactor, 61 * SECOND);
	assert_ended("has not answered");
}

int main(void)
{
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
	const struct CMUnitTest tests[] = {
		TEST(each_bad_login_has_its_rejection),
		TEST(tables_scatter_and_gather_inside_or_outside_the_iu),
		TEST(residuals_and_sense_are_reported),
		TEST(immediate_data_outlasts_a_wait_for_a_buffer),
		TEST(an_abort_waits_for_the_store_and_returns_both_credits),
		TEST(an_abort_stops_a_write_that_is_being_fetched),
		TEST(a_reset_answers_every_command_before_itself),
		TEST(a_reset_answers_a_write_that_is_being_fetched_before_itself),
		TEST(a_channel_has_not_ended_while_a_write_can_land),
		TEST(bad_descriptors_end_the_channel),
		TEST(bad_ius_end_the_channel),
		TEST(the_target_has_one_request_outstanding_at_a_time),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
