/*
 * Finding routes that are slow or mute, as opposed to a disk that is.
 *
 * When a route lags, every route gets a test READ of the block that it has waited for longest. If another
 * one answers and this one still has not in twice the time, it is mute. Otherwise the lag may only come from
 * its load, which no test has, so the load itself moves for a moment. A route that loses two such
 * comparisons, with no prompt command in between, is slow.
 */
#include "volume/internal.h"

/* Counted in ticks, so that a pause of this process is no reason. */
#define LAGGING_TICKS 2
#define MUTE_TICKS 2
#define SLOWER_COMPARISONS 2
/* How much lower the other route's latency must be. */
#define FACTOR 8
/* A comparison ends if there is no I/O to compare, or too little. */
#define LONGEST_COMPARISON 10
/* The pause after a futile comparison doubles each time. */
#define FIRST_PAUSE (15 * SECOND)
#define MOST_DOUBLINGS 5
/* A comparison that has no new writes waits so long before it takes back those that are stuck. */
#define TICKS_BEFORE_ABORT 3
/* For so long after the pause, a disk that was slow on every route is taken to be so still. */
#define FUTILITY_MEMORY (60 * SECOND)

static void measure(struct route *route, uint64_t now)
{
	uint64_t ages[BLOCK_WRITE + 1] = {0};
	list_for_each(piece, &route->pieces, struct piece, in_route)
		if (piece->command.op <= BLOCK_WRITE && piece->sent_at >= route->measured_from)
			ages[piece->command.op] = max64(ages[piece->command.op], now - piece->sent_at);
	bool has_served = false;
	for (enum block_op op = BLOCK_READ; op <= BLOCK_WRITE; op++) {
		struct pace *pace = &route->paces[op];
		pace->lag = pace->commands ? pace->nanoseconds / pace->commands : ages[op];
		if (pace->lag >= ROUTE_LAG)
			pace->lagging_ticks++;
		else if (pace->commands)
			pace->lagging_ticks = pace->times_slower = 0;
		if (pace->commands) {
			pace->served_at = now;
			pace->sent_at = now - pace->lag;
		}
		has_served |= pace->commands > 0;
		pace->recent_bytes = pace->bytes;
	}
	const struct piece *oldest = list_first(&route->pieces, struct piece, in_route);
	bool is_quiet = !has_served && oldest && now - oldest->sent_at >= ROUTE_LAG;
	route->quiet_ticks = is_quiet ? route->quiet_ticks + 1 : 0;
	route->test.ticks += route->test.in_flight;
}

static bool lags(const struct pace *pace)
{
	return pace->lag >= ROUTE_LAG && pace->lagging_ticks >= LAGGING_TICKS;
}

static bool may_compare(const struct volume_queue *queue, const struct route *route)
{
	const struct comparison *comparison = &route->health.comparison;
	return (queue->carriers & route_bit(route)) && !comparison->running &&
	       queue->reactor->now >= comparison->not_before &&
	       (lags(&route->paces[BLOCK_READ]) || lags(&route->paces[BLOCK_WRITE]));
}

void lag_test_was_prompt(struct volume_queue *queue, const struct route *prompt)
{
	for_each_route(route, queue) {
		enum block_op op = lags(&route->paces[BLOCK_WRITE]) ? BLOCK_WRITE : BLOCK_READ;
		if (route == prompt || !may_compare(queue, route) || prompt->paces[op].lag >= ROUTE_LAG)
			continue;
		struct comparison *comparison = &route->health.comparison;
		comparison->running = true;
		comparison->op = op;
		comparison->lag = route->paces[op].lag;
		comparison->bytes = route->paces[op].recent_bytes;
		comparison->ticks = 0;
		routes_reconsider(queue);
	}
}

static bool awaits_test(const struct route *route)
{
	return route->test.in_flight && !route->test.stale;
}

/* For a route that awaits its test. The disk may be slow, so the other route's time is the measure. */
static bool is_overtaken(const struct volume_queue *queue, const struct route *route,
			 const struct route *other)
{
	return other->test.passed_at >= route->test.sent_at &&
	       queue->reactor->now - route->test.sent_at >= max64(ROUTE_LAG, 2 * other->test.took);
}

bool lag_test_is_late(struct volume_queue *queue, const struct route *route)
{
	if (!awaits_test(route))
		return false;
	for_each_route(other, queue)
		if (other != route && other->up && is_overtaken(queue, route, other))
			return true;
	return false;
}

static bool test_is_overdue(const struct route *route)
{
	return awaits_test(route) && route->test.ticks >= MUTE_TICKS;
}

/* Unlike `quiet_ticks`, this also holds once the route's other commands have timed out, or if it had none. */
static bool is_silent_since_test(const struct route *route)
{
	return awaits_test(route) && max64(route->paces[BLOCK_READ].served_at,
					   route->paces[BLOCK_WRITE].served_at) <= route->test.sent_at;
}

/* Whether another route has done what this one has failed to do for some ticks. */
static bool is_mute(struct volume_queue *queue, const struct route *route)
{
	bool is_untested =
		test_is_overdue(route) && (route->quiet_ticks >= MUTE_TICKS || is_silent_since_test(route));
	bool is_unprobed = route->health.unconfirmed_ticks > MUTE_TICKS;
	for_each_route(other, queue)
		if (other != route && other->up && !other->unconfirmed && !other->health.mute &&
		    (is_unprobed || (is_untested && is_overtaken(queue, route, other))))
			return true;
	return false;
}

static void mark_mute(struct volume_queue *queue, struct route *route)
{
	route->health.mute = true;
	health_mark_sick(queue, route, ISERD_SICK_MUTE);
	/* An abort throws work away, so two routes must not take commands from each other in turn. */
	if (route->up && queue->best->health.state == ROUTE_WELL)
		block_path_withdraw(queue->paths, route->index);
}

static void end_comparison(struct volume_queue *queue, struct route *route, bool is_futile)
{
	struct comparison *comparison = &route->health.comparison;
	comparison->running = false;
	route->measured_from = queue->reactor->now;
	route->paces[comparison->op].lag = 0;
	if (is_futile) {
		route->paces[comparison->op].times_slower = 0;
		comparison->not_before =
			queue->reactor->now + (FIRST_PAUSE << min32(comparison->futile++, MOST_DOUBLINGS));
	}
}

/*
 * A test READ cannot show that a route answers no write, and a client that waits for its write sends no
 * other. So the stuck writes themselves move. An abort throws work away, so a write moves only once.
 */
static void withdraw_stuck_writes(struct volume_queue *queue, struct route *route)
{
	const struct comparison *comparison = &route->health.comparison;
	uint64_t now = queue->reactor->now;
	if (comparison->op != BLOCK_WRITE || comparison->bytes || queue->best->health.state != ROUTE_WELL ||
	    (comparison->not_before && now < comparison->not_before + FUTILITY_MEMORY))
		return;
	bool is_stuck = false;
	list_for_each(piece, &route->pieces, struct piece, in_route)
		is_stuck |= piece->command.op == BLOCK_WRITE && !piece->request->retries.failed &&
			    now - piece->sent_at > comparison->lag;
	if (is_stuck)
		block_path_withdraw(queue->paths, route->index);
}

/*
 * A lower latency may only come from a lighter load. So the other route must have carried half the bytes, or
 * have been FACTOR times as fast while it was busy.
 */
static bool has_enough_load(const struct pace *other, const struct comparison *comparison)
{
	double busy_seconds = (double)other->nanoseconds / SECOND;
	return other->bytes * 2 >= comparison->bytes ||
	       (double)other->bytes > FACTOR * (double)comparison->bytes * busy_seconds;
}

/*
 * Routes may share a bottleneck, such as a limit on the target. The other one is then quick only until its
 * own queue has built up, and what it serves is taken from the route that lags.
 */
static bool shares_bottleneck(const struct route *route, const struct pace *other)
{
	const struct comparison *comparison = &route->health.comparison;
	const struct pace *own = &route->paces[comparison->op];
	return own->commands && !list_is_empty(&route->pieces) && other->lag >= ROUTE_LAG / 4 &&
	       2 * (own->bytes + other->bytes) < 3 * comparison->bytes;
}

static void compare(struct volume_queue *queue, struct route *route)
{
	struct comparison *comparison = &route->health.comparison;
	struct pace *own = &route->paces[comparison->op];
	const struct pace *other = &queue->best->paces[comparison->op];
	bool is_quicker = other->lag * FACTOR <= comparison->lag && !shares_bottleneck(route, other);
	bool is_better = is_quicker && has_enough_load(other, comparison);
	if (queue->best == route || (other->lag >= ROUTE_LAG && !is_better)) {
		end_comparison(queue, route, true);
	} else if ((route->test.in_flight && route->quiet_ticks) || is_silent_since_test(route)) {
		return; /* it may turn out to be mute */
	} else if (other->commands && is_quicker && !is_better) {
		if (++comparison->ticks >= LONGEST_COMPARISON)
			end_comparison(queue, route, true);
	} else if (!other->commands) {
		if (++comparison->ticks >= LONGEST_COMPARISON && list_is_empty(&route->pieces))
			end_comparison(queue, route, false);
		else if (comparison->ticks == TICKS_BEFORE_ABORT)
			withdraw_stuck_writes(queue, route);
	} else if (!is_better || ++own->times_slower < SLOWER_COMPARISONS) {
		if (is_better && !own->commands)
			withdraw_stuck_writes(queue, route);
		end_comparison(queue, route, !is_better);
	} else if (comparison->bytes || own->commands || list_is_empty(&route->pieces)) {
		comparison->futile = 0;
		health_mark_sick(queue, route, ISERD_SICK_SLOW);
	} else {
		mark_mute(queue, route);
	}
}

static void test_all(struct volume_queue *queue, const struct route *lagging)
{
	const struct piece *oldest = list_first(&lagging->pieces, struct piece, in_route);
	/* If that block is bad, no route can pass. A test that fails has chosen another one. */
	bool has_failed = false;
	for_each_route(route, queue)
		has_failed |= route->up && route->health.state != ROUTE_SICK && route->test.failed;
	if (oldest && oldest->command.op != BLOCK_FLUSH && !has_failed)
		queue->test_offset = oldest->command.offset;
	for_each_route(route, queue)
		route_test_send(queue, route);
}

void lag_tick(struct volume_queue *queue)
{
	uint32_t routes = 0, confirmed = 0;
	for_each_route(route, queue) {
		measure(route, queue->reactor->now);
		routes += route->up;
		confirmed += route->up && !route->unconfirmed;
	}
	for_each_route(route, queue) {
		struct health *health = &route->health;
		/* While every probe is outstanding, it may be the disk that is slow. */
		health->unconfirmed_ticks =
			route->unconfirmed && confirmed ? health->unconfirmed_ticks + 1 : 0;
		if (!route->up)
			continue;
		if (!health->mute && is_mute(queue, route))
			mark_mute(queue, route);
		else if (health->comparison.running)
			compare(queue, route);
		/* No request is sent to a sick route to wait for an answer that a test does not get. */
		health->mute |= health->state == ROUTE_SICK && test_is_overdue(route) &&
				list_is_empty(&route->pieces);
		/* A route that answers no test is worse than any other, even a sick one. */
		if (health->mute && test_is_overdue(route) && !list_is_empty(&route->pieces) &&
		    !queue->best->health.mute)
			block_path_withdraw(queue->paths, route->index);
		if (routes > 1 && !health->mute &&
		    (route->quiet_ticks >= LAGGING_TICKS || may_compare(queue, route)))
			test_all(queue, route);
	}
}
