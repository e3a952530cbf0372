/* Moves frames through the socket. There is no thread for that: whoever waits does it for all. */
#include <limits.h>
#include <linux/futex.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "client/lib/client.h"
#include "common/util.h"

/* How long a sender waits for room before it looks again whether replies need taking in. */
#define DRAIN_SLICE_NS (10 * NS_PER_MS)

/* The first cause stays. The daemon answers the half-close by hanging up, which wakes a thread that is polling. */
static void fail_connection(struct moe_client *client, const struct error *cause)
{
	if (client->failure.code)
		return;
	client->cause = *cause;
	error_format(&client->failure, -ECONNRESET, "lost the daemon: %s", cause->message);
	shutdown(client->channel.socket, SHUT_WR);
}

/* Reads once, and returns whether anything came. */
static bool take_replies(struct moe_client *client)
{
	struct frame frame;
	struct error cause;

	int received = channel_receive(&client->channel, &cause), r = received;
	while (r >= 0 && (r = channel_next(&client->channel, &frame, &cause)) > 0)
		r = reply_deliver(client, &frame, &cause);
	if (r < 0)
		fail_connection(client, &cause);
	if (received && client->wakeup_fd >= 0)
		eventfd_write(client->wakeup_fd, 1);
	return r == 0 && received;
}

/* To read under a polling thread would leave it asleep with its reply already taken. */
static void take_all_replies(struct moe_client *client)
{
	while (!client->polling && !client->failure.code && take_replies(client))
		continue;
}

static void flush(struct moe_client *client)
{
	struct error cause;

	if (client->failure.code || channel_flush(&client->channel, &cause) == 0)
		return;
	/* The daemon's last words may be in the socket still, and say more than "broken pipe". */
	take_all_replies(client);
	fail_connection(client, &cause);
}

void pump_catch_up(struct moe_client *client)
{
	take_all_replies(client);
	flush(client);
}

int pump_send(struct moe_client *client, Moe__Command *command, int fd, struct error *err)
{
	command->id = ++client->last_id;

	int r = client->failure.code ? 0 : channel_queue(&client->channel, &command->base, fd, err);
	if (r < 0)
		return r;
	flush(client);
	return client->failure.code ? error_set(err, client->failure.code, "%s", client->failure.message) : 0;
}

uint64_t deadline_after(int32_t timeout_ms)
{
	return timeout_ms == MOE_FOREVER ? NEVER : now_ns() + (uint64_t)timeout_ms * NS_PER_MS;
}

static struct timespec time_left(uint64_t deadline)
{
	uint64_t ns = MIN(deadline - MIN(now_ns(), deadline), INT32_MAX * NS_PER_S);

	return (struct timespec){ (time_t)(ns / NS_PER_S), (long)(ns % NS_PER_S) };
}

static bool is_ready(void *socket)
{
	return poll(socket, 1, 0) > 0;
}

static int sleep_on(struct pollfd *socket, uint64_t deadline)
{
	struct timespec left = time_left(deadline);
	int r = ppoll(socket, 1, deadline == NEVER ? NULL : &left, NULL);

	return r < 0 ? -errno : r == 0 ? -ETIMEDOUT : 0;
}

/* `spin` may be NULL. */
static int poll_unlocked(struct moe_client *client, short events, struct spin *spin, uint64_t deadline)
{
	struct pollfd socket = { client->channel.socket, events };

	client_unlock(client);
	bool ready = spin && now_ns() + SPIN_LONGEST_NS < deadline && spin_until(spin, is_ready, &socket);
	int r = ready ? 0 : sleep_on(&socket, deadline);
	pthread_mutex_lock(&client->lock);
	return r;
}

static int lead(struct moe_client *client, uint64_t deadline)
{
	client->polling = true;
	int r = poll_unlocked(client, client->channel.unsent ? POLLIN | POLLOUT : POLLIN, &client->spin, deadline);
	client->polling = false;

	if (r == 0 && !client->failure.code) {
		take_replies(client);
		flush(client);
	}
	client->polls++;
	if (client->followers)
		syscall(SYS_futex, &client->polls, FUTEX_WAKE_PRIVATE, INT_MAX);
	return r;
}

/* A condition variable would sleep through signal handlers. A futex with a timeout does not, even with SA_RESTART. */
static int follow(struct moe_client *client, uint64_t deadline)
{
	struct timespec left = time_left(deadline);
	uint32_t seen = client->polls;

	client->followers++;
	client_unlock(client);
	int r = syscall(SYS_futex, &client->polls, FUTEX_WAIT_PRIVATE, seen, &left) < 0 && errno != EAGAIN ? -errno : 0;
	pthread_mutex_lock(&client->lock);
	client->followers--;
	return r;
}

int pump_wait(struct moe_client *client, uint64_t deadline)
{
	return client->polling ? follow(client, deadline) : lead(client, deadline);
}

/* The daemon stops reading a client that does not read, so replies are taken in meanwhile. */
void pump_drain(struct moe_client *client)
{
	if (!client->channel.unsent)
		return;

	uint64_t deadline = deadline_after(client->timeout_ms), now;
	while (client->channel.unsent && !client->failure.code && (now = now_ns()) < deadline) {
		if (client->polling)
			poll_unlocked(client, POLLOUT, NULL, MIN(now + DRAIN_SLICE_NS, deadline));
		else
			lead(client, deadline);
		flush(client);
	}
}

static void close_watchers(struct moe_client *client)
{
	if (client->epoll_fd >= 0)
		close(client->epoll_fd);
	if (client->wakeup_fd >= 0)
		close(client->wakeup_fd);
	client->epoll_fd = client->wakeup_fd = -1;
}

void pump_close(struct moe_client *client)
{
	if (client->owner == own_pid()) /* a forked child's copy of the descriptor would keep the connection open */
		shutdown(client->channel.socket, SHUT_RDWR);
	close_watchers(client);
	channel_close(&client->channel);
}

static int open_watchers(struct moe_client *client, struct error *err)
{
	struct epoll_event readable = { .events = EPOLLIN };

	if ((client->epoll_fd = epoll_create1(EPOLL_CLOEXEC)) >= 0 &&
	    (client->wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0 &&
	    epoll_ctl(client->epoll_fd, EPOLL_CTL_ADD, client->channel.socket, &readable) == 0 &&
	    epoll_ctl(client->epoll_fd, EPOLL_CTL_ADD, client->wakeup_fd, &readable) == 0)
		return 0;

	int r = error_errno(err, "cannot make a descriptor to poll");
	close_watchers(client);
	return r;
}

int moe_fd(struct moe_client *client, struct moe_error *err)
{
	int r = client_lock(client, as_error(err));
	if (r < 0)
		return r;
	if (client->epoll_fd < 0)
		r = open_watchers(client, as_error(err));
	if (r == 0)
		r = client->epoll_fd;
	client_unlock(client);
	return r;
}

int moe_dispatch(struct moe_client *client, struct moe_error *err)
{
	int r = client_lock(client, as_error(err));
	if (r < 0)
		return r;

	pump_catch_up(client);
	if (client->wakeup_fd >= 0)
		eventfd_read(client->wakeup_fd, &(eventfd_t){ 0 });
	if (client->failure.code)
		r = error_set(as_error(err), client->failure.code, "%s", client->failure.message);
	client_unlock(client);
	return r;
}
