#include "checkpoint/config/family_rules.h"

/* hidden_act is for the shared expert alone, and the routed experts always use SiLU. */
void read_aria_rules(const struct json_reader *reader, struct model_config *config)
{
	if (config->layer.activation.kind != ACTIVATION_SWIGLU)
		refuse_value(reader, -ENOTSUP, "hidden_act", "is served only as silu, which the routed experts use");
}

void read_cohere_rules(const struct json_reader *reader, struct model_config *config)
{
	static const char *const scores[] = { [ROUTER_SOFTMAX] = "softmax", [ROUTER_SIGMOID] = "sigmoid" };
	static const char *const sums[] = { "sum", "average" };
	struct router *router = &config->layer.router;

	router->score = KEY_WORD(reader, "expert_selection_fn", scores, ROUTER_SOFTMAX);
	router->renormalize = router->score == ROUTER_SOFTMAX || key_boolean_or(reader, "norm_topk_prob", true);
	config->averages =
		config->layer.shared.count && KEY_WORD(reader, "shared_expert_combination_strategy", sums, 1);
}

void read_dbrx_rules(const struct json_reader *reader, struct model_config *config)
{
	static const char *const silu[] = { "silu", "swish" };
	const char *order = "moe_normalize_expert_weights"; /* of the norm that divides the weights */

	if (json_object_is_type(key_value(reader, "ffn_act_fn"), json_type_object)) {
		const struct json_reader function = json_reader_enter(reader, "ffn_act_fn");

		KEY_WORD(&function, "name", silu, 0);
	} else if (key_value(reader, "ffn_act_fn")) {
		KEY_WORD(reader, "ffn_act_fn", silu, 0);
	}
	config->layer.router.renormalize = !key_present(reader, order) || key_value(reader, order);
	if (key_value(reader, order) && json_object_get_double(key_value(reader, order)) != 1)
		refuse_value(reader, -ENOTSUP, order, "is served only as 1 or null");
}

/* It is a floor under the sum of the chosen scores, which the published 1e-12 never reaches. */
void read_ernie_rules(const struct json_reader *reader, struct model_config *config)
{
	if (json_object_get_double(key_value(reader, "moe_norm_min")) > 1e-6)
		refuse_value(reader, -ENOTSUP, "moe_norm_min", "is served only up to 1e-6");
}

void read_longcat_rules(const struct json_reader *reader, struct model_config *config)
{
	static const char *const types[] = { "identity" };

	if (config->layer.identity_experts)
		KEY_WORD(reader, "zero_expert_type", types, 0);
}
