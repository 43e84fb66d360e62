/* The only header the control plane sees. It is internal: no part of it is a stable interface. */
#pragma once

#include "iserd/ceph.h"
#include "iserd/core.h"
#include "iserd/disk.h"
#include "iserd/initiator.h"
#include "iserd/load.h"
#include "iserd/sim.h"
#include "iserd/srp.h"
#include "iserd/target.h"
#include "iserd/ublk.h"
