/* Arguments and results of SRP's calls, in both roles. */
#pragma once

#include "iserd/initiator.h"
#include "iserd/target.h"

#define ISERD_SRP_DIRECT 0x0002
#define ISERD_SRP_INDIRECT 0x0004

enum iserd_srp_rejection {
	ISERD_SRP_ACCEPTED = 0,
	ISERD_SRP_NO_CHANNEL = 0x10000,
	ISERD_SRP_NO_RESOURCES,
	ISERD_SRP_IU_TOO_LARGE,
	ISERD_SRP_NO_SUCH_TARGET,
	ISERD_SRP_BAD_FORMATS,
	ISERD_SRP_NO_MULTI_CHANNEL,
	ISERD_SRP_CHANNEL_LIMIT,
};

/* A login request. */
struct iserd_srp_login {
	uint8_t initiator_port[16], target_port[16];
	uint32_t max_iu;       /* the longest message that the initiator will send */
	uint32_t formats;      /* the descriptors that it needs: ISERD_SRP_DIRECT and ISERD_SRP_INDIRECT */
	uint8_t multi_channel; /* leave its other channels open */
};

struct iserd_srp_connect_args {
	struct iserd_connect_args connect;
	struct iserd_link_timeouts timeouts;
	struct iserd_srp_login login;
};

struct iserd_srp_answer {
	uint32_t rejection;      /* enum iserd_srp_rejection, or any other value of the target's */
	uint32_t formats;        /* that the target supports */
	uint8_t closed_channels; /* the login ended other channels of this initiator port */
};

struct iserd_srp_request {
	struct iserd_srp_login login;
	struct iserd_addresses addresses;
};

struct iserd_srp_start_args {
	uint64_t disk; /* the ID of a target device that has a queue on the same reactor */
	struct iserd_access access;
	uint8_t closed_channels;
};
