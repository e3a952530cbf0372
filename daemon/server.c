#include "daemon/server.h"

#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/log.h"
#include "common/util.h"
#include "daemon/loop/thread_pool.h"
#include "daemon/net/closer.h"
#include "daemon/net/connection.h"

#define ABORT_TIMEOUT_MS 15000

static void on_stage_limit(uv_timer_t *timer);

/* The loop ends by itself once the last connection has closed and its last buffer is released. */
static void enter_stage(struct server *server, enum server_stage stage)
{
	struct connection *connection;
	uint64_t limit_ms = stage == STAGE_DRAINING ? server->config->drain_timeout_ms : ABORT_TIMEOUT_MS;

	server->stage = stage;
	service_stopping(stage == STAGE_DRAINING ? "Finishing the requests in flight" : "Stopping",
			 limit_ms + 2 * ABORT_TIMEOUT_MS);
	acceptor_stop(&server->acceptor);
	steward_cancel(&server->steward, NULL, 0, &server->stop);
	uv_timer_start(&server->stage_limit, on_stage_limit, limit_ms, 0);
	uv_unref((uv_handle_t *)&server->stage_limit);
	TAILQ_FOREACH (connection, &server->connections, link)
		connection_stop(connection);
}

static void stop_harder(struct server *server)
{
	if (server->stage < STAGE_DRAINING) {
		server->stop = (struct error){ -ESHUTDOWN, "the daemon is shutting down" };
		enter_stage(server, STAGE_DRAINING);
	} else if (server->stage == STAGE_DRAINING) {
		log_info("failing the %" PRIu64 " requests that are left", server->stats.meter.in_flight);
		enter_stage(server, STAGE_ABORTING);
	} else {
		log_error("exiting while a batch, a load or a call to the driver is still running");
		log_flush();
		_exit(EXIT_FAILURE); /* exit() would wait for that thread */
	}
}

static void on_stage_limit(uv_timer_t *timer)
{
	stop_harder(timer->loop->data);
}

static void on_signal(uv_signal_t *handle, int signal)
{
	struct server *server = handle->loop->data;

	if (signal != SIGHUP) {
		log_info("stopping: %s", strsignal(signal));
		stop_harder(server);
	} else if (server->stage < STAGE_DRAINING) {
		steward_reload(&server->steward);
	}
}

static void fail(struct server *server, const struct error *failure)
{
	server->stop = server->failure = *failure;
	if (failure->code == -ENOTRECOVERABLE)
		error_prefix(&server->failure, "the device is lost");
	enter_stage(server, STAGE_ABORTING);
}

void server_check_device(struct server *server, const struct error *failure)
{
	if (failure->code == -ENOTRECOVERABLE && !server->failure.code)
		fail(server, failure);
}

static void on_alarm(uv_poll_t *poll, int status, int events)
{
	struct server *server = poll->loop->data;
	struct error failure = { 0 };

	uv_poll_stop(poll);
	link_check(server->devices->link, &failure);
	server_check_device(server, &failure);
}

/* So that a rank that is lost ends the job even while it is idle. */
static int watch_ranks(struct server *server)
{
	int r = uv_poll_init(&server->loop, &server->alarm, link_alarm(server->devices->link));
	if (r < 0)
		return r;
	uv_unref((uv_handle_t *)&server->alarm);
	return uv_poll_start(&server->alarm, UV_READABLE, on_alarm);
}

void server_started(struct server *server, const struct error *failure)
{
	if (server->stage != STAGE_STARTING)
		return;
	if (failure) {
		fail(server, failure);
		return;
	}
	server->stage = STAGE_SERVING;
	meter_init(&server->stats.meter, server->config->recent_ms * NS_PER_MS, now_ns());
	acceptor_start(&server->acceptor);
	if (TAILQ_EMPTY(&server->catalog.models))
		log_warning("%s names no model; add a line `model = DIR` and reload", server->config->file);
	log_info("ready on %s", server->listeners->clients.address.sun_path);
	service_announce(server, NULL);
	watchdog_start(&server->watchdog, &server->loop);
}

static int watch_signal(struct server *server, uv_signal_t *handle, int signal)
{
	int r = uv_signal_init(&server->loop, handle);
	if (r < 0)
		return r;
	uv_unref((uv_handle_t *)handle);
	return uv_signal_start(handle, on_signal, signal);
}

static bool has_events(void *loop)
{
	return poll(&(struct pollfd){ uv_backend_fd(loop), POLLIN }, 1, 0) != 0;
}

static void before_sleep(uv_prepare_t *prepare)
{
	struct server *server = prepare->loop->data;

	if (uv_backend_timeout(&server->loop) != 0)
		spin_until(server->dispatcher.busy ? &server->engine_spin : &server->client_spin, has_events,
			   &server->loop);
}

static int set_up(struct server *server, struct error *err)
{
	const struct listeners *listeners = server->listeners;

	int r = acceptor_init(&server->acceptor, &server->loop, listeners);
	if (r == 0)
		r = uv_timer_init(&server->loop, &server->stage_limit);
	if (r == 0)
		r = uv_idle_init(&server->loop, &server->turn);
	if (r == 0)
		r = uv_prepare_init(&server->loop, &server->before_sleep);
	if (r == 0)
		r = uv_prepare_start(&server->before_sleep, before_sleep);
	if (r == 0)
		r = watch_signal(server, &server->sigterm, SIGTERM);
	if (r == 0)
		r = watch_signal(server, &server->sigint, SIGINT);
	if (r == 0)
		r = watch_signal(server, &server->sighup, SIGHUP);
	if (r == 0 && server->devices->link)
		r = watch_ranks(server);
	if (r < 0)
		return error_set(err, r, "cannot set up the event loop: %s", uv_strerror(r));
	uv_unref((uv_handle_t *)&server->before_sleep);

	r = closer_start(err);
	if (r == 0)
		r = timeouts_init(&server->timeouts, &server->loop, err);
	if (r == 0 && listeners->metrics >= 0)
		r = exporter_start(&server->exporter, &server->loop, listeners->metrics, &server->stats, err);
	if (r == 0)
		r = dispatcher_init(&server->dispatcher, server, err);
	if (r == 0)
		r = thread_pool_check(err);
	return r < 0 ? r : steward_start(&server->steward, err);
}

static void close_handle(uv_handle_t *handle, void *unused)
{
	if (!uv_is_closing(handle))
		uv_close(handle, NULL);
}

void server_close(struct server *server)
{
	dispatcher_destroy(&server->dispatcher);
	steward_destroy(&server->steward);
	exporter_stop(&server->exporter);
	timeouts_close(&server->timeouts);
	acceptor_close(&server->acceptor);
	closer_stop();
	uv_walk(&server->loop, close_handle, NULL);
	uv_run(&server->loop, UV_RUN_DEFAULT);
	uv_loop_close(&server->loop);
}

int server_open(struct server *server, struct config *config, struct devices *devices,
		const struct listeners *listeners, struct error *err)
{
	struct backend *backend = devices->buffers;

	*server = (struct server){
		.config = config,
		.listeners = listeners,
		.devices = devices,
		.backend = backend,
		.stats = { &server->catalog, devices, server->gpu_uuid.text, config->load_balance_alpha },
	};

	int r = uv_loop_init(&server->loop);
	if (r < 0)
		return error_set(err, r, "cannot make the event loop: %s", uv_strerror(r));
	server->loop.data = server;
	TAILQ_INIT(&server->connections);
	TAILQ_INIT(&server->turns);
	document_queue_init(&server->client_documents, server);
	document_queue_init(&server->operator_documents, server);
	reaper_init(&server->reaper);
	steward_init(&server->steward, server);
	meter_init(&server->stats.meter, config->recent_ms * NS_PER_MS, now_ns());
	allowances_init(server->allowances, config);
	if (backend->ops->create_vmm)
		server->gpu_uuid = uuid_format(backend->uuid);

	r = set_up(server, err);
	if (r < 0)
		server_close(server);
	return r;
}

int server_run(struct server *server, struct error *err)
{
	uv_run(&server->loop, UV_RUN_DEFAULT);
	*err = server->failure;
	return err->code;
}
