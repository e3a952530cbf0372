/* Serves the metrics over HTTP, from the event loop. It does not keep the loop alive, and it has a budget of the loop's
 * time: beyond that, scrapers wait. */
#pragma once

#include <uv.h>

#include "common/budget.h"
#include "daemon/direct/lender.h"
#include "daemon/net/limits.h"

struct exporter {
	struct MHD_Daemon *http; /* The HTTP server; NULL unless the exporter has started. */
	uv_poll_t poll;
	uv_timer_t timer;
	struct budget budget;
	const struct stats *stats;
	struct lender *lender;
	char *text; /* the page that all scrapers get during one MHD_run(); NULL outside that */

	/* These are the open connections, with the oldest first. */
	size_t n_scrapers;
	struct scraper {
		struct MHD_Connection *connection;
		uint64_t opened_ns;
	} scrapers[MAX_SCRAPERS];
};

/* Listens on a copy of the descriptor. */
int exporter_start(struct exporter *exporter, uv_loop_t *loop, int fd, const struct stats *stats, struct lender *lender,
		   struct error *err);

/* A zeroed exporter may be stopped too. */
void exporter_stop(struct exporter *exporter);
