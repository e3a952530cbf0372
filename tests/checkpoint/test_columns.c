/* Reading by columns, judged against reading by rows: as numbers, and as the CPU back end packs them. */
#include <stdlib.h>
#include <unistd.h>

#include "checkpoint/quant/matrix.h"
#include "checkpoint/synth.h"
#include "kernels/cpu/layer.h"
#include "kernels/cut.h"
#include "tests/checkpoint/fixture.h"
#include "tests/checkpoint/suites.h"

#define EXPERTS 2

/* No size is whole panels. Where the format allows it, none is whole runs, groups or stored words either. */
#define ODD "qwen3_moe:301,139,2,1"
#define INTERLEAVED "gpt_oss:301,139,2,1"
#define BLOCKS "qwen3_moe:288,96,2,1"
#define SUPERGROUPS "qwen3_moe:256,512,2,1"

#define N_SAFETENSORS 18 /* These samples come first. */

static const struct {
	const char *shape, *format, *path;
} samples[] = {
	{ INTERLEAVED, "bf16", FOLDER },
	{ INTERLEAVED, "f16", FOLDER },
	{ INTERLEAVED, "f32", FOLDER },
	{ INTERLEAVED, "fp8", FOLDER },
	{ INTERLEAVED, "fp8-channel", FOLDER },
	{ "gpt_oss:288,96,2,1", "mxfp4", FOLDER },
	{ "llama4:301,139,2,1", "bf16", FOLDER },
	{ ODD, "fp8", FOLDER },
	{ ODD, "fp8-tensor", FOLDER },
	{ ODD, "int8", FOLDER },
	{ ODD, "int4", FOLDER },
	{ ODD, "int4-asym", FOLDER },
	{ ODD, "gptq", FOLDER },
	{ ODD, "gptq-act-order", FOLDER },
	{ ODD, "awq", FOLDER },
	{ ODD, "w4a8", FOLDER },
	{ ODD, "mxfp4", FOLDER },
	{ ODD, "nvfp4", FOLDER },
	{ BLOCKS, "Q4_0", "m.gguf" },
	{ BLOCKS, "Q4_1", "m.gguf" },
	{ BLOCKS, "Q5_0", "m.gguf" },
	{ BLOCKS, "Q5_1", "m.gguf" },
	{ BLOCKS, "Q8_0", "m.gguf" },
	{ BLOCKS, "IQ4_NL", "m.gguf" },
	{ BLOCKS, "MXFP4", "m.gguf" },
	{ SUPERGROUPS, "Q2_K", "m.gguf" },
	{ SUPERGROUPS, "Q3_K", "m.gguf" },
	{ SUPERGROUPS, "Q4_K", "m.gguf" },
	{ SUPERGROUPS, "Q5_K", "m.gguf" },
	{ SUPERGROUPS, "Q6_K", "m.gguf" },
	{ SUPERGROUPS, "IQ4_XS", "m.gguf" },
};

static struct opened open_sample(size_t i)
{
	const struct synth_options options = { samples[i].shape, samples[i].format, .layers = 1 };
	struct synth_result result;
	struct error err;

	assert_ok(synth_write(samples[i].path, &options, &result, &err));
	return open_layer(samples[i].path, 0);
}

/* ---- As numbers ---- */

static uint32_t field_at(const struct columns *columns, uint32_t position, uint32_t bits, size_t row)
{
	return line_at(columns->values, position / 8)[row] >> position % 8 & ((1U << bits) - 1);
}

static uint32_t code_at(const struct columns *columns, enum coding coding, size_t row, size_t col)
{
	const uint32_t low = coding_low_bits(coding), high = coding_bits(coding) - low;
	const uint32_t code = field_at(columns, columns->low_bits[col], low, row) ^ columns->flip;

	return high ? code | field_at(columns, columns->high_bits[col], high, row) << low : code;
}

static bool holds_scale(const uint8_t *line, size_t row, enum scale_type type, float scale)
{
	uint32_t stored;

	scales_store(&stored, type, &scale, 1);
	return memcmp(line + row * scale_size(type), &stored, scale_size(type)) == 0;
}

static bool holds_group(const struct columns *columns, const struct quantization *q, struct submatrix part, size_t row,
			size_t col, const struct weight_group *group)
{
	const size_t line = col / q->group - part.first_col / q->group;
	const size_t scale_line = q->has_multipliers ? col / SUPERGROUP - part.first_col / SUPERGROUP : line;

	return holds_scale(line_at(columns->scales, scale_line), row, q->scale_type, group->scale) &&
	       (!q->has_offsets ||
		holds_scale(line_at(columns->offsets, scale_line), row, q->scale_type, group->offset)) &&
	       (!q->asymmetric || line_at(columns->zeros, line)[row] == group->zero) &&
	       (!q->has_multipliers ||
		(int8_t)line_at(columns->scale_multipliers, line)[row] == group->scale_multiplier) &&
	       (!q->has_multipliers || !q->has_offsets ||
		(int8_t)line_at(columns->offset_multipliers, line)[row] == group->offset_multiplier);
}

static void check_part(const struct matrices *stack, uint32_t index, struct submatrix part)
{
	const struct quantization *q = matrix_quantization(stack, index);
	const size_t size = dtype_size(stack->dtype);
	struct weight_group *groups = calloc(stack->cols, sizeof *groups);
	uint8_t *weights = calloc(stack->cols, size);
	struct buffers buffers = { 0 };
	struct columns columns;
	struct error err;
	size_t wrong = 0;

	assert_ok(matrices_read_columns(stack, index, part, &buffers, &columns, &err));
	for (uint32_t row = 0; row < part.n_rows; row++) {
		assert_ok(stack->read(stack, index, part.first_row + row, 1, weights, &err));
		if (q->coding != CODING_FLOAT)
			assert_ok(stack->read_groups(stack, index, part.first_row + row, 1, groups, &err));
		for (size_t i = 0, col = part.first_col; i < part.n_cols; i++, col++)
			if (q->coding == CODING_FLOAT)
				wrong += memcmp(line_at(columns.values, i) + row * size, weights + col * size, size) !=
					 0;
			else
				wrong += code_at(&columns, q->coding, row, i) != weights[col] ||
					 !holds_group(&columns, q, part, row, col, &groups[col / q->group]);
	}
	ck_assert_msg(wrong == 0, "%zu of %u by %u weights from row %u and column %u differ", wrong, part.n_rows,
		      part.n_cols, part.first_row, part.first_col);
	buffers_free(&buffers);
	free(weights);
	free(groups);
}

START_TEST(any_part_has_the_weights_of_its_rows)
{
	struct opened opened = open_sample(_i);
	const struct experts *routed = &opened.layer->desc.routed;
	const struct matrices *stacks[] = { &routed->gate, &routed->up, &routed->down };

	for (size_t i = 0; i < ARRAY_SIZE(stacks); i++) {
		const uint32_t rows = stacks[i]->rows, cols = stacks[i]->cols;

		ck_assert(stacks[i]->read_columns);
		check_part(stacks[i], 0, (struct submatrix){ 3, 37, 37, cols - 42 });
		check_part(stacks[i], 1, (struct submatrix){ rows - 21, 21, 0, cols });
		check_part(stacks[i], 1, (struct submatrix){ rows - 1, 1, cols - 1, 1 });
	}
	close_layer(opened);
}
END_TEST

/* A stack is F32 if its matrices, or those of its gate, have different types. */
START_TEST(narrow_floats_are_widened)
{
	struct opened opened = open_sample(0);
	struct matrices up = opened.layer->desc.routed.up;

	up.dtype = DTYPE_F32;
	check_part(&up, 1, (struct submatrix){ 3, 37, 37, 50 });
	close_layer(opened);
}
END_TEST

/* No published checkpoint interleaves two matrices whose codes or zeros are packed across rows, but a family may. */
START_TEST(every_second_row_of_any_format)
{
	struct opened opened = open_sample(_i);
	struct matrices down = opened.layer->desc.routed.down;
	struct matrix odd_rows = *(const struct matrix *)down.source;

	odd_rows.first_row = 1;
	odd_rows.row_step = 2;
	down.source = &odd_rows;
	down.rows /= 2;
	check_part(&down, 0, (struct submatrix){ 5, down.rows - 5, 0, down.cols });
	close_layer(opened);
}
END_TEST

/* ---- Packed ---- */

static void pack(struct cpu_layer *layer, const struct layer_desc *desc, struct pack_target target)
{
	struct team *team;
	struct error err;

	assert_ok(team_create(2, &team, &err));
	assert_ok(layer_plan(layer, desc, target, &err));
	assert_ok(pages_map(layer->base.bytes, &layer->base.image, &err));
	assert_ok(layer_pack(layer, desc, team, &err));
	team_destroy(team);
}

static bool have_the_same_panels(const struct packed *a, const struct packed *b)
{
	for (uint32_t first = 0; first < a->outputs; first += a->panel_width)
		if (memcmp(packed_panel(a, first), packed_panel(b, first), a->panel_size) != 0)
			return false;
	return true;
}

static void check_packing(struct layer_desc desc, uint32_t lanes, bool integer_inputs)
{
	const struct pack_target target = { .lanes = lanes, .panel_width = 4 * lanes, .takes_bytes = true, .nodes = 1 };
	struct matrices *stacks[] = { &desc.routed.gate, &desc.routed.up, &desc.routed.down };
	struct cpu_layer by_columns, by_rows;

	desc.allow_integer_inputs = integer_inputs;
	pack(&by_columns, &desc, target);
	for (size_t i = 0; i < ARRAY_SIZE(stacks); i++) {
		stacks[i]->read_columns = NULL;
		stacks[i]->transposed = false;
	}
	pack(&by_rows, &desc, target);
	for (enum role role = 0; role < N_ROLES; role++) {
		const struct packed *a = layer_array(&by_columns, by_columns.routed.matrices[role]);
		const struct packed *b = layer_array(&by_rows, by_rows.routed.matrices[role]);

		for (size_t i = 0; i < EXPERTS; i++)
			ck_assert_msg(have_the_same_panels(&a[i], &b[i]), "role %d of expert %zu differs", role, i);
	}
	pages_unmap(&by_columns.base.image);
	pages_unmap(&by_rows.base.image);
}

START_TEST(layers_and_slices_pack_as_their_rows_do)
{
	struct opened opened = open_sample(_i);
	const struct layer_desc *whole = &opened.layer->desc;
	struct layer_desc slice;
	struct pool pool = { 0 };
	struct error err;
	struct cut cut;

	check_packing(*whole, 4, true);
	check_packing(*whole, 16, false);
	assert_ok(cut_plan(&cut, whole, (uint16_t[EXPERTS]){ 0 }, (struct rank_grid){ 1, 2 }, 1, &err));
	assert_ok(cut_layer(&cut, whole, &pool, &slice, &err));
	check_packing(slice, 8, _i % 2);
	pool_free(&pool);
	cut_free(&cut);
	close_layer(opened);
}
END_TEST

START_TEST(a_file_that_is_cut_short_is_an_error)
{
	struct opened opened = open_sample(_i);
	const struct matrices *up = &opened.layer->desc.routed.up;
	struct buffers buffers = { 0 };
	struct columns columns;
	struct error err;

	ck_assert_int_eq(truncate(matrix_tensor(up, 0)->file->path, 100), 0);
	assert_fails(
		matrices_read_columns(up, 0, (struct submatrix){ 0, up->rows, 0, up->cols }, &buffers, &columns, &err),
		"was cut short while it was being read");
	buffers_free(&buffers);
	close_layer(opened);
}
END_TEST

TCase *columns_tests(void)
{
	TCase *tests = tcase_create("columns");

	tcase_add_loop_test(tests, any_part_has_the_weights_of_its_rows, 0, ARRAY_SIZE(samples));
	tcase_add_test(tests, narrow_floats_are_widened);
	tcase_add_loop_test(tests, every_second_row_of_any_format, 0, N_SAFETENSORS);
	tcase_add_loop_test(tests, layers_and_slices_pack_as_their_rows_do, 0, ARRAY_SIZE(samples));
	tcase_add_loop_test(tests, a_file_that_is_cut_short_is_an_error, 0, ARRAY_SIZE(samples));
	return tests;
}
