/* A served target with two simulated LUNs on the rig, and the steps that any transport can use on it. */
#pragma once

#include "base/bytes.h"
#include "iserd.h"
#include "script.h"

#define RIG_INITIATOR "iqn.2026-01.com.example:fuzz"

/* A fuzz target's own verbs follow these. */
enum disk_verb {
	VERB_COMMAND, /* see struct disk_step; the transport performs it */
	VERB_PASS_TIME,
	VERB_STALL_STORE,
	VERB_SAVE_RESERVATIONS,
	VERB_RECONFIGURE_LUN,
	VERB_CLOSE_LUN,
	DISK_VERBS,
};

enum disk_step_flag {
	STEP_READS = 0x40,
	STEP_WRITES = 0x20,
	STEP_ATTRIBUTE = 0x07,
};

/* How VERB_COMMAND begins. Flips for the transport's header follow, and then any data-out. */
struct disk_step {
	uint8_t repeats, lun, flags;
	uint8_t length[3];
	uint8_t cdb[16];
};

/* How often to send the command. Long transfers find nothing new by repetition, and take long. */
static inline unsigned disk_step_count(const struct disk_step *step)
{
	return 1 + (get_be24(step->length) > 4096 ? step->repeats % 4U : step->repeats);
}

#define DISK_RIG_ID 1

struct disk_rig {
	uint64_t target, luns[2];
};

/* On a rig that has started. */
void disk_rig_start(struct disk_rig *rig);
void disk_rig_perform(const struct disk_rig *rig, enum disk_verb verb, struct step *step);
/* Ends any stall, which would otherwise keep the engine from stopping. */
void disk_rig_resume(const struct disk_rig *rig);

/* Seeds that between them use every kind of command. `begin` adds the first step of each. */
void disk_rig_make_seeds(struct seed *seed, void (*begin)(struct seed *seed, unsigned number));
/* `cdb` and `data` are hex digits. Without `data`, a command that writes sends zeroes. */
void seed_command(struct seed *seed, uint8_t flags, uint32_t length, const char *cdb, const char *data);
