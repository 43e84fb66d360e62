/* A SCSI target on simulated stores and a virtual clock, with the test in the transport's place. */
#pragma once

#include "base/bytes.h"
#include "scsi/disk/device.h"
#include "store/sim.h"
#include "support/check.h"
#include "support/loop.h"

#define RIG_BLOCKS 8192U

struct rig_lun {
	struct disk_lun_owner owner;
	struct disk_lun *lun;
	struct store *store;
	struct iserd_lun_args args;
	const struct disk_reservations *unsaved;
	bool saves_slowly; /* the test calls disk_lun_saved, and not rig_settle */
	bool closing, closed;
	int flush_error;
	uint32_t claims; /* how often its owner has been told of one */
};

struct rig_command {
	struct disk_task task;
	struct list_node node;
	bool done, abort_requested;
	uint8_t *data; /* of exactly the task's length, so that the sanitizer sees an overrun */
};

struct rig_barrier {
	struct disk_barrier barrier;
	bool confirmed;
};

/* After rig_setup: LUN 1, and initiators `a` and `b`, which see every LUN and have no unit attention. */
extern struct rig {
	struct reactor *reactor;
	struct disk_target *target;
	struct rig_lun *lun;
	struct disk_nexus *a, *b;
	struct rig_command *last; /* the one most recently started */
	uint32_t queues;          /* of each target; they share its reactor */
} rig;

int rig_setup(void **state);
int rig_teardown(void **state);
#define RIG_TEST(name) static void name(void **state __attribute__((unused)))
#define rig_test(name) cmocka_unit_test_setup_teardown(name, rig_setup, rig_teardown)

/* Runs the tests on targets with one queue, and again with several. */
#define rig_run_tests(tests)                                                                                 \
	(rig.queues = 1, cmocka_run_group_tests(tests, NULL, NULL) ||                                        \
				 (rig.queues = 3, cmocka_run_group_tests(tests, NULL, NULL)))
/* Gives each queue in turn, the first one last. */
struct disk_queue *rig_next_queue(struct disk_target *target);

/* RIG_BLOCKS blocks of 512 bytes. The designator is 0x30, six zeroes and the ID. */
struct iserd_lun_args rig_lun_args(uint16_t id);
/* With no store, a simulated one. NULL if the disk refuses. */
struct rig_lun *rig_open(struct disk_target *target, struct iserd_lun_args args, struct store *store,
			 const void *saved, size_t saved_size);
struct rig_lun *rig_add_lun(uint16_t id);
/* Returns an errno value, or 0 once the change has taken effect. */
int rig_configure(const struct rig_lun *lun, const struct iserd_lun_settings *settings);
void rig_close(struct rig_lun *lun);
void rig_stall(const struct rig_lun *lun, bool stalled);
/* A second target, on a reactor of its own, which rig_settle runs too. */
struct disk_target *rig_other_target(void);

/* With no access, it may do everything. */
struct disk_nexus *rig_login(struct disk_target *target, const char *name, uint8_t isid,
			     const struct disk_access *access);
void rig_logout(struct disk_nexus *nexus);
/* Drains a nexus; rig_logout or the teardown destroys it. */
const struct rig_barrier *rig_drain(struct disk_nexus *nexus);
const struct rig_barrier *rig_manage(struct disk_nexus *nexus, enum disk_function function, uint16_t lun,
				     struct rig_command *command);
void rig_settle(void);

struct cdb {
	uint8_t bytes[SCSI_CDB_MAX];
	uint8_t attribute;
	const void *out;
	uint32_t out_length;
};

#define CDB(...) ((struct cdb){.bytes = {__VA_ARGS__}})
#define TEST_UNIT_READY CDB(0)
/* A CDB of any size with its range in the usual place. */
struct cdb cdb_range(uint8_t opcode, uint8_t options, uint64_t lba, uint32_t blocks);
struct cdb with_data(struct cdb cdb, const void *out, size_t length);
/* Data-out that is one byte over and over. It lasts until the next call. */
struct cdb with_fill(struct cdb cdb, uint8_t byte, size_t length);
/* Blocks of 512 bytes. */
struct cdb cdb_write(uint64_t lba, uint32_t blocks, uint8_t byte);
struct cdb cdb_read(uint64_t lba, uint32_t blocks);
/* PERSISTENT RESERVE OUT. */
struct cdb cdb_reserve(uint8_t action, uint8_t type, uint64_t key, uint64_t action_key, uint8_t flags);

struct place {
	uint8_t lun;
	uint64_t lba;
	uint32_t block_size;
};

#define AT(lun, lba) ((struct place){lun, lba, 512})

/* EXTENDED COPY, with the list identifier 9. */
struct cdb cdb_copy(struct place from, struct place to, uint16_t blocks);

struct rig_command *rig_start(struct disk_nexus *nexus, uint16_t lun, struct cdb cdb);
void rig_execute(struct rig_command *command);
/* Starts, executes and settles; the command may still be waiting. */
struct rig_command *rig_issue(struct disk_nexus *nexus, uint16_t lun, struct cdb cdb);

/* A status, or for CHECK CONDITION the sense key, code and qualifier as 0xKKCCQQ. */
#define OUTCOME_PENDING 0xfe
#define OUTCOME_SILENCE 0xff
uint32_t rig_outcome(const struct rig_command *command);
/* Waits for the command, and gives its outcome. */
uint32_t rig_run(struct disk_nexus *nexus, uint16_t lun, struct cdb cdb);
void rig_clear_attentions(struct disk_nexus *nexus, uint16_t lun);
/* The byte that fills these 512-byte blocks, or -1 if they hold several. */
int rig_content(struct disk_nexus *nexus, uint16_t lun, uint64_t lba, uint32_t blocks);

#define expect_on(nexus, lun, cdb, outcome) assert_int_equal(rig_run(nexus, lun, cdb), outcome)
#define expect(nexus, cdb, outcome) expect_on(nexus, 1, cdb, outcome)
#define expect_content(lba, blocks, byte) assert_int_equal(rig_content(rig.a, 1, lba, blocks), byte)
/* The last command's data-in, from `at` on. */
#define expect_data(at, ...)                                                                                 \
	assert_memory_equal(rig.last->data + (at), ((uint8_t[]){__VA_ARGS__}),                               \
			    sizeof((uint8_t[]){__VA_ARGS__}))
