#include "checkpoint/quant/method.h"

#include <stdlib.h>
#include <strings.h>

#include "common/util.h"

#define MAX_GROUP (1 << 20)
#define GROUP_UNIT 16 /* see struct quantization */

bool key_holds(const struct json_reader *reader, const char *key, const char *word)
{
	return strcasecmp(json_text(key_value(reader, key)), word) == 0;
}

void key_require(const struct json_reader *reader, const char *key, const char *word)
{
	if (key_value(reader, key) && !key_holds(reader, key, word))
		refuse_value(reader, -ENOTSUP, key, "is served only as %s", word);
}

uint32_t read_group(const struct json_reader *reader, uint32_t fallback)
{
	if (json_is_integer_in(key_value(reader, "group_size"), -1, -1))
		return 0;

	uint32_t group = key_integer_or(reader, "group_size", 1, MAX_GROUP, fallback);
	if (group % GROUP_UNIT != 0)
		refuse_value(reader, -ENOTSUP, "group_size", "must be -1 or a multiple of %d", GROUP_UNIT);
	return group;
}

/* A block is [ROWS, COLUMNS] or "ROWSxCOLUMNS". Returns 0 for anything else. */
static long block_side(json_object *block, size_t axis)
{
	json_object *side = json_length(block) == 2 ? json_object_array_get_idx(block, axis) : NULL;
	char *rest;
	long sides[2] = { strtol(json_text(block), &rest, 10) };

	if (side)
		return json_is_integer_in(side, 1, MAX_GROUP) ? json_object_get_int(side) : 0;
	sides[1] = *rest == 'x' ? strtol(rest + 1, &rest, 10) : 0;
	return *rest ? 0 : sides[axis];
}

void read_block(const struct json_reader *reader, const char *key, struct scheme *scheme)
{
	json_object *block = key_value(reader, key);
	const long rows = block_side(block, 0), cols = block_side(block, 1);

	if (MIN(rows, cols) < 1 || MAX(rows, cols) > MAX_GROUP || cols % GROUP_UNIT != 0) {
		refuse_value(reader, -ENOTSUP, key, "must be [rows, columns], with a multiple of %d columns",
			     GROUP_UNIT);
		return;
	}
	scheme->block_rows = (uint32_t)rows;
	scheme->group = (uint32_t)cols;
}

void read_fp8_activations(const struct json_reader *reader, struct scheme *scheme)
{
	const char *key = "activation_scheme";

	scheme->rounding = key_holds(reader, key, "static") ? ROUNDING_E4M3_STATIC : ROUNDING_E4M3_DYNAMIC;
	if (scheme->rounding == ROUNDING_E4M3_STATIC)
		return;
	scheme->rounding_group = scheme->group;
	scheme->power_of_two = key_holds(reader, "scale_fmt", "ue8m0");
	scheme->other_rounding = (scheme->group && scheme->group != FP8_GROUP) ||
				 (key_value(reader, key) && !key_holds(reader, key, "dynamic"));
}

bool read_wide(const struct json_reader *reader, const char *key)
{
	uint32_t bits = key_integer(reader, key, 1, 64);

	if (bits != 4 && bits != 8)
		refuse_value(reader, -ENOTSUP, key, "is served only as 4 or 8");
	return bits == 8;
}

bool has_members(json_object *object)
{
	return json_object_is_type(object, json_type_object) && json_object_object_length(object) > 0;
}
