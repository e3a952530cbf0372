#include "daemon/ranks/placement.h"

#include <stdio.h>

#include "common/json_file.h"
#include "common/json_reader.h"
#include "proto/placement.h"

/* Returns the first entry for a layer, or NULL. */
static json_object *find_entry(const json_object *placement, const char *model, int64_t layer)
{
	json_object *layers = json_object_object_get(placement, "layers");

	for (size_t i = 0; i < json_length(layers); i++) {
		json_object *entry = json_object_array_get_idx(layers, i);

		if (json_object_get_int64(json_object_object_get(entry, "layer")) == layer &&
		    strcmp(json_text(json_object_object_get(entry, "model")), model) == 0)
			return entry;
	}
	return NULL;
}

static void check_entry(const struct json_reader *entry, const json_object *placement, uint32_t groups)
{
	const char *model = json_text(key_of_type(entry, "model", json_type_string));
	json_object *layer = key_of_type(entry, "layer", json_type_int);
	json_object *owners = key_of_type(entry, "expert_groups", json_type_array);

	if (find_entry(placement, model, json_object_get_int64(layer)) != entry->json)
		refuse(entry, -EINVAL, "layer %s is placed twice", json_show(layer));
	for (size_t e = 0; e < json_length(owners); e++) {
		json_object *owner = json_object_array_get_idx(owners, e);

		if (!json_is_integer_in(owner, 0, groups - 1))
			refuse(entry, -EINVAL, "expert %zu is in group %.40s, but there are 0 to %u", e,
			       json_show(owner), groups - 1);
	}
}

static int check(json_object *placement, uint32_t job_groups, struct error *err)
{
	const struct json_reader file = json_reader_start(placement, err);
	json_object *version = key_of_type(&file, "version", json_type_int);

	if (json_object_get_int64(version) != PLACEMENT_VERSION)
		refuse(&file, -ENOTSUP, "it has version %s, and this moed reads %d", json_show(version),
		       PLACEMENT_VERSION);

	const uint32_t groups = key_integer(&file, "groups", 1, PLACEMENT_MAX_GROUPS);
	json_object *layers = key_of_type(&file, "layers", json_type_array);

	if (job_groups && groups != job_groups)
		refuse(&file, -EINVAL,
		       "it is for %u groups of ranks, and this job has %u; make another with moectl placement --groups "
		       "%u",
		       groups, job_groups, job_groups);
	for (size_t i = 0; err->code == 0 && i < json_length(layers); i++) {
		struct json_reader entry = { json_object_array_get_idx(layers, i), .err = err };

		snprintf(entry.path, sizeof entry.path, "layers[%zu]: ", i);
		check_entry(&entry, placement, groups);
	}
	return err->code;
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
