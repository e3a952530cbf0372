/* Collects a config's schemes, and finds the one that it names for a module. */
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>

#include "checkpoint/quant/method.h"
#include "common/json.h"

struct name_pattern {
	pcre2_code *code;
	json_object *value;
};

void declaration_start(struct declaration *declaration, const struct json_reader *reader)
{
	*declaration = (struct declaration){ *reader, .err = reader->err };
	declaration->keys.err = &declaration->refusal;
}

static bool same(const struct scheme *a, const struct scheme *b)
{
	return a->format == b->format && a->block_rows == b->block_rows && a->group == b->group &&
	       a->has_zeros == b->has_zeros && a->shuffled == b->shuffled && a->zero_offset == b->zero_offset &&
	       a->zeros_borrow == b->zeros_borrow && a->symmetric == b->symmetric && a->rounding == b->rounding &&
	       a->rounding_group == b->rounding_group && a->power_of_two == b->power_of_two &&
	       a->other_rounding == b->other_rounding;
}

static void fail(const struct declaration *declaration, int code, const char *reason)
{
	if (declaration->err->code == 0)
		error_format(declaration->err, code, "%s", reason);
}

static size_t add_scheme(struct schemes *schemes, const struct declaration *declaration)
{
	for (size_t i = 0; i < schemes->count; i++)
		if (same(&schemes->items[i], &declaration->scheme))
			return i;
	if (schemes->count == MAX_SCHEMES) {
		fail(declaration, -E2BIG, "the quantization_config has too many different schemes");
		return 0;
	}
	schemes->items[schemes->count] = declaration->scheme;
	return schemes->count++;
}

void declare_default(struct schemes *schemes, const struct declaration *declaration)
{
	if (declaration->refusal.code == 0) {
		schemes->is_default[add_scheme(schemes, declaration)] = true;
	} else if (!schemes->default_unserved) {
		schemes->default_unserved = true;
		schemes->unserved = declaration->refusal;
	}
}

/* Returns what `names` and `patterns` hold for the scheme, or NULL if memory is short. */
static json_object *add_named(struct schemes *schemes, const struct declaration *declaration)
{
	if (declaration->refusal.code == 0)
		return json_object_new_uint64(add_scheme(schemes, declaration));
	schemes->named_unserved = true;
	if (schemes->unserved.code == 0)
		schemes->unserved = declaration->refusal;
	return json_object_new_string(declaration->refusal.message);
}

void declare_for_name(struct schemes *schemes, const struct declaration *declaration, const char *module)
{
	if (!schemes->names)
		schemes->names = json_object_new_object();
	if (!json_add(schemes->names, module, add_named(schemes, declaration)))
		fail(declaration, -ENOMEM, "out of memory");
}

/* A pattern that PCRE2 cannot compile names nothing, which leaves the choice to the tensors. */
void declare_for_pattern(struct schemes *schemes, const struct declaration *declaration, const char *pattern,
			 bool anchored)
{
	struct name_pattern *patterns = reallocarray(schemes->patterns, schemes->n_patterns + 1, sizeof *patterns);
	PCRE2_SIZE offset;
	int fault = 0;

	if (patterns) {
		schemes->patterns = patterns;
		patterns += schemes->n_patterns++;
		patterns->code = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED,
					       anchored ? PCRE2_ANCHORED : 0, &fault, &offset, NULL);
		patterns->value = add_named(schemes, declaration);
	}
	if (!patterns || !patterns->value || fault == PCRE2_ERROR_HEAP_FAILED)
		fail(declaration, -ENOMEM, "out of memory");
}

void schemes_free(struct schemes *schemes)
{
	for (size_t i = 0; i < schemes->n_patterns; i++) {
		pcre2_code_free(schemes->patterns[i].code);
		json_object_put(schemes->patterns[i].value);
	}
	free(schemes->patterns);
	json_object_put(schemes->names);
}

/* Tries the name, the ends of it that start after a dot, and then its parents. */
static json_object *find_by_name(const struct schemes *schemes, const char *module)
{
	struct tensor_name parent = tensor_name("%s", module);
	json_object *value = json_object_object_get(schemes->names, module);

	for (const char *dot = module; !value && (dot = strchr(dot, '.'));)
		value = json_object_object_get(schemes->names, ++dot);
	for (char *dot; !value && (dot = strrchr(parent.text, '.'));) {
		*dot = '\0';
		value = json_object_object_get(schemes->names, parent.text);
	}
	return value;
}

static json_object *find_by_pattern(const struct schemes *schemes, const char *module)
{
	pcre2_match_data *data = schemes->n_patterns ? pcre2_match_data_create(1, NULL) : NULL;
	json_object *value = NULL;

	for (size_t i = 0; data && !value && i < schemes->n_patterns; i++)
		if (schemes->patterns[i].code && pcre2_match(schemes->patterns[i].code, (PCRE2_SPTR)module,
							     PCRE2_ZERO_TERMINATED, 0, 0, data, NULL) >= 0)
			value = schemes->patterns[i].value;
	pcre2_match_data_free(data);
	return value;
}

struct named_scheme schemes_lookup(const struct schemes *schemes, const char *module)
{
	json_object *value = find_by_name(schemes, module);

	value = value ? value : find_by_pattern(schemes, module);
	if (json_object_is_type(value, json_type_int))
		return (struct named_scheme){ &schemes->items[json_object_get_int(value)] };
	return (struct named_scheme){ .unserved = json_object_get_string(value) };
}
