#include <stdlib.h>

#include "client/lib/client.h"
#include "common/util.h"

static void event_free(struct moe_event *event, bool daemon_holds_it)
{
	struct moe_client *client = event->resource.handle.client;

	if (!daemon_holds_it)
		client_gpu_event_destroy(client->gpu, event->event);
	rpc_clear(client, &event->resource.release);
	client_handle_remove(&event->resource.handle);
	free(event);
}

static void destroy_event(struct client_handle *handle)
{
	struct moe_event *event = container_of(handle, struct moe_event, resource.handle);

	event_free(event, remote_resource_release(&event->resource, NULL) == -ETIMEDOUT);
}

static int add_event(struct moe_event *event, struct error *err)
{
	struct moe_client *client = event->resource.handle.client;
	Moe__AddEvent add = MOE__ADD_EVENT__INIT;
	uint8_t handle[GPU_HANDLE_SIZE];
	struct rpc rpc;

	add.gpu_uuid = GPU_UUID(client);
	add.handle = (ProtobufCBinaryData){ sizeof handle, handle };

	int r = client_need_gpu(client, MOE__FEATURE__FEATURE_CUDA_IPC, err);
	if (r == 0)
		r = client_gpu_event_create(client->gpu, &event->event, handle, err);
	if (r < 0)
		return r;
	r = remote_resource_add(&event->resource, COMMAND(ADD_EVENT, add_event, &add), -1, &rpc, err);
	if (r == 0)
		rpc_clear(client, &rpc);
	else if (r != -ETIMEDOUT)
		client_gpu_event_destroy(client->gpu, event->event);
	return r;
}

int moe_event_create(struct moe_client *client, struct moe_event **ret, struct moe_error *err)
{
	struct moe_event *event = calloc(1, sizeof *event);
	if (!event)
		return error_no_memory(as_error(err));
	event->resource = REMOTE_RESOURCE_INIT(client);

	int r = add_event(event, as_error(err));
	if (r < 0) {
		free(event);
		return r;
	}
	client_handle_add(&event->resource.handle, client, destroy_event);
	*ret = event;
	return 0;
}

int moe_event_record(struct moe_event *event, void *stream, struct moe_error *err)
{
	return client_gpu_event_record(event->resource.handle.client->gpu, event->event, stream, as_error(err));
}

int moe_event_release(struct moe_event *event, struct moe_error *err)
{
	if (!event)
		return 0;

	int r = remote_resource_release(&event->resource, as_error(err));
	if (r != -ETIMEDOUT)
		event_free(event, false);
	return r;
}
