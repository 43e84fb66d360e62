/* EXTENDED COPY, within a target and between targets on two reactors. */
#include "support/disk_rig.h"

#define UNREACHABLE 0x0a0804
#define FAILED 0x0a0000

static struct rig_lun *add_second_lun(struct iserd_lun_args args)
{
	struct rig_lun *lun = rig_open(rig.target, args, NULL, NULL, 0);
	rig_clear_attentions(rig.a, 2);
	rig_clear_attentions(rig.b, 2);
	expect(rig.a, cdb_write(0, 8, 1), SCSI_GOOD);
	return lun;
}

/* The status and sense of the read or write that failed, from the copy's own sense. */
static const uint8_t *cause(bool at_destination)
{
	const uint8_t *sense = rig.last->task.sense;
	assert_int_equal(sense[at_destination ? 9 : 8], 18);
	return sense + 18;
}

RIG_TEST(a_range_may_overlap_its_copy_either_way)
{
	enum {
		BLOCKS = 5000
	};
	static uint8_t data[BLOCKS * 512];
	fill_pattern(data, sizeof data, 1);
	expect(rig.a, with_data(cdb_range(SCSI_WRITE_10, 0, 0, BLOCKS), data, sizeof data), SCSI_GOOD);
	expect(rig.a, cdb_copy(AT(1, 0), AT(1, 100), BLOCKS), SCSI_GOOD);
	expect(rig.a, cdb_copy(AT(1, 100), AT(1, 3), BLOCKS), SCSI_GOOD);
	expect(rig.a, with_data(cdb_range(0x2f, 0x02, 3, BLOCKS), data, sizeof data), SCSI_GOOD);
	expect(rig.a, CDB(0x84, 0, 9, [13] = 12), SCSI_GOOD);
	expect_data(4, 1, 0, 1, 0, 0x00, 0x27, 0x10, 0x00);
}

RIG_TEST(block_sizes_may_differ_if_the_bytes_come_out_whole)
{
	struct iserd_lun_args args = rig_lun_args(2);
	args.block_size = 4096;
	add_second_lun(args);
	expect(rig.a, cdb_copy(AT(1, 0), (struct place){2, 1, 4096}, 7), 0x0a260a);
	expect(rig.a, cdb_copy(AT(1, 0), AT(2, 1), 8), 0x0a260a);
	expect(rig.a, cdb_copy(AT(1, 0), (struct place){2, 1, 4096}, 8), SCSI_GOOD);
	assert_int_equal(rig_content(rig.a, 2, 1, 1), 1);
}

RIG_TEST(a_segment_that_does_not_fit_writes_nothing)
{
	add_second_lun(rig_lun_args(2));
	expect(rig.a, cdb_copy(AT(1, 0), AT(2, RIG_BLOCKS - 3000), 3001), FAILED);
	assert_int_equal(cause(true)[1 + 12], 0x21);
	expect(rig.a, cdb_copy(AT(1, UINT64_MAX), AT(2, 0), 2), FAILED);
	assert_int_equal(rig_content(rig.a, 2, 0, RIG_BLOCKS), 0);
}

RIG_TEST(a_list_that_changes_after_the_check_has_no_effect)
{
	struct cdb one_segment = cdb_copy(AT(1, 0), AT(1, 8), 1);
	uint8_t list[16 + 2 * 32 + 2 * 28];
	memcpy(list, one_segment.out, one_segment.out_length);
	memcpy(list + one_segment.out_length, list + 80, 28);
	list[11] = 2 * 28;
	rig_stall(rig.lun, true);
	struct rig_command *copy =
		rig_issue(rig.a, 1, with_data(CDB(0x83, [13] = sizeof list), list, sizeof list));
	memset(copy->data, 0, sizeof list);
	rig_stall(rig.lun, false);
	rig_settle();
	assert_int_equal(rig_outcome(copy), 0);
}

RIG_TEST(both_ends_pass_the_caller_s_mask_and_write_protection)
{
	add_second_lun(rig_lun_args(2));
	disk_nexus_set_access(rig.b, &(struct disk_access){.luns = (uint16_t[]){2}, .lun_count = 1});
	rig_clear_attentions(rig.b, 2);
	expect_on(rig.b, 2, cdb_copy(AT(1, 0), AT(2, 0), 8), UNREACHABLE);
	expect_on(rig.b, 2, cdb_copy(AT(2, 0), AT(1, 0), 8), UNREACHABLE);
	expect_on(rig.b, 2, cdb_copy(AT(2, 0), AT(3, 0), 8), UNREACHABLE);

	disk_nexus_set_access(rig.b, &(struct disk_access){.all_luns = true, .read_only = true});
	rig_clear_attentions(rig.b, 2);
	expect_on(rig.b, 2, cdb_copy(AT(1, 0), AT(2, 0), 8), FAILED);
	assert_int_equal(cause(true)[1 + 2], SCSI_DATA_PROTECT);
	expect_content(0, 8, 1);
	assert_int_equal(rig_content(rig.a, 2, 0, 8), 0);
}

RIG_TEST(both_ends_pass_the_reservations)
{
	add_second_lun(rig_lun_args(2));
	expect_on(rig.a, 2, cdb_reserve(0, 0, 0, 1, 0), SCSI_GOOD);
	expect_on(rig.a, 2, cdb_reserve(1, 3, 1, 0, 0), SCSI_GOOD);
	expect(rig.b, cdb_copy(AT(1, 0), AT(2, 0), 8), FAILED);
	assert_int_equal(cause(true)[0], SCSI_RESERVATION_CONFLICT);
	expect(rig.b, cdb_copy(AT(2, 0), AT(1, 0), 8), FAILED);
	assert_int_equal(cause(false)[0], SCSI_RESERVATION_CONFLICT);
	expect_content(0, 8, 1);
}

RIG_TEST(another_target_needs_a_login_there_and_the_same_realm)
{
	struct disk_target *other = rig_other_target();
	struct rig_lun *far = rig_open(other, rig_lun_args(5), NULL, NULL, 0);
	expect(rig.a, cdb_write(0, 8, 1), SCSI_GOOD);
	rig_login(other, "iqn.2026-01.test:aa", 1, NULL);
	expect(rig.a, cdb_copy(AT(1, 0), AT(5, 0), 8), UNREACHABLE);

	struct disk_nexus *there = rig_login(other, "iqn.2026-01.test:a", 2, NULL);
	expect(rig.a, cdb_copy(AT(1, 0), AT(5, 0), 8), SCSI_GOOD);
	expect(rig.b, cdb_copy(AT(5, 0), AT(1, 8), 8), UNREACHABLE);
	expect_on(there, 5, TEST_UNIT_READY, 0x062900);
	assert_int_equal(rig_content(there, 5, 0, 8), 1);

	far->args.settings.realm[0] = 1;
	assert_int_equal(rig_configure(far, &far->args.settings), 0);
	expect(rig.a, cdb_copy(AT(5, 0), AT(1, 8), 8), UNREACHABLE);
}

RIG_TEST(an_abort_waits_for_a_write_on_another_target)
{
	struct disk_target *other = rig_other_target();
	struct rig_lun *far = rig_open(other, rig_lun_args(5), NULL, NULL, 0);
	struct disk_nexus *there = rig_login(other, "iqn.2026-01.test:a", 1, NULL);
	expect(rig.a, cdb_write(0, 4096, 1), SCSI_GOOD);
	rig_stall(far, true);
	struct rig_command *copy = rig_issue(rig.a, 1, cdb_copy(AT(1, 0), AT(5, 0), 4096));
	expect(rig.a, cdb_copy(AT(1, 0), AT(1, 1), 1), 0x050016);
	const struct rig_barrier *barrier = rig_manage(rig.a, DISK_ABORT_TASK, 1, copy);
	assert_false(barrier->confirmed);
	rig_stall(far, false);
	assert_true(barrier->confirmed);
	rig_clear_attentions(there, 5);
	assert_int_equal(rig_content(there, 5, 2048, 2048), 0);
}

RIG_TEST(a_lost_nexus_s_copy_holds_its_destination_on_another_target_and_not_its_source)
{
	struct disk_target *other = rig_other_target();
	struct rig_lun *far = rig_open(other, rig_lun_args(5), NULL, NULL, 0);
	struct disk_nexus *there = rig_login(other, "iqn.2026-01.test:a", 1, NULL);
	rig_clear_attentions(there, 5);
	rig_stall(far, true);
	rig_issue(rig.a, 1, cdb_copy(AT(1, 0), AT(5, 0), 8));
	expect_on(there, 5, TEST_UNIT_READY, SCSI_GOOD);
	assert_false(rig_drain(rig.a)->confirmed);
	expect(rig.b, cdb_write(0, 1, 1), SCSI_GOOD);
	struct rig_command *held = rig_issue(there, 5, TEST_UNIT_READY);
	assert_false(held->done);
	rig_stall(far, false);
	assert_int_equal(rig_outcome(held), SCSI_GOOD);
}

RIG_TEST(a_copy_waits_for_an_old_write_to_its_destination_and_can_be_aborted)
{
	struct rig_lun *second = add_second_lun(rig_lun_args(2));
	rig_stall(second, true);
	rig_issue(rig.b, 2, cdb_write(0, 1, 2));
	rig_drain(rig.b);
	struct rig_command *copy = rig_issue(rig.a, 1, cdb_copy(AT(1, 0), AT(2, 0), 8));
	assert_false(copy->done);
	assert_true(rig_manage(rig.a, DISK_ABORT_TASK, 1, copy)->confirmed);
	rig_stall(second, false);
	assert_int_equal(rig_content(rig.a, 2, 0, 1), 2);
}

RIG_TEST(a_copy_fails_when_its_destination_is_removed)
{
	struct rig_lun *second = add_second_lun(rig_lun_args(2));
	rig_stall(rig.lun, true);
	struct rig_command *copy = rig_issue(rig.a, 1, cdb_copy(AT(1, 0), AT(2, 0), 8));
	rig_close(second);
	assert_true(second->closed);
	rig_stall(rig.lun, false);
	assert_int_equal(rig_outcome(copy), UNREACHABLE);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		rig_test(a_range_may_overlap_its_copy_either_way),
		rig_test(block_sizes_may_differ_if_the_bytes_come_out_whole),
		rig_test(a_segment_that_does_not_fit_writes_nothing),
		rig_test(a_list_that_changes_after_the_check_has_no_effect),
		rig_test(both_ends_pass_the_caller_s_mask_and_write_protection),
		rig_test(both_ends_pass_the_reservations),
		rig_test(another_target_needs_a_login_there_and_the_same_realm),
		rig_test(an_abort_waits_for_a_write_on_another_target),
		rig_test(a_lost_nexus_s_copy_holds_its_destination_on_another_target_and_not_its_source),
		rig_test(a_copy_waits_for_an_old_write_to_its_destination_and_can_be_aborted),
		rig_test(a_copy_fails_when_its_destination_is_removed),
	};
	return rig_run_tests(tests);
}
