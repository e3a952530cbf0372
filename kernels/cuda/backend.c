/* The CUDA back end's entry points. docs/internals/cuda.md describes the whole. */
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/hash.h"
#include "common/log.h"
#include "common/util.h"
#include "kernels/cuda/buffers.h"
#include "kernels/cuda/guards.h"
#include "kernels/cuda/self_check.h"

/* Multiply-adds over 16-bit weights read, in a second. By their data sheets, 150 on an A100 and 295 on an H100. */
#define KNEE 200

struct cuda_backend {
	struct gpu_backend common;
	struct gpu loader; /* the same GPU, on its load stream */
	uint32_t max_rows;
	struct exchange *exchange;

	/* A batch may be running in the scratch, so a load that needs more leaves that in `grown` for the next to take.
	 */
	struct scratch scratch, grown;
	pthread_mutex_t grown_lock;
	uint64_t pinned_bytes; /* of the larger */

	enum tactic first_tactic; /* of each layer */
	struct checked checked;
	bool told_of_rounding;
};

static struct cuda_backend *cuda_of(struct backend *backend)
{
	return container_of(backend, struct cuda_backend, common.base);
}

static void cuda_close(struct backend *backend)
{
	struct cuda_backend *cuda = cuda_of(backend);

	if (cuda->common.gpu.context)
		gpu_enter(&cuda->common.gpu, NULL);
	cuda_scratch_free(&cuda->scratch);
	cuda_scratch_free(&cuda->grown);
	gpu_close(&cuda->common.gpu);
	free(cuda);
}

static void tell_of_rounding(struct cuda_backend *cuda, const struct experts *experts, enum dtype compute)
{
	const struct matrices *stack = experts->up.dtype != compute ? &experts->up : &experts->down;

	if (experts->count == 0 || !stack->read || stack->dtype == compute || stack->quantization ||
	    cuda->told_of_rounding)
		return;
	log_info("%s: %s expert weights are rounded to %s", cuda->common.base.device, dtype_name(stack->dtype),
		 dtype_name(compute));
	cuda->told_of_rounding = true;
}

static int cuda_free_memory(struct backend *backend, uint64_t *ret, struct error *err)
{
	size_t free_bytes = 0, total_bytes;

	int r = gpu_enter(&cuda_of(backend)->loader, err);
	if (r == 0)
		r = CUDA_CALL(err, MemGetInfo, &free_bytes, &total_bytes);
	*ret = free_bytes;
	return r;
}

static int cuda_measure(struct backend *backend, const struct layer_desc *desc, struct backend_need *ret,
			struct error *err)
{
	struct cuda_layer layer = { 0 };

	int r = cuda_layer_plan(&layer, desc, cuda_of(backend)->max_rows, err);
	if (r < 0)
		return r;
	ret->scratch = layer.layout.device.bytes;
	ret->kind = layer.weights.shape.kind;
	return cuda_weights_measure(desc, &layer.weights.shape, &ret->weights, err);
}

static struct scratch swap_grown(struct cuda_backend *cuda, struct scratch given)
{
	pthread_mutex_lock(&cuda->grown_lock);
	struct scratch taken = cuda->grown;
	cuda->grown = given;
	pthread_mutex_unlock(&cuda->grown_lock);
	return taken;
}

static int grow_scratch(struct cuda_backend *cuda, const struct scratch_layout *layout, struct error *err)
{
	const uint64_t device_bytes = cuda->common.base.scratch_bytes;
	struct scratch scratch = { .device_bytes = MAX(layout->device.bytes, device_bytes),
				   .pinned_bytes = MAX(layout->pinned.bytes, cuda->pinned_bytes) };

	if (scratch.device_bytes == device_bytes && scratch.pinned_bytes == cuda->pinned_bytes)
		return 0;
	int r = cuda_scratch_alloc(&scratch, err);
	if (r < 0) {
		error_prefix(err, "no room for batches of %u rows", cuda->max_rows);
		return r;
	}
	cuda->common.base.scratch_bytes = scratch.device_bytes;
	cuda->pinned_bytes = scratch.pinned_bytes;
	scratch = swap_grown(cuda, scratch);
	cuda_scratch_free(&scratch);
	return 0;
}

static const struct scratch *current_scratch(struct cuda_backend *cuda)
{
	const struct scratch grown = swap_grown(cuda, (struct scratch){ 0 });

	if (grown.device) {
		cuda_scratch_free(&cuda->scratch);
		cuda->scratch = grown;
	}
	return &cuda->scratch;
}

static int cuda_load(struct backend *backend, const struct layer_desc *desc, struct backend_layer **ret,
		     struct error *err)
{
	struct cuda_backend *cuda = cuda_of(backend);
	struct cuda_layer *layer = calloc(1, sizeof *layer);
	if (!layer)
		return error_no_memory(err);

	int r = cuda_layer_plan(layer, desc, cuda->max_rows, err);
	if (r == 0)
		r = gpu_enter(&cuda->loader, err);
	if (r == 0)
		r = cuda_self_check(&cuda->checked, &cuda->loader, &layer->weights.shape, desc->router.score,
				    cuda->first_tactic, err);
	if (r == 0)
		r = grow_scratch(cuda, &layer->layout, err);
	if (r == 0)
		r = cuda_layer_fill(layer, &cuda->loader, desc, err);
	if (r < 0) {
		free(layer);
		return r;
	}
	layer->exchange = cuda->exchange;
	cuda_layer_use(layer, tactic_everywhere(cuda->first_tactic));
	tell_of_rounding(cuda, &desc->routed, layer->weights.shape.compute);
	tell_of_rounding(cuda, &desc->shared, layer->weights.shape.compute);
	*ret = &layer->base;
	return 0;
}

static void cuda_unload(struct backend *backend, struct backend_layer *base)
{
	struct cuda_layer *layer = container_of(base, struct cuda_layer, base);

	gpu_enter(&cuda_of(backend)->common.gpu, NULL);
	cuda_weights_free(&layer->weights);
	free(layer);
}

static int cuda_use_tactics(struct backend *backend, struct backend_layer *base, const struct tactic_choice *choice,
			    struct error *err)
{
	struct cuda_layer *layer = container_of(base, struct cuda_layer, base);
	struct cuda_backend *cuda = cuda_of(backend);

	int r = gpu_enter(&cuda->loader, err);
	for (uint32_t range = 0; r == 0 && range < TACTIC_RANGES; range++)
		r = cuda_self_check(&cuda->checked, &cuda->loader, &layer->weights.shape, layer->weights.rule.score,
				    choice->of_range[range], err);
	if (r == 0)
		cuda_layer_use(layer, *choice);
	return r;
}

static int cuda_load_adapter(struct backend *backend, const struct backend_layer *layer,
			     const struct adapter_desc *desc, struct backend_adapter **ret, struct error *err)
{
	const struct gpu *gpu = &cuda_of(backend)->loader;
	struct cuda_adapter *adapter = malloc(sizeof *adapter);

	int r = adapter ? gpu_enter(gpu, err) : error_no_memory(err);
	if (r == 0)
		r = cuda_adapter_load(adapter, gpu, &container_of(layer, struct cuda_layer, base)->weights, desc, err);
	if (r == 0)
		*ret = &adapter->base;
	else
		free(adapter);
	return r;
}

static void cuda_unload_adapter(struct backend *backend, struct backend_adapter *base)
{
	struct cuda_adapter *adapter = container_of(base, struct cuda_adapter, base);

	gpu_enter(&cuda_of(backend)->common.gpu, NULL);
	cuda_adapter_free(adapter);
	free(adapter);
}

static uint64_t count_rows_and_slots(const struct segment *segments, size_t n_segments)
{
	uint64_t sum = 0;

	for (size_t i = 0; i < n_segments; i++)
		sum += (uint64_t)segments[i].rows * (1 + segments[i].top_k);
	return sum;
}

static int run_between_guards(const struct gpu *gpu, const struct scratch *scratch, const struct cuda_layer *layer,
			      struct segment *segments, size_t n_segments, struct error *err)
{
	int r = cuda_scratch_check(scratch, &layer->layout, err);
	if (r == 0)
		r = guards_fill(gpu, scratch, &layer->layout, err);
	if (r == 0)
		r = cuda_batch_run(gpu, scratch, layer, segments, n_segments, NULL, err);
	return r < 0 ? r : guards_check(gpu, scratch, &layer->layout, err);
}

/* The guards are checked around each batch that is the layer's largest so far, which soon becomes rare. */
static int cuda_run(struct backend *backend, const struct backend_layer *base, struct segment *segments,
		    size_t n_segments, struct error *err)
{
	struct cuda_layer *layer = container_of(base, struct cuda_layer, base);
	struct cuda_backend *cuda = cuda_of(backend);
	const struct gpu *gpu = &cuda->common.gpu;
	const uint64_t size = count_rows_and_slots(segments, n_segments);

	int r = gpu_enter(gpu, err);
	if (r < 0)
		return r;
	if (size <= layer->largest_checked)
		return cuda_batch_run(gpu, current_scratch(cuda), layer, segments, n_segments, NULL, err);

	r = run_between_guards(gpu, current_scratch(cuda), layer, segments, n_segments, err);
	if (r == 0)
		layer->largest_checked = size;
	return r;
}

static const struct backend_ops cuda_ops = {
	.close = cuda_close,
	.free_memory = cuda_free_memory,
	.measure = cuda_measure,
	.load = cuda_load,
	.unload = cuda_unload,
	.use_tactics = cuda_use_tactics,
	.load_adapter = cuda_load_adapter,
	.unload_adapter = cuda_unload_adapter,
	.run = cuda_run,
	.move_rows = gpu_move_rows,
	.share_host = gpu_share_host,
	.release = gpu_release,
	.import_ipc = gpu_import_ipc,
	.allocate = gpu_allocate,
	.create_vmm = gpu_create_vmm,
	.event_open = gpu_event_open,
	.event_ready = gpu_event_ready,
	.event_close = gpu_event_close,
	.copy_rows = gpu_copy_rows,
};

/* Of several tactics, those that this GPU cannot run are left out. */
static int load_tactics(struct cuda_backend *cuda, const char *name, struct error *err)
{
	const unsigned wanted = tactics_named(name);
	unsigned loaded = 0;

	if (!wanted)
		return error_set(err, -EINVAL, "there is no tactic '%s'", name);
	for (enum tactic tactic = 0; tactic < TACTIC_COUNT; tactic++) {
		if (!(wanted >> tactic & 1))
			continue;

		int r = gpu_load_tactic(&cuda->common.gpu, tactic, err);
		if (r == 0)
			loaded |= 1U << tactic;
		else if (wanted == 1U << tactic || r == -ENOTRECOVERABLE)
			return r;
		else if (r != -ENOTSUP)
			log_warning("leaving out the tactic %s: %s", tactic_names[tactic], err->message);
	}
	cuda->first_tactic = __builtin_ctz(loaded);
	cuda->common.base.tactics = __builtin_popcount(loaded) > 1 ? loaded : 0;
	return 0;
}

/* The driver tells only which CUDA it supports. Its own version is in the name of its library. */
static uint64_t identify_driver(void)
{
	char path[PATH_MAX];
	int version = 0;
	Dl_info library;

	cu.DriverGetVersion(&version);
	if (!dladdr((void *)cu.Init, &library) || !realpath(library.dli_fname, path))
		return version;
	return hash_add(version, path, strlen(path));
}

int cuda_count_gpus(struct error *err)
{
	int count;

	if (cuda_driver_load(err) < 0 || CUDA_CALL(err, DeviceGetCount, &count) < 0)
		return -ENODEV;
	return count > 0 ? count : error_set(err, -ENODEV, "the CUDA driver shows no GPU");
}

int cuda_backend_open(const struct backend_options *options, struct backend **ret, struct error *err)
{
	if (options->max_rows == 0)
		return error_set(err, -EINVAL, "a batch must be allowed at least one row");

	struct cuda_backend *cuda = calloc(1, sizeof *cuda);
	if (!cuda)
		return error_no_memory(err);

	struct backend *base = &cuda->common.base;
	struct gpu *gpu = &cuda->common.gpu;

	int r = gpu_open(gpu, options->ordinal, err);
	if (r == 0)
		r = load_tactics(cuda, options->tactic ? options->tactic : tactic_names[TACTIC_MMA_SYNC], err);
	if (r == 0 && options->exchange)
		r = cuda_check_moves(&cuda->common, err);
	if (r < 0) {
		cuda_close(base);
		return r;
	}
	cuda->loader = *gpu;
	cuda->loader.track = gpu->load_track;
	cuda->max_rows = options->max_rows;
	cuda->exchange = options->exchange;
	pthread_mutex_init(&cuda->grown_lock, NULL);
	base->ops = &cuda_ops;
	base->ordinal = options->ordinal;
	base->knee = KNEE;
	base->time_sliced = true;
	base->host_piece_bytes = gpu->card.uses_host_addresses ? PINNED_PIECE_BYTES : 0;
	base->driver = base->tactics ? identify_driver() : 0;
	snprintf(base->device, sizeof base->device, "cuda:%u", options->ordinal);
	snprintf(base->description, sizeof base->description, "%s (sm_%d%d), %s", gpu->card.name, gpu->card.major,
		 gpu->card.minor, base->tactics ? "tactics by trial" : tactic_names[cuda->first_tactic]);
	memcpy(base->uuid, gpu->card.uuid.bytes, sizeof base->uuid);
	*ret = base;
	return 0;
}
