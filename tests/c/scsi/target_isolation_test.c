/* A stuck store holds up only its own LUN. */
#include "target_transport.h"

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

int main(void)
{
	const struct CMUnitTest tests[] = {
		session_test(a_stuck_lun_leaves_room_and_is_refused_beyond_its_share),
		session_test(a_share_of_the_buffers_is_free_from_the_start),
		session_test(any_number_of_stuck_luns_leaves_room_for_the_largest_command),
		session_test(a_busy_lun_is_never_refused),
		session_test(a_slow_lun_is_not_refused_until_it_stops_answering),
		session_test(a_slow_lun_cannot_fill_the_window),
		session_test(an_invalid_inquiry_or_report_luns_does_not_wait),
		session_test(a_session_s_only_lun_has_the_whole_depth),
		session_test(the_order_of_one_lun_s_commands_holds_up_no_other),
		session_test(waiting_task_management_is_bounded_and_holds_up_nothing),
		session_test(the_watchdog_spares_a_logout_that_waits_for_a_store),
		session_test(a_new_lun_does_not_inherit_the_commands_of_a_removed_one),
		session_test(a_held_lun_gets_only_its_share_of_a_new_session),
		session_test(one_session_lingers_however_often_its_initiator_returns),
	};
	return rig_run_tests(tests);
}
