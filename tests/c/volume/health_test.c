/* I/O leaves a sick path, and returns once that has proved itself. No path is blamed for a sick disk. */
#include <errno.h>

#include "support/check.h"
#include "support/loop.h"
#include "support/sick_rig.h"

#define SENSE(...) .status = SCSI_CHECK_CONDITION, .sense = {__VA_ARGS__}
#define FIRST 1U
#define SECOND_PATH 2U

static struct sick_rig sick;

static void start(uint32_t paths, bool spread, enum iserd_durability durability)
{
	struct iserd_volume_args args = volume_rig_args(512);
	args.hold = FOREVER;
	args.spread = spread;
	args.durability = durability;
	sick_rig_init(&sick, &args, paths);
}

static void start_two(void)
{
	start(2, false, ISERD_DURABILITY_TARGET);
}

static void make_first_path_mute(void)
{
	sick.paths[0].sickness = (struct sickness){.delay = FOREVER, .confirms_aborts = true};
}

static void io_leaves_a_sick_path_and_returns_when_it_is_well(void **state)
{
	(void)state;
	static const struct {
		struct sickness sickness;
		enum iserd_sickness verdict;
		uint64_t seconds;
	} cases[] = {
		{{.status = SCSI_BUSY}, ISERD_SICK_BUSY, 1},
		{{.status = SCSI_TASK_SET_FULL}, ISERD_SICK_BUSY, 1},
		{{.status = SCSI_TASK_ABORTED}, ISERD_SICK_ERRORS, 1},
		{{SENSE(SCSI_ABORTED_COMMAND)}, ISERD_SICK_ERRORS, 1},
		{{SENSE(SCSI_ABORTED_COMMAND, 0x47), .every = 50}, ISERD_SICK_ERRORS, 2},
		{{SENSE(SCSI_HARDWARE_ERROR, 0x44)}, ISERD_SICK_ERRORS, 1},
		{{SENSE(SCSI_MEDIUM_ERROR, 0x11)}, ISERD_SICK_ERRORS, 1},
		{{SENSE(SCSI_NO_SENSE)}, ISERD_SICK_ERRORS, 1},
		{{SENSE(SCSI_NOT_READY, 0x08)}, ISERD_SICK_ERRORS, 1},
		{{SENSE(SCSI_NOT_READY, 0x04, 0x01)}, ISERD_SICK_ERRORS, 1},
		{{SENSE(SCSI_UNIT_ATTENTION, 0x29)}, ISERD_SICK_ERRORS, 2},
		{{.status = SICK_CUT}, ISERD_SICK_FLAPPING, 1},
		{{.delay = FOREVER}, ISERD_SICK_MUTE, 5},
		{{.delay = 400 * MILLISECOND}, ISERD_SICK_SLOW, 6},
		{{.delay = 400 * MILLISECOND, .scope = SICK_FOR_WRITES}, ISERD_SICK_SLOW, 6},
	};
	for (size_t index = 0; index < 2 * ARRAY_SIZE(cases); index++) {
		bool spread = index % 2;
		start(2, spread, ISERD_DURABILITY_TARGET);
		sick.paths[0].sickness = cases[index / 2].sickness;
		sick_rig_run(&sick, (cases[index / 2].seconds + spread) * SECOND);
		const struct iserd_route_problem *problem = sick_rig_route(&sick, 0);
		if (!problem->ongoing || problem->sickness != cases[index / 2].verdict)
			fail_msg("case %zu: the verdict is %u", index, problem->sickness);
		assert_int_equal(sick.rig->volume.queue.carriers, SECOND_PATH);
		assert_int_equal(sick.rig->volume.queue.avoided, FIRST);

		sick.paths[0].sickness = (struct sickness){0};
		sick_rig_run(&sick, 12 * SECOND);
		assert_false(problem->ongoing);
		assert_true(sick_rig_paths_in_use(&sick) & FIRST);
		assert_int_equal(sick_rig_route(&sick, 1)->sickness, ISERD_NEVER_SICK);
		assert_int_equal(sick.errors, 0);
		sick_rig_destroy(&sick);
	}
}

static void a_path_that_fails_its_tests_gets_no_client_io(void **state)
{
	(void)state;
	start_two();
	sick.paths[0].sickness = (struct sickness){SENSE(SCSI_ABORTED_COMMAND)};
	sick_rig_run(&sick, SECOND);
	/* Neither a probe nor a login proves anything. */
	volume_rig_route(sick.rig, 0, NULL);
	sick_rig_run(&sick, SECOND);
	volume_rig_cut(sick.rig, 0);
	sick.paths[0].affected = 0;
	sick_rig_run(&sick, 30 * SECOND);
	assert_in_range(sick.paths[0].affected, 25, 31);
	assert_true(sick_rig_route(&sick, 0)->ongoing && !sick_rig_route(&sick, 0)->relapses);

	volume_rig_route(sick.rig, 0, NULL);
	volume_forget_route(&sick.rig->volume.queue, 0);
	sick.paths[0].sickness = (struct sickness){0};
	assert_int_equal(sick_rig_paths_in_use(&sick), FIRST);
	sick_rig_destroy(&sick);
}

static void a_path_that_fails_only_writes_returns_later_each_time(void **state)
{
	(void)state;
	start_two();
	sick.paths[0].sickness = (struct sickness){SENSE(SCSI_ABORTED_COMMAND), .scope = SICK_FOR_WRITES};
	const struct iserd_route_problem *problem = sick_rig_route(&sick, 0);
	sick_rig_run(&sick, SECOND);
	uint64_t since = problem->since;
	for (uint32_t relapses = 0; relapses < 4; relapses++) {
		uint64_t start = sick.rig->reactor->now, rest = 5 * SECOND << relapses;
		while (problem->relapses == relapses && sick.rig->reactor->now - start < 2 * rest)
			sick_rig_run(&sick, 100 * MILLISECOND);
		assert_in_range(sick.rig->reactor->now - start, rest - SECOND, rest + 2 * SECOND);
	}
	assert_true(problem->ongoing && problem->since == since && !sick.errors);
	sick_rig_destroy(&sick);
}

static void new_requests_leave_a_path_that_answers_no_write(void **state)
{
	(void)state;
	start_two();
	sick.paths[0].sickness = (struct sickness){.delay = FOREVER, .scope = SICK_FOR_WRITES};
	sick_rig_run(&sick, 3 * SECOND);
	assert_in_range(sick_rig_request(&sick, BLOCK_WRITE, 0), 0, SECOND);
	sick_rig_destroy(&sick);
}

static void a_lone_write_leaves_a_path_that_answers_no_write(void **state)
{
	(void)state;
	for (uint32_t index = 0; index < 4; index++) {
		start(2, index & 1, ISERD_DURABILITY_TARGET);
		sick_rig_stop_clients(&sick);
		sick.paths[0].sickness = (struct sickness){
			.delay = FOREVER, .scope = SICK_FOR_WRITES, .confirms_aborts = true};
		struct rig_request write;
		volume_rig_submit(sick.rig, &write, BLOCK_WRITE, 0, 512, sick.rig->peer.arena.base);
		sick_rig_run(&sick, 3 * SECOND);
		/* Another write decides the comparison, which must not leave the first one behind. */
		if (index & 2)
			sick_rig_request(&sick, BLOCK_WRITE, 0);
		sick_rig_run(&sick, 5 * SECOND);
		assert_ended(&write, 0);
		assert_true(index & 2 || sick_rig_route(&sick, 0)->sickness == ISERD_SICK_MUTE);
		sick_rig_destroy(&sick);
	}
}

static void a_timeout_before_the_verdict_still_shows_that_a_path_is_mute(void **state)
{
	(void)state;
	start_two();
	sick_rig_stop_clients(&sick);
	sick.rig->links[0].link.timeouts.command = 5 * SECOND / 2;
	make_first_path_mute();
	/* Unlike a read or a write, it starts no comparison. */
	assert_in_range(sick_rig_request(&sick, BLOCK_FLUSH, 0), 2 * SECOND, 3 * SECOND);
	assert_int_equal(sick_rig_route(&sick, 0)->sickness, ISERD_SICK_MUTE);
	assert_in_range(sick_rig_request(&sick, BLOCK_READ, 0), 0, SECOND / 10);
	sick_rig_destroy(&sick);
}

static void start_read_on_mute_path(struct rig_request *read)
{
	sick_rig_stop_clients(&sick);
	make_first_path_mute();
	volume_rig_submit(sick.rig, read, BLOCK_READ, 0, 512, sick.rig->peer.arena.base);
}

static void a_mute_path_to_a_slow_disk_is_left_too(void **state)
{
	(void)state;
	struct rig_request read;
	start_two();
	start_read_on_mute_path(&read);
	sick.paths[1].sickness = (struct sickness){.delay = 700 * MILLISECOND};
	sick_rig_run(&sick, 6 * SECOND);
	assert_ended(&read, 0);
	assert_int_equal(sick_rig_route(&sick, 0)->sickness, ISERD_SICK_MUTE);
	sick_rig_destroy(&sick);
}

static void a_mute_path_is_left_even_if_the_block_that_it_holds_is_bad(void **state)
{
	(void)state;
	start_two();
	sick_rig_stop_clients(&sick);
	make_first_path_mute();
	sick.paths[1].sickness =
		(struct sickness){SENSE(SCSI_MEDIUM_ERROR, 0x11), .scope = SICK_FOR_BAD_BLOCK};
	assert_in_range(sick_rig_request(&sick, BLOCK_READ, EIO), 0, 6 * SECOND);
	sick_rig_destroy(&sick);
}

static void a_slow_path_is_found_although_the_requests_vary_in_size(void **state)
{
	(void)state;
	struct rig_request read = {.done = true};
	start_two();
	sick_rig_stop_clients(&sick);
	sick.paths[0].sickness = (struct sickness){.delay = 700 * MILLISECOND};
	sick.paths[1].sickness = (struct sickness){.delay = 20 * MILLISECOND};
	for (int round = 0; round < 70; round++) {
		/* At first the other path gets so little that it shows nothing. */
		uint32_t light = round < 25 ? 512 : 32 * KIB;
		uint32_t length = sick.rig->volume.queue.carriers == FIRST ? 64 * KIB : light;
		if (read.done)
			volume_rig_submit(sick.rig, &read, BLOCK_READ, 0, length, sick.rig->peer.arena.base);
		sick_rig_run(&sick, SECOND / 5);
	}
	assert_int_equal(sick_rig_route(&sick, 0)->sickness, ISERD_SICK_SLOW);
	sick_rig_destroy(&sick);
}

static void commands_leave_a_mute_path_even_for_a_sick_one(void **state)
{
	(void)state;
	struct rig_request read;
	start(2, true, ISERD_DURABILITY_TARGET);
	sick.paths[1].sickness = (struct sickness){SENSE(SCSI_ABORTED_COMMAND), .scope = SICK_FOR_WRITES};
	sick_rig_run(&sick, 7 * SECOND);
	start_read_on_mute_path(&read);
	sick_rig_run(&sick, 6 * SECOND);
	assert_true(sick_rig_route(&sick, 1)->ongoing);
	assert_ended(&read, 0);
	sick_rig_destroy(&sick);
}

static void refuse_as_busy(struct scsi_command *command)
{
	command->status = SCSI_BUSY;
	volume_rig_answer(sick.rig, 0, command);
}

static void io_does_not_return_to_a_path_whose_test_is_unanswered(void **state)
{
	(void)state;
	struct rig_request read;
	start_two();
	start_read_on_mute_path(&read);
	while (sick.rig->volume.queue.carriers == FIRST)
		sick_rig_run(&sick, SECOND / 10);
	/* The path is left with nothing but its test. */
	struct rig_link *link = &sick.rig->links[0];
	for (uint32_t slot = 0; slot < SCSI_LINK_DEPTH; slot++)
		if (link->pending[slot] && link->link.slots[slot].command->data != sick.rig->peer.sink)
			refuse_as_busy(link->link.slots[slot].command);
	for (int round = 0; round < 20; round++) {
		assert_in_range(sick_rig_request(&sick, BLOCK_READ, 0), 0, SECOND / 10);
		sick_rig_run(&sick, SECOND / 4);
	}
	sick_rig_destroy(&sick);
}

static void a_disk_with_slow_writes_loses_few_to_aborts(void **state)
{
	(void)state;
	for (uint32_t index = 0; index < 4; index++) {
		uint64_t delay = (index & 2 ? 20 : 7) * SECOND, total = 0;
		start(2, index & 1, ISERD_DURABILITY_TARGET);
		sick_rig_stop_clients(&sick);
		sick.paths[0].sickness = sick.paths[1].sickness =
			(struct sickness){.delay = delay, .scope = SICK_FOR_WRITES, .confirms_aborts = true};
		for (int round = 0; round < 10; round++)
			total += sick_rig_request(&sick, BLOCK_WRITE, 0);
		assert_in_range(total, 10 * delay, 10 * delay + 14 * SECOND);
		assert_false(sick_rig_route(&sick, 0)->sickness || sick_rig_route(&sick, 1)->sickness);
		sick_rig_destroy(&sick);
	}
}

static void a_bad_block_that_is_slow_to_answer_fails_soon(void **state)
{
	(void)state;
	for (uint32_t paths = 1; paths <= SICK_PATHS; paths++) {
		start(paths, false, ISERD_DURABILITY_TARGET);
		sick.paths[0].sickness = sick.paths[1].sickness = (struct sickness){
			SENSE(SCSI_NOT_READY, 0x08), .delay = 2 * SECOND, .scope = SICK_FOR_BAD_BLOCK};
		assert_in_range(sick_rig_request(&sick, BLOCK_READ, EIO), 10 * SECOND, 15 * SECOND);
		assert_int_equal(sick.errors, 0);
		sick_rig_destroy(&sick);
	}
}

/* On a LUN like LIO's, that read has both paths probed. */
static void start_read_after_pause(struct rig_request *read)
{
	struct iserd_volume_args args = volume_rig_args(512);
	args.swaps_silently = true;
	sick_rig_init(&sick, &args, 2);
	sick.client_count = 0;
	sick_rig_run(&sick, 2 * SECOND);
	volume_rig_submit(sick.rig, read, BLOCK_READ, 0, 512, sick.rig->peer.arena.base);
}

static void a_probe_that_hangs_on_one_path_holds_no_request_for_long(void **state)
{
	(void)state;
	struct rig_request read;
	start_read_after_pause(&read);
	volume_rig_connect(sick.rig, 1);
	sick.paths[0].served = 0;
	sick_rig_run(&sick, 4 * SECOND);
	/* The wait was another pause for the good path. */
	volume_rig_connect(sick.rig, 1);
	sick_rig_run(&sick, SECOND / 10);
	assert_ended(&read, 0);
	assert_int_equal(sick.paths[0].served, 0);
	sick_rig_destroy(&sick);
}

static void probes_that_are_equally_slow_make_no_path_sick(void **state)
{
	(void)state;
	struct rig_request read;
	start_read_after_pause(&read);
	sick_rig_run(&sick, 4 * SECOND);
	volume_rig_connect(sick.rig, 1);
	sick_rig_run(&sick, SECOND);
	volume_rig_connect(sick.rig, 0);
	sick_rig_run(&sick, SECOND);
	assert_ended(&read, 0);
	assert_int_equal(sick_rig_route(&sick, 0)->sickness, ISERD_NEVER_SICK);
	sick_rig_destroy(&sick);
}

static void a_slow_disk_makes_no_path_sick(void **state)
{
	(void)state;
	static const uint64_t delays[] = {400 * MILLISECOND, 3 * SECOND, FOREVER};
	for (size_t index = 0; index < 4 * ARRAY_SIZE(delays); index++) {
		start(1 + index % 2, false, ISERD_DURABILITY_TARGET);
		sick.paths[0].sickness = sick.paths[1].sickness = (struct sickness){
			.delay = delays[index / 4], .scope = index & 2 ? SICK_FOR_WRITES : SICK_FOR_ALL};
		sick_rig_run(&sick, 25 * SECOND);
		sick.paths[0].sickness = sick.paths[1].sickness = (struct sickness){0};
		sick_rig_run(&sick, 12 * SECOND);
		assert_false(sick_rig_route(&sick, 0)->sickness || sick_rig_route(&sick, 1)->sickness);
		assert_int_equal(sick_rig_paths_in_use(&sick), FIRST);
		assert_int_equal(sick.errors, 0);
		sick_rig_destroy(&sick);
	}
}

static void a_target_that_restarts_makes_no_path_sick(void **state)
{
	(void)state;
	start_two();
	for (int round = 0; round < 5; round++) {
		volume_rig_cut(sick.rig, 0);
		volume_rig_cut(sick.rig, 1);
		sick_rig_run(&sick, SECOND);
	}
	assert_false(sick_rig_route(&sick, 0)->sickness || sick_rig_route(&sick, 1)->sickness);
	sick_rig_destroy(&sick);
}

static void if_all_are_sick_the_least_bad_serves(void **state)
{
	(void)state;
	static const struct sickness worse[] = {{SENSE(SCSI_ABORTED_COMMAND), .every = 2},
						{.delay = FOREVER}};
	for (size_t index = 0; index < ARRAY_SIZE(worse); index++) {
		start_two();
		sick.paths[0].sickness = worse[index];
		sick.paths[1].sickness = (struct sickness){SENSE(SCSI_ABORTED_COMMAND), .every = 20};
		sick_rig_run(&sick, 10 * SECOND);
		sick.paths[0].served = sick.paths[1].served = 0;
		struct rig_request request;
		for (int round = 0; round < 30; round++) {
			volume_rig_submit(sick.rig, &request, BLOCK_READ, 0, 512, sick.rig->peer.arena.base);
			sick_rig_run(&sick, SECOND / 2);
			assert_ended(&request, 0);
		}
		assert_true(sick.paths[1].served > 5 * sick.paths[0].served);
		assert_int_equal(sick.errors, 0);
		sick_rig_destroy(&sick);
	}
}

static void leaving_a_path_replays_the_unflushed_writes(void **state)
{
	(void)state;
	start(2, false, ISERD_DURABILITY_REPLAY);
	sick_rig_request(&sick, BLOCK_WRITE, 0);
	uint64_t replayed = sick.rig->volume.queue.stats.replayed_writes;
	sick.paths[0].sickness = (struct sickness){.status = SCSI_BUSY};
	sick_rig_run(&sick, 2 * SECOND);
	assert_true(sick.rig->volume.queue.stats.replayed_writes > replayed);
	sick_rig_destroy(&sick);
}

static void a_path_that_joins_the_others_again_starts_no_replay(void **state)
{
	(void)state;
	start(2, true, ISERD_DURABILITY_REPLAY);
	sick.paths[0].sickness = (struct sickness){.status = SCSI_BUSY};
	sick_rig_run(&sick, 3 * SECOND);
	sick.paths[0].sickness = (struct sickness){0};
	uint64_t epoch = sick.rig->volume.epoch;
	assert_int_equal(sick.rig->volume.queue.carriers, SECOND_PATH);
	sick_rig_run(&sick, 12 * SECOND);
	assert_int_equal(sick_rig_paths_in_use(&sick), FIRST | SECOND_PATH);
	assert_int_equal(sick.rig->volume.epoch, epoch);
	sick_rig_destroy(&sick);
}

static void a_failed_flush_moves_only_from_a_path_that_fails_reads_too(void **state)
{
	(void)state;
	for (enum sick_scope scope = SICK_FOR_ALL; scope <= SICK_FOR_FLUSHES; scope += SICK_FOR_FLUSHES) {
		start_two();
		sick_rig_stop_clients(&sick);
		sick.paths[0].sickness = (struct sickness){SENSE(SCSI_NOT_READY, 0x08), .scope = scope};
		sick_rig_request(&sick, BLOCK_FLUSH, scope == SICK_FOR_ALL ? 0 : EIO);
		assert_int_equal(sick_rig_route(&sick, 0)->ongoing, scope == SICK_FOR_ALL);
		sick_rig_destroy(&sick);
	}
}

static void io_leaves_a_path_that_fails_every_flush(void **state)
{
	(void)state;
	start_two();
	sick_rig_stop_clients(&sick);
	sick.paths[0].sickness = (struct sickness){SENSE(SCSI_NOT_READY, 0x08), .scope = SICK_FOR_FLUSHES};
	for (int round = 0; round < 4; round++) {
		sick_rig_request(&sick, BLOCK_WRITE, 0);
		sick_rig_request(&sick, BLOCK_FLUSH, round < 3 ? EIO : 0);
	}
	assert_true(sick_rig_route(&sick, 0)->ongoing);
	sick_rig_destroy(&sick);
}

int main(void)
{
	silence_log();
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(io_leaves_a_sick_path_and_returns_when_it_is_well),
		cmocka_unit_test(a_path_that_fails_its_tests_gets_no_client_io),
		cmocka_unit_test(a_path_that_fails_only_writes_returns_later_each_time),
		cmocka_unit_test(new_requests_leave_a_path_that_answers_no_write),
		cmocka_unit_test(a_lone_write_leaves_a_path_that_answers_no_write),
		cmocka_unit_test(a_timeout_before_the_verdict_still_shows_that_a_path_is_mute),
		cmocka_unit_test(a_mute_path_to_a_slow_disk_is_left_too),
		cmocka_unit_test(a_mute_path_is_left_even_if_the_block_that_it_holds_is_bad),
		cmocka_unit_test(a_slow_path_is_found_although_the_requests_vary_in_size),
		cmocka_unit_test(commands_leave_a_mute_path_even_for_a_sick_one),
		cmocka_unit_test(io_does_not_return_to_a_path_whose_test_is_unanswered),
		cmocka_unit_test(a_disk_with_slow_writes_loses_few_to_aborts),
		cmocka_unit_test(a_bad_block_that_is_slow_to_answer_fails_soon),
		cmocka_unit_test(a_probe_that_hangs_on_one_path_holds_no_request_for_long),
		cmocka_unit_test(probes_that_are_equally_slow_make_no_path_sick),
		cmocka_unit_test(a_slow_disk_makes_no_path_sick),
		cmocka_unit_test(a_target_that_restarts_makes_no_path_sick),
		cmocka_unit_test(if_all_are_sick_the_least_bad_serves),
		cmocka_unit_test(leaving_a_path_replays_the_unflushed_writes),
		cmocka_unit_test(a_path_that_joins_the_others_again_starts_no_replay),
		cmocka_unit_test(a_failed_flush_moves_only_from_a_path_that_fails_reads_too),
		cmocka_unit_test(io_leaves_a_path_that_fails_every_flush),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
