/* One wish to change what is served, and what it takes to prepare it. */
#pragma once

#include "daemon/catalog/change.h"
#include "daemon/net/connection.h"

struct order {
	TAILQ_ENTRY(order) link;
	enum order_kind {
		ORDER_START,
		ORDER_RELOAD,
		ORDER_LOAD,
		ORDER_UNLOAD,
		ORDER_TUNE,
	} kind;
	struct connection *connection; /* NULL unless a command gave it */
	uint64_t id;
	struct source_list_entry subject; /* of a command. Its model may be empty: for the only one, or to tune all */
	const struct error *abort;	  /* why it was cancelled while it ran */

	/* Set by order_prepare(). */
	struct change change;
	struct source_list sources; /* of the subject alone */
	struct config config;	    /* of a reload */
	char *summary;		    /* JSON */
	uint64_t serial;	    /* of what an unload removes */
	struct error error;
};

TAILQ_HEAD(orders, order);

struct order *order_new(enum order_kind kind, const struct devices *devices);
void order_free(struct order *order);

int order_from_command(const Moe__Command *command, const struct devices *devices, struct order **ret,
		       struct error *err);

/* Beside the loop, which must change neither the config nor the catalog's lists meanwhile. Sets order->error. */
void order_prepare(struct order *order, const struct config *config, const struct catalog *catalog);
