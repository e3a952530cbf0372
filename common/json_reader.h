/* A json_reader reads the keys of a JSON config. It keeps the first error, so that a run of keys needs no test after
 * each. An invalid key reads as its fallback or as the least value allowed, so the caller can go on computing with it,
 * and even divide by it wherever a valid value would be safe. */
#pragma once

#include <json-c/json.h>
#include <stdbool.h>

#include "common/error.h"

struct json_reader {
	json_object *json;
	char path[120]; /* The object's place in its file, for messages: "" or "text_config.", for example. */
	struct error *err;
};

/* `err` may not be NULL. Its code stays 0 until a key is refused. */
struct json_reader json_reader_start(json_object *json, struct error *err);

/* Returns a reader for the object under a key, which shares this reader's error. If the key is absent, null or not an
 * object, the new reader has no keys. */
struct json_reader json_reader_enter(const struct json_reader *reader, const char *key);

/* Records an error, unless there is one already. The message starts with a key, and the object's path is put before it.
 */
void refuse(const struct json_reader *reader, int code, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* Records the error "KEY is VALUE, but ...", or "KEY is missing". */
void refuse_value(const struct json_reader *reader, int code, const char *key, const char *format, ...)
	__attribute__((format(printf, 4, 5)));

bool key_present(const struct json_reader *reader, const char *key);

/* Returns NULL for a key that is absent or null. */
json_object *key_value(const struct json_reader *reader, const char *key);

/* Returns the value of a required key, or NULL if it is refused. */
json_object *key_of_type(const struct json_reader *reader, const char *key, json_type type);

uint32_t key_integer(const struct json_reader *reader, const char *key, uint32_t min, uint32_t max);

/* Returns the fallback for an absent key. A fallback below `min` makes the key required. */
uint32_t key_integer_or(const struct json_reader *reader, const char *key, uint32_t min, uint32_t max,
			uint32_t fallback);

/* Returns the fallback for an absent key. A NaN fallback makes the key required. */
double key_real_or(const struct json_reader *reader, const char *key, double min, double max, double fallback);

/* Returns the fallback for an absent key. Null is false, as in Python. */
bool key_boolean_or(const struct json_reader *reader, const char *key, bool fallback);

/* Looks up the key's string in a table of words, in any letter case, and returns its index. The words lie `stride`
 * bytes apart, and a NULL one is skipped. An absent key gives the fallback; a negative fallback makes the key required.
 */
int key_choice(const struct json_reader *reader, const char *key, const char *const *words, size_t stride, size_t count,
	       int fallback);

/* These call key_choice() for an array of words, and for an array of structs with a `name`. */
#define KEY_WORD(reader, key, words, fallback)                                                                         \
	key_choice(reader, key, words, sizeof *(words), sizeof(words) / sizeof *(words), fallback)
#define KEY_ROW(reader, key, rows, fallback)                                                                           \
	key_choice(reader, key, &(rows)->name, sizeof *(rows), sizeof(rows) / sizeof *(rows), fallback)

/* Returns a string's text, and "" for any other value. */
const char *json_text(json_object *value);

/* Returns an array's length, and 0 for any other value. */
size_t json_length(json_object *value);

bool json_is_integer_in(json_object *value, int64_t min, int64_t max);
