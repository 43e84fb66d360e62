/* A LUN's record of problems, and what a store's errors mean for the initiator. */
#include <errno.h>

#include "base/log.h"
#include "support/disk_rig.h"

static uint32_t lines;

static void count_line(struct log_sink *sink, enum iserd_log_level level, const char *line)
{
	(void)sink, (void)level, (void)line;
	lines++;
}

static void count_lines(void)
{
	static struct log_sink sink = {count_line};
	lines = 0;
	log_set_sink(&sink);
}

static struct iserd_lun_problem problem(enum iserd_lun_cause cause)
{
	struct iserd_lun_stats stats;
	disk_lun_stats(rig.lun->lun, &stats);
	return stats.problems[cause];
}

static void fail_writes(int error)
{
	sim_store_behave(rig.lun->store, &(struct sim_behaviour){.write_error = error});
}

RIG_TEST(a_stuck_store_is_recorded_with_its_start_and_logged_twice)
{
	count_lines();
	loop_advance(rig.reactor, 100 * SECOND);
	uint64_t start = rig.reactor->now;
	rig_stall(rig.lun, true);
	rig_issue(rig.a, 1, cdb_read(0, 1));
	loop_advance(rig.reactor, 4 * SECOND);
	assert_false(problem(ISERD_LUN_STUCK).count);
	loop_advance(rig.reactor, 60 * SECOND);
	assert_true(problem(ISERD_LUN_STUCK).ongoing && problem(ISERD_LUN_STUCK).since == start);
	rig_stall(rig.lun, false);
	loop_advance(rig.reactor, 60 * SECOND);
	assert_false(problem(ISERD_LUN_STUCK).ongoing);
	assert_int_equal(problem(ISERD_LUN_STUCK).last, start + 64 * SECOND);
	assert_int_equal(lines, 2);
	assert_int_equal(reactor_next_deadline(rig.reactor), FOREVER);
}

RIG_TEST(a_full_store_stays_so_until_a_write_succeeds)
{
	count_lines();
	fail_writes(ENOSPC);
	for (int i = 0; i < 3; i++) {
		expect(rig.a, cdb_write(2, 1, 1), 0x072707);
		expect(rig.a, cdb_read(0, 1), SCSI_GOOD);
		loop_advance(rig.reactor, 20 * SECOND);
	}
	struct iserd_lun_problem full = problem(ISERD_LUN_FULL);
	assert_true(full.ongoing && full.count == 3 && full.error == ENOSPC && full.offset == 1024);
	assert_int_equal(full.last - full.since, 40 * SECOND);
	fail_writes(0);
	expect(rig.a, cdb_write(2, 1, 1), SCSI_GOOD);
	loop_advance(rig.reactor, SECOND);
	assert_false(problem(ISERD_LUN_FULL).ongoing);
	assert_int_equal(lines, 2);
}

RIG_TEST(each_error_has_its_sense_and_its_record_and_fails_one_command)
{
	static const struct {
		int error;
		uint32_t sense;
		enum iserd_lun_cause cause;
	} cases[] = {
		{EIO, 0x030c00, ISERD_LUN_WRITE_ERROR},
		{EDQUOT, 0x072707, ISERD_LUN_FULL},
		{EROFS, 0x072700, ISERD_LUN_WRITE_PROTECTED},
	};
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		fail_writes(cases[i].error);
		expect(rig.a, cdb_write(0, 1, 1), cases[i].sense);
		expect(rig.a, cdb_read(0, 1), SCSI_GOOD);
		expect(rig.a, CDB(SCSI_SYNCHRONIZE_CACHE_10), SCSI_GOOD);
		assert_true(problem(cases[i].cause).ongoing);
		loop_advance(rig.reactor, 61 * SECOND);
		assert_false(problem(cases[i].cause).ongoing);
		assert_int_equal(problem(cases[i].cause).error, cases[i].error);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		rig_test(a_stuck_store_is_recorded_with_its_start_and_logged_twice),
		rig_test(a_full_store_stays_so_until_a_write_succeeds),
		rig_test(each_error_has_its_sense_and_its_record_and_fails_one_command),
	};
	return rig_run_tests(tests);
}
