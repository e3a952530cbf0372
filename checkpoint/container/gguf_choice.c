#include "checkpoint/container/gguf_choice.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/container/gguf.h"

/* Repositories put these beside a model: projectors, importance matrices, and drafts for speculative decoding. */
#define COMPANIONS "*@(mmproj|imatrix|mtp-|dflash-|eagle3-|dspark-)*"

#define NAME_SIZE (2 * (NAME_MAX + 2)) /* fits a subfolder and an entry of it */

/* A set of files, by their names within the folder. */
struct files {
	size_t count;
	char last[NAME_SIZE];
	struct name_list names;
};

struct census {
	const char *folder, *tag;
	struct files all, models, fitting;
};

static void add_file(struct files *files, const char *name)
{
	files->count++;
	snprintf(files->last, sizeof files->last, "%s", name);
	name_list_add(&files->names, name);
}

/* The tag F16 does not fit a BF16 file, and Q4_K does not fit Q4_K_M. */
static bool has_tag(const char *name, const char *tag)
{
	for (const char *at = name; (at = strcasestr(at, tag)); at++)
		if ((at == name || strchr("-./", at[-1])) && strchr("-.", at[strlen(tag)]))
			return true;
	return false;
}

/* A split model is counted by its first part. */
static void count_file(struct census *census, const char *name)
{
	add_file(&census->all, name);
	if (gguf_part_name(name).number != 1 || fnmatch(COMPANIONS, basename(name), FNM_EXTMATCH) == 0)
		return;
	add_file(&census->models, name);
	if (!census->tag || has_tag(name, census->tag))
		add_file(&census->fitting, name);
}

/* `subfolder` is "" or ends in a slash. An entry that is no folder, or cannot be listed, has no files. */
static int count_folder(struct census *census, const char *subfolder, struct error *err)
{
	char path[PATH_MAX], name[NAME_SIZE];
	struct dirent **entries;
	int r = 0;

	snprintf(path, sizeof path, "%s/%s", census->folder, subfolder);

	const int count = scandir(path, &entries, NULL, alphasort);
	if (count < 0)
		return errno == ENOMEM ? error_no_memory(err) : 0;
	for (int i = 0; i < count; i++) {
		const char *entry = entries[i]->d_name;
		const bool is_gguf = fnmatch("*" GGUF_SUFFIX, entry, 0) == 0;

		snprintf(name, sizeof name, "%.*s%s%s", NAME_MAX + 1, subfolder, entry,
			 is_gguf || *subfolder ? "" : "/");
		if (*entry != '.' && is_gguf)
			count_file(census, name);
		else if (*entry != '.' && !*subfolder && r == 0)
			r = count_folder(census, name, err);
		free(entries[i]);
	}
	free(entries);
	return r;
}

int gguf_choose(const char *folder, const char *tag, char **ret_path, struct error *err)
{
	struct census census = { folder, tag };

	int r = count_folder(&census, "", err);
	if (r < 0 || census.all.count == 0)
		return r;
	if (census.fitting.count > 1)
		return error_set(err, -EINVAL, "%s has %zu GGUF models%s%s; name one of %s", folder,
				 census.fitting.count, tag ? " tagged " : "", tag ? tag : "",
				 census.fitting.names.text);
	if (census.fitting.count == 0 && tag)
		return error_set(err, -ENOENT, "%s has no GGUF model tagged %s, only %s", folder, tag,
				 (census.models.count ? census.models : census.all).names.text);

	/* If no file looks like a model, opening one tells why it is not. */
	*ret_path = path_join(folder, census.fitting.count ? census.fitting.last : census.all.last);
	return *ret_path ? 1 : error_no_memory(err);
}
