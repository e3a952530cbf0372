#include "tests/fuzz/served.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/log.h"
#include "daemon/buffers/memfd.h"

struct server server;

static struct config config;
static struct listeners listeners;

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	static char *words[] = { "moed",
				 "--device=cpu",
				 "--threads=1",
				 "--direct=cpu",
				 "--max-batch-tokens=8",
				 "--max-host-buffer-mib=1",
				 "--model=lora_per_expert/model",
				 "--adapter=a=lora_per_expert/adapter",
				 "--model=v4=deepseek_v4/model" };
	const char *cases = getenv("FUZZ_CASES"), *scratch = getenv("TMPDIR");
	int here = open(".", O_RDONLY | O_CLOEXEC);
	static struct devices devices;
	struct error err;

	log_set_level(LOG_LEVEL_ERROR);
	require(cases && scratch && chdir(cases) == 0);
	require(config_read(&config, ARRAY_SIZE(words), words, &err) == 0);
	snprintf(config.socket, sizeof config.socket, "%s/%d.sock", scratch, (int)getpid());
	require(listeners_open(&listeners, &config, &err) == 0);
	require(devices_open(&devices, &config, NULL, &err) == 0);
	require(server_open(&server, &config, &devices, &listeners, &err) == 0);
	while (server.stage == STAGE_STARTING)
		uv_run(&server.loop, UV_RUN_ONCE);
	require(server.stage == STAGE_SERVING && fchdir(here) == 0);
	close(here);
	server.net.client_documents.budget.share = 1; /* or the fuzzer would spend its time waiting */
	for (size_t i = 0; i < ARRAY_SIZE(server.signals); i++)
		uv_signal_stop(&server.signals[i]);
	return 0;
}

void client_connect(struct client *client)
{
	int ends[2];

	*client = (struct client){ .last_fd = -1 };
	require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) == 0);
	server.net.acceptor.on_accept(&server.net.acceptor, ends[0], false, INT_MAX);
	channel_init(&client->channel, ends[1], REPLY_MAX_SIZE);
}

static void close_last_fd(const struct client *client)
{
	if (client->last_fd >= 0)
		close(client->last_fd);
}

void client_close(struct client *client)
{
	close_last_fd(client);
	channel_close(&client->channel);
}

void client_take_replies(struct client *client)
{
	struct frame frame;
	int r;

	uv_run(&server.loop, UV_RUN_NOWAIT);
	while ((r = channel_receive(&client->channel, NULL)) > 0) {
		while ((r = channel_next(&client->channel, &frame, NULL)) > 0) {
			Moe__Reply *reply = moe__reply__unpack(NULL, frame.size, frame.data);

			require(reply);
			require(reply->body_case != MOE__REPLY__BODY_ERROR ||
				(reply->error->code && *reply->error->message));
			client->final_replies += reply->id && reply->body_case != MOE__REPLY__BODY_PROGRESS &&
						 reply->body_case != MOE__REPLY__BODY_SAMPLE;
			client->errors += reply->body_case == MOE__REPLY__BODY_ERROR;
			moe__reply__free_unpacked(reply, NULL);
			if (frame.fd >= 0) {
				close_last_fd(client);
				client->last_fd = frame.fd;
			}
		}
		require(r == 0);
	}
	client->dropped = r < 0;
}

void client_await_replies(struct client *client)
{
	const uint64_t *subscriptions = &server.net.quotas[QUOTA_SUBSCRIPTIONS].held;

	while (!client->dropped && client->final_replies + *subscriptions < client->commands)
		client_take_replies(client);
	require(client->final_replies <= client->commands);
}

void client_call(struct client *client, Moe__Command *command, int fd)
{
	command->id = ++client->commands;
	require(channel_send(&client->channel, &command->base, fd, NULL) == 0);
	client_await_replies(client);
}

int client_greet(struct client *client, const uint8_t *data, size_t size)
{
	Moe__Hello hello = MOE__HELLO__INIT;
	Moe__NewMemfd zeros = MOE__NEW_MEMFD__INIT;
	int memfd = memfd_make(BUFFER_BYTES, NULL);

	require(pwrite(memfd, data, MIN(size, BUFFER_BYTES), 0) >= 0);
	hello.max_version = PROTOCOL_VERSION;
	zeros.size = BUFFER_BYTES;
	client_call(client, COMMAND(HELLO, hello, &hello), -1);
	client_call(client, ADD_BUFFER(CLIENT_MEMFD, client_memfd, &(Moe__ClientMemfd)MOE__CLIENT_MEMFD__INIT), memfd);
	client_call(client, ADD_BUFFER(NEW_MEMFD, new_memfd, &zeros), -1);
	require(client->final_replies == 3);
	return memfd;
}

ssize_t send_with_fd(int socket, const void *head, size_t head_size, const void *rest, size_t rest_size, int fd)
{
	union {
		struct cmsghdr header;
		char bytes[CMSG_SPACE(sizeof fd)];
	} control = { { CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS } };
	struct iovec parts[] = { { (void *)head, head_size }, { (void *)rest, rest_size } };
	const struct msghdr message = { NULL, 0, parts, 2, &control, fd < 0 ? 0 : sizeof control };

	memcpy(control.bytes + CMSG_LEN(0), &fd, sizeof fd);
	return sendmsg(socket, &message, MSG_NOSIGNAL);
}

static bool holds_anything(void)
{
	for (size_t i = 0; i < N_QUOTAS; i++)
		if (server.net.quotas[i].held)
			return true;
	return server.stats.clients || server.stats.buffers || server.stats.meter.in_flight;
}

void require_nothing_left(void)
{
	do
		uv_run(&server.loop, UV_RUN_NOWAIT);
	while (holds_anything());

	/* The list has one reference, and the model's adapter the other. */
	require(TAILQ_FIRST(&server.admin_queue.catalog.models)->entry.references == 2);
	require(server.net.mailbox_poller.n_awake == 0);
}
