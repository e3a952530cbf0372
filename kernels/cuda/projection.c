#include "kernels/cuda/projection.h"

#include <math.h>
#include <stdlib.h>

#include "common/util.h"
#include "kernels/cuda/pack.h"

/* One expert's share of a projection. */
struct expert_source {
	const struct projection_part *parts;
	uint32_t n_parts, expert;
	enum dtype compute;
	image_offset table; /* The projection's struct device_matrix are here. */
};

static const struct quantization *quantization_of(const struct expert_source *source, uint32_t part)
{
	return matrix_quantization(source->parts[part].stack, source->expert);
}

static struct packing packing_for(const struct expert_source *source, uint32_t rows)
{
	return packing_of(quantization_of(source, 0), source->compute, source->n_parts, rows,
			  source->parts->stack->cols);
}

/* The scales follow the tiles. */
static void pack_rows(const struct expert_source *source, uint32_t part, const struct packing *piece, uint8_t *staged,
		      const struct source_rows *rows, uint32_t n, struct packed_facts *facts)
{
	const struct matrices *stack = source->parts[part].stack;
	const struct quantization *q = quantization_of(source, part);
	const uint8_t *values = rows->values;

	for (size_t i = 0; i < n; i++) {
		const uint32_t row = packing_row(piece, part, i);

		if (q->coding == CODING_FLOAT) {
			pack_row(piece, staged, row, values + i * stack->cols * dtype_size(stack->dtype), stack->dtype);
			continue;
		}

		const struct weight_group *groups = rows->groups + i * DIV_ROUND_UP(stack->cols, q->group);

		pack_codes(piece, staged, row, values + i * stack->cols, q->group, groups, facts);
		pack_scales(piece, staged + packing_bytes(piece), row, q->group, groups, facts);
		pack_multipliers(piece, staged, row, groups);
	}
}

/* Rows [first, first + n) of each part; `first` starts a tile. */
static void upload_piece(struct uploader *up, const struct device_matrix *matrix, const struct expert_source *source,
			 uint32_t first, uint32_t n, struct packed_facts *facts)
{
	const struct packing before = packing_for(source, first), piece = packing_for(source, n);
	const uint64_t bytes = packing_bytes(&piece), scale_bytes = packing_scale_bytes(&piece);
	uint8_t *staged = NULL;
	struct source_rows rows;

	for (uint32_t part = 0; part < source->n_parts; part++) {
		if (!upload_read(up, source->parts[part].stack, source->expert, first, n, &rows) ||
		    (part == 0 && !(staged = upload_begin(up, bytes + scale_bytes))))
			return;
		pack_rows(source, part, &piece, staged, &rows, n, facts);
	}
	upload_send(up, source->table + matrix->tiles + packing_bytes(&before), staged, bytes);
	upload_send(up, source->table + matrix->scales + packing_scale_bytes(&before), staged + bytes, scale_bytes);
}

static struct device_matrix upload_matrix(struct uploader *up, const struct expert_source *source)
{
	const uint32_t rows = source->parts->stack->rows;
	const struct packing whole = packing_for(source, rows);
	/* A row takes at most this: as F32, or as the 16-bit rows of two parts. */
	const uint64_t row_bytes = sizeof(float) * whole.k_tiles * PACK_TILE;
	const uint32_t step = ROUND_UP(DIV_ROUND_UP(UPLOAD_PIECE_BYTES, row_bytes), PACK_TILE);
	struct device_matrix matrix = {
		.outer_scale = { quantization_of(source, 0)->outer_scale,
				 quantization_of(source, source->n_parts - 1)->outer_scale },
	};
	struct packed_facts facts = { 0 };

	matrix.tiles = upload_reserve(up, packing_bytes(&whole)) - source->table;
	matrix.scales = upload_reserve(up, packing_scale_bytes(&whole)) - source->table;
	for (uint32_t first = 0; first < rows && upload_is_live(up); first += step)
		upload_piece(up, &matrix, source, first, MIN(step, rows - first), &facts);
	pack_describe(&matrix, &whole, &facts);
	return matrix;
}

static void upload_matrices(struct uploader *up, struct projection *projection, struct expert_source source,
			    uint32_t count)
{
	struct device_matrix *matrices = upload_calloc(up, count, sizeof *matrices);

	projection->matrices = source.table = upload_reserve(up, count * sizeof *matrices);
	for (; matrices && source.expert < count; source.expert++) {
		for (uint32_t part = 0; upload_is_live(up) && part < source.n_parts; part++)
			matrices_read_ahead(source.parts[part].stack, source.expert, count);
		matrices[source.expert] = upload_matrix(up, &source);
		projection->layouts |= 1U << matrices[source.expert].layout;
	}
	upload_copy(up, source.table, matrices, count * sizeof *matrices);
	free(matrices);
}

static image_offset upload_inverse(struct uploader *up, const uint32_t *order, uint32_t cols)
{
	const image_offset to = upload_reserve(up, cols * sizeof *order);
	uint32_t *staged = (uint32_t *)upload_begin(up, cols * sizeof *order);

	for (uint32_t col = 0; staged && col < cols; col++)
		staged[order[col]] = col;
	upload_send(up, to, (uint8_t *)staged, cols * sizeof *order);
	return to;
}

static bool transforms_equal(const struct device_transform *a, const struct device_transform *b)
{
	return a->scale == b->scale && a->columns == b->columns && a->rounding.kind == b->rounding.kind &&
	       a->rounding.group == b->rounding.group && a->rounding.scale == b->rounding.scale &&
	       a->rounding.power_of_two == b->rounding.power_of_two && a->fp8 == b->fp8;
}

static void upload_transforms(struct uploader *up, struct projection *projection, const struct matrices *stack,
			      uint32_t count)
{
	struct device_transform *transforms = upload_calloc(up, count, sizeof *transforms);
	const image_offset table = projection->transforms = upload_reserve(up, count * sizeof *transforms);

	for (uint32_t i = 0; transforms && i < count; i++) {
		const struct quantization *q = matrix_quantization(stack, i);

		if (q->coding == CODING_FLOAT)
			continue;
		if (q->input_scale)
			transforms[i].scale = upload_array(up, q->input_scale, stack->cols * sizeof(float)) - table;
		if (q->input_order)
			transforms[i].columns = upload_inverse(up, q->input_order, stack->cols) - table;
		transforms[i].rounding = q->rounding;
		transforms[i].fp8 = layout_of(q, DTYPE_BF16, stack->cols) == LAYOUT_FP8;
		projection->rounds |= q->rounding.kind != ROUNDING_NONE;
	}
	projection->transforms_alike = true;
	for (uint32_t i = 1; transforms && i < count; i++)
		projection->transforms_alike &= transforms_equal(&transforms[0], &transforms[i]);
	upload_copy(up, table, transforms, count * sizeof *transforms);
	free(transforms);
}

static image_offset upload_biases(struct uploader *up, const struct projection_part *parts,
				  const struct packing *packing, uint32_t count)
{
	const size_t rows = parts->stack->rows, pitch = (size_t)packing->row_tiles * PACK_TILE;
	const image_offset to = upload_reserve(up, count * pitch * sizeof(float));
	float *staged = (float *)upload_begin(up, count * pitch * sizeof(float));

	for (size_t expert = 0; staged && expert < count; expert++)
		for (uint32_t part = 0; part < packing->parts; part++)
			for (size_t row = 0; row < rows; row++)
				staged[expert * pitch + packing_row(packing, part, row)] =
					parts[part].bias[expert * rows + row];
	upload_send(up, to, (uint8_t *)staged, count * pitch * sizeof(float));
	return to;
}

struct projection upload_projection(struct uploader *up, const struct projection_part *parts, uint32_t n_parts,
				    uint32_t count, enum dtype compute)
{
	const struct expert_source first = { parts, n_parts, 0, compute };
	const struct packing packing = packing_for(&first, parts->stack->rows);
	struct projection projection = { .parts = n_parts, .row_tiles = packing.row_tiles, .k_tiles = packing.k_tiles };

	upload_matrices(up, &projection, first, count);
	if (stack_has_transforms(parts->stack, count))
		upload_transforms(up, &projection, parts->stack, count);
	if (parts->bias)
		projection.bias = upload_biases(up, parts, &packing, count);
	return projection;
}
