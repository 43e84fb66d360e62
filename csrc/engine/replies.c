#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "engine/shard.h"

/* Past this many unread lines, more are counted and dropped: a reactor never waits for the log. */
#define MAX_LOG_LINES 16384

void reply_queue_push(struct reply_queue *queue, struct outgoing *outgoing)
{
	pthread_mutex_lock(&queue->lock);
	bool was_empty = list_is_empty(&queue->queued);
	list_append(&queue->queued, &outgoing->node);
	pthread_mutex_unlock(&queue->lock);
	/* Outside the lock: the woken thread may preempt this one, and needs the lock at once. */
	if (was_empty && queue->fd >= 0)
		(void)eventfd_write(queue->fd, 1);
}

struct iserd_reply *reply_queue_pop(struct reply_queue *queue)
{
	eventfd_t count;
	pthread_mutex_lock(&queue->lock);
	struct outgoing *outgoing = list_pop(&queue->queued, struct outgoing, node);
	if (!outgoing && queue->fd >= 0)
		(void)eventfd_read(queue->fd, &count);
	else if (outgoing && !outgoing->reply.token)
		queue->log_lines--;
	bool owes_count = outgoing && queue->dropped_lines && !queue->log_lines;
	pthread_mutex_unlock(&queue->lock);
	/* The count goes out with the next line, and there may be no other. */
	if (unlikely(owes_count))
		queue->sink.write(&queue->sink, ISERD_LOG_WARN, "the log has fallen behind");
	return outgoing ? &outgoing->reply : NULL;
}

void iserd_reply_free(struct iserd_reply *reply)
{
	struct outgoing *outgoing = container_of(reply, struct outgoing, reply);
	free(outgoing->long_result);
	free(outgoing->allocation);
}

static void queue_line(struct log_sink *sink, enum iserd_log_level level, const char *line)
{
	struct reply_queue *queue = container_of(sink, struct reply_queue, sink);
	size_t room = strlen(line) + sizeof " (4294967295 earlier lines were dropped)";
	struct outgoing *outgoing = calloc(1, sizeof *outgoing + room);

	pthread_mutex_lock(&queue->lock);
	bool fits = outgoing && queue->log_lines < MAX_LOG_LINES;
	uint32_t dropped = queue->dropped_lines;
	queue->log_lines += fits;
	queue->dropped_lines = fits ? 0 : dropped + 1;
	pthread_mutex_unlock(&queue->lock);
	if (!fits) {
		free(outgoing);
		return;
	}

	char *text = (char *)(outgoing + 1);
	int length = dropped ? snprintf(text, room, "%s (%u earlier lines were dropped)", line, dropped)
			     : snprintf(text, room, "%s", line);
	outgoing->allocation = outgoing;
	outgoing->reply = (struct iserd_reply){
		.error = (int)level, .result = (uint8_t *)text, .result_size = (size_t)length};
	reply_queue_push(queue, outgoing);
}

int reply_queue_init(struct reply_queue *queue, bool has_fd)
{
	pthread_mutex_init(&queue->lock, NULL);
	list_init(&queue->queued);
	queue->sink.write = queue_line;
	queue->fd = has_fd ? eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) : -1;
	return has_fd && queue->fd < 0 ? errno : 0;
}

void reply_queue_destroy(struct reply_queue *queue)
{
	for (struct iserd_reply *reply; (reply = reply_queue_pop(queue));)
		iserd_reply_free(reply);
	if (queue->fd >= 0)
		close(queue->fd);
	pthread_mutex_destroy(&queue->lock);
}
