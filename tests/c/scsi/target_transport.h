/* Target sessions whose transport the test plays. It has a window as iSCSI does. */
#pragma once

#include "scsi/target_session.h"
#include "support/disk_rig.h"

#define HEALTHY 1
#define LUNS_MAX 48
#define TAGS 8192
#define WAITS (-1)
#define DISCARDED (-2)
#define MANAGED(outcome) (0x100 + (outcome))
#define NACA 0x04
#define LARGEST (DISK_MAX_TRANSFER / 512)

static struct client {
	struct target_session session;
	struct reason close_reason;
	struct target_buffers buffers;
	uint32_t in_window;
	bool ended, answers_pings;
} clients[8], *client;

static struct rig_lun *luns[LUNS_MAX + 1];
static int outcomes[TAGS];
static uint32_t last_tag;
static uint8_t next_initiator;
static struct disk_access next_access;

static inline struct client *client_of(struct target_session *session)
{
	return container_of(session, struct client, session);
}

static inline void fetch_data(struct target_task *task)
{
	if (target_command_data_out(task))
		memset(task->buffer.data, (int)task->tag, 512);
	target_command_execute(task);
}

static inline bool send_data(struct target_task *task)
{
	task->offset = task->outgoing;
	return true;
}

static inline void answer(struct target_task *task, int outcome)
{
	outcomes[task->tag] = outcome;
	client_of(task->session)->in_window -= !task->set_aside;
}

static inline bool send_status(struct target_task *task)
{
	answer(task, task->disk.status);
	target_task_free(task);
	return true;
}

static inline void discard(struct target_task *task)
{
	answer(task, DISCARDED);
}

static inline void managed(struct target_task *task, enum target_outcome outcome)
{
	answer(task, MANAGED((int)outcome));
	target_task_free(task);
}

static inline void set_aside(struct target_task *task)
{
	client_of(task->session)->in_window--;
}

static inline void close_session(struct target_session *session, const char *reason)
{
	reason_set(&client_of(session)->close_reason, "%s", reason);
}

static inline void timed_out(struct target_session *session, uint32_t seconds, const char *reason)
{
	(void)seconds;
	close_session(session, reason);
}

static inline void ping(struct target_session *session, bool is_silent)
{
	if (is_silent && client_of(session)->answers_pings)
		target_session_heard(session);
}

static inline void ended(struct target_session *session)
{
	client_of(session)->ended = true;
}

static inline struct target_task *take(void)
{
	assert_true(client->in_window++ < TARGET_QUEUE_DEPTH && ++last_tag < TAGS);
	outcomes[last_tag] = WAITS;
	target_session_heard(&client->session);
	return target_task_take(&client->session, last_tag);
}

/* Returns the tag. */
static inline uint32_t send_command(uint16_t lun, struct cdb cdb)
{
	struct target_task *task = take();
	memcpy(task->disk.cdb, cdb.bytes, sizeof cdb.bytes);
	put_be64(task->disk.lun_field, (uint64_t)lun << 48);
	task->disk.attribute = cdb.attribute;
	task->disk.offered = task->room = DISK_MAX_TRANSFER;
	target_command_start(task);
	target_command_claim(task, task->disk.length);
	target_command_received(task);
	rig_settle();
	return last_tag;
}

static inline uint32_t manage(enum disk_function function, uint16_t lun, uint32_t tag)
{
	target_manage(take(), function, (uint8_t[8]){0, (uint8_t)lun}, tag);
	rig_settle();
	return last_tag;
}

#define expect_answer(lun, cdb, outcome) assert_int_equal(outcomes[send_command(lun, cdb)], outcome)

static inline struct cdb writes(uint32_t blocks)
{
	return cdb_range(SCSI_WRITE_16, 0, 0, blocks);
}

static inline void pass(uint32_t seconds)
{
	for (uint32_t step = 0; step < 4 * seconds; step++) {
		loop_advance(rig.reactor, SECOND / 4);
		rig_settle();
	}
}

static inline void fill_window(uint16_t lun, struct cdb cdb)
{
	for (uint32_t room = TARGET_QUEUE_DEPTH - client->in_window; room; room--)
		send_command(lun, cdb);
}

static inline uint32_t count(int outcome)
{
	uint32_t found = 0;
	for (uint32_t tag = 1; tag <= last_tag; tag++)
		found += outcomes[tag] == outcome;
	return found;
}

static inline void log_in(struct client *next)
{
	static const struct target_transport transport = {
		.task_size = sizeof(struct target_task),
		.fetch_data = fetch_data,
		.send_data = send_data,
		.send_status = send_status,
		.discard = discard,
		.managed = managed,
		.set_aside = set_aside,
		.ping = ping,
		.timed_out = timed_out,
		.close = close_session,
		.ended = ended,
	};
	client = next;
	*client = (struct client){.session = {.transport = &transport,
					      .reactor = rig.reactor,
					      .close_reason = &client->close_reason,
					      .first_buffers = &client->buffers,
					      .staging_size = 512}};
	assert_int_equal(target_buffers_init(&client->buffers, DISK_MAX_TRANSFER), 0);
	struct disk_port port;
	disk_port_srp(&port, (uint8_t[16]){next_initiator});
	assert_int_equal(
		target_session_init(&client->session, rig_next_queue(rig.target), &port, &next_access), 0);
}

static inline void log_in_again(void)
{
	target_session_closed(&client->session);
	log_in(client + 1);
	expect_answer(HEALTHY, TEST_UNIT_READY, SCSI_CHECK_CONDITION);
}

/* LUNs 1 to `last`. All but the first are stuck. */
static inline void serve(uint16_t last)
{
	rig_close(rig.lun);
	for (uint16_t id = 1; id <= last; id++) {
		struct iserd_lun_args args = rig_lun_args(id);
		args.settings.size = DISK_MAX_TRANSFER;
		luns[id] = rig_open(rig.target, args, NULL, NULL, 0);
		rig_stall(luns[id], id != HEALTHY);
	}
	log_in(clients);
	for (uint16_t id = 1; id <= last; id++)
		expect_answer(id, TEST_UNIT_READY, SCSI_CHECK_CONDITION);
}

static inline int start(void **state)
{
	memset(clients, 0, sizeof clients);
	memset(luns, 0, sizeof luns);
	last_tag = 0;
	next_initiator = 1;
	next_access = (struct disk_access){.all_luns = true};
	return rig_setup(state);
}

static inline void release_stores(void)
{
	for (size_t id = 1; id <= LUNS_MAX && luns[id]; id++)
		rig_stall(luns[id], false);
}

static inline int stop(void **state)
{
	release_stores();
	struct client *end = clients;
	for (; end < clients + ARRAY_SIZE(clients) && end->session.transport; end++)
		if (!end->session.closed)
			target_session_closed(&end->session);
	rig_settle();
	for (struct client *each = clients; each < end; each++) {
		assert_true(each->ended);
		target_buffers_destroy(&each->buffers);
	}
	return rig_teardown(state);
}

#define session_test(name) cmocka_unit_test_setup_teardown(name, start, stop)
