#include "daemon/net/connection.h"

#include <inttypes.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/util.h"
#include "daemon/net/closer.h"
#include "daemon/net/limits.h"

/* A connection's turn ends when its commands have cost this much, and the others then have theirs. A request that is
 * admitted costs least, so that a burst of them can share a batch. Any other command is paid for with its reply. */
#define TURN_COST 16
#define REQUEST_COST 1
#define COMMAND_COST 8

void connection_get(struct connection *connection)
{
	connection->references++;
}

/* The socket closes last, so that its end tells the client that the daemon has let go of its memory. */
void connection_put(struct connection *connection)
{
	if (--connection->references)
		return;
	requester_destroy(&connection->requester);
	channel_close(&connection->channel);
	free(connection);
}

static void on_closed(uv_handle_t *handle)
{
	connection_put(container_of(handle, struct connection, poll));
}

/* A connection that is on its way out no longer counts, though its replies are freed only a moment later. */
static void count_unsent(struct connection *connection)
{
	bool leaving = connection->state == CONNECTION_CLOSED || connection->fault;
	size_t memory = leaving || connection->admin ? 0 : connection->channel.unsent_memory;

	connection->set->unsent_memory += memory - connection->counted_unsent;
	connection->counted_unsent = memory;
}

static void close_connection(struct connection *connection)
{
	struct connection_set *set = connection->set;

	if (connection->state == CONNECTION_CLOSED)
		return;
	connection->state = CONNECTION_CLOSED;
	shutdown(connection->channel.socket, SHUT_RD);
	TAILQ_REMOVE(&set->open, connection, link);
	if (connection->awaits_turn)
		TAILQ_REMOVE(&set->turns, connection, turn_link);
	set->stats->clients--;
	count_unsent(connection);
	log_debug("client %" PRIu64 " (%s) has left", connection->id, connection->name);

	set->on_close(connection);
	uv_close((uv_handle_t *)&connection->poll, on_closed);
}

static void drop(struct connection *connection, const struct error *cause)
{
	if (cause->code != -ECONNRESET) {
		log_limited(&connection->set->drop_log_limit, "dropping client %" PRIu64 " (%s, pid %d): %s",
			    connection->id, connection->name, (int)connection->pid, cause->message);
		connection_refuse(connection, 0, cause);
	}
	close_connection(connection);
}

bool connection_is_congested(const struct connection *connection)
{
	return connection->channel.unsent_memory > MAX_UNSENT_BYTES;
}

static bool takes_commands(const struct connection *connection)
{
	return connection->state != CONNECTION_CLOSED && !connection->fault && !connection_is_congested(connection) &&
	       connection->queued < MAX_QUEUED_COMMANDS;
}

static int handle_commands(struct connection *connection, struct error *err)
{
	struct frame frame;

	connection->backlog = true;
	for (unsigned cost = 0; cost < TURN_COST && takes_commands(connection);) {
		const uint64_t requests = connection->quota.held[QUOTA_REQUESTS];

		int r = channel_next(&connection->channel, &frame, err);
		if (r == 0)
			connection->backlog = false;
		if (r <= 0)
			return r;
		r = connection->set->on_frame(connection, &frame, err);
		if (r < 0)
			return r;
		cost += connection->quota.held[QUOTA_REQUESTS] > requests ? REQUEST_COST : COMMAND_COST;
	}
	return 0;
}

static int exchange(struct connection *connection, int events, struct error *err)
{
	int r = channel_flush(&connection->channel, err);

	if (r == 0 && (events & UV_READABLE) && !connection->backlog)
		r = channel_receive(&connection->channel, err);
	return r < 0 ? r : handle_commands(connection, err);
}

static void on_socket(uv_poll_t *poll, int status, int events);
static void on_idle(uv_idle_t *idle);

static bool is_drained(const struct connection *connection)
{
	const struct connection_set *set = connection->set;

	return set->stop && connection->unanswered == 0 && (!connection->channel.unsent || set->aborting);
}

/* Work that needs no I/O gets a turn from the idle handle. */
void connection_update(struct connection *connection)
{
	struct connection_set *set = connection->set;
	bool reading = takes_commands(connection);
	int events =
		(reading && !connection->backlog ? UV_READABLE : 0) | (connection->channel.unsent ? UV_WRITABLE : 0);

	if (connection->state == CONNECTION_CLOSED)
		return;
	count_unsent(connection);
	if (events != connection->events)
		uv_poll_start(&connection->poll, connection->events = events, on_socket);
	if (!connection->awaits_turn &&
	    ((reading && connection->backlog) || connection->fault || is_drained(connection))) {
		connection->awaits_turn = true;
		TAILQ_INSERT_TAIL(&set->turns, connection, turn_link);
		uv_idle_start(&set->turn, on_idle);
	}
}

static void take_turn(struct connection *connection, int events)
{
	struct error err;

	if (exchange(connection, events, &err) < 0) {
		drop(connection, &err);
	} else if (connection->fault) {
		drop(connection, connection->fault);
	} else if (is_drained(connection)) {
		connection_refuse(connection, 0, connection->set->stop);
		close_connection(connection);
	}
	connection_update(connection);
}

static void on_socket(uv_poll_t *poll, int status, int events)
{
	struct connection *connection = container_of(poll, struct connection, poll);

	if (status < 0)
		close_connection(connection);
	else
		take_turn(connection, events);
}

/* Only one connection gets its turn, so that the loop polls the sockets before the next does. */
static void on_idle(uv_idle_t *idle)
{
	struct connection_set *set = container_of(idle, struct connection_set, turn);
	struct connection *connection = TAILQ_FIRST(&set->turns);

	if (!connection) {
		uv_idle_stop(idle);
		return;
	}
	TAILQ_REMOVE(&set->turns, connection, turn_link);
	connection->awaits_turn = false;
	take_turn(connection, 0);
}

static void drop_largest_backlog(struct connection_set *set)
{
	static const struct error unread = { -ENOBUFS,
					     "the daemon holds too many unread replies, and this client had the most",
					     REASON_DAEMON_LIMIT };
	struct connection *largest = TAILQ_FIRST(&set->open), *connection;

	TAILQ_FOREACH (connection, &set->open, link)
		if (connection->counted_unsent > largest->counted_unsent)
			largest = connection;
	largest->fault = &unread;
	connection_update(largest);
}

void connection_reply(struct connection *connection, const Moe__Reply *reply)
{
	static const struct error lost = { -ENOMEM, "the daemon is out of memory for replies" };
	struct connection_set *set = connection->set;

	/* A client that is about to be dropped gets only the reply that says why. */
	if (connection->state == CONNECTION_CLOSED || (connection->fault && reply->id))
		return;
	if (channel_queue(&connection->channel, &reply->base, -1, NULL) < 0)
		connection->fault = &lost; /* the client would wait for this reply for ever */

	/* A socket that was full is left to the poll, which also sees any failure. */
	if (!(connection->events & UV_WRITABLE))
		channel_flush(&connection->channel, NULL);
	connection_update(connection);
	while (set->unsent_memory > MAX_UNSENT_BYTES_IN_ALL)
		drop_largest_backlog(set);
}

int connection_pass_fd(struct connection *connection, const Moe__Reply *reply, int fd, struct error *err)
{
	int unread = 0;

	ioctl(connection->channel.socket, SIOCOUTQ, &unread);
	if (unread > 1 || connection->channel.unsent) /* Linux may count one byte for a moment after the last is read */
		return error_set(err, -EAGAIN, "the client has not read its replies");

	int r = channel_send(&connection->channel, &reply->base, fd, err);
	connection_update(connection);
	return r;
}

void connection_refuse(struct connection *connection, uint64_t id, const struct error *failure)
{
	Moe__Error error = MOE__ERROR__INIT;

	log_debug("client %" PRIu64 " (%s) is refused: %s", connection->id, connection->name, failure->message);
	error.code = (uint32_t)-failure->code;
	error.message = (char *)failure->message;
	error.reason = (Moe__Reason)failure->reason;
	connection_reply(connection, REPLY(id, ERROR, error, &error));
}

void connection_begin_command(struct connection *connection)
{
	connection_get(connection);
	connection->unanswered++;
}

void connection_end_command(struct connection *connection)
{
	connection->unanswered--;
	connection_update(connection);
	connection_put(connection);
}

void connection_set_init(struct connection_set *set, uv_loop_t *loop)
{
	TAILQ_INIT(&set->open);
	TAILQ_INIT(&set->turns);
	uv_idle_init(loop, &set->turn);
}

struct connection *connection_new(struct connection_set *set, int fd, bool admin, int fd_limit)
{
	struct connection *connection = calloc(1, sizeof *connection);
	struct ucred peer = { 0 };

	if (!connection || uv_poll_init(set->turn.loop, &connection->poll, fd) < 0) {
		log_limited(&set->drop_log_limit, "cannot accept a client: out of memory");
		free(connection);
		close(fd);
		return NULL;
	}
	getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof peer });
	connection->set = set;
	connection->id = ++set->last_id;
	connection->pid = peer.pid;
	connection->uid = peer.uid;
	connection->admin = admin;
	connection->references = 1;
	snprintf(connection->name, sizeof connection->name, "unnamed");
	channel_init(&connection->channel, fd, COMMAND_MAX_SIZE);
	connection->channel.discard = close_later;
	connection->channel.fd_limit = fd_limit;
	TAILQ_INIT(&connection->openings);
	TAILQ_INIT(&connection->recipients);
	TAILQ_INSERT_TAIL(&set->open, connection, link);
	set->stats->clients++;
	return connection;
}

void connection_start(struct connection *connection)
{
	struct error err;

	if (connection->set->stats->clients > MAX_CONNECTIONS && !connection->admin) {
		error_format(&err, -EAGAIN, "the daemon has its limit of %d clients", MAX_CONNECTIONS);
		err.reason = REASON_DAEMON_LIMIT;
		drop(connection, &err);
	} else if (connection->channel.socket >= connection->channel.fd_limit) {
		drop(connection, &(struct error){ -EAGAIN, OUT_OF_DESCRIPTORS, REASON_DAEMON_LIMIT });
	}
	connection_update(connection);
}
