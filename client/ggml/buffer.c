#include "client/ggml/buffer.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/ggml/names.h"
#include "client/ggml/report.h"
#include "client/ggml/session.h"
#include "common/util.h"

#define ALIGNMENT 64

struct buffer {
	void *memory;
	struct held_experts experts;
	size_t awaited; /* the number of experts' tensors that have been placed here, but not yet set */
	bool checked;	/* all have been set, and the daemon has the same */
};

uint32_t buffer_layer_count = UINT32_MAX;

static atomic_uint n_models;
static char result_mark;

bool buffer_holds(const struct ggml_tensor *tensor, struct experts_name *ret)
{
	return tensor && tensor->op == GGML_OP_NONE && tensor->buffer && tensor->buffer->buft == &buffer_type &&
	       experts_name_parse(tensor->name, ret) && ret->layer < buffer_layer_count;
}

const struct held_experts *buffer_experts(const struct ggml_tensor *tensor)
{
	return &((const struct buffer *)tensor->buffer->context)->experts;
}

bool buffer_holds_any_model(void)
{
	return n_models > 0;
}

void buffer_mark_result(struct ggml_tensor *tensor)
{
	tensor->extra = &result_mark;
}

/* ---- Taking the experts ---- */

static bool is_shared_mapping(uintptr_t start, uintptr_t end)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	uintptr_t first, last;
	bool found = false;
	char sharing;

	if (!maps)
		return false;
	while (!found && fscanf(maps, "%" SCNxPTR "-%" SCNxPTR " %*3c%c%*[^\n]", &first, &last, &sharing) == 3)
		found = first <= start && end <= last && sharing == 's';
	fclose(maps);
	return found;
}

/* If llama.cpp has mapped the file, it has made every page resident, and will not use these again. Pages of a shared
 * mapping would come back if it did, but any other memory would lose its contents. */
static void release_pages(const void *data, size_t size)
{
	const uintptr_t page = (uintptr_t)getpagesize();
	const uintptr_t start = ROUND_UP((uintptr_t)data, page), end = ((uintptr_t)data + size) / page * page;

	if (start < end && is_shared_mapping(start, end))
		madvise((void *)start, end - start, MADV_DONTNEED);
}

static void check_with_daemon(struct buffer *buffer)
{
	struct session session = { 0 };
	struct error err;

	if (session_attach(&session, &buffer->experts, &err) < 0)
		report_and_exit("%s", err.message);
	report("moed runs the experts of %zu layers, as its model %s", buffer->experts.n_layers,
	       moe_model_describe(session.model)->name);
	session_detach(&session);
	buffer->checked = true;
	n_models++;
}

static void take_experts(struct buffer *buffer, struct ggml_tensor *tensor, struct experts_name name, const void *data)
{
	struct error err;

	if (held_add(&buffer->experts, tensor, name, data, &err) < 0)
		report_and_exit("%s", err.message);
	if (name.part == EXPERTS_SCALE)
		memcpy(tensor->data, data, ggml_nbytes(tensor)); /* The session folds it into a block's weights. */
	release_pages(data, ggml_nbytes(tensor));
	if (--buffer->awaited == 0)
		check_with_daemon(buffer);
}

/* ---- A buffer's functions ---- */

static void free_buffer(ggml_backend_buffer_t handle)
{
	struct buffer *buffer = handle->context;

	n_models -= buffer->checked;
	munmap(buffer->memory, handle->size);
	held_clear(&buffer->experts);
	free(buffer);
}

static void *get_base(ggml_backend_buffer_t handle)
{
	return ((struct buffer *)handle->context)->memory;
}

/* llama.cpp puts an adapter's tensors in the same type of buffer as the weights that they change. */
static enum ggml_status init_tensor(ggml_backend_buffer_t handle, struct ggml_tensor *tensor)
{
	struct buffer *buffer = handle->context;
	struct experts_name name;

	if (buffer_holds(tensor, &name))
		buffer->awaited++;
	else if (tensor->op == GGML_OP_NONE && strstr(tensor->name, "_exps.weight.lora_"))
		report_and_exit("moed cannot apply llama.cpp's LoRA adapters to experts, and this one has %s",
				tensor->name);
	else if (tensor->op == GGML_OP_NONE && strncmp(tensor->name, "blk.", strlen("blk.")) == 0)
		report_and_exit(
			"llama.cpp gave moed %s, which is no weight, bias or scale of the experts that it serves",
			tensor->name);
	return GGML_STATUS_SUCCESS;
}

static void set_tensor(ggml_backend_buffer_t handle, struct ggml_tensor *tensor, const void *data, size_t offset,
		       size_t size)
{
	struct experts_name name;

	if (!buffer_holds(tensor, &name))
		memcpy((char *)tensor->data + offset, data, size);
	else if (size == ggml_nbytes(tensor))
		take_experts(handle->context, tensor, name, data);
	else
		report_and_exit("llama.cpp sets only a part of %s, so it cannot be checked", tensor->name);
}

static void get_tensor(ggml_backend_buffer_t handle, const struct ggml_tensor *tensor, void *data, size_t offset,
		       size_t size)
{
	const struct ggml_tensor *owner = tensor->view_src ? tensor->view_src : tensor;

	if (owner->extra != &result_mark)
		report_and_exit("llama.cpp reads %s, but moed gives it only the sum of a block's experts",
				tensor->name);
	memcpy(data, (const char *)tensor->data + offset, size);
}

static void clear(ggml_backend_buffer_t handle, uint8_t value)
{
	memset(get_base(handle), value, handle->size);
}

/* ---- The type's functions ---- */

static const char *get_name(ggml_backend_buffer_type_t type)
{
	return BACKEND_NAME;
}

static size_t get_alignment(ggml_backend_buffer_type_t type)
{
	return ALIGNMENT;
}

static ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t type, size_t size)
{
	static const struct ggml_backend_buffer_i functions = {
		.free_buffer = free_buffer,
		.get_base = get_base,
		.init_tensor = init_tensor,
		.set_tensor = set_tensor,
		.get_tensor = get_tensor,
		.clear = clear,
	};

	struct buffer *buffer = calloc(1, sizeof *buffer);
	if (!buffer)
		return NULL;
	buffer->memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (buffer->memory == MAP_FAILED) {
		report("cannot reserve %zu bytes of address space: %s", size, strerror(errno));
		free(buffer);
		return NULL;
	}
	madvise(buffer->memory, size, MADV_NOHUGEPAGE);
	return ggml_backend_buffer_init(type, functions, buffer, size);
}

/* The type does not claim to be host memory. If it did, llama.cpp would read the experts straight into it. */
struct ggml_backend_buffer_type buffer_type = {
	.iface = { .get_name = get_name, .alloc_buffer = alloc_buffer, .get_alignment = get_alignment },
};
