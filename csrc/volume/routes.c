/* Which of a queue's paths is used, and how long requests wait when there is none. */
#include <inttypes.h>

#include "volume/internal.h"

/* The time that validating a path or logging in again may take. That is no outage, even if `hold` is 0. */
#define PROBE_GRACE (10 * SECOND)
/* Between probes that failed commands ask for, while their path stays up. */
#define PROBE_INTERVAL (5 * SECOND)

/* The first that any route has decides which are used. The rank comes second. */
enum grade {
	GRADE_WELL,
	GRADE_SICK,
	GRADE_COMPARED,
	GRADE_MUTE,
};

static void on_hold_expired(struct timer *timer)
{
	struct volume_queue *queue = container_of(timer, struct volume_queue, hold_timer);
	queue->hold_expired = true;
	group_publish_routes(queue);
	if (!queue->volume->member || !group_may_serve(queue->volume->member))
		log_error("export %s: no path for longer than hold; I/O fails until one returns",
			  queue->volume->name);
	volume_kick(queue->volume);
}

void routes_start_hold(struct volume_queue *queue, uint64_t at_least)
{
	queue->hold_expired = false;
	group_publish_routes(queue);
	if (!queue->volume->closing)
		timer_start(queue->reactor, &queue->hold_timer, max64(queue->volume->args.hold, at_least));
}

static enum grade grade_of(const struct route *route)
{
	const struct health *health = &route->health;
	return health->mute                  ? GRADE_MUTE
	       : health->comparison.running  ? GRADE_COMPARED
	       : health->state == ROUTE_SICK ? GRADE_SICK
					     : GRADE_WELL;
}

/* The route in use is left only for one that is clearly better, since a move may start a replay. */
static uint64_t cost_of(const struct volume_queue *queue, const struct route *route)
{
	return (route->health.cost + MILLISECOND) << (route != queue->best);
}

bool routes_prefer(const struct volume_queue *queue, const struct route *route, const struct route *other)
{
	if (grade_of(route) != grade_of(other))
		return grade_of(route) < grade_of(other);
	if (grade_of(route) != GRADE_WELL && cost_of(queue, route) != cost_of(queue, other))
		return cost_of(queue, route) < cost_of(queue, other);
	return route->rank < other->rank;
}

/* Sets `best`, `carriers`, `confirming`, `reads_ahead` and `avoided`. */
static void choose_carriers(struct volume_queue *queue)
{
	struct route *best = NULL;
	for_each_route(route, queue)
		if (route->up && (!best || routes_prefer(queue, route, best)))
			best = route;
	queue->best = best;
	queue->carriers = 0;
	queue->confirming = false;
	queue->reads_ahead = true;
	uint8_t avoided = 0;
	for_each_route(route, queue) {
		if (route == best ||
		    (route->up && grade_of(route) == GRADE_WELL && route->rank == best->rank)) {
			queue->carriers |= route_bit(route);
			queue->confirming |= route->unconfirmed;
			queue->reads_ahead &= !route->unconfirmed || route->swap_check.is_awaited;
		} else if (route->health.state == ROUTE_SICK) {
			avoided |= route_bit(route);
		}
	}
	if (avoided != queue->avoided) {
		queue->avoided = avoided;
		queue->volume->changed(queue->volume);
	}
}

static void choose_best(struct volume_queue *queue, uint64_t grace)
{
	bool had_one = queue->best;
	choose_carriers(queue);
	if (queue->best) {
		timer_stop(&queue->hold_timer);
		queue->hold_expired = false;
		group_publish_routes(queue);
	} else if (had_one) {
		routes_start_hold(queue, grace);
	}
	volume_kick(queue->volume);
}

void routes_reconsider(struct volume_queue *queue)
{
	uint8_t before = queue->carriers;
	choose_carriers(queue);
	if (!(before & ~queue->carriers))
		return;
	/* The route that is left may lead to a controller that has failed, and taken its cache with it. */
	volume_suspect_restart(queue->volume);
	for_each_route(route, queue)
		if (route->up && (before & ~queue->carriers & route_bit(route)))
			block_path_recall(queue->paths, route->index);
}

struct route *routes_least_loaded(struct volume_queue *queue)
{
	struct route *chosen = queue->best;
	uint32_t least = UINT32_MAX;
	for (unsigned left = queue->carriers; left; left &= left - 1) {
		uint32_t index = (uint32_t)__builtin_ctz(left), load = block_path_load(queue->paths, index);
		if (load < least) {
			least = load;
			chosen = &queue->routes[index];
		}
	}
	return chosen;
}

void routes_probe_meanwhile(struct volume_queue *queue, const struct route *route)
{
	if (!route->up || queue->reactor->now < queue->next_probe_at)
		return;
	queue->next_probe_at = queue->reactor->now + PROBE_INTERVAL;
	queue->volume->invalidated(queue->volume, route->index);
}

void volume_suspect_restart(struct volume *volume)
{
	volume->epoch++;
	journal_rewind(&volume->journal);
	volume_kick(volume);
}

static void report_unflushed(struct volume_queue *queue)
{
	struct volume *volume = queue->volume;
	if (!cache_may_hold_writes(volume) || volume_keeps_journal(volume))
		return;
	uint64_t done = volume_writes_done(volume);
	uint64_t count = done - min64(done, max64(volume->counts->flushed,
						  raise_to(&volume->counts->warned_of, done)));
	if (!count)
		return;
	queue->stats.unflushed_writes += count;
	log_warn("export %s: %" PRIu64 " acknowledged writes were unflushed when a path went down; if the "
		 "target restarted they may be lost (durability = \"fua\" or \"replay\" prevents that)",
		 volume->name, count);
}

void routes_take_down(struct volume_queue *queue, struct route *route, enum block_path_end why)
{
	route->up = route->swap_check.is_awaited = false;
	health_route_down(queue, route, why == PATH_LOST);
	if (route->wrote && (why == PATH_LOST || why == PATH_LOGGED_OUT)) {
		route->wrote = false;
		report_unflushed(queue);
	}
	volume_suspect_restart(queue->volume);
	/* A logout that the target asked for is followed by a login. */
	choose_best(queue, why == PATH_CHANGED || why == PATH_LOGGED_OUT ? PROBE_GRACE : 0);
	if (why == PATH_CHANGED)
		queue->volume->invalidated(queue->volume, route->index);
}

static void on_path_down(void *user, uint32_t index, enum block_path_end why)
{
	struct volume_queue *queue = user;
	struct route *route = &queue->routes[index];
	INVARIANT(route->up != route->drain.is_open);
	bool has_drained = route->drain.is_open && why == PATH_CLOSED;
	route->drain.is_open = false;
	if (!has_drained)
		routes_take_down(queue, route, why);
}

void routes_confirm(struct volume_queue *queue, struct route *route)
{
	if (route->unconfirmed)
		queue->active_at = queue->reactor->now;
	route->unconfirmed = false;
	route->health.unconfirmed_ticks = 0;
	choose_best(queue, 0);
}

void volume_set_route(struct volume_queue *queue, uint32_t index, uint32_t rank)
{
	struct route *route = &queue->routes[index];
	bool was_down = !route->up;
	if (was_down) {
		queue->active_at = queue->reactor->now;
		/* The target may run another release by now. */
		queue->volume->cache.lacks_flush = false;
		volume_suspect_restart(queue->volume);
	}
	route->rank = rank;
	route->up = true;
	route->drain.is_open = route->drain.has_flushed = false;
	/* The owner knows nothing of a swap check, so its word may date from before the pause. */
	if (route->swap_check.is_awaited)
		choose_best(queue, 0);
	else
		routes_confirm(queue, route);
	if (was_down)
		health_route_up(queue, route);
}

static void on_doubt(void *user, uint32_t index)
{
	struct volume_queue *queue = user;
	queue->doubted |= route_bit(&queue->routes[index]);
}

static bool is_mute(void *user, uint32_t index)
{
	const struct volume_queue *queue = user;
	return queue->routes[index].health.mute && queue->best && !queue->best->health.mute;
}

void routes_init(struct volume_queue *queue)
{
	*queue->paths = (struct block_paths){&queue->volume->args, queue,   on_path_down,
					     lost_writes_add,      is_mute, on_doubt};
	for_each_route(route, queue) {
		route->index = (uint32_t)(route - queue->routes);
		list_init(&route->pieces);
	}
	queue->hold_timer.fire = on_hold_expired;
	routes_start_hold(queue, PROBE_GRACE);
}
