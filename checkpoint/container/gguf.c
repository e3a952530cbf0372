#include "checkpoint/container/gguf.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "common/json_reader.h"

/* ---- Names ---- */

bool is_gguf_file(const char *path)
{
	char magic[sizeof GGUF_MAGIC] = "";
	struct stat status;
	struct file file;

	if (fnmatch("*" GGUF_SUFFIX, path, 0) == 0)
		return stat(path, &status) < 0 || !S_ISDIR(status.st_mode);
	if (file_open(&file, path, NULL) < 0)
		return false;
	file_read(&file, 0, sizeof magic - 1, magic, NULL);
	file_close(&file);
	return strcmp(magic, GGUF_MAGIC) == 0;
}

struct gguf_part_name gguf_part_name(const char *path)
{
	const char *tail = gguf_part_tail(path);

	if (!tail)
		return (struct gguf_part_name){ 1, 1 };
	return (struct gguf_part_name){ strtoul(tail, NULL, 10), strtoul(strrchr(tail, '-') + 1, NULL, 10) };
}

void gguf_part_path(char out[PATH_MAX], const char *path, uint32_t number)
{
	const char *tail = gguf_part_tail(path);

	if (tail)
		snprintf(out, PATH_MAX, "%.*s%05u%s", (int)(tail - path), path, number, strchr(tail, '-'));
	else
		snprintf(out, PATH_MAX, "%s", path);
}

/* ---- Parts ---- */

/* What a file's keys say about its place. */
struct split {
	uint32_t number, count; /* The number starts at 1, as in names. */
	uint32_t tensors;	/* of all the parts */
};

/* llama-gguf-split gives a merged file a count of 0. */
static int read_split(const struct gguf_header *part, struct split *ret, struct error *err)
{
	const struct json_reader top = json_reader_start(part->keys, err), split = json_reader_enter(&top, "split");

	*ret = (struct split){ 1, 1, part->count };
	if (key_integer_or(&split, "count", 0, GGUF_MAX_PARTS, 1) > 1) {
		ret->count = key_integer(&split, "count", 1, GGUF_MAX_PARTS);
		ret->number = key_integer(&split, "no", 0, ret->count - 1) + 1;
		ret->tensors = key_integer(&split, "tensors.count", 0, GGUF_MAX_TENSORS);
	}
	if (err->code < 0)
		error_prefix(err, "%s", part->file.path);
	return err->code;
}

static int add_part(struct gguf *gguf, const char *path, struct split *ret, struct error *err)
{
	struct gguf_header *part = calloc(1, sizeof *part);

	if (!part)
		return error_no_memory(err);
	gguf->parts[gguf->n_parts++] = part;

	int r = gguf_header_read(part, path, err);
	return r < 0 ? r : read_split(part, ret, err);
}

static int check_is_first(const char *path, struct split split, struct error *err)
{
	const struct gguf_part_name name = gguf_part_name(path);
	char first[PATH_MAX];

	if (split.count > 1 && (name.number != split.number || name.count != split.count))
		return error_set(err, -EINVAL,
				 "%s is part %u of %u, so its name must end in -%05u-of-%05u" GGUF_SUFFIX
				 " for the other parts to be found",
				 path, split.number, split.count, split.number, split.count);
	if (split.number == 1)
		return 0;
	gguf_part_path(first, path, 1);
	return error_set(err, -EINVAL, "%s is part %u of %u; name the first part, %s", path, split.number, split.count,
			 basename(first));
}

static int add_later_part(struct gguf *gguf, uint32_t number, struct split first, struct error *err)
{
	char path[PATH_MAX];
	struct split split;

	gguf_part_path(path, gguf->parts[0]->file.path, number);

	int r = add_part(gguf, path, &split, err);
	if (r == -ENOENT)
		error_prefix(err, "part %u of %u was not downloaded", number, first.count);
	if (r != 0)
		return r;
	if (split.number != number || split.count != first.count)
		return error_set(err, -EBADMSG, "%s should be part %u of %u, but says that it is part %u of %u", path,
				 number, first.count, split.number, split.count);
	if (split.tensors != first.tensors)
		return error_set(err, -EBADMSG,
				 "%s is part of a model of %u tensors, but the first part is of one with %u", path,
				 split.tensors, first.tensors);
	return 0;
}

static int add_later_parts(struct gguf *gguf, struct split first, struct error *err)
{
	size_t tensors = gguf->parts[0]->count;

	for (uint32_t number = 2; number <= first.count && tensors <= first.tensors; number++) {
		int r = add_later_part(gguf, number, first, err);

		if (r < 0)
			return r;
		tensors += gguf->parts[number - 1]->count;
	}
	if (tensors != first.tensors)
		return error_set(err, -EBADMSG,
				 "%s says that the parts hold %u tensors, but they hold %s; they may be from different "
				 "revisions",
				 gguf->parts[0]->file.path, first.tensors, tensors < first.tensors ? "fewer" : "more");
	return 0;
}

/* ---- Models ---- */

static int check_is_model(const struct gguf_header *header, struct error *err)
{
	json_object *general = json_object_object_get(header->keys, "general");
	const char *type = json_text(json_object_object_get(general, "type")), *path = header->file.path;

	if (strcmp(type, "adapter") == 0)
		return error_set(err, -EINVAL, "%s holds a LoRA adapter, not a model", path);
	if (strcmp(type, "imatrix") == 0)
		return error_set(err, -EINVAL, "%s holds an importance matrix, not a model", path);
	if (strcmp(json_text(json_object_object_get(general, "architecture")), "clip") == 0)
		return error_set(err, -EINVAL,
				 "%s holds a multimodal projector (mmproj); name the language model's file", path);
	return 0;
}

int gguf_open(const char *path, struct gguf **ret, struct error *err)
{
	struct gguf *gguf = calloc(1, sizeof *gguf);
	struct split split;

	if (!gguf)
		return error_no_memory(err);
	int r = add_part(gguf, path, &split, err);
	if (r == 0)
		r = check_is_first(path, split, err);
	if (r == 0)
		r = check_is_model(gguf->parts[0], err);
	if (r == 0)
		r = add_later_parts(gguf, split, err);
	if (r == 0)
		*ret = gguf;
	else
		gguf_close(gguf);
	return r;
}

void gguf_close(struct gguf *gguf)
{
	for (size_t i = 0; gguf && i < gguf->n_parts; i++) {
		gguf_header_close(gguf->parts[i]);
		free(gguf->parts[i]);
	}
	free(gguf);
}
