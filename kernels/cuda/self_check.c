#include "kernels/cuda/self_check.h"

#include <math.h>
#include <stdlib.h>

#include "common/util.h"
#include "kernels/cuda/batch.h"
#include "kernels/cuda/probe.h"
#include "kernels/noise.h"

#define MAX_ROWS 192
#define LAYER_ROWS 3
#define ROUTE_ROWS 11

/* Relative L2 error of a row. The GPU rounds activations to 16 bits and the CPU does not; the router is F32 on both. */
#define OUTPUT_TOLERANCE 1.5e-2
#define ROUTER_TOLERANCE 1e-4

struct tensors {
	float x[MAX_ROWS][PROBE_MAX_HIDDEN], y[MAX_ROWS][PROBE_MAX_HIDDEN];
	float weights[MAX_ROWS][PROBE_TOP_K];
	int32_t ids[MAX_ROWS][PROBE_TOP_K];
};

struct probe {
	struct probe_layer made_up;
	enum tactic tactic;
	struct probe_choice choice;
	uint32_t passes;

	struct backend *cpu;
	struct context *cpu_context;
	struct backend_layer *cpu_layer;
	struct backend_adapter *cpu_adapter;
	struct tensors expected;

	struct gpu gpu; /* a copy that claims one multiprocessor, so that a persistent block takes many tiles */
	struct cuda_scratch scratch;
	struct cuda_layer layer;
	struct cuda_adapter adapter;
	struct memory adapter_image;
	struct memory actual; /* This holds a struct tensors. */
};

struct probe_pass {
	const char *name;
	enum op op;
	uint32_t rows;
	struct plan plan;
	uint32_t lone_rows; /* see fill_inputs() */
	bool narrow;	    /* x is BF16 on the GPU */
};

static int load_on_cpu(struct probe *p, struct error *err)
{
	int r = cpu_backend_open(&(struct backend_options){ .max_rows = MAX_ROWS, .threads = 1 }, &p->cpu, err);
	if (r == 0)
		r = p->cpu->ops->open_context(p->cpu, &p->cpu_context, err);
	if (r == 0)
		r = backend_load(p->cpu, p->cpu_context, &p->made_up.desc, &p->cpu_layer, err);
	return r < 0 ? r : backend_load_adapter(p->cpu, p->cpu_layer, &p->made_up.adapter, &p->cpu_adapter, err);
}

static int load_on_gpu(struct probe *p, struct error *err)
{
	const struct shape *shape = &p->layer.weights.shape;
	const struct adapter_desc *adapter = &p->made_up.adapter;

	int r = gpu_alloc_pinned(sizeof(struct tensors), &p->actual, err);
	if (r == 0)
		r = cuda_layer_load(&p->layer, &p->gpu, &p->scratch, &p->made_up.desc, MAX_ROWS, err);
	if (r == 0)
		r = gpu_alloc(cuda_adapter_measure(shape, adapter), &p->adapter_image, err);
	return r < 0 ? r : cuda_adapter_load(&p->adapter, &p->gpu, shape, adapter, &p->adapter_image, err);
}

static void probe_close(struct probe *p)
{
	gpu_free(&p->adapter_image);
	cuda_layer_free(&p->layer, &p->scratch);
	gpu_free(&p->actual);
	backend_unload_adapter(p->cpu, p->cpu_adapter);
	backend_unload(p->cpu, p->cpu_layer);
	backend_close(p->cpu, p->cpu_context);
}

static struct segment segment_at(uint64_t tensors, enum op op, uint32_t rows)
{
	const struct view y = { DTYPE_F32, tensors + offsetof(struct tensors, y), sizeof(float[PROBE_MAX_HIDDEN]) };

	return (struct segment){
		.op = op,
		.rows = rows,
		.top_k = op_table[op].routes ? PROBE_TOP_K : 1,
		.x = { DTYPE_F32, tensors + offsetof(struct tensors, x), sizeof(float[PROBE_MAX_HIDDEN]) },
		.y = op_table[op].runs_experts ? y : (struct view){ DTYPE_NONE },
		.ids = { DTYPE_I32, tensors + offsetof(struct tensors, ids), sizeof(int32_t[PROBE_TOP_K]) },
		.weights = { DTYPE_F32, tensors + offsetof(struct tensors, weights), sizeof(float[PROBE_TOP_K]) },
	};
}

/* Each pass has new input, so that what an earlier one left in scratch memory cannot pass for a result. For OP_EXPERTS,
 * the first `lone_rows` have an expert each, and all the others share one. */
static void fill_inputs(struct probe *p, const struct probe_pass *pass)
{
	const float factor = pass->op == OP_ROUTE && !pass->narrow ? 0.997F : 1; /* BF16 holds the noise itself. */
	struct tensors *t = &p->expected, *actual = p->actual.host;

	p->passes++;
	memset(t, 0, sizeof *t);
	for (uint32_t row = 0; row < pass->rows; row++) {
		for (uint32_t i = 0; i < p->made_up.hidden; i++)
			t->x[row][i] = factor * noise_value(100 + p->passes, row * p->made_up.hidden + i);
		t->ids[row][0] = (int32_t)((p->passes + MIN(row, pass->lone_rows)) % PROBE_EXPERTS);
		t->weights[row][0] = 2 + noise_value(p->passes, row);
	}
	*actual = *t;
	for (uint32_t row = 0; pass->narrow && row < pass->rows; row++)
		dtype_from_f32(actual->x[row], DTYPE_BF16, t->x[row], p->made_up.hidden);
}

static double relative_error(const float *actual, const float *expected, size_t n)
{
	double difference = 0, size = 0;

	for (size_t i = 0; i < n; i++) {
		difference += ((double)actual[i] - expected[i]) * ((double)actual[i] - expected[i]);
		size += (double)expected[i] * expected[i];
	}
	return difference == 0 ? 0 : sqrt(difference / size);
}

static int compare_row(const struct probe *p, uint32_t row, struct error *err)
{
	const struct tensors *actual = p->actual.host, *expected = &p->expected;
	const double weights = relative_error(actual->weights[row], expected->weights[row], PROBE_TOP_K);
	const double output = relative_error(actual->y[row], expected->y[row], p->made_up.hidden);

	for (uint32_t k = 0; k < PROBE_TOP_K; k++)
		if (actual->ids[row][k] != expected->ids[row][k])
			return error_set(err, -EIO, "row %u chose expert %d, but %d on the CPU", row,
					 actual->ids[row][k], expected->ids[row][k]);
	if (!(weights <= ROUTER_TOLERANCE))
		return error_set(err, -EIO, "row %u's routing weights differ from the CPU's by %.2g", row, weights);
	if (!(output <= OUTPUT_TOLERANCE))
		return error_set(err, -EIO, "row %u's output differs from the CPU's by %.2g", row, output);
	return 0;
}

static int compare_health(const struct router_health *actual, const struct router_health *expected, struct error *err)
{
	if (actual->rows != expected->rows ||
	    (expected->rows &&
	     !(relative_error(actual->probability, expected->probability, PROBE_EXPERTS) <= ROUTER_TOLERANCE)))
		return error_set(err, -EIO, "the router's health differs from the CPU's");
	return 0;
}

static int run_pass(struct probe *p, struct probe_pass pass, struct error *err)
{
	struct segment on_cpu = segment_at((uintptr_t)&p->expected, pass.op, pass.rows);
	struct segment on_gpu = segment_at(p->actual.address, pass.op, pass.rows);
	const struct backend_adapter *cpu_adapters[LAYER_ROWS] = { p->cpu_adapter },
				     *gpu_adapters[LAYER_ROWS] = { &p->adapter.base };

	if (op_table[pass.op].is_whole) {
		on_cpu.adapters = cpu_adapters;
		on_gpu.adapters = gpu_adapters;
	}
	pass.plan.tactic = p->tactic;
	on_gpu.x.dtype = pass.narrow ? DTYPE_BF16 : DTYPE_F32;
	fill_inputs(p, &pass);
	int r = context_run(p->cpu_context, p->cpu_layer, &on_cpu, 1, err);
	if (r == 0)
		r = cuda_batch_run(&p->gpu, &p->scratch, &p->layer, &on_gpu, 1, &pass.plan, err);
	for (uint32_t row = 0; r == 0 && row < pass.rows; row++)
		r = compare_row(p, row, err);
	if (r == 0)
		r = compare_health(&on_gpu.health, &on_cpu.health, err);
	if (r < 0)
		error_prefix(err, "%s", pass.name);
	return r;
}

/* Nearly fills one token tile, and adds tiles of one row until the first GEMM has more steps than its ring has stages.
 * Only then is a stage released and filled again. */
static struct probe_pass gemm_pass(const struct probe *p, enum gemm_tile tile)
{
	const enum kernel kernel = plan_gemm_kernel(p->tactic, p->choice.layout, tile);
	const struct kernel_info *info = &kernel_table[kernel];
	const uint32_t stages = plan_launch(kernel, 1, &p->gpu.properties.limits).stages;
	const uint32_t tile_steps =
		DIV_ROUND_UP(p->made_up.hidden, PACK_TILE * HOPPER_K_TILES(p->choice.layout, info->tokens));
	const uint32_t lone_rows = info->resident_blocks ? stages / tile_steps : 0;
	const uint32_t rows = MIN(info->tokens - 1 + lone_rows, MAX_ROWS);

	return (struct probe_pass){
		info->name, OP_EXPERTS, rows, { .routes_apart = tile > GEMM_TILE_32, .routed = tile }, lone_rows
	};
}

/* Both routing kernels have one loop for narrow rows and one for any others. */
static int run_router_passes(struct probe *p, struct error *err)
{
	int r = 0;

	for (uint32_t i = 0; r == 0 && i < 4; i++) {
		const bool apart = i / 2;

		r = run_pass(p,
			     (struct probe_pass){ kernel_table[apart ? KERNEL_ROUTER : KERNEL_ROUTE].name,
						  OP_ROUTE,
						  ROUTE_ROWS,
						  { .routes_apart = apart },
						  .narrow = i % 2 },
			     err);
	}
	return r;
}

/* The whole layer on the smallest tiles, then each larger tile by itself. The whole layer's adapter keeps its two GEMMs
 * apart, so the fused tactic needs a pass on the smallest tile too. */
static int run_passes(struct probe *p, struct error *err)
{
	const bool whole = !LAYOUT_IS_QUANTIZED(p->choice.layout);
	const enum gemm_tile first_tile = whole && p->tactic != TACTIC_FUSED;
	int r = whole ? run_pass(p, (struct probe_pass){ "a whole layer", OP_LAYER, LAYER_ROWS }, err) : 0;

	if (r == 0 && whole)
		r = run_router_passes(p, err);
	for (enum gemm_tile tile = first_tile; r == 0 && tile <= plan_last_tile(p->tactic, 1U << p->choice.layout);
	     tile++)
		r = run_pass(p, gemm_pass(p, tile), err);
	return r;
}

/* An adapter on its first row makes a batch round with moe_transform. The other rows must get the same bits without. */
static int run_rounding_pass(struct probe *p, struct probe_pass pass, struct error *err)
{
	const struct backend_adapter *adapters[MAX_ROWS] = { &p->adapter.base };
	struct segment segment = segment_at(p->actual.address, pass.op, pass.rows);
	struct tensors *actual = p->actual.host;

	pass.plan.tactic = p->tactic;
	fill_inputs(p, &pass);
	int r = cuda_batch_run(&p->gpu, &p->scratch, &p->layer, &segment, 1, &pass.plan, err);
	p->expected = *actual;
	segment.adapters = adapters;
	if (r == 0)
		r = cuda_batch_run(&p->gpu, &p->scratch, &p->layer, &segment, 1, &pass.plan, err);
	if (r == 0 && memcmp((void *)actual->y[1], (void *)p->expected.y[1], (pass.rows - 1) * sizeof *actual->y) != 0)
		return error_set(err, -EIO, "%s rounds its output otherwise than moe_transform", pass.name);
	return r;
}

/* A few rows on each tile are enough for those. */
static int run_rounding_passes(struct probe *p, struct error *err)
{
	int r = 0;

	for (enum gemm_tile tile = 0; r == 0 && tile <= plan_last_tile(p->tactic, 1U << LAYOUT_FP8); tile++)
		r = run_rounding_pass(
			p, (struct probe_pass){ gemm_pass(p, tile).name, OP_EXPERTS, ROUTE_ROWS, { .routed = tile } },
			err);
	return r;
}

/* Runs the layout's GEMMs and, for a layout of floats, every other kernel too. */
static int check(const struct gpu *gpu, enum tactic tactic, struct probe_choice choice, struct error *err)
{
	struct probe *p = calloc(1, sizeof *p);
	if (!p)
		return error_no_memory(err);

	p->gpu = *gpu;
	p->gpu.properties.limits.multiprocessors = 1;
	p->tactic = tactic;
	p->choice = choice;
	probe_describe(&p->made_up, choice);
	int r = load_on_cpu(p, err);
	if (r == 0)
		r = load_on_gpu(p, err);
	if (r == 0)
		r = choice.rounds_down ? run_rounding_passes(p, err) : run_passes(p, err);
	if (r < 0)
		error_prefix(err, "%s failed the self-check of its kernels", gpu->properties.name);
	probe_close(p);
	free(p);
	return r;
}

/* The native FP8 kernels have a second loop, for uniform scales, and can round their output. */
static int check_choice(const struct gpu *gpu, enum tactic tactic, struct probe_choice choice, struct error *err)
{
	int r = check(gpu, tactic, choice, err);

	if (choice.layout != LAYOUT_FP8 || tactic < TACTIC_WGMMA)
		return r;
	choice.uniform = true;
	if (r == 0)
		r = check(gpu, tactic, choice, err);
	choice.rounds_down = true;
	return r < 0 ? r : check(gpu, tactic, choice, err);
}

/* Gathers two rows in reverse, and adds them back as they then stand. So each becomes the sum of both. */
static int check_moves(const struct gpu *gpu, struct error *err)
{
	struct rows {
		float spread[2][PROBE_HIDDEN], packed[2][PROBE_HIDDEN];
		uint32_t numbers[3];
	};
	struct memory pinned;

	int r = gpu_alloc_pinned(sizeof(struct rows), &pinned, err);
	if (r < 0)
		return r;

	struct rows *rows = pinned.host;
	struct row_move moves[2] = { {
		{ DTYPE_F32, pinned.address, sizeof *rows->spread },
		{ DTYPE_F32, pinned.address + offsetof(struct rows, packed), sizeof *rows->packed },
		pinned.address + offsetof(struct rows, numbers),
		2,
		PROBE_HIDDEN,
	} };

	moves[1] = moves[0];
	moves[1].numbers += sizeof *rows->numbers;
	moves[1].add = true;
	*rows = (struct rows){ .numbers = { 1, 0, 1 } };
	for (uint32_t i = 0; i < 2 * PROBE_HIDDEN; i++)
		rows->spread[i % 2][i / 2] = noise_value(i % 2, i / 2);
	r = gpu_move_rows(gpu, moves, ARRAY_SIZE(moves), err);
	for (uint32_t i = 0; r == 0 && i < 2 * PROBE_HIDDEN; i++)
		if (rows->spread[i % 2][i / 2] != noise_value(0, i / 2) + noise_value(1, i / 2))
			r = error_set(err, -EIO,
				      "%s failed the self-check of its kernels: moe_move's sums differ from the CPU's",
				      gpu->properties.name);
	gpu_free(&pinned);
	return r;
}

int cuda_self_check(struct checked *checked, const struct gpu *gpu, const struct shape *shape, enum router_score score,
		    enum tactic tactic, struct error *err)
{
	const enum layout floats = shape->compute == DTYPE_F16 ? LAYOUT_F16 : LAYOUT_BF16;

	for (enum layout layout = 0; layout < LAYOUT_COUNT; layout++) {
		const uint32_t router = layout == floats ? 1U << (2 * score + shape->wide_router) : 0;
		const uint32_t needed = LAYOUT_IS_QUANTIZED(layout) ? shape->scalings[layout] : router;
		uint32_t *passed = &checked->passed[tactic][layout];

		while (needed & ~*passed) {
			const uint32_t bit = __builtin_ctz(needed & ~*passed);

			int r = check_choice(
				gpu, tactic,
				(struct probe_choice){ layout, router ? SCALING_LONG : bit, score, shape->wide_router },
				err);
			if (r < 0)
				return r;
			*passed |= 1U << bit;
		}
	}
	return shape->width ? 0 : check_moves(gpu, err); /* Only a layer without its routed experts needs those. */
}
