#include "tests/kernels/reference_math.h"

#include "common/util.h"
#include "tests/kernels/allocate.h"
#include "tests/support/e2m1.h"

double *reference_widen(const float *values, size_t n)
{
	double *wide = allocate(n, sizeof *wide);

	for (size_t i = 0; i < n; i++)
		wide[i] = values[i];
	return wide;
}

static double dot(const double *a, const double *b, size_t n)
{
	double sum = 0;

	for (size_t i = 0; i < n; i++)
		sum += a[i] * b[i];
	return sum;
}

void reference_normalize(const struct layer_desc *layer, const float *norm, double *rows, size_t n)
{
	size_t hidden = layer_expert_hidden(layer);

	for (double *row = rows; norm && row < rows + n * hidden; row += hidden) {
		double size = sqrt(dot(row, row, hidden) / (double)hidden + layer->norm_epsilon);

		for (size_t h = 0; h < hidden; h++)
			row[h] = norm[h] * row[h] / size;
	}
}

void reference_add_bias(const float *biases, uint32_t index, double *rows, size_t n, size_t cols)
{
	for (size_t i = 0; biases && i < n * cols; i++)
		rows[i] += biases[index * cols + i % cols];
}

/* ---- What a quantized matrix does to its input ---- */

static float nearest_e4m3(float value)
{
	return e4m3_to_f32(f32_to_e4m3(value));
}

static float group_scale(const struct rounding *rounding, const double *values, const double *leaning, size_t n)
{
	const double *measured = rounding->kind == ROUNDING_NVFP4 ? leaning : values;
	float amax = ROUNDING_MIN_AMAX;

	for (size_t i = 0; i < n; i++)
		amax = fmaxf(amax, fabsf((float)measured[i]));
	if (rounding->kind == ROUNDING_NVFP4)
		return nearest_e4m3(amax / E2M1_MAX / rounding->scale) * rounding->scale;
	if (rounding->power_of_two)
		return (float)exp2(ceil(log2((double)(amax / E4M3_MAX))));
	return rounding->kind == ROUNDING_E4M3_DYNAMIC ? amax / E4M3_MAX : rounding->scale;
}

/* Rounding is defined in F32. */
static void round_group(const struct rounding *rounding, double *values, const double *leaning, size_t n)
{
	float scale = group_scale(rounding, values, leaning, n);

	for (size_t i = 0; i < n; i++) {
		float scaled = scale == 0 ? 0 : (float)leaning[i] / scale;
		float code = rounding->kind == ROUNDING_NVFP4 ? e2m1_to_f32(f32_to_e2m1(scaled)) : nearest_e4m3(scaled);

		values[i] = isnan(values[i]) ? NAN : code * scale;
	}
}

/* `values` are `inputs` times the input scale. */
static void round_row(const struct rounding *rounding, const double *inputs, double *values, size_t cols, double lean)
{
	size_t group = rounding->kind == ROUNDING_E4M3_STATIC ? cols : rounding->group;
	double typical = sqrt(dot(values, values, cols) / (double)cols);
	double *leaning = allocate(cols, sizeof *leaning);

	for (size_t col = 0; col < cols; col++) {
		leaning[col] = values[col];
		if (lean != 0 && inputs[col] != bf16_to_f32(f32_to_bf16((float)inputs[col])))
			leaning[col] += lean * copysign(fabs(values[col]) + typical, values[col]);
	}
	for (size_t col = 0; col < cols; col += group)
		round_group(rounding, values + col, leaning + col, MIN(group, cols - col));
	free(leaning);
}

static void transform_row(const struct quantization *q, const double *in, size_t cols, double lean, double *out)
{
	double *values = allocate(cols, sizeof *values);

	for (size_t col = 0; col < cols; col++)
		values[col] = in[col] * (q->input_scale ? q->input_scale[col] : 1);
	if (q->rounding.kind != ROUNDING_NONE)
		round_row(&q->rounding, in, values, cols, lean);
	for (size_t col = 0; col < cols; col++)
		out[col] = values[q->input_order ? q->input_order[col] : col];
	free(values);
}

/* ---- Weights ---- */

struct matrix {
	const struct quantization *quantization;
	enum dtype dtype;
	size_t cols, groups;
	uint8_t *codes;
	struct weight_group *numbers;
};

static int matrix_read(const struct matrices *stack, uint32_t index, struct matrix *m, struct error *err)
{
	const struct quantization *q = matrix_quantization(stack, index);
	bool quantized = q->coding != CODING_FLOAT;

	*m = (struct matrix){ q, stack->dtype, stack->cols, quantized ? DIV_ROUND_UP(stack->cols, q->group) : 0 };
	m->codes = allocate(stack->rows * m->cols, quantized ? 1 : dtype_size(stack->dtype));
	m->numbers = allocate(stack->rows * m->groups, sizeof *m->numbers);

	int r = stack->read(stack, index, 0, stack->rows, m->codes, err);
	if (r == 0 && quantized)
		r = stack->read_groups(stack, index, 0, stack->rows, m->numbers, err);
	return r;
}

static void matrix_free(struct matrix *m)
{
	free(m->numbers);
	free(m->codes);
}

static double matrix_weight(const struct matrix *m, size_t row, size_t col)
{
	const struct quantization *q = m->quantization;
	size_t at = row * m->cols + col;
	float value;

	if (q->coding == CODING_FLOAT) {
		dtype_to_f32(&value, m->codes + at * dtype_size(m->dtype), m->dtype, 1);
		return value;
	}

	const struct weight_group *group = &m->numbers[row * m->groups + col / q->group];
	double scale = group->scale, offset = q->has_offsets ? group->offset : 0;

	if (q->coding == CODING_E4M3)
		value = e4m3_to_f32(m->codes[at]);
	else if (q->coding == CODING_E2M1)
		value = e2m1_to_f32(m->codes[at]);
	else if (q->coding == CODING_NL4)
		value = (const float[]){ NL4_VALUES }[m->codes[at]];
	else
		value = (float)(m->codes[at] - (q->asymmetric ? group->zero : fixed_zero(q)));
	if (q->has_multipliers) {
		scale *= group->scale_multiplier;
		offset *= q->has_offsets ? group->offset_multiplier : 0;
	}
	return (value * scale + offset) * q->outer_scale;
}

int reference_multiply(const struct matrices *stack, uint32_t index, const double *in, size_t n, double lean,
		       double *out, struct error *err)
{
	size_t rows = stack->rows, cols = stack->cols;
	double *weights = allocate(cols, sizeof *weights), *transformed = NULL;
	struct matrix matrix;
	int r = matrix_read(stack, index, &matrix, err);

	if (matrix.quantization->coding != CODING_FLOAT) {
		transformed = allocate(n * cols, sizeof *transformed);
		for (size_t i = 0; i < n; i++)
			transform_row(matrix.quantization, in + i * cols, cols, lean, transformed + i * cols);
		in = transformed;
	}
	for (size_t row = 0; row < rows && r == 0; row++) {
		for (size_t col = 0; col < cols; col++)
			weights[col] = matrix_weight(&matrix, row, col);
		for (size_t i = 0; i < n; i++)
			out[i * rows + row] = dot(weights, in + i * cols, cols);
	}
	matrix_free(&matrix);
	free(transformed);
	free(weights);
	return r;
}
