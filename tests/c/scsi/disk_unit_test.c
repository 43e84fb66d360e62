/* What the disk says about itself, who sees which LUN, and how changes are announced. */
#include <errno.h>
#include <stdlib.h>

#include "base/random.h"
#include "support/disk_rig.h"

#define INQUIRY CDB(SCSI_INQUIRY, [4] = 255)
#define VITAL_PAGE(code) CDB(SCSI_INQUIRY, 1, code, [4] = 255)
#define REPORT_LUNS CDB(0xa0, [9] = 255)
#define MODE_PAGE(control_and_code) CDB(0x1a, 0x08, control_and_code, 0, 255)

RIG_TEST(inquiry_gives_the_identity_and_keeps_to_the_allocation_length)
{
	expect(rig.a, VITAL_PAGE(0), SCSI_GOOD);
	expect_data(3, 6, 0x00, 0x80, 0x83, 0xb0, 0xb1, 0xb2);
	expect(rig.a, VITAL_PAGE(0x80), SCSI_GOOD);
	expect_data(3, 6, 's', 'e', 'r', 'i', 'a', 'l');
	expect(rig.a, VITAL_PAGE(0x83), SCSI_GOOD);
	expect_data(4, 1, 3, 0, 8, 0x30, 0, 0, 0, 0, 0, 0, 1);
	expect(rig.a, VITAL_PAGE(0x84), 0x052400);
	expect(rig.a, CDB(SCSI_INQUIRY, [4] = 5), SCSI_GOOD);
	assert_true(rig.last->task.transferred == 5 && rig.last->data[4] == 91);
}

RIG_TEST(a_physical_block_above_4096_bytes_is_only_a_granularity)
{
	static const struct {
		uint32_t logical, physical;
		uint8_t exponent, granularity;
	} cases[] = {
		{512, 0, 0, 8},    {512, 512, 0, 8},    {512, 4096, 3, 8},     {512, 16384, 3, 32},
		{4096, 512, 0, 1}, {4096, 16384, 0, 4}, {4096, 131072, 0, 32},
	};
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct iserd_lun_args args = rig_lun_args((uint16_t)(2 + i));
		args.block_size = cases[i].logical;
		args.physical_block_size = cases[i].physical;
		assert_non_null(rig_open(rig.target, args, NULL, NULL, 0));
		rig_clear_attentions(rig.a, args.id);
		expect_on(rig.a, args.id, CDB(0x9e, 0x10, [13] = 32), SCSI_GOOD);
		expect_data(13, cases[i].exponent);
		expect_on(rig.a, args.id, VITAL_PAGE(0xb0), SCSI_GOOD);
		expect_data(6, 0, cases[i].granularity);
	}
}

RIG_TEST(an_absent_lun_0_still_lists_the_others)
{
	rig_add_lun(300);
	rig_add_lun(7);
	expect_on(rig.a, 0, INQUIRY, SCSI_GOOD);
	expect_data(0, 0x7f);
	expect_on(rig.a, 0, TEST_UNIT_READY, 0x052500);
	expect_on(rig.a, 0, CDB(0x03, [4] = 18), SCSI_GOOD);
	expect_data(12, 0x25, 0);
	expect_on(rig.a, 0, REPORT_LUNS, SCSI_GOOD);
	expect_data(3, 24, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 7, 0, 0, 0, 0, 0, 0, 0x41, 44);
	expect_on(rig.a, 0x4000 | 300, TEST_UNIT_READY, 0x062900);
	expect_on(rig.a, 300, TEST_UNIT_READY, SCSI_GOOD);
	expect_on(rig.a, 0xc001, TEST_UNIT_READY, 0x052500);
}

RIG_TEST(a_masked_lun_is_like_an_absent_one)
{
	rig_add_lun(2);
	struct disk_access access = {.luns = (uint16_t[]){2}, .lun_count = 1};
	struct disk_nexus *masked = rig_login(rig.target, "iqn.2026-01.test:c", 1, &access);
	expect_on(masked, 1, REPORT_LUNS, SCSI_GOOD);
	expect_data(3, 8, 0, 0, 0, 0, 0, 2);
	expect(masked, VITAL_PAGE(0x83), 0x052500);
	expect(masked, cdb_read(0, 1), 0x052500);
	assert_true(rig_manage(masked, DISK_LUN_RESET, 1, NULL)->barrier.no_such_lun);
	assert_true(rig_manage(masked, DISK_TARGET_RESET, 0, NULL)->confirmed);
	expect(rig.a, REPORT_LUNS, SCSI_GOOD);
	expect(rig.a, TEST_UNIT_READY, SCSI_GOOD);
}

RIG_TEST(a_change_of_access_reaches_writes_that_await_their_data)
{
	struct rig_command *write = rig_start(rig.b, 1, cdb_write(0, 1, 1));
	disk_nexus_set_access(rig.b, &(struct disk_access){.all_luns = true, .read_only = true});
	expect(rig.b, TEST_UNIT_READY, 0x062a01);
	rig_execute(write);
	assert_int_equal(rig_outcome(write), 0x072700);
	expect(rig.b, MODE_PAGE(0x3f), SCSI_GOOD);
	expect_data(2, 0x90);

	disk_nexus_set_access(rig.b, &(struct disk_access){.all_luns = true});
	write = rig_start(rig.b, 1, cdb_write(0, 1, 1));
	disk_nexus_set_access(rig.b, &(struct disk_access){0});
	rig_execute(write);
	assert_int_equal(rig_outcome(write), 0x052500);
	expect_content(0, 1, 0);
}

static void renumber(struct disk_nexus *nexus, uint16_t first, uint16_t second)
{
	const uint16_t luns[] = {1, 2}, numbers[] = {first, second};
	disk_nexus_set_access(nexus, &(struct disk_access){.luns = luns, .lun_count = 2, .numbers = numbers});
}

RIG_TEST(a_renumbered_lun_answers_only_to_its_number)
{
	expect(rig.a, cdb_write(0, 1, 7), SCSI_GOOD);
	rig_add_lun(2);
	renumber(rig.b, 300, 0);
	expect_on(rig.b, 0, REPORT_LUNS, SCSI_GOOD);
	expect_data(3, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x41, 44);
	expect_on(rig.b, 1, TEST_UNIT_READY, 0x052500);
	expect_on(rig.b, 2, TEST_UNIT_READY, 0x052500);
	expect_on(rig.b, 300, TEST_UNIT_READY, 0x062900);
	assert_int_equal(rig_content(rig.b, 300, 0, 1), 7);

	expect_on(rig.b, 300, CDB(0x16), SCSI_GOOD); /* RESERVE */
	renumber(rig.b, 5, 0);
	expect_on(rig.b, 300, TEST_UNIT_READY, 0x052500);
	assert_true(disk_nexus_reserves(rig.b));
}

RIG_TEST(swapped_numbers_each_report_it_and_no_earlier_write_lands)
{
	rig_add_lun(2);
	rig_clear_attentions(rig.a, 2);
	rig_clear_attentions(rig.b, 2);
	struct rig_command *write = rig_start(rig.b, 1, cdb_write(0, 1, 1));
	renumber(rig.b, 2, 1);
	rig_execute(write);
	assert_int_equal(rig_outcome(write), 0x052500);
	expect_on(rig.b, 1, cdb_write(0, 1, 1), 0x062900);
	expect_on(rig.b, 2, cdb_write(0, 1, 1), 0x062900);
	expect_on(rig.b, 2, cdb_write(0, 1, 1), 0x063f0e);
	expect_content(0, 1, 0);
	assert_int_equal(rig_content(rig.a, 2, 0, 1), 0);
}

RIG_TEST(luns_that_come_grow_and_go_are_announced_once_to_each_nexus)
{
	struct rig_lun *second = rig_add_lun(2);
	expect(rig.a, INQUIRY, SCSI_GOOD);
	expect(rig.a, TEST_UNIT_READY, 0x063f0e);
	expect(rig.b, TEST_UNIT_READY, 0x063f0e);

	struct iserd_lun_settings settings = rig.lun->args.settings;
	settings.size *= 2;
	assert_int_equal(rig_configure(rig.lun, &settings), 0);
	assert_int_equal(rig_configure(rig.lun, &rig.lun->args.settings), EINVAL);
	expect(rig.a, cdb_write(RIG_BLOCKS, 1, 1), 0x062a09);
	expect(rig.a, cdb_write(RIG_BLOCKS, 1, 1), SCSI_GOOD);
	expect(rig.b, CDB(0x03, [4] = 18), SCSI_GOOD);
	expect_data(12, 0x2a, 0x09);
	expect(rig.b, TEST_UNIT_READY, SCSI_GOOD);

	rig_close(second);
	expect(rig.a, TEST_UNIT_READY, 0x063f0e);
	expect_on(rig.a, 2, TEST_UNIT_READY, 0x052500);
}

RIG_TEST(a_removed_lun_waits_for_the_store_but_not_for_the_transport)
{
	rig_stall(rig.lun, true);
	struct rig_command *stalled = rig_issue(rig.a, 1, cdb_write(0, 1, 1));
	struct rig_command *unfed = rig_start(rig.a, 1, cdb_write(1, 1, 1));
	rig_close(rig.lun);
	assert_false(rig.lun->closed);
	rig_add_lun(1);
	rig_stall(rig.lun, false);
	assert_true(rig.lun->closed && stalled->done);
	rig_clear_attentions(rig.a, 1);
	rig_execute(unfed);
	assert_int_equal(rig_outcome(unfed), 0x052500);
	expect_content(0, 2, 0);
}

/* Sends the page back as MODE SENSE gave it, with some bits flipped. */
static uint32_t flip(struct disk_nexus *nexus, uint8_t code, size_t byte, uint8_t bits)
{
	expect(nexus, MODE_PAGE(code), SCSI_GOOD);
	uint8_t *list = rig.last->data, length = (uint8_t)rig.last->task.transferred;
	list[4 + byte] ^= bits;
	return rig_run(nexus, 1, with_data(CDB(0x15, 0x10, 0, 0, length), list, length));
}

RIG_TEST(turning_the_cache_off_writes_it_back)
{
	expect(rig.a, cdb_write(0, 1, 1), SCSI_GOOD);
	assert_int_equal(flip(rig.a, 0x08, 2, 0x04), SCSI_GOOD);
	sim_store_crash(rig.lun->store);
	expect_content(0, 1, 1);
	expect(rig.b, MODE_PAGE(0x08), 0x062a01);
	expect(rig.b, MODE_PAGE(0x08), SCSI_GOOD);
	expect_data(4, 0x08, 18, 0);
}

RIG_TEST(mode_select_takes_the_changeable_bits_and_a_reset_undoes_it)
{
	assert_int_equal(flip(rig.a, 0x0a, 3, 0x10), 0x052600);
	assert_int_equal(flip(rig.a, 0x0a, 2, 0x04), SCSI_GOOD);
	assert_int_equal(flip(rig.a, 0x0a, 4, 0x08), SCSI_GOOD);
	expect(rig.a, cdb_write(0, 1, 1), 0x072702);
	assert_int_equal(rig.last->task.sense[0], 0x72);
	rig_manage(rig.b, DISK_LUN_RESET, 1, NULL);
	expect(rig.a, TEST_UNIT_READY, 0x062903);
	expect(rig.a, cdb_write(0, 1, 1), SCSI_GOOD);

	disk_nexus_set_access(rig.b, &(struct disk_access){.all_luns = true, .read_only = true});
	rig_clear_attentions(rig.b, 1);
	assert_int_equal(flip(rig.b, 0x0a, 4, 0x08), 0x072700);
}

RIG_TEST(the_opcodes_that_it_reports_are_those_that_it_knows)
{
	bool listed[256] = {0};
	expect(rig.a, CDB(0xa3, 0x0c, [8] = 0x10), SCSI_GOOD);
	for (uint32_t at = 4; at < rig.last->task.transferred; at += 8)
		listed[rig.last->data[at]] = true;
	for (unsigned opcode = 0; opcode < 256; opcode++)
		assert_int_equal(rig_run(rig.a, 1, CDB((uint8_t)opcode)) != 0x052000, listed[opcode]);
}

RIG_TEST(each_port_is_in_the_one_active_group)
{
	expect(rig.a, CDB(0xa3, 0x0a, [9] = 255), SCSI_GOOD);
	expect_data(0, 0, 0, 0, 16, 0, 1, 0, 1, 0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 2);
	expect(rig.a, VITAL_PAGE(0x83), SCSI_GOOD);
	expect_data(rig.last->task.transferred - 16, 0x51, 0x94, 0, 4, 0, 0, 0, 1, 0x51, 0x95, 0, 4, 0, 0, 0,
		    1);
}

/* Mostly zeroes and small numbers, which get further than noise does. */
static void fill_sparsely(struct random *random, uint8_t *bytes, size_t length)
{
	for (size_t i = 0; i < length; i++)
		bytes[i] = random_below(random, 4)
				   ? 0
				   : (uint8_t)(random_next(random) >> (56 + random_below(random, 8)));
}

RIG_TEST(every_malformed_command_gets_an_answer)
{
	expect(rig.a, CDB(0xa3, 0x0c, [8] = 0x10), SCSI_GOOD);
	const struct rig_command *known = rig.last;
	struct random random = {1};
	for (unsigned round = getenv("ISERD_SOAK") ? 60000 : 6000; round--;) {
		uint8_t list[1024];
		struct cdb cdb = {.attribute = (uint8_t)random_below(&random, 4)};
		const uint8_t *entry =
			known->data + 4 + 8 * random_below(&random, known->task.transferred / 8);
		fill_sparsely(&random, cdb.bytes, sizeof cdb.bytes);
		fill_sparsely(&random, list, sizeof list);
		cdb.bytes[0] = entry[0];
		cdb.bytes[1] |= entry[3];
		struct rig_command *command = rig_issue(round % 2 ? rig.a : rig.b, 1,
							with_data(cdb, list, 512 * random_below(&random, 3)));
		assert_true(command->done);
		free(command->data);
		command->data = NULL;
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		rig_test(inquiry_gives_the_identity_and_keeps_to_the_allocation_length),
		rig_test(a_physical_block_above_4096_bytes_is_only_a_granularity),
		rig_test(an_absent_lun_0_still_lists_the_others),
		rig_test(a_masked_lun_is_like_an_absent_one),
		rig_test(a_change_of_access_reaches_writes_that_await_their_data),
		rig_test(a_renumbered_lun_answers_only_to_its_number),
		rig_test(swapped_numbers_each_report_it_and_no_earlier_write_lands),
		rig_test(luns_that_come_grow_and_go_are_announced_once_to_each_nexus),
		rig_test(a_removed_lun_waits_for_the_store_but_not_for_the_transport),
		rig_test(turning_the_cache_off_writes_it_back),
		rig_test(mode_select_takes_the_changeable_bits_and_a_reset_undoes_it),
		rig_test(the_opcodes_that_it_reports_are_those_that_it_knows),
		rig_test(each_port_is_in_the_one_active_group),
		rig_test(every_malformed_command_gets_an_answer),
	};
	return rig_run_tests(tests);
}
