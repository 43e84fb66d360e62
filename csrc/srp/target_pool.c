#include "srp/target_pool.h"

#include <errno.h>
#include <stdlib.h>

/* All the channels of a disk's queue are on its reactor's thread. */
static _Thread_local struct list shared_pools;

static bool same_address(const struct iserd_endpoint *one, const struct iserd_endpoint *other)
{
	return one->carrier == other->carrier && one->is_ipv6 == other->is_ipv6 &&
	       one->scope_id == other->scope_id && memcmp(one->ip, other->ip, sizeof one->ip) == 0;
}

/* A pool of which a stuck store keeps a part gets no new channels. */
static struct srp_pool *find(const struct srp_target *channel, const struct disk_queue *disk)
{
	if (!list_is_linked(&shared_pools.head))
		list_init(&shared_pools);
	list_for_each(pool, &shared_pools, struct srp_pool, node)
		if (pool->disk == disk && !pool->buffers.overdue &&
		    same_address(&pool->local, &channel->fabric->local) &&
		    pool->local.port == channel->fabric->local.port &&
		    same_address(&pool->remote, &channel->fabric->remote) &&
		    memcmp(pool->initiator_port, channel->request.login.initiator_port,
			   sizeof pool->initiator_port) == 0)
			return pool;
	return NULL;
}

int srp_pool_join(struct srp_pool **joined, const struct srp_target *channel, const struct disk_queue *disk)
{
	struct srp_pool *found = channel->request.login.multi_channel ? find(channel, disk) : NULL;
	struct srp_pool *pool = *joined = found ? found : calloc(1, sizeof *pool);
	if (!pool)
		return ENOMEM;
	pool->channels++;
	if (found)
		return 0;
	pool->disk = disk;
	memcpy(pool->initiator_port, channel->request.login.initiator_port, sizeof pool->initiator_port);
	pool->local = channel->fabric->local;
	pool->remote = channel->fabric->remote;
	int error = target_buffers_init(&pool->buffers, SRP_POOL_SIZE);
	if (!error && channel->request.login.multi_channel)
		list_append(&shared_pools, &pool->node);
	return error;
}

void srp_pool_leave(struct srp_pool *pool)
{
	if (!pool || --pool->channels)
		return;
	list_remove(&pool->node);
	target_buffers_destroy(&pool->buffers);
	free(pool);
}
