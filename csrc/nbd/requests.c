/* Reading a client's requests: each is checked, given its buffer, filled, and submitted. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "base/bytes.h"
#include "nbd/client.h"

/* An oversized write is discarded and refused. Above this size, its client is disconnected instead. */
#define LONGEST_DISCARD (2 * ISERD_MAX_REQUEST)

enum request_field {
	REQUEST_FLAGS = 4,
	REQUEST_COMMAND = 6,
	REQUEST_COOKIE = 8,
	REQUEST_OFFSET = 16,
	REQUEST_LENGTH = 24,
};

enum request_flag {
	FLAG_FUA = 1 << 0,
	FLAG_NO_HOLE = 1 << 1,
	FLAG_DONT_FRAGMENT = 1 << 2,
	FLAG_ONE_EXTENT = 1 << 3,
};

static const struct {
	bool known;
	enum block_op op;
	unsigned flags;
} commands[] = {
	[NBD_READ] = {true, BLOCK_READ, FLAG_DONT_FRAGMENT},
	[NBD_WRITE] = {true, BLOCK_WRITE, 0},
	[NBD_FLUSH] = {true, BLOCK_FLUSH, 0},
	[NBD_TRIM] = {true, BLOCK_TRIM, 0},
	[NBD_WRITE_ZEROES] = {true, BLOCK_ZERO, FLAG_NO_HOLE},
	[NBD_BLOCK_STATUS] = {true, BLOCK_STATUS, FLAG_ONE_EXTENT},
};

/* Fills in the request. Returns why it is refused, as an errno value, or 0. */
static int decode(const struct nbd_client *client, const uint8_t *header, struct block_request *block)
{
	unsigned flags = get_be16(header + REQUEST_FLAGS), command = get_be16(header + REQUEST_COMMAND);
	block->offset = get_be64(header + REQUEST_OFFSET);
	block->length = get_be32(header + REQUEST_LENGTH);
	if (unlikely(command >= ARRAY_SIZE(commands) || !commands[command].known)) {
		block->op = BLOCK_FLUSH; /* any operation that gets a simple reply */
		return EINVAL;
	}
	block->op = commands[command].op;
	block->flags = (flags & FLAG_FUA ? BLOCK_FUA : 0) | (flags & FLAG_NO_HOLE ? BLOCK_KEEP_ALLOCATED : 0);
	block->extents = flags & FLAG_ONE_EXTENT ? 1 : NBD_MAX_EXTENTS;
	if (unlikely(flags & ~(commands[command].flags | FLAG_FUA)))
		return EINVAL;
	if (unlikely(block->op == BLOCK_STATUS && !client->args.block_status))
		return EINVAL;
	if (unlikely(block->op <= BLOCK_WRITE && block->length > ISERD_MAX_REQUEST))
		return client->args.structured_replies ? EOVERFLOW : EINVAL;
	/* The volume checks it again later. This early check keeps a refused write from claiming a buffer. */
	return block->op == BLOCK_WRITE ? volume_check(client->base.queue->volume, block) : 0;
}

static uint32_t buffer_size(const struct block_request *block)
{
	if (unlikely(block->error))
		return 0;
	if (likely(block->op <= BLOCK_WRITE))
		return (uint32_t)block->length;
	return block->op == BLOCK_STATUS ? NBD_MAX_EXTENTS * sizeof(struct block_extent) : 0;
}

static struct nbd_request *take_request(struct nbd_client *client)
{
	struct nbd_request *request = list_pop(&client->free, struct nbd_request, node);
	if (likely(request) || client->used == CLIENT_DEPTH)
		return request;
	request = &client->requests[client->used++];
	request->client = client;
	request->request.block.done = nbd_queue_reply;
	return request;
}

/* Makes the next request `incoming`. False if it has not come, or must wait. */
static bool read_header(struct nbd_client *client)
{
	struct stream *stream = &client->stream;
	if (unlikely(client->parts.under_way)) {
		stream_pause(stream);
		return false;
	}
	const uint8_t *header = stream_peek(stream, NBD_REQUEST_SIZE);
	if (!header)
		return false;
	if (unlikely(get_be32(header) != NBD_REQUEST_MAGIC)) {
		nbd_abort(&client->base, "it sent something that is no NBD request");
		return false;
	}
	if (unlikely(get_be16(header + REQUEST_COMMAND) == NBD_DISCONNECT)) {
		nbd_drain(&client->base);
		return false;
	}
	if (unlikely(get_be32(header + REQUEST_LENGTH) > LONGEST_DISCARD) &&
	    get_be16(header + REQUEST_COMMAND) == NBD_WRITE) {
		nbd_abort(&client->base, "it began a write far past the limit of 32 MiB");
		return false;
	}
	struct nbd_request *request = take_request(client);
	if (unlikely(!request)) {
		stream_pause(stream);
		return false;
	}
	struct block_request *block = &request->request.block;
	block->error = decode(client, header, block);
	uint32_t size = buffer_size(block);
	if (unlikely(!client_admit(&client->base, &request->buffer, size, block->op))) {
		list_prepend(&client->free, &request->node);
		stream_pause(stream);
		return false;
	}
	if (unlikely(request->buffer.size < size))
		nbd_begin_parts(request, !(get_be16(header + REQUEST_FLAGS) & FLAG_DONT_FRAGMENT));
	memcpy(request->cookie, header + REQUEST_COOKIE, sizeof request->cookie);
	stream_skip(stream, NBD_REQUEST_SIZE);
	client->incoming = request;
	client->payload_left = block->op == BLOCK_WRITE ? (uint32_t)block->length : 0;
	return true;
}

/* The payload of a write that is refused, or has failed, is discarded. */
static bool read_payload(struct nbd_client *client, struct nbd_request *request)
{
	const struct block_request *block = &request->request.block;
	uint8_t *to = block->error ? NULL : request->buffer.data + (block->length - client->payload_left);
	client->payload_left -= stream_read(&client->stream, to, client->payload_left);
	if (client->payload_left)
		client_watch(&client->base);
	return !client->payload_left;
}

/*
 * A client that gives up this socket sends its requests again on another, which another queue may serve at
 * any moment. If the socket is still open now that these writes have their claims, every copy comes after
 * them.
 */
static void submit_claimed(struct nbd_client *client, struct list *claimed)
{
	struct stream *stream = &client->stream;
	struct pollfd hangup = {.fd = stream->watch.fd, .events = POLLRDHUP};
	if (!stream->stopped && !stream->hung_up && poll(&hangup, 1, 0) > 0)
		nbd_on_hangup(stream);
	for (struct nbd_request *request; (request = list_pop(claimed, struct nbd_request, node));) {
		if (likely(!stream->stopped)) {
			volume_submit(client->base.queue, &request->request);
		} else {
			volume_unclaim(client->base.queue, &request->request);
			nbd_release(request);
		}
	}
}

void nbd_read_requests(struct stream *stream)
{
	struct nbd_client *client = nbd_client_of(stream);
	struct volume_queue *queue = client->base.queue;
	bool has_other_queues = queue->volume->member;
	struct list claimed;
	list_init(&claimed);
	client_begin_batch(&client->base);
	while (client->incoming || read_header(client)) {
		struct nbd_request *request = client->incoming;
		if (client->payload_left && !read_payload(client, request))
			break;
		client->incoming = NULL;
		request->request.block.data = request->buffer.data;
		if (unlikely(request->request.block.error)) {
			nbd_queue_reply(&request->request.block);
		} else if (has_other_queues && block_op_modifies(request->request.block.op)) {
			volume_claim(queue, &request->request);
			list_append(&claimed, &request->node);
		} else {
			volume_submit(queue, &request->request);
		}
	}
	if (!list_is_empty(&claimed))
		submit_claimed(client, &claimed);
	client_end_batch(&client->base);
}

static bool input_ends_with_disconnect(const struct stream *stream)
{
	int pending = 0;
	uint32_t staged = min32(stream_staged(stream), NBD_REQUEST_SIZE);
	uint8_t *input =
		ioctl(stream->watch.fd, FIONREAD, &pending) ? NULL : malloc(staged + (size_t)pending + 1);
	if (!input)
		return false;
	memcpy(input, stream->staging + stream->tail - staged, staged);
	ssize_t peeked = recv(stream->watch.fd, input + staged, (size_t)pending, MSG_PEEK);
	size_t size = staged + (peeked > 0 ? (size_t)peeked : 0);
	bool found = false;
	if (size >= NBD_REQUEST_SIZE) {
		const uint8_t *last = input + size - NBD_REQUEST_SIZE;
		found = get_be32(last) == NBD_REQUEST_MAGIC &&
			get_be16(last + REQUEST_COMMAND) == NBD_DISCONNECT;
	}
	free(input);
	return found;
}

/*
 * When the kernel gives up a socket, it sends that socket's requests again on another. Copies that are still
 * unread here could then land on newer data. So they are served only if NBD_DISCONNECT follows them.
 */
void nbd_on_hangup(struct stream *stream)
{
	struct nbd_client *client = nbd_client_of(stream);
	if (!client->draining && !input_ends_with_disconnect(stream))
		nbd_abort(&client->base, NULL);
}
