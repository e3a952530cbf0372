#include "checkpoint/container/shards.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>

#include "common/json_file.h"
#include "common/json_reader.h"
#include "common/util.h"

/* What a folder without weights may hold instead, most telling first. */
static const struct {
	const char *pattern, *meaning;
} leftovers[] = {
	{ "*-of-*.safetensors", "the index of the shards was not downloaded" },
	{ "*.bin", "PyTorch .bin files are not read; download or convert to safetensors" },
	{ "*.pt", "PyTorch files are not read; download or convert to safetensors" },
	{ "*.pth", "PyTorch files are not read; download or convert to safetensors" },
	{ "*.safetensors", "only the file names that transformers writes are read" },
};

static int explain_no_weights(const char *folder, struct error *err)
{
	int r = error_set(err, -ENOENT, "%s has neither " WEIGHTS_FILE " nor " WEIGHTS_INDEX_FILE, folder);
	size_t best = ARRAY_SIZE(leftovers);
	DIR *dir = opendir(folder);

	if (!dir)
		return r;
	for (const struct dirent *entry; (entry = readdir(dir));)
		for (size_t i = 0; i < best; i++)
			if (fnmatch(leftovers[i].pattern, entry->d_name, 0) == 0) {
				best = i;
				r = error_set(err, -ENOENT,
					      "%s has neither " WEIGHTS_FILE " nor " WEIGHTS_INDEX_FILE ", only %s: %s",
					      folder, entry->d_name, leftovers[i].meaning);
			}
	closedir(dir);
	return r;
}

/* By its spelling alone: links may lead anywhere, as those of the Hugging Face cache do. */
static bool stays_in_folder(const char *name)
{
	const bool climbs = strcmp(basename(name), "..") == 0 || strncmp(name, "../", 3) == 0 || strstr(name, "/../");

	return *name && *name != '/' && !climbs;
}

static int add_file(struct shards *shards, const char *folder, const char *name, struct error *err)
{
	struct safetensors **files = reallocarray(shards->files, shards->n_files + 1, sizeof(struct safetensors *));

	if (!files)
		return error_no_memory(err);
	shards->files = files;

	char *path = path_join(folder, name);
	if (!path)
		return error_no_memory(err);
	int r = safetensors_open(path, &files[shards->n_files], err);
	free(path);
	shards->n_files += r == 0;
	return r;
}

struct index_entry {
	const char *tensor, *file;
};

static int by_file(const void *left, const void *right)
{
	const struct index_entry *a = left, *b = right;

	return strcmp(a->file, b->file);
}

static int list_entries(const char *path, json_object *map, struct index_entry *entries, struct error *err)
{
	json_object_object_foreach (map, tensor, file) {
		if (!json_object_is_type(file, json_type_string))
			return error_set(err, -EBADMSG, "%s: the file of tensor %s is %.80s, not a name", path, tensor,
					 json_show(file));
		if (!stays_in_folder(json_object_get_string(file)))
			return error_set(err, -EBADMSG, "%s names %s, which is not a file within the folder", path,
					 json_show(file));
		*entries++ = (struct index_entry){ tensor, json_object_get_string(file) };
	}
	return 0;
}

static int add_dispute(struct shards *shards, const char *name, const struct file *file, const struct file *other,
		       struct error *err)
{
	struct dispute *disputes = reallocarray(shards->disputes, shards->n_disputes + 1, sizeof *disputes);

	if (!disputes)
		return error_no_memory(err);
	shards->disputes = disputes;
	disputes[shards->n_disputes] = (struct dispute){ strdup(name), file, other };
	if (!disputes[shards->n_disputes].name)
		return error_no_memory(err);
	shards->n_disputes++;
	return 0;
}

int dispute_refuse(const struct dispute *dispute, struct error *err)
{
	if (dispute->other)
		return error_set(err, -EBADMSG, "tensor %s is in both %s and %s", dispute->name, dispute->file->path,
				 dispute->other->path);
	return error_set(err, -EBADMSG,
			 "%s lacks tensor %s, which the index puts there; the files may be from different revisions",
			 dispute->file->path, dispute->name);
}

static int by_name(const void *left, const void *right)
{
	const struct tensor *const *a = left, *const *b = right;

	return strcmp((*a)->name, (*b)->name);
}

void tensors_sort(struct tensor_list list)
{
	qsort(list.items, list.count, sizeof(struct tensor *), by_name);
}

static void list_tensors(struct tensor_list *list, const struct tensor *tensors, size_t count)
{
	for (size_t i = 0; i < count; i++)
		list->items[list->count++] = &tensors[i];
}

static bool is_where_indexed(const struct shards *shards, json_object *map, const struct tensor *tensor)
{
	const char *file = json_object_get_string(json_object_object_get(map, tensor->name));
	const size_t folder = strrchr(shards->path, '/') + 1 - shards->path;

	return file && strcmp(tensor->file->path + folder, file) == 0;
}

/* Whether the index names a file that has the tensor. */
static bool index_settles(const struct shards *shards, json_object *map, const char *name)
{
	for (size_t i = 0; i < shards->n_files; i++) {
		const struct tensor *tensor = safetensors_find(shards->files[i], name);

		if (tensor && is_where_indexed(shards, map, tensor))
			return true;
	}
	return false;
}

/* Of the copies of a tensor, this keeps the one that the index names. An overlay supersedes tensors in that way.
 * `map` is the index's weight_map, or NULL. */
static int drop_copies(struct shards *shards, json_object *map, struct error *err)
{
	struct tensor_list *list = &shards->tensors;
	size_t kept = 0;
	int r = 0;

	for (size_t i = 0; r == 0 && i < list->count; i++) {
		const struct tensor *tensor = list->items[i], **last = list->items + MAX(kept, 1) - 1;

		if (kept == 0 || by_name(last, &tensor) != 0) {
			list->items[kept++] = tensor;
		} else if (!map) {
			r = dispute_refuse(&(struct dispute){ tensor->name, (*last)->file, tensor->file }, err);
		} else if (!is_where_indexed(shards, map, *last)) {
			if (!index_settles(shards, map, tensor->name))
				r = add_dispute(shards, tensor->name, (*last)->file, tensor->file, err);
			*last = tensor;
		}
	}
	list->count = kept;
	return r;
}

/* Takes what the files hold rather than what the index lists, as transformers does. */
static int merge_files(struct shards *shards, json_object *map, struct error *err)
{
	const size_t n_parts = shards->gguf ? shards->gguf->n_parts : 0;
	size_t count = 0;

	for (size_t i = 0; i < shards->n_files; i++)
		count += shards->files[i]->count;
	for (size_t i = 0; i < n_parts; i++)
		count += shards->gguf->parts[i]->count;

	const struct tensor **all = calloc(count + 1, sizeof(struct tensor *));
	if (!all)
		return error_no_memory(err);
	shards->tensors.items = all;
	for (size_t i = 0; i < shards->n_files; i++)
		list_tensors(&shards->tensors, shards->files[i]->tensors, shards->files[i]->count);
	for (size_t i = 0; i < n_parts; i++)
		list_tensors(&shards->tensors, shards->gguf->parts[i]->tensors, shards->gguf->parts[i]->count);

	tensors_sort(shards->tensors);
	return drop_copies(shards, map, err);
}

/* The entries are sorted by file, as shards->files is. */
static int find_lost(struct shards *shards, const struct index_entry *entries, size_t count, struct error *err)
{
	int r = 0;

	for (size_t i = 0, file = 0; r == 0 && i < count; i++) {
		file += i > 0 && by_file(&entries[i - 1], &entries[i]) != 0;
		if (!tensors_find(shards->tensors, entries[i].tensor))
			r = add_dispute(shards, entries[i].tensor, &shards->files[file]->file, NULL, err);
	}
	return r;
}

static int open_entries(struct shards *shards, const char *folder, struct index_entry *entries, size_t count,
			struct error *err)
{
	int r = 0;

	qsort(entries, count, sizeof *entries, by_file);
	for (size_t i = 0; r == 0 && i < count; i++)
		if (i == 0 || by_file(&entries[i - 1], &entries[i]) != 0)
			r = add_file(shards, folder, entries[i].file, err);
	if (r == -ENOENT)
		error_prefix(err, "a shard that the index lists was not downloaded");
	return r;
}

static int open_weight_map(struct shards *shards, const char *folder, json_object *map, struct error *err)
{
	size_t count = json_object_is_type(map, json_type_object) ? json_object_object_length(map) : 0;

	if (count == 0)
		return error_set(err, -EBADMSG, "%s: weight_map is missing or lists no tensors", shards->path);

	struct index_entry *entries = calloc(count, sizeof *entries);
	if (!entries)
		return error_no_memory(err);
	int r = list_entries(shards->path, map, entries, err);
	if (r == 0)
		r = open_entries(shards, folder, entries, count, err);
	if (r == 0)
		r = merge_files(shards, map, err);
	if (r == 0)
		r = find_lost(shards, entries, count, err);
	free(entries);
	return r;
}

static int open_index(struct shards *shards, const char *folder, struct error *err)
{
	json_object *index;
	int r = json_file_load(shards->path, &index, err);

	if (r < 0)
		return r;
	r = open_weight_map(shards, folder, json_object_object_get(index, "weight_map"), err);
	json_object_put(index);
	return r;
}

int shards_open_file(struct shards *shards, const char *folder, const char *name, struct error *err)
{
	shards->path = path_join(folder, name);

	int r = shards->path ? add_file(shards, folder, name, err) : error_no_memory(err);
	return r < 0 ? r : merge_files(shards, NULL, err);
}

int shards_open_upload(struct shards *shards, const char *name, struct file_upload upload, struct error *err)
{
	shards->path = strdup(name);
	shards->files = malloc(sizeof(struct safetensors *));

	int r = shards->path && shards->files ? safetensors_open_upload(name, upload, shards->files, err)
					      : error_no_memory(err);
	shards->n_files = r == 0;
	return r < 0 ? r : merge_files(shards, NULL, err);
}

int shards_open_gguf(struct shards *shards, const char *path, struct error *err)
{
	shards->path = strdup(path);

	int r = shards->path ? gguf_open(path, &shards->gguf, err) : error_no_memory(err);
	return r < 0 ? r : merge_files(shards, NULL, err);
}

bool has_shards(const char *folder)
{
	return folder_has(folder, WEIGHTS_FILE) || folder_has(folder, WEIGHTS_INDEX_FILE);
}

int shards_open(struct shards *shards, const char *folder, const char *name, struct error *err)
{
	if (!*name && !has_shards(folder))
		return explain_no_weights(folder, err);
	if (!*name) /* A single file wins over an index, as in transformers. */
		name = folder_has(folder, WEIGHTS_FILE) ? WEIGHTS_FILE : WEIGHTS_INDEX_FILE;
	if (fnmatch("*.json", name, 0) != 0)
		return shards_open_file(shards, folder, name, err);
	shards->path = path_join(folder, name);
	return shards->path ? open_index(shards, folder, err) : error_no_memory(err);
}

void shards_close(struct shards *shards)
{
	for (size_t i = 0; i < shards->n_files; i++)
		safetensors_close(shards->files[i]);
	free(shards->files);
	for (size_t i = 0; i < shards->n_disputes; i++)
		free(shards->disputes[i].name);
	free(shards->disputes);
	gguf_close(shards->gguf);
	free(shards->tensors.items);
	free(shards->path);
}

/* How many names sort before those with the prefix or, if `inclusive`, before the end of them. */
static size_t count_before(struct tensor_list list, const char *prefix, bool inclusive)
{
	size_t low = 0, high = list.count, length = strlen(prefix);

	while (low < high) {
		size_t middle = low + (high - low) / 2;
		int order = strncmp(list.items[middle]->name, prefix, length);

		if (order < 0 || (order == 0 && inclusive))
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

struct tensor_list tensors_under(struct tensor_list list, const char *prefix)
{
	size_t first = count_before(list, prefix, false);

	return (struct tensor_list){ list.items + first, count_before(list, prefix, true) - first };
}

const struct tensor *tensors_find(struct tensor_list list, const char *name)
{
	const struct tensor_list found = tensors_under(list, name);

	return found.count && strcmp(found.items[0]->name, name) == 0 ? found.items[0] : NULL;
}
