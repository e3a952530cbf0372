#include "checkpoint/config/text_model.h"

#include <stdio.h>

#include "common/util.h"

static const char *inner_key(const struct json_reader *reader)
{
	static const char *const keys[] = { "thinker_config", "text_config", "language_config", "llm_config" };

	for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
		if (key_value(reader, keys[i]))
			return keys[i];
	return NULL;
}

/* Whether any key, at any depth, speaks of experts and is turned on. */
static bool mentions_experts(json_object *json)
{
	if (!json_object_is_type(json, json_type_object))
		return false;
	json_object_object_foreach (json, key, value) {
		const bool is_on = json_object_get_boolean(value) || json_length(value);

		if ((is_on && (strstr(key, "expert") || strstr(key, "moe"))) || mentions_experts(value))
			return true;
	}
	return false;
}

int find_text_model(const struct json_reader *top, struct json_reader *ret, struct model_config *config)
{
	const char *outer = json_text(key_value(top, "model_type")), *inner = outer, *key;
	json_object *classes = key_value(top, "architectures");
	bool found = *outer ? family_of_type(outer, &config->family)
			    : json_length(classes) && family_of_class(json_text(json_object_array_get_idx(classes, 0)),
								      &config->family);

	if (!*outer && !found)
		return error_set(top->err, -EINVAL, "model_type is missing or not a string");
	snprintf(config->model_type, sizeof config->model_type, "%s", *outer ? outer : config->family.model_types[0]);

	for (*ret = *top; (key = inner_key(ret));) {
		*ret = json_reader_enter(ret, key);

		const char *model_type = json_text(key_value(ret, "model_type"));
		if (!config->family.text_type || strcmp(model_type, config->family.text_type) != 0)
			found |= family_of_type(model_type, &config->family);
		inner = *model_type ? model_type : inner;
	}
	if (found || top->err->code < 0)
		return top->err->code;
	if (!strstr(inner, "moe") && !mentions_experts(top->json))
		return error_set(top->err, -ENOTSUP,
				 "model_type \"%.80s\" is a dense model, with no experts; " DENSE_ADVICE, inner);
	return family_find(inner, &config->family, top->err);
}
