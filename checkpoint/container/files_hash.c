#include "checkpoint/checkpoint.h"

#include <fnmatch.h>
#include <ftw.h>
#include <stdlib.h>

#include "checkpoint/container/hub.h"
#include "common/hash.h"

/* An index may name shards in subfolders. The limit keeps a link to a large tree from making the walk long. */
#define MAX_SUBFOLDER_DEPTH 3

/* The files' hashes are added up, since their order is not fixed. nftw() passes no context to its callback. */
static _Thread_local uint64_t sum;

static int add_file(const char *path, const struct stat *s, int type, struct FTW *place)
{
	if (type == FTW_F && fnmatch("*.@(json|safetensors)", path + place->base, FNM_EXTMATCH) == 0) {
		const uint64_t facts[] = { s->st_dev, s->st_ino, s->st_size, s->st_mtim.tv_sec, s->st_mtim.tv_nsec };

		sum += hash_add(0, facts, sizeof facts);
	}
	return place->level > MAX_SUBFOLDER_DEPTH ? FTW_SKIP_SUBTREE : FTW_CONTINUE;
}

uint64_t checkpoint_files_hash(const char *name)
{
	char *folder = NULL;

	sum = 0;
	if (hub_resolve(name, &folder, NULL) < 0 || nftw(folder, add_file, MAX_SUBFOLDER_DEPTH, FTW_ACTIONRETVAL) != 0)
		sum = 0;
	free(folder);
	return sum;
}
