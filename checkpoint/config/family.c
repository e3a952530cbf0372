#include "checkpoint/config/family.h"

#include <math.h>

#include "common/util.h"

#define FUSED .gate_up = "experts.gate_up_proj", .up = "experts.up_proj", .down = "experts.down_proj"

static const struct mlp_layout proj = { "experts.", "gate_proj.weight", "up_proj.weight", "down_proj.weight" };
static const struct mlp_layout w123 = { "experts.", "w1.weight", "w3.weight", "w2.weight" };
static const struct mlp_layout wi_wo = { "experts.expert_", .up = "wi.weight", .down = "wo.weight" };
static const struct mlp_layout fused = { FUSED };
static const struct mlp_layout fused_transposed = { FUSED, .transposed = true };
static const struct mlp_layout fused_interleaved = { FUSED, .transposed = true, .interleaved = true };
static const struct mlp_layout granite = { .gate_up = "input_linear.weight", .down = "output_linear.weight" };
static const struct mlp_layout hybrid = {
	.gate_up = "block_sparse_moe.input_linear.weight",
	.down = "block_sparse_moe.output_linear.weight",
};
static const struct mlp_layout hybrid_fused = {
	.gate_up = "block_sparse_moe.experts.gate_up_proj",
	.down = "block_sparse_moe.experts.down_proj",
};

#define LANGUAGE_MODEL "model.language_model.layers"

#define MIXTRAL_NAMES                                                                                                  \
	.blocks = { "block_sparse_moe", "mlp" }, .layouts = { &w123, &fused, &proj },                                  \
	.experts_keys = { "num_local_experts", "num_experts" }, .width_key = "intermediate_size"

#define QWEN_NAMES .blocks = { "mlp" }, .experts_keys = { "num_experts", "num_local_experts" }
#define QWEN_SHARED                                                                                                    \
	.shared = { "shared_expert",                                                                                   \
		    { &proj },                                                                                         \
		    "shared_expert_intermediate_size",                                                                 \
		    .gate = { { "shared_expert_gate.weight" } } }

#define DEEPSEEK_SHARED(count)                                                                                         \
	.shared = { "shared_experts", { &proj }, .count_key = "n_shared_experts", .default_count = (count) }
#define DEEPSEEK_V3_ROUTER                                                                                             \
	.select_bias = { { "gate.e_score_correction_bias" } },                                                         \
	.experts_keys = { "n_routed_experts", "num_local_experts" }, .score = ROUTER_SIGMOID,                          \
	.renormalize = RENORMALIZE_DEFAULT_ON, .renormalize_epsilon = 1e-20f,                                          \
	.topk_methods = { { "noaux_tc", .group_leaders = 2 } }
#define DEEPSEEK_V3_BLOCK                                                                                              \
	.blocks = { "mlp" }, .layouts = { &proj, &fused }, .layer_rule = LAYERS_AFTER_DENSE, DEEPSEEK_SHARED(1),       \
	DEEPSEEK_V3_ROUTER

static const struct model_family families[] = {
	{
		.model_types = { "deepseek_v2" },
		.blocks = { "mlp" },
		.layouts = { &proj, &fused },
		DEEPSEEK_SHARED(2),
		.experts_keys = { "n_routed_experts", "num_experts" },
		.layer_rule = LAYERS_AFTER_DENSE,
		.renormalize = RENORMALIZE_NEVER,
		.default_scale = 1,
		.topk_methods = { { "greedy" }, { "group_limited_greedy", .group_leaders = 1 } },
	},
	{
		.model_types = { "deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k25" },
		DEEPSEEK_V3_BLOCK,
		.default_dense_layers = 3,
		.default_scale = 2.5f,
		.default_groups = 8,
		.default_top_groups = 4,
	},
	{
		.model_types = { "deepseek_v4" },
		.stack = "layers",
		.blocks = { "ffn", "mlp" },
		.layouts = { &w123, &fused },
		.select_bias = { { "gate.bias", "gate.e_score_correction_bias" } },
		.token_experts = "gate.tid2eid",
		.shared = { "shared_experts", { &w123, &proj }, .count_key = "n_shared_experts", .default_count = 1 },
		.experts_keys = { "n_routed_experts", "num_local_experts" },
		.default_hash_layers = 3,
		.score = ROUTER_SQRT_SOFTPLUS,
		.renormalize_epsilon = 1e-20f,
		.default_scale = 1.5f,
		.topk_methods = { { "noaux_tc" } },
		.activation = { ACTIVATION_SWIGLU, .limit = 10 },
	},
	{
		.model_types = { "ernie4_5_moe" },
		.blocks = { "mlp" },
		.layouts = { &proj, &fused },
		.select_bias = { { "moe_statics.e_score_correction_bias",
				   "gate.moe_statics.e_score_correction_bias" } },
		.shared = { "shared_experts", { &proj }, .count_key = "moe_num_shared_experts", .default_count = 2 },
		.experts_keys = { "moe_num_experts", "num_experts" },
		.top_k_key = "moe_k",
		.layer_rule = LAYERS_RANGE,
	},
	{
		.model_types = { "gemma4", "gemma4_text" },
		.stack = LANGUAGE_MODEL,
		.blocks = { "" },
		.members = { "experts.", "mlp.", "post_feedforward_layernorm_", "pre_feedforward_layernorm",
			     "router." },
		.routers = { "router.proj.weight" },
		.layouts = { &fused, &proj },
		.expert_scale = "router.per_expert_scale",
		.norms = { "router.scale", "pre_feedforward_layernorm_2.weight", "post_feedforward_layernorm_2.weight",
			   "pre_feedforward_layernorm.weight", "post_feedforward_layernorm_1.weight" },
		.shared = { "mlp", { &proj }, "intermediate_size" },
		.experts_keys = { "num_experts" },
		.top_k_key = "top_k_experts",
		.activation_key = "hidden_activation",
		.layer_rule = LAYERS_IF_ENABLED,
		.activation = { ACTIVATION_GEGLU_TANH },
	},
	{
		.model_types = { "generic_moe" },
		.blocks = { "mlp" },
		.layouts = { &proj, &fused },
		.logit_bias = { { "gate.bias" }, "router_bias", .off = true },
		.select_bias = { { "gate.e_score_correction_bias" }, "selection_bias", .off = true },
		.token_experts = "gate.tid2eid",
		.to_latent = "fc1_latent_proj.weight",
		.from_latent = "fc2_latent_proj.weight",
		.shared = { "shared_expert",
			    { &proj },
			    "shared_expert_intermediate_size",
			    .gate = { { "shared_expert_gate.weight" }, "shared_expert_gate", .off = true } },
		.experts_keys = { "num_experts" },
		.activation_key = "activation",
		.layer_rule = LAYERS_SPARSE_STEP,
		.renormalize = RENORMALIZE_DEFAULT_OFF,
		.renormalize_epsilon = 1e-20f,
		.default_scale = 1,
		.topk_methods = { { "greedy" },
				  { "group_limited_greedy", .group_leaders = 1 },
				  { "noaux_tc", .group_leaders = 2 } },
		.weigh_inputs = { .key = "apply_router_weight_on_input" },
		.expert_bias = { .key = "mlp_bias" },
		.generic = true,
	},
	{
		.model_types = { "glm4_moe" },
		DEEPSEEK_V3_BLOCK,
		.default_dense_layers = 1,
		.default_scale = 1,
		.default_groups = 1,
		.default_top_groups = 1,
	},
	{
		.model_types = { "glm_moe_dsa" },
		DEEPSEEK_V3_BLOCK,
		.default_dense_layers = 3,
		.default_scale = 2.5f,
		.default_groups = 1,
		.default_top_groups = 1,
	},
	{
		.model_types = { "gpt_oss" },
		.blocks = { "mlp" },
		.routers = { "router.weight" },
		.layouts = { &fused_interleaved },
		.logit_bias = { { "router.bias" } },
		.experts_keys = { "num_local_experts", "num_experts" },
		.width_key = "intermediate_size",
		.expert_bias = { true },
		.activation = { ACTIVATION_SWIGLU, .alpha = 1.702f, .beta = 1, .limit = 7 },
	},
	{
		.model_types = { "granitemoe" },
		.blocks = { "block_sparse_moe" },
		.routers = { "router.layer.weight", "router.weight" },
		.layouts = { &granite, &fused },
		.experts_keys = { "num_local_experts" },
		.width_key = "intermediate_size",
	},
	{
		.model_types = { "granitemoehybrid" },
		.blocks = { "" },
		.members = { "block_sparse_moe.", "shared_mlp." },
		.routers = { "block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight" },
		.layouts = { &hybrid, &hybrid_fused },
		.shared = { "shared_mlp", { &granite }, "shared_intermediate_size" },
		.experts_keys = { "num_local_experts" },
		.width_key = "intermediate_size",
	},
	{
		.model_types = { "lfm2_moe" },
		.blocks = { "feed_forward" },
		.layouts = { &w123, &fused },
		.select_bias = { { "expert_bias" }, "use_expert_bias" },
		.experts_keys = { "num_experts" },
		.layer_rule = LAYERS_AFTER_DENSE,
		.dense_key = "num_dense_layers",
		.default_dense_layers = 2,
		.score = ROUTER_SIGMOID,
		.renormalize = RENORMALIZE_DEFAULT_ON,
		.renormalize_epsilon = 1e-6f,
		.default_scale = 1,
	},
	{
		.model_types = { "llama4", "llama4_text" },
		.stack = "language_model.model.layers",
		.blocks = { "feed_forward" },
		.routers = { "router.weight" },
		.layouts = { &fused_transposed, &proj },
		.shared = { "shared_expert", { &proj }, .default_count = 1 },
		.experts_keys = { "num_local_experts" },
		.width_key = "intermediate_size",
		.layer_rule = LAYERS_INTERLEAVED,
		.score = ROUTER_SIGMOID,
		.renormalize = RENORMALIZE_NEVER,
		.weigh_inputs = { true },
	},
	{
		.model_types = { "minimax_m2" },
		MIXTRAL_NAMES,
		.select_bias = { { "e_score_correction_bias" } },
		.score = ROUTER_SIGMOID,
	},
	{
		.model_types = { "mixtral" },
		MIXTRAL_NAMES,
	},
	{
		.model_types = { "nemotron_h" },
		.stack = "backbone.layers",
		.blocks = { "mixer" },
		.layouts = { &proj, &fused },
		.to_latent = "fc1_latent_proj.weight",
		.from_latent = "fc2_latent_proj.weight",
		.shared = { "shared_experts", { &proj }, "moe_shared_expert_intermediate_size" },
		.activation_key = "mlp_hidden_act",
		.layer_rule = LAYERS_PATTERN,
		DEEPSEEK_V3_ROUTER,
		.default_scale = 1,
		.default_groups = 1,
		.default_top_groups = 1,
		.activation = { ACTIVATION_RELU_SQUARED },
	},
	{
		.model_types = { "olmoe" },
		QWEN_NAMES,
		.layouts = { &proj, &fused },
		.width_key = "intermediate_size",
		.renormalize = RENORMALIZE_DEFAULT_OFF,
	},
	{
		.model_types = { "phimoe" },
		MIXTRAL_NAMES,
		.routers = { "gate.weight", "router.weight" },
		.score = ROUTER_SPARSE_MIXER,
		.fixed_top_k = 2,
		.renormalize = RENORMALIZE_NEVER,
	},
	{
		.model_types = { "qwen2_moe" },
		QWEN_NAMES,
		.layouts = { &proj, &fused },
		QWEN_SHARED,
		.layer_rule = LAYERS_SPARSE_STEP,
		.renormalize = RENORMALIZE_DEFAULT_OFF,
	},
	{
		.model_types = { "qwen3_5_moe", "qwen3_5_moe_text" },
		.stack = LANGUAGE_MODEL,
		QWEN_NAMES,
		.layouts = { &fused, &proj },
		QWEN_SHARED,
	},
	{
		.model_types = { "qwen3_moe" },
		QWEN_NAMES,
		.layouts = { &proj, &fused },
		.layer_rule = LAYERS_SPARSE_STEP,
		.renormalize = RENORMALIZE_DEFAULT_OFF,
	},
	{
		.model_types = { "qwen3_next" },
		QWEN_NAMES,
		.layouts = { &proj, &fused },
		QWEN_SHARED,
		.layer_rule = LAYERS_SPARSE_STEP,
		.renormalize = RENORMALIZE_DEFAULT_ON,
	},
	{
		.model_types = { "qwen3_vl_moe", "qwen3_vl_moe_text" },
		.stack = LANGUAGE_MODEL,
		QWEN_NAMES,
		.layouts = { &fused_transposed, &fused, &proj },
		.layer_rule = LAYERS_SPARSE_STEP,
	},
	{
		.model_types = { "switch_transformers" },
		.stack = "encoder.block",
		.blocks = { "layer.1.mlp" },
		.decoder_stack = "decoder.block",
		.decoder_block = "layer.2.mlp",
		.routers = { "router.classifier.weight" },
		.layouts = { &wi_wo },
		.logit_bias = { { "router.classifier.bias" }, "router_bias", .off = true },
		.hidden_key = "d_model",
		.experts_keys = { "num_experts" },
		.width_key = "d_ff",
		.activation_key = "dense_act_fn",
		.layer_rule = LAYERS_ENCODER_DECODER,
		.fixed_top_k = 1,
		.renormalize = RENORMALIZE_NEVER,
		.activation = { ACTIVATION_RELU },
	},
};

#define DEFAULT(field, value) ((field) = (field) ? (field) : (value))

static struct model_family with_defaults(struct model_family family)
{
	DEFAULT(family.stack, "model.layers");
	DEFAULT(family.routers[0], "gate.weight");
	DEFAULT(family.hidden_key, "hidden_size");
	DEFAULT(family.width_key, "moe_intermediate_size");
	DEFAULT(family.top_k_key, "num_experts_per_tok");
	DEFAULT(family.activation_key, "hidden_act");
	DEFAULT(family.router_keys.renormalize, "norm_topk_prob");
	DEFAULT(family.router_keys.scale, "routed_scaling_factor");
	DEFAULT(family.router_keys.groups, "n_group");
	DEFAULT(family.router_keys.top_groups, "topk_group");
	DEFAULT(family.dense_key, "first_k_dense_replace");
	DEFAULT(family.topk_methods[0].name, "greedy");
	DEFAULT(family.activation.alpha, 1);
	DEFAULT(family.activation.limit, INFINITY);
	return family;
}

int family_find(const char *model_type, struct model_family *ret, struct error *err)
{
	struct name_list served = { "" };

	for (const struct model_family *family = families; family < families + ARRAY_SIZE(families); family++) {
		for (size_t i = 0; i < ARRAY_SIZE(family->model_types) && family->model_types[i]; i++) {
			if (strcmp(model_type, family->model_types[i]) == 0) {
				*ret = with_defaults(*family);
				return 0;
			}
		}
		name_list_add(&served, family->model_types[0]);
	}
	return error_set(err, -ENOTSUP, "model_type \"%.80s\" is not served; these are: %s", model_type, served.text);
}
