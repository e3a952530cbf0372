#include "daemon/net/net.h"

#include "daemon/net/adapters.h"
#include "daemon/net/closer.h"
#include "daemon/net/command.h"
#include "daemon/net/mailbox.h"

static void on_accept(struct acceptor *acceptor, int fd, bool admin, int fd_limit)
{
	struct net *net = container_of(acceptor, struct net, acceptor);
	struct connection *connection = connection_new(&net->connections, fd, admin, fd_limit);

	if (!connection)
		return;
	connection->quota = (struct quota_usage){ net->quotas, admin };
	resource_table_init(&connection->resources, net->resources, opening_on_resource_closed);
	requester_init(&connection->requester, net->executor, &connection->resources);
	connection->requester.adapter_owner.on_unused = adapters_on_unused;
	connection_start(connection);
}

static void on_close(struct connection *connection)
{
	static const struct error gone = { -ECONNRESET, "the client is gone" };
	static const struct error ended = { -ECONNRESET, "lost the daemon: the connection has ended" };

	admin_queue_cancel(net_of(connection)->admin_queue, connection, 0, &gone);
	recipients_cancel(connection, 0, &gone);
	openings_abort(connection, &gone);
	mailboxes_close(connection, connection->set->stop ? connection->set->stop : &ended);
	requests_cancel(&connection->requester, 0, &gone);
	resource_table_clear(&connection->resources);
	lend_close(connection);
	adapters_close_all(connection);
}

int net_open(struct net *net, uv_loop_t *loop, const struct listeners *listeners, struct error *err)
{
	net->connections = (struct connection_set){ command_handle, on_close, net->stats };
	connection_set_init(&net->connections, loop);
	quota_limits_init(net->quotas, net->config);
	watchdog_watch(net->watchdog, &net->openings, "the opening of a buffer or event");
	document_queue_init(&net->client_documents, net->stats, &net->timeouts);
	document_queue_init(&net->operator_documents, net->stats, &net->timeouts);

	int r = acceptor_init(&net->acceptor, loop, listeners, on_accept);
	if (r < 0)
		return error_set(err, r, "cannot set up the event loop: %s", uv_strerror(r));
	r = closer_start(err);
	if (r == 0)
		r = mailbox_poller_open(&net->mailbox_poller, loop, err);
	return r < 0 ? r : timeouts_init(&net->timeouts, loop, err);
}

void net_close(struct net *net)
{
	timeouts_close(&net->timeouts);
	mailbox_poller_close(&net->mailbox_poller);
	acceptor_close(&net->acceptor);
	closer_stop();
}

void net_stop(struct net *net, const struct error *reason, bool abort)
{
	struct connection *connection;

	net->connections.stop = reason;
	net->connections.aborting = abort;
	acceptor_stop(&net->acceptor);
	TAILQ_FOREACH (connection, &net->connections.open, link) {
		recipients_cancel(connection, 0, reason);
		openings_abort(connection, reason);
		if (abort)
			requests_cancel(&connection->requester, 0, reason);
		connection_update(connection);
	}
}
