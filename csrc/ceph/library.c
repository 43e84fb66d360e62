#include "ceph/library.h"

#include <dlfcn.h>
#include <pthread.h>

struct ceph_library ceph;

#define SYMBOL(name, ...) {#name, (void **)&ceph.name},

static bool load(struct reason *why)
{
	static const struct {
		const char *name;
		void **address;
	} symbols[] = {CEPH_FUNCTIONS(SYMBOL)};
	/* It brings librados with it. */
	void *library = dlopen("librbd.so.1", RTLD_NOW | RTLD_LOCAL);
	if (!library) {
		/* NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the text for each thread. */
		reason_set(why, "cannot load Ceph's library: %s; install it (on Debian: librbd1)", dlerror());
		return false;
	}
	for (size_t i = 0; i < ARRAY_SIZE(symbols); i++) {
		*symbols[i].address = dlsym(library, symbols[i].name);
		if (!*symbols[i].address) {
			reason_set(why,
				   "Ceph's library lacks %s; install Ceph 16 or later, and restart iserd",
				   symbols[i].name);
			return false;
		}
	}
	return true;
}

bool ceph_library_load(struct reason *why)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static bool is_loaded;
	pthread_mutex_lock(&lock);
	bool succeeded = is_loaded = is_loaded || load(why);
	pthread_mutex_unlock(&lock);
	return succeeded;
}
