#include "checkpoint/container/hub.h"

#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/file.h"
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
	const char *revision; /* NULL for the default branch */
};

static const char *home(void)
{
	const char *folder = getenv("HOME");
	const struct passwd *user = folder && *folder ? NULL : getpwuid(getuid());

	return user ? user->pw_dir : folder ? folder : "";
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
	snprintf(cache, PATH_MAX, "%s%s%s", at_home ? home() : "", root + at_home, rest);
}

static bool parse_id(const char *text, struct hub_id *id)
{
	int length;

	if (sscanf(text, ID_WORD "/" ID_WORD "%n", id->organization, id->name, &length) != 2 ||
	    *id->organization == '.' || *id->name == '.')
		return false;
	text += length;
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

static int find_snapshot(const struct hub_id *id, char **ret, struct error *err)
{
	char cache[PATH_MAX], repository[PATH_MAX + 2 * ID_SIZE], commit[COMMIT_LENGTH + 1], *snapshot;

	find_cache(cache);
	snprintf(repository, sizeof repository, "%s/models--%s--%s", cache, id->organization, id->name);
	if (access(repository, X_OK) < 0 && errno == EACCES)
		return error_errno(err, "%s/%s is no folder, and the Hugging Face cache at %s cannot be read",
				   id->organization, id->name, cache);
	if (find_commit(repository, id->revision ? id->revision : "main", commit)) {
		if (asprintf(&snapshot, "%s/snapshots/%s", repository, commit) < 0)
			return error_no_memory(err);
		if (access(snapshot, F_OK) == 0) {
			*ret = snapshot;
			return 0;
		}
		free(snapshot);
	}
	return error_set(err, -ENOENT,
			 "%s/%s is neither a folder nor in the Hugging Face cache at %s; to download it, run "
			 "`hf download %s/%s%s%s`",
			 id->organization, id->name, cache, id->organization, id->name,
			 id->revision ? " --revision " : "", id->revision ? id->revision : "");
}

int hub_resolve(const char *name, char **ret_folder, struct error *err)
{
	struct stat status;
	struct hub_id id;

	if (parse_id(name, &id) && stat(name, &status) < 0 && (errno == ENOENT || errno == ENOTDIR))
		return find_snapshot(&id, ret_folder, err);
	if (stat(name, &status) < 0)
		return error_errno(err, "cannot open the folder %s", name);
	*ret_folder = strdup(name);
	return *ret_folder ? 0 : error_no_memory(err);
}
