/* EXTENDED COPY (LID1) between blocks of LUNs named by their NAA designators (SPC-4 6.4), and its results. */
#include <stdlib.h>

#include "scsi/disk/commands/handlers.h"
#include "scsi/disk/remote_io.h"

#define HEADER 16U
#define DEVICE_TYPE 0xe4
#define DEVICE_LENGTH 32U
#define DEVICES_MAX 8U
#define SEGMENT_TYPE 0x02
#define SEGMENT_LENGTH 28U
#define SEGMENTS_MAX 64U
#define COUNTS_DESTINATION 0x02
/* Leaves room for one more of each, so that too many descriptors get their own sense code. */
#define DESCRIPTORS_MAX ((DEVICES_MAX + 1) * DEVICE_LENGTH + (SEGMENTS_MAX + 1) * SEGMENT_LENGTH)
#define COPIES_PER_LUN 8
#define CHUNK MIB

enum copy_state {
	COPY_UNKNOWN,
	COPY_RUNNING,
	COPY_SUCCEEDED,
	COPY_FAILED
};

/* One end of a segment. */
struct copy_end {
	const uint8_t *device; /* its descriptor */
	uint32_t block_size;
	uint64_t lba;
};

/* A segment first tries both ends with an I/O of no blocks, so that a refused segment writes nothing. */
enum phase {
	TRY_SOURCE,
	TRY_DESTINATION,
	READ_CHUNK,
	WRITE_CHUNK
};

struct copy {
	struct disk_task *task;
	struct copy_status *status, unlisted;
	const uint8_t *devices, *segments;
	uint32_t device_count, segment_count;

	uint32_t segment;
	enum phase phase;
	struct copy_end source, destination;
	uint64_t length, copied; /* bytes of this segment */
	struct arena buffer;
	struct remote_io io;
};

static void end_copy(struct copy *copy)
{
	struct disk_task *task = copy->task;
	copy->status->state = task->status == SCSI_GOOD && !task->abort_state ? COPY_SUCCEEDED : COPY_FAILED;
	task->lun->copies--;
	arena_unmap(&copy->buffer);
	free(copy);
	disk_task_finish(task);
}

static void abort_copy(struct copy *copy, enum sense sense, const struct disk_task *cause)
{
	refuse(copy->task, sense);
	sense_add_copy_failure(copy->task, (uint16_t)copy->segment, cause, copy->io.writes);
	end_copy(copy);
}

static uint64_t chunk_length(const struct copy *copy)
{
	return min64(copy->length - copy->copied, CHUNK);
}

static void start_phase(struct copy *copy, enum phase phase)
{
	struct remote_io *io = &copy->io;
	copy->phase = phase;
	io->writes = phase == TRY_DESTINATION || phase == WRITE_CHUNK;
	const struct copy_end *end = io->writes ? &copy->destination : &copy->source;
	uint64_t length = phase >= READ_CHUNK ? chunk_length(copy) : 0, at = copy->length;
	/* Copies backwards if the destination starts inside the source range, so the two may overlap. */
	uint64_t from = copy->source.lba, to = copy->destination.lba;
	bool backwards = to > from && to - from < copy->length / copy->source.block_size;
	if (length)
		at = backwards ? copy->length - copy->copied - length : copy->copied;
	memset(io->naa, 0, sizeof io->naa);
	memcpy(io->naa, end->device + 8, naa_length(end->device + 8));
	io->block_size = end->block_size;
	io->blocks = (uint32_t)(length / end->block_size);
	if (__builtin_add_overflow(end->lba, at / end->block_size, &io->lba))
		io->lba = UINT64_MAX;
	remote_io_start(io);
}

static bool find_end(const struct copy *copy, struct copy_end *end, size_t index, uint64_t lba)
{
	if (index >= copy->device_count)
		return false;
	const uint8_t *device = copy->devices + index * DEVICE_LENGTH;
	*end = (struct copy_end){device, get_be24(device + 29), lba};
	/* It must be a disk, not the null device, and named by a logical unit's NAA designator. */
	return !(device[1] & 0x3f) && (device[5] & 0x3f) == DESIGNATOR_NAA &&
	       device[7] == naa_length(device + 8);
}

static void start_segment(struct copy *copy)
{
	copy->status->segments = (uint8_t)min32(copy->segment + 1, copy->segment_count);
	if (copy->segment == copy->segment_count) {
		end_copy(copy);
		return;
	}
	const uint8_t *segment = copy->segments + (size_t)copy->segment * SEGMENT_LENGTH;
	struct copy_end *source = &copy->source, *destination = &copy->destination;
	if (!find_end(copy, source, get_be16(segment + 4), get_be64(segment + 12)) ||
	    !find_end(copy, destination, get_be16(segment + 6), get_be64(segment + 20))) {
		abort_copy(copy, SENSE_COPY_UNREACHABLE, NULL);
		return;
	}
	const struct copy_end *counted = segment[1] & COUNTS_DESTINATION ? destination : source;
	copy->length = (uint64_t)get_be16(segment + 10) * counted->block_size;
	copy->copied = 0;
	if (copy->length % source->block_size || copy->length % destination->block_size)
		abort_copy(copy, SENSE_COPY_INEXACT, NULL);
	else
		start_phase(copy, TRY_SOURCE);
}

static void advance(struct copy *copy)
{
	if (copy->phase == WRITE_CHUNK) {
		copy->status->sectors += (uint32_t)(chunk_length(copy) / 512);
		copy->copied += chunk_length(copy);
	}
	if (copy->phase == TRY_SOURCE || copy->phase == READ_CHUNK) {
		start_phase(copy, copy->phase + 1);
	} else if (copy->copied < copy->length) {
		start_phase(copy, READ_CHUNK);
	} else {
		copy->segment++;
		start_segment(copy);
	}
}

static void on_io_done(struct task *message)
{
	struct remote_io *io = container_of(message, struct remote_io, message);
	struct copy *copy = container_of(io, struct copy, io);
	struct disk_queue *queue = copy->task->queue;
	queue_lock(queue);
	if (copy->task->abort_state)
		end_copy(copy);
	else if (io->refusal)
		abort_copy(copy, io->refusal, NULL);
	else if (io->task.status != SCSI_GOOD)
		abort_copy(copy, SENSE_COPY_FAILED, &io->task);
	else
		advance(copy);
	queue_unlock(queue);
}

static bool check_devices(struct disk_task *task, uint32_t length)
{
	for (uint32_t at = HEADER; at < HEADER + length; at += DEVICE_LENGTH) {
		if (task->data[at] != DEVICE_TYPE)
			return refuse(task, SENSE_UNSUPPORTED_DEVICE);
		if (HEADER + length - at < DEVICE_LENGTH)
			return refuse(task, SENSE_PARAMETER_LIST_LENGTH);
		if (!get_be24(task->data + at + 29))
			return refuse_parameter(task, (uint16_t)(at + 29));
	}
	return length <= DEVICES_MAX * DEVICE_LENGTH || refuse(task, SENSE_TOO_MANY_DEVICES);
}

static bool check_segments(struct disk_task *task, uint32_t start, uint32_t length)
{
	for (uint32_t at = start; at < start + length; at += SEGMENT_LENGTH) {
		if (task->data[at] != SEGMENT_TYPE)
			return refuse(task, SENSE_UNSUPPORTED_SEGMENT);
		if (start + length - at < SEGMENT_LENGTH)
			return refuse(task, SENSE_PARAMETER_LIST_LENGTH);
		if (get_be16(task->data + at + 2) != SEGMENT_LENGTH - 4)
			return refuse_parameter(task, (uint16_t)(at + 2));
	}
	return length <= SEGMENTS_MAX * SEGMENT_LENGTH || refuse(task, SENSE_TOO_MANY_SEGMENTS);
}

static bool has_list_identifier(const struct disk_task *task)
{
	return (task->data[1] & 0x18) != 0x18;
}

static bool check_list(struct disk_task *task)
{
	const uint8_t *list = task->data;
	if (task->length < HEADER)
		return refuse(task, SENSE_PARAMETER_LIST_LENGTH);
	uint32_t devices = get_be16(list + 2), segments = get_be32(list + 8);
	if (!range_fits(devices, segments, min32(task->length - HEADER, DESCRIPTORS_MAX)))
		return refuse(task, SENSE_PARAMETER_LIST_LENGTH);
	if (get_be32(list + 12))
		return refuse(task, SENSE_INLINE_DATA_TOO_LONG);
	if (!has_list_identifier(task) && list[0])
		return refuse_parameter(task, 0);
	if (has_list_identifier(task) && task->nexus->copies[list[0]].state == COPY_RUNNING)
		return refuse(task, SENSE_OPERATION_IN_PROGRESS);
	return check_devices(task, devices) && check_segments(task, HEADER + devices, segments);
}

bool copy_run(struct disk_task *task)
{
	if (!task->length || !check_list(task))
		return TASK_FINISHED;
	struct copy *copy = task->lun->copies < COPIES_PER_LUN ? calloc(1, sizeof *copy) : NULL;
	if (!copy || arena_map(&copy->buffer, CHUNK)) {
		free(copy);
		return refuse_with_status(task, SCSI_BUSY);
	}
	const uint8_t *list = task->data;
	task->lun->copies++;
	copy->task = task;
	copy->status = has_list_identifier(task) ? &task->nexus->copies[list[0]] : &copy->unlisted;
	*copy->status = (struct copy_status){.lun = task->lun->args.id, .state = COPY_RUNNING};
	copy->devices = list + HEADER;
	copy->device_count = get_be16(list + 2) / DEVICE_LENGTH;
	copy->segments = copy->devices + get_be16(list + 2);
	copy->segment_count = get_be32(list + 8) / SEGMENT_LENGTH;
	copy->io.origin = task;
	copy->io.data = copy->buffer.base;
	copy->io.done = on_io_done;
	struct disk_queue *queue = task->queue;
	start_segment(copy);
	queue_unlock(queue);
	return TASK_PENDING;
}

bool copy_status_run(struct disk_task *task)
{
	const struct copy_status *status = &task->nexus->copies[task->cdb[2]];
	if (status->state == COPY_UNKNOWN || status->lun != task->lun->args.id)
		return refuse_cdb_field(task, 2);
	uint64_t bytes = (uint64_t)status->sectors * 512;
	uint8_t data[12] = {
		[3] = sizeof data - 4, [4] = status->state - COPY_RUNNING, [6] = status->segments};
	data[7] = bytes > UINT32_MAX; /* the unit: bytes or KiB */
	put_be32(data + 8, (uint32_t)(data[7] ? bytes / KIB : bytes));
	return disk_task_reply(task, data, sizeof data);
}

bool copy_parameters_run(struct disk_task *task)
{
	uint8_t data[46] = {
		[3] = sizeof data - 4,
		[4] = 0x01, /* a list needs no identifier */
		[9] = DEVICES_MAX,
		[11] = SEGMENTS_MAX,
		[35] = COPIES_PER_LUN,
		[36] = COPIES_PER_LUN,
		[37] = (uint8_t)task->lun->block_shift,
		[43] = 2,
		SEGMENT_TYPE,
		DEVICE_TYPE,
	};
	put_be32(data + 12, DESCRIPTORS_MAX);
	put_be32(data + 16, (uint32_t)UINT16_MAX << task->lun->block_shift);
	return disk_task_reply(task, data, sizeof data);
}
