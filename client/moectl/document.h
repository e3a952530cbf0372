/* Reads and prints JSON documents. What is missing counts as 0, NaN, "?" or NULL, as does all within a NULL object. */
#pragma once

#include "client/moectl/moectl.h"
#include "common/json.h"
#include "common/json_reader.h"

/* Frees the text, and replaces *document. If `model` is not NULL, other models are left out. */
int document_parse(char *json, const char *model, json_object **document, struct error *err);

/* Prints a document on one line, and frees it. */
void print_json(json_object *root);

/* Prints a document as JSON if --json was given, and otherwise through `print`. Then it frees the document. */
void document_print(json_object *root, void (*print)(json_object *root));

/* A command's --json sets this. A command that has no other option uses this list. */
extern bool as_json;
extern const struct flag json_flags[];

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
