/* A connection is one client's socket. This module reads its frames, sends its replies, and gives each connection its
 * turns on the event loop. What the commands mean is left to the callbacks of the connection set. */
#pragma once

#include "common/log.h"
#include "daemon/engine/executor.h"
#include "daemon/net/quota.h"
#include "proto/channel.h"
#include "proto/messages.h"

#define OUT_OF_DESCRIPTORS "the daemon has no descriptors left for clients; raise its limit on open files"

struct connection {
	struct connection_set *set;
	TAILQ_ENTRY(connection) link;
	uint64_t id;
	pid_t pid;
	uid_t uid;
	bool admin; /* Whether the client came through the admin socket. */
	char name[64];

	enum {
		CONNECTION_GREETING, /* the hello has yet to come */
		CONNECTION_OPEN,
		CONNECTION_CLOSED, /* replies are discarded, and it is freed with its last reference */
	} state;
	uint64_t features;
	unsigned references; /* one for the poll handle, and one for each unanswered command and each resource */

	struct channel channel;
	uv_poll_t poll;
	int events;		   /* what the socket is being polled for */
	bool backlog;		   /* Whether commands may have been read but not yet handled. */
	const struct error *fault; /* if this is set, the connection is dropped for it in its next turn */
	size_t counted_unsent;	   /* This connection's part of the set's unsent_memory. */
	bool awaits_turn;
	TAILQ_ENTRY(connection) turn_link;

	unsigned unanswered; /* how many commands have yet to get their final reply */
	unsigned queued;     /* how many of those are queries, openings or uploads */
	struct quota_usage quota;
	struct requester requester;
	struct borrower *borrower; /* This is NULL unless the client has opened a call log. */
	struct resource_table resources;
	TAILQ_HEAD(openings, opening) openings; /* Buffers and events to be opened; only the first is under way. */
	TAILQ_HEAD(, recipient) recipients;
	LIST_HEAD(, mailbox) mailboxes;
};

struct connection_set {
	/* Takes over the frame's descriptor. An error means that the client must be dropped. */
	int (*on_frame)(struct connection *connection, const struct frame *frame, struct error *err);

	/* Must end, now or later, every command of the connection, and release its resources. */
	void (*on_close)(struct connection *connection);
	struct stats *stats;

	TAILQ_HEAD(, connection) open;
	TAILQ_HEAD(, connection) turns; /* Connections with work to do that needs no I/O. */
	uv_idle_t turn;
	uint64_t last_id;
	size_t unsent_memory; /* Bytes that the unsent replies of all clients take. */
	struct log_limit drop_log_limit;

	const struct error *stop; /* what clients are told once the daemon is stopping; NULL until then */
	bool aborting;		  /* Whether the stop has given up waiting for clients to read replies. */
};

/* Set the first three fields, and zero the rest, before this call. */
void connection_set_init(struct connection_set *set, uv_loop_t *loop);

/* Takes over the socket, and returns NULL if memory is short. The connection may hold only descriptors with numbers
 * below `fd_limit`. The caller sets up its quota, requester and resources, and then calls connection_start(). */
struct connection *connection_new(struct connection_set *set, int fd, bool admin, int fd_limit);

/* Begins to serve the connection, or drops it if the daemon has no room for it. */
void connection_start(struct connection *connection);

void connection_get(struct connection *connection);
void connection_put(struct connection *connection);

/* Sends a reply. If that fails, the connection closes, but only from the event loop: callers never see their requests
 * or resources vanish. */
void connection_reply(struct connection *connection, const Moe__Reply *reply);
void connection_refuse(struct connection *connection, uint64_t id, const struct error *failure);

/* Sends a reply with a copy of `fd`, or fails and leaves the connection as it was. The kernel counts unread descriptors
 * against the sender, so each client gets one at a time: until it has read all earlier replies, this gives -EAGAIN. */
int connection_pass_fd(struct connection *connection, const Moe__Reply *reply, int fd, struct error *err);

/* Returns whether the client has fallen behind in reading its replies. */
bool connection_is_congested(const struct connection *connection);

/* These bracket a command that is answered later. The command holds a reference to the connection, and a daemon that is
 * stopping keeps the connection open for it. */
void connection_begin_command(struct connection *connection);
void connection_end_command(struct connection *connection);

/* Arranges for whatever the connection should do next. Call it after changing the set's `stop` or `aborting`. */
void connection_update(struct connection *connection);
