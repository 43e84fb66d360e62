/*
 * Preloaded, it counts a process's allocations in the file $ALLOCATION_COUNTER. Through that file the test
 * can also pause the main thread, the control plane's, at its next allocation.
 */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

/* From stdlib.h, which gives the parameters below other names. */
char *secure_getenv(const char *name);
_Noreturn void abort(void);

/* NOLINTBEGIN: glibc's names for the functions that these replace. */
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *old, size_t size);
void *__libc_memalign(size_t alignment, size_t size);
/* NOLINTEND */

static struct {
	_Atomic uint64_t core, others; /* allocations by the threads of the C core, and by the rest */
	_Atomic uint64_t paused;
	_Atomic uint64_t pause_wanted; /* written by the test */
} before_start, *counter = &before_start;

__attribute__((constructor)) static void map_counter(void)
{
	const char *path = secure_getenv("ALLOCATION_COUNTER");
	int fd = path ? open(path, O_RDWR) : -1;
	counter = mmap(NULL, sizeof *counter, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (counter == MAP_FAILED)
		abort();
}

static bool is_core_thread(void)
{
	char name[16] = "";
	prctl(PR_GET_NAME, name);
	return strncmp(name, "iserd-io", strlen("iserd-io")) == 0 || strcmp(name, "iserd-worker") == 0;
}

static void count_one(void)
{
	atomic_fetch_add(is_core_thread() ? &counter->core : &counter->others, 1);
	while (counter->pause_wanted && gettid() == getpid()) {
		counter->paused = true;
		usleep(10000);
	}
}

void *malloc(size_t size)
{
	count_one();
	return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
	count_one();
	return __libc_calloc(count, size);
}

void *realloc(void *old, size_t size)
{
	count_one();
	return __libc_realloc(old, size);
}

void *aligned_alloc(size_t alignment, size_t size)
{
	count_one();
	return __libc_memalign(alignment, size);
}

int posix_memalign(void **result, size_t alignment, size_t size)
{
	*result = aligned_alloc(alignment, size);
	return !*result;
}
