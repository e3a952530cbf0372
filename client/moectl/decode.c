/* moectl decode: the tensors that a client keeps, so that a client needs no reader of its own for any quantized format.
 */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "checkpoint/checkpoint.h"
#include "client/moectl/moectl.h"
#include "common/json.h"
#include "common/util.h"

#define BAND_WEIGHTS (1 << 20)

static const char *const dtype_names[] = { "f32", "bf16", "f16", NULL };
static const enum dtype dtypes[] = { DTYPE_F32, DTYPE_BF16, DTYPE_F16 };
static long dtype_choice;

static const struct flag flags[] = {
	{ "dtype", "TYPE", "of the decoded matrices: f32 (the default), bf16 or f16", .integer = &dtype_choice,
	  .choices = dtype_names },
	{ NULL },
};

static int write_matrix(const struct matrices *matrix, enum dtype dtype, struct error *err)
{
	const size_t band = MAX(BAND_WEIGHTS / matrix->cols, 1), size = dtype_size(dtype);
	float *values = malloc(band * matrix->cols * sizeof *values);
	void *rounded = malloc(band * matrix->cols * size);
	int r = values && rounded ? 0 : error_no_memory(err);

	for (uint32_t row = 0; r == 0 && row < matrix->rows; row += band) {
		const uint32_t n_rows = MIN(band, matrix->rows - row);
		const size_t n = (size_t)n_rows * matrix->cols;

		r = matrix->read(matrix, 0, row, n_rows, values, err);
		if (r < 0)
			break;
		dtype_from_f32(rounded, dtype, values, n);
		if (fwrite(rounded, size, n, stdout) != n)
			r = error_errno(err, "cannot write the output");
	}
	free(rounded);
	free(values);
	return r;
}

static int write_tensor(void *context, const struct kept_tensor *tensor, struct error *err)
{
	const struct matrices *matrix = tensor->decoded;
	json_object *line = json_start();

	json_add_text(line, "name", tensor->name);
	if (matrix)
		json_add_counts(line, "shape", (uint64_t[]){ matrix->rows, matrix->cols }, 2);
	else
		json_add_text(line, "file", tensor->path);

	char *text = json_finish(line);
	if (!text)
		return error_no_memory(err);
	puts(text);
	free(text);
	return matrix ? write_matrix(matrix, dtypes[dtype_choice], err) : 0;
}

static int run(const struct globals *globals, char **operands, struct error *err)
{
	struct checkpoint *checkpoint;

	if (isatty(STDOUT_FILENO))
		return error_set(err, -EINVAL, "the output is binary; send it to a file or a pipe");

	int r = checkpoint_open(operands[0], &checkpoint, err);
	if (r < 0)
		return r;
	r = checkpoint_visit_remainder(checkpoint, write_tensor, NULL, err);
	checkpoint_close(checkpoint);
	return r;
}

const struct command decode_command = {
	.name = "decode",
	.operands = "PATH",
	.summary = "Write all of a checkpoint but its routed experts, with quantized matrices decoded; needs no daemon",
	.flags = flags,
	.run = run,
};
