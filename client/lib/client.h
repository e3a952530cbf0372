/* libmoe's insides. */
#pragma once

#include <moe.h>
#include <pthread.h>
#include <stdbool.h>
#include <sys/queue.h>

#include "client/lib/gpu.h"
#include "common/spin.h"
#include "proto/channel.h"
#include "proto/messages.h"
#include "proto/uuid.h"

/* The start of everything that moe_disconnect() has to free. */
struct handle {
	struct moe_client *client;
	LIST_ENTRY(handle) link;
	void (*destroy)(struct handle *handle);
};

/* A command and, once it has come, the final reply. */
struct exchange {
	TAILQ_ENTRY(exchange) link;
	uint64_t id;
	bool in_flight;
	uint64_t progress;  /* a request's rows that are done, or the samples that a subscription has had */
	Moe__Reply *sample; /* a subscription's newest */
	Moe__Reply *reply;
	int fd; /* that came with the reply, or -1 */
};

struct moe_client {
	pid_t owner;
	int32_t timeout_ms;
	char daemon_version[32];
	uint64_t features;
	bool daemon_has_gpu;
	uint8_t gpu_uuid[GPU_UUID_SIZE];

	pthread_mutex_t gpu_lock;
	struct gpu *gpu; /* opened on first use */

	/* Guards the rest, and exchanges in flight. It is not held while waiting. */
	pthread_mutex_t lock;
	struct channel channel;
	TAILQ_HEAD(, exchange) exchanges;
	uint64_t last_id;
	LIST_HEAD(, handle) handles;
	struct error failure; /* of the connection, for good; its code is 0 until then */
	struct error cause;   /* what led to that */

	/* One waiting thread polls the socket for all, and the others wait for it to have done so. */
	bool polling;
	struct spin spin;   /* belongs to that thread */
	uint32_t polls;	    /* a futex: counts those that have ended */
	unsigned followers; /* threads asleep on it */

	/* Made by moe_fd(), and -1 until then. The first watches the socket and the second, which says that replies
	 * were taken in. */
	int epoll_fd, news_fd;
};

struct moe_model {
	struct handle handle;
	uint64_t id;
	Moe__Reply *reply; /* owns the strings */
	struct moe_model_info info;
	struct moe_layer_info layers[];
};

struct moe_adapter {
	struct handle handle;
	uint64_t id, identity;
	struct moe_adapter_info info;
	char name[];
};

/* What the daemon knows by a resource id. */
struct resource {
	struct handle handle;
	uint64_t id;
	struct exchange release;
};

struct moe_buffer {
	struct resource resource;
	enum moe_buffer_kind kind;
	bool wrapped; /* the device memory is the caller's */
	void *data;
	size_t size, mapped;
};

struct moe_event {
	struct resource resource;
	void *event;
};

static inline struct error *as_error(struct moe_error *err)
{
	_Static_assert(sizeof(struct moe_error) == sizeof(struct error), "the two have one layout");
	return (struct error *)err;
}

/* ---- client.c ---- */

/* The size of a struct in the first release, given what was then its last field. */
#define SIZE_UP_TO(type, field) (offsetof(type, field) + sizeof((type *)0)->field)

/* Copies a struct that starts with its size, whichever release of the header the caller was compiled with. */
int copy_sized(void *out, size_t size, size_t first_release_size, const void *in, const char *type, struct error *err);

/* Returns -ECHILD in a forked child. */
int client_check_process(const struct moe_client *client, struct error *err);

/* Takes the lock, unless this is a forked child, in which it may never be released. */
int client_lock(struct moe_client *client, struct error *err);
void client_unlock(struct moe_client *client);

void handle_add(struct handle *handle, struct moe_client *client, void (*destroy)(struct handle *handle));
void handle_remove(struct handle *handle);

/* ---- pump.c: all but pump_close() are called with the lock held ---- */

/* Gives the command its id and sends what the socket will take. */
int pump_send(struct moe_client *client, Moe__Command *command, int fd, struct error *err);

/* Waits until something may have changed. Returns 0, -ETIMEDOUT or -EINTR. */
int pump_wait(struct moe_client *client, uint64_t deadline);

/* Waits until all that was sent has left, or for the client's timeout. */
void pump_drain(struct moe_client *client);

/* Takes in whatever has come. */
void pump_catch_up(struct moe_client *client);

void pump_close(struct moe_client *client);

/* ---- exchange.c ---- */

#define EXCHANGE_INIT ((struct exchange){ .fd = -1 })
#define UNTIL_FINAL_REPLY UINT64_MAX

uint64_t deadline_after(int32_t timeout_ms);

/* Hands a frame to the exchange that it answers. Called with the lock held; an error ends the connection. */
int exchange_deliver(struct moe_client *client, const struct frame *frame, struct error *err);

/* Returns -EBUSY if the exchange is in flight. */
int exchange_start(struct moe_client *client, struct exchange *exchange, Moe__Command *command, int fd,
		   struct error *err);

/* Asks the daemon to end the exchange, if it is in flight. */
int exchange_cancel(struct moe_client *client, struct exchange *exchange, struct error *err);

/* Returns 0 once it has made that much progress, or the final reply is of the expected kind. A signal ends it with
 * -EINTR. */
int exchange_wait(struct moe_client *client, struct exchange *exchange, Moe__Reply__BodyCase expected,
		  uint64_t progress, int32_t timeout_ms, struct error *err);

/* Waits for the final reply, through signals, for the client's timeout. */
int exchange_finish(struct moe_client *client, struct exchange *exchange, Moe__Reply__BodyCase expected,
		    struct error *err);

/* Frees the replies and their descriptor. If the final one is still to come, it will be ignored. */
void exchange_clear(struct moe_client *client, struct exchange *exchange);

/* Starts an exchange and finishes it. Clear it after a success. */
int exchange_call(struct moe_client *client, Moe__Command *command, int fd, Moe__Reply__BodyCase expected,
		  struct exchange *ret, struct error *err);

/* ---- topic.c ---- */

int copy_json(const Moe__Document *document, char **ret, struct error *err);

/* ---- resource.c ---- */

/* Opens the daemon's GPU, if the daemon offers the feature. */
int need_gpu(struct moe_client *client, Moe__Feature feature, struct error *err);

#define GPU_UUID(client) ((ProtobufCBinaryData){ GPU_UUID_SIZE, (client)->gpu_uuid })
#define RESOURCE_INIT(client_) ((struct resource){ .handle.client = (client_), .release = EXCHANGE_INIT })

/* Clear *ret after a success. */
int resource_add(struct resource *resource, Moe__Command *command, int fd, struct exchange *ret, struct error *err);

/* Returns -ETIMEDOUT if, and only if, the daemon may still use the resource. Then it may be called again. */
int resource_release(struct resource *resource, struct error *err);
