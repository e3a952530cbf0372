#include "daemon/profiler/cache.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/hash.h"
#include "common/util.h"

struct record {
	uint64_t subject; /* Hash of the GPU and of what was tried, which is also in the file's name. */
	uint64_t setting; /* Hash of the driver and of the daemon's build. */
	struct trial trials[TACTIC_COUNT];
	uint64_t checksum;
};

static uint64_t subject_of(const struct cache_key *key)
{
	const uint64_t facts[] = { key->order->kind, key->order->max_rows, key->order->tactics };

	return hash_add(hash_add(HASH_START, key->backend->device->uuid, sizeof key->backend->device->uuid), facts,
			sizeof facts);
}

static uint64_t checksum_of(const struct record *record)
{
	return hash_add(HASH_START, record, offsetof(struct record, checksum));
}

static int find_path(const struct cache_key *key, char path[PATH_MAX], struct error *err)
{
	const struct {
		const char *base, *within;
	} folders[] = {
		{ key->folder, "" },
		{ getenv("CACHE_DIRECTORY"), "" },
		{ getenv("XDG_CACHE_HOME"), "/moed" },
		{ getenv("HOME"), "/.cache/moed" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(folders); i++) {
		if (!folders[i].base || !*folders[i].base)
			continue;
		if (snprintf(path, PATH_MAX, "%s%s/trials-%016" PRIx64, folders[i].base, folders[i].within,
			     subject_of(key)) >= PATH_MAX)
			return error_set(err, -ENAMETOOLONG, "the path of the cache is too long");
		return 0;
	}
	return error_set(err, -ENOENT, "there is no $HOME, and no cache-dir among the options");
}

int cache_read(const struct cache_key *key, struct trial ret[TACTIC_COUNT], struct error *err)
{
	struct record record;
	char path[PATH_MAX];
	uint64_t setting;

	int r = find_path(key, path, err);
	if (r != 0)
		return r;

	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
	if (fd < 0)
		return error_errno(err, "cannot open %.400s", path);

	bool whole = read(fd, &record, sizeof record) == sizeof record && record.checksum == checksum_of(&record);
	close(fd);
	if (!whole || record.subject != subject_of(key))
		return error_set(err, -EBADMSG, "%.400s is damaged", path);
	r = hash_add_program(key->backend->driver, &setting, err);
	if (r != 0)
		return r;
	if (record.setting != setting)
		return error_set(err, -ESTALE, "%.400s is of another driver or build", path);
	memcpy(ret, record.trials, sizeof record.trials);
	return 0;
}

/* Errors are ignored here, since making the file will report them. */
static void make_folders(char *path)
{
	for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
		*slash = '\0';
		mkdir(path, 0700);
		*slash = '/';
	}
}

/* The file is written under another name and then renamed, since several daemons may share the folder. */
int cache_write(const struct cache_key *key, const struct trial trials[TACTIC_COUNT], struct error *err)
{
	char path[PATH_MAX], temporary[PATH_MAX + sizeof ".XXXXXX"];
	struct record record = { subject_of(key) };

	int r = find_path(key, path, err);
	if (r == 0)
		r = hash_add_program(key->backend->driver, &record.setting, err);
	if (r != 0)
		return r;
	memcpy(record.trials, trials, sizeof record.trials);
	record.checksum = checksum_of(&record);

	make_folders(path);
	snprintf(temporary, sizeof temporary, "%s.XXXXXX", path);

	int fd = mkostemp(temporary, O_CLOEXEC);
	if (fd < 0)
		return error_errno(err, "cannot write %.400s", path);
	errno = ENOSPC; /* A short write sets no errno of its own. */
	if (write(fd, &record, sizeof record) != sizeof record || rename(temporary, path) < 0) {
		r = error_errno(err, "cannot write %.400s", path);
		unlink(temporary);
	}
	close(fd);
	return r;
}
