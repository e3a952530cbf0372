/* Every tile size, forced on one batch: the first is compared with float64, and the others must give its very bits. */
#include <stdlib.h>

#include "common/util.h"
#include "tests/cuda/cuda_tests.h"
#include "tests/kernels/reference.h"

/* The input is exact in 16 bits, so only the activations are rounded: these are the two types' unit roundoffs. */
#define BF16_TOLERANCE 0x1p-8
#define F16_TOLERANCE 0x1p-11

/* Short sums tip a few activations over to the next E4M3 value. */
#define FP8_TOLERANCE 1.5e-2

/* Every layout, with spans of under a tile, a tile, several tiles and a whole row. */
static const struct random_format formats[] = {
	{ CODING_E4M3, SCALE_F32, 128 },
	{ CODING_UINT8, SCALE_BF16, 0, true },
	{ CODING_UINT4, SCALE_F16, 64, true },
	{ CODING_E2M1, SCALE_E4M3, 16 },
	{ CODING_FLOAT },
};

/* The outer scale leaves those of MXFP4 in the hundreds, where a factor that made up the bias too would overflow. */
static const struct random_format spans_of_32[] = {
	{ CODING_E2M1, SCALE_E8M0, 32, .outer_scale = true },
	{ CODING_E4M3, SCALE_E8M0, 32 },
	FORMAT_Q4_0,
	{ CODING_UINT4, SCALE_BF16, 32, true },
	{ CODING_UINT8, SCALE_BF16, 32, true },
};

/* These have every shape of group, and every width of code. */
static const struct random_format k_types[] = { FORMAT_Q4_K, FORMAT_Q6_K, FORMAT_Q2_K, FORMAT_Q5_K, FORMAT_IQ4_XS };

/* The first five are no types of GGUF, and take the layouts of wider codes. */
static const struct random_format other_codings[] = {
	{ CODING_UINT2, SCALE_F16, 32 },
	{ CODING_UINT3, SCALE_E4M3, 16 },
	{ CODING_UINT5, SCALE_F32, 32 },
	{ CODING_UINT6, SCALE_F16, 64 },
	{ CODING_NL4, SCALE_BF16, 0 },
	{ CODING_UINT5, SCALE_F16, 16, .has_offsets = true },
	FORMAT_Q5_0,
};

typedef int group_reader(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows,
			 struct weight_group *out, struct error *err);

static const struct tile_case {
	struct random_layer_options layer;
	uint32_t rows;
	group_reader *read_groups; /* of the routed experts, or NULL for random ones */
} cases[] = {
	/* Both GEMMs wrap the deepest pipeline, and the second has an odd number of row tiles. */
	{ { .hidden = 520, .width = 530, .experts = 1, .top_k = 1, .biases = true }, 19 },
	/* Experts span several tiles, the last of them ragged. */
	{ { 70, 20, 3, 2, DTYPE_BF16, .shared_width = 70, .shared_gate = true, .biases = true }, 221 },
	{ { 200, 40, 3, 2, DTYPE_F16, .shared_width = 8 }, 37 },
	/* Several groups of token tiles, some experts with no token, and a router of several blocks each way. */
	{ { 130, 8, 37, 1 }, 41 },
	{ { 330, 70, 5, 2, .shared_width = 20, .formats = formats, .n_formats = ARRAY_SIZE(formats) }, 90 },
	/* Scales that are folded into the weights, in a layer that can be fused. */
	{ { 140, 70, 3, 2, .formats = &formats[3], .n_formats = 1 }, 30 },
	{ { 256, 256, 2, 1, .formats = k_types, .n_formats = ARRAY_SIZE(k_types) }, 40 },
	{ { 96, 32, 7, 2, .formats = other_codings, .n_formats = ARRAY_SIZE(other_codings) }, 20 },
	/* Gate and up are interleaved and can be fused, and the last group ends within a tile. */
	{ { 160, 96, 2, 1, .formats = &other_codings[5], .n_formats = 1 }, 90 },
	/* MXFP4 with an odd number of tiles along K, and the loops for spans of 32. */
	{ { 192, 96, 2, 1, .formats = spans_of_32, .n_formats = 1 }, 130 },
	{ { 130, 40, 5, 1, .formats = spans_of_32, .n_formats = ARRAY_SIZE(spans_of_32) }, 20 },
	/* Another activation, on several pieces of a tile. */
	{ { 64, 40, 1, 1, .activation = ACTIVATION_GEGLU_TANH, .biases = true }, 150 },
	/* A row spans two blocks of prepare and finish. */
	{ { 1100, 8, 1, 1 }, 3 },
};

struct rig {
	struct gpu gpu;
	struct cuda_scratch scratch;
	struct cuda_layer layer;
	struct layer_desc *desc;
	uint32_t rows;
	size_t values;	       /* in x, and in y */
	struct memory tensors; /* x, then y */
};

static void rig_open(struct rig *rig, const struct tile_case *c)
{
	uint64_t random = 1;

	*rig = (struct rig){ .desc = random_layer_create(&c->layer), .rows = c->rows };
	rig->values = (size_t)c->rows * c->layer.hidden;
	if (c->read_groups)
		rig->desc->routed.gate.read_groups = rig->desc->routed.up.read_groups =
			rig->desc->routed.down.read_groups = c->read_groups;
	assert_ok(gpu_open(&rig->gpu, 0, &error));
	assert_ok(cuda_layer_load(&rig->layer, &rig->gpu, &rig->scratch, rig->desc, c->rows, &error));
	assert_ok(gpu_alloc_pinned(2 * rig->values * sizeof(float), &rig->tensors, &error));

	float *x = (float *)rig->tensors.host;

	random_fill(x, rig->values, 1, &random);
	for (size_t i = 0; i < rig->values; i++)
		x[i] = bf16_to_f32(f32_to_bf16(x[i]));
}

static void rig_close(struct rig *rig)
{
	gpu_free(&rig->tensors);
	cuda_layer_free(&rig->layer, &rig->scratch);
	gpu_close(&rig->gpu);
	random_layer_free(rig->desc);
}

/* Returns y and then the logits, to be freed. Scratch memory starts as NaNs, which must reach no result. */
static float *run_plan(struct rig *rig, struct plan plan)
{
	const size_t y_bytes = rig->values * sizeof(float), stride = rig->desc->hidden * sizeof(float);
	const size_t logit_bytes = sizeof(float) * rig->rows * rig->desc->routed.count;
	struct segment segment = {
		.op = OP_LAYER,
		.rows = rig->rows,
		.top_k = rig->desc->router.top_k,
		.x = { DTYPE_F32, rig->tensors.address, stride },
		.y = { DTYPE_F32, rig->tensors.address + y_bytes, stride },
		.want_logits = true,
	};
	float *results = malloc(y_bytes + logit_bytes);

	memset((uint8_t *)rig->tensors.host + y_bytes, 0xff, y_bytes);
	memset(rig->scratch.pinned.host, 0xff, rig->scratch.pinned.size);
	assert_ok(CUDA_CALL(&error, MemsetD8Async, rig->scratch.device.address, 0xff, rig->scratch.device.size,
			    rig->gpu.streams.main));
	assert_ok(cuda_scratch_clear(&rig->scratch, rig->gpu.streams.main, &error));
	assert_ok(cuda_batch_run(&rig->gpu, &rig->scratch, &rig->layer, &segment, 1, &plan, &error));
	memcpy(results, (uint8_t *)rig->tensors.host + y_bytes, y_bytes);
	memcpy(results + rig->values, segment.logits, logit_bytes);
	return results;
}

static void compare_with_reference(const struct rig *rig, const float *y)
{
	const double tolerance = rig->layer.weights.shape.compute == DTYPE_F16 ? F16_TOLERANCE : BF16_TOLERANCE;
	const size_t hidden = rig->desc->hidden;
	double *expected = calloc(rig->values, sizeof *expected);

	assert_ok(reference_layer(rig->desc, (float *)rig->tensors.host, rig->rows, expected, NULL, &error));
	for (size_t row = 0; row < rig->rows; row++)
		ck_assert_double_lt(reference_error(y + row * hidden, expected + row * hidden, hidden), tolerance);
	free(expected);
}

START_TEST(all_tiles_give_the_same_right_bits)
{
	struct rig rig;

	rig_open(&rig, &cases[_i]);

	const size_t bytes = sizeof(float) * rig.rows * (rig.desc->hidden + rig.desc->routed.count);
	float *first = run_plan(&rig, (struct plan){ 0 });

	compare_with_reference(&rig, first);
	for (enum gemm_tile tile = 1; tile <= plan_last_tile(TACTIC_MMA_SYNC, rig.layer.weights.shape.routed_layouts);
	     tile++) {
		float *other = run_plan(&rig, (struct plan){ tile % 2, tile, tile });

		ck_assert_msg(memcmp((void *)first, (void *)other, bytes) == 0, "tile %d gives other bits", tile);
		free(other);
	}
	free(first);
	rig_close(&rig);
}
END_TEST

#if HAVE_HOPPER
static void open_hopper(struct rig *rig, const struct tile_case *c)
{
	setenv("GPUSIM_HOPPER", "1", 1);
	rig_open(rig, c);
	assert_ok(gpu_load_tactic(&rig->gpu, TACTIC_FUSED, &error));
}

static uint32_t room_for_two_stages(const struct rig *rig, enum gemm_tile tile)
{
	const uint32_t layouts = rig->layer.weights.shape.routed_layouts | rig->layer.weights.shape.dense_layouts;
	uint32_t room = 0;

	for (enum layout layout = 0; layout < LAYOUT_COUNT; layout++) {
		if (layouts >> layout & 1) {
			const struct kernel_info *info = &kernel_table[plan_gemm_kernel(TACTIC_WGMMA, layout, tile)];

			room = MAX(room, info->shared_bytes + 2 * info->stage_bytes);
		}
	}
	return room;
}

/* Every other time there are two multiprocessors with room for two stages and a small L2, so that a block takes many
 * tiles and laps, and a wave is one token tile. */
static void require_bits_on_every_tile(struct rig *rig, enum tactic tactic, const float *expected, uint32_t parity)
{
	const struct device_limits whole = rig->gpu.properties.limits;

	for (enum gemm_tile tile = 0; tile <= plan_last_tile(tactic, rig->layer.weights.shape.routed_layouts); tile++) {
		if ((tile + parity) % 2)
			rig->gpu.properties.limits =
				(struct device_limits){ 2, room_for_two_stages(rig, tile), 1 << 20, 1 };

		float *y = run_plan(rig, (struct plan){ 0, tile, tile, tactic });
		ck_assert_msg(memcmp((void *)expected, (void *)y, rig->values * sizeof *y) == 0,
			      "tile %d of %s gives other bits", tile, tactic_names[tactic]);
		rig->gpu.properties.limits = whole;
		free(y);
	}
}

/* The stand-in adds as mma.sync does, so here the tactics must agree in every bit. A GPU need not. */
START_TEST(every_tactic_gives_those_bits_too)
{
	struct rig rig;

	open_hopper(&rig, &cases[_i]);

	float *first = run_plan(&rig, (struct plan){ .tactic = TACTIC_MMA_PDL });

	compare_with_reference(&rig, first);
	require_bits_on_every_tile(&rig, TACTIC_WGMMA, first, _i);
	if (rig.layer.weights.shape.fusable)
		require_bits_on_every_tile(&rig, TACTIC_FUSED, first, _i + 1);
	free(first);
	rig_close(&rig);
}
END_TEST

static void require_nearly(const struct rig *rig, const float *native, const float *decoded)
{
	double *expected = calloc(rig->values, sizeof *expected);

	for (size_t i = 0; i < rig->values; i++)
		expected[i] = decoded[i];
	ck_assert_double_gt(reference_error(native, expected, rig->values), 0);
	ck_assert_double_lt(reference_error(native, expected, rig->values), FP8_TOLERANCE);
	free(expected);
}

/* K is five tiles and three, so both GEMMs end on half a stage. One format in four must be decoded to BF16. */
START_TEST(fp8_tiles_agree_with_each_other_and_nearly_with_mma_sync)
{
	static const struct random_format fp8[] = {
		{ CODING_E4M3, SCALE_F32, 128, .rounding = ROUNDING_E4M3_DYNAMIC, .rounding_group = 128 },
		{ CODING_E4M3, SCALE_BF16, 0, .rounding = ROUNDING_E4M3_DYNAMIC },
		{ CODING_E4M3, SCALE_E8M0, 256, .input_scale = true, .rounding = ROUNDING_E4M3_STATIC },
		{ CODING_E4M3, SCALE_F32, 64, .rounding = ROUNDING_E4M3_DYNAMIC },
	};
	static const struct tile_case ragged = {
		{ 300, 130, 4, 2, .shared_width = 20, .biases = true, .formats = fp8, .n_formats = ARRAY_SIZE(fp8) }, 70
	};
	struct rig rig;

	open_hopper(&rig, &ragged);
	ck_assert_uint_eq(rig.layer.weights.shape.routed_layouts, 1 << LAYOUT_FP8 | 1 << LAYOUT_E4M3);

	float *decoded = run_plan(&rig, (struct plan){ 0 });
	float *native = run_plan(&rig, (struct plan){ .tactic = TACTIC_FUSED });

	require_nearly(&rig, native, decoded);
	require_bits_on_every_tile(&rig, TACTIC_WGMMA, native, 0);
	free(native);
	free(decoded);
	rig_close(&rig);
}
END_TEST

/* A gate and its up have different scales, which all rows of a tile share. */
static int read_block_scales(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows,
			     struct weight_group *out, struct error *err)
{
	const uint32_t groups = DIV_ROUND_UP(stack->cols, 128);

	for (uint32_t i = 0; i < n_rows * groups; i++) {
		uint64_t block = *(const uint64_t *)stack->source + (index * 16 + (first_row + i / groups) / 128) * 16 +
				 i % groups;

		out[i] = (struct weight_group){ (float)(64 + random_next(&block) % 64) * 0x1.8p-19F };
	}
	return 0;
}

/* The width is two spans and part of a third. Without rounds_in_gemm, moe_transform rounds the activations. */
START_TEST(block_fp8_is_rounded_in_the_first_gemm_with_the_same_bits)
{
	static const struct random_format block = { CODING_E4M3, SCALE_F32, 128, .rounding = ROUNDING_E4M3_DYNAMIC,
						    .rounding_group = 128 };
	const struct tile_case c = { { 136, 270, 2, 1, .activation = _i ? ACTIVATION_RELU : ACTIVATION_SWIGLU,
				       .formats = &block, .n_formats = 1, .biases = true },
				     _i ? 20 : 150,
				     read_block_scales };
	struct rig rig;

	open_hopper(&rig, &c);
	ck_assert(rig.layer.weights.shape.fusable && rig.layer.weights.routed.up.transforms_alike);

	float *decoded = run_plan(&rig, (struct plan){ .routed = GEMM_TILE_64 });

	rig.layer.weights.shape.rounds_in_gemm = rig.layer.weights.routed.up.transforms_alike = false;

	float *apart = run_plan(&rig, (struct plan){ .routed = GEMM_TILE_128, .tactic = TACTIC_WGMMA });

	require_nearly(&rig, apart, decoded);
	rig.layer.weights.shape.rounds_in_gemm = rig.layer.weights.routed.up.transforms_alike = true;
	require_bits_on_every_tile(&rig, _i ? TACTIC_WGMMA : TACTIC_FUSED, apart, 0);
	free(apart);
	free(decoded);
	rig_close(&rig);
}
END_TEST

/* Such a GPU runs code that its driver made from older PTX, in which no kernel waits for the one before. */
START_TEST(launches_are_not_chained_on_a_gpu_without_machine_code)
{
	struct backend *backend;

	setenv("GPUSIM_HOPPER", "1", 1);
	setenv("GPUSIM_PTX", "80", 1);
	assert_fails(cuda_backend_open(&(struct backend_options){ 1, .tactic = "mma-pdl" }, &backend, &error), -ENOTSUP,
		     "needs a build with 90");
	assert_ok(cuda_backend_open(&(struct backend_options){ 1, .tactic = "all" }, &backend, &error));
	ck_assert_uint_eq(backend->tactics, 0);
	backend->ops->close(backend);
}
END_TEST
#endif

START_TEST(newer_tactics_are_refused_on_an_older_gpu)
{
	struct backend *backend;

	assert_fails(cuda_backend_open(&(struct backend_options){ 1, .tactic = tactic_names[_i] }, &backend, &error),
		     -ENOTSUP, "needs compute capability 9.0");
}
END_TEST

/* Only BF16 rows that are aligned are read as they lie. All others are split, as they are if one such row joins them.
 */
START_TEST(a_bf16_row_gets_the_same_logits_on_every_path)
{
	enum {
		HIDDEN = 328,
		EXPERTS = 37,
		ROWS = 19
	};
	const struct tile_case c = { { HIDDEN, 8, EXPERTS, 2, _i ? DTYPE_F32 : DTYPE_BF16 }, ROWS };
	float first[ROWS][EXPERTS];
	struct rig rig;

	rig_open(&rig, &c);
	ck_assert_int_eq(rig.layer.weights.shape.wide_router, _i);

	const size_t y_offset = rig.values * sizeof(float);

	dtype_from_f32((uint8_t *)rig.tensors.host + y_offset, DTYPE_BF16, rig.tensors.host, rig.values);
	for (uint32_t path = 0; path < 4; path++) {
		const struct view wide = { DTYPE_F32, rig.tensors.address, sizeof(float[HIDDEN]) };
		const struct view narrow = { DTYPE_BF16, wide.address + y_offset, sizeof(uint16_t[HIDDEN]) };
		struct memory ids;

		assert_ok(gpu_alloc(sizeof(int32_t[2][ROWS][2]), &ids, &error));

		struct segment segment = { OP_ROUTE,
					   true,
					   ROWS,
					   2,
					   path % 2 ? narrow : wide,
					   .ids = { DTYPE_I32, ids.address, sizeof(int32_t[2]) },
					   .weights = { DTYPE_F32, ids.address + ids.size / 2, sizeof(float[2]) } };

		assert_ok(cuda_batch_run(&rig.gpu, &rig.scratch, &rig.layer, &segment, 1, &(struct plan){ path / 2 },
					 &error));
		if (path == 0)
			memcpy(first, segment.logits, sizeof first);
		ck_assert_mem_eq(first, segment.logits, sizeof first);
		gpu_free(&ids);
	}
	rig_close(&rig);
}
END_TEST

/* Each matrix, the router's too, is larger than the staging memory. */
START_TEST(large_matrices_arrive_whole)
{
	static const struct tile_case large[] = {
		{ { .hidden = 8200, .width = 136, .experts = 1, .top_k = 1, .biases = true }, 1 },
		{ { 8200, 136, 1, 1, .formats = &formats[2], .n_formats = 1 }, 1 },
		{ { 8448, 256, 1, 1, .activation = ACTIVATION_SILU, .formats = &k_types[3], .n_formats = 1 }, 1 },
		{ { .hidden = 200, .width = 1, .experts = 4100, .top_k = 2, .biases = true }, 2 },
	};
	struct rig rig;

	rig_open(&rig, &large[_i]);

	float *y = run_plan(&rig, (struct plan){ 0 });

	compare_with_reference(&rig, y);
	free(y);
	rig_close(&rig);
}
END_TEST

TCase *tile_tests(void)
{
	TCase *tests = tcase_create("tiles");

	tcase_add_loop_test(tests, all_tiles_give_the_same_right_bits, 0, ARRAY_SIZE(cases));
#if HAVE_HOPPER
	tcase_add_loop_test(tests, every_tactic_gives_those_bits_too, 0, ARRAY_SIZE(cases));
	tcase_add_test(tests, fp8_tiles_agree_with_each_other_and_nearly_with_mma_sync);
	tcase_add_loop_test(tests, block_fp8_is_rounded_in_the_first_gemm_with_the_same_bits, 0, 2);
	tcase_add_test(tests, launches_are_not_chained_on_a_gpu_without_machine_code);
#endif
	tcase_add_loop_test(tests, newer_tactics_are_refused_on_an_older_gpu, TACTIC_MMA_PDL, TACTIC_COUNT);
	tcase_add_loop_test(tests, a_bf16_row_gets_the_same_logits_on_every_path, 0, 2);
	tcase_add_loop_test(tests, large_matrices_arrive_whole, 0, 4);
	return tests;
}
