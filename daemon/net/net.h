/* The daemon's side of the protocol. It accepts connections, and turns their commands into calls on the executor, the
 * resource pool, the admin queue and the lender. No other part of the daemon sees a client's socket or a protobuf
 * message. */
#pragma once

#include "daemon/catalog/admin_queue.h"
#include "daemon/direct/lender.h"
#include "daemon/net/acceptor.h"
#include "daemon/net/mailbox_poller.h"
#include "daemon/net/opening.h"
#include "daemon/net/topic.h"

struct net {
	const struct config *config;
	struct stats *stats;
	struct executor *executor;
	struct resource_pool *resources;
	struct admin_queue *admin_queue;
	struct watchdog *watchdog;
	struct lender *lender;

	struct acceptor acceptor;
	struct connection_set connections;
	struct quota_limit quotas[N_QUOTAS];
	struct timeouts timeouts;
	struct mailbox_poller mailbox_poller;
	struct progress openings; /* The watchdog's count of steps in opening buffers and events. */
	struct document_queue client_documents, operator_documents;
};

/* Set the first seven fields, and zero the rest, before this call. Call net_close() whatever the result. Clients wait
 * until the acceptor is started. */
int net_open(struct net *net, uv_loop_t *loop, const struct listeners *listeners, struct error *err);
void net_close(struct net *net);

/* Refuses new work from now on, and closes each connection once its commands are answered. With `abort`, it also fails
 * the requests that are not running. The reason must last. */
void net_stop(struct net *net, const struct error *reason, bool abort);

static inline struct net *net_of(const struct connection *connection)
{
	return container_of(connection->set, struct net, connections);
}
