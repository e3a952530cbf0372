/* The daemon's JSON documents, once or as a stream. */
#include <stdlib.h>

#include "client/lib/client.h"
#include "common/util.h"

struct moe_subscription {
	struct client_handle handle;
	struct rpc rpc;
	uint64_t seen; /* samples, whether given or lost */
};

int copy_json(const Moe__Document *document, char **ret, struct error *err)
{
	char *json = strdup(document->json);

	if (!json)
		return error_no_memory(err);
	*ret = json;
	return 0;
}

int moe_query(struct moe_client *client, enum moe_topic topic, char **ret, struct moe_error *err)
{
	Moe__Query query = MOE__QUERY__INIT;
	struct rpc rpc;

	query.topic = (Moe__Topic)topic;
	int r = rpc_call(client, COMMAND(QUERY, query, &query), -1, MOE__REPLY__BODY_DOCUMENT, &rpc, as_error(err));
	if (r < 0)
		return r;
	r = copy_json(rpc.reply->document, ret, as_error(err));
	rpc_clear(client, &rpc);
	return r;
}

static void destroy_subscription(struct client_handle *handle)
{
	moe_unsubscribe(container_of(handle, struct moe_subscription, handle));
}

/* A subscription has no final reply but an error. */
static int await_sample(struct moe_subscription *subscription, int32_t timeout_ms, struct error *err)
{
	return rpc_wait(subscription->handle.client, &subscription->rpc, MOE__REPLY__BODY_ERROR, subscription->seen + 1,
			timeout_ms, err);
}

int moe_subscribe(struct moe_client *client, enum moe_topic topic, uint32_t interval_ms, struct moe_subscription **ret,
		  struct moe_error *err)
{
	Moe__Subscribe subscribe = MOE__SUBSCRIBE__INIT;

	int r = client_check_process(client, as_error(err));
	if (r < 0)
		return r;
	struct moe_subscription *subscription = malloc(sizeof *subscription);
	if (!subscription)
		return error_no_memory(as_error(err));
	*subscription = (struct moe_subscription){ .rpc = RPC_INIT };
	client_handle_add(&subscription->handle, client, destroy_subscription);

	subscribe.topic = (Moe__Topic)topic;
	subscribe.interval_ms = interval_ms;
	r = rpc_start(client, &subscription->rpc, COMMAND(SUBSCRIBE, subscribe, &subscribe), -1, as_error(err));
	if (r == 0)
		while ((r = await_sample(subscription, client->timeout_ms, as_error(err))) == -EINTR)
			continue;
	if (r < 0)
		moe_unsubscribe(subscription);
	else
		*ret = subscription;
	return r;
}

void moe_unsubscribe(struct moe_subscription *subscription)
{
	if (!subscription)
		return;
	rpc_cancel(subscription->handle.client, &subscription->rpc, NULL);
	rpc_clear(subscription->handle.client, &subscription->rpc);
	client_handle_remove(&subscription->handle);
	free(subscription);
}

int moe_subscription_next(struct moe_subscription *subscription, int32_t timeout_ms, char **ret, struct moe_error *err)
{
	struct moe_client *client = subscription->handle.client;

	int r = await_sample(subscription, timeout_ms, as_error(err));
	if (r < 0 || (r = client_lock(client, as_error(err))) < 0)
		return r;
	pump_catch_up(client);
	subscription->seen = subscription->rpc.progress;
	r = copy_json(subscription->rpc.sample->sample, ret, as_error(err));
	client_unlock(client);
	return r;
}
