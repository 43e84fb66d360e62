/* Ceph clients as objects. Each call that waits for the cluster is a job on the client's own workers. */
#include "engine/ceph_ops.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "ceph/client.h"
#include "reactor/workers.h"

/* More than a gateway has calls under way, so that an answer to a ping never waits for a slow call. */
#define THREADS 8
/* Whatever exceeds these is dropped, and its sender sees no answer. */
#define NOTICES_MAX 64
#define NOTICE_SIZE_MAX 4096

struct ceph_object {
	struct object object;
	struct ceph_client client;
	struct reactor *reactor;
	struct workers *workers;
	uint32_t users; /* its handle, each job, and the LUN that it serves */
	bool is_open;
	struct list notices;
	_Atomic uint32_t notice_count; /* with those that are on their way to the reactor */
	struct call *listening, *closing;
	struct job close;
};

struct notice {
	struct task task; /* its node then links it into `notices` */
	struct ceph_object *owner;
	struct iserd_ceph_notice sender;
	size_t size;
	uint8_t message[];
};

/* `work` runs on a worker. If it returns 0, `reply` runs on the reactor. */
struct request {
	struct job job;
	struct call *call;
	struct ceph_object *owner;
	struct ceph_client *client;
	const void *args;
	const char *data; /* the call's */
	int (*work)(struct request *request);
	void (*reply)(struct request *request);

	int error;
	struct reason why;
	uint64_t number;
	bool flag;
	struct ceph_bytes bytes;
};

static void close_client(struct job *job)
{
	ceph_client_close(&container_of(job, struct ceph_object, close)->client);
}

/* Notices were posted before this job ended, so all have arrived. */
static void on_closed(struct job *job)
{
	struct ceph_object *owner = container_of(job, struct ceph_object, close);
	for (struct notice *notice; (notice = list_pop(&owner->notices, struct notice, task.node));)
		free(notice);
	workers_destroy(owner->workers);
	reply_close(owner->closing);
	free(owner);
}

void ceph_object_release(struct ceph_object *object)
{
	if (!object || --object->users)
		return;
	object->close = (struct job){.work = close_client, .done = on_closed};
	workers_submit(object->workers, &object->close);
}

static void close_object(struct object *object, struct call *call)
{
	struct ceph_object *owner = container_of(object, struct ceph_object, object);
	call_fail(call_unpark(&owner->listening), ECANCELED, "the Ceph client has been closed");
	owner->closing = call;
	ceph_object_release(owner);
}

const struct object_type ceph_type = {.close = close_object};

struct ceph_object *ceph_object_claim(const struct call *call, uint64_t handle)
{
	struct object *object = call_find(call, handle, &ceph_type);
	struct ceph_object *owner = object ? container_of(object, struct ceph_object, object) : NULL;
	if (!owner || !owner->is_open)
		return NULL;
	owner->users++;
	return owner;
}

struct ceph_client *ceph_object_client(struct ceph_object *object)
{
	return &object->client;
}

/* Notices. */

static void deliver_notice(struct ceph_object *owner)
{
	struct notice *notice = owner->listening ? list_pop(&owner->notices, struct notice, task.node) : NULL;
	if (!notice)
		return;
	reply_ceph_next_notice(call_unpark(&owner->listening), &notice->sender, notice->message,
			       notice->size);
	owner->notice_count--;
	free(notice);
}

static void on_notice_arrived(struct task *task)
{
	struct ceph_object *owner = container_of(task, struct notice, task)->owner;
	list_append(&owner->notices, &task->node);
	deliver_notice(owner);
}

static void on_notified(struct ceph_client *client, struct iserd_ceph_notice sender, const void *message,
			size_t size)
{
	struct ceph_object *owner = container_of(client, struct ceph_object, client);
	bool has_room = owner->notice_count < NOTICES_MAX && size <= NOTICE_SIZE_MAX;
	struct notice *notice = has_room ? malloc(sizeof *notice + size) : NULL;
	if (!notice)
		return;
	*notice = (struct notice){
		.task.run = on_notice_arrived, .owner = owner, .sender = sender, .size = size};
	if (size)
		memcpy(notice->message, message, size);
	owner->notice_count++;
	reactor_post(owner->reactor, &notice->task);
}

void op_ceph_next_notice(struct call *call, struct ceph_object *owner)
{
	call_park(&owner->listening, call);
	deliver_notice(owner);
}

void op_ceph_create(struct call *call, struct disk_target_object *disk)
{
	(void)disk;
	struct ceph_object *owner = call_new_object(call, ceph);
	if (!owner)
		return;
	owner->workers = workers_create(call->reactor, THREADS);
	if (!owner->workers) {
		free(owner);
		call_fail_errno(call, ENOMEM);
		return;
	}
	owner->client.notified = on_notified;
	owner->reactor = call->reactor;
	owner->users = 1;
	list_init(&owner->notices);
	reply_ceph_create(call, &owner->object);
}

/* Jobs. */

static const char *explain(int error)
{
	switch (error) {
	case ESHUTDOWN:
		return "Ceph has blocklisted this gateway's client";
	case ETIMEDOUT:
		return "Ceph has not answered in time; check the network, and `ceph status`";
	case EPERM:
	case EACCES:
		return "Ceph denies permission; give the user mon 'profile rbd', and osd 'profile rbd' on "
		       "the pool";
	case ENOSPC:
	case EDQUOT:
		return "Ceph's pool is full; free or add space";
	default:
		return errno_text(error);
	}
}

static void run_request(struct job *job)
{
	struct request *request = container_of(job, struct request, job);
	request->error = request->work(request);
}

static void end_request(struct job *job)
{
	struct request *request = container_of(job, struct request, job);
	if (request->error) {
		reason_set(&request->why, "%s", explain(request->error));
		call_fail(request->call, request->error, "%s", request->why.text);
	} else {
		request->reply(request);
	}
	ceph_object_release(request->owner);
	free(request->bytes.data);
	free(request);
}

static int open_client(struct request *request);

static void start(struct call *call, struct ceph_object *owner, const void *args,
		  int (*work)(struct request *request), void (*reply)(struct request *request))
{
	bool is_in_order = owner->is_open != (work == open_client);
	struct request *request = is_in_order ? malloc(sizeof *request) : NULL;
	if (!request) {
		call_fail_errno(call, is_in_order ? ENOMEM : EINVAL);
		return;
	}
	*request = (struct request){.job = {.work = run_request, .done = end_request},
				    .call = call,
				    .owner = owner,
				    .client = &owner->client,
				    .args = args,
				    .data = (const char *)call->data,
				    .work = work,
				    .reply = reply};
	owner->users++;
	workers_submit(owner->workers, &request->job);
}

static int open_client(struct request *request)
{
	const char *fields[6], *at = request->data, *end = at + request->call->data_size;
	for (size_t i = 0; i < ARRAY_SIZE(fields); at += strlen(at) + 1) {
		if (at > end)
			return EINVAL;
		fields[i++] = at;
	}
	struct ceph_names names = {fields[0], fields[1], fields[2], fields[3], fields[4], fields[5]};
	return ceph_client_open(request->client, &names, &request->why);
}

static void on_opened(struct request *request)
{
	request->owner->is_open = true;
	reply_ceph_open(request->call, &request->client->about);
}

void op_ceph_open(struct call *call, struct ceph_object *owner)
{
	start(call, owner, NULL, open_client, on_opened);
}

/*
 * Defines op_ceph_name(), with or without arguments. `work` is an expression for the worker, and what follows
 * it are the results for reply_ceph_name(). Both use the struct request `it`.
 */
#define JOB_STEPS(name, work, ...)                                                                           \
	static int work_##name(struct request *it)                                                           \
	{                                                                                                    \
		return work;                                                                                 \
	}                                                                                                    \
	static void answer_##name(struct request *it)                                                        \
	{                                                                                                    \
		reply_ceph_##name(it->call __VA_OPT__(, ) __VA_ARGS__);                                      \
	}
#define JOB(name, ...)                                                                                       \
	JOB_STEPS(name, __VA_ARGS__)                                                                         \
	void op_ceph_##name(struct call *call, struct ceph_object *owner)                                    \
	{                                                                                                    \
		start(call, owner, NULL, work_##name, answer_##name);                                        \
	}
#define JOB_WITH(type, name, ...)                                                                            \
	JOB_STEPS(name, __VA_ARGS__)                                                                         \
	void op_ceph_##name(struct call *call, struct ceph_object *owner, const type *args)                  \
	{                                                                                                    \
		start(call, owner, args, work_##name, answer_##name);                                        \
	}
#define ARGUMENT(type) (*(const type *)it->args)
#define DATA it->data, it->call->data_size
#define FLAG (&(uint32_t){it->flag})
#define BYTES it->bytes.data, it->bytes.size

static int replace_record(struct request *it)
{
	size_t old = ARGUMENT(uint32_t), all = it->call->data_size;
	return old > all ? EINVAL : ceph_record_replace(it->client, it->data, old, it->data + old, all - old);
}

/* clang-format off */
JOB(measure, ceph_client_measure(it->client, &it->number), &it->number)
JOB_WITH(uint64_t, enlarge, ceph_client_enlarge(it->client, ARGUMENT(uint64_t)))
JOB_WITH(struct iserd_image_range, probe, ceph_client_probe(it->client, ARGUMENT(struct iserd_image_range)))
JOB(ask, ceph_client_ask(it->client, it->data, &it->bytes), BYTES)
JOB(lock_holder, ceph_lock_holder(it->client, &it->bytes, &it->flag), FLAG, BYTES)
JOB(has_lock, ceph_lock_is_held(it->client, &it->flag), FLAG)
JOB(acquire_lock, ceph_lock_acquire(it->client))
JOB(release_lock, ceph_lock_release(it->client))
JOB(break_lock, ceph_lock_break(it->client, it->data))
JOB(blocklist, ceph_blocklist(it->client, it->data))
JOB(read_record, ceph_record_read(it->client, &it->bytes), BYTES)
JOB_WITH(uint32_t, replace_record, replace_record(it))
JOB(watch, ceph_record_watch(it->client))
JOB_WITH(uint32_t, notify, ceph_record_notify(it->client, DATA, ARGUMENT(uint32_t), &it->bytes), BYTES)
JOB_WITH(struct iserd_ceph_notice, acknowledge,
	 ceph_record_acknowledge(it->client, ARGUMENT(struct iserd_ceph_notice), DATA))
/* clang-format on */
