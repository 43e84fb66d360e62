/* Arguments and results of the calls on served targets and their LUNs. */
#pragma once

#include "iserd/ceph.h"
#include "iserd/core.h"

#define ISERD_LUNS 16384
#define ISERD_SERIAL_MAX 36
#define ISERD_NAA_MAX 16
#define ISERD_DESIGNATORS_MAX 80

struct iserd_disk_target_args {
	uint64_t id; /* names it for its sessions, on any of its reactors; unique in the process */
	/* The reactors of its further queues. The first queue is on the call's reactor. */
	uint32_t more_queues;
	uint32_t reactors[ISERD_MAX_QUEUES - 1];
};

struct iserd_lun_settings {
	uint64_t size; /* whole blocks; it never shrinks */
	/* EXTENDED COPY reaches only targets of an equal realm, which admit the same initiators. */
	uint8_t realm[32];
	struct iserd_throttle throttle; /* for all initiators together */
	uint8_t read_only, write_cache;
};

/* What other targets may serve of the same store. */
enum iserd_sharing {
	ISERD_UNSHARED,
	ISERD_SHARED_IMAGE,    /* an RBD image, which one gateway owns at a time */
	ISERD_SHARED_SNAPSHOT, /* every gateway serves it, and it has no reservations */
};

struct iserd_lun_args {
	struct iserd_lun_settings settings;
	uint32_t block_size;
	uint32_t physical_block_size;
	uint32_t sector_size; /* a block device's own; 0 for a file */
	uint32_t unmap_granularity;
	uint16_t id;
	uint16_t portal_group; /* the target's; it numbers the target ports */
	uint16_t port_group;   /* for ALUA */
	uint8_t sharing;       /* enum iserd_sharing */
	uint8_t image_id[16];  /* names a shared store, whatever identity the LUN is given */
	uint8_t writable, direct, in_memory, thin, rotational;
	uint8_t markable;           /* on a file system where store/marker.h is known to work */
	uint8_t saves_reservations; /* the caller will answer DISK_LUN_WATCH */
	/* Further descriptors for VPD page 83h. A copy cannot name the LUN by them. */
	uint8_t designators_length, designators[ISERD_DESIGNATORS_MAX];
	uint8_t naa[ISERD_NAA_MAX];     /* its type gives its length. Padded with NULs, like the rest. */
	uint8_t vendor[8], product[16]; /* empty for iserd's own */
	uint8_t serial[ISERD_SERIAL_MAX];
	uint8_t name[256]; /* for the log */
};

enum iserd_lun_cause {
	ISERD_LUN_STUCK, /* the store has had a request for 5 s or more; the rest are its failures */
	ISERD_LUN_FULL,
	ISERD_LUN_WRITE_PROTECTED,
	ISERD_LUN_READ_ERROR,
	ISERD_LUN_WRITE_ERROR,
	ISERD_LUN_CAUSES,
};

/* The latest episode of one cause. */
struct iserd_lun_problem {
	uint64_t count;       /* of failures, or the most requests that were stuck; 0 if it never occurred */
	uint64_t since, last; /* on the reactor's clock */
	uint64_t offset;      /* of the last request that failed */
	int32_t error;        /* its errno value */
	uint32_t ongoing;
};

struct iserd_lun_stats {
	struct iserd_io_stats io;
	int64_t flush_error; /* the errno value of a failed flush, or 0 */
	uint64_t length;     /* of the file or device */
	uint64_t intact;     /* the LUN's size, or less once the store has shrunk: I/O beyond this fails */
	struct iserd_lun_problem problems[ISERD_LUN_CAUSES];
	struct iserd_throttled throttled;
};

/* Of all the sessions that one initiator has, or has had, with a target. */
struct iserd_initiator_stats {
	struct iserd_io_stats io;
	struct iserd_throttled throttled;
	uint32_t sessions;
	uint8_t name[224]; /* ended by a NUL; empty on SRP */
	uint8_t srp_port[16];
};

#define ISERD_REGISTRATIONS_MAX 512
#define ISERD_TRANSPORT_ID_MAX 248

struct iserd_registration {
	uint64_t key;
	uint16_t id_length;
	uint16_t portal_group; /* of the gateway through which it was made; 0 on a LUN that is not shared */
	uint16_t holder, all_ports;
	uint8_t id[ISERD_TRANSPORT_ID_MAX];
};

struct iserd_reservations {
	uint32_t count;
	uint16_t type;       /* 0: not reserved */
	uint16_t persistent; /* APTPL: they survive a power loss, not only a restart of the daemon */
	uint32_t generation;
	uint32_t
		revision; /* of the gateways' record; a change that is yet to be saved has that of its base */
	uint32_t action;  /* the service action of the last change */
	uint32_t unused;  /* aligns the registrations */
};

enum iserd_save_outcome {
	ISERD_SAVE_FAILED,
	ISERD_SAVE_DONE,
	ISERD_SAVE_BUSY, /* nothing has changed, and the initiator should try again */
};

/* The codes of REPORT TARGET PORT GROUPS. */
enum iserd_access_state {
	ISERD_ACCESS_OPTIMIZED = 0x0,
	ISERD_ACCESS_STANDBY = 0x2,
	ISERD_ACCESS_UNAVAILABLE = 0x3,
	ISERD_ACCESS_TRANSITIONING = 0xf,
};

#define ISERD_OTHER_GATEWAYS_MAX 31

struct iserd_port_group {
	uint16_t id;
	uint16_t state; /* enum iserd_access_state */
};

/* What the control plane has learned from Ceph about a shared LUN. */
struct iserd_gateway_view {
	/* Until then no other gateway takes over, or answers a change of reservations, without telling this
	 * one. */
	uint64_t lease_end;
	uint64_t length;         /* of the image */
	uint32_t inactive_state; /* enum iserd_access_state, for whenever the LUN is not active here */
	uint32_t takes_claims;   /* the caller will answer DISK_LUN_NEXT_CLAIM */
	uint32_t other_count;
	struct iserd_port_group others[ISERD_OTHER_GATEWAYS_MAX];
};

struct iserd_gateway_report {
	/* The first request that has timed out since the last activation. Without one, its length is 0. */
	struct iserd_image_range timed_out;
	uint64_t transfers;   /* the reads and writes so far */
	int32_t failure;      /* 0, or the errno value with which the store has stopped by itself */
	uint16_t is_reserved; /* with RESERVE, which no other gateway knows of */
	uint16_t is_aborting; /* an aborted command may still write */
};

struct iserd_simulate_args {
	uint64_t seed, max_delay;
	uint64_t write_delay; /* added for each write that starts from now on */
	uint8_t stalled;
	/* INQUIRY waits for every earlier task, as on a target that ends old sessions after the login. */
	uint8_t orders_inquiries;
	/* No command waits for a lost session's writes. `orders_inquiries` implies this for the others. */
	uint8_t ignores_old_writes;
};
