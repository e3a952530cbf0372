#include "kernels/cpu/select.h"

#include <math.h>
#include <stdlib.h>

#include "common/log.h"
#include "kernels/cpu/backend.h"
#include "kernels/noise.h"

#define HIDDEN SUPERGROUP
#define WIDTH 72 /* The widest panel has 64 outputs. */
#define ROWS 49	 /* Every family widens its weights for so many rows. */
#define SHORT_ROWS 7

/* Families differ in their last bits, which is about a hundredth of this share of a row's norm. */
#define TOLERANCE 2e-5

/* Each expert has one of these for its up matrix, so that between them they take every kernel and every decoder. The
 * outer scales make their outputs about equally large. */
static const struct quantization formats[] = {
	{ CODING_FLOAT },
	{ CODING_E4M3, SCALE_F32, 128, false, 0.25f, .rounding = { ROUNDING_E4M3_DYNAMIC, 128 } },
	{ CODING_E2M1, SCALE_E4M3, 16, false, 0.025f, .rounding = { ROUNDING_NVFP4, 16, 1 } },
	{ CODING_E2M1, SCALE_E8M0, 32, false, 0.025f },
	{ CODING_UINT8, SCALE_F16, 32, false, 1e-3f },
	{ CODING_UINT8, SCALE_BF16, 128, false, 1e-3f },
	{ CODING_UINT8, SCALE_BF16, 128, true, 1e-3f },
	{ CODING_UINT4, SCALE_F16, 32, false, 0.015f },
	{ CODING_UINT4, SCALE_F16, 128, false, 0.015f },
	{ CODING_UINT4, SCALE_F16, 128, true, 0.015f },
	{ CODING_UINT4, SCALE_F16, 32, false, 0.015f, .has_offsets = true },
	{ CODING_UINT5, SCALE_F16, 32, false, 8e-3f },
	{ CODING_NL4, SCALE_F16, 32, false, 1e-3f },
	{ CODING_UINT2, SCALE_F16, 16, false, 1e-3f, .has_offsets = true, .has_multipliers = true },
	{ CODING_UINT3, SCALE_F16, 16, false, 5e-4f, .has_multipliers = true },
	{ CODING_UINT4, SCALE_F16, 32, false, 2e-4f, .has_offsets = true, .has_multipliers = true },
	{ CODING_UINT5, SCALE_F16, 32, false, 8e-3f, .has_offsets = true },
	{ CODING_UINT5, SCALE_F16, 32, false, 1e-4f, .has_offsets = true, .has_multipliers = true },
	{ CODING_UINT6, SCALE_F16, 16, false, 5e-5f, .has_multipliers = true },
	{ CODING_NL4, SCALE_F16, 32, false, 1.5e-5f, .has_multipliers = true },
};

#define EXPERTS ((uint32_t)ARRAY_SIZE(formats))

struct rows {
	float values[ROWS][HIDDEN];
};

struct samples {
	struct rows x, expected, tall, again;
};

/* Every token goes to every expert. */
static struct layer_desc describe_layer(bool integer_inputs)
{
	return (struct layer_desc){
		.hidden = HIDDEN,
		.activation = { ACTIVATION_SILU, 1, 0, INFINITY },
		.router = { noise_matrices(DTYPE_F32, NULL, EXPERTS, HIDDEN, 1), .top_k = EXPERTS, .scale = 1,
			    .n_groups = 1, .top_groups = 1, .group_leaders = 1 },
		.routed = { EXPERTS, WIDTH, .up = noise_matrices(DTYPE_BF16, formats, WIDTH, HIDDEN, 3),
			    .down = noise_matrices(DTYPE_F16, NULL, HIDDEN, WIDTH, 5) },
		.allow_integer_inputs = integer_inputs,
	};
}

/* Rounding to bytes or to BF16 leaves these as they are, so one expected result serves every path. Only the last row is
 * slightly off, so that a batch with it does not take the BF16 dot product. */
static void fill_inputs(struct rows *x)
{
	for (uint32_t row = 0; row < ROWS; row++)
		for (uint32_t col = 0; col < HIDDEN; col++)
			x->values[row][col] = col % 16 ? fmaxf(noise_value(row, col), -127.0f / 128) : 127.0f / 128;
	x->values[ROWS - 1][1] += 0x1p-20f;
}

/* Runs all rows into `tall`. Unless `again` is NULL, it then runs the first few in batches of each short height, and
 * fails if they get other bits. */
static int run_batches(struct context *context, const struct backend_layer *layer, const struct rows *x,
		       struct rows *tall, struct rows *again, struct error *err)
{
	struct segment segment = { OP_LAYER, .rows = ROWS, .top_k = EXPERTS,
				   .x = { DTYPE_F32, (uintptr_t)x, sizeof *x->values },
				   .y = { DTYPE_F32, (uintptr_t)tall, sizeof *x->values } };

	int r = context_run(context, layer, &segment, 1, err);
	segment.y.address = (uintptr_t)again;
	for (segment.rows = 1; again && r == 0 && segment.rows <= SHORT_ROWS; segment.rows++) {
		r = context_run(context, layer, &segment, 1, err);
		if (r == 0 && memcmp((char *)again, (char *)tall, segment.rows * sizeof *x->values) != 0)
			r = error_set(err, -EDOM, "a batch of %u rows gets other bits than one of %d", segment.rows,
				      ROWS);
	}
	return r;
}

static int run_layer(const struct family *family, bool integer_inputs, const struct rows *x, struct rows *tall,
		     struct rows *again, struct error *err)
{
	const struct layer_desc desc = describe_layer(integer_inputs);
	struct backend *backend;
	struct context *context = NULL;
	struct backend_layer *layer = NULL;

	int r = cpu_backend_open_with(family, &(struct backend_options){ ROWS, .threads = 1, .nodes = 1 }, &backend,
				      err);
	if (r < 0)
		return r;
	r = backend->ops->open_context(backend, &context, err);
	if (r == 0)
		r = backend_load(backend, context, &desc, &layer, err);
	if (r == 0)
		r = run_batches(context, layer, x, tall, again, err);
	backend_unload(backend, layer);
	backend_close(backend, context);
	return r;
}

static int compare(const struct rows *got, const struct rows *expected, struct error *err)
{
	for (size_t row = 0; row < ROWS; row++) {
		double difference = 0, norm = 0;

		for (size_t col = 0; col < HIDDEN; col++) {
			const double want = expected->values[row][col], error = got->values[row][col] - want;

			difference += error * error;
			norm += want * want;
		}
		if (!(sqrt(difference / norm) <= TOLERANCE))
			return error_set(err, -EDOM, "row %zu is off by %.2g of its norm", row,
					 sqrt(difference / norm));
	}
	return 0;
}

/* Returns -EDOM if the family is wrong. */
static int check_family(const struct family *family, struct samples *samples, struct error *err)
{
	int r = 0;

	for (int integers = 0; r == 0 && integers <= (family->dot_gemm != NULL); integers++) {
		r = run_layer(family, integers, &samples->x, &samples->tall, &samples->again, err);
		if (r == 0)
			r = compare(&samples->tall, &samples->expected, err);
		if (r == -EDOM)
			error_prefix(err, integers ? "with 8-bit inputs" : "with exact inputs");
	}
	return r;
}

int family_first_right(const struct family *families, size_t n, const struct family **ret, struct error *err)
{
	const struct family *last = families + n - 1;
	struct samples *samples = malloc(sizeof *samples);
	struct error cause;

	if (!samples)
		return error_no_memory(err);
	fill_inputs(&samples->x);

	int r = run_layer(last, false, &samples->x, &samples->expected, NULL, &cause);
	for (*ret = families; r == 0 && *ret < last && (r = check_family(*ret, samples, &cause)) == -EDOM; r = 0) {
		log_warning("the %s kernels are wrong on this processor, so the next best take over; please report "
			    "this: %s",
			    (*ret)->name, cause.message);
		++*ret;
	}
	free(samples);
	return r < 0 ? error_set(err, r, "cannot check the CPU kernels: %s", cause.message) : 0;
}

int cpu_backend_open(const struct backend_options *options, struct backend **ret, struct error *err)
{
	struct family families[MAX_FAMILIES];
	const struct family *chosen = families, *end = families + family_list(families);
	struct name_list choices = { "" };

	for (; options->isa && chosen < end && strcmp(options->isa, chosen->name) != 0; chosen++)
		name_list_add(&choices, chosen->name);
	if (chosen == end)
		return error_set(err, -ENOTSUP, "no CPU kernels named '%s' run on this processor; the choices are %s",
				 options->isa, choices.text);

	int r = options->self_check && chosen + 1 < end
			? family_first_right(chosen, (size_t)(end - chosen), &chosen, err)
			: 0;
	return r < 0 ? r : cpu_backend_open_with(chosen, options, ret, err);
}
