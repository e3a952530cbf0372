#include "client/moectl/document.h"

#include <stdlib.h>

bool as_json;

const struct flag json_flags[] = {
	{ "json", NULL, "print JSON", .on = &as_json },
	{ NULL },
};

static void keep_one_model(json_object *root, const char *name)
{
	const json_object *model;

	for (size_t m = 0; (model = item(root, "models", m));)
		if (strcmp(text(model, "name"), name) == 0)
			m++;
		else
			json_object_array_del_idx(member(root, "models"), m, 1);
}

int document_parse(char *json, const char *model, json_object **document, struct error *err)
{
	json_object *root = json_tokener_parse(json);

	free(json);
	if (!root)
		return error_set(err, -EBADMSG, "the daemon's answer is not JSON");
	if (model)
		keep_one_model(root, model);
	json_object_put(*document);
	*document = root;
	return 0;
}

void print_json(json_object *root)
{
	puts(json_object_to_json_string_ext(root, JSON_FLAGS));
	json_object_put(root);
}

void document_print(json_object *root, void (*print)(json_object *root))
{
	if (as_json)
		puts(json_object_to_json_string_ext(root, JSON_FLAGS));
	else
		print(root);
	json_object_put(root);
}
