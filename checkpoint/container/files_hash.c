#include "checkpoint/checkpoint.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "checkpoint/container/hub.h"
#include "common/hash.h"

uint64_t checkpoint_files_hash(const char *name)
{
	char *folder = NULL;
	DIR *dir = hub_resolve(name, &folder, NULL) == 0 ? opendir(folder) : NULL;
	uint64_t hash = 0;
	struct stat s;

	free(folder);
	if (!dir)
		return 0;
	for (const struct dirent *entry; (entry = readdir(dir));) {
		if (fnmatch("*.@(json|safetensors)", entry->d_name, FNM_EXTMATCH) != 0 ||
		    fstatat(dirfd(dir), entry->d_name, &s, 0) < 0)
			continue;

		const uint64_t facts[] = { s.st_dev, s.st_ino, s.st_size, s.st_mtim.tv_sec, s.st_mtim.tv_nsec };
		hash += hash_add(0, facts, sizeof facts); /* a sum, since the order is not fixed */
	}
	closedir(dir);
	return hash;
}
