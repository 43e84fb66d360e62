/* A command's way through a link, the keepalive, and the link's end. */
#include "base/stats.h"
#include "scsi/link_internal.h"

/* A ping goes out after two ticks of silence, and another after two more. */
#define TICKS_OF_SILENCE 8
#define TICKS_BEFORE_PING 2
#define ASC_NO_COMMUNICATION 0x08
#define ASC_TARGET_CHANGED 0x3f

static inline void clear_answer(struct scsi_command *command)
{
	command->outcome = SCSI_UNANSWERED;
	command->residual = 0;
	command->overflow = command->deferred = false;
	command->status = command->sense_key = command->asc = command->ascq = 0;
}

void scsi_link_submit(struct scsi_link *link, struct scsi_command *command)
{
	INVARIANT(link->state == SCSI_LINK_UP);
	clear_answer(command);
	command->refusals = 0;
	command->sequence = link->submitted++;
	command->submitted_at = link->reactor->now;
	if (link->load++ == 0)
		link->progress_at = link->reactor->now;
	struct scsi_lun *lun = link_find_lun(link, command->lun);
	if (likely(lun && command->kind != ISERD_IO_OTHER && lun->io.sent < lun->io.open && !link->claims &&
		   link_room(link) > link->reserve))
		link_send(link, &lun->io, command, 0);
	else
		link_share_enqueue(link, lun, command);
}

void link_hand_back(struct scsi_link *link, struct list *commands, enum scsi_outcome outcome)
{
	for (struct scsi_command *command; (command = list_pop(commands, struct scsi_command, node));) {
		link->load--;
		command->outcome = outcome;
		command->done(command);
	}
}

static void recall(struct scsi_link *link, const uint8_t address[8], uint16_t marks)
{
	struct scsi_lun *lun = link_find_lun(link, address);
	struct scsi_queue *queue = lun ? &lun->io : &link->target.io;
	for (struct scsi_slot *slot = link->slots; queue->sent && slot < link->slots + link->depth; slot++)
		if (slot_has_command(slot) && slot->queue == queue)
			slot->marks |= marks;
	struct list recalled;
	list_init(&recalled);
	list_move_all(&recalled, &queue->waiting);
	link_share_review(link, queue);
	link_hand_back(link, &recalled, SCSI_UNSENT);
}

void scsi_link_recall(struct scsi_link *link, const uint8_t lun[8])
{
	recall(link, lun, SLOT_RECALLED);
}

void scsi_link_withdraw(struct scsi_link *link, const uint8_t lun[8])
{
	recall(link, lun, SLOT_RECALLED | SLOT_OVERDUE);
	link_recovery_send_requests(link);
}

void scsi_link_share_attention(struct scsi_link *link, const uint8_t lun[8])
{
	list_for_each_safe(user, &link->users, struct scsi_link_user, node)
		user->attention(user, lun);
}

void scsi_link_doubt_luns(struct scsi_link *link)
{
	list_for_each(user, &link->users, struct scsi_link_user, node)
		if (user->doubt)
			user->doubt(user);
}

static void log_out_when_idle(struct scsi_link *link)
{
	if (link->state != SCSI_LINK_DRAINING || !link_is_idle(link))
		return;
	link->state = SCSI_LINK_LOGGING_OUT;
	link->progress_at = link->reactor->now;
	link->ops->logout(link);
}

/* UNIT ATTENTION, and ILLEGAL REQUEST to a probe, are routine, so they are not counted as errors. */
static bool is_routine(const struct scsi_command *command)
{
	return command->outcome == SCSI_ANSWERED && command->status == SCSI_CHECK_CONDITION &&
	       !command->deferred &&
	       (command->sense_key == SCSI_UNIT_ATTENTION ||
		(command->sense_key == SCSI_ILLEGAL_REQUEST && command->kind == ISERD_IO_OTHER));
}

static void report_deferred_error(struct scsi_link *link, const struct scsi_command *command)
{
	if (unlikely(command->deferred) && command->sense_key > SCSI_RECOVERED_ERROR)
		link->deferred_error(link, command->lun);
}

void scsi_link_take_sense(struct scsi_link *link, const uint8_t lun[8], const uint8_t *sense, uint32_t length)
{
	struct scsi_command command = {0};
	memcpy(command.lun, lun, sizeof command.lun);
	scsi_command_set_sense(&command, sense, length);
	report_deferred_error(link, &command);
}

static inline void record(struct scsi_link *link, const struct scsi_slot *slot, bool good)
{
	const struct scsi_command *command = slot->command;
	link->progress_at = link->reactor->now;
	stats_record(&link->stats, command->kind, good ? command->length : 0,
		     link->progress_at - slot->sent_at, !good && !is_routine(command));
}

void link_detach(struct scsi_link *link, struct scsi_slot *slot)
{
	struct scsi_command *command = slot->command;
	command->outcome = SCSI_ABORTED;
	record(link, slot, false);
	slot->command = &slot->queue->lun->stand_in;
	slot->marks |= SLOT_DETACHED | (command->kind == ISERD_IO_FLUSH ? SLOT_WAS_FLUSH : 0);
	link->load--;
	command->done(command);
}

static inline void free_slot(struct scsi_link *link, uint32_t index)
{
	link->slots[index].command = NULL;
	if (likely(index != MANAGEMENT_SLOT))
		link->free_slots[link->free_count++] = (uint8_t)index;
}

static bool is_error_of_store(const struct scsi_command *command)
{
	uint8_t key = command->sense_key;
	return !command->deferred &&
	       (key == SCSI_MEDIUM_ERROR || key == SCSI_HARDWARE_ERROR || key == SCSI_DATA_PROTECT ||
		(key == SCSI_NOT_READY && command->asc == ASC_NO_COMMUNICATION));
}

/* Its sender has gone, but the sense data may still concern the LUN's users. */
static void take_late_answer(struct scsi_link *link, struct scsi_command *stand_in, bool was_flush)
{
	/* A store may report lost writes to only one flush, so the one that was sent again can succeed. */
	if (was_flush && is_error_of_store(stand_in))
		link->deferred_error(link, stand_in->lun);
	bool is_attention = stand_in->sense_key == SCSI_UNIT_ATTENTION && !stand_in->deferred;
	if (is_attention && stand_in->asc == ASC_TARGET_CHANGED)
		scsi_link_notify(link, ISERD_LINK_LUNS_CHANGED);
	clear_answer(stand_in);
	if (is_attention)
		scsi_link_share_attention(link, stand_in->lun);
}

__attribute__((noinline)) static void complete_any(struct scsi_link *link, uint32_t index)
{
	struct scsi_slot *slot = &link->slots[index];
	const struct scsi_slot was = *slot;
	struct scsi_command *command = was.command;
	if (!was.function && !(was.marks & SLOT_DETACHED))
		record(link, slot, command->outcome == SCSI_ANSWERED && command->status == SCSI_GOOD);
	report_deferred_error(link, command);
	slot->marks = slot->function = slot->overdue_ticks = 0;
	free_slot(link, index);
	bool is_requeued = !was.function && link_share_take_outcome(link, &was);
	link_recovery_slot_freed(link, &was);
	if (was.command == &was.queue->lun->stand_in) {
		take_late_answer(link, command, was.marks & SLOT_WAS_FLUSH);
	} else if (is_requeued) {
		clear_answer(command);
	} else {
		link->load--;
		command->done(command);
	}
	if (was.marks & (SLOT_ABORT_SENT | SLOT_MANAGEMENT))
		link_recovery_send_requests(link);
}

void scsi_link_complete(struct scsi_link *link, uint32_t index)
{
	struct scsi_slot *slot = &link->slots[index];
	struct scsi_command *command = slot->command;
	struct scsi_queue *queue = slot->queue;
	INVARIANT(command);
	/* A short cut for the common case. The result is the same. */
	if (likely(!slot->marks && queue->open == SCSI_LINK_DEPTH && command->outcome == SCSI_ANSWERED &&
		   command->status == SCSI_GOOD && !command->deferred)) {
		record(link, slot, true);
		slot->command = NULL;
		link->free_slots[link->free_count++] = (uint8_t)index;
		queue->sent--;
		queue->answered = true;
		if (!list_is_empty(&queue->waiting) &&
		    (queue->claim != CLAIM_LOAN || queue->sent < link->share))
			link_share_review(link, queue);
		link->load--;
		command->done(command);
	} else {
		complete_any(link, index);
	}
	scsi_link_pump(link);
	log_out_when_idle(link);
}

static void stop_taking_commands(struct scsi_link *link, enum scsi_link_state state)
{
	link->state = state;
	for (struct scsi_link_user *user; (user = list_first(&link->users, struct scsi_link_user, node));) {
		scsi_link_leave(user);
		user->link_down(user);
	}
	struct list unsent;
	list_init(&unsent);
	for_each_queue(queue, link)
	{
		list_move_all(&unsent, &queue->waiting);
		link_share_review(link, queue);
	}
	link_hand_back(link, &unsent, SCSI_UNSENT);
}

void scsi_link_logout(struct scsi_link *link)
{
	if (link->state != SCSI_LINK_UP)
		return;
	stop_taking_commands(link, SCSI_LINK_DRAINING);
	log_out_when_idle(link);
}

void scsi_link_closed(struct scsi_link *link, const char *reason)
{
	reason_set(&link->end, "%s", reason);
	timer_stop(&link->tick);
	timer_stop(&link->watch);
	timer_stop(&link->resume);
	stop_taking_commands(link, SCSI_LINK_CLOSED);
	struct list lost;
	list_init(&lost);
	for (uint32_t index = 0; index < SCSI_LINK_SLOTS; index++) {
		struct scsi_slot *slot = &link->slots[index];
		if (!slot->command)
			continue;
		report_deferred_error(link, slot->command);
		if (slot->command != &slot->queue->lun->stand_in) {
			slot->command->outcome = SCSI_UNANSWERED;
			record(link, slot, false);
			list_append(&lost, &slot->command->node);
		}
		free_slot(link, index);
	}
	link_hand_back(link, &lost, SCSI_UNANSWERED);
	INVARIANT(!link->load && link_is_idle(link));
	link_luns_destroy(link);
	link->changed(link);
}

void scsi_link_notify(struct scsi_link *link, unsigned events)
{
	link->events |= events;
	link->changed(link);
}

static void check_logout(struct scsi_link *link)
{
	if (link->state == SCSI_LINK_LOGGING_OUT &&
	    link->reactor->now - link->progress_at >= link->timeouts.command)
		link->ops->close(link, "the target did not answer the logout");
}

static void on_tick(struct timer *timer)
{
	struct scsi_link *link = container_of(timer, struct scsi_link, tick);
	timer_start(link->reactor, timer, link->timeouts.silence / TICKS_OF_SILENCE);
	/* Counted in ticks, so that a pause of this process does not count as the target's silence. */
	link->silent_ticks++;
	if ((link->silent_ticks == TICKS_BEFORE_PING || link->silent_ticks == 2 * TICKS_BEFORE_PING) &&
	    link->state != SCSI_LINK_LOGGING_OUT)
		link->ops->ping(link);
	if (link->silent_ticks >= TICKS_OF_SILENCE)
		link->ops->close(link, "the target has been silent for longer than path_timeout");
	else
		check_logout(link);
	link_luns_free_unused(link);
}

void scsi_link_init(struct scsi_link *link, struct reactor *reactor, const struct scsi_link_ops *ops,
		    const struct iserd_link_timeouts *timeouts, uint32_t depth)
{
	link->ops = ops;
	link->reactor = reactor;
	link->timeouts = *timeouts;
	list_init(&link->users);
	link->depth = min32(max32(depth, 1), SCSI_LINK_DEPTH);
	for (uint32_t index = link->depth; index--;)
		link->free_slots[link->free_count++] = (uint8_t)index;
	link_luns_init(link);
	link_share_init(link);
	link_watch_init(link);
	link->tick.fire = on_tick;
	timer_start(reactor, &link->tick, timeouts->silence / TICKS_OF_SILENCE);
}

void scsi_command_set_sense(struct scsi_command *command, const uint8_t *sense, uint32_t length)
{
	uint8_t start[14] = {0};
	if (length)
		memcpy(start, sense, min32(length, sizeof start));
	bool descriptors = (start[0] & 0x7e) == 0x72;
	command->deferred = (start[0] & 0x7d) == 0x71;
	command->sense_key = start[descriptors ? 1 : 2] & 0x0f;
	command->asc = start[descriptors ? 2 : 12];
	command->ascq = start[descriptors ? 3 : 13];
}
