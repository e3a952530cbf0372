/* The packed layouts of a weight matrix, padded with zeros to whole tiles of 64 x 64.
 *
 *	+----+----+----+	The tiles of 64 rows follow each other along K, so a block streams one run of memory,
 *	|  0 |  1 |  2 |	and a tile is copied to shared memory as it lies.
 *	+----+----+----+
 *	|  3 |  4 |  5 |	Gate and up form one matrix where they can: eight rows of gate, the same eight of up,
 *	+----+----+----+	and so on.
 *
 * Floats. A row is eight chunks of 16 bytes, and chunk c of row r lies at r * 128 + (c ^ r % 8) * 16. That is the
 * 128-byte swizzle of wgmma and TMA, and it spreads the eight rows of an ldmatrix over all banks.
 *
 * Codes lie in the order of the instruction's A fragment, so a lane loads two steps and decodes them where they are.
 * With a row's bits named [band:2][lower:1][quad:3] and a column's [step:2][far:1][pair:2][odd:1], the offset is
 *
 *	8 bits, in bytes:	[band:2][step's high bit][quad:3][pair:2][step's low bit][lower][odd][far]
 *	4 bits, in nibbles:	[band:2][step's high bit][quad:3][pair:2][step's low bit][odd][far][lower]
 *
 * E2M1 has the same two words for a lane's two steps, but scatters the codes in them, so that one rotation and one mask
 * put a pair's signs and magnitudes where BF16 has them. The pairs are numbered [step's low bit][far][lower], and `odd`
 * adds 16 to the rotation. Each word has three pairs, and four bits to spare in each half. Those of both words together
 *are the last two pairs. This is the pair that each bit of a half belongs to:
 *
 *	bit		15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
 *	first word	 0  6  7  1  1  1  2  0  0  0  7  7  1  2  2  2
 *	second word	 6  4  4  4  5  3  3  3  6  7  4  5  5  5  3  6
 *
 * A lane's 16 bytes of 8-bit codes are also an A fragment of wgmma for FP8, if K is taken to be in another order. So
 *the tokens of LAYOUT_FP8 get that order too: in each run of 16 columns, [pair:2][odd][far].
 *
 * Scales lie apart, as a record for each span of K in each run of 64 rows: the scales, then any zeros, both in the
 * order [band:2][quad:3][lower:1]. Scales that are folded into E2M1 have spans of 32 for E8M0 and 16 for E4M3. The
 * latter are stored with five bits of exponent and no sign, subnormals or zero; the codes make up for that.
 *
 * A tile of LAYOUT_GGUF has up to three parts:
 *
 *	| four planes of the codes' low four bits | a plane for each further bit | multipliers |
 *
 * A plane has a word for each lane, in the order [band:2][quad:3][pair:2], and `odd` chooses a half of that word. A
 * lane's fields fill its halves plane after plane, in the order [step:2][far][lower]. So a word has a step's low
 * bits, and a warp can load any one step without a bank conflict.
 *
 * Each group has the multipliers of its scales, and then those of any offsets. A record likewise has the scales and
 * then any offsets, and spans a supergroup if there are multipliers. All four are in the order of the scales above.
 */
#pragma once

#include "kernels/cuda/params.h"

struct packing {
	enum layout layout;
	struct scale_format format;
	struct gguf_format gguf;
	enum scaling scaling;
	uint8_t stored[UINT8_MAX + 1]; /* This gives the layout's code for each of the matrix's. */
	uint32_t cols;
	uint32_t parts; /* matrices that are interleaved: 1, or 2 for gate and up */
	uint32_t row_tiles, k_tiles;
};

/* Floats are packed in the compute type. Codes that no layout has take a wider one. */
enum layout layout_of(const struct quantization *q, enum dtype compute, uint32_t cols);

enum scaling scaling_of(const struct quantization *q, uint32_t cols);

/* For `parts` matrices of rows x cols each. */
struct packing packing_of(const struct quantization *q, enum dtype compute, uint32_t parts, uint32_t rows,
			  uint32_t cols);

uint64_t packing_bytes(const struct packing *packing);
uint64_t packing_scale_bytes(const struct packing *packing);

/* Which packed row holds `row` of a part. */
uint32_t packing_row(const struct packing *packing, uint32_t part, uint32_t row);

/* These store one row in zeroed memory. Floats are rounded if `dtype` is not the packing's. */
void pack_row(const struct packing *packing, void *tiles, uint32_t packed_row, const void *values, enum dtype dtype);

/* What only a matrix's numbers show. It starts zeroed. */
struct packed_facts {
	bool has_nan;	       /* The kernels would take it for a number. */
	bool rows_differ;      /* Some pair of scales differs from the first of its record. */
	uint8_t largest_scale; /* This is the largest code among those of E8M0. */
};

/* A tile's rows must come in order, within each part. `group` columns share each of the groups. */
void pack_codes(const struct packing *packing, uint8_t *tiles, uint32_t packed_row, const uint8_t *codes,
		uint32_t group, const struct weight_group *groups, struct packed_facts *facts);
void pack_scales(const struct packing *packing, uint8_t *records, uint32_t packed_row, uint32_t group,
		 const struct weight_group *groups, struct packed_facts *facts);

/* Completes the description of a matrix that has been packed, and that has its outer scales. */
void pack_describe(struct device_matrix *matrix, const struct packing *packing, const struct packed_facts *facts);

/* This does nothing for a matrix that has none. */
void pack_multipliers(const struct packing *packing, uint8_t *tiles, uint32_t packed_row,
		      const struct weight_group *groups);

/* Whether any of the matrices changes its input before it multiplies. */
bool stack_has_transforms(const struct matrices *stack, uint32_t count);

/* Whether each expert's gate and up have one format and one transform, and so can be interleaved. */
bool gate_and_up_match(const struct experts *experts);
