/* Wires the parts of the daemon together around one event loop, and takes them through the start and the stop. No part
 * knows this struct: each is given the pointers and callbacks that it needs. The parts run on the loop's thread, unless
 * a comment says otherwise. */
#pragma once

#include "common/spin.h"
#include "daemon/net/exporter.h"
#include "daemon/net/net.h"
#include "proto/uuid.h"

struct server {
	struct config *config; /* The options in force, which a reload changes. */
	struct devices *devices;
	const struct listeners *listeners;
	struct uuid_text gpu_uuid; /* UUID of the home device; empty if that is the CPU. */

	uv_loop_t loop;
	uv_prepare_t before_sleep;
	struct spin engine_spin, client_spin;
	uv_poll_t rank_alarm;
	uv_signal_t signals[3];

	struct watchdog watchdog;
	struct stats stats;
	struct admin_queue admin_queue;
	struct resource_pool resources;
	struct executor executor;
	struct lender lender;
	struct net net;
	struct exporter exporter;

	enum server_stage {
		STAGE_STARTING, /* the first models are loading, and clients wait to be accepted */
		STAGE_SERVING,
		STAGE_DRAINING, /* requests in flight finish, and new ones are refused */
		STAGE_ABORTING, /* only the running batches finish */
	} stage;
	uv_timer_t stage_limit;
	bool was_signalled;   /* Whether SIGTERM or SIGINT has come. */
	struct error stop;    /* what clients are told while the daemon is stopping */
	struct error failure; /* why the daemon is stopping; its code is 0 unless that is an error */
};

/* The server keeps the three pointers. */
int server_open(struct server *server, struct config *config, struct devices *devices,
		const struct listeners *listeners, struct error *err);
void server_close(struct server *server);

/* Loads the models and serves them until SIGTERM or SIGINT. It fails if they cannot be loaded or a device is lost.
 * Afterwards those signals end the process at once, since freeing the weights can hang in a driver. */
int server_run(struct server *server, struct error *err);
