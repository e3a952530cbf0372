/* What config.json means for each family, and what it may not say. */
#include <math.h>
#include <stdio.h>

#include "common/util.h"
#include "tests/checkpoint/fixture.h"
#include "tests/checkpoint/suites.h"

static void save(enum form form, struct sizes sizes, const char *patch)
{
	struct fixture fixture = fixture_make(form, sizes, DTYPE_BF16);

	fixture_configure(&fixture, patch);
	fixture_save(&fixture, 1);
}

/* Zero stands for 1 in the scale and the groups. */
static const struct {
	enum form form;
	const char *patch;
	enum router_score score;
	bool renormalize;
	float scale;
	uint32_t groups, top_groups, leaders;
} rules[] = {
	{ FORM_QWEN3, "{}", ROUTER_SOFTMAX, false },
	{ FORM_QWEN3, "{'norm_topk_prob': true, 'hidden_act': 'swish'}", ROUTER_SOFTMAX, true },
	{ FORM_QWEN3, "{'num_experts': 'absent', 'num_local_experts': 16}", ROUTER_SOFTMAX, false },
	{ FORM_QWEN3, "{'num_local_experts': 16, 'mlp_only_layers': null, 'quantization_config': null}" },
	{ FORM_QWEN3, "{'time_step_limit': [0.0, Infinity], 'a': -Infinity, 'b': NaN}" },
	{ FORM_QWEN2, "{}", ROUTER_SOFTMAX, false },
	{ FORM_OLMOE, "{}", ROUTER_SOFTMAX, false },
	{ FORM_MIXTRAL, "{'norm_topk_prob': false, 'routed_scaling_factor': 3}", ROUTER_SOFTMAX, true },
	{ FORM_GRANITE, "{'residual_multiplier': 0.22}", ROUTER_SOFTMAX, true },
	{ FORM_GPT_OSS, "{'hidden_act': 'silu'}", ROUTER_SOFTMAX, true },
	{ FORM_DEEPSEEK_V2, "{'n_group': null, 'topk_group': null, 'moe_layer_freq': 1}", ROUTER_SOFTMAX, false },
	{ FORM_DEEPSEEK_V2, "{'n_group': 4, 'topk_group': 2, 'topk_method': 'greedy'}", ROUTER_SOFTMAX, false },
	{ FORM_DEEPSEEK_V2,
	  "{'n_group': 4, 'topk_group': 2, 'topk_method': 'group_limited_greedy', 'routed_scaling_factor': 16}",
	  ROUTER_SOFTMAX, false, 16, 4, 2, 1 },
	{ FORM_DEEPSEEK_V3, "{'n_group': 'absent', 'topk_group': 'absent'}", ROUTER_SIGMOID, true, 2.5f, 8, 4, 2 },
	{ FORM_DEEPSEEK_V3, "{'n_group': 4, 'topk_group': 4, 'norm_topk_prob': null}", ROUTER_SIGMOID, false, 2.5f },
	{ FORM_GLM4, "{'n_group': 'absent', 'topk_group': 'absent'}", ROUTER_SIGMOID, true },
};

START_TEST(routing_rule)
{
	save(rules[_i].form, (struct sizes){ 4, 4, 16, 1 }, rules[_i].patch);

	struct opened opened = open_layer(FOLDER, 0);
	const struct router *router = &opened.layer->desc.router;
	ck_assert_uint_eq(router->top_k, 2);
	ck_assert_int_eq(router->score, rules[_i].score);
	ck_assert_int_eq(router->renormalize, rules[_i].renormalize);
	ck_assert_float_eq(router->scale, MAX(rules[_i].scale, 1));
	ck_assert_uint_eq(router->n_groups, MAX(rules[_i].groups, 1));
	ck_assert_uint_eq(router->top_groups, MAX(rules[_i].top_groups, 1));
	ck_assert_uint_eq(router->group_leaders, MAX(rules[_i].leaders, 1));
	close_layer(opened);
}
END_TEST

static const struct {
	enum form form;
	const char *patch;
	float alpha, beta, limit;
} activations[] = {
	{ FORM_QWEN3, "{}", 1, 0, INFINITY },
	{ FORM_GPT_OSS, "{}", 1.702f, 1, 7 },
	{ FORM_GPT_OSS, "{'swiglu_limit': 3, 'swiglu_alpha': 1.5}", 1.5f, 1, 3 },
};

START_TEST(activation)
{
	save(activations[_i].form, SMALL, activations[_i].patch);

	struct opened opened = open_layer(FOLDER, 0);
	ck_assert_float_eq(opened.layer->desc.activation.alpha, activations[_i].alpha);
	ck_assert_float_eq(opened.layer->desc.activation.beta, activations[_i].beta);
	ck_assert(opened.layer->desc.activation.limit == activations[_i].limit);
	close_layer(opened);
}
END_TEST

START_TEST(no_shared_expert)
{
	struct fixture fixture = fixture_make(FORM_QWEN3, SMALL, DTYPE_BF16);

	fixture_configure(&fixture, "{'model_type': 'deepseek_v2'}");
	fixture_configure(&fixture, _i ? "{'n_shared_experts': 0}" : "{'n_shared_experts': null}");
	fixture_save(&fixture, 1);

	struct opened opened = open_layer(FOLDER, 0);
	fixture_verify(&fixture, 0, &opened.layer->desc);
	close_layer(opened);
}
END_TEST

/* Of six layers on disk: M is served, d is dense, and - is for multi-token prediction. */
static const struct {
	enum form form;
	const char *patch, *layers;
} stacks[] = {
	{ FORM_QWEN3, "{'decoder_sparse_step': 2}", "dMdMdM" },
	{ FORM_QWEN2, "{'decoder_sparse_step': 2, 'mlp_only_layers': [3, 40]}", "dMdddM" },
	{ FORM_DEEPSEEK_V3, "{'first_k_dense_replace': 'absent'}", "dddMMM" },
	{ FORM_GLM4, "{'first_k_dense_replace': 1, 'num_hidden_layers': 5}", "dMMMM-" },
};

START_TEST(moe_layers)
{
	struct fixture fixture = fixture_make(stacks[_i].form, (struct sizes){ 4, 4, 2, 6 }, DTYPE_BF16);
	const char *kinds = stacks[_i].layers;
	struct checkpoint *checkpoint;
	struct checkpoint_layer *layer;
	struct error err;
	size_t count, seen = 0;

	for (uint32_t i = 0; kinds[i]; i++) {
		char router[64];

		snprintf(router, sizeof router, "model.layers.%u.mlp.gate.weight", i);
		if (kinds[i] == 'd')
			fixture_drop(&fixture, router);
	}
	fixture_configure(&fixture, stacks[_i].patch);
	fixture_save(&fixture, 1);

	assert_ok(checkpoint_open(FOLDER, &checkpoint, &err));
	const uint32_t *numbers = model_config_layers(checkpoint_config(checkpoint), &count);
	for (uint32_t i = 0; kinds[i]; i++)
		if (kinds[i] == 'M')
			ck_assert_uint_eq(numbers[seen++], i);
		else
			assert_fails(checkpoint_layer_open_as(checkpoint, i, LAYER_EXACT, &layer, &err),
				     kinds[i] == 'd' ? "is dense" : "there is no layer 5");
	ck_assert_uint_eq(count, seen);
	checkpoint_close(checkpoint);
}
END_TEST

START_TEST(dense_layer_with_a_router_is_refused)
{
	struct error err;

	save(FORM_GLM4, (struct sizes){ 4, 4, 2, 2 }, "{'first_k_dense_replace': 1}");
	assert_fails(open_all(FOLDER, &err),
		     "model.layers.0.mlp.gate.weight is a router, but config.json makes layer 0");
}
END_TEST

#define LONGCAT                                                                                                        \
	"{'model_type': 'longcat_flash', 'num_layers': 1, 'n_routed_experts': 4, 'moe_topk': 2, "                      \
	"'expert_ffn_hidden_size': 8, "

static const struct {
	enum form form;
	const char *patch, *cause;
} refusals[] = {
	{ FORM_QWEN3, "{'model_type': 'llama'}", "model_type \"llama\" is not served" },
	{ FORM_QWEN3, "{'model_type': 'absent'}", "model_type is missing" },
	{ FORM_QWEN3, "{'model_type': 3}", "model_type is missing or not a string" },
	{ FORM_QWEN3, "{'hidden_act': 'mish'}", "hidden_act is \"mish\", but is served only as silu, swish, gelu" },
	{ FORM_GPT_OSS, "{'hidden_act': 'gelu'}", "hidden_act is \"gelu\", but is served only as silu, swish" },
	{ FORM_MIXTRAL, "{'model_type': 'aria', 'moe_num_experts': 4, 'moe_topk': 2, 'hidden_act': 'gelu'}",
	  "hidden_act is \"gelu\", but is served only as silu, which the routed experts use" },
	{ FORM_QWEN3, LONGCAT "'router_bias': true}", "router_bias is true" },
	{ FORM_QWEN3, LONGCAT "'zero_expert_type': 'copy'}",
	  "zero_expert_type is \"copy\", but is served only as identity" },
	{ FORM_QWEN3, LONGCAT "'zero_expert_num': 8190}", "zero_expert_num is 8190" },
	{ FORM_QWEN3, "{'model_type': 'ernie4_5_moe', 'moe_k': 2, 'moe_layer_start_index': 0, 'moe_norm_min': 0.5}",
	  "moe_norm_min is 0.5" },
	{ FORM_QWEN3, "{'hidden_act': null}", "hidden_act is null" },
	{ FORM_QWEN3, "{'scoring_func': 'sigmoid'}", "scoring_func is \"sigmoid\"" },
	{ FORM_DEEPSEEK_V3, "{'scoring_func': 'softmax'}", "scoring_func is \"softmax\"" },
	{ FORM_DEEPSEEK_V3, "{'topk_method': 'greedy'}", "topk_method is \"greedy\"" },
	{ FORM_DEEPSEEK_V2, "{'topk_method': 'noaux_tc'}", "topk_method is \"noaux_tc\"" },
	{ FORM_DEEPSEEK_V2, "{'norm_topk_prob': true}", "norm_topk_prob is true" },
	{ FORM_DEEPSEEK_V2, "{'moe_layer_freq': 0}", "moe_layer_freq" },
	{ FORM_QWEN3, "{'quantization_config': {'quant_method': 'hqq'}}",
	  "quantization_config.quant_method is \"hqq\", but that format is not served; download" },
	{ FORM_QWEN3, "{'quantization_config': 4}", "quantization_config is 4, but must be an object" },
	{ FORM_QWEN3, "{'hidden_size': 'absent'}", "hidden_size is missing" },
	{ FORM_QWEN3, "{'hidden_size': '19'}", "hidden_size is \"19\", but must be an integer from 1" },
	{ FORM_QWEN3, "{'hidden_size': 19.5}", "hidden_size is 19.5" },
	{ FORM_QWEN3, "{'hidden_size': true}", "hidden_size is true" },
	{ FORM_QWEN3, "{'hidden_size': -19}", "hidden_size is -19" },
	{ FORM_QWEN3, "{'hidden_size': 4294967315}", "hidden_size is 4294967315" },
	{ FORM_DEEPSEEK_V3, "{'moe_intermediate_size': 0}", "moe_intermediate_size is 0" },
	{ FORM_QWEN3, "{'num_experts': 'absent'}", "num_experts is missing" },
	{ FORM_QWEN3, "{'num_experts': 8193}", "num_experts is 8193, but must be an integer from 1 to 8192" },
	{ FORM_QWEN3, "{'num_local_experts': 9}", "num_experts and num_local_experts differ" },
	{ FORM_QWEN3, "{'num_experts_per_tok': 0}", "num_experts_per_tok is 0" },
	{ FORM_QWEN3, "{'num_experts_per_tok': null}", "num_experts_per_tok is null" },
	{ FORM_QWEN3, "{'num_experts_per_tok': 9}", "num_experts_per_tok is 9, but there are only 8 experts" },
	{ FORM_QWEN3, "{'num_experts': 64, 'num_experts_per_tok': 33}", "num_experts_per_tok is 33" },
	{ FORM_QWEN3, "{'num_hidden_layers': 1025}", "num_hidden_layers is 1025" },
	{ FORM_QWEN3, "{'norm_topk_prob': 'false'}", "norm_topk_prob is \"false\", but must be true or false" },
	{ FORM_QWEN3, "{'decoder_sparse_step': 0}", "decoder_sparse_step is 0" },
	{ FORM_QWEN3, "{'mlp_only_layers': 3}", "mlp_only_layers is 3" },
	{ FORM_QWEN3, "{'mlp_only_layers': [-1]}", "mlp_only_layers is [-1]" },
	{ FORM_QWEN3, "{'mlp_only_layers': [0]}", "decoder_sparse_step and mlp_only_layers: none" },
	{ FORM_QWEN2, "{'shared_expert_intermediate_size': 'absent'}", "shared_expert_intermediate_size is missing" },
	{ FORM_GLM4, "{'first_k_dense_replace': 1}", "first_k_dense_replace: none" },
	{ FORM_GLM4, "{'n_shared_experts': 400000000}", "n_shared_experts is 400000000" },
	{ FORM_GLM4, "{'routed_scaling_factor': NaN}", "routed_scaling_factor is NaN" },
	{ FORM_GLM4, "{'routed_scaling_factor': '2.5'}", "routed_scaling_factor is \"2.5\"" },
	{ FORM_GPT_OSS, "{'swiglu_limit': -7}", "swiglu_limit is -7" },
	{ FORM_GLM4, "{'n_group': 0}", "n_group is 0" },
	{ FORM_GLM4, "{'n_group': 3}", "n_group is 3, which does not divide the 8 experts" },
	{ FORM_GLM4, "{'n_group': 8}", "n_group is 8, which leaves fewer than 2" },
	{ FORM_GLM4, "{'n_group': 2, 'topk_group': 3}", "topk_group is 3" },
	{ FORM_GLM4, "{'n_group': 4, 'num_experts_per_tok': 3}",
	  "num_experts_per_tok is 3, but n_group and topk_group allow only 2" },
	{ FORM_DEEPSEEK_V3, "{'n_group': 2, 'topk_group': 'absent'}", "topk_group is missing" },
	{ FORM_DEEPSEEK_V2, "{'topk_method': 'group_limited_greedy', 'n_group': 'absent'}", "n_group is missing" },
};

START_TEST(bad_key_is_named)
{
	char cause[200];
	struct error err;

	save(refusals[_i].form, SMALL, refusals[_i].patch);
	snprintf(cause, sizeof cause, FOLDER "/config.json: %s", refusals[_i].cause);
	assert_fails(open_all(FOLDER, &err), cause);
}
END_TEST

START_TEST(config_saved_on_windows)
{
	struct error err;

	save(FORM_OLMOE, SMALL, "{}");
	write_text(FOLDER "/config.json",
		   "\xef\xbb\xbf{\r\n\"model_type\": \"olmoe\", \"hidden_size\": 19, \"intermediate_size\": 13,\r\n"
		   "\"num_experts\": 8, \"num_experts_per_tok\": 2, \"num_hidden_layers\": 1\r\n}\r\n");
	assert_ok(open_all(FOLDER, &err));
}
END_TEST

TCase *config_tests(void)
{
	TCase *tests = tcase_create("config");

	tcase_add_loop_test(tests, routing_rule, 0, ARRAY_SIZE(rules));
	tcase_add_loop_test(tests, activation, 0, ARRAY_SIZE(activations));
	tcase_add_loop_test(tests, no_shared_expert, 0, 2);
	tcase_add_loop_test(tests, moe_layers, 0, ARRAY_SIZE(stacks));
	tcase_add_test(tests, dense_layer_with_a_router_is_refused);
	tcase_add_loop_test(tests, bad_key_is_named, 0, ARRAY_SIZE(refusals));
	tcase_add_test(tests, config_saved_on_windows);
	return tests;
}
