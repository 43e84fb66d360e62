#include "support/queues_rig.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "store/file.h"

#define BLOCK 512
#define SIZE ((uint64_t)QUEUES_BLOCKS * BLOCK)

struct shared_lun shared_luns[2];

static struct {
	enum store_kind kind;
	void (*body)(struct host *host);
	struct host hosts[HOSTS];
	struct disk_target *targets[ARRAY_SIZE(shared_luns)];
	atomic_uint arrivals;
	struct task wakes[HOSTS];
	atomic_bool is_woken[HOSTS];
	/* Relaxed, so that the store orders nothing that the disk has not ordered. */
	_Atomic uint8_t contents[ARRAY_SIZE(shared_luns)][SIZE];
} own;

/* The gated store. */

struct gated_store {
	struct store store;
	struct shared_lun *lun;
};

static void transfer(struct shared_lun *lun, struct block_request *block)
{
	_Atomic uint8_t *stored = own.contents[lun - shared_luns] + block->offset;
	for (uint64_t i = 0; i < block->length; i++) {
		if (block->op == BLOCK_READ)
			block->data[i] = atomic_load_explicit(&stored[i], memory_order_relaxed);
		else
			atomic_store_explicit(&stored[i], block->data[i], memory_order_relaxed);
	}
}

static void continue_write(struct task *task)
{
	struct store_request *request = container_of(task, struct store_request, message);
	struct shared_lun *lun = container_of(request->store, struct gated_store, store)->lun;
	if (lun->holds_writes || ++request->moved < 3) {
		sched_yield();
		task_yield(request->store->reactor, task);
		return;
	}
	transfer(lun, &request->block);
	lun->unflushed_writes++;
	lun->writes_in_store--;
	store_complete(request, 0);
}

static void submit(struct store *store, struct store_request *request)
{
	struct shared_lun *lun = container_of(store, struct gated_store, store)->lun;
	if (request->block.op == BLOCK_WRITE) {
		lun->writes_in_store++;
		request->message = (struct task){.run = continue_write};
		task_yield(store->reactor, &request->message);
	} else if (request->block.op == BLOCK_FLUSH) {
		lun->unflushed_writes = 0;
		/* Like Linux, it reports a loss only once. */
		store_complete(request, atomic_exchange(&lun->flush_error, 0));
	} else {
		transfer(lun, &request->block);
		store_complete(request, 0);
	}
}

static void close_gated(struct store *store, struct task *closed)
{
	task_defer(store->reactor, closed);
	free(store);
}

static struct store *open_channel(struct store *first, struct reactor *reactor, uint32_t index);

static struct store *open_gated(struct shared_lun *lun, struct reactor *reactor)
{
	static const struct store_ops ops = {
		.submit = submit, .close = close_gated, .open_channel = open_channel};
	struct gated_store *gated = malloc(sizeof *gated);
	store_init(&gated->store, &ops, reactor, SIZE);
	gated->lun = lun;
	return &gated->store;
}

static struct store *open_channel(struct store *first, struct reactor *reactor, uint32_t index)
{
	(void)index;
	return open_gated(container_of(first, struct gated_store, store)->lun, reactor);
}

/* LUNs. */

static struct store *open_file(struct shared_lun *lun, struct reactor *reactor)
{
	/* Beside the build, since /tmp may be a tmpfs. */
	lun->fd = own.kind == ON_TMPFS ? memfd_create("store", 0) : open(".", O_TMPFILE | O_RDWR, 0600);
	assert_true(lun->fd >= 0 && ftruncate(lun->fd, SIZE) == 0);
	struct file_traits traits = {.size = SIZE,
				     .block_size = BLOCK,
				     .more_channels = HOSTS - 1,
				     .writable = true,
				     .in_memory = own.kind == ON_TMPFS,
				     .markable = true,
				     .thin = true};
	return file_store_open(reactor, lun->fd, -1, &traits);
}

static void report_saved(struct task *task)
{
	disk_lun_saved(container_of(task, struct shared_lun, save)->lun, true);
}

static void save(struct disk_lun_owner *owner, const struct disk_reservations *reservations)
{
	(void)reservations;
	task_yield(own.hosts[0].reactor, &container_of(owner, struct shared_lun, owner)->save);
}

static void closed(struct disk_lun_owner *owner, int flush_error)
{
	(void)flush_error;
	container_of(owner, struct shared_lun, owner)->is_closed = true;
}

static void ready(struct disk_lun_owner *owner, int error)
{
	assert_int_equal(error, 0);
	container_of(owner, struct shared_lun, owner)->is_ready = true;
}

static void open_lun(struct host *host, uint16_t target)
{
	struct shared_lun *lun = &shared_luns[target];
	struct iserd_lun_args args = rig_lun_args(target + 1);
	args.settings.size = SIZE;
	*lun = (struct shared_lun){.owner = {save, closed, ready}, .save.run = report_saved};
	struct store *store =
		own.kind == ON_GATED ? open_gated(lun, host->reactor) : open_file(lun, host->reactor);
	assert_int_equal(disk_lun_open(own.targets[target], &args, store, NULL, 0, &lun->owner, &lun->lun),
			 0);
	host_await(host, lun->is_ready);
}

void host_configure(struct host *host, const struct iserd_lun_settings *settings)
{
	shared_luns->is_ready = false;
	assert_int_equal(disk_lun_configure(shared_luns->lun, settings), 0);
	host_await(host, shared_luns->is_ready);
}

void host_close_lun(struct host *host, struct shared_lun *lun)
{
	if (!lun->is_closing)
		disk_lun_close(lun->lun);
	lun->is_closing = true;
	host_await(host, lun->is_closed);
}

/* Sessions and commands. */

static void done(struct disk_task *task)
{
	container_of(task, struct rig_command, task)->done = true;
}

void host_issue(struct host_command *issued, struct disk_nexus *nexus, uint16_t lun, struct cdb cdb)
{
	struct disk_task *task = &issued->command.task;
	issued->command =
		(struct rig_command){.task = {.offered = cdb.out_length, .attribute = cdb.attribute}};
	memcpy(task->cdb, cdb.bytes, sizeof task->cdb);
	put_be16(task->lun_field, lun);
	disk_task_start(nexus, task);
	assert_true(max32(task->length, cdb.out_length) <= sizeof issued->data);
	if (cdb.out_length)
		memcpy(issued->data, cdb.out, cdb.out_length);
	disk_task_execute(task, issued->data, cdb.out_length);
}

uint32_t host_outcome(struct host *host, const struct host_command *issued)
{
	host_await(host, issued->command.done);
	return rig_outcome(&issued->command);
}

uint32_t host_run(struct host *host, struct cdb cdb)
{
	struct host_command issued;
	host_issue(&issued, host->nexus, 1, cdb);
	return host_outcome(host, &issued);
}

struct cdb cdb_write_number(uint64_t lba, uint64_t number)
{
	static _Thread_local uint8_t block[BLOCK];
	put_be64(block, number);
	return with_data(cdb_range(SCSI_WRITE_16, 0, lba, 1), block, BLOCK);
}

uint64_t host_read_number(struct host *host, uint64_t lba)
{
	struct host_command issued;
	host_issue(&issued, host->nexus, 1, cdb_read(lba, 1));
	assert_int_equal(host_outcome(host, &issued), SCSI_GOOD);
	return get_be64(issued.data);
}

struct disk_nexus *host_login(struct host *host, uint32_t target, const char *name)
{
	/* Every task is executed as soon as it has started, so none is ever asked to abort. */
	static const struct disk_nexus_handler handler = {.done = done};
	struct disk_port port;
	disk_port_iscsi(&port, name, (uint8_t[6]){0});
	struct disk_nexus *nexus =
		disk_nexus_create(disk_target_queue(own.targets[target], host->index), &port,
				  &(struct disk_access){.all_luns = true}, &handler);
	/* It takes the unit attention of the power-on. */
	struct host_command issued;
	host_issue(&issued, nexus, (uint16_t)(target + 1), TEST_UNIT_READY);
	assert_int_equal(host_outcome(host, &issued), 0x062900);
	return nexus;
}

static void confirmed(struct disk_barrier *barrier)
{
	container_of(barrier, struct rig_barrier, barrier)->confirmed = true;
}

void host_drain(struct disk_nexus *nexus, struct rig_barrier *drain)
{
	*drain = (struct rig_barrier){.barrier.confirmed = confirmed};
	disk_nexus_drain(nexus, &drain->barrier);
}

void host_finish_logout(struct host *host, struct disk_nexus *nexus, const struct rig_barrier *drain)
{
	host_await(host, drain->confirmed);
	disk_nexus_destroy(nexus);
}

void host_logout(struct host *host, struct disk_nexus *nexus)
{
	struct rig_barrier drain;
	host_drain(nexus, &drain);
	host_finish_logout(host, nexus, &drain);
}

void host_manage(struct host *host, enum disk_function function, struct rig_barrier *barrier)
{
	*barrier = (struct rig_barrier){.barrier.confirmed = confirmed};
	disk_manage(host->nexus, function, (uint8_t[8]){0, 1}, NULL, &barrier->barrier);
}

/* Threads. */

static void on_wake(struct task *task)
{
	own.is_woken[task - own.wakes] = false;
}

void hosts_meet(struct host *host)
{
	uint32_t everyone = HOSTS * ++host->meetings;
	if (++own.arrivals == everyone)
		for (uint32_t i = 0; i < HOSTS; i++)
			if (!atomic_exchange(&own.is_woken[i], true))
				reactor_post(own.hosts[i].reactor, &own.wakes[i]);
	host_await(host, own.arrivals >= everyone);
}

static void *run_host(void *argument)
{
	struct host *host = argument;
	silence_log();
	for (uint16_t target = 0; !host->index && target < ARRAY_SIZE(shared_luns); target++)
		open_lun(host, target);
	hosts_meet(host);
	host->nexus = host_login(host, 0, (const char *[]){"a", "b", "c"}[host->index]);
	hosts_meet(host);
	own.body(host);
	hosts_meet(host);
	host_logout(host, host->nexus);
	for (size_t target = 0; !host->index && target < ARRAY_SIZE(shared_luns); target++)
		host_close_lun(host, &shared_luns[target]);
	hosts_meet(host);
	return NULL;
}

void run_on_every_queue(enum store_kind kind, void (*body)(struct host *host))
{
	/* cmocka cannot jump out of another thread. */
	setenv("CMOCKA_TEST_ABORT", "1", 1);
	memset(&own, 0, sizeof own);
	own.kind = kind;
	own.body = body;
	struct reactor *reactors[HOSTS];
	pthread_t threads[HOSTS];
	for (uint32_t i = 0; i < HOSTS; i++) {
		reactors[i] = reactor_create(false, 0);
		own.hosts[i] = (struct host){.index = i, .reactor = reactors[i]};
		own.wakes[i].run = on_wake;
	}
	for (size_t target = 0; target < ARRAY_SIZE(own.targets); target++)
		own.targets[target] = disk_target_create(reactors, HOSTS);
	for (uint32_t i = 0; i < HOSTS; i++)
		assert_int_equal(pthread_create(&threads[i], NULL, run_host, &own.hosts[i]), 0);
	for (uint32_t i = 0; i < HOSTS; i++)
		assert_int_equal(pthread_join(threads[i], NULL), 0);
	for (size_t target = 0; target < ARRAY_SIZE(own.targets); target++)
		disk_target_release(own.targets[target]);
	for (uint32_t i = 0; i < HOSTS; i++) {
		loop_settle(reactors[i]);
		reactor_destroy(reactors[i]);
	}
}
