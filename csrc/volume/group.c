/* A group's life, and the mail between its members. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "volume/internal.h"

_Static_assert(ISERD_MAX_QUEUES <= 32, "a set of queues has 32 bits");

/* Handles belong to one reactor, so the members find each other here, by a key. */
static pthread_mutex_t groups_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list groups = {{&groups.head, &groups.head}};

static void read_mail(struct task *task)
{
	struct group_member *member = container_of(task, struct group_member, mail);
	struct list inbox;
	list_init(&inbox);
	pthread_mutex_lock(&member->group->lock);
	struct volume *volume = member->volume;
	unsigned news = member->news;
	list_move_all(&inbox, &member->inbox);
	member->news = 0;
	member->is_posted = false;
	pthread_mutex_unlock(&member->group->lock);

	if (news & NEWS_RANGES)
		writers_recheck(volume);
	if (news & NEWS_POLL)
		shared_flush_poll(&volume->queue);
	if (news & NEWS_LOST_WRITES)
		volume->changed(volume);
	if (news & NEWS_OBSTACLES || volume->closing)
		volume_kick(volume);
	for (struct volume_request *request; (request = list_pop(&inbox, struct volume_request, node));)
		forward_receive(&volume->queue, request);
}

/* With the group's lock. */
static void post(struct group_member *member)
{
	if (!member->is_posted)
		reactor_post(member->volume->queue.reactor, &member->mail);
	member->is_posted = true;
}

void group_tell(struct group_member *member, uint32_t queues, enum group_news news)
{
	struct volume_group *group = member->group;
	pthread_mutex_lock(&group->lock);
	for (struct group_member *other = group->members; other < group->members + group->size; other++) {
		if (other != member && other->volume && queues & 1U << other->index) {
			other->news |= news;
			post(other);
		}
	}
	pthread_mutex_unlock(&group->lock);
}

bool group_pass(struct group_member *to, struct volume_request *request)
{
	struct volume_group *group = to->group;
	pthread_mutex_lock(&group->lock);
	bool is_there = to->volume;
	if (is_there) {
		list_append(&to->inbox, &request->node);
		post(to);
	}
	pthread_mutex_unlock(&group->lock);
	return is_there;
}

void group_publish_routes(struct volume_queue *queue)
{
	struct group_member *member = queue->volume->member;
	if (!member)
		return;
	uint64_t routed = 1ULL << member->index, holding = routed << 32;
	uint64_t now = queue->best && !queue->is_bypassed                ? routed
		       : !queue->hold_expired && !queue->volume->closing ? holding
									 : 0;
	/* Only this thread changes these two bits, and it changes them at once. */
	uint64_t changed = (member->group->serving & (routed | holding)) ^ now;
	if (changed) {
		member->group->serving ^= changed;
		group_tell(member, ALL_QUEUES, NEWS_OBSTACLES);
	}
}

static struct volume_group *create(uint64_t key, uint32_t size)
{
	size_t bytes = sizeof(struct volume_group) + size * sizeof(struct group_member);
	struct volume_group *group = aligned_alloc(CACHE_LINE, bytes);
	if (!group)
		return NULL;
	memset(group, 0, bytes);
	range_table_init(&group->ranges);
	pthread_mutex_init(&group->lock, NULL);
	group->key = key;
	group->size = size;
	for (uint32_t index = 0; index < size; index++) {
		struct group_member *member = &group->members[index];
		member->group = group;
		member->index = index;
		member->mail.run = read_mail;
		list_init(&member->inbox);
	}
	list_append(&groups, &group->node);
	return group;
}

/* The newest come first, since the members of a group join one right after another. */
static struct volume_group *find(uint64_t key)
{
	for (struct list_node *node = groups.head.prev; node != &groups.head; node = node->prev)
		if (container_of(node, struct volume_group, node)->key == key)
			return container_of(node, struct volume_group, node);
	return NULL;
}

int group_join(struct volume *volume)
{
	const struct iserd_volume_group *place = &volume->args.group;
	if (place->size <= 1)
		return 0;
	if (place->size > ISERD_MAX_QUEUES || place->index >= place->size || volume_keeps_journal(volume))
		return EINVAL;
	pthread_mutex_lock(&groups_lock);
	struct volume_group *group = place->index ? find(place->key) : create(place->key, place->size);
	if (group)
		group->references++;
	pthread_mutex_unlock(&groups_lock);
	if (!group)
		return place->index ? EINVAL : ENOMEM;
	INVARIANT(group->size == place->size);
	volume->member = &group->members[place->index];
	volume->counts = &group->counts;
	volume->throttle = &group->throttle;
	pthread_mutex_lock(&group->lock);
	volume->member->volume = volume;
	pthread_mutex_unlock(&group->lock);
	group_publish_routes(&volume->queue);
	return 0;
}

bool group_leave(struct volume *volume)
{
	struct group_member *member = volume->member;
	if (!member)
		return true;
	struct volume_group *group = member->group;
	pthread_mutex_lock(&group->lock);
	bool may_leave = !member->is_posted;
	if (may_leave) {
		member->volume = NULL;
		member->poll_answered = UINT64_MAX;
	}
	pthread_mutex_unlock(&group->lock);
	if (!may_leave)
		return false;
	volume->member = NULL;
	volume->counts = &volume->own_counts;
	volume->throttle = &volume->own_throttle;

	pthread_mutex_lock(&groups_lock);
	bool is_last = --group->references == 0;
	if (is_last)
		list_remove(&group->node);
	pthread_mutex_unlock(&groups_lock);
	if (is_last) {
		range_table_destroy(&group->ranges);
		pthread_mutex_destroy(&group->lock);
		free(group->doubts);
		free(group);
	}
	return true;
}
