/* Sizes at and past the limits. */
#include <stdlib.h>

#include "common/util.h"
#include "tests/kernels/fixture.h"

START_TEST(the_most_segments)
{
	struct fixture fixture =
		fixture_open(random_layer_create(&(struct random_layer_options){ 16, 8, 4, 2 }), BATCH_MAX_SEGMENTS, 0);
	struct request request = request_create(&fixture, (struct request_options){ OP_LAYER, BATCH_MAX_SEGMENTS });
	struct segment segments[BATCH_MAX_SEGMENTS];

	run_requests(&fixture, &request, 1);
	request_check(&fixture, &request);

	struct outputs whole = request_take_outputs(&request);

	for (uint32_t i = 0; i < BATCH_MAX_SEGMENTS; i++)
		segments[i] = request_segment(&request, i, 1);
	run_segments(&fixture, segments, BATCH_MAX_SEGMENTS);
	request_expect_outputs(&request, whole, "with a segment per row");

	free(whole.bytes);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

START_TEST(one_row_may_always_have_the_largest_k)
{
	struct fixture fixture =
		fixture_open(random_layer_create(&(struct random_layer_options){ 24, 16, 40, 1 }), 1, 0);

	ck_assert_uint_eq(fixture.layer->max_slots, LAYER_MAX_TOP_K);
	check_batch(&fixture, &(struct request_options){ OP_EXPERTS, 1, LAYER_MAX_TOP_K }, 1);
	fixture_close(&fixture);
}
END_TEST

/* More than a CUDA grid's y or z, or 16 bits, can count. All but one slot in 16 are empty, to spare the emulator. */
START_TEST(over_65535_slots)
{
	enum {
		ROWS = 2100,
		TOP_K = 32,
		LIVE_EVERY = 16
	};
	struct fixture fixture =
		fixture_open(random_layer_create(&(struct random_layer_options){ 8, 8, 32, TOP_K }), ROWS, 0);
	struct request request = request_create(&fixture, (struct request_options){ OP_EXPERTS, ROWS });

	for (uint32_t row = 0; row < ROWS && !_i; row++)
		for (uint32_t k = 0; k < TOP_K; k++)
			if ((row + k) % LIVE_EVERY)
				tensor_set_id(&request.ids, row, k, EXPERT_NONE);
	run_requests(&fixture, &request, 1);
	request_check(&fixture, &request);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

START_TEST(offsets_past_32_bits)
{
	struct fixture fixture =
		fixture_open(random_layer_create(&(struct random_layer_options){ 24, 16, 4, 2 }), 3, 0);
	struct request request = request_create(&fixture, (struct request_options){ OP_LAYER, 3, .in_place = true });

	/* Rows are 2 GiB apart, and only their own pages are touched. */
	tensor_free(&fixture, &request.x);
	request.x = request.y = tensor_create(&fixture, DTYPE_F32, 3, 24, UINT64_C(1) << 29);
	for (uint32_t row = 0; row < 3; row++)
		random_fill(tensor_row(&request.x, row), 24, 1, &fixture.random);
	run_requests(&fixture, &request, 1);
	request_check(&fixture, &request);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

/* A row of scratch for each row and expert would take over 200 GB. */
START_TEST(scratch_does_not_grow_with_experts)
{
	struct random_layer_options shape = { 4608, 1, 384, 1 };
	struct fixture fixture = fixture_open(random_layer_create(&shape), 32000, 0);

	ck_assert_uint_eq(fixture.layer->max_slots, 32000);
	check_batch(&fixture, &(struct request_options){ OP_EXPERTS, 1 }, 1);
	fixture_close(&fixture);
}
END_TEST

START_TEST(an_impossible_batch_limit_is_refused)
{
	static const uint32_t limits[] = { 200000000, UINT32_MAX };
	static const char *const texts[] = { "200000000", "4294967295" };
	struct layer_desc *desc = random_layer_create(&(struct random_layer_options){ 8192, 8, 8, 8 });
	struct backend *backend;
	struct context *context;
	struct backend_layer *layer;
	struct error err;
	int r = target.open(
		&(struct backend_options){ .max_rows = limits[_i], .isa = target.isa, .tactic = target.isa }, &backend,
		&err);

	if (r == 0) {
		ck_assert_int_eq(backend->ops->open_context(backend, &context, &err), 0);
		r = backend_load(backend, context, desc, &layer, &err);
		backend_close(backend, context);
	}
	ck_assert_int_lt(r, 0);
	ck_assert_msg(strstr(err.message, texts[_i]), "'%s' does not name the limit", err.message);
	random_layer_free(desc);
}
END_TEST

static int fail_to_read(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows, void *out,
			struct error *err)
{
	(void)first_row;
	memset(out, 0, (size_t)n_rows * stack->cols * dtype_size(stack->dtype));
	return index == 5 ? error_set(err, -EIO, "the disk is on fire") : 0;
}

START_TEST(a_failed_load_harms_nothing)
{
	struct random_layer_options shape = { 24, 16, 8, 2 };
	struct fixture fixture = fixture_open(random_layer_create(&shape), 4, 0);
	struct layer_desc broken = *fixture.desc;
	struct backend_layer *layer;
	struct error err;

	broken.routed.down.read = fail_to_read;
	ck_assert_int_eq(backend_load(fixture.backend, fixture.context, &broken, &layer, &err), -EIO);
	ck_assert_ptr_nonnull(strstr(err.message, "the disk is on fire"));
	check_batch(&fixture, &(struct request_options){ OP_LAYER, 4 }, 1);
	fixture_close(&fixture);
}
END_TEST

TCase *limit_tests(void)
{
	TCase *tests = tcase_create("limits");

	tcase_add_test(tests, the_most_segments);
	tcase_add_test(tests, one_row_may_always_have_the_largest_k);
	tcase_add_loop_test(tests, over_65535_slots, 0, target.open == cpu_backend_open ? 2 : 1);
	tcase_add_test(tests, offsets_past_32_bits);
	tcase_add_test(tests, scratch_does_not_grow_with_experts);
	tcase_add_loop_test(tests, an_impossible_batch_limit_is_refused, 0, 2);
	tcase_add_test(tests, a_failed_load_harms_nothing);
	return tests;
}

/* ---- Cases that need up to 10 GB of memory ---- */

/* Runs `rows` rows and then a few more that go to the last expert, and so to the far end of every array. */
static void check_far_end(const struct random_layer_options *shape, uint32_t rows)
{
	enum {
		LAST_ROWS = 3
	};
	struct fixture fixture = fixture_open(random_layer_create(shape), rows + LAST_ROWS, 0);
	struct request requests[] = {
		request_create(&fixture,
			       (struct request_options){ OP_EXPERTS, rows, .x = DTYPE_BF16, .in_place = true }),
		request_create(&fixture, (struct request_options){ OP_EXPERTS, LAST_ROWS }),
	};

	for (uint32_t slot = 0; slot < LAST_ROWS * shape->top_k; slot++)
		tensor_set_id(&requests[1].ids, slot / shape->top_k, slot % shape->top_k, shape->experts - 1);
	run_requests(&fixture, requests, ARRAY_SIZE(requests));
	request_check(&fixture, &requests[1]);
	request_free(&fixture, &requests[0]);
	request_free(&fixture, &requests[1]);
	fixture_close(&fixture);
}

START_TEST(over_2_to_the_31_outputs)
{
	check_far_end(&(struct random_layer_options){ 4096, 16, 32, 32 }, 16400);
}
END_TEST

START_TEST(over_4_gib_of_weights)
{
	check_far_end(&(struct random_layer_options){ 2048, 2048, 260, 2 }, 1);
}
END_TEST

TCase *large_tests(void)
{
	TCase *tests = tcase_create("large");

	tcase_add_test(tests, over_2_to_the_31_outputs);
	tcase_add_test(tests, over_4_gib_of_weights);
	return tests;
}
