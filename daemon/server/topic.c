#include "daemon/server/topic.h"

#include <stdlib.h>

#include "common/util.h"
#include "daemon/server/limits.h"
#include "daemon/server/server.h"
#include "daemon/telemetry/documents.h"

struct subscription {
	struct connection *connection;
	TAILQ_ENTRY(subscription) link;
	uint64_t id;
	Moe__Topic topic;
	uint32_t interval_ms;
	uv_timer_t timer;
};

static void add_client(json_object *list, const struct connection *connection, uint64_t now)
{
	json_object *out = json_add(list, NULL, json_object_new_object());
	const uint64_t *held = connection->held;

	json_add_count(out, "id", connection->id);
	json_add_text(out, "name", connection->name);
	json_add_count(out, "pid", connection->pid);
	json_add_count(out, "uid", connection->uid);
	json_add_count(out, "buffer_bytes", held[QUOTA_HOST_BYTES] + held[QUOTA_IPC_BYTES] + held[QUOTA_VMM_BYTES]);
	document_add_meter(out, &connection->meter, now);
}

static char *clients_document(const struct connection *asker)
{
	json_object *root = json_start(), *list = json_add(root, "clients", json_object_new_array());
	const struct connection *connection;
	uint64_t now = now_ns();

	json_add(root, "complete", json_object_new_boolean(asker->admin));
	TAILQ_FOREACH (connection, &asker->server->connections, link)
		if (asker->admin || connection == asker)
			add_client(list, connection, now);
	return json_finish(root);
}

static int send_document(struct connection *connection, uint64_t id, Moe__Topic topic, bool final, struct error *err)
{
	const struct server *server = connection->server;
	Moe__Document document = MOE__DOCUMENT__INIT;

	if (topic == MOE__TOPIC__TOPIC_STATS)
		document.json = stats_document(&server->stats, now_ns());
	else if (topic == MOE__TOPIC__TOPIC_MODELS)
		document.json = models_document(&server->stats);
	else if (topic == MOE__TOPIC__TOPIC_CLIENTS)
		document.json = clients_document(connection);
	else
		return error_set(err, -ENOTSUP, "unknown topic %d", (int)topic);
	if (!document.json)
		return error_no_memory(err);
	connection_reply(connection,
			 final ? REPLY(id, DOCUMENT, document, &document) : REPLY(id, SAMPLE, sample, &document), -1);
	free(document.json);
	return 0;
}

int topic_query(struct connection *connection, uint64_t id, Moe__Topic topic, struct error *err)
{
	return send_document(connection, id, topic, true, err);
}

/* Unlike the clock, this leaves out time for which the thread was descheduled. */
static double thread_ms(void)
{
	struct timespec t;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t);
	return (double)t.tv_sec * 1e3 + (double)t.tv_nsec / NS_PER_MS;
}

/* No batch starts while the loop makes a sample, so many or large ones come less often. An operator's do not
 * depend on how many the clients have. */
static void on_interval(uv_timer_t *timer)
{
	struct subscription *subscription = container_of(timer, struct subscription, timer);
	struct connection *connection = subscription->connection;
	uint64_t subscriptions = connection->admin ? connection->held[QUOTA_SUBSCRIPTIONS]
						   : connection->server->allowances[QUOTA_SUBSCRIPTIONS].held;
	double start_ms = thread_ms();

	/* A slow subscriber loses samples, and so does one whose sample cannot be made for want of memory. */
	if (!connection->channel.unsent)
		send_document(connection, subscription->id, subscription->topic, false, NULL);

	uint64_t rest_ms = (uint64_t)((thread_ms() - start_ms) * (double)subscriptions / SAMPLING_SHARE);
	uv_timer_start(timer, on_interval, MAX(subscription->interval_ms, rest_ms), 0);
}

int topic_subscribe(struct connection *connection, uint64_t id, const Moe__Subscribe *subscribe, struct error *err)
{
	if (subscribe->interval_ms < MIN_SUBSCRIPTION_INTERVAL_MS)
		return error_set(err, -EINVAL, "an interval of %u ms is under the limit of %d", subscribe->interval_ms,
				 MIN_SUBSCRIPTION_INTERVAL_MS);
	int r = quota_check(connection, QUOTA_SUBSCRIPTIONS, 1, err);
	if (r < 0)
		return r;

	struct subscription *subscription = malloc(sizeof *subscription);
	r = subscription ? send_document(connection, id, subscribe->topic, false, err) : error_no_memory(err);
	if (r < 0) {
		free(subscription);
		return r;
	}
	*subscription = (struct subscription){
		.connection = connection, .id = id, .topic = subscribe->topic, .interval_ms = subscribe->interval_ms
	};
	TAILQ_INSERT_TAIL(&connection->subscriptions, subscription, link);
	quota_take(connection, QUOTA_SUBSCRIPTIONS, 1);
	uv_timer_init(&connection->server->loop, &subscription->timer);
	uv_timer_start(&subscription->timer, on_interval, subscribe->interval_ms, 0);
	return 0;
}

static void on_closed(uv_handle_t *handle)
{
	free(container_of(handle, struct subscription, timer));
}

static void end(struct subscription *subscription, const struct error *reason)
{
	connection_refuse(subscription->connection, subscription->id, reason);
	TAILQ_REMOVE(&subscription->connection->subscriptions, subscription, link);
	quota_give_back(subscription->connection, QUOTA_SUBSCRIPTIONS, 1);
	uv_close((uv_handle_t *)&subscription->timer, on_closed);
}

void subscription_cancel(struct connection *connection, uint64_t id, const struct error *reason)
{
	struct subscription *subscription;

	TAILQ_FOREACH (subscription, &connection->subscriptions, link)
		if (subscription->id == id)
			break;
	if (subscription)
		end(subscription, reason);
}

void subscriptions_end(struct connection *connection, const struct error *reason)
{
	while (!TAILQ_EMPTY(&connection->subscriptions))
		end(TAILQ_FIRST(&connection->subscriptions), reason);
}
