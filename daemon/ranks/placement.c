#include "daemon/ranks/placement.h"

#include "common/json_file.h"
#include "proto/placement.h"

static int get(const json_object *object, const char *key, json_type type, json_object **ret, struct error *err)
{
	if (!json_object_object_get_ex(object, key, ret) || !json_object_is_type(*ret, type))
		return error_set(err, -EINVAL, "'%s' is missing, or is no %s", key, json_type_to_name(type));
	return 0;
}

static int64_t number(const json_object *object, const char *key)
{
	return json_object_get_int64(json_object_object_get(object, key));
}

/* Gives the first entry for a layer, or NULL. All before it have been checked. */
static json_object *find_entry(const json_object *placement, const char *model, int64_t layer)
{
	const json_object *layers = json_object_object_get(placement, "layers");

	for (size_t i = 0; i < json_object_array_length(layers); i++) {
		json_object *entry = json_object_array_get_idx(layers, i);

		if (number(entry, "layer") == layer &&
		    strcmp(json_object_get_string(json_object_object_get(entry, "model")), model) == 0)
			return entry;
	}
	return NULL;
}

static int check_entry(const json_object *placement, const json_object *entry, struct error *err)
{
	const int64_t groups = number(placement, "groups");
	json_object *model, *layer, *owners;

	if (get(entry, "model", json_type_string, &model, err) < 0 ||
	    get(entry, "layer", json_type_int, &layer, err) < 0 ||
	    get(entry, "expert_groups", json_type_array, &owners, err) < 0)
		return -EINVAL;
	if (find_entry(placement, json_object_get_string(model), json_object_get_int64(layer)) != entry)
		return error_set(err, -EINVAL, "layer %s is placed twice", json_show(layer));
	for (size_t e = 0; e < json_object_array_length(owners); e++) {
		json_object *owner = json_object_array_get_idx(owners, e);

		if (!json_object_is_type(owner, json_type_int) ||
		    (uint64_t)json_object_get_int64(owner) >= (uint64_t)groups)
			return error_set(err, -EINVAL, "expert %zu is in group %.40s, but there are 0 to %d", e,
					 json_show(owner), (int)groups - 1);
	}
	return 0;
}

static int check(const json_object *placement, uint32_t groups, struct error *err)
{
	json_object *version, *count, *layers;

	if (get(placement, "version", json_type_int, &version, err) < 0)
		return -EINVAL;
	if (json_object_get_int64(version) != PLACEMENT_VERSION)
		return error_set(err, -ENOTSUP, "it has version %s, and this moed reads %d", json_show(version),
				 PLACEMENT_VERSION);
	if (get(placement, "groups", json_type_int, &count, err) < 0 ||
	    get(placement, "layers", json_type_array, &layers, err) < 0)
		return -EINVAL;

	const int64_t n = json_object_get_int64(count);
	if (n < 1 || n > PLACEMENT_MAX_GROUPS)
		return error_set(err, -EINVAL, "'groups' is %s, but must be from 1 to %d", json_show(count),
				 PLACEMENT_MAX_GROUPS);
	if (groups && n != groups)
		return error_set(err, -EINVAL,
				 "it is for %d groups of ranks, and this job has %u; make another with moectl "
				 "placement --groups %u",
				 (int)n, groups, groups);
	for (size_t i = 0; i < json_object_array_length(layers); i++) {
		if (check_entry(placement, json_object_array_get_idx(layers, i), err) < 0) {
			error_prefix(err, "layers[%zu]", i);
			return -EINVAL;
		}
	}
	return 0;
}

int placement_read(const char *path, uint32_t groups, json_object **ret, struct error *err)
{
	json_object *placement;

	int r = json_file_load(path, &placement, err);
	if (r < 0)
		return r;
	r = check(placement, groups, err);
	if (r == 0) {
		*ret = placement;
		return 0;
	}
	error_prefix(err, "%.200s", path);
	json_object_put(placement);
	return r;
}

int placement_find(const json_object *placement, const char *model, uint32_t layer, uint32_t experts, uint16_t *owners,
		   struct error *err)
{
	const json_object *list = json_object_object_get(find_entry(placement, model, layer), "expert_groups");

	if (!list)
		return 0;
	if (json_object_array_length(list) != experts)
		return error_set(err, -EINVAL, "--placement has %zu experts for it, and the model has %u",
				 json_object_array_length(list), experts);
	for (uint32_t e = 0; e < experts; e++)
		owners[e] = (uint16_t)json_object_get_int(json_object_array_get_idx(list, e));
	return 1;
}
