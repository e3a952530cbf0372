/* A link wraps a transport so that several threads can use it. Its waits leave the core free, and end when a rank stops
 * sending heartbeats. Rank 0 talks to each of the other ranks, and they talk only to rank 0. */
#pragma once

#include "daemon/ranks/transport.h"

enum tag {
	TAG_HEARTBEAT,
	TAG_GREETING,
	TAG_COMMAND,
	TAG_ANSWER,
	TAG_WAVE,
	TAG_INPUTS,
	TAG_OUTCOME,
	TAG_SUMS,
};

/* A transfer is one send or receive. It starts zeroed. */
struct transfer {
	uint64_t request;
	bool active;
};

struct link;

/* A rank that has been silent for `timeout_ms` counts as lost. */
int link_open(struct transport *transport, uint32_t timeout_ms, struct link **ret, struct error *err);

/* Tells the other ranks that this one is stopping, and closes the transport. If a rank has been lost, the transport
 * stays open and the process must exit. */
void link_close(struct link *link);

const struct transport *link_transport(const struct link *link);

/* Returns -ENOTRECOVERABLE once a rank is lost, and -ESHUTDOWN once rank 0 has stopped. All waits fail in the same
 * way. */
int link_check(struct link *link, struct error *err);

/* Returns a descriptor that becomes readable as soon as link_check() would fail. */
int link_alarm(const struct link *link);

/* These start a transfer. Every transfer must be waited for, and the wait reports any failure. */
void link_send(struct link *link, struct transfer *transfer, struct message message);
void link_receive(struct link *link, struct transfer *transfer, struct message message);

/* Waits for a transfer that may take long. It polls for a moment, and then sleeps between polls. A transfer that is not
 * active counts as ended. */
int link_wait(struct link *link, struct transfer *transfer, struct error *err);

/* Waits for a transfer that is already under way. It polls for longer, since the data moves only while it is polled. */
int link_wait_eagerly(struct link *link, struct transfer *transfer, struct error *err);

/* Waits like link_wait(), but returns -ETIMEDOUT after `limit_ns`, and leaves the transfer active. */
int link_wait_for(struct link *link, struct transfer *transfer, uint64_t limit_ns, struct error *err);

/* While `hurry` is set, the heartbeat thread polls often, so that transfers make progress while no thread waits for
 * one. */
void link_hurry(struct link *link, bool hurry);
