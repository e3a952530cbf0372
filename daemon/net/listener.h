/* Opens the listening sockets: those that systemd passed in, or else those of the config. */
#pragma once

#include "daemon/config/config.h"
#include "daemon/net/socket_file.h"

struct listeners {
	struct socket_file clients, admin;
	int metrics; /* The TCP socket for metrics, or -1 if they are not served. */
};

/* Checks what can be checked without making a socket. */
int listeners_check(const struct config *config, struct error *err);

int listeners_open(struct listeners *listeners, const struct config *config, struct error *err);

/* This is safe to call from a signal handler, and to call twice. */
void listeners_close(struct listeners *listeners);
