/* The seam between the daemon and a device. A back end knows no sockets and no file formats.
 *
 * A batch runs in stages: prepare (copy the rows in), route, routed experts, shared expert, finish (sum each row's
 * slots in order in F32, and round once into y). A row's output bits depend on that row, its adapter and the layer
 * alone.
 */
#pragma once

#include <stddef.h>

#include "kernels/tactic.h"

#define BATCH_MAX_SEGMENTS 256
#define IPC_HANDLE_SIZE 64
#define DEVICE_UUID_SIZE 16

/* The values are those of the protocol and of enum moe_op. */
enum op {
	OP_EXPERTS = 1, /* x, ids and perhaps weights -> y: the routed experts only */
	OP_LAYER,	/* x -> y, and perhaps ids and weights */
	OP_ROUTE,	/* x -> ids and perhaps weights */
};

/* Rows in a client's memory. The caller has checked the bounds; alignment is only that of one element. The client can
 * rewrite the memory at any moment, so whatever steers addressing is read exactly once. */
struct view {
	enum dtype dtype; /* DTYPE_NONE if the tensor is absent */
	uint64_t address; /* of the first row, within a struct memory of this back end */
	uint64_t stride;  /* between rows, in bytes */
	float scale;	  /* F8_E4M3, which only x and y may be: a value is its code times this. y saturates */
	bool on_host;	  /* only for a relay, to which such memory is named by its `host` address */
};

/* In used_ids, each slot of a row whose token id is outside the layer's vocabulary. */
#define EXPERT_BAD_TOKEN (-2)

/* Sums over the rows whose logits have a finite logsumexp and scores that add up to more than 0. */
struct router_health {
	uint32_t rows;
	const uint32_t *scored; /* which rows those are, as bits; see health_is_of_row() */
	double squared_logsumexp;
	const float *probability; /* [experts]: each row's scores, normalised to add up to 1; a sparse mixer's are its
				   * softmax. Undefined if `rows` is 0 */
};

static inline bool health_is_of_row(const struct router_health *health, uint32_t row)
{
	return health->rows && health->scored[row / 32] >> row % 32 & 1;
}

struct backend_adapter;

/* Consecutive rows of one request. */
struct segment {
	enum op op;
	bool want_logits;
	uint32_t rows;			/* at least 1 */
	uint32_t top_k;			/* slots per row: the caller's choice for OP_EXPERTS, otherwise the router's */
	struct view x, y, ids, weights; /* y may be x */
	struct view token_ids;		/* [rows][1]: if and only if the router runs and the layer is hash-routed */
	struct view given_logits;	/* [rows][experts], for `health` alone; only with OP_EXPERTS, and optional */
	const struct backend_adapter *const *adapters; /* [rows], each of this layer or NULL; or NULL for none */

	/* Set by run(), to host memory that is valid until the next run(). */
	const int32_t *used_ids; /* [rows][top_k]. A caller's ids are saturated to 32 bits but otherwise as given; the
				  * slot of one outside the layer added nothing, whatever its weight */
	const float *logits;	 /* [rows][experts], if wanted and the router ran; otherwise NULL */
	struct router_health health; /* of the router's logits or the given ones */
};

static inline void segment_take_results(struct segment *segment, const struct segment *copy)
{
	segment->used_ids = copy->used_ids;
	segment->logits = copy->logits;
	segment->health = copy->health;
}

enum {
	TENSOR_X,
	TENSOR_Y,
	TENSOR_IDS,
	TENSOR_WEIGHTS,
	TENSOR_TOKEN_IDS,
	TENSOR_LOGITS,
	N_TENSORS
};

static inline struct view *segment_view(struct segment *segment, int tensor)
{
	return (struct view *[N_TENSORS]){ &segment->x,	      &segment->y,	   &segment->ids,
					   &segment->weights, &segment->token_ids, &segment->given_logits }[tensor];
}

/* Of a layer. */
struct widths {
	uint32_t hidden, expert_hidden, experts;
};

static inline uint32_t segment_columns(const struct segment *segment, int tensor, struct widths widths)
{
	switch (tensor) {
	case TENSOR_X:
	case TENSOR_Y:
		return segment->op == OP_EXPERTS ? widths.expert_hidden : widths.hidden;
	case TENSOR_TOKEN_IDS:
		return 1;
	case TENSOR_LOGITS:
		return widths.experts;
	default:
		return segment->top_k;
	}
}

/* A client's buffer, as this back end addresses it. */
struct memory {
	uint64_t address;
	uint64_t size;
	enum memory_kind {
		MEMORY_HOST,
		MEMORY_CUDA_IPC,
		MEMORY_CUDA_VMM,
		MEMORY_CUDA_OWN,
	} kind;
	void *host;	 /* of MEMORY_HOST: where this process has it */
	uint64_t origin; /* the back end's own: what release() needs */
};

/* Between a client's buffer and rows that lie packed in the host's. */
struct row_copy {
	uint64_t address, stride; /* in the buffer */
	char *host;
	uint64_t row_bytes;
	uint32_t rows;
};

enum direction {
	FROM_CLIENT,
	TO_CLIENT,
};

/* Between some of a batch's rows and a dense list of them. */
struct row_move {
	struct view spread; /* F32 */
	struct view packed; /* F32 too, if it is added */
	uint64_t numbers;   /* the address of uint32_t[rows]: which row of `spread` each is */
	uint32_t rows, columns;
	bool add; /* `packed` to `spread`, in which case no number repeats. Otherwise `packed` is written */
};

/* A trunk's batch once it is routed. Its rows and slots are those of the segments, end to end. */
struct routed_batch {
	const struct segment *const *segments; /* with their used_ids */
	size_t n_segments;
	const float *weights; /* in host memory; one slot's is weight_step after that of the one before */
	size_t weight_step;
	struct view inputs, sums; /* F32, for the routed experts and of them. The sums are zero */
};

/* Does the routed experts' work for trunks, within run(). */
struct exchange {
	int (*run)(struct exchange *exchange, const struct routed_batch *batch, struct error *err);
};

struct backend_options {
	uint32_t max_rows;  /* in one batch */
	uint32_t threads;   /* CPU: 0 selects one per usable core */
	const char *isa;    /* CPU: a kernel family by name; NULL selects the best that this machine runs */
	uint32_t nodes;	    /* CPU: over how many NUMA nodes to spread weights; 0 selects those that it may run on */
	uint32_t ordinal;   /* CUDA: which GPU */
	const char *tactic; /* CUDA: as for tactics_named(); NULL stands for mma-sync */
	struct exchange *exchange; /* for a back end that is to load trunks */
};

/* Back ends extend these. */
struct backend {
	const struct backend_ops *ops;
	char device[16];		/* "cpu" or "cuda:N" */
	char description[128];		/* for people: the processor and the kernel family */
	uint8_t uuid[DEVICE_UUID_SIZE]; /* of a GPU; otherwise zero */
	uint32_t ordinal;		/* likewise */
	bool is_relay;
	uint32_t knee;	  /* about as many rows for one expert as take as long to compute as its weights do to read */
	bool time_sliced; /* clients most likely use it too, and it runs one process at a time */
	unsigned tactics; /* a bit for each that use_tactics() takes; 0 if there is no choice */
	uint64_t driver;  /* where there is one, a hash that tells drivers apart */
	uint64_t scratch_bytes; /* reserved on the device. It grows in load(), so do not read it meanwhile */

	/* Unless this is 0, give share_host() a large buffer in pieces of this size, so that no call takes long. Pieces
	 * that are adjacent get adjacent addresses, and each is released by itself. */
	uint64_t host_piece_bytes;

	/* Of a sharded one. */
	const struct rank_stats *ranks;
	uint32_t n_ranks, n_groups;
};

/* In bytes of the device's memory. All layers share one scratch, as large as the largest of them needs. */
struct backend_need {
	uint64_t weights, scratch;
	uint64_t kind; /* layers of one kind run the same kernels on the same sizes, so one trial speaks for all */
};

struct backend_layer {
	uint64_t bytes;	     /* resident weights */
	uint32_t max_slots;  /* the most that a batch's rows * top_k may add up to; see batch_max_slots() */
	bool integer_inputs; /* the routed experts make use of allow_integer_inputs */
};

struct backend_adapter {
	uint64_t bytes; /* resident weights */
};

struct backend_event;

/* -ENOTRECOVERABLE from any function means that the device is lost to this process. */
struct backend_ops {
	void (*close)(struct backend *backend);

	/* These seven may be called from any thread, during run() too, but only one at a time. */
	int (*free_memory)(struct backend *backend, uint64_t *ret, struct error *err);
	/* Checks a layer and says what load() would take. Reads no matrix, and keeps nothing. */
	int (*measure)(struct backend *backend, const struct layer_desc *desc, struct backend_need *ret,
		       struct error *err);
	/* Packs the weights and grows the scratch memory to fit the layer. Keeps no pointer into *desc. */
	int (*load)(struct backend *backend, const struct layer_desc *desc, struct backend_layer **ret,
		    struct error *err);
	void (*unload)(struct backend *backend, struct backend_layer *layer);
	/* A layer starts with TACTIC_MMA_SYNC, or the only tactic that the options allow. A failure changes nothing. */
	int (*use_tactics)(struct backend *backend, struct backend_layer *layer, const struct tactic_choice *choice,
			   struct error *err);
	/* As load(), for an adapter's part in a loaded layer. Unload it before the layer. */
	int (*load_adapter)(struct backend *backend, const struct backend_layer *layer, const struct adapter_desc *desc,
			    struct backend_adapter **ret, struct error *err);
	void (*unload_adapter)(struct backend *backend, struct backend_adapter *adapter);

	/* Runs 1 to BATCH_MAX_SEGMENTS segments, within max_rows and max_slots, as one batch; from any thread, but one
	 * at a time. Allocates nothing, and returns once other processes can see the outputs. */
	int (*run)(struct backend *backend, const struct backend_layer *layer, struct segment *segments,
		   size_t n_segments, struct error *err);

	/* In order, for an exchange. Returns when they are done. */
	int (*move_rows)(struct backend *backend, const struct row_move *moves, size_t n, struct error *err);

	/* The rest may be called from any thread at any time, during run() too. All but event_ready() may block. */
	int (*share_host)(struct backend *backend, void *data, uint64_t size, struct memory *ret, struct error *err);
	void (*release)(struct backend *backend, const struct memory *memory);

	/* NULL in a back end without a GPU. */
	/* Opens `size` bytes at `offset` in the allocation that the handle names. */
	int (*import_ipc)(struct backend *backend, const uint8_t handle[IPC_HANDLE_SIZE], uint64_t offset,
			  uint64_t size, struct memory *ret, struct error *err);
	/* For the daemon's own use. */
	int (*allocate)(struct backend *backend, uint64_t size, struct memory *ret, struct error *err);
	/* Makes at least `size` zeroed bytes. The caller owns *ret_fd, by which another process can map them. */
	int (*create_vmm)(struct backend *backend, uint64_t size, struct memory *ret, int *ret_fd, struct error *err);
	int (*event_open)(struct backend *backend, const uint8_t handle[IPC_HANDLE_SIZE], struct backend_event **ret,
			  struct error *err);
	/* Returns 1 if the event's latest record has completed, 0 if it has not. */
	int (*event_ready)(struct backend *backend, struct backend_event *event, struct error *err);
	void (*event_close)(struct backend *backend, struct backend_event *event);
	/* In place of a run(), and like one returns when it is done. */
	int (*copy_rows)(struct backend *backend, enum direction direction, const struct row_copy *copies, size_t n,
			 struct error *err);
};

/* Scratch memory grows with this, never with rows * experts. A caller who chooses a larger K than the router's gets
 * fewer rows per batch, but always at least one. */
static inline uint64_t batch_max_slots(uint32_t max_rows, uint32_t top_k)
{
	uint64_t slots = (uint64_t)max_rows * top_k;

	return slots > LAYER_MAX_TOP_K ? slots : LAYER_MAX_TOP_K;
}

int cpu_backend_open(const struct backend_options *options, struct backend **ret, struct error *err);

/* Returns -ENODEV if there is no driver or no such GPU, or if moed was built without CUDA. */
int cuda_backend_open(const struct backend_options *options, struct backend **ret, struct error *err);

/* Returns the number of GPUs, or -ENODEV if there is none that this process can use. */
int cuda_count_gpus(struct error *err);

/* Lets `inner` serve clients whose buffers were opened by `home`, a GPU that outlives it. A relay opens no buffers
 * itself. It takes over `inner`, even if this fails. */
int relay_open(struct backend *home, struct backend *inner, uint32_t max_rows, struct backend **ret, struct error *err);
