/* The counters that a target keeps for each initiator. */
#include <stdio.h>
#include <stdlib.h>

#include "scsi/disk/initiator.h"
#include "support/disk_rig.h"

static uint32_t remembered;

/* Zeroes if the target does not remember it. */
static struct iserd_initiator_stats stats_of(const char *name)
{
	struct iserd_initiator_stats found = {0}, *all = disk_target_initiators(rig.target, &remembered);
	for (uint32_t index = 0; index < remembered; index++)
		if (strcmp((const char *)all[index].name, name) == 0)
			found = all[index];
	free(all);
	return found;
}

static struct disk_nexus *log_in_and_write(const char *name, uint8_t isid, bool is_named)
{
	struct disk_access access = {.all_luns = true, .is_named = is_named};
	struct disk_nexus *nexus = rig_login(rig.target, name, isid, &access);
	rig_clear_attentions(nexus, 1);
	expect(nexus, cdb_write(0, 2, 7), SCSI_GOOD);
	return nexus;
}

RIG_TEST(an_initiator_s_counters_sum_its_sessions_and_outlast_them)
{
	struct disk_nexus *first = log_in_and_write("host", 1, true);
	struct disk_nexus *second = log_in_and_write("host", 2, true);
	log_in_and_write("host2", 1, true);
	disk_nexus_set_access(second, &(struct disk_access){.all_luns = true, .read_only = true});
	rig_clear_attentions(second, 1);
	expect(second, cdb_write(0, 2, 7), 0x072700);
	assert_int_equal(stats_of("host").sessions, 2);
	rig_logout(first);
	rig_logout(second);
	assert_int_equal(stats_of("host").sessions, 0);

	struct disk_nexus *third = log_in_and_write("host", 1, true);
	rig_stall(rig.lun, true);
	rig_issue(third, 1, cdb_read(0, 1));
	struct iserd_initiator_stats stats = stats_of("host");
	rig_stall(rig.lun, false);
	const struct iserd_io_counters *writes = &stats.io.kinds[ISERD_IO_WRITE];
	assert_true(stats.sessions == 1 && stats.io.in_flight == 1);
	assert_true(writes->operations == 4 && writes->errors == 1 && writes->bytes == 3 * KIB);
}

RIG_TEST(a_crowd_of_names_is_bounded_and_displaces_only_its_own)
{
	rig_logout(log_in_and_write("named", 1, true));
	log_in_and_write("present", 1, false);
	char name[32];
	for (uint32_t number = 0; number < ABSENT_INITIATORS + 10; number++) {
		(void)snprintf(name, sizeof name, "stranger%u", number);
		rig_logout(log_in_and_write(name, 1, false));
	}
	assert_int_equal(stats_of("stranger0").io.kinds[ISERD_IO_WRITE].operations, 0);
	const char *const kept[] = {"named", "present", name};
	for (size_t index = 0; index < ARRAY_SIZE(kept); index++)
		assert_int_equal(stats_of(kept[index]).io.kinds[ISERD_IO_WRITE].operations, 1);
	assert_int_equal(remembered, ABSENT_INITIATORS + 3);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		rig_test(an_initiator_s_counters_sum_its_sessions_and_outlast_them),
		rig_test(a_crowd_of_names_is_bounded_and_displaces_only_its_own),
	};
	return rig_run_tests(tests);
}
