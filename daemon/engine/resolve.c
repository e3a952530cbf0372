/* Checks a client's call, and turns its names into addresses. Whatever passes is safe to hand to a back end. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "daemon/engine/executor.h"

enum kind {
	KIND_ACTIVATION,
	KIND_FLOAT,
	KIND_INTEGER,
};

static const char *const kind_dtypes[] = {
	[KIND_ACTIVATION] = "F32, BF16, F16 or F8_E4M3",
	[KIND_FLOAT] = "F32, BF16 or F16",
	[KIND_INTEGER] = "I32 or I64",
};

static const struct tensor_role {
	const char *name;
	enum kind kind;
} roles[N_TENSORS] = {
	[TENSOR_X] = { "x", KIND_ACTIVATION },
	[TENSOR_Y] = { "y", KIND_ACTIVATION },
	[TENSOR_IDS] = { "ids", KIND_INTEGER },
	[TENSOR_WEIGHTS] = { "weights", KIND_FLOAT },
	[TENSOR_TOKEN_IDS] = { "token_ids", KIND_INTEGER },
	[TENSOR_LOGITS] = { "logits", KIND_FLOAT },
};

static int resolve_shape(struct request *request, const struct layer_call *call, struct error *err)
{
	uint64_t top_k = call->top_k ? call->top_k : request->layer->weights->sizes.top_k;

	int r = op_check(call->op, top_k, &request->layer->weights->sizes, err);
	if (r < 0)
		return r;
	if (call->rows > UINT32_MAX)
		return error_set(err, -EINVAL, "%" PRIu64 " rows are more than the limit of %u", call->rows,
				 UINT32_MAX);
	request->whole = (struct segment){ .op = call->op, .rows = (uint32_t)call->rows, .top_k = (uint32_t)top_k };
	return 0;
}

static int locate(const struct request *request, int which, const struct call_tensor *tensor,
		  const struct memory *memory, struct view *ret, struct error *err)
{
	const struct segment *whole = &request->whole;
	const uint32_t rows = whole->rows,
		       cols = op_columns(whole->op, which, whole->top_k, &request->layer->weights->sizes);
	enum dtype dtype = tensor->dtype;
	uint64_t element = dtype_size(dtype), row_bytes = cols * element;
	uint64_t stride = rows > 1 && tensor->row_stride ? tensor->row_stride : cols;
	uint64_t address = memory->address + tensor->offset;

	if (stride < cols)
		return error_set(err, -EINVAL, "a row stride of %" PRIu64 " is less than its %u columns", stride, cols);

	/* The test divides, since a product of numbers that the client chose can overflow. */
	if (tensor->offset > memory->size || row_bytes > memory->size - tensor->offset ||
	    rows - 1 > (memory->size - tensor->offset - row_bytes) / element / stride)
		return error_set(err, -ERANGE,
				 "%u rows of %u %s with stride %" PRIu64 " at offset %" PRIu64
				 " do not fit a buffer of %" PRIu64 " bytes",
				 rows, cols, dtype_name(dtype), stride, tensor->offset, memory->size);
	if (address % element)
		return error_set(err, -EINVAL, "offset %" PRIu64 " is not aligned for %s", tensor->offset,
				 dtype_name(dtype));

	*ret = (struct view){ dtype, address, stride * element, tensor->scale };
	return 0;
}

static int check_dtype(const struct call_tensor *tensor, enum kind kind, struct error *err)
{
	enum dtype dtype = tensor->dtype;
	bool scaled = kind == KIND_ACTIVATION && dtype == DTYPE_F8_E4M3;

	if (kind == KIND_INTEGER ? !dtype_is_integer(dtype) : !dtype_is_float(dtype) && !scaled)
		return error_set(err, -EINVAL, "the dtype is %s (%d), and must be %s", dtype_name(dtype), (int)dtype,
				 kind_dtypes[kind]);
	if (scaled && !(isnormal(tensor->scale) && tensor->scale > 0))
		return error_set(err, -EINVAL, "F8_E4M3 needs a positive, finite scale, not %g", tensor->scale);
	if (!scaled && tensor->scale != 0)
		return error_set(err, -EINVAL, "only F8_E4M3 takes a scale, and the dtype is %s", dtype_name(dtype));
	return 0;
}

static int resolve_tensor(struct request *request, int which, const struct call_tensor *tensor, struct view *ret,
			  struct error *err)
{
	const struct segment *whole = &request->whole;
	const unsigned use = op_use(whole->op, which, &request->layer->weights->sizes);

	if (!tensor->given && (use == USE_READ || use == USE_WRITTEN) && whole->rows)
		return error_set(err, -EINVAL, "missing, and the %s operation needs it%s", op_table[whole->op].name,
				 which == TENSOR_TOKEN_IDS ? " in a hash-routed layer" : "");
	if (!tensor->given || use == USE_IGNORED)
		return 0;
	if (!use)
		return error_set(err, -EINVAL, "the %s operation has no use for it", op_table[whole->op].name);

	int r = check_dtype(tensor, roles[which].kind, err);
	if (r < 0)
		return r;

	const struct client_resource *buffer = request->buffers[which] =
		resource_get(resource_find(request->requester->resources, tensor->buffer));
	if (!buffer || buffer->event)
		return error_because(err, -ENOENT, REASON_NO_RESOURCE, "this connection has no buffer %" PRIu64,
				     tensor->buffer);
	return whole->rows ? locate(request, which, tensor, &buffer->memory, ret, err) : 0;
}

static int resolve_tensors(struct request *request, const struct layer_call *call, struct error *err)
{
	struct segment *whole = &request->whole;

	for (int which = 0; which < N_TENSORS; which++) {
		int r = resolve_tensor(request, which, &call->tensors[which], segment_view(whole, which), err);
		if (r < 0) {
			error_prefix(err, "%s", roles[which].name);
			return r;
		}
	}

	/* One chunk's output would overwrite a later chunk's input, so the result would depend on the batching. */
	if (whole->y.dtype && whole->y.address == whole->x.address && whole->rows > 1 &&
	    whole->y.stride > whole->x.stride)
		return error_set(err, -EINVAL,
				 "y starts where x does, but its rows are %" PRIu64
				 " bytes apart and those of x %" PRIu64,
				 whole->y.stride, whole->x.stride);
	return 0;
}

static int resolve_range(struct request *request, struct model *model, const struct call_adapter *range,
			 uint64_t first_free_row, struct error *err)
{
	struct adapter *adapter;

	int r = model_find_adapter_handle(model, range->handle, &adapter, err);
	if (r < 0)
		return r;
	if (range->first_row > request->whole.rows || range->rows > request->whole.rows - range->first_row)
		return error_set(err, -ERANGE, "%" PRIu64 " rows from row %" PRIu64 " leave a request of %u",
				 range->rows, range->first_row, request->whole.rows);
	if (range->first_row < first_free_row)
		return error_set(err, -EINVAL, "it starts at row %" PRIu64 ", before the one before it ends",
				 range->first_row);
	if (*adapter->unapplied && op_table[request->whole.op].routes)
		return error_set(
			err, -ENOTSUP,
			"adapter %s also updates %s, which the daemon does not apply; run that in the client, and "
			"use the experts operation",
			adapter->entry.source.name, adapter->unapplied);

	const struct backend_adapter *part = adapter->parts[request->layer - model->layers];
	if (part && range->rows && op_table[request->whole.op].runs_experts) {
		adapter->entry.references++;
		request->ranges[request->n_ranges++] =
			(struct adapter_range){ adapter, part, (uint32_t)range->first_row, (uint32_t)range->rows };
	}
	return 0;
}

static int resolve_adapters(struct request *request, struct model *model, const struct layer_call *call,
			    struct error *err)
{
	uint64_t first_free_row = 0;

	if (call->n_adapters > CALL_MAX_ADAPTER_RANGES)
		return error_set(err, -E2BIG, "a request may have %d adapter ranges, not %zu", CALL_MAX_ADAPTER_RANGES,
				 call->n_adapters);
	if (call->n_adapters && !(request->ranges = calloc(call->n_adapters, sizeof *request->ranges)))
		return error_no_memory(err);

	for (size_t i = 0; i < call->n_adapters; i++) {
		int r = resolve_range(request, model, &call->adapters[i], first_free_row, err);
		if (r < 0) {
			error_prefix(err, "adapter range %zu", i);
			return r;
		}
		first_free_row = call->adapters[i].first_row + call->adapters[i].rows;
	}
	return 0;
}

static int resolve_options(struct request *request, const struct layer_call *call, struct error *err)
{
	const double alpha = request->result.load_balance_alpha = call->load_balance_alpha;

	if (!isfinite(alpha) || alpha < 0)
		return error_set(err, -EINVAL, "load_balance_alpha is %g, and must be finite and at least 0", alpha);
	if (call->priority < PRIORITY_LOW || call->priority > PRIORITY_HIGH)
		return error_set(err, -ENOTSUP, "unknown priority %d; they are -1, 0 and 1", call->priority);
	request->priority = call->priority;

	request->deadline_ns = NEVER;
	if (call->deadline_us && call->deadline_us < (NEVER - request->arrived_ns) / NS_PER_US)
		request->deadline_ns = request->arrived_ns + call->deadline_us * NS_PER_US;
	if (!call->ready_event)
		return 0;

	request->event = resource_get(resource_find(request->requester->resources, call->ready_event));
	if (!request->event || !request->event->event)
		return error_because(err, -ENOENT, REASON_NO_RESOURCE, "this connection has no event %" PRIu64,
				     call->ready_event);
	return 0;
}

int request_resolve(struct request *request, const struct layer_call *call, struct error *err)
{
	int r = catalog_find_handle(request->requester->executor->catalog, call->model, &request->model, err);
	if (r != 0)
		return r;
	request->model->entry.references++;
	r = model_find_layer(request->model, call->layer, &request->layer, err);
	if (r == 0)
		r = resolve_shape(request, call, err);
	if (r == 0)
		r = resolve_tensors(request, call, err);
	if (r == 0)
		r = resolve_adapters(request, request->model, call, err);
	return r < 0 ? r : resolve_options(request, call, err);
}
