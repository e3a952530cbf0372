/* moectl tune: has the daemon try its tactics, and shows what it found. */
#include <stdio.h>

#include "client/moectl/session.h"

#define LABEL "%-16s"

static void print_row(const char *label, const json_object *object, const char *key)
{
	json_object *cell;

	printf(LABEL, label);
	for (size_t i = 0; (cell = item(object, key, i)); i++) {
		if (json_object_is_type(cell, json_type_double))
			printf(" %10.1f", json_object_get_double(cell));
		else
			printf(" %10s", json_object_get_string(cell));
	}
	if (member(object, "bits"))
		printf("  bits %.8s", text(object, "bits"));
	putchar('\n');
}

static void print_finding(const json_object *finding)
{
	const json_object *trial;

	printf("%s, layers like %s: microseconds a batch\n", text(finding, "model"), text(finding, "layer"));
	print_row("tokens", finding, "tokens");
	for (size_t i = 0; (trial = item(finding, "trials", i)); i++) {
		if (member(trial, "us"))
			print_row(text(trial, "tactic"), trial, "us");
		else
			printf(LABEL " %s: %s\n", text(trial, "tactic"), text(trial, "verdict"), text(trial, "reason"));
	}
	print_row("serving", finding, "serving");
	if (!json_object_equal(member(finding, "serving"), member(finding, "after_next_load")))
		print_row("after next load", finding, "after_next_load");
}

static void print_findings(json_object *root)
{
	for (size_t i = 0; i < length(root, "tuned"); i++) {
		fputs(i ? "\n" : "", stdout);
		print_finding(item(root, "tuned", i));
	}
}

static int run(const struct globals *globals, char **operands, struct error *err)
{
	struct moe_client *client;
	json_object *root = NULL;
	char *summary;

	int r = connect_to_admin(globals, MOE_FOREVER, &client, err);
	if (r < 0)
		return r;
	r = moe_tune(client, globals->model, &summary, MOE_ERROR(err));
	moe_disconnect(client);
	if (r == 0 && (r = document_parse(summary, NULL, &root, err)) == 0)
		document_print(root, print_findings);
	return r;
}

const struct command tune_command = {
	.name = "tune",
	.summary = "Have the daemon try its GPU kernels again, and use the fastest that are right",
	.flags = json_flags,
	.run = run,
};
