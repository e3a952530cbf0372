/* libmoe's private types and functions. */
#pragma once

#include <moe.h>
#include <pthread.h>
#include <stdbool.h>
#include <sys/queue.h>

#include "client/lib/gpu.h"
#include "client/lib/own_pid.h"
#include "common/spin.h"
#include "proto/channel.h"
#include "proto/messages.h"
#include "proto/uuid.h"

#define DEFAULT_TIMEOUT_MS 30000

/* Every object that moe_disconnect() has to free begins with one of these. */
struct client_handle {
	struct moe_client *client;
	LIST_ENTRY(client_handle) link;
	void (*destroy)(struct client_handle *handle);
};

/* A command that was sent to the daemon, and the replies that it has had. */
struct rpc {
	TAILQ_ENTRY(rpc) link;
	uint64_t id;
	bool in_flight;
	uint64_t progress;  /* how many rows of a request are done, or how many samples a subscription has had */
	Moe__Reply *sample; /* the newest sample of a subscription */
	Moe__Reply *reply;  /* the final reply, once it has come */
	int fd;		    /* the descriptor that came with the final reply, or -1 */
};

struct moe_client {
	pid_t owner;
	int32_t timeout_ms;
	char daemon_version[32];
	uint64_t features;
	bool daemon_has_gpu;
	uint8_t gpu_uuid[GPU_UUID_SIZE];

	struct sockaddr_un address;

	/* This lock is held throughout a direct call, and is taken before `lock`. */
	pthread_mutex_t direct_lock;
	struct moe_direct_options direct_options;
	uint32_t default_policy;
	struct direct *direct;	     /* opened on first use */
	struct error direct_failure; /* why that has failed; its code is 0 otherwise */

	pthread_mutex_t gpu_lock;
	struct client_gpu *gpu; /* opened on first use */

	/* This lock guards the fields below it, and the RPCs in flight. A thread releases it while it waits. */
	pthread_mutex_t lock;
	struct channel channel;
	TAILQ_HEAD(, rpc) rpcs;
	uint64_t last_id;
	LIST_HEAD(, client_handle) handles;
	struct error failure; /* what every call reports once the connection is lost; its code is 0 until then */
	struct error cause;   /* the error that ended the connection */

	/* One waiting thread polls the socket for all, and the others wait for it to have done so. */
	bool polling;
	struct spin spin;   /* only the polling thread uses this */
	uint32_t polls;	    /* a futex that counts the polls that have ended */
	unsigned followers; /* how many threads sleep on that futex */

	/* moe_fd() makes these, which are -1 until then. epoll_fd watches the socket and wakeup_fd. wakeup_fd becomes
	 * readable when any thread has read replies from the socket. */
	int epoll_fd, wakeup_fd;
};

struct moe_model {
	struct client_handle handle;
	uint64_t id;
	Moe__Reply *reply; /* owns the strings */
	struct moe_model_info info;
	struct moe_experts_info *experts; /* one for each layer */
	struct moe_layer_info layers[];
};

struct moe_adapter {
	struct client_handle handle;
	uint64_t id, model, identity;
	bool is_uploaded;
	struct rpc opening; /* its reply owns the name */
	struct moe_adapter_info info;
};

/* A buffer or an event, which the daemon knows by an id. */
struct remote_resource {
	struct client_handle handle;
	uint64_t id;
	struct rpc release;
};

struct moe_buffer {
	struct remote_resource resource;
	enum moe_buffer_kind kind;
	bool wrapped; /* the device memory is the caller's */
	void *data;
	size_t size, mapped;
	struct client_gpu *pinned_by; /* The GPU through which libmoe has registered a host buffer, or NULL. */
};

struct moe_event {
	struct remote_resource resource;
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

void client_handle_add(struct client_handle *handle, struct moe_client *client,
		       void (*destroy)(struct client_handle *handle));
void client_handle_remove(struct client_handle *handle);

/* ---- buffer.c ---- */

/* Maps memory that the daemon has passed, after checking that it has the size. */
int map_shared_memory(int fd, size_t size, void **ret, struct error *err);

/* Gives the buffer's address on a GPU. A host buffer is registered for that, until it is released. */
int buffer_reach_from(struct moe_buffer *buffer, struct client_gpu *gpu, uint64_t *ret_address, struct error *err);

/* ---- connect.c ---- */

/* Returns whether any daemon listens where this client once connected. It does not block. */
bool client_finds_daemon(const struct moe_client *client);

/* ---- reply.c ---- */

/* Hands a frame to the RPC that it answers. The caller holds the lock, and ends the connection after an error. */
int reply_deliver(struct moe_client *client, const struct frame *frame, struct error *err);

/* Copies the daemon's error to *err, and returns its code. */
int reply_error(const Moe__Error *error, struct error *err);

/* Accepts NULL and -1. */
void reply_free(Moe__Reply *reply, int fd);

/* ---- pump.c: the caller holds the lock for each pump_ function but pump_close() ---- */

uint64_t deadline_after(int32_t timeout_ms);

/* Gives the command its id and sends what the socket will take. */
int pump_send(struct moe_client *client, Moe__Command *command, int fd, struct error *err);

/* Waits until something may have changed. Returns 0, -ETIMEDOUT or -EINTR. */
int pump_wait(struct moe_client *client, uint64_t deadline);

/* Waits until all that was sent has left, or for the client's timeout. */
void pump_drain(struct moe_client *client);

/* Delivers the replies that have come and sends what is queued, without waiting. */
void pump_catch_up(struct moe_client *client);

void pump_close(struct moe_client *client);

/* ---- rpc.c ---- */

#define RPC_INIT ((struct rpc){ .fd = -1 })
#define UNTIL_FINAL_REPLY UINT64_MAX

/* Returns -EBUSY if the RPC is in flight. */
int rpc_start(struct moe_client *client, struct rpc *rpc, Moe__Command *command, int fd, struct error *err);

/* Asks the daemon to end the RPC, if it is in flight. */
int rpc_cancel(struct moe_client *client, struct rpc *rpc, struct error *err);

/* Returns 0 once the RPC has made that much progress, or the final reply is of the expected kind. A signal ends the
 * wait with -EINTR. */
int rpc_wait(struct moe_client *client, struct rpc *rpc, Moe__Reply__BodyCase expected, uint64_t progress,
	     int32_t timeout_ms, struct error *err);

/* Waits for the final reply, through signals, for the client's timeout. */
int rpc_finish(struct moe_client *client, struct rpc *rpc, Moe__Reply__BodyCase expected, struct error *err);

/* Waits for the final reply, through signals, for as long as it takes. */
int rpc_finish_slowly(struct moe_client *client, struct rpc *rpc, Moe__Reply__BodyCase expected, struct error *err);

/* Frees the replies and their descriptor. If the final one is still to come, it will be ignored. */
void rpc_clear(struct moe_client *client, struct rpc *rpc);

/* Starts an RPC and finishes it. Clear it after a success. */
int rpc_call(struct moe_client *client, Moe__Command *command, int fd, Moe__Reply__BodyCase expected, struct rpc *ret,
	     struct error *err);

/* As rpc_call(), for a reply with a descriptor. The daemon sends none while earlier replies are unread, so this tries
 * again for `patience_ms`, and at least once, before it gives -EAGAIN. */
int rpc_call_for_fd(struct moe_client *client, Moe__Command *command, Moe__Reply__BodyCase expected,
		    int32_t patience_ms, struct rpc *ret, struct error *err);

/* Clears an RPC that has succeeded, and returns its descriptor. */
int rpc_take_fd(struct moe_client *client, struct rpc *rpc, struct error *err);

/* Sends a command whose reply does not matter, and does not wait. */
void rpc_notify(struct moe_client *client, Moe__Command *command);

/* ---- topic.c ---- */

int copy_json(const Moe__Document *document, char **ret, struct error *err);

/* ---- resource.c ---- */

/* Opens the daemon's GPU, if the daemon offers the feature. */
int client_need_gpu(struct moe_client *client, Moe__Feature feature, struct error *err);

#define GPU_UUID(client) ((ProtobufCBinaryData){ GPU_UUID_SIZE, (client)->gpu_uuid })
#define REMOTE_RESOURCE_INIT(client_) ((struct remote_resource){ .handle.client = (client_), .release = RPC_INIT })

/* Sends the command that adds the resource, and notes its id. Call rpc_clear() on *ret after a success. */
int remote_resource_add(struct remote_resource *resource, Moe__Command *command, int fd, struct rpc *ret,
			struct error *err);

/* Returns -ETIMEDOUT if, and only if, the daemon may still use the resource. Then it may be called again. */
int remote_resource_release(struct remote_resource *resource, struct error *err);
