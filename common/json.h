/* Helpers that build JSON with json-c. A failed allocation gives a NULL parent, and values that are added to such a
 * parent are freed, so callers need not check each step. */
#pragma once

#include <errno.h>
#include <inttypes.h>
#include <json-c/json.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#define JSON_FLAGS (JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE)

/* Adds a value under `key`, or with a NULL key to the end of an array. It always takes ownership of the value. Returns
 * the value, or NULL if it could not be added. */
static inline json_object *json_add(json_object *parent, const char *key, json_object *value)
{
	if (parent && (key ? json_object_object_add(parent, key, value) : json_object_array_add(parent, value)) == 0)
		return value;
	json_object_put(value);
	return NULL;
}

static inline void json_add_text(json_object *parent, const char *key, const char *text)
{
	json_add(parent, key, json_object_new_string(text));
}

static inline void json_add_count(json_object *parent, const char *key, uint64_t count)
{
	json_add(parent, key, json_object_new_uint64(count));
}

/* Adds the value as a string of 16 hexadecimal digits, since many JSON readers would round a 64-bit number. */
static inline void json_add_hex(json_object *parent, const char *key, uint64_t value)
{
	char text[17];

	snprintf(text, sizeof text, "%016" PRIx64, value);
	json_add_text(parent, key, text);
}

/* JSON has no NaN or infinity, so those become null. */
static inline void json_add_real(json_object *parent, const char *key, double value)
{
	json_add(parent, key, isfinite(value) ? json_object_new_double(value) : NULL);
}

static inline void json_add_counts(json_object *parent, const char *key, const uint64_t *counts, size_t n)
{
	json_object *array = json_add(parent, key, json_object_new_array());

	for (size_t i = 0; i < n; i++)
		json_add_count(array, NULL, counts[i]);
}

/* Starts a document. When memory runs out, json-c drops values and shows that only in errno, so call nothing that sets
 * errno before json_finish(). */
static inline json_object *json_start(void)
{
	errno = 0;
	return json_object_new_object();
}

/* Frees the document and returns its text, which the caller frees. Returns NULL if memory ran out at any step. */
static inline char *json_finish(json_object *root)
{
	const char *text = root ? json_object_to_json_string_ext(root, JSON_FLAGS) : NULL;
	char *copy = text && errno != ENOMEM ? strdup(text) : NULL;

	json_object_put(root);
	return copy;
}
