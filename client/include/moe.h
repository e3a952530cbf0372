/* libmoe: run Mixture-of-Experts layers in the moed daemon.
 *
 * Connect, open a model, make a buffer, then run calls on tensors within it. Tensors stay in shared memory; only small
 * messages cross the socket.
 *
 * Errors.   A function that can fail returns 0 or a negative errno. It then explains itself in *err, which may be NULL,
 *           and leaves *ret alone. moe_error_reason() tells apart the uses of one errno. Once the daemon is gone,
 *           every call fails with -ECONNRESET, except that direct calls outlive a daemon that was killed.
 * Threads.  Several threads may use one client at once. Each request is used by one thread at a time, and nothing is in
 *           use while it is being released. The library raises no signal and prints nothing. It starts threads
 *           only for direct calls, which the daemon's operator has to allow, and one for each open mailbox.
 * Fork.     A client does not survive fork(): in the child, calls fail with -ECHILD and releases only free.
 * Growth.   A struct that you fill in starts with its size; zero the rest. A field that this library is too old to know
 *           is refused with -ENOTSUP unless it is zero. Structs that the library hands out may grow at the end.
 * CUDA.     The driver is loaded when a CUDA buffer, an event or a mailbox is first made. Those live in a GPU's
 *           primary context, which is the one that the CUDA runtime and PyTorch use.
 */
#ifndef MOE_H
#define MOE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The version of this header. The header of 0.1.0 has none of these, so test with #ifdef first. */
#define MOE_VERSION_MAJOR 0
#define MOE_VERSION_MINOR 2
#define MOE_VERSION_PATCH 0
#define MOE_VERSION "0.2.0"
#define MOE_VERSION_AT_LEAST(major, minor, patch)                                                                      \
	(MOE_VERSION_MAJOR * 1000000 + MOE_VERSION_MINOR * 1000 + MOE_VERSION_PATCH >=                                 \
	 (major)*1000000 + (minor)*1000 + (patch))

#define MOE_DEFAULT_SOCKET "/run/moed/moed.sock"
#define MOE_DEFAULT_ADMIN_SOCKET "/run/moed-admin/moed.sock"

/* A wait's timeout is in milliseconds, as in poll(). */
#define MOE_FOREVER (-1)
#define MOE_NO_WAIT 0

/* An expert id that adds nothing. */
#define MOE_EXPERT_NONE (-1)

struct moe_client;
struct moe_subscription;
struct moe_model;
struct moe_adapter;
struct moe_buffer;
struct moe_event;
struct moe_request;
struct moe_mailbox;

struct moe_error {
	int code; /* the negative errno that was returned */
	char message[508];
};

/* Tells apart the uses of one errno. Later releases may add more. */
enum moe_reason {
	MOE_REASON_NONE = 0,		  /* the code says it all, or the daemon lacks MOE_FEATURE_REASONS */
	MOE_REASON_NO_DAEMON = 1,	  /* -ENOENT, -ECONNREFUSED: nothing listens on the socket */
	MOE_REASON_NO_MODEL = 2,	  /* -ENOENT: the name selects no model */
	MOE_REASON_NO_LAYER = 3,	  /* -ENOENT: the model has no such layer in this daemon */
	MOE_REASON_NO_ADAPTER = 4,	  /* -ENOENT: the model has no adapter of that name */
	MOE_REASON_NO_RESOURCE = 5,	  /* -ENOENT: the buffer or event has been released */
	MOE_REASON_STALE_MODEL = 6,	  /* -ESTALE: open the model again, and its adapters */
	MOE_REASON_STALE_ADAPTER = 7,	  /* -ESTALE: open the adapter again; the model's handle is good */
	MOE_REASON_DEADLINE = 8,	  /* -ETIME: the call's deadline passed */
	MOE_REASON_LATE_INPUT = 9,	  /* -ETIME: the `ready` event did not fire in time */
	MOE_REASON_BAD_ID = 10,		  /* -ERANGE: an expert or token id is outside the layer */
	MOE_REASON_CONNECTION_LIMIT = 11, /* -EAGAIN, -ENOSPC: this connection holds too much */
	MOE_REASON_DAEMON_LIMIT = 12,	  /* -EAGAIN, -ENOSPC: all clients together do */
	MOE_REASON_NO_PATH = 13,	  /* -ENOENT, -EACCES: the daemon cannot find or open what it is to load */
};

/* Gives the reason of an error that this library filled in, or of a copy of that whole struct. Since 0.2. */
enum moe_reason moe_error_reason(const struct moe_error *err);

/* The version of the library that is loaded, in the form of MOE_VERSION. */
const char *moe_version(void);

/* ---- Connections ---- */

struct moe_connect_options {
	uint32_t size;
	int32_t timeout_ms; /* for connecting, and for each later exchange other than a request; 0 selects 30 s */
	const char *name;   /* what the daemon's logs call this client; the program's name by default */
};

/* Blocks until the daemon answers. A NULL path selects $MOED_SOCKET, or else MOE_DEFAULT_SOCKET; options may be NULL.
 * Returns -ENOENT or -ECONNREFUSED if no daemon is there, -ETIMEDOUT if it is still loading, -EAGAIN if it has its
 * limit of clients, and -EPROTO if no protocol version is shared. */
int moe_connect(const char *path, const struct moe_connect_options *options, struct moe_client **ret,
		struct moe_error *err);

/* Frees the client and every handle made from it. It waits only to release CUDA IPC buffers and events. Requests in
 * flight may still write to a memfd that you wrapped. */
void moe_disconnect(struct moe_client *client);

enum moe_feature {
	MOE_FEATURE_CUDA_IPC = 1 << 0, /* MOE_BUFFER_CUDA_IPC, moe_buffer_wrap_cuda() and events */
	MOE_FEATURE_CUDA_VMM = 1 << 1, /* MOE_BUFFER_CUDA_VMM */
	MOE_FEATURE_REASONS = 1 << 2,  /* its errors have a reason */
	MOE_FEATURE_IDENTITY = 1 << 3, /* it gives identities, and handles outlive a load of the same weights */

	MOE_FEATURE_EXPERTS_INFO = 1 << 4,  /* moe_model_layer_experts() */
	MOE_FEATURE_DIRECT_CPU = 1 << 5,    /* it lets clients run its layers on the CPU themselves */
	MOE_FEATURE_MAILBOX = 1 << 6,	    /* moe_mailbox_open() */
	MOE_FEATURE_UPLOADS = 1 << 7,	    /* moe_adapter_upload() */
	MOE_FEATURE_EXPERT_COUNTS = 1 << 8, /* moe_model_expert_counts() */
	MOE_FEATURE_DIRECT_GPU = 1 << 9,    /* it lets a mailbox run its layers on the GPU itself */
};

/* These give the daemon's version, valid until the client is freed, and the mask of the features that both it and this
 * library know and that it offers. Ask for a feature rather than compare versions. Neither blocks. Since 0.2. */
const char *moe_daemon_version(const struct moe_client *client);
uint64_t moe_daemon_features(const struct moe_client *client);

/* For event loops: returns a descriptor that is readable when a reply has come since the last moe_dispatch(), even if
 * another call took it in. Then call moe_dispatch(), and look at your requests with moe_request_done(). Never read or
 * close it. */
int moe_fd(struct moe_client *client, struct moe_error *err);

/* Takes in whatever the daemon has sent, without blocking. */
int moe_dispatch(struct moe_client *client, struct moe_error *err);

enum moe_topic {
	MOE_TOPIC_STATS = 1,   /* utilization and expert load, as `moectl stats --json` prints them */
	MOE_TOPIC_MODELS = 2,  /* as `moectl models --json` prints them */
	MOE_TOPIC_CLIENTS = 3, /* as `moectl clients --json` prints them; only this one, unless on the admin socket */
};

/* Fetches a JSON document. Release *ret with free(). */
int moe_query(struct moe_client *client, enum moe_topic topic, char **ret, struct moe_error *err);

/* Has the daemon send a topic at once, and then every interval_ms, which is at least 10. A daemon for which samples
 * are costly sends fewer. */
int moe_subscribe(struct moe_client *client, enum moe_topic topic, uint32_t interval_ms, struct moe_subscription **ret,
		  struct moe_error *err);
void moe_unsubscribe(struct moe_subscription *subscription);

/* Gives the newest sample that it has not given yet, or waits for one as moe_wait() does. Older ones are lost. Release
 * *ret with free(). */
int moe_subscription_next(struct moe_subscription *subscription, int32_t timeout_ms, char **ret, struct moe_error *err);

/* ---- Models ---- */

enum moe_dtype {
	MOE_F32 = 1,
	MOE_BF16 = 2,
	MOE_F16 = 3,
	MOE_I32 = 4,
	MOE_I64 = 5,
	MOE_F8_E4M3 = 6,
};

struct moe_layer_info {
	uint32_t number; /* the model's own; dense layers leave gaps */
	uint32_t hidden;
	uint32_t width; /* of a routed expert */
	uint32_t experts;
	uint32_t top_k;
	uint32_t shared_width; /* 0 without a shared expert */
	uint32_t max_top_k;    /* the most that a caller may choose */
	uint32_t chunk_rows;   /* the most in a batch. Long requests run, and are reported, in parts */
	uint64_t weight_bytes;
	uint64_t fingerprint;	/* equal for the same checkpoint tensors; see docs/models.md */
	const char *device;	/* "cpu" or "cuda:N", as the daemon numbers GPUs */
	const char *format;	/* of the routed experts in the checkpoint, such as "BF16" */
	const char *gpu_uuid;	/* of the GPU whose buffers it takes, as nvidia-smi spells it; or NULL */
	uint32_t expert_hidden; /* columns of x and y in MOE_OP_EXPERTS: `hidden`, unless the experts have a latent
				   space */
	uint32_t vocabulary;	/* of a hash-routed layer, which needs token_ids; otherwise 0 */
};

struct moe_model_info {
	const char *name;
	const char *family;
	uint32_t n_layers;
	const uint32_t *layer_numbers; /* ascending */
};

/* The handle names one set of weights: if the daemon replaces them with others, calls on it fail with -ESTALE. It stays
 * good if they are replaced by layers of the same identities, on the same devices and with the same --activations. A
 * NULL name selects the daemon's only model. Returns -ENOENT, listing the models, if the name selects none. */
int moe_model_open(struct moe_client *client, const char *name, struct moe_model **ret, struct moe_error *err);
void moe_model_close(struct moe_model *model);

/* Both are valid until the model is closed. A number that is not a served layer gives NULL. */
const struct moe_model_info *moe_model_describe(const struct moe_model *model);
const struct moe_layer_info *moe_model_layer(const struct moe_model *model, uint32_t number);

/* Unlike the fingerprint, a layer's identity covers every tensor of every expert, and the rules of its arithmetic; see
 * docs/models.md. Compare it with what `moectl inspect` gives for your checkpoint, and again after reconnecting.
 * Returns 0 for a number that is not a served layer, or if the daemon lacks MOE_FEATURE_IDENTITY. Since 0.2. */
uint64_t moe_model_layer_identity(const struct moe_model *model, uint32_t number);

/* In these formulas, g is the output of an expert's gate matrix and u that of its up matrix. Later releases may add
 * more. */
enum moe_activation {
	MOE_ACTIVATION_SWIGLU = 1,	/* g * sigmoid(alpha * g) * (u + beta), after g = min(g, limit), |u| <= limit */
	MOE_ACTIVATION_SWIGLU_STEP = 2, /* min(silu(g), limit) * u, after |u| <= limit */
	MOE_ACTIVATION_GEGLU = 3,	/* gelu(g) * u */
	MOE_ACTIVATION_GEGLU_TANH = 4,	/* the same, with the approximation by tanh */

	/* These have no gate, and are functions of u. */
	MOE_ACTIVATION_GELU = 5,
	MOE_ACTIVATION_GELU_TANH = 6,
	MOE_ACTIVATION_SILU = 7,
	MOE_ACTIVATION_RELU = 8,
	MOE_ACTIVATION_RELU_SQUARED = 9,
	MOE_ACTIVATION_IDENTITY = 10,

	/* soft(g, alpha) * sigmoid(g) * soft(u, limit), where soft(x, c) is c * tanh(x / c), and x if c is infinite */
	MOE_ACTIVATION_SITU = 11,
};

/* What MOE_OP_EXPERTS computes in a layer, for a client that must check it against its own idea of the model. */
struct moe_experts_info {
	uint64_t digest;	   /* of the experts' tensors in a GGUF file, or else 0; see docs/llama-cpp.md */
	uint32_t activation;	   /* enum moe_activation */
	float alpha, beta, limit;  /* 1, 0 and infinity where the activation does not use them */
	uint32_t weighs_inputs;	   /* 1 if a slot's weight multiplies its expert's input; 0 if its output */
	uint32_t identity_experts; /* the last so many of the layer's experts return their input */
};

/* Valid until the model is closed. Returns NULL for a number that is not a served layer, or if the daemon lacks
 * MOE_FEATURE_EXPERTS_INFO. Since 0.2. */
const struct moe_experts_info *moe_model_layer_experts(const struct moe_model *model, uint32_t number);

enum moe_counts_flags {
	MOE_COUNTS_RESET = 1 << 0, /* start again from zero, so that each row is in exactly one reading */
};

/* Gives how often this connection's rows have gone to each expert, however the calls were made. `counts` is
 * [n_layers][experts], in the order of layer_numbers, and `n` is its length. Since 0.2. */
int moe_model_expert_counts(struct moe_model *model, uint32_t flags, uint64_t *counts, size_t n, struct moe_error *err);

/* ---- Adapters ---- */

struct moe_adapter_info {
	const char *name;
	uint32_t rank; /* the largest */
	uint64_t weight_bytes;
	uint64_t fingerprint;
};

/* Opens one of the LoRA adapters that the daemon holds for a model. As with a model, the handle names one set of
 * weights. Returns -ENOENT, listing the adapters, if there is none of that name. */
int moe_adapter_open(struct moe_model *model, const char *name, struct moe_adapter **ret, struct moe_error *err);
void moe_adapter_close(struct moe_adapter *adapter);

/* Valid until the adapter is closed. moe_adapter_replace() changes it. */
const struct moe_adapter_info *moe_adapter_describe(const struct moe_adapter *adapter);

/* As moe_model_layer_identity(), for all of an adapter's updates to MoE layers. Since 0.2. */
uint64_t moe_adapter_identity(const struct moe_adapter *adapter);

/* The contents of a PEFT folder's two files. */
struct moe_adapter_files {
	uint32_t size;
	uint32_t flags;	    /* none yet */
	const void *config; /* adapter_config.json */
	size_t config_size;
	const void *weights; /* adapter_model.safetensors */
	size_t weights_size;
};

/* Sends the daemon an adapter that only this connection can use. It lasts until it is closed, the connection ends, or
 * the model is loaded again; calls then fail with -ESTALE. `name` is for messages, and may be NULL. The bytes are
 * copied. This waits as long as it takes, through any signal, and so for any load that the operator has begun.
 *
 * Returns -ENOSPC if the quota has no room, and -ENOTSUP if the daemon lacks MOE_FEATURE_UPLOADS. Since 0.2. */
int moe_adapter_upload(struct moe_model *model, const char *name, const struct moe_adapter_files *files,
		       struct moe_adapter **ret, struct moe_error *err);

/* Gives an uploaded adapter other weights, in all layers at once. Calls that were submitted before this use the old
 * ones, and calls that are submitted after it returns, prepared or not, use the new ones. The quota needs room for both
 * meanwhile. A failure changes nothing. Since 0.2. */
int moe_adapter_replace(struct moe_adapter *adapter, const struct moe_adapter_files *files, struct moe_error *err);

/* ---- Changing what is served ----
 * Only a client of the admin socket may; others get -EPERM. A change happens whole or not at all, and the daemon serves
 * on meanwhile. Requests in flight finish on the old weights, and handles to weights that are gone fail with
 * -ESTALE.
 *
 * These wait as long as it takes, through any signal. Unless ret is NULL, *ret gets a JSON document of what changed, as
 * `moectl load --json` prints it; release it with free(). */

struct moe_source {
	uint32_t size;
	uint32_t flags;	     /* none yet */
	const char *model;   /* NULL selects the folder's own name or, for an adapter, the only model */
	const char *adapter; /* the name of an adapter of that model; NULL for the model itself */
	const char *folder;  /* or a hub id, as the daemon sees it; NULL for an unload */
};

/* Takes the place of any model or adapter of the same name. A model's adapters are read again for its successor.
 * Returns -ENOMEM, with the sizes, if it will not fit beside what is loaded. */
int moe_load(struct moe_client *client, const struct moe_source *source, char **ret, struct moe_error *err);

/* Returns once the memory is free, but for what clients have mapped for direct calls. A model takes its adapters with
 * it. */
int moe_unload(struct moe_client *client, const struct moe_source *source, char **ret, struct moe_error *err);

/* Has the daemon read its options again, as SIGHUP does. */
int moe_reload(struct moe_client *client, char **ret, struct moe_error *err);

/* Has the daemon try its GPU tactics on a model, or with NULL on all of them, and use the best. *ret is what
 * `moectl tune --json` prints. Returns -ENOTSUP if it has no choice of tactics. */
int moe_tune(struct moe_client *client, const char *model, char **ret, struct moe_error *err);

/* ---- Buffers ----
 * Making one is slow next to a request: make a few and reuse them. The CUDA kinds need a daemon on a GPU that this
 * process can see, and otherwise fail with -ENOTSUP or -ENODEV. */

enum moe_buffer_kind {
	MOE_BUFFER_HOST = 1,	 /* shared host memory; works with every daemon */
	MOE_BUFFER_CUDA_IPC = 2, /* device memory that this process owns */
	MOE_BUFFER_CUDA_VMM = 3, /* device memory that the daemon makes; safe whichever side dies first */
};

/* Makes `size` zeroed bytes that both processes can reach. */
int moe_buffer_create(struct moe_client *client, enum moe_buffer_kind kind, size_t size, struct moe_buffer **ret,
		      struct moe_error *err);

/* Shares the whole of your memfd, which must be sealed with F_SEAL_SHRINK. You keep the descriptor. */
int moe_buffer_wrap_memfd(struct moe_client *client, int fd, struct moe_buffer **ret, struct moe_error *err);

/* Shares `size` bytes at any address within your cudaMalloc() memory, which you must not free before releasing the
 * buffer. Returns -ENOTSUP for memory that CUDA cannot export (pools, managed memory, PyTorch's expandable segments):
 * copy that into a MOE_BUFFER_CUDA_VMM buffer. */
int moe_buffer_wrap_cuda(struct moe_client *client, void *device_pointer, size_t size, struct moe_buffer **ret,
			 struct moe_error *err);

/* Blocks until the requests in flight on the buffer have ended and the daemon has let go of it. After
 * -ETIMEDOUT the daemon may still use the memory, and the handle is good only for trying again. Any other result frees
 * the handle. */
int moe_buffer_release(struct moe_buffer *buffer, struct moe_error *err);

/* A host pointer for MOE_BUFFER_HOST, and otherwise a device pointer. */
void *moe_buffer_data(const struct moe_buffer *buffer);
size_t moe_buffer_size(const struct moe_buffer *buffer);

/* Copy between host memory and a buffer of any kind, and return when the copy is complete. */
int moe_buffer_write(struct moe_buffer *buffer, size_t offset, const void *data, size_t size, struct moe_error *err);
int moe_buffer_read(struct moe_buffer *buffer, size_t offset, void *data, size_t size, struct moe_error *err);

/* ---- Events ----
 * An event lets you submit a request while a CUDA stream is still producing its input. Use one per request in flight.
 */

int moe_event_create(struct moe_client *client, struct moe_event **ret, struct moe_error *err);

/* Marks the present end of `stream`, a CUstream or cudaStream_t. Record, then submit. A stream that is capturing a
 * graph is refused with -ENOTSUP, because a replay would not reach the daemon. A graph needs a mailbox. */
int moe_event_record(struct moe_event *event, void *stream, struct moe_error *err);

/* As moe_buffer_release(). */
int moe_event_release(struct moe_event *event, struct moe_error *err);

/* ---- Requests ---- */

enum moe_op {
	MOE_OP_EXPERTS = 1, /* x, ids and optionally weights (default 1) -> y: the weighted sum of the routed experts */
	MOE_OP_LAYER = 2,   /* x -> y, and optionally ids and weights: router, routed and shared experts */
	MOE_OP_ROUTE = 3,   /* x -> ids and optionally weights, best expert first */
};

/* A matrix with one row per token. */
struct moe_tensor {
	struct moe_buffer *buffer; /* NULL if the tensor is absent */
	uint64_t offset;	   /* in bytes; a multiple of the element size */
	uint64_t row_stride;	   /* in elements; 0 means dense rows, not a repeated row */
	uint32_t dtype;		   /* enum moe_dtype */
	float scale;		   /* of MOE_F8_E4M3 alone: a value is its code times this. An output saturates */
};

enum moe_call_flags {
	MOE_CALL_REPORT = 1 << 0, /* put a routing report in the result */
	MOE_CALL_ALPHA = 1 << 1,  /* use the call's load_balance_alpha in it, not the daemon's */

	/* Since 0.2. moe_submit() may run the call directly, and then returns when it is done. The call's model
	 * must outlive its use. moe_run() always allows this. */
	MOE_CALL_BLOCKING = 1 << 2,
};

/* When clients contend, a higher priority gets more of the device's time. A lower one still gets some, unless
 * it is behind the same client's higher ones. */
enum moe_priority {
	MOE_PRIORITY_LOW = -1,
	MOE_PRIORITY_NORMAL = 0,
	MOE_PRIORITY_HIGH = 1,
};

struct moe_adapter_range {
	struct moe_adapter *adapter; /* NULL for none */
	uint32_t first_row, rows;
};

struct moe_call {
	uint32_t size;
	uint32_t op; /* enum moe_op */
	struct moe_model *model;
	uint32_t layer;
	uint32_t rows;	/* may be 0 */
	uint32_t top_k; /* columns of ids and weights: 0 selects the layer's; only MOE_OP_EXPERTS may differ from it */
	uint32_t flags; /* enum moe_call_flags */
	struct moe_tensor x, y;	   /* [rows][hidden], F32, BF16, F16 or FP8. y may be x, but not overlap it otherwise */
	struct moe_tensor ids;	   /* [rows][top_k], I32 or I64 */
	struct moe_tensor weights; /* [rows][top_k], F32, BF16 or F16 */
	struct moe_event *ready;   /* the inputs are complete once this has fired; NULL if they are complete already */

	struct moe_tensor token_ids; /* [rows], I32 or I64: for a hash-routed layer's router. Others ignore it */
	struct moe_tensor logits;    /* [rows][experts]: a caller that routes may give these, for the report's losses */

	/* One adapter for every row, or else up to 512 ranges of rows, ascending and apart. */
	struct moe_adapter *adapter;
	const struct moe_adapter_range *adapter_ranges;
	uint32_t n_adapter_ranges;

	int32_t priority;	   /* enum moe_priority */
	uint64_t deadline_us;	   /* fail if some rows have not started this long after arriving; 0 for none */
	double load_balance_alpha; /* with MOE_CALL_ALPHA; at least 0 */
};

struct moe_routing_report {
	uint32_t n_experts;
	uint32_t most_loaded, least_loaded; /* the lowest id on a tie */
	const uint64_t *expert_counts;	    /* [n_experts] */
	double imbalance;		    /* standard deviation of the counts over their mean */
	const char *imbalance_level;	    /* "balanced", "moderate" or "severe" */
	double load_balance_loss, z_loss;   /* NaN if no row had logits */
	double chance_imbalance; /* what uniform routing of as many tokens would give: few always look skewed */
};

struct moe_result {
	uint64_t queue_ns;			 /* from arrival to the final reply, less compute_ns */
	uint64_t compute_ns;			 /* of the batches that the request ran in */
	uint32_t batches;			 /* how many those were */
	uint32_t batch_rows;			 /* the most rows in one of them */
	uint32_t batch_clients;			 /* the most clients in one of them, this one included */
	const struct moe_routing_report *report; /* NULL unless asked for */
};

/* Prepares a call, to be submitted any number of times. Copies *call and its ranges; its buffers and event must outlive
 * their use. */
int moe_request_create(struct moe_client *client, const struct moe_call *call, struct moe_request **ret,
		       struct moe_error *err);

/* Does not cancel a request in flight: that may write its outputs until its buffers are released. */
void moe_request_free(struct moe_request *request);

/* Sends the request and returns, waiting only if the socket is full. Any number may be in flight, up to the daemon's
 * limit, and they finish in any order. Leave a row's inputs and outputs alone until that row is done. Returns -EBUSY if
 * this one is in flight. */
int moe_submit(struct moe_request *request, struct moe_error *err);

/* Asks the daemon to drop the rows that have not started. The request is in flight until its final reply, which is
 * -ECANCELED unless it was about to end anyway. Does nothing to a request that is not in flight. */
int moe_cancel(struct moe_request *request, struct moe_error *err);

/* Waits for the final reply, and returns the request's result. The outputs of a failed request are
 * undefined. After -ETIMEDOUT or -EINTR (a signal handler ran) it is still in flight and may still write: wait again.
 *
 *   -EINVAL  a shape, dtype or stride is wrong   -ERANGE  a tensor leaves its buffer, or an id its layer
 *   -ENOENT  no such layer or buffer             -ESTALE  the model or adapter was replaced
 *   -EAGAIN  overload: try again later           -ETIME   the deadline passed, or the `ready` event came too late
 */
int moe_wait(struct moe_request *request, int32_t timeout_ms, struct moe_error *err);

/* As moe_wait(), but returns 0 as soon as the first `rows` rows are done. Rows finish in order. */
int moe_wait_rows(struct moe_request *request, uint32_t rows, int32_t timeout_ms, struct moe_error *err);

/* Neither reads the socket. The first is 0 while moe_wait() would block, and the second counts leading rows. */
int moe_request_done(const struct moe_request *request);
uint32_t moe_request_rows_done(const struct moe_request *request);

/* NULL unless the last submission has succeeded. Valid until the request is submitted again or freed. */
const struct moe_result *moe_request_result(struct moe_request *request);

/* Submits a call and waits for it, through any signal. */
int moe_run(struct moe_client *client, const struct moe_call *call, struct moe_error *err);

/* ---- Stream-ordered calls ----
 * A mailbox lets a CUDA stream make calls without the CPU, so a CUDA graph can capture and replay them. The experts may
 * be on any device. The calls merge with other clients' and give the same bits as moe_run().
 *
 * A mailbox carries one call at a time, so streams or graphs that run at the same time each need their own. One thread
 * at a time may use it. Open it, and prepare its calls, while no stream is capturing. Since 0.2. */

/* Opens a mailbox for the streams of the calling thread's current GPU. Returns -ENODEV if there is none, and -ENOTSUP
 * if the daemon lacks MOE_FEATURE_MAILBOX. */
int moe_mailbox_open(struct moe_client *client, struct moe_mailbox **ret, struct moe_error *err);

/* Releases every stream that waits for the mailbox, now or in a later replay. A call in flight may write its outputs
 * until its buffers are released. One page stays mapped for good, since a graph may still name it. If the
 * mailbox has direct calls, this waits for the GPU and unmaps their weights: destroy their graphs first. */
void moe_mailbox_close(struct moe_mailbox *mailbox);

/* Checks a call, and gives it an id that lasts as long as the mailbox. The call can have no event and no report, and no
 * input may lie between the first and the last byte of y. Its buffers must outlive their use, also by graphs. A host
 * buffer is registered with CUDA until it is released, unless you have registered it already. It may wait for the GPU.
 *
 * With MOE_FEATURE_DIRECT_GPU a call is direct if it can be: the stream then runs the daemon's kernels itself. */
int moe_prepare(struct moe_mailbox *mailbox, const struct moe_call *call, uint32_t *ret_id, struct moe_error *err);

/* Has `stream`, a CUstream or cudaStream_t, fill y with NaN and start the call once its earlier work is complete. Other
 * work may follow, and must leave the call's tensors alone until moe_join(). Returns -EBUSY if the call before has not
 * been joined. It never waits, and the stream may be capturing. */
int moe_enqueue(struct moe_mailbox *mailbox, uint32_t id, void *stream, struct moe_error *err);

/* Has the stream wait until the call that it enqueued has ended, however that ends. It never waits itself, and the
 * stream may be capturing. */
int moe_join(struct moe_mailbox *mailbox, void *stream, struct moe_error *err);

/* Addresses that the mailbox's GPU can reach. A tensor that is NULL stays where the prepared call has it. */
struct moe_arguments {
	uint32_t size;
	uint32_t rows; /* at most those of the prepared call; may be 0 */
	void *x, *y, *ids, *weights, *token_ids, *logits;
};

/* As moe_enqueue() and moe_join() together, for the call's first rows and on tensors in any memory. Those have dense
 * rows, and the dtypes that were prepared. The stream copies them through the call's buffers, unless the call is
 * direct. */
int moe_launch(struct moe_mailbox *mailbox, uint32_t id, const struct moe_arguments *arguments, void *stream,
	       struct moe_error *err);

/* Tells the daemon that calls are about to come. Without this before a replay, an idle daemon notices the first
 * 1 to 100 ms later, by how long the pause was. moe_enqueue() does it for you, and any thread may do it at any time. */
void moe_mailbox_wake(struct moe_mailbox *mailbox);

/* Returns the first error of the calls that have ended since the last check, as moe_wait() would. Call it once the
 * stream has finished a step, and before you rely on that step's output. It also passes the figures of direct calls
 * on to the daemon. It does not block, except once after the daemon has revoked their weights.
 *
 * After these errors the mailbox is dead. It takes no new call, and one in a replay fails without waiting:
 *
 *   -ECONNRESET, -ESHUTDOWN  the daemon has gone
 *   -ETIMEDOUT               a call made no progress for the connection's timeout, or for 30 s if that is MOE_FOREVER
 *   -EBUSY                   two streams were found using the mailbox at once
 */
int moe_mailbox_check(struct moe_mailbox *mailbox, struct moe_error *err);

/* ---- Direct calls ----
 * A daemon with --direct lends its weights, read-only. moe_run() then runs the daemon's kernels in this process
 * whenever that is faster, with the same results and errors. A call goes through the daemon if it has a priority, a
 * deadline, an event, a report or a CUDA buffer. Nothing here is needed for any of that. Since 0.2. */

enum moe_direct_policy {
	MOE_DIRECT_DEFAULT = 0, /* what $MOED_DIRECT says: auto, which is the default, always or never */
	MOE_DIRECT_AUTO = 1,
	MOE_DIRECT_ALWAYS = 2, /* whenever the call can, even if the daemon would be faster */
	MOE_DIRECT_NEVER = 3,
};

/* Lends your own threads, so that they and the library's do not compete for the cores. It must run `body` at once on
 * the calling thread and on up to threads - 1 others, with 512 KiB of stack each, and return when all are done. `flags`
 * is 0. GOMP_parallel(), which every OpenMP runtime has, is such a function, but not in a forked child. */
typedef void moe_parallel(void (*body)(void *argument), void *argument, unsigned threads, unsigned flags);

struct moe_direct_options {
	uint32_t size;
	uint32_t policy;	/* enum moe_direct_policy */
	uint32_t threads;	/* that run a call, with the caller's own; 0 selects one for each usable core */
	moe_parallel *parallel; /* with NULL the library starts threads of its own, which sleep between calls */
};

/* Is cheap if nothing changes, and succeeds whether or not the daemon allows direct calls. */
int moe_direct_configure(struct moe_client *client, const struct moe_direct_options *options, struct moe_error *err);

/* Returns 0 if this connection can make direct calls, and otherwise says why not. */
int moe_direct_check(struct moe_client *client, struct moe_error *err);

/* The same for a prepared call, which is direct on a GPU unless the policy was MOE_DIRECT_NEVER when it was prepared.
 */
int moe_direct_check_call(struct moe_mailbox *mailbox, uint32_t id, struct moe_error *err);

#ifdef __cplusplus
}
#endif

#endif
