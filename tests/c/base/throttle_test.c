/* A throttle's accuracy and fairness, on a clock that the test turns. */
#include "base/throttle.h"

#include <pthread.h>

#include "support/check.h"

#define THREADS 4

/* It always has another request. */
struct claimant {
	uint32_t size;
	struct throttle_claim claim;
	uint64_t due, passed;
};

static struct throttle throttle;
static uint64_t now;

static void serve(struct claimant *claimant)
{
	while (!(claimant->due = throttle_save(&throttle, &claimant->claim, claimant->size, now))) {
		throttle_spend(&claimant->claim, claimant->size);
		claimant->passed++;
	}
}

/* Counts afresh. The claimants wake only at each `step`, as with a coarse timer or a busy core. */
static void run(struct claimant *claimants, size_t count, uint64_t duration, uint64_t step)
{
	for (size_t index = 0; index < count; index++)
		claimants[index].passed = 0;
	for (uint64_t end = now + duration; now < end; now += step)
		for (size_t index = 0; index < count; index++)
			if (claimants[index].due <= now)
				serve(&claimants[index]);
}

static void start(uint64_t iops, uint64_t bandwidth)
{
	throttle = (struct throttle){0};
	throttle_configure(&throttle, (struct iserd_throttle){iops, bandwidth});
	now = 1000 * SECOND;
}

#define assert_near(value, expected) assert_in_range(value, (expected)*99 / 100, (expected)*101 / 100)

static void the_lower_limit_is_held_at_any_rate_and_size(void **state)
{
	(void)state;
	static const struct {
		uint64_t iops, bandwidth;
		uint32_t size;
		uint64_t seconds, passed;
	} cases[] = {
		{1, 0, 4096, 200, 200},
		{333, 0, 0, 20, 6660},
		{200000, 0, 4096, 20, 4000000},
		{0, 64 * KIB, 512, 20, 2560},
		{0, 10000 * MIB, MIB, 20, 200000},
		{0, 16 * MIB, 32 * MIB, 400, 200},
		{1000, 100 * MIB, 4096, 20, 20000},
		{1000, 100 * MIB, MIB, 20, 2000},
	};
	for (size_t index = 0; index < 2 * ARRAY_SIZE(cases); index++) {
		const typeof(cases[0]) *each = &cases[index / 2];
		start(each->iops, each->bandwidth);
		struct claimant claimant = {.size = each->size};
		run(&claimant, 1, each->seconds * SECOND, index % 2 ? 40 * MILLISECOND : MILLISECOND);
		assert_near(claimant.passed, each->passed);
	}
}

static void a_pause_earns_only_the_burst(void **state)
{
	(void)state;
	start(10000, 0);
	struct claimant claimant = {0};
	run(&claimant, 1, SECOND, MILLISECOND);
	now += 3600 * SECOND;
	run(&claimant, 1, 1, 1);
	assert_int_equal(claimant.passed, 10000 * (THROTTLE_BURST + 2 * THROTTLE_SLICE) / SECOND);
}

static void claimants_get_equal_parts_whatever_their_size(void **state)
{
	(void)state;
	start(0, 90 * MIB);
	struct claimant claimants[] = {{.size = 512}, {.size = 64 * KIB}, {.size = 8 * MIB}};
	run(claimants, 3, 60 * SECOND, MILLISECOND);
	for (size_t index = 0; index < 3; index++)
		assert_near(claimants[index].passed * claimants[index].size, 1800 * (uint64_t)MIB);
	assert_near(throttle_stats(&throttle).bandwidth, 60 * SECOND);
	assert_int_equal(throttle_stats(&throttle).iops, 0);
}

static void a_new_limit_applies_from_the_next_slice(void **state)
{
	(void)state;
	start(0, 64 * KIB);
	struct claimant large = {.size = 32 * MIB};
	run(&large, 1, SECOND, MILLISECOND);
	assert_int_equal(large.passed, 0);
	throttle_configure(&throttle, (struct iserd_throttle){.bandwidth = 3200 * (uint64_t)MIB});
	run(&large, 1, 2 * SECOND, MILLISECOND);
	assert_near(large.passed, 200);

	struct claimant small = {0};
	throttle_configure(&throttle, (struct iserd_throttle){.iops = 100000000});
	assert_int_equal(throttle_save(&throttle, &small.claim, 0, now), 0);
	throttle_configure(&throttle, (struct iserd_throttle){.iops = 100});
	run(&small, 1, SECOND, MILLISECOND);
	assert_in_range(small.passed, 100, 112);

	throttle_configure(&throttle, (struct iserd_throttle){0});
	assert_int_equal(throttle_save(&throttle, &small.claim, 32 * MIB, now), 0);
}

static void *take_all(void *claimant)
{
	serve(claimant);
	return NULL;
}

static void threads_never_take_the_same_slice(void **state)
{
	(void)state;
	start(1000000, 0);
	struct claimant claimants[THREADS] = {0};
	for (uint64_t round = 0; round < 20; round++, now += THROTTLE_BURST) {
		pthread_t threads[THREADS];
		for (size_t index = 0; index < THREADS; index++)
			assert_int_equal(pthread_create(&threads[index], NULL, take_all, &claimants[index]),
					 0);
		for (size_t index = 0; index < THREADS; index++)
			pthread_join(threads[index], NULL);
	}
	uint64_t passed = 0;
	for (size_t index = 0; index < THREADS; index++)
		passed += claimants[index].passed;
	assert_int_equal(passed, 1000000 * (20 * THROTTLE_BURST + THROTTLE_SLICE) / SECOND);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(the_lower_limit_is_held_at_any_rate_and_size),
		cmocka_unit_test(a_pause_earns_only_the_burst),
		cmocka_unit_test(claimants_get_equal_parts_whatever_their_size),
		cmocka_unit_test(a_new_limit_applies_from_the_next_slice),
		cmocka_unit_test(threads_never_take_the_same_slice),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
