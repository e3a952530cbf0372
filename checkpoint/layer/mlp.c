#include "checkpoint/layer/mlp.h"

#include <ctype.h>

#include "common/util.h"

struct mlps routed_mlps(const struct model_config *config)
{
	const struct layer_desc *layer = &config->layer;

	return (struct mlps){
		.layout = config->family.layouts[0],
		.count = layer->routed.count,
		.hidden = layer_expert_hidden(layer),
		.width = layer->routed.width,
		.gated = activation_is_gated(layer->activation.kind),
		.biased = config->expert_bias,
	};
}

struct mlps shared_mlps(const struct model_config *config)
{
	const struct layer_desc *layer = &config->layer;

	return (struct mlps){
		.layout = config->family.shared.layouts[0],
		.module = config->family.shared.modules[0],
		.count = layer->shared.count,
		.hidden = layer->hidden,
		.width = layer->shared.width,
		.gated = activation_is_gated(layer->activation.kind),
		.biased = config->shared_bias,
	};
}

static bool is_of_layout(const struct mlp_layout *layout, const char *name)
{
	const char *weights[] = { layout->gate, layout->up, layout->down, layout->gate_up };

	if (layout->numbered)
		return strncmp(name, layout->numbered, strlen(layout->numbered)) == 0 &&
		       isdigit((unsigned char)name[strlen(layout->numbered)]);
	for (size_t i = 0; i < ARRAY_SIZE(weights);
	     i++) /* A part's name has the weight's stem, and one more character. */
		if (weights[i] && strncmp(name, weights[i], strlen(weight_part(weights[i], "").text) - 1) == 0)
			return true;
	return false;
}

bool is_routed_tensor(const struct model_family *family, const char *name)
{
	for (size_t i = 0; i < FAMILY_MAX_CHOICES && family->layouts[i]; i++)
		if (is_of_layout(family->layouts[i], name))
			return true;
	return false;
}

struct row_choice mlp_rows(const struct mlp_weight *weight, uint32_t part)
{
	if (weight->interleaved)
		return (struct row_choice){ part, weight->n_roles };
	return (struct row_choice){ part * (weight->weight.rows / weight->n_roles), 1 };
}

static int visit_module(const struct mlps *mlps, const char *module, uint32_t expert, uint32_t stacked,
			mlp_visitor *visit, void *context, struct error *err)
{
	const struct mlp_layout *layout = mlps->layout;
	const char *names[N_ROLES] = { layout->gate_up ? layout->gate_up : layout->gate, layout->up, layout->down };
	int r = 0;

	for (enum role role = mlps->gated ? ROLE_GATE : ROLE_UP; r == 0 && role < N_ROLES;) {
		uint32_t n_roles = role == ROLE_GATE && layout->gate_up ? 2 : 1;
		struct mlp_weight weight = {
			.weight = { tensor_name("%s%s", module, names[role]), stacked,
				    n_roles * mlp_outputs(mlps, role), mlp_inputs(mlps, role),
				    layout->transposed || (role == ROLE_DOWN && layout->down_transposed),
				    layout->flat },
			.expert = expert,
			.role = role,
			.n_roles = n_roles,
			.interleaved = layout->interleaved,
		};

		r = visit(context, &weight, err);
		role += n_roles;
	}
	return r;
}

int mlps_visit(const struct mlps *mlps, mlp_visitor *visit, void *context, struct error *err)
{
	int r = 0;

	if (mlps->count == 0)
		return 0;
	if (mlps->module)
		return visit_module(mlps, tensor_name("%s%s", mlps->module, *mlps->module ? "." : "").text, 0, 0, visit,
				    context, err);
	if (!mlps->layout->numbered)
		return visit_module(mlps, "", 0, mlps->count, visit, context, err);
	for (uint32_t i = 0; r == 0 && i < mlps->count; i++)
		r = visit_module(mlps, tensor_name("%s%u.", mlps->layout->numbered, i).text, i, 0, visit, context, err);
	return r;
}
