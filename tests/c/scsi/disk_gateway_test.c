/* A LUN that gateways share, with the test in the place of the control plane. */
#include <stdlib.h>

#include "support/disk_rig.h"

#define STANDBY 0x02040b
#define UNAVAILABLE 0x02040c
#define ACCESS_CHANGED 0x062a06
#define ACTIVATION_FAILED 0x04670a
#define SHARED 2
#define on_shared(nexus, cdb, outcome) expect_on(nexus, SHARED, cdb, outcome)

static struct iserd_gateway_report update(const struct rig_lun *lun, uint32_t state, uint64_t lease_end)
{
	struct iserd_gateway_view view = {.lease_end = lease_end,
					  .inactive_state = state,
					  .takes_claims = state == ISERD_ACCESS_STANDBY,
					  .other_count = 2,
					  .others = {{1, ISERD_ACCESS_OPTIMIZED}, {3, ISERD_ACCESS_STANDBY}}};
	struct iserd_gateway_report report = {0};
	disk_lun_update(lun->lun, &view, &report);
	rig_settle();
	return report;
}

static void take_attentions(struct disk_nexus *nexus)
{
	while (rig_run(nexus, SHARED, CDB(0x25)) != SCSI_GOOD)
		;
}

/* On standby, in portal group 2. */
static struct rig_lun *add_shared(void)
{
	struct iserd_lun_args args = rig_lun_args(SHARED);
	args.sharing = ISERD_SHARED_IMAGE;
	args.portal_group = args.port_group = 2;
	struct rig_lun *lun = rig_open(rig.target, args, NULL, NULL, 0);
	lun->saves_slowly = true;
	update(lun, ISERD_ACCESS_STANDBY, FOREVER);
	take_attentions(rig.a);
	take_attentions(rig.b);
	return lun;
}

static void confirm(struct disk_nexus *nexus)
{
	on_shared(nexus, TEST_UNIT_READY, ACCESS_CHANGED);
	disk_nexus_confirm_receipt(nexus, disk_nexus_receipt_due(nexus));
	on_shared(nexus, TEST_UNIT_READY, SCSI_GOOD);
}

static struct rig_lun *add_active(void)
{
	struct rig_lun *lun = add_shared();
	disk_lun_set_active(lun->lun, true);
	confirm(rig.a);
	confirm(rig.b);
	return lun;
}

static struct cdb claim(uint8_t state, uint8_t group)
{
	static uint8_t list[8];
	list[4] = state;
	list[7] = group;
	return with_data(CDB(0xa4, 0x0a, [9] = sizeof list), list, sizeof list);
}

/* As the control plane does with the change that the LUN wants saved. */
static void adopt_unsaved(const struct rig_lun *lun)
{
	size_t size = disk_reservations_size(lun->unsaved->head.count);
	struct disk_reservations *saved = memcpy(malloc(size), lun->unsaved, size);
	saved->head.revision++;
	assert_int_equal(disk_lun_adopt(lun->lun, (const uint8_t *)saved, size), 0);
	free(saved);
}

static void change_reservations(const struct rig_lun *lun, struct disk_nexus *nexus, struct cdb cdb)
{
	const struct rig_command *command = rig_issue(nexus, SHARED, cdb);
	adopt_unsaved(lun);
	disk_lun_saved(lun->lun, ISERD_SAVE_DONE);
	rig_settle();
	assert_int_equal(rig_outcome(command), SCSI_GOOD);
}

RIG_TEST(a_standby_describes_the_lun_and_moves_no_data)
{
	add_shared();
	on_shared(rig.a, TEST_UNIT_READY, STANDBY);
	on_shared(rig.a, cdb_read(0, 1), STANDBY);
	on_shared(rig.a, cdb_write(0, 1, 1), STANDBY);
	on_shared(rig.a, CDB(0x16), STANDBY);
	on_shared(rig.a, CDB(0xa3, 0x0a, [9] = 255), SCSI_GOOD);
	expect_data(0, 0, 0, 0, 32, 2, 0x8d, 0, 2, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0, 4, 0, 0x8d, 0, 1);
	expect(rig.a, TEST_UNIT_READY, SCSI_GOOD);
	expect(rig.a, claim(0, 1), 0x052000);
}

RIG_TEST(each_activation_needs_a_new_receipt_from_the_sessions_that_were_there)
{
	struct rig_lun *lun = add_active();
	struct rig_command *waiting_for_data = rig_start(rig.a, SHARED, cdb_write(0, 1, 1));
	disk_lun_set_active(lun->lun, false);
	disk_lun_set_active(lun->lun, true);
	rig_execute(waiting_for_data);
	assert_int_equal(rig_outcome(waiting_for_data), ACCESS_CHANGED);
	uint64_t outdated = disk_nexus_receipt_due(rig.a);
	disk_lun_set_active(lun->lun, false);
	disk_lun_set_active(lun->lun, true);
	disk_nexus_confirm_receipt(rig.a, outdated);
	for (int i = 0; i < 10; i++)
		on_shared(rig.a, cdb_write(0, 1, 1), ACCESS_CHANGED);
	struct disk_nexus *later = rig_login(rig.target, "iqn.later", 1, NULL);
	rig_clear_attentions(later, SHARED);
	assert_int_equal(rig_content(later, SHARED, 0, 1), 0);
	confirm(rig.a);
}

RIG_TEST(a_claim_waits_until_it_is_refused_or_the_lun_is_active)
{
	struct rig_lun *lun = add_shared();
	on_shared(rig.a, claim(0, 1), 0x052600);
	on_shared(rig.a, claim(2, 2), 0x052600);
	const struct rig_command *first = rig_issue(rig.a, SHARED, claim(0, 2));
	struct iserd_initiator_stats who = {0};
	assert_true(lun->claims == 1 && disk_lun_find_claim(lun->lun, &who) && who.name[0]);
	disk_lun_refuse_claims(lun->lun);
	rig_settle();
	assert_int_equal(rig_outcome(first), ACTIVATION_FAILED);

	const struct rig_command *second = rig_issue(rig.b, SHARED, claim(0, 2));
	disk_lun_set_active(lun->lun, true);
	rig_settle();
	assert_int_equal(rig_outcome(second), SCSI_GOOD);
	assert_false(disk_lun_find_claim(lun->lun, &who));
}

RIG_TEST(a_claim_ends_with_the_gateways_client_or_its_lun)
{
	struct rig_lun *lun = add_shared();
	const struct rig_command *command = rig_issue(rig.a, SHARED, claim(0, 2));
	update(lun, ISERD_ACCESS_UNAVAILABLE, 0);
	assert_int_equal(rig_outcome(command), ACTIVATION_FAILED);
	update(lun, ISERD_ACCESS_STANDBY, FOREVER);
	take_attentions(rig.a);
	command = rig_issue(rig.a, SHARED, claim(0, 2));
	rig_close(lun);
	assert_true(command->done && lun->closed);
}

RIG_TEST(a_store_that_is_no_longer_owned_makes_the_lun_inactive)
{
	struct rig_lun *lun = add_active();
	update(lun, ISERD_ACCESS_UNAVAILABLE, FOREVER);
	on_shared(rig.b, CDB(0x16), SCSI_GOOD);
	assert_true(update(lun, ISERD_ACCESS_UNAVAILABLE, FOREVER).is_reserved);
	sim_store_behave(lun->store, &(struct sim_behaviour){.write_error = STORE_NOT_OWNED});
	on_shared(rig.b, cdb_write(0, 1, 1), UNAVAILABLE);
	on_shared(rig.b, TEST_UNIT_READY, 0x062903);
	on_shared(rig.a, TEST_UNIT_READY, ACCESS_CHANGED);
	on_shared(rig.a, cdb_read(0, 1), UNAVAILABLE);
}

RIG_TEST(only_a_confirmed_owner_calls_other_groups_inactive)
{
	struct rig_lun *lun = add_active();
	on_shared(rig.a, CDB(0xa3, 0x0a, [9] = 255), SCSI_GOOD);
	expect_data(0, 0, 0, 0, 48);
	update(lun, ISERD_ACCESS_STANDBY, 0);
	on_shared(rig.a, CDB(0xa3, 0x0a, [9] = 255), SCSI_GOOD);
	expect_data(0, 0, 0, 0, 32);
}

RIG_TEST(without_a_lease_it_vouches_for_neither_ownership_nor_reservations)
{
	struct rig_lun *lun = add_active();
	on_shared(rig.a, CDB(0x12, 1, 0xe5, 0, 255), SCSI_GOOD);
	expect_data(36, 0, 2, 1);
	update(lun, ISERD_ACCESS_STANDBY, 0);
	on_shared(rig.a, CDB(0x12, 1, 0xe5, 0, 255), SCSI_GOOD);
	expect_data(36, 0, 2, 0);
	on_shared(rig.a, CDB(0x5e, 0, [8] = 255), SCSI_BUSY);
	on_shared(rig.a, cdb_reserve(0, 0, 0, 1, 0), SCSI_BUSY);
}

RIG_TEST(an_adopted_preemption_is_reported_until_its_writes_have_ended)
{
	struct rig_lun *lun = add_active();
	change_reservations(lun, rig.a, cdb_reserve(0, 0, 0, 1, 0));
	change_reservations(lun, rig.b, cdb_reserve(0, 0, 0, 2, 0));
	rig_stall(lun, true);
	const struct rig_command *write = rig_issue(rig.b, SHARED, cdb_write(0, 1, 1));
	rig_issue(rig.a, SHARED, cdb_reserve(5, 5, 1, 2, 0));
	assert_false(update(lun, ISERD_ACCESS_STANDBY, FOREVER).is_aborting);
	adopt_unsaved(lun);
	assert_true(update(lun, ISERD_ACCESS_STANDBY, FOREVER).is_aborting && disk_lun_uses_store(lun->lun));
	rig_stall(lun, false);
	assert_false(update(lun, ISERD_ACCESS_STANDBY, FOREVER).is_aborting || disk_lun_uses_store(lun->lun));
	assert_int_equal(rig_outcome(write), SCSI_TASK_ABORTED);
	disk_lun_saved(lun->lun, ISERD_SAVE_DONE);
	on_shared(rig.b, TEST_UNIT_READY, 0x062a05);
	on_shared(rig.a, TEST_UNIT_READY, SCSI_GOOD);
}

RIG_TEST(a_change_that_another_gateway_has_overtaken_is_busy)
{
	struct rig_lun *lun = add_shared();
	const struct rig_command *command = rig_issue(rig.a, SHARED, cdb_reserve(0, 0, 0, 1, 0));
	disk_lun_saved(lun->lun, ISERD_SAVE_BUSY);
	rig_settle();
	assert_int_equal(rig_outcome(command), SCSI_BUSY);
	on_shared(rig.a, CDB(0x5e, 0, [8] = 255), SCSI_GOOD);
	expect_data(0, 0, 0, 0, 0, 0, 0, 0, 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		rig_test(a_standby_describes_the_lun_and_moves_no_data),
		rig_test(each_activation_needs_a_new_receipt_from_the_sessions_that_were_there),
		rig_test(a_claim_waits_until_it_is_refused_or_the_lun_is_active),
		rig_test(a_claim_ends_with_the_gateways_client_or_its_lun),
		rig_test(a_store_that_is_no_longer_owned_makes_the_lun_inactive),
		rig_test(only_a_confirmed_owner_calls_other_groups_inactive),
		rig_test(without_a_lease_it_vouches_for_neither_ownership_nor_reservations),
		rig_test(an_adopted_preemption_is_reported_until_its_writes_have_ended),
		rig_test(a_change_that_another_gateway_has_overtaken_is_busy),
	};
	return rig_run_tests(tests);
}
