#include "daemon/server.h"

#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/log.h"
#include "daemon/loop/service.h"
#include "daemon/process.h"

#define ABORT_TIMEOUT_MS 15000

/* ---- Stopping ---- */

static void advance_stop(uv_timer_t *stage_limit);

/* The loop ends by itself once the last connection has closed and its last buffer is released. */
static void enter_stage(struct server *server, enum server_stage stage)
{
	uint64_t limit_ms = stage == STAGE_DRAINING ? server->config->drain_timeout_ms : ABORT_TIMEOUT_MS;

	server->stage = stage;
	server->stats.is_ready = false;
	service_stopping(stage == STAGE_DRAINING ? "Finishing the requests in flight" : "Stopping",
			 limit_ms + 2 * ABORT_TIMEOUT_MS);
	admin_queue_cancel(&server->admin_queue, NULL, 0, &server->stop);
	net_stop(&server->net, &server->stop, stage == STAGE_ABORTING);
	uv_timer_start(&server->stage_limit, advance_stop, limit_ms, 0);
	uv_unref((uv_handle_t *)&server->stage_limit);
}

static void advance_stop(uv_timer_t *stage_limit)
{
	struct server *server = container_of(stage_limit, struct server, stage_limit);

	if (server->stage < STAGE_DRAINING) {
		server->stop = (struct error){ -ESHUTDOWN, "the daemon is shutting down" };
		enter_stage(server, STAGE_DRAINING);
	} else if (server->stage == STAGE_DRAINING) {
		log_info("failing the %" PRIu64 " requests that are left", server->stats.meter.in_flight);
		enter_stage(server, STAGE_ABORTING);
	} else {
		if (server->failure.code)
			log_error("%s", server->failure.message);
		log_error("exiting while a batch, a load or a call to the driver is still running");
		log_flush();
		_exit(EXIT_FAILURE); /* exit() would wait for that thread */
	}
}

static void on_signal(uv_signal_t *handle, int signal)
{
	struct server *server = handle->loop->data;

	if (signal != SIGHUP) {
		log_info("stopping: %s", strsignal(signal));
		/* If a failure has already begun the stop, the first signal asks for nothing new, so only a further one
		 * hurries it. */
		if (server->was_signalled || !server->failure.code)
			advance_stop(&server->stage_limit);
		server->was_signalled = true;
	} else if (server->stage < STAGE_DRAINING) {
		if (admin_queue_add(&server->admin_queue, &(struct admin_request){ ADMIN_RELOAD }, NULL) < 0)
			log_error("cannot reload: out of memory");
	}
}

static void fail(struct server *server, const struct error *failure)
{
	server->stop = server->failure = *failure;
	if (failure->code == -ENOTRECOVERABLE)
		error_prefix(&server->failure, "the device is lost");
	enter_stage(server, STAGE_ABORTING);
}

static void on_device_lost(struct watchdog *watchdog, const struct error *failure)
{
	struct server *server = container_of(watchdog, struct server, watchdog);

	if (!server->failure.code)
		fail(server, failure);
}

static void on_alarm(uv_poll_t *poll, int status, int events)
{
	struct server *server = poll->loop->data;
	struct error failure = { 0 };

	uv_poll_stop(poll);
	link_check(server->devices->link, &failure);
	watchdog_check_error(&server->watchdog, &failure);
}

/* A rank that is lost must stop the daemon even while no batch runs. */
static int watch_ranks(struct server *server)
{
	int r = uv_poll_init(&server->loop, &server->rank_alarm, link_alarm(server->devices->link));
	if (r < 0)
		return r;
	uv_unref((uv_handle_t *)&server->rank_alarm);
	return uv_poll_start(&server->rank_alarm, UV_READABLE, on_alarm);
}

/* ---- Following the catalog ---- */

static void update_quotas(struct admin_queue *queue)
{
	struct server *server = container_of(queue, struct server, admin_queue);

	quota_limits_follow_weights(server->net.quotas, queue->config, queue->devices);
}

static void revoke_weights(struct catalog *catalog, const struct catalog_entry *entry)
{
	lender_revoke(&container_of(catalog, struct server, admin_queue.catalog)->lender, entry);
}

static void announce(const struct server *server, const struct error *reload_failure)
{
	struct name_list names = { "" };
	const struct model *model;

	TAILQ_FOREACH (model, &server->admin_queue.catalog.models, link)
		name_list_add(&names, model->entry.source.name);
	if (server->stage == STAGE_SERVING)
		service_ready(names.text, devices_home(server->devices)->name, reload_failure);
}

static void start_serving(struct server *server)
{
	server->stage = STAGE_SERVING;
	server->stats.is_ready = true;
	meter_init(&server->stats.meter, server->config->recent_ms * NS_PER_MS, now_ns());
	acceptor_start(&server->net.acceptor);
	if (TAILQ_EMPTY(&server->admin_queue.catalog.models))
		log_warning("%s names no model; add a line `model = DIR` and reload", server->config->file);
	log_info("ready on %s", server->listeners->clients.address.sun_path);
	announce(server, NULL);
	watchdog_start(&server->watchdog, &server->loop);
}

static void adopt_config(struct server *server, struct config *wanted)
{
	const char *option;

	for (size_t at = 0; (option = config_next_fixed_change(server->config, wanted, &at));)
		log_warning("the option %s changes only with a restart", option);
	log_info("reloaded");
	config_adopt(server->config, wanted);
	log_set_level(server->config->log_level);
}

static void on_job_ended(struct admin_queue *queue, struct admin_job *job, const struct error *failure)
{
	struct server *server = container_of(queue, struct server, admin_queue);
	const enum admin_kind kind = job->request.kind;

	if (kind == ADMIN_RELOAD && !failure)
		adopt_config(server, &job->config);
	update_quotas(queue);
	if (kind == ADMIN_UPLOAD) {
		watchdog_check_error(&server->watchdog, &job->error);
	} else if (kind != ADMIN_START) {
		++*(failure ? &server->stats.changes_failed : &server->stats.changes_made);
		if (failure)
			log_error("%s; nothing has changed", failure->message);
		watchdog_check_error(&server->watchdog, &job->error);
		announce(server, kind == ADMIN_RELOAD ? failure : NULL);
	} else if (server->stage == STAGE_STARTING) {
		if (failure)
			fail(server, failure);
		else
			start_serving(server);
	}
}

/* ---- Setting up ---- */

static bool has_work(void *context)
{
	const struct server *server = context;

	return mailbox_poller_has_request(&server->net.mailbox_poller) ||
	       poll(&(struct pollfd){ uv_backend_fd(&server->loop), POLLIN }, 1, 0) != 0;
}

static void before_sleep(uv_prepare_t *prepare)
{
	struct server *server = prepare->loop->data;

	if (uv_backend_timeout(&server->loop) != 0) {
		mailbox_poller_pause(&server->net.mailbox_poller);
		spin_until(server->stats.busy_devices ? &server->engine_spin : &server->client_spin, has_work, server);
	}
	mailbox_poller_run(&server->net.mailbox_poller);
}

static int set_up_loop(struct server *server, struct error *err)
{
	static const int signals[ARRAY_SIZE(server->signals)] = { SIGTERM, SIGINT, SIGHUP };

	uv_prepare_init(&server->loop, &server->before_sleep);
	uv_prepare_start(&server->before_sleep, before_sleep);
	uv_unref((uv_handle_t *)&server->before_sleep);

	int r = uv_timer_init(&server->loop, &server->stage_limit);
	for (size_t i = 0; r == 0 && i < ARRAY_SIZE(signals); i++) {
		r = uv_signal_init(&server->loop, &server->signals[i]);
		if (r == 0)
			r = uv_signal_start(&server->signals[i], on_signal, signals[i]);
		uv_unref((uv_handle_t *)&server->signals[i]);
	}
	if (r == 0 && server->devices->link)
		r = watch_ranks(server);
	return r < 0 ? error_set(err, r, "cannot set up the event loop: %s", uv_strerror(r)) : 0;
}

static int open_parts(struct server *server, struct error *err)
{
	const struct listeners *listeners = server->listeners;

	admin_queue_init(&server->admin_queue, &server->loop);
	server->admin_queue.catalog.on_removed = revoke_weights;
	lender_init(&server->lender, &server->stats, &server->net.timeouts);
	resource_pool_init(&server->resources, &server->loop, devices_home(server->devices), &server->stats,
			   &server->watchdog);

	int r = net_open(&server->net, &server->loop, listeners, err);
	if (r == 0 && listeners->metrics >= 0)
		r = exporter_start(&server->exporter, &server->loop, listeners->metrics, &server->stats,
				   &server->lender, err);
	return r < 0 ? r : executor_open(&server->executor, &server->loop, server->devices, err);
}

static void close_handle(uv_handle_t *handle, void *unused)
{
	if (!uv_is_closing(handle))
		uv_close(handle, NULL);
}

void server_close(struct server *server)
{
	executor_close(&server->executor);
	admin_queue_destroy(&server->admin_queue);
	exporter_stop(&server->exporter);
	net_close(&server->net);
	uv_walk(&server->loop, close_handle, NULL);
	uv_run(&server->loop, UV_RUN_DEFAULT);
	uv_loop_close(&server->loop);
}

int server_open(struct server *server, struct config *config, struct devices *devices,
		const struct listeners *listeners, struct error *err)
{
	struct device *home = devices_home(devices);
	struct catalog *catalog = &server->admin_queue.catalog;

	*server = (struct server){
		.config = config,
		.listeners = listeners,
		.devices = devices,
		.watchdog = { on_device_lost },
		.stats = { config, catalog, devices, server->gpu_uuid.text, time(NULL) },
		.admin_queue = { config, devices, &server->executor, update_quotas, on_job_ended },
		.executor = { config, catalog, &server->stats, &server->watchdog },
		.net = { config, &server->stats, &server->executor, &server->resources, &server->admin_queue,
			 &server->watchdog, &server->lender },
	};

	int r = uv_loop_init(&server->loop);
	if (r < 0)
		return error_set(err, r, "cannot make the event loop: %s", uv_strerror(r));
	server->loop.data = server;
	meter_init(&server->stats.meter, config->recent_ms * NS_PER_MS, now_ns());
	if (home->is_gpu)
		server->gpu_uuid = uuid_format(home->uuid);

	r = open_parts(server, err);
	if (r == 0)
		r = set_up_loop(server, err);
	if (r == 0)
		r = process_check_thread_pool(err);
	if (r == 0)
		r = admin_queue_add(&server->admin_queue, &(struct admin_request){ ADMIN_START }, err);
	if (r < 0)
		server_close(server);
	return r;
}

int server_run(struct server *server, struct error *err)
{
	uv_run(&server->loop, UV_RUN_DEFAULT);
	for (size_t i = 0; i < ARRAY_SIZE(server->signals); i++)
		uv_signal_stop(&server->signals[i]);
	*err = server->failure;
	process_exit_on_signal(err->code ? EXIT_FAILURE : EXIT_SUCCESS);
	return err->code;
}
