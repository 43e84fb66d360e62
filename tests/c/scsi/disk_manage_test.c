/* Task order and task management. No write may land once its abort has been confirmed. */
#include "support/disk_rig.h"

static struct rig_command *stalled_write(struct disk_nexus *nexus, uint64_t lba)
{
	rig_stall(rig.lun, true);
	return rig_issue(nexus, 1, cdb_write(lba, 1, 1));
}

static struct cdb tagged(struct cdb cdb, enum disk_attribute attribute)
{
	cdb.attribute = (uint8_t)attribute;
	return cdb;
}

RIG_TEST(each_function_waits_for_a_stalled_write)
{
	for (enum disk_function function = DISK_ABORT_TASK; function <= DISK_TARGET_RESET; function++) {
		rig_clear_attentions(rig.a, 1);
		struct rig_command *write = stalled_write(rig.a, 0);
		const struct rig_barrier *barrier = rig_manage(rig.a, function, 1, write);
		loop_advance(rig.reactor, 1000 * SECOND);
		assert_false(barrier->confirmed || write->done);
		rig_stall(rig.lun, false);
		assert_true(barrier->confirmed);
		assert_int_equal(rig_outcome(write), OUTCOME_SILENCE);
	}
}

RIG_TEST(an_aborted_write_whose_data_comes_later_writes_nothing)
{
	struct rig_command *write = rig_start(rig.a, 1, cdb_write(0, 1, 1));
	assert_true(rig_manage(rig.a, DISK_ABORT_TASK, 1, write)->confirmed);
	assert_true(write->abort_requested);
	rig_execute(write);
	assert_int_equal(rig_outcome(write), OUTCOME_SILENCE);
	expect_content(0, 1, 0);
}

RIG_TEST(an_aborted_command_takes_no_further_step)
{
	rig_stall(rig.lun, true);
	struct rig_command *fill = rig_issue(rig.a, 1, with_fill(cdb_range(0x41, 0, 0, RIG_BLOCKS), 1, 512));
	const struct rig_barrier *barrier = rig_manage(rig.a, DISK_ABORT_TASK, 1, fill);
	rig_stall(rig.lun, false);
	assert_true(barrier->confirmed);
	expect_content(512, RIG_BLOCKS - 512, 0);
}

RIG_TEST(an_abort_leaves_other_tasks_nexuses_and_luns_alone)
{
	rig_add_lun(2);
	rig_clear_attentions(rig.a, 2);
	rig_clear_attentions(rig.b, 2);
	struct rig_command *theirs = stalled_write(rig.b, 0);
	struct rig_command *elsewhere = rig_start(rig.a, 2, cdb_write(0, 1, 2));
	assert_true(rig_manage(rig.a, DISK_ABORT_TASK_SET, 1, NULL)->confirmed);
	rig_execute(elsewhere);
	assert_int_equal(rig_outcome(elsewhere), SCSI_GOOD);
	assert_true(rig_manage(rig.a, DISK_LUN_RESET, 2, NULL)->confirmed);
	assert_true(rig_drain(rig.a)->confirmed);
	rig_stall(rig.lun, false);
	assert_int_equal(rig_outcome(theirs), SCSI_GOOD);
}

RIG_TEST(a_reset_tells_the_other_nexus_of_its_aborted_tasks)
{
	struct rig_command *running = stalled_write(rig.b, 0),
			   *unfed = rig_start(rig.b, 1, cdb_write(1, 1, 1));
	const struct rig_barrier *barrier = rig_manage(rig.a, DISK_LUN_RESET, 1, NULL);
	assert_false(barrier->confirmed);
	rig_stall(rig.lun, false);
	assert_true(barrier->confirmed && !unfed->abort_requested);
	rig_execute(unfed);
	assert_int_equal(rig_outcome(running), SCSI_TASK_ABORTED);
	assert_int_equal(rig_outcome(unfed), SCSI_TASK_ABORTED);
	expect(rig.b, TEST_UNIT_READY, 0x062903);
	expect(rig.a, TEST_UNIT_READY, 0x062903);
	expect_content(1, 1, 0);
}

RIG_TEST(a_read_only_initiator_s_resets_leave_the_writer_alone)
{
	disk_nexus_set_access(rig.b, &(struct disk_access){.all_luns = true, .read_only = true});
	rig_clear_attentions(rig.b, 1);
	expect(rig.a, CDB(0x16), SCSI_GOOD);
	struct rig_command *write = stalled_write(rig.a, 0);
	for (enum disk_function function = DISK_ABORT_TASK_SET; function <= DISK_TARGET_RESET; function++)
		assert_true(rig_manage(rig.b, function, 1, NULL)->confirmed);
	rig_stall(rig.lun, false);
	assert_int_equal(rig_outcome(write), SCSI_GOOD);
	expect(rig.b, cdb_read(0, 1), SCSI_RESERVATION_CONFLICT);
}

RIG_TEST(an_abort_of_the_task_set_covers_every_channel_of_its_port)
{
	struct disk_nexus *first = rig_login(rig.target, "iqn.2026-01.test:c", 1, NULL),
			  *second = rig_login(rig.target, "iqn.2026-01.test:c", 1, NULL);
	rig_clear_attentions(second, 1);
	struct rig_command *write = stalled_write(second, 0);
	const struct rig_barrier *barrier = rig_manage(first, DISK_ABORT_TASK_SET, 1, NULL);
	assert_false(barrier->confirmed);
	rig_stall(rig.lun, false);
	assert_true(barrier->confirmed);
	assert_int_equal(rig_outcome(write), SCSI_TASK_ABORTED);
}

RIG_TEST(a_drain_waits_for_its_writes_and_only_then_releases_the_unit)
{
	expect(rig.a, CDB(0x16), SCSI_GOOD);
	stalled_write(rig.a, 0);
	struct rig_command *unfed = rig_start(rig.a, 1, cdb_write(1, 1, 1));
	const struct rig_barrier *drain = rig_drain(rig.a);
	assert_true(unfed->abort_requested && !drain->confirmed);
	disk_task_drop(&unfed->task);
	struct rig_command *reserve = rig_issue(rig.b, 1, CDB(0x16));
	assert_false(reserve->done);
	rig_stall(rig.lun, false);
	assert_true(drain->confirmed);
	assert_int_equal(rig_outcome(reserve), SCSI_GOOD);
}

RIG_TEST(a_drain_waits_for_its_own_reset_of_another_s_task)
{
	stalled_write(rig.b, 0);
	const struct rig_barrier *reset = rig_manage(rig.a, DISK_LUN_RESET, 1, NULL),
				 *drain = rig_drain(rig.a);
	assert_false(drain->confirmed);
	rig_stall(rig.lun, false);
	assert_true(reset->confirmed && drain->confirmed);
}

RIG_TEST(an_ordered_task_divides_the_queue_and_only_head_of_queue_passes_it)
{
	stalled_write(rig.a, 0);
	expect(rig.a, TEST_UNIT_READY, SCSI_GOOD);
	struct rig_command *ordered = rig_issue(rig.a, 1, tagged(TEST_UNIT_READY, DISK_ORDERED));
	struct rig_command *later = rig_issue(rig.b, 1, TEST_UNIT_READY);
	struct rig_command *aborted = rig_issue(rig.b, 1, cdb_write(1, 1, 1));
	expect(rig.a, tagged(TEST_UNIT_READY, DISK_HEAD_OF_QUEUE), SCSI_GOOD);
	assert_true(rig_manage(rig.b, DISK_ABORT_TASK, 1, aborted)->confirmed);
	assert_false(ordered->done || later->done);
	rig_stall(rig.lun, false);
	assert_true(ordered->done && later->done);
	expect_content(1, 1, 0);
	expect(rig.a, tagged(TEST_UNIT_READY, DISK_ACA), 0x054900);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		rig_test(each_function_waits_for_a_stalled_write),
		rig_test(an_aborted_write_whose_data_comes_later_writes_nothing),
		rig_test(an_aborted_command_takes_no_further_step),
		rig_test(an_abort_leaves_other_tasks_nexuses_and_luns_alone),
		rig_test(a_reset_tells_the_other_nexus_of_its_aborted_tasks),
		rig_test(a_read_only_initiator_s_resets_leave_the_writer_alone),
		rig_test(an_abort_of_the_task_set_covers_every_channel_of_its_port),
		rig_test(a_drain_waits_for_its_writes_and_only_then_releases_the_unit),
		rig_test(a_drain_waits_for_its_own_reset_of_another_s_task),
		rig_test(an_ordered_task_divides_the_queue_and_only_head_of_queue_passes_it),
	};
	return rig_run_tests(tests);
}
