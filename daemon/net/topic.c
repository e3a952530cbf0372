#include "daemon/net/topic.h"

#include <stdlib.h>

#include "daemon/net/limits.h"
#include "daemon/net/net.h"
#include "daemon/telemetry/documents.h"

/* A recipient is a query or a subscription. */
struct recipient {
	struct connection *connection;
	struct document_queue *queue;
	TAILQ_ENTRY(recipient) link, queue_link;
	uint64_t id;
	Moe__Topic topic;
	uint32_t interval_ms; /* Time between a subscription's samples; 0 in a query. */
	bool is_waiting, has_sample;
	struct timeout next_sample;
};

/* ---- Documents ---- */

static void add_client(json_object *list, const struct connection *connection, uint64_t now)
{
	json_object *out = json_add(list, NULL, json_object_new_object());
	const uint64_t *held = connection->quota.held;

	json_add_count(out, "id", connection->id);
	json_add_text(out, "name", connection->name);
	json_add_count(out, "pid", connection->pid);
	json_add_count(out, "uid", connection->uid);
	json_add_count(out, "buffer_bytes", held[QUOTA_HOST_BYTES] + held[QUOTA_IPC_BYTES] + held[QUOTA_VMM_BYTES]);
	json_add_count(out, "uploaded_bytes", held[QUOTA_UPLOADED_BYTES]);
	document_add_meter(out, &connection->requester.meter, now);
}

static char *clients_document(const struct connection *asker)
{
	json_object *root = json_start(), *list = json_add(root, "clients", json_object_new_array());
	const struct connection *connection;
	uint64_t now = now_ns();

	json_add(root, "complete", json_object_new_boolean(asker->admin));
	TAILQ_FOREACH (connection, &asker->set->open, link)
		if (asker->admin || connection == asker)
			add_client(list, connection, now);
	return json_finish(root);
}

/* Returns a topic's JSON text, or NULL if memory is short. */
static char *make_document(const struct stats *stats, Moe__Topic topic, const struct connection *asker)
{
	if (topic == MOE__TOPIC__TOPIC_STATS)
		return stats_document(stats, now_ns());
	return topic == MOE__TOPIC__TOPIC_MODELS ? models_document(stats) : clients_document(asker);
}

/* ---- Recipients ---- */

static void stop_waiting(struct recipient *recipient)
{
	if (recipient->is_waiting)
		TAILQ_REMOVE(&recipient->queue->waiting, recipient, queue_link);
	recipient->is_waiting = false;
}

/* The recipient must have had its final reply. */
static void recipient_free(struct recipient *recipient)
{
	struct connection *connection = recipient->connection;

	stop_waiting(recipient);
	timeout_clear(&recipient->next_sample);
	TAILQ_REMOVE(&connection->recipients, recipient, link);
	if (recipient->interval_ms) {
		quota_give_back(&connection->quota, QUOTA_SUBSCRIPTIONS, 1);
	} else {
		connection->queued--;
		connection_end_command(connection);
	}
	free(recipient);
}

static void recipient_fail(struct recipient *recipient, const struct error *reason)
{
	connection_refuse(recipient->connection, recipient->id, reason);
	recipient_free(recipient);
}

/* Schedules a subscription's next sample. Samples come less often than was asked if they are many or costly. An
 * operator's rate does not depend on how many subscriptions the clients have. */
static void await_next_sample(struct recipient *recipient, uint64_t cost_ns)
{
	struct connection *connection = recipient->connection;
	uint64_t subscriptions = connection->admin ? connection->quota.held[QUOTA_SUBSCRIPTIONS]
						   : connection->quota.limits[QUOTA_SUBSCRIPTIONS].held;
	uint64_t rest_ns = (uint64_t)((double)cost_ns * (double)subscriptions / SAMPLING_SHARE);

	timeout_set(&recipient->next_sample, recipient->queue->timeouts,
		    now_ns() + MAX(recipient->interval_ms * NS_PER_MS, rest_ns));
}

/* If memory was too short for the document, a command fails, and a subscription that has begun misses a sample. */
static void deliver(struct recipient *recipient, char *json, uint64_t cost_ns)
{
	Moe__Document document = MOE__DOCUMENT__INIT;

	document.json = json;
	stop_waiting(recipient);
	if (!json && !recipient->has_sample) {
		recipient_fail(recipient, &(struct error){ -ENOMEM, "out of memory" });
	} else if (!recipient->interval_ms) {
		connection_reply(recipient->connection, REPLY(recipient->id, DOCUMENT, document, &document));
		recipient_free(recipient);
	} else {
		if (json)
			connection_reply(recipient->connection, REPLY(recipient->id, SAMPLE, sample, &document));
		recipient->has_sample = true;
		await_next_sample(recipient, cost_ns);
	}
}

/* ---- The queue ---- */

/* Makes the document that the first recipient waits for, and sends it to all who may have the same one. Sending to a
 * crowd is cut short when it has taken about as long as the making. */
static void answer_first(struct document_queue *queue, struct recipient *first)
{
	const struct connection *asker = first->connection;
	const Moe__Topic topic = first->topic;
	const bool is_private = topic == MOE__TOPIC__TOPIC_CLIENTS && !asker->admin;

	lender_read_logs(net_of(asker)->lender);

	const uint64_t start = thread_ns();
	char *json = make_document(queue->stats, topic, asker);
	const uint64_t cost_ns = thread_ns() - start, until = now_ns() + cost_ns + NS_PER_MS;

	for (struct recipient *recipient = first, *next; recipient; recipient = next) {
		next = TAILQ_NEXT(recipient, queue_link);
		if (recipient->topic != topic || (is_private && recipient->connection != asker))
			continue;
		deliver(recipient, json, cost_ns);
		if (now_ns() > until)
			break;
	}
	free(json);
	budget_spend(&queue->budget, thread_ns() - start, now_ns());
}

static void serve_queue(struct timeout *wake)
{
	struct document_queue *queue = container_of(wake, struct document_queue, wake);

	if (!TAILQ_EMPTY(&queue->waiting) && budget_ready_ns(&queue->budget) <= now_ns())
		answer_first(queue, TAILQ_FIRST(&queue->waiting));
	if (!TAILQ_EMPTY(&queue->waiting))
		timeout_set(wake, queue->timeouts, MAX(budget_ready_ns(&queue->budget), now_ns()));
}

static void start_waiting(struct recipient *recipient)
{
	struct document_queue *queue = recipient->queue;
	bool is_first = TAILQ_EMPTY(&queue->waiting);

	recipient->is_waiting = true;
	TAILQ_INSERT_TAIL(&queue->waiting, recipient, queue_link);
	if (is_first)
		serve_queue(&queue->wake);
}

void document_queue_init(struct document_queue *queue, const struct stats *stats, struct timeouts *timeouts)
{
	*queue = (struct document_queue){ stats, timeouts, .budget = { DOCUMENT_SHARE, DOCUMENT_BURST_NS },
					  .wake = { serve_queue } };
	TAILQ_INIT(&queue->waiting);
}

/* ---- Commands ---- */

/* A subscriber that has replies yet to read misses the sample. */
static void on_interval(struct timeout *timeout)
{
	struct recipient *recipient = container_of(timeout, struct recipient, next_sample);

	if (recipient->connection->channel.unsent)
		await_next_sample(recipient, 0);
	else
		start_waiting(recipient);
}

static int add_recipient(struct connection *connection, uint64_t id, Moe__Topic topic, uint32_t interval_ms,
			 struct error *err)
{
	struct net *net = net_of(connection);
	struct document_queue *queue = connection->admin ? &net->operator_documents : &net->client_documents;

	if (topic < MOE__TOPIC__TOPIC_STATS || topic > MOE__TOPIC__TOPIC_CLIENTS)
		return error_set(err, -ENOTSUP, "unknown topic %d", (int)topic);

	struct recipient *recipient = malloc(sizeof *recipient);
	if (!recipient)
		return error_no_memory(err);
	*recipient = (struct recipient){
		connection, queue, .id = id, .topic = topic, .interval_ms = interval_ms, .next_sample = { on_interval }
	};
	TAILQ_INSERT_TAIL(&connection->recipients, recipient, link);
	if (interval_ms) {
		quota_take(&connection->quota, QUOTA_SUBSCRIPTIONS, 1);
	} else {
		connection->queued++;
		connection_begin_command(connection);
	}
	start_waiting(recipient);
	return 0;
}

int topic_query(struct connection *connection, uint64_t id, Moe__Topic topic, struct error *err)
{
	return add_recipient(connection, id, topic, 0, err);
}

int topic_subscribe(struct connection *connection, uint64_t id, const Moe__Subscribe *subscribe, struct error *err)
{
	if (subscribe->interval_ms < MIN_SUBSCRIPTION_INTERVAL_MS)
		return error_set(err, -EINVAL, "an interval of %u ms is under the limit of %d", subscribe->interval_ms,
				 MIN_SUBSCRIPTION_INTERVAL_MS);

	int r = quota_check(&connection->quota, QUOTA_SUBSCRIPTIONS, 1, err);
	return r < 0 ? r : add_recipient(connection, id, subscribe->topic, subscribe->interval_ms, err);
}

void recipients_cancel(struct connection *connection, uint64_t id, const struct error *reason)
{
	for (struct recipient *recipient = TAILQ_FIRST(&connection->recipients), *next; recipient; recipient = next) {
		next = TAILQ_NEXT(recipient, link);
		if (!id || recipient->id == id)
			recipient_fail(recipient, reason);
	}
}
