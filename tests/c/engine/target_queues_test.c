/* A target's guarantees between queues on real threads. `make test-tsan` runs it too. */
#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/queues_rig.h"

#define MISCOMPARE 0x0e1d00
#define WRITE_ERROR 0x030c00
#define READ_ERROR 0x031100
#define NO_SUCH_LUN 0x052500
#define DEVICE_RESET 0x062903
#define MODE_CHANGED 0x062a01
#define PREEMPTED 0x062a05
#define CAPACITY_CHANGED 0x062a09
#define SOFTWARE_PROTECTED 0x072702
#define FLUSH CDB(SCSI_SYNCHRONIZE_CACHE_10)
#define SIZE ((uint64_t)QUEUES_BLOCKS * 512)

static struct shared_lun *const lun = shared_luns;

static unsigned rounds(unsigned brief)
{
	return getenv("ISERD_SOAK") ? 50 * brief : brief;
}

/* Gives the other reactors time to do what they must not. */
static void linger(struct host *host)
{
	uint64_t end = monotonic_now() + 20 * MILLISECOND;
	host_await(host, monotonic_now() > end);
}

static void increment(struct host *host, uint64_t lba)
{
	uint8_t blocks[2][512] = {0};
	for (uint32_t outcome = MISCOMPARE; outcome != SCSI_GOOD;) {
		assert_int_equal(outcome, MISCOMPARE);
		uint64_t seen = host_read_number(host, lba);
		put_be64(blocks[0], seen);
		put_be64(blocks[1], seen + 1);
		outcome = host_run(host, with_data(cdb_range(0x89, 0, lba, 1), blocks, sizeof blocks));
	}
}

static void compare_and_write_loses_no_increment(struct host *host)
{
	unsigned count = rounds(200);
	for (unsigned n = 1; n <= count; n++) {
		increment(host, 0);
		assert_int_equal(host_run(host, cdb_write_number(8 + host->index, n)), SCSI_GOOD);
	}
	hosts_meet(host);
	assert_int_equal(host_read_number(host, 0), HOSTS * count);
	assert_int_equal(host_read_number(host, 8 + (host->index + 1) % HOSTS), count);
	hosts_meet(host);
	if (host->index)
		return;
	struct iserd_lun_stats stats;
	disk_lun_stats(lun->lun, &stats);
	assert_int_equal(stats.io.kinds[ISERD_IO_WRITE].operations, HOSTS * count);
	assert_int_equal(stats.io.in_flight, 0);
}

/* An increment that straddled the plain write would bring back a number from before it. */
static void compare_and_write_excludes_a_plain_write(struct host *host)
{
	const uint64_t step = 1ULL << 32;
	for (uint64_t n = 1; n <= rounds(200); n++) {
		if (host->index != 1) {
			increment(host, 0);
			continue;
		}
		assert_int_equal(host_run(host, cdb_write_number(0, n * step)), SCSI_GOOD);
		for (int look = 0; look < 4; look++)
			assert_int_equal(host_read_number(host, 0) / step, n);
	}
}

/* A lock that clusters keep on a disk relies on this, as sanlock's does. */
static void plain_commands_on_one_block_leave_and_see_no_mixture(struct host *host)
{
	uint8_t blocks[4096];
	struct host_command read;
	for (unsigned n = 0; n < rounds(30000); n++) {
		memset(blocks, (uint8_t)(n * HOSTS + host->index), sizeof blocks);
		assert_int_equal(
			host_run(host, with_data(cdb_range(SCSI_WRITE_16, 0, 0, 8), blocks, sizeof blocks)),
			SCSI_GOOD);
		host_issue(&read, host->nexus, 1, cdb_read(0, 8));
		assert_int_equal(host_outcome(host, &read), SCSI_GOOD);
		for (const uint8_t *block = read.data; block < read.data + sizeof blocks; block += 512)
			assert_int_equal(memcmp(block, block + 1, 511), 0);
	}
}

/* Host 1 leaves a write in the store. */
static void start_held_write(struct host *host, struct host_command *write)
{
	if (host->index == 1) {
		lun->holds_writes = true;
		host_issue(write, host->nexus, 1, cdb_write_number(5, 1));
	}
	hosts_meet(host);
}

/* Host 2 has begun something that must wait for that write. */
static void release_write_after(struct host *host, const bool *has_ended)
{
	linger(host);
	assert_false(*has_ended);
	lun->holds_writes = false;
	host_await(host, *has_ended);
	assert_int_equal(lun->writes_in_store, 0);
}

static void an_ordered_task_waits_for_every_queue(struct host *host)
{
	struct host_command issued;
	start_held_write(host, &issued);
	if (host->index == 2) {
		struct cdb read = cdb_read(5, 1);
		read.attribute = DISK_ORDERED;
		host_issue(&issued, host->nexus, 1, read);
	}
	hosts_meet(host);
	if (host->index == 0)
		assert_int_equal(host_read_number(host, 5), 1); /* it is behind the ordered one */
	else if (host->index == 2)
		release_write_after(host, &issued.command.done);
	if (host->index)
		assert_int_equal(host_outcome(host, &issued), SCSI_GOOD);
}

static void a_reset_waits_for_every_queue_and_tells_them(struct host *host)
{
	struct host_command write;
	start_held_write(host, &write);
	if (host->index == 1) {
		assert_int_equal(host_outcome(host, &write), SCSI_TASK_ABORTED);
	} else if (host->index == 2) {
		struct rig_barrier reset;
		host_manage(host, DISK_LUN_RESET, &reset);
		release_write_after(host, &reset.confirmed);
	}
	hosts_meet(host);
	assert_int_equal(host_run(host, TEST_UNIT_READY), DEVICE_RESET);
}

static void no_write_of_a_lost_session_lands_after_its_successors(struct host *host)
{
	for (uint64_t round = 0; round < rounds(100); round++) {
		bool is_lost = host->index == round % HOSTS, succeeds = host->index == (round + 1) % HOSTS;
		struct disk_nexus *nexus = is_lost ? host_login(host, 0, "fenced") : NULL;
		struct host_command write;
		struct rig_barrier drain;
		if (is_lost) {
			lun->holds_writes = round < HOSTS;
			host_issue(&write, nexus, 1, cdb_write_number(5, 2 * round));
			host_drain(nexus, &drain);
		}
		hosts_meet(host);
		if (is_lost) {
			host_finish_logout(host, nexus, &drain);
		} else if (succeeds && round < HOSTS) {
			host_issue(&write, host->nexus, 1, TEST_UNIT_READY);
			release_write_after(host, &write.command.done);
		}
		if (succeeds)
			assert_int_equal(host_run(host, cdb_write_number(5, 2 * round + 1)), SCSI_GOOD);
		hosts_meet(host);
		assert_int_equal(host_read_number(host, 5), 2 * round + 1);
		hosts_meet(host);
	}
}

static void no_write_lands_after_preempt_and_abort(struct host *host)
{
	enum {
		REGISTER = 6,
		RESERVE = 1,
		CLEAR = 3,
		PREEMPT_AND_ABORT = 5,
		REGISTRANTS_ONLY = 5
	};
	for (unsigned round = 0; round < rounds(60); round++) {
		bool survives = host->index == round % HOSTS;
		assert_int_equal(host_run(host, cdb_reserve(REGISTER, 0, 0, survives ? 1 : 2, 0)), SCSI_GOOD);
		if (survives)
			assert_int_equal(host_run(host, cdb_reserve(RESERVE, REGISTRANTS_ONLY, 1, 0, 0)),
					 SCSI_GOOD);
		hosts_meet(host);
		unsigned landed = 0;
		if (survives) {
			assert_int_equal(
				host_run(host, cdb_reserve(PREEMPT_AND_ABORT, REGISTRANTS_ONLY, 1, 2, 0)),
				SCSI_GOOD);
			assert_int_equal(lun->writes_in_store, 0);
			landed = lun->unflushed_writes;
		}
		for (uint32_t outcome = SCSI_GOOD; !survives && outcome != SCSI_RESERVATION_CONFLICT;) {
			assert_true(outcome == SCSI_GOOD || outcome == SCSI_TASK_ABORTED ||
				    outcome == PREEMPTED);
			outcome = host_run(host, cdb_write_number(host->index, round));
		}
		hosts_meet(host);
		if (survives) {
			assert_int_equal(lun->unflushed_writes, landed);
			assert_int_equal(host_run(host, cdb_reserve(CLEAR, 0, 1, 0, 0)), SCSI_GOOD);
		}
		hosts_meet(host);
	}
}

static void reserve_admits_one_host_at_a_time(struct host *host)
{
	static atomic_uint holders;
	for (unsigned won = 0; won < rounds(100);) {
		uint32_t outcome = host_run(host, CDB(0x16));
		if (outcome == SCSI_RESERVATION_CONFLICT) {
			loop_settle(host->reactor);
			sched_yield();
			continue;
		}
		assert_int_equal(outcome, SCSI_GOOD);
		assert_int_equal(++holders, 1);
		assert_int_equal(host_run(host, cdb_write_number(0, ++won)), SCSI_GOOD);
		holders--;
		assert_int_equal(host_run(host, CDB(0x17)), SCSI_GOOD);
	}
}

static void write_protection_stops_every_queue(struct host *host)
{
	static const uint8_t list[] = {0, 0, 0, 0, 0x0a, 10, 0x02, 0x10, 0x08, 0x40, 0, 0, 0xff, 0xff, 0, 0};
	if (host->index == 2) {
		host_await(host, lun->unflushed_writes > 20);
		assert_int_equal(
			host_run(host, with_data(CDB(0x15, 0x10, 0, 0, sizeof list), list, sizeof list)),
			SCSI_GOOD);
		assert_int_equal(lun->writes_in_store, 0);
	} else {
		uint32_t outcome;
		while ((outcome = host_run(host, cdb_write_number(host->index, 1))) == SCSI_GOOD)
			;
		assert_int_equal(outcome, MODE_CHANGED);
	}
	assert_int_equal(host_run(host, cdb_write_number(0, 1)), SOFTWARE_PROTECTED);
}

static void a_flush_covers_every_queue_and_a_failure_stays_for_all(struct host *host)
{
	for (uint32_t flusher = 0; flusher < HOSTS; flusher++) {
		assert_int_equal(host_run(host, cdb_write_number(host->index, 1)), SCSI_GOOD);
		hosts_meet(host);
		if (host->index == flusher) {
			assert_int_equal(host_run(host, FLUSH), SCSI_GOOD);
			assert_int_equal(lun->unflushed_writes, 0);
		}
		hosts_meet(host);
	}
	if (host->index == 1)
		lun->flush_error = EIO;
	hosts_meet(host);
	for (int n = 0; n < 10; n++) {
		struct cdb forced = cdb_write_number(host->index, 2);
		forced.bytes[1] = 0x08;
		assert_int_equal(host_run(host, n % 2 ? forced : FLUSH), WRITE_ERROR);
	}
	hosts_meet(host);
	if (host->index)
		return;
	struct iserd_lun_stats stats;
	disk_lun_stats(lun->lun, &stats);
	assert_int_equal(stats.flush_error, EIO);
	assert_int_equal(stats.problems[ISERD_LUN_WRITE_ERROR].count, 10 * HOSTS);
}

static void a_copy_finds_its_initiators_nexus_on_any_queue(struct host *host)
{
	/* Host 1 copies. Its session with the second target is on host 2's queue. */
	struct disk_nexus *far = host->index == 2 ? host_login(host, 1, "b") : NULL;
	hosts_meet(host);
	for (uint64_t n = 1; n <= rounds(30); n++) {
		if (host->index != 1) {
			increment(host, 0);
			continue;
		}
		assert_int_equal(host_run(host, cdb_write_number(16, n)), SCSI_GOOD);
		assert_int_equal(host_run(host, cdb_copy(AT(1, 16), AT(2, 3), 1)), SCSI_GOOD);
		assert_int_equal(host_run(host, cdb_copy(AT(2, 3), AT(1, 17), 1)), SCSI_GOOD);
		assert_int_equal(host_read_number(host, 17), n);
	}
	hosts_meet(host);
	/* The second LUN goes while copies to it are under way. */
	uint32_t outcome;
	if (host->index == 0) {
		linger(host);
		host_close_lun(host, &shared_luns[1]);
	} else if (host->index == 1) {
		while ((outcome = host_run(host, cdb_copy(AT(1, 16), AT(2, 3), 64))) == SCSI_GOOD)
			;
		assert_int_equal(outcome >> 16, SCSI_COPY_ABORTED);
	}
	hosts_meet(host);
	if (far)
		host_logout(host, far);
}

/* Writes until the outcome is not GOOD. It turns the reactor, since a store in memory never makes it wait. */
static uint32_t write_until_refused(struct host *host, uint64_t lba, uint64_t number)
{
	uint32_t outcome;
	while ((outcome = host_run(host, cdb_write_number(lba, number))) == SCSI_GOOD)
		reactor_turn(host->reactor, 0);
	return outcome;
}

static void a_lun_grows_and_goes_under_writes(struct host *host)
{
	for (uint64_t times = 2; times < 10; times++) {
		/* In the last page, where each channel has just put its marker. */
		uint64_t last = times * QUEUES_BLOCKS - 1;
		if (host->index == 0) {
			assert_int_equal(ftruncate(lun->fd, (off_t)(times * SIZE)), 0);
			host_configure(host, &(struct iserd_lun_settings){.size = times * SIZE,
									  .write_cache = true});
		}
		assert_int_equal(write_until_refused(host, host->index, 1), CAPACITY_CHANGED);
		assert_int_equal(host_run(host, cdb_write_number(last - host->index, times)), SCSI_GOOD);
		hosts_meet(host);
		for (uint64_t writer = 0; writer < HOSTS; writer++)
			assert_int_equal(host_read_number(host, last - writer), times);
		hosts_meet(host);
	}
	if (host->index == 0)
		host_close_lun(host, lun);
	assert_int_equal(write_until_refused(host, host->index, 1), NO_SUCH_LUN);
}

static void a_loss_that_one_queue_finds_holds_for_all(struct host *host)
{
	const uint64_t lost = QUEUES_BLOCKS / 2;
	assert_int_equal(host_run(host, cdb_write_number(host->index, 7)), SCSI_GOOD);
	if (host->index == 2)
		assert_int_equal(host_run(host, cdb_write_number(lost, 7)), SCSI_GOOD);
	hosts_meet(host);
	if (host->index == 1) {
		assert_int_equal(ftruncate(lun->fd, SIZE / 2), 0);
		assert_int_equal(host_run(host, cdb_read(lost, 1)), READ_ERROR);
		assert_int_equal(ftruncate(lun->fd, SIZE), 0);
	}
	hosts_meet(host);
	assert_int_equal(host_run(host, cdb_read(lost, 1)), READ_ERROR);
	assert_int_equal(host_run(host, cdb_write_number(lost, 8)), WRITE_ERROR);
	assert_int_equal(host_read_number(host, host->index), 7);
	/* Only host 2 has lost a write, and every flush must cover it. */
	assert_int_equal(host_run(host, FLUSH), WRITE_ERROR);
}

static void a_hole_that_one_queue_makes_stays_when_another_reads_it(struct host *host)
{
	assert_int_equal(host_run(host, cdb_write_number(host->index, 7)), SCSI_GOOD);
	assert_int_equal(host_read_number(host, host->index), 7);
	hosts_meet(host);
	if (host->index == 1)
		assert_int_equal(host_run(host, cdb_range(SCSI_WRITE_SAME_16, 0x09, 0, 8)), SCSI_GOOD);
	hosts_meet(host);
	assert_int_equal(host_read_number(host, host->index), 0);
	struct stat status;
	assert_int_equal(fstat(lun->fd, &status), 0);
	assert_int_equal(status.st_blocks, 0);
}

struct scenario {
	void (*body)(struct host *host);
	enum store_kind kind;
};

static void run(void **state)
{
	const struct scenario *scenario = *state;
	run_on_every_queue(scenario->kind, scenario->body);
}

#define TEST(body, kind)                                                                                     \
	{                                                                                                    \
#body " " #kind, run, .initial_state = &(struct scenario)                                    \
		{                                                                                            \
			body, kind                                                                           \
		}                                                                                            \
	}

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(compare_and_write_loses_no_increment, ON_TMPFS),
		TEST(compare_and_write_loses_no_increment, ON_DISK),
		TEST(compare_and_write_loses_no_increment, ON_GATED),
		TEST(compare_and_write_excludes_a_plain_write, ON_GATED),
		TEST(plain_commands_on_one_block_leave_and_see_no_mixture, ON_TMPFS),
		TEST(an_ordered_task_waits_for_every_queue, ON_GATED),
		TEST(a_reset_waits_for_every_queue_and_tells_them, ON_GATED),
		TEST(no_write_of_a_lost_session_lands_after_its_successors, ON_GATED),
		TEST(no_write_lands_after_preempt_and_abort, ON_GATED),
		TEST(reserve_admits_one_host_at_a_time, ON_GATED),
		TEST(write_protection_stops_every_queue, ON_GATED),
		TEST(a_flush_covers_every_queue_and_a_failure_stays_for_all, ON_GATED),
		TEST(a_copy_finds_its_initiators_nexus_on_any_queue, ON_GATED),
		TEST(a_lun_grows_and_goes_under_writes, ON_TMPFS),
		TEST(a_lun_grows_and_goes_under_writes, ON_DISK),
		TEST(a_loss_that_one_queue_finds_holds_for_all, ON_TMPFS),
		TEST(a_loss_that_one_queue_finds_holds_for_all, ON_DISK),
		TEST(a_hole_that_one_queue_makes_stays_when_another_reads_it, ON_TMPFS),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
