/* The calls on a LUN that gateways share. */
#include <errno.h>
#include <string.h>

#include "engine/ceph_ops.h"
#include "engine/lun_object.h"
#include "store/rbd.h"

/* A deactivation is rare, so it looks at the LUN this often instead of costing each command a check. */
#define DRAIN_CHECK (10 * MILLISECOND)

static bool require_shared(struct call *call, const struct lun_object *lun)
{
	if (!lun->is_shared)
		call_fail(call, EINVAL, "its store is not shared");
	return lun->is_shared;
}

void op_disk_lun_update(struct call *call, struct lun_object *lun, const struct iserd_gateway_view *view)
{
	if (!require_shared(call, lun))
		return;
	if (view->other_count > ISERD_OTHER_GATEWAYS_MAX || view->inactive_state == ISERD_ACCESS_OPTIMIZED) {
		call_fail_errno(call, EINVAL);
		return;
	}
	struct iserd_gateway_report report = {.failure = lun->client ? rbd_store_failure(lun->store) : 0};
	report.timed_out = rbd_store_timed_out(lun->store);
	rbd_store_note_length(lun->store, view->length);
	disk_lun_update(lun->lun, view, &report);
	reply_disk_lun_update(call, &report);
}

void op_disk_lun_adopt(struct call *call, struct lun_object *lun)
{
	if (!require_shared(call, lun))
		return;
	int error = disk_lun_adopt(lun->lun, call->data, call->data_size);
	if (error == EBADMSG)
		call_fail(call, error, "its saved reservations contradict each other");
	else if (error)
		call_fail_errno(call, error);
	else
		reply_disk_lun_adopt(call);
}

void op_disk_lun_activate(struct call *call, struct lun_object *lun, const uint64_t *client)
{
	if (!require_shared(call, lun))
		return;
	struct ceph_object *claimed = lun->client ? NULL : ceph_object_claim(call, *client);
	if (!claimed) {
		call_fail(call, EINVAL, "it has a client already, or the new one is not open");
		return;
	}
	lun->client = claimed;
	rbd_store_start(lun->store, ceph_object_client(claimed));
	disk_lun_set_active(lun->lun, true);
	reply_disk_lun_activate(call);
}

static void check_drain(struct timer *timer)
{
	struct lun_object *lun = container_of(timer, struct lun_object, drain_timer);
	if (disk_lun_uses_store(lun->lun)) {
		timer_start(lun->store->reactor, timer, DRAIN_CHECK);
		return;
	}
	uint32_t has_doubts = lun->client && rbd_store_has_doubts(lun->store);
	ceph_object_release(lun->client);
	lun->client = NULL;
	reply_disk_lun_deactivate(call_unpark(&lun->deactivating), &has_doubts);
}

void op_disk_lun_deactivate(struct call *call, struct lun_object *lun)
{
	if (!require_shared(call, lun))
		return;
	disk_lun_set_active(lun->lun, false);
	rbd_store_stop(lun->store);
	call_park(&lun->deactivating, call);
	timer_stop(&lun->drain_timer);
	lun->drain_timer.fire = check_drain;
	check_drain(&lun->drain_timer);
}

/* Every wait reports a claim until that has ended, so an abandoned wait loses nothing. */
void gateway_claimed(struct disk_lun_owner *owner)
{
	struct lun_object *lun = container_of(owner, struct lun_object, owner);
	struct iserd_initiator_stats who = {0};
	if (!lun->awaiting_claim || !disk_lun_find_claim(lun->lun, &who))
		return;
	size_t length = strlen((const char *)who.name);
	reply_disk_lun_next_claim(call_unpark(&lun->awaiting_claim), length ? who.name : who.srp_port,
				  length ? length : sizeof who.srp_port);
}

void op_disk_lun_next_claim(struct call *call, struct lun_object *lun)
{
	call_park(&lun->awaiting_claim, call);
	gateway_claimed(&lun->owner);
}

void op_disk_lun_refuse_claims(struct call *call, struct lun_object *lun)
{
	disk_lun_refuse_claims(lun->lun);
	reply_disk_lun_refuse_claims(call);
}

void gateway_close(struct lun_object *lun)
{
	call_fail(call_unpark(&lun->awaiting_claim), ECANCELED, "the LUN has been closed");
	call_fail(call_unpark(&lun->deactivating), ECANCELED, "the LUN has been closed");
	timer_stop(&lun->drain_timer);
	rbd_store_stop(lun->store);
}
