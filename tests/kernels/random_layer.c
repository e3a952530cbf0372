#include "tests/kernels/random_layer.h"

#include <math.h>

#include "common/util.h"
#include "tests/kernels/allocate.h"

#define BIAS_DEVIATION 0.3f
#define SELECT_BIAS_DEVIATION 0.05f
#define NORM_EPSILON 1e-6f
#define GAP_EVERY 3

/* Keeps an adapter from repeating the numbers of the layer that has its seed. */
#define ADAPTER_SALT UINT64_C(0xada97e5)

/* ---- Layers ---- */

struct random_layer {
	struct layer_desc desc;
	struct random_pool pool;
};

struct random_pool *random_layer_pool(struct layer_desc *layer)
{
	return &container_of(layer, struct random_layer, desc)->pool;
}

static struct router make_router(struct random_pool *pool, const struct random_layer_options *options)
{
	struct router router = {
		.weight = random_stack(pool, options->dtype, options->experts, options->hidden),
		.score = ROUTER_SOFTMAX,
		.top_k = options->top_k,
		.renormalize = true,
		.scale = 1,
		.n_groups = 1,
		.top_groups = 1,
		.group_leaders = 1,
		.vocabulary = options->vocabulary,
	};

	if (options->biases)
		router.logit_bias = random_vector(pool, options->experts, BIAS_DEVIATION);
	if (options->select_bias)
		router.select_bias = random_vector(pool, options->experts, SELECT_BIAS_DEVIATION);
	if (options->expert_scale)
		router.expert_scale = random_factors(pool, options->experts);
	if (options->norms)
		router.pre_norm = random_factors(pool, options->hidden);
	if (options->vocabulary) {
		size_t n = (size_t)options->vocabulary * options->top_k;
		int32_t *table = random_pool_allocate(pool, n * sizeof *table);

		for (size_t i = 0; i < n; i++)
			table[i] = (int32_t)(random_next(&pool->state) % options->experts);
		router.token_experts = table;
	}
	return router;
}

static struct experts make_experts(struct random_pool *pool, const struct random_layer_options *options, uint32_t count,
				   uint32_t width, uint32_t hidden)
{
	struct experts experts = { .count = count, .width = width };
	bool gated = activation_is_gated(options->activation);

	if (gated)
		experts.gate = random_stack(pool, options->dtype, width, hidden);
	experts.up = random_stack(pool, options->dtype, width, hidden);
	experts.down = random_stack(pool, options->dtype, hidden, width);
	if (options->biases) {
		if (gated)
			experts.gate_bias = random_vector(pool, (size_t)count * width, BIAS_DEVIATION);
		experts.up_bias = random_vector(pool, (size_t)count * width, BIAS_DEVIATION);
		experts.down_bias = random_vector(pool, (size_t)count * hidden, BIAS_DEVIATION);
	}
	if (options->norms) {
		experts.pre_norm = random_factors(pool, hidden);
		experts.post_norm = random_factors(pool, hidden);
	}
	return experts;
}

static void quantize(struct layer_desc *desc, const struct random_format *formats, size_t n_formats)
{
	uint32_t count = desc->routed.count;
	const struct {
		struct matrices *stack;
		uint32_t count;
	} targets[] = {
		{ &desc->routed.gate, count }, { &desc->routed.up, count }, { &desc->routed.down, count },
		{ &desc->shared.gate, 1 },     { &desc->shared.up, 1 },	    { &desc->shared.down, 1 },
		{ &desc->to_latent, 1 },       { &desc->from_latent, 1 },
	};

	for (size_t i = 0; i < ARRAY_SIZE(targets); i++)
		if (targets[i].stack->read)
			random_quantize(random_layer_pool(desc), targets[i].stack, targets[i].count, formats, n_formats,
					i);
}

struct layer_desc *random_layer_create(const struct random_layer_options *options)
{
	struct random_layer *layer = allocate(1, sizeof *layer);
	struct layer_desc *desc = &layer->desc;
	struct random_pool *pool = &layer->pool;

	pool->state = options->seed;
	desc->hidden = options->hidden;
	desc->latent = options->latent;
	desc->norm_epsilon = options->norms ? NORM_EPSILON : 0;
	desc->activation = (struct activation){ .kind = options->activation, .alpha = 1, .limit = INFINITY };
	desc->router = make_router(pool, options);
	desc->identity_experts = options->identity_experts;
	desc->routed = make_experts(pool, options, options->experts - options->identity_experts, options->width,
				    layer_expert_hidden(desc));
	if (options->shared_width)
		desc->shared = make_experts(pool, options, 1, options->shared_width, options->hidden);
	if (options->shared_gate)
		desc->shared_gate = random_vector(pool, options->hidden, 1 / sqrtf((float)options->hidden));
	if (options->latent) {
		desc->to_latent = random_stack(pool, options->dtype, options->latent, options->hidden);
		desc->from_latent = random_stack(pool, options->dtype, options->hidden, options->latent);
	}
	if (options->n_formats)
		quantize(desc, options->formats, options->n_formats);
	return desc;
}

void random_layer_free(struct layer_desc *layer)
{
	if (!layer)
		return;
	random_pool_free(random_layer_pool(layer));
	free(container_of(layer, struct random_layer, desc));
}

/* ---- Adapters ---- */

struct random_adapter {
	struct adapter_desc desc;
	struct random_pool pool;
};

static struct matrices make_half(struct random_pool *pool, const struct random_adapter_options *options, uint32_t rows,
				 uint32_t cols)
{
	return random_stack(pool, options->mixed ? DTYPE_F32 + random_next(&pool->state) % 3 : options->dtype, rows,
			    cols);
}

static struct update make_update(struct random_pool *pool, const struct random_adapter_options *options,
				 const struct matrices *base, uint32_t count, uint32_t rank)
{
	struct update update = { .rank = base->read ? rank : 0 };

	if (update.rank == 0)
		return update;

	float *factors = random_factors(pool, count);
	uint64_t first_gap = random_next(&pool->state) % GAP_EVERY;

	for (uint32_t i = 0; i < count; i++)
		factors[i] = options->gaps && i % GAP_EVERY == first_gap ? 0 : factors[i] / 2;
	update.factor = factors;
	update.a = make_half(pool, options, rank, base->cols);
	update.b = make_half(pool, options, base->rows, rank);
	return update;
}

static struct expert_updates make_updates(struct random_pool *pool, const struct random_adapter_options *options,
					  const struct experts *base, struct random_ranks ranks)
{
	struct expert_updates updates = { .up_shares_a = options->fused && base->gate.read };

	updates.gate = make_update(pool, options, &base->gate, base->count, ranks.gate);
	updates.up = make_update(pool, options, &base->up, base->count, ranks.up);
	updates.down = make_update(pool, options, &base->down, base->count, ranks.down);
	if (updates.up_shares_a) {
		updates.up.a = updates.gate.a;
		updates.up.factor = updates.gate.factor;
	}
	return updates;
}

struct adapter_desc *random_adapter_create(const struct layer_desc *layer, const struct random_adapter_options *options)
{
	struct random_adapter *adapter = allocate(1, sizeof *adapter);

	adapter->pool.state = options->seed ^ ADAPTER_SALT;
	adapter->desc.routed = make_updates(&adapter->pool, options, &layer->routed, options->routed);
	adapter->desc.shared = make_updates(&adapter->pool, options, &layer->shared, options->shared);
	return &adapter->desc;
}

void random_adapter_free(struct adapter_desc *adapter)
{
	if (!adapter)
		return;

	struct random_adapter *whole = container_of(adapter, struct random_adapter, desc);

	random_pool_free(&whole->pool);
	free(whole);
}
