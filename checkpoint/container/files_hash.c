#include "checkpoint/checkpoint.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "checkpoint/container/hub.h"
#include "checkpoint/container/shards.h"
#include "common/hash.h"

/* An index may name shards in subfolders. The limit keeps a link to a large tree from making the walk long. */
#define MAX_SUBFOLDER_DEPTH 3

static uint64_t hash_file(const struct stat *s)
{
	const uint64_t facts[] = { s->st_dev, s->st_ino, s->st_size, s->st_mtim.tv_sec, s->st_mtim.tv_nsec };

	return hash_add(0, facts, sizeof facts);
}

/* Returns a sum, since the order of the files is not fixed. If memory ran out, glibc's fts would crash, and its nftw()
 * would leak. */
static uint64_t hash_folder(const char *folder, const char *pattern, int depth)
{
	DIR *dir = opendir(folder);
	uint64_t hash = 0;
	char path[PATH_MAX + NAME_MAX + 1];
	struct stat s;

	if (!dir)
		return 0;
	for (const struct dirent *entry; (entry = readdir(dir));) {
		snprintf(path, sizeof path, "%s/%s", folder, entry->d_name);
		if (stat(path, &s) < 0)
			continue;
		if (S_ISDIR(s.st_mode) && entry->d_name[0] != '.' && depth < MAX_SUBFOLDER_DEPTH)
			hash += hash_folder(path, pattern, depth + 1);
		else if (fnmatch(pattern, entry->d_name, FNM_EXTMATCH) == 0)
			hash += hash_file(&s);
	}
	closedir(dir);
	return hash;
}

static uint64_t hash_gguf(const char *first)
{
	const uint32_t count = gguf_part_name(first).count;
	uint64_t hash = 0;
	char path[PATH_MAX];
	struct stat s;

	for (uint32_t number = 2; number <= count && number <= GGUF_MAX_PARTS; number++) {
		gguf_part_path(path, first, number);
		hash += stat(path, &s) == 0 ? hash_file(&s) : 0;
	}
	return stat(first, &s) == 0 ? hash + hash_file(&s) : 0;
}

uint64_t checkpoint_files_hash(const char *name)
{
	uint64_t hash;
	char *path;

	if (hub_resolve(name, &path, NULL) < 0)
		return 0;
	if (is_gguf_file(path))
		hash = hash_gguf(path);
	else
		hash = hash_folder(path, has_shards(path) ? "*.@(json|safetensors)" : "*.@(json|safetensors|gguf)", 0);
	free(path);
	return hash;
}
