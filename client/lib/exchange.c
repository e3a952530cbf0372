/* Matches replies to commands. */
#include <unistd.h>

#include "client/lib/client.h"
#include "common/util.h"

#define MAX_ERRNO 4095

static int refusal(const Moe__Error *error, struct error *err)
{
	int code = error->code && error->code <= MAX_ERRNO ? -(int)error->code : -EPROTO;
	bool known = protobuf_c_enum_descriptor_get_value(&moe__reason__descriptor, error->reason);

	return error_because(err, code, known ? (enum reason)error->reason : REASON_NONE, "%s", error->message);
}

static void free_reply(Moe__Reply *reply, int fd)
{
	if (reply)
		moe__reply__free_unpacked(reply, NULL);
	if (fd >= 0)
		close(fd);
}

static struct exchange *find(struct moe_client *client, uint64_t id)
{
	struct exchange *exchange;

	TAILQ_FOREACH (exchange, &client->exchanges, link)
		if (exchange->id == id)
			break;
	return exchange;
}

/* Whoever asked for this resource gave up waiting, so nobody else will release it. */
static int release_orphan(struct moe_client *client, uint64_t resource, struct error *err)
{
	Moe__Release release = MOE__RELEASE__INIT;
	Moe__Command *command = COMMAND(RELEASE, release, &release);

	release.resource = resource;
	command->id = ++client->last_id;
	return channel_queue(&client->channel, &command->base, -1, err);
}

static int take_unclaimed(struct moe_client *client, const Moe__Reply *reply, struct error *err)
{
	if (!reply)
		return error_set(err, -EBADMSG, "a reply cannot be decoded");
	if (reply->id == 0 && reply->body_case == MOE__REPLY__BODY_ERROR)
		return refusal(reply->error, err);
	return reply->body_case == MOE__REPLY__BODY_RESOURCE ? release_orphan(client, reply->resource->id, err) : 0;
}

int exchange_deliver(struct moe_client *client, const struct frame *frame, struct error *err)
{
	Moe__Reply *reply = moe__reply__unpack(NULL, frame->size, frame->data);
	struct exchange *exchange = reply ? find(client, reply->id) : NULL;
	int r = 0;

	if (!exchange) {
		r = take_unclaimed(client, reply, err);
		free_reply(reply, frame->fd);
	} else if (reply->body_case == MOE__REPLY__BODY_PROGRESS) {
		exchange->progress = reply->progress->rows_done;
		free_reply(reply, frame->fd);
	} else if (reply->body_case == MOE__REPLY__BODY_SAMPLE) {
		free_reply(exchange->sample, frame->fd);
		exchange->sample = reply;
		exchange->progress++;
	} else {
		TAILQ_REMOVE(&client->exchanges, exchange, link);
		exchange->in_flight = false;
		exchange->reply = reply;
		exchange->fd = frame->fd;
	}
	return r;
}

uint64_t deadline_after(int32_t timeout_ms)
{
	return timeout_ms == MOE_FOREVER ? NEVER : now_ns() + (uint64_t)timeout_ms * NS_PER_MS;
}

static int wait_until(struct moe_client *client, struct exchange *exchange, Moe__Reply__BodyCase expected,
		      uint64_t progress, uint64_t deadline, struct error *err)
{
	int r = client_lock(client, err);
	if (r < 0)
		return r;
	while (r == 0 && exchange->in_flight && exchange->progress < progress && !client->failure.code)
		r = pump_wait(client, deadline);

	const Moe__Reply *reply = exchange->reply;
	if (reply && reply->body_case == MOE__REPLY__BODY_ERROR)
		r = refusal(reply->error, err);
	else if (reply && reply->body_case != expected)
		r = error_set(err, -EPROTO, "the daemon sent a reply of the wrong kind (%d)", (int)reply->body_case);
	else if (reply || (exchange->in_flight && exchange->progress >= progress))
		r = 0;
	else if (client->failure.code)
		r = error_set(err, client->failure.code, "%s", client->failure.message);
	else if (!exchange->in_flight)
		r = error_set(err, -EINVAL, "the request has not been submitted");
	else
		r = error_set(err, r, "%s", r == -ETIMEDOUT ? "the daemon has not answered in time" : strerror(-r));
	client_unlock(client);
	return r;
}

int exchange_wait(struct moe_client *client, struct exchange *exchange, Moe__Reply__BodyCase expected,
		  uint64_t progress, int32_t timeout_ms, struct error *err)
{
	if (timeout_ms < MOE_FOREVER)
		return error_set(err, -EINVAL, "a timeout of %d ms is negative, and not MOE_FOREVER", timeout_ms);
	return wait_until(client, exchange, expected, progress, deadline_after(timeout_ms), err);
}

int exchange_finish(struct moe_client *client, struct exchange *exchange, Moe__Reply__BodyCase expected,
		    struct error *err)
{
	uint64_t deadline = deadline_after(client->timeout_ms);
	int r;

	while ((r = wait_until(client, exchange, expected, UNTIL_FINAL_REPLY, deadline, err)) == -EINTR)
		continue;
	return r;
}

static void forget(struct moe_client *client, struct exchange *exchange, bool locked)
{
	if (exchange->in_flight && locked)
		TAILQ_REMOVE(&client->exchanges, exchange, link);
	free_reply(exchange->reply, exchange->fd);
	free_reply(exchange->sample, -1);
	*exchange = EXCHANGE_INIT;
}

int exchange_start(struct moe_client *client, struct exchange *exchange, Moe__Command *command, int fd,
		   struct error *err)
{
	int r = client_lock(client, err);
	if (r < 0)
		return r;

	if (exchange->in_flight && !client->failure.code) {
		r = error_set(err, -EBUSY, "the request is in flight; wait for it before submitting it again");
	} else {
		forget(client, exchange, true); /* even if this fails, the last result must not pass for its own */
		r = pump_send(client, command, fd, err);
	}
	if (r == 0) {
		exchange->id = command->id;
		exchange->in_flight = true;
		TAILQ_INSERT_TAIL(&client->exchanges, exchange, link);
		pump_drain(client);
	}
	client_unlock(client);
	return r;
}

int exchange_cancel(struct moe_client *client, struct exchange *exchange, struct error *err)
{
	Moe__Cancel cancel = MOE__CANCEL__INIT;

	int r = client_lock(client, err);
	if (r < 0)
		return r;
	cancel.command = exchange->id;
	if (exchange->in_flight && (r = pump_send(client, COMMAND(CANCEL, cancel, &cancel), -1, err)) == 0)
		pump_drain(client);
	client_unlock(client);
	return r;
}

void exchange_clear(struct moe_client *client, struct exchange *exchange)
{
	bool locked = client_lock(client, NULL) == 0;

	forget(client, exchange, locked);
	if (locked)
		client_unlock(client);
}

int exchange_call(struct moe_client *client, Moe__Command *command, int fd, Moe__Reply__BodyCase expected,
		  struct exchange *ret, struct error *err)
{
	*ret = EXCHANGE_INIT;

	int r = exchange_start(client, ret, command, fd, err);
	if (r == 0)
		r = exchange_finish(client, ret, expected, err);
	if (r < 0)
		exchange_clear(client, ret);
	return r;
}
