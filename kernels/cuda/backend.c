/* The CUDA back end's entry points. docs/internals/cuda.md describes the whole. */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/hash.h"
#include "common/log.h"
#include "kernels/cuda/context.h"
#include "kernels/cuda/layer.h"
#include "kernels/cuda/self_check.h"

/* Multiply-adds over 16-bit weights read, in a second. By their data sheets, 150 on an A100 and 295 on an H100. */
#define KNEE 200

struct cuda_backend {
	struct backend base;
	struct gpu_device device; /* Loads use its streams, since each context has others. */
	uint32_t max_rows;
	enum tactic first_tactic; /* of each layer */
	struct checked checked;
	bool told_of_rounding;
};

static struct cuda_backend *cuda_of(struct backend *backend)
{
	return container_of(backend, struct cuda_backend, base);
}

static void cuda_close(struct backend *backend)
{
	gpu_close(&cuda_of(backend)->device.gpu);
	free(cuda_of(backend));
}

static void tell_of_rounding(struct cuda_backend *cuda, const struct experts *experts, enum dtype compute)
{
	const struct matrices *stack = experts->up.dtype != compute ? &experts->up : &experts->down;

	if (experts->count == 0 || !stack->read || stack->dtype == compute || stack->quantization ||
	    cuda->told_of_rounding)
		return;
	log_info("%s: %s expert weights are rounded to %s", cuda->device.base.name, dtype_name(stack->dtype),
		 dtype_name(compute));
	cuda->told_of_rounding = true;
}

static int cuda_free_memory(struct backend *backend, uint64_t *ret, struct error *err)
{
	size_t free_bytes = 0, total_bytes;

	int r = gpu_enter(device_gpu(backend->device), err);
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
	*ret = (struct backend_need){ layer.base.bytes, layer.base.bytes, layer.layout.device.bytes,
				      layer.weights.shape.kind };
	return r;
}

static int cuda_load(struct backend *backend, const struct layer_desc *desc, const struct memory *image,
		     struct backend_layer **ret, struct error *err)
{
	struct cuda_backend *cuda = cuda_of(backend);
	const struct gpu *gpu = &cuda->device.gpu;
	struct cuda_layer *layer = calloc(1, sizeof *layer);
	if (!layer)
		return error_no_memory(err);

	int r = cuda_layer_plan(layer, desc, cuda->max_rows, err);
	if (r == 0)
		r = gpu_enter(gpu, err);
	if (r == 0)
		r = cuda_self_check(&cuda->checked, gpu, &layer->weights.shape, desc->router.score, cuda->first_tactic,
				    err);
	if (r == 0)
		r = cuda_weights_load(&layer->weights, gpu, desc, image, err);
	if (r < 0) {
		free(layer);
		return r;
	}
	layer->base.image = *image;
	cuda_layer_use(layer, tactic_everywhere(cuda->first_tactic));
	tell_of_rounding(cuda, &desc->routed, layer->weights.shape.compute);
	tell_of_rounding(cuda, &desc->shared, layer->weights.shape.compute);
	*ret = &layer->base;
	return 0;
}

static void cuda_unload(struct backend *backend, struct backend_layer *layer)
{
	free(cuda_layer_of(layer));
}

static int cuda_use_tactics(struct backend *backend, struct backend_layer *base, const struct tactic_choice *choice,
			    struct error *err)
{
	struct cuda_layer *layer = cuda_layer_of(base);
	struct cuda_backend *cuda = cuda_of(backend);

	int r = gpu_enter(&cuda->device.gpu, err);
	for (uint32_t range = 0; r == 0 && range < TACTIC_RANGES; range++)
		r = cuda_self_check(&cuda->checked, &cuda->device.gpu, &layer->weights.shape, layer->weights.rule.score,
				    choice->of_range[range], err);
	if (r == 0)
		cuda_layer_use(layer, *choice);
	return r;
}

static uint64_t cuda_measure_adapter(struct backend *backend, const struct backend_layer *layer,
				     const struct adapter_desc *desc)
{
	return cuda_adapter_measure(&cuda_layer_of(layer)->weights.shape, desc);
}

static int cuda_load_adapter(struct backend *backend, const struct backend_layer *layer,
			     const struct adapter_desc *desc, const struct memory *image, struct backend_adapter **ret,
			     struct error *err)
{
	const struct gpu *gpu = device_gpu(backend->device);
	struct cuda_adapter *adapter = malloc(sizeof *adapter);

	int r = adapter ? gpu_enter(gpu, err) : error_no_memory(err);
	if (r == 0)
		r = cuda_adapter_load(adapter, gpu, &cuda_layer_of(layer)->weights.shape, desc, image, err);
	if (r == 0)
		*ret = &adapter->base;
	else
		free(adapter);
	return r;
}

static void cuda_unload_adapter(struct backend *backend, struct backend_adapter *adapter)
{
	free(container_of(adapter, struct cuda_adapter, base));
}

static const struct backend_ops cuda_ops = {
	.close = cuda_close,
	.open_context = cuda_context_open,
	.free_memory = cuda_free_memory,
	.measure = cuda_measure,
	.load = cuda_load,
	.unload = cuda_unload,
	.use_tactics = cuda_use_tactics,
	.measure_adapter = cuda_measure_adapter,
	.load_adapter = cuda_load_adapter,
	.unload_adapter = cuda_unload_adapter,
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

		int r = gpu_load_tactic(&cuda->device.gpu, tactic, err);
		if (r == 0)
			loaded |= 1U << tactic;
		else if (wanted == 1U << tactic || r == -ENOTRECOVERABLE)
			return r;
		else if (r != -ENOTSUP)
			log_warning("leaving out the tactic %s: %s", tactic_names[tactic], err->message);
	}
	cuda->first_tactic = __builtin_ctz(loaded);
	cuda->base.tactics = __builtin_popcount(loaded) > 1 ? loaded : 0;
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

	struct backend *base = &cuda->base;
	const struct gpu *gpu = &cuda->device.gpu;

	*base = (struct backend){ &cuda_ops, &cuda->device.base, .knee = KNEE, .time_sliced = true };
	cuda->max_rows = options->max_rows;

	int r = gpu_device_open(&cuda->device, options->ordinal, err);
	if (r == 0)
		r = load_tactics(cuda, options->tactic ? options->tactic : tactic_names[TACTIC_MMA_SYNC], err);
	if (r < 0) {
		cuda_close(base);
		return r;
	}
	base->shares_weights = options->share_weights && gpu_device_share(&cuda->device, err) == 0;
	if (options->share_weights && !base->shares_weights)
		log_warning("%s cannot lend its weights, so its calls go through the daemon: %s", base->device->name,
			    err->message);
	base->driver = base->tactics ? identify_driver() : 0;
	snprintf(base->description, sizeof base->description, "%s (sm_%d%d), %s", gpu->properties.name,
		 gpu->properties.major, gpu->properties.minor,
		 base->tactics ? "tactics by trial" : tactic_names[cuda->first_tactic]);
	*ret = base;
	return 0;
}
