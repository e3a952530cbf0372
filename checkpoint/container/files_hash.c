#include "checkpoint/checkpoint.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "checkpoint/container/hub.h"
#include "common/hash.h"

/* An index may name shards in subfolders. The limit keeps a link to a large tree from making the walk long. */
#define MAX_SUBFOLDER_DEPTH 3

/* Returns a sum, since the order of the files is not fixed. If memory ran out, glibc's fts would crash, and its nftw()
 * would leak. */
static uint64_t hash_folder(const char *folder, int depth)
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

		const uint64_t facts[] = { s.st_dev, s.st_ino, s.st_size, s.st_mtim.tv_sec, s.st_mtim.tv_nsec };
		if (S_ISDIR(s.st_mode) && entry->d_name[0] != '.' && depth < MAX_SUBFOLDER_DEPTH)
			hash += hash_folder(path, depth + 1);
		else if (fnmatch("*.@(json|safetensors)", entry->d_name, FNM_EXTMATCH) == 0)
			hash += hash_add(0, facts, sizeof facts);
	}
	closedir(dir);
	return hash;
}

uint64_t checkpoint_files_hash(const char *name)
{
	char *folder = NULL;
	const uint64_t hash = hub_resolve(name, &folder, NULL) == 0 ? hash_folder(folder, 0) : 0;

	free(folder);
	return hash;
}
