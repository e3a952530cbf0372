/* JSON objects in files, with errors that name the file. */
#pragma once

#include <json-c/json.h>

#include "common/file.h"

#define JSON_MAX_BYTES 100000000 /* also the limit that safetensors sets on its header */

/* An upload's values are limited further, since as a tree one can take 300 times its size. */
#define JSON_MAX_UPLOADED_VALUE_BYTES (1 << 20)

/* A visitor is called for each member of an object. `value` is NULL for a JSON null, and is released after the call. */
typedef int json_visitor(void *context, const char *key, json_object *value, struct error *err);

/* Parses the object that fills a range of a file, one member at a time, and stops at the first error. This is for
 * safetensors headers: as one tree, a header would hide a name that comes twice, and would take twenty times its size.
 */
int json_file_visit(const struct file *file, uint64_t offset, uint64_t size, json_visitor *visit, void *context,
		    struct error *err);

/* These parse a file that holds one object. Release *ret with json_object_put(). */
int json_file_read(const struct file *file, json_object **ret, struct error *err);
int json_file_load(const char *path, json_object **ret, struct error *err);

/* json_file_parse() loads the file `name` in a folder and passes its object to `parse`. If that fails, the file's path
 * is put before the error message. */
typedef int json_parser(void *context, json_object *json, struct error *err);
int json_file_parse(const char *folder, const char *name, json_parser *parse, void *context, struct error *err);

/* Returns a value's text for an error message. The text is valid for as long as the value is. */
const char *json_show(json_object *value);
