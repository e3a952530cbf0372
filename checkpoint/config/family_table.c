/* Every family that is served, as data. */
#include "checkpoint/config/family.h"
#include "checkpoint/config/family_rules.h"

#define FUSED .gate_up = "experts.gate_up_proj", .up = "experts.up_proj", .down = "experts.down_proj"

static const struct mlp_layout proj = { "experts.", "gate_proj.weight", "up_proj.weight", "down_proj.weight" };
static const struct mlp_layout w123 = { "experts.", "w1.weight", "w3.weight", "w2.weight" };
static const struct mlp_layout wi_wo = { "experts.expert_", .up = "wi.weight", .down = "wo.weight" };
static const struct mlp_layout fused = { FUSED };
static const struct mlp_layout fused_transposed = { FUSED, .transposed = true };
static const struct mlp_layout fused_interleaved = { FUSED, .transposed = true, .interleaved = true };
static const struct mlp_layout granite = { .gate_up = "input_linear.weight", .down = "output_linear.weight" };
static const struct mlp_layout joined = { .gate_up = "gate_up_proj.weight", .down = "down_proj.weight" };
/* transformers saves Hunyuan 4's gate under the name that it has for a matrix of attention. */
static const struct mlp_layout linear_gate = { NULL, "linear_gate.weight", "up_proj.weight", "down_proj.weight" };
static const struct mlp_layout moe_proj = { "moe.experts.", "gate_proj.weight", "up_proj.weight", "down_proj.weight" };
static const struct mlp_layout step = { NULL, "moe.gate_proj.weight", "moe.up_proj.weight", "moe.down_proj.weight" };
static const struct mlp_layout aria = { .gate_up = "experts.fc1.weight",
					.down = "experts.fc2.weight",
					.transposed = true };
static const struct mlp_layout dbrx = {
	NULL, "experts.mlp.w1", "experts.mlp.v1", "experts.mlp.w2", .down_transposed = true, .flat = true,
};
static const struct mlp_layout hybrid = {
	.gate_up = "block_sparse_moe.input_linear.weight",
	.down = "block_sparse_moe.output_linear.weight",
};
static const struct mlp_layout hybrid_fused = {
	.gate_up = "block_sparse_moe.experts.gate_up_proj",
	.down = "block_sparse_moe.experts.down_proj",
};
static const struct mlp_layout hybrid_proj = { "block_sparse_moe.experts.", "gate_proj.weight", "up_proj.weight",
					       "down_proj.weight" };

#define LANGUAGE_MODEL "model.language_model.layers"

#define MIXTRAL_NAMES                                                                                                  \
	.blocks = { "block_sparse_moe", "mlp" }, .layouts = { &w123, &fused, &proj },                                  \
	.experts_keys = { "num_local_experts", "num_experts" }, .width_key = "intermediate_size"

#define QWEN_NAMES .blocks = { "mlp" }, .experts_keys = { "num_experts", "num_local_experts" }
#define QWEN_SHARED                                                                                                    \
	.shared = { { "shared_expert" },                                                                               \
		    { &proj },                                                                                         \
		    "shared_expert_intermediate_size",                                                                 \
		    .gate = { { "shared_expert_gate.weight" } } }
#define UNGATED_SHARED .shared = { { "shared_expert", "shared_experts" }, { &proj }, "shared_expert_intermediate_size" }
#define COUNTED_SHARED(key, count, ...)                                                                                \
	.shared = { { "shared_experts", "shared_mlp" },                                                                \
		    { &proj },                                                                                         \
		    .count_key = (key),                                                                                \
		    .default_count = (count),                                                                          \
		    __VA_ARGS__ }
#define DEEPSEEK_SHARED(count, ...) COUNTED_SHARED("n_shared_experts", count, __VA_ARGS__)

#define MLP_AFTER_DENSE(dense)                                                                                         \
	.blocks = { "mlp" }, .layouts = { &proj, &fused }, .layer_rule = LAYERS_AFTER_DENSE,                           \
	.default_dense_layers = (dense)

/* Sigmoid scores, and groups that are ranked by their best two experts. The arguments are the defaults. */
#define GROUPED_SIGMOID(scale, groups, top_groups)                                                                     \
	.score = ROUTER_SIGMOID, .renormalize_epsilon = 1e-20f,                                                        \
	.topk_methods = { { "noaux_tc", .group_leaders = 2 } }, .default_scale = (scale), .default_groups = (groups),  \
	.default_top_groups = (top_groups)
#define DEEPSEEK_V3_NAMES                                                                                              \
	.select_bias = { { "gate.e_score_correction_bias", "gate.expert_bias", "e_score_correction_bias" } },          \
	.experts_keys = { "n_routed_experts", "num_local_experts", "num_experts" }
#define DEEPSEEK_V3_ROUTER(scale, groups, top_groups)                                                                  \
	DEEPSEEK_V3_NAMES, GROUPED_SIGMOID(scale, groups, top_groups), .renormalize = RENORMALIZE_DEFAULT_ON

#define DEEPSEEK_V2_BLOCK(dense)                                                                                       \
	MLP_AFTER_DENSE(dense), DEEPSEEK_SHARED(2, .bias_key = "mlp_bias"),                                            \
		.experts_keys = { "n_routed_experts", "num_experts" }, .renormalize = RENORMALIZE_NEVER,               \
		.default_scale = 1, .topk_methods = { { "greedy" }, { "group_limited_greedy", .group_leaders = 1 } }

#define DEEPSEEK_V4_BLOCK                                                                                              \
	.stack = "layers", .blocks = { "ffn", "mlp" }, .layouts = { &w123, &fused, &proj },                            \
	.select_bias = { { "gate.bias", "gate.e_score_correction_bias" } }, .image_bias = "gate.bias_vl",              \
	.shared = { { "shared_experts" },     { &w123, &proj },	  .count_key = "n_shared_experts",                     \
		    .may_ignore_count = true, .default_count = 1, .bias_key = "mlp_bias" },                            \
	.experts_keys = { "n_routed_experts", "num_local_experts" }, .score = ROUTER_SQRT_SOFTPLUS,                    \
	.renormalize_epsilon = 1e-20f, .default_scale = 1.5f, .topk_methods = { { "noaux_tc" } },                      \
	.activation = { ACTIVATION_SWIGLU, .limit = 10 }

#define GEMMA4_BLOCK                                                                                                   \
	.blocks = { "" }, .members = { "experts.", "mlp.", "post_feedforward_layernorm_", "pre_feedforward_layernorm", \
				       "router.",  "moe." },                                                           \
	.routers = { "router.proj.weight" }, .layouts = { &fused, &proj, &moe_proj },                                  \
	.expert_scale = "router.per_expert_scale",                                                                     \
	.norms = { "router.scale", "pre_feedforward_layernorm_2.weight", "post_feedforward_layernorm_2.weight",        \
		   "pre_feedforward_layernorm.weight", "post_feedforward_layernorm_1.weight" },                        \
	.shared = { { "mlp" }, { &proj }, "intermediate_size" }, .experts_keys = { "num_experts" },                    \
	.top_k_key = "top_k_experts", .activation_key = "hidden_activation", .activation = { ACTIVATION_GEGLU_TANH }

#define GPT_OSS_BLOCK                                                                                                  \
	.blocks = { "mlp" }, .routers = { "router.weight" }, .logit_bias = { { "router.bias" } },                      \
	.experts_keys = { "num_local_experts", "num_experts" }, .width_key = "intermediate_size",                      \
	.expert_bias = { true }, GPT_OSS_ACTIVATION
#define GPT_OSS_ACTIVATION .activation = { ACTIVATION_SWIGLU, .alpha = 1.702f, .beta = 1, .limit = 7 }

#define GRANITE_SHARED_BLOCK(width_is_optional)                                                                        \
	.blocks = { "" }, .members = { "block_sparse_moe.", "shared_mlp." },                                           \
	.routers = { "block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight" },                       \
	.layouts = { &hybrid, &hybrid_fused, &hybrid_proj },                                                           \
	.shared = { { "shared_mlp" }, { &granite }, "shared_intermediate_size", .optional = (width_is_optional) },     \
	.experts_keys = { "num_local_experts" }, .width_key = "intermediate_size"

/* Mistral's own files have no module for the block. */
#define MISTRAL4_BLOCK(dense)                                                                                          \
	.blocks = { "mlp", "" }, .members = { "experts.", "gate.", "shared_experts." },                                \
	.layouts = { &fused, &proj, &w123 },                                                                           \
	.shared = { { "shared_experts" }, { &proj, &w123 }, .count_key = "n_shared_experts", .default_count = 1 },     \
	.experts_keys = { "n_routed_experts", "num_local_experts", "num_experts" }, .layer_rule = LAYERS_AFTER_DENSE,  \
	.default_dense_layers = (dense), .renormalize_epsilon = 1e-20f,                                                \
	.topk_methods = { { "noaux_tc", .group_leaders = 2 } }, .default_scale = 1, .default_groups = 1,               \
	.default_top_groups = 1

#define KIMI_SPELLINGS                                                                                                 \
	.spellings = { { "norm_topk_prob", "moe_renormalize" },                                                        \
		       { "n_group", "num_expert_group" },                                                              \
		       { "num_experts_per_tok", "num_experts_per_token" },                                             \
		       { "n_shared_experts", "num_shared_experts" },                                                   \
		       { "scoring_func", "moe_router_activation_func" } }
#define KIMI_BLOCK                                                                                                     \
	.blocks = { "block_sparse_moe", "mlp" }, .layouts = { &w123, &fused, &proj },                                  \
	.to_latent = "routed_expert_down_proj.weight", .from_latent = "routed_expert_up_proj.weight",                  \
	.latent_norm = { { "routed_expert_norm.weight" }, "latent_moe_use_norm", .off = true },                        \
	.latent_key = "routed_expert_hidden_size", KIMI_SPELLINGS, DEEPSEEK_SHARED(1),                                 \
	.layer_rule = LAYERS_AFTER_DENSE

const struct model_family family_table[] = {
	{
		.model_types = { "afmoe" },
		MLP_AFTER_DENSE(1),
		.routers = { "router.gate.weight" },
		.select_bias = { { "expert_bias" } },
		COUNTED_SHARED("num_shared_experts", 2),
		.experts_keys = { "num_experts" },
		.router_keys.scale = "route_scale",
		.spellings = { { "scoring_func", "score_func" } },
		.fixed_keys = { { "route_norm", true } },
		.dense_key = "num_dense_layers",
		.score = ROUTER_SIGMOID,
		.renormalize_epsilon = 1e-20f,
		.default_scale = 1,
	},
	{
		.model_types = { "aria" },
		.stack = "language_model.model.layers",
		.blocks = { "mlp" },
		.routers = { "router.weight" },
		.layouts = { &aria, &fused_transposed, &proj },
		COUNTED_SHARED("moe_num_shared_experts", 2, .bias_key = "mlp_bias"),
		.experts_keys = { "moe_num_experts" },
		.width_key = "intermediate_size",
		.top_k_key = "moe_topk",
		.read_rest = read_aria_rules,
	},
	{
		.model_types = { "axk2" },
		MLP_AFTER_DENSE(1),
		DEEPSEEK_SHARED(1),
		DEEPSEEK_V3_ROUTER(2.5f, 1, 1),
	},
	{
		.model_types = { "bailing_hybrid" },
		MLP_AFTER_DENSE(2),
		DEEPSEEK_SHARED(1),
		DEEPSEEK_V3_ROUTER(2.5f, 8, 4),
		KIMI_SPELLINGS,
		.activation = { ACTIVATION_SWIGLU_STEP },
		.limits_key = "expert_swiglu_limit_list",
		.shared_limits_key = "share_expert_swiglu_limit_list",
	},
	{
		.model_types = { "bailing_moe" },
		MLP_AFTER_DENSE(1),
		COUNTED_SHARED("num_shared_experts", 1),
		DEEPSEEK_V3_NAMES,
		GROUPED_SIGMOID(1, 8, 4),
		.spellings = { { "scoring_func", "score_function" } },
		.keeps_single_weight = true,
	},
	{
		.model_types = { "beam" },
		MLP_AFTER_DENSE(3),
		DEEPSEEK_V3_ROUTER(2.5f, 8, 4),
	},
	{
		.model_types = { "cohere2_moe" },
		MLP_AFTER_DENSE(0),
		COUNTED_SHARED("num_shared_experts", 0),
		.experts_keys = { "num_experts" },
		.width_key = "intermediate_size",
		.read_rest = read_cohere_rules,
	},
	{
		.model_types = { "dbrx" },
		.stack = "transformer.blocks",
		.blocks = { "ffn" },
		.routers = { "router.layer.weight" },
		.layouts = { &dbrx },
		.section = "ffn_config",
		.layers_key = "n_layers",
		.hidden_key = "d_model",
		.experts_keys = { "moe_num_experts" },
		.width_key = "ffn_hidden_size",
		.top_k_key = "moe_top_k",
		.read_rest = read_dbrx_rules,
	},
	{
		.model_types = { "deepseek_v2", "deepseek_ocr2" },
		DEEPSEEK_V2_BLOCK(0),
	},
	{
		.model_types = { "deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k25" },
		MLP_AFTER_DENSE(3),
		DEEPSEEK_SHARED(1),
		DEEPSEEK_V3_ROUTER(2.5f, 8, 4),
	},
	{
		.model_types = { "deepseek_v4" },
		DEEPSEEK_V4_BLOCK,
		.token_experts = "gate.tid2eid",
		.default_hash_layers = 3,
	},
	{
		.model_types = { "deepseek_v41" },
		DEEPSEEK_V4_BLOCK,
		.fixed_keys = { { "gate_temp", 1 } },
		.renormalize = RENORMALIZE_DEFAULT_ON,
		.keeps_single_weight = true,
	},
	{
		.model_types = { "diffusion_gemma" },
		.stack = "model.decoder.layers",
		GEMMA4_BLOCK,
	},
	{
		.model_types = { "dots1" },
		MLP_AFTER_DENSE(0),
		DEEPSEEK_SHARED(0),
		DEEPSEEK_V3_NAMES,
		GROUPED_SIGMOID(1, 1, 1),
		.renormalize = RENORMALIZE_DEFAULT_OFF,
	},
	{
		.model_types = { "dots3_note" },
		MLP_AFTER_DENSE(1),
		DEEPSEEK_SHARED(1, .width_key = "shared_experts_intermediate_size"),
		DEEPSEEK_V3_ROUTER(1, 1, 1),
		.spellings = { { "shared_experts_intermediate_size", "moe_shared_expert_intermediate_size" } },
	},
	{
		.model_types = { "ernie4_5_moe" },
		.blocks = { "mlp" },
		.layouts = { &proj, &fused },
		.select_bias = { { "moe_statics.e_score_correction_bias",
				   "gate.moe_statics.e_score_correction_bias" } },
		COUNTED_SHARED("moe_num_shared_experts", 2, .bias_key = "use_bias"),
		.experts_keys = { "moe_num_experts", "num_experts" },
		.top_k_key = "moe_k",
		.read_rest = read_ernie_rules,
		.layer_rule = LAYERS_RANGE,
	},
	{
		.model_types = { "exaone_moe" },
		MLP_AFTER_DENSE(1),
		COUNTED_SHARED("num_shared_experts", 1),
		DEEPSEEK_V3_ROUTER(2.5f, 1, 1),
	},
	{
		.model_types = { "flint" },
		QWEN_NAMES,
		.layouts = { &proj, &fused },
		UNGATED_SHARED,
		.layer_rule = LAYERS_SPARSE_STEP,
		.default_dense_layers = 2,
		.score = ROUTER_SIGMOID,
		.renormalize = RENORMALIZE_DEFAULT_ON,
	},
	{
		.model_types = { "gemma4" },
		.stack = LANGUAGE_MODEL,
		GEMMA4_BLOCK,
		.layer_rule = LAYERS_IF_ENABLED,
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
		.shared = { { "shared_expert" },
			    { &proj },
			    "shared_expert_intermediate_size",
			    .optional = true,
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
		.model_types = { "glm4_moe", "glm4v_moe" },
		MLP_AFTER_DENSE(1),
		DEEPSEEK_SHARED(1),
		DEEPSEEK_V3_ROUTER(1, 1, 1),
	},
	{
		.model_types = { "glm4_moe_lite" },
		MLP_AFTER_DENSE(1),
		DEEPSEEK_SHARED(1),
		DEEPSEEK_V3_ROUTER(1.8f, 1, 1),
	},
	{
		.model_types = { "glm5_next" },
		.stack = LANGUAGE_MODEL,
		MLP_AFTER_DENSE(3),
		DEEPSEEK_SHARED(1),
		DEEPSEEK_V3_ROUTER(2.5f, 1, 1),
		.activation = { ACTIVATION_SWIGLU, .limit = 10 },
	},
	{
		.model_types = { "glm_moe_dsa" },
		MLP_AFTER_DENSE(3),
		DEEPSEEK_SHARED(1),
		DEEPSEEK_V3_ROUTER(2.5f, 1, 1),
	},
	{
		.model_types = { "gpt_oss" },
		GPT_OSS_BLOCK,
		.layouts = { &fused_interleaved, &proj },
	},
	{
		.model_types = { "granitemoe" },
		.blocks = { "block_sparse_moe" },
		.routers = { "router.layer.weight", "router.weight" },
		.layouts = { &granite, &fused, &proj },
		.experts_keys = { "num_local_experts" },
		.width_key = "intermediate_size",
	},
	{
		.model_types = { "granitemoehybrid" },
		GRANITE_SHARED_BLOCK(false),
	},
	{
		.model_types = { "granitemoeshared", "granitemoe_swa" },
		GRANITE_SHARED_BLOCK(true),
	},
	{
		.model_types = { "hunyuan_v1_moe" },
		.blocks = { "mlp" },
		.routers = { "gate.wg.weight" },
		.layouts = { &proj, &fused },
		.shared = { { "shared_mlp" }, { &proj } },
		.experts_keys = { "num_experts" },
		.width_key = "intermediate_size",
		.top_k_key = "moe_topk",
	},
	{
		.model_types = { "hy_v3" },
		MLP_AFTER_DENSE(1),
		.routers = { "router.gate.weight", "gate.weight" },
		.select_bias = { { "expert_bias", "e_score_correction_bias" } },
		COUNTED_SHARED("num_shared_experts", 1, .bias_key = "mlp_bias"),
		.experts_keys = { "num_experts" },
		.router_keys.scale = "router_scaling_factor",
		.fixed_keys = { { "route_norm", true } },
		.score = ROUTER_SIGMOID,
		.renormalize_epsilon = 1e-20f,
		.default_scale = 2.826f,
	},
	{
		.model_types = { "hy_v4", "hy_v4_vl" },
		MLP_AFTER_DENSE(1),
		.shared = { { "shared_experts" },
			    { &proj, &linear_gate },
			    .count_key = "n_shared_experts",
			    .default_count = 1,
			    .unclamped = true },
		DEEPSEEK_V3_ROUTER(2.827f, 1, 1),
		.activation = { ACTIVATION_SWIGLU, .limit = 10 },
	},
	{
		.model_types = { "jamba" },
		.blocks = { "feed_forward" },
		.routers = { "router.weight" },
		.layouts = { &proj, &fused },
		.experts_keys = { "num_experts" },
		.width_key = "intermediate_size",
		.layer_rule = LAYERS_PERIODIC,
		.renormalize = RENORMALIZE_NEVER,
	},
	{
		.model_types = { "kimi_k3" },
		.text_type = "kimi_linear",
		KIMI_BLOCK,
		DEEPSEEK_V3_ROUTER(1, 1, 1),
		.keeps_single_weight = true,
	},
	{
		.model_types = { "kimi_linear" },
		KIMI_BLOCK,
		DEEPSEEK_V3_ROUTER(2.446f, 1, 1),
		.default_dense_layers = 1,
	},
	{
		.model_types = { "laguna" },
		MLP_AFTER_DENSE(1),
		.select_bias = { { "experts.e_score_correction_bias", "gate.e_score_correction_bias" } },
		UNGATED_SHARED,
		.experts_keys = { "num_experts" },
		.router_keys.scale = "moe_routed_scaling_factor",
		.fixed_keys = { { "moe_router_logit_softcapping", 0 }, { "moe_apply_router_weight_on_input", false } },
		.score = ROUTER_SIGMOID,
		.default_scale = 1,
	},
	{
		.model_types = { "lara_mini" },
		QWEN_NAMES,
		.layouts = { &fused, &proj },
		UNGATED_SHARED,
		.renormalize = RENORMALIZE_DEFAULT_ON,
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
		.model_types = { "llama4" },
		.stack = "language_model.model.layers",
		.blocks = { "feed_forward" },
		.routers = { "router.weight" },
		.layouts = { &fused_transposed, &proj },
		.shared = { { "shared_expert" }, { &proj } },
		.experts_keys = { "num_local_experts" },
		.width_key = "intermediate_size",
		.layer_rule = LAYERS_INTERLEAVED,
		.score = ROUTER_SIGMOID,
		.renormalize = RENORMALIZE_NEVER,
		.weigh_inputs = { true },
	},
	{
		.model_types = { "longcat_flash", "longcat_flash_ngram" },
		.class_prefix = "LongcatFlash",
		.blocks = { "mlp" },
		.routers = { "router.classifier.weight" },
		.layouts = { &proj, &fused },
		.select_bias = { { "router.e_score_correction_bias" } },
		.layers_key = "num_layers",
		.experts_keys = { "n_routed_experts" },
		.width_key = "expert_ffn_hidden_size",
		.top_k_key = "moe_topk",
		.renormalize = RENORMALIZE_NEVER,
		.default_scale = 6,
		.identity_key = "zero_expert_num",
		.default_identity_experts = 256,
		.fixed_keys = { { "router_bias", false } }, /* vLLM adds that bias, and transformers does not */
		.read_rest = read_longcat_rules,
	},
	{
		.model_types = { "mellum" },
		MLP_AFTER_DENSE(0),
		.experts_keys = { "num_experts", "num_local_experts" },
		.renormalize = RENORMALIZE_DEFAULT_ON,
	},
	{
		.model_types = { "mimo_v2_flash", "mimo_v2" },
		MLP_AFTER_DENSE(1),
		DEEPSEEK_V3_ROUTER(1, 1, 1),
	},
	{
		.model_types = { "minicpm5_moe" },
		MLP_AFTER_DENSE(1),
		DEEPSEEK_SHARED(1),
		DEEPSEEK_V3_ROUTER(3.66f, 1, 1),
	},
	{
		.model_types = { "minimax_m2" },
		MIXTRAL_NAMES,
		.select_bias = { { "e_score_correction_bias" } },
		.score = ROUTER_SIGMOID,
	},
	{
		.model_types = { "minimax_m3", "minimax_m3_vl" },
		.stack = "language_model.model.layers",
		MIXTRAL_NAMES,
		.select_bias = { { "e_score_correction_bias", "gate.e_score_correction_bias" } },
		.shared = { { "shared_experts" }, { &proj, &joined }, "shared_intermediate_size" },
		.layer_rule = LAYERS_AFTER_DENSE,
		.score = ROUTER_SIGMOID,
		.default_scale = 2,
		GPT_OSS_ACTIVATION,
	},
	{
		.model_types = { "mistral4" },
		MISTRAL4_BLOCK(0),
		.renormalize = RENORMALIZE_DEFAULT_ON,
	},
	{
		.model_types = { "mistral_large4" },
		MISTRAL4_BLOCK(1),
	},
	{
		.model_types = { "mixtral", "minimax" },
		MIXTRAL_NAMES,
	},
	{
		.model_types = { "nemotron_h", "nemotron_h_omni" },
		.stack = "backbone.layers",
		.blocks = { "mixer" },
		.layouts = { &proj, &fused },
		.to_latent = "fc1_latent_proj.weight",
		.from_latent = "fc2_latent_proj.weight",
		.shared = { { "shared_experts" },
			    { &proj },
			    "moe_shared_expert_intermediate_size",
			    .bias_key = "mlp_bias" },
		.activation_key = "mlp_hidden_act",
		.layer_rule = LAYERS_PATTERN,
		DEEPSEEK_V3_ROUTER(1, 1, 1),
		.activation = { ACTIVATION_RELU_SQUARED },
	},
	{
		.model_types = { "olmoe", "flex_olmo" },
		QWEN_NAMES,
		.layouts = { &proj, &fused },
		.width_key = "intermediate_size",
		.renormalize = RENORMALIZE_DEFAULT_OFF,
	},
	{
		.model_types = { "openai_privacy_filter" },
		GPT_OSS_BLOCK,
		.layouts = { &fused_transposed },
	},
	{
		.model_types = { "param2moe" },
		MLP_AFTER_DENSE(1),
		DEEPSEEK_SHARED(2),
		DEEPSEEK_V3_ROUTER(2.5f, 1, 1),
		.spellings = { { "n_shared_experts", "num_shared_experts" } },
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
		.model_types = { "qwen3_5_moe" },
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
		.model_types = { "qwen3_omni_moe", "qwen3_omni_moe_thinker" },
		.stack = "thinker.model.layers",
		QWEN_NAMES,
		.layouts = { &proj, &fused },
		.layer_rule = LAYERS_SPARSE_STEP,
		.renormalize = RENORMALIZE_DEFAULT_ON,
	},
	{
		.model_types = { "qwen3_vl_moe" },
		.stack = LANGUAGE_MODEL,
		QWEN_NAMES,
		.layouts = { &fused_transposed, &fused, &proj },
		.layer_rule = LAYERS_SPARSE_STEP,
	},
	{
		.model_types = { "qwen4_exp", "qwen4_moe" },
		.stack = LANGUAGE_MODEL,
		QWEN_NAMES,
		.layouts = { &fused, &proj },
		QWEN_SHARED,
		.renormalize = RENORMALIZE_DEFAULT_ON,
	},
	{
		.model_types = { "sarvam_moe", "sarvam_mla" },
		MLP_AFTER_DENSE(1),
		DEEPSEEK_SHARED(1),
		DEEPSEEK_V3_ROUTER(2.5f, 1, 1),
		.spellings = { { "n_shared_experts", "num_shared_experts" } },
	},
	{
		.model_types = { "solar_open" },
		MLP_AFTER_DENSE(0),
		DEEPSEEK_SHARED(1),
		DEEPSEEK_V3_ROUTER(1, 1, 1),
	},
	{
		.model_types = { "step3p5", "step3p7" },
		.blocks = { "", "mlp" },
		.members = { "moe.", "share_expert." },
		.routers = { "moe.gate.weight", "gate.weight" },
		.layouts = { &step, &fused, &moe_proj, &proj },
		.select_bias = { { "moe.router_bias", "gate.e_score_correction_bias" }, "use_moe_router_bias" },
		.shared = { { "share_expert", "shared_experts" },
			    { &proj },
			    "share_expert_dim",
			    .bias_key = "mlp_bias" },
		.experts_keys = { "moe_num_experts", "n_routed_experts", "num_local_experts", "num_experts" },
		.router_keys.scale = "moe_router_scaling_factor",
		.spellings = { { "num_experts_per_tok", "moe_top_k" },
			       { "share_expert_dim", "share_expert_dims" },
			       { "scoring_func", "moe_router_activation" } },
		.fixed_keys = { { "norm_expert_weight", true } },
		.layer_rule = LAYERS_AFTER_DENSE,
		.default_dense_layers = 3,
		.score = ROUTER_SIGMOID,
		.default_scale = 1,
		.activation = { ACTIVATION_SWIGLU_STEP },
		.limits_key = "swiglu_limits",
		.shared_limits_key = "swiglu_limits_shared",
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
	{
		.model_types = { "unlimited_ocr" },
		DEEPSEEK_V2_BLOCK(1),
	},
	{ { NULL } },
};
