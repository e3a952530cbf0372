#include "kernels/cuda/pack.h"

#include <math.h>

#include "common/util.h"
#include "kernels/check.h"

#define CHUNK_VALUES 8
#define ROW_CHUNKS (PACK_TILE / CHUNK_VALUES)

/* E4M3's smallest and largest numbers have these biased exponents in BF16. */
#define E4M3_LEAST_EXPONENT 118
#define E4M3_MAX_EXPONENT 135
#define BF16_MAX_EXPONENT 254
#define BF16_FRACTION_BITS 7

/* A span is a power of two, so the scale of a group such as 96 is stored several times. */
static uint8_t span_shift_of(const struct quantization *q, uint32_t cols)
{
	return __builtin_ctz(q->group < cols ? q->group : LAYER_MAX_WIDTH);
}

static bool takes_gguf_layout(const struct quantization *q)
{
	const bool own_coding = q->coding == CODING_UINT5 || q->coding == CODING_UINT6 || q->coding == CODING_NL4;

	return q->has_offsets || q->has_multipliers ||
	       (own_coding && q->scale_type == SCALE_F16 && (q->group == 16 || q->group == 32) &&
		q->rounding.kind == ROUNDING_NONE);
}

enum layout layout_of(const struct quantization *q, enum dtype compute, uint32_t cols)
{
	static const enum layout layouts[N_CODINGS] = {
		[CODING_E4M3] = LAYOUT_E4M3,   [CODING_E2M1] = LAYOUT_E2M1,   [CODING_UINT2] = LAYOUT_UINT4,
		[CODING_UINT3] = LAYOUT_UINT4, [CODING_UINT4] = LAYOUT_UINT4, [CODING_UINT5] = LAYOUT_UINT8,
		[CODING_UINT6] = LAYOUT_UINT8, [CODING_UINT8] = LAYOUT_UINT8, [CODING_NL4] = LAYOUT_UINT8,
	};
	const bool e4m3_input = q->rounding.kind == ROUNDING_E4M3_STATIC || q->rounding.kind == ROUNDING_E4M3_DYNAMIC;

	if (q->coding == CODING_FLOAT)
		return compute == DTYPE_F16 ? LAYOUT_F16 : LAYOUT_BF16;
	if (q->coding == CODING_E4M3 && e4m3_input && !q->input_order && span_shift_of(q, cols) >= INPUT_SPAN_SHIFT)
		return LAYOUT_FP8;
	return takes_gguf_layout(q) ? LAYOUT_GGUF : layouts[q->coding];
}

static struct gguf_format gguf_format_of(const struct quantization *q)
{
	const uint32_t bits = MAX(coding_bits(q->coding), 4), terms = 1 + q->has_offsets;
	const uint32_t multipliers = q->has_multipliers ? PACK_TILE / q->group * terms * PACK_TILE : 0;

	return (struct gguf_format){
		.tile_bytes = PACK_TILE_BYTES(bits) + multipliers,
		.high_bits = bits - 4,
		.zero = fixed_zero(q),
		.group = q->group,
		.terms = terms,
		.has_multipliers = q->has_multipliers,
		.non_linear = q->coding == CODING_NL4,
	};
}

static enum scaling gguf_scaling_of(const struct quantization *q)
{
	static const struct {
		uint8_t high_bits, group, terms;
		bool non_linear;
	} types[] = {
		[SCALING_Q2_K] = { 0, 16, 2 },	       [SCALING_Q3_K] = { 0, 16, 1 }, [SCALING_Q4_K] = { 0, 32, 2 },
		[SCALING_Q5_0] = { 1, 32, 1 },	       [SCALING_Q5_K] = { 1, 32, 2 }, [SCALING_Q6_K] = { 2, 16, 1 },
		[SCALING_IQ4_XS] = { 0, 32, 1, true },
	};
	const struct gguf_format format = gguf_format_of(q);

	for (enum scaling i = SCALING_Q2_K; i < ARRAY_SIZE(types); i++)
		if (types[i].high_bits == format.high_bits && types[i].group == format.group &&
		    types[i].terms == format.terms && types[i].non_linear == format.non_linear)
			return i;
	return SCALING_ANY;
}

enum scaling scaling_of(const struct quantization *q, uint32_t cols)
{
	if (q->coding == CODING_FLOAT)
		return SCALING_LONG;
	if (takes_gguf_layout(q))
		return gguf_scaling_of(q);

	const uint32_t span = 1U << span_shift_of(q, cols);
	const bool rounded = q->rounding.kind != ROUNDING_NONE;

	if (q->coding == CODING_E2M1 && q->scale_type == SCALE_E4M3)
		return rounded ? SCALING_NVFP4_ROUNDED : SCALING_NVFP4;
	if (q->coding == CODING_E2M1 && q->scale_type == SCALE_E8M0 && span >= 32)
		return rounded ? SCALING_MXFP4_ROUNDED : SCALING_MXFP4;
	if (q->coding != CODING_E2M1 && span >= PACK_TILE)
		return SCALING_LONG;
	if (q->coding == CODING_E2M1 || span < 32 || rounded)
		return SCALING_ANY;
	if (q->coding == CODING_E4M3)
		return q->scale_type == SCALE_E8M0 ? SCALING_E8M0 : SCALING_ANY;
	return q->scale_type == SCALE_F16 ? SCALING_F16 : q->scale_type == SCALE_BF16 ? SCALING_BF16 : SCALING_ANY;
}

static bool is_folded(enum scaling scaling)
{
	return scaling >= SCALING_MXFP4 && scaling <= SCALING_NVFP4_ROUNDED;
}

static bool folds_e4m3(const struct packing *packing)
{
	return is_folded(packing->scaling) && packing->format.type == SCALE_E4M3;
}

static struct scale_format format_of(const struct quantization *q, uint32_t cols)
{
	struct scale_format format = {
		.type = q->scale_type,
		.size = scale_size(q->scale_type) * (1 + q->has_offsets),
		.span_shift = span_shift_of(q, cols),
		.has_zeros = q->asymmetric,
	};

	if (takes_gguf_layout(q))
		format.span_shift = __builtin_ctz(q->has_multipliers ? SUPERGROUP : q->group);
	if (is_folded(scaling_of(q, cols)))
		format.span_shift = __builtin_ctz(q->scale_type == SCALE_E8M0 ? 32 : 16);
	return format;
}

/* A code that takes a wider layout keeps its distance from the zero. */
static uint8_t stored_code(const struct quantization *q, enum layout layout, uint32_t code)
{
	static const int8_t levels[] = { NL4_VALUES };

	code %= 1U << coding_bits(q->coding);
	if (layout != LAYOUT_UINT4 && layout != LAYOUT_UINT8)
		return code;
	return (q->coding == CODING_NL4 ? levels[code] : (int)code - fixed_zero(q)) + (1 << (LAYOUT_BITS(layout) - 1));
}

struct packing packing_of(const struct quantization *q, enum dtype compute, uint32_t parts, uint32_t rows,
			  uint32_t cols)
{
	struct packing packing = {
		.layout = layout_of(q, compute, cols),
		.scaling = scaling_of(q, cols),
		.cols = cols,
		.parts = parts,
		.row_tiles = parts * DIV_ROUND_UP(rows, PACK_TILE),
		.k_tiles = DIV_ROUND_UP(cols, PACK_TILE),
	};

	if (q->coding == CODING_FLOAT)
		return packing;
	packing.format = format_of(q, cols);
	if (packing.layout == LAYOUT_GGUF)
		packing.gguf = gguf_format_of(q);
	for (uint32_t code = 0; code < sizeof packing.stored; code++)
		packing.stored[code] = stored_code(q, packing.layout, code);
	return packing;
}

static size_t tile_bytes(const struct packing *packing)
{
	return packing->layout == LAYOUT_GGUF ? packing->gguf.tile_bytes
					      : PACK_TILE_BYTES(LAYOUT_BITS(packing->layout));
}

uint64_t packing_bytes(const struct packing *packing)
{
	return (uint64_t)packing->row_tiles * packing->k_tiles * tile_bytes(packing);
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

	return bits == 8 ? band << 10 | quad << 6 | lower << 2 : band << 10 | quad << 6 | lower;
}

static size_t column_offset(uint32_t bits, uint32_t column)
{
	const uint32_t step = column / FRAGMENT, far = column / 8 % 2, pair = column / 2 % 4, odd = column % 2;

	return bits == 8 ? step / 2 << 9 | pair << 4 | step % 2 << 3 | odd << 1 | far
			 : step / 2 << 9 | pair << 4 | step % 2 << 3 | odd << 2 | far << 1;
}

/* This says where some bits of a code lie in a tile. */
struct field {
	uint16_t byte;
	uint8_t shift;
};

static struct field fragment_field(uint32_t bits, uint32_t row, uint32_t column)
{
	const size_t bit = (row_offset(bits, row) + column_offset(bits, column)) * bits;

	return (struct field){ bit / 8, bit % 8 };
}

/* Fields of `bits` bits fill as many planes, from `first_plane` on. */
static struct field plane_field(uint32_t first_plane, uint32_t bits, uint32_t row, uint32_t column)
{
	const uint32_t lane = row / FRAGMENT * WARP_LANES + row % 8 * 4 + column / 2 % 4;
	const uint32_t along = (column / 8 * 2 + row / 8 % 2) * bits, bit = lane * 32 + column % 2 * 16 + along % 16;

	return (struct field){ (first_plane + along / 16) * PACK_PLANE_BYTES + bit / 8, bit % 8 };
}

static uint8_t *first_tile_of(const struct packing *packing, uint8_t *tiles, uint32_t packed_row)
{
	return tiles + (size_t)(packed_row / PACK_TILE) * packing->k_tiles * tile_bytes(packing);
}

/* Stores `bits` bits of each code, from bit `first` on. */
static void pack_bits(const struct packing *packing, uint8_t *tiles, uint32_t packed_row, const uint8_t *codes,
		      uint32_t first, uint32_t bits)
{
	const size_t pitch = tile_bytes(packing), cols = packing->cols;
	const uint32_t mask = (1U << bits) - 1, row = packed_row % PACK_TILE;
	uint8_t *tile = first_tile_of(packing, tiles, packed_row);
	struct field fields[PACK_TILE];

	for (uint32_t i = 0; i < PACK_TILE; i++)
		fields[i] = packing->layout == LAYOUT_GGUF ? plane_field(first, bits, row, i)
							   : fragment_field(bits, row, i);
	for (size_t col = 0; col < cols; col += PACK_TILE, tile += pitch)
		for (size_t i = 0; i < MIN(cols - col, PACK_TILE); i++)
			tile[fields[i].byte] |= (packing->stored[codes[col + i]] >> first & mask) << fields[i].shift;
}

/* This says where an E2M1 code goes: to a lane's two words, rotated left, and in each only to some bits. */
struct e2m1_field {
	uint16_t byte;
	uint8_t rotation;
	uint32_t masks[2];
};

static struct e2m1_field e2m1_field(uint32_t row, uint32_t column)
{
	const uint32_t pair = column / 8 % 4 * 2 + row / 8 % 2, word = pair / E2M1_PAIRS_IN_WORD;
	const uint32_t first = word == 0 ? UINT32_MAX : word == 1 ? 0 : E2M1_SPARE_BITS;

	return (struct e2m1_field){ fragment_field(4, row, column).byte & ~7U,
				    E2M1_ROTATION(pair) + column % 2 * 16,
				    { first, ~first } };
}

static void put_e2m1(uint8_t *tile, const struct e2m1_field *field, uint32_t code)
{
	const uint32_t bf16 = (code & 8) << 12 | (code & 7) << 6;
	const uint32_t bits = bf16 << field->rotation | bf16 >> (-field->rotation & 31);
	uint32_t *words = (uint32_t *)(tile + field->byte);

	words[0] |= bits & field->masks[0];
	words[1] |= bits & field->masks[1];
}

/* A folded E4M3 scale has no sign and no zero, so the codes of its group are negated or cleared. */
static void pack_e2m1(const struct packing *packing, uint8_t *tiles, uint32_t packed_row, const uint8_t *codes,
		      uint32_t group, const struct weight_group *groups)
{
	uint8_t *first_tile = first_tile_of(packing, tiles, packed_row);
	struct e2m1_field fields[PACK_TILE];

	for (uint32_t i = 0; i < PACK_TILE; i++)
		fields[i] = e2m1_field(packed_row % PACK_TILE, i);
	for (uint32_t first = 0; first < packing->cols; first += FRAGMENT) {
		const float scale = folds_e4m3(packing) ? groups[first / group].scale : 1;
		uint8_t *tile = first_tile + first / PACK_TILE * tile_bytes(packing);

		for (uint32_t col = first; scale != 0 && col < MIN(first + FRAGMENT, packing->cols); col++)
			put_e2m1(tile, &fields[col % PACK_TILE], codes[col] ^ (scale < 0) << 3);
	}
}

void pack_codes(const struct packing *packing, uint8_t *tiles, uint32_t packed_row, const uint8_t *codes,
		uint32_t group, const struct weight_group *groups, struct packed_facts *facts)
{
	if (packing->layout == LAYOUT_E2M1)
		pack_e2m1(packing, tiles, packed_row, codes, group, groups);
	else
		pack_bits(packing, tiles, packed_row, codes, 0,
			  packing->layout == LAYOUT_GGUF ? 4 : LAYOUT_BITS(packing->layout));
	if (packing->gguf.high_bits)
		pack_bits(packing, tiles, packed_row, codes, 4, packing->gguf.high_bits);
	if (packing->layout == LAYOUT_E4M3 || packing->layout == LAYOUT_FP8)
		facts->has_nan |= memchr(codes, 0x7f, packing->cols) || memchr(codes, 0xff, packing->cols);
}

/* Returns a row's place among the 64 scales, zeros, offsets or multipliers of a span. */
static size_t scale_place(uint32_t packed_row)
{
	const size_t row = packed_row % PACK_TILE;

	return row / FRAGMENT * FRAGMENT + row % 8 * 2 + row / 8 % 2;
}

/* Returns the magnitude's BF16 exponent, counted from E4M3's least, and three bits of its fraction. */
static uint8_t folded_e4m3(float scale)
{
	const uint32_t bits = f32_to_bf16(fabsf(scale)) - (E4M3_LEAST_EXPONENT << BF16_FRACTION_BITS);

	return scale == 0 || isnan(scale) ? 0 : bits >> FOLDED_SCALE_SHIFT(SCALE_E4M3);
}

void pack_scales(const struct packing *packing, uint8_t *records, uint32_t packed_row, uint32_t group,
		 const struct weight_group *groups, struct packed_facts *facts)
{
	const struct scale_format *format = &packing->format;
	const size_t at = scale_place(packed_row), size = scale_size(format->type);
	uint8_t *record = records + packed_row / PACK_TILE * spans_of(packing) * record_bytes(packing);

	for (size_t col = 0; col < packing->cols; col += (size_t)1 << format->span_shift) {
		const struct weight_group *own = &groups[col / group];

		if (folds_e4m3(packing))
			record[at] = folded_e4m3(own->scale);
		else
			scales_store(record + at * size, format->type, &own->scale, 1);
		if (packing->gguf.terms == 2)
			scales_store(record + (PACK_TILE + at) * size, format->type, &own->offset, 1);
		if (format->has_zeros)
			record[PACK_TILE * size + at] = own->zero;
		if (format->type == SCALE_E8M0 && !isnan(own->scale))
			facts->largest_scale = MAX(facts->largest_scale, record[at]);
		facts->has_nan |= size == 1 && isnan(own->scale);
		facts->rows_differ =
			facts->rows_differ || memcmp(record + at * size, record + at % 2 * size, size) != 0;
		record += record_bytes(packing);
	}
}

/* A folded scale's factor also makes up E2M1_DEFICIT. Where the largest factor would then overflow, all are made
 * smaller and the outer scale larger. */
static void fold_scales(struct device_matrix *matrix, const struct packed_facts *facts)
{
	const bool e8m0 = matrix->format.type == SCALE_E8M0;
	const int largest = e8m0 ? facts->largest_scale : E4M3_MAX_EXPONENT;
	const int excess = MAX(largest + E2M1_DEFICIT - BF16_MAX_EXPONENT, 0);

	matrix->factor_base = ((e8m0 ? 0 : E4M3_LEAST_EXPONENT) + E2M1_DEFICIT - excess) << BF16_FRACTION_BITS;
	for (size_t i = 0; i < ARRAY_SIZE(matrix->outer_scale); i++)
		matrix->outer_scale[i] = ldexpf(matrix->outer_scale[i], excess);
}

void pack_describe(struct device_matrix *matrix, const struct packing *packing, const struct packed_facts *facts)
{
	const bool e4m3 = packing->layout == LAYOUT_E4M3 || packing->layout == LAYOUT_FP8;

	matrix->format = packing->format;
	matrix->layout = packing->layout;
	matrix->gguf = packing->gguf;
	matrix->scaling = packing->scaling;
	matrix->uniform = e4m3 && packing->format.span_shift >= INPUT_SPAN_SHIFT && !facts->rows_differ;
	if (is_folded(packing->scaling))
		fold_scales(matrix, facts);
	if (facts->has_nan)
		matrix->outer_scale[0] = matrix->outer_scale[1] = NAN;
}

void pack_multipliers(const struct packing *packing, uint8_t *tiles, uint32_t packed_row,
		      const struct weight_group *groups)
{
	const struct gguf_format *format = &packing->gguf;
	const size_t start = PACK_TILE_BYTES(4 + format->high_bits) + scale_place(packed_row);

	for (size_t col = 0; format->has_multipliers && col < packing->cols; col += format->group, groups++) {
		uint8_t *tile = first_tile_of(packing, tiles, packed_row) + col / PACK_TILE * format->tile_bytes;
		int8_t *own = (int8_t *)tile + start + col % PACK_TILE / format->group * format->terms * PACK_TILE;

		own[0] = groups->scale_multiplier;
		if (format->terms == 2)
			own[PACK_TILE] = groups->offset_multiplier;
	}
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

/* Both must have the same coding. */
static bool formats_match(const struct quantization *a, const struct quantization *b, uint32_t cols)
{
	if (takes_gguf_layout(a) || takes_gguf_layout(b))
		return takes_gguf_layout(a) == takes_gguf_layout(b) && a->group == b->group &&
		       a->has_offsets == b->has_offsets && a->has_multipliers == b->has_multipliers;
	return a->scale_type == b->scale_type && a->asymmetric == b->asymmetric &&
	       span_shift_of(a, cols) == span_shift_of(b, cols);
}

static bool matrices_match(const struct quantization *a, const struct quantization *b, uint32_t cols)
{
	if (a->coding == CODING_FLOAT || a->coding != b->coding)
		return a->coding == b->coding;
	return formats_match(a, b, cols) && a->rounding.kind == b->rounding.kind &&
	       a->rounding.group == b->rounding.group && a->rounding.scale == b->rounding.scale &&
	       a->rounding.power_of_two == b->rounding.power_of_two &&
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
