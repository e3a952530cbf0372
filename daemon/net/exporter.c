#include "daemon/net/exporter.h"

#include <fcntl.h>
#include <microhttpd.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "daemon/telemetry/metrics.h"

static enum MHD_Result respond(struct MHD_Connection *connection, unsigned status, const char *text)
{
	struct MHD_Response *response =
		MHD_create_response_from_buffer(strlen(text), (char *)text, MHD_RESPMEM_MUST_COPY);

	if (!response)
		return MHD_NO;
	MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, METRICS_CONTENT_TYPE);
	MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, "GET, HEAD");

	enum MHD_Result result = MHD_queue_response(connection, status, response);
	MHD_destroy_response(response);
	return result;
}

static enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *path,
				  const char *method, const char *version, const char *body, size_t *body_size,
				  void **state)
{
	struct exporter *exporter = context;

	if (strcmp(path, "/metrics") != 0)
		return respond(connection, MHD_HTTP_NOT_FOUND, "moed serves only /metrics\n");
	if (strcmp(method, MHD_HTTP_METHOD_GET) != 0 && strcmp(method, MHD_HTTP_METHOD_HEAD) != 0)
		return respond(connection, MHD_HTTP_METHOD_NOT_ALLOWED, "use GET\n");

	if (!exporter->text) {
		lender_read_logs(exporter->lender);
		exporter->text = metrics_text(exporter->stats, now_ns());
	}
	return exporter->text ? respond(connection, MHD_HTTP_OK, exporter->text) : MHD_NO;
}

static void on_connection(void *context, struct MHD_Connection *connection, void **state,
			  enum MHD_ConnectionNotificationCode code)
{
	struct exporter *exporter = context;
	size_t kept = 0;

	for (size_t i = 0; i < exporter->n_scrapers; i++)
		if (exporter->scrapers[i].connection != connection)
			exporter->scrapers[kept++] = exporter->scrapers[i];
	if (code == MHD_CONNECTION_NOTIFY_STARTED && kept < MAX_SCRAPERS)
		exporter->scrapers[kept++] = (struct scraper){ connection, now_ns() };
	exporter->n_scrapers = kept;
}

/* The library's own timeout starts again with every byte, so scrapers that trickle could keep the port for ever. */
static void shut_out_slow_scrapers(const struct exporter *exporter, uint64_t now)
{
	for (const struct scraper *scraper = exporter->scrapers; scraper < exporter->scrapers + exporter->n_scrapers;
	     scraper++)
		if (now >= scraper->opened_ns + SCRAPE_GRACE_MS * NS_PER_MS)
			shutdown(MHD_get_connection_info(scraper->connection, MHD_CONNECTION_INFO_CONNECTION_FD)
					 ->connect_fd,
				 SHUT_RDWR);
}

/* Returns the milliseconds until the library must run again if no socket stirs, or NEVER. */
static uint64_t run_library(struct exporter *exporter)
{
	const size_t before = exporter->n_scrapers;
	MHD_UNSIGNED_LONG_LONG timeout_ms = NEVER;

	MHD_run(exporter->http);
	free(exporter->text);
	exporter->text = NULL;

	/* At its limit the library stops listening, and it starts again only in the run after one that closed a
	 * connection. */
	if (exporter->n_scrapers < before)
		return 1;
	MHD_get_timeout(exporter->http, &timeout_ms);
	if (exporter->n_scrapers < MAX_SCRAPERS)
		return timeout_ms;
	shut_out_slow_scrapers(exporter, now_ns());
	return MIN(timeout_ms, SCRAPE_GRACE_MS / 4);
}

static void on_timeout(uv_timer_t *timer);
static void on_readable(uv_poll_t *poll, int status, int events);

static void run(struct exporter *exporter)
{
	const uint64_t start = thread_ns();
	uint64_t timeout_ms = run_library(exporter), now = now_ns();

	budget_spend(&exporter->budget, thread_ns() - start, now);

	const uint64_t ready_ns = budget_ready_ns(&exporter->budget);
	if (ready_ns > now) {
		uv_poll_stop(&exporter->poll);
		timeout_ms = DIV_ROUND_UP(ready_ns - now, NS_PER_MS);
	} else {
		uv_poll_start(&exporter->poll, UV_READABLE, on_readable);
	}
	if (timeout_ms == NEVER)
		uv_timer_stop(&exporter->timer);
	else
		uv_timer_start(&exporter->timer, on_timeout, MAX(timeout_ms, 1), 0);
}

static void on_timeout(uv_timer_t *timer)
{
	run(container_of(timer, struct exporter, timer));
}

static void on_readable(uv_poll_t *poll, int status, int events)
{
	run(container_of(poll, struct exporter, poll));
}

int exporter_start(struct exporter *exporter, uv_loop_t *loop, int fd, const struct stats *stats, struct lender *lender,
		   struct error *err)
{
	int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	if (copy < 0)
		return error_errno(err, "cannot serve the metrics");

	struct MHD_Daemon *http =
		MHD_start_daemon(MHD_USE_EPOLL, 0, NULL, NULL, on_request, exporter, MHD_OPTION_NOTIFY_CONNECTION,
				 on_connection, exporter, MHD_OPTION_LISTEN_SOCKET, copy, MHD_OPTION_CONNECTION_LIMIT,
				 MAX_SCRAPERS, MHD_OPTION_CONNECTION_TIMEOUT, SCRAPE_TIMEOUT_S, MHD_OPTION_END);
	if (!http)
		return error_errno(err, "cannot serve the metrics");

	int r = uv_poll_init(loop, &exporter->poll, MHD_get_daemon_info(http, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd);
	if (r < 0) {
		MHD_stop_daemon(http);
		return error_set(err, r, "cannot serve the metrics: %s", uv_strerror(r));
	}
	exporter->http = http;
	exporter->stats = stats;
	exporter->lender = lender;
	exporter->budget = (struct budget){ DOCUMENT_SHARE, DOCUMENT_BURST_NS };
	uv_timer_init(loop, &exporter->timer);
	uv_unref((uv_handle_t *)&exporter->poll);
	uv_unref((uv_handle_t *)&exporter->timer);
	run(exporter);
	return 0;
}

void exporter_stop(struct exporter *exporter)
{
	if (!exporter->http)
		return;
	uv_close((uv_handle_t *)&exporter->poll, NULL);
	uv_close((uv_handle_t *)&exporter->timer, NULL);
	MHD_stop_daemon(exporter->http);
}
