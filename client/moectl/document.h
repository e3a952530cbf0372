/* Reads the daemon's JSON documents. What is missing counts as 0, NaN, "?" or NULL, as does all within a NULL object.
 */
#pragma once

#include <stdbool.h>

#include "common/error.h"
#include "common/json.h"
#include "common/json_reader.h"

/* Frees the text, and replaces *document. If `model` is not NULL, other models are left out. */
int document_parse(char *json, const char *model, json_object **document, struct error *err);

static inline json_object *member(const json_object *object, const char *key)
{
	return json_object_object_get(object, key);
}

static inline uint64_t count(const json_object *object, const char *key)
{
	return json_object_get_uint64(member(object, key));
}

static inline double real(const json_object *object, const char *key)
{
	return member(object, key) ? json_object_get_double(member(object, key)) : NAN;
}

static inline const char *text(const json_object *object, const char *key)
{
	return member(object, key) ? json_object_get_string(member(object, key)) : "?";
}

static inline size_t length(const json_object *object, const char *key)
{
	return json_length(member(object, key));
}

/* NULL past the end. */
static inline json_object *item(const json_object *object, const char *key, size_t i)
{
	return i < length(object, key) ? json_object_array_get_idx(member(object, key), i) : NULL;
}

/* The figures of the daemon, a client or a layer: since its start, or recent. */
static inline const json_object *period(const json_object *object, bool recent)
{
	return recent ? member(object, "recent") : object;
}
