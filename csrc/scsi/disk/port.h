/* Initiator ports by their TransportIDs (SPC-4 7.6.4), and the target ports that they talk to. */
#pragma once

#include "iserd/disk.h"
#include "scsi/disk/disk.h"

#define PROTOCOL_SRP 4
#define PROTOCOL_ISCSI 5

bool port_is(const struct disk_port *port, const uint8_t *id, uint32_t length);
bool ports_share_initiator(const struct disk_port *a, const struct disk_port *b);
/* Fills in the name or the port ID, which are zeroed. */
void port_name_initiator(const struct disk_port *port, struct iserd_initiator_stats *stats);
/* From a TransportID that an initiator wrote. False unless it names one port. */
bool port_parse(struct disk_port *port, const uint8_t *id, uint32_t length);

static inline uint8_t port_protocol(const uint8_t *transport_id)
{
	return transport_id[0] & 0x0f;
}

/* All portals of one protocol make up one target port. The first portal group has the ports 1 and 2. */
static inline uint16_t relative_port(uint8_t protocol, uint16_t portal_group)
{
	return (uint16_t)(2 * max32(portal_group, 1) - (protocol != PROTOCOL_SRP));
}
