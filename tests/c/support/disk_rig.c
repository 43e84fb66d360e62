#include "support/disk_rig.h"

#include <stdlib.h>

#define MOST 64

struct rig rig = {.queues = 1};

struct login {
	struct disk_nexus *nexus;
	struct rig_barrier drain;
};

static struct {
	struct reactor *other_reactor;
	struct disk_target *other_target;
	struct rig_lun luns[MOST];
	struct login logins[ISERD_REGISTRATIONS_MAX];
	struct rig_barrier barriers[MOST];
	size_t lun_count, login_count, barrier_count;
	uint32_t last_queue;
	struct list commands;
} own;

static bool save_one(void)
{
	for (struct rig_lun *lun = own.luns; lun < own.luns + own.lun_count; lun++) {
		if (lun->unsaved && !lun->saves_slowly && !lun->closing) {
			lun->unsaved = NULL;
			disk_lun_saved(lun->lun, true);
			return true;
		}
	}
	return false;
}

void rig_settle(void)
{
	while (save_one() || reactor_turn(rig.reactor, 0) ||
	       (own.other_reactor && reactor_turn(own.other_reactor, 0)))
		;
}

static void save(struct disk_lun_owner *owner, const struct disk_reservations *reservations)
{
	container_of(owner, struct rig_lun, owner)->unsaved = reservations;
}

static void closed(struct disk_lun_owner *owner, int flush_error)
{
	struct rig_lun *lun = container_of(owner, struct rig_lun, owner);
	lun->closed = true;
	lun->flush_error = flush_error;
}

static void claimed(struct disk_lun_owner *owner)
{
	container_of(owner, struct rig_lun, owner)->claims++;
}

struct iserd_lun_args rig_lun_args(uint16_t id)
{
	return (struct iserd_lun_args){.settings = {.size = (uint64_t)RIG_BLOCKS * 512, .write_cache = true},
				       .block_size = 512,
				       .unmap_granularity = 4096,
				       .id = id,
				       .writable = true,
				       .saves_reservations = true,
				       .port_group = 1,
				       .naa = {0x30, [7] = (uint8_t)id},
				       .serial = "serial"};
}

struct rig_lun *rig_open(struct disk_target *target, struct iserd_lun_args args, struct store *store,
			 const void *saved, size_t saved_size)
{
	static struct task ignored = {.run = task_cancel};
	assert_true(own.lun_count < MOST);
	struct rig_lun *lun = &own.luns[own.lun_count];
	if (!store)
		store = sim_store_open(target == rig.target ? rig.reactor : own.other_reactor,
				       args.settings.size);
	*lun = (struct rig_lun){
		.owner = {.save = save, .closed = closed, .claimed = claimed}, .store = store, .args = args};
	if (disk_lun_open(target, &args, store, saved, saved_size, &lun->owner, &lun->lun)) {
		store_close(store, &ignored);
		rig_settle();
		return NULL;
	}
	own.lun_count++;
	rig_settle();
	return lun;
}

struct rig_lun *rig_add_lun(uint16_t id)
{
	return rig_open(rig.target, rig_lun_args(id), NULL, NULL, 0);
}

int rig_configure(const struct rig_lun *lun, const struct iserd_lun_settings *settings)
{
	int error = disk_lun_configure(lun->lun, settings);
	rig_settle();
	return error;
}

void rig_close(struct rig_lun *lun)
{
	lun->closing = true;
	disk_lun_close(lun->lun);
	rig_settle();
}

void rig_stall(const struct rig_lun *lun, bool stalled)
{
	sim_store_behave(lun->store, &(struct sim_behaviour){.stalled = stalled});
	rig_settle();
}

static struct disk_target *create_target(struct reactor *reactor)
{
	struct reactor *reactors[ISERD_MAX_QUEUES];
	for (uint32_t i = 0; i < rig.queues; i++)
		reactors[i] = reactor;
	return disk_target_create(reactors, rig.queues);
}

struct disk_queue *rig_next_queue(struct disk_target *target)
{
	return disk_target_queue(target, ++own.last_queue % rig.queues);
}

struct disk_target *rig_other_target(void)
{
	own.other_reactor = reactor_create(true, 0);
	own.other_target = create_target(own.other_reactor);
	return own.other_target;
}

static void done(struct disk_task *task)
{
	struct rig_command *command = container_of(task, struct rig_command, task);
	assert_false(command->done);
	assert_true(task->transferred <= task->length && task->sense_length <= DISK_SENSE_MAX);
	command->done = true;
}

static void on_abort(struct disk_task *task)
{
	container_of(task, struct rig_command, task)->abort_requested = true;
}

struct disk_nexus *rig_login(struct disk_target *target, const char *name, uint8_t isid,
			     const struct disk_access *access)
{
	static const struct disk_nexus_handler handler = {done, on_abort};
	static const struct disk_access everything = {.all_luns = true};
	struct disk_port port;
	disk_port_iscsi(&port, name, (uint8_t[6]){[5] = isid});
	assert_true(own.login_count < ARRAY_SIZE(own.logins));
	struct login *login = &own.logins[own.login_count++];
	*login = (struct login){.nexus = disk_nexus_create(rig_next_queue(target), &port,
							   access ? access : &everything, &handler)};
	return login->nexus;
}

static void confirmed(struct disk_barrier *barrier)
{
	container_of(barrier, struct rig_barrier, barrier)->confirmed = true;
}

static struct login *login_of(const struct disk_nexus *nexus)
{
	struct login *login = own.logins;
	while (login->nexus != nexus)
		login++;
	return login;
}

const struct rig_barrier *rig_drain(struct disk_nexus *nexus)
{
	struct rig_barrier *drain = &login_of(nexus)->drain;
	if (!drain->barrier.confirmed) {
		drain->barrier.confirmed = confirmed;
		disk_nexus_drain(nexus, &drain->barrier);
		assert_false(drain->confirmed);
	}
	rig_settle();
	return drain;
}

void rig_logout(struct disk_nexus *nexus)
{
	assert_true(rig_drain(nexus)->confirmed);
	struct login *login = login_of(nexus);
	login->nexus = NULL;
	own.login_count -= login == &own.logins[own.login_count - 1];
	disk_nexus_destroy(nexus);
}

static void put_lun(uint8_t field[8], uint16_t lun)
{
	put_be64(field, (uint64_t)lun << 48);
}

const struct rig_barrier *rig_manage(struct disk_nexus *nexus, enum disk_function function, uint16_t lun,
				     struct rig_command *command)
{
	struct rig_barrier *barrier = &own.barriers[own.barrier_count++ % MOST];
	*barrier = (struct rig_barrier){.barrier.confirmed = confirmed};
	uint8_t field[8];
	put_lun(field, lun);
	disk_manage(nexus, function, field, command ? &command->task : NULL, &barrier->barrier);
	assert_false(barrier->confirmed);
	rig_settle();
	return barrier;
}

struct cdb cdb_range(uint8_t opcode, uint8_t options, uint64_t lba, uint32_t blocks)
{
	struct cdb cdb = CDB(opcode, options);
	if (opcode < 0x20) {
		put_be24(cdb.bytes + 1, (uint32_t)lba);
		cdb.bytes[4] = (uint8_t)blocks;
	} else if (opcode >> 5 == 4) {
		put_be64(cdb.bytes + 2, lba);
		put_be32(cdb.bytes + 10, blocks);
	} else {
		put_be32(cdb.bytes + 2, (uint32_t)lba);
		if (opcode < 0x80)
			put_be16(cdb.bytes + 7, (uint16_t)blocks);
		else
			put_be32(cdb.bytes + 6, blocks);
	}
	return cdb;
}

struct cdb with_data(struct cdb cdb, const void *out, size_t length)
{
	cdb.out = out;
	cdb.out_length = (uint32_t)length;
	return cdb;
}

struct cdb with_fill(struct cdb cdb, uint8_t byte, size_t length)
{
	static uint8_t filled[DISK_MAX_TRANSFER];
	return with_data(cdb, memset(filled, byte, length), length);
}

struct cdb cdb_write(uint64_t lba, uint32_t blocks, uint8_t byte)
{
	return with_fill(cdb_range(SCSI_WRITE_16, 0, lba, blocks), byte, (size_t)blocks * 512);
}

struct cdb cdb_read(uint64_t lba, uint32_t blocks)
{
	return cdb_range(SCSI_READ_16, 0, lba, blocks);
}

struct cdb cdb_reserve(uint8_t action, uint8_t type, uint64_t key, uint64_t action_key, uint8_t flags)
{
	static _Thread_local uint8_t list[24];
	put_be64(list, key);
	put_be64(list + 8, action_key);
	list[20] = flags;
	return with_data(CDB(0x5f, action, type, [8] = sizeof list), list, sizeof list);
}

struct cdb cdb_copy(struct place from, struct place to, uint16_t blocks)
{
	static uint8_t list[16 + 2 * 32 + 28] = {9, [3] = 64, [11] = 28, [80] = 0x02, [83] = 24, [87] = 1};
	const struct place ends[] = {from, to};
	for (size_t i = 0; i < 2; i++) {
		uint8_t device[32] = {0xe4, [4] = 1, 3, 0, 8, 0x30, [15] = ends[i].lun};
		put_be24(device + 29, ends[i].block_size);
		memcpy(list + 16 + 32 * i, device, sizeof device);
		put_be64(list + 92 + 8 * i, ends[i].lba);
	}
	put_be16(list + 90, blocks);
	return with_data(CDB(0x83, [13] = sizeof list), list, sizeof list);
}

struct rig_command *rig_start(struct disk_nexus *nexus, uint16_t lun, struct cdb cdb)
{
	struct rig_command *command = calloc(1, sizeof *command);
	struct disk_task *task = &command->task;
	memset(task, 0xa5, sizeof *task);
	memcpy(task->cdb, cdb.bytes, sizeof task->cdb);
	put_lun(task->lun_field, lun);
	task->offered = cdb.out_length;
	task->attribute = cdb.attribute;
	disk_task_start(nexus, task);
	assert_true(task->length <= DISK_MAX_TRANSFER && !task->length == (task->direction == SCSI_NO_DATA));
	if (task->length)
		command->data = memset(malloc(task->length), 0xee, task->length);
	if (task->direction == SCSI_DATA_OUT && cdb.out_length)
		memcpy(command->data, cdb.out, min32(task->length, cdb.out_length));
	list_append(&own.commands, &command->node);
	rig.last = command;
	return command;
}

void rig_execute(struct rig_command *command)
{
	struct disk_task *task = &command->task;
	disk_task_execute(task, command->data, min32(task->length, task->offered));
	rig_settle();
}

struct rig_command *rig_issue(struct disk_nexus *nexus, uint16_t lun, struct cdb cdb)
{
	struct rig_command *command = rig_start(nexus, lun, cdb);
	rig_execute(command);
	return command;
}

uint32_t rig_outcome(const struct rig_command *command)
{
	const struct disk_task *task = &command->task;
	if (!command->done)
		return OUTCOME_PENDING;
	if (task->aborted)
		return OUTCOME_SILENCE;
	if (task->status != SCSI_CHECK_CONDITION)
		return task->status;
	assert_int_equal(task->sense_length, 8 + task->sense[7]);
	return task->sense[0] == 0x72 ? get_be24(task->sense + 1)
				      : (uint32_t)task->sense[2] << 16 | get_be16(task->sense + 12);
}

uint32_t rig_run(struct disk_nexus *nexus, uint16_t lun, struct cdb cdb)
{
	return rig_outcome(rig_issue(nexus, lun, cdb));
}

void rig_clear_attentions(struct disk_nexus *nexus, uint16_t lun)
{
	while (rig_run(nexus, lun, TEST_UNIT_READY) >> 16 == SCSI_UNIT_ATTENTION)
		;
}

int rig_content(struct disk_nexus *nexus, uint16_t lun, uint64_t lba, uint32_t blocks)
{
	expect_on(nexus, lun, cdb_read(lba, blocks), SCSI_GOOD);
	const uint8_t *data = rig.last->data;
	return memcmp(data, data + 1, rig.last->task.transferred - 1) == 0 ? data[0] : -1;
}

int rig_setup(void **state)
{
	(void)state;
	silence_log();
	memset(&own, 0, sizeof own);
	list_init(&own.commands);
	rig.reactor = reactor_create(true, 0);
	rig.target = create_target(rig.reactor);
	rig.lun = rig_add_lun(1);
	rig.a = rig_login(rig.target, "iqn.2026-01.test:a", 1, NULL);
	rig.b = rig_login(rig.target, "iqn.2026-01.test:b", 1, NULL);
	rig_clear_attentions(rig.a, 1);
	rig_clear_attentions(rig.b, 1);
	return 0;
}

int rig_teardown(void **state)
{
	(void)state;
	for (struct rig_lun *lun = own.luns; lun < own.luns + own.lun_count; lun++) {
		if (!lun->closing)
			rig_close(lun);
		assert_true(lun->closed);
	}
	for (size_t i = 0; i < own.login_count; i++)
		if (own.logins[i].nexus)
			rig_logout(own.logins[i].nexus);
	for (struct rig_command *command; (command = list_pop(&own.commands, struct rig_command, node));) {
		free(command->data);
		free(command);
	}
	disk_target_release(rig.target);
	reactor_destroy(rig.reactor);
	if (own.other_target) {
		disk_target_release(own.other_target);
		reactor_destroy(own.other_reactor);
	}
	return 0;
}
