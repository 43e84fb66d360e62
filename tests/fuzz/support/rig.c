#include "rig.h"

#include <assert.h>

#include "support/loop.h"

#define POSTED 1

struct reactor *rig_peer_reactor;
unsigned rig_successes;

static struct iserd_engine *engine;
static uint64_t now, awaited = POSTED, made;

void rig_start(void)
{
	if (!rig_peer_reactor)
		rig_peer_reactor = reactor_create(true, 0);
	engine = iserd_engine_start(&(struct iserd_engine_config){.reactors = 1, .simulated = true});
	assert(engine && rig_peer_reactor);
	now = 0;
	rig_successes = 0;
	silence_log();
}

void rig_stop(void)
{
	iserd_engine_stop(engine);
}

/* Returns when the next timer is due. */
static uint64_t settle(void)
{
	uint64_t due;
	do {
		while ((due = iserd_engine_step(engine, now)) <= now)
			;
	} while (reactor_turn(rig_peer_reactor, 0));
	for (struct iserd_reply *reply; (reply = iserd_next_reply(engine)); iserd_reply_free(reply)) {
		if (reply->token == POSTED)
			rig_successes += !reply->error;
		else if (reply->token == awaited)
			made = reply->handle;
	}
	return due;
}

void rig_settle(void)
{
	settle();
}

void rig_advance(uint64_t duration)
{
	uint64_t end = now + duration;
	for (uint64_t due = settle(); now < end; due = settle())
		now = min64(due, end);
}

static void submit(struct iserd_request *request, uint64_t token)
{
	request->token = token;
	request->fd = request->fd ? request->fd : -1;
	request->second_fd = -1;
	int error = iserd_submit(engine, request);
	assert(!error);
}

void rig_submit(struct iserd_request request)
{
	submit(&request, POSTED);
}

uint64_t rig_submit_and_settle(struct iserd_request request)
{
	made = 0;
	submit(&request, ++awaited);
	settle();
	return made;
}
