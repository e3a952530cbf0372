#include "checkpoint/quant/method.h"

#include <strings.h>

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

void read_block(const struct json_reader *reader, const char *key, struct scheme *scheme)
{
	json_object *block = key_value(reader, key);
	json_object *rows = json_length(block) == 2 ? json_object_array_get_idx(block, 0) : NULL;
	json_object *cols = rows ? json_object_array_get_idx(block, 1) : NULL;

	if (!json_is_integer_in(rows, 1, MAX_GROUP) || !json_is_integer_in(cols, 1, MAX_GROUP) ||
	    json_object_get_int(cols) % GROUP_UNIT != 0) {
		refuse_value(reader, -ENOTSUP, key, "must be [rows, columns], with a multiple of %d columns",
			     GROUP_UNIT);
		return;
	}
	scheme->block_rows = json_object_get_int(rows);
	scheme->group = json_object_get_int(cols);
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
