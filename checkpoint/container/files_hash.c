#include "checkpoint/checkpoint.h"

#include <fnmatch.h>
#include <fts.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "checkpoint/container/hub.h"
#include "common/hash.h"

/* An index may name shards in subfolders. The limit keeps a link to a large tree from making the walk long. */
#define MAX_SUBFOLDER_DEPTH 3

uint64_t checkpoint_files_hash(const char *name)
{
	char *roots[2] = { NULL };
	FTS *tree = hub_resolve(name, roots, NULL) == 0 ? fts_open(roots, FTS_LOGICAL, NULL) : NULL;
	uint64_t hash = 0;

	free(roots[0]);
	if (!tree)
		return 0;
	for (FTSENT *entry; (entry = fts_read(tree));) {
		if (entry->fts_level > MAX_SUBFOLDER_DEPTH)
			fts_set(tree, entry, FTS_SKIP);
		if (entry->fts_info != FTS_F || fnmatch("*.@(json|safetensors)", entry->fts_name, FNM_EXTMATCH) != 0)
			continue;

		const struct stat *s = entry->fts_statp;
		const uint64_t facts[] = { s->st_dev, s->st_ino, s->st_size, s->st_mtim.tv_sec, s->st_mtim.tv_nsec };
		hash += hash_add(0, facts, sizeof facts); /* a sum, since the order is not fixed */
	}
	fts_close(tree);
	return hash;
}
