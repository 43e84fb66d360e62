/*
 * A stuck store holds up only its own LUN, and so does a limit. The test is the transport, and has a window
 * as iSCSI does.
 */
#include "scsi/target_session.h"
#include "support/disk_rig.h"

#define HEALTHY 1
#define LUNS_MAX 48
#define TAGS 8192
#define WAITS (-1)
#define DISCARDED (-2)
#define MANAGED(outcome) (0x100 + (outcome))
#define NACA 0x04
#define LARGEST (DISK_MAX_TRANSFER / 512)

static struct client {
	struct target_session session;
	struct reason close_reason;
	struct target_buffers buffers;
	uint32_t in_window;
	bool ended, answers_pings;
} clients[8], *client;

static struct rig_lun *luns[LUNS_MAX + 1];
static int outcomes[TAGS];
static uint32_t last_tag;
static uint8_t next_initiator;
static struct disk_access next_access;

static struct client *client_of(struct target_session *session)
{
	return container_of(session, struct client, session);
}

static void fetch_data(struct target_task *task)
{
	if (target_command_data_out(task))
		memset(task->buffer.data, (int)task->tag, 512);
	target_command_execute(task);
}

static bool send_data(struct target_task *task)
{
	task->offset = task->outgoing;
	return true;
}

static void answer(struct target_task *task, int outcome)
{
	outcomes[task->tag] = outcome;
	client_of(task->session)->in_window -= !task->set_aside;
}

static bool send_status(struct target_task *task)
{
	answer(task, task->disk.status);
	target_task_free(task);
	return true;
}

static void discard(struct target_task *task)
{
	answer(task, DISCARDED);
}

static void managed(struct target_task *task, enum target_outcome outcome)
{
	answer(task, MANAGED((int)outcome));
	target_task_free(task);
}

static void set_aside(struct target_task *task)
{
	client_of(task->session)->in_window--;
}

static void close_session(struct target_session *session, const char *reason)
{
	reason_set(&client_of(session)->close_reason, "%s", reason);
}

static void timed_out(struct target_session *session, uint32_t seconds, const char *reason)
{
	(void)seconds;
	close_session(session, reason);
}

static void ping(struct target_session *session, bool is_silent)
{
	if (is_silent && client_of(session)->answers_pings)
		target_session_heard(session);
}

static void ended(struct target_session *session)
{
	client_of(session)->ended = true;
}

static struct target_task *take(void)
{
	assert_true(client->in_window++ < TARGET_QUEUE_DEPTH && ++last_tag < TAGS);
	outcomes[last_tag] = WAITS;
	target_session_heard(&client->session);
	return target_task_take(&client->session, last_tag);
}

/* Returns the tag. */
static uint32_t send_command(uint16_t lun, struct cdb cdb)
{
	struct target_task *task = take();
	memcpy(task->disk.cdb, cdb.bytes, sizeof cdb.bytes);
	put_be64(task->disk.lun_field, (uint64_t)lun << 48);
	task->disk.attribute = cdb.attribute;
	task->disk.offered = task->room = DISK_MAX_TRANSFER;
	target_command_start(task);
	target_command_claim(task, task->disk.length);
	target_command_received(task);
	rig_settle();
	return last_tag;
}

static uint32_t manage(enum disk_function function, uint16_t lun, uint32_t tag)
{
	target_manage(take(), function, (uint8_t[8]){0, (uint8_t)lun}, tag);
	rig_settle();
	return last_tag;
}

#define expect_answer(lun, cdb, outcome) assert_int_equal(outcomes[send_command(lun, cdb)], outcome)

static struct cdb writes(uint32_t blocks)
{
	return cdb_range(SCSI_WRITE_16, 0, 0, blocks);
}

static void pass(uint32_t seconds)
{
	for (uint32_t step = 0; step < 4 * seconds; step++) {
		loop_advance(rig.reactor, SECOND / 4);
		rig_settle();
	}
}

static void fill_window(uint16_t lun, struct cdb cdb)
{
	for (uint32_t room = TARGET_QUEUE_DEPTH - client->in_window; room; room--)
		send_command(lun, cdb);
}

static uint32_t count(int outcome)
{
	uint32_t found = 0;
	for (uint32_t tag = 1; tag <= last_tag; tag++)
		found += outcomes[tag] == outcome;
	return found;
}

static void log_in(struct client *next)
{
	static const struct target_transport transport = {
		.task_size = sizeof(struct target_task),
		.fetch_data = fetch_data,
		.send_data = send_data,
		.send_status = send_status,
		.discard = discard,
		.managed = managed,
		.set_aside = set_aside,
		.ping = ping,
		.timed_out = timed_out,
		.close = close_session,
		.ended = ended,
	};
	client = next;
	*client = (struct client){.session = {.transport = &transport,
					      .reactor = rig.reactor,
					      .close_reason = &client->close_reason,
					      .first_buffers = &client->buffers,
					      .staging_size = 512}};
	assert_int_equal(target_buffers_init(&client->buffers, DISK_MAX_TRANSFER), 0);
	struct disk_port port;
	disk_port_srp(&port, (uint8_t[16]){next_initiator});
	assert_int_equal(
		target_session_init(&client->session, rig_next_queue(rig.target), &port, &next_access), 0);
}

static void log_in_again(void)
{
	target_session_closed(&client->session);
	log_in(client + 1);
	expect_answer(HEALTHY, TEST_UNIT_READY, SCSI_CHECK_CONDITION);
}

/* LUNs 1 to `last`. All but the first are stuck. */
static void serve(uint16_t last)
{
	rig_close(rig.lun);
	for (uint16_t id = 1; id <= last; id++) {
		struct iserd_lun_args args = rig_lun_args(id);
		args.settings.size = DISK_MAX_TRANSFER;
		luns[id] = rig_open(rig.target, args, NULL, NULL, 0);
		rig_stall(luns[id], id != HEALTHY);
	}
	log_in(clients);
	for (uint16_t id = 1; id <= last; id++)
		expect_answer(id, TEST_UNIT_READY, SCSI_CHECK_CONDITION);
}

static int start(void **state)
{
	memset(clients, 0, sizeof clients);
	memset(luns, 0, sizeof luns);
	last_tag = 0;
	next_initiator = 1;
	next_access = (struct disk_access){.all_luns = true};
	return rig_setup(state);
}

static void release_stores(void)
{
	for (size_t id = 1; id <= LUNS_MAX && luns[id]; id++)
		rig_stall(luns[id], false);
}

static int stop(void **state)
{
	release_stores();
	struct client *end = clients;
	for (; end < clients + ARRAY_SIZE(clients) && end->session.transport; end++)
		if (!end->session.closed)
			target_session_closed(&end->session);
	rig_settle();
	for (struct client *each = clients; each < end; each++) {
		assert_true(each->ended);
		target_buffers_destroy(&each->buffers);
	}
	return rig_teardown(state);
}

RIG_TEST(a_stuck_lun_leaves_room_and_is_refused_beyond_its_share)
{
	serve(2);
	fill_window(2, writes(8));
	assert_int_equal(count(WAITS), TARGET_QUEUE_DEPTH);
	pass(1);
	assert_int_equal(count(SCSI_TASK_SET_FULL), 2 * DISK_SHARE_MAX);
	expect_answer(HEALTHY, cdb_read(0, 8), SCSI_GOOD);
	expect_answer(2, writes(8), SCSI_TASK_SET_FULL);
	expect_answer(2, TEST_UNIT_READY, SCSI_GOOD);
	release_stores();
	assert_int_equal(count(WAITS), 0);
	expect_answer(2, writes(8), SCSI_GOOD);
}

RIG_TEST(a_share_of_the_buffers_is_free_from_the_start)
{
	serve(2);
	for (int i = 0; i < 32; i++)
		send_command(2, writes(2048));
	expect_answer(HEALTHY, writes(2048), SCSI_GOOD);
}

RIG_TEST(any_number_of_stuck_luns_leaves_room_for_the_largest_command)
{
	serve(LUNS_MAX);
	for (uint16_t id = 2; id <= LUNS_MAX; id++) {
		fill_window(id, writes(id % 8 == 7 ? LARGEST : 8));
		pass(2);
		assert_true(client->in_window < TARGET_QUEUE_DEPTH);
		expect_answer(HEALTHY, cdb_read(0, 1), SCSI_GOOD);
	}
	assert_true(count(WAITS) > TARGET_QUEUE_DEPTH);
	expect_answer(HEALTHY, writes(LARGEST), SCSI_GOOD);
	assert_false(reason_is_set(&client->close_reason));
	release_stores();
	assert_int_equal(count(WAITS), 0);
}

RIG_TEST(a_busy_lun_is_never_refused)
{
	serve(2);
	sim_store_behave(luns[HEALTHY]->store, &(struct sim_behaviour){.seed = 1, .max_delay = 2 * SECOND});
	for (int round = 0; round < 100; round++) {
		fill_window(HEALTHY, writes(8));
		loop_advance(rig.reactor, 50 * MILLISECOND);
	}
	pass(10);
	assert_int_equal(count(SCSI_GOOD), last_tag - 2);
}

RIG_TEST(a_slow_lun_is_not_refused_until_it_stops_answering)
{
	serve(2);
	for (int i = 0; i < 96; i++)
		send_command(2, writes(8));
	pass(1);
	for (int round = 0; round < 4; round++) {
		rig_stall(luns[2], false);
		rig_stall(luns[2], true);
		fill_window(2, writes(8));
		pass(1);
	}
	assert_int_equal(count(SCSI_TASK_SET_FULL), 0);
	expect_answer(HEALTHY, cdb_read(0, 8), SCSI_GOOD);
	pass(2);
	assert_int_equal(count(SCSI_TASK_SET_FULL), 2 * DISK_SHARE_MAX);
}

RIG_TEST(a_slow_lun_cannot_fill_the_window)
{
	serve(2);
	send_command(2, writes(8));
	pass(1);
	rig_stall(luns[2], false);
	rig_stall(luns[2], true);
	fill_window(2, writes(8));
	pass(1);
	fill_window(2, writes(8));
	assert_int_equal(client->in_window, TARGET_QUEUE_DEPTH - 2 * DISK_SHARE_MAX);
}

/* These skip the LUN's share, so any number of them would pile up if they could wait. */
RIG_TEST(an_invalid_inquiry_or_report_luns_does_not_wait)
{
	serve(2);
	struct cdb ordered = writes(1);
	ordered.attribute = DISK_ORDERED;
	send_command(2, ordered);
	expect_answer(2, CDB(SCSI_INQUIRY, [5] = NACA), SCSI_CHECK_CONDITION);
	expect_answer(2, CDB(0xa0, [9] = 64, [11] = NACA), SCSI_CHECK_CONDITION);
}

RIG_TEST(a_session_s_only_lun_has_the_whole_depth)
{
	serve(1);
	rig_stall(luns[1], true);
	fill_window(1, writes(8));
	pass(5);
	struct iserd_lun_stats stats;
	disk_lun_stats(luns[1]->lun, &stats);
	assert_int_equal(stats.io.in_flight, TARGET_QUEUE_DEPTH);
}

RIG_TEST(the_order_of_one_lun_s_commands_holds_up_no_other)
{
	serve(2);
	struct cdb ordered = writes(LARGEST);
	ordered.attribute = DISK_ORDERED;
	send_command(2, writes(LARGEST / 2 + 4096));
	send_command(2, ordered);
	expect_answer(HEALTHY, cdb_read(0, 1), SCSI_GOOD);
	expect_answer(2, CDB(0xa0, [9] = 64), SCSI_GOOD);
	expect_answer(2, TEST_UNIT_READY, WAITS);
}

RIG_TEST(waiting_task_management_is_bounded_and_holds_up_nothing)
{
	serve(2);
	uint32_t write = send_command(2, writes(1));
	for (int round = 0; round < 4; round++) {
		for (int i = 0; i < 100; i++)
			manage(i % 2 ? DISK_ABORT_TASK : DISK_LUN_RESET, 2, write);
		pass(1);
	}
	assert_int_equal(count(MANAGED(TARGET_REJECTED)), 300);
	assert_int_equal(client->in_window, 0);
	expect_answer(HEALTHY, cdb_read(0, 1), SCSI_GOOD);
	assert_int_equal(outcomes[manage(DISK_LUN_RESET, HEALTHY, 0)], MANAGED(TARGET_COMPLETE));
	release_stores();
	assert_int_equal(count(MANAGED(TARGET_COMPLETE)), 101);
}

RIG_TEST(the_watchdog_spares_a_logout_that_waits_for_a_store)
{
	serve(2);
	target_session_start_watchdog(&client->session);
	send_command(2, writes(1));
	target_log_out(take());
	pass(120);
	assert_false(reason_is_set(&client->close_reason));
	assert_int_equal(outcomes[last_tag], WAITS);
}

RIG_TEST(a_new_lun_does_not_inherit_the_commands_of_a_removed_one)
{
	serve(2);
	fill_window(2, writes(8));
	pass(1);
	rig_close(luns[2]);
	rig_add_lun(2);
	pass(1);
	expect_answer(2, TEST_UNIT_READY, SCSI_CHECK_CONDITION);
	expect_answer(2, TEST_UNIT_READY, SCSI_CHECK_CONDITION);
	expect_answer(2, writes(8), SCSI_GOOD);
}

RIG_TEST(a_held_lun_gets_only_its_share_of_a_new_session)
{
	serve(2);
	send_command(2, writes(1));
	pass(1);
	log_in_again();
	uint32_t first = last_tag + 1;
	fill_window(2, writes(1));
	assert_int_equal(count(SCSI_TASK_SET_FULL), TARGET_QUEUE_DEPTH - DISK_SHARE_MAX);
	assert_int_equal(outcomes[manage(DISK_ABORT_TASK, 2, first)], MANAGED(TARGET_COMPLETE));
	expect_answer(HEALTHY, writes(2048), SCSI_GOOD);
}

/* As Linux recovers: it sends the command again, then an abort and a reset, and then logs in again. */
RIG_TEST(one_session_lingers_however_often_its_initiator_returns)
{
	serve(2);
	for (size_t i = 1; i < ARRAY_SIZE(clients); i++) {
		if (i > 1)
			expect_answer(2, TEST_UNIT_READY, SCSI_CHECK_CONDITION);
		manage(DISK_ABORT_TASK, 2, send_command(2, cdb_read(0, 1)));
		assert_int_equal(outcomes[manage(DISK_LUN_RESET, 2, 0)], WAITS);
		pass(1);
		log_in_again();
		assert_int_equal(clients[i - 1].ended, i > 1);
	}
}

/* Limits. */

#define LIMITED 2

static void limit_lun(uint16_t id, uint64_t iops, uint64_t bandwidth)
{
	struct iserd_lun_settings settings = luns[id]->args.settings;
	settings.throttle = (struct iserd_throttle){iops, bandwidth};
	assert_int_equal(rig_configure(luns[id], &settings), 0);
}

static void serve_limited(uint64_t iops, uint64_t bandwidth)
{
	serve(LIMITED);
	release_stores();
	limit_lun(LIMITED, iops, bandwidth);
	client->answers_pings = true;
}

static void add_session(uint8_t initiator)
{
	next_initiator = initiator;
	log_in(client + 1);
	for (uint16_t id = 1; id <= LIMITED; id++)
		expect_answer(id, TEST_UNIT_READY, SCSI_CHECK_CONDITION);
}

/* One session's reads. */
struct flood {
	uint16_t lun;
	uint32_t depth, done;
};

static uint32_t outstanding(void)
{
	return client->session.task_count - client->session.free_count;
}

/* Keeps each session at its depth for ten seconds. */
static void run_floods(struct flood *floods, size_t count, uint32_t blocks)
{
	for (uint32_t step = 0; step < 1000; step++) {
		for (size_t index = 0; index < count; index++)
			for (client = &clients[index]; outstanding() < floods[index].depth;
			     floods[index].done++)
				send_command(floods[index].lun, cdb_read(0, blocks));
		loop_advance(rig.reactor, 10 * MILLISECOND);
	}
	for (size_t index = 0; index < count; index++) {
		client = &clients[index];
		floods[index].done -= outstanding();
	}
}

RIG_TEST(sessions_get_equal_parts_of_a_lun_s_limit)
{
	serve_limited(200, 0);
	add_session(2);
	struct flood floods[] = {{LIMITED, 4, 0}, {LIMITED, 200, 0}};
	run_floods(floods, ARRAY_SIZE(floods), 1);
	assert_in_range(floods[0].done, 980, 1020);
	assert_in_range(floods[1].done, 980, 1020);
	assert_int_equal(count(SCSI_TASK_SET_FULL), 0);
	struct iserd_lun_stats stats;
	disk_lun_stats(luns[LIMITED]->lun, &stats);
	assert_in_range(stats.throttled.iops, 9900 * MILLISECOND, 10100 * MILLISECOND);
}

RIG_TEST(an_initiator_s_limit_covers_all_its_sessions_and_no_other_s)
{
	next_access.throttle.bandwidth = 400 * KIB;
	serve_limited(0, 0);
	add_session(1);
	add_session(2);
	struct flood floods[] = {{HEALTHY, 8, 0}, {LIMITED, 8, 0}, {LIMITED, 8, 0}};
	run_floods(floods, ARRAY_SIZE(floods), 8);
	assert_in_range(floods[0].done + floods[1].done, 980, 1020);
	assert_in_range(floods[2].done, 980, 1020);
}

RIG_TEST(a_limited_lun_leaves_the_window_and_the_buffers_to_the_others)
{
	serve_limited(0, 16 * MIB);
	for (uint32_t sent = 0; sent < 255; sent++)
		send_command(LIMITED, writes(2048));
	pass(2);
	assert_true(client->in_window <= DISK_SHARE_MAX && !client->session.active);
	expect_answer(HEALTHY, writes(LARGEST), SCSI_GOOD);
	pass(15);
	assert_int_equal(count(SCSI_GOOD), 256);
}

RIG_TEST(an_initiator_without_end_of_tags_is_refused_before_the_window_is_full)
{
	serve_limited(100, 0);
	for (uint32_t round = 0; round < 20; round++) {
		fill_window(LIMITED, writes(1));
		loop_advance(rig.reactor, 2 * THROTTLE_SLICE);
		assert_true(client->in_window <= DISK_SHARES);
	}
	assert_true(count(SCSI_TASK_SET_FULL) && client->session.task_count <= 2 * TARGET_TASKS);
}

RIG_TEST(no_command_waits_for_a_limit_until_it_times_out)
{
	serve_limited(2, 0);
	for (uint32_t sent = 0; sent < 100; sent++)
		send_command(LIMITED, writes(1));
	pass(21);
	assert_in_range(count(SCSI_GOOD), 40, 41);
	assert_int_equal(count(WAITS), 0);
}

RIG_TEST(a_command_that_alone_takes_longer_is_still_served)
{
	serve_limited(0, 256 * KIB);
	uint32_t tag = send_command(LIMITED, writes(LARGEST));
	pass(31);
	assert_int_equal(outcomes[tag], WAITS);
	pass(2);
	assert_int_equal(outcomes[tag], SCSI_GOOD);
}

RIG_TEST(probes_flushes_aborts_and_logins_do_not_wait_for_a_limit)
{
	serve_limited(1, 0);
	uint32_t first = send_command(LIMITED, writes(1));
	for (uint32_t sent = 0; sent < 15; sent++)
		send_command(LIMITED, writes(1));
	expect_answer(LIMITED, TEST_UNIT_READY, SCSI_GOOD);
	expect_answer(LIMITED, CDB(SCSI_INQUIRY, [4] = 36), SCSI_GOOD);
	expect_answer(LIMITED, CDB(SCSI_SYNCHRONIZE_CACHE_10), SCSI_GOOD);
	assert_int_equal(outcomes[manage(DISK_ABORT_TASK, LIMITED, first)], MANAGED(TARGET_COMPLETE));
	assert_int_equal(outcomes[first], DISCARDED);
	log_in_again();
	assert_true(clients[0].ended);
	assert_int_equal(count(DISCARDED), 16);
}

RIG_TEST(a_reset_from_another_session_ends_the_commands_that_wait)
{
	serve_limited(1, 0);
	for (uint32_t sent = 0; sent < 10; sent++)
		send_command(LIMITED, writes(1));
	add_session(2);
	assert_int_equal(outcomes[manage(DISK_LUN_RESET, LIMITED, 0)], MANAGED(TARGET_COMPLETE));
	loop_advance(rig.reactor, THROTTLE_SLICE);
	assert_int_equal(count(SCSI_TASK_ABORTED), 10);
}

RIG_TEST(writes_keep_their_order_when_a_limit_goes)
{
	serve_limited(1, 0);
	struct cdb ordered = TEST_UNIT_READY;
	ordered.attribute = DISK_ORDERED;
	send_command(LIMITED, writes(1));
	expect_answer(LIMITED, ordered, WAITS);
	expect_answer(LIMITED, TEST_UNIT_READY, WAITS);
	limit_lun(LIMITED, 0, 0);
	uint32_t last = send_command(LIMITED, writes(1));
	assert_int_equal(outcomes[last], WAITS);
	pass(1);
	assert_int_equal(count(WAITS), 0);
	rig_clear_attentions(rig.a, LIMITED);
	assert_int_equal(rig_content(rig.a, LIMITED, 0, 1), last);
}

RIG_TEST(a_write_does_not_land_long_after_its_initiator_fell_silent)
{
	serve_limited(1, 0);
	for (uint32_t sent = 0; sent < 15; sent++)
		send_command(LIMITED, writes(1));
	client->answers_pings = false;
	pass(4);
	assert_in_range(count(SCSI_GOOD), 2, 3);
	assert_int_equal(count(WAITS), 0);
}

RIG_TEST(the_commands_of_a_removed_lun_stop_waiting)
{
	serve_limited(1, 0);
	for (uint32_t sent = 0; sent < 10; sent++)
		send_command(LIMITED, writes(1));
	rig_close(luns[LIMITED]);
	luns[LIMITED] = NULL;
	loop_advance(rig.reactor, THROTTLE_SLICE);
	assert_int_equal(count(WAITS), 0);
}

#define isolation_test(name) cmocka_unit_test_setup_teardown(name, start, stop)

int main(void)
{
	const struct CMUnitTest tests[] = {
		isolation_test(a_stuck_lun_leaves_room_and_is_refused_beyond_its_share),
		isolation_test(a_share_of_the_buffers_is_free_from_the_start),
		isolation_test(any_number_of_stuck_luns_leaves_room_for_the_largest_command),
		isolation_test(a_busy_lun_is_never_refused),
		isolation_test(a_slow_lun_is_not_refused_until_it_stops_answering),
		isolation_test(a_slow_lun_cannot_fill_the_window),
		isolation_test(an_invalid_inquiry_or_report_luns_does_not_wait),
		isolation_test(a_session_s_only_lun_has_the_whole_depth),
		isolation_test(the_order_of_one_lun_s_commands_holds_up_no_other),
		isolation_test(waiting_task_management_is_bounded_and_holds_up_nothing),
		isolation_test(the_watchdog_spares_a_logout_that_waits_for_a_store),
		isolation_test(a_new_lun_does_not_inherit_the_commands_of_a_removed_one),
		isolation_test(a_held_lun_gets_only_its_share_of_a_new_session),
		isolation_test(one_session_lingers_however_often_its_initiator_returns),
		isolation_test(sessions_get_equal_parts_of_a_lun_s_limit),
		isolation_test(an_initiator_s_limit_covers_all_its_sessions_and_no_other_s),
		isolation_test(a_limited_lun_leaves_the_window_and_the_buffers_to_the_others),
		isolation_test(an_initiator_without_end_of_tags_is_refused_before_the_window_is_full),
		isolation_test(no_command_waits_for_a_limit_until_it_times_out),
		isolation_test(a_command_that_alone_takes_longer_is_still_served),
		isolation_test(probes_flushes_aborts_and_logins_do_not_wait_for_a_limit),
		isolation_test(a_reset_from_another_session_ends_the_commands_that_wait),
		isolation_test(writes_keep_their_order_when_a_limit_goes),
		isolation_test(a_write_does_not_land_long_after_its_initiator_fell_silent),
		isolation_test(the_commands_of_a_removed_lun_stop_waiting),
	};
	return rig_run_tests(tests);
}
