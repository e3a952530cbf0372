/* Accepts connections on the two listening sockets, and keeps descriptors in reserve so that the operator can get in
 * and load a model whatever the clients hold. */
#pragma once

#include <uv.h>

#include "common/log.h"
#include "daemon/net/listener.h"

struct acceptor;

/* Takes over an accepted socket. The client may be given only descriptors with numbers below `fd_limit`. */
typedef void accept_handler(struct acceptor *acceptor, int fd, bool admin, int fd_limit);

struct acceptor {
	accept_handler *on_accept;
	struct accepting_socket {
		int fd;
		uv_poll_t poll;
		uv_timer_t pause;
	} clients, admin;
	/* Descriptor that is closed to let an operator in when no other is left; -1 until it has been replaced. */
	int spare_fd;
	struct log_limit log_limit;
};

/* Whatever the result, call acceptor_close(). */
int acceptor_init(struct acceptor *acceptor, uv_loop_t *loop, const struct listeners *listeners,
		  accept_handler *on_accept);
void acceptor_close(struct acceptor *acceptor);

void acceptor_start(struct acceptor *acceptor);
void acceptor_stop(struct acceptor *acceptor);
