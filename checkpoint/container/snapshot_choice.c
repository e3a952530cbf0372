#include "checkpoint/container/snapshot_choice.h"

#include <argz.h>
#include <dirent.h>
#include <fnmatch.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/json_file.h"
#include "common/json_reader.h"

#define MAX_LISTED 3 /* leaves room in an error's message for the advice that follows the list */
#define MAX_OPEN_FOLDERS 4
#define REF_NAME_SIZE 48 /* for messages, which cut a longer name short */

/* Only its name tells a tag from a branch. A tag never moves, and marks a commit that some branch has had. */
#define VERSION_TAG "?(v)+([0-9])*(.+([0-9]))"

enum likeness {
	DIFFERENT = -1,
	UNKNOWN,
	SAME,
};

/* A candidate is a complete snapshot, with the evidence for and against its being the branch's. */
struct candidate {
	char commit[COMMIT_LENGTH + 1];
	uint64_t weights_hash, fetched_ns;
	uint64_t folder_ns; /* The folder's time breaks a tie, since the clock of a file system is coarse. */

	enum likeness weights, config; /* These compare its files with those of the branch's own commit. */
	bool predates_branch;	       /* It was fetched before the branch last moved, so perhaps through it. */
	bool is_contested;	       /* Another ref may have pointed at it when it was fetched. */
	char owner[REF_NAME_SIZE];     /* The name of another ref that it belongs to, or "". */
};

struct search {
	const struct snapshot_request *request;
	const char *branch;
	const struct snapshot *own;
	json_object *tree; /* `hf download` saves this list of a commit's files, even if it fetches only some. */
	struct candidate *candidates;
	size_t count;
};

/* ---- The evidence of blobs ---- */

static enum likeness compare_file(const struct search *search, const struct snapshot *snapshot, const char *name)
{
	json_object *entry = json_object_object_get(json_object_object_get(search->tree, "files"), name);
	const char *listed = json_text(json_object_object_get(entry, "lfs_sha256"));
	char linked[NAME_MAX + 1], blob[NAME_MAX + 1];

	if (!*listed)
		listed = json_text(json_object_object_get(entry, "blob_id"));
	snapshot_blob(search->own, name, linked);
	snapshot_blob(snapshot, name, blob);

	const char *wanted = *linked ? linked : listed;
	if (!*wanted || !*blob)
		return UNKNOWN;
	return strcmp(wanted, blob) == 0 ? SAME : DIFFERENT;
}

static enum likeness compare_weights(const struct search *search, const struct snapshot *snapshot)
{
	enum likeness least = SAME;

	for (const char *name = NULL; (name = argz_next(snapshot->weights, snapshot->weights_size, name));) {
		const enum likeness likeness = compare_file(search, snapshot, name);

		least = MIN(least, likeness);
	}
	return least;
}

static int add_candidate(struct search *search, const struct snapshot *snapshot, const char *commit, struct error *err)
{
	struct candidate *candidates = reallocarray(search->candidates, search->count + 1, sizeof *candidates);
	struct stat folder;

	if (!candidates)
		return error_no_memory(err);
	search->candidates = candidates;

	struct candidate *candidate = &candidates[search->count++];
	*candidate = (struct candidate){
		.weights_hash = snapshot->weights_hash,
		.fetched_ns = snapshot->fetched_ns,
		.folder_ns = stat(snapshot->folder, &folder) == 0 ? modified_ns(&folder) : 0,
		.weights = compare_weights(search, snapshot),
		.config = snapshot->config ? compare_file(search, snapshot, snapshot->config) : UNKNOWN,
	};
	memcpy(candidate->commit, commit, sizeof candidate->commit);
	return 0;
}

static int find_candidates(struct search *search, struct error *err)
{
	char path[PATH_MAX];
	struct snapshot snapshot;

	snprintf(path, sizeof path, "%s/trees/%s.json", search->request->repository, basename(search->own->folder));

	int r = json_file_load(path, &search->tree, NULL);
	if (r == -ENOMEM)
		return error_no_memory(err);

	snprintf(path, sizeof path, "%s/snapshots", search->request->repository);

	DIR *dir = opendir(path);
	if (!dir)
		return errno == ENOMEM ? error_no_memory(err) : 0;
	r = 0;
	for (const struct dirent *entry; r == 0 && (entry = readdir(dir));) {
		if (!is_commit(entry->d_name))
			continue;
		r = snapshot_open(&snapshot, search->request, entry->d_name, err);
		if (r == 0 && snapshot.state == SNAPSHOT_COMPLETE)
			r = add_candidate(search, &snapshot, entry->d_name, err);
		snapshot_close(&snapshot);
	}
	closedir(dir);
	return r;
}

/* ---- The evidence of refs ---- */

static bool is_default(const struct search *search)
{
	return strcmp(search->branch, DEFAULT_BRANCH) == 0;
}

static const struct candidate *find_candidate(const struct search *search, const char *commit)
{
	for (size_t i = 0; i < search->count; i++)
		if (strcmp(search->candidates[i].commit, commit) == 0)
			return &search->candidates[i];
	return NULL;
}

/* A ref is written only when it moves, and before any file is fetched through it. So weights that are newer than a ref
 * came through it only if it still points at them. */
static void weigh_ref(struct search *search, const char *name, const char *commit, uint64_t moved_ns)
{
	const bool is_version = fnmatch(VERSION_TAG, name, FNM_EXTMATCH) == 0;
	const struct candidate *current = find_candidate(search, commit);

	for (struct candidate *each = search->candidates; each < search->candidates + search->count; each++) {
		const bool moved_later = moved_ns > each->fetched_ns;

		/* Most downloads are of the default branch, so a ref that has other weights now does not contest it. */
		const bool has_other_weights = current && current->weights_hash != each->weights_hash;
		const bool contests = !is_version && !(is_default(search) && has_other_weights);

		if (strcmp(name, search->branch) == 0)
			each->predates_branch = moved_ns >= each->fetched_ns;
		else if (strcmp(commit, each->commit) != 0)
			each->is_contested |= contests && moved_later;
		else if (!(is_version && moved_later))
			snprintf(each->owner, sizeof each->owner, "%s", name);
	}
}

static _Thread_local struct search *walking; /* nftw() passes no context to its visitor. */

static int visit_ref(const char *path, const struct stat *status, int type, struct FTW *place)
{
	const char *name = path + strlen(walking->request->repository) + strlen("/refs/");
	char commit[COMMIT_LENGTH + 1];

	/* huggingface_hub writes a ref under a temporary name, which an interrupted download leaves behind. */
	if (type == FTW_F && place->level > 0 && fnmatch("*.tmp", name, 0) != 0 && ref_read(path, commit))
		weigh_ref(walking, name, commit, modified_ns(status));
	return 0;
}

static int weigh_refs(struct search *search, struct error *err)
{
	char path[PATH_MAX];

	snprintf(path, sizeof path, "%s/refs", search->request->repository);
	walking = search;

	const int r = nftw(path, visit_ref, MAX_OPEN_FOLDERS, 0);
	walking = NULL;
	return r == 0 ? 0 : error_errno(err, "cannot read %s", path);
}

/* ---- The choice ---- */

/* With the right weights and no sign of another config, it does not matter which ref a snapshot came through. */
static bool is_proven(const struct candidate *candidate)
{
	return candidate->weights == SAME && candidate->config != DIFFERENT;
}

static bool is_eligible(const struct candidate *candidate)
{
	return is_proven(candidate) || !*candidate->owner;
}

/* Scores everything but a candidate's age. Each fact outweighs all that follow it. */
static unsigned evidence(const struct candidate *candidate)
{
	const bool facts[] = {
		is_proven(candidate),	    is_eligible(candidate),    candidate->weights == SAME,
		candidate->predates_branch, candidate->config == SAME,
	};
	unsigned score = 0;

	for (size_t i = 0; i < ARRAY_SIZE(facts); i++)
		score = 2 * score + facts[i];
	return score;
}

static int likeliest_first(const void *left, const void *right)
{
	const struct candidate *a = left, *b = right;

	if (evidence(a) != evidence(b))
		return evidence(a) > evidence(b) ? -1 : 1;
	if (a->fetched_ns != b->fetched_ns)
		return a->fetched_ns > b->fetched_ns ? -1 : 1;
	if (a->folder_ns != b->folder_ns)
		return a->folder_ns > b->folder_ns ? -1 : 1;
	return strcmp(a->commit, b->commit);
}

/* Contested weights are taken only for the default branch, and only if no other weights are as likely. */
static bool can_take_first(const struct search *search)
{
	const struct candidate *first = search->candidates;

	if (!is_eligible(first))
		return false;
	if (first->weights == SAME || !first->is_contested)
		return true;
	for (size_t i = 1; i < search->count && evidence(&first[i]) == evidence(first); i++)
		if (first[i].weights_hash != first->weights_hash)
			return false;
	return is_default(search);
}

static bool repeats_weights(const struct search *search, size_t index)
{
	for (size_t i = 0; i < index; i++)
		if (search->candidates[i].weights_hash == search->candidates[index].weights_hash)
			return true;
	return false;
}

static void list_others(const struct search *search, struct snapshot_choice *choice)
{
	char text[COMMIT_LENGTH + REF_NAME_SIZE + sizeof " ()"];
	size_t listed = 0;

	for (size_t i = *choice->commit ? 1 : 0; i < search->count; i++) {
		const struct candidate *each = &search->candidates[i];

		if (repeats_weights(search, i) || (*choice->commit && !is_eligible(each)) || listed++ >= MAX_LISTED)
			continue;
		snprintf(text, sizeof text, *each->owner ? "%s (%s)" : "%s", each->commit, each->owner);
		name_list_add(&choice->others, text);
	}
	if (listed > MAX_LISTED) {
		snprintf(text, sizeof text, "and %zu more", listed - MAX_LISTED);
		name_list_add(&choice->others, text);
	}
}

static void decide(struct search *search, struct snapshot_choice *choice)
{
	qsort(search->candidates, search->count, sizeof *search->candidates, likeliest_first);
	if (can_take_first(search)) {
		memcpy(choice->commit, search->candidates->commit, sizeof choice->commit);
		choice->is_proven = is_proven(search->candidates);
	}
	if (!choice->is_proven)
		list_others(search, choice);
}

int snapshot_choose(const struct snapshot_request *request, const char *branch, const struct snapshot *own,
		    struct snapshot_choice *ret, struct error *err)
{
	struct search search = { request, branch, own };

	*ret = (struct snapshot_choice){ 0 };

	int r = find_candidates(&search, err);
	if (r == 0 && search.count > 0)
		r = weigh_refs(&search, err);
	if (r == 0 && search.count > 0)
		decide(&search, ret);
	free(search.candidates);
	json_object_put(search.tree);
	return r;
}
