/* moectl inspect: what a daemon would make of a checkpoint, from its config, its tensor headers and samples. */
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/checkpoint.h"
#include "client/moectl/document.h"
#include "client/moectl/inspect_layers.h"
#include "client/moectl/inspect_plan.h"
#include "common/log.h"
#include "common/util.h"

static const char *adapter_name;
static bool only_path, with_plan;
static long max_batch_tokens = 4096;

static const struct flag flags[] = {
	{ "adapter", "DIR", "also check a LoRA adapter against it", .text = &adapter_name },
	{ "path", NULL, "only print the folder or file that PATH stands for", .on = &only_path },
	{ "plan", NULL, "also show the tiles, pipelines and waves that a GPU would use", .on = &with_plan },
	{ "max-batch-tokens", "N", "as the daemon is given it, for the plan (default 4096)",
	  .integer = &max_batch_tokens, .min = 1, .max = 1 << 24 },
	{ "json", NULL, "print JSON", .on = &as_json },
	{ NULL },
};

static int add_model(json_object *root, struct checkpoint *checkpoint, struct error *err)
{
	uint64_t disk_bytes = 0, weight_bytes = 0;
	const json_object *layer;

	json_add_text(root, "folder", checkpoint_folder(checkpoint));
	json_add_text(root, "family", model_config_family(checkpoint_config(checkpoint)));

	int r = add_layers(json_add(root, "layers", json_object_new_array()), checkpoint, err);
	for (size_t i = 0; (layer = item(root, "layers", i)); i++) {
		disk_bytes += count(layer, "disk_bytes");
		weight_bytes += count(layer, "weight_bytes");
	}
	json_add_count(root, "disk_bytes", disk_bytes);
	json_add_count(root, "weight_bytes", weight_bytes);
	return r;
}

static int add_adapter(json_object *root, const struct checkpoint *checkpoint, struct error *err)
{
	struct checkpoint_adapter *adapter;
	int r = adapter_open(checkpoint_config(checkpoint), adapter_name, &adapter, err);

	if (r < 0)
		return r;
	json_object *out = json_add(root, "adapter", json_object_new_object());
	json_add_count(out, "rank", adapter->rank);
	json_add_count(out, "disk_bytes", adapter->bytes);
	json_add_hex(out, "fingerprint", adapter->fingerprint);
	json_add_hex(out, "identity", adapter->identity);
	adapter_close(adapter);
	return 0;
}

/* A GGUF layer's format may list several types. */
static int column_width(const json_object *root, const char *key, size_t least)
{
	const json_object *layer;

	for (size_t i = 0; (layer = item(root, "layers", i)); i++)
		least = member(layer, key) ? MAX(least, strlen(text(layer, key))) : least;
	return (int)least;
}

static void print_model(json_object *root)
{
	const json_object *layer, *adapter = member(root, "adapter");
	const size_t n = length(root, "layers");
	const int routed = column_width(root, "format", 6), shared = column_width(root, "shared_format", 7);

	printf("%s (%s)\n", text(root, "folder"), text(root, "family"));
	printf("layer  hidden  width  experts  top_k  %-*s  shared  %-*s        MB  fingerprint       identity\n",
	       routed, "format", shared, "format");
	for (size_t i = 0; (layer = item(root, "layers", i)); i++)
		printf("%5s %7s %6s %8s %6s  %-*s %7s  %-*s %9.1f  %s  %s\n", text(layer, "layer"),
		       text(layer, "hidden"), text(layer, "width"), text(layer, "experts"), text(layer, "top_k"),
		       routed, text(layer, "format"), text(layer, "shared_width"), shared,
		       member(layer, "shared_format") ? text(layer, "shared_format") : "-",
		       real(layer, "weight_bytes") / 1e6, text(layer, "fingerprint"), text(layer, "identity"));
	printf("\n%zu MoE layer%s: %.1f MB on disk, and about %.1f MB in memory\n", n, n == 1 ? "" : "s",
	       real(root, "disk_bytes") / 1e6, real(root, "weight_bytes") / 1e6);
	if (adapter)
		printf("The adapter: rank %s, %.1f MB for experts, fingerprint %s, identity %s\n",
		       text(adapter, "rank"), real(adapter, "disk_bytes") / 1e6, text(adapter, "fingerprint"),
		       text(adapter, "identity"));
	if (with_plan)
		print_plan(member(root, "plan"));
}

static int print_path(const char *name, struct error *err)
{
	char *path;

	int r = checkpoint_locate(name, &path, err);
	if (r < 0)
		return r;
	puts(path);
	free(path);
	return 0;
}

static int run(const struct globals *globals, char **operands, struct error *err)
{
	struct checkpoint *checkpoint;

	if (only_path)
		return print_path(operands[0], err);

	int r = checkpoint_open(operands[0], &checkpoint, err);
	if (r < 0)
		return r;
	json_object *root = json_object_new_object();
	r = add_model(root, checkpoint, err);
	if (r == 0 && adapter_name)
		r = add_adapter(root, checkpoint, err);
	if (r == 0 && with_plan)
		r = add_plan(json_add(root, "plan", json_object_new_object()), checkpoint, max_batch_tokens, err);
	if (r == 0 && !adapter_name && adapter_lies_beside(checkpoint))
		log_warning("the folder also has a LoRA adapter, which is not loaded with the model; to check or load "
			    "it, add --adapter %s",
			    operands[0]);
	if (r == 0)
		document_print(root, print_model);
	else
		json_object_put(root);
	checkpoint_close(checkpoint);
	return r;
}

const struct command inspect_command = {
	.name = "inspect",
	.operands = "PATH",
	.summary = "Describe a checkpoint, or say why it cannot be served; needs no daemon",
	.flags = flags,
	.run = run,
};
