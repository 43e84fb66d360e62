/* An SRP channel at the target: it reads the login, and once that is accepted serves a disk. */
#pragma once

#include "fabric/fabric.h"
#include "scsi/disk/disk.h"
#include "srp/login.h"

struct srp_session;

/* The owner embeds it, zeroed but for `changed`, and reads the rest. */
struct srp_target {
	/* A field below has changed. Once it is `closed` and has no `session`, this may free the channel. */
	void (*changed)(struct srp_target *channel);
	struct fabric_conn *fabric; /* NULL once closed */
	struct srp_login_request request;
	bool requested; /* a valid login request has arrived */
	bool established;
	bool closed; /* then `reason` is set */
	struct reason reason;
	struct srp_session *session; /* from the accept until none of its writes can land any more */
};

/* Takes a connection from a listener. */
void srp_target_take(struct srp_target *channel, struct fabric_conn *fabric);
/* Takes an accepted socket for the built-in iWARP. False, with `why` set, on failure. */
bool srp_target_adopt(struct srp_target *channel, struct reactor *reactor, int fd, bool crc,
		      struct reason *why);

static inline bool srp_target_is_closing(const struct srp_target *channel)
{
	return !channel->fabric || fabric_is_closing(channel->fabric);
}

/* One of these two answers a login, on a channel that is not closing. A failure closes it. */
void srp_target_accept(struct srp_target *channel, struct disk_queue *disk, const struct disk_access *access,
		       bool closed_channels);
void srp_target_reject(struct srp_target *channel, uint32_t rejection);

/* `announce` asks the initiator to rescan its LUNs: an idle one would never fetch the unit attention. */
void srp_target_set_access(struct srp_target *channel, const struct disk_access *access, bool announce);
/* Idempotent. */
void srp_target_close(struct srp_target *channel, const char *reason);
