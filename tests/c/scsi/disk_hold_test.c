/* What a lost nexus has left in a store holds up later commands to that LUN, and to no other. */
#include "support/disk_rig.h"

#define INQUIRY CDB(SCSI_INQUIRY, [4] = 36)
#define RESERVE CDB(0x16)

static void lose_a_with(struct cdb cdb)
{
	rig_stall(rig.lun, true);
	rig_issue(rig.a, 1, cdb);
	assert_false(rig_drain(rig.a)->confirmed);
}

RIG_TEST(every_later_command_waits_for_an_old_write)
{
	lose_a_with(cdb_write(0, 1, 1));
	struct disk_nexus *again = rig_login(rig.target, "iqn.2026-01.test:a", 1, NULL);
	struct cdb urgent = TEST_UNIT_READY;
	urgent.attribute = DISK_HEAD_OF_QUEUE;
	const struct rig_command *held[] = {
		rig_issue(again, 1, INQUIRY),
		rig_issue(rig.b, 1, urgent),
		rig_issue(rig.b, 1, cdb_reserve(6, 0, 0, 7, 0)),
		rig_issue(rig.b, 1, cdb_write(0, 1, 2)),
	};
	for (size_t i = 0; i < ARRAY_SIZE(held); i++)
		assert_false(held[i]->done);
	struct iserd_lun_stats stats;
	disk_lun_stats(rig.lun->lun, &stats);
	assert_int_equal(stats.io.in_flight, 1 + ARRAY_SIZE(held));
	rig_stall(rig.lun, false);
	for (size_t i = 0; i < ARRAY_SIZE(held); i++)
		assert_int_equal(rig_outcome(held[i]), SCSI_GOOD);
	assert_int_equal(rig_content(rig.b, 1, 0, 1), 2);
}

RIG_TEST(the_hold_follows_the_lun_and_not_its_number)
{
	rig_add_lun(2);
	rig_clear_attentions(rig.a, 2);
	lose_a_with(cdb_write(0, 1, 1));
	struct disk_access swapped = {
		.luns = (uint16_t[]){1, 2}, .lun_count = 2, .numbers = (uint16_t[]){2, 1}};
	struct disk_nexus *again = rig_login(rig.target, "iqn.2026-01.test:a", 1, &swapped);
	assert_true(rig_issue(again, 1, INQUIRY)->done);
	const struct rig_command *held = rig_issue(again, 2, INQUIRY);
	assert_false(held->done);
	rig_stall(rig.lun, false);
	assert_int_equal(rig_outcome(held), SCSI_GOOD);
}

RIG_TEST(a_later_write_cannot_overtake_a_slow_old_one)
{
	sim_store_behave(rig.lun->store, &(struct sim_behaviour){.write_delay = SECOND});
	rig_issue(rig.a, 1, cdb_write(0, 1, 1));
	rig_drain(rig.a);
	sim_store_behave(rig.lun->store, &(struct sim_behaviour){0});
	rig_issue(rig.b, 1, cdb_write(0, 1, 2));
	loop_advance(rig.reactor, 2 * SECOND);
	assert_int_equal(rig_content(rig.b, 1, 0, 1), 2);
}

RIG_TEST(commands_about_the_target_are_not_held)
{
	lose_a_with(cdb_write(0, 1, 1));
	struct cdb ordered = TEST_UNIT_READY;
	ordered.attribute = DISK_ORDERED;
	expect(rig.b, ordered, OUTCOME_PENDING);
	expect(rig.b, CDB(0xa0, [9] = 64), SCSI_GOOD);
	expect(rig.b, CDB(SCSI_INQUIRY), SCSI_GOOD);
	rig_stall(rig.lun, false);
}

RIG_TEST(a_held_command_is_aborted_at_once)
{
	lose_a_with(cdb_write(0, 1, 1));
	struct rig_command *write = rig_issue(rig.b, 1, cdb_write(1, 1, 2));
	assert_true(rig_manage(rig.b, DISK_ABORT_TASK, 1, write)->confirmed);
	rig_stall(rig.lun, false);
	assert_int_equal(rig_content(rig.b, 1, 1, 1), 0);
}

RIG_TEST(another_lun_is_not_held_and_no_longer_reserved)
{
	rig_add_lun(2);
	rig_clear_attentions(rig.a, 2);
	rig_clear_attentions(rig.b, 2);
	expect_on(rig.a, 2, RESERVE, SCSI_GOOD);
	lose_a_with(cdb_write(0, 1, 1));
	expect_on(rig.b, 2, cdb_write(0, 1, 2), SCSI_GOOD);
	rig_stall(rig.lun, false);
}

RIG_TEST(an_old_read_holds_only_its_own_initiator_s_use_of_the_store)
{
	lose_a_with(cdb_read(0, 1));
	struct disk_nexus *again = rig_login(rig.target, "iqn.2026-01.test:a", 2, NULL);
	rig_clear_attentions(again, 1);
	expect(again, INQUIRY, SCSI_GOOD);
	rig_issue(again, 1, cdb_read(0, 1));
	assert_true(rig_drain(again)->confirmed);
	rig_issue(rig.b, 1, cdb_read(0, 1));
	assert_false(rig_drain(rig.b)->confirmed);
	rig_stall(rig.lun, false);
}

RIG_TEST(initiators_of_ever_new_names_leave_a_bounded_number_of_nexuses)
{
	rig_stall(rig.lun, true);
	uint32_t lingering = 0;
	for (int i = 0; i < 100; i++) {
		char name[] = {'n', (char)('0' + i / 10), (char)('0' + i % 10), 0};
		struct disk_nexus *nexus = rig_login(rig.target, name, 1, NULL);
		rig_clear_attentions(nexus, 1);
		rig_issue(nexus, 1, cdb_read(0, 1));
		lingering += !rig_drain(nexus)->confirmed;
	}
	assert_int_equal(lingering, 64);
	rig_stall(rig.lun, false);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		rig_test(every_later_command_waits_for_an_old_write),
		rig_test(the_hold_follows_the_lun_and_not_its_number),
		rig_test(a_later_write_cannot_overtake_a_slow_old_one),
		rig_test(commands_about_the_target_are_not_held),
		rig_test(a_held_command_is_aborted_at_once),
		rig_test(another_lun_is_not_held_and_no_longer_reserved),
		rig_test(an_old_read_holds_only_its_own_initiator_s_use_of_the_store),
		rig_test(initiators_of_ever_new_names_leave_a_bounded_number_of_nexuses),
	};
	return rig_run_tests(tests);
}
