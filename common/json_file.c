#include "common/json_file.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/json.h"
#include "common/util.h"

#define UTF8_MARK "\xef\xbb\xbf"

struct parser {
	const char *path;
	const char *text, *at, *end; /* *end is a NUL */
	json_tokener *tokener;
	int depth;
	struct error *err;
};

static int syntax_error(const struct parser *parser, const char *fault)
{
	size_t line = 1;

	if (parser->at >= parser->end)
		return error_set(parser->err, -EBADMSG, "%s: the JSON ends early; the file may be cut short",
				 parser->path);
	for (const char *c = parser->text; c < parser->at; c++)
		line += *c == '\n';
	return error_set(parser->err, -EBADMSG, "%s: invalid JSON on line %zu: %s", parser->path, line, fault);
}

static char peek(struct parser *parser)
{
	parser->at += strspn(parser->at, " \t\r\n");
	return *parser->at;
}

static bool consume(struct parser *parser, char mark)
{
	bool found = peek(parser) == mark;

	parser->at += found;
	return found;
}

/* json-c leaves out what it has no memory for, and only errno tells. */
static int parse_scalar(struct parser *parser, json_object **ret)
{
	json_tokener_reset(parser->tokener);
	errno = 0;
	*ret = json_tokener_parse_ex(parser->tokener, parser->at, (int)(parser->end - parser->at) + 1);
	if (errno == ENOMEM)
		return error_no_memory(parser->err);
	parser->at += MIN(json_tokener_get_parse_end(parser->tokener), (size_t)(parser->end - parser->at));

	enum json_tokener_error fault = json_tokener_get_error(parser->tokener);
	return fault == json_tokener_success ? 0 : syntax_error(parser, json_tokener_error_desc(fault));
}

/* A NULL key is that of an array's item. */
static int add_member(void *parent, const char *key, json_object *value, struct error *err)
{
	if (!json_attach(parent, key, value))
		return error_no_memory(err);
	json_object_get(value);
	return 0;
}

static int parse_members(struct parser *parser, char closing, json_visitor *visit, void *context);

/* Objects and arrays are not left to json-c, whose parser can crash within them when memory runs out. Release *ret
 * whatever the result. */
static int parse_value(struct parser *parser, json_object **ret)
{
	bool is_object = consume(parser, '{');

	if (!is_object && !consume(parser, '['))
		return parse_scalar(parser, ret);
	if (parser->depth == JSON_MAX_DEPTH)
		return syntax_error(parser, "nesting too deep");
	*ret = is_object ? json_object_new_object() : json_object_new_array();
	if (!*ret)
		return error_no_memory(parser->err);

	parser->depth++;
	int r = parse_members(parser, is_object ? '}' : ']', add_member, *ret);
	parser->depth--;
	return r;
}

static int parse_key(struct parser *parser, json_object **ret)
{
	int r = peek(parser) == '"' ? parse_scalar(parser, ret) : syntax_error(parser, "expected a quoted name");

	return r < 0 || consume(parser, ':') ? r : syntax_error(parser, "expected a colon");
}

static int parse_members(struct parser *parser, char closing, json_visitor *visit, void *context)
{
	int r = 0;

	for (bool first = true; r == 0 && !consume(parser, closing); first = false) {
		json_object *key = NULL, *value = NULL;

		if (!first && !consume(parser, ','))
			return syntax_error(parser, "expected a comma");
		if (closing == '}')
			r = parse_key(parser, &key);
		if (r == 0)
			r = parse_value(parser, &value);
		if (r == 0)
			r = visit(context, json_object_get_string(key), value, parser->err);
		json_object_put(key);
		json_object_put(value);
	}
	return r;
}

static int parse_document(struct parser *parser, json_visitor *visit, void *context)
{
	if (!consume(parser, '{'))
		return error_set(parser->err, -EBADMSG, "%s: expected one JSON object", parser->path);

	int r = parse_members(parser, '}', visit, context);
	peek(parser);
	return r < 0 || parser->at == parser->end ? r : syntax_error(parser, "text follows the object");
}

/* Editors on Windows may add a byte order mark, or save in another encoding. */
static int check_encoding(struct parser *parser)
{
	const char *text = parser->text;

	if (strncmp(text, UTF8_MARK, strlen(UTF8_MARK)) == 0)
		parser->at += strlen(UTF8_MARK);
	else if (parser->end - text >= 2 &&
		 (!text[0] != !text[1] || memcmp(text, "\xff\xfe", 2) == 0 || memcmp(text, "\xfe\xff", 2) == 0))
		return error_set(parser->err, -EBADMSG, "%s looks like UTF-16; save it as UTF-8", parser->path);
	return 0;
}

int json_file_visit(const struct file *file, uint64_t offset, uint64_t size, json_visitor *visit, void *context,
		    struct error *err)
{
	if (size > JSON_MAX_BYTES)
		return error_set(err, -EFBIG, "%s: %" PRIu64 " bytes of JSON are over the limit of %d", file->path,
				 size, JSON_MAX_BYTES);

	json_tokener *tokener = json_tokener_new();
	if (!tokener)
		return error_no_memory(err);
	json_tokener_set_flags(tokener, JSON_TOKENER_STRICT | JSON_TOKENER_ALLOW_TRAILING_CHARS);

	char *text = calloc(size + 1, 1);
	int r = text ? file_read(file, offset, size, text, err) : error_no_memory(err);
	if (r == 0) {
		struct parser parser = { file->path, text, text, text + size, tokener, .depth = 1, .err = err };

		r = check_encoding(&parser);
		if (r == 0)
			r = parse_document(&parser, visit, context);
	}
	free(text);
	json_tokener_free(tokener);
	return r;
}

int json_file_load(const char *path, json_object **ret, struct error *err)
{
	struct file file;
	int r = file_open(&file, path, err);

	if (r < 0)
		return r;
	json_object *object = json_object_new_object();
	r = object ? json_file_visit(&file, 0, file.size, add_member, object, err) : error_no_memory(err);
	file_close(&file);
	if (r < 0) {
		json_object_put(object);
		return r;
	}
	*ret = object;
	return 0;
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
