#include "common/source.h"

#include <fnmatch.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/gguf_name.h"
#include "common/text.h"
#include "common/util.h"

static int refuse_name(struct error *err)
{
	return error_set(err, -EINVAL, "a name has 1 to %d bytes", SOURCE_NAME_SIZE - 1);
}

static int refuse_length(struct error *err)
{
	return error_set(err, -ENAMETOOLONG, "a path has at most %d bytes", PATH_MAX - 1);
}

/* Returns the length of a name without a GGUF file's suffix, and without the number of its part. */
static size_t stem_length(const char *name)
{
	const char *tail = gguf_part_tail(name);

	if (tail && tail > name + 1)
		return tail - 1 - name;
	return strlen(name) - (fnmatch("?*" GGUF_SUFFIX, name, 0) == 0 ? strlen(GGUF_SUFFIX) : 0);
}

/* Names the source after the last component of its folder, even if the path is "." or ends in a slash. */
static void name_after_folder(struct source *source)
{
	char path[PATH_MAX], resolved[PATH_MAX];

	memcpy(path, source->folder, sizeof path);
	for (size_t n = strlen(path); n > 1 && path[n - 1] == '/'; n--)
		path[n - 1] = '\0';

	const char *name = basename(path);
	if ((strcmp(name, ".") == 0 || strcmp(name, "..") == 0) && realpath(path, resolved))
		name = basename(resolved);
	name = *name ? name : "root";
	snprintf(source->name, sizeof source->name, "%.*s", (int)MIN(stem_length(name), SOURCE_NAME_SIZE - 1), name);
}

int source_init(struct source *source, const char *name, const char *folder, struct error *err)
{
	if (!*folder)
		return error_set(err, -EINVAL, "the folder is missing");
	if ((size_t)snprintf(source->folder, sizeof source->folder, "%s", folder) >= sizeof source->folder)
		return refuse_length(err);
	if ((size_t)snprintf(source->name, sizeof source->name, "%s", name) >= sizeof source->name)
		return refuse_name(err);
	if (!*name)
		name_after_folder(source);
	text_make_printable(source->name);
	return 0;
}

int source_parse(struct source *source, const char *text, struct error *err)
{
	char name[SOURCE_NAME_SIZE] = "";
	size_t length = strcspn(text, "=");

	/* A leading / or . marks a path, which may contain =. */
	if (text[length] != '=' || text[0] == '/' || text[0] == '.')
		return source_init(source, "", text, err);
	if (length == 0 || length >= sizeof name)
		return refuse_name(err);
	memcpy(name, text, length);
	return source_init(source, name, text + length + 1, err);
}

int source_anchor(struct source *source, const char *base, struct error *err)
{
	const char *slash = strchr(source->folder, '/');
	bool like_an_id = slash && slash[1] && source->folder[0] != '.' &&
			  (!strchr(slash + 1, '/') || strchr(slash, '@') || fnmatch("*" GGUF_SUFFIX, slash, 0) == 0);
	char path[PATH_MAX];

	if (slash == source->folder)
		return 0;
	if ((size_t)snprintf(path, sizeof path, "%s/%s", base, source->folder) >= sizeof path)
		return refuse_length(err);
	if (!like_an_id || access(path, F_OK) == 0)
		memcpy(source->folder, path, sizeof path);
	return 0;
}
