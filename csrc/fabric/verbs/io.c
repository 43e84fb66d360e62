/* Posting in batches, and completions. Nothing here allocates or blocks. */
#include "fabric/verbs/io.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "fabric/verbs/explain.h"

/* The low half of a wr_id: this bit and a receive's index, or a position on the send queue. */
#define ID_RECEIVE (1U << 31)
/* The most requests for one doorbell: a Write and a Send for each of 32 commands. */
#define CHAIN_MAX 64
/* The waits for a first message double between these. */
#define FIRST_WAKEUP (200 * MILLISECOND)
#define LAST_WAKEUP (5 * SECOND)
/* Longer than the kernel's tick, so that a sleep with this timeout seldom reprograms the timer chip. */
#define REAP_DELAY (10 * MILLISECOND)

struct chain {
	uint32_t count;
	/* The last request, if its completion or an earlier one's is wanted. */
	struct ibv_send_wr *unreported;
	struct list copied; /* Sends that are finished once the chain is posted */
	struct ibv_send_wr requests[CHAIN_MAX];
	struct ibv_sge parts[CHAIN_MAX][2];
};

static struct ibv_sge part_of(const void *data, uint32_t length, uint32_t key)
{
	return (struct ibv_sge){.addr = (uintptr_t)data, .length = length, .lkey = key};
}

static void fail_to_post(struct verbs_io *io, int error)
{
	fabric_close(&io->base, "the connection no longer takes work: %s", errno_text(abs(error)));
}

static void post_receives(struct verbs_io *io)
{
	struct ibv_recv_wr requests[CHAIN_MAX], *refused;
	struct ibv_sge parts[CHAIN_MAX];
	while (!list_is_empty(&io->rq.consumed) && !fabric_is_closing(&io->base)) {
		uint32_t count = 0;
		for (struct verbs_receive *receive;
		     count < CHAIN_MAX && (receive = list_pop(&io->rq.consumed, struct verbs_receive, node));
		     count++) {
			parts[count] = part_of(receive->data, io->rq.size, receive->local_key);
			requests[count] = (struct ibv_recv_wr){
				.wr_id = io->member.id | ID_RECEIVE | (uint32_t)(receive - io->rq.entries),
				.next = &requests[count + 1],
				.sg_list = &parts[count],
				.num_sge = 1,
			};
		}
		requests[count - 1].next = NULL;
		io->rq.posted += count;
		int error = ibv_post_recv(io->qp, requests, &refused);
		if (unlikely(error))
			fail_to_post(io, error);
	}
}

static void signal_request(struct verbs_io *io, struct chain *chain, struct ibv_send_wr *request)
{
	request->send_flags |= IBV_SEND_SIGNALED;
	io->sq.awaited++;
	io->sq.unsignalled = 0;
	io->sq.has_unreaped = false;
	chain->unreported = NULL;
}

/* Takes the next place on the send queue. `work` is kept only if it has a `done`. */
static struct ibv_send_wr *add_request(struct verbs_io *io, struct chain *chain, enum ibv_wr_opcode opcode,
				       struct fabric_work *work)
{
	INVARIANT(chain->count < CHAIN_MAX && io->sq.posted - io->sq.retired < io->sq.depth);
	struct ibv_send_wr *request = &chain->requests[chain->count];
	*request = (struct ibv_send_wr){
		.wr_id = io->member.id | (io->sq.posted & ~ID_RECEIVE),
		.next = request + 1,
		.sg_list = chain->parts[chain->count++],
		.opcode = opcode,
	};
	bool is_read = opcode == IBV_WR_RDMA_READ, reported = work && work->done;
	io->sq.entries[io->sq.posted++ & io->sq.entry_mask] =
		(struct verbs_send_entry){.work = reported ? work : NULL, .is_read = is_read};
	/* A completion implies those of all earlier requests, except Reads: siw lets others overtake them. */
	if (is_read && chain->unreported)
		signal_request(io, chain, chain->unreported);
	if (is_read || ++io->sq.unsignalled >= io->sq.depth / 2)
		signal_request(io, chain, request);
	else if (chain->unreported || (reported && !work->unhurried))
		chain->unreported = request;
	else if (reported)
		io->sq.has_unreaped = true;
	return request;
}

static void ensure_signalled(struct verbs_io *io, struct chain *chain, struct ibv_send_wr *request)
{
	if (!(request->send_flags & IBV_SEND_SIGNALED))
		signal_request(io, chain, request);
}

static void add_part(struct ibv_send_wr *request, const void *data, uint32_t length, uint32_t key)
{
	if (length)
		request->sg_list[request->num_sge++] = part_of(data, length, key);
}

static void copy_message(uint8_t *to, const struct fabric_work *work, bool with_data)
{
	if (work->head_length)
		memcpy(to, work->head, work->head_length);
	if (with_data && work->length)
		memcpy(to + work->head_length, work->data, work->length);
}

static struct ibv_send_wr *add_send_request(struct verbs_io *io, struct chain *chain,
					    struct fabric_work *work, bool copied)
{
	/* Finishing early saves most commands a completion, and at a low queue depth a wake-up too. */
	bool finishes_early = copied && work->answered && work->done;
	struct fabric_work *awaited = finishes_early ? NULL : work;
	list_remove(&work->node);
	if (finishes_early)
		list_append(&chain->copied, &work->node);
	if (!work->invalidates || io->base.sends_plainly)
		return add_request(io, chain, IBV_WR_SEND, awaited);
	struct ibv_send_wr *request = add_request(io, chain, IBV_WR_SEND_WITH_INV, awaited);
	/* rdma-core's siw provider reads the key from the field that is meant for RDMA. */
	request->invalidate_rkey = request->wr.rdma.rkey = work->remote_key;
	return request;
}

/* False if it must wait for the bounce buffer. */
static bool add_send(struct verbs_io *io, struct chain *chain, struct fabric_work *work)
{
	uint32_t total = work->head_length + work->length, index = io->sq.posted & io->sq.entry_mask;
	uint8_t *slot = io->sq.heads + (size_t)index * FABRIC_HEAD_MAX;
	if (likely(total &&
		   total <= (work->invalidates ? io->sq.max_inline_invalidating : io->sq.max_inline))) {
		struct ibv_send_wr *request = add_send_request(io, chain, work, true);
		request->send_flags |= IBV_SEND_INLINE;
		/* One scatter entry only: before v44, Intel's library sent only the first. */
		if (work->length)
			copy_message(slot, work, true);
		add_part(request, work->length ? slot : work->head, total, 0);
		return true;
	}
	bool copied = !arena_holds(&io->arena, work->data, work->length) || total <= FABRIC_HEAD_MAX;
	bool bounced = copied && total > FABRIC_HEAD_MAX;
	if (bounced && io->sq.bounce_busy)
		return false;
	uint8_t *space = bounced ? io->sq.bounce : slot;
	struct ibv_send_wr *request = add_send_request(io, chain, work, copied);
	copy_message(space, work, copied);
	add_part(request, space, copied ? total : work->head_length, io->sq.mr->lkey);
	if (!copied)
		add_part(request, work->data, work->length, io->arena_mr->lkey);
	if (bounced)
		io->sq.entries[index].bounced = io->sq.bounce_busy = true;
	if (bounced || total >= io->sq.signal_length)
		ensure_signalled(io, chain, request);
	return true;
}

static void add_transfer(struct verbs_io *io, struct chain *chain, struct fabric_work *work)
{
	struct ibv_send_wr *request = add_request(
		io, chain, work->opcode == FABRIC_READ ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, work);
	list_remove(&work->node);
	request->wr.rdma.remote_addr = work->remote_address;
	request->wr.rdma.rkey = fabric_remote_key(work);
	const struct fabric_arena *added = fabric_find_arena(&io->base, work);
	const struct ibv_mr *mr = unlikely(added) ? added->registration : io->arena_mr;
	if (work->length)
		add_part(request, work->data, work->length, mr->lkey);
	if (work->length >= io->sq.signal_length)
		ensure_signalled(io, chain, request);
}

static void add_window_work(struct verbs_io *io, struct chain *chain, struct verbs_window *window)
{
	if (window->revoked) {
		add_request(io, chain, IBV_WR_LOCAL_INV, window->revoked)->invalidate_rkey = window->mw->rkey;
		window->revoked = NULL;
		return;
	}
	struct ibv_send_wr *request = add_request(io, chain, IBV_WR_BIND_MW, NULL);
	request->bind_mw.mw = window->mw;
	request->bind_mw.rkey = ibv_inc_rkey(window->mw->rkey);
	request->bind_mw.bind_info = window->binding;
	io->windows.bound_keys[window - io->windows.slots] = request->bind_mw.rkey;
}

/* Windows go first, so a key is valid before any message that was posted after its grant. */
static void fill_chain(struct verbs_io *io, struct chain *chain)
{
	while (chain->count < CHAIN_MAX && io->sq.posted - io->sq.retired < io->sq.depth) {
		struct verbs_window *window = list_pop(&io->windows.pending, struct verbs_window, node);
		if (window) {
			add_window_work(io, chain, window);
			continue;
		}
		struct fabric_work *work = list_first(&io->sq.waiting, struct fabric_work, node);
		if (!work)
			return;
		if (work->opcode != FABRIC_SEND)
			add_transfer(io, chain, work);
		else if (!add_send(io, chain, work))
			return;
	}
}

static bool has_failed(struct ibv_qp *qp)
{
	struct ibv_qp_attr now;
	struct ibv_qp_init_attr first;
	return ibv_query_qp(qp, &now, IBV_QP_STATE, &first) || now.qp_state != IBV_QPS_RTS;
}

static void disable_windows(struct verbs_io *io, enum ibv_wr_opcode failed)
{
	struct verbs_device *device = io->device;
	atomic_store(&device->cannot_bind, true);
	fabric_close(&io->base, "%s cannot %s a memory window, so the next login uses the arena's key",
		     device->name, failed == IBV_WR_BIND_MW ? "bind" : "invalidate");
}

static void ring_doorbell(struct verbs_io *io, struct chain *chain)
{
	struct ibv_send_wr *refused = NULL;
	if (chain->unreported)
		signal_request(io, chain, chain->unreported);
	if (io->sq.has_unreaped)
		timer_start(io->base.reactor, &io->reap_timer, REAP_DELAY);
	else
		timer_stop(&io->reap_timer);
	chain->requests[chain->count - 1].next = NULL;
	int error = ibv_post_send(io->qp, chain->requests, &refused);
	/* Some of hns's libraries bind a window and cannot invalidate it. A failed queue pair may refuse
	 * anything. */
	if (unlikely(error) && refused && abs(error) != ENOMEM &&
	    (refused->opcode == IBV_WR_BIND_MW || refused->opcode == IBV_WR_LOCAL_INV) && !has_failed(io->qp))
		disable_windows(io, refused->opcode);
	if (unlikely(error))
		fail_to_post(io, error);
	/* A bind names the window by its old key, and the caller must store the new one. */
	for (uint32_t i = 0; io->windows.count && i < chain->count; i++)
		if (chain->requests[i].opcode == IBV_WR_BIND_MW)
			chain->requests[i].bind_mw.mw->rkey = chain->requests[i].bind_mw.rkey;
}

static void flush(struct task *task)
{
	struct verbs_io *io = container_of(task, struct verbs_io, flush);
	struct chain chain;
	post_receives(io);
	while (!fabric_is_closing(&io->base)) {
		chain.count = 0;
		chain.unreported = NULL;
		list_init(&chain.copied);
		fill_chain(io, &chain);
		if (!chain.count)
			return;
		ring_doorbell(io, &chain);
		for (struct fabric_work *work; (work = list_pop(&chain.copied, struct fabric_work, node));)
			if (!fabric_is_closing(&io->base))
				work->done(work);
	}
}

void verbs_io_post(struct fabric_conn *base, struct fabric_work *work)
{
	struct verbs_io *io = container_of(base, struct verbs_io, base);
	list_append(&io->sq.waiting, &work->node);
	task_defer(base->reactor, &io->flush);
}

/* Having a `done` is what gets it signalled. */
static void on_reaped(struct fabric_work *reaper)
{
	(void)reaper;
}

/* The reaper has no buffer, so it may be posted again before it has completed. */
void verbs_io_hurry(struct fabric_conn *base)
{
	struct verbs_io *io = container_of(base, struct verbs_io, base);
	bool is_needed = io->sq.has_unreaped;
	list_for_each(work, &io->sq.waiting, struct fabric_work, node)
		is_needed = work->unhurried || (is_needed && !work->done);
	if (!is_needed)
		return;
	list_remove(&io->reaper.node);
	verbs_io_post(base, &io->reaper);
}

static void on_reap_timer(struct timer *timer)
{
	verbs_io_hurry(&container_of(timer, struct verbs_io, reap_timer)->base);
}

uint32_t verbs_io_grant_key(struct fabric_conn *base, uint32_t slot, uint8_t *data, uint32_t length,
			    bool peer_writes)
{
	struct verbs_io *io = container_of(base, struct verbs_io, base);
	if (unlikely(fabric_is_closing(base)))
		return 0;
	if (!io->windows.count)
		return io->arena_mr->rkey;
	INVARIANT(slot < io->windows.count);
	struct verbs_window *window = &io->windows.slots[slot];
	window->binding = (struct ibv_mw_bind_info){
		.mr = io->arena_mr,
		.addr = (uintptr_t)data,
		.length = length,
		.mw_access_flags = peer_writes ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ,
	};
	/* Binding an empty range is an error. An unbound key does as well, since it reaches nothing. */
	if (length) {
		list_append(&io->windows.pending, &window->node);
		task_defer(base->reactor, &io->flush);
	}
	return ibv_inc_rkey(window->mw->rkey);
}

bool verbs_io_revoke_key(struct fabric_conn *base, uint32_t slot, struct fabric_work *work)
{
	struct verbs_io *io = container_of(base, struct verbs_io, base);
	if (unlikely(fabric_is_closing(base)))
		return false;
	INVARIANT(slot < io->windows.count);
	struct verbs_window *window = &io->windows.slots[slot];
	list_remove(&window->node);
	io->windows.proven |= window->binding.length > 0;
	/* Exactly once: rxe breaks on the invalidation of a window that is not bound. */
	if (!io->windows.bound_keys[slot])
		return true;
	io->windows.bound_keys[slot] = 0;
	window->revoked = work;
	list_append(&io->windows.pending, &window->node);
	task_defer(base->reactor, &io->flush);
	return false;
}

static void note_invalidation(struct verbs_io *io, uint32_t key)
{
	for (uint32_t slot = 0; slot < io->windows.count; slot++) {
		if (io->windows.bound_keys[slot] == key) {
			io->windows.bound_keys[slot] = 0;
			return;
		}
	}
}

static inline void deliver(struct verbs_io *io, struct verbs_receive *receive)
{
	timer_stop(&io->wakeup_timer);
	/* The receive is posted again after the handler has returned, and before any work that it posts. */
	list_append(&io->rq.consumed, &receive->node);
	task_defer(io->base.reactor, &io->flush);
	io->base.handler->received(&io->base, receive->data, receive->length);
}

/* A siw listener overlooks a message that comes right behind its acceptance, until more bytes follow. */
static void send_wakeup(struct timer *timer)
{
	struct verbs_io *io = container_of(timer, struct verbs_io, wakeup_timer);
	if (io->sq.posted && !list_is_linked(&io->wakeup.node))
		verbs_io_post(&io->base, &io->wakeup);
	io->wakeup_delay *= 2;
	if (io->wakeup_delay <= LAST_WAKEUP)
		timer_start(io->base.reactor, timer, io->wakeup_delay);
}

void verbs_io_start(struct verbs_io *io, bool is_passive, const uint8_t *private_data, uint32_t length)
{
	INVARIANT(!io->established && !fabric_is_closing(&io->base));
	io->established = true;
	if (!is_passive && verbs_device_is_iwarp(io->device))
		timer_start(io->base.reactor, &io->wakeup_timer, io->wakeup_delay);
	io->base.handler->established(&io->base, private_data, length);
	while (!fabric_is_closing(&io->base) && !list_is_empty(&io->rq.early))
		deliver(io, list_pop(&io->rq.early, struct verbs_receive, node));
}

void verbs_io_stop(struct verbs_io *io)
{
	timer_stop(&io->reap_timer);
	timer_stop(&io->wakeup_timer);
	/* The owners may reuse their work at `closed`, so it must be on no list by then. */
	while (list_pop(&io->sq.waiting, struct fabric_work, node))
		;
}

static void complete_receive(struct verbs_io *io, const struct ibv_wc *completion)
{
	struct verbs_receive *receive = &io->rq.entries[(uint32_t)completion->wr_id & ~ID_RECEIVE];
	receive->length = completion->byte_len;
	/* rxe passes on the kernel's flag, which here means a checksum that no connected queue pair has. */
	if (completion->wc_flags & (IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK))
		note_invalidation(io, completion->invalidated_rkey);
	if (unlikely(completion->opcode != IBV_WC_RECV || receive->length > io->rq.size))
		fabric_close(&io->base, "the peer sent an RDMA Write with immediate data");
	else if (likely(io->established))
		deliver(io, receive);
	else
		list_append(&io->rq.early, &receive->node);
}

static void finish(struct verbs_io *io, struct verbs_send_entry *entry)
{
	entry->finished = true;
	if (unlikely(entry->bounced))
		io->sq.bounce_busy = false;
	if (entry->work && !fabric_is_closing(&io->base))
		entry->work->done(entry->work);
}

static void complete_send(struct verbs_io *io, uint32_t id)
{
	uint32_t position = io->sq.retired + ((id - io->sq.retired) & ~ID_RECEIVE);
	if (unlikely(position - io->sq.retired >= io->sq.posted - io->sq.retired))
		return;
	for (; (int32_t)(position - io->sq.swept) >= 0; io->sq.swept++) {
		struct verbs_send_entry *entry = &io->sq.entries[io->sq.swept & io->sq.entry_mask];
		if (!entry->is_read)
			finish(io, entry);
	}
	if (io->sq.entries[position & io->sq.entry_mask].is_read)
		finish(io, &io->sq.entries[position & io->sq.entry_mask]);
	while (io->sq.retired != io->sq.swept && io->sq.entries[io->sq.retired & io->sq.entry_mask].finished)
		io->sq.retired++;
	if (!list_is_empty(&io->sq.waiting) || !list_is_empty(&io->windows.pending))
		task_defer(io->base.reactor, &io->flush);
}

static void complete_with_error(struct verbs_io *io, enum ibv_wc_status status)
{
	if (fabric_is_closing(&io->base))
		io->draining(io);
	/* Only the first bind tests the device. The peer may have caused the failure of a later one. */
	else if (status == IBV_WC_MW_BIND_ERR && !io->windows.proven)
		disable_windows(io, IBV_WR_BIND_MW);
	/* A rejection flushes the queues before its CM event arrives. Wait for the event, which says why. */
	else if (io->established || status != IBV_WC_WR_FLUSH_ERR)
		fabric_close(&io->base, "%s", verbs_explain_completion(status));
}

static void completed(struct verbs_cq_member *member, const struct ibv_wc *completion)
{
	struct verbs_io *io = container_of(member, struct verbs_io, member);
	bool is_receive = completion->wr_id & ID_RECEIVE;
	if (is_receive)
		io->rq.posted--;
	else if (io->sq.awaited) /* a flush completes unsignalled requests too */
		io->sq.awaited--;
	if (unlikely(completion->status != IBV_WC_SUCCESS || fabric_is_closing(&io->base)))
		complete_with_error(io, completion->status);
	else if (is_receive)
		complete_receive(io, completion);
	else
		complete_send(io, (uint32_t)completion->wr_id);
}

void verbs_io_add_receives(struct verbs_io *io, const struct ibv_mr *mr, uint8_t *memory, uint32_t count)
{
	INVARIANT(io->rq.count + count <= io->base.max_receives);
	for (uint32_t i = 0; i < count; i++) {
		struct verbs_receive *receive = &io->rq.entries[io->rq.count++];
		receive->data = memory + i * verbs_receive_stride(io);
		receive->local_key = mr->lkey;
		list_append(&io->rq.consumed, &receive->node);
	}
	post_receives(io);
}

void verbs_io_init(struct verbs_io *io)
{
	io->member.completed = completed;
	io->flush.run = flush;
	io->reaper = (struct fabric_work){.opcode = FABRIC_WRITE, .done = on_reaped};
	io->reap_timer.fire = on_reap_timer;
	io->wakeup.opcode = FABRIC_WRITE;
	io->wakeup_timer.fire = send_wakeup;
	io->wakeup_delay = FIRST_WAKEUP;
	list_init(&io->sq.waiting);
	list_init(&io->rq.consumed);
	list_init(&io->rq.early);
	list_init(&io->windows.pending);
}
