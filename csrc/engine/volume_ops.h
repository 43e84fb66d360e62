/* What the operations of a front end need from a volume's object. */
#pragma once

#include "engine/operations.h"
#include "volume/volume.h"

struct volume_queue *volume_object_queue(struct volume_object *owner);
