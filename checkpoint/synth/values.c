#include "checkpoint/synth/values.h"

#include <math.h>
#include <stdlib.h>

#include "checkpoint/container/gguf_write.h"
#include "checkpoint/container/tensor_write.h"
#include "common/pool.h"
#include "common/util.h"

#define MAX_TENSORS (1 << 19) /* about what the header of one file can list */
#define LEVELS 4096	      /* of a palette, which then fits the L1 cache */
#define DRAWS 4		      /* from one random word */
#define SAMPLE_BLOCKS 64      /* are enough to measure the deviation of a type */

/* Values that are already in their type: drawing from these is several times faster than converting floats. */
struct palette {
	struct palette *next;
	struct values values;
	uint32_t levels[LEVELS]; /* packed, if the type is narrower */
};

/* What a tensor's `data` points to. */
struct tensor_generator {
	const struct palette *palette;
	uint64_t seed;
	char name[];
};

struct tensor_plan {
	uint64_t seed;
	struct pool pool;
	struct palette *palettes;
	size_t count;
	struct tensor_out tensors[MAX_TENSORS]; /* only the part in use takes memory */
};

/* Word `index` of SplitMix64, which needs no state. */
static uint64_t random_word(uint64_t seed, uint64_t index)
{
	uint64_t z = seed + (index + 1) * UINT64_C(0x9e3779b97f4a7c15);

	z = (z ^ z >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
	z = (z ^ z >> 27) * UINT64_C(0x94d049bb133111eb);
	return z ^ z >> 31;
}

static inline void draw(char *out, const char *levels, size_t size, uint64_t word, size_t n)
{
#pragma GCC unroll 4
	for (size_t i = 0; i < n; i++, word /= LEVELS)
		memcpy(out + i * size, levels + word % LEVELS * size, size);
}

/* Inlined, so that `size` is a constant and each copy one instruction. */
static inline __attribute__((always_inline)) void draw_all(char *out, const struct tensor_generator *generator,
							   size_t size, uint64_t word, size_t n)
{
	const char *levels = (const char *)generator->palette->levels;

	for (; n >= DRAWS; n -= DRAWS, out += DRAWS * size)
		draw(out, levels, size, random_word(generator->seed, word++), DRAWS);
	draw(out, levels, size, random_word(generator->seed, word), n);
}

/* `scale` is in the type's own encoding. */
static void make_block(uint8_t *block, const struct values *values, uint64_t seed, const void *scale)
{
	const struct gguf_type *type = values->blocks;
	uint16_t half;

	for (size_t i = 0; i < type->block_bytes; i += sizeof(uint64_t))
		memcpy(block + i, &(uint64_t){ random_word(seed, i) }, MIN(sizeof(uint64_t), type->block_bytes - i));
	memcpy(block + type->scale_at, scale, scale_size(type->quantization.scale_type));
	if (!type->quantization.has_offsets)
		return;
	memcpy(&half, scale, sizeof half);
	half = f32_to_f16(f16_to_f32(half) * values->offset_ratio);
	memcpy(block + type->scale_at + sizeof half, &half, sizeof half);
}

static void draw_blocks(uint8_t *out, const struct tensor_generator *generator, uint64_t first, size_t n)
{
	const struct values *values = &generator->palette->values;
	const size_t size = tensor_type_size(values->type);

	for (size_t i = 0; i < n; i++, out += values->blocks->block_bytes) {
		const uint64_t word = random_word(generator->seed, first + i);

		make_block(out, values, word, (const char *)generator->palette->levels + word % LEVELS * size);
	}
}

/* Measures the root mean square of the weights of random blocks whose scale is 1. */
static float unit_deviation(const struct values *values)
{
	const uint16_t one = values->blocks->quantization.scale_type == SCALE_E8M0 ? 127 : f32_to_f16(1);
	uint8_t block[GGUF_MAX_BLOCK_WEIGHTS]; /* No served type has as many bytes. */
	float weights[GGUF_MAX_BLOCK_WEIGHTS], sum = 0;

	for (uint64_t i = 0; i < SAMPLE_BLOCKS; i++) {
		make_block(block, values, random_word(0, i), &one);
		gguf_dequantize(values->blocks, weights, block, 1);
		for (size_t j = 0; j < values->blocks->block_weights; j++)
			sum += weights[j] * weights[j];
	}
	return sqrtf(sum / (float)(SAMPLE_BLOCKS * values->blocks->block_weights));
}

/* The offset takes away the mean code. A type with multipliers stores it negated. */
struct values block_values(const struct gguf_type *type, float deviation)
{
	const struct quantization *q = &type->quantization;
	const float mean_code = (float)((1 << coding_bits(q->coding)) - 1) / 2;
	struct values values = { "F16", .blocks = type, .offset_ratio = q->has_multipliers ? mean_code : -mean_code };
	const float scale = deviation / unit_deviation(&values);

	if (q->scale_type == SCALE_E8M0)
		return (struct values){ "U8", .base = f32_bits(scale) >> 23, .mask = 1, .blocks = type };
	values.centre = scale;
	values.deviation = scale * SCALE_SPREAD;
	return values;
}

static void fill(const struct tensor_out *tensor, uint64_t first, size_t n, void *out)
{
	const struct tensor_generator *generator = tensor->data;
	const struct values *values = &generator->palette->values;
	size_t size = tensor_type_size(values->type);

	if (values->blocks)
		draw_blocks(out, generator, first, n);
	else if (values->group)
		for (size_t i = 0; i < n; i++)
			((uint32_t *)out)[i] = (first + i) * values->stride % tensor->shape.dims[0] / values->group;
	else if (size == sizeof(uint32_t))
		draw_all(out, generator, sizeof(uint32_t), first / DRAWS, n);
	else if (size == sizeof(uint16_t))
		draw_all(out, generator, sizeof(uint16_t), first / DRAWS, n);
	else
		draw_all(out, generator, sizeof(uint8_t), first / DRAWS, n);
}

static void fill_palette(struct palette *palette)
{
	const struct values *values = &palette->values;
	const enum dtype dtype = dtype_from_name(values->type);
	const size_t size = tensor_type_size(values->type);

	for (int i = 0; i < LEVELS; i++) {
		float real = values->centre + (float)(2 * i + 1 - LEVELS) / LEVELS * sqrtf(3) * values->deviation;
		uint32_t bits = values->base + ((uint32_t)random_word(0, i) & values->mask);
		char *level = (char *)palette->levels + i * size;

		if (dtype_is_float(dtype) || dtype == DTYPE_F8_E4M3)
			dtype_from_f32(level, dtype, &real, 1);
		else
			memcpy(level, &bits, size);
	}
}

static bool are_same(const struct values *a, const struct values *b)
{
	return strcmp(a->type, b->type) == 0 && a->centre == b->centre && a->deviation == b->deviation &&
	       a->base == b->base && a->mask == b->mask && a->group == b->group && a->stride == b->stride &&
	       a->blocks == b->blocks;
}

static const struct palette *palette_for(struct tensor_plan *plan, const struct values *values)
{
	struct palette *palette = plan->palettes;

	while (palette && !are_same(&palette->values, values))
		palette = palette->next;
	if (palette || !(palette = pool_alloc(&plan->pool, 1, sizeof *palette)))
		return palette;
	palette->next = plan->palettes;
	palette->values = *values;
	fill_palette(palette);
	return plan->palettes = palette;
}

struct tensor_plan *tensor_plan_new(uint64_t seed)
{
	struct tensor_plan *plan = calloc(1, sizeof *plan);

	if (plan)
		plan->seed = random_word(seed, 0);
	return plan;
}

void tensor_plan_free(struct tensor_plan *plan)
{
	if (plan)
		pool_free(&plan->pool);
	free(plan);
}

int tensor_plan_add(struct tensor_plan *plan, const char *name, struct tensor_shape shape, struct values values,
		    struct error *err)
{
	if (plan->count == MAX_TENSORS)
		return error_set(err, -EFBIG, "that makes over %d tensors; ask for fewer layers", MAX_TENSORS);

	size_t name_size = strlen(name) + 1;
	struct tensor_generator *generator = pool_alloc(&plan->pool, 1, sizeof *generator + name_size);
	if (!generator || !(generator->palette = palette_for(plan, &values)))
		return error_no_memory(err);
	generator->seed = random_word(plan->seed, plan->count);
	memcpy(generator->name, name, name_size);
	plan->tensors[plan->count++] = (struct tensor_out){
		generator->name, DTYPE_NONE, shape, generator, values.blocks ? values.blocks->name : values.type,
		values.blocks
	};
	return 0;
}

int tensor_plan_write(const struct tensor_plan *plan, const char *path, json_object *keys, uint64_t *ret_bytes,
		      struct error *err)
{
	*ret_bytes = 0;
	for (const struct tensor_out *tensor = plan->tensors; tensor < plan->tensors + plan->count; tensor++)
		*ret_bytes += tensor_out_bytes(tensor);
	if (keys)
		return gguf_write(path, keys, plan->tensors, plan->count, fill, err);
	return safetensors_write_streamed(path, plan->tensors, plan->count, fill, err);
}
