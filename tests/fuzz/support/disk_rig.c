#include "disk_rig.h"

#include <assert.h>

#include "base/bytes.h"
#include "rig.h"
#include "support/iwarp_bytes.h"

#define LUN_SIZE MIB

void disk_rig_start(struct disk_rig *rig)
{
	struct iserd_disk_target_args target = {.id = DISK_RIG_ID};
	rig->target = rig_call(.op = ISERD_OP_DISK_TARGET_CREATE, WITH_ARGS(target));
	for (size_t id = 0; id < ARRAY_SIZE(rig->luns); id++) {
		struct iserd_lun_args lun = {
			.settings = {.size = LUN_SIZE, .write_cache = true},
			.block_size = id ? 4096 : 512,
			.physical_block_size = 4096,
			.unmap_granularity = 4096,
			.id = (uint16_t)id,
			.writable = true,
			.thin = true,
			.saves_reservations = id == 0, /* the other LUN applies each change at once */
			.naa = {0x30, [7] = (uint8_t)id},
			.serial = "fuzz",
		};
		rig->luns[id] = rig_call(.op = ISERD_OP_DISK_LUN_OPEN, .handle = rig->target, WITH_ARGS(lun));
		assert(rig->luns[id]);
	}
}

static void resume(uint64_t lun)
{
	struct iserd_simulate_args store = {0};
	rig_post(.op = ISERD_OP_DISK_LUN_SIMULATE, .handle = lun, WITH_ARGS(store));
}

static void close_lun(uint64_t lun)
{
	resume(lun);
	rig_call(.op = ISERD_OP_CLOSE, .handle = lun);
}

void disk_rig_perform(const struct disk_rig *rig, enum disk_verb verb, struct step *step)
{
	uint8_t setting = step_take_byte(step);
	uint64_t lun = rig->luns[setting >> 7];
	struct iserd_simulate_args store = {.max_delay = setting & 2 ? SECOND : 0, .stalled = setting & 1};
	struct iserd_lun_settings settings = {.size = LUN_SIZE << (setting & 1),
					      .read_only = setting >> 1 & 1,
					      .write_cache = setting >> 2 & 1};
	uint32_t saved = !(setting & 1);
	rig_settle();
	if (verb == VERB_PASS_TIME)
		rig_advance(setting % 64 * SECOND);
	else if (verb == VERB_STALL_STORE)
		rig_call(.op = ISERD_OP_DISK_LUN_SIMULATE, .handle = lun, WITH_ARGS(store));
	else if (verb == VERB_SAVE_RESERVATIONS)
		rig_call(.op = ISERD_OP_DISK_LUN_SAVED, .handle = lun, WITH_ARGS(saved));
	else if (verb == VERB_RECONFIGURE_LUN)
		rig_call(.op = ISERD_OP_DISK_LUN_CONFIGURE, .handle = lun, WITH_ARGS(settings));
	else
		close_lun(lun);
}

void disk_rig_resume(const struct disk_rig *rig)
{
	for (size_t id = 0; id < ARRAY_SIZE(rig->luns); id++)
		resume(rig->luns[id]);
}

void seed_command(struct seed *seed, uint8_t flags, uint32_t length, const char *cdb, const char *data)
{
	static struct wire wire;
	struct disk_step command = {.flags = flags};
	wire.size = 0;
	wire_add_hex(&wire, cdb);
	memcpy(command.cdb, wire.bytes, wire.size);
	wire.size = 0;
	wire_add_hex(&wire, "00");
	wire_add_hex(&wire, data ? data : "");
	put_be24(command.length, data ? wire.size - 1 : length);
	seed_step(seed, seed->rig_verbs + VERB_COMMAND, &command, sizeof command);
	seed_add(seed, wire.bytes, wire.size);
}

#define KEYS(own, other) "00000000000000" own " 00000000000000" other
#define DEVICE(id, block_size)                                                                               \
	"e4000000 01030008 30000000000000" id " 0000000000000000 00000000 00" block_size

/* A command with neither `length` nor `data` moves none. An empty row ends a seed. */
static const struct {
	const char *cdb, *data;
	uint32_t length;
	bool writes;
} commands[] = {
	{"12 0000 00ff", .length = 255},
	{"12 0183 00ff", .length = 255},
	{"12 01b0 00ff", .length = 255},
	{"03 000000 12", .length = 18},
	{"25", .length = 8},
	{"9e10 0000000000000000 00000020", .length = 32},
	{"a0 00 00 000000 00001000", .length = 4096},
	{"a30a 00000000 00000400", .length = 1024},
	{"a30c 80 000000 00004000", .length = 16384},
	{"a30c 02 9e0010 00000400", .length = 1024},
	{"37 0000 00000000 0010", .length = 16},
	{0},
	{"2a 08 00000008 00 0050", .length = 40960, .writes = true},
	{"88 00 0000000000000000 00000100", .length = 131072},
	{"0a 000001 01", .length = 512, .writes = true},
	{"a8 00 00000001 00000001", .length = 512},
	{.cdb = "35"},
	{"2e 02 00000000 00 0002", .length = 1024, .writes = true},
	{"2f 02 00000000 00 0002", .length = 1024, .writes = true},
	{"89 00 0000000000000004 000000 01", .length = 1024, .writes = true},
	{"8b 00 0000000000000004 00000001", .length = 512, .writes = true},
	{0},
	{"93 08 0000000000000010 00000020", .length = 512, .writes = true},
	{"42 000000000000 0028", .data = "0026 0020 00000000 0000000000000008 00000010 00000000"
					 "0000000000000100 00000008 00000000"},
	{"9e12 0000000000000000 00000100", .length = 256},
	{.cdb = "1b 000000 00"},
	{.cdb = "1b 000000 01"},
	{0},
	{"1a 00 3f 00 ff", .length = 255},
	{"5a 10 7f ff 000000 0400", .length = 1024},
	{"15 10 0000 18", .data = "00000000 0812 0000 0000 0000 0000 0000 0000 0000 0000 0000"},
	{"55 10 0000000000 001c",
	 .data = "0000 0000 0000 0008 00000800 00000200 0a0a 0400 0000 0000 0000 0000"},
	{.cdb = "16"},
	{.cdb = "17"},
	{0},
	{"5f00 00 0000 00000018", .data = KEYS("00", "01") "00000000 00000000"},
	{"5f01 05 0000 00000018", .data = KEYS("01", "00") "00000000 00000000"},
	{"5e03 0000000000 1000", .length = 4096},
	{"5f07 00 0000 00000048",
	 .data = KEYS("01", "02") "0000 0001 00000030 4500002c"
				  "69716e2e323032362d30312e636f6d2e783a62 2c692c3078 303030303030303030303031"
				  "0000000000000000"},
	{"5f05 03 0000 00000018", .data = KEYS("01", "02") "00000000 00000000"},
	{"5f02 03 0000 00000018", .data = KEYS("01", "00") "00000000 00000000"},
	{"5f06 00 0000 00000018", .data = KEYS("00", "03") "00000000 01000000"},
	{0},
	{"8300 0000000000000000 0000006c",
	 .data = "01000040 00000000 0000001c 00000000" DEVICE("00", "000200")
		 DEVICE("01", "001000") "02000018 00000001 0000 0010 0000000000000000 0000000000000001"},
	{"8400 01 00000000000000 00000020", .length = 32},
	{"8403 00 00000000000000 00000040", .length = 64},
	{0},
};

void disk_rig_make_seeds(struct seed *seed, void (*begin)(struct seed *seed, unsigned number))
{
	for (unsigned row = 0, number = 0; row < ARRAY_SIZE(commands); row++) {
		begin(seed, number++);
		/* Either may take a new session's unit attention. */
		seed_command(seed, 0, 0, "00", NULL);
		seed_command(seed, 0, 0, "00", NULL);
		for (; commands[row].cdb; row++) {
			bool writes = commands[row].writes || commands[row].data;
			uint8_t flags = writes ? STEP_WRITES : commands[row].length ? STEP_READS : 0;
			seed_command(seed, flags, commands[row].length, commands[row].cdb,
				     commands[row].data);
		}
		seed_step(seed, seed->rig_verbs + VERB_SAVE_RESERVATIONS, NULL, 0);
		seed_finish(seed);
	}
}
