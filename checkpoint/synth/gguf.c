#include "checkpoint/synth/gguf.h"

#include <strings.h>

#include "checkpoint/config/architecture.h"
#include "checkpoint/config/gguf_config.h"
#include "common/json.h"
#include "common/util.h"

/* ---- Types ---- */

static const struct gguf_mix mixes[] = {
	{ "Q3_K_S", "Q3_K", "Q3_K" }, { "Q3_K_M", "Q3_K", "Q4_K" }, { "Q4_K_S", "Q4_K", "Q4_K" },
	{ "Q4_K_M", "Q4_K", "Q6_K" }, { "Q5_K_S", "Q5_K", "Q5_K" }, { "Q5_K_M", "Q5_K", "Q6_K" },
};

/* As in llama.cpp, a mix takes a type with smaller blocks for rows that are not whole supergroups. */
static const struct {
	const char *type, *substitute;
} substitutes[] = { { "Q3_K", "Q4_0" }, { "Q4_K", "Q5_0" }, { "Q5_K", "Q5_1" }, { "Q6_K", "Q8_0" } };

int gguf_mix_find(const char *name, struct gguf_mix *ret, struct error *err)
{
	const struct gguf_type *type = gguf_type_by_name(name);
	struct name_list names = gguf_served_types();

	if (type && gguf_type_is_served(type)) {
		*ret = (struct gguf_mix){ type->name, type->name };
		return 0;
	}
	for (const struct gguf_mix *mix = mixes; mix < mixes + ARRAY_SIZE(mixes); mix++) {
		if (strcasecmp(name, mix->name) == 0) {
			*ret = *mix;
			return 0;
		}
		name_list_add(&names, mix->name);
	}
	return error_set(err, -EINVAL, "\"%.80s\" is not a format of a GGUF file; choose one of %s", name, names.text);
}

int gguf_mix_choose(const struct gguf_mix *mix, uint32_t layer, enum role role, uint32_t cols,
		    const struct gguf_type **ret, struct error *err)
{
	const char *name = mix->larger_type && role == ROLE_DOWN && layer % 2 == 0 ? mix->larger_type : mix->type;

	for (size_t i = 0; mix->larger_type && cols % SUPERGROUP && i < ARRAY_SIZE(substitutes); i++)
		if (strcmp(name, substitutes[i].type) == 0)
			name = substitutes[i].substitute;
	*ret = gguf_type_by_name(name);
	if (cols % (*ret)->block_weights)
		return error_set(err, -EINVAL,
				 "%s needs rows that are a multiple of %u weights, but this shape has rows of %u",
				 mix->name, (*ret)->block_weights, cols);
	return 0;
}

/* ---- Keys ---- */

static struct tensor_name key(const struct architecture *architecture, const char *name)
{
	return tensor_name("%s.%s", architecture->name, name);
}

static void add_router(json_object *keys, const struct architecture *architecture, const struct model_config *config)
{
	const struct router_keys *names = &config->family.router_keys;
	const struct router *router = &config->layer.router;

	json_add_count(keys, key(architecture, config->family.top_k_key).text, router->top_k);
	json_add_count(keys, key(architecture, "expert_gating_func").text, gguf_gating_functions[router->score]);
	json_add(keys, key(architecture, names->renormalize).text, json_object_new_boolean(router->renormalize));
	json_add_real(keys, key(architecture, names->scale).text, router->scale);
	json_add_count(keys, key(architecture, names->groups).text, router->n_groups);
	json_add_count(keys, key(architecture, names->top_groups).text, router->top_groups);
}

int gguf_convert_config(struct model_config *config, json_object *keys, struct error *err)
{
	const struct layer_desc *layer = &config->layer;
	struct model_family *family = &config->family;
	const struct architecture *architecture;

	int r = architecture_of(family, &architecture, err);
	if (r < 0)
		return r;
	architecture_rename(architecture, family);

	errno = 0;
	json_add_text(keys, "general.architecture", architecture->name);
	json_add_count(keys, key(architecture, "block_count").text, config->layers.count);
	json_add_count(keys, key(architecture, family->hidden_key).text, layer->hidden);
	json_add_count(keys, key(architecture, family->experts_keys[0]).text, layer->routed.count);
	json_add_count(keys, key(architecture, family->width_key).text, layer->routed.width);
	add_router(keys, architecture, config);
	if (family->norms.router)
		json_add_real(keys, key(architecture, "attention.layer_norm_rms_epsilon").text, layer->norm_epsilon);
	return errno == ENOMEM ? error_no_memory(err) : 0;
}
