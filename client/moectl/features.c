/* moectl features: the daemon's version, and what it supports. */
#include <stdio.h>

#include "client/moectl/session.h"
#include "common/util.h"

static const struct {
	enum moe_feature bit;
	const char *key, *meaning;
} features[] = {
	{ MOE_FEATURE_CUDA_IPC, "cuda_ipc", "takes a client's own GPU memory and events" },
	{ MOE_FEATURE_CUDA_VMM, "cuda_vmm", "makes GPU buffers for clients" },
	{ MOE_FEATURE_REASONS, "reasons", "gives a reason beside an errno" },
	{ MOE_FEATURE_IDENTITY, "identity", "gives each layer and adapter an identity" },
	{ MOE_FEATURE_EXPERTS_INFO, "experts_info", "says what each layer's experts compute" },
	{ MOE_FEATURE_DIRECT_CPU, "direct_cpu", "lets clients run its layers on the CPU themselves" },
	{ MOE_FEATURE_MAILBOX, "mailbox", "takes calls from CUDA streams and graphs" },
	{ MOE_FEATURE_UPLOADS, "uploads", "takes adapters from clients" },
	{ MOE_FEATURE_EXPERT_COUNTS, "expert_counts", "counts each client's use of the experts" },
	{ MOE_FEATURE_DIRECT_GPU, "direct_gpu", "lets CUDA streams run its layers on the GPU themselves" },
};

static void print_table(const char *version, uint64_t offered)
{
	printf("moed %s\n", version);
	for (size_t i = 0; i < ARRAY_SIZE(features); i++)
		printf("%-13s %-4s %s\n", features[i].key, offered & features[i].bit ? "yes" : "no",
		       features[i].meaning);
}

static json_object *make_document(const char *version, uint64_t offered)
{
	json_object *root = json_object_new_object();

	json_add_text(root, "version", version);

	json_object *list = json_add(root, "features", json_object_new_array());
	for (size_t i = 0; i < ARRAY_SIZE(features); i++)
		if (offered & features[i].bit)
			json_add_text(list, NULL, features[i].key);
	return root;
}

static int run(const struct globals *globals, char **operands, struct error *err)
{
	struct moe_client *client;

	int r = connect_as_operator(globals, &client, err);
	if (r < 0)
		return r;
	if (as_json)
		print_json(make_document(moe_daemon_version(client), moe_daemon_features(client)));
	else
		print_table(moe_daemon_version(client), moe_daemon_features(client));
	moe_disconnect(client);
	return 0;
}

const struct command features_command = {
	.name = "features",
	.summary = "Show the daemon's version, and what it supports",
	.flags = json_flags,
	.run = run,
};
