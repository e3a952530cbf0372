/* One client's socket. */
#pragma once

#include <sys/queue.h>
#include <uv.h>

#include "daemon/net/quota.h"
#include "daemon/sched/sched.h"
#include "daemon/telemetry/meter.h"
#include "proto/channel.h"
#include "proto/messages.h"

#define OUT_OF_DESCRIPTORS "the daemon has no descriptors left for clients; raise its limit on open files"

struct server;

struct connection {
	struct server *server;
	TAILQ_ENTRY(connection) link;
	uint64_t id;
	pid_t pid;
	uid_t uid;
	bool admin; /* it came through the admin socket */
	char name[64];

	enum {
		CONNECTION_GREETING, /* the hello has yet to come */
		CONNECTION_OPEN,
		CONNECTION_CLOSED, /* replies go nowhere; freed with the last reference */
	} state;
	uint64_t features;
	unsigned references; /* the poll handle's, and one for each request and resource */

	struct channel channel;
	uv_poll_t poll;
	int events;		   /* being polled for */
	bool backlog;		   /* commands may have been read but not handled */
	const struct error *fault; /* why it is to be dropped in its next turn, or NULL */
	size_t counted_unsent;	   /* its part of the server's unsent_memory */
	bool awaits_turn;
	TAILQ_ENTRY(connection) turn_link;

	TAILQ_HEAD(, request) requests;
	TAILQ_HEAD(, client_resource) resources; /* those that commands can name */
	TAILQ_HEAD(openings, opening) openings;	 /* only the first is under way */
	TAILQ_HEAD(, recipient) recipients;
	uint64_t last_resource_id;
	uint64_t held[N_QUOTAS];
	unsigned owed;	      /* final replies */
	unsigned queued;      /* of those, the ones to queries and openings */
	unsigned event_waits; /* requests that wait for their CUDA event */

	struct sched_client sched;
	struct meter meter;
};

/* Takes over the socket. The connection may hold only descriptors with numbers below `fd_limit`. */
void connection_open(struct server *server, int fd, bool admin, int fd_limit);

struct connection *connection_get(struct connection *connection);
void connection_put(struct connection *connection);

/* Sends a reply. If that fails, the connection closes, but only from the event loop: callers never see their requests
 * or resources vanish. */
void connection_reply(struct connection *connection, const Moe__Reply *reply);
void connection_refuse(struct connection *connection, uint64_t id, const struct error *failure);

/* Sends a reply with a copy of `fd`, or fails and leaves the connection as it was. The kernel counts unread descriptors
 * against the sender, so each client gets one at a time: until it has read all earlier replies, this gives -EAGAIN. */
int connection_pass_fd(struct connection *connection, const Moe__Reply *reply, int fd, struct error *err);

/* Whether the client has fallen behind in reading its replies. */
bool connection_is_congested(const struct connection *connection);

/* These bracket a command that is answered later: a daemon that is stopping keeps the connection open for it. */
void connection_owe(struct connection *connection);
void connection_settle(struct connection *connection);

/* To be called at each stage of the server's stop. */
void connection_stop(struct connection *connection);
