#include "kernels/cuda/pack.h"

#include <math.h>

#include "common/util.h"
#include "kernels/check.h"

#define CHUNK_VALUES 8
#define ROW_CHUNKS (PACK_TILE / CHUNK_VALUES)

/* A span is a power of two, so the scale of a group such as 96 is stored several times. */
static struct scale_format format_of(const struct quantization *q, uint32_t cols)
{
	if (q->coding == CODING_FLOAT)
		return (struct scale_format){ 0 };
	return (struct scale_format){
		.type = q->scale_type,
		.size = scale_size(q->scale_type),
		.span_shift = __builtin_ctz(q->group < cols ? q->group : LAYER_MAX_WIDTH),
		.has_zeros = q->asymmetric,
	};
}

enum layout layout_of(const struct quantization *q, enum dtype compute, uint32_t cols)
{
	static const enum layout layouts[] = {
		[CODING_E4M3] = LAYOUT_E4M3,
		[CODING_UINT8] = LAYOUT_UINT8,
		[CODING_UINT4] = LAYOUT_UINT4,
		[CODING_E2M1] = LAYOUT_E2M1,
	};
	const bool e4m3_input = q->rounding.kind == ROUNDING_E4M3_STATIC || q->rounding.kind == ROUNDING_E4M3_DYNAMIC;

	if (q->coding == CODING_E4M3 && e4m3_input && !q->input_order &&
	    format_of(q, cols).span_shift >= INPUT_SPAN_SHIFT)
		return LAYOUT_FP8;
	return q->coding != CODING_FLOAT ? layouts[q->coding] : compute == DTYPE_F16 ? LAYOUT_F16 : LAYOUT_BF16;
}

struct packing packing_of(const struct quantization *q, enum dtype compute, uint32_t parts, uint32_t rows,
			  uint32_t cols)
{
	return (struct packing){
		.layout = layout_of(q, compute, cols),
		.format = format_of(q, cols),
		.cols = cols,
		.parts = parts,
		.row_tiles = parts * DIV_ROUND_UP(rows, PACK_TILE),
		.k_tiles = DIV_ROUND_UP(cols, PACK_TILE),
	};
}

uint64_t packing_bytes(const struct packing *packing)
{
	return (uint64_t)packing->row_tiles * packing->k_tiles * PACK_TILE_BYTES(LAYOUT_BITS(packing->layout));
}

static size_t record_bytes(const struct packing *packing)
{
	return (size_t)PACK_TILE * (packing->format.size + packing->format.has_zeros);
}

static size_t spans_of(const struct packing *packing)
{
	return DIV_ROUND_UP((size_t)packing->k_tiles * PACK_TILE, (size_t)1 << packing->format.span_shift);
}

uint64_t packing_scale_bytes(const struct packing *packing)
{
	return packing->row_tiles * spans_of(packing) * record_bytes(packing);
}

uint32_t packing_row(const struct packing *packing, uint32_t part, uint32_t row)
{
	return (row / PACK_GATE_RUN * packing->parts + part) * PACK_GATE_RUN + row % PACK_GATE_RUN;
}

static void swizzle(uint16_t *out, const void *values, uint32_t n, uint32_t row)
{
	const char *in = values;

	if (n < PACK_TILE) {
		for (uint32_t i = 0; i < n; i++)
			memcpy(&out[i ^ (row % ROW_CHUNKS * CHUNK_VALUES)], in + i * sizeof *out, sizeof *out);
		return;
	}
	for (uint32_t chunk = 0; chunk < ROW_CHUNKS; chunk++)
		memcpy(&out[(chunk ^ (row % ROW_CHUNKS)) * CHUNK_VALUES], in + sizeof *out * CHUNK_VALUES * chunk,
		       sizeof *out * CHUNK_VALUES);
}

void pack_row(const struct packing *packing, void *tiles, uint32_t packed_row, const void *values, enum dtype dtype)
{
	const size_t first_tile = (size_t)(packed_row / PACK_TILE) * packing->k_tiles, value_size = dtype_size(dtype);
	const enum dtype packed = packing->layout == LAYOUT_F16 ? DTYPE_F16 : DTYPE_BF16;
	uint16_t *out = (uint16_t *)tiles + (first_tile * PACK_TILE + packed_row % PACK_TILE) * PACK_TILE;

	for (size_t col = 0; col < packing->cols; col += PACK_TILE) {
		const void *in = (const char *)values + col * value_size;
		uint32_t n = MIN(packing->cols - col, PACK_TILE);
		float wide[PACK_TILE];
		uint16_t rounded[PACK_TILE];

		if (dtype != packed) {
			dtype_to_f32(wide, in, dtype, n);
			dtype_from_f32(rounded, packed, wide, n);
			in = rounded;
		}
		swizzle(out + col * PACK_TILE, in, n, packed_row);
	}
}

/* The part of a code's offset that its row gives, and the part that its column does. */
static size_t row_offset(uint32_t bits, uint32_t row)
{
	const uint32_t band = row / FRAGMENT, lower = row / 8 % 2, quad = row % 8;

	return bits == 8 ? band << 10 | quad << 6 | lower << 2 : band << 10 | quad << 7 | lower;
}

static size_t column_offset(uint32_t bits, uint32_t column)
{
	const uint32_t step = column / FRAGMENT, far = column / 8 % 2, pair = column / 2 % 4, odd = column % 2;

	return bits == 8 ? step / 2 << 9 | pair << 4 | step % 2 << 3 | odd << 1 | far
			 : pair << 5 | step << 3 | odd << 2 | far << 1;
}

bool pack_codes(const struct packing *packing, uint8_t *tiles, uint32_t packed_row, const uint8_t *codes)
{
	const uint32_t bits = LAYOUT_BITS(packing->layout), per_byte = bits == 4 ? 2 : 1;
	const size_t start = row_offset(bits, packed_row % PACK_TILE), tile_bytes = PACK_TILE_BYTES(bits);
	const uint32_t shift = start % per_byte * bits, mask = (1U << bits) - 1;
	uint8_t *out = tiles + (size_t)(packed_row / PACK_TILE) * packing->k_tiles * tile_bytes + start / per_byte;
	uint16_t offsets[PACK_TILE];

	for (uint32_t i = 0; i < PACK_TILE; i++)
		offsets[i] = column_offset(bits, i) / per_byte;
	for (size_t col = 0; col < packing->cols; col++)
		out[col / PACK_TILE * tile_bytes + offsets[col % PACK_TILE]] |= (codes[col] & mask) << shift;
	return (packing->layout != LAYOUT_E4M3 && packing->layout != LAYOUT_FP8) ||
	       !(memchr(codes, 0x7f, packing->cols) || memchr(codes, 0xff, packing->cols));
}

bool pack_scales(const struct packing *packing, uint8_t *records, uint32_t packed_row, uint32_t group,
		 const struct weight_group *groups)
{
	const struct scale_format *format = &packing->format;
	const size_t row = packed_row % PACK_TILE, at = row / FRAGMENT * FRAGMENT + row % 8 * 2 + row / 8 % 2;
	uint8_t *record = records + packed_row / PACK_TILE * spans_of(packing) * record_bytes(packing);
	bool numbers = true;

	for (size_t col = 0; col < packing->cols; col += (size_t)1 << format->span_shift) {
		scales_store(record + at * format->size, format->type, &groups[col / group].scale, 1);
		if (format->has_zeros)
			record[(size_t)PACK_TILE * format->size + at] = groups[col / group].zero;
		numbers &= format->size > 1 || !isnan(groups[col / group].scale);
		record += record_bytes(packing);
	}
	return numbers;
}

bool stack_has_transforms(const struct matrices *stack, uint32_t count)
{
	for (uint32_t i = 0; stack->quantization && i < count; i++) {
		const struct quantization *q = &stack->quantization[i];

		if (q->coding != CODING_FLOAT &&
		    (q->input_scale || q->input_order || q->rounding.kind != ROUNDING_NONE))
			return true;
	}
	return false;
}

static bool arrays_match(const void *a, const void *b, size_t size)
{
	return a && b ? memcmp(a, b, size) == 0 : a == b;
}

static bool matrices_match(const struct quantization *a, const struct quantization *b, uint32_t cols)
{
	if (a->coding == CODING_FLOAT || a->coding != b->coding)
		return a->coding == b->coding;
	return a->scale_type == b->scale_type && a->asymmetric == b->asymmetric &&
	       format_of(a, cols).span_shift == format_of(b, cols).span_shift && a->rounding.kind == b->rounding.kind &&
	       a->rounding.group == b->rounding.group && a->rounding.scale == b->rounding.scale &&
	       arrays_match(a->input_scale, b->input_scale, cols * sizeof *a->input_scale) &&
	       arrays_match(a->input_order, b->input_order, cols * sizeof *a->input_order);
}

bool gate_and_up_match(const struct experts *experts)
{
	for (uint32_t i = 0; i < experts->count; i++)
		if (!matrices_match(matrix_quantization(&experts->gate, i), matrix_quantization(&experts->up, i),
				    experts->up.cols))
			return false;
	return true;
}
