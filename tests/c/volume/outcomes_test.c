/* What a target's answers mean for the request and for its path. */
#include <errno.h>

#include "support/check.h"
#include "support/loop.h"
#include "support/volume_rig.h"

static uint8_t data[512];

/* Gives every command of a write the same answer, until the write ends or loses its path. */
static struct volume_rig *answer_write(struct rig_request *write, uint8_t status, const uint8_t sense[3],
				       unsigned *commands)
{
	struct iserd_volume_args args = volume_rig_args(512);
	struct volume_rig *rig = volume_rig_create(&args);
	volume_rig_submit(rig, write, BLOCK_WRITE, 0, sizeof data, data);
	*commands = 0;
	for (struct scsi_command *command; (command = volume_rig_pending(rig, 0)); ++*commands) {
		command->status = status;
		scsi_command_set_sense(command, (uint8_t[]){0x72, sense[0], sense[1], sense[2]}, 4);
		volume_rig_answer(rig, 0, command);
		loop_advance(rig->reactor, SECOND);
	}
	return rig;
}

static void each_answer_has_its_error_and_its_number_of_tries(void **state)
{
	(void)state;
	static const struct {
		uint8_t status, sense[3];
		int error;
		unsigned commands;
	} cases[] = {
		{SCSI_CONDITION_MET, {0}, 0, 1},
		{SCSI_RESERVATION_CONFLICT, {0}, EPERM, 1},
		{SCSI_TASK_ABORTED, {0}, EIO, 61},
		{0x30, {0}, EIO, 1},
		{SCSI_CHECK_CONDITION, {SCSI_RECOVERED_ERROR}, 0, 1},
		{SCSI_CHECK_CONDITION, {SCSI_NO_SENSE}, EIO, 6},
		{SCSI_CHECK_CONDITION, {SCSI_MEDIUM_ERROR, 0x0c}, EIO, 1},
		{SCSI_CHECK_CONDITION, {SCSI_ILLEGAL_REQUEST, 0x20}, EIO, 1},
		{SCSI_CHECK_CONDITION, {SCSI_DATA_PROTECT, 0x27, 0x00}, EROFS, 1},
		{SCSI_CHECK_CONDITION, {SCSI_DATA_PROTECT, 0x27, 0x07}, ENOSPC, 1},
	};
	for (size_t index = 0; index < ARRAY_SIZE(cases); index++) {
		struct rig_request write;
		unsigned commands;
		struct volume_rig *rig =
			answer_write(&write, cases[index].status, cases[index].sense, &commands);
		assert_ended(&write, cases[index].error);
		assert_int_equal(commands, cases[index].commands);
		assert_int_equal(rig->invalidations, 0);
		volume_rig_destroy(rig);
	}
}

static void a_change_takes_the_path_down_and_says_what_it_needs(void **state)
{
	(void)state;
	static const struct {
		uint8_t sense[3];
		unsigned stops, events;
	} cases[] = {
		{{SCSI_UNIT_ATTENTION, 0x29}, 0, 0},
		{{SCSI_UNIT_ATTENTION, 0x3f, 0x0e}, 0, ISERD_LINK_LUNS_CHANGED},
		{{SCSI_NOT_READY, 0x04, 0x01}, 0, 0},
		{{SCSI_NOT_READY, 0x04, 0x02}, 1, 0},
		{{SCSI_ILLEGAL_REQUEST, 0x25}, 0, 0},
	};
	for (size_t index = 0; index < ARRAY_SIZE(cases); index++) {
		struct rig_request write;
		unsigned commands;
		struct volume_rig *rig =
			answer_write(&write, SCSI_CHECK_CONDITION, cases[index].sense, &commands);
		assert_true(!write.done && commands == 1 && rig->invalidations == 1);
		assert_int_equal(rig->paths.each[0].stops, cases[index].stops);
		assert_int_equal(rig->links[0].link.events, cases[index].events);
		volume_rig_destroy(rig);
	}
}

static void a_conflict_has_a_registered_path_probed_once(void **state)
{
	(void)state;
	struct iserd_volume_args args = volume_rig_args(512);
	args.probes_conflicts = true;
	struct volume_rig *rig = volume_rig_create(&args);
	struct rig_request write;
	volume_rig_submit(rig, &write, BLOCK_WRITE, 0, sizeof data, data);
	for (int round = 0; round < 2; round++) {
		assert_false(write.done);
		struct scsi_command *command = volume_rig_pending(rig, 0);
		command->status = SCSI_RESERVATION_CONFLICT;
		volume_rig_answer(rig, 0, command);
		loop_advance(rig->reactor, SECOND);
		assert_int_equal(rig->invalidations, 1);
		volume_rig_route(rig, 0, (uint8_t[8]){0});
		loop_advance(rig->reactor, SECOND);
	}
	assert_ended(&write, EPERM);
	volume_rig_destroy(rig);
}

static void no_write_from_before_the_end_of_a_fence_is_sent(void **state)
{
	(void)state;
	struct iserd_volume_args args = volume_rig_args(512);
	struct volume_rig *rig = volume_rig_create(&args);
	struct rig_request sent, behind, during, read, after;
	volume_rig_submit(rig, &sent, BLOCK_WRITE, 0, sizeof data, data);
	volume_rig_submit(rig, &behind, BLOCK_WRITE, 0, sizeof data, data);
	struct scsi_command *command = volume_rig_pending(rig, 0);
	args.fenced = true;
	volume_configure(&rig->volume, &args);
	volume_rig_submit(rig, &during, BLOCK_WRITE, 4096, sizeof data, data);
	volume_rig_submit(rig, &read, BLOCK_READ, 8192, 512, rig->peer.arena.base);
	loop_advance(rig->reactor, MILLISECOND);
	assert_ended(&during, EPERM);

	args.fenced = false;
	volume_configure(&rig->volume, &args);
	command->status = SCSI_BUSY;
	volume_rig_answer(rig, 0, command);
	volume_rig_submit(rig, &after, BLOCK_WRITE, 4096, sizeof data, data);
	loop_advance(rig->reactor, SECOND);
	assert_int_equal(volume_rig_serve(rig, 0), 2);
	assert_ended(&sent, EPERM);
	assert_ended(&behind, EPERM);
	assert_ended(&read, 0);
	assert_ended(&after, 0);
	volume_rig_destroy(rig);
}

/* A kick looks at every parked request. One for each refusal would take the core from other exports. */
static void requests_that_pause_share_one_kick(void **state)
{
	(void)state;
	struct iserd_volume_args args = volume_rig_args(512);
	struct volume_rig *rig = volume_rig_create(&args);
	struct rig_request reads[16];
	for (size_t index = 0; index < ARRAY_SIZE(reads); index++)
		volume_rig_submit(rig, &reads[index], BLOCK_READ, 0, 512, rig->peer.arena.base);
	for (int round = 0; round < 20; round++) {
		loop_advance(rig->reactor, 300 * MILLISECOND);
		for (size_t index = 0; index < ARRAY_SIZE(reads); index++) {
			volume_rig_refuse(rig, SCSI_ABORTED_COMMAND, 0, 0);
			loop_advance(rig->reactor, MILLISECOND);
		}
	}
	uint64_t first = FOREVER, last = 0;
	for (size_t index = 0; index < ARRAY_SIZE(reads); index++) {
		first = min64(first, reads[index].request.retries.not_before);
		last = max64(last, reads[index].request.retries.not_before);
	}
	for (size_t index = 0; index < ARRAY_SIZE(reads); index++) {
		uint64_t due = reads[index].request.retries.not_before;
		assert_true(due > rig->reactor->now && (due == first || due == last));
	}
	loop_advance(rig->reactor, SECOND);
	assert_int_equal(volume_rig_serve(rig, 0), ARRAY_SIZE(reads));
	volume_rig_destroy(rig);
}

int main(void)
{
	silence_log();
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(each_answer_has_its_error_and_its_number_of_tries),
		cmocka_unit_test(a_change_takes_the_path_down_and_says_what_it_needs),
		cmocka_unit_test(a_conflict_has_a_registered_path_probed_once),
		cmocka_unit_test(no_write_from_before_the_end_of_a_fence_is_sent),
		cmocka_unit_test(requests_that_pause_share_one_kick),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
