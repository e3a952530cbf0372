/* Prints the table in docs/performance.md: how far each mode of `--activations quantized` moves an expert's output.
 * Both sides are the float64 reference on the same quantized weights, so the figures hold for every back end. */
#include <math.h>
#include <stdio.h>

#include "common/util.h"
#include "tests/kernels/allocate.h"
#include "tests/kernels/random_layer.h"
#include "tests/kernels/reference.h"
#include "tests/kernels/reference_math.h"

/* Qwen3-30B-A3B's. */
#define HIDDEN 2048
#define WIDTH 768

#define ROWS 64
#define OUTLIER_EVERY 256
#define OUTLIER_FACTOR 20

static const struct mode {
	const char *name;
	struct random_format format;
} modes[] = {
	{ "W8A8, static", { CODING_E4M3, .rounding = ROUNDING_E4M3_STATIC } },
	{ "W8A8, per token", { CODING_E4M3, .rounding = ROUNDING_E4M3_DYNAMIC } },
	{ "W8A8, per 128 values", { CODING_E4M3, SCALE_F32, 128, .rounding = ROUNDING_E4M3_DYNAMIC, 128 } },
	{ "W4A8", { CODING_UINT4, SCALE_F16, 128, .input_scale = true, .rounding = ROUNDING_E4M3_STATIC } },
	{ "NVFP4", { CODING_E2M1, SCALE_E4M3, 16, .rounding = ROUNDING_NVFP4 } },
};

static void must(int r)
{
	if (r < 0)
		abort();
}

/* Nearly normal, as a sum of four uniform values. */
static float *make_rows(bool outliers, uint64_t seed)
{
	float *x = allocate((size_t)ROWS * HIDDEN, sizeof *x), terms[4];

	for (size_t i = 0; i < (size_t)ROWS * HIDDEN; i++) {
		random_fill(terms, ARRAY_SIZE(terms), 0.5f, &seed);
		x[i] = terms[0] + terms[1] + terms[2] + terms[3];
		if (outliers && i % OUTLIER_EVERY == 0)
			x[i] *= OUTLIER_FACTOR;
	}
	return x;
}

/* The scale that just spares every input from saturating, as an exporter would choose it. */
static void calibrate(struct quantization *q, const double *inputs, size_t cols)
{
	double amax = 0;

	for (size_t i = 0; i < ROWS * cols; i++)
		amax = fmax(amax, fabs(inputs[i] * (q->input_scale ? q->input_scale[i % cols] : 1)));
	q->rounding.scale = (float)amax / E4M3_MAX / (q->rounding.kind == ROUNDING_NVFP4 ? E2M1_MAX : 1);
}

/* `exact` has the same weights as q[] describes, which is gate, up and down. */
static void calibrate_expert(struct quantization *q[3], const struct experts *exact, const float *rows)
{
	size_t n = (size_t)ROWS * WIDTH;
	double *x = reference_widen(rows, (size_t)ROWS * HIDDEN);
	double *gate = allocate(n, sizeof *gate), *up = allocate(n, sizeof *up);

	must(reference_multiply(&exact->gate, 0, x, ROWS, 0, gate, NULL));
	must(reference_multiply(&exact->up, 0, x, ROWS, 0, up, NULL));
	for (size_t i = 0; i < n; i++)
		up[i] *= gate[i] * sigmoid(gate[i]);
	calibrate(q[0], x, HIDDEN);
	calibrate(q[1], x, HIDDEN);
	calibrate(q[2], up, WIDTH);
	free(up);
	free(gate);
	free(x);
}

/* The same weights for the same format. */
static struct layer_desc *make_layer(const struct random_format *format, bool exact, struct quantization *q[3])
{
	struct layer_desc *desc = random_layer_create(&(struct random_layer_options){ HIDDEN, WIDTH, 1, 1 });
	struct matrices *stacks[] = { &desc->routed.gate, &desc->routed.up, &desc->routed.down };

	for (size_t i = 0; i < ARRAY_SIZE(stacks); i++) {
		q[i] = random_quantize(random_layer_pool(desc), stacks[i], 1, format, 1, 0);
		if (exact)
			q[i]->rounding.kind = ROUNDING_NONE;
	}
	return desc;
}

static void print_error(const double *got, const double *want)
{
	double difference = 0, norm = 0, worst = 0;

	for (size_t row = 0; row < ROWS; row++) {
		double row_difference = 0, row_norm = 0;

		for (size_t i = row * HIDDEN; i < (row + 1) * HIDDEN; i++) {
			row_difference += (got[i] - want[i]) * (got[i] - want[i]);
			row_norm += want[i] * want[i];
		}
		worst = fmax(worst, row_difference / row_norm);
		difference += row_difference;
		norm += row_norm;
	}
	printf(" %.1f%% (%.1f%%) |", 100 * sqrt(difference / norm), 100 * sqrt(worst));
}

static void measure(const struct random_format *format, bool outliers)
{
	struct quantization *q[3];
	struct layer_desc *exact = make_layer(format, true, q), *rounded = make_layer(format, false, q);
	float *sample = make_rows(outliers, 1), *x = make_rows(outliers, 2);
	double *want = allocate((size_t)ROWS * HIDDEN, sizeof *want),
	       *got = allocate((size_t)ROWS * HIDDEN, sizeof *got);

	calibrate_expert(q, &exact->routed, sample);
	must(reference_layer(exact, x, ROWS, want, NULL, NULL));
	must(reference_layer(rounded, x, ROWS, got, NULL, NULL));
	print_error(got, want);

	free(got);
	free(want);
	free(x);
	free(sample);
	random_layer_free(rounded);
	random_layer_free(exact);
}

int main(void)
{
	puts("| Mode | Bell-shaped input | With outliers |\n|---|---|---|");
	for (size_t i = 0; i < ARRAY_SIZE(modes); i++) {
		printf("| %s |", modes[i].name);
		measure(&modes[i].format, false);
		measure(&modes[i].format, true);
		putchar('\n');
	}
	return EXIT_SUCCESS;
}
