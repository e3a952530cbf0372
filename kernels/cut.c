#include "kernels/cut.h"

#include <stdlib.h>

#include "common/util.h"

/* Scattered rows are picked from runs of so many, since a source may be transposed. */
#define PICK_ROWS 256

/* ---- Planning ---- */

static uint32_t least_multiple(uint32_t a, uint32_t b)
{
	uint32_t multiple = a;

	while (multiple % b)
		multiple += a;
	return multiple;
}

/* A scale for the whole row serves any part of it. */
static bool spans_row(uint32_t group, uint32_t cols)
{
	return group >= cols;
}

static bool rounds_in_groups(const struct quantization *q, uint32_t cols)
{
	return q->rounding.kind == ROUNDING_NVFP4 ||
	       (q->rounding.kind == ROUNDING_E4M3_DYNAMIC && q->rounding.group != cols);
}

/* The columns that no slice may divide; the same for every rank. */
static int find_unit(const struct experts *routed, uint32_t *ret, struct error *err)
{
	*ret = 1;
	for (uint32_t e = 0; e < routed->count; e++) {
		const struct quantization *q = matrix_quantization(&routed->down, e);

		if (q->coding == CODING_FLOAT)
			continue;
		if (!spans_row(q->group, routed->width) && *ret < routed->width)
			*ret = least_multiple(*ret, q->has_multipliers ? SUPERGROUP : q->group);
		if (!rounds_in_groups(q, routed->width))
			continue;
		if (q->input_order)
			return error_set(
				err, -ENOTSUP,
				"cannot split experts whose columns are reordered after their inputs are rounded "
				"in groups; use --activations exact, or --parallel expert");
		*ret = least_multiple(*ret, q->rounding.group);
	}
	return 0;
}

static const uint32_t *order_of(const struct experts *routed, uint32_t expert)
{
	const struct quantization *q = matrix_quantization(&routed->down, expert);

	return q->coding == CODING_FLOAT ? NULL : q->input_order;
}

/* A slice of reordered columns takes the rows that feed it, in its own order, and so needs no reordering. */
static int list_neurons(struct cut *cut, const struct experts *routed, struct error *err)
{
	bool reordered = false;

	for (uint32_t i = 0; i < cut->count; i++)
		reordered |= order_of(routed, cut->experts[i]) != NULL;
	if (!reordered)
		return 0;
	cut->neurons = calloc((size_t)cut->count * cut->width, sizeof *cut->neurons);
	if (!cut->neurons)
		return error_no_memory(err);
	for (size_t i = 0; i < cut->count; i++) {
		const uint32_t *order = order_of(routed, cut->experts[i]);

		for (uint32_t j = 0; j < cut->width; j++)
			cut->neurons[i * cut->width + j] = order ? order[cut->first + j] : cut->first + j;
	}
	return 0;
}

static int plan_slice(struct cut *cut, const struct experts *routed, uint64_t slice, uint32_t slices, struct error *err)
{
	uint32_t unit;

	int r = find_unit(routed, &unit, err);
	if (r < 0)
		return r;

	const uint32_t units = DIV_ROUND_UP(routed->width, unit);
	if (units < slices)
		return error_set(
			err, -EINVAL,
			"cannot split experts of width %u over %u tensor ranks: their columns go in groups of %u, "
			"and there are only %u of those",
			routed->width, slices, unit, units);
	cut->first = units * slice / slices * unit;
	cut->width = MIN(units * (slice + 1) / slices * unit, routed->width) - cut->first;
	return list_neurons(cut, routed, err);
}

int cut_plan(struct cut *cut, const struct layer_desc *desc, const uint16_t *owners, struct rank_grid grid,
	     uint32_t rank, struct error *err)
{
	const struct experts *routed = &desc->routed;

	*cut = (struct cut){ 0, calloc(routed->count, sizeof *cut->experts), 0, routed->width, routed->width };
	if (!cut->experts)
		return error_no_memory(err);
	for (uint32_t e = 0; e < routed->count; e++)
		if (owners[e] == rank / grid.slices)
			cut->experts[cut->count++] = e;
	return grid.slices > 1 ? plan_slice(cut, routed, rank % grid.slices, grid.slices, err) : 0;
}

void cut_free(struct cut *cut)
{
	free(cut->experts);
	free(cut->neurons);
}

static uint32_t neuron_of(const struct cut *cut, size_t index, uint32_t j)
{
	return cut->neurons ? cut->neurons[index * cut->width + j] : cut->first + j;
}

/* ---- Reading ---- */

enum axis {
	AXIS_NONE,
	AXIS_ROWS,	     /* by neuron */
	AXIS_COLUMNS,	     /* from `first` on */
	AXIS_NEURON_COLUMNS, /* of floats */
};

/* The source of a cut stack. */
struct part {
	const struct cut *cut;
	const struct matrices *whole;
	enum axis axis;
};

/* Some rows' weights, or their groups. */
struct rows {
	bool of_groups;
	char *data;
	size_t element_size;
	size_t length; /* Each row has so many elements. */
};

static struct rows rows_of(const struct matrices *stack, uint32_t index, bool of_groups, void *data)
{
	const struct quantization *q = matrix_quantization(stack, index);

	if (of_groups)
		return (struct rows){ true, data, sizeof(struct weight_group),
				      DIV_ROUND_UP(stack->cols, stack->quantization[index].group) };
	return (struct rows){ false, data, q->coding == CODING_FLOAT ? dtype_size(stack->dtype) : 1, stack->cols };
}

static int read_whole(const struct part *part, uint32_t index, uint32_t first_row, uint32_t n_rows,
		      const struct rows *out, struct error *err)
{
	const struct matrices *whole = part->whole;
	const uint32_t expert = part->cut->experts[index];

	return out->of_groups ? whole->read_groups(whole, expert, first_row, n_rows, (void *)out->data, err)
			      : whole->read(whole, expert, first_row, n_rows, out->data, err);
}

static void copy_run(const struct rows *to, size_t at, const struct rows *from, size_t first, size_t n)
{
	memcpy(to->data + at * to->element_size, from->data + first * to->element_size, n * to->element_size);
}

static int pick_rows(const struct part *part, uint32_t index, uint32_t first_row, uint32_t n_rows,
		     const struct rows *out, const struct rows *band, struct error *err)
{
	int r = 0;

	for (uint32_t start = 0; r == 0 && start < part->whole->rows; start += PICK_ROWS) {
		r = read_whole(part, index, start, MIN(PICK_ROWS, part->whole->rows - start), band, err);
		for (uint32_t row = 0; r == 0 && row < n_rows; row++) {
			const uint32_t within = neuron_of(part->cut, index, first_row + row) - start;

			if (within < PICK_ROWS)
				copy_run(out, row * out->length, band, within * band->length, out->length);
		}
	}
	return r;
}

static int pick_columns(const struct part *part, uint32_t index, uint32_t first_row, uint32_t n_rows,
			const struct rows *out, const struct rows *band, struct error *err)
{
	const struct cut *cut = part->cut;
	const uint32_t group = out->of_groups ? part->whole->quantization[cut->experts[index]].group : 1;

	int r = read_whole(part, index, first_row, n_rows, band, err);
	for (size_t row = 0; r == 0 && row < n_rows; row++) {
		if (part->axis == AXIS_COLUMNS)
			copy_run(out, row * out->length, band, row * band->length + cut->first / group, out->length);
		for (uint32_t j = 0; part->axis == AXIS_NEURON_COLUMNS && j < cut->width; j++)
			copy_run(out, row * out->length + j, band, row * band->length + neuron_of(cut, index, j), 1);
	}
	return r;
}

static int read_rows(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows,
		     const struct rows *out, struct error *err)
{
	const struct part *part = stack->source;
	const bool by_rows = part->axis == AXIS_ROWS;

	if (part->axis == AXIS_NONE || n_rows == 0 || (by_rows && !part->cut->neurons))
		return read_whole(part, index, first_row + (by_rows ? part->cut->first : 0), n_rows, out, err);

	struct rows band = rows_of(part->whole, part->cut->experts[index], out->of_groups, NULL);

	band.data = calloc(band.length * (by_rows ? PICK_ROWS : n_rows), band.element_size);
	if (!band.data)
		return error_no_memory(err);

	int r = (by_rows ? pick_rows : pick_columns)(part, index, first_row, n_rows, out, &band, err);
	free(band.data);
	return r;
}

static int read_weights(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows, void *out,
			struct error *err)
{
	const struct rows rows = rows_of(stack, index, false, out);

	return read_rows(stack, index, first_row, n_rows, &rows, err);
}

static int read_groups(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows,
		       struct weight_group *out, struct error *err)
{
	const struct rows rows = rows_of(stack, index, true, out);

	return read_rows(stack, index, first_row, n_rows, &rows, err);
}

static int read_columns(const struct matrices *stack, uint32_t index, struct submatrix wanted, struct buffers *buffers,
			struct columns *ret, struct error *err)
{
	const struct part *part = stack->source;

	wanted.first_row += part->axis == AXIS_ROWS ? part->cut->first : 0;
	wanted.first_col += part->axis == AXIS_COLUMNS ? part->cut->first : 0;
	return part->whole->read_columns(part->whole, part->cut->experts[index], wanted, buffers, ret, err);
}

static void will_read(const struct matrices *stack, uint32_t index)
{
	const struct part *part = stack->source;

	if (part->whole->will_read)
		part->whole->will_read(part->whole, part->cut->experts[index]);
}

static int read_zeros(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows, void *out,
		      struct error *err)
{
	memset(out, 0, (size_t)n_rows * stack->cols * dtype_size(stack->dtype));
	return 0;
}

/* ---- Describing ---- */

/* Of [the layer's experts][length], which may be NULL. */
static const float *cut_vectors(const struct cut *cut, struct pool *pool, const float *values, size_t length,
				bool by_neuron)
{
	const size_t n = by_neuron ? cut->width : length;
	float *out = values ? pool_alloc(pool, cut->count, n * sizeof *out) : NULL;

	for (size_t i = 0; out && i < cut->count; i++)
		for (size_t j = 0; j < n; j++)
			out[i * n + j] = values[cut->experts[i] * length + (by_neuron ? neuron_of(cut, i, j) : j)];
	return out;
}

static void cut_inputs(const struct cut *cut, struct pool *pool, struct quantization *q, size_t index)
{
	float *scale = q->input_scale ? pool_alloc(pool, cut->width, sizeof *scale) : NULL;

	for (uint32_t j = 0; scale && j < cut->width; j++)
		scale[j] = q->input_scale[neuron_of(cut, index, j)];
	q->input_scale = scale;
	q->input_order = NULL;
	if (spans_row(q->group, cut->whole_width))
		q->group = cut->width;
	if (!rounds_in_groups(q, cut->whole_width))
		q->rounding.group = cut->width;
}

static struct matrices cut_stack(const struct cut *cut, struct pool *pool, const struct matrices *whole, enum axis axis)
{
	struct part *part = whole->read ? pool_alloc(pool, 1, sizeof *part) : NULL;
	struct quantization *q = whole->quantization ? pool_alloc(pool, cut->count, sizeof *q) : NULL;

	if (!part)
		return (struct matrices){ 0 };
	*part = (struct part){ cut, whole, cut->width < cut->whole_width ? axis : AXIS_NONE };
	for (size_t i = 0; q && i < cut->count; i++) {
		q[i] = whole->quantization[cut->experts[i]];
		if (part->axis == AXIS_COLUMNS && q[i].coding != CODING_FLOAT)
			cut_inputs(cut, pool, &q[i], i);
	}

	const bool scattered = part->axis == AXIS_NEURON_COLUMNS || (part->axis == AXIS_ROWS && cut->neurons);
	const bool by_columns = whole->read_columns && !scattered;

	return (struct matrices){
		.dtype = whole->dtype,
		.rows = axis == AXIS_ROWS ? cut->width : whole->rows,
		.cols = axis >= AXIS_COLUMNS ? cut->width : whole->cols,
		.quantization = q,
		.read = read_weights,
		.read_groups = read_groups,
		.source = part,
		.will_read = will_read,
		.read_columns = by_columns ? read_columns : NULL,
		.transposed = by_columns && whole->transposed && !cut->neurons,
	};
}

/* The output's bias goes with the first slice, so that it is added once. */
int cut_layer(const struct cut *cut, const struct layer_desc *whole, struct pool *pool, struct layer_desc *ret,
	      struct error *err)
{
	const struct experts *routed = &whole->routed;
	const uint32_t hidden = layer_expert_hidden(whole);

	*ret = (struct layer_desc){
		.hidden = hidden,
		.activation = whole->activation,
		.router = { { DTYPE_BF16, cut->count, hidden, .read = read_zeros },
			    .top_k = 1,
			    .n_groups = 1,
			    .top_groups = 1,
			    .group_leaders = 1 },
		.routed = { cut->count, cut->width },
		.weigh_inputs = whole->weigh_inputs,
		.allow_integer_inputs = whole->allow_integer_inputs,
		.allow_bf16_inputs = whole->allow_bf16_inputs,
		.slots_per_row = whole->router.top_k,
	};
	ret->routed.gate = cut_stack(cut, pool, &routed->gate, AXIS_ROWS);
	ret->routed.up = cut_stack(cut, pool, &routed->up, AXIS_ROWS);
	ret->routed.down = cut_stack(cut, pool, &routed->down, AXIS_COLUMNS);
	ret->routed.gate_bias = cut_vectors(cut, pool, routed->gate_bias, routed->width, true);
	ret->routed.up_bias = cut_vectors(cut, pool, routed->up_bias, routed->width, true);
	ret->routed.down_bias = cut_vectors(cut, pool, cut->first ? NULL : routed->down_bias, hidden, false);
	return pool->failed ? error_no_memory(err) : 0;
}

static void cut_update(const struct cut *cut, struct pool *pool, struct update *out, const struct update *whole,
		       enum axis a, enum axis b)
{
	out->rank = whole->rank;
	if (whole->rank == 0)
		return;
	out->a = cut_stack(cut, pool, &whole->a, a);
	out->b = cut_stack(cut, pool, &whole->b, b);
	out->factor = cut_vectors(cut, pool, whole->factor, 1, false);
}

int cut_adapter(const struct cut *cut, const struct adapter_desc *whole, struct pool *pool, struct adapter_desc *ret,
		struct error *err)
{

	*ret = (struct adapter_desc){ 0 };
	cut_update(cut, pool, &ret->routed.gate, &whole->routed.gate, AXIS_NONE, AXIS_ROWS);
	cut_update(cut, pool, &ret->routed.up, &whole->routed.up, AXIS_NONE, AXIS_ROWS);
	cut_update(cut, pool, &ret->routed.down, &whole->routed.down, AXIS_NEURON_COLUMNS, AXIS_NONE);
	return pool->failed ? error_no_memory(err) : 0;
}
