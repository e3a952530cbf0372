#include "common/json_file.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/json.h"
#include "common/util.h"

#define UTF8_MARK "\xef\xbb\xbf"
#define MAX_DEPTH 33 /* json-c counts the innermost value too, so this allows 32 nested objects or arrays */

struct json_cursor {
	const char *path;
	size_t max_value_size;
	char *start;
	const char *at, *end; /* *end is a NUL */
	json_tokener *tokener;
};

static int syntax_error(const struct json_cursor *text, const char *fault, struct error *err)
{
	size_t line = 1;

	if (text->at >= text->end)
		return error_set(err, -EBADMSG, "%s: the JSON ends early; the file may be cut short", text->path);
	for (const char *c = text->start; c < text->at; c++)
		line += *c == '\n';
	return error_set(err, -EBADMSG, "%s: invalid JSON on line %zu: %s", text->path, line, fault);
}

/* Skips white space, and returns the character after it. */
static char peek(struct json_cursor *text)
{
	text->at += strspn(text->at, " \t\r\n");
	return *text->at;
}

/* Reads a range of a file that should hold an object. Call close_text() whatever the result. */
static int open_text(struct json_cursor *text, const struct file *file, uint64_t offset, uint64_t size,
		     struct error *err)
{
	*text = (struct json_cursor){ file->path, file->is_upload ? JSON_MAX_UPLOADED_VALUE_BYTES : JSON_MAX_BYTES };
	if (size > JSON_MAX_BYTES)
		return error_set(err, -EFBIG, "%s: %" PRIu64 " bytes of JSON are over the limit of %d", file->path,
				 size, JSON_MAX_BYTES);

	char *start = text->start = calloc(size + 1, 1);
	text->tokener = json_tokener_new_ex(MAX_DEPTH);
	int r = start && text->tokener ? file_read(file, offset, size, start, err) : error_no_memory(err);
	if (r != 0)
		return r;
	json_tokener_set_flags(text->tokener, JSON_TOKENER_STRICT | JSON_TOKENER_ALLOW_TRAILING_CHARS);
	text->at = start + (strncmp(start, UTF8_MARK, strlen(UTF8_MARK)) == 0 ? strlen(UTF8_MARK) : 0);
	text->end = start + size;

	if (size >= 2 &&
	    (!start[0] != !start[1] || memcmp(start, "\xff\xfe", 2) == 0 || memcmp(start, "\xfe\xff", 2) == 0))
		return error_set(err, -EBADMSG, "%s looks like UTF-16; save it as UTF-8", file->path);
	return peek(text) == '{' ? 0 : error_set(err, -EBADMSG, "%s: expected one JSON object", file->path);
}

/* Frees the cursor. Returns `result`, or a syntax error if that is 0 and text follows the object. */
static int close_text(struct json_cursor *text, int result, struct error *err)
{
	if (result == 0 && (peek(text) || text->at != text->end))
		result = syntax_error(text, "text follows the object", err);
	if (text->tokener)
		json_tokener_free(text->tokener);
	free(text->start);
	return result;
}

/* Parses the value at the cursor. Release *ret whatever the result. When memory runs out, json-c drops values and shows
 * that only in errno. */
static int parse_value(struct json_cursor *text, json_object **ret, struct error *err)
{
	const size_t left = (size_t)(text->end - text->at);

	json_tokener_reset(text->tokener);
	errno = 0;
	*ret = json_tokener_parse_ex(text->tokener, text->at, (int)MIN(left, text->max_value_size) + 1);
	if (errno == ENOMEM)
		return error_no_memory(err);
	text->at += MIN(json_tokener_get_parse_end(text->tokener), left);

	enum json_tokener_error fault = json_tokener_get_error(text->tokener);
	if (fault == json_tokener_continue && left > text->max_value_size)
		return error_set(err, -EFBIG, "%s: a JSON value is over the limit of %zu bytes", text->path,
				 text->max_value_size);
	return fault == json_tokener_success ? 0 : syntax_error(text, json_tokener_error_desc(fault), err);
}

int json_file_read(const struct file *file, json_object **ret, struct error *err)
{
	json_object *object = NULL;
	struct json_cursor text;

	int r = open_text(&text, file, 0, file->size, err);
	r = close_text(&text, r == 0 ? parse_value(&text, &object, err) : r, err);
	if (r == 0)
		*ret = object;
	else
		json_object_put(object);
	return r;
}

int json_file_load(const char *path, json_object **ret, struct error *err)
{
	struct file file;

	int r = file_open(&file, path, err);
	if (r == 0)
		r = json_file_read(&file, ret, err);
	file_close(&file);
	return r;
}

static int expect(struct json_cursor *text, char mark, const char *fault, struct error *err)
{
	if (peek(text) != mark)
		return syntax_error(text, fault, err);
	text->at++;
	return 0;
}

int json_file_visit(const struct file *file, uint64_t offset, uint64_t size, json_visitor *visit, void *context,
		    struct error *err)
{
	struct json_cursor text;

	int r = open_text(&text, file, offset, size, err);
	if (r == 0)
		text.at++;
	for (bool first = true; r == 0 && peek(&text) != '}'; first = false) {
		json_object *key = NULL, *value = NULL;

		if (!first)
			r = expect(&text, ',', "expected a comma", err);
		if (r == 0)
			r = peek(&text) == '"' ? parse_value(&text, &key, err)
					       : syntax_error(&text, "expected a quoted name", err);
		if (r == 0)
			r = expect(&text, ':', "expected a colon", err);
		if (r == 0)
			r = parse_value(&text, &value, err);
		if (r == 0)
			r = visit(context, json_object_get_string(key), value, err);
		json_object_put(key);
		json_object_put(value);
	}
	text.at += r == 0;
	return close_text(&text, r, err);
}

int json_file_parse(const char *folder, const char *name, json_parser *parse, void *context, struct error *err)
{
	char *path = path_join(folder, name);
	json_object *json;

	if (!path)
		return error_no_memory(err);
	int r = json_file_load(path, &json, err);
	if (r == 0) {
		r = parse(context, json, err);
		if (r < 0)
			error_prefix(err, "%s", path);
		json_object_put(json);
	}
	free(path);
	return r;
}

const char *json_show(json_object *value)
{
	const char *text = json_object_to_json_string_ext(value, JSON_FLAGS);

	return text ? text : "?";
}
