#include "checkpoint/container/gguf_header.h"

#include <byteswap.h>
#include <inttypes.h>
#include <stdio.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/container/gguf_types.h"
#include "checkpoint/container/layout.h"
#include "common/json.h"
#include "common/json_reader.h"
#include "common/util.h"

#define OLDEST_VERSION 2
#define MAX_KEPT_ARRAY CHECKPOINT_MAX_LAYERS /* The arrays that matter have a value for each layer. */

/* ---- Bytes ---- */

/* A cursor reads a header through a buffer. It keeps the first error, and reads zeros after one. */
struct cursor {
	const struct file *file;
	uint64_t position;
	uint64_t buffer_start, buffer_end; /* positions in the file */
	int result;
	struct error *err;
	uint8_t buffer[32 << 10];
};

#define fail(cursor, code, format, ...)                                                                                \
	((cursor)->result =                                                                                            \
		 (cursor)->result ? (cursor)->result                                                                   \
				  : error_set((cursor)->err, code, "%s" format, (cursor)->file->path, ##__VA_ARGS__))

/* Returns whether that many items were there to pass. */
static bool skip(struct cursor *cursor, uint64_t count, size_t size)
{
	if (count > (cursor->file->size - cursor->position) / size)
		fail(cursor, -EBADMSG, " is cut short or damaged: its header runs past the end, at %" PRIu64 " bytes",
		     cursor->file->size);
	else if (cursor->position + count * size > GGUF_MAX_HEADER_BYTES)
		fail(cursor, -EBADMSG, " has a header of over %d bytes, which is the limit", GGUF_MAX_HEADER_BYTES);
	else
		cursor->position += count * size;
	return cursor->result == 0;
}

/* `size` is at most that of the buffer. */
static void take(struct cursor *cursor, void *out, size_t size)
{
	const uint64_t start = cursor->position;

	if (skip(cursor, size, 1) && cursor->position > cursor->buffer_end) {
		cursor->buffer_start = start;
		cursor->buffer_end = MIN(start + sizeof cursor->buffer, cursor->file->size);
		cursor->result =
			file_read(cursor->file, start, cursor->buffer_end - start, cursor->buffer, cursor->err);
	}
	if (cursor->result == 0)
		memcpy(out, cursor->buffer + (start - cursor->buffer_start), size);
	else
		memset(out, 0, size);
}

#define TAKE(cursor, type)                                                                                             \
	({                                                                                                             \
		type value_;                                                                                           \
		take(cursor, &value_, sizeof value_);                                                                  \
		value_;                                                                                                \
	})

/* Passes over a string that does not fit, and then returns false. */
static bool take_string(struct cursor *cursor, char text[GGUF_MAX_NAME + 1])
{
	const uint64_t length = TAKE(cursor, uint64_t);

	memset(text, 0, GGUF_MAX_NAME + 1);
	if (length > GGUF_MAX_NAME)
		skip(cursor, length, 1);
	else
		take(cursor, text, length);
	return length <= GGUF_MAX_NAME;
}

static void take_name(struct cursor *cursor, const char *what, char name[GGUF_MAX_NAME + 1])
{
	if (!take_string(cursor, name))
		fail(cursor, -EBADMSG, ": the name of a %s is over the limit of %d bytes", what, GGUF_MAX_NAME);
}

static bool check_allocated(struct cursor *cursor, const void *pointer)
{
	if (!pointer && cursor->result == 0)
		cursor->result = error_no_memory(cursor->err);
	return cursor->result == 0;
}

/* ---- Keys ---- */

/* Strings and arrays have no fixed size. */
static const uint8_t value_sizes[GGUF_N_VALUE_TYPES] = { 1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8 };

static enum gguf_value_type take_value_type(struct cursor *cursor, const char *key)
{
	const uint32_t type = TAKE(cursor, uint32_t);

	if (type < GGUF_N_VALUE_TYPES)
		return type;
	fail(cursor, -EBADMSG, ": key %s has the unknown type %u", key, type);
	return GGUF_U8;
}

static json_object *take_number(struct cursor *cursor, enum gguf_value_type type)
{
	const unsigned unused_bits = 64 - 8 * value_sizes[type];
	union {
		uint64_t bits;
		float f32;
		double f64;
	} value = { 0 };

	take(cursor, &value, value_sizes[type]);
	if (type == GGUF_BOOL)
		return json_object_new_boolean(value.bits != 0);
	if (type == GGUF_F32 || type == GGUF_F64)
		return json_object_new_double(type == GGUF_F32 ? value.f32 : value.f64);
	if (type == GGUF_I8 || type == GGUF_I16 || type == GGUF_I32 || type == GGUF_I64)
		return json_object_new_int64((int64_t)(value.bits << unused_bits) >> unused_bits);
	return json_object_new_uint64(value.bits);
}

/* Takes ownership of the value, and returns it, or NULL on failure. */
static json_object *keep(struct cursor *cursor, json_object *parent, const char *key, json_object *value)
{
	value = value ? json_add(parent, key, value) : NULL;
	check_allocated(cursor, value);
	return value;
}

/* Returns false for an array that it only passed over, such as a tokenizer's. */
static bool take_array(struct cursor *cursor, const char *key, json_object *parent, const char *member)
{
	const enum gguf_value_type type = take_value_type(cursor, key);
	const uint64_t count = TAKE(cursor, uint64_t);

	if (type == GGUF_ARRAY) {
		fail(cursor, -ENOTSUP, ": key %s is an array of arrays", key);
		return false;
	}
	if (type == GGUF_STRING) {
		for (uint64_t i = 0; cursor->result == 0 && i < count; i++)
			skip(cursor, TAKE(cursor, uint64_t), 1);
		return false;
	}
	if (count > MAX_KEPT_ARRAY) {
		skip(cursor, count, value_sizes[type]);
		return false;
	}

	json_object *array = keep(cursor, parent, member, json_object_new_array());
	for (uint64_t i = 0; cursor->result == 0 && i < count; i++)
		keep(cursor, array, NULL, take_number(cursor, type));
	return true;
}

static void take_value(struct cursor *cursor, const char *key, json_object *parent, const char *member)
{
	const enum gguf_value_type type = take_value_type(cursor, key);
	char text[GGUF_MAX_NAME + 1];
	bool kept = true;

	if (type == GGUF_ARRAY)
		kept = take_array(cursor, key, parent, member);
	else if (type != GGUF_STRING)
		keep(cursor, parent, member, take_number(cursor, type));
	else if ((kept = take_string(cursor, text)))
		keep(cursor, parent, member, json_object_new_string(text));
	if (!kept && json_object_object_add(parent, member, NULL) < 0)
		check_allocated(cursor, NULL);
}

static void take_key(struct cursor *cursor, json_object *keys)
{
	char key[GGUF_MAX_NAME + 1], first_word[GGUF_MAX_NAME + 1];

	take_name(cursor, "key", key);

	const size_t length = strcspn(key, ".");
	const char *member = key + length + (key[length] == '.');
	snprintf(first_word, sizeof first_word, "%.*s", (int)length, key);

	json_object *parent = json_object_object_get(keys, first_word);
	if (!parent)
		parent = keep(cursor, keys, first_word, json_object_new_object());
	if (json_object_object_get_ex(parent, member, NULL))
		fail(cursor, -EBADMSG, ": key %s is listed twice", key);
	if (cursor->result == 0)
		take_value(cursor, key, parent, member);
}

static uint32_t find_alignment(struct cursor *cursor, json_object *keys)
{
	json_object *value;

	if (!json_object_object_get_ex(json_object_object_get(keys, "general"), "alignment", &value))
		return GGUF_DEFAULT_ALIGNMENT;
	if (json_is_integer_in(value, 1, GGUF_MAX_ALIGNMENT) && powerof2(json_object_get_int(value)))
		return json_object_get_int(value);
	fail(cursor, -EBADMSG, ": general.alignment must be a power of two up to %d", GGUF_MAX_ALIGNMENT);
	return GGUF_DEFAULT_ALIGNMENT;
}

/* ---- Tensors ---- */

/* A type from a newer llama.cpp has no known size. That matters only if an MoE block uses the tensor. */
static void set_type(struct cursor *cursor, struct tensor *tensor, uint32_t number)
{
	static const struct gguf_type unknown = { "unknown", 1, 0 };
	const struct gguf_type *type = gguf_type_by_number(number);

	if (type)
		snprintf(tensor->type, sizeof tensor->type, "%s", type->name);
	else
		snprintf(tensor->type, sizeof tensor->type, "type %u", number);
	tensor->gguf_type = type = type ? type : &unknown;
	tensor->dtype = type->dtype;

	const uint64_t cols = tensor->shape.rank ? tensor->shape.dims[tensor->shape.rank - 1] : 1;
	if (cols % type->block_weights)
		fail(cursor, -EBADMSG, ": tensor %s has rows of %" PRIu64 " weights, but a block of %s holds %u",
		     tensor->name, cols, type->name, type->block_weights);
	if (shape_elements(&tensor->shape) > INT64_MAX / sizeof(double))
		fail(cursor, -EBADMSG, ": tensor %s has the impossible shape %s", tensor->name,
		     shape_show(&tensor->shape).text);
	else
		tensor->size = shape_elements(&tensor->shape) / type->block_weights * type->block_bytes;
}

/* Leaves the offset relative to the start of the tensors' bytes. */
static void take_tensor(struct cursor *cursor, struct tensor *tensor, uint32_t alignment, struct pool *pool)
{
	char name[GGUF_MAX_NAME + 1];

	take_name(cursor, "tensor", name);
	*tensor = (struct tensor){ .name = pool_alloc(pool, 1, strlen(name) + 1), .file = cursor->file };
	if (!check_allocated(cursor, tensor->name))
		return;
	memcpy(tensor->name, name, strlen(name));

	const uint32_t rank = TAKE(cursor, uint32_t);
	if (rank > GGUF_MAX_RANK) {
		fail(cursor, -EBADMSG, ": tensor %s has %u axes, and the limit is %d", name, rank, GGUF_MAX_RANK);
		return;
	}
	tensor->shape.rank = rank;
	for (uint32_t i = rank; i-- > 0;)
		tensor->shape.dims[i] = TAKE(cursor, uint64_t);
	set_type(cursor, tensor, TAKE(cursor, uint32_t));

	const uint64_t offset = TAKE(cursor, uint64_t);
	if (offset % alignment)
		fail(cursor, -EBADMSG, ": tensor %s is misaligned: its offset of %" PRIu64 " is no multiple of %u",
		     name, offset, alignment);
	tensor->offset = MIN(offset, INT64_MAX / 2); /* This is past the end of any file, and cannot wrap around. */
}

/* ---- The header ---- */

static void check_magic(struct cursor *cursor)
{
	char start[64] = "";

	cursor->result = file_read(cursor->file, 0, MIN(cursor->file->size, sizeof start - 1), start, cursor->err);

	const char first = start[strspn(start, " \t\r\n")];
	if (first == '<')
		fail(cursor, -EBADMSG, " is a web page, not a GGUF file; the download may have saved an error page");
	else if (memcmp(start, "\0\0\0", 4) == 0)
		fail(cursor, -EBADMSG, " starts with zeros; the download may be unfinished");
	else if (strncmp(start, GGUF_MAGIC, MIN(cursor->file->size, strlen(GGUF_MAGIC))) != 0)
		fail(cursor, -EBADMSG, " is not a GGUF file: it does not start with \"" GGUF_MAGIC "\"");
	skip(cursor, strlen(GGUF_MAGIC), 1);
}

static void check_version(struct cursor *cursor)
{
	const uint32_t version = TAKE(cursor, uint32_t), swapped = bswap_32(version);

	if (swapped >= 1 && swapped <= GGUF_VERSION)
		fail(cursor, -ENOTSUP, " is big-endian; choose a little-endian file");
	else if (version < OLDEST_VERSION || version > GGUF_VERSION)
		fail(cursor, -ENOTSUP, " is GGUF version %u, but only versions %d and %d are read", version,
		     OLDEST_VERSION, GGUF_VERSION);
}

static size_t take_count(struct cursor *cursor, const char *what, size_t limit)
{
	const uint64_t count = TAKE(cursor, uint64_t);

	if (count <= limit)
		return count;
	fail(cursor, -EBADMSG, " claims %" PRIu64 " %s, and the limit is %zu", count, what, limit);
	return 0;
}

static void take_header(struct cursor *cursor, struct gguf_header *header)
{
	check_magic(cursor);
	check_version(cursor);

	const size_t n_tensors = take_count(cursor, "tensors", GGUF_MAX_TENSORS);
	const size_t n_keys = take_count(cursor, "keys", GGUF_MAX_KEYS);
	header->keys = json_object_new_object();
	header->tensors = pool_alloc(&header->pool, n_tensors + 1, sizeof *header->tensors);
	if (!check_allocated(cursor, header->keys) || !check_allocated(cursor, header->tensors))
		return;
	for (size_t i = 0; cursor->result == 0 && i < n_keys; i++)
		take_key(cursor, header->keys);

	const uint32_t alignment = find_alignment(cursor, header->keys);
	while (cursor->result == 0 && header->count < n_tensors)
		take_tensor(cursor, &header->tensors[header->count++], alignment, &header->pool);
	for (size_t i = 0; i < header->count; i++)
		header->tensors[i].offset += ROUND_UP(cursor->position, alignment);
}

int gguf_header_read(struct gguf_header *header, const char *path, struct error *err)
{
	struct cursor cursor = { &header->file, .err = err };

	int r = file_open(&header->file, path, err);
	if (r < 0)
		return r;
	take_header(&cursor, header);
	return cursor.result ? cursor.result : layout_check(&header->file, header->tensors, header->count, err);
}

void gguf_header_close(struct gguf_header *header)
{
	json_object_put(header->keys);
	pool_free(&header->pool);
	file_close(&header->file);
}
