#include "tests/kernels/fixture.h"

#include <sys/mman.h>
#include <unistd.h>

#include "common/util.h"
#include "tests/kernels/allocate.h"

/* A NaN in every float dtype, and an id far out of range: reading it by mistake shows. */
#define PATTERN 0xff
#define PATTERN_ID_BYTE 0x7f

/* Only this much of a gap holds the pattern, so that a stride of gigabytes touches no more memory. */
#define MAX_GAP_SIZE 256

struct target target;

static void *duplicate(const void *data, size_t count, size_t size)
{
	return data ? memcpy(allocate(count, size), data, count * size) : NULL;
}

struct fixture fixture_open(struct layer_desc *desc, uint32_t max_rows, uint32_t threads)
{
	struct backend_options options = {
		.max_rows = max_rows, .threads = threads, .isa = target.isa, .nodes = target.nodes, .tactic = target.isa
	};
	struct fixture fixture = { .desc = desc };
	struct error err;

	expect(target.open(&options, &fixture.backend, &err) == 0, "open: %s", err.message);
	expect(fixture.backend->ops->open_context(fixture.backend, &fixture.context, &err) == 0, "context: %s",
	       err.message);
	expect(backend_load(fixture.backend, fixture.context, desc, &fixture.layer, &err) == 0, "load: %s",
	       err.message);
	return fixture;
}

void fixture_close(struct fixture *fixture)
{
	backend_unload(fixture->backend, fixture->layer);
	backend_close(fixture->backend, fixture->context);
	random_layer_free(fixture->desc);
}

struct adapter adapter_open(struct fixture *fixture, struct random_adapter_options options)
{
	struct adapter adapter = { random_adapter_create(fixture->desc, &options) };
	struct backend *backend = fixture->backend;
	struct error err;

	expect(backend_load_adapter(backend, fixture->layer, adapter.desc, &adapter.loaded, &err) == 0,
	       "load_adapter: %s", err.message);
	return adapter;
}

void adapter_close(struct fixture *fixture, struct adapter *adapter)
{
	backend_unload_adapter(fixture->backend, adapter->loaded);
	random_adapter_free(adapter->desc);
}

/* ---- Tensors ---- */

static size_t row_size(const struct tensor *tensor)
{
	return tensor->cols * dtype_size(tensor->view.dtype);
}

static size_t gap_size(const struct tensor *tensor, uint32_t row)
{
	return row + 1 < tensor->rows ? MIN(tensor->view.stride - row_size(tensor), MAX_GAP_SIZE) : 0;
}

static unsigned char pattern(const struct tensor *tensor)
{
	return dtype_is_integer(tensor->view.dtype) ? PATTERN_ID_BYTE : PATTERN;
}

void *tensor_row(const struct tensor *tensor, uint32_t row)
{
	return tensor->data + row * tensor->view.stride;
}

struct tensor tensor_create(struct fixture *fixture, enum dtype dtype, uint32_t rows, uint32_t cols, uint64_t padding)
{
	if (dtype == DTYPE_NONE)
		return (struct tensor){ 0 };

	struct tensor tensor = { { dtype, .stride = (cols + padding) * dtype_size(dtype) }, rows, cols };
	size_t page = sysconf(_SC_PAGESIZE), size = (rows - 1) * tensor.view.stride + row_size(&tensor);
	size_t mapped = ROUND_UP(size, page);
	struct error err;

	tensor.mapping = mmap(NULL, mapped + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	expect(tensor.mapping != MAP_FAILED && mprotect(tensor.mapping + page, mapped, PROT_READ | PROT_WRITE) == 0,
	       "cannot map %zu bytes", mapped);
	expect(fixture->backend->device->ops->share_host(fixture->backend->device, tensor.mapping + page, mapped,
							 &tensor.memory, &err) == 0,
	       "share_host: %s", err.message);
	tensor.data = tensor.mapping + page + mapped - size;
	tensor.view.address = tensor.memory.address + mapped - size;

	for (uint32_t row = 0; row < rows; row++)
		memset(tensor_row(&tensor, row), pattern(&tensor), row_size(&tensor) + gap_size(&tensor, row));
	return tensor;
}

void tensor_free(struct fixture *fixture, struct tensor *tensor)
{
	if (!tensor->mapping)
		return;
	fixture->backend->device->ops->release(fixture->backend->device, &tensor->memory);
	munmap(tensor->mapping, tensor->memory.size + 2 * sysconf(_SC_PAGESIZE));
}

void tensor_set_id(const struct tensor *tensor, uint32_t row, uint32_t col, int64_t id)
{
	if (tensor->view.dtype == DTYPE_I64)
		((int64_t *)tensor_row(tensor, row))[col] = id;
	else
		((int32_t *)tensor_row(tensor, row))[col] = (int32_t)id;
}

int64_t tensor_id(const struct tensor *tensor, uint32_t row, uint32_t col)
{
	const void *ids = tensor_row(tensor, row);

	return tensor->view.dtype == DTYPE_I64 ? ((const int64_t *)ids)[col] : ((const int32_t *)ids)[col];
}

static float value_scale(const struct tensor *tensor)
{
	return tensor->view.dtype == DTYPE_F8_E4M3 ? tensor->view.scale : 1;
}

static void set_value(const struct tensor *tensor, uint32_t row, uint32_t col, float value)
{
	enum dtype dtype = tensor->view.dtype;

	value /= value_scale(tensor);
	dtype_from_f32((char *)tensor_row(tensor, row) + col * dtype_size(dtype), dtype, &value, 1);
}

void tensor_set_row(const struct tensor *tensor, uint32_t row, const float *values)
{
	for (uint32_t col = 0; col < tensor->cols; col++)
		set_value(tensor, row, col, values[col]);
}

void tensor_fill_row(const struct tensor *tensor, uint32_t row, float value)
{
	for (uint32_t col = 0; col < tensor->cols; col++)
		set_value(tensor, row, col, value);
}

float *tensor_floats(const struct tensor *tensor)
{
	size_t cols = tensor->cols;
	float *values = allocate(tensor->rows * cols, sizeof *values);

	for (uint32_t row = 0; row < tensor->rows; row++)
		dtype_to_f32(values + row * cols, tensor_row(tensor, row), tensor->view.dtype, cols);
	for (size_t i = 0; i < tensor->rows * cols; i++)
		values[i] *= value_scale(tensor);
	return values;
}

static void randomize_values(struct fixture *fixture, const struct tensor *tensor)
{
	float *values = allocate(tensor->cols, sizeof *values);

	for (uint32_t row = 0; row < tensor->rows; row++) {
		random_fill(values, tensor->cols, 1, &fixture->random);
		tensor_set_row(tensor, row, values);
	}
	free(values);
}

static void randomize_ids(struct fixture *fixture, const struct tensor *tensor, uint32_t limit)
{
	for (uint32_t row = 0; row < tensor->rows; row++)
		for (uint32_t col = 0; col < tensor->cols; col++)
			tensor_set_id(tensor, row, col, (int64_t)(random_next(&fixture->random) % limit));
}

void tensor_check_gaps(const struct tensor *tensor, const char *name)
{
	for (uint32_t row = 0; row < tensor->rows; row++) {
		const unsigned char *gap = (unsigned char *)tensor_row(tensor, row) + row_size(tensor);

		for (size_t i = 0; i < gap_size(tensor, row); i++)
			expect(gap[i] == pattern(tensor), "the gap after row %u of %s was written", row, name);
	}
}

/* ---- Requests ---- */

static enum dtype choose_dtype(bool absent, enum dtype given, enum dtype usual)
{
	return absent ? DTYPE_NONE : given != DTYPE_NONE ? given : usual;
}

static void create_tensors(struct fixture *fixture, struct request *request)
{
	const struct layer_desc *desc = fixture->desc;
	const struct request_options *o = &request->options;
	uint32_t hidden = o->op == OP_EXPERTS ? layer_expert_hidden(desc) : desc->hidden;
	bool hashed = o->op != OP_EXPERTS && desc->router.vocabulary;
	const struct {
		struct tensor *tensor;
		enum dtype dtype;
		uint32_t cols;
	} plan[] = {
		{ &request->x, choose_dtype(false, o->x, DTYPE_F32), hidden },
		{ &request->y, choose_dtype(o->op == OP_ROUTE || o->in_place, o->y, DTYPE_F32), hidden },
		{ &request->ids, choose_dtype(o->no_ids, o->ids, DTYPE_I32), o->top_k },
		{ &request->weights, choose_dtype(o->no_weights, o->weights, DTYPE_F32), o->top_k },
		{ &request->token_ids, choose_dtype(!hashed, o->token_ids, DTYPE_I32), 1 },
		{ &request->given_logits, o->given_logits, layer_experts(desc) },
	};

	for (size_t i = 0; i < ARRAY_SIZE(plan); i++)
		*plan[i].tensor = tensor_create(fixture, plan[i].dtype, o->rows, plan[i].cols, o->padding);
	if (o->in_place)
		request->y = request->x;
	request->x.view.scale = o->x_scale;
	request->y.view.scale = o->y_scale;
}

struct request request_create(struct fixture *fixture, struct request_options options)
{
	struct request request = { options };

	if (options.top_k == 0)
		request.options.top_k = fixture->desc->router.top_k;
	create_tensors(fixture, &request);

	randomize_values(fixture, &request.x);
	if (options.op == OP_EXPERTS) {
		randomize_ids(fixture, &request.ids, layer_experts(fixture->desc));
		randomize_values(fixture, &request.weights);
	}
	randomize_ids(fixture, &request.token_ids, fixture->desc->router.vocabulary);
	randomize_values(fixture, &request.given_logits);

	if (options.n_adapters) {
		request.adapters = allocate(options.rows, sizeof(void *));
		for (uint32_t row = 0; row < options.rows; row++)
			request.adapters[row] = options.adapters[row % options.n_adapters].loaded;
	}
	return request;
}

static void forget_run(struct request *request)
{
	free(request->input);
	free(request->used_ids);
	free(request->logits);
	free((void *)request->health.scored);
	free((void *)request->health.probability);
}

void request_free(struct fixture *fixture, struct request *request)
{
	tensor_free(fixture, &request->x);
	if (!request->options.in_place)
		tensor_free(fixture, &request->y);
	tensor_free(fixture, &request->ids);
	tensor_free(fixture, &request->weights);
	tensor_free(fixture, &request->token_ids);
	tensor_free(fixture, &request->given_logits);
	free(request->adapters);
	forget_run(request);
}

static struct view view_from(const struct tensor *tensor, uint32_t row)
{
	struct view view = tensor->view;

	view.address += row * view.stride;
	return view;
}

struct segment request_segment(const struct request *request, uint32_t first_row, uint32_t rows)
{
	return (struct segment){
		.op = request->options.op,
		.rows = rows,
		.top_k = request->options.top_k,
		.x = view_from(&request->x, first_row),
		.y = view_from(&request->y, first_row),
		.ids = view_from(&request->ids, first_row),
		.weights = view_from(&request->weights, first_row),
		.token_ids = view_from(&request->token_ids, first_row),
		.given_logits = view_from(&request->given_logits, first_row),
		.adapters = request->adapters ? request->adapters + first_row : NULL,
		.want_logits = request->options.want_logits,
	};
}

void run_segments(struct fixture *fixture, struct segment *segments, size_t n)
{
	struct error err;

	expect(context_run(fixture->context, fixture->layer, segments, n, &err) == 0, "run: %s", err.message);
}

void run_requests(struct fixture *fixture, struct request *requests, size_t n)
{
	struct segment segments[BATCH_MAX_SEGMENTS];

	for (size_t i = 0; i < n; i++) {
		forget_run(&requests[i]);
		requests[i].input = tensor_floats(&requests[i].x);
		segments[i] = request_segment(&requests[i], 0, requests[i].options.rows);
	}
	run_segments(fixture, segments, n);
	for (size_t i = 0; i < n; i++) {
		size_t rows = segments[i].rows;

		expect(segments[i].used_ids, "run() did not set used_ids");
		requests[i].used_ids = duplicate(segments[i].used_ids, rows * segments[i].top_k, sizeof(int32_t));
		requests[i].logits = duplicate(segments[i].logits, rows * layer_experts(fixture->desc), sizeof(float));
		requests[i].health = segments[i].health;
		requests[i].health.scored = duplicate(segments[i].health.rows ? segments[i].health.scored : NULL,
						      DIV_ROUND_UP(rows, 32), sizeof(uint32_t));
		requests[i].health.probability =
			duplicate(segments[i].health.rows ? segments[i].health.probability : NULL,
				  layer_experts(fixture->desc), sizeof(float));
	}
}

/* ---- Comparison of bits ---- */

struct outputs request_take_outputs(const struct request *request)
{
	const struct tensor *tensors[] = { &request->y, &request->ids, &request->weights };
	size_t n = request->options.op == OP_EXPERTS ? 1 : ARRAY_SIZE(tensors);
	struct outputs outputs = { 0 };
	size_t most = row_size(&request->y) + row_size(&request->ids) + row_size(&request->weights);

	outputs.bytes = allocate(request->options.rows, most);
	for (size_t i = 0; i < n; i++) {
		for (uint32_t row = 0; row < tensors[i]->rows; row++) {
			memcpy(outputs.bytes + outputs.size, tensor_row(tensors[i], row), row_size(tensors[i]));
			memset(tensor_row(tensors[i], row), pattern(tensors[i]), row_size(tensors[i]));
			outputs.size += row_size(tensors[i]);
		}
	}
	return outputs;
}

void request_expect_outputs(const struct request *request, struct outputs expected, const char *circumstance)
{
	struct outputs got = request_take_outputs(request);

	ck_assert_msg(memcmp(got.bytes, expected.bytes, expected.size) == 0, "output bits changed %s", circumstance);
	free(got.bytes);
}
