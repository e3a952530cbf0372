/* load, unload and reload: the commands that change what is served. */
#include <stdio.h>
#include <unistd.h>

#include "client/moectl/session.h"
#include "common/log.h"
#include "common/source.h"

static bool of_adapter;

static void print_entries(const json_object *root, const char *key)
{
	const json_object *entry;

	for (size_t i = 0; (entry = item(root, key, i)); i++) {
		printf("%s ", key);
		if (member(entry, "adapter"))
			printf("adapter %s of ", text(entry, "adapter"));
		printf("%s", text(entry, "model"));
		if (member(entry, "weight_bytes"))
			printf(", %.1f MB", real(entry, "weight_bytes") / 1e6);
		putchar('\n');
	}
}

static void print_summary(json_object *root)
{
	json_object *option;

	print_entries(root, "unloaded");
	print_entries(root, "loaded");
	if (length(root, "unloaded") + length(root, "loaded") == 0)
		puts("the models and adapters are as they were");
	for (size_t i = 0; (option = item(root, "needs_restart", i)); i++)
		log_warning("the option %s changes only with a restart", json_object_get_string(option));
}

/* Without a source it reloads, and without a folder it unloads. */
static int order(const struct globals *globals, const struct moe_source *source, struct error *err)
{
	struct moe_client *client;
	json_object *root = NULL;
	char *summary;

	if (source && !source->adapter && globals->model)
		return error_set(err, -EINVAL, "here --model only says whose adapter it is, so it needs --adapter");
	int r = connect_to_admin(globals, MOE_FOREVER, &client, err);
	if (r < 0)
		return r;
	r = source ? (source->folder ? moe_load : moe_unload)(client, source, &summary, MOE_ERROR(err))
		   : moe_reload(client, &summary, MOE_ERROR(err));
	moe_disconnect(client);
	if (r == 0 && (r = document_parse(summary, NULL, &root, err)) == 0)
		document_print(root, print_summary);
	return r;
}

static int load_run(const struct globals *globals, char **operands, struct error *err)
{
	struct source source;
	char here[PATH_MAX];

	int r = source_parse(&source, operands[0], err);
	if (r == 0 && getcwd(here, sizeof here))
		r = source_anchor(&source, here, err);
	if (r < 0)
		return r;

	const char *model = of_adapter ? globals->model : source.name;
	r = order(globals,
		  &(struct moe_source){ sizeof(struct moe_source), 0, model, of_adapter ? source.name : NULL,
					source.folder },
		  err);
	if (r < 0 && err->reason == REASON_NO_PATH && access(source.folder, R_OK) == 0)
		error_append(err, "; the daemon opens it as its own user, and the service has a private /tmp");
	return r;
}

static int unload_run(const struct globals *globals, char **operands, struct error *err)
{
	const struct moe_source source = { sizeof source, 0, of_adapter ? globals->model : operands[0],
					   of_adapter ? operands[0] : NULL };

	return order(globals, &source, err);
}

static int reload_run(const struct globals *globals, char **operands, struct error *err)
{
	return order(globals, NULL, err);
}

static const struct flag flags[] = {
	{ "adapter", NULL, "it is a LoRA adapter of the model", .on = &of_adapter },
	{ "json", NULL, "print JSON", .on = &as_json },
	{ NULL },
};

const struct command load_command = { "load", "[NAME=]PATH",
				      "Serve a model or an adapter, in place of any of that name", flags, load_run };
const struct command unload_command = { "unload", "NAME", "Stop serving a model or an adapter, and free its memory",
					flags, unload_run };
const struct command reload_command = { "reload", NULL, "Have the daemon read its config file again", json_flags,
					reload_run };
