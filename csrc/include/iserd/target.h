/* Arguments and results of the target's calls. */
#pragma once

#include "iserd/core.h"

enum iserd_protocol {
	ISERD_PROTOCOL_ISER,
	ISERD_PROTOCOL_SRP,
	ISERD_PROTOCOLS,
};

struct iserd_listen_args {
	struct iserd_endpoint endpoint;
	uint32_t protocol; /* enum iserd_protocol */
	uint8_t spreads;   /* PORTAL_ACCEPT may name other reactors than the portal's */
};

struct iserd_addresses {
	struct iserd_endpoint local, remote;
};

/*
 * What an initiator may use. Unless `all_luns`, the call's data lists the LUNs' IDs, each a uint16_t. If
 * `renumbered`, as many numbers follow, under which the initiator sees them.
 */
struct iserd_access {
	struct iserd_throttle throttle; /* for all its sessions together */
	uint8_t read_only, all_luns, renumbered;
	uint8_t is_named; /* it has an entry of its own in `allow` */
};

struct iserd_start_target_args {
	uint64_t disk; /* the ID of a target device that has a queue on the same reactor */
	struct iserd_iscsi_params params;
	struct iserd_access access;
	uint8_t isid[6];
	uint8_t initiator_name[224]; /* in lower case, and ended by a NUL */
};

struct iserd_set_access_args {
	struct iserd_access access;
	uint8_t luns_changed; /* tell the initiator at once */
};
