/* A target's iSCSI connections and sessions as objects. */
#include <errno.h>
#include <stdlib.h>

#include "engine/iscsi_object.h"
#include "engine/target_ops.h"
#include "iscsi/target.h"

struct iscsi_target_object {
	struct iscsi_object iscsi;
	struct iscsi_target *session; /* from the end of the login until it has drained */
	struct call *starting;
	bool released;
};

const struct object_type iscsi_target_type = {.close = iscsi_object_close, .base = &iscsi_type};

static void free_if_unused(struct iscsi_target_object *connection)
{
	if (!connection->released || connection->session)
		return;
	iscsi_conn_free(connection->iscsi.conn);
	free(connection);
}

/* A session whose store is stuck outlasts its handle. That store's LUN cannot close before it has ended. */
static void release(struct iscsi_object *iscsi, struct call *call)
{
	struct iscsi_target_object *connection = container_of(iscsi, struct iscsi_target_object, iscsi);
	connection->released = true;
	reply_close(call);
	free_if_unused(connection);
}

static void on_ended(void *owner)
{
	struct iscsi_target_object *connection = owner;
	iscsi_target_free(connection->session);
	connection->session = NULL;
	free_if_unused(connection);
}

static void on_changed(struct iscsi_object *iscsi)
{
	struct iscsi_target_object *connection = container_of(iscsi, struct iscsi_target_object, iscsi);
	if (iscsi->conn->closed)
		call_fail(call_unpark(&connection->starting), ECONNRESET, "%s", iscsi->conn->reason.text);
	else if (iscsi->conn->expanded)
		reply_iscsi_start_target(call_unpark(&connection->starting));
}

/* Frees `connection` if `conn` is NULL. */
static struct object *wrap(struct iscsi_target_object *connection, struct iscsi_conn *conn)
{
	if (!conn) {
		free(connection);
		return NULL;
	}
	connection->iscsi.changed = on_changed;
	connection->iscsi.release = release;
	iscsi_object_init(&connection->iscsi, conn);
	return &connection->iscsi.object;
}

struct object *take_iser_connection(struct fabric_conn *fabric)
{
	struct iscsi_target_object *connection = call_new_object(NULL, iscsi_target);
	return connection ? wrap(connection, iser_take(fabric)) : NULL;
}

void op_iscsi_adopt(struct call *call, const struct iserd_endpoint *local)
{
	struct iscsi_target_object *connection = call_new_object(call, iscsi_target);
	if (!connection)
		return;
	struct reason why = {0};
	int fd = call_take_fd(call);
	struct object *object = wrap(connection, local->carrier == ISERD_CARRIER_IWARP
							 ? iser_adopt(call->reactor, fd, local->crc, &why)
							 : iscsi_tcp_open(call->reactor, fd, true, &why));
	if (object)
		reply_iscsi_adopt(call, object);
	else
		call_fail(call, EIO, "%s", why.text);
}

void op_iscsi_addresses(struct call *call, struct iscsi_target_object *connection)
{
	const struct iscsi_conn *conn = connection->iscsi.conn;
	if (!conn->fabric) {
		call_fail(call, ENOTCONN, "%s", conn->reason.text);
		return;
	}
	struct iserd_addresses addresses = {conn->fabric->local, conn->fabric->remote};
	reply_iscsi_addresses(call, &addresses);
}

void op_iscsi_start_target(struct call *call, struct iscsi_target_object *connection,
			   const struct iserd_start_target_args *args)
{
	struct iscsi_conn *conn = connection->iscsi.conn;
	if (iscsi_is_closing(conn)) {
		call_fail(call, ECONNRESET, "%s", conn->reason.text);
		return;
	}
	bool may_start = !conn->session_ops && !args->initiator_name[sizeof args->initiator_name - 1];
	struct disk_target *target;
	struct disk_queue *disk = may_start ? call_find_disk_queue(call, args->disk, &target) : NULL;
	if (!disk) {
		call_fail(call, EINVAL, "the target has gone, or the session has already started");
		return;
	}
	struct disk_port port;
	disk_port_iscsi(&port, (const char *)args->initiator_name, args->isid);
	struct disk_access access = call_disk_access(call, args->access);
	struct iscsi_target_setup setup = {
		.disk = disk, .port = &port, .access = &access, .ended = on_ended, .owner = connection};
	memcpy(setup.isid, args->isid, sizeof setup.isid);
	struct reason why = {0};
	conn->params = args->params;
	connection->session = iscsi_target_start(conn, &setup, &why);
	disk_target_release(target);
	if (connection->session)
		connection->starting = call;
	else
		call_fail(call, ENOMEM, "%s", why.text);
}

void op_iscsi_set_access(struct call *call, struct iscsi_target_object *connection,
			 const struct iserd_set_access_args *args)
{
	struct iscsi_target *session = connection->session;
	struct disk_access access = call_disk_access(call, args->access);
	if (session)
		iscsi_target_set_access(session, &access);
	if (session && args->luns_changed)
		iscsi_target_announce_luns(session);
	reply_iscsi_set_access(call);
}
