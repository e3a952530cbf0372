#include "client/moectl/inspect_plan.h"

#include <stdlib.h>

#include "client/moectl/document.h"
#include "common/util.h"
#include "kernels/cuda/scratch.h"
#if HAVE_CUDA
#include "kernels/cuda/properties.h"
#endif

struct target_gpu {
	char name[80];
	struct device_limits limits;
	bool present, hopper;
};

static struct target_gpu find_gpu(void)
{
	struct target_gpu gpu = { "NVIDIA H100 SXM", { 132, 227 << 10, 228 << 10, 50 << 20 }, false, true };
#if HAVE_CUDA
	struct gpu_properties properties;

	if (gpu_find(&properties, 0, NULL) == 0) {
		gpu = (struct target_gpu){ "", properties.limits, true, gpu_is_hopper(&properties) };
		snprintf(gpu.name, sizeof gpu.name, "%s", properties.name);
	}
#endif
	return gpu;
}

static void add_batch(json_object *out, const struct shape *shape, uint32_t rows, uint32_t top_k, enum tactic tactic,
		      const struct device_limits *limits)
{
	const uint32_t slots = rows * top_k;
	const struct batch_size size = { rows, rows, rows, slots, slots };
	const enum gemm_tile tile = plan_batch(shape, &size, tactic, limits->multiprocessors).routed;
	const enum kernel kernel = plan_gemm_kernel(tactic, __builtin_ctz(shape->routed_layouts), tile);
	const struct kernel_info *info = &kernel_table[kernel];
	const struct gemm_launch launch = plan_launch(kernel, 1, limits);

	json_add_text(out, "tactic", tactic_names[tactic]);
	json_add_count(out, "tokens", rows);
	json_add_real(out, "tokens_per_expert", (double)slots / MIN(slots, shape->experts));
	json_add_count(out, "tile_tokens", info->tokens);
	json_add_count(out, "tile_rows", info->weight_rows);
	json_add_count(out, "stages", launch.stages);
	json_add_count(out, "shared_bytes", launch.shared_bytes);
	json_add_count(out, "max_tiles", plan_max_tiles(slots, shape->experts, info->tokens));
	if (tactic == TACTIC_WGMMA && shape->fusable) {
		const struct tile_wave wave = plan_wave(shape, slots, tile, limits);

		json_add_count(out, "wave_experts", wave.experts);
		json_add_count(out, "wave_tiles", wave.tiles);
	}
}

static int add_kind(json_object *out, const struct shape *shape, uint32_t top_k, uint32_t max_rows,
		    const struct target_gpu *gpu, struct error *err)
{
	struct scratch_layout layout;

	int r = plan_scratch(shape, max_rows, top_k, &layout, err);
	if (r < 0)
		return r;
	json_add_count(out, "pool_tokens", layout.max_slots);
	json_add_count(out, "scratch_bytes", layout.device.bytes);

	json_object *batches = json_add(out, "batches", json_object_new_array());
	for (int hopper = 0; hopper <= gpu->hopper; hopper++)
		for (uint32_t range = 0; range <= tactic_range_of(max_rows); range++)
			add_batch(json_add(batches, NULL, json_object_new_object()), shape,
				  tactic_range_tokens(range, max_rows), top_k, hopper ? TACTIC_WGMMA : TACTIC_MMA_SYNC,
				  &gpu->limits);
	return 0;
}

static int read_shape(struct checkpoint *checkpoint, uint32_t number, struct shape *ret, uint32_t *ret_top_k,
		      struct error *err)
{
	struct checkpoint_layer *layer;

	int r = checkpoint_layer_open_as(checkpoint, number, LAYER_EXACT, &layer, err);
	if (r < 0)
		return r;
	*ret_top_k = layer->desc.router.top_k;
	r = shape_of(&layer->desc, ret, err);
	checkpoint_layer_close(layer);
	return r;
}

int add_plan(json_object *out, struct checkpoint *checkpoint, uint32_t max_rows, struct error *err)
{
	const struct target_gpu gpu = find_gpu();
	size_t n_layers;
	const uint32_t *numbers = model_config_layers(checkpoint_config(checkpoint), &n_layers);
	uint64_t *kinds = calloc(n_layers, sizeof *kinds);
	int r = kinds ? 0 : error_no_memory(err);

	json_add_text(out, "gpu", gpu.name);
	json_add(out, "gpu_present", json_object_new_boolean(gpu.present));
	json_add_count(out, "multiprocessors", gpu.limits.multiprocessors);
	json_add_count(out, "shared_bytes", gpu.limits.block_shared_bytes);
	json_add_count(out, "l2_bytes", gpu.limits.l2_bytes);

	json_object *layers = json_add(out, "layers", json_object_new_array());
	for (size_t i = 0; r == 0 && i < n_layers; i++) {
		struct shape shape;
		uint32_t top_k;
		size_t first = 0;

		r = read_shape(checkpoint, numbers[i], &shape, &top_k, err);
		if (r != 0)
			break;
		for (kinds[i] = shape.kind; kinds[first] != shape.kind;)
			first++;
		if (first < i)
			continue;

		json_object *kind = json_add(layers, NULL, json_object_new_object());
		json_add_count(kind, "layer", numbers[i]);
		r = add_kind(kind, &shape, top_k, max_rows, &gpu, err);
	}
	free(kinds);
	return r;
}

static void print_batch(const json_object *batch)
{
	printf("%-8s %7s %10.1f %5s x %-3s %7s %11.0f %11s", text(batch, "tactic"), text(batch, "tokens"),
	       real(batch, "tokens_per_expert"), text(batch, "tile_tokens"), text(batch, "tile_rows"),
	       text(batch, "stages"), real(batch, "shared_bytes") / 1024, text(batch, "max_tiles"));
	if (member(batch, "wave_experts"))
		printf(" %15s", text(batch, "wave_experts"));
	putchar('\n');
}

void print_plan(const json_object *plan)
{
	const json_object *layer, *batch;

	printf("\nThe plan for %s%s: %s multiprocessors, %.0f KiB of shared memory, %.0f MiB of L2\n",
	       text(plan, "gpu"),
	       json_object_get_boolean(member(plan, "gpu_present")) ? "" : ", as there is no GPU here",
	       text(plan, "multiprocessors"), real(plan, "shared_bytes") / 1024, real(plan, "l2_bytes") / (1 << 20));
	for (size_t i = 0; (layer = item(plan, "layers", i)); i++) {
		printf("\nLayers like %s: a pool of %s tokens, in %.1f MB of scratch memory\n", text(layer, "layer"),
		       text(layer, "pool_tokens"), real(layer, "scratch_bytes") / 1e6);
		puts("tactic    tokens  an expert        tile  stages  shared KiB  most tiles  experts a wave");
		for (size_t j = 0; (batch = item(layer, "batches", j)); j++)
			print_batch(batch);
	}
}
