#include "common/json_reader.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "common/json_file.h"

struct json_reader json_reader_start(json_object *json, struct error *err)
{
	err->code = 0;
	return (struct json_reader){ .json = json, .err = err };
}

struct json_reader json_reader_enter(const struct json_reader *reader, const char *key)
{
	struct json_reader inner = *reader;
	size_t used = strlen(inner.path);

	inner.json = key_value(reader, key);
	snprintf(inner.path + used, sizeof inner.path - used, "%s.", key);
	if (inner.json && !json_object_is_type(inner.json, json_type_object)) {
		refuse_value(reader, -EINVAL, key, "must be an object");
		inner.json = NULL;
	}
	return inner;
}

void refuse(const struct json_reader *reader, int code, const char *format, ...)
{
	char text[sizeof reader->err->message];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof text, format, arguments);
	va_end(arguments);
	if (reader->err->code == 0)
		error_format(reader->err, code, "%s%s", reader->path, text);
}

void refuse_value(const struct json_reader *reader, int code, const char *key, const char *format, ...)
{
	char text[sizeof reader->err->message];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof text, format, arguments);
	va_end(arguments);
	if (key_present(reader, key))
		refuse(reader, code, "%s is %.80s, but %s", key, json_show(key_value(reader, key)), text);
	else
		refuse(reader, -EINVAL, "%s is missing", key);
}

bool key_present(const struct json_reader *reader, const char *key)
{
	return json_object_object_get_ex(reader->json, key, NULL);
}

json_object *key_value(const struct json_reader *reader, const char *key)
{
	return json_object_object_get(reader->json, key);
}

json_object *key_of_type(const struct json_reader *reader, const char *key, json_type type)
{
	if (json_object_is_type(key_value(reader, key), type))
		return key_value(reader, key);
	refuse_value(reader, -EINVAL, key, "must be a JSON %s", json_type_to_name(type));
	return NULL;
}

uint32_t key_integer(const struct json_reader *reader, const char *key, uint32_t min, uint32_t max)
{
	json_object *value = key_value(reader, key);

	if (json_is_integer_in(value, min, max))
		return (uint32_t)json_object_get_int64(value);
	refuse_value(reader, -EINVAL, key, "must be an integer from %u to %u", min, max);
	return min;
}

uint32_t key_integer_or(const struct json_reader *reader, const char *key, uint32_t min, uint32_t max,
			uint32_t fallback)
{
	return key_present(reader, key) || fallback < min ? key_integer(reader, key, min, max) : fallback;
}

double key_real_or(const struct json_reader *reader, const char *key, double min, double max, double fallback)
{
	json_object *value = key_value(reader, key);

	if (!key_present(reader, key) && !isnan(fallback))
		return fallback;
	if (json_object_is_type(value, json_type_double) || json_object_is_type(value, json_type_int)) {
		double real = json_object_get_double(value);

		if (real >= min && real <= max)
			return real;
	}
	refuse_value(reader, -EINVAL, key, "must be a number from %g to %g", min, max);
	return min;
}

bool key_boolean_or(const struct json_reader *reader, const char *key, bool fallback)
{
	json_object *value = key_value(reader, key);

	if (value && !json_object_is_type(value, json_type_boolean))
		refuse_value(reader, -EINVAL, key, "must be true or false");
	return key_present(reader, key) ? json_object_get_boolean(value) : fallback;
}

int key_choice(const struct json_reader *reader, const char *key, const char *const *words, size_t stride, size_t count,
	       int fallback)
{
	struct name_list served = { "" };
	int first = -1;

	if (!key_present(reader, key) && fallback >= 0)
		return fallback;
	for (size_t i = 0; i < count; i++) {
		const char *word = *(const char *const *)((const char *)words + i * stride);

		if (!word)
			continue;
		if (strcasecmp(word, json_text(key_value(reader, key))) == 0)
			return (int)i;
		name_list_add(&served, word);
		first = first < 0 ? (int)i : first;
	}
	refuse_value(reader, -ENOTSUP, key, "is served only as %s", served.text);
	return first < 0 ? 0 : first;
}

const char *json_text(json_object *value)
{
	return json_object_is_type(value, json_type_string) ? json_object_get_string(value) : "";
}

size_t json_length(json_object *value)
{
	return json_object_is_type(value, json_type_array) ? json_object_array_length(value) : 0;
}

bool json_is_integer_in(json_object *value, int64_t min, int64_t max)
{
	return json_object_is_type(value, json_type_int) && json_object_get_int64(value) >= min &&
	       json_object_get_int64(value) <= max;
}
