/* Draining the first of two routes, which has carried a write. */
#include <errno.h>

#include "support/check.h"
#include "support/loop.h"
#include "support/volume_rig.h"

static struct volume_rig *rig;
static struct rig_request writing, flushing;

static int start(void **state)
{
	(void)state;
	struct iserd_volume_args args = volume_rig_args(512);
	rig = volume_rig_create(&args);
	volume_rig_connect(rig, 1);
	volume_rig_submit(rig, &writing, BLOCK_WRITE, 0, 512, rig->peer.zeroes);
	return 0;
}

static int stop(void **state)
{
	(void)state;
	volume_rig_destroy(rig);
	return 0;
}

static enum iserd_drain_state drain(void)
{
	enum iserd_drain_state reached = volume_drain_route(&rig->volume.queue, 0);
	loop_settle(rig->reactor);
	return reached;
}

static void drain_until_the_flush(void)
{
	assert_int_equal(drain(), ISERD_DRAIN_COMMANDS);
	assert_int_equal(volume_rig_serve(rig, 0), 1);
	assert_ended(&writing, 0);
	assert_int_equal(drain(), ISERD_DRAIN_FLUSH);
}

static void its_write_ends_there_and_is_flushed_there(void **state)
{
	(void)state;
	struct rig_request later;
	drain_until_the_flush();
	volume_rig_submit(rig, &later, BLOCK_WRITE, 0, 512, rig->peer.zeroes);
	assert_int_equal(volume_rig_serve(rig, 1), 1);
	assert_int_equal(volume_rig_serve(rig, 0), 1);
	assert_int_equal(rig->commands[SCSI_SYNCHRONIZE_CACHE_10], 1);
	assert_int_equal(drain(), ISERD_DRAIN_DONE);
	volume_rig_cut(rig, 0);
	assert_int_equal(rig->volume.queue.stats.unflushed_writes, 0);
}

static void an_error_that_its_flush_takes_fails_a_clients_flush_on_the_other_route(void **state)
{
	(void)state;
	drain_until_the_flush();
	volume_rig_submit(rig, &flushing, BLOCK_FLUSH, 0, 0, NULL);
	volume_rig_serve(rig, 1);
	assert_false(flushing.done);
	volume_rig_refuse(rig, SCSI_MEDIUM_ERROR, 0x0c, 0);
	loop_advance(rig->reactor, SECOND);
	volume_rig_serve(rig, 1);
	assert_ended(&flushing, EIO);
	assert_int_equal(drain(), ISERD_DRAIN_LOST);
}

static void a_flush_that_hangs_holds_up_others_only_briefly(void **state)
{
	(void)state;
	drain_until_the_flush();
	loop_advance(rig->reactor, 3 * SECOND);
	volume_rig_submit(rig, &flushing, BLOCK_FLUSH, 0, 0, NULL);
	volume_rig_serve(rig, 1);
	assert_ended(&flushing, 0);
	assert_int_equal(drain(), ISERD_DRAIN_FLUSH);
}

static void a_link_that_is_lost_meanwhile_leaves_its_writes_unflushed(void **state)
{
	(void)state;
	drain_until_the_flush();
	volume_rig_cut(rig, 0);
	assert_int_equal(drain(), ISERD_DRAIN_UNFLUSHED);
	assert_int_equal(rig->volume.queue.stats.unflushed_writes, 1);
}

static void the_last_route_leaves_nothing_for_a_stop_to_flush(void **state)
{
	(void)state;
	volume_rig_cut(rig, 1);
	drain_until_the_flush();
	volume_rig_serve(rig, 0);
	assert_int_equal(drain(), ISERD_DRAIN_DONE);
	volume_drain(&rig->volume);
	loop_settle(rig->reactor);
	assert_true(rig->drained && !rig->drain_error);
}

static void a_route_that_is_set_again_meanwhile_is_flushed_anew(void **state)
{
	(void)state;
	drain_until_the_flush();
	struct scsi_command *old_flush = volume_rig_pending(rig, 0);
	volume_rig_connect(rig, 0);
	volume_rig_submit(rig, &writing, BLOCK_WRITE, 0, 512, rig->peer.zeroes);
	assert_int_equal(drain(), ISERD_DRAIN_COMMANDS);
	volume_rig_run(rig, 0, old_flush);
	drain_until_the_flush();
}

#define drain_test(name) cmocka_unit_test_setup_teardown(name, start, stop)

int main(void)
{
	silence_log();
	const struct CMUnitTest tests[] = {
		drain_test(its_write_ends_there_and_is_flushed_there),
		drain_test(an_error_that_its_flush_takes_fails_a_clients_flush_on_the_other_route),
		drain_test(a_flush_that_hangs_holds_up_others_only_briefly),
		drain_test(a_link_that_is_lost_meanwhile_leaves_its_writes_unflushed),
		drain_test(the_last_route_leaves_nothing_for_a_stop_to_flush),
		drain_test(a_route_that_is_set_again_meanwhile_is_flushed_anew),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
