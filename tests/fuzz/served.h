/* A real server in the fuzzer's own process, and clients of it. The server runs only while a client waits. */
#pragma once

#include "daemon/server.h"
#include "tests/fuzz/fuzz.h"

#define BUFFER_BYTES 16384

extern struct server server;

struct client {
	struct channel channel;
	uint64_t commands, final_replies, errors;
	int last_fd; /* The latest descriptor that came with a reply, or -1. */
	bool dropped;
};

void client_connect(struct client *client);
void client_close(struct client *client);

/* Says hello, and adds buffer 1, which starts with the data, and buffer 2, of zeros. Returns the memfd of the first. */
int client_greet(struct client *client, const uint8_t *data, size_t size);

/* Runs the server's loop once, and reads what it has sent. */
void client_take_replies(struct client *client);

/* Returns once every command but the subscriptions has had its final reply, or the client has been dropped. */
void client_await_replies(struct client *client);
void client_call(struct client *client, Moe__Command *command, int fd);

/* Sends both parts in one message, with the descriptor unless that is -1. Returns what sendmsg() does. */
ssize_t send_with_fd(int socket, const void *head, size_t head_size, const void *rest, size_t rest_size, int fd);

/* Runs the server until it has let go of all that its clients had. They must have been closed. */
void require_nothing_left(void);
