/* The engine's own parts: a shard for each reactor, and the queue that carries replies back. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "engine/operations.h"

/* A reply or a log line, on its way to the control plane. */
struct outgoing {
	struct iserd_reply reply;
	struct list_node node;
	void *allocation; /* holds this struct */
	uint8_t *long_result;
};

struct reply_queue {
	pthread_mutex_t lock;
	struct list queued;
	int fd; /* -1 in a simulated engine, whose owner takes the replies after each step */
	uint32_t log_lines, dropped_lines;
	struct log_sink sink;
};

/* Returns 0 or an errno value; destroy it either way. */
int reply_queue_init(struct reply_queue *queue, bool has_fd);
void reply_queue_destroy(struct reply_queue *queue);
void reply_queue_push(struct reply_queue *queue, struct outgoing *outgoing);
struct iserd_reply *reply_queue_pop(struct reply_queue *queue);

struct handle_entry {
	struct object *object;
	uint32_t generation, next_free;
};

struct shard {
	struct iserd_engine *engine;
	struct reactor *reactor;
	struct reply_queue *replies;
	uint32_t index;
	pthread_t thread;
	bool has_thread;

	struct handle_entry *handles;
	uint32_t handle_count, first_free; /* `handle_count` when none is free */
	bool stopping;
	struct task stop_task;
};

struct iserd_engine {
	struct reply_queue replies;
	/*
	 * The open calls of every shard, and one more until the stop. At 0 all reactors stop together, since
	 * an object may need other reactors than its own to close.
	 */
	_Atomic uint32_t holds;
	uint32_t shard_count;
	struct shard shards[];
};

/* From any thread. Takes one from `holds`. */
void engine_release(struct iserd_engine *engine);

/* From any thread. Returns 0 or an errno value. */
int shard_submit(struct shard *shard, const struct iserd_request *request);
/* From any thread. Closes every object, and holds the engine until they are gone. */
void shard_stop(struct shard *shard);
