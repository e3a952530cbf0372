#include "common/machine.h"

#include <inttypes.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util.h"

#define UNLIMITED UINT64_MAX

/* Control groups of version 2, and of version 1. */
static const struct hierarchy {
	const char *controller, *mount;
	const char *limit, *usage, *cache[2];
} hierarchies[] = {
	{ "", "/sys/fs/cgroup", "memory.max", "memory.current", { "active_file ", "inactive_file " } },
	{ "memory",
	  "/sys/fs/cgroup/memory",
	  "memory.limit_in_bytes",
	  "memory.usage_in_bytes",
	  { "total_active_file ", "total_inactive_file " } },
};

static FILE *open_in(const char *folder, const char *name)
{
	char path[PATH_MAX];

	return (size_t)snprintf(path, sizeof path, "%s/%s", folder, name) < sizeof path ? fopen(path, "re") : NULL;
}

/* The number that follows `key` at the start of a line. */
static uint64_t read_number(const char *folder, const char *name, const char *key, uint64_t otherwise)
{
	FILE *file = open_in(folder, name);
	uint64_t value = otherwise;
	char line[256], *end;

	if (!file)
		return otherwise;
	while (fgets(line, sizeof line, file)) {
		if (strncmp(line, key, strlen(key)) != 0)
			continue;
		value = strtoull(line + strlen(key), &end, 10);
		if (end == line + strlen(key))
			value = otherwise;
		break;
	}
	fclose(file);
	return value;
}

/* Appends this process's group to the path of the mount. Lines read "id:controllers:group". */
static void find_group(const char *root, const char *controller, char path[PATH_MAX])
{
	FILE *file = open_in(root, "proc/self/cgroup");
	char line[PATH_MAX];

	if (!file)
		return;
	while (fgets(line, sizeof line, file)) {
		char *rest = line;

		strsep(&rest, ":");
		char *controllers = strsep(&rest, ":");
		for (const char *name; rest && (name = strsep(&controllers, ","));)
			if (strcmp(name, controller) == 0)
				snprintf(path + strlen(path), PATH_MAX - strlen(path), "%.*s", (int)strcspn(rest, "\n"),
					 rest);
	}
	fclose(file);
}

static uint64_t free_in_group(const struct hierarchy *hierarchy, const char *group)
{
	uint64_t limit = read_number(group, hierarchy->limit, "", UNLIMITED);
	uint64_t usage = read_number(group, hierarchy->usage, "", 0);

	for (size_t i = 0; i < ARRAY_SIZE(hierarchy->cache); i++) {
		uint64_t cached = read_number(group, "memory.stat", hierarchy->cache[i], 0);

		usage -= MIN(usage, cached);
	}
	return limit == UNLIMITED ? UNLIMITED : limit - MIN(limit, usage);
}

uint64_t machine_free_memory(const char *root)
{
	uint64_t least = read_number(root, "proc/meminfo", "MemAvailable:", UNLIMITED >> 10) << 10;

	for (const struct hierarchy *hierarchy = hierarchies; hierarchy < hierarchies + ARRAY_SIZE(hierarchies);
	     hierarchy++) {
		char group[PATH_MAX];
		const char *top = group + snprintf(group, sizeof group, "%s%s", root, hierarchy->mount);

		find_group(root, hierarchy->controller, group);
		for (char *end = strchr(group, '\0'); end && end >= top; end = strrchr(group, '/')) {
			*end = '\0';

			uint64_t room = free_in_group(hierarchy, group);
			least = MIN(least, room);
		}
	}
	return least;
}
