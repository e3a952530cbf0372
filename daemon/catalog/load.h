/* Reads checkpoints into back ends, in two steps: nothing large is allocated until all of them are known to be sound
 * and to fit. It may run beside the event loop. */
#pragma once

#include <stdatomic.h>

#include "checkpoint/checkpoint.h"
#include "daemon/catalog/catalog.h"

struct load {
	const struct devices *devices; /* NULL if the files are only to be checked */
	struct load_options options;
	const struct config *config;	      /* for the options that only a restart changes */
	bool may_profile;		      /* never unasked beside clients, whose batches it would slow */
	void (*report)(const char *progress); /* at least once a layer; or NULL */
	atomic_bool cancelled;

	struct weight_set loaded; /* what has been added, with its weights after load_fill() */
	TAILQ_HEAD(, opened) opened;
	struct json_object *placement; /* NULL without one */
};

/* Set the fields before `cancelled` next. */
void load_init(struct load *load, const struct devices *devices);

/* Also the place where a load can be stopped. */
__attribute__((format(printf, 3, 4))) int load_report(struct load *load, struct error *err, const char *format, ...);

static inline enum layer_mode layer_mode_of(const struct load_options *options)
{
	return options->activations == ACTIVATIONS_EXACT ? LAYER_EXACT : LAYER_QUANTIZED_ACTIVATIONS;
}

/* These read and check the headers. `old` is the model that this one is to replace, or NULL. */
int load_add_model(struct load *load, const struct source *source, const struct model *old, struct error *err);
int load_add_adapter(struct load *load, struct model *model, const struct source *source, struct error *err);

int load_fill(struct load *load, struct error *err);

/* Closes the files, and leaves the set. */
void load_close(struct load *load);
