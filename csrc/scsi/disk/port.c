#include "scsi/disk/port.h"

#include <ctype.h>
#include <stdio.h>

#include "base/bytes.h"

#define ISCSI_PORT_FORMAT (0x40 | PROTOCOL_ISCSI)
#define NAME_MAX_LENGTH 223
#define SEPARATOR ",i,0x"
#define ISID_DIGITS 12
#define SUFFIX_LENGTH (sizeof SEPARATOR - 1 + ISID_DIGITS)
#define SRP_ID_LENGTH 24

static void put_iscsi_header(struct disk_port *port, size_t text_length)
{
	port->length = (uint16_t)max64(align_up(4 + text_length + 1, 4), 24);
	port->id[0] = ISCSI_PORT_FORMAT;
	put_be16(port->id + 2, port->length - 4);
}

void disk_port_iscsi(struct disk_port *port, const char *name, const uint8_t isid[6])
{
	*port = (struct disk_port){0};
	int length = snprintf((char *)port->id + 4, sizeof port->id - 4, "%.*s" SEPARATOR "%04x%08x",
			      NAME_MAX_LENGTH, name, get_be16(isid), get_be32(isid + 2));
	put_iscsi_header(port, (size_t)length);
}

void disk_port_srp(struct disk_port *port, const uint8_t port_id[16])
{
	*port = (struct disk_port){.length = SRP_ID_LENGTH, .id = {PROTOCOL_SRP}};
	memcpy(port->id + 8, port_id, 16);
}

bool port_is(const struct disk_port *port, const uint8_t *id, uint32_t length)
{
	return port->length == length && memcmp(port->id, id, length) == 0;
}

bool ports_share_initiator(const struct disk_port *a, const struct disk_port *b)
{
	if (a->id[0] != ISCSI_PORT_FORMAT)
		return port_is(a, b->id, b->length);
	size_t length = strlen((const char *)a->id + 4);
	return b->id[0] == ISCSI_PORT_FORMAT && strlen((const char *)b->id + 4) == length &&
	       memcmp(a->id + 4, b->id + 4, length - ISID_DIGITS) == 0;
}

void port_name_initiator(const struct disk_port *port, struct iserd_initiator_stats *stats)
{
	_Static_assert(sizeof stats->name > NAME_MAX_LENGTH, "any name fits, with a NUL");
	if (port->id[0] == ISCSI_PORT_FORMAT)
		memcpy(stats->name, port->id + 4, strlen((const char *)port->id + 4) - SUFFIX_LENGTH);
	else
		memcpy(stats->srp_port, port->id + 8, sizeof stats->srp_port);
}

static bool parse_iscsi(struct disk_port *port, const char *text, size_t room)
{
	size_t length = strnlen(text, room);
	if (length == room || length <= SUFFIX_LENGTH || length > NAME_MAX_LENGTH + SUFFIX_LENGTH)
		return false;
	*port = (struct disk_port){0};
	char *lowered = (char *)port->id + 4;
	for (size_t i = 0; i < length; i++)
		lowered[i] = (char)tolower((unsigned char)text[i]);
	put_iscsi_header(port, length);
	return memcmp(lowered + length - SUFFIX_LENGTH, SEPARATOR, sizeof SEPARATOR - 1) == 0 &&
	       strspn(lowered + length - ISID_DIGITS, "0123456789abcdef") == ISID_DIGITS;
}

bool port_parse(struct disk_port *port, const uint8_t *id, uint32_t length)
{
	if (length < SRP_ID_LENGTH)
		return false;
	if (id[0] == ISCSI_PORT_FORMAT)
		return parse_iscsi(port, (const char *)id + 4, min32(get_be16(id + 2), length - 4));
	disk_port_srp(port, id + 8);
	return id[0] == PROTOCOL_SRP;
}
