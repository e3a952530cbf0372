/* Times a tactic on tensors in GPU memory, beside the GPU's ceilings and published times for the same shapes.
 *
 *     layer_times [--tiny] TACTIC
 *
 * --tiny runs toy shapes, which are all that the stand-in driver has time for. A batch with a wrong output is marked,
 * and the others are still timed.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/hash.h"
#include "common/util.h"
#include "tests/bundle/balanced_layer.h"
#include "tests/bundle/stopwatch.h"

#define EXIT_USAGE 2
#define BATCHES 7
#define MAX_RUNS 101
#define NS_PER_FIGURE (30 * NS_PER_MS)

struct model {
	const char *name;
	struct random_layer_options shape;
	uint32_t published_us[BATCHES];
};

struct series {
	const struct model *models;
	size_t n_models;
	uint32_t rows[BATCHES]; /* ascending; 0 ends them early */
	uint32_t learning_rows; /* of the batches whose bits all the others must have */
	uint32_t max_runs, ceiling_rounds;
};

static const struct random_format block_fp8 = { CODING_E4M3, SCALE_F32, 128, .rounding = ROUNDING_E4M3_DYNAMIC,
						.rounding_group = 128 };
static const struct random_format mxfp4 = { CODING_E2M1, SCALE_E8M0, 32 }, q4_k = FORMAT_Q4_K, q6_k = FORMAT_Q6_K;

#define IN(format) .formats = &(format), .n_formats = 1

/* From ai-dynamo/aiconfigurator's moe_perf tables for the H100 SXM: balanced routing, the fastest of vLLM 0.24.0,
 * SGLang 0.5.14 and TensorRT-LLM 1.3.0rc20. The simplest kernels come first, since one that faults ends the run. */
static const struct model published_models[] = {
	{ "Qwen3-30B BF16", { 2048, 768, 128, 8 }, { 45, 217, 422, 427, 471, 593, 1305 } },
	{ "Qwen3-235B BF16", { 4096, 1536, 128, 8 }, { 121, 800, 1563, 1595, 1705, 2011, 4109 } },
	{ "Mixtral BF16", { 4096, 14336, 8, 2 }, { 259, 956, 965, 1011, 1153, 1891, 7147 } },
	{ "Qwen3-30B FP8", { 2048, 768, 128, 8, IN(block_fp8) }, { 31, 128, 232, 243, 268, 419, 1325 } },
	{ "gpt-oss-20b MXFP4", { 2880, 2880, 32, 4, IN(mxfp4) }, { 61, 197, 200, 222, 283, 773, 2894 } },
	{ "Qwen3-30B Q4_K", { 2048, 768, 128, 8, IN(q4_k) } },
	{ "Qwen3-30B Q6_K", { 2048, 768, 128, 8, IN(q6_k) } },
};
static const struct model tiny_models[] = {
	{ "tiny BF16", { 96, 40, 4, 2 } },
	{ "tiny FP8", { 128, 128, 2, 2, IN(block_fp8) } },
	{ "tiny MXFP4", { 96, 64, 2, 2, IN(mxfp4) } },
	{ "tiny Q4_K", { 256, 256, 1, 1, IN(q4_k) } },
};
static const struct series full = {
	published_models, ARRAY_SIZE(published_models), { 1, 8, 32, 128, 512, 2048, 8192 }, 40, MAX_RUNS, 4096,
};
static const struct series tiny = { tiny_models, ARRAY_SIZE(tiny_models), { 1, 20 }, 12, 1, 1 };

struct bench {
	const struct series *series;
	enum tactic tactic;
	struct gpu gpu;
	struct stopwatch watch;
	struct ceilings ceilings;
	struct balanced_layer layer;
	unsigned wrong_batches;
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

static int by_value(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void run_call(const void *context)
{
	const struct call *call = context;

	balanced_layer_run(&call->bench->layer, call->op, call->rows);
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

static void print_times(const struct bench *b, const struct model *model, size_t index)
{
	const struct random_layer_options *shape = &model->shape;
	const uint32_t rows = b->series->rows[index], slots = rows * shape->top_k,
		       published = model->published_us[index];
	const double weights_per_expert = 3.0 * shape->hidden * shape->width;
	const double bits = !shape->n_formats ? 16 : coding_bits(shape->formats->coding);
	const double bytes = weights_per_expert * bits / 8 * MIN(slots, shape->experts);
	const double operations = 2 * weights_per_expert * slots;
	const double peak = fmax(b->ceilings.mma, b->ceilings.wgmma * (bits == 8 ? 2 : 1));

	const double call = median_us(b, OP_LAYER, rows, HOST);
	const double warm = median_us(b, OP_LAYER, rows, WARM), cold = median_us(b, OP_LAYER, rows, COLD);
	const double experts = median_us(b, OP_EXPERTS, rows, WARM);

	printf("%-17s %-8s %6u %8.1f %8.1f %8.1f %8.1f %8.1f %5.2f %6.1f", model->name, tactic_names[b->tactic], rows,
	       call, warm, cold, experts, fmax(bytes / b->ceilings.read, operations / peak), bytes / cold / 1e6,
	       operations / cold / 1e6);
	if (published)
		printf(" %9u %5.2f", published, warm / published);
	else
		printf(" %9s %5s", "-", "-");
}

static int check_batch(struct bench *b, uint32_t rows, uint64_t *ret_hash, struct error *err)
{
	*ret_hash = HASH_START;

	const int r = balanced_layer_check(&b->layer, OP_LAYER, rows, ret_hash, err);
	return r < 0 ? r : balanced_layer_check(&b->layer, OP_EXPERTS, rows, ret_hash, err);
}

static void time_model(struct bench *b, const struct model *model)
{
	const uint32_t *rows = b->series->rows;
	uint32_t max_rows = 0;
	struct error err;
	uint64_t hash;

	for (size_t i = 0; i < BATCHES; i++)
		max_rows = MAX(max_rows, rows[i]);
	balanced_layer_open(&b->layer, &b->gpu, &model->shape, max_rows, b->tactic);

	const bool learnt = balanced_layer_learn(&b->layer, b->series->learning_rows, &err) == 0;
	for (size_t i = 0; i < BATCHES && rows[i]; i++) {
		if (learnt && check_batch(b, rows[i], &hash, &err) == 0) {
			print_times(b, model, i);
			printf(" %08x\n", (uint32_t)hash);
		} else {
			printf("%-17s %-8s %6u WRONG: %s\n", model->name, tactic_names[b->tactic], rows[i],
			       err.message);
			b->wrong_batches++;
		}
	}
	balanced_layer_close(&b->layer);
}

static void print_heading(const struct bench *b)
{
	printf("%s. Ceilings: copy %.2f TB/s, read %.2f TB/s; BF16 TFLOPS with mma.sync %.0f", b->gpu.properties.name,
	       b->ceilings.copy / 1e6, b->ceilings.read / 1e6, b->ceilings.mma / 1e6);
	if (b->ceilings.wgmma > 0)
		printf(", with wgmma %.0f", b->ceilings.wgmma / 1e6);
	printf(".\nMedian microseconds with balanced routing, and no socket.\n"
	       "call: a whole layer on the host's clock. warm, cold: on the GPU's, with L2 left as it is or flushed.\n"
	       "experts: warm, without the router. floor: at the ceilings, with twice wgmma's for FP8. Rates are "
	       "cold.\n"
	       "published: the best engine on an H100 SXM, warm, from the logits on. ratio: warm over that.\n"
	       "bits: a hash of every output row. Each row has the same bits in batches of %u.\n\n",
	       b->series->learning_rows);
	printf("%-17s %-8s %6s %8s %8s %8s %8s %8s %5s %6s %9s %5s %8s\n", "shape", "tactic", "tokens", "call", "warm",
	       "cold", "experts", "floor", "TB/s", "TFLOPS", "published", "ratio", "bits");
}

int main(int argc, char **argv)
{
	const bool small = argc > 1 && strcmp(argv[1], "--tiny") == 0;
	const unsigned tactics = argc == 2 + small ? tactics_named(argv[argc - 1]) : 0;
	static struct bench b;

	if (__builtin_popcount(tactics) != 1) {
		fprintf(stderr, "usage: %s [--tiny] TACTIC\n", argv[0]);
		return EXIT_USAGE;
	}
	setlinebuf(stdout);
	b.series = small ? &tiny : &full;
	b.tactic = __builtin_ctz(tactics);
	must(gpu_open(&b.gpu, 0, &error));
	must(gpu_load_tactic(&b.gpu, b.tactic, &error));
	stopwatch_open(&b.watch, &b.gpu);
	b.ceilings = stopwatch_ceilings(&b.watch, b.series->ceiling_rounds, MIN(b.series->max_runs, 10));
	print_heading(&b);
	for (size_t i = 0; i < b.series->n_models; i++)
		time_model(&b, &b.series->models[i]);
	stopwatch_close(&b.watch);
	gpu_close(&b.gpu);
	printf("%u batches were wrong\n", b.wrong_batches);
	return b.wrong_batches ? EXIT_FAILURE : EXIT_SUCCESS;
}
