#include "kernels/check.h"

#include <math.h>
#include <stdlib.h>

#include "common/util.h"

#define GROUP_UNIT 16
#define E4M3_ROUNDING_GROUP 128
#define NVFP4_ROUNDING_GROUP 16

static int check_range(const char *what, uint32_t value, uint32_t most, struct error *err)
{
	if (value < 1 || value > most)
		return error_set(err, -EINVAL, "%s is %u, but must be from 1 to %u", what, value, most);
	return 0;
}

static int check_finite(const char *what, float value, struct error *err)
{
	return isfinite(value) ? 0 : error_set(err, -EINVAL, "%s is %g, but must be finite", what, value);
}

static int check_not_negative(const char *what, float value, struct error *err)
{
	if (value < 0)
		return error_set(err, -EINVAL, "%s is %g, but must not be negative", what, value);
	return check_finite(what, value, err);
}

static int check_known(const char *what, unsigned value, unsigned last, struct error *err)
{
	return value <= last ? 0 : error_set(err, -EINVAL, "%s %u is unknown", what, value);
}

/* ---- Matrices ---- */

static int check_rounding(const struct rounding *rounding, uint32_t cols, struct error *err)
{
	enum rounding_kind kind = rounding->kind;
	bool has_scale = kind == ROUNDING_E4M3_STATIC || kind == ROUNDING_NVFP4;

	if (has_scale && !(rounding->scale > 0 && isfinite(rounding->scale)))
		return error_set(err, -EINVAL, "the activation scale is %g, but must be positive and finite",
				 rounding->scale);
	if (kind == ROUNDING_E4M3_DYNAMIC && rounding->group != cols && rounding->group != E4M3_ROUNDING_GROUP)
		return error_set(err, -EINVAL, "FP8 activations come in groups of %d or of all %u inputs, not of %u",
				 E4M3_ROUNDING_GROUP, cols, rounding->group);
	if (kind == ROUNDING_NVFP4 && rounding->group != NVFP4_ROUNDING_GROUP)
		return error_set(err, -EINVAL, "NVFP4 activations come in groups of %d, not of %u",
				 NVFP4_ROUNDING_GROUP, rounding->group);
	return check_known("rounding", kind, ROUNDING_NVFP4, err);
}

static int check_input_order(const uint32_t *order, uint32_t cols, struct error *err)
{
	bool *seen = calloc(cols, sizeof *seen);
	uint32_t col = 0;

	if (!seen)
		return error_no_memory(err);
	while (col < cols && order[col] < cols && !seen[order[col]])
		seen[order[col++]] = true;
	free(seen);

	if (col < cols)
		return error_set(err, -EINVAL, "the input order is no permutation of %u: column %u takes input %u",
				 cols, col, order[col]);
	return 0;
}

static int check_offsets_and_multipliers(const struct quantization *q, uint32_t cols, struct error *err)
{
	const enum coding coding = q->coding;

	if (q->scale_type != SCALE_F16 || q->asymmetric || (q->group != 16 && q->group != 32) || cols % q->group)
		return error_set(
			err, -EINVAL,
			"offsets and multipliers need F16 scales, no zero points, and whole groups of 16 or 32");
	if (q->has_offsets && coding != CODING_UINT2 && coding != CODING_UINT4 && coding != CODING_UINT5)
		return error_set(err, -EINVAL, "only integers of 2, 4 or 5 bits can have offsets");
	if (q->has_multipliers && (coding == CODING_E2M1 || coding_bits(coding) == 8))
		return error_set(err, -EINVAL, "E2M1 and 8-bit weights cannot have multipliers");
	if (q->has_multipliers && cols % SUPERGROUP)
		return error_set(err, -EINVAL, "a row with multipliers has %u columns, but needs a multiple of %d",
				 cols, SUPERGROUP);
	return 0;
}

static int check_quantization(const struct matrices *stack, const struct quantization *q, struct error *err)
{
	if (q->coding == CODING_FLOAT)
		return 0;
	if (check_known("coding", q->coding, N_CODINGS - 1, err) < 0 ||
	    check_known("scale type", q->scale_type, SCALE_E8M0, err) < 0 ||
	    check_finite("the outer scale", q->outer_scale, err) < 0 ||
	    check_rounding(&q->rounding, stack->cols, err) < 0)
		return -EINVAL;
	if (q->group != stack->cols && (q->group == 0 || q->group % GROUP_UNIT || q->group > LAYER_MAX_WIDTH))
		return error_set(err, -EINVAL, "a scale covers %u columns, but must cover all %u or a multiple of %d",
				 q->group, stack->cols, GROUP_UNIT);
	if (q->asymmetric && q->coding != CODING_UINT8 && q->coding != CODING_UINT4)
		return error_set(err, -EINVAL, "only integer weights of 4 or 8 bits can have zero points");
	if ((q->has_offsets || q->has_multipliers) && check_offsets_and_multipliers(q, stack->cols, err) < 0)
		return -EINVAL;
	if (!stack->read_groups)
		return error_set(err, -EINVAL, "the scales are missing");
	return q->input_order ? check_input_order(q->input_order, stack->cols, err) : 0;
}

static int check_stack(const char *what, const struct matrices *stack, uint32_t count, uint32_t rows, uint32_t cols,
		       struct error *err)
{
	if (!stack->read)
		return error_set(err, -EINVAL, "the %s weights are missing", what);
	if (!dtype_is_float(stack->dtype))
		return error_set(err, -EINVAL, "the %s weights are not BF16, F16 or F32", what);
	if (stack->rows != rows || stack->cols != cols)
		return error_set(err, -EINVAL, "the %s weights are %u x %u, but should be %u x %u", what, stack->rows,
				 stack->cols, rows, cols);

	for (uint32_t i = 0; i < count; i++) {
		int r = check_quantization(stack, matrix_quantization(stack, i), err);
		if (r < 0) {
			error_prefix(err, "%s matrix %u", what, i);
			return r;
		}
	}
	return 0;
}

static int check_float_stack(const char *what, const struct matrices *stack, uint32_t count, uint32_t rows,
			     uint32_t cols, struct error *err)
{
	for (uint32_t i = 0; i < count; i++)
		if (matrix_quantization(stack, i)->coding != CODING_FLOAT)
			return error_set(err, -EINVAL, "the %s weights cannot be quantized", what);
	return check_stack(what, stack, count, rows, cols, err);
}

/* ---- Layers ---- */

static int check_activation(const struct activation *activation, struct error *err)
{
	if (check_known("activation", activation->kind, ACTIVATION_SITU, err) < 0 ||
	    check_finite("the activation's alpha", activation->alpha, err) < 0 ||
	    check_finite("the activation's beta", activation->beta, err) < 0)
		return -EINVAL;
	if (!(activation->limit > 0))
		return error_set(err, -EINVAL, "the activation's limit is %g, but must be positive", activation->limit);
	if (activation->kind == ACTIVATION_SITU)
		return activation->alpha > 0 && activation->beta == 0
			       ? 0
			       : error_set(err, -EINVAL, "SiTU takes a positive alpha and no beta");
	if (activation->kind != ACTIVATION_SWIGLU && (activation->alpha != 1 || activation->beta != 0))
		return error_set(err, -EINVAL, "only SwiGLU takes an alpha or a beta");
	if (activation->kind > ACTIVATION_SWIGLU_STEP && activation->limit != INFINITY)
		return error_set(err, -EINVAL, "only the SwiGLU activations take a limit");
	return 0;
}

static int check_gate(const struct experts *experts, uint32_t hidden, bool gated, struct error *err)
{
	if (!gated && (experts->gate.read || experts->gate_bias))
		return error_set(err, -EINVAL, "the experts have a gate, but the activation takes none");
	if (!gated)
		return 0;

	int r = check_stack("gate", &experts->gate, experts->count, experts->width, hidden, err);
	if (r < 0)
		return r;
	if (experts->gate.dtype != experts->up.dtype)
		return error_set(err, -EINVAL, "the gate weights are %s, but the up weights are %s",
				 dtype_name(experts->gate.dtype), dtype_name(experts->up.dtype));
	if (!experts->gate_bias != !experts->up_bias)
		return error_set(err, -EINVAL, "the gate and up weights must both have a bias, or neither");
	return 0;
}

static int check_experts(const struct experts *experts, uint32_t max_count, uint32_t hidden, bool gated,
			 struct error *err)
{
	if (check_range("the number of experts", experts->count, max_count, err) < 0 ||
	    check_range("the expert width", experts->width, LAYER_MAX_WIDTH, err) < 0)
		return -EINVAL;

	int r = check_stack("up", &experts->up, experts->count, experts->width, hidden, err);
	if (r == 0)
		r = check_gate(experts, hidden, gated, err);
	if (r == 0)
		r = check_stack("down", &experts->down, experts->count, hidden, experts->width, err);
	return r;
}

static int check_groups(const struct router *router, uint32_t experts, struct error *err)
{
	if (router->n_groups < 1 || experts % router->n_groups)
		return error_set(err, -EINVAL, "%u experts do not form %u equal groups", experts, router->n_groups);

	uint32_t group_size = experts / router->n_groups;

	if (check_range("top_groups", router->top_groups, router->n_groups, err) < 0 ||
	    check_range("group_leaders", router->group_leaders, MIN(group_size, 2), err) < 0)
		return -EINVAL;
	return check_range("top_k", router->top_k, MIN(router->top_groups * group_size, LAYER_MAX_TOP_K), err);
}

static int check_token_experts(const struct router *router, uint32_t experts, struct error *err)
{
	if (!router->vocabulary != !router->token_experts)
		return error_set(err, -EINVAL, "hash routing needs both a vocabulary and a table of its experts");

	for (uint64_t i = 0; i < (uint64_t)router->vocabulary * router->top_k; i++)
		if ((uint32_t)router->token_experts[i] >= experts)
			return error_set(err, -EINVAL, "token %u is routed to expert %d, but the layer has %u",
					 (uint32_t)(i / router->top_k), router->token_experts[i], experts);
	return 0;
}

static int check_router(const struct router *router, uint32_t experts, uint32_t hidden, struct error *err)
{
	if (check_float_stack("router", &router->weight, 1, experts, hidden, err) < 0 ||
	    check_known("router score", router->score, ROUTER_SPARSE_MIXER, err) < 0 ||
	    check_groups(router, experts, err) < 0 || check_finite("the routing scale", router->scale, err) < 0 ||
	    check_not_negative("the router's jitter", router->jitter, err) < 0 ||
	    check_not_negative("renormalize_epsilon", router->renormalize_epsilon, err) < 0)
		return -EINVAL;
	if (router->score == ROUTER_SPARSE_MIXER && (router->select_bias || router->n_groups > 1 || router->vocabulary))
		return error_set(err, -EINVAL, "a sparse mixer takes no selection bias, groups or hash routing");
	return check_token_experts(router, experts, err);
}

static int check_projections(const struct layer_desc *desc, struct error *err)
{
	if (desc->router.pre_norm || desc->routed.pre_norm || desc->shared.pre_norm || desc->shared.post_norm)
		return error_set(err, -EINVAL,
				 "a layer with latent projections can have no norm but that of its routed sum");

	int r = check_range("the latent size", desc->latent, LAYER_MAX_WIDTH, err);
	if (r == 0)
		r = check_stack("to_latent", &desc->to_latent, 1, desc->latent, desc->hidden, err);
	if (r == 0)
		r = check_stack("from_latent", &desc->from_latent, 1, desc->hidden, desc->latent, err);
	return r;
}

static int check_identity_experts(const struct layer_desc *desc, struct error *err)
{
	if (desc->latent || desc->routed.pre_norm)
		return error_set(err, -EINVAL,
				 "a layer with identity experts can neither project nor norm their input");
	return check_range("the number of identity experts", desc->identity_experts,
			   LAYER_MAX_EXPERTS - desc->routed.count, err);
}

static int check_shared(const struct layer_desc *desc, bool gated, struct error *err)
{
	if (desc->shared.count == 0 && (desc->shared_gate || desc->shared.pre_norm || desc->shared.post_norm))
		return error_set(err, -EINVAL, "the layer has a shared expert's gate or norm, but no shared expert");

	const struct activation activation = layer_shared_activation(desc);

	int r = check_activation(&activation, err);
	if (r == 0 && desc->shared.count)
		r = check_experts(&desc->shared, 1, desc->hidden, gated, err);
	if (r < 0)
		error_prefix(err, "shared expert");
	return r;
}

int layer_check(const struct layer_desc *desc, struct error *err)
{
	bool gated = activation_is_gated(desc->activation.kind);

	if (check_range("the hidden size", desc->hidden, LAYER_MAX_WIDTH, err) < 0 ||
	    check_activation(&desc->activation, err) < 0 ||
	    check_not_negative("norm_epsilon", desc->norm_epsilon, err) < 0)
		return -EINVAL;

	int r = desc->latent ? check_projections(desc, err) : 0;
	if (r == 0)
		r = !layer_holds_experts(desc)
			    ? check_range("the number of experts", desc->routed.count, LAYER_MAX_EXPERTS, err)
			    : check_experts(&desc->routed, LAYER_MAX_EXPERTS, layer_expert_hidden(desc), gated, err);
	if (r == 0 && desc->identity_experts)
		r = check_identity_experts(desc, err);
	if (r == 0)
		r = check_router(&desc->router, layer_experts(desc), desc->hidden, err);
	if (r == 0)
		r = check_shared(desc, gated, err);
	return r;
}

struct layer_sizes layer_sizes(const struct layer_desc *desc)
{
	return (struct layer_sizes){
		.hidden = desc->hidden,
		.expert_hidden = layer_expert_hidden(desc),
		.experts = layer_experts(desc),
		.top_k = desc->router.top_k,
		.width = desc->routed.width,
		.shared_width = desc->shared.count ? desc->shared.width : 0,
		.vocabulary = desc->router.vocabulary,
		.identity_experts = desc->identity_experts,
		.gated = activation_is_gated(desc->activation.kind),
	};
}

/* ---- Adapters ---- */

/* Of a stack of `count` matrices, which may be none. */
static int check_update(const struct update *update, uint32_t count, uint32_t rows, uint32_t cols, struct error *err)
{
	if (count == 0)
		return error_set(err, -EINVAL, "the layer has no such matrix");
	if (check_range("the rank", update->rank, ADAPTER_MAX_RANK, err) < 0 ||
	    check_float_stack("A", &update->a, count, update->rank, cols, err) < 0 ||
	    check_float_stack("B", &update->b, count, rows, update->rank, err) < 0)
		return -EINVAL;
	if (!update->factor)
		return error_set(err, -EINVAL, "the factors are missing");
	for (uint32_t i = 0; i < count; i++)
		if (check_finite("a factor", update->factor[i], err) < 0)
			return -EINVAL;
	return 0;
}

int adapter_check(const struct layer_sizes *layer, const struct adapter_desc *desc, struct error *err)
{
	const uint32_t experts = experts_with_weights(layer);
	uint32_t shared = layer->shared_width ? 1 : 0;
	const struct {
		const char *name;
		const struct update *update;
		uint32_t count, rows, cols;
	} targets[] = {
		{ "gate", &desc->routed.gate, layer->gated ? experts : 0, layer->width, layer->expert_hidden },
		{ "up", &desc->routed.up, experts, layer->width, layer->expert_hidden },
		{ "down", &desc->routed.down, experts, layer->expert_hidden, layer->width },
		{ "shared gate", &desc->shared.gate, layer->gated ? shared : 0, layer->shared_width, layer->hidden },
		{ "shared up", &desc->shared.up, shared, layer->shared_width, layer->hidden },
		{ "shared down", &desc->shared.down, shared, layer->hidden, layer->shared_width },
	};

	for (size_t i = 0; i < ARRAY_SIZE(targets); i++) {
		if (targets[i].update->rank &&
		    check_update(targets[i].update, targets[i].count, targets[i].rows, targets[i].cols, err) < 0) {
			error_prefix(err, "the adapter's %s update", targets[i].name);
			return -EINVAL;
		}
	}
	return 0;
}
