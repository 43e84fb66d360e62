/*
 * The verbs provider. With no arguments it tests what needs no device. tests/system/test_verbs.py runs the
 * rest in the lab: verbs_test rxe|siw ADDRESS [REMOVE_COMMAND RESTORE_COMMAND]
 */
#include <arpa/inet.h>
#include <dirent.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/check.h"
#include "support/fabric_end.h"
#include "support/loop.h"

static struct iserd_endpoint portal = {.carrier = ISERD_CARRIER_VERBS, .port = 19000};
static bool has_windows;
static char *remove_command, *restore_command;
static struct reactor *reactor;
static struct fabric_end initiator, target;
static struct end_work works[300];
static struct reason lost;

static void on_lost(struct fabric_listener *listener, const char *reason)
{
	(void)listener;
	reason_set(&lost, "%s", reason);
}

static void init_ends(void)
{
	end_init(&initiator, false);
	end_init(&target, true);
	target.listener.lost = on_lost;
	lost = (struct reason){0};
	portal.port++;
}

static void destroy_ends(void)
{
	end_destroy(&initiator, reactor);
	end_destroy(&target, reactor);
}

static int set_up(void **state)
{
	(void)state;
	reactor = reactor_create(false, 0);
	init_ends();
	return 0;
}

static int tear_down(void **state)
{
	(void)state;
	destroy_ends();
	assert_null(reactor->verbs_cqs);
	assert_true(reactor_next_deadline(reactor) == FOREVER);
	reactor_destroy(reactor);
	return 0;
}

static void request(void)
{
	if (!target.listener.state)
		end_listen(&target, reactor, &portal);
	end_connect(&initiator, reactor, &portal, -1);
	loop_until(reactor, target.requested || initiator.closed);
}

static void accept_request(void)
{
	assert_string_equal(initiator.reason.text, "");
	fabric_accept(target.conn, &target.params);
	loop_until(reactor, (initiator.established && target.established) || initiator.closed);
	assert_string_equal(initiator.reason.text, "");
}

static void establish(void)
{
	request();
	accept_request();
}

static void deliver_marker(struct fabric_end *from, struct fabric_end *to)
{
	static struct end_work marker;
	unsigned before = to->messages;
	end_send(from, &marker, "marker", NULL, 0);
	loop_until(reactor, (to->messages > before && marker.rank) || to->closed);
	assert_string_equal(to->reason.text, "");
}

static void without_a_device_the_reason_says_how_to_get_one(void **state)
{
	(void)state;
	if (access("/dev/infiniband/rdma_cm", F_OK) == 0)
		skip();
	struct reason why = {0};
	assert_false(fabric_listen(reactor, &portal, &target.listener, &why));
	assert_contains(why.text, "no RDMA device");
	end_connect(&initiator, reactor, &portal, -1);
	loop_until(reactor, initiator.closed);
	assert_contains(initiator.reason.text, "rdma link add");
}

static void the_handshake_carries_private_data_and_addresses(void **state)
{
	(void)state;
	initiator.introduction = "fifty-six bytes, which is as much as an SRP login needs.";
	request();
	assert_string_equal(target.peer_introduction, initiator.introduction);
	accept_request();
	assert_string_equal(initiator.peer_introduction, "target");
	assert_memory_equal(&target.conn->local, &portal, sizeof portal);
	assert_memory_equal(&target.conn->remote, &initiator.conn->local, sizeof portal);
}

static void a_rejection_is_explained(void **state)
{
	(void)state;
	request();
	fabric_reject(target.conn, (const uint8_t *)"not today", 9);
	loop_until(reactor, initiator.closed);
	assert_true(initiator.rejected);
	assert_string_equal(initiator.peer_introduction, "not today");
	assert_contains(initiator.reason.text, "rejected");
}

static void hold_request(void)
{
	target.listener.holds_connections = true;
	end_listen(&target, reactor, &portal);
	end_connect(&initiator, reactor, &portal, -1);
	loop_until(reactor, target.conn || initiator.closed);
	loop_settle(reactor);
	assert_true(target.conn && target.conn->is_held && !target.requested);
}

static void a_held_request_waits_until_it_is_started(void **state)
{
	(void)state;
	initiator.introduction = "held";
	hold_request();
	fabric_unlisten(&target.listener);
	fabric_start_held(target.conn);
	assert_contains(target.peer_introduction, "held");
	accept_request();
	deliver_marker(&initiator, &target);
}

static void a_held_request_can_be_discarded(void **state)
{
	(void)state;
	hold_request();
	fabric_discard_held(target.conn);
	target.conn = NULL;
	loop_until(reactor, initiator.closed);
	assert_false(initiator.established || target.closed);
}

static void a_port_is_free_once_its_listener_has_stopped(void **state)
{
	(void)state;
	struct reason why = {0};
	end_listen(&target, reactor, &portal);
	assert_false(fabric_listen(reactor, &portal, &initiator.listener, &why));
	assert_contains(why.text, "in use");
	fabric_unlisten(&target.listener);
	end_connect(&initiator, reactor, &portal, -1);
	loop_until(reactor, initiator.closed);
	assert_false(initiator.rejected);
	assert_contains(initiator.reason.text, "nothing listens");
	end_listen(&target, reactor, &portal);
}

/* Inline, copied, from the arena, and through the one bounce buffer, all queued at once. */
static void sends_take_every_route(void **state)
{
	(void)state;
	static const uint32_t sizes[] = {0, 76, 77, 252, 253, 600, FABRIC_COPY_MAX};
	static uint8_t outside[FABRIC_COPY_MAX];
	establish();
	for (size_t i = 0; i < 2 * ARRAY_SIZE(sizes); i++) {
		uint8_t *data = i % 2 ? outside : initiator.arena.base;
		uint32_t size = sizes[i / 2];
		fill_pattern(data, size, i);
		end_send(&initiator, &works[0], "some", data, size);
		end_send(&initiator, &works[1], "more", data, size);
		loop_until(reactor, target.messages == 2 * (i + 1) && works[1].rank);
		assert_int_equal(target.length, 4 + size);
		assert_memory_equal(target.message, "more", 4);
		assert_memory_equal(target.message + 4, data, size);
		assert_int_equal(works[0].rank + 1, works[1].rank);
	}
}

/* Many times the send queue, with Reads among Writes that nobody waits for. */
static void work_queues_beyond_the_devices_depth(void **state)
{
	(void)state;
	const size_t piece = 6144, count = ARRAY_SIZE(works);
	establish();
	uint8_t *remote = initiator.arena.base, *local = target.arena.base;
	uint32_t key = fabric_grant_key(initiator.conn, 0, remote, END_ARENA, true);
	fill_pattern(remote, count * piece, 1);
	fill_pattern(local, count * piece, 2);
	unsigned reads = 0;
	for (size_t i = 0; i < count; i++) {
		bool is_read = i % 3 == 1 || i > 200;
		end_rdma(&target, &works[i], is_read ? FABRIC_READ : FABRIC_WRITE, local + i * piece, piece,
			 key, remote + i * piece);
		reads += is_read;
		if (!is_read)
			works[i].work.done = NULL;
	}
	loop_until(reactor, target.completions == reads || target.closed);
	deliver_marker(&target, &initiator);
	assert_memory_equal(local, remote, count * piece);
}

static void send_unhurried(struct end_work *work)
{
	unsigned before = initiator.messages;
	end_send(&target, work, "status", NULL, 0);
	work->work.unhurried = true;
	loop_until(reactor, initiator.messages > before || initiator.closed);
}

static void an_unhurried_send_finishes_with_later_work_or_by_a_timer(void **state)
{
	(void)state;
	establish();
	deliver_marker(&initiator, &target);
	/* While the reactor's clock stands still, no timer can finish a Send. */
	reactor->virtual_clock = true;
	send_unhurried(&works[0]);
	send_unhurried(&works[1]);
	deliver_marker(&initiator, &target);
	assert_false(works[0].rank || works[1].rank);
	deliver_marker(&target, &initiator);
	assert_true(works[0].rank && works[1].rank == works[0].rank + 1);

	send_unhurried(&works[2]);
	fabric_hurry(target.conn);
	loop_until(reactor, works[2].rank);

	send_unhurried(&works[3]);
	assert_false(works[3].rank);
	reactor->virtual_clock = false;
	loop_until(reactor, works[3].rank);
	deliver_marker(&initiator, &target);
}

static void echo(struct fabric_end *end, const uint8_t *message, uint32_t length)
{
	(void)message, (void)length;
	if (end->messages < ARRAY_SIZE(works) / 2)
		end_send(end, &works[2 * end->messages + (end == &target)], "echo", NULL, 0);
}

static void one_receive_is_enough_and_idleness_is_free(void **state)
{
	(void)state;
	initiator.params.memory.receive_count = target.params.memory.receive_count = 1;
	initiator.on_message = target.on_message = echo;
	establish();
	end_send(&initiator, works, "echo", NULL, 0);
	loop_until(reactor, target.messages == ARRAY_SIZE(works) / 2 || target.closed);
	while (reactor_turn(reactor, 200 * MILLISECOND))
		;
	assert_false(target.closed);
	assert_true(reactor_next_deadline(reactor) == FOREVER);
}

/* On iWARP the provider wakes a silent listener with empty Writes. */
static void a_late_first_answer_does_no_harm(void **state)
{
	(void)state;
	establish();
	deliver_marker(&initiator, &target);
	for (uint64_t start = monotonic_now(); monotonic_now() - start < 700 * MILLISECOND;)
		reactor_turn(reactor, 100 * MILLISECOND);
	deliver_marker(&target, &initiator);
	assert_int_equal(target.messages, 1);
	assert_true(reactor_next_deadline(reactor) == FOREVER);
}

static void a_target_grows_after_the_login(void **state)
{
	(void)state;
	struct fabric_memory later = target.params.memory;
	target.params.memory = (struct fabric_memory){.receive_size = later.receive_size, .receive_count = 1};
	establish();
	fabric_expand(target.conn, &later);
	loop_until(reactor, target.expanded);
	for (size_t i = 0; i < END_RECEIVES; i++)
		end_send(&initiator, &works[i], "burst", NULL, 0);
	loop_until(reactor, target.messages == END_RECEIVES && initiator.completions == END_RECEIVES);
	fill_pattern(target.arena.base, MIB, 3);
	end_rdma(&target, works, FABRIC_WRITE, target.arena.base, MIB,
		 fabric_grant_key(initiator.conn, 0, initiator.arena.base, MIB, true), initiator.arena.base);
	deliver_marker(&target, &initiator);
	assert_memory_equal(initiator.arena.base, target.arena.base, MIB);
}

/* Grants the first page, and has the target fill it. */
static uint32_t use_key(uint64_t seed)
{
	uint32_t key = fabric_grant_key(initiator.conn, 1, initiator.arena.base, 4096, true);
	deliver_marker(&initiator, &target);
	fill_pattern(target.arena.base, 4096, seed);
	end_rdma(&target, works, FABRIC_WRITE, target.arena.base, 4096, key, initiator.arena.base);
	deliver_marker(&target, &initiator);
	assert_memory_equal(initiator.arena.base, target.arena.base, 4096);
	return key;
}

static void revoke_key(uint32_t key, bool remotely)
{
	if (remotely) {
		unsigned before = initiator.messages;
		struct fabric_work *send = end_prepare(&target, &works[1]);
		send->invalidates = true;
		send->remote_key = key;
		fabric_post(target.conn, send);
		loop_until(reactor, initiator.messages > before && works[1].rank);
	}
	assert_int_equal(fabric_revoke_key(initiator.conn, 1, end_prepare(&initiator, &works[2])), remotely);
	loop_until(reactor, remotely || works[2].rank);
}

static void assert_out_of_reach(uint32_t key, size_t offset)
{
	static const uint8_t zeroes[4096];
	memset(initiator.arena.base + offset, 0, sizeof zeroes);
	end_rdma(&target, works, FABRIC_WRITE, target.arena.base, 4096, key, initiator.arena.base + offset);
	loop_until(reactor, initiator.closed && target.closed);
	assert_memory_equal(initiator.arena.base + offset, zeroes, sizeof zeroes);
}

/* rxe checks a window's key, rights and life, but only the bounds of the region under it. */
static void no_key_reaches_beyond_the_arena(void **state)
{
	(void)state;
	initiator.params.key_slots = 2;
	initiator.params.memory.arena.size = MIB;
	establish();
	assert_int_equal(initiator.conn->per_command_keys, has_windows);
	assert_out_of_reach(use_key(1), MIB);
}

static void revoke_in_turn(bool last_remotely)
{
	initiator.params.key_slots = 2;
	establish();
	fabric_grant_key(initiator.conn, 1, initiator.arena.base, 4096, true);
	assert_true(fabric_revoke_key(initiator.conn, 1, &works->work));
	for (unsigned round = 0; round < 6; round++)
		revoke_key(use_key(round), round % 3 == 0);
	uint32_t key = use_key(7);
	revoke_key(key, last_remotely);
	assert_out_of_reach(key, 0);
}

static void a_key_is_invalid_once_revoked(void **state)
{
	(void)state;
	revoke_in_turn(false);
}

static void a_key_is_invalid_once_the_peer_has_invalidated_it(void **state)
{
	(void)state;
	revoke_in_turn(true);
}

static void a_message_too_long_ends_the_connection(void **state)
{
	(void)state;
	target.params.memory.receive_size = 204;
	establish();
	end_send(&initiator, works, "", initiator.arena.base, 205);
	loop_until(reactor, initiator.closed && target.closed);
	assert_int_equal(target.messages, 0);
}

static unsigned open_descriptors(void)
{
	unsigned count = 0;
	DIR *folder = opendir("/proc/self/fd");
	assert_non_null(folder);
	while (readdir(folder))
		count++;
	closedir(folder);
	return count;
}

/* Ends one side after each number of turns, up to and past a whole handshake. */
static void closing_at_any_step_leaves_nothing_behind(void **state)
{
	(void)state;
	establish();
	destroy_ends();
	unsigned before = open_descriptors();
	for (unsigned turns = 0, finished = 0; finished < 2; turns++) {
		init_ends();
		initiator.params.key_slots = 2;
		end_listen(&target, reactor, &portal);
		end_connect(&initiator, reactor, &portal, -1);
		bool accepted = false;
		for (unsigned turn = 0; turn < turns && !(initiator.established && target.established);
		     turn++) {
			reactor_turn(reactor, SECOND);
			if (target.requested && target.conn && !accepted)
				fabric_accept(target.conn, &target.params);
			accepted = target.requested;
		}
		assert_false(initiator.closed);
		finished += initiator.established && target.established;
		if (turns % 2 && target.conn)
			fabric_close(target.conn, "enough");
		fabric_unlisten(&target.listener);
		destroy_ends();
	}
	assert_int_equal(open_descriptors(), before);
	init_ends();
}

/* The lab makes the address after ours a neighbour that never answers. siw would wait two minutes. */
static void a_silent_peer_does_not_hold_up_a_close(void **state)
{
	(void)state;
	struct iserd_endpoint silent = portal;
	silent.ip[3]++;
	end_connect(&initiator, reactor, &silent, -1);
	while (reactor_turn(reactor, SECOND))
		;
	assert_false(initiator.closed);
	fabric_close(initiator.conn, "enough");
	loop_until(reactor, initiator.closed);
}

static pid_t start_command(char *command)
{
	pid_t child;
	assert_int_equal(
		posix_spawn(&child, "/bin/sh", NULL, NULL, (char *[]){"sh", "-c", command, NULL}, environ),
		0);
	return child;
}

static void run_command(char *command)
{
	pid_t child = start_command(command);
	int status = -1;
	for (uint64_t start = monotonic_now(); waitpid(child, &status, WNOHANG) == 0;) {
		assert_true(monotonic_now() - start < 60 * SECOND);
		reactor_turn(reactor, 20 * MILLISECOND);
	}
	assert_int_equal(status, 0);
}

/* The command returns only once this process has closed the device. */
static void the_device_may_go_and_return(void **state)
{
	(void)state;
	establish();
	run_command(remove_command);
	loop_until(reactor, initiator.closed && target.closed && reason_is_set(&lost));
	assert_contains(lost.text, "removed");
	destroy_ends();
	init_ends();
	end_connect(&initiator, reactor, &portal, -1);
	loop_until(reactor, initiator.closed);
	assert_contains(initiator.reason.text, "no RDMA device");

	for (unsigned round = 0; round < 2; round++) {
		destroy_ends();
		if (round)
			run_command(remove_command); /* with nothing open on it */
		run_command(restore_command);
		init_ends();
		establish();
		deliver_marker(&initiator, &target);
	}
}

/* Last, since it gives up root. */
static void a_low_memlock_limit_is_named(void **state)
{
	(void)state;
	end_listen(&target, reactor, &portal);
	assert_int_equal(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){MIB, MIB}), 0);
	assert_int_equal(seteuid(65534), 0);
	request();
	assert_int_equal(seteuid(0), 0);
	assert_contains(initiator.reason.text,
			"needs 2048 KiB of locked memory, and the memlock limit is 1024 KiB");
	assert_contains(initiator.reason.text, "ulimit -l");
}

int main(int count, char **arguments)
{
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
	const struct CMUnitTest without_device[] = {TEST(without_a_device_the_reason_says_how_to_get_one)};
	const struct CMUnitTest on_any_device[] = {
		TEST(the_handshake_carries_private_data_and_addresses),
		TEST(a_rejection_is_explained),
		TEST(a_held_request_waits_until_it_is_started),
		TEST(a_held_request_can_be_discarded),
		TEST(a_port_is_free_once_its_listener_has_stopped),
		TEST(sends_take_every_route),
		TEST(work_queues_beyond_the_devices_depth),
		TEST(an_unhurried_send_finishes_with_later_work_or_by_a_timer),
		TEST(one_receive_is_enough_and_idleness_is_free),
		TEST(a_late_first_answer_does_no_harm),
		TEST(a_target_grows_after_the_login),
		TEST(no_key_reaches_beyond_the_arena),
		TEST(a_message_too_long_ends_the_connection),
	};
	const struct CMUnitTest with_windows[] = {
		TEST(a_key_is_invalid_once_revoked),
		TEST(a_key_is_invalid_once_the_peer_has_invalidated_it),
	};
	const struct CMUnitTest upheavals[] = {
		TEST(closing_at_any_step_leaves_nothing_behind),
		TEST(a_silent_peer_does_not_hold_up_a_close),
		TEST(the_device_may_go_and_return),
		TEST(a_low_memlock_limit_is_named),
	};
	const char *address = count < 3 ? "127.0.0.1" : arguments[2];
	portal.is_ipv6 = strchr(address, ':') != NULL;
	if (inet_pton(portal.is_ipv6 ? AF_INET6 : AF_INET, address, portal.ip) != 1)
		return EXIT_FAILURE;
	if (count < 3)
		return cmocka_run_group_tests(without_device, NULL, NULL);
	has_windows = strcmp(arguments[1], "rxe") == 0;
	int failed = cmocka_run_group_tests(on_any_device, NULL, NULL);
	if (has_windows)
		failed += cmocka_run_group_tests(with_windows, NULL, NULL);
	if (count < 5)
		return failed;
	signal(SIGCHLD,
	       SIG_DFL); /* it may be inherited as ignored, and then there is no status to wait for */
	remove_command = arguments[3];
	restore_command = arguments[4];
	return failed + cmocka_run_group_tests(upheavals, NULL, NULL);
}
