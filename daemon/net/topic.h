/* Sends a client the daemon's JSON documents, once or as a stream.
 *
 * No batch starts while the loop makes a document, and a large one takes milliseconds. So queries and samples wait in a
 * queue that has a budget of the loop's time, and one document answers all who were waiting when it was made. No
 * document is older than the command that it answers. */
#pragma once

#include "common/budget.h"
#include "daemon/loop/timeout.h"
#include "daemon/net/connection.h"

struct document_queue {
	const struct stats *stats;
	struct timeouts *timeouts;
	TAILQ_HEAD(, recipient) waiting;
	struct budget budget;
	struct timeout wake; /* Timeout that serves the queue; it is set while recipients wait. */
};

void document_queue_init(struct document_queue *queue, const struct stats *stats, struct timeouts *timeouts);

int topic_query(struct connection *connection, uint64_t id, Moe__Topic topic, struct error *err);
int topic_subscribe(struct connection *connection, uint64_t id, const Moe__Subscribe *subscribe, struct error *err);

/* Ends the query or subscription with that id, if it exists. An id of 0 selects all of the connection's. */
void recipients_cancel(struct connection *connection, uint64_t id, const struct error *reason);
