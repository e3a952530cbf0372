#include "kernels/cuda/probe.h"

#include "common/util.h"
#include "kernels/noise.h"

#define WIDTH 37
#define GGUF_WIDTH 32
#define GROUPS 3
#define RANK 5
#define SCALE_GROUP 32

/* Each outer scale gives weights like the floats', so that some gates reach the clamp. */
static const struct quantization formats[LAYOUT_COUNT] = {
	[LAYOUT_E4M3] = { CODING_E4M3, SCALE_F32, SCALE_GROUP, false, 0.25F },
	[LAYOUT_FP8] = { CODING_E4M3, SCALE_F32, 128, false, 0.25F, .rounding = { ROUNDING_E4M3_DYNAMIC, 128 } },
	[LAYOUT_UINT8] = { CODING_UINT8, SCALE_F16, SCALE_GROUP, true, 0.001F },
	[LAYOUT_UINT4] = { CODING_UINT4, SCALE_BF16, SCALE_GROUP, true, 0.015F },
	[LAYOUT_E2M1] = { CODING_E2M1, SCALE_E4M3, SCALE_GROUP, false, 0.025F },
};

#define GGUF(coding, group, outer_scale, offsets, multipliers)                                                         \
	{                                                                                                              \
		coding, SCALE_F16, group, false, outer_scale, NULL, NULL, { 0 }, offsets, multipliers                  \
	}

/* Between them, the experts have every type that takes LAYOUT_GGUF. Those with multipliers are in gate and up. */
static const struct quantization gguf_formats[PROBE_EXPERTS] = {
	GGUF(CODING_UINT2, 16, 1e-3F, true, true),  GGUF(CODING_UINT3, 16, 5e-4F, false, true),
	GGUF(CODING_UINT4, 32, 2e-4F, true, true),  GGUF(CODING_UINT5, 32, 1e-4F, true, true),
	GGUF(CODING_UINT6, 16, 5e-5F, false, true), GGUF(CODING_NL4, 32, 1.5e-5F, false, true),
};
static const struct quantization gguf_down_formats[PROBE_EXPERTS] = {
	GGUF(CODING_UINT2, 16, 0.06F, true, false),   GGUF(CODING_UINT5, 32, 0.008F, false, false),
	GGUF(CODING_UINT4, 32, 0.015F, true, false),  GGUF(CODING_UINT5, 32, 0.008F, true, false),
	GGUF(CODING_UINT6, 16, 0.004F, false, false), GGUF(CODING_NL4, 32, 0.001F, false, false),
};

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

void probe_describe(struct probe_layer *p, enum layout layout, enum router_score score)
{
	const enum dtype dtype = layout == LAYOUT_F16 ? DTYPE_F16 : DTYPE_BF16;
	const bool gguf = layout == LAYOUT_GGUF;

	p->hidden = gguf ? PROBE_MAX_HIDDEN : PROBE_HIDDEN;
	p->width = gguf ? GGUF_WIDTH : WIDTH;
	for (uint32_t i = 0; i < ARRAY_SIZE(p->noise); i++)
		p->noise[i] = noise_value(0, i) / 4;
	for (uint32_t i = 0; i < ARRAY_SIZE(p->ones); i++)
		p->ones[i] = 1;
	for (uint32_t i = 0; i < PROBE_EXPERTS; i++) {
		p->quantization[i] = gguf ? gguf_formats[i] : formats[layout];
		/* Its input differs from the CPU's in the last bits, which rounding would magnify. */
		p->down_quantization[i] =
			gguf ? gguf_down_formats[i] : formats[layout == LAYOUT_FP8 ? LAYOUT_E4M3 : layout];
	}
	p->desc = (struct layer_desc){
		.hidden = p->hidden,
		.activation = { .kind = ACTIVATION_SWIGLU, .alpha = 1.702F, .beta = 1, .limit = 2 },
		.router = noise_router(p, dtype, score),
		.routed = noise_experts(p, dtype, PROBE_EXPERTS, 10),
		.shared = noise_experts(p, dtype, 1, 20),
		.shared_gate = p->noise,
		.weigh_inputs = !LAYOUT_IS_QUANTIZED(layout),
	};
	p->desc.routed.post_norm = p->ones;
	p->adapter.routed.down = (struct update){ RANK, noise_matrices(dtype, NULL, RANK, p->width, 50),
						  noise_matrices(dtype, NULL, p->hidden, RANK, 51), p->ones };
}
