/* A row's output bits depend on that row and the layer alone. */
#include <math.h>
#include <pthread.h>
#include <stdlib.h>

#include "common/util.h"
#include "tests/kernels/fixture.h"

static const enum dtype floats[] = { DTYPE_BF16, DTYPE_F16, DTYPE_F32 };

static struct layer_desc *full_featured_layer(enum dtype dtype)
{
	return random_layer_create(
		&(struct random_layer_options){ 264, 40, 4, 3, dtype, 24, .shared_gate = true, .biases = true });
}

START_TEST(chunking_changes_nothing)
{
	enum {
		ROWS = 100
	};
	static const uint32_t chunks[] = { 1, 2, 3, 5, 7, 12, 23, 47 };
	struct fixture fixture = fixture_open(full_featured_layer(floats[_i]), ROWS, 0);
	struct request request = request_create(&fixture, (struct request_options){ OP_LAYER, ROWS });
	struct segment segments[ROWS];

	run_requests(&fixture, &request, 1);
	request_check(&fixture, &request);

	struct outputs whole = request_take_outputs(&request);

	for (uint32_t i = 0, row = 0; i < ARRAY_SIZE(chunks); row += chunks[i++]) {
		segments[0] = request_segment(&request, row, chunks[i]);
		run_segments(&fixture, segments, 1);
	}
	request_expect_outputs(&request, whole, "in smaller batches");

	for (uint32_t i = 0; i < ROWS; i++)
		segments[i] = request_segment(&request, ROWS - 1 - i, 1);
	run_segments(&fixture, segments, ROWS);
	request_expect_outputs(&request, whole, "with the rows reversed");

	free(whole.bytes);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

static const float strange_values[] = { 1e4f, NAN, INFINITY, -3e38f, 1e-42f };

START_TEST(neighbours_change_nothing)
{
	struct fixture fixture = fixture_open(full_featured_layer(DTYPE_BF16), 32, 0);
	struct request requests[] = {
		request_create(&fixture, (struct request_options){ OP_LAYER, 9 }),
		request_create(&fixture, (struct request_options){ OP_LAYER, 3, .x = DTYPE_BF16 }),
		request_create(&fixture, (struct request_options){ OP_EXPERTS, 9 }),
	};

	for (uint32_t row = 0; row < 9; row++) {
		tensor_fill_row(&requests[0].x, row, strange_values[_i]);
		tensor_fill_row(&requests[2].x, row, strange_values[_i]);
		tensor_fill_row(&requests[2].weights, row, strange_values[_i]);
	}
	run_requests(&fixture, &requests[1], 1);
	request_check(&fixture, &requests[1]);

	struct outputs alone = request_take_outputs(&requests[1]);

	run_requests(&fixture, requests, ARRAY_SIZE(requests));
	request_expect_outputs(&requests[1], alone, "beside other requests");

	free(alone.bytes);
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
		request_free(&fixture, &requests[i]);
	fixture_close(&fixture);
}
END_TEST

/* Experts get 1, 31 and 33 good rows, whose tiles are filled up first by stale NaNs and then by fresh ones. */
START_TEST(nan_stays_in_its_row)
{
	enum {
		ROWS = 1 + 31 + 33
	};
	struct random_layer_options shape = { 75, 43, 3, 1, floats[_i] };
	struct fixture fixture = fixture_open(random_layer_create(&shape), 3 * ROWS, 0);
	struct request bad = request_create(&fixture, (struct request_options){ OP_EXPERTS, 3 * ROWS });
	struct request good = request_create(&fixture, (struct request_options){ OP_EXPERTS, ROWS });

	for (uint32_t row = 0; row < 3 * ROWS; row++)
		tensor_fill_row(&bad.x, row, NAN);
	for (uint32_t row = 0; row < ROWS; row++)
		tensor_set_id(&good.ids, row, 0, row < 1 ? 0 : row < 1 + 31 ? 1 : 2);

	run_requests(&fixture, &bad, 1);
	ck_assert(isnan(*(float *)tensor_row(&bad.y, 0)));
	run_requests(&fixture, &good, 1);
	request_check(&fixture, &good);

	struct outputs alone = request_take_outputs(&good);
	struct segment mixed[] = {
		request_segment(&bad, 0, 7),
		request_segment(&good, 0, ROWS),
		request_segment(&bad, 7, 20),
	};

	run_segments(&fixture, mixed, ARRAY_SIZE(mixed));
	request_expect_outputs(&good, alone, "beside NaN");

	free(alone.bytes);
	request_free(&fixture, &good);
	request_free(&fixture, &bad);
	fixture_close(&fixture);
}
END_TEST

START_TEST(strange_rows_get_valid_experts)
{
	struct random_layer_options shape = { 24, 8, 40, 6, .select_bias = _i };
	struct layer_desc *desc = random_layer_create(&shape);

	if (_i) {
		desc->router.score = ROUTER_SIGMOID;
		desc->router.n_groups = 10;
		desc->router.top_groups = desc->router.group_leaders = 2;
	}

	struct fixture fixture = fixture_open(desc, 8, 0);
	struct request request =
		request_create(&fixture, (struct request_options){ OP_LAYER, ARRAY_SIZE(strange_values) });

	for (uint32_t row = 0; row < request.options.rows; row++)
		tensor_fill_row(&request.x, row, strange_values[row]);
	run_requests(&fixture, &request, 1);

	for (uint32_t row = 0; row < request.options.rows; row++) {
		uint64_t seen = 0;

		for (uint32_t k = 0; k < shape.top_k; k++) {
			uint64_t id = tensor_id(&request.ids, row, k);

			ck_assert_uint_lt(id, shape.experts);
			seen |= UINT64_C(1) << id;
		}
		ck_assert_int_eq(__builtin_popcountll(seen), shape.top_k);
	}
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

struct errand {
	struct fixture *fixture;
	struct request *request;
};

static void *run_errand(void *opaque)
{
	struct errand *errand = opaque;

	run_requests(errand->fixture, errand->request, 1);
	return NULL;
}

START_TEST(any_thread_may_run_a_batch)
{
	struct fixture fixture = fixture_open(full_featured_layer(DTYPE_BF16), 40, 0);
	struct request request = request_create(&fixture, (struct request_options){ OP_LAYER, 40 });
	struct errand errand = { &fixture, &request };
	pthread_t thread;

	run_requests(&fixture, &request, 1);

	struct outputs first = request_take_outputs(&request);

	ck_assert_int_eq(pthread_create(&thread, NULL, run_errand, &errand), 0);
	pthread_join(thread, NULL);
	request_expect_outputs(&request, first, "on another thread");

	free(first.bytes);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

/* The second layer makes the scratch memory grow, and leaves NaNs in it at other offsets. */
START_TEST(other_layers_change_nothing)
{
	struct random_layer_options shape = { 21, 13, 3, 2, .shared_width = 5 };
	struct fixture small = fixture_open(random_layer_create(&shape), 12, 0), large = small;
	struct request request = request_create(&small, (struct request_options){ OP_LAYER, 12 });

	run_requests(&small, &request, 1);

	struct outputs before = request_take_outputs(&request);

	large.desc = full_featured_layer(DTYPE_F16);
	ck_assert_int_eq(backend_load(large.backend, large.context, large.desc, &large.layer, NULL), 0);
	check_batch(&large, &(struct request_options){ OP_LAYER, 12 }, 1);

	struct request poison = request_create(&large, (struct request_options){ OP_LAYER, 12 });

	for (uint32_t row = 0; row < 12; row++)
		tensor_fill_row(&poison.x, row, NAN);
	run_requests(&large, &poison, 1);
	request_free(&large, &poison);
	backend_unload(large.backend, large.layer);
	random_layer_free(large.desc);

	run_requests(&small, &request, 1);
	request_expect_outputs(&request, before, "after another layer");
	free(before.bytes);
	request_free(&small, &request);
	fixture_close(&small);
}
END_TEST

TCase *invariance_tests(void)
{
	TCase *tests = tcase_create("invariance");

	tcase_add_loop_test(tests, chunking_changes_nothing, 0, ARRAY_SIZE(floats));
	tcase_add_loop_test(tests, neighbours_change_nothing, 0, ARRAY_SIZE(strange_values));
	tcase_add_loop_test(tests, nan_stays_in_its_row, 0, ARRAY_SIZE(floats));
	tcase_add_loop_test(tests, strange_rows_get_valid_experts, 0, 2);
	tcase_add_test(tests, any_thread_may_run_a_batch);
	tcase_add_test(tests, other_layers_change_nothing);
	return tests;
}
