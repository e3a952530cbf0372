#include "kernels/cpu/pack.h"

#include <math.h>
#include <stdatomic.h>

#include "common/transpose.h"

/* Sources like to be read by the megabyte, but all threads' staging together must stay small beside the weights. */
#define STAGING_MAX_SIZE ((size_t)2 << 20)
#define STAGING_SHARE 16

/* A whole number of any family's panels. */
#define PIECE_UNIT 64

static bool is_left_out(const struct recipe *recipe, uint32_t index)
{
	return recipe->factor && recipe->factor[index] == 0;
}

/* ---- Placing ---- */

/* An input that is rounded to NVFP4 is made of small integers anyway. */
static uint32_t choose_dot_group(const struct packed *packed, const struct quantization *q,
				 const struct pack_target *target)
{
	if (!target->takes_bytes || q->coding == CODING_E4M3)
		return 0;
	if (q->rounding.kind == ROUNDING_NVFP4 && !q->input_order)
		return q->rounding.group;
	if (q->rounding.kind != ROUNDING_NONE || !target->allow_integer_inputs)
		return 0;
	return MIN(packed->group, RUN_INPUTS);
}

static struct head_layout place_head(const struct packed *packed, const struct quantization *q)
{
	const uint32_t bytes = packed->block / packed->group * packed->panel_width;
	const uint32_t scales = (q->has_multipliers ? packed->panel_width : bytes) * scale_size(q->scale_type);
	struct head_layout head = { .size = scales };
	const struct {
		bool present;
		uint32_t *offset, size;
	} arrays[] = {
		{ q->has_offsets, &head.offsets, scales },
		{ q->asymmetric, &head.zeros, bytes },
		{ q->has_multipliers, &head.scale_multipliers, bytes },
		{ q->has_multipliers && q->has_offsets, &head.offset_multipliers, bytes },
	};

	for (size_t i = 0; i < ARRAY_SIZE(arrays); i++) {
		if (arrays[i].present) {
			*arrays[i].offset = head.size;
			head.size += arrays[i].size;
		}
	}
	return head;
}

/* A group that is not whole runs, such as one of 48, becomes several groups of 16 with the same numbers. */
static void place_quantization(struct packed *packed, const struct quantization *q, const struct pack_target *target,
			       struct arena *arena)
{
	if (q->group < packed->inputs)
		packed->group = q->group % RUN_INPUTS ? RUN_INPUTS / 2 : q->group;
	packed->block = q->has_multipliers ? SUPERGROUP : MAX(packed->group, RUN_INPUTS);
	packed->head = place_head(packed, q);
	packed->input.dot_group = choose_dot_group(packed, q, target);
	packed->scale_type = q->scale_type;
	packed->factor *= q->outer_scale *
			  (q->coding == CODING_E4M3   ? E4M3_FACTOR
			   : q->coding == CODING_E2M1 ? 0.5f
						      : 1) *
			  (q->scale_type == SCALE_E4M3 ? E4M3_FACTOR : 1);
	packed->input.scale = image_copy(arena, q->input_scale, packed->inputs, sizeof *q->input_scale);
	packed->input.order = image_copy(arena, q->input_order, packed->inputs, sizeof *q->input_order);
	packed->input.rounding = q->rounding;
}

static struct packed place_matrix(const struct recipe *recipe, uint32_t index, const struct pack_target *target,
				  struct arena *arena)
{
	const struct matrices *source = recipe->source;
	const struct quantization *q = matrix_quantization(source, index);
	struct packed packed = {
		.coding = q->coding,
		.dtype = source->dtype,
		.inputs = source->cols,
		.outputs = source->rows,
		.panel_width = target->panel_width,
		.group = ROUND_UP(source->cols, RUN_INPUTS),
		.block = ROUND_UP(source->cols, RUN_INPUTS),
		.share = pack_share(target, source->rows),
		.region_size = target->region_size,
		.factor = recipe->factor && !recipe->unscaled ? recipe->factor[index] : 1,
	};

	if (q->coding != CODING_FLOAT)
		place_quantization(&packed, q, target, arena);
	else if (packed.outputs < target->panel_width)
		packed.panel_width = target->lanes;
	else
		packed.input.to_bf16 = packed_is_bf16(&packed) && target->takes_bf16 && target->allow_bf16_inputs;
	if (recipe->bias)
		packed.bias =
			image_copy(arena, recipe->bias + (size_t)index * source->rows, source->rows, sizeof(float));

	packed.block_size = packed.head.size + packed_lines_size(&packed, packed.block);
	packed.panel_size = (size_t)DIV_ROUND_UP(packed.inputs, packed.block) * packed.head.size +
			    packed_lines_size(&packed, packed.inputs);

	const uint32_t panels = DIV_ROUND_UP(MIN(packed.share, packed.outputs), packed.panel_width);
	packed.data = image_offset_of(arena, arena_take(arena, panels, packed.panel_size));
	return packed;
}

void pack_place(const struct recipe *recipes, size_t n, const struct pack_target *target, struct arena *arena)
{
	for (const struct recipe *recipe = recipes; recipe < recipes + n; recipe++) {
		struct packed *stack = arena_take(arena, recipe->count, sizeof *stack);

		*recipe->packed = image_offset_of(arena, stack);
		for (uint32_t i = 0; i < recipe->count; i++) {
			struct packed packed = { 0 };

			if (!is_left_out(recipe, i))
				packed = place_matrix(recipe, i, target, arena);
			packed.self = *recipe->packed + i * sizeof packed;
			if (stack)
				stack[i] = packed;
		}
	}
}

/* ---- Filling one piece ---- */

/* Some rows of one matrix, on their way from the source to their panels. */
struct piece {
	const struct packed *packed;
	const struct quantization *q;
	uint32_t first_row, n_rows;
	uint32_t groups; /* in a row of the source; 0 for floats */
	size_t row_size; /* in `words` */

	uint8_t *weights; /* as they are read */
	uint8_t *words;	  /* the same, unless they are codes */
	struct weight_group *numbers;
};

static struct piece place_piece(const struct recipe *recipe, uint32_t index, uint32_t n_rows, struct arena *staging)
{
	const struct matrices *source = recipe->source;
	struct piece piece = { .q = matrix_quantization(source, index), .n_rows = n_rows };
	bool coded = piece.q->coding != CODING_FLOAT;

	piece.groups = coded ? DIV_ROUND_UP(source->cols, piece.q->group) : 0;
	piece.row_size = source->cols * (coded ? 1 : dtype_size(source->dtype));
	piece.words = piece.weights = arena_take(staging, n_rows, piece.row_size);
	piece.numbers = arena_take(staging, n_rows, piece.groups * sizeof *piece.numbers);
	if (coded && (coding_bits(piece.q->coding) < 8 || source->cols % RUN_INPUTS)) {
		piece.row_size = ROUND_UP(source->cols, RUN_INPUTS) / 8 * coding_bits(piece.q->coding);
		piece.words = arena_take(staging, n_rows, piece.row_size);
	}
	return piece;
}

/* Gathers `bits` bits of each code of a run, from bit `shift` on, into a plane. */
static inline __attribute__((always_inline)) void join_plane(uint8_t *plane, const uint8_t *codes, int bits, int shift)
{
	_Pragma("GCC unroll 8") for (int word = 0; word < bits; word++)
	{
		uint32_t joined = 0, quad;

		_Pragma("GCC unroll 8") for (int field = 0; field < 8 / bits; field++, codes += sizeof quad)
		{
			memcpy(&quad, codes, sizeof quad);
			joined |= (quad >> shift & ((1u << bits) - 1) * 0x01010101) << field * bits;
		}
		memcpy(plane + word * sizeof joined, &joined, sizeof joined);
	}
}

static inline __attribute__((always_inline)) void join_runs_as(uint8_t *restrict words, const uint8_t *codes, size_t n,
							       int bits)
{
	const int low = (int)low_plane_bits(bits);

	for (size_t i = 0; i < n; i++, words += 4 * bits, codes += RUN_INPUTS) {
		join_plane(words, codes, low, 0);
		if (bits > low)
			join_plane(words + 4 * low, codes, bits - low, low);
	}
}

static void join_runs(uint8_t *words, const uint8_t *codes, size_t n, uint32_t bits)
{
	switch (bits) {
	case 2:
		join_runs_as(words, codes, n, 2);
		break;
	case 3:
		join_runs_as(words, codes, n, 3);
		break;
	case 4:
		join_runs_as(words, codes, n, 4);
		break;
	case 5:
		join_runs_as(words, codes, n, 5);
		break;
	case 6:
		join_runs_as(words, codes, n, 6);
		break;
	default:
		memcpy(words, codes, n * RUN_INPUTS);
	}
}

static void join_codes(const struct piece *piece)
{
	const size_t cols = piece->packed->inputs, whole = cols - cols % RUN_INPUTS;
	const uint32_t bits = coding_bits(piece->q->coding);

	for (size_t row = 0; row < piece->n_rows; row++) {
		const uint8_t *codes = piece->weights + row * cols;
		uint8_t *words = piece->words + row * piece->row_size, last[RUN_INPUTS] = { 0 };

		join_runs(words, codes, whole / RUN_INPUTS, bits);
		if (whole < cols)
			join_runs(words + whole / 8 * bits, memcpy(last, codes + whole, cols - whole), 1, bits);
	}
}

/* The decoder would take E4M3's NaN for 480. One in the scale has the same effect on the output, and costs nothing. */
static void move_nans_to_scales(const struct piece *piece)
{
	for (size_t row = 0; row < piece->n_rows; row++) {
		const uint8_t *codes = piece->words + row * piece->row_size;

		if (memchr(codes, 0x7f, piece->row_size) || memchr(codes, 0xff, piece->row_size))
			piece->numbers[row * piece->groups].scale = NAN;
	}
}

/* In these three, rows [row, row + n) of the piece are the outputs of one panel. */
static void fill_group(const struct piece *piece, char *head, size_t index, const struct weight_group *groups, size_t n)
{
	const struct packed *packed = piece->packed;
	const size_t first = index * packed->panel_width, size = scale_size(packed->scale_type);
	float scales[PIECE_UNIT], offsets[PIECE_UNIT];

	for (size_t i = 0; i < n; i++, groups += piece->groups) {
		scales[i] = groups->scale;
		if (packed->head.offsets)
			offsets[i] = groups->offset;
		if (packed->head.zeros)
			head[packed->head.zeros + first + i] = (char)groups->zero;
		if (packed->head.scale_multipliers)
			head[packed->head.scale_multipliers + first + i] = groups->scale_multiplier;
		if (packed->head.offset_multipliers)
			head[packed->head.offset_multipliers + first + i] = groups->offset_multiplier;
	}
	if (packed->head.scale_multipliers && index > 0)
		return;
	scales_store(head + first * size, packed->scale_type, scales, n);
	if (packed->head.offsets)
		scales_store(head + packed->head.offsets + first * size, packed->scale_type, offsets, n);
}

static void fill_head(const struct piece *piece, char *head, size_t first_input, size_t row, size_t n)
{
	const struct packed *packed = piece->packed;
	const size_t end = MIN(first_input + packed->block, packed->inputs);

	memset(head, 0, packed->head.size);
	for (size_t index = 0, input = first_input; input < end; index++, input += packed->group)
		fill_group(piece, head, index, piece->numbers + row * piece->groups + input / piece->q->group, n);
}

/* The last may get only part of a word. */
static void fill_lines(const struct piece *piece, char *lines, size_t row, size_t n)
{
	const size_t word_size = packed_word_size(piece->packed), line_size = word_size * piece->packed->panel_width;
	const size_t whole = piece->row_size / word_size, rest = piece->row_size % word_size;
	const uint8_t *in = piece->words + row * piece->row_size;

	transpose(lines, line_size, in, piece->row_size, 1, whole, n, word_size);
	for (size_t i = 0; rest && i < n; i++)
		memcpy(lines + whole * line_size + i * word_size, in + (i + 1) * piece->row_size - rest, rest);
}

/* A block may be shorter than a tile of the transposition. So all lines are made at the panel's end, and moved forward.
 */
static void fill_panel(const struct piece *piece, size_t row, size_t n)
{
	const struct packed *packed = piece->packed;
	const size_t block_lines = packed->block_size - packed->head.size;
	char *head = packed_panel(packed, piece->first_row + row), *end = head + packed->panel_size;
	char *lines = end - packed_lines_size(packed, packed->inputs);

	fill_lines(piece, lines, row, n);
	for (size_t input = 0; piece->groups && input < packed->inputs;
	     input += packed->block, head += packed->block_size, lines += block_lines) {
		fill_head(piece, head, input, row, n);
		memmove(head + packed->head.size, lines, MIN(block_lines, (size_t)(end - lines)));
	}
}

static int fill_piece(const struct piece *piece, const struct matrices *source, uint32_t index, struct error *err)
{
	int r = source->read(source, index, piece->first_row, piece->n_rows, piece->weights, err);
	if (r == 0 && piece->groups)
		r = source->read_groups(source, index, piece->first_row, piece->n_rows, piece->numbers, err);
	if (r < 0)
		return r;

	if (piece->words != piece->weights)
		join_codes(piece);
	if (piece->q->coding == CODING_E4M3)
		move_nans_to_scales(piece);
	for (size_t row = 0; row < piece->n_rows; row += piece->packed->panel_width)
		fill_panel(piece, row, MIN(piece->packed->panel_width, piece->n_rows - row));
	return 0;
}

/* ---- Filling a stack ---- */

/* A task is a piece. */
struct filling {
	const struct recipe *recipe;
	const struct packed *stack;
	uint32_t piece_rows, pieces_per_matrix;
	size_t staging_size;
	struct memory staging; /* [thread][staging_size] */
	atomic_int result;
	struct error *err; /* written by the first task to fail */
};

static void fill_task(const struct member *member, uint32_t task)
{
	struct filling *filling = member->context;
	const struct recipe *recipe = filling->recipe;
	uint32_t index = task / filling->pieces_per_matrix;
	uint32_t first_row = task % filling->pieces_per_matrix * filling->piece_rows;

	if (filling->result < 0 || is_left_out(recipe, index))
		return;

	struct arena staging = { (char *)filling->staging.host + member->index * filling->staging_size,
				 filling->staging_size };
	struct piece piece =
		place_piece(recipe, index, MIN(filling->piece_rows, recipe->source->rows - first_row), &staging);
	struct error err = { 0 };

	piece.packed = &filling->stack[index];
	piece.first_row = first_row;
	if (first_row == 0)
		matrices_read_ahead(recipe->source, index, recipe->count);

	int none = 0, r = arena_check(&staging, "staging the weights", &err);

	if (r == 0)
		r = fill_piece(&piece, recipe->source, index, &err);
	if (r < 0 && atomic_compare_exchange_strong(&filling->result, &none, r) && filling->err)
		*filling->err = err;
}

static void fill_tasks(struct member *member)
{
	const struct filling *filling = member->context;

	team_stage(member, filling->recipe->count * filling->pieces_per_matrix, fill_task);
}

/* For that many rows of whichever matrix needs most. */
static size_t staging_size(const struct recipe *recipe, uint32_t n_rows)
{
	size_t most = CACHE_LINE;

	for (uint32_t i = 0; i < recipe->count; i++) {
		struct arena staging = { 0 };

		place_piece(recipe, i, MIN(n_rows, recipe->source->rows), &staging);
		most = MAX(most, ROUND_UP(staging.used, CACHE_LINE));
	}
	return most;
}

static int fill_stack(const struct recipe *recipe, const struct memory *image, size_t budget, struct team *team,
		      struct error *err)
{
	struct filling filling = {
		.recipe = recipe,
		.stack = image_at(image, *recipe->packed),
		.piece_rows = MAX(budget / staging_size(recipe, PIECE_UNIT), 1) * PIECE_UNIT,
		.err = err,
	};

	filling.pieces_per_matrix = DIV_ROUND_UP(recipe->source->rows, filling.piece_rows);
	filling.staging_size = staging_size(recipe, filling.piece_rows);

	int r = pages_map(filling.staging_size * team_size(team), &filling.staging, err);
	if (r < 0)
		return r;
	team_run(team, recipe->count * filling.pieces_per_matrix == 1, fill_tasks, &filling);
	pages_unmap(&filling.staging);
	return filling.result;
}

int pack_fill(const struct recipe *recipes, size_t n, const struct memory *image, struct team *team, struct error *err)
{
	size_t budget = MIN(STAGING_MAX_SIZE, image->size / STAGING_SHARE / team_size(team));
	int r = 0;

	for (size_t i = 0; i < n && r == 0; i++)
		r = fill_stack(&recipes[i], image, budget, team, err);
	return r;
}
