/* A limit is held, and holds up only its own LUN or initiator. */
#include "target_transport.h"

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

int main(void)
{
	const struct CMUnitTest tests[] = {
		session_test(sessions_get_equal_parts_of_a_lun_s_limit),
		session_test(an_initiator_s_limit_covers_all_its_sessions_and_no_other_s),
		session_test(a_limited_lun_leaves_the_window_and_the_buffers_to_the_others),
		session_test(an_initiator_without_end_of_tags_is_refused_before_the_window_is_full),
		session_test(no_command_waits_for_a_limit_until_it_times_out),
		session_test(a_command_that_alone_takes_longer_is_still_served),
		session_test(probes_flushes_aborts_and_logins_do_not_wait_for_a_limit),
		session_test(a_reset_from_another_session_ends_the_commands_that_wait),
		session_test(writes_keep_their_order_when_a_limit_goes),
		session_test(a_write_does_not_land_long_after_its_initiator_fell_silent),
		session_test(the_commands_of_a_removed_lun_stop_waiting),
	};
	return rig_run_tests(tests);
}
