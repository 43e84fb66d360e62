/* The life of a call, from submission to reply, and the handle table. */
#include <errno.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "engine/shard.h"

/* One allocation holds a call and its reply, so a reply cannot be lost for lack of memory. */
struct call_message {
	struct call call;
	struct outgoing outgoing;
	struct task task;
	uint64_t handle;
	enum iserd_op op;
	int fd, second_fd;
	void (*arrived)(struct call *call, void *context); /* for call_move */
	void *context;
	/* Any failure's text fits here, so failing needs no memory. */
	alignas(8) uint8_t short_result[512];
	alignas(8) uint8_t input[]; /* the arguments, and then the data */
};

static struct call_message *message_of(struct call *call)
{
	return container_of(call, struct call_message, call);
}

static struct handle_entry *find_entry(const struct shard *shard, uint64_t handle)
{
	uint32_t index = (uint32_t)handle;
	struct handle_entry *entry = index < shard->handle_count ? &shard->handles[index] : NULL;
	return entry && entry->object && entry->object->handle == handle ? entry : NULL;
}

static bool grow_handles(struct shard *shard)
{
	uint32_t count = max32(shard->handle_count * 2, 64);
	struct handle_entry *larger = reallocarray(shard->handles, count, sizeof *larger);
	if (!larger)
		return false;
	for (uint32_t index = shard->handle_count; index < count; index++)
		larger[index] = (struct handle_entry){.next_free = index + 1};
	shard->handles = larger;
	shard->handle_count = count;
	return true;
}

static bool give_handle(struct shard *shard, struct object *object)
{
	if (shard->stopping || (shard->first_free == shard->handle_count && !grow_handles(shard)))
		return false;
	uint32_t index = shard->first_free;
	struct handle_entry *entry = &shard->handles[index];
	shard->first_free = entry->next_free;
	entry->generation = max32(entry->generation + 1, 1);
	entry->object = object;
	object->handle = (uint64_t)entry->generation << 32 | index;
	return true;
}

static void close_entry(struct shard *shard, struct handle_entry *entry, struct call *call)
{
	struct object *object = entry->object;
	entry->object = NULL;
	entry->next_free = shard->first_free;
	shard->first_free = (uint32_t)(entry - shard->handles);
	object->type->close(object, call);
}

void op_close(struct call *call, struct object *object)
{
	close_entry(call->shard, find_entry(call->shard, object->handle), call);
}

void *call_allocate_object(struct call *call, const struct object_type *type, size_t size)
{
	struct object *object = calloc(1, size);
	if (object)
		object->type = type;
	else
		call_fail(call, ENOMEM, "out of memory");
	return object;
}

struct object *call_find(const struct call *call, uint64_t handle, const struct object_type *type)
{
	struct handle_entry *entry = find_entry(call->shard, handle);
	struct object *object = entry ? entry->object : NULL;
	return object && (!type || object->type == type || object->type->base == type) ? object : NULL;
}

int call_take_fd(struct call *call)
{
	int fd = message_of(call)->fd;
	message_of(call)->fd = -1;
	return fd;
}

int call_take_second_fd(struct call *call)
{
	int fd = message_of(call)->second_fd;
	message_of(call)->second_fd = -1;
	return fd;
}

void call_reply_in_place(struct call *call, size_t size)
{
	struct call_message *message = message_of(call);
	struct shard *shard = call->shard;
	message->outgoing.reply.result_size = size;
	if (message->fd >= 0)
		close(message->fd);
	if (message->second_fd >= 0)
		close(message->second_fd);
	if (message->outgoing.reply.token)
		reply_queue_push(shard->replies, &message->outgoing);
	else
		iserd_reply_free(&message->outgoing.reply);
	engine_release(shard->engine);
}

uint8_t *call_result_space(struct call *call, size_t size)
{
	struct call_message *message = message_of(call);
	uint8_t *space = message->short_result;
	if (size > sizeof message->short_result)
		space = message->outgoing.long_result = malloc(size);
	message->outgoing.reply.result = space;
	return space;
}

void call_reply(struct call *call, enum iserd_op op, const void *value, size_t value_size, const void *bytes,
		size_t size)
{
	if (!call)
		return;
	INVARIANT(message_of(call)->op == op);
	uint8_t *space = call_result_space(call, value_size + size);
	if (!space) {
		call_fail(call, ENOMEM, "out of memory");
		return;
	}
	if (value_size)
		memcpy(space, value, value_size);
	if (size)
		memcpy(space + value_size, bytes, size);
	call_reply_in_place(call, value_size + size);
}

void call_fail(struct call *call, int error, const char *format, ...)
{
	INVARIANT(error != 0);
	if (!call)
		return;
	struct call_message *message = message_of(call);
	char *text = (char *)call_result_space(call, sizeof message->short_result);
	va_list arguments;
	va_start(arguments, format);
	(void)vsnprintf(text, sizeof message->short_result, format, arguments);
	va_end(arguments);
	message->outgoing.reply.error = error;
	call_reply_in_place(call, strlen(text));
}

void call_fail_errno(struct call *call, int error)
{
	call_fail(call, error, "%s", errno_text(error));
}

static struct call_message *new_message(struct shard *shard, const struct iserd_request *request);

/* It has no reply, and only holds the engine until the object is gone. NULL if memory is short. */
static struct call *new_closing_call(struct shard *shard)
{
	struct call_message *message =
		new_message(shard, &(struct iserd_request){.op = ISERD_OP_CLOSE, .fd = -1, .second_fd = -1});
	if (!message)
		return NULL;
	shard->engine->holds++;
	return &message->call;
}

void call_reply_handle(struct call *call, enum iserd_op op, struct object *object)
{
	if (!give_handle(call->shard, object)) {
		object->type->close(object, new_closing_call(call->shard));
		call_fail(call, ENOMEM, "out of memory");
		return;
	}
	message_of(call)->outgoing.reply.handle = object->handle;
	call_reply(call, op, NULL, 0, NULL, 0);
}

void call_park(struct call **slot, struct call *call)
{
	call_fail(*slot, ECANCELED, "replaced by a later call");
	*slot = call;
}

struct shard *call_find_shard(const struct call *call, uint32_t index)
{
	struct iserd_engine *engine = call->shard->engine;
	return index < engine->shard_count ? &engine->shards[index] : NULL;
}

struct reactor *shard_reactor(const struct shard *shard)
{
	return shard->reactor;
}

static void on_moved(struct task *task)
{
	struct call_message *message = container_of(task, struct call_message, task);
	message->arrived(&message->call, message->context);
}

void call_move(struct call *call, struct shard *shard, void (*arrived)(struct call *call, void *context),
	       void *context)
{
	if (shard == call->shard) {
		arrived(call, context);
		return;
	}
	struct call_message *message = message_of(call);
	call->shard = shard;
	call->reactor = shard->reactor;
	message->outgoing.reply.reactor = shard->index;
	message->arrived = arrived;
	message->context = context;
	message->task.run = on_moved;
	reactor_post(shard->reactor, &message->task);
}

static void dispatch(struct task *task)
{
	struct call_message *message = container_of(task, struct call_message, task);
	message->call.shard->engine->holds++;
	operation_run(message->op, &message->call, message->handle, message->input);
}

static struct call_message *new_message(struct shard *shard, const struct iserd_request *request)
{
	size_t data_at = align_up(request->args_size, 8);
	struct call_message *message = malloc(sizeof *message + data_at + request->data_size + 1);
	if (!message)
		return NULL;
	*message = (struct call_message){
		.call = {.reactor = shard->reactor,
			 .shard = shard,
			 .data = message->input + data_at,
			 .data_size = request->data_size,
			 .lent = request->lent,
			 .lent_size = request->lent_size},
		.outgoing = {.reply = {.token = request->token, .reactor = shard->index},
			     .allocation = message},
		.task.run = dispatch,
		.handle = request->handle,
		.op = request->op,
		.fd = request->fd,
		.second_fd = request->second_fd,
	};
	if (request->args_size)
		memcpy(message->input, request->args, request->args_size);
	if (request->data_size)
		memcpy(message->input + data_at, request->data, request->data_size);
	message->input[data_at + request->data_size] = '\0';
	return message;
}

int shard_submit(struct shard *shard, const struct iserd_request *request)
{
	struct call_message *message = new_message(shard, request);
	if (!message)
		return ENOMEM;
	reactor_post(shard->reactor, &message->task);
	return 0;
}

static void close_everything(struct task *task)
{
	struct shard *shard = container_of(task, struct shard, stop_task);
	shard->stopping = true;
	for (uint32_t index = shard->handle_count; index--;)
		if (shard->handles[index].object)
			close_entry(shard, &shard->handles[index], new_closing_call(shard));
	engine_release(shard->engine);
}

void shard_stop(struct shard *shard)
{
	shard->engine->holds++;
	shard->stop_task.run = close_everything;
	reactor_post(shard->reactor, &shard->stop_task);
}
