/* wait, stats, models and clients: the commands that only ask. */
#include <inttypes.h>
#include <stdio.h>

#include "client/moectl/session.h"
#include "client/moectl/tables.h"
#include "common/log.h"
#include "common/util.h"

static double timeout_seconds = 60;
static bool recent;

static int wait_run(const struct globals *globals, char **operands, struct error *err)
{
	struct moe_client *client;

	int r = connect_within(globals, timeout_seconds, &client, err);
	if (is_not_ready(r))
		error_prefix(err, "not ready after %g s", timeout_seconds);
	if (r == 0)
		r = check_model(globals, client, err);
	if (r == 0)
		moe_disconnect(client);
	return r;
}

/* A NULL layer stands for the headings. */
static void print_models(const json_object *root, void (*print_layer)(const json_object *layer))
{
	const json_object *model, *layer, *adapter;

	for (size_t m = 0; (model = item(root, "models", m)); m++) {
		printf("%s%s (%s)\n", m ? "\n" : "", text(model, "name"), text(model, "family"));
		print_layer(NULL);
		for (size_t i = 0; (layer = item(model, "layers", i)); i++)
			print_layer(layer);
		for (size_t i = 0; (adapter = item(model, "adapters", i)); i++)
			printf("adapter %s: rank %" PRIu64 ", %.1f MB, fingerprint %s, identity %s\n",
			       text(adapter, "name"), count(adapter, "rank"), real(adapter, "weight_bytes") / 1e6,
			       text(adapter, "fingerprint"), text(adapter, "identity"));
	}
}

static void print_shape(const json_object *layer)
{
	if (!layer) {
		puts("layer  hidden  width  experts  top_k  shared  format  device        MB  fingerprint       "
		     "identity");
		return;
	}
	printf("%5" PRIu64 " %7" PRIu64 " %6" PRIu64 " %8" PRIu64 " %6" PRIu64 " %7" PRIu64
	       "  %-7s %-7s %8.1f  %s  %s\n",
	       count(layer, "layer"), count(layer, "hidden"), count(layer, "width"), count(layer, "experts"),
	       count(layer, "top_k"), count(layer, "shared_width"), text(layer, "format"), text(layer, "device"),
	       real(layer, "weight_bytes") / 1e6, text(layer, "fingerprint"), text(layer, "identity"));
}

static void show_models(json_object *root)
{
	print_models(root, print_shape);
}

static void print_load(const json_object *layer)
{
	printf("%5s", layer ? text(layer, "layer") : "layer");
	print_routing(stdout, layer ? period(layer, recent) : NULL, FULL_WIDTH);
	putchar('\n');
}

static void print_ranks(const json_object *root)
{
	const size_t n = length(root, "ranks");
	const json_object *rank;
	double slots = 0;

	if (n == 0)
		return;
	for (size_t i = 0; i < n; i++)
		slots += real(item(root, "ranks", i), "slots");
	puts("rank  device          MB      tokens  load / mean   busy  MB moved  host");
	for (size_t i = 0; (rank = item(root, "ranks", i)); i++)
		printf("%4zu  %-8s %9.1f %11" PRIu64 " %12.2f %5.0f%% %9.1f  %s\n", i, text(rank, "device"),
		       real(rank, "weight_bytes") / 1e6, count(rank, "tokens"),
		       slots > 0 ? real(rank, "slots") * (double)n / slots : 1,
		       100 * real(rank, "busy_seconds") / real(root, "seconds"), real(rank, "transferred_bytes") / 1e6,
		       text(rank, "host"));
	putchar('\n');
}

static void show_stats(json_object *root)
{
	print_summary(stdout, root);
	putchar('\n');
	print_usage(stdout, root, FULL_WIDTH);
	putchar('\n');
	print_ranks(root);
	print_models(root, print_load);
}

static void show_clients(json_object *root)
{
	print_clients(stdout, root, recent, SIZE_MAX, FULL_WIDTH);
	if (!json_object_get_boolean(member(root, "complete")))
		log_info("the other clients show only on the admin socket");
}

static int show(const struct globals *globals, enum moe_topic topic, void (*print)(json_object *root),
		struct error *err)
{
	json_object *root = NULL;

	int r = query_document(globals, topic, &root, err);
	if (r == 0)
		document_print(root, print);
	return r;
}

static int stats_run(const struct globals *globals, char **operands, struct error *err)
{
	return show(globals, MOE_TOPIC_STATS, show_stats, err);
}

static int models_run(const struct globals *globals, char **operands, struct error *err)
{
	return show(globals, MOE_TOPIC_MODELS, show_models, err);
}

static int clients_run(const struct globals *globals, char **operands, struct error *err)
{
	return show(globals, MOE_TOPIC_CLIENTS, show_clients, err);
}

static const struct flag wait_flags[] = {
	{ "timeout", "SECONDS", "how long to wait (default 60)", .real = &timeout_seconds, .max = 1e6 },
	{ NULL },
};

static const struct flag meter_flags[] = {
	{ "recent", NULL, "list the recent figures, not those since the start", .on = &recent },
	{ "json", NULL, "print JSON, which has both", .on = &as_json },
	{ NULL },
};

const struct command wait_command = { "wait", NULL, "Exit with 0 once the daemon is ready", wait_flags, wait_run };
const struct command stats_command = { "stats", NULL, "Show utilization, latency and expert load", meter_flags,
				       stats_run };
const struct command models_command = { "models", NULL, "List the models and layers being served", json_flags,
					models_run };
const struct command clients_command = { "clients", NULL, "List the clients and what they use", meter_flags,
					 clients_run };
