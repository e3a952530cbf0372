/* placement: from the load on each expert to a file for moed --placement. */
#include <stdlib.h>

#include "client/moectl/session.h"
#include "common/json_file.h"
#include "common/log.h"
#include "common/util.h"
#include "kernels/layer.h"
#include "proto/placement.h"

static const char *stats_path;
static long groups;
static double spare_percent = 25;
static bool recent;

struct expert {
	double load;
	uint32_t id, group;
};

struct group {
	double load;
	uint32_t experts;
};

static int by_falling_load(const void *a, const void *b)
{
	const struct expert *x = a, *y = b;

	return x->load != y->load ? (x->load < y->load) - (x->load > y->load) : (int)x->id - (int)y->id;
}

/* The busiest expert that is left goes to the idlest group that has room. */
static void deal(struct expert *experts, size_t n, struct group *all)
{
	const double room = ceil((double)n * (100 + spare_percent) / 100 / (double)groups);

	qsort(experts, n, sizeof *experts, by_falling_load);
	for (struct expert *expert = experts; expert < experts + n; expert++) {
		struct group *idlest = all;

		for (struct group *group = all + 1; group < all + groups; group++)
			if (group->experts < room && (idlest->experts >= room || group->load < idlest->load))
				idlest = group;
		idlest->load += expert->load;
		idlest->experts++;
		expert->group = idlest - all;
	}
}

/* Gives the busiest group's load over the mean. A small load on every expert spreads those that were never chosen. */
static double place_layer(json_object *out, const json_object *counts, size_t n)
{
	static struct expert experts[LAYER_MAX_EXPERTS];
	static uint64_t owners[LAYER_MAX_EXPERTS];
	struct group all[PLACEMENT_MAX_GROUPS] = { 0 };
	double total = 0, busiest = 0;

	for (uint32_t e = 0; e < n; e++) {
		experts[e] =
			(struct expert){ (double)json_object_get_uint64(item(counts, "expert_counts", e)) + 0x1p-10,
					 e };
		total += experts[e].load;
	}
	deal(experts, n, all);
	for (size_t i = 0; i < n; i++) {
		owners[experts[i].id] = experts[i].group;
		busiest = MAX(busiest, all[experts[i].group].load);
	}
	json_add_counts(out, "expert_groups", owners, n);
	return busiest * (double)groups / total;
}

static int place_model(json_object *list, const json_object *model, struct error *err)
{
	const json_object *layer;
	uint64_t tokens = 0;
	double worst = 1;

	for (size_t i = 0; (layer = item(model, "layers", i)); i++) {
		const json_object *counts = period(layer, recent);
		const size_t n = length(counts, "expert_counts");
		const uint64_t unplaced = count(layer, "identity_experts");
		json_object *out = json_add(list, NULL, json_object_new_object());

		if (n <= unplaced || n > LAYER_MAX_EXPERTS)
			return error_set(err, -EINVAL, "layer %s of %s has %zu expert_counts", text(layer, "layer"),
					 text(model, "name"), n);
		json_add_text(out, "model", text(model, "name"));
		json_add_count(out, "layer", count(layer, "layer"));
		worst = fmax(worst, place_layer(out, counts, n - unplaced));
		tokens += count(counts, "tokens");
	}
	if (tokens)
		log_info("%s: the busiest group would have at most %.1f%% over the mean", text(model, "name"),
			 100 * (worst - 1));
	else
		log_warning("%s: no token has been counted, so its experts are merely dealt out", text(model, "name"));
	return 0;
}

static int place_all(json_object *root, const json_object *stats, const char *only, struct error *err)
{
	const json_object *model;
	int r = 0;

	if (groups == 0)
		groups = (long)MIN(count(item(stats, "ranks", length(stats, "ranks") - 1), "group") +
					   (length(stats, "ranks") > 0),
				   PLACEMENT_MAX_GROUPS);
	if (groups == 0)
		return error_set(err, -EINVAL, "these counts are not from a daemon with --parallel, so give --groups");
	json_add_count(root, "version", PLACEMENT_VERSION);
	json_add_count(root, "groups", groups);

	json_object *list = json_add(root, "layers", json_object_new_array());
	for (size_t i = 0; r == 0 && (model = item(stats, "models", i)); i++)
		if (!only || strcmp(only, text(model, "name")) == 0)
			r = place_model(list, model, err);
	if (r == 0 && length(root, "layers") == 0)
		return error_set(err, -ENOENT, "there are no expert counts%s%s; they come from moectl stats --json",
				 only ? " for " : "", only ? only : "");
	return r;
}

static int placement_run(const struct globals *globals, char **operands, struct error *err)
{
	json_object *stats = NULL, *root = json_object_new_object();

	int r = stats_path ? json_file_load(stats_path, &stats, err)
			   : query_document(globals, MOE_TOPIC_STATS, &stats, err);
	if (r == 0)
		r = place_all(root, stats, globals->model, err);
	if (r == 0)
		print_json(root);
	else
		json_object_put(root);
	json_object_put(stats);
	return r;
}

static const struct flag flags[] = {
	{ "stats", "FILE", "the saved output of moectl stats --json, in place of the daemon's", .text = &stats_path },
	{ "groups", "N", "the ranks, divided by --tensor-ranks (default as in those statistics)", .integer = &groups,
	  .min = 1, .max = PLACEMENT_MAX_GROUPS },
	{ "spare", "PERCENT", "how many experts over the mean a group may hold (default 25)", .real = &spare_percent,
	  .max = 1e6 },
	{ "recent", NULL, "use the recent counts, not those since the start", .on = &recent },
	{ NULL },
};

const struct command placement_command = { "placement", NULL,
					   "Print a placement of the experts that evens out the ranks' load", flags,
					   placement_run };
