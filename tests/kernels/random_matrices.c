#include "tests/kernels/random_matrices.h"

#include <math.h>

#include "common/util.h"
#include "tests/kernels/allocate.h"

#define CHUNK_VALUES 256
#define NEGATIVE_SCALE_ONE_IN 8
#define ZERO_SCALE_ONE_IN 61
#define TYPICAL_INPUT_LIMIT 16.0f
#define TYPICAL_MULTIPLIER 64

/* SplitMix64. */
uint64_t random_next(uint64_t *state)
{
	uint64_t z = *state += UINT64_C(0x9e3779b97f4a7c15);

	z = (z ^ z >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
	z = (z ^ z >> 27) * UINT64_C(0x94d049bb133111eb);
	return z ^ z >> 31;
}

void random_fill(float *out, size_t n, float deviation, uint64_t *state)
{
	float scale = deviation * sqrtf(3) * 0x1p-31f;

	for (size_t i = 0; i < n; i++)
		out[i] = (float)(int32_t)random_next(state) * scale;
}

static float random_factor(uint64_t *state)
{
	return 1 + (float)(int32_t)random_next(state) * 0x1p-32f;
}

/* ---- Pools ---- */

struct random_block {
	struct random_block *next;
	uint64_t data[];
};

void *random_pool_allocate(struct random_pool *pool, size_t size)
{
	struct random_block *block = allocate(1, sizeof *block + size);

	block->next = pool->blocks;
	pool->blocks = block;
	return block->data;
}

void random_pool_free(struct random_pool *pool)
{
	while (pool->blocks) {
		struct random_block *block = pool->blocks;

		pool->blocks = block->next;
		free(block);
	}
}

float *random_vector(struct random_pool *pool, size_t n, float deviation)
{
	float *vector = random_pool_allocate(pool, n * sizeof *vector);

	random_fill(vector, n, deviation, &pool->state);
	return vector;
}

float *random_factors(struct random_pool *pool, size_t n)
{
	float *factors = random_pool_allocate(pool, n * sizeof *factors);

	for (size_t i = 0; i < n; i++)
		factors[i] = random_factor(&pool->state);
	return factors;
}

/* ---- Weights ---- */

static uint64_t row_state(const struct matrices *stack, uint32_t index, uint32_t row)
{
	uint64_t key = *(const uint64_t *)stack->source ^ ((uint64_t)index << 32 | row);

	return random_next(&key);
}

static int check_rows(const struct matrices *stack, uint32_t first_row, uint32_t n_rows, struct error *err)
{
	if ((uint64_t)first_row + n_rows > stack->rows)
		return error_set(err, -ERANGE, "%u rows from row %u leave a matrix of %u", n_rows, first_row,
				 stack->rows);
	return 0;
}

/* The root mean square of code - zero. */
static float code_deviation(const struct quantization *q)
{
	static const float deviations[] = {
		[CODING_E4M3] = 256,   [CODING_UINT8] = 74,    [CODING_UINT4] = 4.6f,
		[CODING_E2M1] = 2.9f,  [CODING_UINT2] = 1.2f,  [CODING_UINT3] = 2.3f,
		[CODING_UINT5] = 9.2f, [CODING_UINT6] = 18.5f, [CODING_NL4] = 68,
	};

	return deviations[q->coding] * (q->asymmetric ? sqrtf(2) : 1);
}

static void fill_floats(char *out, enum dtype dtype, size_t cols, float deviation, uint64_t *state)
{
	for (size_t col = 0; col < cols; col += CHUNK_VALUES) {
		size_t n = MIN(CHUNK_VALUES, cols - col);
		float values[CHUNK_VALUES];

		random_fill(values, n, deviation, state);
		dtype_from_f32(out + col * dtype_size(dtype), dtype, values, n);
	}
}

static void fill_bits(uint8_t *out, size_t cols, uint8_t mask, uint64_t *state)
{
	uint64_t bits = 0;

	for (size_t col = 0; col < cols; col++) {
		bits = col % sizeof bits ? bits >> 8 : random_next(state);
		out[col] = bits & mask;
	}
}

static int read_rows(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows, void *out,
		     struct error *err)
{
	const struct quantization *q = matrix_quantization(stack, index);
	size_t cols = stack->cols, row_size = cols * (q->coding == CODING_FLOAT ? dtype_size(stack->dtype) : 1);
	int r = check_rows(stack, first_row, n_rows, err);

	for (uint32_t i = 0; i < n_rows && r == 0; i++) {
		uint64_t state = row_state(stack, index, first_row + i);
		void *row = (char *)out + i * row_size;

		if (q->coding == CODING_FLOAT)
			fill_floats(row, stack->dtype, cols, 1 / sqrtf((float)cols), &state);
		else if (q->coding == CODING_E4M3)
			fill_floats(row, DTYPE_F8_E4M3, cols, code_deviation(q), &state);
		else
			fill_bits(row, cols, (1 << coding_bits(q->coding)) - 1, &state);
	}
	return r;
}

struct matrices random_stack(struct random_pool *pool, enum dtype dtype, uint32_t rows, uint32_t cols)
{
	uint64_t *seed = random_pool_allocate(pool, sizeof *seed);

	*seed = random_next(&pool->state);
	return (struct matrices){ dtype == DTYPE_NONE ? DTYPE_BF16 : dtype, rows, cols, .read = read_rows,
				  .source = seed };
}

/* ---- Quantization ---- */

/* Times the outer scale. */
static float typical_scale(const struct quantization *q, uint32_t cols)
{
	return 1 / sqrtf((float)cols) / code_deviation(q);
}

static float random_scale(enum scale_type type, float typical, uint64_t *state)
{
	static const enum dtype dtypes[] = {
		[SCALE_F32] = DTYPE_F32,
		[SCALE_F16] = DTYPE_F16,
		[SCALE_BF16] = DTYPE_BF16,
		[SCALE_E4M3] = DTYPE_F8_E4M3,
	};
	float scale = typical * random_factor(state), stored;
	uint64_t dice = random_next(state);

	if (type == SCALE_E8M0)
		return ldexpf(1, ilogbf(scale * sqrtf(2)));
	if (dice % ZERO_SCALE_ONE_IN == 0)
		return 0;
	dtype_from_f32(&stored, dtypes[type], &scale, 1);
	dtype_to_f32(&scale, &stored, dtypes[type], 1);
	return dice % NEGATIVE_SCALE_ONE_IN ? scale : -scale;
}

/* The offset nearly centres the codes, as in a real file, so a kernel must survive the cancellation. Multipliers take
 * every value of their type. */
static struct weight_group random_group(const struct quantization *q, float typical,
					const struct weight_group *first_of_supergroup, uint64_t *state)
{
	const float middle = (float)((1 << coding_bits(q->coding)) - 1) / 2;
	struct weight_group group = { random_scale(q->scale_type,
						   typical / (q->has_multipliers ? TYPICAL_MULTIPLIER : 1), state) };

	if (q->asymmetric)
		group.zero = random_next(state) % (q->coding == CODING_UINT4 ? 17 : 256);
	if (q->has_offsets)
		group.offset = f16_to_f32(f32_to_f16(-middle * group.scale * (0.875f + random_factor(state) / 8)));
	if (first_of_supergroup)
		group = *first_of_supergroup;
	if (q->has_multipliers) {
		group.scale_multiplier = (int8_t)random_next(state);
		group.offset_multiplier = (int8_t)(group.scale_multiplier ^ random_next(state) % 4);
	}
	return group;
}

static int read_groups(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows,
		       struct weight_group *out, struct error *err)
{
	const struct quantization *q = matrix_quantization(stack, index);

	if (q->coding == CODING_FLOAT)
		return error_set(err, -EINVAL, "matrix %u has no scales", index);

	size_t groups = DIV_ROUND_UP(stack->cols, q->group);
	float typical = typical_scale(q, stack->cols) / q->outer_scale;
	int r = check_rows(stack, first_row, n_rows, err);

	for (uint32_t i = 0; i < n_rows && r == 0; i++) {
		uint64_t state = ~row_state(stack, index, first_row + i);

		for (size_t group = 0; group < groups; group++, out++) {
			const size_t within = q->has_multipliers ? group % (SUPERGROUP / q->group) : 0;

			*out = random_group(q, typical, within ? out - within : NULL, &state);
		}
	}
	return r;
}

static const uint32_t *random_order(struct random_pool *pool, uint32_t n)
{
	uint32_t *order = random_pool_allocate(pool, n * sizeof *order);

	for (uint32_t i = 0; i < n; i++) {
		uint32_t other = random_next(&pool->state) % (i + 1);

		order[i] = order[other];
		order[other] = i;
	}
	return order;
}

static struct rounding random_rounding(struct random_pool *pool, const struct random_format *format, uint32_t cols)
{
	float scale = TYPICAL_INPUT_LIMIT * random_factor(&pool->state) / E4M3_MAX;

	if (format->rounding == ROUNDING_E4M3_STATIC)
		return (struct rounding){ format->rounding, .scale = scale };
	if (format->rounding == ROUNDING_E4M3_DYNAMIC)
		return (struct rounding){ format->rounding, format->rounding_group ? format->rounding_group : cols,
					  .power_of_two = format->power_of_two };
	if (format->rounding == ROUNDING_NVFP4)
		return (struct rounding){ format->rounding, 16, scale / E2M1_MAX };
	return (struct rounding){ ROUNDING_NONE };
}

/* Even CODING_FLOAT gets every field that the format asks for, which a back end must then ignore. */
static struct quantization describe(struct random_pool *pool, const struct random_format *format, uint32_t cols)
{
	struct quantization q = {
		.coding = format->coding,
		.scale_type = format->scale_type,
		.group = format->group ? format->group : cols,
		.asymmetric = format->asymmetric,
		.outer_scale = 1,
		.has_offsets = format->has_offsets,
		.has_multipliers = format->has_multipliers,
	};

	/* As in NVFP4, it leaves the other scales in the hundreds. */
	if (format->outer_scale || format->scale_type == SCALE_E4M3)
		q.outer_scale =
			(q.coding == CODING_FLOAT ? 1 : typical_scale(&q, cols)) * random_factor(&pool->state) / 128;
	if (format->input_scale)
		q.input_scale = random_factors(pool, cols);
	if (format->input_order)
		q.input_order = random_order(pool, cols);
	q.rounding = random_rounding(pool, format, cols);
	return q;
}

struct quantization *random_quantize(struct random_pool *pool, struct matrices *stack, uint32_t count,
				     const struct random_format *formats, size_t n_formats, size_t first)
{
	struct quantization *all = random_pool_allocate(pool, count * sizeof *all);

	for (uint32_t i = 0; i < count; i++)
		all[i] = describe(pool, &formats[(first + i) % n_formats], stack->cols);
	stack->quantization = all;
	stack->read_groups = read_groups;
	return all;
}
