#include "checkpoint/container/snapshot.h"

#include <argz.h>
#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "checkpoint/config/model_config.h"
#include "checkpoint/container/gguf_choice.h"
#include "checkpoint/container/shards.h"
#include "checkpoint/lora/adapter_config.h"
#include "common/hash.h"
#include "common/json_file.h"
#include "common/json_reader.h"

#define HEX_DIGITS "0123456789abcdef"
#define UNREAD_WEIGHTS "@(*model*.bin|*.pt|*.pth|*.safetensors)"
#define JOINED_SIZE (2 * PATH_MAX) /* fits a snapshot's folder and a name within it */

bool is_commit(const char *text)
{
	return strlen(text) == COMMIT_LENGTH && strspn(text, HEX_DIGITS) == COMMIT_LENGTH;
}

bool ref_read(const char *path, char commit[COMMIT_LENGTH + 1])
{
	struct file file;

	memset(commit, 0, COMMIT_LENGTH + 1);
	if (file_open(&file, path, NULL) < 0)
		return false;

	bool ok = file_read(&file, 0, MIN(file.size, COMMIT_LENGTH), commit, NULL) == 0;
	file_close(&file);
	commit[strspn(commit, HEX_DIGITS)] = '\0';
	return ok && *commit;
}

static int add_weights(struct snapshot *snapshot, const char *name)
{
	for (const char *known = NULL; (known = argz_next(snapshot->weights, snapshot->weights_size, known));)
		if (strcmp(known, name) == 0)
			return 0;
	return -argz_add(&snapshot->weights, &snapshot->weights_size, name);
}

/* A file that is absent or damaged gives NULL, which reads as an empty object. */
static int load_json(const struct snapshot *snapshot, const char *name, json_object **ret)
{
	char path[JOINED_SIZE];

	snprintf(path, sizeof path, "%s/%s", snapshot->folder, name);

	const int r = json_file_load(path, ret, NULL);
	if (r < 0)
		*ret = NULL;
	return r == -ENOMEM ? r : 0;
}

static int add_weight_map(struct snapshot *snapshot, json_object *map)
{
	const char *last = "";
	int r = 0;

	json_object_object_foreach (map, tensor, file) {
		(void)tensor;
		if (r == 0 && strcmp(json_text(file), last) != 0)
			r = add_weights(snapshot, json_text(file));
		last = json_text(file);
	}
	return r;
}

/* `name` is that of a safetensors file or of an index. */
static int add_safetensors(struct snapshot *snapshot, const char *name)
{
	json_object *index;

	if (fnmatch("*.json", name, 0) != 0 || !folder_has(snapshot->folder, name))
		return add_weights(snapshot, name);

	int r = load_json(snapshot, name, &index);
	json_object *map = json_object_object_get(index, "weight_map");
	if (json_object_is_type(map, json_type_object))
		r = add_weight_map(snapshot, map);
	json_object_put(index);
	return r;
}

static int add_gguf_parts(struct snapshot *snapshot, const char *first)
{
	const uint32_t count = MIN(gguf_part_name(first).count, GGUF_MAX_PARTS);
	char name[PATH_MAX];
	int r = 0;

	for (uint32_t number = 1; r == 0 && number <= count; number++) {
		gguf_part_path(name, first, number);
		r = add_weights(snapshot, name);
	}
	return r;
}

static int add_chosen_gguf(struct snapshot *snapshot, const char *tag)
{
	char *path = NULL;
	int r = gguf_choose(snapshot->folder, *tag ? tag : NULL, &path, NULL);

	if (r > 0)
		r = add_gguf_parts(snapshot, path + strlen(snapshot->folder) + 1);
	else if (r == -EINVAL) /* Several models fit. The user is told so if this snapshot is taken. */
		r = add_weights(snapshot, ".");
	free(path);
	return r == -ENOENT ? 0 : r;
}

static bool is_adapter(const char *folder)
{
	return folder_has(folder, ADAPTER_WEIGHTS_FILE) &&
	       (folder_has(folder, ADAPTER_CONFIG_FILE) || !has_shards(folder));
}

/* Looks for the weights in the order in which the loader does. */
static int list_weights(struct snapshot *snapshot, const struct snapshot_request *request)
{
	json_object *config;

	if (*request->file)
		return add_gguf_parts(snapshot, request->file);
	if (*request->tag)
		return add_chosen_gguf(snapshot, request->tag);
	if (is_adapter(snapshot->folder)) {
		snapshot->config = ADAPTER_CONFIG_FILE;
		return add_weights(snapshot, ADAPTER_WEIGHTS_FILE);
	}

	int r = load_json(snapshot, CONFIG_FILE, &config);
	const char *name = json_text(json_object_object_get(config, "transformers_weights"));

	if (!*name && has_shards(snapshot->folder))
		name = folder_has(snapshot->folder, WEIGHTS_FILE) ? WEIGHTS_FILE : WEIGHTS_INDEX_FILE;
	snapshot->config = *name ? CONFIG_FILE : NULL;
	if (r == 0)
		r = *name ? add_safetensors(snapshot, name) : add_chosen_gguf(snapshot, "");
	json_object_put(config);
	return r;
}

/* A link whose blob has been deleted is absent. A file that may not be read is there, and opening it will say so. */
static bool is_absent(const char *path, struct stat *status)
{
	*status = (struct stat){ 0 };
	return stat(path, status) < 0 && (errno == ENOENT || errno == ENOTDIR);
}

/* The time is the link's, since a blob may have come earlier, for another snapshot or another repository. */
static void examine_files(struct snapshot *snapshot)
{
	char path[JOINED_SIZE];
	struct stat status;

	for (const char *name = NULL; (name = argz_next(snapshot->weights, snapshot->weights_size, name));) {
		snprintf(path, sizeof path, "%s/%s", snapshot->folder, name);
		if (is_absent(path, &status)) {
			snapshot->missing = name;
			return;
		}

		const uint64_t file[] = { status.st_dev, status.st_ino };
		snapshot->weights_hash += hash_add(0, file, sizeof file);
		if (lstat(path, &status) == 0)
			snapshot->fetched_ns = MAX(snapshot->fetched_ns, modified_ns(&status));
	}
	if (snapshot->config) {
		snprintf(path, sizeof path, "%s/%s", snapshot->folder, snapshot->config);
		snapshot->missing = is_absent(path, &status) ? snapshot->config : NULL;
	}
}

static bool has_unread_weights(const char *folder)
{
	DIR *dir = opendir(folder);
	bool found = !dir && errno == EACCES;

	for (const struct dirent *entry; dir && !found && (entry = readdir(dir));)
		found = fnmatch(UNREAD_WEIGHTS, entry->d_name, FNM_EXTMATCH) == 0;
	if (dir)
		closedir(dir);
	return found;
}

int snapshot_open(struct snapshot *snapshot, const struct snapshot_request *request, const char *commit,
		  struct error *err)
{
	*snapshot = (struct snapshot){ .state = SNAPSHOT_PARTIAL };
	snprintf(snapshot->folder, sizeof snapshot->folder, "%s/snapshots/%s", request->repository, commit);
	if (list_weights(snapshot, request) < 0)
		return error_no_memory(err);

	if (snapshot->weights) {
		examine_files(snapshot);
		snapshot->state = snapshot->missing ? SNAPSHOT_PARTIAL : SNAPSHOT_COMPLETE;
	} else if (snapshot->config || (!*request->tag && has_unread_weights(snapshot->folder))) {
		snapshot->missing = "weights that can be read"; /* They have another format, or a damaged index. */
		snapshot->state = SNAPSHOT_UNREADABLE;
	} else {
		snapshot->missing = "weights";
	}
	return 0;
}

void snapshot_close(struct snapshot *snapshot)
{
	free(snapshot->weights);
}

void snapshot_blob(const struct snapshot *snapshot, const char *file, char blob[NAME_MAX + 1])
{
	char path[JOINED_SIZE], target[PATH_MAX];

	snprintf(path, sizeof path, "%s/%s", snapshot->folder, file);

	const ssize_t length = readlink(path, target, sizeof target - 1);
	target[MAX(length, 0)] = '\0';
	snprintf(blob, NAME_MAX + 1, "%.*s", NAME_MAX, basename(target));
}
