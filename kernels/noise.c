#include "kernels/noise.h"

#include "common/util.h"

#define E4M3_UNDER_1 0xb7 /* This mask also leaves no NaN. */

static uint8_t noise_byte(uint32_t seed, uint32_t index)
{
	uint32_t bits = (seed * 0x9e3779b9U + index) * 0x85ebca6bU;

	return (bits ^ bits >> 15) * 0xc2b2ae35U >> 24;
}

float noise_value(uint32_t seed, uint32_t index)
{
	return (float)(noise_byte(seed, index) - 128) / 128;
}

static uint8_t code_mask(enum coding coding)
{
	return coding == CODING_E4M3 ? E4M3_UNDER_1 : (1 << coding_bits(coding)) - 1;
}

static int read_noise(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows, void *out,
		      struct error *err)
{
	const uint32_t seed = (uintptr_t)stack->source, first = (index * stack->rows + first_row) * stack->cols;
	const enum coding coding = matrix_quantization(stack, index)->coding;
	const size_t size = dtype_size(stack->dtype);

	for (uint32_t i = 0; i < n_rows * stack->cols; i++) {
		if (coding == CODING_FLOAT)
			dtype_from_f32((char *)out + i * size, stack->dtype,
				       &(float){ noise_value(seed, first + i) / 8 }, 1);
		else
			((uint8_t *)out)[i] = noise_byte(seed, first + i) & code_mask(coding);
	}
	return 0;
}

static int read_groups(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows,
		       struct weight_group *out, struct error *err)
{
	const struct quantization *q = &stack->quantization[index];
	const uint32_t groups = DIV_ROUND_UP(stack->cols, q->group), first = (index * stack->rows + first_row) * groups;
	const uint32_t seed = (uintptr_t)stack->source + 1, sharing = q->has_multipliers ? SUPERGROUP / q->group : 1;

	for (uint32_t i = 0; i < n_rows * groups; i++) {
		const uint8_t own = noise_byte(seed, first + i), bits = noise_byte(seed, first + i - i % sharing);

		out[i] = (struct weight_group){
			.scale = (float)(q->scale_type == SCALE_E8M0 ? 2 << bits % 3 : 3 + bits % 4) / 4,
			.offset = -(float)((3 + bits / 4 % 4) * code_mask(q->coding)) / 8,
			.scale_multiplier = (int8_t)own,
			.offset_multiplier = (int8_t)(own ^ own / 8),
			.zero = (q->coding == CODING_UINT8 ? 127 : 7) + bits / 128,
		};
	}
	return 0;
}

struct matrices noise_matrices(enum dtype dtype, const struct quantization *quantization, uint32_t rows, uint32_t cols,
			       uintptr_t seed)
{
	return (struct matrices){ dtype, rows, cols, quantization, read_noise, read_groups, (const void *)seed };
}
