/* RESERVE, persistent reservations, and saving them. */
#include <stdlib.h>

#include "support/disk_rig.h"

enum {
	REGISTER,
	RESERVE,
	RELEASE,
	CLEAR,
	PREEMPT,
	PREEMPT_AND_ABORT,
	REGISTER_IGNORING_KEY,
	MOVE
};
enum {
	KEY_A = 0xa,
	KEY_B = 0xb,
	APTPL = 1,
	CONFLICT = SCSI_RESERVATION_CONFLICT
};

#define READ_IN(action) CDB(0x5e, action, [7] = 0x10)

static void register_both_and_reserve(uint8_t type)
{
	expect(rig.a, cdb_reserve(REGISTER, 0, 0, KEY_A, 0), SCSI_GOOD);
	expect(rig.b, cdb_reserve(REGISTER, 0, 0, KEY_B, 0), SCSI_GOOD);
	expect(rig.a, cdb_reserve(RESERVE, type, KEY_A, 0, 0), SCSI_GOOD);
}

static void expect_access(struct disk_nexus *nexus, char access)
{
	rig_clear_attentions(nexus, 1);
	expect(nexus, cdb_read(0, 1), access == '-' ? CONFLICT : SCSI_GOOD);
	expect(nexus, cdb_write(0, 1, 1), access == 'w' ? SCSI_GOOD : CONFLICT);
	expect(nexus, CDB(0x25), SCSI_GOOD);
}

RIG_TEST(each_type_admits_whom_it_should)
{
	static const struct {
		uint8_t type;
		char registrant, stranger;
	} types[] = {{1, 'r', 'r'}, {3, '-', '-'}, {5, 'w', 'r'},
		     {6, 'w', '-'}, {7, 'w', 'r'}, {8, 'w', '-'}};
	struct disk_nexus *other_isid = rig_login(rig.target, "iqn.2026-01.test:a", 2, NULL);
	for (size_t i = 0; i < ARRAY_SIZE(types); i++) {
		register_both_and_reserve(types[i].type);
		expect_access(rig.a, 'w');
		expect_access(rig.b, types[i].registrant);
		expect_access(other_isid, types[i].stranger);
		expect(rig.b, cdb_reserve(RESERVE, types[i].type, KEY_B, 0, 0),
		       types[i].type < 7 ? CONFLICT : SCSI_GOOD);
		expect(rig.a, cdb_reserve(CLEAR, 0, KEY_A, 0, 0), SCSI_GOOD);
		expect(rig.b, TEST_UNIT_READY, 0x062a03);
		expect_access(other_isid, 'w');
	}
}

RIG_TEST(wrong_keys_and_types_change_nothing)
{
	register_both_and_reserve(5);
	expect(rig.b, cdb_reserve(REGISTER, 0, KEY_A, 1, 0), CONFLICT);
	expect(rig.b, cdb_reserve(CLEAR, 0, KEY_A, 0, 0), CONFLICT);
	expect(rig.b, cdb_reserve(PREEMPT, 5, KEY_B, 0xc, 0), CONFLICT);
	expect(rig.b, cdb_reserve(PREEMPT, 5, KEY_B, 0, 0), 0x052600);
	expect(rig.b, cdb_reserve(PREEMPT, 2, KEY_B, KEY_A, 0), 0x052400);
	expect(rig.b, cdb_reserve(RELEASE, 5, KEY_B, 0, 0), SCSI_GOOD);
	expect(rig.a, cdb_reserve(RELEASE, 6, KEY_A, 0, 0), 0x052604);
	expect(rig.a, READ_IN(1), SCSI_GOOD);
	expect_data(3, 2, 0, 0, 0, 16, 0, 0, 0, 0, 0, 0, 0, KEY_A, 0, 0, 0, 0, 0, 5);
	expect(rig.a, cdb_reserve(REGISTER, 0, KEY_A, 0, 0), SCSI_GOOD);
	expect(rig.b, TEST_UNIT_READY, 0x062a04);
}

RIG_TEST(a_reservation_outlives_its_nexus_and_a_reset)
{
	register_both_and_reserve(3);
	rig_logout(rig.a);
	rig_manage(rig.b, DISK_TARGET_RESET, 0, NULL);
	expect_access(rig.b, '-');
	expect_access(rig_login(rig.target, "iqn.2026-01.test:a", 1, NULL), 'w');
}

RIG_TEST(preempt_and_abort_answers_only_when_the_victim_cannot_write)
{
	register_both_and_reserve(5);
	rig_stall(rig.lun, true);
	struct rig_command *running = rig_issue(rig.a, 1, cdb_write(0, 1, 1));
	struct rig_command *unfed = rig_start(rig.a, 1, cdb_write(1, 1, 1));
	struct rig_command *fence = rig_issue(rig.b, 1, cdb_reserve(PREEMPT_AND_ABORT, 5, KEY_B, KEY_A, 0));
	assert_false(fence->done);
	rig_stall(rig.lun, false);
	assert_int_equal(rig_outcome(fence), SCSI_GOOD);
	assert_int_equal(rig_outcome(running), SCSI_TASK_ABORTED);
	rig_execute(unfed);
	expect(rig.a, TEST_UNIT_READY, 0x062a05);
	expect_content(1, 1, 0);
	expect_access(rig.a, 'r');
	expect(rig.b, READ_IN(0), SCSI_GOOD);
	expect_data(3, 3, 0, 0, 0, 8, 0, 0, 0, 0, 0, 0, 0, KEY_B);
}

RIG_TEST(key_0_preempts_all_other_registrants)
{
	register_both_and_reserve(8);
	expect(rig.b, cdb_reserve(PREEMPT, 1, KEY_B, 0, 0), SCSI_GOOD);
	expect_access(rig.a, 'r');
	expect(rig.b, READ_IN(3), SCSI_GOOD);
	expect_data(4, 0, 0, 0, 64, 0, 0, 0, 0, 0, 0, 0, KEY_B, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 1, 0, 0, 0,
		    40);
	expect_data(32, 0x45, 0, 0, 36);
	assert_string_equal((char *)rig.last->data + 36, "iqn.2026-01.test:b,i,0x000000000001");
}

RIG_TEST(a_reservation_moves_to_a_port_that_has_yet_to_log_in)
{
	register_both_and_reserve(3);
	uint8_t list[64] = {[7] = KEY_A, [15] = 0xc, [19] = 1, [23] = 40, 0x45, 0, 0, 36};
	memcpy(list + 28, "IQN.2026-01.test:c,i,0x00000000000A", 36);
	expect(rig.a, with_data(CDB(0x5f, MOVE, [8] = 63), list, 63), 0x051a00);
	expect(rig.a, with_data(CDB(0x5f, MOVE, [8] = 64), list, 64), SCSI_GOOD);
	expect_access(rig.a, '-');
	expect_access(rig_login(rig.target, "iqn.2026-01.test:c", 10, NULL), 'w');
}

RIG_TEST(the_two_kinds_of_reservation_exclude_each_other)
{
	expect(rig.a, CDB(0x16), SCSI_GOOD);
	expect(rig.b, CDB(0x57), SCSI_GOOD);
	expect_access(rig.b, '-');
	expect(rig.a, cdb_reserve(REGISTER, 0, 0, KEY_A, 0), CONFLICT);
	expect(rig.a, CDB(0x17), SCSI_GOOD);
	register_both_and_reserve(1);
	expect(rig.b, CDB(0x56), CONFLICT);
	expect(rig.a, CDB(0x56), SCSI_GOOD);
	expect_access(rig.b, 'r');
}

RIG_TEST(read_only_initiators_leave_a_writer_room_to_register)
{
	for (unsigned port = 0; port <= ISERD_REGISTRATIONS_MAX / 2; port++) {
		struct disk_nexus *reader = rig_login(
			rig.target, port > UINT8_MAX ? "iqn.2026-01.test:last" : "iqn.2026-01.test:reader",
			(uint8_t)port, &(struct disk_access){.all_luns = true, .read_only = true});
		rig_clear_attentions(reader, 1);
		expect(reader, cdb_reserve(REGISTER, 0, 0, KEY_B, 0),
		       port > UINT8_MAX ? 0x055504 : SCSI_GOOD);
		rig_logout(reader);
	}
	expect(rig.a, cdb_reserve(REGISTER, 0, 0, KEY_A, 0), SCSI_GOOD);
}

RIG_TEST(a_read_only_initiator_may_register_but_not_reserve)
{
	disk_nexus_set_access(rig.b, &(struct disk_access){.all_luns = true, .read_only = true});
	rig_clear_attentions(rig.b, 1);
	expect(rig.b, CDB(0x16), 0x072700);
	register_both_and_reserve(6);
	expect(rig.b, cdb_read(0, 1), SCSI_GOOD);
	expect(rig.b, cdb_reserve(PREEMPT, 3, KEY_B, KEY_A, 0), 0x072700);
}

static void finish_saving(const struct rig_command *command, bool succeeded)
{
	assert_true(rig.lun->unsaved && !command->done);
	rig.lun->unsaved = NULL;
	disk_lun_saved(rig.lun->lun, succeeded);
	rig_settle();
	assert_int_equal(rig_outcome(command), succeeded ? SCSI_GOOD : 0x044400);
}

RIG_TEST(a_change_takes_effect_only_once_it_is_saved)
{
	rig.lun->saves_slowly = true;
	struct rig_command *first = rig_issue(rig.a, 1, cdb_reserve(REGISTER, 0, 0, KEY_A, APTPL));
	struct rig_command *second = rig_issue(rig.a, 1, cdb_reserve(RESERVE, 3, KEY_A, 0, 0));
	finish_saving(first, true);
	expect_access(rig.b, 'w');
	finish_saving(second, false);
	expect_access(rig.b, 'w');
	finish_saving(rig_issue(rig.a, 1, cdb_reserve(RESERVE, 3, KEY_A, 0, 0)), true);
	expect_access(rig.b, '-');

	struct rig_command *last = rig_issue(rig.a, 1, cdb_reserve(REGISTER_IGNORING_KEY, 0, 0, KEY_A, 0));
	assert_false(rig.lun->unsaved->head.persistent);
	finish_saving(last, true);
	finish_saving(rig_issue(rig.a, 1, cdb_reserve(CLEAR, 0, KEY_A, 0, 0)), false);
	expect_access(rig.b, '-');
	expect(rig.a, READ_IN(0), SCSI_GOOD);
	expect_data(0, 0, 0, 0, 2);
}

RIG_TEST(saved_reservations_are_restored_unless_they_are_inconsistent)
{
	register_both_and_reserve(3);
	rig.lun->saves_slowly = true;
	struct rig_command *command = rig_issue(rig.b, 1, cdb_reserve(REGISTER, 0, KEY_B, KEY_B, APTPL));
	size_t size = disk_reservations_size(2);
	struct disk_reservations *saved = memcpy(malloc(size), rig.lun->unsaved, size);
	rig_close(rig.lun);
	assert_true(command->done && rig.lun->closed);

	assert_null(rig_open(rig.target, rig_lun_args(1), NULL, saved, size - 1));
	saved->registrations[1].holder = true;
	assert_null(rig_open(rig.target, rig_lun_args(1), NULL, saved, size));
	saved->registrations[1].holder = false;
	assert_non_null(rig_open(rig.target, rig_lun_args(1), NULL, saved, size));
	free(saved);
	expect_access(rig.a, 'w');
	expect(rig.a, READ_IN(0), SCSI_GOOD);
	expect_data(0, 0, 0, 0, 3);
	expect_access(rig.b, '-');
}

RIG_TEST(a_lun_that_cannot_save_refuses_aptpl)
{
	struct iserd_lun_args args = rig_lun_args(2);
	args.saves_reservations = false;
	rig_open(rig.target, args, NULL, NULL, 0);
	rig_clear_attentions(rig.a, 2);
	expect_on(rig.a, 2, READ_IN(2), SCSI_GOOD);
	assert_false(rig.last->data[2] & 1);
	expect_on(rig.a, 2, cdb_reserve(REGISTER, 0, 0, KEY_A, APTPL), 0x052600);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		rig_test(each_type_admits_whom_it_should),
		rig_test(wrong_keys_and_types_change_nothing),
		rig_test(a_reservation_outlives_its_nexus_and_a_reset),
		rig_test(preempt_and_abort_answers_only_when_the_victim_cannot_write),
		rig_test(key_0_preempts_all_other_registrants),
		rig_test(a_reservation_moves_to_a_port_that_has_yet_to_log_in),
		rig_test(the_two_kinds_of_reservation_exclude_each_other),
		rig_test(read_only_initiators_leave_a_writer_room_to_register),
		rig_test(a_read_only_initiator_may_register_but_not_reserve),
		rig_test(a_change_takes_effect_only_once_it_is_saved),
		rig_test(saved_reservations_are_restored_unless_they_are_inconsistent),
		rig_test(a_lun_that_cannot_save_refuses_aptpl),
	};
	return rig_run_tests(tests);
}
