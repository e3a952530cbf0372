#include "checkpoint/synth/weights.h"

#include <math.h>

#include "checkpoint/layer/mlp.h"
#include "checkpoint/lora/updates.h"
#include "common/util.h"

#define ACTIVATION_RMS 0.6f /* of silu(g) * u, for unit normal g and u */
#define ACTIVATION_MAX 32.0f
#define BLOCK_SCALE 128.0f /* NVFP4's, within the range of E4M3 */
#define UPDATE_SIZE 0.25f
#define SHUFFLE_STRIDE 2147483647 /* a prime above any size */

/* Lists the tensors of one block. It keeps the first error. */
struct lister {
	struct tensor_plan *plan;
	const struct model_config *config;
	const struct scheme *scheme; /* of the experts, or NULL */
	const char *type;	     /* of floats */
	uint32_t rank;		     /* of an adapter */
	const struct gguf_mix *mix;  /* NULL unless the model is a GGUF */
	uint32_t layer;
	struct tensor_name prefix;
	struct error *err;
	int result;
};

/* A NULL name is a tensor that the layer does not have. */
static void add(struct lister *lister, const char *name, struct tensor_shape shape, struct values values)
{
	if (name && lister->result == 0)
		lister->result = tensor_plan_add(lister->plan, tensor_name("%s%s", lister->prefix.text, name).text,
						 shape, values, lister->err);
}

static void add_part(struct lister *lister, const struct weight *weight, const char *part, struct tensor_shape shape,
		     struct values values)
{
	add(lister, part ? weight_part(weight->name.text, part).text : NULL, shape, values);
}

static struct values floats(const struct lister *lister, float centre, float deviation)
{
	return (struct values){ lister->type, centre, deviation };
}

static void add_matrix(struct lister *lister, const char *name, uint32_t rows, uint32_t cols)
{
	add(lister, name, SHAPE(rows, cols), floats(lister, 0, 1 / sqrtf((float)cols)));
}

/* ---- Quantized weights ---- */

static float code_rms(enum coding coding)
{
	static const float rms[] = {
		[CODING_E4M3] = 250, [CODING_UINT8] = 73.9f, [CODING_UINT4] = 4.6f, [CODING_E2M1] = 2.9f
	};

	return rms[coding];
}

static void add_scales(struct lister *lister, const struct weight *weight, const struct scheme *scheme, float scale)
{
	const struct format *format = scheme->format;
	const struct tensor_shape shape = weight_scales(weight, scheme).shape;
	const char *part = format->scales[format == &format_fp8 && scheme->group]; /* blocks have their own name */
	const char *type = format->coding == CODING_E4M3 ? "F32" : format->transposed ? "F16" : lister->type;
	struct values values = { type, scale, scale * SCALE_SPREAD };

	if (format->outer_scale) {
		values = (struct values){ format->scale_type, BLOCK_SCALE, BLOCK_SCALE * SCALE_SPREAD };
		add_part(lister, weight, format->outer_scale, SHAPE(1),
			 (struct values){ "F32", format->outer_divides ? BLOCK_SCALE / scale : scale / BLOCK_SCALE });
	} else if (format->scale_type) {
		values = (struct values){ format->scale_type, .base = f32_bits(scale) >> 23, .mask = 1 };
	}
	add_part(lister, weight, part, shape, values);
}

static void add_input_parts(struct lister *lister, const struct weight *weight, const struct scheme *scheme)
{
	const struct format *format = scheme->format;
	float scale = ACTIVATION_MAX / E4M3_MAX / (scheme->rounding == ROUNDING_NVFP4 ? E2M1_MAX : 1);

	if (scheme->shuffled)
		add_part(lister, weight, format->group_index, SHAPE(weight->cols),
			 (struct values){ "I32", .group = weight_group(weight, scheme), .stride = SHUFFLE_STRIDE });
	if (format == &format_modelopt_int4)
		add_part(lister, weight, format->smoothing, SHAPE(weight->cols), floats(lister, 1, SCALE_SPREAD));
	if (scheme_has_input_scale(scheme))
		add_part(lister, weight, format->activation_scales[0], SHAPE(1),
			 (struct values){ "F32", format->outer_divides ? 1 / scale : scale });
}

static void add_quantized(struct lister *lister, const struct weight *weight, const struct scheme *scheme,
			  float deviation)
{
	const struct format *format = scheme->format;
	const float rms = code_rms(format->coding);

	add_part(lister, weight, format->codes, weight_values(weight, scheme).shape,
		 (struct values){ format->code_type, .deviation = rms, .mask = UINT32_MAX });
	add_scales(lister, weight, scheme, deviation / rms);
	if (scheme->has_zeros) /* GPTQ, which adds 1 to them, is mostly published symmetric */
		add_part(lister, weight, format->zeros, weight_zeros(weight, scheme).shape,
			 (struct values){ "I32", .base = 0x77777777, .mask = scheme->zero_offset ? 0 : 0x11111111 });
	add_input_parts(lister, weight, scheme);
}

/* ---- Experts ---- */

static float deviation_of(const struct mlp_weight *piece)
{
	return 1 / (sqrtf((float)piece->weight.cols) * (piece->role == ROLE_DOWN ? ACTIVATION_RMS : 1));
}

static void add_gguf_weight(struct lister *lister, const struct mlp_weight *piece)
{
	const struct weight *weight = &piece->weight;
	const struct gguf_type *type;

	lister->result = gguf_mix_choose(lister->mix, lister->layer, piece->role, weight->cols, &type, lister->err);
	add(lister, weight->name.text, weight_values(weight, NULL).shape,
	    type->dtype ? (struct values){ type->name, 0, deviation_of(piece) }
			: block_values(type, deviation_of(piece)));
}

static int add_weight(void *context, const struct mlp_weight *piece, struct error *err)
{
	struct lister *lister = context;
	const struct weight *weight = &piece->weight;
	const struct scheme *scheme = lister->scheme;

	if (scheme && weight->stacked && (scheme->shuffled || scheme->format == &format_modelopt_int4))
		return error_set(err, -ENOTSUP, "%s keeps every expert in one tensor, which this format cannot",
				 lister->config->model_type);
	if (lister->mix)
		add_gguf_weight(lister, piece);
	else if (scheme)
		add_quantized(lister, weight, scheme, deviation_of(piece));
	else
		add(lister, weight->name.text, weight_values(weight, NULL).shape,
		    floats(lister, 0, deviation_of(piece)));
	if (lister->config->expert_bias)
		add_part(lister, weight, "bias",
			 weight->stacked ? SHAPE(weight->stacked, weight->rows) : SHAPE(weight->rows),
			 floats(lister, 0, 0.1f));
	return lister->result;
}

static int add_update(void *context, const struct mlp_weight *piece, struct error *err)
{
	struct lister *lister = context;
	const struct weight *weight = &piece->weight;

	if (weight->stacked)
		return error_set(err, -ENOTSUP, "%s keeps every expert in one tensor, and synth makes no such adapter",
				 lister->config->model_type);
	add_part(lister, weight, "lora_A.weight", SHAPE(lister->rank, weight->cols),
		 floats(lister, 0, deviation_of(piece)));
	add_part(lister, weight, "lora_B.weight", SHAPE(weight->rows, lister->rank),
		 floats(lister, 0, UPDATE_SIZE / sqrtf((float)lister->rank)));
	return lister->result;
}

static void add_experts(struct lister *lister, mlp_visitor *visit)
{
	const struct model_config *config = lister->config;
	struct mlps routed = routed_mlps(config), shared = shared_mlps(config);

	/* Quantizers and PEFT prefer a module for each expert. */
	for (size_t i = 1;
	     ((lister->scheme && !lister->scheme->format->in_blocks) || lister->rank) && i < FAMILY_MAX_CHOICES; i++)
		if (!routed.layout->numbered && config->family.layouts[i] && config->family.layouts[i]->numbered)
			routed.layout = config->family.layouts[i];
	if (lister->result == 0)
		lister->result = mlps_visit(&routed, visit, lister, lister->err);
	if (lister->result == 0)
		lister->result = mlps_visit(&shared, visit, lister, lister->err);
}

/* ---- Layers ---- */

static void add_block(struct lister *lister)
{
	const struct model_config *config = lister->config;
	const struct model_family *family = &config->family;
	const struct layer_desc *layer = &config->layer;
	const struct tensor_shape per_expert = SHAPE(layer_experts(layer));
	const char *norms[] = { family->norms.routed_pre, family->norms.routed_post, family->norms.shared_pre,
				family->norms.shared_post };

	add_matrix(lister, family->routers[0], layer_experts(layer), layer->hidden);
	/* Enough to change some choices, and too little to skew the load. */
	add(lister, config->logit_bias ? family->logit_bias.names[0] : NULL, per_expert, floats(lister, 0, 0.02f));
	add(lister, config->select_bias ? family->select_bias.names[0] : NULL, per_expert,
	    (struct values){ "F32", 0, 0.002f });
	add(lister, family->expert_scale, per_expert, floats(lister, 1, SCALE_SPREAD));
	add(lister, family->norms.router, SHAPE(layer->hidden), floats(lister, sqrtf((float)layer->hidden), 0));
	for (size_t i = 0; i < ARRAY_SIZE(norms); i++)
		add(lister, norms[i], SHAPE(layer->hidden), floats(lister, 1, SCALE_SPREAD));
	add_experts(lister, add_weight);
	if (config->shared_gate)
		add_matrix(lister, family->shared.gate.names[0], 1, layer->hidden);
	if (layer->latent) {
		add_matrix(lister, family->to_latent, layer->latent, layer->hidden);
		add_matrix(lister, family->from_latent, layer->hidden, layer->latent);
	}
}

static int add_layers(struct lister lister)
{
	const struct model_config *config = lister.config;

	for (uint32_t i = 0; lister.result == 0 && i < config->layers.n_moe; i++) {
		lister.layer = config->layers.moe[i];
		lister.prefix = block_prefix(lister.rank ? ADAPTER_ROOT : "", config->family.stack, lister.layer,
					     config->family.blocks[0]);
		if (lister.rank)
			add_experts(&lister, add_update);
		else
			add_block(&lister);
	}
	return lister.result;
}

int synth_tensors(struct tensor_plan *plan, const struct model_config *config, const struct scheme *scheme,
		  enum dtype dtype, uint32_t rank, struct error *err)
{
	return add_layers((struct lister){ plan, config, scheme, dtype_name(dtype), rank, .err = err });
}

int synth_gguf_tensors(struct tensor_plan *plan, const struct model_config *config, const struct gguf_mix *mix,
		       struct error *err)
{
	return add_layers((struct lister){ plan, config, NULL, "F32", .mix = mix, .err = err });
}
