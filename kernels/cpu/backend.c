#include "kernels/cpu/backend.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/log.h"
#include "common/machine.h"
#include "kernels/cpu/adapter.h"
#include "kernels/cpu/batch.h"
#include "kernels/cpu/context.h"
#include "kernels/cpu/pages.h"

struct cpu_backend {
	struct backend base;
	struct family family;
	struct team *loaders; /* Each context has a team of the same size, so that a load holds up no batch. */
	uint32_t max_rows, nodes;
	bool warned_of_placement;
};

static struct cpu_backend *cpu_of(struct backend *backend)
{
	return container_of(backend, struct cpu_backend, base);
}

static const struct cpu_layer *layer_of(const struct backend_layer *layer)
{
	return container_of(layer, struct cpu_layer, base);
}

/* ---- Weights ---- */

static int cpu_free_memory(struct backend *backend, uint64_t *ret, struct error *err)
{
	*ret = machine_free_memory("");
	return 0;
}

static int plan(const struct cpu_backend *cpu, struct cpu_layer *layer, const struct layer_desc *desc,
		struct error *err)
{
	const struct family *family = &cpu->family;
	const struct pack_target target = { family->lanes, family->panel_width, family->takes_bf16,
					    family->dot_gemm != NULL, .nodes = cpu->nodes };
	const uint64_t slots = batch_max_slots(cpu->max_rows, layer_slots_per_row(desc));

	int r = layer_plan(layer, desc, target, err);
	if (r == 0 && cpu->max_rows + slots > BATCH_MAX_ENTRIES)
		return error_set(err, -ENOMEM,
				 "scratch memory for %u rows of %u experts each would hold more than %d slots",
				 cpu->max_rows, desc->router.top_k, BATCH_MAX_ENTRIES);
	layer->base.max_rows = cpu->max_rows;
	layer->base.max_slots = (uint32_t)slots;
	return r;
}

static int cpu_measure(struct backend *backend, const struct layer_desc *desc, struct backend_need *ret,
		       struct error *err)
{
	struct cpu_layer layer;

	int r = plan(cpu_of(backend), &layer, desc, err);
	if (r == 0)
		*ret = (struct backend_need){ layer.base.bytes, layer.base.bytes,
					      cpu_context_scratch(&layer, team_size(cpu_of(backend)->loaders)) };
	return r;
}

static void spread_over_nodes(struct cpu_backend *cpu, const struct cpu_layer *layer)
{
	const size_t size = layer->target.region_size;
	int r = 0;

	for (uint32_t node = 0; r == 0 && layer->target.nodes > 1 && node < layer->target.nodes; node++)
		r = pages_prefer_node((char *)layer->base.image.host + node * size, size,
				      team_nodes(cpu->loaders)->ids[node]);
	if (r == 0 || cpu->warned_of_placement)
		return;
	log_warning("cannot spread the weights over %u NUMA nodes, so layers may run slower: mbind: %s%s", cpu->nodes,
		    strerror(-r), r == -EPERM ? "; a Docker container needs --cap-add SYS_NICE" : "");
	cpu->warned_of_placement = true;
}

static int seal_if_shared(const struct memory *image, struct error *err)
{
	return image->kind == MEMORY_OWN_SHARED ? pages_seal(image, err) : 0;
}

static int cpu_load(struct backend *backend, const struct layer_desc *desc, const struct memory *image,
		    struct backend_layer **ret, struct error *err)
{
	struct cpu_backend *cpu = cpu_of(backend);
	struct cpu_layer *layer = malloc(sizeof *layer);

	int r = layer ? plan(cpu, layer, desc, err) : error_no_memory(err);
	if (r == 0) {
		layer->base.image = *image;
		spread_over_nodes(cpu, layer);
		if (image->kind == MEMORY_OWN_SHARED)
			pages_gather(image);
		r = layer_pack(layer, desc, cpu->loaders, err);
	}
	if (r == 0)
		r = seal_if_shared(image, err);
	if (r == 0)
		*ret = &layer->base;
	else
		free(layer);
	return r;
}

static void cpu_unload(struct backend *backend, struct backend_layer *layer)
{
	free(container_of(layer, struct cpu_layer, base));
}

static uint64_t cpu_measure_adapter(struct backend *backend, const struct backend_layer *layer,
				    const struct adapter_desc *desc)
{
	return adapter_measure(layer_of(layer), desc);
}

static int cpu_load_adapter(struct backend *backend, const struct backend_layer *layer, const struct adapter_desc *desc,
			    const struct memory *image, struct backend_adapter **ret, struct error *err)
{
	struct cpu_adapter *adapter = malloc(sizeof *adapter);
	if (!adapter)
		return error_no_memory(err);
	*adapter = (struct cpu_adapter){ { *image } };

	int r = adapter_pack(adapter, layer_of(layer), desc, cpu_of(backend)->loaders, err);
	if (r == 0)
		r = seal_if_shared(image, err);
	if (r == 0)
		*ret = &adapter->base;
	else
		free(adapter);
	return r;
}

static void cpu_unload_adapter(struct backend *backend, struct backend_adapter *adapter)
{
	free(container_of(adapter, struct cpu_adapter, base));
}

/* ---- The back end ---- */

static void cpu_close(struct backend *backend)
{
	team_destroy(cpu_of(backend)->loaders);
	free(cpu_of(backend));
}

static int cpu_open_context(struct backend *backend, struct context **ret, struct error *err)
{
	return cpu_context_open(&cpu_of(backend)->family, team_size(cpu_of(backend)->loaders), NULL, ret, err);
}

static const struct backend_ops cpu_ops = {
	.close = cpu_close,
	.open_context = cpu_open_context,
	.free_memory = cpu_free_memory,
	.measure = cpu_measure,
	.load = cpu_load,
	.unload = cpu_unload,
	.use_tactics = backend_refuse_tactics,
	.measure_adapter = cpu_measure_adapter,
	.load_adapter = cpu_load_adapter,
	.unload_adapter = cpu_unload_adapter,
};

static void describe(struct cpu_backend *cpu)
{
	char model[64] = "CPU", line[256];
	uint32_t threads = team_size(cpu->loaders);
	FILE *file = fopen("/proc/cpuinfo", "re");

	if (file) {
		while (fgets(line, sizeof line, file) && sscanf(line, "model name : %63[^\n]", model) != 1)
			continue;
		fclose(file);
	}
	snprintf(cpu->base.description, sizeof cpu->base.description, "%s, %s kernels, %u thread%s", model,
		 cpu->family.name, threads, threads == 1 ? "" : "s");
	if (cpu->nodes > 1) {
		const size_t used = strlen(cpu->base.description);

		snprintf(cpu->base.description + used, sizeof cpu->base.description - used, " on %u nodes", cpu->nodes);
	}
}

/* Weights on a node without a thread would always be read from afar. */
static uint32_t count_nodes(const struct team *team)
{
	const uint32_t nodes = team_nodes(team)->count;

	return team_size(team) < nodes || pages_have_policy() ? 1 : nodes;
}

int cpu_backend_open_with(const struct family *family, const struct backend_options *options, struct backend **ret,
			  struct error *err)
{
	if (options->max_rows == 0)
		return error_set(err, -EINVAL, "a batch must have room for at least one row");

	struct cpu_backend *cpu = malloc(sizeof *cpu);
	if (!cpu)
		return error_no_memory(err);
	*cpu = (struct cpu_backend){ { &cpu_ops, options->share_weights ? &cpu_sharing_device : &cpu_device,
				       .knee = KNEE },
				     *family,
				     .max_rows = options->max_rows };

	int r = team_create(options->threads, &cpu->loaders, err);
	if (r < 0) {
		cpu_close(&cpu->base);
		return r;
	}
	cpu->nodes = options->nodes ? MIN(options->nodes, MACHINE_MAX_NODES) : count_nodes(cpu->loaders);
	cpu->base.kernels = cpu->family.name;
	describe(cpu);
	*ret = &cpu->base;
	return 0;
}
