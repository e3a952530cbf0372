/* The event loop. Everything under server/ runs on its thread, unless a comment says otherwise. */
#pragma once

#include <sys/queue.h>
#include <uv.h>

#include "common/spin.h"
#include "daemon/buffers/resource.h"
#include "daemon/catalog/admin_queue.h"
#include "daemon/catalog/catalog.h"
#include "daemon/config/config.h"
#include "daemon/engine/dispatcher.h"
#include "daemon/loop/service.h"
#include "daemon/net/acceptor.h"
#include "daemon/net/exporter.h"
#include "daemon/net/topic.h"
#include "daemon/telemetry/stats.h"
#include "proto/uuid.h"

struct server {
	struct config *config; /* a reload changes it */
	const struct listeners *listeners;
	struct catalog catalog;
	struct devices *devices;
	struct backend *backend;   /* that opens clients' buffers */
	struct uuid_text gpu_uuid; /* empty on the CPU */

	uv_loop_t loop;
	uv_prepare_t before_sleep;
	struct spin engine_spin, client_spin;
	struct timeouts timeouts;
	struct acceptor acceptor;
	uv_poll_t alarm;
	uv_signal_t sigterm, sigint, sighup;

	TAILQ_HEAD(, connection) connections;
	uint64_t last_connection_id;
	struct log_limit drop_log_limit;
	size_t unsent_memory;		/* of all clients' unread replies */
	TAILQ_HEAD(, connection) turns; /* those with something to do that waits for no I/O */
	uv_idle_t turn;
	struct allowance allowances[N_QUOTAS];

	struct document_queue client_documents, operator_documents;
	struct dispatcher dispatcher;
	struct reaper reaper;
	struct steward steward;
	struct watchdog watchdog;
	struct stats stats;
	struct exporter exporter;

	enum server_stage {
		STAGE_STARTING, /* the first models are loading, and clients wait to be accepted */
		STAGE_SERVING,
		STAGE_DRAINING, /* requests in flight finish, and new ones are refused */
		STAGE_ABORTING, /* only the running batch finishes */
	} stage;
	uv_timer_t stage_limit;
	struct error stop;    /* what clients are told while the daemon is stopping; its code is 0 until then */
	struct error failure; /* likewise, if that is not for a signal */
};

/* Keeps the three pointers. */
int server_open(struct server *server, struct config *config, struct devices *devices,
		const struct listeners *listeners, struct error *err);
void server_close(struct server *server);

/* Loads the models and serves them until SIGTERM or SIGINT. That they cannot be loaded is an error, and so is a device
 * that is lost. */
int server_run(struct server *server, struct error *err);

/* For the steward, when the first load has ended. `failure` may be NULL. */
void server_started(struct server *server, const struct error *failure);

/* Every failure of the back end passes through here: if it means that the device is lost, the daemon stops. */
void server_check_device(struct server *server, const struct error *failure);
