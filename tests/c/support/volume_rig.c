#include "support/volume_rig.h"

#include <stdlib.h>

#include "base/bytes.h"
#include "support/check.h"
#include "support/loop.h"

static const uint8_t first_lun[8] = {0, 1};

static uint32_t room(struct scsi_link *link)
{
	(void)link;
	return SCSI_LINK_DEPTH;
}

/* The rig's target takes no task management. */
static uint32_t no_room(struct scsi_link *link)
{
	(void)link;
	return 0;
}

static bool stay_attached(struct scsi_link *link, uint32_t slot)
{
	(void)link;
	(void)slot;
	return false;
}

/* Only the test ends a link. */
static void stay_open(struct scsi_link *link, const char *reason)
{
	(void)link;
	(void)reason;
}

static void send_command(struct scsi_link *link, uint32_t slot)
{
	container_of(link, struct rig_link, link)->pending[slot] = true;
}

static void ignore(struct scsi_link *link)
{
	(void)link;
}

static void on_deferred_error(struct scsi_link *link, const uint8_t lun[8])
{
	scsi_report_deferred_error(&((struct volume_rig *)link->owner)->errors, link->session_key, lun);
}

static void on_invalidated(struct volume *volume, uint32_t route)
{
	(void)route;
	container_of(volume, struct volume_rig, volume)->invalidations++;
}

static void on_changed(struct volume *volume)
{
	container_of(volume, struct volume_rig, volume)->lost_write = volume_has_lost_write(volume);
}

static void on_drained(struct volume *volume, int error)
{
	container_of(volume, struct volume_rig, volume)->drained = true;
	container_of(volume, struct volume_rig, volume)->drain_error = error;
}

static void on_closed(struct volume *volume)
{
	container_of(volume, struct volume_rig, volume)->closed = true;
}

struct iserd_volume_args volume_rig_args(uint32_t block_size)
{
	return (struct iserd_volume_args){.block_size = block_size,
					  .size = RIG_DISK_SIZE,
					  .replay_size = MIB,
					  .hold = 120 * SECOND,
					  .quarantine = 30 * SECOND,
					  .max_transfer = 64 * KIB,
					  .max_unmap = MIB,
					  .max_write_same = MIB,
					  .has_fua = true,
					  .write_cache = ISERD_CACHE_ON};
}

void volume_rig_route(struct volume_rig *rig, uint32_t index, const uint8_t lun[8])
{
	scsi_path_connect(&rig->paths.each[index], lun ? &rig->links[index].link : NULL, lun);
	if (lun)
		volume_set_route(&rig->volume.queue, index, rig->volume.args.spread ? 0 : index);
}

void volume_rig_connect(struct volume_rig *rig, uint32_t index)
{
	static const struct scsi_link_ops ops = {.room = room,
						 .send = send_command,
						 .management_room = no_room,
						 .detach = stay_attached,
						 .close = stay_open};
	struct scsi_link *link = &rig->links[index].link;
	if (!link->ops) {
		scsi_link_init(link, rig->reactor, &ops, &(struct iserd_link_timeouts){FOREVER, FOREVER},
			       SCSI_LINK_DEPTH);
		timer_stop(&link->tick);
		link->id = link->session_key = index + 1;
		link->changed = ignore;
		link->deferred_error = on_deferred_error;
		link->owner = rig;
	}
	volume_rig_route(rig, index, first_lun);
	loop_settle(rig->reactor);
}

void volume_rig_cut(struct volume_rig *rig, uint32_t index)
{
	memset(rig->links[index].pending, 0, sizeof rig->links[index].pending);
	scsi_link_closed(&rig->links[index].link, "cut");
	loop_settle(rig->reactor);
}

struct volume_rig *volume_rig_create(const struct iserd_volume_args *args)
{
	struct volume_rig *rig = calloc(1, sizeof *rig);
	assert_non_null(rig);
	rig->reactor = reactor_create(true, 0);
	assert_int_equal(peer_init(&rig->peer, rig->reactor, 36 * MIB), 0);
	assert_int_equal(volume_init(&rig->volume, &rig->peer, &rig->paths.block, args, "test"), 0);
	list_init(&rig->errors.disks);
	scsi_paths_init(&rig->paths, &rig->errors);
	rig->volume.invalidated = on_invalidated;
	rig->volume.changed = on_changed;
	rig->volume.drained = on_drained;
	rig->volume.closed = on_closed;
	volume_rig_connect(rig, 0);
	return rig;
}

void volume_rig_destroy(struct volume_rig *rig)
{
	if (!rig->closed)
		volume_close(&rig->volume);
	for (uint32_t index = 0; index < RIG_LINKS; index++)
		if (rig->links[index].link.ops && rig->links[index].link.state == SCSI_LINK_UP)
			volume_rig_cut(rig, index);
	loop_settle(rig->reactor);
	assert_true(rig->closed);
	peer_destroy(&rig->peer);
	reactor_destroy(rig->reactor);
	free(rig);
}

static void on_done(struct block_request *block)
{
	struct rig_request *request = container_of(block, struct rig_request, request.block);
	assert_false(request->done);
	request->done = true;
}

void volume_rig_submit(struct volume_rig *rig, struct rig_request *request, enum block_op op, uint64_t offset,
		       uint64_t length, uint8_t *data)
{
	*request = (struct rig_request){
		.request.block = {
			.op = op, .offset = offset, .length = length, .data = data, .done = on_done}};
	volume_submit(&rig->volume.queue, &request->request);
	assert_false(request->done);
	loop_settle(rig->reactor);
}

struct scsi_command *volume_rig_pending(struct volume_rig *rig, uint32_t index)
{
	uint64_t first = random_below(&rig->random, SCSI_LINK_DEPTH);
	for (uint64_t step = 0; step < SCSI_LINK_DEPTH; step++)
		if (rig->links[index].pending[(first + step) % SCSI_LINK_DEPTH])
			return rig->links[index].link.slots[(first + step) % SCSI_LINK_DEPTH].command;
	return NULL;
}

static void complete(struct rig_link *link, struct scsi_command *command)
{
	uint32_t slot = 0;
	while (link->link.slots[slot].command != command)
		slot++;
	link->pending[slot] = false;
	command->outcome = SCSI_ANSWERED;
	scsi_link_complete(&link->link, slot);
}

void volume_rig_answer(struct volume_rig *rig, uint32_t index, struct scsi_command *command)
{
	complete(&rig->links[index], command);
	loop_settle(rig->reactor);
}

static void run(struct volume_rig *rig, struct scsi_command *command)
{
	const struct iserd_volume_args *args = &rig->volume.args;
	const uint8_t *cdb = command->cdb, *range = cdb[0] == SCSI_UNMAP ? command->data + 8 : cdb + 2;
	bool is_short = cdb[0] == SCSI_READ_10 || cdb[0] == SCSI_WRITE_10;
	uint64_t offset = (is_short ? get_be32(range) : get_be64(range)) * args->block_size;
	uint64_t length = (uint64_t)(is_short ? get_be16(cdb + 7) : get_be32(range + 8)) * args->block_size;
	rig->commands[cdb[0]]++;
	if (cdb[0] == SCSI_TEST_UNIT_READY)
		return;
	if (cdb[0] == SCSI_SYNCHRONIZE_CACHE_10) {
		memcpy(rig->stable, rig->disk, RIG_DISK_SIZE);
		return;
	}
	assert_true(arena_holds(&rig->peer.arena, command->data, command->length));
	assert_true(range_fits(offset, length, RIG_DISK_SIZE));
	assert_in_range(length, 1,
			is_short               ? args->max_transfer
			: cdb[0] == SCSI_UNMAP ? args->max_unmap
					       : args->max_write_same);
	if (is_short)
		assert_int_equal(command->length, length);
	if (rig->refuses && rig->refuses(command, offset, length))
		return;
	if (cdb[0] == SCSI_READ_10)
		memcpy(command->data, rig->disk + offset, length);
	else if (cdb[0] == SCSI_WRITE_10)
		memcpy(rig->disk + offset, command->data, length);
	else
		memset(rig->disk + offset, cdb[0] == SCSI_UNMAP ? 0xdd : command->data[0], length);
	if (cdb[0] == SCSI_WRITE_10 && cdb[1])
		memcpy(rig->stable + offset, command->data, length);
}

void volume_rig_run(struct volume_rig *rig, uint32_t index, struct scsi_command *command)
{
	run(rig, command);
	volume_rig_answer(rig, index, command);
}

unsigned volume_rig_serve(struct volume_rig *rig, uint32_t index)
{
	unsigned count = 0;
	do {
		for (struct scsi_command *command; (command = volume_rig_pending(rig, index)); count++) {
			run(rig, command);
			complete(&rig->links[index], command);
		}
		loop_settle(rig->reactor);
	} while (volume_rig_pending(rig, index));
	return count;
}

void volume_rig_check(struct volume_rig *rig, const uint8_t *sense, uint32_t length)
{
	struct scsi_command *command = volume_rig_pending(rig, 0);
	assert_non_null(command);
	command->status = SCSI_CHECK_CONDITION;
	scsi_command_set_sense(command, sense, length);
	volume_rig_answer(rig, 0, command);
}

void volume_rig_refuse(struct volume_rig *rig, uint8_t key, uint8_t asc, uint8_t ascq)
{
	volume_rig_check(rig, (uint8_t[]){0x72, key, asc, ascq}, 4);
}

void assert_ended(const struct rig_request *request, int error)
{
	assert_true(request->done);
	assert_int_equal(request->request.block.error, error);
}
