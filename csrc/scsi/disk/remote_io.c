/*
 * A remote I/O goes as a message to the queue of the initiator's own nexus, and runs there as one of its
 * tasks. So that nexus's masking, write protection, reservations and aborts apply to it. On another target it
 * needs a nexus of the same initiator, and a LUN of the same realm: an initiator's name alone proves nothing.
 */
#include "scsi/disk/remote_io.h"

#include <pthread.h>

#include "base/bytes.h"
#include "scsi/disk/nexus.h"
#include "scsi/disk/port.h"
#include "scsi/disk/task.h"

/* Every open LUN. One that is listed, or has remote I/O on its way, keeps its reactors alive. */
static pthread_mutex_t directory_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list directory = {{&directory.head, &directory.head}};

void directory_add(struct disk_lun *lun)
{
	pthread_mutex_lock(&directory_lock);
	list_append(&directory, &lun->in_directory);
	pthread_mutex_unlock(&directory_lock);
}

void directory_remove(struct disk_lun *lun)
{
	pthread_mutex_lock(&directory_lock);
	list_remove(&lun->in_directory);
	pthread_mutex_unlock(&directory_lock);
}

void directory_set_realm(struct disk_lun *lun, const uint8_t realm[32])
{
	pthread_mutex_lock(&directory_lock);
	memcpy(lun->args.settings.realm, realm, sizeof lun->args.settings.realm);
	pthread_mutex_unlock(&directory_lock);
}

/* Prefers a LUN of the same target. The LUN stays open until the I/O has arrived. */
static struct disk_lun *directory_get(const struct disk_lun *from, const uint8_t naa[ISERD_NAA_MAX])
{
	const uint8_t *realm = from->args.settings.realm;
	struct disk_lun *found = NULL;
	pthread_mutex_lock(&directory_lock);
	list_for_each(lun, &directory, struct disk_lun, in_directory) {
		if (memcmp(lun->args.naa, naa, sizeof lun->args.naa) == 0 &&
		    (lun->target == from->target || (!found && memcmp(lun->args.settings.realm, realm,
								      sizeof lun->args.settings.realm) == 0)))
			found = lun;
	}
	if (found)
		found->remote_ios++;
	pthread_mutex_unlock(&directory_lock);
	return found;
}

static void post_completion(struct disk_task *task)
{
	struct remote_io *io = container_of(task, struct remote_io, task);
	io->message = (struct task){.run = io->done};
	reactor_post(io->origin_reactor, &io->message);
}

/* `origin` may belong to another thread, so only its fields that never change are read. */
static struct disk_nexus *find_nexus(const struct disk_lun *lun, const struct disk_nexus *origin)
{
	struct disk_nexus *found = NULL;
	list_for_each(nexus, &lun->target->nexuses, struct disk_nexus, node) {
		if (nexus->draining || !nexus_sees(nexus, lun) ||
		    (origin->target == lun->target && nexus != origin))
			continue;
		if (port_is(&nexus->port, origin->port.id, origin->port.length))
			return nexus;
		if (!found && ports_share_initiator(&nexus->port, &origin->port))
			found = nexus;
	}
	return found;
}

static void execute(struct remote_io *io, struct disk_nexus *nexus)
{
	struct disk_task *task = &io->task;
	memset(task->cdb, 0, sizeof task->cdb);
	task->cdb[0] = io->writes ? SCSI_WRITE_16 : SCSI_READ_16;
	put_be64(task->cdb + 2, io->lba);
	put_be32(task->cdb + 10, io->blocks);
	lun_field_write(task->lun_field, nexus_lun_number(nexus, io->lun));
	task->offered = io->writes ? io->blocks * io->block_size : 0;
	task->attribute = DISK_FOR_COPY;
	io->refusal = SENSE_NONE;
	disk_task_start(nexus, task);
	task->done = post_completion;
	disk_task_execute(task, io->data, task->offered);
}

static void on_arrival(struct task *message);

static void send_to(struct remote_io *io, struct disk_queue *queue)
{
	io->queue = queue;
	io->message = (struct task){.run = on_arrival};
	reactor_post(queue->reactor, &io->message);
}

static void on_arrival(struct task *message)
{
	struct remote_io *io = container_of(message, struct remote_io, message);
	struct disk_lun *lun = io->lun;
	struct disk_queue *queue = io->queue;
	queue_lock_all(queue);
	struct disk_nexus *nexus = lun->closing ? NULL : find_nexus(lun, io->origin->nexus);
	if (nexus && nexus->queue != queue) {
		send_to(io, nexus->queue);
		queue_unlock(queue);
		return;
	}
	INVARIANT(lun->remote_ios);
	lun->remote_ios--;
	if (lun->closing)
		lun_wake_all(lun);
	/* The LUN and the nexus last for this turn, since only this queue can end its part of them. */
	queue_unlock(queue);
	if (nexus && lun->args.block_size == io->block_size) {
		execute(io, nexus);
		return;
	}
	if (nexus)
		io->refusal = SENSE_COPY_INEXACT;
	post_completion(&io->task);
}

const struct disk_task *remote_io_origin(const struct disk_task *task)
{
	return task->attribute == DISK_FOR_COPY ? container_of(task, struct remote_io, task)->origin : NULL;
}

void remote_io_start(struct remote_io *io)
{
	const struct disk_lun *from = io->origin->lun;
	io->origin_reactor = io->origin->queue->reactor;
	io->refusal = SENSE_COPY_UNREACHABLE;
	io->lun = directory_get(from, io->naa);
	if (!io->lun) {
		post_completion(&io->task);
		return;
	}
	send_to(io, io->lun->target == from->target ? io->origin->queue : lun_first_queue(io->lun));
}
