#include "kernels/segment.h"

#include <inttypes.h>
#include <math.h>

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

const char *segment_tensor_name(int tensor)
{
	return roles[tensor].name;
}

static int locate(const struct segment *whole, const struct layer_sizes *sizes, int which,
		  const struct call_tensor *tensor, struct view *ret, struct error *err)
{
	const struct memory *memory = tensor->memory;
	const uint32_t rows = whole->rows, cols = op_columns(whole->op, which, whole->top_k, sizes);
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

static int add_tensor(struct segment *whole, const struct layer_sizes *sizes, int which,
		      const struct call_tensor *tensor, struct error *err)
{
	const unsigned use = op_use(whole->op, which, sizes);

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
	if (!tensor->memory)
		return error_because(err, -ENOENT, REASON_NO_RESOURCE, "this connection has no buffer %" PRIu64,
				     tensor->buffer);
	return whole->rows ? locate(whole, sizes, which, tensor, segment_view(whole, which), err) : 0;
}

/* One chunk's output would overwrite a later chunk's input, so the result would depend on the batching. */
static int check_in_place(const struct segment *whole, struct error *err)
{
	if (whole->y.dtype && whole->y.address == whole->x.address && whole->rows > 1 &&
	    whole->y.stride > whole->x.stride)
		return error_set(err, -EINVAL,
				 "y starts where x does, but its rows are %" PRIu64
				 " bytes apart and those of x %" PRIu64,
				 whole->y.stride, whole->x.stride);
	return 0;
}

int segment_of_call(const struct layer_sizes *sizes, int op, uint64_t rows, uint64_t top_k,
		    const struct call_tensor tensors[N_TENSORS], struct segment *ret, struct error *err)
{
	top_k = top_k ? top_k : sizes->top_k;

	int r = op_check(op, top_k, sizes, err);
	if (r < 0)
		return r;
	if (rows > UINT32_MAX)
		return error_set(err, -EINVAL, "%" PRIu64 " rows are more than the limit of %u", rows, UINT32_MAX);

	*ret = (struct segment){ .op = op, .rows = (uint32_t)rows, .top_k = (uint32_t)top_k };
	for (int which = 0; which < N_TENSORS; which++) {
		r = add_tensor(ret, sizes, which, &tensors[which], err);
		if (r < 0) {
			error_prefix(err, "%s", roles[which].name);
			return r;
		}
	}
	return check_in_place(ret, err);
}

static uint64_t end_of(struct segment *whole, const struct layer_sizes *sizes, int which)
{
	const struct view *view = segment_view(whole, which);

	return view->address + (whole->rows - 1) * view->stride +
	       op_columns(whole->op, which, whole->top_k, sizes) * dtype_size(view->dtype);
}

int segment_check_y_apart(struct segment whole, const struct layer_sizes *sizes, struct error *err)
{
	for (int which = 0; whole.y.dtype && which < N_TENSORS; which++) {
		const struct view *input = segment_view(&whole, which);

		if (input->dtype && (op_use(whole.op, which, sizes) & USE_READ) &&
		    input->address < end_of(&whole, sizes, TENSOR_Y) && whole.y.address < end_of(&whole, sizes, which))
			return error_set(err, -EINVAL, "y overlaps %s, which a prepared call does not allow",
					 roles[which].name);
	}
	return 0;
}

struct segment segment_slice(struct segment whole, uint32_t first_row, uint32_t rows)
{
	for (int tensor = 0; tensor < N_TENSORS; tensor++) {
		struct view *view = segment_view(&whole, tensor);

		view->address += first_row * view->stride;
	}
	whole.rows = rows;
	return whole;
}

const int32_t *segment_find_bad_id(const struct segment *segment, uint32_t n_experts)
{
	const int32_t *end = segment->used_ids + (size_t)segment->rows * segment->top_k;

	for (const int32_t *id = segment->used_ids; id < end; id++)
		if (*id != EXPERT_NONE && (uint32_t)*id >= n_experts)
			return id;
	return NULL;
}

int segment_refuse_id(const struct segment *whole, const struct layer_sizes *sizes, size_t row, size_t slot, int32_t id,
		      struct error *err)
{
	const bool saturated = whole->ids.dtype == DTYPE_I64 && (id == INT32_MIN || id == INT32_MAX);

	if (op_table[whole->op].routes)
		return error_because(err, -ERANGE, REASON_BAD_ID,
				     "token_ids[%zu] is outside the vocabulary, which has 0 to %u", row,
				     sizes->vocabulary - 1);
	return error_because(err, -ERANGE, REASON_BAD_ID,
			     "ids[%zu][%zu] names expert %d%s, but the layer has 0 to %u, and -1 for none", row, slot,
			     id, saturated ? " or beyond" : "", sizes->experts - 1);
}
