#include "proto/channel.h"

#include <endian.h>
#include <fcntl.h>
#include <limits.h>
#include <malloc.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/util.h"

#define INPUT_MIN_CAPACITY 4096

/* The kernel's limit. It would close those that do not fit itself, in the thread that reads. */
#define MESSAGE_MAX_FDS 253

struct frame_header {
	uint32_t size, n_fds;
};
_Static_assert(sizeof(struct frame_header) == FRAME_HEADER_SIZE, "the header has no padding");

struct unsent_frame {
	STAILQ_ENTRY(unsent_frame) link;
	int fd;
	size_t sent, size;
	uint8_t bytes[];
};

union control {
	struct cmsghdr align;
	char bytes[CMSG_SPACE(MESSAGE_MAX_FDS * sizeof(int))];
};

int socket_address(const char *path, struct sockaddr_un *ret, struct error *err)
{
	size_t length = strlen(path);

	if (length == 0)
		return error_set(err, -EINVAL, "the socket path is empty");
	if (length >= sizeof ret->sun_path)
		return error_set(err, -ENAMETOOLONG, "a socket path may have %zu bytes, and this has %zu: %s",
				 sizeof ret->sun_path - 1, length, path);
	*ret = (struct sockaddr_un){ .sun_family = AF_UNIX };
	memcpy(ret->sun_path, path, length);
	return 0;
}

static void close_now(int fd)
{
	close(fd);
}

void channel_init(struct channel *channel, int socket, uint32_t max_frame)
{
	*channel =
		(struct channel){ .socket = socket, .max_frame = max_frame, .fd_limit = INT_MAX, .discard = close_now };
	STAILQ_INIT(&channel->output);
}

static void drop_fd(struct unsent_frame *frame)
{
	if (frame->fd >= 0)
		close(frame->fd);
	frame->fd = -1;
}

/* The shortest replies take several times their length. The allocator keeps a word before each block. */
static size_t frame_memory(struct unsent_frame *frame)
{
	return malloc_usable_size(frame) + sizeof(size_t);
}

static void drop_first_frame(struct channel *channel)
{
	struct unsent_frame *frame = STAILQ_FIRST(&channel->output);

	STAILQ_REMOVE_HEAD(&channel->output, link);
	channel->unsent -= frame->size - frame->sent;
	channel->unsent_memory -= frame_memory(frame);
	drop_fd(frame);
	free(frame);
}

void channel_close(struct channel *channel)
{
	while (!STAILQ_EMPTY(&channel->output))
		drop_first_frame(channel);
	for (size_t i = 0; i < channel->n_fds; i++)
		if (channel->fds[i] >= 0)
			channel->discard(channel->fds[i]);
	free(channel->input);

	int unread = 0;
	if (channel->discard != close_now && ioctl(channel->socket, FIONREAD, &unread) == 0 && unread) {
		shutdown(channel->socket, SHUT_RDWR);
		channel->discard(channel->socket);
	} else {
		close(channel->socket);
	}
	channel_init(channel, -1, 0);
}

static int socket_failed(struct error *err)
{
	if (errno == EPIPE || errno == ECONNRESET)
		return error_set(err, -ECONNRESET, "the connection was closed");
	return error_errno(err, "the socket failed");
}

/* The buffer grows only as bytes really arrive, whatever size a header claims. */
static int make_room(struct channel *channel, struct error *err)
{
	if (channel->consumed) {
		channel->filled -= channel->consumed;
		memmove(channel->input, channel->input + channel->consumed, channel->filled);
		channel->consumed = 0;
	}
	if (channel->filled < channel->capacity)
		return 0;

	size_t capacity = MAX(2 * channel->capacity, INPUT_MIN_CAPACITY);
	uint8_t *input = realloc(channel->input, capacity);
	if (!input)
		return error_no_memory(err);
	channel->input = input;
	channel->capacity = capacity;
	return 0;
}

static int keep_fds(struct channel *channel, struct msghdr *message, struct error *err)
{
	bool lost = message->msg_flags & MSG_CTRUNC;

	/* This process has too many files open. That should fail the one frame, so its place in the queue is kept. */
	if (lost && !CMSG_FIRSTHDR(message) && channel->n_fds < CHANNEL_MAX_FDS) {
		channel->fds[channel->n_fds++] = -1;
		return 0;
	}
	for (struct cmsghdr *c = CMSG_FIRSTHDR(message); c; c = CMSG_NXTHDR(message, c)) {
		if (c->cmsg_level != SOL_SOCKET || c->cmsg_type != SCM_RIGHTS)
			continue;
		for (size_t at = 0; CMSG_LEN(at) < c->cmsg_len; at += sizeof(int)) {
			int fd;

			memcpy(&fd, CMSG_DATA(c) + at, sizeof fd);
			if (channel->n_fds == CHANNEL_MAX_FDS || fd >= channel->fd_limit) {
				channel->discard(fd);
				fd = -1;
			}
			if (channel->n_fds < CHANNEL_MAX_FDS)
				channel->fds[channel->n_fds++] = fd;
			else
				lost = true;
		}
	}
	if (lost)
		return error_set(err, -EPROTO, "descriptors were lost: too many were sent");
	return 0;
}

int channel_receive(struct channel *channel, struct error *err)
{
	int r = make_room(channel, err);
	if (r < 0)
		return r;

	union control control;
	struct iovec space = { channel->input + channel->filled, channel->capacity - channel->filled };
	struct msghdr message = {
		.msg_iov = &space,
		.msg_iovlen = 1,
		.msg_control = &control,
		.msg_controllen = sizeof control,
	};
	ssize_t n = recvmsg(channel->socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
	if (n < 0)
		return errno == EAGAIN ? 0 : socket_failed(err);
	if (n == 0)
		return error_set(err, -ECONNRESET, "the connection was closed");
	channel->filled += (size_t)n;
	r = keep_fds(channel, &message, err);
	return r < 0 ? r : 1;
}

int channel_next(struct channel *channel, struct frame *ret, struct error *err)
{
	size_t available = channel->filled - channel->consumed;
	struct frame_header header;

	if (available == 0 && channel->n_fds)
		return error_set(err, -EPROTO, "a descriptor was sent that no frame announced");
	if (available < sizeof header)
		return 0;
	memcpy(&header, channel->input + channel->consumed, sizeof header);

	uint32_t size = le32toh(header.size), n_fds = le32toh(header.n_fds);
	if (size > channel->max_frame)
		return error_set(err, -EMSGSIZE, "a frame of %u bytes is over the limit of %u", size,
				 channel->max_frame);
	if (n_fds > 1)
		return error_set(err, -EPROTO, "a frame announces %u descriptors, and may carry only one", n_fds);
	if (available < sizeof header + size)
		return 0;
	if (n_fds > channel->n_fds)
		return error_set(err, -EPROTO, "a frame announces a descriptor that was not sent");

	*ret = (struct frame){ .data = channel->input + channel->consumed + sizeof header, .size = size, .fd = -1 };
	channel->consumed += sizeof header + size;
	if (n_fds) {
		ret->fd = channel->fds[0];
		memmove(channel->fds, channel->fds + 1, --channel->n_fds * sizeof(int));
	}
	return 1;
}

static ssize_t send_frame(int socket, struct unsent_frame *frame)
{
	union control control;
	struct iovec rest = { frame->bytes + frame->sent, frame->size - frame->sent };
	struct msghdr message = { .msg_iov = &rest, .msg_iovlen = 1 };

	if (frame->fd >= 0) {
		memset(&control, 0, CMSG_SPACE(sizeof(int)));
		control.align.cmsg_level = SOL_SOCKET;
		control.align.cmsg_type = SCM_RIGHTS;
		control.align.cmsg_len = CMSG_LEN(sizeof(int));
		memcpy(control.bytes + CMSG_LEN(0), &frame->fd, sizeof(int));
		message.msg_control = &control;
		message.msg_controllen = CMSG_SPACE(sizeof(int));
	}
	return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

int channel_flush(struct channel *channel, struct error *err)
{
	struct unsent_frame *frame;

	while ((frame = STAILQ_FIRST(&channel->output))) {
		ssize_t n = send_frame(channel->socket, frame);
		if (n < 0 && errno == ETOOMANYREFS) {
			drop_first_frame(channel);
			return error_set(err, -ETOOMANYREFS,
					 "cannot pass a descriptor: more that this user has sent are unread than its "
					 "limit on open files allows");
		}
		if (n < 0)
			return errno == EAGAIN ? 0 : socket_failed(err);
		drop_fd(frame); /* it went with the first byte */
		channel->unsent -= (size_t)n;
		frame->sent += (size_t)n;
		if (frame->sent == frame->size)
			drop_first_frame(channel);
	}
	return 0;
}

int channel_queue(struct channel *channel, const ProtobufCMessage *message, int fd, struct error *err)
{
	size_t size = protobuf_c_message_get_packed_size(message);
	struct frame_header header = { htole32((uint32_t)size), htole32(fd >= 0) };

	struct unsent_frame *frame = malloc(sizeof *frame + sizeof header + size);
	if (!frame)
		return error_no_memory(err);
	*frame = (struct unsent_frame){ .fd = -1, .size = sizeof header + size };
	if (fd >= 0) {
		frame->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
		if (frame->fd < 0) {
			int r = error_errno(err, "cannot pass a descriptor");
			free(frame);
			return r;
		}
	}
	memcpy(frame->bytes, &header, sizeof header);
	protobuf_c_message_pack(message, frame->bytes + sizeof header);

	STAILQ_INSERT_TAIL(&channel->output, frame, link);
	channel->unsent += frame->size;
	channel->unsent_memory += frame_memory(frame);
	return 0;
}

int channel_send(struct channel *channel, const ProtobufCMessage *message, int fd, struct error *err)
{
	int r = channel_queue(channel, message, fd, err);

	return r < 0 ? r : channel_flush(channel, err);
}
