/* Hands each reply to the RPC that it answers. */
#include <unistd.h>

#include "client/lib/client.h"

#define MAX_ERRNO 4095

int reply_error(const Moe__Error *error, struct error *err)
{
	int code = error->code && error->code <= MAX_ERRNO ? -(int)error->code : -EPROTO;
	bool known = protobuf_c_enum_descriptor_get_value(&moe__reason__descriptor, error->reason);

	return error_because(err, code, known ? (enum reason)error->reason : REASON_NONE, "%s", error->message);
}

void reply_free(Moe__Reply *reply, int fd)
{
	if (reply)
		moe__reply__free_unpacked(reply, NULL);
	if (fd >= 0)
		close(fd);
}

static struct rpc *find(struct moe_client *client, uint64_t id)
{
	struct rpc *rpc;

	TAILQ_FOREACH (rpc, &client->rpcs, link)
		if (rpc->id == id)
			break;
	return rpc;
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
		return reply_error(reply->error, err);
	return reply->body_case == MOE__REPLY__BODY_RESOURCE ? release_orphan(client, reply->resource->id, err) : 0;
}

int reply_deliver(struct moe_client *client, const struct frame *frame, struct error *err)
{
	Moe__Reply *reply = moe__reply__unpack(NULL, frame->size, frame->data);
	struct rpc *rpc = reply ? find(client, reply->id) : NULL;
	int r = 0;

	if (!rpc) {
		r = take_unclaimed(client, reply, err);
		reply_free(reply, frame->fd);
	} else if (reply->body_case == MOE__REPLY__BODY_PROGRESS) {
		rpc->progress = reply->progress->rows_done;
		reply_free(reply, frame->fd);
	} else if (reply->body_case == MOE__REPLY__BODY_SAMPLE) {
		reply_free(rpc->sample, frame->fd);
		rpc->sample = reply;
		rpc->progress++;
	} else {
		TAILQ_REMOVE(&client->rpcs, rpc, link);
		rpc->in_flight = false;
		rpc->reply = reply;
		rpc->fd = frame->fd;
	}
	return r;
}
