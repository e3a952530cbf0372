/* Frames and descriptors over a Unix stream socket, for both sides. Nothing here blocks.
 *
 * A frame is the payload's size and the number of descriptors sent with it, each 32 bits and little-endian, then the
 * payload. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>
#include <sys/queue.h>
#include <sys/un.h>

#include "common/error.h"

#define PROTOCOL_VERSION 1
#define FRAME_HEADER_SIZE 8
#define COMMAND_MAX_SIZE (64u << 10)
#define REPLY_MAX_SIZE (256u << 20)
#define MAX_ADAPTER_RANGES 512 /* in one Submit */

/* A read never passes the bytes that a descriptor came with, so more than two can wait only if a peer sends strays. */
#define CHANNEL_MAX_FDS 4

struct frame {
	const uint8_t *data; /* valid until the next channel_receive() */
	size_t size;
	int fd; /* the caller's to close; -1 if there is none, or if too many files are open to take it */
};

struct channel {
	int socket;
	uint32_t max_frame;	 /* the largest payload that the peer may send */
	int fd_limit;		 /* a descriptor of the peer's that gets this number or a higher one is not taken */
	void (*discard)(int fd); /* closes a descriptor of the peer's, or a socket that may hold some */

	uint8_t *input; /* bytes [consumed, filled) are unparsed */
	size_t consumed, filled, capacity;
	int fds[CHANNEL_MAX_FDS];
	size_t n_fds;

	STAILQ_HEAD(, unsent_frame) output;
	size_t unsent;	      /* bytes */
	size_t unsent_memory; /* what those frames take on the heap */
};

/* Refuses a path that does not fit, which the kernel would shorten silently. */
int socket_address(const char *path, struct sockaddr_un *ret, struct error *err);

/* Takes over the socket. */
void channel_init(struct channel *channel, int socket, uint32_t max_frame);
void channel_close(struct channel *channel);

/* Reads once. Returns 1 if bytes came, 0 if none are there, and -ECONNRESET if the peer is gone. Take out every whole
 * frame before calling it again. */
int channel_receive(struct channel *channel, struct error *err);

/* Returns 1 and the next whole frame, or 0 if there is none yet. After an error the stream is beyond repair. */
int channel_next(struct channel *channel, struct frame *ret, struct error *err);

/* Queues a message, with a copy of `fd` unless that is -1. A failure leaves the stream as it was. */
int channel_queue(struct channel *channel, const ProtobufCMessage *message, int fd, struct error *err);

/* Sends as much as the socket will take. Only -ETOOMANYREFS leaves the stream usable: the kernel has refused the
 * descriptor of the first frame that was left, and that whole frame is dropped. */
int channel_flush(struct channel *channel, struct error *err);

/* Queues a message and flushes. */
int channel_send(struct channel *channel, const ProtobufCMessage *message, int fd, struct error *err);
