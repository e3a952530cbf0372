/* A ggml back end that llama.cpp takes for a GPU. Its memory does not claim to be the host's, so ggml's scheduler
 * copies to and from it as for a real one. The CPU back end does its arithmetic. */
#include <ggml-backend-impl.h>
#include <stdlib.h>

#define NAME "STAND_IN"
#define ALIGNMENT 64

static struct ggml_backend_device device;

static ggml_backend_dev_t cpu(void)
{
	return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
}

/* ---- Memory ---- */

static const char *type_name(ggml_backend_buffer_type_t type)
{
	return NAME;
}

static size_t alignment(ggml_backend_buffer_type_t type)
{
	return ALIGNMENT;
}

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size)
{
	ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);

	if (buffer)
		buffer->buft = type;
	return buffer;
}

static struct ggml_backend_buffer_type buffer_type = {
	.iface = { .get_name = type_name, .alloc_buffer = allocate, .get_alignment = alignment },
	.device = &device,
};

/* ---- Arithmetic ---- */

static const char *backend_name(ggml_backend_t backend)
{
	return NAME;
}

static void backend_free(ggml_backend_t backend)
{
	ggml_backend_free(backend->context);
	free(backend);
}

static enum ggml_status compute(ggml_backend_t backend, struct ggml_cgraph *graph)
{
	return ggml_backend_graph_compute(backend->context, graph);
}

static ggml_backend_t init_backend(ggml_backend_dev_t self, const char *parameters)
{
	static ggml_guid guid = { 1 };
	ggml_backend_t backend = malloc(sizeof *backend), on_cpu = ggml_backend_dev_init(cpu(), NULL);
	ggml_backend_set_n_threads_t set_threads =
		ggml_backend_reg_get_proc_address(cpu()->reg, "ggml_backend_set_n_threads");

	if (!backend || !on_cpu)
		abort();
	set_threads(on_cpu, 1);
	*backend = (struct ggml_backend){
		&guid,
		{ .get_name = backend_name, .free = backend_free, .graph_compute = compute },
		self,
		on_cpu,
	};
	return backend;
}

/* ---- The device ---- */

static const char *device_name(ggml_backend_dev_t self)
{
	return NAME;
}

static void device_memory(ggml_backend_dev_t self, size_t *free, size_t *total)
{
	*free = *total = (size_t)8 << 30;
}

static enum ggml_backend_dev_type device_type(ggml_backend_dev_t self)
{
	return GGML_BACKEND_DEVICE_TYPE_GPU;
}

static void properties(ggml_backend_dev_t self, struct ggml_backend_dev_props *out)
{
	*out = (struct ggml_backend_dev_props){ .name = NAME, .description = NAME, .type = device_type(self) };
	device_memory(self, &out->memory_free, &out->memory_total);
}

static ggml_backend_buffer_type_t device_buffer_type(ggml_backend_dev_t self)
{
	return &buffer_type;
}

static bool supports_op(ggml_backend_dev_t self, const struct ggml_tensor *node)
{
	return ggml_backend_dev_supports_op(cpu(), node);
}

static bool supports_buft(ggml_backend_dev_t self, ggml_backend_buffer_type_t type)
{
	return type == &buffer_type;
}

static const char *registry_name(ggml_backend_reg_t self)
{
	return NAME;
}

static size_t count_devices(ggml_backend_reg_t self)
{
	return 1;
}

static ggml_backend_dev_t get_device(ggml_backend_reg_t self, size_t index)
{
	return &device;
}

static struct ggml_backend_reg registry = {
	GGML_BACKEND_API_VERSION,
	{ .get_name = registry_name, .get_device_count = count_devices, .get_device = get_device },
};

static struct ggml_backend_device device = {
	.iface = {
		.get_name = device_name,
		.get_description = device_name,
		.get_memory = device_memory,
		.get_type = device_type,
		.get_props = properties,
		.init_backend = init_backend,
		.get_buffer_type = device_buffer_type,
		.supports_op = supports_op,
		.supports_buft = supports_buft,
	},
	.reg = &registry,
};

ggml_backend_reg_t ggml_backend_init(void);

ggml_backend_reg_t ggml_backend_init(void)
{
	return &registry;
}
