/* The choice of tiles, the size of grids and the layout of scratch memory. */
#include "common/util.h"
#include "kernels/check.h"
#include "tests/cuda/cuda_tests.h"

#define H100_MULTIPROCESSORS 132

static const struct shape qwen3_30b = { DTYPE_BF16, .hidden = 2048, .experts = 128, .width = 768 };
static const struct shape mixtral = { DTYPE_BF16, .hidden = 4096, .experts = 8, .width = 14336 };
static const struct shape deepseek_v3 = { DTYPE_BF16, 7168, .experts = 256, .width = 2048, .shared_width = 2048 };

static struct plan plan_layer(const struct shape *shape, uint32_t rows, uint32_t top_k, uint32_t multiprocessors)
{
	return plan_batch(shape, &(struct batch_size){ rows, rows, rows, rows * top_k, rows * top_k }, TACTIC_MMA_SYNC,
			  multiprocessors);
}

START_TEST(the_tile_follows_tokens_per_expert)
{
	static const struct {
		const struct shape *shape;
		uint32_t top_k, rows;
		enum gemm_tile tile;
	} cases[] = {
		{ &qwen3_30b, 8, 1, GEMM_TILE_16 },	{ &qwen3_30b, 8, 192, GEMM_TILE_16 },
		{ &qwen3_30b, 8, 193, GEMM_TILE_32 },	{ &qwen3_30b, 8, 512, GEMM_TILE_64 },
		{ &qwen3_30b, 8, 2048, GEMM_TILE_128 }, { &qwen3_30b, 8, 1 << 27, GEMM_TILE_128 },
		{ &mixtral, 2, 32, GEMM_TILE_16 },	{ &mixtral, 2, 128, GEMM_TILE_64 },
		{ &mixtral, 2, 512, GEMM_TILE_128 },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		ck_assert_int_eq(plan_layer(cases[i].shape, cases[i].rows, cases[i].top_k, H100_MULTIPROCESSORS).routed,
				 cases[i].tile);
}
END_TEST

START_TEST(quantized_weights_stop_at_their_largest_tile)
{
	struct shape shape = deepseek_v3;

	shape.routed_layouts = 1 << LAYOUT_BF16 | 1 << LAYOUT_E4M3;
	ck_assert_int_eq(plan_layer(&shape, 8192, 8, H100_MULTIPROCESSORS).routed, GEMM_TILE_64);
	ck_assert_int_eq(plan_layer(&shape, 8192, 8, H100_MULTIPROCESSORS).dense, GEMM_TILE_128);
}
END_TEST

START_TEST(rows_that_are_only_routed_do_not_widen_the_tile)
{
	const struct batch_size size = { .layer_rows = 1, .router_rows = 4096, .rows = 4096, 4096 * 8, 8 };
	const struct plan plan = plan_batch(&qwen3_30b, &size, TACTIC_MMA_SYNC, H100_MULTIPROCESSORS);

	ck_assert_int_eq(plan.routed, GEMM_TILE_16);
	ck_assert(plan.routes_apart);
	ck_assert(!plan_layer(&qwen3_30b, 32, 8, H100_MULTIPROCESSORS).routes_apart);
	ck_assert(plan_layer(&qwen3_30b, 33, 8, H100_MULTIPROCESSORS).routes_apart);
}
END_TEST

START_TEST(the_shared_expert_spreads_over_the_gpu)
{
	ck_assert_int_eq(plan_layer(&deepseek_v3, 64, 8, H100_MULTIPROCESSORS).dense, GEMM_TILE_16);
	ck_assert_int_eq(plan_layer(&deepseek_v3, 64, 8, 16).dense, GEMM_TILE_64);
	ck_assert_int_eq(plan_layer(&deepseek_v3, 512, 8, H100_MULTIPROCESSORS).dense, GEMM_TILE_64);
	ck_assert_int_eq(plan_layer(&deepseek_v3, 8192, 8, H100_MULTIPROCESSORS).dense, GEMM_TILE_128);
}
END_TEST

/* Against every way of dealing the slots to three experts. */
START_TEST(the_grid_covers_the_worst_routing_and_no_more)
{
	const uint32_t tile = 4;

	for (uint32_t slots = 0; slots < 40; slots++) {
		uint32_t worst = 0;

		for (uint32_t a = 0; a <= slots; a++)
			for (uint32_t b = 0, c = slots - a; a + b <= slots; b++, c--)
				worst = MAX(worst,
					    DIV_ROUND_UP(a, tile) + DIV_ROUND_UP(b, tile) + DIV_ROUND_UP(c, tile));
		ck_assert_uint_eq(plan_max_tiles(slots, 3, tile), worst);
	}
}
END_TEST

START_TEST(every_kernel_fits_every_gpu)
{
	const struct kernel_info *info = &kernel_table[_i];

	ck_assert_ptr_nonnull(info->name);
	ck_assert_uint_le(info->shared_bytes, PLAN_MAX_SHARED_BYTES);
	ck_assert_uint_le(info->threads, 1024);
	ck_assert_uint_eq(info->threads % WARP_LANES, 0);
}
END_TEST

static const struct device_limits h100 = { H100_MULTIPROCESSORS, 227 << 10, 228 << 10, 50 << 20 };

START_TEST(a_persistent_kernel_gets_the_deepest_pipeline_that_fits)
{
	const struct kernel_info *info = &kernel_table[_i];
	const struct gemm_launch launch = plan_launch(_i, 100000, &h100);
	const uint32_t room = h100.multiprocessor_shared_bytes / info->resident_blocks - 1024;

	ck_assert_uint_ge(launch.stages, _i == KERNEL_WGMMA_e2m1_128 ? 4 : 5); /* Each of those has two tiles. */
	ck_assert_uint_le(launch.shared_bytes, room);
	ck_assert(launch.stages == 16 || launch.shared_bytes + info->stage_bytes > room);
	ck_assert_uint_eq(launch.blocks, H100_MULTIPROCESSORS * info->resident_blocks);
	ck_assert_uint_eq(plan_launch(_i, 7, &h100).blocks, 7);
}
END_TEST

START_TEST(wgmma_reaches_every_multiprocessor_at_one_token_and_has_wider_tiles)
{
	const struct kernel_info *smallest = &kernel_table[KERNEL_WGMMA_bf16_16];
	const struct batch_size many = { 8192, 8192, 8192, 8192 * 8, 8192 * 8 };
	struct shape shape = qwen3_30b;

	ck_assert_uint_ge(plan_launch(KERNEL_WGMMA_bf16_16, 8 * 2 * shape.width / smallest->weight_rows, &h100).blocks,
			  H100_MULTIPROCESSORS);
	ck_assert_int_eq(plan_batch(&shape, &many, TACTIC_WGMMA, H100_MULTIPROCESSORS).routed, GEMM_TILE_192);
	shape.routed_layouts = 1 << LAYOUT_E2M1;
	ck_assert_int_eq(plan_batch(&shape, &many, TACTIC_WGMMA, H100_MULTIPROCESSORS).routed, GEMM_TILE_128);
}
END_TEST

/* It has four experts a token, and both of its sizes are 2880. */
START_TEST(at_one_token_gpt_oss_reaches_every_multiprocessor_in_one_round)
{
	for (uint32_t parts = 1; parts <= 2; parts++) {
		const uint32_t tiles = 4 * parts * 2880 / kernel_table[KERNEL_WGMMA_e2m1_16].weight_rows;

		ck_assert_uint_eq(plan_launch(KERNEL_WGMMA_e2m1_16, tiles, &h100).blocks, tiles);
		ck_assert_uint_ge(tiles, H100_MULTIPROCESSORS);
	}
}
END_TEST

START_TEST(a_wave_fills_the_gpu_twice_unless_l2_is_too_small)
{
	struct shape narrow = qwen3_30b, wide = mixtral;

	narrow.gated = wide.gated = true;

	const struct {
		const struct shape *shape;
		uint32_t slots;
		enum gemm_tile tile;
		struct tile_wave wave;
	} cases[] = {
		{ &narrow, 8, GEMM_TILE_16, { 22, 8 } },	  /* 528 blocks' worth, at 24 for each token tile */
		{ &narrow, 2048 * 8, GEMM_TILE_192, { 22, 22 } }, /* 264, at 12 */
		{ &narrow, 8192 * 8, GEMM_TILE_192, { 24, 8 } },  /* whole experts, of three tiles each */
		{ &wide, 8192 * 2, GEMM_TILE_192, { 4, 1 } },	  /* 5.25 MiB a tile */
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		const struct tile_wave wave = plan_wave(cases[i].shape, cases[i].slots, cases[i].tile, &h100);

		ck_assert_uint_eq(wave.tiles, cases[i].wave.tiles);
		ck_assert_uint_eq(wave.experts, cases[i].wave.experts);
	}
	ck_assert_uint_eq(plan_wave(&wide, 1 << 30, GEMM_TILE_192, &(struct device_limits){ 1, .l2_bytes = 1 }).tiles,
			  1);
}
END_TEST

/* Whichever tile a batch takes and however it is routed. */
START_TEST(the_token_pool_holds_every_slot_and_tile)
{
	const uint32_t rows = 1000, slots = rows * 8;
	struct scratch_layout at;

	assert_ok(plan_scratch(&deepseek_v3, rows, 8, &at, &error));
	ck_assert_uint_ge(at.routed_pool.activations.narrow.bytes, sizeof(uint16_t) * slots * deepseek_v3.width);
	for (enum gemm_tile tile = 0; tile < GEMM_TILE_COUNT; tile++) {
		const uint64_t tiles = plan_max_tiles(slots, deepseek_v3.experts, plan_tile_tokens(tile));

		ck_assert_uint_ge(at.tiles.bytes, tiles * sizeof(struct token_tile));
		ck_assert_uint_ge(at.finished.bytes, tiles * sizeof(uint32_t));
	}
}
END_TEST

static struct shape shape_in(const struct random_format *format, uint32_t width)
{
	struct layer_desc *desc = random_layer_create(
		&(struct random_layer_options){ 256, width, 2, 1, .formats = format, .n_formats = format != NULL });
	struct shape shape;

	assert_ok(shape_of(desc, &shape, &error));
	random_layer_free(desc);
	return shape;
}

START_TEST(layers_that_run_other_kernels_are_of_another_kind)
{
	const struct shape shapes[] = {
		shape_in(NULL, 256),
		shape_in(NULL, 128),
		shape_in(&(struct random_format){ CODING_E4M3, SCALE_F32, 128 }, 256),
		shape_in(&(struct random_format){ CODING_E4M3, SCALE_F32, 64 }, 256),
		shape_in(&(struct random_format){ CODING_E4M3, SCALE_F32, 128, .input_order = true }, 256),
		shape_in(&(struct random_format){ CODING_E4M3, SCALE_F32, 128, .rounding = ROUNDING_E4M3_STATIC }, 256),
		shape_in(&(struct random_format){ CODING_E4M3, SCALE_F32, 128, .rounding = ROUNDING_E4M3_DYNAMIC },
			 256),
		shape_in(&(struct random_format){ CODING_E4M3, SCALE_F32, 128, .rounding = ROUNDING_E4M3_DYNAMIC, 128 },
			 256),
		shape_in(&(struct random_format)FORMAT_Q4_K, 256),
		shape_in(&(struct random_format)FORMAT_Q5_K, 256),
	};

	for (size_t i = 0; i < ARRAY_SIZE(shapes); i++) {
		ck_assert_int_eq(shapes[i].fusable, i < 4 || i > 6);
		ck_assert_int_eq(shapes[i].routed_layouts == 1 << LAYOUT_FP8, i >= 5 && i <= 7);
		for (size_t j = 0; j < i; j++)
			ck_assert_uint_ne(shapes[i].kind, shapes[j].kind);
	}
	ck_assert_uint_eq(shape_in(NULL, 256).kind, shapes[0].kind);
}
END_TEST

START_TEST(weights_with_offsets_cannot_have_quantized_activations)
{
	const struct random_format format = { CODING_UINT4, SCALE_F16, 32, .rounding = ROUNDING_E4M3_STATIC,
					      .has_offsets = true };
	struct layer_desc *desc =
		random_layer_create(&(struct random_layer_options){ 64, 64, 2, 1, .formats = &format, .n_formats = 1 });
	struct shape shape;

	assert_fails(shape_of(desc, &shape, &error), -EINVAL,
		     "cannot quantize the activations of weights with offsets");
	random_layer_free(desc);
}
END_TEST

/* The planner goes by a tile's number alone. */
START_TEST(a_tile_has_one_size_in_every_layout_and_tactic)
{
	for (enum tactic tactic = 0; tactic < TACTIC_COUNT; tactic++) {
		for (enum gemm_tile tile = 0; tile <= plan_last_tile(tactic, 1U << _i); tile++) {
			const struct kernel_info *info = &kernel_table[plan_gemm_kernel(tactic, _i, tile)];

			ck_assert_uint_eq(info->tokens, plan_tile_tokens(tile));
			ck_assert_uint_eq(info->weight_rows, tile == GEMM_TILE_16 ? 64 : 128);
		}
	}
}
END_TEST

START_TEST(scratch_grows_with_slots_and_passes_32_bits)
{
	const uint64_t rows = 65536, slots = rows * 8;
	struct scratch_layout at;
	const uint64_t results = slots * deepseek_v3.hidden * sizeof(uint16_t);

	assert_ok(plan_scratch(&deepseek_v3, rows, 8, &at, &error));
	ck_assert_uint_gt(results, UINT32_MAX);
	ck_assert_uint_eq(at.results.narrow.bytes, results);
	ck_assert_uint_lt(at.device.bytes, results * 2);
	ck_assert_uint_eq(at.host_logits.bytes, rows * deepseek_v3.experts * sizeof(float));
}
END_TEST

START_TEST(only_a_wholly_f16_layer_computes_in_f16)
{
	struct layer_desc *desc =
		random_layer_create(&(struct random_layer_options){ 8, 8, 4, 2, DTYPE_F16, .shared_width = 8 });
	struct shape shape;

	assert_ok(shape_of(desc, &shape, &error));
	ck_assert_int_eq(shape.compute, DTYPE_F16);
	desc->shared.down.dtype = DTYPE_F32;
	assert_ok(shape_of(desc, &shape, &error));
	ck_assert_int_eq(shape.compute, DTYPE_BF16);
	random_layer_free(desc);
}
END_TEST

START_TEST(a_layer_that_would_lead_a_kernel_astray_is_refused)
{
	struct layer_desc *desc = random_layer_create(&(struct random_layer_options){ 8, 8, 12, 4, .shared_width = 8 });
	const struct {
		uint32_t *field, value;
		const char *words;
	} cases[] = {
		{ &desc->hidden, 0, "hidden size" },
		{ &desc->routed.count, LAYER_MAX_EXPERTS + 1, "8193" },
		{ &desc->routed.width, LAYER_MAX_WIDTH + 1, "width" },
		{ &desc->routed.down.cols, 9, "down weights are 8 x 9" },
		{ &desc->shared.count, 2, "experts is 2" },
		{ &desc->router.weight.rows, 11, "router weights" },
		{ &desc->router.top_k, 13, "top_k is 13" },
		{ &desc->router.n_groups, 0, "0 equal groups" },
		{ &desc->router.n_groups, 5, "5 equal groups" },
		{ &desc->router.n_groups, 4, "top_k is 4, but must be from 1 to 3" },
		{ &desc->router.top_groups, 2, "top_groups" },
		{ &desc->router.group_leaders, 3, "group_leaders" },
	};
	struct shape shape;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		uint32_t good = *cases[i].field;

		*cases[i].field = cases[i].value;
		assert_fails(shape_of(desc, &shape, &error), -EINVAL, cases[i].words);
		*cases[i].field = good;
	}
	assert_ok(shape_of(desc, &shape, &error));
	random_layer_free(desc);
}
END_TEST

TCase *plan_tests(void)
{
	TCase *tests = tcase_create("plan");

	tcase_add_test(tests, the_tile_follows_tokens_per_expert);
	tcase_add_test(tests, quantized_weights_stop_at_their_largest_tile);
	tcase_add_test(tests, rows_that_are_only_routed_do_not_widen_the_tile);
	tcase_add_test(tests, the_shared_expert_spreads_over_the_gpu);
	tcase_add_test(tests, the_grid_covers_the_worst_routing_and_no_more);
	tcase_add_loop_test(tests, every_kernel_fits_every_gpu, 0, KERNEL_FIRST_HOPPER);
	tcase_add_loop_test(tests, a_persistent_kernel_gets_the_deepest_pipeline_that_fits, KERNEL_FIRST_HOPPER,
			    KERNEL_COUNT);
	tcase_add_test(tests, wgmma_reaches_every_multiprocessor_at_one_token_and_has_wider_tiles);
	tcase_add_test(tests, at_one_token_gpt_oss_reaches_every_multiprocessor_in_one_round);
	tcase_add_test(tests, a_wave_fills_the_gpu_twice_unless_l2_is_too_small);
	tcase_add_test(tests, the_token_pool_holds_every_slot_and_tile);
	tcase_add_test(tests, layers_that_run_other_kernels_are_of_another_kind);
	tcase_add_test(tests, weights_with_offsets_cannot_have_quantized_activations);
	tcase_add_loop_test(tests, a_tile_has_one_size_in_every_layout_and_tactic, 0, LAYOUT_COUNT);
	tcase_add_test(tests, scratch_grows_with_slots_and_passes_32_bits);
	tcase_add_test(tests, only_a_wholly_f16_layer_computes_in_f16);
	tcase_add_test(tests, a_layer_that_would_lead_a_kernel_astray_is_refused);
	return tests;
}
