/* Starting and stopping the reactors. */
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "engine/shard.h"

/* No frame is large, and with locked memory the whole stack is resident. */
#define REACTOR_STACK (512 * KIB)
/* Of turns after the reactors have stopped. A message that is left leads to one or two more at most. */
#define LAST_ROUNDS 8

static void *run_shard(void *argument)
{
	struct shard *shard = argument;
	char name[16];
	(void)snprintf(name, sizeof name, "iserd-io%u", shard->index % 10000);
	(void)pthread_setname_np(pthread_self(), name);
	log_set_sink(&shard->replies->sink);
	reactor_run(shard->reactor);
	return NULL;
}

static int start_thread(struct shard *shard, const struct iserd_engine_config *config)
{
	pthread_attr_t attributes;
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, REACTOR_STACK);
	sigset_t signals;
	sigfillset(&signals);
	sigdelset(&signals, SIGSEGV);
	sigdelset(&signals, SIGBUS);
	pthread_attr_setsigmask_np(&attributes, &signals);
	if (config->cpu_count) {
		cpu_set_t cpus;
		CPU_ZERO(&cpus);
		CPU_SET(config->cpus[shard->index % config->cpu_count], &cpus);
		pthread_attr_setaffinity_np(&attributes, sizeof cpus, &cpus);
	}
	int error = pthread_create(&shard->thread, &attributes, run_shard, shard);
	pthread_attr_destroy(&attributes);
	shard->has_thread = !error;
	return error;
}

struct iserd_engine *iserd_engine_start(const struct iserd_engine_config *config)
{
	uint32_t count = config->reactors;
	struct iserd_engine *engine = calloc(1, sizeof *engine + count * sizeof engine->shards[0]);
	if (!engine)
		return NULL;
	atomic_init(&engine->holds, 1);
	int error = reply_queue_init(&engine->replies, !config->simulated);
	while (!error && engine->shard_count < count) {
		struct shard *shard = &engine->shards[engine->shard_count];
		shard->engine = engine;
		shard->replies = &engine->replies;
		shard->index = engine->shard_count;
		shard->reactor = config->simulated && shard->index
					 ? engine->shards[0].reactor
					 : reactor_create(config->simulated, config->poll_time);
		if (!shard->reactor) {
			error = errno;
			break;
		}
		engine->shard_count++;
		if (!config->simulated)
			error = start_thread(shard, config);
	}
	if (!error)
		return engine;
	iserd_engine_stop(engine);
	errno = error;
	return NULL;
}

static uint64_t step(struct shard *shard, uint64_t now)
{
	struct log_sink *outer = log_get_sink();
	log_set_sink(&shard->replies->sink);
	shard->reactor->now = max64(now, shard->reactor->now);
	bool ran = reactor_step(shard->reactor);
	log_set_sink(outer);
	return ran ? now : reactor_next_deadline(shard->reactor);
}

uint64_t iserd_engine_step(struct iserd_engine *engine, uint64_t now)
{
	return step(&engine->shards[0], now);
}

void engine_release(struct iserd_engine *engine)
{
	if (--engine->holds)
		return;
	for (uint32_t index = 0; index < engine->shard_count; index++)
		reactor_stop(engine->shards[index].reactor);
}

/* A last message between reactors may only have a reference to release. Returns whether any ran. */
static bool run_last_messages(struct iserd_engine *engine)
{
	bool ran = false;
	for (uint32_t index = 0; index < engine->shard_count; index++) {
		struct reactor *reactor = engine->shards[index].reactor;
		ran |= reactor->virtual_clock ? reactor_step(reactor) : reactor_turn(reactor, 0);
	}
	return ran;
}

void iserd_engine_stop(struct iserd_engine *engine)
{
	struct shard *first = engine->shards, *end = first + engine->shard_count;
	bool is_simulated = first < end && first->reactor->virtual_clock;
	for (struct shard *shard = first; shard < end; shard++)
		if (shard->has_thread || is_simulated)
			shard_stop(shard);
	engine_release(engine);
	for (struct shard *shard = first; shard < end; shard++)
		if (shard->has_thread)
			pthread_join(shard->thread, NULL);
	for (uint64_t due = 0; is_simulated && engine->holds && due != FOREVER;)
		due = step(first, due);
	struct log_sink *outer = log_get_sink();
	log_set_sink(&engine->replies.sink);
	for (uint32_t round = 0; round < LAST_ROUNDS && run_last_messages(engine); round++)
		;
	log_set_sink(outer);
	for (uint32_t index = 0; index < engine->shard_count; index++) {
		if (!index || engine->shards[index].reactor != engine->shards[0].reactor)
			reactor_destroy(engine->shards[index].reactor);
		free(engine->shards[index].handles);
	}
	reply_queue_destroy(&engine->replies);
	free(engine);
}

int iserd_submit(struct iserd_engine *engine, const struct iserd_request *request)
{
	bool valid =
		request->reactor < engine->shard_count && operation_is_valid(request->op, request->args_size);
	int error = valid ? shard_submit(&engine->shards[request->reactor], request) : EINVAL;
	if (error && request->fd >= 0)
		close(request->fd);
	if (error && request->second_fd >= 0)
		close(request->second_fd);
	return error;
}

int iserd_reply_fd(const struct iserd_engine *engine)
{
	return engine->replies.fd;
}

struct iserd_reply *iserd_next_reply(struct iserd_engine *engine)
{
	return reply_queue_pop(&engine->replies);
}
