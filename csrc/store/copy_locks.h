/*
 * Two threads that copy to or from one block of a tmpfs file would mix their bytes. A disk never does that,
 * and the leases that clusters keep on a disk rely on it. So a file's channels take turns in each region.
 */
#pragma once

#include <pthread.h>

#include "base/common.h"

/* Regions are aligned, and no block spans two. */
#define COPY_REGION (128 * KIB)

/* The lock of the region at `offset`. `file` is any address that all of the file's channels share. */
pthread_mutex_t *copy_lock_of(const void *file, uint64_t offset);
