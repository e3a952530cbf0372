/* The one table of options, which serves the flags, the file and --help. */
#pragma once

#include "daemon/config/config.h"

#define N_SETTINGS 36

struct assignment;

struct setting {
	const char *name;
	const char *value; /* what --help calls it; NULL for a switch */
	const char *initial;
	const char *help;
	enum {
		SETTING_FIXED,	  /* only a restart changes it */
		SETTING_LIVE,	  /* a reload changes it */
		SETTING_LIST,	  /* a reload changes it, and each use adds a model or an adapter */
		SETTING_FLAG_ONLY /* the file cannot set it */
	} kind;
	int (*parse)(const struct assignment *assignment, const char *text, struct error *err);
	size_t offset, size; /* of its field in struct config */
	uint32_t min, max;
	const char *const *words; /* the values that it may have, ending with NULL */
};

extern const struct setting settings[N_SETTINGS];

/* Relative paths are within `base`, or stay as they are if that is NULL. */
int setting_apply(const struct setting *setting, const char *text, const char *base, struct config *config,
		  struct error *err);
