/* Making, changing and removing ublk devices. Nothing here runs on a reactor. */
#include <errno.h>

#include "iserd/ublk.h"
#include "ublk/driver.h"

/* Requests outlive their server and go to the next one. A write's data is copied once it has a buffer. */
#define NEEDED_FEATURES (UBLK_F_USER_RECOVERY | UBLK_F_USER_RECOVERY_REISSUE | UBLK_F_NEED_GET_DATA)
#define LONGEST_RANGE (1024 * MIB)
#define ANY_ID UINT32_MAX

static int run(int control, uint32_t operation, struct ublksrv_ctrl_cmd command)
{
	struct io_uring ring;
	int result = io_uring_queue_init(1, &ring, IORING_SETUP_SQE128);
	if (result)
		return result;
	struct io_uring_sqe *entry = io_uring_get_sqe(&ring);
	command.queue_id = UINT16_MAX;
	ublk_prepare(entry, control, operation, &command, sizeof command);
	struct io_uring_cqe *completion = NULL;
	result = io_uring_submit(&ring);
	if (result > 0)
		while ((result = io_uring_wait_cqe(&ring, &completion)) == -EINTR)
			;
	if (completion)
		result = -completion->res;
	io_uring_queue_exit(&ring);
	return result;
}

static int run_on_buffer(int control, uint32_t operation, uint32_t id, void *buffer, uint16_t size)
{
	return run(control, operation,
		   (struct ublksrv_ctrl_cmd){.dev_id = id, .addr = (uintptr_t)buffer, .len = size});
}

static int get_features(int control, uint64_t *features)
{
	int error = run_on_buffer(control, UBLK_CONTROL_GET_FEATURES, ANY_ID, features, sizeof *features);
	/* A driver that does not know the command looks for a device of this ID. */
	if (error == ENODEV || error == EINVAL ||
	    (!error && (*features & NEEDED_FEATURES) != NEEDED_FEATURES))
		return EOPNOTSUPP;
	return error;
}

int iserd_ublk_check(int control)
{
	uint64_t features = 0;
	return get_features(control, &features);
}

static void describe(struct iserd_ublk_device *device, const struct ublksrv_ctrl_dev_info *info)
{
	*device = (struct iserd_ublk_device){
		.mark = info->ublksrv_flags,
		.id = info->dev_id,
		.queues = info->nr_hw_queues,
		.state = info->state == UBLK_S_DEV_DEAD   ? ISERD_UBLK_STOPPED
			 : info->state == UBLK_S_DEV_LIVE ? ISERD_UBLK_LIVE
							  : ISERD_UBLK_QUIESCED,
		.server_pid = info->ublksrv_pid > 0 ? (uint32_t)info->ublksrv_pid : 0,
		.can_grow = (info->flags & UBLK_FEATURE_UPDATE_SIZE) != 0,
	};
}

static int set_parameters(int control, uint32_t id, const struct iserd_ublk_disk *disk)
{
	uint32_t physical = max32(disk->physical_block_size, disk->block_size);
	uint8_t physical_shift = (uint8_t)__builtin_ctz(physical);
	/* The target's cache may be turned on later, so the kernel must always send flushes. */
	uint32_t attributes = disk->read_only ? UBLK_ATTR_READ_ONLY : UBLK_ATTR_FUA;
	struct ublk_params parameters = {
		.len = sizeof parameters,
		.types = UBLK_PARAM_TYPE_BASIC | (disk->read_only ? 0 : UBLK_PARAM_TYPE_DISCARD),
		.basic = {.attrs = attributes | UBLK_ATTR_VOLATILE_CACHE,
			  .logical_bs_shift = (uint8_t)__builtin_ctz(disk->block_size),
			  .physical_bs_shift = physical_shift,
			  .io_min_shift = physical_shift,
			  .io_opt_shift = physical_shift,
			  .max_sectors = UBLK_LONGEST_REQUEST >> UBLK_SECTOR_SHIFT,
			  .dev_sectors = disk->size >> UBLK_SECTOR_SHIFT},
		.discard = {.discard_granularity = physical,
			    .max_discard_sectors = disk->can_trim ? LONGEST_RANGE >> UBLK_SECTOR_SHIFT : 0,
			    .max_write_zeroes_sectors = LONGEST_RANGE >> UBLK_SECTOR_SHIFT,
			    .max_discard_segments = 1},
	};
	return run_on_buffer(control, UBLK_CONTROL_WRITE(UBLK_CMD_SET_PARAMS), id, &parameters,
			     sizeof parameters);
}

int iserd_ublk_add(int control, const struct iserd_ublk_disk *disk, struct iserd_ublk_device *device)
{
	uint64_t features = 0;
	int error = get_features(control, &features);
	if (error)
		return error;
	struct ublksrv_ctrl_dev_info info = {
		.nr_hw_queues = (uint16_t)device->queues,
		.queue_depth = UBLK_DEPTH,
		.max_io_buf_bytes = UBLK_LONGEST_REQUEST,
		.dev_id = ANY_ID,
		.flags = NEEDED_FEATURES | (features & UBLK_FEATURE_UPDATE_SIZE),
		.ublksrv_flags = device->mark,
	};
	error = run_on_buffer(control, UBLK_CONTROL_WRITE(UBLK_CMD_ADD_DEV), ANY_ID, &info, sizeof info);
	if (error)
		return error;
	describe(device, &info);
	error = set_parameters(control, info.dev_id, disk);
	if (error)
		(void)iserd_ublk_command(control, info.dev_id, ISERD_UBLK_DELETE, 0);
	return error;
}

int iserd_ublk_get(int control, struct iserd_ublk_device *device)
{
	struct ublksrv_ctrl_dev_info info = {0};
	int error = run_on_buffer(control, UBLK_CONTROL_READ(UBLK_CMD_GET_DEV_INFO), device->id, &info,
				  sizeof info);
	if (!error)
		describe(device, &info);
	return error;
}

int iserd_ublk_command(int control, uint32_t id, enum iserd_ublk_command command, uint64_t value)
{
	static const uint32_t operations[] = {
		[ISERD_UBLK_START] = UBLK_CONTROL_WRITE(UBLK_CMD_START_DEV),
		[ISERD_UBLK_STOP] = UBLK_CONTROL_WRITE(UBLK_CMD_STOP_DEV),
		/* The plain command waits until every process has closed the device. */
		[ISERD_UBLK_DELETE] = UBLK_CONTROL_DELETE_ASYNC,
		[ISERD_UBLK_BEGIN_RECOVERY] = UBLK_CONTROL_WRITE(UBLK_CMD_START_USER_RECOVERY),
		[ISERD_UBLK_END_RECOVERY] = UBLK_CONTROL_WRITE(UBLK_CMD_END_USER_RECOVERY),
		[ISERD_UBLK_RESIZE] = UBLK_CONTROL_UPDATE_SIZE,
	};
	if ((size_t)command >= ARRAY_SIZE(operations))
		return EINVAL;
	if (command == ISERD_UBLK_RESIZE)
		value >>= UBLK_SECTOR_SHIFT;
	return run(control, operations[command], (struct ublksrv_ctrl_cmd){.dev_id = id, .data = {value}});
}

int iserd_ublk_occupy_queues(int fd, uint32_t queues)
{
	struct io_uring ring;
	int result = io_uring_queue_init(UBLK_DEPTH, &ring, IORING_SETUP_SUBMIT_ALL);
	if (result)
		return result;
	/* A queue that has had a server refuses these commands. */
	for (uint16_t queue = 0; queue < queues && result >= 0; queue++) {
		for (uint16_t tag = 0; tag < UBLK_DEPTH; tag++)
			ublk_prepare_io(io_uring_get_sqe(&ring), fd, UBLK_IO_FETCH_REQ,
					(struct ublksrv_io_cmd){.q_id = queue, .tag = tag});
		result = io_uring_submit(&ring);
		if (io_uring_sq_ready(&ring))
			result = -ENOMEM;
		io_uring_cq_advance(&ring, io_uring_cq_ready(&ring));
	}
	io_uring_queue_exit(&ring);
	return result < 0 ? result : 0;
}
