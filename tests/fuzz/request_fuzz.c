/* The input is what one client says to a real server in this process. Each command must get one final reply, unless
 * the client is dropped, and nothing may remain of it afterwards.
 *
 * After a first byte that is odd come the bytes of the stream as they are. After an even one the client has said hello
 * and has buffer 1, which holds the input, and buffer 2, of zeros. Then each command is a byte for its length, a byte
 * of flags, and its payload. */
#include <sys/socket.h>
#include <unistd.h>

#include "tests/fuzz/served.h"

enum {
	WITH_MEMFD = 1,
	WITH_OTHER_FD = 2,
	THEN_WAIT = 4,
	THEN_LEAVE = 8,
};

static void send_bytes(struct client *client, const void *head, size_t head_size, const void *rest, size_t rest_size,
		       int fd)
{
	while (send_with_fd(client->channel.socket, head, head_size, rest, rest_size, fd) < 0 && errno == EAGAIN)
		client_take_replies(client);
}

static void converse(struct client *client, const uint8_t *data, size_t size)
{
	int memfd = client_greet(client, data, size), flags = 0;

	for (size_t at = 0; at + 2 <= size && !client->dropped && !(flags & THEN_LEAVE); at += 2 + data[at]) {
		flags = data[at + 1];

		int fd = flags & WITH_MEMFD ? memfd : flags & WITH_OTHER_FD ? uv_backend_fd(&server.loop) : -1;
		const uint32_t header[] = { MIN(data[at], size - at - 2), fd >= 0 };
		send_bytes(client, header, sizeof header, data + at + 2, header[0], fd);
		client->commands++;
		if (flags & THEN_WAIT)
			client_await_replies(client);
	}
	if (flags & THEN_LEAVE)
		client_take_replies(client);
	else
		client_await_replies(client);
	close(memfd);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct client client;

	if (size == 0)
		return 0;
	client_connect(&client);
	if (data[0] % 2 == 0) {
		converse(&client, data + 1, size - 1);
	} else {
		send_bytes(&client, "", 0, data + 1, size - 1, -1);
		shutdown(client.channel.socket, SHUT_WR);
		while (!client.dropped)
			client_take_replies(&client);
	}
	client_close(&client);
	require_nothing_left();
	return 0;
}
