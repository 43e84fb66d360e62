/*
 * The memory through which a channel's data passes. Linux opens a channel for each CPU, so a host's
 * multi-channel logins share one pool on each queue. A single-channel login has its own, which others cannot
 * exhaust.
 */
#pragma once

#include "scsi/target_buffers.h"
#include "srp/descriptors.h"
#include "srp/target.h"

/* A fetched descriptor table is stored after its command's data. */
#define SRP_POOL_SIZE (DISK_MAX_TRANSFER + SRP_TABLE_MAX)

struct srp_pool {
	struct target_buffers buffers;
	uint32_t channels;

	/* Who shares it. Each path has its own, since a silent path keeps its buffers until it times out. */
	struct list_node node;
	const struct disk_queue *disk;
	uint8_t initiator_port[16];
	struct iserd_endpoint local, remote;
};

/* Once the login request has arrived. Returns 0 or an errno value. srp_pool_leave follows either. */
int srp_pool_join(struct srp_pool **joined, const struct srp_target *channel, const struct disk_queue *disk);
/* The channel holds and awaits no buffer any more. Takes NULL. */
void srp_pool_leave(struct srp_pool *pool);
