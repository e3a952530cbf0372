/* The input is what one client says to a real server in this process. Each command must get one final reply, unless
 * the client is dropped, and nothing may remain of it afterwards.
 *
 * After a first byte that is odd come the bytes of the stream as they are. After an even one the client has said hello
 * and has buffer 1, which holds the input, and buffer 2, of zeros. Then each command is a byte for its length, a byte
 * of flags, and its payload. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/log.h"
#include "daemon/buffers/memfd.h"
#include "daemon/server.h"
#include "tests/fuzz/fuzz.h"

#define BUFFER_BYTES 16384

enum {
	WITH_MEMFD = 1,
	WITH_OTHER_FD = 2,
	THEN_WAIT = 4,
	THEN_LEAVE = 8,
};

static struct config config;
static struct listeners listeners;
static struct server server;

struct client {
	struct channel channel;
	uint64_t commands, final_replies;
	bool dropped;
};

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

static void take_replies(struct client *client)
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
			moe__reply__free_unpacked(reply, NULL);
			if (frame.fd >= 0)
				close(frame.fd);
		}
		require(r == 0);
	}
	client->dropped = r < 0;
}

static void await_replies(struct client *client)
{
	const uint64_t *subscriptions = &server.net.quotas[QUOTA_SUBSCRIPTIONS].held;

	while (!client->dropped && client->final_replies + *subscriptions < client->commands)
		take_replies(client);
	require(client->final_replies <= client->commands);
}

static void send_bytes(struct client *client, const void *head, size_t head_size, const void *rest, size_t rest_size,
		       int fd)
{
	union {
		struct cmsghdr header;
		char bytes[CMSG_SPACE(sizeof fd)];
	} control = { { CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS } };
	struct iovec parts[] = { { (void *)head, head_size }, { (void *)rest, rest_size } };
	const struct msghdr message = { NULL, 0, parts, 2, &control, fd < 0 ? 0 : sizeof control };

	memcpy(control.bytes + CMSG_LEN(0), &fd, sizeof fd);
	while (sendmsg(client->channel.socket, &message, MSG_NOSIGNAL) < 0 && errno == EAGAIN)
		take_replies(client);
}

static void call(struct client *client, Moe__Command *command, int fd)
{
	command->id = ++client->commands;
	require(channel_send(&client->channel, &command->base, fd, NULL) == 0);
	await_replies(client);
}

static void converse(struct client *client, const uint8_t *data, size_t size)
{
	Moe__Hello hello = MOE__HELLO__INIT;
	Moe__NewMemfd zeros = MOE__NEW_MEMFD__INIT;
	int memfd = memfd_make(BUFFER_BYTES, NULL), flags = 0;

	require(pwrite(memfd, data, MIN(size, BUFFER_BYTES), 0) >= 0);
	hello.max_version = PROTOCOL_VERSION;
	zeros.size = BUFFER_BYTES;
	call(client, COMMAND(HELLO, hello, &hello), -1);
	call(client, ADD_BUFFER(CLIENT_MEMFD, client_memfd, &(Moe__ClientMemfd)MOE__CLIENT_MEMFD__INIT), memfd);
	call(client, ADD_BUFFER(NEW_MEMFD, new_memfd, &zeros), -1);
	require(client->final_replies == 3);

	for (size_t at = 0; at + 2 <= size && !client->dropped && !(flags & THEN_LEAVE); at += 2 + data[at]) {
		flags = data[at + 1];

		int fd = flags & WITH_MEMFD ? memfd : flags & WITH_OTHER_FD ? uv_backend_fd(&server.loop) : -1;
		const uint32_t header[] = { MIN(data[at], size - at - 2), fd >= 0 };
		send_bytes(client, header, sizeof header, data + at + 2, header[0], fd);
		client->commands++;
		if (flags & THEN_WAIT)
			await_replies(client);
	}
	if (flags & THEN_LEAVE)
		take_replies(client);
	else
		await_replies(client);
	close(memfd);
}

static bool holds_anything(void)
{
	for (size_t i = 0; i < N_QUOTAS; i++)
		if (server.net.quotas[i].held)
			return true;
	return server.stats.clients || server.stats.buffers || server.stats.meter.in_flight;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct client client = { 0 };
	int ends[2];

	if (size == 0)
		return 0;
	require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) == 0);
	server.net.acceptor.on_accept(&server.net.acceptor, ends[0], false, INT_MAX);
	channel_init(&client.channel, ends[1], REPLY_MAX_SIZE);
	if (data[0] % 2 == 0) {
		converse(&client, data + 1, size - 1);
	} else {
		send_bytes(&client, "", 0, data + 1, size - 1, -1);
		shutdown(ends[1], SHUT_WR);
		while (!client.dropped)
			take_replies(&client);
	}
	channel_close(&client.channel);
	do
		uv_run(&server.loop, UV_RUN_NOWAIT);
	while (holds_anything());
	require(TAILQ_FIRST(&server.admin_queue.catalog.models)->entry.references ==
		2); /* the list's, and its adapter's */
	return 0;
}
