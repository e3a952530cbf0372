/* Accepts connections on the two listening sockets, and keeps descriptors in reserve so that the operator can get in
 * and load a model whatever the clients hold. */
#pragma once

#include <uv.h>

#include "common/log.h"
#include "daemon/net/listener.h"

struct acceptor {
	struct accepting_socket {
		uv_poll_t poll;
		uv_timer_t pause;
	} clients, admin;
	int spare_fd; /* closed to make room for an operator when the daemon has no descriptor left at all; or -1 */
	struct log_limit log_limit;
};

/* The loop's data is the server. Whatever the result, call acceptor_close(). */
int acceptor_init(struct acceptor *acceptor, uv_loop_t *loop, const struct listeners *listeners);
void acceptor_close(struct acceptor *acceptor);

void acceptor_start(struct acceptor *acceptor);
void acceptor_stop(struct acceptor *acceptor);
