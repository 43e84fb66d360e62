/* What the target session promises to every transport, with the test as the transport. */
#include "scsi/target_session.h"
#include "support/disk_rig.h"

static struct bench {
	struct target_session session;
	struct reason close_reason;
	struct target_buffers buffers;
	/* A letter for each operation that the session has called, and the task's tag as a digit. */
	char calls[64];
	bool ended;
} bench;

static void note(char operation, const struct target_task *task)
{
	size_t length = strlen(bench.calls);
	assert_true(length + 2 < sizeof bench.calls);
	bench.calls[length] = operation;
	bench.calls[length + 1] = (char)('0' + task->tag);
}

static void expect_calls(const char *calls)
{
	rig_settle();
	assert_string_equal(bench.calls, calls);
	memset(bench.calls, 0, sizeof bench.calls);
}

/* A write stays in TARGET_FETCHING until `finish_read`. */
static void fetch_data(struct target_task *task)
{
	note('f', task);
	if (target_command_data_out(task)) {
		task->state = TARGET_FETCHING;
		task->reads++;
	} else {
		target_command_execute(task);
	}
}

static void finish_read(struct target_task *task)
{
	memset(task->buffer.data, 0x5a, task->buffer_size);
	if (target_command_read_done(task))
		target_command_execute(task);
}

static bool send_data(struct target_task *task)
{
	note('d', task);
	task->offset = task->outgoing;
	return true;
}

/* No response is ever reported as sent, so each keeps its task and buffer until the close. */
static bool send_status(struct target_task *task)
{
	note(task->disk.status == SCSI_TASK_ABORTED ? 'a' : 's', task);
	return true;
}

static void discard(struct target_task *task)
{
	note('x', task);
}

static bool send_confirmation(struct target_task *task)
{
	note('c', task);
	task->state = TARGET_RESPONDING;
	return true;
}

static void managed(struct target_task *task, enum target_outcome outcome)
{
	assert_int_equal(outcome, TARGET_COMPLETE);
	target_confirm(task, send_confirmation);
}

static void ended(struct target_session *session)
{
	(void)session;
	bench.ended = true;
}

static struct target_task *send_command(uint64_t tag, struct cdb cdb, enum disk_attribute attribute)
{
	struct target_task *task = target_task_take(&bench.session, tag);
	memcpy(task->disk.cdb, cdb.bytes, sizeof cdb.bytes);
	task->disk.lun_field[1] = 1;
	task->disk.attribute = attribute;
	task->disk.offered = cdb.out_length;
	task->room = DISK_MAX_TRANSFER;
	target_command_start(task);
	target_command_claim(task, task->disk.length);
	target_command_received(task);
	return task;
}

static void manage(uint64_t tag, enum disk_function function, uint64_t referenced)
{
	target_manage(target_task_take(&bench.session, tag), function, (uint8_t[8]){0, 1}, referenced);
}

static int start(void **state)
{
	static const struct target_transport transport = {
		.task_size = sizeof(struct target_task),
		.fetch_data = fetch_data,
		.send_data = send_data,
		.send_status = send_status,
		.discard = discard,
		.managed = managed,
		.ended = ended,
	};
	rig_setup(state);
	bench = (struct bench){.session = {.transport = &transport,
					   .reactor = rig.reactor,
					   .close_reason = &bench.close_reason,
					   .first_buffers = &bench.buffers,
					   .staging_size = 512}};
	assert_int_equal(target_buffers_init(&bench.buffers, DISK_MAX_TRANSFER), 0);
	struct disk_port port;
	disk_port_srp(&port, (uint8_t[16]){1});
	const struct disk_access access = {.all_luns = true};
	assert_int_equal(target_session_init(&bench.session, rig_next_queue(rig.target), &port, &access), 0);
	send_command(0, TEST_UNIT_READY, DISK_SIMPLE); /* takes the unit attention */
	expect_calls("f0s0");
	return 0;
}

/* Whatever state its tasks are in, a closed session ends and returns every buffer. */
static int stop(void **state)
{
	if (!bench.session.closed)
		target_session_closed(&bench.session);
	rig_stall(rig.lun, false);
	rig_settle();
	assert_true(bench.ended);
	assert_true(pool_claim(&bench.buffers.pool, &(struct buffer){0}, DISK_MAX_TRANSFER));
	target_buffers_destroy(&bench.buffers);
	return rig_teardown(state);
}

RIG_TEST(an_ordered_command_is_not_overtaken_while_it_fetches_its_data)
{
	struct target_task *write = send_command(1, cdb_write(0, 1, 0), DISK_ORDERED);
	struct target_task *read = send_command(2, cdb_read(0, 1), DISK_SIMPLE);
	send_command(3, TEST_UNIT_READY, DISK_HEAD_OF_QUEUE);
	expect_calls("f1f3s3");
	assert_int_equal(read->state, TARGET_HELD);
	finish_read(write);
	rig_settle();
	assert_int_equal(read->state, TARGET_RESPONDING);
	assert_int_equal(read->buffer.data[0], 0x5a);
}

RIG_TEST(reads_are_held_while_too_much_data_is_unsent)
{
	struct target_task *first = send_command(1, cdb_read(0, 1024), DISK_SIMPLE);
	expect_calls("f1d1s1");
	send_command(2, cdb_read(0, 1), DISK_SIMPLE);
	expect_calls("");
	target_task_free(first);
	expect_calls("f2d2s2");
}

RIG_TEST(an_abort_is_confirmed_only_after_the_command_s_rdma_reads)
{
	bench.session.reports_aborts = true;
	struct target_task *write = send_command(1, cdb_write(0, 1, 0), DISK_SIMPLE);
	manage(2, DISK_ABORT_TASK, 1);
	expect_calls("f1");
	finish_read(write);
	expect_calls("x1c2");
	expect_content(0, 1, 0);
}

RIG_TEST(a_reported_abort_precedes_the_confirmation)
{
	bench.session.reports_aborts = bench.session.queues_status = true;
	struct target_task *write = send_command(1, cdb_write(0, 1, 0), DISK_SIMPLE);
	manage(2, DISK_ABORT_TASK_SET, 0);
	expect_calls("f1");
	finish_read(write);
	expect_calls("a1c2");
}

RIG_TEST(a_logout_is_confirmed_only_when_no_write_can_land)
{
	rig_stall(rig.lun, true);
	finish_read(send_command(1, cdb_write(0, 1, 0), DISK_SIMPLE));
	target_log_out(target_task_take(&bench.session, 2));
	expect_calls("f1");
	rig_stall(rig.lun, false);
	expect_calls("x1c2");
	assert_false(bench.ended);
}

RIG_TEST(a_close_during_an_abort_and_a_logout_waits_for_the_store)
{
	rig_stall(rig.lun, true);
	finish_read(send_command(1, cdb_write(0, 1, 0), DISK_SIMPLE));
	send_command(2, cdb_write(1, 1, 0), DISK_SIMPLE);
	manage(3, DISK_ABORT_TASK, 1);
	target_log_out(target_task_take(&bench.session, 4));
	target_session_closed(&bench.session);
	expect_calls("f1f2x2");
	assert_false(bench.ended);
	rig_stall(rig.lun, false);
	expect_calls("x1");
	assert_true(bench.ended);
}

#define session_test(name) cmocka_unit_test_setup_teardown(name, start, stop)

int main(void)
{
	const struct CMUnitTest tests[] = {
		session_test(an_ordered_command_is_not_overtaken_while_it_fetches_its_data),
		session_test(reads_are_held_while_too_much_data_is_unsent),
		session_test(an_abort_is_confirmed_only_after_the_command_s_rdma_reads),
		session_test(a_reported_abort_precedes_the_confirmation),
		session_test(a_logout_is_confirmed_only_when_no_write_can_land),
		session_test(a_close_during_an_abort_and_a_logout_waits_for_the_store),
	};
	return rig_run_tests(tests);
}
