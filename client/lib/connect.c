/* Opens and closes a connection. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

#include "client/lib/direct.h"
#include "proto/paths.h"

#define KNOWN_FEATURES                                                                                                 \
	(MOE_FEATURE_CUDA_IPC | MOE_FEATURE_CUDA_VMM | MOE_FEATURE_REASONS | MOE_FEATURE_IDENTITY |                    \
	 MOE_FEATURE_EXPERTS_INFO | MOE_FEATURE_DIRECT_CPU | MOE_FEATURE_MAILBOX | MOE_FEATURE_UPLOADS |               \
	 MOE_FEATURE_EXPERT_COUNTS | MOE_FEATURE_DIRECT_GPU)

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

bool client_finds_daemon(const struct moe_client *client)
{
	const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	if (fd < 0)
		return false;

	const bool found = connect(fd, (const struct sockaddr *)&client->address, sizeof client->address) == 0;
	close(fd);
	return found;
}

static int greet(struct moe_client *client, const char *name, struct error *err)
{
	Moe__Hello hello = MOE__HELLO__INIT;
	struct rpc rpc;

	hello.min_version = hello.max_version = PROTOCOL_VERSION;
	hello.features = KNOWN_FEATURES;
	hello.name = name ? (char *)name : program_invocation_short_name;
	int r = rpc_call(client, COMMAND(HELLO, hello, &hello), -1, MOE__REPLY__BODY_WELCOME, &rpc, err);
	if (r == -ETIMEDOUT)
		return error_set(err, r, "the daemon has not answered in time; `moectl wait` waits for it to load");
	if (r < 0 && client->cause.code == -EAGAIN)
		return error_because(err, -EAGAIN, client->cause.reason, "%s", client->cause.message);
	if (r < 0)
		return r;

	const Moe__Welcome *welcome = rpc.reply->welcome;
	snprintf(client->daemon_version, sizeof client->daemon_version, "%s", welcome->daemon_version);
	client->features = welcome->features;
	client->daemon_has_gpu = welcome->n_gpu_uuids && welcome->gpu_uuids[0].len == GPU_UUID_SIZE;
	if (client->daemon_has_gpu)
		memcpy(client->gpu_uuid, welcome->gpu_uuids[0].data, GPU_UUID_SIZE);
	rpc_clear(client, &rpc);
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
		.owner = own_pid(),
		.timeout_ms = settings.timeout_ms,
		.direct_lock = PTHREAD_MUTEX_INITIALIZER,
		.gpu_lock = PTHREAD_MUTEX_INITIALIZER,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.epoll_fd = -1,
		.wakeup_fd = -1,
	};
	channel_init(&client->channel, fd, REPLY_MAX_SIZE);
	TAILQ_INIT(&client->rpcs);
	socket_address(path, &client->address, NULL);

	r = direct_read_environment(client, as_error(err));
	if (r == 0)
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
	for (struct client_handle *handle = LIST_FIRST(&client->handles), *next; handle; handle = next) {
		next = LIST_NEXT(handle, link);
		handle->destroy(handle);
	}
	direct_close(client);
	if (client->gpu)
		client_gpu_close(client->gpu);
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
