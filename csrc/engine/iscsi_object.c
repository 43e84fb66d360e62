#include "engine/iscsi_object.h"

#include <errno.h>

static void answer_calls(struct iscsi_object *iscsi)
{
	struct iscsi_conn *conn = iscsi->conn;
	if (iscsi->sending && !conn->outbox.size)
		call_reply(call_unpark(&iscsi->sending), NULL, 0);
	/* A refusal is often the peer's last word, so a PDU outranks the close. */
	if (iscsi->receiving && conn->inbox.size) {
		call_reply(call_unpark(&iscsi->receiving), iscsi_inbox_bytes(conn), conn->inbox.size);
		conn->inbox.size = 0;
	}
	if (iscsi->sending && conn->closed)
		call_fail(call_unpark(&iscsi->sending), ECONNRESET, "%s", conn->reason.text);
	if (iscsi->receiving && conn->closed)
		call_fail(call_unpark(&iscsi->receiving), ECONNRESET, "%s", conn->reason.text);
}

static void on_changed(struct iscsi_conn *conn)
{
	struct iscsi_object *iscsi = conn->owner;
	answer_calls(iscsi);
	if (iscsi->changed)
		iscsi->changed(iscsi);
	if (conn->closed && iscsi->handle_closed)
		iscsi->release(iscsi, call_unpark(&iscsi->closing));
}

void iscsi_object_init(struct iscsi_object *iscsi, struct iscsi_conn *conn)
{
	static const struct iscsi_owner_ops ops = {.changed = on_changed};
	iscsi->conn = conn;
	conn->owner = iscsi;
	conn->owner_ops = &ops;
}

void iscsi_object_close(struct object *object, struct call *call)
{
	struct iscsi_object *iscsi = container_of(object, struct iscsi_object, object);
	iscsi->handle_closed = true;
	if (iscsi->conn->closed) {
		iscsi->release(iscsi, call);
		return;
	}
	iscsi->closing = call;
	iscsi_close_after_logout(iscsi->conn, "closed at this end");
}

struct iscsi_conn *iscsi_object_conn(struct object *object)
{
	return container_of(object, struct iscsi_object, object)->conn;
}

static struct iscsi_object *iscsi_of(struct call *call)
{
	const struct object_type *type = call->object->type;
	struct iscsi_conn *conn = type->iscsi ? type->iscsi(call->object) : NULL;
	if (conn)
		return conn->owner;
	call_fail(call, EINVAL, "it is not an iSCSI connection");
	return NULL;
}

void op_iscsi_send(struct call *call)
{
	struct iscsi_object *iscsi = iscsi_of(call);
	if (!iscsi)
		return;
	struct iscsi_conn *conn = iscsi->conn;
	if (conn->closed) {
		call_fail(call, ECONNRESET, "%s", conn->reason.text);
	} else if (conn->outbox.size) {
		call_fail(call, EBUSY, "the last PDU has not left yet");
	} else if (call->data_size < ISCSI_BHS_SIZE || call->data_size > sizeof conn->outbox.bytes) {
		call_fail(call, EINVAL, "a PDU of %zu bytes cannot be sent", call->data_size);
	} else {
		iscsi->sending = call;
		iscsi_send_control(conn, call->data, (uint32_t)call->data_size);
	}
}

void op_iscsi_receive(struct call *call)
{
	struct iscsi_object *iscsi = iscsi_of(call);
	if (!iscsi)
		return;
	call_park(&iscsi->receiving, call);
	answer_calls(iscsi);
}
