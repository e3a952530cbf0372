/* What one snapshot of the Hugging Face cache holds of a model or an adapter. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/stat.h>

#include "common/error.h"
#include "common/util.h"

#define COMMIT_LENGTH 40

/* A request says what is wanted of a repository in the cache. */
struct snapshot_request {
	const char *repository; /* The folder that has refs/ and snapshots/. */
	const char *file, *tag; /* These choose a GGUF model. At most one of the two is not empty. */
};

enum snapshot_state {
	SNAPSHOT_COMPLETE,
	SNAPSHOT_PARTIAL,    /* A file has not been downloaded. */
	SNAPSHOT_UNREADABLE, /* It has weights in a form that is not read, which the loader will explain. */
};

/* The contents of a snapshot. Release them with snapshot_close(), whatever snapshot_open() returns. */
struct snapshot {
	char folder[PATH_MAX];
	enum snapshot_state state;
	const char *missing; /* What an incomplete snapshot lacks, as a message names it. */
	const char *config;  /* The name of the config's file; NULL for a GGUF model. */
	char *weights;	     /* The names of the weights' files, as an argz vector. */
	size_t weights_size;
	uint64_t weights_hash; /* Two snapshots have the same hash if their weights are the same files. */
	uint64_t fetched_ns;   /* When the last of those files was put in this snapshot. */
};

int snapshot_open(struct snapshot *snapshot, const struct snapshot_request *request, const char *commit,
		  struct error *err);
void snapshot_close(struct snapshot *snapshot);

/* Stores the name of the blob that a file links to, which is a hash of its content, or else "". */
void snapshot_blob(const struct snapshot *snapshot, const char *file, char blob[NAME_MAX + 1]);

bool is_commit(const char *text);

/* A branch, a tag or a pull request is a file under refs/ that holds its commit. This reads one. */
bool ref_read(const char *path, char commit[COMMIT_LENGTH + 1]);

static inline uint64_t modified_ns(const struct stat *status)
{
	return (uint64_t)status->st_mtim.tv_sec * NS_PER_S + (uint64_t)status->st_mtim.tv_nsec;
}
