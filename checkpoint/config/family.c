#include "checkpoint/config/family.h"

#include <math.h>

#include "common/util.h"

#define DEFAULT(field, value) ((field) = (field) ? (field) : (value))

static struct model_family with_defaults(struct model_family family)
{
	DEFAULT(family.stack, "model.layers");
	DEFAULT(family.routers[0], "gate.weight");
	DEFAULT(family.layers_key, "num_hidden_layers");
	DEFAULT(family.latent_key, "moe_latent_size");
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

static bool names_type(const char *model_type, const char *name)
{
	const size_t length = strlen(name);

	return strncmp(model_type, name, length) == 0 &&
	       (!model_type[length] || strcmp(model_type + length, "_text") == 0);
}

bool family_of_type(const char *model_type, struct model_family *ret)
{
	for (const struct model_family *family = family_table; family->model_types[0]; family++) {
		for (size_t i = 0; i < ARRAY_SIZE(family->model_types) && family->model_types[i]; i++) {
			if (names_type(model_type, family->model_types[i])) {
				*ret = with_defaults(*family);
				return true;
			}
		}
	}
	return false;
}

bool family_of_class(const char *class_name, struct model_family *ret)
{
	for (const struct model_family *family = family_table; family->model_types[0]; family++)
		if (family->class_prefix &&
		    strncmp(class_name, family->class_prefix, strlen(family->class_prefix)) == 0)
			return family_of_type(family->model_types[0], ret);
	return false;
}

int family_find(const char *model_type, struct model_family *ret, struct error *err)
{
	if (family_of_type(model_type, ret))
		return 0;
	return error_set(err, -ENOTSUP,
			 "model_type \"%.80s\" is not served; the manual's page on models lists those that are",
			 model_type);
}
