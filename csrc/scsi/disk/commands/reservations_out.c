/*
 * PERSISTENT RESERVE OUT. A command changes a copy of the state. The copy is saved, unless the LUN does not
 * outlive the daemon, and only then takes effect. So a command that fails changes nothing, and no initiator
 * sees a change that a restart could undo. On a shared LUN, every gateway adopts the copy before it counts as
 * saved.
 */
#include <stdlib.h>

#include "scsi/disk/commands/handlers.h"
#include "scsi/disk/port.h"
#include "scsi/disk/reservations.h"

#define LIST_LENGTH 24U

struct reservation_change {
	struct disk_task *task;
	enum reservation_action action;
	uint64_t key, action_key;
	struct disk_reservations *next; /* with room for one more registration */
	struct iserd_registration *own; /* in `next`; NULL if the caller is not registered */
	struct disk_barrier barrier;
};

static bool conflict(const struct reservation_change *change)
{
	return refuse_with_status(change->task, SCSI_RESERVATION_CONFLICT);
}

static void release(struct disk_reservations *state)
{
	state->head.type = NOT_RESERVED;
	for (uint32_t i = 0; i < state->head.count; i++)
		state->registrations[i].holder = false;
}

static void take(struct disk_reservations *state, struct iserd_registration *holder, unsigned type)
{
	release(state);
	state->head.type = (uint16_t)type;
	holder->holder = !is_held_by_all(type);
}

/* A registration is removed by clearing its key, so pointers stay valid until this closes the gaps. */
static void compact(struct disk_reservations *state)
{
	uint32_t kept = 0;
	for (uint32_t i = 0; i < state->head.count; i++)
		if (state->registrations[i].key)
			state->registrations[kept++] = state->registrations[i];
	state->head.count = kept;
	if (!kept)
		release(state);
}

static struct iserd_registration *add(struct reservation_change *change, const struct disk_port *port,
				      uint16_t portal_group)
{
	struct disk_reservations *state = change->next;
	/* Read-only initiators must leave room for the others to register. */
	if (state->head.count >= ISERD_REGISTRATIONS_MAX / (change->task->nexus->read_only ? 2 : 1)) {
		refuse(change->task, SENSE_TOO_MANY_REGISTRATIONS);
		return NULL;
	}
	struct iserd_registration *added = &state->registrations[state->head.count++];
	*added = (struct iserd_registration){
		.key = change->action_key, .id_length = port->length, .portal_group = portal_group};
	memcpy(added->id, port->id, port->length);
	return added;
}

static bool set_persistence(struct reservation_change *change, uint16_t at)
{
	struct disk_task *task = change->task;
	bool wanted = task->data[at] & 0x01;
	if (wanted && !task->lun->args.saves_reservations)
		return refuse_parameter(task, at);
	/* A read-only initiator does not decide whether the others' reservations survive. */
	if (!task->nexus->read_only)
		change->next->head.persistent = wanted;
	return true;
}

static bool do_register(struct reservation_change *change)
{
	struct iserd_registration *own = change->own;
	if (change->action == REGISTER && change->key != (own ? own->key : 0))
		return conflict(change);
	if (!own && !change->action_key)
		return true;
	if (!own) {
		own = add(change, &change->task->nexus->port, registration_group(change->task->lun));
		if (!own)
			return false;
		own->all_ports = (change->task->data[20] & 0x04) != 0;
	}
	own->key = change->action_key;
	if (!own->key && own->holder)
		release(change->next);
	return set_persistence(change, 20);
}

/* The byte also has the scope. Only scope 0, the whole unit, gives a valid type. */
static unsigned requested_type(const struct reservation_change *change)
{
	return change->task->cdb[2];
}

static bool take_as_requested(struct reservation_change *change)
{
	if (!is_reservation_type(requested_type(change)))
		return refuse_cdb_field(change->task, 2);
	take(change->next, change->own, requested_type(change));
	return true;
}

static bool do_reserve(struct reservation_change *change)
{
	unsigned type = change->next->head.type;
	if (type && (!holds(change->next, change->own) || type != requested_type(change)))
		return conflict(change);
	return take_as_requested(change);
}

static bool do_release(struct reservation_change *change)
{
	unsigned type = change->next->head.type;
	if (!holds(change->next, change->own))
		return true;
	if (type != requested_type(change))
		return refuse(change->task, SENSE_INVALID_RELEASE);
	release(change->next);
	return true;
}

static bool do_clear(struct reservation_change *change)
{
	change->next->head.count = 0;
	return true;
}

/* SPC-4 5.12.11.4. */
static bool do_preempt(struct reservation_change *change)
{
	struct disk_reservations *state = change->next;
	unsigned type = state->head.type;
	uint64_t victim = change->action_key;
	if (!victim && !is_held_by_all(type))
		return refuse_parameter(change->task, 8);
	const struct iserd_registration *holder = sole_holder(state);
	bool takes_over = !victim || (holder && holder->key == victim), found = takes_over;
	for (uint32_t i = 0; i < state->head.count; i++) {
		struct iserd_registration *registration = &state->registrations[i];
		if (victim && registration->key != victim)
			continue;
		found = true;
		if (registration != change->own || !takes_over)
			registration->key = 0;
	}
	if (!found)
		return conflict(change);
	return !takes_over || take_as_requested(change);
}

/* SPC-4 5.12.8. */
static bool do_move(struct reservation_change *change)
{
	struct disk_task *task = change->task;
	const uint8_t *list = task->data;
	if (!change->own->holder)
		return conflict(change);
	if (!change->action_key)
		return refuse_parameter(task, 8);
	if (get_be32(list + 20) > task->length - LIST_LENGTH)
		return refuse(task, SENSE_PARAMETER_LIST_LENGTH);
	const struct iserd_lun_args *args = &task->lun->args;
	uint16_t target_port = get_be16(list + 18),
		 group = args->sharing ? (uint16_t)((target_port + 1) / 2) : 0;
	struct disk_port port;
	if (!port_parse(&port, list + LIST_LENGTH, get_be32(list + 20)))
		return refuse_parameter(task, LIST_LENGTH);
	struct iserd_registration *new_holder = registration_of(change->next, &port, group);
	if (new_holder == change->own)
		return refuse_parameter(task, LIST_LENGTH);
	if (target_port != relative_port(port_protocol(port.id), group ? group : args->portal_group) ||
	    (args->sharing && !group))
		return refuse_parameter(task, 18);
	if (!new_holder)
		new_holder = add(change, &port, group);
	if (!new_holder)
		return false;
	take(change->next, new_holder, change->next->head.type);
	if (list[17] & 0x02)
		change->own->key = 0;
	return set_persistence(change, 17);
}

static bool prepare(struct reservation_change *change)
{
	static bool (*const actions[])(struct reservation_change *) = {
		do_register, do_reserve, do_release, do_clear, do_preempt, do_preempt, do_register, do_move};
	struct disk_task *task = change->task;
	bool registers = actions[change->action] == do_register;
	if (task->lun->reserved_by)
		return conflict(change);
	if (task->length < LIST_LENGTH)
		return refuse(task, SENSE_PARAMETER_LIST_LENGTH);
	if (change->action != REGISTER_AND_MOVE) {
		if (task->data[20] & 0x08)
			return refuse_parameter(task, 20); /* registering other initiator ports */
		if (task->length != LIST_LENGTH)
			return refuse(task, SENSE_PARAMETER_LIST_LENGTH);
	}
	/* A read-only initiator may have to register to read, but must not lock the others out. */
	if (task->nexus->read_only && !registers)
		return refuse(task, SENSE_WRITE_PROTECTED);
	change->key = get_be64(task->data);
	change->action_key = get_be64(task->data + 8);
	change->own = registration_of(change->next, &task->nexus->port, registration_group(task->lun));
	if (!registers && (!change->own || change->own->key != change->key))
		return conflict(change);
	if (!actions[change->action](change))
		return false;
	compact(change->next);
	if (change->action != RESERVE && change->action != RELEASE)
		change->next->head.generation++;
	return true;
}

static void free_change(struct reservation_change *change)
{
	free(change->next);
	free(change);
}

static void on_preempted_tasks_ended(struct disk_barrier *barrier)
{
	struct reservation_change *change = container_of(barrier, struct reservation_change, barrier);
	struct disk_task *task = change->task;
	free_change(change);
	queue_lock(task->queue);
	disk_task_finish(task);
}

/* On any queue, under all the mutexes. Returns TASK_PENDING if a barrier will end the task. */
static bool commit(struct reservation_change *change)
{
	change->next = reservations_replace(change->task->lun, change->next, change->task->nexus);
	if (change->action != PREEMPT_AND_ABORT) {
		free_change(change);
		return TASK_FINISHED;
	}
	/* Clusters fence a node with this: once it is answered, no write of that node may land. */
	change->barrier.confirmed = on_preempted_tasks_ended;
	barrier_await_lun(&change->barrier, change->task);
	return TASK_PENDING;
}

void lun_end_saving(struct disk_lun *lun, enum iserd_save_outcome outcome)
{
	struct reservation_change *change = lun->saving;
	if (!change)
		return;
	struct disk_task *task = change->task;
	lun->saving = NULL;
	lun->to_save = NULL;
	if (outcome == ISERD_SAVE_BUSY)
		refuse_with_status(task, SCSI_BUSY);
	else if (outcome != ISERD_SAVE_DONE)
		refuse(task, SENSE_INTERNAL_FAILURE);
	bool commits = outcome == ISERD_SAVE_DONE && !lun->args.sharing;
	if (!commits)
		free_change(change);
	if (!commits || commit(change) == TASK_FINISHED)
		disk_task_post_finish(task);
}

static bool is_outcome_of(const struct reservation_change *change, const struct disk_reservations *state)
{
	const struct disk_reservations *own = change->next;
	return state->head.revision == own->head.revision + 1 && state->head.count == own->head.count &&
	       memcmp(state->registrations, own->registrations,
		      own->head.count * sizeof own->registrations[0]) == 0;
}

int disk_lun_adopt(struct disk_lun *lun, const uint8_t *saved, size_t saved_size)
{
	struct disk_reservations *state;
	int error = reservations_parse(saved, saved_size, &state);
	if (!error) {
		queue_lock_all(lun_first_queue(lun));
		bool is_own = lun->saving && is_outcome_of(lun->saving, state);
		state = reservations_replace(lun, state, is_own ? lun->saving->task->nexus : NULL);
		queue_unlock(lun_first_queue(lun));
	}
	free(state);
	return error;
}

bool reservations_out_run(struct disk_task *task)
{
	struct disk_lun *lun = task->lun;
	if (!gateway_knows_reservations(task))
		return TASK_FINISHED;
	const struct iserd_reservations *current = &lun->reservations->head;
	struct reservation_change *change = malloc(sizeof *change);
	struct disk_reservations *next = malloc(disk_reservations_size(current->count + 1));
	if (!change || !next) {
		free(change);
		free(next);
		return refuse_with_status(task, SCSI_BUSY);
	}
	size_t size = disk_reservations_size(current->count);
	memcpy(next, lun->reservations, size);
	*change = (struct reservation_change){.task = task, .action = task->cdb[1] & 7, .next = next};
	if (!prepare(change)) {
		free_change(change);
		return TASK_FINISHED;
	}
	bool differs = memcmp(next, lun->reservations, size) != 0;
	next->head.action = change->action;
	if (lun->args.saves_reservations && differs) {
		INVARIANT(!lun->saving);
		lun->saving = change;
		lun->to_save = next;
		lun_wake(lun->parts);
	} else if (commit(change) == TASK_FINISHED) {
		return TASK_FINISHED;
	}
	queue_unlock(task->queue);
	return TASK_PENDING;
}
