#include "daemon/net/acceptor.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/util.h"
#include "daemon/net/limits.h"

#define PAUSE_MS 100

/* Returns the lowest descriptor number that clients may not hold. The kernel always gives out the lowest free
 * descriptor, so the numbers from there up remain for the daemon and the operator. The limit is read each time, since
 * prlimit(1) can change it. */
static int first_reserved_fd(void)
{
	struct rlimit files = { 0 };

	getrlimit(RLIMIT_NOFILE, &files);

	int limit = (int)MIN(files.rlim_cur, INT_MAX);
	return limit - MIN(limit / RESERVED_FDS_DIVISOR, MAX_RESERVED_FDS);
}

static void resume(uv_timer_t *timer);

static void on_connection(uv_poll_t *poll, int status, int events)
{
	struct accepting_socket *socket = container_of(poll, struct accepting_socket, poll);
	struct acceptor *acceptor = poll->data;
	bool admin = socket == &acceptor->admin;

	if (acceptor->spare_fd < 0)
		acceptor->spare_fd = fcntl(uv_backend_fd(poll->loop), F_DUPFD_CLOEXEC, 0);

	int fd = accept4(socket->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
	if (fd < 0 && errno == EMFILE && admin && acceptor->spare_fd >= 0) {
		acceptor_close(acceptor);
		fd = accept4(socket->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
	}
	if (fd >= 0) {
		acceptor->on_accept(acceptor, fd, admin, admin ? INT_MAX : first_reserved_fd());
	} else if (errno != EAGAIN && errno != ECONNABORTED) {
		/* Descriptors or memory are short. The socket stays readable, so without a pause the loop would spin.
		 */
		log_limited(&acceptor->log_limit, "cannot accept a client: %s", strerror(errno));
		uv_poll_stop(poll);
		uv_timer_start(&socket->pause, resume, PAUSE_MS, 0);
	}
}

static void resume(uv_timer_t *timer)
{
	uv_poll_start(&container_of(timer, struct accepting_socket, pause)->poll, UV_READABLE, on_connection);
}

void acceptor_start(struct acceptor *acceptor)
{
	resume(&acceptor->clients.pause);
	resume(&acceptor->admin.pause);
}

static void stop(struct accepting_socket *socket)
{
	uv_poll_stop(&socket->poll);
	uv_timer_stop(&socket->pause);
}

void acceptor_stop(struct acceptor *acceptor)
{
	stop(&acceptor->clients);
	stop(&acceptor->admin);
}

static int init(struct accepting_socket *socket, uv_loop_t *loop, int fd)
{
	int r = uv_timer_init(loop, &socket->pause);

	socket->fd = fd;
	return r < 0 ? r : uv_poll_init(loop, &socket->poll, fd);
}

int acceptor_init(struct acceptor *acceptor, uv_loop_t *loop, const struct listeners *listeners,
		  accept_handler *on_accept)
{
	acceptor->on_accept = on_accept;
	acceptor->clients.poll.data = acceptor->admin.poll.data = acceptor;
	acceptor->spare_fd = fcntl(uv_backend_fd(loop), F_DUPFD_CLOEXEC, 0);

	int r = init(&acceptor->clients, loop, listeners->clients.fd);
	return r < 0 ? r : init(&acceptor->admin, loop, listeners->admin.fd);
}

void acceptor_close(struct acceptor *acceptor)
{
	if (acceptor->spare_fd >= 0)
		close(acceptor->spare_fd);
	acceptor->spare_fd = -1;
}
