/* The CPU back end: its life cycle, and the checks at the seam. */
#include "kernels/backend.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/log.h"
#include "common/machine.h"
#include "kernels/cpu/batch.h"
#include "kernels/cpu/moves.h"

/* Multiply-adds over 16-bit weights read, in a second. The machines in docs/performance.md give 8 and 11. */
#define KNEE 8

struct cpu_backend {
	struct backend base;
	const struct family *family;
	struct team *team, *loaders; /* two, so that a load holds up no batch */
	uint32_t max_rows, nodes;
	struct exchange *exchange;
	bool warned_of_placement;

	/* Shared by all layers. The last batch's results are still in it, so a load that needs more leaves that in
	 * `grown` for the next batch to take. */
	struct pages scratch, grown;
	pthread_mutex_t grown_lock;
};

static void cpu_close(struct backend *backend)
{
	struct cpu_backend *cpu = container_of(backend, struct cpu_backend, base);

	team_destroy(cpu->team);
	team_destroy(cpu->loaders);
	pages_unmap(&cpu->scratch);
	pages_unmap(&cpu->grown);
	free(cpu);
}

static int cpu_free_memory(struct backend *backend, uint64_t *ret, struct error *err)
{
	*ret = machine_free_memory("");
	return 0;
}

static int plan(const struct cpu_backend *cpu, struct cpu_layer *layer, const struct layer_desc *desc,
		struct backend_need *ret, struct error *err)
{
	int r = layer_plan(layer, desc, cpu->family, cpu->nodes, err);
	if (r < 0)
		return r;

	struct batch_size most = { MIN(cpu->max_rows, BATCH_MAX_SEGMENTS), cpu->max_rows,
				   batch_max_slots(cpu->max_rows, layer_slots_per_row(desc)), cpu->max_rows };
	*ret = (struct backend_need){ layer->base.bytes,
				      scratch_size(&layer->scratch_shape, most, team_size(cpu->team)) };
	if (most.rows + most.slots > BATCH_MAX_ENTRIES)
		return error_set(err, -ENOMEM,
				 "scratch memory for %u rows of %u experts each would take %" PRIu64
				 " MiB and hold more than %d slots",
				 cpu->max_rows, layer->rule.top_k, ret->scratch >> 20, BATCH_MAX_ENTRIES);
	layer->base.max_slots = most.slots;
	return 0;
}

static int cpu_measure(struct backend *backend, const struct layer_desc *desc, struct backend_need *ret,
		       struct error *err)
{
	return plan(container_of(backend, struct cpu_backend, base), &(struct cpu_layer){ 0 }, desc, ret, err);
}

static struct pages swap_grown(struct cpu_backend *cpu, struct pages given)
{
	pthread_mutex_lock(&cpu->grown_lock);
	struct pages taken = cpu->grown;
	cpu->grown = given;
	pthread_mutex_unlock(&cpu->grown_lock);
	return taken;
}

static int grow_scratch(struct cpu_backend *cpu, uint64_t size, struct error *err)
{
	struct pages pages;
	char what[64];

	if (size <= cpu->base.scratch_bytes)
		return 0;
	snprintf(what, sizeof what, "scratch memory for %u rows", cpu->max_rows);
	int r = pages_map(&pages, size, what, err);
	if (r < 0)
		return r;
	cpu->base.scratch_bytes = pages.size;
	pages = swap_grown(cpu, pages);
	pages_unmap(&pages);
	return 0;
}

static struct arena current_scratch(struct cpu_backend *cpu)
{
	struct pages grown = swap_grown(cpu, (struct pages){ 0 });

	if (grown.data) {
		pages_unmap(&cpu->scratch);
		cpu->scratch = grown;
	}
	return pages_arena(&cpu->scratch);
}

static void cpu_unload(struct backend *backend, struct backend_layer *base)
{
	struct cpu_layer *layer = container_of(base, struct cpu_layer, base);

	(void)backend;
	pages_unmap(&layer->pages);
	free(layer);
}

static void warn_of_placement(struct cpu_backend *cpu, const struct cpu_layer *layer)
{
	if (layer->placement_error == 0 || cpu->warned_of_placement)
		return;
	log_warning("cannot spread the weights over %u NUMA nodes, so layers may run slower: mbind: %s%s", cpu->nodes,
		    strerror(-layer->placement_error),
		    layer->placement_error == -EPERM ? "; a Docker container needs --cap-add SYS_NICE" : "");
	cpu->warned_of_placement = true;
}

static int cpu_load(struct backend *backend, const struct layer_desc *desc, struct backend_layer **ret,
		    struct error *err)
{
	struct cpu_backend *cpu = container_of(backend, struct cpu_backend, base);
	struct cpu_layer *layer = calloc(1, sizeof *layer);
	if (!layer)
		return error_no_memory(err);

	struct backend_need need;
	int r = plan(cpu, layer, desc, &need, err);
	if (r == 0)
		r = grow_scratch(cpu, need.scratch, err);
	if (r == 0)
		r = layer_pack(layer, desc, cpu->loaders, err);
	if (r < 0) {
		cpu_unload(backend, &layer->base);
		return r;
	}
	warn_of_placement(cpu, layer);
	*ret = &layer->base;
	return 0;
}

static void cpu_unload_adapter(struct backend *backend, struct backend_adapter *base)
{
	struct cpu_adapter *adapter = container_of(base, struct cpu_adapter, base);

	pages_unmap(&adapter->pages);
	free(adapter);
}

static int cpu_load_adapter(struct backend *backend, const struct backend_layer *layer, const struct adapter_desc *desc,
			    struct backend_adapter **ret, struct error *err)
{
	struct cpu_backend *cpu = container_of(backend, struct cpu_backend, base);
	struct cpu_adapter *adapter = calloc(1, sizeof *adapter);
	if (!adapter)
		return error_no_memory(err);

	int r = adapter_pack(adapter, container_of(layer, struct cpu_layer, base), desc, cpu->loaders, err);
	if (r < 0) {
		cpu_unload_adapter(backend, &adapter->base);
		return r;
	}
	*ret = &adapter->base;
	return 0;
}

static int check_segment(const struct router *rule, const struct segment *segment, struct error *err)
{
	if (segment->op == OP_EXPERTS ? segment->top_k > LAYER_MAX_TOP_K : segment->top_k != rule->top_k)
		return error_set(err, -EINVAL, "this operation cannot have %u slots per row", segment->top_k);
	if (segment->op != OP_EXPERTS && rule->vocabulary && !dtype_is_integer(segment->token_ids.dtype))
		return error_set(err, -EINVAL, "a hash-routed layer needs token ids");
	return 0;
}

static int cpu_run(struct backend *backend, const struct backend_layer *base, struct segment *segments,
		   size_t n_segments, struct error *err)
{
	struct cpu_backend *cpu = container_of(backend, struct cpu_backend, base);
	const struct cpu_layer *layer = container_of(base, struct cpu_layer, base);
	struct batch_size size = batch_measure(segments, n_segments);

	for (size_t i = 0; i < n_segments; i++)
		if (check_segment(&layer->rule, &segments[i], err) < 0)
			return -EINVAL;
	if (n_segments > MIN(size.rows, BATCH_MAX_SEGMENTS))
		return error_set(err, -EINVAL, "a batch has at most %d segments, and none is empty",
				 BATCH_MAX_SEGMENTS);
	if (size.rows == 0 || size.rows > cpu->max_rows || size.slots > base->max_slots)
		return error_set(err, -EINVAL,
				 "a batch has 1 to %u rows and at most %u slots, not %" PRIu64 " and %" PRIu64,
				 cpu->max_rows, base->max_slots, size.rows, size.slots);

	return batch_run(layer, segments, n_segments, cpu->team, current_scratch(cpu), cpu->exchange, err);
}

static int cpu_move_rows(struct backend *backend, const struct row_move *moves, size_t n, struct error *err)
{
	for (size_t i = 0; i < n; i++)
		move_run(&moves[i], container_of(backend, struct cpu_backend, base)->team);
	return 0;
}

static int cpu_share_host(struct backend *backend, void *data, uint64_t size, struct memory *ret, struct error *err)
{
	(void)backend;
	(void)err;
	*ret = (struct memory){ .address = (uintptr_t)data, .size = size, .kind = MEMORY_HOST, .host = data };
	return 0;
}

static void cpu_release(struct backend *backend, const struct memory *memory)
{
	(void)backend;
	(void)memory;
}

static const struct backend_ops cpu_ops = {
	.close = cpu_close,
	.free_memory = cpu_free_memory,
	.measure = cpu_measure,
	.load = cpu_load,
	.unload = cpu_unload,
	.load_adapter = cpu_load_adapter,
	.unload_adapter = cpu_unload_adapter,
	.run = cpu_run,
	.move_rows = cpu_move_rows,
	.share_host = cpu_share_host,
	.release = cpu_release,
};

static void describe(struct cpu_backend *cpu)
{
	char model[64] = "CPU", line[256];
	uint32_t threads = team_size(cpu->team);
	FILE *file = fopen("/proc/cpuinfo", "re");

	if (file) {
		while (fgets(line, sizeof line, file) && sscanf(line, "model name : %63[^\n]", model) != 1)
			continue;
		fclose(file);
	}
	snprintf(cpu->base.description, sizeof cpu->base.description, "%s, %s kernels, %u thread%s", model,
		 cpu->family->name, threads, threads == 1 ? "" : "s");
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

int cpu_backend_open(const struct backend_options *options, struct backend **ret, struct error *err)
{
	if (options->max_rows == 0)
		return error_set(err, -EINVAL, "a batch must have room for at least one row");

	struct cpu_backend *cpu = malloc(sizeof *cpu);
	if (!cpu)
		return error_no_memory(err);
	*cpu = (struct cpu_backend){ .base = { .ops = &cpu_ops, .device = "cpu", .knee = KNEE },
				     .max_rows = options->max_rows,
				     .exchange = options->exchange,
				     .grown_lock = PTHREAD_MUTEX_INITIALIZER };

	int r = family_select(options->isa, &cpu->family, err);
	if (r == 0)
		r = team_create(options->threads, &cpu->team, err);
	if (r == 0)
		r = team_create(options->threads, &cpu->loaders, err);
	if (r < 0) {
		cpu_close(&cpu->base);
		return r;
	}
	cpu->nodes = options->nodes ? MIN(options->nodes, MACHINE_MAX_NODES) : count_nodes(cpu->team);
	describe(cpu);
	*ret = &cpu->base;
	return 0;
}
