#include "checkpoint/container/hub.h"

#include <fnmatch.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "checkpoint/container/gguf.h"
#include "checkpoint/container/gguf_choice.h"
#include "checkpoint/container/snapshot_choice.h"
#include "common/file.h"
#include "common/log.h"
#include "common/util.h"

#define ID_SIZE 200		    /* the hub allows 96 bytes for each half */
#define ID_WORD "%99[A-Za-z0-9_.-]" /* scans one half */
#define MIN_ABBREVIATION 4	    /* the fewest digits that Git takes for a commit */

/* In huggingface_hub's order. */
static const struct {
	const char *variable, *rest;
} cache_roots[] = {
	{ "HF_HUB_CACHE", "" },
	{ "HUGGINGFACE_HUB_CACHE", "" },
	{ "HF_HOME", "/hub" },
	{ "XDG_CACHE_HOME", "/huggingface/hub" },
};

struct hub_id {
	char organization[ID_SIZE / 2], name[ID_SIZE / 2];
	char file[PATH_MAX], tag[NAME_MAX + 1]; /* At most one of the two is not empty. */
	const char *revision;			/* NULL for the default branch */
};

struct lookup {
	const char *name; /* The id as the user wrote it. */
	struct hub_id id;
	bool warns;
};

static const char *home(void)
{
	const char *folder = getenv("HOME");
	const struct passwd *user = folder && *folder ? NULL : getpwuid(getuid());

	return user ? user->pw_dir : folder ? folder : "";
}

/* Replaces $NAME and ${NAME} as Python's expandvars() does, which leaves one that is not set as it is. */
static void expand_variables(const char *text, char out[PATH_MAX])
{
	size_t used = 0;

	for (*out = '\0'; *text && used < PATH_MAX;) {
		char name[ID_SIZE / 2];
		int length = 0;

		if (sscanf(text, "$%99[A-Za-z0-9_]%n", name, &length) != 1)
			sscanf(text, "${%99[^}]}%n", name, &length);

		const char *value = length ? getenv(name) : NULL;
		used += snprintf(out + used, PATH_MAX - used, "%.*s", value ? PATH_MAX : 1, value ? value : text);
		text += value ? length : 1;
	}
}

static void find_cache(char cache[PATH_MAX])
{
	const char *root = "~/.cache", *rest = "/huggingface/hub";

	for (size_t i = ARRAY_SIZE(cache_roots); i-- > 0;) {
		const char *value = getenv(cache_roots[i].variable);

		if (value && *value) {
			root = value;
			rest = cache_roots[i].rest;
		}
	}

	bool at_home = root[0] == '~' && (root[1] == '/' || root[1] == '\0');
	char path[PATH_MAX];

	snprintf(path, sizeof path, "%s%s%s", at_home ? home() : "", root + at_home, rest);
	expand_variables(path, cache);
}

/* Returns how many bytes the file or the tag takes, which is 0 if there is neither. */
static size_t parse_choice(const char *text, struct hub_id *id)
{
	const int length = (int)strcspn(text, "@");

	*id->file = *id->tag = '\0';
	if (*text == ':' && length > 1 && length <= NAME_MAX)
		snprintf(id->tag, sizeof id->tag, "%.*s", length - 1, text + 1);
	else if (*text == '/')
		snprintf(id->file, sizeof id->file, "%.*s", length - 1, text + 1);
	return *id->tag || (fnmatch("*" GGUF_SUFFIX, id->file, 0) == 0 && !strstr(id->file, "../")) ? length : 0;
}

static bool parse_id(const char *text, struct hub_id *id)
{
	int length;

	if (sscanf(text, ID_WORD "/" ID_WORD "%n", id->organization, id->name, &length) != 2 ||
	    *id->organization == '.' || *id->name == '.')
		return false;
	text += length;
	text += parse_choice(text, id);
	id->revision = *text == '@' ? text + 1 : NULL;
	return id->revision ? *id->revision && !strstr(id->revision, "..") : *text == '\0';
}

static const char *revision_of(const struct hub_id *id)
{
	return id->revision ? id->revision : DEFAULT_BRANCH;
}

static bool find_commit(const char *repository, const char *revision, char commit[COMMIT_LENGTH + 1])
{
	char path[PATH_MAX];

	snprintf(commit, COMMIT_LENGTH + 1, "%s", revision);
	if (is_commit(revision))
		return true;
	return (size_t)snprintf(path, sizeof path, "%s/refs/%s", repository, revision) < sizeof path &&
	       ref_read(path, commit);
}

/* Returns the error, with the command that would fetch what is missing. */
static int advise_download(const struct hub_id *id, struct error *err)
{
	const bool is_split = gguf_part_name(id->file).count > 1;
	const int stem = (int)(strlen(id->file) - (is_split ? GGUF_PART_TAIL_LENGTH : 0));
	char choice[sizeof err->message] = "", advice[2 * sizeof err->message];

	if (*id->tag)
		snprintf(choice, sizeof choice, " --include '*%s*'", id->tag);
	else if (*id->file)
		snprintf(choice, sizeof choice, is_split ? " --include '%.*s*'" : " %.*s", stem, id->file);
	snprintf(advice, sizeof advice, "; to download it, run `hf download %s/%s%s%s%s`", id->organization, id->name,
		 choice, id->revision ? " --revision " : "", id->revision ? id->revision : "");
	error_append(err, advice);
	return -ENOENT;
}

static int refuse_absent(const char *name, const struct hub_id *id, const char *cache, struct error *err)
{
	if (fnmatch("*" GGUF_SUFFIX, id->name, 0) == 0) /* This is far more often a path than a repository. */
		return error_set(err, -ENOENT, "%s is missing", name);
	if (*id->file || *id->tag)
		error_format(err, -ENOENT, "%s is neither a file nor in the Hugging Face cache at %s", name, cache);
	else
		error_format(err, -ENOENT, "%s/%s is neither a folder nor in the Hugging Face cache at %s",
			     id->organization, id->name, cache);
	return advise_download(id, err);
}

/* The length of `name` without its revision. */
static int stem_length(const char *name)
{
	return (int)strcspn(name, "@");
}

static int refuse_partial(const char *name, const struct hub_id *id, const struct snapshot *own,
			  const struct snapshot_choice *choice, struct error *err)
{
	char *path = NULL;

	if (*choice->others.text)
		error_format(err, -ENOENT,
			     "the cached snapshot of %s lacks %s, and the complete ones may be of other branches; name "
			     "one as %.*s@COMMIT: %s",
			     name, own->missing, stem_length(name), name, choice->others.text);
	else if (!*id->tag || gguf_choose(own->folder, id->tag, &path, err) >= 0) /* That error lists the other tags. */
		error_format(err, -ENOENT, "the cached snapshot of %s lacks %s", name, own->missing);
	free(path);
	return advise_download(id, err);
}

static void warn_of_choice(const char *name, const struct snapshot *own, const struct snapshot_choice *choice)
{
	if (choice->is_proven)
		log_warning("the cached snapshot of %s lacks %s, so a complete one with the same weights is used: %s",
			    name, own->missing, choice->commit);
	else if (!*choice->others.text)
		log_warning("the cached snapshot of %s lacks %s, so its newest complete one is used: %s", name,
			    own->missing, choice->commit);
	else
		log_warning(
			"the cached snapshot of %s lacks %s, so its newest complete one is used: %s. The cache does "
			"not record which branch that came from; to use other weights, name one as %.*s@COMMIT: %s",
			name, own->missing, choice->commit, stem_length(name), name, choice->others.text);
}

/* A commit's hash, whole or abbreviated, stands only for that commit. */
static bool is_pinned(const struct hub_id *id, const char *commit)
{
	const size_t length = strlen(revision_of(id));

	return length >= MIN_ABBREVIATION && strncmp(commit, revision_of(id), length) == 0;
}

/* Replaces the commit of an incomplete snapshot with one that can stand in for it, or else refuses the id. */
static int replace_commit(const struct lookup *lookup, const struct snapshot_request *request,
			  const struct snapshot *own, char commit[COMMIT_LENGTH + 1], struct error *err)
{
	const struct hub_id *id = &lookup->id;
	struct snapshot_choice choice = { 0 };

	int r = is_pinned(id, commit) ? 0 : snapshot_choose(request, revision_of(id), own, &choice, err);
	if (r < 0)
		return r;
	if (!*choice.commit)
		return own->state == SNAPSHOT_PARTIAL ? refuse_partial(lookup->name, id, own, &choice, err) : 0;
	if (lookup->warns)
		warn_of_choice(lookup->name, own, &choice);
	memcpy(commit, choice.commit, sizeof choice.commit);
	return 0;
}

static int find_in_snapshot(const struct snapshot_request *request, const char *commit, char **ret, struct error *err)
{
	char folder[PATH_MAX];

	snprintf(folder, sizeof folder, "%s/snapshots/%s", request->repository, commit);
	if (*request->tag) {
		const int r = gguf_choose(folder, request->tag, ret, err);

		return r == 0 ? error_set(err, -ENOENT, "%s has no GGUF file", folder) : MIN(r, 0);
	}
	*ret = *request->file ? path_join(folder, request->file) : strdup(folder);
	return *ret ? 0 : error_no_memory(err);
}

/* Returns 1 if it has set *ret, and 0 if the cache does not know the id's revision. */
static int find_in_cache(const struct lookup *lookup, const char *cache, char **ret, struct error *err)
{
	const struct hub_id *id = &lookup->id;
	char repository[PATH_MAX + 2 * ID_SIZE], commit[COMMIT_LENGTH + 1];
	const struct snapshot_request request = { repository, id->file, id->tag };
	struct snapshot own;

	snprintf(repository, sizeof repository, "%s/models--%s--%s", cache, id->organization, id->name);

	const bool is_cached = access(repository, X_OK) == 0;
	if (!is_cached && errno == EACCES)
		return error_errno(err, "%s/%s is no folder, and the Hugging Face cache at %s cannot be read",
				   id->organization, id->name, cache);
	if (!is_cached || !find_commit(repository, revision_of(id), commit))
		return 0;

	int r = snapshot_open(&own, &request, commit, err);
	if (r == 0 && own.state != SNAPSHOT_COMPLETE)
		r = replace_commit(lookup, &request, &own, commit, err);
	snapshot_close(&own);
	if (r == 0)
		r = find_in_snapshot(&request, commit, ret, err);
	return r < 0 ? r : 1;
}

/* llama.cpp downloads to huggingface_hub's cache, unless LLAMA_CACHE names another folder of the same layout. */
static int find_in_caches(const struct lookup *lookup, char **ret, struct error *err)
{
	const char *llama_cache = getenv("LLAMA_CACHE");
	char cache[PATH_MAX];

	find_cache(cache);

	int r = find_in_cache(lookup, cache, ret, err);
	if ((r == 0 || r == -ENOENT) && llama_cache && *llama_cache) {
		const int second = find_in_cache(lookup, llama_cache, ret, err);

		r = second == 0 ? r : second;
	}
	return r == 0 ? refuse_absent(lookup->name, &lookup->id, cache, err) : MIN(r, 0);
}

int hub_resolve(const char *name, char **ret_path, struct error *err)
{
	struct lookup lookup = { .name = name, .warns = err != NULL };
	struct stat status;

	if (parse_id(name, &lookup.id) && stat(name, &status) < 0 && (errno == ENOENT || errno == ENOTDIR))
		return find_in_caches(&lookup, ret_path, err);
	if (!is_gguf_file(name) && stat(name, &status) < 0)
		return error_errno(err, "cannot open the folder %s", name);
	*ret_path = strdup(name);
	return *ret_path ? 0 : error_no_memory(err);
}
