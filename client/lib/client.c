/* What every part of libmoe uses: the lock, the list of handles, and structs that carry their size. */
#include "client/lib/client.h"

/* Features and reasons pass between the daemon, the wire and the caller without translation. */
#define SAME_FEATURE(name) _Static_assert((int)MOE_FEATURE_##name == MOE__FEATURE__FEATURE_##name, #name)
#define SAME_REASON(name)                                                                                              \
	_Static_assert((int)MOE_REASON_##name == MOE__REASON__REASON_##name &&                                         \
			       (int)MOE_REASON_##name == REASON_##name,                                                \
		       #name)

SAME_FEATURE(CUDA_IPC);
SAME_FEATURE(CUDA_VMM);
SAME_FEATURE(REASONS);
SAME_FEATURE(IDENTITY);
SAME_FEATURE(DIRECT_CPU);
SAME_FEATURE(MAILBOX);
SAME_FEATURE(UPLOADS);
SAME_FEATURE(EXPERT_COUNTS);
SAME_FEATURE(DIRECT_GPU);
SAME_REASON(NONE);
SAME_REASON(NO_DAEMON);
SAME_REASON(NO_MODEL);
SAME_REASON(NO_LAYER);
SAME_REASON(NO_ADAPTER);
SAME_REASON(NO_RESOURCE);
SAME_REASON(STALE_MODEL);
SAME_REASON(STALE_ADAPTER);
SAME_REASON(DEADLINE);
SAME_REASON(LATE_INPUT);
SAME_REASON(BAD_ID);
SAME_REASON(CONNECTION_LIMIT);
SAME_REASON(DAEMON_LIMIT);
SAME_REASON(NO_PATH);

const char *moe_version(void)
{
	return MOED_VERSION;
}

enum moe_reason moe_error_reason(const struct moe_error *err)
{
	return (enum moe_reason)((const struct error *)err)->reason;
}

int copy_sized(void *out, size_t size, size_t first_release_size, const void *in, const char *type, struct error *err)
{
	const uint8_t *bytes = in;
	uint32_t given;

	memcpy(&given, in, sizeof given);
	if (given < first_release_size)
		return error_set(err, -EINVAL, "the size field of struct %s is %u; set it to sizeof the struct", type,
				 given);
	for (size_t i = size; i < given; i++)
		if (bytes[i])
			return error_set(err, -ENOTSUP,
					 "libmoe " MOED_VERSION " does not know the option at byte %zu of struct %s", i,
					 type);
	memset(out, 0, size);
	memcpy(out, in, given < size ? given : size);
	return 0;
}

int client_check_process(const struct moe_client *client, struct error *err)
{
	if (client->owner != own_pid())
		return error_set(err, -ECHILD, "this connection was inherited through fork(); make a new one");
	return 0;
}

int client_lock(struct moe_client *client, struct error *err)
{
	int r = client_check_process(client, err);

	if (r == 0)
		pthread_mutex_lock(&client->lock);
	return r;
}

void client_unlock(struct moe_client *client)
{
	pthread_mutex_unlock(&client->lock);
}

void client_handle_add(struct client_handle *handle, struct moe_client *client,
		       void (*destroy)(struct client_handle *handle))
{
	handle->client = client;
	handle->destroy = destroy;
	pthread_mutex_lock(&client->lock);
	LIST_INSERT_HEAD(&client->handles, handle, link);
	pthread_mutex_unlock(&client->lock);
}

void client_handle_remove(struct client_handle *handle)
{
	bool locked = client_lock(handle->client, NULL) == 0;

	LIST_REMOVE(handle, link);
	if (locked)
		client_unlock(handle->client);
}
