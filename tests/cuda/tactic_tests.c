/* What each tactic asks of the driver, and the flaws that its self-check and its trial must find. The tests tamper with
 * launches by replacing an entry of the driver's table. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/cuda/self_check.h"
#include "tests/cuda/cuda_tests.h"

#define HIDDEN 128
#define ROWS 4

static PFN_cuLaunchKernelEx_v11060 real_launch;
static bool (*tamper)(const CUlaunchConfig *config, CUfunction function, void *params); /* false drops the launch */
static struct layer_desc *desc;

static CUresult spy_launch(const CUlaunchConfig *config, CUfunction function, void **params, void **extra)
{
	return !tamper || tamper(config, function, *params) ? real_launch(config, function, params, extra)
							    : CUDA_SUCCESS;
}

static void set_up(void)
{
	setenv("GPUSIM_HOPPER", "1", 1);
	assert_ok(cuda_driver_load(&error));
	real_launch = cu.LaunchKernelEx;
	cu.LaunchKernelEx = spy_launch;
	desc = random_layer_create(&(struct random_layer_options){ HIDDEN, 8, 4, 2 });
}

static void tear_down(void)
{
	random_layer_free(desc);
}

static unsigned launches, chained;

static bool count_launch(const CUlaunchConfig *config, CUfunction function, void *params)
{
	launches++;
	chained += config->numAttrs;
	return true;
}

START_TEST(a_batch_uses_the_tactic_of_its_range)
{
	static const unsigned expected[TACTIC_COUNT][2] = { { 4, 0 }, { 4, 3 }, { 4, 3 }, { 3, 2 } };
	struct cuda_layer layer = { 0 };
	struct gpu gpu = { 0 };
	struct cuda_scratch scratch;
	struct memory rows;

	assert_ok(gpu_open(&gpu, 0, &error));
	assert_ok(gpu_load_tactic(&gpu, _i, &error));
	assert_ok(cuda_layer_load(&layer, &gpu, &scratch, desc, ROWS, &error));
	assert_ok(gpu_alloc_pinned(sizeof(float[ROWS][HIDDEN]), &rows, &error));
	memset(rows.host, 0, sizeof(float[ROWS][HIDDEN]));
	cuda_layer_use(&layer, (struct tactic_choice){ { TACTIC_MMA_SYNC, _i } });
	tamper = count_launch;
	for (uint32_t n = 2; n <= 3; n++) {
		const struct view view = { DTYPE_F32, rows.address, sizeof(float[HIDDEN]) };
		struct segment segment = { .op = OP_LAYER, .rows = n, .top_k = 2, .x = view, .y = view };

		launches = chained = 0;
		assert_ok(cuda_batch_run(&gpu, &scratch, &layer, &segment, 1, NULL, &error));
		ck_assert_uint_eq(launches, expected[n == 2 ? TACTIC_MMA_SYNC : _i][0]);
		ck_assert_uint_eq(chained, expected[n == 2 ? TACTIC_MMA_SYNC : _i][1]);
	}
	gpu_free(&rows);
	cuda_layer_free(&layer, &scratch);
	gpu_close(&gpu);
}
END_TEST

/* The smallest and the largest tile of a layout of each sort. */
START_TEST(the_self_check_notices_a_wgmma_kernel_that_does_nothing)
{
	static const struct {
		enum layout layout;
		enum scaling scaling;
		const char *knob;
	} cases[] = {
		{ LAYOUT_BF16, SCALING_LONG, "moe_wgmma_bf16_16:idle" },
		{ LAYOUT_BF16, SCALING_LONG, "moe_wgmma_bf16_192:idle" },
		{ LAYOUT_E2M1, SCALING_MXFP4, "moe_wgmma_e2m1_32:idle" },
		{ LAYOUT_FP8, SCALING_LONG, "moe_wgmma_fp8_128:idle" },
		{ LAYOUT_GGUF, SCALING_Q4_K, "moe_wgmma_gguf_64:idle" },
	};
	struct shape shape = { DTYPE_BF16 };
	struct checked checked = { 0 };
	struct gpu gpu = { 0 };

	setenv("GPUSIM_BREAK", cases[_i].knob, 1);
	shape.scalings[cases[_i].layout] = 1U << cases[_i].scaling;
	checked.passed[TACTIC_WGMMA][LAYOUT_BF16] = cases[_i].layout == LAYOUT_BF16 ? 0 : UINT32_MAX;
	assert_ok(gpu_open(&gpu, 0, &error));
	assert_ok(gpu_load_tactic(&gpu, TACTIC_WGMMA, &error));
	assert_fails(cuda_self_check(&checked, &gpu, &shape, ROUTER_SOFTMAX, TACTIC_WGMMA, &error), -EIO,
		     "differs from the CPU's");
	gpu_close(&gpu);
}
END_TEST

static bool skip_fused_on_the_smallest_tile(const CUlaunchConfig *config, CUfunction function, void *params)
{
	const bool hopper = config->sharedMemBytes > PLAN_MAX_SHARED_BYTES;
	const struct hopper_params *both = params;

	return !hopper || !both->queue.head || both->gemms[0].tokens.tile_tokens != plan_tile_tokens(0);
}

/* This is the launch that serves a single token. */
START_TEST(the_self_check_fuses_the_smallest_tile)
{
	const struct shape shape = { DTYPE_BF16 };
	struct checked checked = { 0 };
	struct gpu gpu = { 0 };

	assert_ok(gpu_open(&gpu, 0, &error));
	assert_ok(gpu_load_tactic(&gpu, TACTIC_FUSED, &error));
	tamper = skip_fused_on_the_smallest_tile;
	assert_fails(cuda_self_check(&checked, &gpu, &shape, ROUTER_SOFTMAX, TACTIC_FUSED, &error), -EIO,
		     "moe_wgmma_bf16_16");
	gpu_close(&gpu);
}
END_TEST

/* On an H100 each block of so small a layer could have one tile to itself, and never fill a stage twice. */
START_TEST(the_self_check_wraps_every_pipeline_on_a_full_size_gpu)
{
	struct shape shape = { DTYPE_BF16,
			       .scalings = { [LAYOUT_E2M1] = 1 << SCALING_MXFP4, [LAYOUT_GGUF] = 1 << SCALING_Q4_K } };
	const int trace = memfd_create("trace", MFD_CLOEXEC);
	struct checked checked = { 0 };
	struct gpu gpu = { 0 };
	char text[64], lines[16384] = "";

	snprintf(text, sizeof text, "/proc/self/fd/%d", trace);
	setenv("GPUSIM_TRACE", text, 1);
	setenv("GPUSIM_MULTIPROCESSORS", "132", 1);
	assert_ok(gpu_open(&gpu, 0, &error));
	ck_assert_uint_eq(gpu.properties.limits.multiprocessors, 132);
	assert_ok(gpu_load_tactic(&gpu, _i, &error));
	for (enum layout layout = LAYOUT_E4M3; layout < LAYOUT_E2M1; layout++)
		shape.scalings[layout] = 1 << SCALING_LONG;
	assert_ok(cuda_self_check(&checked, &gpu, &shape, ROUTER_SOFTMAX, _i, &error));
	shape.compute = DTYPE_F16;
	assert_ok(cuda_self_check(&checked, &gpu, &shape, ROUTER_SOFTMAX, _i, &error));
	gpu_close(&gpu);

	ck_assert_int_gt(read(trace, lines, sizeof lines - 1), 0);
	for (enum kernel kernel = KERNEL_FIRST_HOPPER; kernel < KERNEL_COUNT; kernel++) {
		snprintf(text, sizeof text, "wrapped %s\n", kernel_table[kernel].name);
		ck_assert_msg(strstr(lines, text), "%s never filled a stage twice", kernel_table[kernel].name);
	}
}
END_TEST

/* These spare the self-check, as a flaw would that only a real shape brings out. */
static struct gemm_params *first_gemm_of(const CUlaunchConfig *config, void *params)
{
	const bool hopper = config->blockDimX > GEMM_THREADS && config->sharedMemBytes > PLAN_MAX_SHARED_BYTES;
	struct gemm_params *gemm = params;

	return hopper && gemm->k_tiles == HIDDEN / PACK_TILE ? gemm : NULL;
}

static bool forget_half_of_k(const CUlaunchConfig *config, CUfunction function, void *params)
{
	struct gemm_params *gemm = first_gemm_of(config, params);

	if (gemm)
		gemm->k_tiles = 1;
	return true;
}

static bool round_otherwise_on_one_tile(const CUlaunchConfig *config, CUfunction function, void *params)
{
	struct gemm_params *gemm = first_gemm_of(config, params);

	if (gemm && gemm->tokens.tile_tokens == 64)
		gemm->activation.alpha *= 1.01F;
	return true;
}

static bool forget_for_one_token(const CUlaunchConfig *config, CUfunction function, void *params)
{
	const struct gemm_params *gemm = first_gemm_of(config, params);

	return !gemm || gemm->tokens.n_tiles > 2 || forget_half_of_k(config, function, params);
}

static void keep_trial(void *context, enum tactic tactic, const struct trial *trial)
{
	((struct trial *)context)[tactic] = *trial;
}

START_TEST(a_trial_rejects_what_the_self_check_misses)
{
	static const struct {
		bool (*tamper)(const CUlaunchConfig *config, CUfunction function, void *params);
		const char *reason;
	} cases[] = {
		{ forget_half_of_k, "on tiles of 16 tokens: the output differs from the CPU's" },
		{ round_otherwise_on_one_tile, "on tiles of 64 tokens: the same rows gave other bits" },
		{ forget_for_one_token, "in a batch of 1: the same rows gave other bits" },
	};
	struct trial trials[TACTIC_COUNT] = { 0 };
	struct shape shape;

	assert_ok(shape_of(desc, &shape, &error));
	tamper = cases[_i].tamper;
	assert_ok(cuda_trials_run(&(struct trial_order){ 0, ROWS, shape.kind, 1 << TACTIC_WGMMA | 1 << TACTIC_FUSED },
				  desc, keep_trial, trials, &error));
	ck_assert_int_eq(trials[TACTIC_WGMMA].verdict, VERDICT_WRONG);
	ck_assert_msg(strstr(trials[TACTIC_WGMMA].reason, cases[_i].reason), "%s", trials[TACTIC_WGMMA].reason);
	ck_assert_int_eq(trials[TACTIC_FUSED].verdict, VERDICT_UNTRIED);
}
END_TEST

TCase *tactic_tests(void)
{
	TCase *tests = tcase_create("tactics");

	tcase_add_checked_fixture(tests, set_up, tear_down);
	tcase_add_loop_test(tests, a_batch_uses_the_tactic_of_its_range, 0, HAVE_HOPPER ? TACTIC_COUNT : 1);
	if (HAVE_HOPPER) {
		tcase_add_loop_test(tests, the_self_check_notices_a_wgmma_kernel_that_does_nothing, 0, 5);
		tcase_add_test(tests, the_self_check_fuses_the_smallest_tile);
		tcase_add_loop_test(tests, the_self_check_wraps_every_pipeline_on_a_full_size_gpu, TACTIC_WGMMA,
				    TACTIC_COUNT);
		tcase_add_loop_test(tests, a_trial_rejects_what_the_self_check_misses, 0, 3);
	}
	return tests;
}
