/*
 * The kernel's ublk driver. The functions here make and change devices, and each of them blocks. The
 * reactors serve a device's queues, through the operations of operations/ublk.def.
 *
 * `control` is a descriptor of /dev/ublk-control. Each function returns 0, or the driver's errno value, or
 * the negated errno value of io_uring itself.
 */
#pragma once

#include "iserd/core.h"

/* The disk that a new device shows. */
struct iserd_ublk_disk {
	uint64_t size;
	uint32_t block_size, physical_block_size; /* powers of two; the first is at most a page */
	uint8_t read_only, can_trim;
};

enum iserd_ublk_state {
	ISERD_UBLK_STOPPED, /* it has no block device, not yet or no longer */
	ISERD_UBLK_LIVE,
	ISERD_UBLK_QUIESCED, /* its server has gone, and its requests wait for the next */
};

struct iserd_ublk_device {
	uint64_t mark; /* any value; the kernel keeps it for the server */
	uint32_t id, queues;
	uint32_t state; /* enum iserd_ublk_state */
	uint32_t server_pid;
	uint8_t can_grow;
};

enum iserd_ublk_command {
	ISERD_UBLK_START, /* takes the server's process ID, and waits for a read of the partition table */
	ISERD_UBLK_STOP,  /* waits for the requests that the server has, and fails all others */
	ISERD_UBLK_DELETE,
	ISERD_UBLK_BEGIN_RECOVERY,
	ISERD_UBLK_END_RECOVERY, /* takes the server's process ID */
	ISERD_UBLK_RESIZE,       /* takes bytes */
};

/* Gives EOPNOTSUPP if the driver lacks something that iserd needs. */
int iserd_ublk_check(int control);
/* Makes a stopped device with the `mark` and at most the `queues` of `device`, and fills in the rest. */
int iserd_ublk_add(int control, const struct iserd_ublk_disk *disk, struct iserd_ublk_device *device);
/* Looks up the device of this `id`. */
int iserd_ublk_get(int control, struct iserd_ublk_device *device);
int iserd_ublk_command(int control, uint32_t id, enum iserd_ublk_command command, uint64_t value);

/*
 * Becomes the server of each queue of a quiesced device that has none, and serves nothing. `fd` is its
 * /dev/ublkcN. The calling thread must end before the recovery begins.
 *
 * A daemon that dies during a recovery can leave such queues. Linux 6.12 then refuses the next recovery, or
 * follows a null pointer if only some queues are affected.
 */
int iserd_ublk_occupy_queues(int fd, uint32_t queues);
