/* A client without libmoe, for sending what libmoe never would. A test has one, which is closed when the test ends. */
#pragma once

#include "proto/channel.h"
#include "proto/messages.h"
#include "tests/e2e/harness.h"

extern struct channel wire;
extern int wire_fd; /* This came with the latest reply, and is open until the next. It is -1 if none came. */

void wire_connect(void);

/* Connects and says hello. The welcome is valid until the next reply. */
const Moe__Welcome *wire_open(void);
const Moe__Welcome *wire_open_at(const char *path);

void wire_send_bytes(const void *bytes, size_t size, size_t n_fds);

/* Returns the id that it gave the command. */
uint64_t wire_send(Moe__Command *command);
uint64_t wire_send_with_fd(Moe__Command *command, int fd);

/* Blocks. The reply is valid until the next; NULL if the daemon has hung up. */
const Moe__Reply *wire_reply(void);

/* Sends a command and waits for a reply. Returns 0, or a refusal's code with its message in err. */
int wire_call(Moe__Command *command);
int wire_result(void);

/* A valid submission of the layer operation on a new host buffer of zeros, in place. */
Moe__Submit *wire_submission(uint32_t rows);
