/* Calls and replies between real threads. It is most useful under ThreadSanitizer: `make test-tsan`. */
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

#include "iserd.h"
#include "support/check.h"

#define REACTORS 2
#define SUBMITTERS 3
#define CALLS_EACH 200
#define CREATIONS (SUBMITTERS * CALLS_EACH)
#define LUN_SIZE (1 << 20)

static struct iserd_engine *engine;

static int start(void **state)
{
	(void)state;
	engine = iserd_engine_start(&(struct iserd_engine_config){.reactors = REACTORS});
	return !engine;
}

static int stop(void **state)
{
	(void)state;
	iserd_engine_stop(engine);
	return 0;
}

static struct iserd_request request_for(enum iserd_op op, uint32_t reactor, uint64_t handle, uint64_t token)
{
	return (struct iserd_request){
		.token = token, .handle = handle, .reactor = reactor, .op = op, .fd = -1, .second_fd = -1};
}

/* The next reply, which must be a success, without its result. Log lines are skipped. */
static struct iserd_reply next_reply(void)
{
	for (;;) {
		struct iserd_reply *reply = iserd_next_reply(engine);
		if (!reply) {
			struct pollfd readable = {.fd = iserd_reply_fd(engine), .events = POLLIN};
			assert_int_equal(poll(&readable, 1, 60 * 1000), 1);
			continue;
		}
		struct iserd_reply copy = *reply;
		iserd_reply_free(reply);
		if (copy.token) {
			assert_int_equal(copy.error, 0);
			return copy;
		}
	}
}

/* Returns the handle in the reply. */
static uint64_t call(struct iserd_request request)
{
	assert_int_equal(iserd_submit(engine, &request), 0);
	struct iserd_reply reply = next_reply();
	assert_int_equal(reply.token, request.token);
	return reply.handle;
}

/* Its second queue, if it has one, is on the other reactor. */
static struct iserd_request target_request(uint32_t reactor, bool has_two_queues, uint64_t token)
{
	static const struct iserd_disk_target_args args[REACTORS][2] = {
		{{0}, {.more_queues = 1, .reactors = {1}}}, {{0}, {.more_queues = 1, .reactors = {0}}}};
	struct iserd_request request = request_for(ISERD_OP_DISK_TARGET_CREATE, reactor, 0, token);
	request.args = &args[reactor][has_two_queues];
	request.args_size = sizeof args[0][0];
	return request;
}

struct submitter {
	pthread_t thread;
	uint64_t first_token;
	int error;
};

static void *create_targets(void *argument)
{
	struct submitter *submitter = argument;
	for (uint32_t n = 0; n < CALLS_EACH && !submitter->error; n++) {
		struct iserd_request create =
			target_request(n % REACTORS, n % 3 == 0, submitter->first_token + n);
		submitter->error = iserd_submit(engine, &create);
	}
	return NULL;
}

static void calls_from_many_threads_get_one_reply_each(void **state)
{
	(void)state;
	struct submitter submitters[SUBMITTERS];
	for (size_t i = 0; i < SUBMITTERS; i++) {
		submitters[i] = (struct submitter){.first_token = 1 + i * CALLS_EACH};
		assert_int_equal(pthread_create(&submitters[i].thread, NULL, create_targets, &submitters[i]),
				 0);
	}
	/* Each new object is closed at once. That call's token is CREATIONS more than its creation's. */
	bool answered[1 + 2 * CREATIONS] = {false};
	for (size_t i = 0; i < 2 * CREATIONS; i++) {
		struct iserd_reply reply = next_reply();
		assert_in_range(reply.token, 1, 2 * CREATIONS);
		assert_false(answered[reply.token]);
		answered[reply.token] = true;
		if (reply.token <= CREATIONS) {
			struct iserd_request closing = request_for(ISERD_OP_CLOSE, reply.reactor,
								   reply.handle, reply.token + CREATIONS);
			assert_int_equal(iserd_submit(engine, &closing), 0);
		}
	}
	for (size_t i = 0; i < SUBMITTERS; i++) {
		assert_int_equal(pthread_join(submitters[i].thread, NULL), 0);
		assert_int_equal(submitters[i].error, 0);
	}
}

static struct iserd_request lun_request(uint32_t reactor, bool has_two_queues)
{
	FILE *file = tmpfile();
	assert_non_null(file);
	assert_int_equal(ftruncate(fileno(file), LUN_SIZE), 0);
	static const struct iserd_lun_args args = {.settings = {.size = LUN_SIZE, .write_cache = 1},
						   .block_size = 512,
						   .physical_block_size = 512,
						   .writable = 1};
	uint64_t target = call(target_request(reactor, has_two_queues, 1));
	struct iserd_request opening = request_for(ISERD_OP_DISK_LUN_OPEN, reactor, target, 2);
	opening.args = &args;
	opening.args_size = sizeof args;
	opening.fd = dup(fileno(file));
	assert_int_equal(fclose(file), 0);
	return opening;
}

/* A store's flush leaves the reactor's thread. The engine's stop closes the LUNs that are left. */
static void luns_are_flushed_and_closed_on_every_reactor(void **state)
{
	(void)state;
	for (uint32_t n = 0; n < 2 * REACTORS; n++) {
		uint32_t reactor = n % REACTORS;
		uint64_t closed = call(lun_request(reactor, n >= REACTORS));
		uint64_t left = call(lun_request(reactor, n >= REACTORS));
		call(request_for(ISERD_OP_DISK_LUN_STATS, reactor, left, 3));
		call(request_for(ISERD_OP_CLOSE, reactor, closed, 4));
	}
}

/* The open needs both reactors, and so does the close that must follow it. */
static void a_stop_waits_for_a_lun_that_is_still_opening(void **state)
{
	for (int round = 0; round < 20; round++) {
		start(state);
		struct iserd_request opening = lun_request(round % REACTORS, true);
		assert_int_equal(iserd_submit(engine, &opening), 0);
		stop(state);
		assert_int_equal(fcntl(opening.fd, F_GETFD), -1);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup_teardown(calls_from_many_threads_get_one_reply_each, start, stop),
		cmocka_unit_test_setup_teardown(luns_are_flushed_and_closed_on_every_reactor, start, stop),
		cmocka_unit_test(a_stop_waits_for_a_lun_that_is_still_opening),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
