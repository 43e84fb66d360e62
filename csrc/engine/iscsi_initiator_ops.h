/* The initiator's iSCSI connections as objects. */
#pragma once

#include "engine/call.h"

extern const struct object_type iscsi_initiator_type;

void op_iscsi_connect(struct call *call);
void op_iscsi_start_initiator(struct call *call);
void op_iscsi_start_discovery(struct call *call);
