#include "client/moectl/tables.h"

#include "common/util.h"

#define CELL_SIZE 48
#define NAME_WIDTH 16
#define CLIENT_USAGE_COLUMNS 6 /* the rest say little of one client */

struct column {
	const char *heading;
	int width;
	void (*format)(char *cell, const json_object *object, const struct column *column);
	const char *key;
	const char *quantile; /* which one as_duration() shows */
	double unit;	      /* as_number() divides by this, unless it is 0 */
};

/* ---- Cells ---- */

/* With three digits, or all of its whole ones. */
static void put_number(char *cell, double value, const char *unit)
{
	int decimals = value == 0 || value >= 99.95 ? 0 : value >= 9.995 ? 1 : value >= 0.9995 ? 2 : 3;

	if (isnan(value))
		snprintf(cell, CELL_SIZE, "-");
	else
		snprintf(cell, CELL_SIZE, value < 1e7 ? "%.*f%s" : "%.*e%s", decimals, value, unit);
}

static void as_duration(char *cell, const json_object *object, const struct column *column)
{
	const double seconds = real(member(object, column->key), column->quantile);

	if (seconds < 1e-3)
		put_number(cell, seconds * 1e6, " us");
	else if (seconds < 1)
		put_number(cell, seconds * 1e3, " ms");
	else
		put_number(cell, seconds, " s");
}

static void as_text(char *cell, const json_object *object, const struct column *column)
{
	snprintf(cell, CELL_SIZE, "%s", text(object, column->key));
}

static void as_number(char *cell, const json_object *object, const struct column *column)
{
	put_number(cell, real(object, column->key) / (column->unit ? column->unit : 1), "");
}

static void as_percent(char *cell, const json_object *object, const struct column *column)
{
	snprintf(cell, CELL_SIZE, "%.0f%%", 100 * real(object, column->key));
}

static void as_share_of_requests(char *cell, const json_object *object, const struct column *column)
{
	snprintf(cell, CELL_SIZE, "%.0f%%",
		 100 * (double)count(object, column->key) / (double)MAX(count(object, "requests_completed"), 1));
}

static void as_expert(char *cell, const json_object *object, const struct column *column)
{
	uint64_t expert = count(object, column->key);

	snprintf(cell, CELL_SIZE, "%" PRIu64 " (%" PRIu64 ")", expert,
		 json_object_get_uint64(item(object, "expert_counts", expert)));
}

/* ---- Rows ---- */

/* The most useful come first, since a narrow terminal loses the last. */
static const struct column usage_columns[] = {
	{ "busy", 4, as_percent, "busy_share" },
	{ "tokens/s", 8, as_number, "tokens_per_second" },
	{ "p50", 7, as_duration, "request_duration_seconds", .quantile = "p50" },
	{ "p99", 7, as_duration, "request_duration_seconds", .quantile = "p99" },
	{ "clients/batch", 13, as_number, "clients_per_batch" },
	{ "direct", 6, as_share_of_requests, "requests_direct" },
	{ "GB/s", 5, as_number, "read_bytes_per_busy_second", .unit = 1e9 },
	{ "GFLOP/s", 7, as_number, "flop_per_busy_second", .unit = 1e9 },
	{ "tokens/batch", 12, as_number, "tokens_per_batch" },
	{ "queue p50", 9, as_duration, "queue_duration_seconds", .quantile = "p50" },
	{ NULL },
};

static const struct column client_columns[] = {
	{ "pid", 7, as_text, "pid" },
	{ "uid", 5, as_text, "uid" },
	{ "in flight", 9, as_text, "requests_in_flight" },
	{ "buffer MB", 9, as_number, "buffer_bytes", .unit = 1e6 },
	{ NULL },
};

static const struct column routing_columns[] = {
	{ "imbalance", 9, as_number, "imbalance" },
	{ "chance", 6, as_number, "chance_imbalance" },
	{ "level", 8, as_text, "imbalance_level" },
	{ "balance loss", 12, as_number, "load_balance_loss" },
	{ "z-loss", 6, as_number, "z_loss" },
	{ "tokens", 10, as_text, "tokens" },
	{ "busiest expert", 15, as_expert, "most_loaded" },
	{ "idlest expert", 15, as_expert, "least_loaded" },
	{ NULL },
};

static int width_of(const struct column *columns, size_t n)
{
	int width = 0;

	while (n--)
		width += 2 + columns[n].width;
	return width;
}

/* Prints the headings for a NULL object, and nothing to a NULL file. Returns the width that it took. */
static int print_cells(FILE *out, const struct column *columns, const json_object *object, int width)
{
	int used = 0;

	for (const struct column *column = columns; column->heading && used + 2 + column->width <= width; column++) {
		char cell[CELL_SIZE];

		if (object)
			column->format(cell, object, column);
		if (out)
			fprintf(out, "  %*s", column->width, object ? cell : column->heading);
		used += 2 + column->width;
	}
	return used;
}

int print_routing(FILE *out, const json_object *report, int width)
{
	return print_cells(out, routing_columns, report, width);
}

/* ---- Tables ---- */

void print_summary(FILE *out, const json_object *stats)
{
	uint64_t up = (uint64_t)real(stats, "seconds");
	const char *separator = "";
	const json_object *use;

	fprintf(out, "daemon    %s on %s, up %" PRIu64 ":%02u:%02u, %" PRIu64 " connected\n", text(stats, "version"),
		text(stats, "device"), up / 3600, (unsigned)(up / 60 % 60), (unsigned)(up % 60),
		count(stats, "clients"));
	fprintf(out, "requests  %" PRIu64 " waiting, %" PRIu64 " running, %" PRIu64 " completed, %" PRIu64 " failed\n",
		count(stats, "requests_waiting"), count(stats, "requests_running"), count(stats, "requests_completed"),
		count(stats, "requests_failed"));
	fputs("memory    ", out);
	for (size_t i = 0; (use = item(stats, "memory", i)); i++) {
		const char *device = text(use, "device");
		const bool at_home = strcmp(device, text(stats, "device")) == 0;

		if (count(use, "bytes") == 0)
			continue;
		fprintf(out, "%s%.1f MB %s%s%s", separator, real(use, "bytes") / 1e6, text(use, "kind"),
			at_home ? "" : " on ", at_home ? "" : device);
		separator = ", ";
	}
	fputc('\n', out);
}

void print_usage(FILE *out, const json_object *stats, int width)
{
	const char *const labels[] = { "", "recent", "since start" };
	const json_object *const rows[] = { NULL, period(stats, true), stats };

	for (size_t i = 0; i < ARRAY_SIZE(rows); i++) {
		print_cells(out, usage_columns, rows[i], width - fprintf(out, "%-11s", labels[i]));
		fputc('\n', out);
	}
}

/* The headings, for a NULL client. */
static void print_client(FILE *out, const json_object *client, bool recent, int width)
{
	int left = width - fprintf(out, "%5s %-*.*s", client ? text(client, "id") : "id", NAME_WIDTH, NAME_WIDTH,
				   client ? text(client, "name") : "name");

	left -= print_cells(out, usage_columns, client ? period(client, recent) : NULL,
			    MIN(left, width_of(usage_columns, CLIENT_USAGE_COLUMNS)));
	print_cells(out, client_columns, client, left);
	fputc('\n', out);
}

static int compare_busy(const void *left, const void *right)
{
	const json_object *a = *(json_object *const *)left, *b = *(json_object *const *)right;
	double lead =
		round(100 * real(period(a, true), "busy_share")) - round(100 * real(period(b, true), "busy_share"));

	return lead != 0 ? (lead < 0) - (lead > 0)
			 : (count(a, "id") > count(b, "id")) - (count(a, "id") < count(b, "id"));
}

void print_clients(FILE *out, json_object *clients, bool recent, size_t most, int width)
{
	if (length(clients, "clients"))
		json_object_array_sort(member(clients, "clients"), compare_busy);
	print_client(out, NULL, recent, width);
	for (size_t i = 0; i < MIN(length(clients, "clients"), most); i++)
		print_client(out, item(clients, "clients", i), recent, width);
}
