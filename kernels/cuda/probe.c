#include "kernels/cuda/probe.h"

#include "common/util.h"
#include "kernels/noise.h"

#define WIDTH 37
#define GGUF_WIDTH 32
#define GROUPS 3
#define RANK 5

/* Each outer scale gives weights like the floats', so that some gates reach the clamp. */
static const struct quantization codings[LAYOUT_COUNT] = {
	[LAYOUT_E4M3] = { CODING_E4M3, .outer_scale = 0.25F },
	[LAYOUT_FP8] = { CODING_E4M3, .outer_scale = 0.25F, .rounding = { ROUNDING_E4M3_DYNAMIC, 128 } },
	[LAYOUT_UINT8] = { CODING_UINT8, .asymmetric = true, .outer_scale = 0.001F },
	[LAYOUT_UINT4] = { CODING_UINT4, .asymmetric = true, .outer_scale = 0.015F },
	[LAYOUT_E2M1] = { CODING_E2M1, .outer_scale = 0.025F },
};

static const struct {
	enum scale_type type;
	uint32_t group;
	struct rounding rounding;
} scales[SCALING_COUNT] = {
	[SCALING_ANY] = { SCALE_F32, 16 },
	[SCALING_LONG] = { SCALE_F32, 128 },
	[SCALING_F16] = { SCALE_F16, 32 },
	[SCALING_BF16] = { SCALE_BF16, 32 },
	[SCALING_E8M0] = { SCALE_E8M0, 32 },
	[SCALING_MXFP4] = { SCALE_E8M0, 32 },
	[SCALING_NVFP4] = { SCALE_E4M3, 16 },
	[SCALING_MXFP4_ROUNDED] = { SCALE_E8M0, 32, { ROUNDING_E4M3_DYNAMIC, 128 } },
	[SCALING_NVFP4_ROUNDED] = { SCALE_E4M3, 16, { ROUNDING_E4M3_DYNAMIC, 128 } },
};

/* The gate and up matrices have multipliers, and the down matrix has none. Each has its own outer scale. */
static const struct {
	enum coding coding;
	uint32_t group;
	bool has_offsets;
	float outer_scales[2];
} gguf_types[SCALING_COUNT] = {
	[SCALING_ANY] = { CODING_UINT5, 16, true, { 1e-4F, 0.008F } },
	[SCALING_Q2_K] = { CODING_UINT2, 16, true, { 1e-3F, 0.06F } },
	[SCALING_Q3_K] = { CODING_UINT3, 16, false, { 5e-4F, 0.03F } },
	[SCALING_Q4_K] = { CODING_UINT4, 32, true, { 2e-4F, 0.015F } },
	[SCALING_Q5_0] = { CODING_UINT5, 32, false, { 1e-4F, 0.008F } },
	[SCALING_Q5_K] = { CODING_UINT5, 32, true, { 1e-4F, 0.008F } },
	[SCALING_Q6_K] = { CODING_UINT6, 16, false, { 5e-5F, 0.004F } },
	[SCALING_IQ4_XS] = { CODING_NL4, 32, false, { 1.5e-5F, 0.001F } },
};

/* The down matrix's input differs from the CPU's in the last bits, which rounding would magnify. */
static struct quantization format_for(struct probe_choice choice, bool down)
{
	struct quantization q = codings[choice.layout];

	if (choice.layout == LAYOUT_GGUF)
		return (struct quantization){
			gguf_types[choice.scaling].coding,
			SCALE_F16,
			gguf_types[choice.scaling].group,
			.outer_scale = gguf_types[choice.scaling].outer_scales[down],
			.has_offsets = gguf_types[choice.scaling].has_offsets,
			.has_multipliers = !down,
		};
	q.scale_type = scales[choice.scaling].type;
	q.group = scales[choice.scaling].group;
	if (choice.layout != LAYOUT_FP8)
		q.rounding = scales[choice.scaling].rounding;
	if (down && !choice.rounds_down)
		q.rounding = (struct rounding){ ROUNDING_NONE };
	return q;
}

/* An expert's rows all have the same scales. */
static int read_uniform_groups(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows,
			       struct weight_group *out, struct error *err)
{
	const uint32_t groups = DIV_ROUND_UP(stack->cols, stack->quantization[index].group);

	for (uint32_t i = 0; i < n_rows * groups; i++) {
		const float noise = noise_value((uintptr_t)stack->source, index * groups + i % groups);

		out[i] = (struct weight_group){ 1 + noise / 2 };
	}
	return 0;
}

static struct experts noise_experts(const struct probe_layer *p, enum dtype dtype, uint32_t count, uint32_t seed)
{
	const struct quantization *quantization = p->quantization->coding == CODING_FLOAT ? NULL : p->quantization;
	const uint32_t hidden = p->hidden, width = p->width;

	return (struct experts){
		.count = count,
		.width = width,
		.gate = noise_matrices(dtype, quantization, width, hidden, seed),
		.up = noise_matrices(dtype, quantization, width, hidden, seed + 1),
		.down = noise_matrices(dtype, quantization ? p->down_quantization : NULL, hidden, width, seed + 2),
		.gate_bias = p->noise + seed,
		.up_bias = p->noise + seed + 1,
		.down_bias = p->noise + seed + 2,
	};
}

static struct router noise_router(const struct probe_layer *p, enum dtype dtype, enum router_score score)
{
	const bool mixes = score == ROUTER_SPARSE_MIXER;

	return (struct router){
		.weight = noise_matrices(dtype, NULL, PROBE_EXPERTS, p->hidden, 30),
		.logit_bias = p->noise + 30,
		.select_bias = mixes ? NULL : p->noise + 40,
		.score = score,
		.jitter = mixes ? 0.1F : 0,
		.top_k = PROBE_TOP_K,
		.renormalize = true,
		.scale = 2.5F,
		.n_groups = mixes ? 1 : GROUPS,
		.top_groups = mixes ? 1 : GROUPS - 1,
		.group_leaders = mixes ? 1 : 2,
	};
}

void probe_describe(struct probe_layer *p, struct probe_choice choice)
{
	const enum dtype dtype = choice.layout == LAYOUT_F16 ? DTYPE_F16 : DTYPE_BF16;
	const bool gguf = choice.layout == LAYOUT_GGUF;

	p->hidden = gguf ? PROBE_MAX_HIDDEN : PROBE_HIDDEN;
	p->width = gguf ? GGUF_WIDTH : WIDTH;
	for (uint32_t i = 0; i < ARRAY_SIZE(p->noise); i++)
		p->noise[i] = noise_value(0, i) / 4;
	for (uint32_t i = 0; i < ARRAY_SIZE(p->ones); i++)
		p->ones[i] = 1;
	for (uint32_t i = 0; i < PROBE_EXPERTS; i++) {
		p->quantization[i] = format_for(choice, false);
		p->down_quantization[i] = format_for(choice, true);
	}
	p->desc = (struct layer_desc){
		.hidden = p->hidden,
		.activation = { .kind = ACTIVATION_SWIGLU, .alpha = 1.702F, .beta = 1, .limit = 2 },
		.router = noise_router(p, choice.wide_router ? DTYPE_F32 : DTYPE_BF16, choice.score),
		.routed = noise_experts(p, dtype, PROBE_EXPERTS, 10),
		.shared = noise_experts(p, dtype, 1, 20),
		.shared_gate = p->noise,
		.weigh_inputs = !LAYOUT_IS_QUANTIZED(choice.layout),
	};
	if (choice.uniform)
		p->desc.routed.gate.read_groups = p->desc.routed.up.read_groups = read_uniform_groups;
	p->desc.routed.post_norm = p->ones;
	p->adapter.routed.down = (struct update){ RANK, noise_matrices(dtype, NULL, RANK, p->width, 50),
						  noise_matrices(dtype, NULL, p->hidden, RANK, 51), p->ones };
}
