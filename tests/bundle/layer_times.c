/* Times tactics on tensors in GPU memory, beside the GPU's ceilings and published times for the same shapes.
 *
 *     layer_times [--tiny] TACTIC...
 *
 * --tiny runs toy shapes, which are all that the stand-in driver has time for. Either way the first row's output is
 * checked: against float64, and for having the same bits in every batch.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/util.h"
#include "kernels/cuda/batch.h"
#include "tests/bundle/stopwatch.h"
#include "tests/kernels/random_layer.h"
#include "tests/kernels/reference.h"

#define EXIT_USAGE 2
#define BATCHES 7
#define MAX_RUNS 101
#define NS_PER_FIGURE (30 * NS_PER_MS)
#define CHOSEN_LOGIT 2.0F
#define TOLERANCE 1.5e-2

/* A prime, so that no two rows of a matrix are alike. */
#define POOL_VALUES 1000003

struct model {
	const char *name;
	struct random_layer_options shape;
	uint32_t published_us[BATCHES];
};

struct series {
	const struct model *models;
	size_t n_models;
	uint32_t rows[BATCHES]; /* ascending; 0 ends them early */
	uint32_t max_runs, ceiling_rounds;
};

static const struct random_format block_fp8 = { CODING_E4M3, SCALE_F32, 128, .rounding = ROUNDING_E4M3_DYNAMIC,
						.rounding_group = 128 };
static const struct random_format mxfp4 = { CODING_E2M1, SCALE_E8M0, 32 };

#define IN(format) .formats = &(format), .n_formats = 1

/* From ai-dynamo/aiconfigurator's moe_perf tables for the H100 SXM: balanced routing, the fastest of vLLM 0.24.0,
 * SGLang 0.5.14 and TensorRT-LLM 1.3.0rc20. */
static const struct model published_models[] = {
	{ "Qwen3-30B BF16", { 2048, 768, 128, 8 }, { 45, 217, 422, 427, 471, 593, 1305 } },
	{ "Qwen3-30B FP8", { 2048, 768, 128, 8, IN(block_fp8) }, { 31, 128, 232, 243, 268, 419, 1325 } },
	{ "gpt-oss-20b MXFP4", { 2880, 2880, 32, 4, IN(mxfp4) }, { 61, 197, 200, 222, 283, 773, 2894 } },
	{ "Qwen3-235B BF16", { 4096, 1536, 128, 8 }, { 121, 800, 1563, 1595, 1705, 2011, 4109 } },
	{ "Mixtral BF16", { 4096, 14336, 8, 2 }, { 259, 956, 965, 1011, 1153, 1891, 7147 } },
};
static const struct model tiny_models[] = {
	{ "tiny BF16", { 96, 40, 4, 2 } },
	{ "tiny FP8", { 128, 128, 2, 2, IN(block_fp8) } },
	{ "tiny MXFP4", { 96, 64, 2, 2, IN(mxfp4) } },
};
static const struct series full = {
	published_models, ARRAY_SIZE(published_models), { 1, 8, 32, 128, 512, 2048, 8192 }, MAX_RUNS, 4096,
};
static const struct series tiny = { tiny_models, ARRAY_SIZE(tiny_models), { 1, 20 }, 1, 1 };

struct bench {
	const struct series *series;
	struct gpu gpu;
	struct stopwatch watch;
	struct ceilings ceilings;

	struct layer_desc *desc;
	struct scratch scratch;
	struct cuda_layer layer;
	uint16_t *pool; /* random BF16 values: making each weight afresh would take minutes */
	CUdeviceptr x, y, ids;
	uint16_t *first_output;
};

struct call {
	const struct bench *bench;
	enum op op;
	uint32_t rows;
};

enum clock {
	HOST,
	WARM,
	COLD
};

static void *allocate(size_t count, size_t size)
{
	void *data = calloc(count, size);

	if (!data) {
		fprintf(stderr, "layer_times: out of memory\n");
		exit(EXIT_FAILURE);
	}
	return data;
}

static uint16_t *random_bf16(size_t n, float deviation)
{
	uint16_t *values = allocate(n, sizeof *values);
	uint64_t random = 1;

	for (size_t i = 0; i < n; i++) {
		float value;

		random_fill(&value, 1, deviation, &random);
		values[i] = f32_to_bf16(value);
	}
	return values;
}

static int read_pool(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows, void *out,
		     struct error *err)
{
	const enum coding coding = matrix_quantization(stack, index)->coding;

	for (size_t i = 0; i < n_rows; i++) {
		size_t start = ((size_t)index * stack->rows + first_row + i) * stack->cols % POOL_VALUES;
		const uint16_t *values = (const uint16_t *)stack->source + start;

		if (coding == CODING_FLOAT) {
			memcpy((uint16_t *)out + i * stack->cols, values, stack->cols * sizeof *values);
			continue;
		}
		for (size_t col = 0; col < stack->cols; col++) /* low bits, and for FP8 the sign too: that is under 2 */
			((uint8_t *)out)[i * stack->cols + col] =
				coding == CODING_E2M1 ? values[col] & 0xf
						      : (values[col] & 0x3f) | (values[col] >> 8 & 0x80);
	}
	return 0;
}

static int read_scales(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows, float *scales,
		       uint8_t *zeros, struct error *err)
{
	for (size_t i = 0; i < (size_t)n_rows * DIV_ROUND_UP(stack->cols, stack->quantization[index].group); i++)
		scales[i] = 0x1p-6f;
	return 0;
}

/* Expert e's logit is value e of the input. */
static int read_identity(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows, void *out,
			 struct error *err)
{
	for (size_t i = 0; i < (size_t)n_rows * stack->cols; i++)
		((float *)out)[i] = i % stack->cols == first_row + i / stack->cols ? 1 : 0;
	return 0;
}

static void make_layer(struct bench *b, const struct random_layer_options *shape, uint32_t max_rows)
{
	b->desc = random_layer_create(shape);

	struct matrices *stacks[] = { &b->desc->routed.gate, &b->desc->routed.up, &b->desc->routed.down };

	b->pool = random_bf16(POOL_VALUES + MAX(shape->hidden, shape->width) + ARRAY_SIZE(stacks),
			      1 / sqrtf((float)shape->hidden));
	for (size_t i = 0; i < ARRAY_SIZE(stacks); i++) {
		stacks[i]->read = read_pool;
		stacks[i]->read_scales = read_scales;
		stacks[i]->source = b->pool + i;
	}
	b->desc->router.weight.dtype = DTYPE_F32;
	b->desc->router.weight.read = read_identity;
	must(cuda_layer_load(&b->layer, &b->gpu, &b->scratch, b->desc, max_rows, &error));
}

static CUdeviceptr to_device(const struct bench *b, const void *data, size_t bytes)
{
	CUdeviceptr address;

	must(gpu_alloc(bytes, &address, &error));
	must(CUDA_CALL(&error, MemcpyHtoDAsync, address, data, bytes, b->gpu.track.stream));
	must(CUDA_CALL(&error, StreamSynchronize, b->gpu.track.stream));
	return address;
}

static void from_device(const struct bench *b, void *data, CUdeviceptr address, size_t bytes)
{
	must(CUDA_CALL(&error, MemcpyDtoHAsync, data, address, bytes, b->gpu.track.stream));
	must(CUDA_CALL(&error, StreamSynchronize, b->gpu.track.stream));
}

/* Balanced routing: the slots go to the experts in turn, by the ids and by the router. */
static void make_tensors(struct bench *b, size_t rows)
{
	const size_t values = rows * b->desc->hidden, slots = rows * b->desc->router.top_k;
	uint16_t *x = random_bf16(values, 1);
	int32_t *ids = allocate(slots, sizeof *ids);

	for (size_t row = 0; row < rows; row++)
		memset(x + row * b->desc->hidden, 0, b->desc->routed.count * sizeof *x);
	for (size_t i = 0; i < slots; i++) {
		ids[i] = (int32_t)(i % b->desc->routed.count);
		x[i / b->desc->router.top_k * b->desc->hidden + ids[i]] = f32_to_bf16(CHOSEN_LOGIT);
	}
	b->x = to_device(b, x, values * sizeof *x);
	b->y = to_device(b, x, values * sizeof *x);
	b->ids = to_device(b, ids, slots * sizeof *ids);
	free(ids);
	free(x);
}

static void compare_with_reference(const struct bench *b, const uint16_t *output)
{
	const uint32_t hidden = b->desc->hidden, top_k = b->desc->router.top_k;
	uint16_t *input = allocate(hidden, sizeof *input);
	float *x = allocate(hidden, sizeof *x), *y = allocate(hidden, sizeof *y);
	double *expected = allocate(hidden, sizeof *expected);
	int32_t ids[LAYER_MAX_TOP_K];

	from_device(b, input, b->x, hidden * sizeof *input);
	from_device(b, ids, b->ids, top_k * sizeof *ids);
	dtype_to_f32(x, input, DTYPE_BF16, hidden);
	dtype_to_f32(y, output, DTYPE_BF16, hidden);
	must(reference_experts(b->desc, x, 1, top_k, ids, NULL, expected, &error));

	double difference = reference_error(y, expected, hidden);

	free(expected);
	free(y);
	free(x);
	free(input);
	if (difference > TOLERANCE)
		must(error_set(&error, -EIO, "the output is off by %.2g", difference));
}

static void check_first_row(struct bench *b, uint32_t rows)
{
	const size_t bytes = b->desc->hidden * sizeof(uint16_t);
	uint16_t *output = allocate(1, bytes);

	from_device(b, output, b->y, bytes);
	if (!b->first_output) {
		b->first_output = output;
		compare_with_reference(b, output);
		return;
	}

	bool same = memcmp(output, b->first_output, bytes) == 0;

	free(output);
	if (!same)
		must(error_set(&error, -EIO, "the first row has other bits in a batch of %u", rows));
}

static int by_value(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void run_call(const void *context)
{
	const struct call *call = context;
	const struct bench *b = call->bench;
	const uint32_t hidden = b->desc->hidden, top_k = b->desc->router.top_k, last = call->rows * top_k - 1;
	struct segment segment = {
		.op = call->op,
		.rows = call->rows,
		.top_k = top_k,
		.x = { DTYPE_BF16, b->x, hidden * sizeof(uint16_t) },
		.y = { DTYPE_BF16, b->y, hidden * sizeof(uint16_t) },
		.ids = { call->op == OP_EXPERTS ? DTYPE_I32 : DTYPE_NONE, b->ids, top_k * sizeof(int32_t) },
	};

	must(cuda_batch_run(&b->gpu, &b->scratch, &b->layer, &segment, 1, NULL, &error));
	if (segment.used_ids[last] != (int32_t)(last % b->desc->routed.count))
		must(error_set(&error, -EIO, "the routing is not balanced"));
}

static double time_once(const struct call *call, enum clock clock)
{
	const uint64_t start = now_ns();

	if (clock == COLD)
		stopwatch_cool(&call->bench->watch);
	if (clock != HOST)
		return stopwatch_us(&call->bench->watch, run_call, call);
	run_call(call);
	return (double)(now_ns() - start) / NS_PER_US;
}

static double median_us(const struct bench *b, enum op op, uint32_t rows, enum clock clock)
{
	const uint64_t deadline = now_ns() + NS_PER_FIGURE;
	double us[MAX_RUNS];
	uint32_t runs = 0;

	do
		us[runs++] = time_once(&(struct call){ b, op, rows }, clock);
	while (runs < b->series->max_runs && (runs < 3 || now_ns() < deadline));
	qsort(us, runs, sizeof *us, by_value);
	return us[runs / 2];
}

static void time_batch(struct bench *b, const struct model *model, size_t index, enum tactic tactic)
{
	const struct random_layer_options *shape = &model->shape;
	const uint32_t rows = b->series->rows[index], slots = rows * shape->top_k,
		       published = model->published_us[index];
	const double weights_per_expert = 3.0 * shape->hidden * shape->width;
	const double bits = !shape->n_formats ? 16 : shape->formats->coding == CODING_E4M3 ? 8 : 4;
	const double bytes = weights_per_expert * bits / 8 * MIN(slots, shape->experts);
	const double operations = 2 * weights_per_expert * slots;
	const double peak = fmax(b->ceilings.mma, b->ceilings.wgmma * (bits == 8 ? 2 : 1));

	const double call = median_us(b, OP_LAYER, rows, HOST);
	const double warm = median_us(b, OP_LAYER, rows, WARM), cold = median_us(b, OP_LAYER, rows, COLD);
	const double experts = median_us(b, OP_EXPERTS, rows, WARM);

	check_first_row(b, rows);
	printf("%-17s %-8s %6u %8.1f %8.1f %8.1f %8.1f %8.1f %5.2f %6.1f", model->name, tactic_names[tactic], rows,
	       call, warm, cold, experts, fmax(bytes / b->ceilings.read, operations / peak), bytes / cold / 1e6,
	       operations / cold / 1e6);
	if (published)
		printf(" %9u %5.2f", published, warm / published);
	printf("\n");
}

static void time_model(struct bench *b, const struct model *model, unsigned tactics)
{
	uint32_t max_rows = 0;

	for (size_t i = 0; i < BATCHES; i++)
		max_rows = MAX(max_rows, b->series->rows[i]);
	make_layer(b, &model->shape, max_rows);
	make_tensors(b, max_rows);
	for (enum tactic tactic = 0; tactic < TACTIC_COUNT; tactic++) {
		cuda_layer_use(&b->layer, tactic_everywhere(tactic));
		for (size_t i = 0; tactics >> tactic & 1 && i < BATCHES && b->series->rows[i]; i++)
			time_batch(b, model, i, tactic);
		free(b->first_output);
		b->first_output = NULL;
	}
	gpu_free(b->ids);
	gpu_free(b->y);
	gpu_free(b->x);
	cuda_weights_free(&b->layer.weights);
	cuda_scratch_free(&b->scratch);
	free(b->pool);
	random_layer_free(b->desc);
}

static void print_heading(const struct bench *b)
{
	printf("%s. Ceilings: copy %.2f TB/s, read %.2f TB/s; BF16 TFLOPS with mma.sync %.0f", b->gpu.card.name,
	       b->ceilings.copy / 1e6, b->ceilings.read / 1e6, b->ceilings.mma / 1e6);
	if (b->ceilings.wgmma > 0)
		printf(", with wgmma %.0f", b->ceilings.wgmma / 1e6);
	printf(".\nMedian microseconds with balanced routing, and no socket.\n"
	       "call: a whole layer on the host's clock. warm, cold: on the GPU's, with L2 left as it is or flushed.\n"
	       "experts: warm, without the router. floor: at the ceilings, with twice wgmma's for FP8. Rates are "
	       "cold.\n"
	       "published: the best engine on an H100 SXM, warm, from the logits on. ratio: warm over that.\n\n");
	printf("%-17s %-8s %6s %8s %8s %8s %8s %8s %5s %6s %9s %5s\n", "shape", "tactic", "tokens", "call", "warm",
	       "cold", "experts", "floor", "TB/s", "TFLOPS", "published", "ratio");
}

int main(int argc, char **argv)
{
	const bool small = argc > 1 && strcmp(argv[1], "--tiny") == 0;
	static struct bench b;
	unsigned tactics = 0;
	int next = 1 + small;

	while (next < argc && tactics_named(argv[next]))
		tactics |= tactics_named(argv[next++]);
	if (!tactics || next < argc) {
		fprintf(stderr, "usage: %s [--tiny] TACTIC...\n", argv[0]);
		return EXIT_USAGE;
	}
	setlinebuf(stdout);
	b.series = small ? &tiny : &full;
	must(gpu_open(&b.gpu, 0, &error));
	for (enum tactic tactic = 0; tactic < TACTIC_COUNT; tactic++)
		if (tactics >> tactic & 1)
			must(gpu_load_tactic(&b.gpu, tactic, &error));
	stopwatch_open(&b.watch, &b.gpu);
	b.ceilings = stopwatch_ceilings(&b.watch, b.series->ceiling_rounds, MIN(b.series->max_runs, 10));
	print_heading(&b);
	for (size_t i = 0; i < b.series->n_models; i++)
		time_model(&b, &b.series->models[i], tactics);
	stopwatch_close(&b.watch);
	gpu_close(&b.gpu);
	return EXIT_SUCCESS;
}
