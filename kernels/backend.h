/* The interface between the daemon and the kernels. It knows no sockets and no file formats.
 *
 *     device    has memory and events, and copies rows (device.h)
 *     backend   packs weights for one device's kernels
 *     image     is the packed weights of one layer or adapter, in memory that the caller supplies (image.h)
 *     context   runs one batch at a time, and owns the stream or the threads and the scratch memory for that
 *
 * -ENOTRECOVERABLE from any function means that the device is lost to this process. */
#pragma once

#include "kernels/batch.h"
#include "kernels/image.h"
#include "kernels/tactic.h"

/* Each back end extends the next four structs. */

struct backend_layer {
	struct memory image;
	uint64_t bytes; /* Size of the weights, summed over all ranks. */
	struct layer_sizes sizes;
	uint32_t max_rows, max_slots; /* The most rows and slots that one batch may have. */
	bool rounds_inputs; /* Whether the routed experts make use of allow_integer_inputs or allow_bf16_inputs. */
};

struct backend_adapter {
	struct memory image;
	uint64_t bytes;
};

struct backend {
	const struct backend_ops *ops;
	struct device *device;
	char description[128]; /* Names of the processor and the kernels, for people to read. */
	const char *kernels;   /* Name of the CPU's kernel family, by which another process can run its images. */
	/* Number of rows at which an expert takes about as long to compute as to read its weights. */
	uint32_t knee;
	bool shares_weights; /* Other processes can map its images, which are MEMORY_OWN_SHARED. GPUs only. */
	bool time_sliced;    /* Clients most likely use the device too, and it runs one process at a time. */
	/* A bit for each tactic that use_tactics() accepts; 0 if there is no choice. */
	unsigned tactics;
	uint64_t driver; /* Hash that identifies the GPU driver, if there is a choice of tactics. */

	/* The load of each MPI rank, and the numbers of ranks and of their groups; NULL and 0 unless the back end is
	 * sharded. */
	const struct rank_stats *ranks;
	uint32_t n_ranks, n_groups;
};

struct context {
	const struct context_ops *ops;
	uint64_t scratch_bytes; /* Device memory that the context holds; reserve() changes it. */
	uint32_t threads;	/* Number of the CPU threads that run its batches; 0 on a GPU. */

	/* A GPU's context has a twin that shares its scratch memory. One of them can queue all stages of a batch while
	 * the other's runs, and the GPU goes straight on to it. Only one at a time may be in enqueue(). The twin is
	 * reserved and closed with its context. */
	struct context *twin;
};

/* The memory that a layer would take if it were loaded, in bytes. */
struct backend_need {
	uint64_t image;
	uint64_t weights, scratch; /* A sharded back end gives the figures of the rank that needs most. */
	/* Hash that is equal for layers that run the same kernels on the same sizes, so one trial speaks for them
	 * all. */
	uint64_t kind;
};

/* Every entry is filled. They may be called from any thread and while batches run, but only one at a time. */
struct backend_ops {
	void (*close)(struct backend *backend);
	int (*open_context)(struct backend *backend, struct context **ret, struct error *err);
	/* Says how much memory is left for weights and scratch. */
	int (*free_memory)(struct backend *backend, uint64_t *ret, struct error *err);

	/* Checks a layer and says what it would take. It reads no matrix, and keeps nothing. */
	int (*measure)(struct backend *backend, const struct layer_desc *desc, struct backend_need *ret,
		       struct error *err);
	/* Packs the weights into `image`, which is untouched memory from the device. It keeps nothing of *desc. */
	int (*load)(struct backend *backend, const struct layer_desc *desc, const struct memory *image,
		    struct backend_layer **ret, struct error *err);
	/* The image remains the caller's. */
	void (*unload)(struct backend *backend, struct backend_layer *layer);
	/* A layer starts with TACTIC_MMA_SYNC, or the only tactic that the options allow. A failure changes nothing. */
	int (*use_tactics)(struct backend *backend, struct backend_layer *layer, const struct tactic_choice *choice,
			   struct error *err);

	/* These measure, load and unload an adapter's weights for one loaded layer. The description has passed
	 * adapter_check(). */
	uint64_t (*measure_adapter)(struct backend *backend, const struct backend_layer *layer,
				    const struct adapter_desc *desc);
	int (*load_adapter)(struct backend *backend, const struct backend_layer *layer, const struct adapter_desc *desc,
			    const struct memory *image, struct backend_adapter **ret, struct error *err);
	void (*unload_adapter)(struct backend *backend, struct backend_adapter *adapter);
};

/* Every entry is filled. One thread at a time uses a context, but another may call reserve() meanwhile. */
struct context_ops {
	void (*close)(struct context *context);
	/* Grows the scratch memory to fit the layer's largest batch. Nothing is allocated while a batch runs. */
	int (*reserve)(struct context *context, const struct backend_layer *layer, struct error *err);

	/* Queues the next stages of a batch that has passed batch_check(); STAGE_ROUTE begins a new one. The batch and
	 * its segments must last until the wait. After a failure nothing is left queued, and the batch is over. */
	int (*enqueue)(struct context *context, struct batch *batch, unsigned stages, struct error *err);
	/* Returns when what was queued is done, and other processes can see the outputs. */
	int (*wait)(struct context *context, struct error *err);

	/* Does the moves in order, between two stages of a batch, and returns when they are done. */
	int (*move_rows)(struct context *context, const struct row_move *moves, size_t n, struct error *err);
};

struct backend_options {
	uint32_t max_rows;  /* The most rows that one batch may have. */
	uint32_t threads;   /* CPU: number of threads; 0 selects one for each usable core. */
	const char *isa;    /* CPU: name of a kernel family; NULL selects the best that this machine runs. */
	uint32_t nodes;	    /* CPU: number of NUMA nodes to spread weights over; 0 selects all usable ones. */
	bool self_check;    /* CPU: whether to test the family first, and take the next best if it is wrong. */
	bool share_weights; /* Whether to put images in memory that other processes can map. */
	uint32_t ordinal;   /* CUDA: the GPU's number. */
	const char *tactic; /* CUDA: a name that tactics_named() accepts; NULL stands for mma-sync. */
};

int cpu_backend_open(const struct backend_options *options, struct backend **ret, struct error *err);

/* Returns -ENODEV if there is no driver or no such GPU, or if moed was built without CUDA. */
int cuda_backend_open(const struct backend_options *options, struct backend **ret, struct error *err);

/* Returns the number of GPUs, or -ENODEV if there is none that this process can use. */
int cuda_count_gpus(struct error *err);

/* Closes a context and then its back end. Either may be NULL. */
void backend_close(struct backend *backend, struct context *context);

/* These load weights into an image in the device's own memory, and free both. backend_load() also reserves the layer's
 * scratch memory in `context`. Unload an adapter before its layer. Both unloads accept NULL. */
int backend_load(struct backend *backend, struct context *context, const struct layer_desc *desc,
		 struct backend_layer **ret, struct error *err);
void backend_unload(struct backend *backend, struct backend_layer *layer);
int backend_load_adapter(struct backend *backend, const struct backend_layer *layer, const struct adapter_desc *desc,
			 struct backend_adapter **ret, struct error *err);
void backend_unload_adapter(struct backend *backend, struct backend_adapter *adapter);

/* Serves as use_tactics() in a back end that has no choice of tactics, and always fails. */
int backend_refuse_tactics(struct backend *backend, struct backend_layer *layer, const struct tactic_choice *choice,
			   struct error *err);

/* Checks that a batch is within its layer's limits, by which the scratch memory was sized. */
int batch_check(const struct batch *batch, struct error *err);

/* Checks a batch, queues all of its stages and waits for them. */
int context_run(struct context *context, const struct backend_layer *layer, struct segment *segments, size_t n_segments,
		struct error *err);
