/* Two queues of one export, each on a reactor of its own. The test decides when each of them runs. */
#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/bytes.h"
#include "nbd/client.h"
#include "support/check.h"
#include "support/loop.h"
#include "support/volume_rig.h"

static struct volume_rig *one, *other;
static uint8_t data[2 * MIB + 4096];

static int start(void **state)
{
	(void)state;
	struct iserd_volume_args args = volume_rig_args(512);
	args.group = (struct iserd_volume_group){.key = 1, .size = 2};
	one = volume_rig_create(&args);
	args.group.index = 1;
	other = volume_rig_create(&args);
	return 0;
}

/* A request that is passed on and back takes three rounds. */
static void settle(void)
{
	for (int round = 0; round < 3; round++) {
		loop_settle(one->reactor);
		loop_settle(other->reactor);
	}
}

static int stop(void **state)
{
	(void)state;
	volume_close(&one->volume);
	volume_close(&other->volume);
	settle();
	volume_rig_destroy(one);
	volume_rig_destroy(other);
	return 0;
}

static unsigned serve(struct volume_rig *rig)
{
	settle();
	unsigned count = volume_rig_serve(rig, 0);
	settle();
	return count;
}

static void advance(uint64_t duration)
{
	loop_advance(one->reactor, duration);
	loop_advance(other->reactor, duration);
	settle();
}

static void overlapping_writes_run_in_order_of_arrival(void **state)
{
	(void)state;
	/* In one block but with no byte in common; across a bucket's edge; and too wide for any bucket. */
	static const struct iserd_range pairs[][2] = {{{0, 100}, {400, 512}},
						      {{MIB - 512, MIB + 512}, {MIB, MIB + 512}},
						      {{512, 2 * MIB + 1024}, {2 * MIB, 2 * MIB + 512}},
						      {{0, 2 * MIB + 512}, {2 * MIB, 4 * MIB}}};
	for (size_t i = 0; i < 2 * ARRAY_SIZE(pairs); i++) {
		struct iserd_range early = pairs[i / 2][i % 2], late = pairs[i / 2][1 - i % 2];
		struct rig_request first, second, third;
		volume_rig_submit(one, &first, BLOCK_WRITE, early.start, early.end - early.start, data);
		volume_rig_submit(other, &second, BLOCK_WRITE, late.start, late.end - late.start, data);
		volume_rig_submit(one, &third, BLOCK_ZERO, early.start, early.end - early.start, NULL);
		assert_int_equal(serve(other), 0);
		serve(one);
		assert_true(first.done && !second.done && !third.done);
		assert_int_equal(serve(one), 0);
		serve(other);
		assert_true(second.done && !third.done);
		serve(one);
		assert_ended(&third, 0);
	}
}

static void other_blocks_and_reads_do_not_wait(void **state)
{
	(void)state;
	struct rig_request write, beside, read;
	volume_rig_submit(one, &write, BLOCK_WRITE, 0, 512, data);
	volume_rig_submit(other, &beside, BLOCK_WRITE, 512, 512, data);
	volume_rig_submit(other, &read, BLOCK_READ, 0, 512, data);
	assert_int_equal(serve(other), 2);
	assert_int_equal(serve(one), 1);
}

static void a_write_in_doubt_locks_its_blocks_on_every_queue(void **state)
{
	(void)state;
	for (uint32_t link = 0; link < 2; link++) {
		struct rig_request lost, later;
		/* It fails while no queue has a route, and so gives up its claim. */
		one->volume.args.refuse_waits = true;
		volume_rig_submit(one, &lost, BLOCK_WRITE, 0, 512, data);
		volume_rig_route(other, 0, NULL);
		volume_rig_cut(one, link);
		assert_ended(&lost, EIO);
		volume_rig_connect(other, 0);
		volume_rig_submit(other, &later, BLOCK_WRITE, 0, 512, data);
		advance(29 * SECOND);
		assert_int_equal(serve(other), 0);
		if (link)
			advance(SECOND);
		else
			peer_fenced(&one->peer, &(struct iserd_write_origin){.link = link + 1});
		assert_int_equal(serve(other), 1);
		assert_ended(&later, 0);
		volume_rig_connect(one, link + 1);
	}
}

static void a_flush_covers_the_writes_of_every_queue(void **state)
{
	(void)state;
	struct rig_request write, flush;
	/* By what this queue knows of the LUN, it would send no flush. */
	other->volume.args.write_cache = ISERD_CACHE_OFF;
	volume_rig_submit(one, &write, BLOCK_WRITE, 0, 512, data);
	serve(one);
	volume_rig_submit(other, &flush, BLOCK_FLUSH, 0, 0, NULL);
	assert_int_equal(serve(other), 1);
	assert_int_equal(serve(one), 1);
	assert_ended(&flush, 0);
	volume_rig_submit(other, &flush, BLOCK_FLUSH, 0, 0, NULL);
	serve(other);
	assert_ended(&flush, 0);
	volume_drain(&one->volume);
	assert_int_equal(serve(one), 0);
	assert_true(one->drained);
}

static void a_flush_meets_a_deferred_error_that_waits_on_another_queue(void **state)
{
	(void)state;
	struct rig_request write, flush;
	volume_rig_submit(one, &write, BLOCK_WRITE, 0, 512, data);
	serve(one);
	volume_rig_submit(other, &flush, BLOCK_FLUSH, 0, 0, NULL);
	serve(other);
	assert_false(flush.done);
	volume_rig_check(one, (uint8_t[]){0x73, SCSI_MEDIUM_ERROR, 0x0c, 0}, 4);
	settle();
	assert_ended(&flush, EIO);
}

static void a_flush_meets_the_deferred_error_of_a_write_that_another_queue_carried(void **state)
{
	(void)state;
	struct rig_request write, flush;
	volume_rig_cut(one, 0);
	volume_rig_submit(one, &write, BLOCK_WRITE, 0, 512, data);
	assert_int_equal(serve(other), 1);
	volume_rig_connect(one, 1);
	volume_rig_submit(one, &flush, BLOCK_FLUSH, 0, 0, NULL);
	volume_rig_serve(one, 1);
	settle();
	assert_false(flush.done);
	volume_rig_check(other, (uint8_t[]){0x73, SCSI_MEDIUM_ERROR, 0x0c, 0}, 4);
	settle();
	assert_ended(&flush, EIO);
}

static void a_poll_whose_answer_does_not_count_is_sent_again(void **state)
{
	(void)state;
	struct rig_request write, flush;
	volume_rig_connect(one, 1);
	volume_rig_submit(one, &write, BLOCK_WRITE, 0, 512, data);
	serve(one);
	volume_rig_submit(other, &flush, BLOCK_FLUSH, 0, 0, NULL);
	serve(other);
	volume_rig_route(one, 0, NULL);
	serve(one);
	assert_false(flush.done);
	assert_int_equal(volume_rig_serve(one, 1), 1);
	settle();
	assert_ended(&flush, 0);
}

static void another_disk_on_one_path_fails_no_request_that_another_queue_can_serve(void **state)
{
	(void)state;
	struct rig_request read;
	one->volume.args.refuse_waits = other->volume.args.refuse_waits = true;
	volume_rig_cut(one, 0);
	volume_rig_submit(one, &read, BLOCK_READ, 0, 512, data);
	serve(other);
	assert_ended(&read, 0);
	volume_rig_cut(other, 0);
	volume_rig_submit(one, &read, BLOCK_READ, 0, 512, data);
	assert_ended(&read, EIO);
}

static void a_write_that_has_waited_for_another_queue_checks_for_a_swap(void **state)
{
	(void)state;
	struct rig_request first, second;
	other->volume.args.swaps_silently = true;
	volume_rig_submit(one, &first, BLOCK_WRITE, 0, 512, data);
	volume_rig_submit(other, &second, BLOCK_WRITE, 0, 512, data);
	advance(SECOND);
	serve(one);
	assert_int_equal(serve(other), 0);
	assert_int_equal(other->invalidations, 1);
	volume_rig_connect(other, 0);
	assert_int_equal(serve(other), 1);
}

static void the_queue_that_drains_last_flushes_last(void **state)
{
	(void)state;
	struct rig_request write;
	volume_rig_submit(one, &write, BLOCK_WRITE, 0, 512, data);
	volume_drain(&one->volume);
	volume_drain(&other->volume);
	settle();
	assert_true(other->drained && !one->drained);
	serve(one);
	assert_true(one->drained);
	assert_int_equal(one->commands[SCSI_SYNCHRONIZE_CACHE_10], 1);
}

static void a_lost_write_fails_the_next_flush_of_any_queue_once(void **state)
{
	(void)state;
	struct rig_request flush;
	one->paths.block.write_lost(one->paths.block.user);
	settle();
	assert_true(one->lost_write && other->lost_write);
	volume_rig_submit(other, &flush, BLOCK_FLUSH, 0, 0, NULL);
	serve(other);
	assert_ended(&flush, EIO);
	assert_false(one->lost_write || other->lost_write);
	volume_rig_submit(one, &flush, BLOCK_FLUSH, 0, 0, NULL);
	serve(one);
	assert_ended(&flush, 0);
}

static void a_write_that_awaits_its_flush_is_repeated_if_another_queue_took_the_error(void **state)
{
	(void)state;
	struct rig_request write, flush;
	one->volume.args.has_fua = false;
	one->volume.args.durability = ISERD_DURABILITY_FUA;
	volume_rig_submit(one, &write, BLOCK_WRITE, 0, 512, data);
	volume_rig_run(one, 0, volume_rig_pending(one, 0));
	volume_rig_submit(other, &flush, BLOCK_FLUSH, 0, 0, NULL);
	/* The other queue's reactor is slow, and reads its earlier answer later. */
	volume_rig_serve(one, 0);
	assert_false(write.done);
	volume_rig_refuse(other, SCSI_MEDIUM_ERROR, 0x0c, 0);
	assert_ended(&flush, EIO);
	serve(other);
	serve(one);
	assert_ended(&write, 0);
	assert_int_equal(one->commands[SCSI_WRITE_10], 2);
}

static void a_queue_without_a_route_is_served_by_another(void **state)
{
	(void)state;
	struct rig_request write, read, flush;
	uint8_t found[4096];
	volume_rig_cut(one, 0);
	advance(200 * SECOND);
	fill_pattern(data, sizeof found, 1);
	volume_rig_submit(one, &write, BLOCK_WRITE, 512, sizeof found, data);
	assert_int_equal(serve(other), 1);
	volume_rig_submit(one, &read, BLOCK_READ, 512, sizeof found, found);
	volume_rig_submit(one, &flush, BLOCK_FLUSH, 0, 0, NULL);
	assert_int_equal(serve(other), 2);
	assert_ended(&write, 0);
	assert_ended(&read, 0);
	assert_ended(&flush, 0);
	assert_memory_equal(found, data, sizeof found);
	assert_memory_equal(other->stable + 512, data, sizeof found);
	assert_int_equal(one->volume.queue.stats.io.kinds[ISERD_IO_READ].operations, 1);
	assert_int_equal(other->volume.queue.stats.io.kinds[ISERD_IO_READ].operations, 0);
}

static void a_queue_whose_commands_fail_is_bypassed_for_a_while(void **state)
{
	(void)state;
	struct rig_request read;
	volume_rig_submit(one, &read, BLOCK_READ, 0, 512, data);
	volume_rig_refuse(one, SCSI_ABORTED_COMMAND, 0, 0);
	assert_int_equal(serve(other), 1);
	assert_ended(&read, 0);
	advance(4 * SECOND);
	/* The last queue that is in use keeps its requests, whatever becomes of them. */
	volume_rig_submit(one, &read, BLOCK_READ, 0, 512, data);
	settle();
	volume_rig_refuse(other, SCSI_ABORTED_COMMAND, 0, 0);
	assert_int_equal(serve(other), 1);
	advance(SECOND);
	volume_rig_submit(one, &read, BLOCK_READ, 0, 512, data);
	assert_int_equal(serve(one), 1);
	assert_ended(&read, 0);
}

static void hold_runs_from_the_loss_of_the_last_route_of_any_queue(void **state)
{
	(void)state;
	struct rig_request read;
	volume_rig_cut(one, 0);
	advance(200 * SECOND);
	volume_rig_submit(one, &read, BLOCK_READ, 0, 512, data);
	settle();
	volume_rig_cut(other, 0);
	advance(119 * SECOND);
	assert_false(read.done);
	volume_rig_connect(one, 1);
	settle();
	assert_int_equal(volume_rig_serve(one, 1), 1);
	assert_ended(&read, 0);

	volume_rig_cut(one, 1);
	volume_rig_submit(other, &read, BLOCK_READ, 0, 512, data);
	advance(119 * SECOND);
	assert_false(read.done);
	advance(SECOND);
	assert_ended(&read, EIO);
}

static void a_close_waits_for_the_requests_that_are_away(void **state)
{
	(void)state;
	struct rig_request read;
	volume_rig_cut(one, 0);
	volume_rig_submit(one, &read, BLOCK_READ, 0, 512, data);
	settle();
	volume_close(&one->volume);
	settle();
	assert_false(one->closed);
	serve(other);
	assert_true(read.done && one->closed);
	volume_close(&other->volume);
	settle();
	volume_rig_destroy(one);
	volume_rig_destroy(other);
}

static void on_client_ended(void *has_ended, const char *problem)
{
	(void)problem;
	*(bool *)has_ended = true;
}

/* The client gives up its socket after epoll has reported the request, and before that has been read. */
static void a_write_from_a_socket_that_was_given_up_is_not_sent(void **state)
{
	(void)state;
	int ends[2];
	bool has_ended = false;
	uint8_t request[NBD_REQUEST_SIZE + 512] = {[7] = NBD_WRITE};
	put_be32(request, NBD_REQUEST_MAGIC);
	put_be32(request + 24, 512);
	assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
	assert_int_equal(nbd_serve(&one->volume.queue, ends[0], &(struct iserd_nbd_args){0}, on_client_ended,
				   &has_ended),
			 0);
	struct watch *watch =
		&list_first(&one->volume.queue.clients, struct nbd_client, base.node)->stream.watch;
	for (unsigned is_open = 2; is_open--;) {
		assert_int_equal(write(ends[1], request, sizeof request), sizeof request);
		if (!is_open)
			close(ends[1]);
		watch->ready(watch, EPOLLIN);
		assert_int_equal(serve(one), is_open);
	}
	assert_true(has_ended);
}

#define queues_test(name) cmocka_unit_test_setup_teardown(name, start, stop)

int main(void)
{
	silence_log();
	const struct CMUnitTest tests[] = {
		queues_test(overlapping_writes_run_in_order_of_arrival),
		queues_test(other_blocks_and_reads_do_not_wait),
		queues_test(a_write_in_doubt_locks_its_blocks_on_every_queue),
		queues_test(a_flush_covers_the_writes_of_every_queue),
		queues_test(a_flush_meets_a_deferred_error_that_waits_on_another_queue),
		queues_test(a_flush_meets_the_deferred_error_of_a_write_that_another_queue_carried),
		queues_test(a_poll_whose_answer_does_not_count_is_sent_again),
		queues_test(another_disk_on_one_path_fails_no_request_that_another_queue_can_serve),
		queues_test(a_write_that_has_waited_for_another_queue_checks_for_a_swap),
		queues_test(the_queue_that_drains_last_flushes_last),
		queues_test(a_lost_write_fails_the_next_flush_of_any_queue_once),
		queues_test(a_write_that_awaits_its_flush_is_repeated_if_another_queue_took_the_error),
		queues_test(a_queue_without_a_route_is_served_by_another),
		queues_test(a_queue_whose_commands_fail_is_bypassed_for_a_while),
		queues_test(hold_runs_from_the_loss_of_the_last_route_of_any_queue),
		cmocka_unit_test_setup(a_close_waits_for_the_requests_that_are_away, start),
		queues_test(a_write_from_a_socket_that_was_given_up_is_not_sent),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
