#include "checkpoint/container/hub.h"

#include <dirent.h>
#include <fnmatch.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "checkpoint/container/gguf.h"
#include "checkpoint/container/gguf_choice.h"
#include "checkpoint/container/shards.h"
#include "common/file.h"
#include "common/log.h"
#include "common/util.h"

#define ID_SIZE 200		    /* the hub allows 96 bytes for each half */
#define ID_WORD "%99[A-Za-z0-9_.-]" /* scans one half */
#define COMMIT_LENGTH 40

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

static bool is_commit(const char *text)
{
	return strlen(text) == COMMIT_LENGTH && strspn(text, "0123456789abcdef") == COMMIT_LENGTH;
}

/* A branch or a tag is a file in refs/ that holds its commit. */
static bool find_commit(const char *repository, const char *revision, char commit[COMMIT_LENGTH + 1])
{
	char path[PATH_MAX];
	struct file file;

	snprintf(commit, COMMIT_LENGTH + 1, "%s", revision);
	if (is_commit(revision))
		return true;
	if ((size_t)snprintf(path, sizeof path, "%s/refs/%s", repository, revision) >= sizeof path ||
	    file_open(&file, path, NULL) < 0)
		return false;

	memset(commit, 0, COMMIT_LENGTH + 1);
	bool ok = file_read(&file, 0, MIN(file.size, COMMIT_LENGTH), commit, NULL) == 0;
	file_close(&file);
	commit[strspn(commit, "0123456789abcdef")] = '\0';
	return ok && *commit;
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

/* Returns 1 if the snapshot has what the id names, and otherwise 0 or an error. */
static int find_in_snapshot(const struct hub_id *id, const char *snapshot, char **ret, struct error *err)
{
	if (*id->tag) {
		int r = gguf_choose(snapshot, id->tag, ret, err);

		return r == -ENOENT ? advise_download(id, err) : r;
	}
	if (*id->file ? !folder_has(snapshot, id->file) : access(snapshot, F_OK) < 0)
		return 0;
	*ret = *id->file ? path_join(snapshot, id->file) : strdup(snapshot);
	return *ret ? 1 : error_no_memory(err);
}

/* Whether a snapshot has the weights that the id stands for, and their config. */
static bool is_complete(const struct hub_id *id, const char *snapshot)
{
	char *path = NULL;

	if (*id->file)
		return folder_has(snapshot, id->file);
	if (!*id->tag && folder_has(snapshot, "adapter_config.json") &&
	    folder_has(snapshot, "adapter_model.safetensors"))
		return true;
	if (!*id->tag && has_shards(snapshot))
		return folder_has(snapshot, "config.json") && has_all_shards(snapshot);

	const int r = gguf_choose(snapshot, *id->tag ? id->tag : NULL, &path, NULL);
	free(path);
	return r != 0 && r != -ENOENT;
}

/* Whether a commit is that of some branch, tag or pull request. `ref` is "" or a folder of refs/ with its slash. */
static bool is_referenced(const char *repository, const char *ref, const char *commit)
{
	char path[2 * PATH_MAX], found[COMMIT_LENGTH + 1];
	bool referenced = false;

	snprintf(path, sizeof path, "%s/refs/%s", repository, ref);

	DIR *dir = opendir(path);
	for (const struct dirent *entry; dir && !referenced && (entry = readdir(dir));) {
		if (*entry->d_name == '.')
			continue;
		snprintf(path, sizeof path, "%s%s", ref, entry->d_name);
		referenced = find_commit(repository, path, found) && strcmp(found, commit) == 0;
		snprintf(path, sizeof path, "%s%s/", ref, entry->d_name);
		referenced = referenced || (!*ref && is_referenced(repository, path, commit));
	}
	if (dir)
		closedir(dir);
	return referenced;
}

/* Fetching any file, such as a tokenizer, moves refs/main to the hub's newest commit, whose snapshot then has no
 * weights. This finds the snapshot that was completed last, other than those of other branches. */
static bool find_complete(const struct hub_id *id, const char *repository, char commit[COMMIT_LENGTH + 1])
{
	char path[2 * PATH_MAX];
	struct stat status;
	double newest = -1;

	snprintf(path, sizeof path, "%s/snapshots", repository);

	DIR *dir = opendir(path);
	for (const struct dirent *entry; dir && (entry = readdir(dir));) {
		snprintf(path, sizeof path, "%s/snapshots/%s", repository, entry->d_name);
		if (!is_commit(entry->d_name) || stat(path, &status) < 0)
			continue;

		const double time = (double)status.st_mtim.tv_sec + (double)status.st_mtim.tv_nsec / NS_PER_S;
		if (time > newest && !is_referenced(repository, "", entry->d_name) && is_complete(id, path)) {
			newest = time;
			memcpy(commit, entry->d_name, COMMIT_LENGTH + 1);
		}
	}
	if (dir)
		closedir(dir);
	return newest >= 0;
}

static int find_in_cache(const char *name, const struct hub_id *id, const char *cache, char **ret, struct error *err)
{
	char repository[PATH_MAX + 2 * ID_SIZE], commit[COMMIT_LENGTH + 1], snapshot[sizeof repository + ID_SIZE];

	snprintf(repository, sizeof repository, "%s/models--%s--%s", cache, id->organization, id->name);
	if (access(repository, X_OK) < 0 && errno == EACCES)
		return error_errno(err, "%s/%s is no folder, and the Hugging Face cache at %s cannot be read",
				   id->organization, id->name, cache);
	if (!find_commit(repository, id->revision ? id->revision : "main", commit))
		return refuse_absent(name, id, cache, err);
	snprintf(snapshot, sizeof snapshot, "%s/snapshots/%s", repository, commit);
	if (!id->revision && !is_complete(id, snapshot) && find_complete(id, repository, commit)) {
		if (err)
			log_warning("the cached snapshot of %s's main branch lacks weights, so its newest complete one "
				    "is used: %s",
				    name, commit);
		snprintf(snapshot, sizeof snapshot, "%s/snapshots/%s", repository, commit);
	}

	int r = find_in_snapshot(id, snapshot, ret, err);
	return r == 0 ? refuse_absent(name, id, cache, err) : MIN(r, 0);
}

/* llama.cpp downloads to huggingface_hub's cache, unless LLAMA_CACHE names another folder of the same layout. */
static int find_in_caches(const char *name, const struct hub_id *id, char **ret, struct error *err)
{
	const char *llama_cache = getenv("LLAMA_CACHE");
	char cache[PATH_MAX];

	find_cache(cache);

	int r = find_in_cache(name, id, cache, ret, err);
	if (r == -ENOENT && llama_cache && *llama_cache && find_in_cache(name, id, llama_cache, ret, NULL) == 0)
		return 0;
	return r;
}

int hub_resolve(const char *name, char **ret_path, struct error *err)
{
	struct stat status;
	struct hub_id id;

	if (parse_id(name, &id) && stat(name, &status) < 0 && (errno == ENOENT || errno == ENOTDIR))
		return find_in_caches(name, &id, ret_path, err);
	if (!is_gguf_file(name) && stat(name, &status) < 0)
		return error_errno(err, "cannot open the folder %s", name);
	*ret_path = strdup(name);
	return *ret_path ? 0 : error_no_memory(err);
}
