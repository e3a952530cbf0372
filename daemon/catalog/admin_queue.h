/* Carries out the orders that change what is served: the start, reloads, and an operator's loads, unloads and tunings.
 * They take turns on libuv's thread pool, with the freeing of weights that have gone out of use. */
#pragma once

#include <uv.h>

#include "daemon/catalog/admin_job.h"

struct steward {
	struct server *server;
	struct orders queue;
	struct orders unloads; /* that are answered once their weights are freed */
	uv_idle_t turn;

	uv_work_t work;
	bool busy;
	struct order *running; /* NULL while `unused` is being freed */
	struct weight_set unused;
	struct occupancy wasted[MAX_DEVICES];
};

void steward_init(struct steward *steward, struct server *server);

/* Frees all weights, once the loop has ended. */
void steward_destroy(struct steward *steward);

/* Loads what the config names, and then calls server_started(). */
int steward_start(struct steward *steward, struct error *err);

/* For SIGHUP. */
void steward_reload(struct steward *steward);

/* For a Load, Unload, Reload or Tune. */
int steward_command(struct connection *connection, const Moe__Command *command, struct error *err);

/* Ends a connection's order with that id, or with 0 all of its orders; or with NULL everyone's. The reason must last.
 */
void steward_cancel(struct steward *steward, const struct connection *connection, uint64_t id,
		    const struct error *reason);
