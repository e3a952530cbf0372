/* Reads the keys of a JSON config. It keeps the first error, so that a run of keys needs no test after each. A key that
 * is wrong reads as its fallback or the least value allowed, which is safe to divide by wherever a right one is. */
#pragma once

#include <json-c/json.h>
#include <stdbool.h>

#include "common/error.h"

struct json_reader {
	json_object *json;
	char path[120]; /* of the object within its file: "" or "text_config." */
	struct error *err;
};

/* `err` may not be NULL. Its code stays 0 until a key is refused. */
struct json_reader json_reader_start(json_object *json, struct error *err);

/* Reads the object under a key, and shares the error. One that is absent, null or refused has no keys. */
struct json_reader json_reader_enter(const struct json_reader *reader, const char *key);

/* The message starts with a key, to which the path is added. */
void refuse(const struct json_reader *reader, int code, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* "KEY is VALUE, but ...", or "KEY is missing". */
void refuse_value(const struct json_reader *reader, int code, const char *key, const char *format, ...)
	__attribute__((format(printf, 4, 5)));

bool key_present(const struct json_reader *reader, const char *key);

/* NULL for a key that is absent or null. */
json_object *key_value(const struct json_reader *reader, const char *key);

/* Returns the value of a required key, or NULL if it is refused. */
json_object *key_of_type(const struct json_reader *reader, const char *key, json_type type);

uint32_t key_integer(const struct json_reader *reader, const char *key, uint32_t min, uint32_t max);

/* A fallback below `min` means that there is none. */
uint32_t key_integer_or(const struct json_reader *reader, const char *key, uint32_t min, uint32_t max,
			uint32_t fallback);

/* A NaN fallback means that there is none. */
double key_real_or(const struct json_reader *reader, const char *key, double min, double max, double fallback);

/* Null is false, as in Python. */
bool key_boolean_or(const struct json_reader *reader, const char *key, bool fallback);

/* Which word of a table the key holds. The words lie `stride` bytes apart, and a NULL one is skipped. A negative
 * fallback means that there is none. */
int key_choice(const struct json_reader *reader, const char *key, const char *const *words, size_t stride, size_t count,
	       int fallback);

/* The same for an array of words, and for an array of structs with a `name`. */
#define KEY_WORD(reader, key, words, fallback)                                                                         \
	key_choice(reader, key, words, sizeof *(words), sizeof(words) / sizeof *(words), fallback)
#define KEY_ROW(reader, key, rows, fallback)                                                                           \
	key_choice(reader, key, &(rows)->name, sizeof *(rows), sizeof(rows) / sizeof *(rows), fallback)

/* "" for anything but a string. */
const char *json_text(json_object *value);

/* 0 for anything but a list. */
size_t json_length(json_object *value);

bool json_is_integer_in(json_object *value, int64_t min, int64_t max);
