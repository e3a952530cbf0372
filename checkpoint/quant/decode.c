#include "checkpoint/quant/decode.h"

#include <stdlib.h>

#include "common/util.h"

#define N_CODES 256

static void list_values(enum coding coding, float values[N_CODES])
{
	static const float e2m1[] = { 0, 0.5f, 1, 1.5f, 2, 3, 4, 6 };

	for (int i = 0; i < N_CODES; i++) {
		const uint8_t code = (uint8_t)i;

		if (coding == CODING_E4M3)
			dtype_to_f32(&values[i], &code, DTYPE_F8_E4M3, 1);
		else if (coding == CODING_E2M1)
			values[i] = code & 8 ? -e2m1[code & 7] : e2m1[code & 7];
		else
			values[i] = code;
	}
}

static void decode_row(const struct quantization *q, const float *values, const uint8_t *codes,
		       const struct weight_group *group, uint32_t cols, float *out)
{
	for (uint32_t first = 0; first < cols; first += q->group, group++) {
		const float zero = q->asymmetric ? group->zero : fixed_zero(q);

		for (uint32_t col = first; col < MIN(first + q->group, cols); col++)
			out[q->input_order ? q->input_order[col] : col] =
				(values[codes[col]] - zero) * group->scale * q->outer_scale;
	}
	for (uint32_t col = 0; q->input_scale && col < cols; col++)
		out[col] *= q->input_scale[col];
}

static int read_decoded(const struct matrices *view, uint32_t index, uint32_t first_row, uint32_t n_rows, void *out,
			struct error *err)
{
	const struct matrices *stored = view->source;
	const struct quantization *q = &stored->quantization[index];
	const size_t cols = stored->cols, per_row = DIV_ROUND_UP(cols, q->group);
	struct weight_group *groups = calloc(n_rows * per_row + 1, sizeof *groups);
	uint8_t *codes = malloc(n_rows * cols + 1);
	float values[N_CODES];

	int r = groups && codes ? stored->read(stored, index, first_row, n_rows, codes, err) : error_no_memory(err);
	if (r == 0)
		r = stored->read_groups(stored, index, first_row, n_rows, groups, err);
	list_values(q->coding, values);
	for (size_t row = 0; r == 0 && row < n_rows; row++)
		decode_row(q, values, codes + row * cols, groups + row * per_row, stored->cols,
			   (float *)out + row * cols);
	free(codes);
	free(groups);
	return r;
}

struct matrices decoded_view(const struct matrices *stored)
{
	return (struct matrices){ DTYPE_F32, stored->rows, stored->cols, .read = read_decoded, .source = stored };
}
