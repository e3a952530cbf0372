/* Opening and closing a connection. */
#include "client/lib/client.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

#include "proto/paths.h"

#define DEFAULT_TIMEOUT_MS 30000
#define KNOWN_FEATURES (MOE_FEATURE_CUDA_IPC | MOE_FEATURE_CUDA_VMM | MOE_FEATURE_REASONS | MOE_FEATURE_IDENTITY)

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
	if (client->owner != getpid())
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

void handle_add(struct handle *handle, struct moe_client *client, void (*destroy)(struct handle *handle))
{
	handle->client = client;
	handle->destroy = destroy;
	pthread_mutex_lock(&client->lock);
	LIST_INSERT_HEAD(&client->handles, handle, link);
	pthread_mutex_unlock(&client->lock);
}

void handle_remove(struct handle *handle)
{
	bool locked = client_lock(handle->client, NULL) == 0;

	LIST_REMOVE(handle, link);
	if (locked)
		client_unlock(handle->client);
}

static int connect_socket(const char *path, int32_t timeout_ms, struct error *err)
{
	struct sockaddr_un address;

	int r = socket_address(path, &address, err);
	if (r < 0)
		return r;
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (fd < 0)
		return error_errno(err, "cannot make a socket");

	/* This bounds the wait in a full backlog. Nothing later blocks on the socket. */
	if (timeout_ms > 0) {
		struct timeval limit = { timeout_ms / 1000, timeout_ms % 1000 * 1000 };

		setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
	}
	if (TEMP_FAILURE_RETRY(connect(fd, (const struct sockaddr *)&address, sizeof address)) == 0)
		return fd;

	r = errno == EAGAIN ? -ETIMEDOUT : -errno;
	close(fd);
	if (r == -ENOENT || r == -ECONNREFUSED)
		return error_because(err, r, REASON_NO_DAEMON, "cannot connect to %s: %s (is moed running?)", path,
				     strerror(-r));
	return error_set(err, r, "cannot connect to %s: %s%s", path, strerror(-r),
			 r == -EACCES ? " (`moectl doctor` says who may)" : "");
}

static int greet(struct moe_client *client, const char *name, struct error *err)
{
	Moe__Hello hello = MOE__HELLO__INIT;
	struct exchange exchange;

	hello.min_version = hello.max_version = PROTOCOL_VERSION;
	hello.features = KNOWN_FEATURES;
	hello.name = name ? (char *)name : program_invocation_short_name;
	int r = exchange_call(client, COMMAND(HELLO, hello, &hello), -1, MOE__REPLY__BODY_WELCOME, &exchange, err);
	if (r == -ETIMEDOUT)
		return error_set(err, r, "the daemon has not answered in time; `moectl wait` waits for it to load");
	if (r < 0 && client->cause.code == -EAGAIN)
		return error_because(err, -EAGAIN, client->cause.reason, "%s", client->cause.message);
	if (r < 0)
		return r;

	const Moe__Welcome *welcome = exchange.reply->welcome;
	snprintf(client->daemon_version, sizeof client->daemon_version, "%s", welcome->daemon_version);
	client->features = welcome->features;
	client->daemon_has_gpu = welcome->n_gpu_uuids && welcome->gpu_uuids[0].len == GPU_UUID_SIZE;
	if (client->daemon_has_gpu)
		memcpy(client->gpu_uuid, welcome->gpu_uuids[0].data, GPU_UUID_SIZE);
	exchange_clear(client, &exchange);
	return 0;
}

static int read_options(const struct moe_connect_options *given, struct moe_connect_options *ret, struct error *err)
{
	*ret = (struct moe_connect_options){ 0 };

	int r = given ? copy_sized(ret, sizeof *ret, SIZE_UP_TO(struct moe_connect_options, name), given,
				   "moe_connect_options", err)
		      : 0;
	if (r < 0)
		return r;
	if (ret->timeout_ms < MOE_FOREVER)
		return error_set(err, -EINVAL, "a connection's timeout is positive, MOE_FOREVER, or 0 for the default");
	if (ret->timeout_ms == 0)
		ret->timeout_ms = DEFAULT_TIMEOUT_MS;
	return 0;
}

int moe_connect(const char *path, const struct moe_connect_options *options, struct moe_client **ret,
		struct moe_error *err)
{
	struct moe_connect_options settings;

	int r = read_options(options, &settings, as_error(err));
	if (r < 0)
		return r;
	path = client_socket_path(path);
	int fd = connect_socket(path, settings.timeout_ms, as_error(err));
	if (fd < 0)
		return fd;

	struct moe_client *client = malloc(sizeof *client);
	if (!client) {
		close(fd);
		return error_no_memory(as_error(err));
	}
	*client = (struct moe_client){
		.owner = getpid(),
		.timeout_ms = settings.timeout_ms,
		.gpu_lock = PTHREAD_MUTEX_INITIALIZER,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.epoll_fd = -1,
		.news_fd = -1,
	};
	channel_init(&client->channel, fd, REPLY_MAX_SIZE);
	TAILQ_INIT(&client->exchanges);

	r = greet(client, settings.name, as_error(err));
	if (r < 0) {
		error_prefix(as_error(err), "cannot connect to %s", path);
		moe_disconnect(client);
		return r;
	}
	*ret = client;
	return 0;
}

void moe_disconnect(struct moe_client *client)
{
	if (!client)
		return;
	for (struct handle *handle = LIST_FIRST(&client->handles), *next; handle; handle = next) {
		next = LIST_NEXT(handle, link);
		handle->destroy(handle);
	}
	if (client->gpu)
		gpu_close(client->gpu);
	pump_close(client);
	free(client);
}

const char *moe_daemon_version(const struct moe_client *client)
{
	return client->daemon_version;
}

uint64_t moe_daemon_features(const struct moe_client *client)
{
	return client->features;
}
