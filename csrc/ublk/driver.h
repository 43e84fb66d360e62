/* Commands to the kernel's ublk driver, with the numbers that the headers of Linux 6.1 lack. */
#pragma once

#include <liburing.h>
#include <linux/ioctl.h>
#include <linux/ublk_cmd.h>
#include <string.h>

#include "base/common.h"

/* A device keeps these two for as long as it exists, so every later daemon must serve them. */
#define UBLK_DEPTH 128
#define UBLK_LONGEST_REQUEST MIB

#define UBLK_SECTOR_SHIFT 9

#define UBLK_CONTROL_READ(number) _IOR('u', number, struct ublksrv_ctrl_cmd)
#define UBLK_CONTROL_WRITE(number) _IOWR('u', number, struct ublksrv_ctrl_cmd)
#define UBLK_CONTROL_GET_FEATURES UBLK_CONTROL_READ(0x13)
#define UBLK_CONTROL_DELETE_ASYNC UBLK_CONTROL_READ(0x14)
#define UBLK_CONTROL_UPDATE_SIZE UBLK_CONTROL_WRITE(0x15)
#define UBLK_FEATURE_UPDATE_SIZE (1ULL << 10)

/* A command's arguments start at `addr3`, and in an entry of 128 bytes they go on past the struct's end. */
static inline void ublk_prepare(struct io_uring_sqe *entry, int fd, uint32_t operation, const void *arguments,
				size_t size)
{
	io_uring_prep_rw(IORING_OP_URING_CMD, entry, fd, NULL, 0, 0);
	entry->cmd_op = operation;
	memcpy((uint8_t *)entry + offsetof(struct io_uring_sqe, addr3), arguments, size);
}

/* `number` is one of the driver's UBLK_IO_* commands. The completion carries the tag. */
static inline void ublk_prepare_io(struct io_uring_sqe *entry, int fd, uint32_t number,
				   struct ublksrv_io_cmd command)
{
	ublk_prepare(entry, fd, _IOWR('u', number, struct ublksrv_io_cmd), &command, sizeof command);
	entry->user_data = command.tag;
}
