#include "checkpoint/quant/gguf_rows.h"

#include "common/transpose.h"
#include "common/util.h"

/* ---- By rows ---- */

/* A piece stays in the cache between being read and being unpacked. */
#define PIECE_BYTES (64 << 10)

int gguf_read_weights(const struct tensor *tensor, enum gguf_view view, uint64_t first, uint64_t count, void *out,
		      struct error *err)
{
	const struct gguf_type *type = tensor->gguf_type;
	const uint64_t start = tensor->offset + first / type->block_weights * type->block_bytes;
	const uint64_t blocks = count / type->block_weights;
	uint8_t piece[PIECE_BYTES];

	for (uint64_t done = 0, n; done < blocks; done += n) {
		const uint64_t weights = done * type->block_weights;

		n = MIN(blocks - done, sizeof piece / type->block_bytes);
		int r = file_read(tensor->file, start + done * type->block_bytes, n * type->block_bytes, piece, err);
		if (r < 0)
			return r;
		if (view == GGUF_CODES)
			gguf_unpack_codes(type, (uint8_t *)out + weights, piece, n);
		else if (view == GGUF_GROUPS)
			gguf_unpack_groups(type, (struct weight_group *)out + weights / type->quantization.group, piece,
					   n);
		else
			gguf_dequantize(type, (float *)out + weights, piece, n);
	}
	return 0;
}

/* ---- By columns ---- */

/* The columns of `blocks` count blocks. Returns the position of each column of `part`, or NULL if memory runs out. */
static uint32_t *locate_fields(const struct gguf_type *type, struct gguf_plane plane, uint32_t bits,
			       struct submatrix part, struct submatrix blocks, struct buffers *buffers)
{
	const size_t per_block = type->block_weights;
	const uint32_t block_bits = 8 * type->block_bytes;
	uint32_t *positions = buffers_take(buffers, blocks.n_cols * per_block * sizeof *positions);

	if (!positions)
		return NULL;
	gguf_locate_fields(type, plane, bits, positions);
	for (size_t i = per_block; i < blocks.n_cols * per_block; i++)
		positions[i] = positions[i - per_block] + block_bits;
	return positions + part.first_col % per_block;
}

/* Joins the bytes of the number that each block has at byte `at`. The result's data is NULL if memory runs out. */
static struct lines take_numbers(const struct gguf_type *type, size_t at, struct lines bytes, struct submatrix blocks,
				 struct buffers *buffers)
{
	const size_t size = scale_size(type->quantization.scale_type);
	const struct lines numbers = lines_take(buffers, blocks.n_cols, blocks.n_rows * size);

	for (size_t i = 0; numbers.data && i < blocks.n_cols; i++)
		interleave(line_at(numbers, i), line_at(bytes, i * type->block_bytes + at), bytes.pitch, size,
			   blocks.n_rows, 1);
	return numbers;
}

/* A type with multipliers stores its offset negated, so this turns the sign in the second byte of that F16. */
static void negate_offsets(const struct gguf_type *type, struct lines bytes, struct submatrix blocks)
{
	for (size_t i = 0; i < blocks.n_cols; i++) {
		uint8_t *signs = line_at(bytes, i * type->block_bytes + type->scale_at + 3);

		for (size_t row = 0; row < blocks.n_rows; row++)
			signs[row] ^= 0x80;
	}
}

static bool take_multipliers(const struct gguf_type *type, struct submatrix part, struct submatrix blocks,
			     struct buffers *buffers, struct columns *columns)
{
	const size_t per_block = SUPERGROUP / type->quantization.group;
	const size_t skipped = part.first_col % SUPERGROUP / type->quantization.group;
	const struct lines scales = lines_take(buffers, blocks.n_cols * per_block, blocks.n_rows);
	const struct lines offsets = lines_take(buffers, blocks.n_cols * per_block, blocks.n_rows);

	if (!scales.data || !offsets.data)
		return false;
	for (size_t i = 0; i < blocks.n_cols; i++)
		type->unpack_multipliers(line_at(scales, i * per_block), line_at(offsets, i * per_block),
					 line_at(columns->values, i * type->block_bytes), blocks.n_rows);
	columns->scale_multipliers = (struct lines){ line_at(scales, skipped), scales.pitch };
	columns->offset_multipliers = (struct lines){ line_at(offsets, skipped), offsets.pitch };
	return true;
}

/* Finds the rest of the columns in their `values`, and returns false if memory runs out. */
static bool describe_blocks(const struct gguf_type *type, struct submatrix part, struct submatrix blocks,
			    struct buffers *buffers, struct columns *columns)
{
	const struct quantization *q = &type->quantization;
	const uint32_t low = coding_low_bits(q->coding), high = coding_bits(q->coding) - low;

	columns->flip = type->flip;
	columns->low_bits = locate_fields(type, type->low, low, part, blocks, buffers);
	if (high)
		columns->high_bits = locate_fields(type, type->high, high, part, blocks, buffers);
	columns->scales = take_numbers(type, type->scale_at, columns->values, blocks, buffers);
	if (q->has_offsets && q->has_multipliers)
		negate_offsets(type, columns->values, blocks);
	if (q->has_offsets)
		columns->offsets = take_numbers(type, type->scale_at + 2, columns->values, blocks, buffers);
	return columns->low_bits && (!high || columns->high_bits) && columns->scales.data &&
	       (!q->has_offsets || columns->offsets.data) &&
	       (!q->has_multipliers || take_multipliers(type, part, blocks, buffers, columns));
}

int gguf_read_columns(const struct grid *grid, struct submatrix part, struct buffers *buffers, struct columns *ret,
		      struct error *err)
{
	const struct gguf_type *type = grid->tensor->gguf_type;
	const struct submatrix blocks = submatrix_in_groups(part, type->block_weights);
	const struct submatrix stored = { part.first_row, part.n_rows, blocks.first_col * type->block_weights,
					  blocks.n_cols * type->block_weights };

	int r = grid_read_bytes(grid, stored, buffers, &ret->values, err);
	if (r == 0 && !describe_blocks(type, part, blocks, buffers, ret))
		r = error_no_memory(err);
	return r;
}
