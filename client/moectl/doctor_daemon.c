/* The daemon, as a client finds it: whether it answers, and each way of sharing memory with it. */

#include "client/moectl/doctor.h"
#include "common/util.h"

#define TIMEOUT_MS 5000

static const struct way {
	const char *check;
	enum moe_buffer_kind kind;
	bool with_event;
	enum severity failure;
	const char *remedy;
} ways[] = {
	{ "host buffers", MOE_BUFFER_HOST, false, SEVERITY_PROBLEM, "see the daemon's log: `journalctl -u moed`" },
	{ "CUDA VMM", MOE_BUFFER_CUDA_VMM, false, SEVERITY_WARNING,
	  "give this process the daemon's GPU, or use host buffers" },
	{ "CUDA IPC", MOE_BUFFER_CUDA_IPC, false, SEVERITY_WARNING,
	  "use CUDA VMM buffers; or run the daemon without no-cuda-ipc, and a container with --pid=host" },
	{ "CUDA events", MOE_BUFFER_CUDA_VMM, true, SEVERITY_WARNING,
	  "synchronise before each request; or run the daemon without no-cuda-ipc, and a container with --ipc=host" },
};

static int run_one_token(const struct session *session, const struct way *way, struct error *err)
{
	const struct moe_layer_info *layer =
		moe_model_layer(session->model, moe_model_describe(session->model)->layer_numbers[0]);
	const size_t row_bytes = layer->expert_hidden * sizeof(float);
	struct moe_call call = { sizeof call, MOE_OP_EXPERTS, session->model, layer->number, .rows = 1, .top_k = 1 };
	struct moe_request *request;
	struct moe_buffer *buffer;

	int r = moe_buffer_create(session->client, way->kind, row_bytes + sizeof(int32_t), &buffer, MOE_ERROR(err));
	if (r == 0 && way->with_event && (r = moe_event_create(session->client, &call.ready, MOE_ERROR(err))) == 0)
		r = moe_event_record(call.ready, NULL, MOE_ERROR(err));
	if (r < 0)
		return r;
	call.x = call.y = (struct moe_tensor){ buffer, .dtype = MOE_F32 };
	call.ids = (struct moe_tensor){ buffer, row_bytes, .dtype = MOE_I32 };
	r = moe_request_create(session->client, &call, &request, MOE_ERROR(err));
	if (r == 0)
		r = moe_submit(request, MOE_ERROR(err));
	return r < 0 ? r : moe_wait(request, TIMEOUT_MS, MOE_ERROR(err));
}

static void examine_model(struct examination *examination, struct moe_client *client, const char *name)
{
	struct session session = { client };
	struct error err;

	if (moe_model_open(client, name, &session.model, MOE_ERROR(&err)) < 0) {
		add_finding(examination, "models", SEVERITY_PROBLEM,
			    "name one in the config file and reload, or run `moectl load DIR`", "%s", err.message);
		return;
	}

	const struct moe_model_info *info = moe_model_describe(session.model);
	const char *gpu = moe_model_layer(session.model, info->layer_numbers[0])->gpu_uuid;
	snprintf(examination->daemon_gpu, sizeof examination->daemon_gpu, "%s", gpu ? gpu : "");
	for (const struct way *way = ways; way < ways + (gpu ? ARRAY_SIZE(ways) : 1); way++)
		if (run_one_token(&session, way, &err) < 0)
			add_finding(examination, way->check, way->failure, way->remedy, "%s", err.message);
		else
			add_ok(examination, way->check, "a token ran through %s", info->name);
}

static void examine_direct_calls(struct examination *examination, struct moe_client *client)
{
	struct error err;

	if (!(moe_daemon_features(client) & (MOE_FEATURE_DIRECT_CPU | MOE_FEATURE_DIRECT_GPU)))
		return;
	if (moe_direct_check(client, MOE_ERROR(&err)) < 0)
		add_finding(examination, "direct calls", SEVERITY_WARNING,
			    "calls go through the daemon; install one build of moed and its clients, and restart the "
			    "daemon",
			    "%s", err.message);
	else
		add_ok(examination, "direct calls", "this client can run the daemon's kernels");
}

static const char *remedy_for(int code)
{
	switch (code) {
	case -ECONNREFUSED:
		return "restart the daemon, which replaces the socket. A container must mount its folder, not the file";
	case -ETIMEDOUT:
		return "it is loading or stuck: see `systemctl status moed`, or wait with `moectl wait`";
	case -EAGAIN:
		return "find the program that leaks connections with `sudo moectl clients`";
	case -EPROTO:
		return "install one version of moed and its clients, and restart the daemon";
	default:
		return "see the daemon's log: `journalctl -u moed`";
	}
}

void examine_daemon(struct examination *examination)
{
	const struct moe_connect_options options = { sizeof options, TIMEOUT_MS };
	const struct globals *globals = examination->globals;
	struct moe_client *client = NULL;
	json_object *stats = NULL;
	struct error err;
	char *json;

	int r = moe_connect(globals->socket, &options, &client, MOE_ERROR(&err));
	if (r == 0)
		r = moe_query(client, MOE_TOPIC_STATS, &json, MOE_ERROR(&err));
	if (r == 0)
		r = document_parse(json, NULL, &stats, &err);
	if (r < 0) {
		add_finding(examination, "daemon", SEVERITY_PROBLEM, remedy_for(r), "%s", err.message);
	} else {
		bool same = strcmp(text(stats, "version"), MOED_VERSION) == 0;

		add_finding(examination, "daemon", same ? SEVERITY_OK : SEVERITY_WARNING,
			    same ? NULL : "if it was upgraded, run `sudo systemctl restart moed`",
			    "moed %s is on %s; models: %zu; clients: %" PRIu64, text(stats, "version"),
			    text(stats, "device"), length(stats, "models"), count(stats, "clients"));
		examine_model(examination, client,
			      globals->model ? globals->model : text(item(stats, "models", 0), "name"));
		examine_direct_calls(examination, client);
	}
	json_object_put(stats);
	moe_disconnect(client);
}
