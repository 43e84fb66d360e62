/* An export's limits as its clients meet them, and a limit on the target as its paths do. */
#include "support/check.h"
#include "support/loop.h"
#include "support/volume_rig.h"
#include "volume/client.h"

#define assert_near(value, expected) assert_in_range(value, (expected)*98 / 100, (expected)*102 / 100)

/* It always has another request, and each ends as soon as it is admitted. */
struct greedy {
	struct volume_client base;
	struct task run;
	enum block_op op;
	uint32_t size;
	uint64_t passed;
};

/* More than any test's limit lets through at once. */
#define UNLIMITED 100000

static bool admit_one(struct greedy *client, enum block_op op)
{
	struct buffer buffer;
	client_begin_batch(&client->base);
	bool is_admitted = client_admit(&client->base, &buffer, op == BLOCK_FLUSH ? 0 : client->size, op);
	client_end_batch(&client->base);
	if (is_admitted)
		client_release(&client->base, &buffer);
	return is_admitted;
}

static void run(struct task *task)
{
	struct greedy *client = container_of(task, struct greedy, run);
	for (uint32_t count = 0; count < UNLIMITED && admit_one(client, client->op); count++)
		client->passed++;
}

static void on_resume(struct volume_client *base)
{
	task_defer(base->queue->reactor, &container_of(base, struct greedy, base)->run);
}

static void on_abort(struct volume_client *base, const char *problem)
{
	(void)base;
	fail_msg("a client was aborted: %s", problem);
}

static uint64_t stuck_at(struct volume_client *base)
{
	(void)base;
	return 0;
}

static void attach(struct greedy *client, struct volume_rig *rig, enum block_op op, uint32_t size)
{
	static const struct volume_client_ops ops = {client_detach, on_abort, stuck_at, on_resume};
	*client = (struct greedy){.run.run = run, .op = op, .size = size};
	assert_int_equal(client_attach(&client->base, &rig->volume.queue, &ops), 0);
	on_resume(&client->base);
}

static struct volume_rig *start(uint64_t iops, uint64_t bandwidth, struct iserd_volume_group group)
{
	struct iserd_volume_args args = volume_rig_args(512);
	args.throttle = (struct iserd_throttle){iops, bandwidth};
	args.group = group;
	return volume_rig_create(&args);
}

#define ALONE ((struct iserd_volume_group){0})

static void set_limits(struct volume_rig *rig, uint64_t iops, uint64_t bandwidth)
{
	struct iserd_volume_args args = rig->volume.args;
	args.throttle = (struct iserd_throttle){iops, bandwidth};
	volume_configure(&rig->volume, &args);
}

static void the_clients_of_all_queues_share_one_limit(void **state)
{
	(void)state;
	struct volume_rig *rigs[2];
	for (uint32_t index = 0; index < 2; index++)
		rigs[index] = start(0, 30 * MIB, (struct iserd_volume_group){1, index, 2});
	struct greedy clients[3];
	attach(&clients[0], rigs[0], BLOCK_READ, 4096);
	attach(&clients[1], rigs[0], BLOCK_WRITE, MIB);
	attach(&clients[2], rigs[1], BLOCK_READ, 64 * KIB);
	for (uint32_t step = 0; step < 2 * 10000; step++)
		loop_advance(rigs[step % 2]->reactor, MILLISECOND);
	for (size_t index = 0; index < 3; index++)
		assert_near(clients[index].passed * clients[index].size, 100 * MIB);
	struct iserd_volume_stats stats;
	volume_read_stats(&rigs[1]->volume, &stats);
	assert_near(stats.throttled.bandwidth, 10 * SECOND);
	volume_rig_destroy(rigs[0]);
	volume_rig_destroy(rigs[1]);
}

static void a_limit_changes_under_a_client_that_waits(void **state)
{
	(void)state;
	struct volume_rig *rig = start(100, 0, ALONE);
	struct greedy client;
	attach(&client, rig, BLOCK_WRITE, 4096);
	static const uint64_t rates[] = {100, 20000, 50};
	for (size_t index = 0; index < ARRAY_SIZE(rates); index++) {
		set_limits(rig, rates[index], 0);
		client.passed = 0;
		loop_advance(rig->reactor, 4 * SECOND);
		assert_near(client.passed, 4 * rates[index]);
	}
	set_limits(rig, 0, 0);
	loop_advance(rig->reactor, THROTTLE_SLICE);
	assert_true(client.passed > UNLIMITED);
	volume_rig_destroy(rig);
}

static void only_data_counts_as_bytes_and_a_flush_is_free(void **state)
{
	(void)state;
	struct volume_rig *rig = start(1000, 64 * KIB, ALONE);
	struct greedy client;
	attach(&client, rig, BLOCK_STATUS, 2048);
	loop_advance(rig->reactor, 2 * SECOND);
	assert_near(client.passed, 2000);
	assert_false(admit_one(&client, BLOCK_TRIM) || admit_one(&client, BLOCK_ZERO));
	assert_true(admit_one(&client, BLOCK_FLUSH));
	volume_rig_destroy(rig);
}

static void a_long_wait_is_no_stall_and_holds_nothing(void **state)
{
	(void)state;
	struct volume_rig *rig = start(0, 64 * KIB, ALONE);
	struct greedy client;
	attach(&client, rig, BLOCK_WRITE, MIB);
	/* It reads no reply meanwhile, and the memory of that reply is scarce. */
	struct buffer reply;
	assert_true(client_admit(&client.base, &reply, 1, BLOCK_READ));
	client_watch(&client.base);
	rig->peer.short_until = FOREVER;
	loop_advance(rig->reactor, 15 * SECOND);
	assert_int_equal(client.passed, 0);
	assert_int_equal(rig->volume.queue.share.buffered, 1);
	assert_int_equal(rig->volume.queue.stats.problems[ISERD_EXPORT_STALLED].count, 0);
	client_release(&client.base, &reply);
	loop_advance(rig->reactor, 2 * SECOND);
	assert_int_equal(client.passed, 1);
	volume_close(&rig->volume);
	loop_settle(rig->reactor);
	assert_true(rig->closed);
	volume_rig_destroy(rig);
}

static void nobody_gives_way_to_a_client_that_is_only_limited(void **state)
{
	(void)state;
	struct volume_rig *rig = start(100, 0, ALONE);
	struct greedy client;
	attach(&client, rig, BLOCK_READ, 4096);
	loop_advance(rig->reactor, 2 * SECOND);
	assert_false(peer_has_light_client(&rig->peer));
	volume_rig_destroy(rig);
}

/* The target serves each session's oldest command as its limit allows. */
static void serve_within(struct volume_rig *rig, uint32_t index, struct throttle *limit,
			 struct throttle_claim *claim)
{
	for (const struct rig_link *link = &rig->links[index];;) {
		const struct scsi_slot *oldest = NULL;
		for (uint32_t slot = 0; slot < SCSI_LINK_DEPTH; slot++)
			if (link->pending[slot] &&
			    (!oldest || link->link.slots[slot].sent_at < oldest->sent_at))
				oldest = &link->link.slots[slot];
		if (!oldest || throttle_save(limit, claim, 0, rig->reactor->now))
			return;
		throttle_spend(claim, 0);
		volume_rig_run(rig, index, oldest->command);
	}
}

/* An idle path has a short queue at first, though it is no faster. */
static void a_limit_on_the_target_makes_no_path_sick(void **state)
{
	(void)state;
	static struct rig_request requests[96];
	static const uint64_t rates[] = {8, 15, 24, 31, 40, 77, 200};
	for (size_t index = 0; index < ARRAY_SIZE(rates); index++) {
		struct volume_rig *rig = start(0, 0, ALONE);
		volume_rig_connect(rig, 1);
		struct throttle limit = {.operations.per_second = rates[index]};
		struct throttle_claim claims[2] = {0};
		for (uint32_t step = 0; step < 60 * SECOND / THROTTLE_SLICE; step++) {
			for (size_t at = 0; at < ARRAY_SIZE(requests); at++)
				if (!step || requests[at].done)
					volume_rig_submit(rig, &requests[at], BLOCK_READ, at * 512, 512,
							  rig->peer.arena.base + at * 512);
			for (uint32_t path = 0; path < 2; path++)
				serve_within(rig, path, &limit, &claims[path]);
			loop_advance(rig->reactor, THROTTLE_SLICE);
		}
		const struct iserd_route_problem *routes = rig->volume.queue.stats.routes;
		if (routes[0].sickness || routes[1].sickness)
			fail_msg("a path is sick at %d IOPS", (int)rates[index]);
		while (volume_rig_serve(rig, 0) + volume_rig_serve(rig, 1))
			continue;
		volume_rig_destroy(rig);
	}
}

int main(void)
{
	silence_log();
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(the_clients_of_all_queues_share_one_limit),
		cmocka_unit_test(a_limit_changes_under_a_client_that_waits),
		cmocka_unit_test(only_data_counts_as_bytes_and_a_flush_is_free),
		cmocka_unit_test(a_long_wait_is_no_stall_and_holds_nothing),
		cmocka_unit_test(nobody_gives_way_to_a_client_that_is_only_limited),
		cmocka_unit_test(a_limit_on_the_target_makes_no_path_sick),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
