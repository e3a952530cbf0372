/* Reads checkpoints into a back end, in two steps: nothing large is allocated until all of them are known to be sound
 * and to fit. It may run beside the event loop. */
#pragma once

#include <stdatomic.h>

#include "daemon/catalog/catalog.h"

struct load {
	struct backend *backend; /* NULL if the files are only to be checked */
	struct load_options options;
	uint64_t recent_ns;
	void (*report)(const char *progress); /* at least once a layer; or NULL */
	atomic_bool cancelled;

	struct stock stock; /* what has been added, with its weights after load_fill() */
	TAILQ_HEAD(, opened) opened;
	struct backend_need need;
};

/* Set the fields before `cancelled` next. */
void load_init(struct load *load, struct backend *backend);

/* These read and check the headers. */
int load_add_model(struct load *load, const struct source *source, struct error *err);
int load_add_adapter(struct load *load, struct model *model, const struct source *source, struct error *err);

int load_fill(struct load *load, struct error *err);

/* Closes the files, and leaves the stock. */
void load_close(struct load *load);
