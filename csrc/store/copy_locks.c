#include "store/copy_locks.h"

#include "base/cache_line.h"
#include "base/random.h"

#define LOCKS 1024

/* All files share them, so that a file costs nothing. */
static struct {
	alignas(CACHE_LINE) pthread_mutex_t mutex;
} locks[LOCKS];

static void init_locks(void)
{
	for (size_t index = 0; index < LOCKS; index++)
		pthread_mutex_init(&locks[index].mutex, NULL);
}

pthread_mutex_t *copy_lock_of(const void *file, uint64_t offset)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, init_locks);
	return &locks[random_mix((uintptr_t)file + offset / COPY_REGION) % LOCKS].mutex;
}
