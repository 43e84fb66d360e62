/* A store on a descriptor: a file, a block device, or memory (a memfd). */
#pragma once

#include "store/store.h"

/* What the opener found out. Asking the descriptor could block, so the reactor does not. */
struct file_traits {
	uint64_t size;
	uint32_t block_size;
	uint32_t sector_size;   /* a block device's own; 0 for a file */
	uint32_t more_channels; /* how many store_open_channel will add */
	bool writable;
	bool direct;    /* opened with O_DIRECT */
	bool in_memory; /* on tmpfs, where no transfer waits for a device */
	bool markable;  /* on a file system where store/marker.h is known to work */
	bool thin;      /* a file that can have holes, or a device that can discard */
};

/*
 * Takes both descriptors, also on failure. NULL if memory is short.
 *
 * `flush_fd` is -1, or the same file opened a second time. Linux reports lost writes once to each open file,
 * and not only in a flush: on NFS a plain write can take the report. So nothing else may use that one.
 */
struct store *file_store_open(struct reactor *reactor, int fd, int flush_fd,
			      const struct file_traits *traits);
