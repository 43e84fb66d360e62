#include "reactor/workers.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/log.h"

/* A few idle threads wait long for more work. The others bridge only the gaps within a burst. */
#define KEPT_THREADS 2
#define KEPT_TIME (5 * SECOND)
#define SURPLUS_TIME (100 * MILLISECOND)
#define RETRY_TIME (100 * MILLISECOND)
#define STACK_SIZE (512 * KIB)

/* What the sets of one reactor share. */
struct thread_pool {
	struct reactor *reactor;
	struct timer retry;

	pthread_mutex_t lock; /* also for the sets and the idle threads */
	pthread_cond_t thread_ended;
	struct list idle;     /* of threads; the last is used first, so that the others can end */
	struct list unserved; /* of sets that have jobs and no thread, because none could be started */
	unsigned thread_count, idle_count;
	bool closing;
};

struct workers {
	struct thread_pool *pool;
	struct list_node unserved;
	struct list queue;
	unsigned threads, max_threads;
};

struct thread {
	struct thread_pool *pool;
	struct log_sink *log;
	struct list_node idle;
	pthread_cond_t woken;
	struct workers *workers; /* whose job it has */
	struct job *job;
};

static void finish(struct task *task)
{
	struct job *job = container_of(task, struct job, task);
	job->done(job);
}

static void work_and_finish(struct task *task)
{
	struct job *job = container_of(task, struct job, task);
	job->work(job);
	job->done(job);
}

/* The functions from here to `serve` need the lock. */
static void assign(struct thread *thread, struct workers *workers)
{
	thread->workers = workers;
	thread->job = list_pop(&workers->queue, struct job, task.node);
	workers->threads++;
	list_remove(&workers->unserved);
}

static void find_next_job(struct thread *thread)
{
	struct thread_pool *pool = thread->pool;
	struct workers *last = thread->workers,
		       *unserved = list_first(&pool->unserved, struct workers, unserved);
	last->threads--;
	thread->job = NULL;
	if (unserved) {
		assign(thread, unserved);
		if (!last->threads && !list_is_empty(&last->queue))
			list_append(&pool->unserved, &last->unserved);
	} else if (!list_is_empty(&last->queue)) {
		assign(thread, last);
	} else {
		list_append(&pool->idle, &thread->idle);
		pool->idle_count++;
	}
}

static void leave_idle(struct thread *thread)
{
	list_remove(&thread->idle);
	thread->pool->idle_count--;
}

/* False tells the thread to end. */
static bool await_job(struct thread *thread)
{
	struct thread_pool *pool = thread->pool;
	for (uint64_t waited = 0; !thread->job && !pool->closing;) {
		if (waited && (pool->idle_count > KEPT_THREADS || waited >= KEPT_TIME))
			break;
		uint64_t wait = waited ? KEPT_TIME : SURPLUS_TIME, due = monotonic_now() + wait;
		struct timespec deadline = {(time_t)(due / SECOND), (long)(due % SECOND)};
		if (pthread_cond_clockwait(&thread->woken, &pool->lock, CLOCK_MONOTONIC, &deadline) ==
		    ETIMEDOUT)
			waited += wait;
	}
	if (!thread->job)
		leave_idle(thread);
	return thread->job;
}

static void *serve(void *argument)
{
	struct thread *thread = argument;
	struct thread_pool *pool = thread->pool;
	pthread_setname_np(pthread_self(), "iserd-worker");
	log_set_sink(thread->log);
	pthread_mutex_lock(&pool->lock);
	while (await_job(thread)) {
		struct job *job = thread->job;
		pthread_mutex_unlock(&pool->lock);
		job->work(job);
		/* The thread leaves the set first, since the job's `done` may destroy it. */
		pthread_mutex_lock(&pool->lock);
		find_next_job(thread);
		pthread_mutex_unlock(&pool->lock);
		job->task.run = finish;
		reactor_post(pool->reactor, &job->task);
		pthread_mutex_lock(&pool->lock);
	}
	pthread_cond_destroy(&thread->woken);
	free(thread);
	pool->thread_count--;
	pthread_cond_signal(&pool->thread_ended);
	pthread_mutex_unlock(&pool->lock);
	return NULL;
}

bool helper_thread_cpus(cpu_set_t *cpus)
{
	return sched_getaffinity(getpid(), sizeof *cpus, cpus) == 0;
}

int helper_thread_start(void *(*run)(void *argument), void *argument, size_t stack_size)
{
	pthread_attr_t attributes;
	pthread_attr_init(&attributes);
	pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
	pthread_attr_setstacksize(&attributes, stack_size);
	cpu_set_t cpus;
	bool sets_cpus = helper_thread_cpus(&cpus) &&
			 pthread_attr_setaffinity_np(&attributes, sizeof cpus, &cpus) == 0;
	pthread_t id;
	int error = pthread_create(&id, &attributes, run, argument);
	/* A sandbox may forbid the choice of CPUs. An empty set removes it from the attributes. */
	if (error && error != EAGAIN && sets_cpus && pthread_attr_setaffinity_np(&attributes, 0, &cpus) == 0)
		error = pthread_create(&id, &attributes, run, argument);
	pthread_attr_destroy(&attributes);
	return error;
}

/* With the lock held, which keeps the new thread waiting until it has a job. NULL on failure. */
static struct thread *start_thread(struct thread_pool *pool)
{
	struct thread *thread = calloc(1, sizeof *thread);
	if (!thread)
		return NULL;
	thread->pool = pool;
	thread->log = log_get_sink();
	if (helper_thread_start(serve, thread, STACK_SIZE)) {
		free(thread);
		return NULL;
	}
	pthread_cond_init(&thread->woken, NULL);
	pool->thread_count++;
	return thread;
}

/* With the lock held. Gives the set's first job a thread, if one can be had. */
static bool add_thread(struct workers *workers)
{
	struct thread_pool *pool = workers->pool;
	struct thread *thread;
	if (pool->idle_count) {
		thread = container_of(pool->idle.head.prev, struct thread, idle);
		leave_idle(thread);
		pthread_cond_signal(&thread->woken);
	} else {
		thread = start_thread(pool);
	}
	if (thread)
		assign(thread, workers);
	return thread;
}

static void retry(struct timer *timer)
{
	struct thread_pool *pool = container_of(timer, struct thread_pool, retry);
	pthread_mutex_lock(&pool->lock);
	struct workers *unserved;
	while ((unserved = list_first(&pool->unserved, struct workers, unserved)) && add_thread(unserved))
		;
	pthread_mutex_unlock(&pool->lock);
	if (unserved)
		timer_start(pool->reactor, timer, RETRY_TIME);
}

void workers_submit(struct workers *workers, struct job *job)
{
	struct thread_pool *pool = workers->pool;
	job->task = (struct task){.run = work_and_finish};
	if (pool->reactor->virtual_clock) {
		task_yield(pool->reactor, &job->task);
		return;
	}
	pthread_mutex_lock(&pool->lock);
	list_append(&workers->queue, &job->task.node);
	/* Without a thread the job waits for one. On the reactor it could hang everything. */
	bool has_no_thread =
		workers->threads < workers->max_threads && !add_thread(workers) && !workers->threads;
	if (has_no_thread && !list_is_linked(&workers->unserved))
		list_append(&pool->unserved, &workers->unserved);
	pthread_mutex_unlock(&pool->lock);
	if (has_no_thread && !timer_is_running(&pool->retry)) {
		log_error(
			"cannot start a thread, so some I/O waits; raise RLIMIT_NPROC, or TasksMax= for the "
			"systemd unit");
		timer_start(pool->reactor, &pool->retry, RETRY_TIME);
	}
}

static struct thread_pool *thread_pool_create(struct reactor *reactor)
{
	struct thread_pool *pool = calloc(1, sizeof *pool);
	if (!pool)
		return NULL;
	pool->reactor = reactor;
	pool->retry.fire = retry;
	list_init(&pool->idle);
	list_init(&pool->unserved);
	pthread_mutex_init(&pool->lock, NULL);
	pthread_cond_init(&pool->thread_ended, NULL);
	return pool;
}

static void thread_pool_destroy(struct thread_pool *pool)
{
	timer_stop(&pool->retry);
	pthread_mutex_lock(&pool->lock);
	pool->closing = true;
	list_for_each(thread, &pool->idle, struct thread, idle)
		pthread_cond_signal(&thread->woken);
	while (pool->thread_count)
		pthread_cond_wait(&pool->thread_ended, &pool->lock);
	pthread_mutex_unlock(&pool->lock);
	pthread_cond_destroy(&pool->thread_ended);
	pthread_mutex_destroy(&pool->lock);
	free(pool);
}

struct workers *workers_create(struct reactor *reactor, unsigned max_threads)
{
	struct workers *workers = calloc(1, sizeof *workers);
	if (!workers)
		return NULL;
	workers->pool = reactor->workers ? reactor->workers->pool : thread_pool_create(reactor);
	if (!workers->pool) {
		free(workers);
		return NULL;
	}
	workers->max_threads = max_threads;
	list_init(&workers->queue);
	return workers;
}

void workers_destroy(struct workers *workers)
{
	if (workers == workers->pool->reactor->workers)
		thread_pool_destroy(workers->pool);
	INVARIANT(!workers->threads && list_is_empty(&workers->queue));
	free(workers);
}
