#include "tests/fuzz/fuzz.h"

#include <dirent.h>
#include <glob.h>
#include <sys/mman.h>
#include <unistd.h>

const char *input_as_file(const uint8_t *data, size_t size)
{
	static char path[32];
	static int fd = -1;

	if (fd < 0) {
		fd = memfd_create("input", MFD_CLOEXEC);
		snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
	}
	require(ftruncate(fd, (off_t)size) == 0 && pwrite(fd, data, size, 0) == (ssize_t)size);
	return path;
}

static void link_files(const struct replica *replica, const char *file)
{
	DIR *original = opendir(replica->original), *folder = opendir(replica->folder);
	char target[2 * PATH_MAX];

	require(original && folder);
	for (const struct dirent *entry; (entry = readdir(original));) {
		snprintf(target, sizeof target, "%s/%s", replica->original, entry->d_name);
		if (*entry->d_name != '.')
			require(symlinkat(strcmp(entry->d_name, file) ? target : input_as_file((const uint8_t *)"", 0),
					  dirfd(folder), entry->d_name) == 0);
	}
	closedir(original);
	closedir(folder);
}

size_t replicas_make(const char *pattern, const char *file, struct replica **ret)
{
	char path[PATH_MAX];
	glob_t found;

	require(getenv("FUZZ_CASES") && getenv("TMPDIR"));
	snprintf(path, sizeof path, "%s/%s", getenv("FUZZ_CASES"), pattern);
	require(glob(path, 0, NULL, &found) == 0);

	size_t n = found.gl_pathc;
	require(*ret = calloc(n, sizeof **ret));
	for (struct replica *replica = *ret; replica < *ret + n; replica++) {
		snprintf(replica->original, sizeof replica->original, "%s", found.gl_pathv[replica - *ret]);
		snprintf(replica->folder, sizeof replica->folder, "%s/stage-XXXXXX", getenv("TMPDIR"));
		require(mkdtemp(replica->folder));
		link_files(replica, file);
	}
	globfree(&found);
	return n;
}
