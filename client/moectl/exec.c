/* exec: becomes a program, in an environment that makes it use the daemon. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "checkpoint/checkpoint.h"
#include "client/ggml/names.h"
#include "client/moectl/session.h"
#include "common/beside.h"
#include "common/log.h"
#include "common/util.h"

#define START_SECONDS 2 /* for a daemon that was started a moment ago to make its socket */

#define PYTHON_FOLDER "moed-startup"
#define PYTHON_SWITCH "MOED_EXEC"

#define BACKEND_VARIABLE "GGML_BACKEND_PATH"
#define OVERRIDE_VARIABLE "LLAMA_ARG_OVERRIDE_TENSOR"

static int set_variable(const char *name, const char *value, struct error *err)
{
	return setenv(name, value, true) < 0 ? error_errno(err, "cannot set %s", name) : 0;
}

static const char *variable(const char *name)
{
	const char *value = getenv(name);

	return value && *value ? value : NULL;
}

/* The user's own value stands. */
static int set_default(const char *name, const char *value, struct error *err)
{
	return variable(name) ? 0 : set_variable(name, value, err);
}

static struct path beside_libmoe(const char *name)
{
	struct path path;

	path_beside_library(moe_version(), name, path.text);
	return path;
}

/* ---- The daemon ---- */

static int connect_when_loaded(const struct globals *globals, struct moe_client **ret, struct error *err)
{
	const struct moe_connect_options patient = { sizeof patient, INT32_MAX };

	int r = connect_within(globals, START_SECONDS, ret, err);
	if (r == -ETIMEDOUT) {
		log_info("waiting for the daemon to finish loading");
		r = moe_connect(globals->socket, &patient, ret, MOE_ERROR(err));
	}
	return r;
}

/* Gives the layer count of the chosen model, or else the largest of all. Models count only if they are GGUF files. */
static int check_daemon(const struct globals *globals, uint64_t *ret_gguf_layers, struct error *err)
{
	json_object *root = NULL, *model;
	struct moe_client *client;
	char *json;

	int r = connect_when_loaded(globals, &client, err);
	if (r == 0)
		r = check_model(globals, client, err);
	if (r < 0)
		return r;
	r = moe_query(client, MOE_TOPIC_MODELS, &json, MOE_ERROR(err));
	moe_disconnect(client);
	if (r == 0)
		r = document_parse(json, globals->model, &root, err);

	*ret_gguf_layers = 0;
	for (size_t i = 0; (model = item(root, "models", i)); i++)
		if (strncmp(text(model, "family"), GGUF_FAMILY_PREFIX, strlen(GGUF_FAMILY_PREFIX)) == 0)
			*ret_gguf_layers = MAX(*ret_gguf_layers, count(model, "layer_count"));
	json_object_put(root);
	return r;
}

/* The program may change its working folder, so a relative path would not do. */
static int name_daemon(const struct globals *globals, struct error *err)
{
	const char *socket = client_socket_path(globals->socket);
	struct path absolute;

	if (*socket != '/' && !realpath(socket, absolute.text))
		return error_errno(err, "cannot find %s", socket);

	int r = set_variable("MOED_SOCKET", *socket == '/' ? socket : absolute.text, err);
	return r == 0 && globals->model ? set_variable(MODEL_VARIABLE, globals->model, err) : r;
}

/* ---- Python ---- */

/* The switch turns on the Python package's hooks in transformers and vLLM. The folder has a sitecustomize.py, which
 * stops those two in a Python that lacks the package. */
static int prepare_python(struct error *err)
{
	const struct path expected = beside_libmoe(PYTHON_FOLDER);
	const char *others = variable("PYTHONPATH");
	struct path folder;
	char *value;

	if (!realpath(expected.text, folder.text))
		return error_errno(err, "moed is not fully installed: cannot find %s", expected.text);
	if (asprintf(&value, "%s%s%s", folder.text, others ? ":" : "", others ? others : "") < 0)
		return error_no_memory(err);

	int r = set_variable("PYTHONPATH", value, err);
	free(value);
	return r < 0 ? r : set_variable(PYTHON_SWITCH, "1", err);
}

/* ---- llama.cpp ---- */

/* The back end is installed beside libmoe. A user who has several builds of llama.cpp names the one to use. */
static struct path find_backend(void)
{
	const char *named = variable(BACKEND_VARIABLE);
	struct path path = beside_libmoe(BACKEND_FILE);

	if (named && strcmp(basename(named), BACKEND_FILE) == 0)
		snprintf(path.text, sizeof path.text, "%s", named);
	return path;
}

static int name_backend(const char *path, struct error *err)
{
	const char *other = variable(BACKEND_VARIABLE);

	if (other && strcmp(basename(other), BACKEND_FILE) != 0)
		log_warning("llama.cpp will not load %s, because " BACKEND_VARIABLE " has room for only one back end",
			    other);
	return set_variable(BACKEND_VARIABLE, path, err);
}

/* The first override that matches a tensor wins, and those in the environment precede those on the command line. So
 * ours beats the user's -ot, --cpu-moe and --n-cpu-moe. It also makes llama.cpp stop if the back end has not loaded. */
static int override_experts(uint64_t layer_count, struct error *err)
{
	const char *others = variable(OVERRIDE_VARIABLE);
	char *value = NULL;
	size_t size;

	FILE *out = open_memstream(&value, &size);
	if (!out)
		return error_no_memory(err);
	for (uint64_t layer = 0; layer < layer_count; layer++)
		fprintf(out, "%s%" PRIu64 "%s", layer ? "|" : "^blk\\.(", layer, layer + 1 < layer_count ? "" : ")");
	fprintf(out, "%s%s%s", BACKEND_OVERRIDE, others ? "," : "", others ? others : "");

	int r = fclose(out) == 0 ? set_variable(OVERRIDE_VARIABLE, value, err) : error_no_memory(err);
	free(value);
	return r;
}

/* llama.cpp offers the back end those experts that no override matches, and the back end has to decline them. */
static int name_layer_count(uint64_t layer_count, struct error *err)
{
	char value[24];

	snprintf(value, sizeof value, "%" PRIu64, layer_count);
	return set_variable(LAYER_COUNT_VARIABLE, value, err);
}

/* llama.cpp makes all of a mapped file resident at once, but reads an unmapped one a tensor at a time. */
static int avoid_mapping(struct error *err)
{
	int r = set_default("LLAMA_ARG_LOAD_MODE", "none", err);

	return r < 0 ? r : set_default("LLAMA_ARG_MMAP", "0", err); /* Older releases read this one. */
}

/* OpenMP's idle threads would spin for milliseconds, on the cores that the daemon then needs. */
static int limit_spinning(struct error *err)
{
	int r = set_default("GOMP_SPINCOUNT", "1000", err);

	return r < 0 ? r : set_default("KMP_BLOCKTIME", "0", err);
}

static int prepare_llama_cpp(const char *program, uint64_t gguf_layers, struct error *err)
{
	const struct path expected = find_backend();
	const bool serves_gguf = gguf_layers > 0;
	struct path backend;

	int r = override_experts(gguf_layers, err);
	if (r == 0 && serves_gguf)
		r = name_layer_count(gguf_layers, err);
	if (r == 0)
		r = avoid_mapping(err);
	if (r == 0 && serves_gguf && !variable("OMP_WAIT_POLICY"))
		r = limit_spinning(err);
	if (r < 0)
		return r;
	if (realpath(expected.text, backend.text))
		return name_backend(backend.text, err);

	r = error_set(
		err, -ENOENT,
		"llama.cpp cannot use the daemon, because there is no %s; build moed with -Dllama_cpp=SOURCE_DIR, as "
		"docs/llama-cpp.md explains",
		expected.text);
	if (strncmp(basename(program), "llama", strlen("llama")) == 0)
		return r; /* llama-bench ignores the override, so it would not stop by itself. */
	if (serves_gguf)
		log_warning("%s", err->message);
	return 0;
}

static int run(const struct globals *globals, char **operands, struct error *err)
{
	uint64_t gguf_layers;

	int r = check_daemon(globals, &gguf_layers, err);
	if (r == 0)
		r = name_daemon(globals, err);
	if (r == 0)
		r = prepare_python(err);
	if (r == 0)
		r = prepare_llama_cpp(operands[0], gguf_layers, err);
	if (r < 0)
		return r;
	execvp(operands[0], operands);
	return error_errno(err, "cannot run %s", operands[0]);
}

const struct command exec_command = {
	.name = "exec",
	.operands = "-- PROGRAM [ARGUMENT...]",
	.summary = "Run a program, such as llama-server or vllm, with its experts in the daemon",
	.run = run,
	.takes_program = true,
};
