#include "tests/bundle/balanced_layer.h"

#include <math.h>
#include <stdlib.h>

#include "common/hash.h"
#include "common/util.h"
#include "tests/bundle/stopwatch.h"
#include "tests/kernels/allocate.h"
#include "tests/kernels/reference.h"

#define CHOSEN_LOGIT 2.0F
#define TOLERANCE 1.5e-2
#define NAN_BYTE 0xff

/* A prime, so that no two rows of a matrix are alike. */
#define POOL_VALUES 1000003

static uint16_t *random_bf16(size_t n, float deviation)
{
	uint16_t *values = allocate(n, sizeof *values);
	uint64_t random = 1;

	for (size_t i = 0; i < n; i++) {
		float value;

		random_fill(&value, 1, deviation, &random);
		values[i] = f32_to_bf16(value);
	}
	return values;
}

static int read_pool(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows, void *out,
		     struct error *err)
{
	const enum coding coding = matrix_quantization(stack, index)->coding;

	for (size_t i = 0; i < n_rows; i++) {
		size_t start = ((size_t)index * stack->rows + first_row + i) * stack->cols % POOL_VALUES;
		const uint16_t *values = (const uint16_t *)stack->source + start;

		if (coding == CODING_FLOAT) {
			memcpy((uint16_t *)out + i * stack->cols, values, stack->cols * sizeof *values);
			continue;
		}
		for (size_t col = 0; col < stack->cols; col++) /* low bits, and for FP8 the sign too: that is under 2 */
			((uint8_t *)out)[i * stack->cols + col] =
				coding == CODING_E4M3 ? (values[col] & 0x3f) | (values[col] >> 8 & 0x80)
						      : values[col] & ((1 << coding_bits(coding)) - 1);
	}
	return 0;
}

static int read_groups(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows,
		       struct weight_group *out, struct error *err)
{
	for (size_t i = 0; i < (size_t)n_rows * DIV_ROUND_UP(stack->cols, stack->quantization[index].group); i++)
		out[i] = (struct weight_group){ 0x1p-6f, -0x1p-3f, 1, 1 };
	return 0;
}

/* Expert e's logit is value e of the input. */
static int read_identity(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows, void *out,
			 struct error *err)
{
	for (size_t i = 0; i < (size_t)n_rows * stack->cols; i++)
		((uint16_t *)out)[i] = f32_to_bf16(i % stack->cols == first_row + i / stack->cols ? 1 : 0);
	return 0;
}

static void make_layer(struct balanced_layer *b, const struct random_layer_options *shape)
{
	b->desc = random_layer_create(shape);

	struct matrices *stacks[] = { &b->desc->routed.gate, &b->desc->routed.up, &b->desc->routed.down };

	b->pool = random_bf16(POOL_VALUES + MAX(shape->hidden, shape->width) + ARRAY_SIZE(stacks),
			      1 / sqrtf((float)shape->hidden));
	for (size_t i = 0; i < ARRAY_SIZE(stacks); i++) {
		stacks[i]->read = read_pool;
		stacks[i]->read_groups = read_groups;
		stacks[i]->source = b->pool + i;
	}
	b->desc->router.weight.dtype = DTYPE_BF16;
	b->desc->router.weight.read = read_identity;
	must(cuda_layer_load(&b->layer, b->gpu, &b->scratch, b->desc, b->max_rows, &error));
}

static struct memory to_device(const struct balanced_layer *b, const void *data, size_t bytes)
{
	struct memory memory;

	must(gpu_alloc(bytes, &memory, &error));
	must(CUDA_CALL(&error, MemcpyHtoDAsync, memory.address, data, bytes, b->gpu->streams.main));
	must(CUDA_CALL(&error, StreamSynchronize, b->gpu->streams.main));
	return memory;
}

static void from_device(const struct balanced_layer *b, void *data, CUdeviceptr address, size_t bytes)
{
	must(CUDA_CALL(&error, MemcpyDtoHAsync, data, address, bytes, b->gpu->streams.main));
	must(CUDA_CALL(&error, StreamSynchronize, b->gpu->streams.main));
}

/* Balanced routing: the slots go to the experts in turn, by the ids and by the router. */
static void make_tensors(struct balanced_layer *b)
{
	const size_t rows = b->max_rows, values = rows * b->desc->hidden, slots = rows * b->desc->router.top_k;
	uint16_t *x = random_bf16(values, 1);
	int32_t *ids = allocate(slots, sizeof *ids);

	for (size_t row = 0; row < rows; row++)
		memset(x + row * b->desc->hidden, 0, b->desc->routed.count * sizeof *x);
	for (size_t i = 0; i < slots; i++) {
		ids[i] = (int32_t)(i % b->desc->routed.count);
		x[i / b->desc->router.top_k * b->desc->hidden + ids[i]] = f32_to_bf16(CHOSEN_LOGIT);
	}
	b->x = to_device(b, x, values * sizeof *x);
	b->y = to_device(b, x, values * sizeof *x);
	b->ids = to_device(b, ids, slots * sizeof *ids);
	free(ids);
	free(x);
}

static size_t row_bytes(const struct balanced_layer *b)
{
	return b->desc->hidden * sizeof(uint16_t);
}

void balanced_layer_open(struct balanced_layer *b, const struct gpu *gpu, const struct random_layer_options *shape,
			 uint32_t max_rows, enum tactic tactic)
{
	*b = (struct balanced_layer){ gpu, .max_rows = max_rows };
	make_layer(b, shape);
	make_tensors(b);
	cuda_layer_use(&b->layer, tactic_everywhere(tactic));
	b->expected_of_layer = allocate(max_rows, row_bytes(b));
	b->expected_of_experts = allocate(max_rows, row_bytes(b));
	b->fetched = allocate(max_rows, row_bytes(b));
}

void balanced_layer_close(struct balanced_layer *b)
{
	free(b->fetched);
	free(b->expected_of_experts);
	free(b->expected_of_layer);
	gpu_free(&b->ids);
	gpu_free(&b->y);
	gpu_free(&b->x);
	cuda_layer_free(&b->layer, &b->scratch);
	free(b->pool);
	random_layer_free(b->desc);
}

/* Returns whether the routing was balanced. */
static bool run_rows(const struct balanced_layer *b, enum op op, size_t first, uint32_t rows)
{
	const uint32_t top_k = b->desc->router.top_k, last = rows * top_k - 1;
	const size_t id_bytes = top_k * sizeof(int32_t);
	struct segment segment = {
		.op = op,
		.rows = rows,
		.top_k = top_k,
		.x = { DTYPE_BF16, b->x.address + first * row_bytes(b), row_bytes(b) },
		.y = { DTYPE_BF16, b->y.address + first * row_bytes(b), row_bytes(b) },
		.ids = { op == OP_EXPERTS ? DTYPE_I32 : DTYPE_NONE, b->ids.address + first * id_bytes, id_bytes },
	};

	must(cuda_batch_run(b->gpu, &b->scratch, &b->layer, &segment, 1, NULL, &error));
	return segment.used_ids[last] == (int32_t)((first * top_k + last) % b->desc->routed.count);
}

void balanced_layer_run(const struct balanced_layer *b, enum op op, uint32_t rows)
{
	run_rows(b, op, 0, rows);
}

/* Fills y and the scratch with NaN first, so that an earlier result cannot pass for a new one. */
static int compute(const struct balanced_layer *b, enum op op, uint32_t rows, uint32_t batch_rows, uint16_t *out,
		   struct error *err)
{
	CUstream stream = b->gpu->streams.main;
	bool balanced = true;

	must(CUDA_CALL(&error, MemsetD8Async, b->y.address, NAN_BYTE, rows * row_bytes(b), stream));
	must(CUDA_CALL(&error, MemsetD8Async, b->scratch.device.address, NAN_BYTE, b->scratch.device.size, stream));
	must(cuda_scratch_clear(&b->scratch, stream, &error));
	for (uint32_t first = 0; first < rows; first += batch_rows)
		balanced &= run_rows(b, op, first, MIN(batch_rows, rows - first));
	from_device(b, out, b->y.address, rows * row_bytes(b));
	if (!balanced)
		return error_set(err, -EIO, "the routing is not balanced");
	for (size_t i = 0; i < (size_t)rows * b->desc->hidden; i++)
		if (!isfinite(bf16_to_f32(out[i])))
			return error_set(err, -EIO, "row %zu is not finite", i / b->desc->hidden);
	return 0;
}

static int compare_with_reference(const struct balanced_layer *b, struct error *err)
{
	const uint32_t hidden = b->desc->hidden, top_k = b->desc->router.top_k;
	float *x = allocate(hidden, sizeof *x), *y = allocate(hidden, sizeof *y);
	double *exact = allocate(hidden, sizeof *exact);
	int32_t ids[LAYER_MAX_TOP_K];

	from_device(b, b->fetched, b->x.address, row_bytes(b));
	from_device(b, ids, b->ids.address, top_k * sizeof *ids);
	dtype_to_f32(x, b->fetched, DTYPE_BF16, hidden);
	dtype_to_f32(y, b->expected_of_experts, DTYPE_BF16, hidden);
	must(reference_experts(b->desc, x, 1, top_k, ids, NULL, exact, &error));

	const double difference = reference_error(y, exact, hidden);

	free(exact);
	free(y);
	free(x);
	return difference > TOLERANCE ? error_set(err, -EIO, "row 0 is off by %.2g", difference) : 0;
}

int balanced_layer_learn(struct balanced_layer *b, uint32_t batch_rows, struct error *err)
{
	int r = compute(b, OP_LAYER, b->max_rows, batch_rows, b->expected_of_layer, err);

	if (r == 0)
		r = compute(b, OP_EXPERTS, b->max_rows, batch_rows, b->expected_of_experts, err);
	return r < 0 ? r : compare_with_reference(b, err);
}

int balanced_layer_check(struct balanced_layer *b, enum op op, uint32_t rows, uint64_t *hash, struct error *err)
{
	const uint16_t *expected = op == OP_LAYER ? b->expected_of_layer : b->expected_of_experts;

	int r = compute(b, op, rows, rows, b->fetched, err);
	if (r < 0)
		return r;
	for (size_t row = 0; row < rows; row++)
		if (memcmp(b->fetched + row * b->desc->hidden, expected + row * b->desc->hidden, row_bytes(b)) != 0)
			return error_set(err, -EIO, "row %zu has other bits than in a batch of another size", row);
	*hash = hash_add(*hash, b->fetched, rows * row_bytes(b));
	return 0;
}
