/* Batches at the limits that scratch memory was sized for, on layers drawn at random. Every row must get the bits that
 * it gets in a small batch. A test's number is its seed, and FULL_BATCH_SEEDS=N runs N of them. */
#include <math.h>
#include <stdlib.h>

#include "common/util.h"
#include "tests/kernels/fixture.h"

#define MAX_FORMATS 3
#define MAX_REQUESTS 5
#define N_ADAPTERS 3

/* The stand-in for the CUDA driver is slow, so it gets smaller cases. */
static const struct scale {
	uint32_t rows, columns, experts; /* the most of each */
	uint32_t small_batches;		 /* into how many a request is cut for the comparison */
} cpu_scale = { 400, 200, 40, 25 }, gpu_scale = { 40, 140, 6, 2 };

static const struct scale *scale(void)
{
	return target.tolerance == CPU_TOLERANCE ? &cpu_scale : &gpu_scale;
}

/* ---- Drawing ---- */

static uint64_t state;

static uint32_t between(uint32_t least, uint32_t most)
{
	return least + random_next(&state) % (most - least + 1);
}

static bool one_in(uint32_t n)
{
	return between(1, n) == 1;
}

/* A multiple of 32 leaves rows the least padding, which could hide an overrun. */
static uint32_t draw_columns(void)
{
	const uint32_t columns = between(1, scale()->columns);

	return one_in(2) ? ROUND_UP(columns, 32) : columns;
}

static enum dtype draw_float(void)
{
	return between(DTYPE_F32, DTYPE_F32 + 2);
}

static struct random_format draw_format(void)
{
	static const uint32_t groups[] = { 0, 16, 32, 128 };
	struct random_format format = { 0 };

	format.coding = between(CODING_FLOAT, CODING_E2M1);
	format.scale_type = between(SCALE_F32, SCALE_E8M0);
	format.group = groups[between(0, ARRAY_SIZE(groups) - 1)];
	format.asymmetric = (format.coding == CODING_UINT8 || format.coding == CODING_UINT4) && one_in(2);
	format.input_scale = one_in(4);
	format.input_order = one_in(4);
	format.rounding = one_in(3) ? between(ROUNDING_E4M3_STATIC, ROUNDING_NVFP4) : ROUNDING_NONE;
	format.rounding_group = one_in(2) ? 128 : 0;
	return format;
}

static void keep_some_norms(struct layer_desc *desc)
{
	const float **norms[] = { &desc->router.pre_norm, &desc->routed.pre_norm, &desc->routed.post_norm,
				  &desc->shared.pre_norm, &desc->shared.post_norm };

	for (size_t i = 0; i < ARRAY_SIZE(norms); i++)
		if (one_in(3))
			*norms[i] = NULL;
}

/* Features are drawn one by one, so the layers of all families are among the results. */
static struct layer_desc *draw_layer(uint64_t seed)
{
	struct random_format formats[MAX_FORMATS];
	struct random_layer_options options = { .seed = seed, .formats = formats };

	options.hidden = draw_columns();
	options.width = draw_columns();
	options.experts = between(1, scale()->experts);
	options.top_k = between(1, MIN(options.experts, 8));
	options.dtype = draw_float();
	options.activation = between(ACTIVATION_SWIGLU, ACTIVATION_IDENTITY);
	options.shared_width = one_in(3) ? 0 : draw_columns();
	options.shared_gate = options.shared_width && one_in(2);
	options.biases = one_in(2);
	options.select_bias = one_in(2);
	options.expert_scale = one_in(2);
	options.norms = seed % 3 == 0;
	options.latent = seed % 3 == 1 && one_in(2) ? draw_columns() : 0;
	options.vocabulary = one_in(5) ? 50 : 0;
	options.n_formats = between(0, MAX_FORMATS);
	for (size_t i = 0; i < options.n_formats; i++)
		formats[i] = draw_format();

	struct layer_desc *desc = random_layer_create(&options);

	keep_some_norms(desc);
	desc->router.score = between(ROUTER_SOFTMAX, ROUTER_SQRT_SOFTPLUS);
	desc->weigh_inputs = one_in(4);
	desc->allow_integer_inputs = one_in(2);
	return desc;
}

/* The first has the largest rank everywhere, the second any ranks, and the last stands for no adapter. */
static void draw_adapters(struct fixture *fixture, struct adapter adapters[N_ADAPTERS])
{
	struct random_adapter_options any = { .mixed = true, .gaps = true, .seed = 2 };
	uint32_t *ranks[] = { &any.routed.gate, &any.routed.up, &any.routed.down,
			      &any.shared.gate, &any.shared.up, &any.shared.down };

	for (size_t i = 0; i < ARRAY_SIZE(ranks); i++)
		*ranks[i] = one_in(3) ? 0 : between(1, 40);
	adapters[0] = adapter_open(fixture, random_adapter_of_rank(ADAPTER_MAX_RANK, 1));
	adapters[1] = adapter_open(fixture, any);
}

static struct request_options draw_request(enum op op, uint32_t rows, const struct adapter *adapters)
{
	struct request_options options = { op, rows, .want_logits = true, .adapters = adapters };

	options.x = draw_float();
	options.y = draw_float();
	options.ids = one_in(2) ? DTYPE_I32 : DTYPE_I64;
	options.given_logits = op == OP_EXPERTS ? DTYPE_F32 : DTYPE_NONE;
	options.n_adapters = adapters[0].loaded ? between(1, N_ADAPTERS) : 0;
	return options;
}

/* ---- Comparing ---- */

/* Returns the number of segments. */
static size_t cut_request(const struct request *request, uint32_t pieces, struct segment *out)
{
	const uint32_t rows = request->options.rows, step = DIV_ROUND_UP(rows, pieces);
	size_t n = 0;

	for (uint32_t first = 0; first < rows; first += step)
		out[n++] = request_segment(request, first, MIN(step, rows - first));
	return n;
}

static void expect_finite(const struct tensor *tensor)
{
	float *values = tensor_floats(tensor);

	for (size_t i = 0; i < (size_t)tensor->rows * tensor->cols; i++)
		expect(isfinite(values[i]), "row %zu was not written, or is not finite", i / tensor->cols);
	free(values);
}

/* Runs the requests as one batch of up to `most_segments`, then each in small batches, and frees them. */
static void compare_with_small_batches(struct fixture *fixture, struct request *requests, size_t n,
				       uint32_t most_segments)
{
	struct segment segments[BATCH_MAX_SEGMENTS];
	size_t n_segments = 0;

	for (size_t i = 0; i < n; i++)
		n_segments += cut_request(&requests[i], most_segments / n, segments + n_segments);
	run_segments(fixture, segments, n_segments);

	for (struct request *request = requests; request < requests + n; request++) {
		expect_finite(request->options.op == OP_ROUTE ? &request->weights : &request->y);

		const struct outputs full = request_take_outputs(request);

		n_segments = cut_request(request, scale()->small_batches, segments);
		for (size_t i = 0; i < n_segments; i++)
			run_segments(fixture, &segments[i], 1);
		request_expect_outputs(request, full, "between a full batch and small ones");
		free(full.bytes);
		request_free(fixture, request);
	}
}

static void fill_with_layer_rows(struct fixture *fixture, uint32_t rows, const struct adapter *adapters)
{
	struct request request = request_create(fixture, draw_request(OP_LAYER, rows, adapters));

	compare_with_small_batches(fixture, &request, 1, BATCH_MAX_SEGMENTS);
}

static void fill_with_all_operations(struct fixture *fixture, uint32_t rows, const struct adapter *adapters)
{
	struct request requests[MAX_REQUESTS];
	size_t n = 0;

	for (; rows > 0; rows -= requests[n++].options.rows) {
		const uint32_t share = n + 1 < MAX_REQUESTS ? between(1, rows) : rows;

		requests[n] = request_create(fixture, draw_request(between(OP_EXPERTS, OP_ROUTE), share, adapters));
	}
	compare_with_small_batches(fixture, requests, n, between(MAX_REQUESTS, BATCH_MAX_SEGMENTS));
}

/* A caller's K fills the slots with fewer rows. All experts but one get a single slot, which makes the most tiles. */
static void fill_with_slots(struct fixture *fixture, uint32_t rows, const struct adapter *adapters)
{
	const uint32_t top_k = between(fixture->desc->router.top_k, LAYER_MAX_TOP_K);
	struct request_options options =
		draw_request(OP_EXPERTS, MIN(rows, fixture->layer->max_slots / top_k), adapters);

	options.top_k = top_k;

	struct request request = request_create(fixture, options);

	for (uint32_t slot = 0; slot < options.rows * top_k; slot++)
		tensor_set_id(&request.ids, slot / top_k, slot % top_k, MIN(slot, fixture->desc->routed.count - 1));
	compare_with_small_batches(fixture, &request, 1, 1);
}

START_TEST(full_batches_give_the_bits_of_small_ones)
{
	state = _i;

	const uint32_t rows = between(1, one_in(4) ? 8 : scale()->rows), threads = between(1, 3);
	struct fixture fixture = fixture_open(draw_layer(_i), rows, threads);
	struct adapter adapters[N_ADAPTERS] = { 0 };

	if (_i % 2)
		draw_adapters(&fixture, adapters);
	fill_with_layer_rows(&fixture, rows, adapters);
	fill_with_all_operations(&fixture, rows, adapters);
	fill_with_slots(&fixture, rows, adapters);
	for (size_t i = 0; i < N_ADAPTERS; i++)
		adapter_close(&fixture, &adapters[i]);
	fixture_close(&fixture);
}
END_TEST

TCase *full_batch_tests(int usual_seeds)
{
	const char *seeds = getenv("FULL_BATCH_SEEDS");
	TCase *tests = tcase_create("full");

	tcase_add_loop_test(tests, full_batches_give_the_bits_of_small_ones, 0,
			    seeds ? (int)strtol(seeds, NULL, 10) : usual_seeds);
	return tests;
}
