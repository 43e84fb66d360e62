/* The first requests after a pause, on a LUN that can be swapped with no unit attention. */
#include "support/check.h"
#include "support/loop.h"
#include "support/volume_rig.h"

static const uint8_t own_page[] = {0, 0x83, 0, 4, 'o', 'u', 'r', 's'};
static const uint8_t other_page[] = {0, 0x83, 0, 4, 'n', 'o', 'n', 'e'};

static struct volume_rig *rig;
static struct rig_request reading, writing;
static struct scsi_command *inquiry, *transfer;

static struct scsi_command *find_pending(uint8_t opcode)
{
	for (uint32_t slot = 0; slot < SCSI_LINK_DEPTH; slot++)
		if (rig->links[0].pending[slot] && rig->links[0].link.slots[slot].command->cdb[0] == opcode)
			return rig->links[0].link.slots[slot].command;
	return NULL;
}

/* After the pause, the check and the read leave together, and the write waits. */
static int start(void **state)
{
	(void)state;
	struct iserd_volume_args args = volume_rig_args(512);
	args.swaps_silently = true;
	rig = volume_rig_create(&args);
	volume_set_identity_page(&rig->volume.queue, 0, own_page, sizeof own_page);
	loop_advance(rig->reactor, 500 * MILLISECOND);
	volume_rig_submit(rig, &reading, BLOCK_READ, 0, 512, rig->peer.arena.base);
	volume_rig_submit(rig, &writing, BLOCK_WRITE, 512, 512, rig->peer.zeroes);
	inquiry = find_pending(SCSI_INQUIRY);
	transfer = find_pending(SCSI_READ_10);
	return !inquiry || !transfer || find_pending(SCSI_WRITE_10);
}

static int stop(void **state)
{
	(void)state;
	volume_rig_destroy(rig);
	return 0;
}

static void answer_inquiry(const uint8_t page[sizeof own_page])
{
	memcpy(inquiry->data, page, sizeof own_page);
	volume_rig_answer(rig, 0, inquiry);
}

static void expect_both_to_wait_for_a_probe(uint32_t link)
{
	assert_false(reading.done || writing.done);
	assert_null(volume_rig_pending(rig, 0));
	volume_rig_connect(rig, link);
	assert_int_equal(volume_rig_serve(rig, link), 2);
	assert_ended(&reading, 0);
	assert_ended(&writing, 0);
}

static void a_read_is_handed_over_once_the_check_has_passed(void **state)
{
	(void)state;
	volume_rig_run(rig, 0, transfer);
	/* The owner sets its routes again at any time, and that proves nothing. */
	volume_rig_connect(rig, 0);
	assert_false(reading.done);
	assert_null(find_pending(SCSI_WRITE_10));
	answer_inquiry(own_page);
	assert_ended(&reading, 0);
	assert_int_equal(volume_rig_serve(rig, 0), 1);
	assert_ended(&writing, 0);
	assert_int_equal(rig->invalidations, 0);
}

static void a_read_that_is_answered_after_the_check_does_not_wait(void **state)
{
	(void)state;
	answer_inquiry(own_page);
	assert_int_equal(volume_rig_serve(rig, 0), 2);
	assert_ended(&reading, 0);
}

static void what_another_disk_has_answered_is_dropped(void **state)
{
	(void)state;
	volume_rig_run(rig, 0, transfer);
	answer_inquiry(other_page);
	assert_int_equal(rig->invalidations, 1);
	expect_both_to_wait_for_a_probe(0);
}

static void so_is_its_error(void **state)
{
	(void)state;
	transfer->status = SCSI_RESERVATION_CONFLICT;
	volume_rig_answer(rig, 0, transfer);
	answer_inquiry(other_page);
	expect_both_to_wait_for_a_probe(0);
}

static void so_is_its_late_answer(void **state)
{
	(void)state;
	answer_inquiry(other_page);
	volume_rig_run(rig, 0, transfer);
	expect_both_to_wait_for_a_probe(0);
}

static void a_check_that_fails_is_no_pass(void **state)
{
	(void)state;
	volume_rig_run(rig, 0, transfer);
	inquiry->status = SCSI_RESERVATION_CONFLICT;
	answer_inquiry(own_page);
	expect_both_to_wait_for_a_probe(0);
}

static void a_check_that_is_lost_is_no_pass(void **state)
{
	(void)state;
	volume_rig_run(rig, 0, transfer);
	volume_rig_cut(rig, 0);
	expect_both_to_wait_for_a_probe(1);
}

/* On any target, and while another request is in flight. */
static void a_doubted_route_is_checked_once_before_its_next_write(void **state)
{
	(void)state;
	struct iserd_volume_args args = volume_rig_args(512);
	rig = volume_rig_create(&args);
	volume_set_identity_page(&rig->volume.queue, 0, own_page, sizeof own_page);
	volume_rig_submit(rig, &reading, BLOCK_READ, 0, 512, rig->peer.arena.base);
	scsi_link_doubt_luns(&rig->links[0].link);
	assert_null(find_pending(SCSI_INQUIRY));
	volume_rig_submit(rig, &writing, BLOCK_WRITE, 512, 512, rig->peer.zeroes);
	assert_null(find_pending(SCSI_WRITE_10));
	inquiry = find_pending(SCSI_INQUIRY);
	answer_inquiry(own_page);
	assert_int_equal(volume_rig_serve(rig, 0), 2);
	assert_ended(&reading, 0);
	assert_ended(&writing, 0);

	volume_rig_submit(rig, &writing, BLOCK_WRITE, 512, 512, rig->peer.zeroes);
	assert_int_equal(volume_rig_serve(rig, 0), 1);
	scsi_link_doubt_luns(&rig->links[0].link);
	volume_rig_submit(rig, &writing, BLOCK_WRITE, 512, 512, rig->peer.zeroes);
	volume_rig_submit(rig, &reading, BLOCK_READ, 0, 512, rig->peer.arena.base);
	inquiry = find_pending(SCSI_INQUIRY);
	volume_rig_run(rig, 0, find_pending(SCSI_READ_10));
	answer_inquiry(other_page);
	expect_both_to_wait_for_a_probe(0);
}

#define swap_test(name) cmocka_unit_test_setup_teardown(name, start, stop)

int main(void)
{
	silence_log();
	const struct CMUnitTest tests[] = {
		swap_test(a_read_is_handed_over_once_the_check_has_passed),
		swap_test(a_read_that_is_answered_after_the_check_does_not_wait),
		swap_test(what_another_disk_has_answered_is_dropped),
		swap_test(so_is_its_error),
		swap_test(so_is_its_late_answer),
		swap_test(a_check_that_fails_is_no_pass),
		swap_test(a_check_that_is_lost_is_no_pass),
		cmocka_unit_test_teardown(a_doubted_route_is_checked_once_before_its_next_write, stop),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
