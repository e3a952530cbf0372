/* libggml-moed.so: a ggml back end that has the daemon run llama.cpp's routed experts.
 *
 * It registers one device, an accelerator that works beside the CPU and any GPU. llama.cpp gives that device the
 * experts' tensors (buffer.c), and then each part of the graph that uses them (block.c). */
#include <stdlib.h>

#include "client/ggml/buffer.h"
#include "client/ggml/names.h"
#include "client/ggml/report.h"
#include "client/ggml/session.h"
#include "client/ggml/threads.h"

#define DESCRIPTION "the experts in the moed daemon"

/* ---- Back ends, of which llama.cpp makes one for each context ---- */

struct backend {
	struct ggml_backend base;
	struct session session;
};

static const char *backend_name(ggml_backend_t handle)
{
	return BACKEND_NAME;
}

static void backend_free(ggml_backend_t handle)
{
	struct backend *backend = handle->context;

	session_detach(&backend->session);
	free(backend);
}

static enum ggml_status graph_compute(ggml_backend_t handle, struct ggml_cgraph *graph)
{
	struct backend *backend = handle->context;
	struct block block;
	struct error err;

	int r = block_match(graph, &block, &err);
	if (r > 0) {
		buffer_mark_result(block.y);
		if (block.y->ne[1] > 0 && (block.y->flags & GGML_TENSOR_FLAG_COMPUTE))
			r = session_run(&backend->session, &block, &err);
	}
	if (r == -ENOTSUP)
		report_and_exit("%s", err.message);
	if (r < 0)
		report("%s", err.message);
	return r < 0 ? GGML_STATUS_FAILED : GGML_STATUS_SUCCESS;
}

/* llama.cpp calls this for every back end just before it runs a graph, and not for the graphs that it only measures. So
 * this is where the back end learns that a model is about to run without it. */
static void set_n_threads(ggml_backend_t handle, int n_threads)
{
	struct backend *backend = handle->context;

	backend->session.threads = threads_lend(n_threads);
	if (!buffer_holds_any_model())
		report_and_exit(
			"llama.cpp has given moed no experts. Either the model has none, or llama.cpp needs -ot '%s'",
			BACKEND_OVERRIDE);
}

/* ---- The device ---- */

static const char *device_name(ggml_backend_dev_t device)
{
	return BACKEND_NAME;
}

static const char *device_description(ggml_backend_dev_t device)
{
	return DESCRIPTION;
}

static void device_memory(ggml_backend_dev_t device, size_t *free, size_t *total)
{
	*free = *total = 0;
}

static enum ggml_backend_dev_type device_type(ggml_backend_dev_t device)
{
	return GGML_BACKEND_DEVICE_TYPE_ACCEL;
}

/* ggml has zeroed the rest. */
static void device_properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *properties)
{
	properties->name = BACKEND_NAME;
	properties->description = DESCRIPTION;
	properties->type = device_type(device);
}

static ggml_backend_t init_backend(ggml_backend_dev_t device, const char *parameters)
{
	static ggml_guid guid = { 0x6d, 0x6f, 0x65, 0x64, 0x5b, 0x1e, 0x4c, 0x97,
				  0xa3, 0x08, 0xd2, 0x71, 0xe6, 0x3f, 0x84, 0xb9 };

	struct backend *backend = calloc(1, sizeof *backend);
	if (!backend)
		return NULL;
	backend->base = (struct ggml_backend){
		.guid = &guid,
		.iface = { .get_name = backend_name, .free = backend_free, .graph_compute = graph_compute },
		.device = device,
		.context = backend,
	};
	return &backend->base;
}

static ggml_backend_buffer_type_t device_buffer_type(ggml_backend_dev_t device)
{
	return &buffer_type;
}

static bool supports_op(ggml_backend_dev_t device, const struct ggml_tensor *node)
{
	return block_contains(node);
}

/* Inputs in host memory are read where they are. The scheduler copies others, such as a GPU's, into our buffer. */
static bool supports_buft(ggml_backend_dev_t device, ggml_backend_buffer_type_t type)
{
	return type == &buffer_type || ggml_backend_buft_is_host(type);
}

static struct ggml_backend_device the_device = {
	.iface = {
		.get_name = device_name,
		.get_description = device_description,
		.get_memory = device_memory,
		.get_type = device_type,
		.get_props = device_properties,
		.init_backend = init_backend,
		.get_buffer_type = device_buffer_type,
		.supports_op = supports_op,
		.supports_buft = supports_buft,
	},
};

/* ---- Registration ---- */

static const char *registry_name(ggml_backend_reg_t registry)
{
	return BACKEND_NAME;
}

static size_t count_devices(ggml_backend_reg_t registry)
{
	return 1;
}

static ggml_backend_dev_t get_device(ggml_backend_reg_t registry, size_t index)
{
	return &the_device;
}

static void *get_proc_address(ggml_backend_reg_t registry, const char *name)
{
	return strcmp(name, "ggml_backend_set_n_threads") == 0 ? (void *)set_n_threads : NULL;
}

static uint32_t read_layer_count(void)
{
	const char *text = getenv(LAYER_COUNT_VARIABLE);
	char *end;

	if (!text || !*text)
		return UINT32_MAX;
	const unsigned long count = strtoul(text, &end, 10);
	if (*end || count > UINT32_MAX)
		report_and_exit(LAYER_COUNT_VARIABLE " is %s, but must be a number of layers", text);
	return (uint32_t)count;
}

__attribute__((visibility("default"))) ggml_backend_reg_t ggml_backend_init(void);

/* ggml calls this again for each of llama.cpp's options that names a device. */
ggml_backend_reg_t ggml_backend_init(void)
{
	static struct ggml_backend_reg registry = {
		.api_version = GGML_BACKEND_API_VERSION,
		.iface = {
			.get_name = registry_name,
			.get_device_count = count_devices,
			.get_device = get_device,
			.get_proc_address = get_proc_address,
		},
	};
	struct error err;

	if (!the_device.reg && abi_check(&err) < 0)
		report_and_exit("%s", err.message);
	the_device.reg = &registry;
	buffer_type.device = &the_device;
	buffer_layer_count = read_layer_count();
	return &registry;
}
