/* A target's SRP channels as objects. */
#include <errno.h>
#include <stdlib.h>

#include "engine/target_ops.h"
#include "srp/target.h"

struct srp_target_object {
	struct object object;
	struct srp_target channel;
	struct call *requesting, *starting, *rejecting, *watching, *closing;
	bool handle_closed;
};

static void on_changed(struct srp_target *channel)
{
	struct srp_target_object *srp = container_of(channel, struct srp_target_object, channel);
	if (srp->requesting && channel->requested && !channel->closed) {
		struct iserd_srp_request request = {channel->request.login,
						    {channel->fabric->local, channel->fabric->remote}};
		reply_srp_request(call_unpark(&srp->requesting), &request);
	}
	if (channel->established)
		reply_srp_start_target(call_unpark(&srp->starting));
	if (!channel->closed)
		return;
	reply_srp_reject(call_unpark(&srp->rejecting));
	call_fail(call_unpark(&srp->requesting), ECONNRESET, "%s", channel->reason.text);
	call_fail(call_unpark(&srp->starting), ECONNRESET, "%s", channel->reason.text);
	call_fail(call_unpark(&srp->watching), ECONNRESET, "%s", channel->reason.text);
	/* A session whose store is stuck outlasts its handle. */
	reply_close(call_unpark(&srp->closing));
	if (srp->handle_closed && !channel->session)
		free(srp);
}

static void close_channel(struct object *object, struct call *call)
{
	struct srp_target_object *srp = container_of(object, struct srp_target_object, object);
	srp->handle_closed = true;
	srp->closing = call;
	srp_target_close(&srp->channel, "closed at this end");
	on_changed(&srp->channel);
}

const struct object_type srp_target_type = {.close = close_channel};

struct object *take_srp_connection(struct fabric_conn *fabric)
{
	struct srp_target_object *srp = call_new_object(NULL, srp_target);
	if (!srp)
		return NULL;
	srp->channel.changed = on_changed;
	srp_target_take(&srp->channel, fabric);
	return &srp->object;
}

void op_srp_adopt(struct call *call, const struct iserd_endpoint *local)
{
	struct srp_target_object *srp = call_new_object(call, srp_target);
	if (!srp)
		return;
	srp->channel.changed = on_changed;
	struct reason why = {0};
	if (srp_target_adopt(&srp->channel, call->reactor, call_take_fd(call), local->crc, &why)) {
		reply_srp_adopt(call, &srp->object);
	} else {
		free(srp);
		call_fail(call, EIO, "%s", why.text);
	}
}

void op_srp_request(struct call *call, struct srp_target_object *srp)
{
	call_park(&srp->requesting, call);
	on_changed(&srp->channel);
}

static bool awaits_answer(const struct srp_target *channel)
{
	return channel->requested && !channel->session && !srp_target_is_closing(channel);
}

void op_srp_reject(struct call *call, struct srp_target_object *srp, const uint32_t *rejection)
{
	if (awaits_answer(&srp->channel))
		srp_target_reject(&srp->channel, *rejection);
	else
		srp_target_close(&srp->channel, "the login was rejected");
	call_park(&srp->rejecting, call);
	on_changed(&srp->channel);
}

void op_srp_start_target(struct call *call, struct srp_target_object *srp,
			 const struct iserd_srp_start_args *args)
{
	struct disk_target *target;
	struct disk_queue *disk = call_find_disk_queue(call, args->disk, &target);
	struct disk_access access = call_disk_access(call, args->access);
	if (disk && awaits_answer(&srp->channel))
		srp_target_accept(&srp->channel, disk, &access, args->closed_channels);
	else
		srp_target_close(&srp->channel, "the target has gone, or no login awaits an answer");
	if (disk)
		disk_target_release(target);
	call_park(&srp->starting, call);
	on_changed(&srp->channel);
}

void op_srp_watch(struct call *call, struct srp_target_object *srp)
{
	call_park(&srp->watching, call);
	on_changed(&srp->channel);
}

void op_srp_set_access(struct call *call, struct srp_target_object *srp,
		       const struct iserd_set_access_args *args)
{
	struct disk_access access = call_disk_access(call, args->access);
	srp_target_set_access(&srp->channel, &access, args->luns_changed);
	reply_srp_set_access(call);
}
