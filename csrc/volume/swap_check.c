/*
 * LIO can put another disk behind a LUN and tell no initiator. It refuses commands while the LUN is
 * unmapped, so a swap can go unnoticed only during a pause in I/O.
 *
 * After a pause, each route is unconfirmed until the LUN has shown the same identity again. That takes one
 * command. Reads are sent right behind it, and their answers are kept until it has passed. All else waits.
 *
 * The same goes for a route that is doubted: its target has announced a change of some LUN, and the control
 * plane has put off its probe.
 */
#include <stdlib.h>
#include <string.h>

#include "volume/internal.h"

/* A swap takes longer than this. */
#define LONGEST_TRUSTED_PAUSE (500 * MILLISECOND)

static const struct block_result resend = {.outcome = BLOCK_RESEND};

/* From the start each time, since the end of a piece may send or end others. */
static void hand_over(struct route *route, bool has_passed)
{
	route->swap_check.has_answers = false;
	for (;;) {
		struct piece *piece = list_first(&route->pieces, struct piece, in_route);
		while (piece && !piece->unchecked)
			piece = list_next(&route->pieces, piece, struct piece, in_route);
		if (!piece)
			return;
		const struct block_result *result = has_passed ? piece->unchecked : &resend;
		piece->unchecked = NULL;
		piece->is_ahead_of_check = false;
		piece->command.done(&piece->command, result);
	}
}

static bool is_worth_awaiting(const struct volume_queue *queue, const struct route *route)
{
	return route->swap_check.is_awaited && queue->carriers & route_bit(route);
}

void swap_check_keep(struct piece *piece, const struct block_result *result)
{
	piece->unchecked = result;
	piece->route->swap_check.has_answers = true;
	if (!is_worth_awaiting(piece->request->queue, piece->route))
		volume_kick(piece->request->volume);
}

void swap_check_resend_stranded(struct volume_queue *queue)
{
	for_each_route(route, queue)
		if (route->swap_check.has_answers && !is_worth_awaiting(queue, route))
			hand_over(route, false);
}

static void on_answer(struct block_command *command, const struct block_result *result)
{
	struct route *route = container_of(command, struct route, swap_check.command);
	struct swap_check *check = &route->swap_check;
	struct volume_queue *queue = check->queue;
	bool has_passed = result->outcome == BLOCK_DONE && check->page &&
			  memcmp(check->buffer.data, check->page, check->page_size) == 0;
	scratch_release(queue, &check->buffer);
	share_kick(queue);
	if (--queue->tests == 0 && queue->volume->closing)
		volume_kick(queue->volume);
	if (!check->is_awaited)
		return;
	if (!has_passed) {
		/* The control plane probes the LUN in full, and finds out what has changed. */
		block_path_invalidate(queue->paths, route->index, false);
		return;
	}
	check->is_awaited = false;
	list_for_each(piece, &route->pieces, struct piece, in_route)
		piece->is_ahead_of_check = false;
	routes_confirm(queue, route);
	hand_over(route, true);
}

static bool send_check(struct volume_queue *queue, struct route *route)
{
	struct swap_check *check = &route->swap_check;
	if (!check->page || check->buffer.data ||
	    !scratch_take(queue, &check->buffer, SWAP_CHECK_SIZE, SWAP_CHECK_SIZE))
		return false;
	check->queue = queue;
	check->is_awaited = true;
	check->command = (struct block_command){
		.length = check->page_size, .data = check->buffer.data, .urgent = true, .done = on_answer};
	queue->tests++;
	block_path_identify(queue->paths, route->index, &check->command);
	return true;
}

void swap_check_if_due(struct volume_queue *queue)
{
	bool has_paused = queue->volume->args.swaps_silently && !queue->pieces &&
			  queue->reactor->now - queue->active_at >= LONGEST_TRUSTED_PAUSE;
	uint8_t due = has_paused ? UINT8_MAX : queue->doubted;
	if (!due)
		return;
	queue->doubted = 0;
	queue->active_at = queue->reactor->now;
	for_each_route(route, queue) {
		if (!(due & route_bit(route)) || !route->up || route->unconfirmed)
			continue;
		route->unconfirmed = true;
		if (!send_check(queue, route))
			queue->volume->invalidated(queue->volume, route->index);
	}
	routes_reconsider(queue);
}

void volume_set_identity_page(struct volume_queue *queue, uint32_t index, const uint8_t *page, size_t size)
{
	struct swap_check *check = &queue->routes[index].swap_check;
	/* An answer is compared with the page that was known when the check was sent. */
	if (check->is_awaited)
		return;
	free(check->page);
	check->page = size && size <= SWAP_CHECK_SIZE ? malloc(size) : NULL;
	check->page_size = (uint32_t)size;
	if (check->page)
		memcpy(check->page, page, size);
}

void swap_check_destroy(struct volume_queue *queue)
{
	for_each_route(route, queue)
		free(route->swap_check.page);
}
