/* What buffers and events have in common. */
#include <poll.h>
#include <unistd.h>

#include "client/lib/client.h"

int client_need_gpu(struct moe_client *client, Moe__Feature feature, struct error *err)
{
	int r = client_check_process(client, err);
	if (r < 0)
		return r;
	if (!client->daemon_has_gpu)
		return error_set(err, -ENOTSUP, "the daemon runs on the CPU; use a host buffer");
	if (!(client->features & feature))
		return error_set(err, -ENOTSUP,
				 "the daemon has CUDA IPC turned off; use a host or VMM buffer, and no event");

	pthread_mutex_lock(&client->gpu_lock);
	r = client->gpu ? 0 : client_gpu_open(client->gpu_uuid, &client->gpu, err);
	pthread_mutex_unlock(&client->gpu_lock);
	return r;
}

/* The daemon keeps its end of a lost connection open until it has let go of all that came through it. */
static bool daemon_has_hung_up(const struct moe_client *client)
{
	struct pollfd socket = { client->channel.socket, POLLRDHUP };

	return TEMP_FAILURE_RETRY(poll(&socket, 1, client->timeout_ms)) > 0;
}

static int check_let_go(const struct moe_client *client, int r, struct error *err)
{
	if (r == -ECONNRESET && !daemon_has_hung_up(client))
		return error_set(err, -ETIMEDOUT, "the connection is lost, and the daemon has not let go in time");
	return r;
}

int remote_resource_add(struct remote_resource *resource, Moe__Command *command, int fd, struct rpc *ret,
			struct error *err)
{
	int r = rpc_call(resource->handle.client, command, fd, MOE__REPLY__BODY_RESOURCE, ret, err);

	if (r == 0)
		resource->id = ret->reply->resource->id;
	return check_let_go(resource->handle.client, r, err);
}

int remote_resource_release(struct remote_resource *resource, struct error *err)
{
	struct moe_client *client = resource->handle.client;
	Moe__Release release = MOE__RELEASE__INIT;
	int r = 0;

	if (!resource->id)
		return 0;
	release.resource = resource->id;
	if (!resource->release.id)
		r = rpc_start(client, &resource->release, COMMAND(RELEASE, release, &release), -1, err);
	if (r == -ENOMEM)
		return error_set(err, -ETIMEDOUT, "there is no memory to ask the daemon to let go");
	if (r == 0)
		r = rpc_finish(client, &resource->release, MOE__REPLY__BODY_DONE, err);
	return check_let_go(client, r, err);
}
