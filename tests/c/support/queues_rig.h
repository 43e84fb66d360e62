/*
 * Two SCSI targets with a queue on each of several real reactors. A test's body runs on every reactor's
 * thread, as one host. Whenever a host waits, its reactor turns.
 */
#pragma once

#include "support/disk_rig.h"

#define HOSTS 3
#define QUEUES_BLOCKS 2048U

enum store_kind {
	ON_TMPFS,
	ON_DISK,
	ON_GATED, /* memory with a volatile cache, whose writes take a few turns and can be held */
};

struct host {
	uint32_t index; /* of its queues; host 0 is also the administrator */
	struct reactor *reactor;
	struct disk_nexus *nexus; /* with target 0, and no unit attention at first */
	uint32_t meetings;
};

struct shared_lun {
	struct disk_lun_owner owner;
	struct disk_lun *lun;
	struct task save;
	bool is_ready, is_closing, is_closed;
	int fd; /* of a file */

	/* Of a gated store. */
	atomic_bool holds_writes;
	atomic_uint writes_in_store, unflushed_writes;
	atomic_int flush_error;
};

/* LUN n + 1 is on target n. */
extern struct shared_lun shared_luns[2];

void run_on_every_queue(enum store_kind kind, void (*body)(struct host *host));
#define host_await(host, condition) loop_until((host)->reactor, condition)
/* Returns once every host has called it. */
void hosts_meet(struct host *host);

struct disk_nexus *host_login(struct host *host, uint32_t target, const char *name);
void host_drain(struct disk_nexus *nexus, struct rig_barrier *drain);
/* Waits for the drain, and destroys the nexus. */
void host_finish_logout(struct host *host, struct disk_nexus *nexus, const struct rig_barrier *drain);
void host_logout(struct host *host, struct disk_nexus *nexus);
void host_manage(struct host *host, enum disk_function function, struct rig_barrier *barrier);

/* A command to the only LUN of a target. `data` has its data-in, or a copy of its data-out. */
struct host_command {
	struct rig_command command;
	uint8_t data[4096];
};

void host_issue(struct host_command *issued, struct disk_nexus *nexus, uint16_t lun, struct cdb cdb);
/* These give a rig_outcome. */
uint32_t host_outcome(struct host *host, const struct host_command *issued);
uint32_t host_run(struct host *host, struct cdb cdb);
/* A WRITE of one block that starts with this number. It lasts until the thread's next call. */
struct cdb cdb_write_number(uint64_t lba, uint64_t number);
uint64_t host_read_number(struct host *host, uint64_t lba);

/* For host 0. Each returns once it has taken effect. */
void host_configure(struct host *host, const struct iserd_lun_settings *settings);
void host_close_lun(struct host *host, struct shared_lun *lun);
