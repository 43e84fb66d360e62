/* The queues of one export on real threads. It is most useful under ThreadSanitizer: `make test-tsan`. */
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

#include "base/bytes.h"
#include "support/check.h"
#include "support/loop.h"
#include "support/volume_rig.h"

#define QUEUES 3
#define DEPTH 8
#define BLOCK ISERD_MAX_BLOCK_SIZE
#define BLOCKS (RIG_DISK_SIZE / BLOCK)

struct queue {
	pthread_t thread;
	struct volume_rig *rig;
	struct rig_request requests[DEPTH];
	uint64_t zeroed[BLOCKS];
	unsigned errors, clashes, forwarded;
};

static struct queue queues[QUEUES];
static unsigned requests_each;
static atomic_uint busy_queues;
/* No lock guards these, so only the order between queues keeps them right. */
static uint64_t zeroed[BLOCKS];
static volatile bool is_being_written[BLOCKS];

static void execute(struct queue *queue, struct scsi_command *command)
{
	if (command->cdb[0] == SCSI_WRITE_SAME_16) {
		uint64_t first = get_be64(command->cdb + 2), end = first + get_be32(command->cdb + 10);
		for (uint64_t block = first; block < end; block++) {
			queue->clashes += is_being_written[block];
			is_being_written[block] = true;
		}
		sched_yield();
		for (uint64_t block = first; block < end; block++) {
			zeroed[block]++;
			is_being_written[block] = false;
		}
	}
	command->status = SCSI_GOOD;
	volume_rig_answer(queue->rig, 0, command);
}

static void on_done(struct block_request *block)
{
	container_of(block, struct rig_request, request.block)->done = true;
}

static void submit(struct queue *queue, struct rig_request *request)
{
	struct random *random = &queue->rig->random;
	uint64_t first = random_below(random, BLOCKS);
	uint64_t count = 1 + random_below(random, random_below(random, 8) ? 1 : BLOCKS - first);
	bool flushes = !random_below(random, 16);
	for (uint64_t block = first; block < first + count && !flushes; block++)
		queue->zeroed[block]++;
	request->done = false;
	request->request.block = (struct block_request){.op = flushes ? BLOCK_FLUSH : BLOCK_ZERO,
							.offset = first * BLOCK,
							.length = count * BLOCK,
							.done = on_done};
	volume_submit(&queue->rig->volume.queue, &request->request);
}

static void *run_queue(void *argument)
{
	struct queue *queue = argument;
	struct volume_rig *rig = queue->rig;
	silence_log();
	for (unsigned sent = 0, ended = 0; busy_queues;) {
		for (struct rig_request *request = queue->requests; request < queue->requests + DEPTH;
		     request++) {
			if (request->done) {
				request->done = false;
				request->request.block.done = NULL;
				queue->errors += request->request.block.error != 0;
				busy_queues -= ++ended == requests_each;
			}
			if (!request->request.block.done && sent < requests_each) {
				sent++;
				submit(queue, request);
			}
		}
		loop_settle(rig->reactor);
		queue->forwarded += rig->volume.queue.forwarded;
		struct scsi_command *command = volume_rig_pending(rig, 0);
		if (command)
			execute(queue, command);
		else
			sched_yield();
	}
	volume_close(&rig->volume);
	while (!rig->closed)
		loop_settle(rig->reactor);
	return NULL;
}

/* The last queue has no route, so the others serve its requests too. */
static void writes_to_one_block_never_run_together(void **state)
{
	(void)state;
	struct iserd_volume_args args = volume_rig_args(BLOCK);
	requests_each = getenv("ISERD_SOAK") ? 200000 : 3000;
	busy_queues = QUEUES;
	for (uint32_t index = 0; index < QUEUES; index++) {
		args.group = (struct iserd_volume_group){.key = 1, .index = index, .size = QUEUES};
		queues[index].rig = volume_rig_create(&args);
		queues[index].rig->random = (struct random){index + 1};
	}
	volume_rig_cut(queues[QUEUES - 1].rig, 0);
	for (struct queue *queue = queues; queue < queues + QUEUES; queue++)
		assert_int_equal(pthread_create(&queue->thread, NULL, run_queue, queue), 0);
	uint64_t expected[BLOCKS] = {0};
	for (struct queue *queue = queues; queue < queues + QUEUES; queue++) {
		assert_int_equal(pthread_join(queue->thread, NULL), 0);
		assert_int_equal(queue->errors + queue->clashes, 0);
		for (uint32_t block = 0; block < BLOCKS; block++)
			expected[block] += queue->zeroed[block];
		volume_rig_destroy(queue->rig);
	}
	assert_memory_equal(zeroed, expected, sizeof expected);
	assert_true(queues[QUEUES - 1].forwarded);
}

int main(void)
{
	const struct CMUnitTest tests[] = {cmocka_unit_test(writes_to_one_block_never_run_together)};
	return cmocka_run_group_tests(tests, NULL, NULL);
}
