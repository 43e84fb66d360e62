/*
 * The seam between the control plane and the reactors.
 *
 * The control plane submits calls, and each gets exactly one reply. There are no unsolicited events:
 * to learn of something, it leaves a call waiting for it. A call's memory is also its reply's, so no
 * reply can be lost; only log lines may be dropped. Objects are named by handles, never by pointers,
 * and live until their handle is closed. iserd/operations.def lists the operations.
 */
#pragma once

/* No <stdbool.h>: Rust reads these structs from bytes, and not every byte is a bool. */
#include <stddef.h>
#include <stdint.h>

enum iserd_op {
#define OP(NAME, ...) ISERD_OP_##NAME,
#include "iserd/operations.def"
#undef OP
	ISERD_OPS,
};

enum iserd_log_level {
	ISERD_LOG_ERROR,
	ISERD_LOG_WARN,
	ISERD_LOG_INFO,
	ISERD_LOG_DEBUG,
};

enum iserd_carrier {
	ISERD_CARRIER_TCP,   /* no RDMA: the call's descriptor is the connection */
	ISERD_CARRIER_IWARP, /* the built-in iWARP, on the call's descriptor */
	ISERD_CARRIER_VERBS,
	ISERD_CARRIER_SIM,
	ISERD_CARRIER_INFINIBAND, /* verbs on the native connection manager, for connecting only */
};

struct iserd_endpoint {
	uint32_t carrier;  /* enum iserd_carrier */
	uint8_t ip[16];    /* IPv4 takes the first four bytes */
	uint32_t scope_id; /* of a link-local IPv6 address */
	uint16_t port;
	uint8_t is_ipv6;
	uint8_t crc; /* the built-in iWARP asks for CRC32C */
	/* The rest is for verbs alone, since the control plane sets up its own sockets. */
	uint8_t source[16]; /* the local address to connect from, of the same family as `ip` */
	uint8_t has_source;
	uint8_t tos, has_tos;
	/* ISERD_CARRIER_INFINIBAND has these in place of `port`, and GIDs in `ip` and `source`. */
	uint16_t pkey;
	uint64_t service_id;
};

/* What an iSCSI login settled, seen from this end. */
struct iserd_iscsi_params {
	uint32_t max_send_segment, max_recv_segment;
	uint32_t first_burst, max_burst;
	uint8_t header_digest, data_digest, initial_r2t, immediate_data;
};

enum iserd_io_kind {
	ISERD_IO_READ,
	ISERD_IO_WRITE,
	ISERD_IO_FLUSH,
	ISERD_IO_OTHER,
	ISERD_IO_KINDS,
};

/* Bucket n counts latencies under 2^n microseconds that no earlier one took; the last takes the rest. */
#define ISERD_LATENCY_BUCKETS 26

struct iserd_io_counters {
	uint64_t operations, bytes, errors, nanoseconds;
	uint64_t latency[ISERD_LATENCY_BUCKETS];
};

struct iserd_io_stats {
	struct iserd_io_counters kinds[ISERD_IO_KINDS];
	uint64_t in_flight;
};

/* The most operations and bytes in a second. 0: no limit. */
struct iserd_throttle {
	uint64_t iops, bandwidth;
};

/* For how long each of those limits has made I/O wait. */
struct iserd_throttled {
	uint64_t iops, bandwidth;
};

/* The most reactors that one export or target may use. */
#define ISERD_MAX_QUEUES 32

struct iserd_engine;

struct iserd_engine_config {
	uint32_t reactors;
	uint32_t cpu_count; /* reactor n is pinned to cpus[n % cpu_count]; 0 pins none */
	const uint32_t *cpus;
	uint64_t poll_time; /* nanoseconds, like every time here */
	/* No threads: the reactors share one event loop on a virtual clock, which iserd_engine_step turns. */
	uint8_t simulated;
};

struct iserd_request {
	uint64_t token; /* returned in the reply; never 0 */
	uint64_t handle;
	uint32_t reactor;
	uint32_t op;       /* enum iserd_op */
	int fd, second_fd; /* each -1, or a descriptor that the engine takes, whatever the outcome */
	const void *args, *data;
	size_t args_size, data_size;
	void *lent; /* NULL, or memory that is not copied: the call may use it until its reply */
	size_t lent_size;
};

struct iserd_reply {
	uint64_t token;  /* 0 for a log line, whose level is in `error` */
	uint64_t handle; /* of a new object, or 0 */
	uint32_t reactor;
	int error; /* 0, or an errno value, and then `result` is the cause in words */
	const uint8_t *result;
	size_t result_size;
};

/* NULL, with errno set, on failure. */
struct iserd_engine *iserd_engine_start(const struct iserd_engine_config *config);
/* Closes what is still open, waits for that, and frees the engine with its unread replies. */
void iserd_engine_stop(struct iserd_engine *engine);

/* From any thread. Copies `args` and `data`. Returns 0, or an errno value and then there is no reply. */
int iserd_submit(struct iserd_engine *engine, const struct iserd_request *request);
/* Readable while there may be replies; iserd_next_reply clears it on returning NULL. */
int iserd_reply_fd(const struct iserd_engine *engine);
struct iserd_reply *iserd_next_reply(struct iserd_engine *engine);
void iserd_reply_free(struct iserd_reply *reply);

/* Simulated engines only: one turn at time `now`. Returns when the next is due, or UINT64_MAX. */
uint64_t iserd_engine_step(struct iserd_engine *engine, uint64_t now);
