#include "store/guarded_copy.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>

struct copy_guard {
	sigjmp_buf escape;
	const struct arena *file;
};

/* Initial-exec, so that the signal handler's access cannot allocate. */
static __thread __attribute__((tls_model("initial-exec"))) struct copy_guard *volatile active_guard;
static struct sigaction earlier_action;

static void on_bus_error(int number, siginfo_t *info, void *context)
{
	(void)context;
	struct copy_guard *guard = active_guard;
	if (guard && info->si_code > 0 && arena_holds(guard->file, info->si_addr, 1))
		siglongjmp(guard->escape, 1);
	/* Not ours. A fault happens again on return, and then goes where it would have gone. */
	sigaction(number, &earlier_action, NULL);
	if (info->si_code <= 0)
		(void)raise(number);
}

bool guarded_copy_prepare(void)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	/* SA_NODEFER leaves no mask to restore after the jump, which saves each copy a system call. */
	struct sigaction ours = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_NODEFER}, found;
	pthread_mutex_lock(&lock);
	bool caught = sigaction(SIGBUS, &ours, &found) == 0;
	if (caught && found.sa_sigaction != on_bus_error)
		earlier_action = found;
	pthread_mutex_unlock(&lock);

	sigset_t bus;
	sigemptyset(&bus);
	sigaddset(&bus, SIGBUS);
	return caught && pthread_sigmask(SIG_UNBLOCK, &bus, NULL) == 0;
}

bool guarded_copy(const struct arena *file, void *to, const void *from, size_t length)
{
	struct copy_guard guard;
	guard.file = file;
	if (sigsetjmp(guard.escape, 0)) {
		active_guard = NULL;
		return false;
	}
	active_guard = &guard;
	atomic_signal_fence(memory_order_seq_cst);
	memcpy(to, from, length);
	atomic_signal_fence(memory_order_seq_cst);
	active_guard = NULL;
	return true;
}
