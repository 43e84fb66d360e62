/* What a target's session does as time passes. The system tests have the rest, PDU by PDU. */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "iscsi/target.h"
#include "support/disk_rig.h"

#define HOUR (3600 * SECOND)

static struct {
	struct iscsi_conn *conn;
	struct iscsi_target *session;
	int fd; /* the initiator's end */
	bool ended;
} bench;

static void on_ended(void *owner)
{
	*(bool *)owner = true;
}

/* A Unix socket reports no acknowledgements, and so stands for a host whose TCP is silent. */
static int start(void **state, bool tcp_answers, const uint8_t isid[6])
{
	rig_setup(state);
	int fds[2];
	if (tcp_answers)
		tcp_pair(fds);
	else
		assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, fds), 0);
	struct reason why = {0};
	struct disk_port port;
	disk_port_iscsi(&port, "iqn.2026-01.test:host", isid);
	bench.fd = fds[0];
	bench.ended = false;
	bench.conn = iscsi_tcp_open(rig.reactor, fds[1], true, &why);
	assert_non_null(bench.conn);
	bench.conn->params.first_burst = bench.conn->params.max_burst = 65536;
	struct iscsi_target_setup setup = {.disk = rig_next_queue(rig.target),
					   .port = &port,
					   .access = &(struct disk_access){.all_luns = true},
					   .ended = on_ended,
					   .owner = &bench.ended};
	memcpy(setup.isid, isid, sizeof setup.isid);
	bench.session = iscsi_target_start(bench.conn, &setup, &why);
	assert_non_null(bench.session);
	rig_settle();
	return 0;
}

static int with_silent_tcp(void **state)
{
	return start(state, false, (uint8_t[6]){0x80});
}

static int with_live_tcp(void **state)
{
	return start(state, true, (uint8_t[6]){0x80});
}

static int as_ipxe(void **state)
{
	return start(state, false, (uint8_t[6]){0x40, 0x00, 0x27, 0x23, 0x12, 0x34});
}

static int stop(void **state)
{
	iscsi_close(bench.conn, "the test is over");
	close(bench.fd);
	rig_settle();
	assert_true(bench.ended);
	iscsi_target_free(bench.session);
	iscsi_conn_free(bench.conn);
	return rig_teardown(state);
}

static void await_input(int fd)
{
	assert_int_equal(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 60000), 1);
}

static bool heard_nothing(void)
{
	rig_settle();
	return recv(bench.fd, (uint8_t[1]){0}, 1, MSG_DONTWAIT) < 0;
}

/* Returns the header of the next PDU. */
static const uint8_t *expect_pdu(unsigned opcode)
{
	static uint8_t bhs[ISCSI_BHS_SIZE], data[ISCSI_LOGIN_SEGMENT];
	rig_settle();
	await_input(bench.fd);
	assert_int_equal(recv(bench.fd, bhs, sizeof bhs, MSG_WAITALL), sizeof bhs);
	assert_int_equal(bhs_opcode(bhs), opcode);
	size_t length = align_up(bhs_data_length(bhs), 4);
	if (length)
		assert_int_equal(recv(bench.fd, data, length, MSG_WAITALL), length);
	return bhs;
}

static void send_pdu(const uint8_t bhs[ISCSI_BHS_SIZE])
{
	assert_int_equal(write(bench.fd, bhs, ISCSI_BHS_SIZE), ISCSI_BHS_SIZE);
	await_input(iscsi_tcp_socket(bench.conn));
	rig_settle();
}

static void send_command(struct cdb cdb, uint32_t data_out)
{
	uint8_t bhs[ISCSI_BHS_SIZE] = {ISCSI_COMMAND, ISCSI_FINAL | (data_out ? 0x20 : 0), [BHS_LUN + 1] = 1};
	put_be32(bhs + 20, data_out);
	put_be32(bhs + BHS_CMD_SN, bench.conn->cmd_sn);
	memcpy(bhs + 32, cdb.bytes, 16);
	send_pdu(bhs);
}

/* Returns the status. */
static uint8_t run(struct cdb cdb)
{
	send_command(cdb, 0);
	return expect_pdu(ISCSI_RESPONSE)[3];
}

static void finish_login(void)
{
	uint8_t bhs[ISCSI_BHS_SIZE] = {ISCSI_LOGIN_RESPONSE};
	iscsi_send_control(bench.conn, bhs, sizeof bhs);
	expect_pdu(ISCSI_LOGIN_RESPONSE);
	assert_int_equal(run(TEST_UNIT_READY), SCSI_CHECK_CONDITION);
}

static void expect_end_after(uint64_t silence, const char *reason)
{
	loop_advance(rig.reactor, silence - 16 * SECOND);
	assert_false(bench.ended);
	loop_advance(rig.reactor, 17 * SECOND);
	assert_true(bench.ended);
	assert_contains(bench.conn->reason.text, reason);
}

static void send_nop(uint32_t transfer_tag)
{
	uint8_t bhs[ISCSI_BHS_SIZE] = {ISCSI_NOP_OUT | ISCSI_IMMEDIATE, ISCSI_FINAL};
	put_be32(bhs + BHS_TASK_TAG, ISCSI_NO_TAG);
	put_be32(bhs + BHS_TRANSFER_TAG, transfer_tag);
	send_pdu(bhs);
}

/* Returns its transfer tag. */
static uint32_t expect_ping(void)
{
	const uint8_t *bhs = expect_pdu(ISCSI_NOP_IN);
	assert_int_equal(get_be32(bhs + BHS_TASK_TAG), ISCSI_NO_TAG);
	assert_int_not_equal(get_be32(bhs + BHS_TRANSFER_TAG), ISCSI_NO_TAG);
	assert_int_equal(get_be32(bhs + BHS_STAT_SN), bench.conn->stat_sn);
	return get_be32(bhs + BHS_TRANSFER_TAG);
}

RIG_TEST(a_silent_initiator_is_pinged_and_then_timed_out)
{
	loop_advance(rig.reactor, 31 * SECOND);
	expect_ping();
	loop_advance(rig.reactor, 28 * SECOND);
	assert_false(bench.ended);
	loop_advance(rig.reactor, 2 * SECOND);
	assert_true(bench.ended);
	assert_contains(bench.conn->reason.text, "not answered a ping");
}

RIG_TEST(an_idle_initiator_that_answers_stays)
{
	for (int round = 0; round < 300; round++) {
		loop_advance(rig.reactor, 30 * SECOND);
		send_nop(expect_ping());
	}
	assert_false(bench.ended);
}

RIG_TEST(a_busy_initiator_is_not_pinged)
{
	for (int round = 0; round < 20; round++) {
		loop_advance(rig.reactor, 14 * SECOND);
		send_nop(ISCSI_NO_TAG);
	}
	assert_true(heard_nothing());
}

RIG_TEST(an_initiator_that_has_answered_is_timed_out_even_if_its_tcp_lives)
{
	finish_login();
	for (int round = 0; round < 3; round++) {
		loop_advance(rig.reactor, 10 * SECOND);
		if (round == 2)
			send_nop(expect_ping());
		assert_int_equal(run(TEST_UNIT_READY), SCSI_GOOD);
	}
	expect_end_after(60 * SECOND, "not answered a ping");
}

RIG_TEST(firmware_may_idle_for_a_day_while_its_tcp_lives)
{
	finish_login();
	loop_advance(rig.reactor, 23 * HOUR);
	expect_ping();
	assert_int_equal(run(TEST_UNIT_READY), SCSI_GOOD);
	expect_end_after(24 * HOUR, "idle for 24 hours");
}

RIG_TEST(a_silent_initiator_does_not_keep_a_lun_reserved)
{
	finish_login();
	assert_int_equal(run(CDB(0x16)), SCSI_GOOD);
	assert_int_not_equal(rig_run(rig.a, 1, cdb_read(0, 1)), SCSI_GOOD);
	expect_end_after(60 * SECOND, "not answered a ping");
	expect(rig.a, cdb_read(0, 1), SCSI_GOOD);
}

RIG_TEST(a_silent_initiator_does_not_keep_a_write_open)
{
	finish_login();
	send_command(cdb_write(0, 1, 0), 512);
	expect_pdu(ISCSI_R2T);
	expect_end_after(60 * SECOND, "not answered a ping");
}

RIG_TEST(the_kernel_probes_an_idle_host)
{
	int fd = iscsi_tcp_socket(bench.conn), probes = 0, idle = 0;
	socklen_t size = sizeof(int);
	assert_int_equal(getsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &probes, &size), 0);
	assert_int_equal(getsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &idle, &size), 0);
	assert_true(probes && idle <= 15);
}

RIG_TEST(ipxe_is_sent_nothing_and_its_tcp_may_be_silent_for_an_hour)
{
	finish_login();
	loop_advance(rig.reactor, HOUR - 60 * SECOND);
	iscsi_target_announce_luns(bench.session);
	assert_true(heard_nothing());
	assert_int_equal(run(TEST_UNIT_READY), SCSI_GOOD);
	expect_end_after(HOUR, "logs in again");
}

RIG_TEST(new_luns_are_announced_only_after_the_last_login_response)
{
	iscsi_target_announce_luns(bench.session);
	finish_login();
	send_nop(ISCSI_NO_TAG);
	assert_true(heard_nothing());
	iscsi_target_announce_luns(bench.session);
	expect_pdu(ISCSI_ASYNC);
}

RIG_TEST(new_luns_are_announced_only_once_a_ping_is_answered)
{
	finish_login();
	iscsi_target_announce_luns(bench.session);
	uint32_t tag = expect_ping();
	iscsi_target_announce_luns(bench.session);
	assert_int_equal(run(TEST_UNIT_READY), SCSI_GOOD);
	assert_true(heard_nothing());
	send_nop(tag);
	expect_pdu(ISCSI_ASYNC);
	send_nop(ISCSI_NO_TAG);
	assert_true(heard_nothing());
}

#define session_test(name, setup) cmocka_unit_test_setup_teardown(name, setup, stop)

int main(void)
{
	const struct CMUnitTest tests[] = {
		session_test(a_silent_initiator_is_pinged_and_then_timed_out, with_silent_tcp),
		session_test(an_idle_initiator_that_answers_stays, with_silent_tcp),
		session_test(a_busy_initiator_is_not_pinged, with_silent_tcp),
		session_test(an_initiator_that_has_answered_is_timed_out_even_if_its_tcp_lives,
			     with_live_tcp),
		session_test(firmware_may_idle_for_a_day_while_its_tcp_lives, with_live_tcp),
		session_test(a_silent_initiator_does_not_keep_a_lun_reserved, with_live_tcp),
		session_test(a_silent_initiator_does_not_keep_a_lun_reserved, as_ipxe),
		session_test(a_silent_initiator_does_not_keep_a_write_open, with_live_tcp),
		session_test(the_kernel_probes_an_idle_host, with_live_tcp),
		session_test(ipxe_is_sent_nothing_and_its_tcp_may_be_silent_for_an_hour, as_ipxe),
		session_test(new_luns_are_announced_only_after_the_last_login_response, with_silent_tcp),
		session_test(new_luns_are_announced_only_once_a_ping_is_answered, with_silent_tcp),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
