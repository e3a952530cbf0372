/* Reads checkpoints into back ends, in two steps: nothing large is allocated until all of them are known to be sound
 * and to fit. A load may run on a pool thread. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "daemon/catalog/catalog.h"
#include "daemon/catalog/load_progress.h"
#include "daemon/catalog/upload.h"

struct load {
	const struct devices *devices; /* NULL if the files are only to be checked */
	struct load_options options;
	const struct config *config; /* supplies the options that only a restart changes */
	bool may_profile;	     /* it may try tactics, which would slow the batches of any clients */
	struct load_progress progress;

	struct weight_set loaded; /* holds what has been added; load_fill() reads its weights */
	TAILQ_HEAD(opened_list, opened) opened;
	struct json_object *placement; /* the contents of the --placement file, or NULL */
};

/* The load starts with the options that the config has now. The caller may then set `may_profile` and `progress`. */
void load_init(struct load *load, const struct devices *devices, const struct config *config);

/* These read and check the headers. `old` is the model that this one is to replace, or NULL. */
int load_add_model(struct load *load, const struct source *source, const struct model *old, struct error *err);
int load_add_adapter(struct load *load, struct model *model, const struct source *source, struct error *err);
int load_add_upload(struct load *load, struct model *model, struct upload *upload, struct error *err);

int load_fill(struct load *load, struct error *err);

/* Closes the files. What has been loaded stays in `loaded`. */
void load_close(struct load *load);
