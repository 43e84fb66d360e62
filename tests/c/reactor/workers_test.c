#include "reactor/workers.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/stat.h>

#include "support/check.h"
#include "support/loop.h"

#define THREADS 3

static struct chore {
	struct job job;
	pthread_t worker;
	unsigned rank;
} chores[50];

static pthread_t reactor_thread;
static sem_t gate;
static atomic_uint started;
static unsigned finished;

static void work(struct job *job)
{
	container_of(job, struct chore, job)->worker = pthread_self();
	started++;
	sem_wait(&gate);
}

static void done(struct job *job)
{
	assert_true(pthread_equal(pthread_self(), reactor_thread));
	container_of(job, struct chore, job)->rank = finished++;
}

static void submit_all(struct workers *workers, unsigned let_through)
{
	reactor_thread = pthread_self();
	started = finished = 0;
	sem_init(&gate, 0, let_through);
	for (size_t i = 0; i < ARRAY_SIZE(chores); i++) {
		chores[i].job = (struct job){.work = work, .done = done};
		workers_submit(workers, &chores[i].job);
	}
	assert_int_equal(finished, 0);
}

static void stalled_jobs_take_no_more_than_their_threads(void **state)
{
	(void)state;
	struct reactor *reactor = reactor_create(false, 0);
	struct workers *workers = workers_create(reactor, THREADS);
	submit_all(workers, 0);
	loop_until(reactor, started >= THREADS);
	reactor_turn(reactor, 20 * MILLISECOND);
	assert_int_equal(started, THREADS);
	for (size_t i = 0; i < ARRAY_SIZE(chores); i++)
		sem_post(&gate);
	loop_until(reactor, finished == ARRAY_SIZE(chores));
	for (size_t i = 0; i < ARRAY_SIZE(chores); i++)
		assert_false(pthread_equal(chores[i].worker, reactor_thread));
	workers_destroy(workers);
	reactor_destroy(reactor);
}

static unsigned count_threads(void)
{
	struct stat status;
	assert_int_equal(stat("/proc/self/task", &status), 0);
	return (unsigned)status.st_nlink - 2;
}

static void return_at_once(struct job *job)
{
	(void)job;
}

static void stalled_sets_delay_no_other_and_idle_ones_keep_no_thread(void **state)
{
	(void)state;
	struct reactor *reactor = reactor_create(false, 0);
	struct workers *sets[ARRAY_SIZE(chores)];
	unsigned before = count_threads();
	reactor_thread = pthread_self();
	started = finished = 0;
	sem_init(&gate, 0, 0);
	for (size_t i = 0; i < ARRAY_SIZE(sets); i++) {
		bool is_last = i == ARRAY_SIZE(sets) - 1;
		sets[i] = workers_create(reactor, THREADS);
		chores[i].job = (struct job){.work = is_last ? return_at_once : work, .done = done};
		workers_submit(sets[i], &chores[i].job);
	}
	loop_until(reactor, finished == 1);
	for (size_t i = 1; i < ARRAY_SIZE(sets); i++)
		sem_post(&gate);
	loop_until(reactor, finished == ARRAY_SIZE(sets));
	loop_until(reactor, count_threads() <= before + 4);

	/* One job after another, each in another set, needs one thread in all. */
	before = count_threads();
	for (size_t i = 0; i < ARRAY_SIZE(sets); i++) {
		finished = 0;
		chores[i].job = (struct job){.work = return_at_once, .done = done};
		workers_submit(sets[i], &chores[i].job);
		loop_until(reactor, finished == 1);
		assert_true(count_threads() <= before + 2);
	}
	for (size_t i = 0; i < ARRAY_SIZE(sets); i++)
		workers_destroy(sets[i]);
	reactor_destroy(reactor);
}

static void on_a_virtual_clock_jobs_run_here_and_in_order(void **state)
{
	(void)state;
	struct reactor *reactor = reactor_create(true, 0);
	submit_all(reactor->workers, ARRAY_SIZE(chores));
	loop_settle(reactor);
	for (size_t i = 0; i < ARRAY_SIZE(chores); i++) {
		assert_true(pthread_equal(chores[i].worker, reactor_thread));
		assert_int_equal(chores[i].rank, i);
	}
	reactor_destroy(reactor);
}

static cpu_set_t worker_cpus;

static void note_cpus(struct job *job)
{
	(void)job;
	sched_getaffinity(0, sizeof worker_cpus, &worker_cpus);
}

static void *run_pinned_reactor(void *unused)
{
	cpu_set_t one;
	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
	struct reactor *reactor = reactor_create(false, 0);
	reactor_thread = pthread_self();
	finished = 0;
	chores[0].job = (struct job){.work = note_cpus, .done = done};
	workers_submit(reactor->workers, &chores[0].job);
	loop_until(reactor, finished);
	reactor_destroy(reactor);
	return unused;
}

static void workers_do_not_inherit_their_reactors_cpu(void **state)
{
	(void)state;
	cpu_set_t all;
	pthread_t pinned;
	assert_int_equal(sched_getaffinity(0, sizeof all, &all), 0);
	assert_int_equal(pthread_create(&pinned, NULL, run_pinned_reactor, NULL), 0);
	assert_int_equal(pthread_join(pinned, NULL), 0);
	assert_true(CPU_EQUAL(&worker_cpus, &all));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(stalled_jobs_take_no_more_than_their_threads),
		cmocka_unit_test(stalled_sets_delay_no_other_and_idle_ones_keep_no_thread),
		cmocka_unit_test(workers_do_not_inherit_their_reactors_cpu),
		cmocka_unit_test(on_a_virtual_clock_jobs_run_here_and_in_order),
	};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
