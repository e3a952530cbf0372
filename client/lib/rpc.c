/* Sends a command, and waits for its replies. */
#include "client/lib/client.h"

static int wait_until(struct moe_client *client, struct rpc *rpc, Moe__Reply__BodyCase expected, uint64_t progress,
		      uint64_t deadline, struct error *err)
{
	int r = client_lock(client, err);
	if (r < 0)
		return r;
	while (r == 0 && rpc->in_flight && rpc->progress < progress && !client->failure.code)
		r = pump_wait(client, deadline);

	const Moe__Reply *reply = rpc->reply;
	if (reply && reply->body_case == MOE__REPLY__BODY_ERROR)
		r = reply_error(reply->error, err);
	else if (reply && reply->body_case != expected)
		r = error_set(err, -EPROTO, "the daemon sent a reply of the wrong kind (%d)", (int)reply->body_case);
	else if (reply || (rpc->in_flight && rpc->progress >= progress))
		r = 0;
	else if (client->failure.code)
		r = error_set(err, client->failure.code, "%s", client->failure.message);
	else if (!rpc->in_flight)
		r = error_set(err, -EINVAL, "the request has not been submitted");
	else
		r = error_set(err, r, "%s", r == -ETIMEDOUT ? "the daemon has not answered in time" : strerror(-r));
	client_unlock(client);
	return r;
}

int rpc_wait(struct moe_client *client, struct rpc *rpc, Moe__Reply__BodyCase expected, uint64_t progress,
	     int32_t timeout_ms, struct error *err)
{
	if (timeout_ms < MOE_FOREVER)
		return error_set(err, -EINVAL, "a timeout of %d ms is negative, and not MOE_FOREVER", timeout_ms);
	return wait_until(client, rpc, expected, progress, deadline_after(timeout_ms), err);
}

static int finish_within(struct moe_client *client, struct rpc *rpc, Moe__Reply__BodyCase expected, int32_t timeout_ms,
			 struct error *err)
{
	uint64_t deadline = deadline_after(timeout_ms);
	int r;

	while ((r = wait_until(client, rpc, expected, UNTIL_FINAL_REPLY, deadline, err)) == -EINTR)
		continue;
	return r;
}

int rpc_finish(struct moe_client *client, struct rpc *rpc, Moe__Reply__BodyCase expected, struct error *err)
{
	return finish_within(client, rpc, expected, client->timeout_ms, err);
}

int rpc_finish_slowly(struct moe_client *client, struct rpc *rpc, Moe__Reply__BodyCase expected, struct error *err)
{
	return finish_within(client, rpc, expected, MOE_FOREVER, err);
}

static void forget(struct moe_client *client, struct rpc *rpc, bool locked)
{
	if (rpc->in_flight && locked)
		TAILQ_REMOVE(&client->rpcs, rpc, link);
	reply_free(rpc->reply, rpc->fd);
	reply_free(rpc->sample, -1);
	*rpc = RPC_INIT;
}

int rpc_start(struct moe_client *client, struct rpc *rpc, Moe__Command *command, int fd, struct error *err)
{
	int r = client_lock(client, err);
	if (r < 0)
		return r;

	if (rpc->in_flight && !client->failure.code) {
		r = error_set(err, -EBUSY, "the request is in flight; wait for it before submitting it again");
	} else {
		forget(client, rpc, true); /* even if this fails, the last result must not pass for its own */
		r = pump_send(client, command, fd, err);
	}
	if (r == 0) {
		rpc->id = command->id;
		rpc->in_flight = true;
		TAILQ_INSERT_TAIL(&client->rpcs, rpc, link);
		pump_drain(client);
	}
	client_unlock(client);
	return r;
}

int rpc_cancel(struct moe_client *client, struct rpc *rpc, struct error *err)
{
	Moe__Cancel cancel = MOE__CANCEL__INIT;

	int r = client_lock(client, err);
	if (r < 0)
		return r;
	cancel.command = rpc->id;
	if (rpc->in_flight && (r = pump_send(client, COMMAND(CANCEL, cancel, &cancel), -1, err)) == 0)
		pump_drain(client);
	client_unlock(client);
	return r;
}

void rpc_clear(struct moe_client *client, struct rpc *rpc)
{
	bool locked = client_lock(client, NULL) == 0;

	forget(client, rpc, locked);
	if (locked)
		client_unlock(client);
}

int rpc_call(struct moe_client *client, Moe__Command *command, int fd, Moe__Reply__BodyCase expected, struct rpc *ret,
	     struct error *err)
{
	*ret = RPC_INIT;

	int r = rpc_start(client, ret, command, fd, err);
	if (r == 0)
		r = rpc_finish(client, ret, expected, err);
	if (r < 0)
		rpc_clear(client, ret);
	return r;
}

/* The first refusal has come after all earlier replies, so those have been read by the second try. */
int rpc_call_for_fd(struct moe_client *client, Moe__Command *command, Moe__Reply__BodyCase expected,
		    int32_t patience_ms, struct rpc *ret, struct error *err)
{
	const uint64_t deadline = deadline_after(patience_ms);
	struct error refusal;
	int r, tries = 0;

	do
		r = rpc_call(client, command, -1, expected, ret, &refusal);
	while (r == -EAGAIN && (++tries < 2 || now_ns() < deadline));
	return r < 0 ? error_because(err, r, refusal.reason, "%s", refusal.message) : 0;
}

int rpc_take_fd(struct moe_client *client, struct rpc *rpc, struct error *err)
{
	const int fd = rpc->fd;

	rpc->fd = -1;
	rpc_clear(client, rpc);
	return fd >= 0 ? fd : error_set(err, -EMFILE, "cannot take the daemon's descriptor: too many files are open");
}

void rpc_notify(struct moe_client *client, Moe__Command *command)
{
	if (client_lock(client, NULL) < 0)
		return;
	pump_catch_up(client); /* This takes in the replies to earlier ones. */
	pump_send(client, command, -1, NULL);
	client_unlock(client);
}
