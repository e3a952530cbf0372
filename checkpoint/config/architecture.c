#include "checkpoint/config/architecture.h"

#include "common/util.h"

static const struct architecture architectures[] = {
	{ "afmoe", "afmoe", RENORMALIZE_DEFAULT_OFF },
	{ "bailingmoe", "lara_mini", RENORMALIZE_DEFAULT_OFF },
	{ "bailingmoe2", "bailing_moe", RENORMALIZE_DEFAULT_OFF },
	{ "bailingmoe3", "bailing_hybrid", RENORMALIZE_DEFAULT_OFF },
	{ "beam", "beam", RENORMALIZE_DEFAULT_OFF },
	{ "cohere2moe", "cohere2_moe", RENORMALIZE_DEFAULT_OFF, .renormalizes_softmax = true, .averages = true },
	{ "dbrx", "dbrx" },
	{ "deepseek2", "deepseek_v3", RENORMALIZE_DEFAULT_OFF, .unbiased_model_type = "deepseek_v2",
	  .unbiased_renormalized_model_type = "mistral4" },
	{ "deepseek2-ocr", "unlimited_ocr", RENORMALIZE_DEFAULT_OFF },
	{ "deepseek32", "deepseek_v3", RENORMALIZE_DEFAULT_OFF },
	{ "deepseek4", "deepseek_v4", RENORMALIZE_DEFAULT_ON },
	{ "deepseek41", "deepseek_v41", RENORMALIZE_DEFAULT_OFF },
	{ "diffusion-gemma", "diffusion_gemma" },
	{ "dots1", "dots1", RENORMALIZE_DEFAULT_OFF },
	{ "dots3note", "dots3_note", RENORMALIZE_DEFAULT_OFF },
	{ "ernie4_5-moe", "ernie4_5_moe" },
	{ "exaone-moe", "exaone_moe", RENORMALIZE_DEFAULT_OFF },
	{ "flint", "flint", RENORMALIZE_DEFAULT_OFF },
	{ "gemma4", "gemma4" },
	{ "glm-dsa", "glm_moe_dsa", RENORMALIZE_DEFAULT_OFF },
	{ "glm4moe", "glm4_moe", RENORMALIZE_DEFAULT_OFF },
	{ "glm5-next", "glm5_next", RENORMALIZE_DEFAULT_OFF },
	{ "gpt-oss", "gpt_oss" },
	{ "granite_swa", "granitemoeshared" },
	{ "granitehybrid", "granitemoehybrid" },
	{ "granitemoe", "granitemoe" },
	{ "hunyuan-moe", "hunyuan_v1_moe" },
	{ "hy_v3", "hy_v3", RENORMALIZE_DEFAULT_OFF },
	{ "hy_v4", "hy_v4", RENORMALIZE_DEFAULT_OFF },
	{ "jamba", "jamba", RENORMALIZE_NEVER },
	{ "kimi-k3", "kimi_k3", RENORMALIZE_DEFAULT_OFF },
	{ "kimi-k31", "kimi_k3", RENORMALIZE_DEFAULT_OFF },
	{ "kimi-linear", "kimi_linear" },
	{ "laguna", "laguna", RENORMALIZE_DEFAULT_OFF },
	{ "lfm2moe", "lfm2_moe", RENORMALIZE_DEFAULT_ON },
	{ "llama", "mixtral" },
	{ "llama4", "llama4", RENORMALIZE_NEVER },
	{ "mellum", "mellum", RENORMALIZE_DEFAULT_ON },
	{ "mimo2", "mimo_v2_flash" },
	{ "minimax-01", "minimax" },
	{ "minimax-m2", "minimax_m2" },
	{ "minimax-m3", "minimax_m3", RENORMALIZE_DEFAULT_OFF },
	{ "mistral-large4", "mistral_large4", RENORMALIZE_DEFAULT_OFF },
	{ "mistral3", "mixtral" },
	{ "mistral4", "mistral4", RENORMALIZE_DEFAULT_OFF },
	{ "nemotron_h_moe", "nemotron_h", RENORMALIZE_DEFAULT_OFF },
	{ "olmoe", "olmoe", RENORMALIZE_DEFAULT_OFF },
	{ "phimoe", "phimoe", RENORMALIZE_NEVER },
	{ "qwen2moe", "qwen2_moe", RENORMALIZE_DEFAULT_OFF },
	{ "qwen35moe", "qwen3_5_moe" },
	{ "qwen3moe", "qwen3_moe", RENORMALIZE_DEFAULT_ON },
	{ "qwen3next", "qwen3_next", RENORMALIZE_DEFAULT_ON },
	{ "qwen3vlmoe", "qwen3_vl_moe" },
	{ "qwen4exp", "qwen4_exp" },
	{ "step35", "step3p5", RENORMALIZE_DEFAULT_OFF },
};

int architecture_find(const char *name, const struct architecture **ret, struct error *err)
{
	for (*ret = architectures; *ret < architectures + ARRAY_SIZE(architectures); ++*ret)
		if (strcmp(name, (*ret)->name) == 0)
			return 0;
	return error_set(err, -ENOTSUP,
			 "the architecture \"%.80s\" is not served; the manual's page on models lists those that are",
			 name);
}

int architecture_of(const struct model_family *family, const struct architecture **ret, struct error *err)
{
	const char *model_type = family->model_types[0];

	for (*ret = architectures; *ret < architectures + ARRAY_SIZE(architectures); ++*ret)
		if (strcmp(model_type, (*ret)->model_type) == 0 ||
		    ((*ret)->unbiased_model_type && strcmp(model_type, (*ret)->unbiased_model_type) == 0))
			return 0;
	return error_set(err, -ENOTSUP, "GGUF has no architecture for the family %s", model_type);
}

/* ---- Names ---- */

static const struct mlp_layout routed = { NULL, "ffn_gate_exps.weight", "ffn_up_exps.weight", "ffn_down_exps.weight" };
static const struct mlp_layout routed_fused = { .gate_up = "ffn_gate_up_exps.weight", .down = "ffn_down_exps.weight" };
static const struct mlp_layout shared = { NULL, "ffn_gate_shexp.weight", "ffn_up_shexp.weight",
					  "ffn_down_shexp.weight" };
static const struct mlp_layout shared_fused = { .gate_up = "ffn_up_shexp.weight", .down = "ffn_down_shexp.weight" };
static const struct mlp_layout dense = { NULL, "ffn_gate.weight", "ffn_up.weight", "ffn_down.weight" };

/* The names of all that any family has. */
static const struct model_family names = {
	.stack = "blk",
	.blocks = { "" },
	.members = { "exp_probs_b", "ffn_down", "ffn_gate", "ffn_latent", "ffn_routed", "ffn_up" },
	.image_bias = "exp_probs_b_vl.bias",
	.routers = { "ffn_gate_inp.weight" },
	.layouts = { &routed, &routed_fused },
	.logit_bias = { { "ffn_gate_inp.bias" } },
	.select_bias = { { "exp_probs_b.bias", "exp_probs_b" } },
	.token_experts = "ffn_gate_tid2eid.weight",
	.expert_scale = "ffn_down_exps.scale",
	.to_latent = "ffn_latent_down.weight",
	.from_latent = "ffn_latent_up.weight",
	.norms = { "ffn_gate_inp.scale", "pre_ffw_norm_2.weight", "post_ffw_norm_2.weight", "ffn_norm.weight",
		   "post_ffw_norm_1.weight" },
	.shared = { { "" }, { &shared, &shared_fused }, .gate = { { "ffn_gate_inp_shexp.weight" } } },

	.hidden_key = "embedding_length",
	.experts_keys = { "expert_count" },
	.width_key = "expert_feed_forward_length",
	.top_k_key = "expert_used_count",
	.router_keys = { "expert_weights_norm", "expert_weights_scale", "expert_group_count",
			 "expert_group_used_count" },
};

/* A block with norms of its own takes in the layer's dense MLP as its shared expert, and that MLP's norm too. */
static const char *const members_with_norms[ARRAY_SIZE(names.members)] = { "ffn_", "post_ffw_norm_", "pre_ffw_norm_" };

static void drop_unused_names(struct model_family *named, const struct model_family *family)
{
	if (!family->logit_bias.names[0])
		named->logit_bias.names[0] = NULL;
	if (!family->select_bias.names[0])
		named->select_bias = (struct optional_tensor){ 0 };
	if (!family->shared.gate.names[0])
		named->shared.gate.names[0] = NULL;
	if (!family->token_experts)
		named->token_experts = NULL;
	if (!family->expert_scale)
		named->expert_scale = NULL;
	if (!family->to_latent)
		named->to_latent = named->from_latent = NULL;
	if (!family->norms.router)
		named->norms = (struct norm_names){ 0 };
}

/* GGUF has no topk_method: a file has groups if it counts them, and the family says how groups are ranked. */
static void copy_rules(struct model_family *named, const struct model_family *family)
{
	named->model_types[0] = family->model_types[0];
	named->score = family->score;
	named->fixed_top_k = family->fixed_top_k;
	named->keeps_single_weight = family->keeps_single_weight;
	named->shared.unclamped = family->shared.unclamped;
	named->renormalize_epsilon = family->renormalize_epsilon;
	named->default_scale = 1;
	named->topk_methods[0] = family->topk_methods[family->topk_methods[1].name != NULL];
	named->default_groups = named->default_top_groups = 1;
	named->weigh_inputs = family->weigh_inputs;
	named->expert_bias = family->expert_bias;
	named->activation = family->activation;
}

void architecture_rename(const struct architecture *architecture, struct model_family *family)
{
	struct model_family named = names;

	drop_unused_names(&named, family);
	copy_rules(&named, family);
	named.renormalize = architecture->renormalize;
	if (family->latent_norm.names[0]) {
		named.to_latent = "ffn_routed_down.weight";
		named.from_latent = "ffn_routed_up.weight";
		named.latent_norm.names[0] = "ffn_routed_norm.weight";
	}
	if (family->norms.router) {
		memcpy(named.members, members_with_norms, sizeof named.members);
		named.shared.layouts[0] = &dense;
	}
	*family = named;
}
