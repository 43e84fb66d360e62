/*
 * Threads for calls that may block.
 *
 * Each set of workers is a queue with a limit on the jobs that it runs at once. A reactor's sets share their
 * idle threads, so an idle set has none. A set below its limit never waits for another set's job, so a
 * stalled one delays no other.
 */
#pragma once

#include <sched.h>

#include "reactor/reactor.h"

struct workers;

struct job {
	void (*work)(struct job *job); /* on a worker thread */
	void (*done)(struct job *job); /* then on the reactor; may free the job */
	struct task task;
};

/* NULL if memory is short. The first set becomes `reactor->workers`, and is destroyed last. */
struct workers *workers_create(struct reactor *reactor, unsigned max_threads);
/* Only once every job is done. The reactor's own set waits here for the threads to end. */
void workers_destroy(struct workers *workers);

/* On the reactor. Cannot fail and cannot be cancelled. `done` never runs inside this call. */
void workers_submit(struct workers *workers, struct job *job);

/* Where threads other than reactors may run: the CPUs of the main thread, which iserd never pins. */
bool helper_thread_cpus(cpu_set_t *cpus);
/* A detached thread on those CPUs. It would otherwise inherit a reactor's. Returns 0 or an errno value. */
int helper_thread_start(void *(*run)(void *argument), void *argument, size_t stack_size);
