#include "kernels/cpu/panels.h"

#include <math.h>

#include "common/transpose.h"
#include "kernels/arena.h"

#define UNROLL _Pragma("GCC unroll 8")

#define WRITE_LEAD_BYTES 4096

/* Bytes are shifted four at a time, since not every processor can shift single ones. */
#define EACH_BYTE 0x01010101U

/* One panel, and the columns that go into it. */
struct panel {
	const struct packed *packed;
	char *data;
	uint32_t first_input, n_inputs;
	const struct columns *columns;
	size_t row, n_rows; /* The panel's outputs are these rows of the columns. */
};

/* Asks for memory that will soon be written. After a piece of only a few inputs, that is the same place in the next
 * panel, which the processor would not foresee. */
TEMPLATE void prefetch_output(const struct panel *panel, const void *memory, size_t size)
{
	const struct packed *packed = panel->packed;
	const size_t lead = panel->n_inputs < packed->inputs ? packed->panel_size : WRITE_LEAD_BYTES;

	for (size_t i = 0; i < size; i += CACHE_LINE)
		__builtin_prefetch((const char *)memory + lead + i, 1);
}

/* ---- Floats ---- */

void panels_put_rows(const struct packed *packed, uint32_t first_row, uint32_t n_rows, const void *rows)
{
	const size_t word_size = packed_word_size(packed), line_size = word_size * packed->panel_width;
	const size_t row_size = packed->inputs * dtype_size(packed->dtype);
	const size_t whole = row_size / word_size, rest = row_size % word_size;
	const char *in = rows;

	for (uint32_t row = 0; row < n_rows; row += packed->panel_width)
		transpose(packed_panel(packed, first_row + row), line_size, in + row * row_size, row_size, 1, whole,
			  MIN(packed->panel_width, n_rows - row), word_size);
	/* The last line may get only part of a word. */
	for (uint32_t row = 0; rest && row < n_rows; row++)
		memcpy(packed_panel(packed, first_row + row) + whole * line_size +
			       row % packed->panel_width * word_size,
		       in + row * row_size + whole * word_size, rest);
}

static void put_floats(const struct panel *panel)
{
	const struct packed *packed = panel->packed;
	const struct lines values = panel->columns->values;
	const size_t size = dtype_size(packed->dtype), word_size = packed_word_size(packed), ways = word_size / size;
	char *line = panel->data + packed_lines_size(packed, panel->first_input);

	for (size_t col = 0; col < panel->n_inputs; col += ways, line += word_size * packed->panel_width) {
		const uint8_t *in = line_at(values, col) + panel->row * size;

		prefetch_output(panel, line, word_size * packed->panel_width);
		if (col + ways <= panel->n_inputs)
			interleave(line, in, values.pitch, ways, panel->n_rows, size);
		else /* The last input has no partner. */
			for (size_t i = 0; i < panel->n_rows; i++)
				memcpy(line + i * word_size, in + i * size, size);
	}
}

/* ---- Heads ---- */

/* Copies the panel's share of a line into array number `index` of those at `arrays`. */
static void put_array(const struct panel *panel, char *arrays, size_t index, struct lines lines, size_t line,
		      size_t size)
{
	memcpy(arrays + index * panel->packed->panel_width * size, line_at(lines, line) + panel->row * size,
	       panel->n_rows * size);
}

static void put_scales(const struct panel *panel, char *head, size_t index, size_t line)
{
	const struct packed *packed = panel->packed;
	const size_t size = scale_size(packed->scale_type);

	put_array(panel, head, index, panel->columns->scales, line, size);
	if (packed->head.offsets)
		put_array(panel, head + packed->head.offsets, index, panel->columns->offsets, line, size);
}

static void put_group(const struct panel *panel, char *head, size_t index, size_t line)
{
	const struct head_layout *layout = &panel->packed->head;
	const struct columns *columns = panel->columns;

	if (layout->scale_multipliers)
		put_array(panel, head + layout->scale_multipliers, index, columns->scale_multipliers, line, 1);
	else
		put_scales(panel, head, index, line);
	if (layout->offset_multipliers)
		put_array(panel, head + layout->offset_multipliers, index, columns->offset_multipliers, line, 1);
	if (layout->zeros)
		put_array(panel, head + layout->zeros, index, columns->zeros, line, 1);
}

/* Fills the head of each block that starts among the panel's inputs. `group` is that of the source. */
static void put_heads(const struct panel *panel, uint32_t group)
{
	const struct packed *packed = panel->packed;
	const uint32_t first = panel->first_input, end = first + panel->n_inputs, first_group = first / group;

	for (uint32_t block = DIV_ROUND_UP(first, packed->block); block * packed->block < end; block++) {
		char *head = panel->data + block * packed->block_size;
		const uint32_t start = block * packed->block, stop = MIN(start + packed->block, end);

		if (packed->head.scale_multipliers)
			put_scales(panel, head, 0, block - first / SUPERGROUP);
		for (uint32_t index = 0, input = start; input < stop; index++, input += packed->group)
			put_group(panel, head, index, input / group - first_group);
	}
}

/* ---- Codes ---- */

/* The codes of a run are first laid out with words of one byte, so a line is one byte of a quad. This returns the input
 * whose bits are in a field of such a line, in a plane of that many bits. */
TEMPLATE size_t input_in_field(size_t line, size_t field, size_t bits)
{
	return (line / 4 * (8 / bits) + field) * 4 + line % 4;
}

/* Makes the lines of one plane of a run. Outputs lie across the lanes both before and after, so a field only moves
 * within its byte, whatever the order in which the source has the codes. */
TEMPLATE void gather_plane_as(uint8_t *restrict out, struct lines in, const uint32_t *positions, uint8_t flip,
			      const size_t bits, const size_t width)
{
	const size_t n_fields = 8 / bits;
	const uint32_t ones = (1U << bits) - 1, mask = ones * EACH_BYTE, flips = flip * (UINT32_MAX / ones);

#pragma GCC unroll 4
	for (size_t line = 0; line < 4 * bits; line++, out += width) {
		const uint8_t *bytes[8];
		uint32_t shifts[8];

		UNROLL
		for (size_t field = 0; field < n_fields; field++) {
			const uint32_t position = positions[input_in_field(line, field, bits)];

			bytes[field] = line_at(in, position / 8);
			shifts[field] = bits == 8 ? 0 : position % 8;
		}
		INDEPENDENT
		for (size_t row = 0; row < width; row += sizeof(uint32_t)) {
			uint32_t joined = flips, stored;

			UNROLL
			for (size_t field = 0; field < n_fields; field++) {
				memcpy(&stored, bytes[field] + row, sizeof stored);
				joined ^= (stored >> shifts[field] & mask) << field * bits;
			}
			memcpy(out + row, &joined, sizeof joined);
		}
	}
}

/* Zeroes what lies past the last input or the last output. */
static void clear_spare_fields(uint8_t *lines, size_t width, size_t bits, size_t n_inputs, size_t n_rows)
{
	for (size_t line = 0; line < 4 * bits; line++, lines += width) {
		uint8_t kept = 0;

		for (size_t field = 0; field < 8 / bits && input_in_field(line, field, bits) < n_inputs; field++)
			kept |= ((1 << bits) - 1) << field * bits;
		for (size_t row = 0; row < width; row++)
			lines[row] = row < n_rows ? lines[row] & kept : 0;
	}
}

TEMPLATE void gather_plane(const struct panel *panel, uint8_t *out, const uint32_t *positions, size_t n_inputs,
			   uint8_t flip, size_t bits, const size_t width)
{
	const struct lines in = { panel->columns->values.data + panel->row, panel->columns->values.pitch };
	uint32_t padded[RUN_INPUTS];

	if (n_inputs < RUN_INPUTS)
		positions = memcpy(memset(padded, 0, sizeof padded), positions, n_inputs * sizeof *positions);
	if (bits == 1)
		gather_plane_as(out, in, positions, flip, 1, width);
	else if (bits == 2)
		gather_plane_as(out, in, positions, flip, 2, width);
	else if (bits == 4)
		gather_plane_as(out, in, positions, flip, 4, width);
	else
		gather_plane_as(out, in, positions, flip, 8, width);
	if (n_inputs < RUN_INPUTS || panel->n_rows < width)
		clear_spare_fields(out, width, bits, n_inputs, panel->n_rows);
}

/* The decoder would take E4M3's NaN for 480. One in the output's first scale has the same effect on the output, and
 * costs nothing. */
static void move_nans_to_scales(const struct panel *panel, const uint8_t *codes, size_t size)
{
	const enum scale_type type = panel->packed->scale_type;

	if (!memchr(codes, 0x7f, size) && !memchr(codes, 0xff, size))
		return;
	for (size_t i = 0; i < size; i++)
		if ((codes[i] & 0x7f) == 0x7f)
			scales_store(panel->data + i % panel->packed->panel_width * scale_size(type), type,
				     &(float){ NAN }, 1);
}

/* Fills the lines of the run that starts at column `col` of the columns. Words of several bytes are joined last. */
TEMPLATE void put_run(const struct panel *panel, uint8_t *lines, uint32_t col, const size_t width)
{
	const struct packed *packed = panel->packed;
	const struct columns *columns = panel->columns;
	const size_t word_size = packed_word_size(packed);
	const size_t bits = coding_bits(packed->coding), low = coding_low_bits(packed->coding), size = 4 * bits * width;
	const size_t n_inputs = MIN(panel->n_inputs - col, RUN_INPUTS);
	_Alignas(CACHE_LINE) uint8_t byte_lines[RUN_INPUTS * MAX_PANEL_WIDTH];
	uint8_t *bytes = word_size == 1 ? lines : byte_lines;

	gather_plane(panel, bytes, columns->low_bits + col, n_inputs, columns->flip, low, width);
	if (bits > low)
		gather_plane(panel, bytes + 4 * low * width, columns->high_bits + col, n_inputs, 0, bits - low, width);
	if (packed->coding == CODING_E4M3)
		move_nans_to_scales(panel, bytes, size);
	for (size_t done = 0; word_size == 2 && done < size; done += 2 * width)
		interleave_as(lines + done, bytes + done, width, 2, width, 1);
	for (size_t done = 0; word_size == 4 && done < size; done += 4 * width)
		interleave_as(lines + done, bytes + done, width, 4, width, 1);
}

/* Codes always have full panels, which are four vectors of some family. */
VECTORISED static void put_codes(const struct panel *panel)
{
	const struct packed *packed = panel->packed;
	const size_t run_size = packed_lines_size(packed, RUN_INPUTS);

	for (uint32_t col = 0; col < panel->n_inputs; col += RUN_INPUTS) {
		const uint32_t input = panel->first_input + col;
		const size_t heads = input / packed->block + 1;
		uint8_t *lines = (uint8_t *)panel->data + heads * packed->head.size + input / RUN_INPUTS * run_size;

		prefetch_output(panel, lines, run_size);
		if (packed->panel_width == 64)
			put_run(panel, lines, col, 64);
		else if (packed->panel_width == 32)
			put_run(panel, lines, col, 32);
		else
			put_run(panel, lines, col, 16);
	}
}

void panels_put_columns(const struct packed *packed, const struct quantization *q, struct submatrix part,
			const struct columns *columns)
{
	for (uint32_t row = 0; row < part.n_rows; row += packed->panel_width) {
		const struct panel panel = {
			.packed = packed,
			.data = packed_panel(packed, part.first_row + row),
			.first_input = part.first_col,
			.n_inputs = part.n_cols,
			.columns = columns,
			.row = row,
			.n_rows = MIN(packed->panel_width, part.n_rows - row),
		};

		if (packed->coding == CODING_FLOAT) {
			put_floats(&panel);
		} else {
			put_heads(&panel, q->group);
			put_codes(&panel);
		}
	}
}
