/* INQUIRY and its vital product data (SPC-4 7.8, SBC-3 6.6). */
#include "scsi/disk/commands/handlers.h"
#include "scsi/disk/hold.h"
#include "scsi/disk/port.h"

#define VENDOR "iserd   "
#define PRODUCT "Disk            "
#define REVISION "0001"
#define NO_DEVICE 0x7f
#define EXPLICIT_PORT_GROUPS 0x20
#define PAGE_MAX 128

/* Keeps the default if `text` is empty. */
static void put_name(uint8_t *field, const uint8_t *text, size_t length)
{
	for (size_t i = 0; text[0] && i < length; i++)
		field[i] = text[i] ? text[i] : ' ';
}

static bool answer_standard(struct disk_task *task)
{
	enum {
		SAM_5 = 0x00a0,
		SPC_4 = 0x0460,
		SBC_3 = 0x04c0,
		SRP = 0x0940,
		ISCSI = 0x0960
	};
	uint8_t data[96] = {
		[0] = task->lun ? 0 : NO_DEVICE,
		[2] = 0x06, /* SPC-4 */
		[3] = 0x12, /* hierarchical LUNs; this format */
		[4] = sizeof data - 5,
		[5] = 0x18, /* implicit port groups; third-party copy */
		[6] = 0x10, /* several ports */
		[7] = 0x02, /* command queuing */
	};
	static const char identification[] = VENDOR PRODUCT REVISION;
	memcpy(data + 8, identification, sizeof identification - 1);
	if (task->lun) {
		const struct iserd_lun_args *args = &task->lun->args;
		put_name(data + 8, args->vendor, sizeof args->vendor);
		put_name(data + 16, args->product, sizeof args->product);
		if (args->sharing == ISERD_SHARED_IMAGE)
			data[5] |= EXPLICIT_PORT_GROUPS;
	}
	put_be16(data + 58, SAM_5);
	put_be16(data + 60, port_protocol(task->nexus->port.id) == PROTOCOL_SRP ? SRP : ISCSI);
	put_be16(data + 62, SPC_4);
	put_be16(data + 64, SBC_3);
	return disk_task_reply(task, data, sizeof data);
}

/* Each page fills in what follows its four-byte header, and returns its whole length. */
static size_t list_pages(const struct disk_task *task, uint8_t *page);

static size_t serial_number(const struct disk_task *task, uint8_t *page)
{
	const uint8_t *serial = task->lun->args.serial;
	size_t length = strnlen((const char *)serial, ISERD_SERIAL_MAX);
	memcpy(page + 4, serial, length);
	return 4 + length;
}

static uint8_t *put_designator(uint8_t *at, uint8_t coding, uint8_t type, const uint8_t *value, size_t length)
{
	at[0] = coding;
	at[1] = type;
	at[3] = (uint8_t)length;
	memcpy(at + 4, value, length);
	return at + 4 + length;
}

static size_t device_identification(const struct disk_task *task, uint8_t *page)
{
	enum {
		BINARY = 1,
		RELATIVE_PORT = 4,
		GROUP = 5,
		OF_PORT = 0x90
	};
	const struct disk_lun *lun = task->lun;
	const uint8_t *port = task->nexus->port.id;
	uint8_t port_coding = (uint8_t)(port[0] << 4 | BINARY);
	/* As a rule the unit has one designator. With several, the kernel and udev may name it differently.
	 */
	uint8_t *at =
		put_designator(page + 4, BINARY, DESIGNATOR_NAA, lun->args.naa, naa_length(lun->args.naa));
	size_t more = min32(lun->args.designators_length, ISERD_DESIGNATORS_MAX);
	memcpy(at, lun->args.designators, more);
	at += more;
	uint8_t number[4];
	put_be32(number, relative_port(port_protocol(port), lun->args.portal_group));
	at = put_designator(at, port_coding, OF_PORT | RELATIVE_PORT, number, sizeof number);
	put_be32(number, lun->args.port_group);
	at = put_designator(at, port_coding, OF_PORT | GROUP, number, sizeof number);
	return (size_t)(at - page);
}

static size_t block_limits(const struct disk_task *task, uint8_t *page)
{
	const struct disk_lun *lun = task->lun;
	page[4] = 0x01; /* WRITE SAME of no blocks is refused, rather than taken to mean the whole disk */
	page[5] = COMPARE_AND_WRITE_BLOCKS;
	put_be16(page + 6, (uint16_t)(max32(lun->args.physical_block_size, ARENA_PAGE) >> lun->block_shift));
	put_be32(page + 8, DISK_MAX_TRANSFER >> lun->block_shift);
	if (lun->store->thin) {
		put_be32(page + 20, UNMAP_BLOCKS);
		put_be32(page + 24, UNMAP_DESCRIPTORS);
		put_be32(page + 28, max32(lun->args.unmap_granularity >> lun->block_shift, 1));
		page[32] = 0x80; /* granules start at block 0 */
	}
	put_be64(page + 36, WRITE_SAME_BLOCKS);
	return 64;
}

static size_t characteristics(const struct disk_task *task, uint8_t *page)
{
	page[5] = !task->lun->args.rotational; /* the rotation rate: 0 is unreported, and 1 is none */
	return 64;
}

static size_t provisioning(const struct disk_task *task, uint8_t *page)
{
	enum {
		BY_UNMAP = 0x80,
		BY_WRITE_SAME = 0x60,
		READS_ZEROES = 0x04,
		THIN = 2
	};
	const struct store *store = task->lun->store;
	if (store->thin) {
		page[5] = BY_UNMAP | BY_WRITE_SAME | (store->holes_zero ? READS_ZEROES : 0);
		page[6] = THIN;
	}
	return 8;
}

/* iserd's own page, by which its initiator fences the sessions of another gateway. docs/scsi.md has the
 * format. */
static size_t gateway(const struct disk_task *task, uint8_t *page)
{
	static const char signature[16] = "iserd gateway";
	const struct disk_lun *lun = task->lun;
	memcpy(page + 4, signature, sizeof signature);
	memcpy(page + 20, lun->args.image_id, sizeof lun->args.image_id);
	put_be16(page + 36, lun->args.portal_group);
	page[38] = gateway_is_confirmed_owner(lun);
	return 40;
}

/* Only a gateway has the last one. */
static const struct {
	uint8_t code;
	size_t (*fill)(const struct disk_task *task, uint8_t *page);
} pages[] = {
	{0x00, list_pages},   {0x80, serial_number},   {0x83, device_identification},
	{0xb0, block_limits}, {0xb1, characteristics}, {0xb2, provisioning},
	{0xe5, gateway},
};

static size_t page_count(const struct disk_task *task)
{
	return task->lun ? ARRAY_SIZE(pages) - (task->lun->args.sharing != ISERD_SHARED_IMAGE) : 1;
}

static size_t list_pages(const struct disk_task *task, uint8_t *page)
{
	for (size_t i = 0; i < page_count(task); i++)
		page[4 + i] = pages[i].code;
	return 4 + page_count(task);
}

void disk_lun_order_inquiries(struct disk_lun *lun, bool orders)
{
	queue_lock_all(lun_first_queue(lun));
	lun->orders_inquiries = orders;
	queue_unlock(lun_first_queue(lun));
}

bool inquiry_decode(struct disk_task *task)
{
	if (hold_spares(task))
		task->attribute = DISK_HEAD_OF_QUEUE;
	else if (task->lun && task->lun->orders_inquiries)
		task->attribute = DISK_ORDERED;
	return true;
}

bool inquiry_run(struct disk_task *task)
{
	bool vital = task->cdb[1] & 0x01;
	uint8_t code = task->cdb[2];
	if (!vital && !code)
		return answer_standard(task);
	for (size_t i = 0; vital && i < page_count(task); i++) {
		if (pages[i].code != code)
			continue;
		uint8_t page[PAGE_MAX] = {task->lun ? 0 : NO_DEVICE, code};
		size_t length = pages[i].fill(task, page);
		put_be16(page + 2, (uint16_t)(length - 4));
		return disk_task_reply(task, page, length);
	}
	return task->lun ? refuse_cdb_field(task, 2) : refuse(task, SENSE_NO_SUCH_LUN);
}
