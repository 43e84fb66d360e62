/* One hardware queue of a ublk device, as a client of a volume. */
#pragma once

#include "volume/client.h"

struct ublk_queue;

/*
 * `volume` may be NULL. Returns 0 or an errno value. `ended` runs at most once: with 0 when the volume drains
 * or the device is stopped, or with the errno value of a command that the kernel has refused.
 */
int ublk_open(struct ublk_queue **opened, struct reactor *reactor, struct volume_queue *volume,
	      void (*ended)(void *owner, int error), void *owner);
/* Takes `fd`, which is /dev/ublkcN, also on failure. Returns 0 or an errno value. */
int ublk_fetch(struct ublk_queue *queue, int fd, uint16_t index);
/* Whether the requests that no volume takes fail. Otherwise the kernel sends them to the next server. */
void ublk_set_failing(struct ublk_queue *queue, bool fails);
/* Requests that the volume has are still answered. The queue frees itself when it can. */
void ublk_close(struct ublk_queue *queue);
