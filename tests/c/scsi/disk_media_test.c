/* Commands on blocks: data, ranges, durability, and what a failing store looks like to an initiator. */
#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#include "store/file.h"
#include "support/disk_rig.h"

#define FUA 0x08
#define SYNCHRONIZE_CACHE CDB(SCSI_SYNCHRONIZE_CACHE_10)

RIG_TEST(each_size_of_write_is_read_back_by_each_size_of_read)
{
	static const uint8_t writes[] = {0x0a, 0x2a, 0xaa, 0x8a, 0x2e, 0xae, 0x8e},
			     reads[] = {0x08, 0x28, 0xa8, 0x88};
	uint8_t data[3 * 512];
	for (size_t w = 0; w < sizeof writes; w++) {
		fill_pattern(data, sizeof data, w);
		expect(rig.a, with_data(cdb_range(writes[w], 0, RIG_BLOCKS - 3, 3), data, sizeof data),
		       SCSI_GOOD);
		for (size_t r = 0; r < sizeof reads; r++) {
			expect(rig.b, cdb_range(reads[r], 0, RIG_BLOCKS - 3, 3), SCSI_GOOD);
			assert_int_equal(rig.last->task.transferred, sizeof data);
			assert_memory_equal(rig.last->data, data, sizeof data);
		}
	}
	expect(rig.a, cdb_range(0x08, 0, 0, 0), SCSI_GOOD);
	assert_int_equal(rig.last->task.transferred, 256 * 512);
}

RIG_TEST(bad_ranges_and_options_are_refused_before_any_data_moves)
{
	expect(rig.a, cdb_write(RIG_BLOCKS - 1, 2, 1), 0x052100);
	assert_int_equal(rig.last->task.length, 0);
	expect(rig.a, cdb_read(UINT64_MAX, 2), 0x052100);
	expect(rig.a, cdb_read(RIG_BLOCKS, 0), SCSI_GOOD);
	expect(rig.a, cdb_range(SCSI_READ_10, 0x20, 0, 1), 0x052400);
	assert_memory_equal(rig.last->task.sense + 15, "\xc0\x00\x01", 3);
	expect(rig.a, CDB(SCSI_READ_10, [9] = 0x04), 0x052400);
	expect(rig.a, CDB(0xff), 0x052000);
	expect_content(RIG_BLOCKS - 1, 1, 0);
}

RIG_TEST(a_write_with_too_little_data_writes_only_whole_blocks_that_came)
{
	expect(rig.a, with_fill(cdb_range(SCSI_WRITE_10, 0, 0, 2), 7, 512), SCSI_GOOD);
	assert_int_equal(rig.last->task.transferred, 1024);
	expect(rig.a, with_fill(cdb_range(SCSI_WRITE_10, 0, 0, 2), 8, 700), 0x050e03);
	expect_content(0, 1, 7);
	expect_content(1, 1, 0);
}

RIG_TEST(only_flushed_and_forced_writes_survive_a_crash)
{
	expect(rig.a, cdb_write(0, 1, 1), SCSI_GOOD);
	expect(rig.b, SYNCHRONIZE_CACHE, SCSI_GOOD);
	expect(rig.a, with_fill(cdb_range(SCSI_WRITE_10, FUA, 1, 1), 2, 512), SCSI_GOOD);
	expect(rig.a, with_fill(cdb_range(0x2e, 0, 2, 1), 3, 512), SCSI_GOOD);
	expect(rig.a, cdb_write(3, 1, 4), SCSI_GOOD);
	sim_store_crash(rig.lun->store);
	for (uint8_t block = 0; block < 3; block++)
		expect_content(block, 1, block + 1);
	expect_content(3, 1, 0);
}

RIG_TEST(without_a_write_cache_every_command_is_durable)
{
	expect(rig.a, cdb_write(0, 8, 9), SCSI_GOOD);
	rig.lun->args.settings.write_cache = false;
	assert_int_equal(rig_configure(rig.lun, &rig.lun->args.settings), 0);
	expect(rig.a, TEST_UNIT_READY, 0x062a01);

	uint8_t unmap[24] = {[3] = 16, [15] = 4, [19] = 1}, swap[1024];
	memset(memset(swap, 1, sizeof swap), 9, 512);
	const struct {
		struct cdb cdb;
		int content;
	} cases[] = {
		{with_data(cdb_range(SCSI_WRITE_10, 0, 0, 1), swap + 512, 512), 1},
		{with_data(cdb_range(0x41, 0, 1, 1), swap + 512, 512), 1},
		{with_data(cdb_range(0x89, 0, 2, 1), swap, 1024), 1},
		{cdb_range(SCSI_WRITE_SAME_16, 0x01, 3, 1), 0},
		{with_data(CDB(SCSI_UNMAP, [8] = sizeof unmap), unmap, sizeof unmap), 0},
		{with_fill(cdb_range(0x8b, 0, 5, 1), 6, 512), 15},
		{TEST_UNIT_READY, 9},
	};
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		expect(rig.a, cases[i].cdb, SCSI_GOOD);
		sim_store_crash(rig.lun->store);
		expect_content(i, 1, cases[i].content);
	}
}

RIG_TEST(a_failed_flush_stays_failed)
{
	sim_store_behave(rig.lun->store, &(struct sim_behaviour){.flush_error = EIO});
	expect(rig.a, SYNCHRONIZE_CACHE, 0x030c00);
	sim_store_behave(rig.lun->store, &(struct sim_behaviour){0});
	expect(rig.b, SYNCHRONIZE_CACHE, 0x030c00);
	expect(rig.a, with_fill(cdb_range(SCSI_WRITE_10, FUA, 0, 1), 1, 512), 0x030c00);
	rig_manage(rig.a, DISK_LUN_RESET, 1, NULL);
	rig_clear_attentions(rig.a, 1);
	expect(rig.a, SYNCHRONIZE_CACHE, 0x030c00);
	expect_content(1, 1, 0);
	rig_close(rig.lun);
	assert_int_equal(rig.lun->flush_error, EIO);
}

RIG_TEST(a_full_store_is_reported_as_such_and_counted)
{
	sim_store_behave(rig.lun->store, &(struct sim_behaviour){.write_error = ENOSPC});
	expect(rig.a, cdb_write(0, 1, 1), 0x072707);
	sim_store_behave(rig.lun->store, &(struct sim_behaviour){0});
	expect(rig.a, cdb_write(0, 2, 1), SCSI_GOOD);
	expect(rig.a, SYNCHRONIZE_CACHE, SCSI_GOOD);

	struct iserd_lun_stats stats;
	disk_lun_stats(rig.lun->lun, &stats);
	const struct iserd_io_counters *writes = &stats.io.kinds[ISERD_IO_WRITE];
	assert_true(writes->operations == 2 && writes->errors == 1 && writes->bytes == 1024);
	assert_true(stats.io.kinds[ISERD_IO_FLUSH].operations == 1 && !stats.io.in_flight);
	assert_int_equal(stats.io.kinds[ISERD_IO_OTHER].errors, 0);
}

RIG_TEST(verify_names_the_first_byte_that_differs)
{
	enum {
		BLOCKS = 1500,
		WRONG = 600001
	};
	static uint8_t data[BLOCKS * 512];
	fill_pattern(data, sizeof data, 1);
	expect(rig.a, with_data(cdb_range(SCSI_WRITE_10, 0, 5, BLOCKS), data, sizeof data), SCSI_GOOD);
	expect(rig.a, with_data(cdb_range(0x2f, 0x02, 5, BLOCKS), data, sizeof data), SCSI_GOOD);
	data[WRONG] ^= 1;
	expect(rig.a, with_data(cdb_range(0x8f, 0x02, 5, BLOCKS), data, sizeof data), 0x0e1d00);
	assert_true(rig.last->task.sense[0] == 0xf0 && get_be32(rig.last->task.sense + 3) == WRONG);

	expect(rig.a, with_fill(cdb_range(0xaf, 0x06, 2000, 4000), 0, 512), SCSI_GOOD);
	expect(rig.a, cdb_write(5999, 1, 1), SCSI_GOOD);
	expect(rig.a, with_fill(cdb_range(0xaf, 0x06, 2000, 4000), 0, 512), 0x0e1d00);
	expect(rig.a, cdb_range(0x2f, 0, 0, RIG_BLOCKS), SCSI_GOOD);
}

RIG_TEST(of_many_racing_compare_and_writes_one_wins)
{
	struct rig_command *racers[12];
	sim_store_behave(rig.lun->store, &(struct sim_behaviour){.seed = 1, .max_delay = MILLISECOND});
	for (size_t i = 0; i < ARRAY_SIZE(racers); i++) {
		uint8_t swap[1024] = {0};
		memset(swap + 512, (int)i + 1, 512);
		racers[i] =
			rig_issue(i % 2 ? rig.a : rig.b, 1, with_data(cdb_range(0x89, 0, 3, 1), swap, 1024));
	}
	struct rig_command *reader = rig_issue(rig.a, 1, cdb_read(3, 1));
	loop_advance(rig.reactor, SECOND);
	rig_stall(rig.lun, false);
	for (size_t i = 0; i < ARRAY_SIZE(racers); i++)
		assert_int_equal(rig_outcome(racers[i]), i ? 0x0e1d00 : SCSI_GOOD);
	assert_int_equal(reader->data[0], 1);
	expect(rig.a, with_fill(cdb_range(0x89, 0, 3, 1), 1, 2048), 0x052400);
}

RIG_TEST(racing_or_writes_lose_no_bit)
{
	sim_store_behave(rig.lun->store, &(struct sim_behaviour){.seed = 2, .max_delay = MILLISECOND});
	for (unsigned bit = 0; bit < 8; bit++)
		rig_issue(rig.a, 1,
			  with_fill(cdb_range(0x8b, 0, bit, 1200), (uint8_t)(1 << bit), (size_t)1200 * 512));
	loop_advance(rig.reactor, SECOND);
	rig_stall(rig.lun, false);
	expect_content(7, 1193, 0xff);
	expect_content(1206, 1, 0x80);
}

RIG_TEST(commands_that_wait_for_scratch_memory_all_finish)
{
	struct rig_command *fills[8];
	rig_stall(rig.lun, true);
	for (uint8_t i = 0; i < 8; i++)
		fills[i] = rig_issue(rig.a, 1,
				     with_fill(cdb_range(0x41, 0, (uint64_t)i * 1000, 999), i + 1, 512));
	rig_stall(rig.lun, false);
	for (uint8_t i = 0; i < 8; i++) {
		assert_int_equal(rig_outcome(fills[i]), SCSI_GOOD);
		expect_content((uint64_t)i * 1000, 999, i + 1);
		expect_content((uint64_t)i * 1000 + 999, 1, 0);
	}
}

RIG_TEST(write_same_with_unmap_keeps_a_pattern_that_is_not_zeroes)
{
	expect(rig.a, with_fill(cdb_range(SCSI_WRITE_SAME_16, 0x08, 0, 16), 5, 512), SCSI_GOOD);
	expect_content(0, 16, 5);
	expect(rig.a, with_fill(cdb_range(SCSI_WRITE_SAME_16, 0x08, 0, 0), 0, 512), 0x052400);
}

RIG_TEST(unmap_checks_every_descriptor_before_it_acts)
{
	uint8_t list[40] = {[3] = 32, [19] = 4, [30] = 0x20, [35] = 1};
	expect(rig.a, cdb_write(0, 4, 1), SCSI_GOOD);
	expect(rig.a, with_data(CDB(SCSI_UNMAP, [8] = 40), list, 40), 0x052100);
	expect_content(0, 4, 1);
	expect(rig.a, with_data(CDB(SCSI_UNMAP, [8] = 39), list, 39), SCSI_GOOD);
	expect_content(0, 4, 0);
	expect(rig.a, with_data(CDB(SCSI_UNMAP, [8] = 7), list, 7), 0x051a00);
}

RIG_TEST(an_unmap_descriptor_that_changes_after_the_check_is_refused)
{
	uint8_t list[40] = {[3] = 32, [19] = 1, [35] = 1};
	rig_stall(rig.lun, true);
	struct rig_command *unmap = rig_issue(rig.a, 1, with_data(CDB(SCSI_UNMAP, [8] = 40), list, 40));
	put_be64(unmap->data + 24, RIG_BLOCKS);
	rig_stall(rig.lun, false);
	rig_settle();
	assert_int_equal(rig_outcome(unmap), 0x052100);
}

RIG_TEST(a_write_is_stable_if_the_cache_was_turned_off_before_its_answer)
{
	for (uint8_t seed = 1; seed <= 16; seed++) {
		struct iserd_lun_settings settings = rig.lun->args.settings;
		settings.write_cache = true;
		assert_int_equal(rig_configure(rig.lun, &settings), 0);
		rig_clear_attentions(rig.a, 1);
		sim_store_behave(rig.lun->store, &(struct sim_behaviour){.seed = seed, .max_delay = SECOND});
		struct rig_command *write = rig_issue(rig.a, 1, cdb_write(0, 1, seed));
		settings.write_cache = false;
		assert_int_equal(rig_configure(rig.lun, &settings), 0);
		loop_advance(rig.reactor, 10 * SECOND);
		assert_int_equal(rig_outcome(write), SCSI_GOOD);
		sim_store_behave(rig.lun->store, &(struct sim_behaviour){0});
		sim_store_crash(rig.lun->store);
		rig_clear_attentions(rig.a, 1);
		expect_content(0, 1, seed);
	}
}

RIG_TEST(long_verifies_take_turns_with_other_commands)
{
	sim_store_behave(rig.lun->store, &(struct sim_behaviour){.max_delay = MILLISECOND});
	struct rig_command *verifies[4];
	for (size_t i = 0; i < ARRAY_SIZE(verifies); i++)
		verifies[i] = rig_issue(rig.b, 1, cdb_range(0x2f, 0, 1, RIG_BLOCKS - 1));
	struct rig_command *fill = rig_issue(rig.a, 1, with_fill(cdb_range(0x41, 0, 0, 1), 1, 512));
	loop_advance(rig.reactor, 2 * MILLISECOND);
	assert_int_equal(rig_outcome(fill), SCSI_GOOD);
	assert_false(verifies[0]->done);
	loop_advance(rig.reactor, SECOND);
	for (size_t i = 0; i < ARRAY_SIZE(verifies); i++)
		assert_int_equal(rig_outcome(verifies[i]), SCSI_GOOD);
	sim_store_behave(rig.lun->store, &(struct sim_behaviour){0});
}

static void check_huge_lun(uint32_t block_size)
{
	struct iserd_lun_args args = rig_lun_args(2);
	uint64_t blocks = (1ULL << 32) + 64, last = blocks - 8;
	args.block_size = block_size;
	args.settings.size = blocks * block_size;
	int fd = memfd_create("huge", 0);
	assert_int_equal(ftruncate(fd, (off_t)args.settings.size), 0);
	struct file_traits traits = {.size = args.settings.size,
				     .block_size = block_size,
				     .more_channels = rig.queues - 1,
				     .writable = true,
				     .in_memory = true,
				     .thin = true};
	rig_open(rig.target, args, file_store_open(rig.reactor, fd, -1, &traits), NULL, 0);
	rig_clear_attentions(rig.a, 2);

	expect_on(rig.a, 2, CDB(0x25), SCSI_GOOD);
	expect_data(0, 0xff, 0xff, 0xff, 0xff, 0, 0, (uint8_t)(block_size >> 8), 0);
	expect_on(rig.a, 2, CDB(0x9e, 0x10, [13] = 32), SCSI_GOOD);
	expect_data(0, 0, 0, 0, 1, 0, 0, 0, 63, 0, 0, (uint8_t)(block_size >> 8), 0, 0, 0, 0xc0);

	expect_on(rig.a, 2, with_fill(cdb_range(SCSI_WRITE_16, 0, last, 8), 3, (size_t)8 * block_size),
		  SCSI_GOOD);
	assert_int_equal(rig_content(rig.a, 2, last, 8), 3);
	assert_int_equal(rig.last->task.transferred, 8 * block_size);
	assert_int_equal(rig_content(rig.a, 2, (uint32_t)last, 8), 0);
	uint8_t byte = 0;
	assert_true(pread(fd, &byte, 1, (off_t)(args.settings.size - 1)) == 1 && byte == 3);
	expect_on(rig.a, 2, cdb_read(0, DISK_MAX_TRANSFER / block_size + 1), 0x052400);

	expect_on(rig.a, 2, cdb_range(0x9e, 0x12, last - 8, 64), SCSI_GOOD);
	expect_data(3, 36, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 48, 0, 0, 0, 8, 1);
	expect_data(24, 0, 0, 0, 1, 0, 0, 0, 56, 0, 0, 0, 8, 0);
	expect_on(rig.a, 2, cdb_range(SCSI_WRITE_SAME_16, 0x09, last, 8), SCSI_GOOD);
	expect_on(rig.a, 2, cdb_range(0x9e, 0x12, last - 8, 64), SCSI_GOOD);
	expect_data(16, 0, 0, 0, 16, 1);
}

RIG_TEST(a_lun_above_2_tib_works_to_its_end)
{
	check_huge_lun(512);
}

RIG_TEST(a_lun_above_16_tib_works_with_blocks_of_4096_bytes)
{
	check_huge_lun(4096);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		rig_test(a_write_is_stable_if_the_cache_was_turned_off_before_its_answer),
		rig_test(long_verifies_take_turns_with_other_commands),
		rig_test(each_size_of_write_is_read_back_by_each_size_of_read),
		rig_test(bad_ranges_and_options_are_refused_before_any_data_moves),
		rig_test(a_write_with_too_little_data_writes_only_whole_blocks_that_came),
		rig_test(only_flushed_and_forced_writes_survive_a_crash),
		rig_test(without_a_write_cache_every_command_is_durable),
		rig_test(a_failed_flush_stays_failed),
		rig_test(a_full_store_is_reported_as_such_and_counted),
		rig_test(verify_names_the_first_byte_that_differs),
		rig_test(of_many_racing_compare_and_writes_one_wins),
		rig_test(racing_or_writes_lose_no_bit),
		rig_test(commands_that_wait_for_scratch_memory_all_finish),
		rig_test(write_same_with_unmap_keeps_a_pattern_that_is_not_zeroes),
		rig_test(unmap_checks_every_descriptor_before_it_acts),
		rig_test(an_unmap_descriptor_that_changes_after_the_check_is_refused),
		rig_test(a_lun_above_2_tib_works_to_its_end),
		rig_test(a_lun_above_16_tib_works_with_blocks_of_4096_bytes),
	};
	return rig_run_tests(tests);
}
