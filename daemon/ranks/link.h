/* A transport for several threads, whose waits leave the core free and end when a rank falls silent. Rank 0 talks to
 * each of the others, and they only to it. */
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

/* Starts zeroed. */
struct transfer {
	uint64_t request;
	bool active;
};

struct link;

/* A rank that has been silent for `timeout_ms` counts as lost. */
int link_open(struct transport *transport, uint32_t timeout_ms, struct link **ret, struct error *err);

/* Takes leave, and closes the transport. If a rank is lost it leaves that open, and the process must exit. */
void link_close(struct link *link);

const struct transport *link_transport(const struct link *link);

/* Returns -ENOTRECOVERABLE once a rank is lost, and -ESHUTDOWN once rank 0 has taken leave. So do all waits. */
int link_check(struct link *link, struct error *err);

/* Readable from then on. */
int link_alarm(const struct link *link);

/* A failure shows in the wait, which every transfer needs. */
void link_send(struct link *link, struct transfer *transfer, struct message message);
void link_receive(struct link *link, struct transfer *transfer, struct message message);

/* For what may be long in coming: it polls for a moment, and then sleeps for a part of the time that has passed.
 * A transfer that is not active counts as ended. */
int link_wait(struct link *link, struct transfer *transfer, struct error *err);

/* For what is on its way, and moves only while it is polled. */
int link_wait_eagerly(struct link *link, struct transfer *transfer, struct error *err);

/* Gives up after a time with -ETIMEDOUT, and leaves the transfer active. */
int link_wait_for(struct link *link, struct transfer *transfer, uint64_t limit_ns, struct error *err);

/* Whether transfers are to move on while no thread waits for one. */
void link_hurry(struct link *link, bool hurry);
