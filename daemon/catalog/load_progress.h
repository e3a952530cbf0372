/* Connects a load or a tuning, which runs on a pool thread, with whoever watches it and may cancel it. */
#pragma once

#include <stdatomic.h>

#include "common/error.h"

struct load_progress {
	void (*report)(const char *text); /* is called at least once for each layer, unless it is NULL */
	atomic_bool cancelled;
};

/* Reports the step that is about to begin, or returns -ECANCELED if the load is to stop. */
__attribute__((format(printf, 3, 4))) int load_report(struct load_progress *progress, struct error *err,
						      const char *format, ...);
