/*
 * Chooses the fastest way for each request that cannot stall the reactor:
 *
 * - on tmpfs, a copy through a mapping;
 * - a read of cached pages, inline with RWF_NOWAIT;
 * - other reads, direct I/O and flushes, through io_uring;
 * - buffered writes, in batches on worker threads. io_uring would hand them to threads as well,
 *   but queues them by a 6-bit hash of the inode, so one stalled file can hold up another;
 * - holes, and everything where io_uring is forbidden or could block, on worker threads.
 */
#include "store/file.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/arena.h"
#include "store/blocking.h"
#include "store/copy_locks.h"
#include "store/length.h"
#include "store/mapping.h"
#include "store/ring.h"

#define THREADS 16
/* File systems take one buffered write per file at a time; a second batch is ready when the first ends. */
#define WRITE_BATCHES 2
/* Large enough to share a wake-up among many small writes, small enough not to delay the first one. */
#define BATCH_BYTES (256 * KIB)

struct write_batch {
	struct job job;
	struct file_store *file;
	struct list requests; /* empty while the batch is idle */
};

struct file_store {
	struct store store;
	int fd, flush_fd; /* they may be one; the first store owns them, and `guard.record` */
	struct file_traits traits;
	bool reads_inline;
	struct mapping mapping;
	struct ring *ring; /* NULL where io_uring is not used */
	struct workers *workers;

	struct list writes;
	struct task start_writes;
	struct write_batch batches[WRITE_BATCHES];

	struct length_guard guard;
	/* While a thread places a marker, requests and the close wait for it. */
	bool is_marking;
	struct job marking;
	struct marker next_marker;
	uint64_t marked_at;
	struct list awaiting_marker;

	struct job closing;
	struct task *closed;
};

static struct file_store *file_of(struct store *store)
{
	return container_of(store, struct file_store, store);
}

static void complete(struct store_request *request, int error)
{
	store_complete(request, length_guard_settle(&file_of(request->store)->guard, &request->block, error));
}

static void run_request(struct job *job)
{
	struct store_request *request = container_of(job, struct store_request, job);
	struct file_store *file = file_of(request->store);
	int fd = request->block.op == BLOCK_FLUSH ? file->flush_fd : file->fd;
	request->block.error = blocking_run(fd, &file->traits, request);
}

static void end_request(struct job *job)
{
	struct store_request *request = container_of(job, struct store_request, job);
	struct block_request *block = &request->block;
	if (block->op == BLOCK_TRIM || block->op == BLOCK_ZERO)
		mapping_forget(&file_of(request->store)->mapping, block->offset, block->length);
	complete(request, block->error);
}

static void submit_to_thread(struct store_request *request)
{
	request->job = (struct job){.work = run_request, .done = end_request};
	workers_submit(file_of(request->store)->workers, &request->job);
}

static void run_batch(struct job *job)
{
	struct write_batch *batch = container_of(job, struct write_batch, job);
	/* Another host may have truncated the file, which only a blocking call can detect. */
	const struct file_store *file = batch->file;
	off_t length = file->traits.markable || file->traits.sector_size ? -1 : lseek(file->fd, 0, SEEK_END);
	list_for_each(request, &batch->requests, struct store_request, node) {
		struct block_request *block = &request->block;
		if (length < 0 || range_fits(block->offset, block->length, (uint64_t)length))
			run_request(&request->job);
		else
			block->error = EIO;
	}
}

static void end_batch(struct job *job)
{
	struct write_batch *batch = container_of(job, struct write_batch, job);
	struct file_store *file = batch->file;
	if (!list_is_empty(&file->writes))
		task_defer(file->store.reactor, &file->start_writes);
	for (struct store_request *request;
	     (request = list_pop(&batch->requests, struct store_request, node));)
		complete(request, request->block.error);
}

static void start_writes(struct task *task)
{
	struct file_store *file = container_of(task, struct file_store, start_writes);
	for (size_t i = 0; i < WRITE_BATCHES && !list_is_empty(&file->writes); i++) {
		struct write_batch *batch = &file->batches[i];
		if (!list_is_empty(&batch->requests))
			continue;
		for (uint64_t bytes = 0; bytes < BATCH_BYTES && !list_is_empty(&file->writes);) {
			struct store_request *request = list_pop(&file->writes, struct store_request, node);
			list_append(&batch->requests, &request->node);
			bytes += request->block.length;
		}
		workers_submit(file->workers, &batch->job);
	}
}

static inline int copy(struct file_store *file, struct store_request *request)
{
	if (likely(mapping_copy(&file->mapping, &request->block)))
		return 0;
	int error = blocking_run(file->fd, &file->traits, request);
	if (!error)
		mapping_learn(&file->mapping, &request->block);
	return error;
}

/* Not inlined, so that a store with one channel does not pay for its stack frame. */
static __attribute__((noinline)) int copy_in_turn(struct file_store *file, const struct block_request *block)
{
	struct store_request part = {.block = *block};
	int error = 0;
	for (uint64_t at = 0; at < block->length && !error; at += part.block.length) {
		part.block.data = block->data + at;
		part.block.offset = block->offset + at;
		part.block.length = min64(block->length - at, COPY_REGION - part.block.offset % COPY_REGION);
		pthread_mutex_t *lock = copy_lock_of(file->guard.record, part.block.offset);
		pthread_mutex_lock(lock);
		error = copy(file, &part);
		pthread_mutex_unlock(lock);
	}
	return error;
}

static void submit_in_memory(struct file_store *file, struct store_request *request)
{
	struct block_request *block = &request->block;
	if (likely(block->op == BLOCK_READ || block->op == BLOCK_WRITE)) {
		complete(request,
			 file->traits.more_channels ? copy_in_turn(file, block) : copy(file, request));
	} else if (block->op == BLOCK_FLUSH) {
		complete(request, 0);
	} else {
		submit_to_thread(request);
	}
}

static bool read_from_cache(struct file_store *file, struct store_request *request)
{
	/* A miss starts read-ahead, and that can wait for room in a stalled device's queue. */
	if (!file->reads_inline || (file->ring && ring_is_slow(file->ring)))
		return false;
	struct block_request *block = &request->block;
	struct iovec whole = {block->data, block->length};
	ssize_t moved = preadv2(file->fd, &whole, 1, (off_t)block->offset, RWF_NOWAIT);
	if (moved >= 0)
		request->moved = (uint64_t)moved;
	else if (errno == EOPNOTSUPP || errno == ENOSYS)
		file->reads_inline = false;
	return request->moved == block->length;
}

static bool suits_ring(const struct file_store *file, const struct block_request *block)
{
	if (block->op == BLOCK_READ || block->op == BLOCK_WRITE)
		return !file->traits.direct || (uintptr_t)block->data % ARENA_PAGE == 0;
	return block->op == BLOCK_FLUSH;
}

/* Not inlined, so that a store in memory does not pay for its stack frame. */
static __attribute__((noinline)) void submit_on_device(struct file_store *file, struct store_request *request)
{
	struct block_request *block = &request->block;
	/* A read-only file has nothing to flush, and some file systems refuse to try. */
	if (block->op == BLOCK_READ ? read_from_cache(file, request)
				    : block->op == BLOCK_FLUSH && !file->traits.writable) {
		complete(request, 0);
	} else if (block->op == BLOCK_WRITE && !file->traits.direct) {
		list_append(&file->writes, &request->node);
		task_defer(file->store.reactor, &file->start_writes);
	} else if (file->ring && suits_ring(file, block)) {
		ring_submit(file->ring, request);
	} else {
		submit_to_thread(request);
	}
}

static void submit(struct store *store, struct store_request *request)
{
	struct file_store *file = file_of(store);
	if (unlikely(file->is_marking))
		list_append(&file->awaiting_marker, &request->node);
	else if (unlikely(!length_guard_admit(&file->guard, &request->block)))
		store_complete(request, EIO);
	else if (file->traits.in_memory)
		submit_in_memory(file, request);
	else
		submit_on_device(file, request);
}

static void place_marker(struct job *job)
{
	struct file_store *file = container_of(job, struct file_store, marking);
	file->next_marker = marker_place(file->fd, file->marked_at, file->traits.in_memory);
}

/* Moves the marker to the last page, unless it has been put there. */
static void mark_end(struct file_store *file)
{
	uint64_t offset = marker_offset(file->guard.size);
	if (!file->traits.markable || file->is_marking || offset == file->marked_at ||
	    !guarded_copy_prepare())
		return;
	file->marked_at = offset;
	/* On tmpfs no channel may write to that page meanwhile, and there is no device to wait for. */
	if (file->traits.in_memory) {
		place_marker(&file->marking);
		length_guard_mark(&file->guard, file->next_marker);
		return;
	}
	file->is_marking = true;
	workers_submit(file->workers, &file->marking);
}

static void marker_placed(struct job *job)
{
	struct file_store *file = container_of(job, struct file_store, marking);
	length_guard_mark(&file->guard, file->next_marker);
	file->is_marking = false;
	if (file->closed) {
		workers_submit(file->workers, &file->closing);
		return;
	}
	mark_end(file);
	while (!file->is_marking && !list_is_empty(&file->awaiting_marker))
		submit(&file->store, list_pop(&file->awaiting_marker, struct store_request, node));
}

static int grow(struct store *store, uint64_t size)
{
	struct file_store *file = file_of(store);
	mapping_grow(&file->mapping, size);
	length_guard_grow(&file->guard, size);
	mark_end(file);
	return 0;
}

static struct store_length measure(struct store *store)
{
	return length_guard_measure(&file_of(store)->guard);
}

/* The last close of a device writes its cache back, and that of a memfd frees every page. */
static void release_file(struct job *job)
{
	struct file_store *file = container_of(job, struct file_store, closing);
	mapping_close(&file->mapping);
	marker_remove(&file->guard.marker);
	if (file->store.first != &file->store)
		return;
	free(file->guard.record);
	if (file->flush_fd != file->fd)
		close(file->flush_fd);
	close(file->fd);
}

static void free_file(struct job *job)
{
	struct file_store *file = container_of(job, struct file_store, closing);
	workers_destroy(file->workers);
	task_defer(file->store.reactor, file->closed);
	free(file);
}

static void close_file(struct store *store, struct task *closed)
{
	struct file_store *file = file_of(store);
	INVARIANT(!file->guard.writes && list_is_empty(&file->awaiting_marker));
	if (file->ring)
		ring_destroy(file->ring);
	task_cancel(&file->start_writes);
	file->closed = closed;
	file->closing = (struct job){.work = release_file, .done = free_file};
	if (!file->is_marking)
		workers_submit(file->workers, &file->closing);
}

/*
 * io_uring first tries a request on the calling thread. Block devices and the markable file systems then
 * decline what would wait for the device, but FUSE waits, and others may.
 */
static bool may_use_ring(const struct file_traits *traits)
{
	return traits->sector_size || traits->markable;
}

static void use_device(struct file_store *file, struct reactor *reactor)
{
	static const struct ring_handler handler = {.ended = complete, .refused = submit_to_thread};
	file->store.has_fua = file->traits.direct;
	file->reads_inline = !file->traits.direct;
	/* The kernel's completions keep to no virtual clock. */
	if (!reactor->virtual_clock && may_use_ring(&file->traits))
		file->ring = ring_create(reactor, file->fd, file->flush_fd, file->traits.direct, &handler);
	file->store.method = file->ring ? "io_uring" : "threads";
}

static struct store *open_channel(struct store *store, struct reactor *reactor, uint32_t index);

/* `first` is NULL for the first store itself. NULL if memory is short. */
static struct store *create(struct reactor *reactor, int fd, int flush_fd, const struct file_traits *traits,
			    const struct file_store *first, struct length_record *record, uint32_t index)
{
	struct file_store *file = calloc(1, sizeof *file);
	if (file)
		file->workers = workers_create(reactor, may_use_ring(traits) ? THREADS : RING_DEPTH);
	if (!file || !file->workers) {
		free(file);
		return NULL;
	}
	file->fd = fd;
	file->flush_fd = flush_fd;
	file->traits = *traits;
	list_init(&file->writes);
	file->start_writes.run = start_writes;
	for (size_t i = 0; i < WRITE_BATCHES; i++) {
		file->batches[i] = (struct write_batch){{.work = run_batch, .done = end_batch}, .file = file};
		list_init(&file->batches[i].requests);
	}
	static const struct store_ops ops = {submit, grow, close_file, measure, open_channel};
	store_init(&file->store, &ops, reactor, traits->size);
	length_guard_init(&file->guard, fd, traits, record, index);
	file->marking = (struct job){.work = place_marker, .done = marker_placed};
	list_init(&file->awaiting_marker);
	mark_end(file);
	if (traits->in_memory) {
		mapping_open(&file->mapping, first ? &first->mapping : NULL, fd, traits);
		file->store.method = "memory";
	} else {
		use_device(file, reactor);
	}
	file->store.thin = traits->thin;
	file->store.holes_zero = traits->thin && !traits->sector_size;
	return &file->store;
}

/* `first` belongs to another thread, so only its fields that never change are read. */
static struct store *open_channel(struct store *store, struct reactor *reactor, uint32_t index)
{
	const struct file_store *first = file_of(store);
	return create(reactor, first->fd, first->flush_fd, &first->traits, first, first->guard.record, index);
}

struct store *file_store_open(struct reactor *reactor, int fd, int flush_fd, const struct file_traits *traits)
{
	struct length_record *record = length_record_create(1 + traits->more_channels);
	struct store *store =
		record ? create(reactor, fd, flush_fd >= 0 ? flush_fd : fd, traits, NULL, record, 0) : NULL;
	if (store)
		return store;
	free(record);
	close(fd);
	if (flush_fd >= 0)
		close(flush_fd);
	return NULL;
}
