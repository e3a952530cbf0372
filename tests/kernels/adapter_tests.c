/* LoRA adapters, chosen row by row. */
#include <math.h>
#include <stdlib.h>

#include "common/util.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/probe.h"
#include "tests/support/suite.h"

static const enum dtype floats[] = { DTYPE_BF16, DTYPE_F16, DTYPE_F32 };

static void close_all(struct fixture *fixture, struct adapter *adapters, size_t n)
{
	for (size_t i = 0; i < n; i++)
		adapter_close(fixture, &adapters[i]);
	fixture_close(fixture);
}

/* Every operation, each with `rows` rows for every adapter, and a request that names none. */
static void check_operations(struct fixture *fixture, const struct adapter *adapters, size_t n, uint32_t rows)
{
	const struct request_options batch[] = {
		{ OP_ROUTE, 2, .adapters = adapters, .n_adapters = n },
		{ OP_LAYER, rows * n, .x = DTYPE_BF16, .adapters = adapters, .n_adapters = n },
		{ OP_LAYER, 2, .x = DTYPE_BF16 },
		{ OP_EXPERTS, rows * n, .x = DTYPE_BF16, .adapters = adapters, .n_adapters = n },
	};

	check_batch(fixture, batch, ARRAY_SIZE(batch));
}

static const uint32_t ranks[] = { 1, 2, 7, 8, 16, 17, 33, 64, 100, ADAPTER_MAX_RANK };

/* All in one batch. The layer and each adapter have dtypes of their own. */
START_TEST(every_rank)
{
	struct random_layer_options shape = { 75, 43, 3, 2, floats[_i], 17, .shared_gate = true, .biases = true };
	struct fixture fixture = fixture_open(random_layer_create(&shape), 32, 0);
	struct adapter adapters[ARRAY_SIZE(ranks)];

	for (size_t i = 0; i < ARRAY_SIZE(ranks); i++) {
		struct random_adapter_options options = random_adapter_of_rank(ranks[i], i);

		options.dtype = floats[i % 3];
		options.mixed = i % 4 == 2;
		adapters[i] = adapter_open(&fixture, options);
	}
	check_operations(&fixture, adapters, ARRAY_SIZE(adapters), 1);
	close_all(&fixture, adapters, ARRAY_SIZE(adapters));
}
END_TEST

static const struct random_adapter_options partial[] = {
	{ .routed.gate = 4 },
	{ .routed.up = 4 },
	{ .routed.down = 4 },
	{ .shared.gate = 4 },
	{ .shared.up = 4 },
	{ .shared.down = 4 },
	{ { 3, 20, 9 }, { 40, 1, 16 } },
	{ { 8, 8, 8 }, { 8, 8, 8 }, .gaps = true },
	{ { 5, 5, 2 }, { 4, 4, 4 }, .gaps = true, .fused = true },
	{ { 0 } },
};

/* First each alone, since a back end may skip the stages that no row of a batch needs. */
START_TEST(any_choice_of_matrices)
{
	struct random_layer_options shape = { 40, 24, 4, 2, .shared_width = 16 };
	struct fixture fixture = fixture_open(random_layer_create(&shape), 32, 0);
	struct adapter adapters[ARRAY_SIZE(partial)];

	for (size_t i = 0; i < ARRAY_SIZE(partial); i++) {
		adapters[i] = adapter_open(&fixture, partial[i]);
		check_batch(&fixture, &(struct request_options){ OP_LAYER, 3, .adapters = &adapters[i], 1 }, 1);
	}
	check_operations(&fixture, adapters, ARRAY_SIZE(adapters), 1);
	close_all(&fixture, adapters, ARRAY_SIZE(adapters));
}
END_TEST

static const struct random_format exact_formats[] = {
	{ CODING_UINT4, SCALE_F16, 32, true, .input_order = true },
	{ CODING_E2M1, SCALE_E4M3, 16, .input_scale = true },
	{ CODING_E4M3, SCALE_F32, 128, .outer_scale = true },
	{ CODING_FLOAT },
};

static const struct random_format rounding_formats[] = {
	{ CODING_E4M3, SCALE_F32, .rounding = ROUNDING_E4M3_DYNAMIC },
	{ CODING_E2M1, SCALE_E4M3, 16, .rounding = ROUNDING_NVFP4 },
};

/* The last two are longer than a pass along K is likely to be. */
static const struct random_layer_options bases[] = {
	{ 72, 40, 4, 2, .shared_width = 24, .formats = exact_formats, .n_formats = ARRAY_SIZE(exact_formats) },
	{ 72, 40, 4, 2, .shared_width = 24, .formats = &exact_formats[2], .n_formats = 1, .biases = true },
	{ 40, 24, 4, 2, .shared_width = 16, .formats = rounding_formats, .n_formats = ARRAY_SIZE(rounding_formats) },
	{ 43, 17, 3, 2, .shared_width = 9, .norms = true, .activation = ACTIVATION_GEGLU_TANH },
	{ 43, 17, 3, 2, .shared_width = 9, .latent = 21, .activation = ACTIVATION_RELU_SQUARED },
	{ 43, 17, 3, 2, .shared_width = 9, .vocabulary = 20, .biases = true },
	{ 1, 1, 1, 1, .biases = true },
	{ 2090, 9, 2, 1 },
	{ 10, 2090, 2, 1 },
};

START_TEST(every_kind_of_base)
{
	struct layer_desc *desc = random_layer_create(&bases[_i]);

	desc->weigh_inputs = desc->router.vocabulary;

	struct fixture fixture = fixture_open(desc, 32, 0);
	struct adapter adapters[] = {
		adapter_open(&fixture, random_adapter_of_rank(16, 1)),
		{ 0 },
		adapter_open(&fixture, random_adapter_of_rank(5, 2)),
	};

	check_operations(&fixture, adapters, ARRAY_SIZE(adapters), 4);
	close_all(&fixture, adapters, ARRAY_SIZE(adapters));
}
END_TEST

/* The matrix's own input saturates at next to nothing, so y is the update alone, or would be next to nothing too. */
START_TEST(an_update_sees_the_input_unrounded)
{
	static const struct random_format format = { CODING_E4M3, .rounding = ROUNDING_E4M3_STATIC };
	struct layer_desc *desc = probe_layer((struct random_layer_options){ 40, .activation = ACTIVATION_IDENTITY });

	probe_quantize(desc, _i ? &desc->routed.down : &desc->routed.up, 1, &format)->rounding.scale = 1e-9f;

	struct fixture fixture = fixture_open(desc, 16, 0);
	struct adapter adapter =
		adapter_open(&fixture, (struct random_adapter_options){ .routed = { .up = _i ? 0 : 16, _i ? 16 : 0 } });

	check_batch(&fixture, &(struct request_options){ OP_EXPERTS, 4, .x = DTYPE_BF16, .adapters = &adapter, 1 }, 1);
	close_all(&fixture, &adapter, 1);
}
END_TEST

#define CLIENTS 9

/* Eight different ones, and none. */
static void open_clients(struct fixture *fixture, struct adapter adapters[CLIENTS])
{
	for (size_t i = 0; i < CLIENTS; i++)
		adapters[i] = i == 4 ? (struct adapter){ 0 } : adapter_open(fixture, random_adapter_of_rank(16, i));
}

/* A row without an adapter runs alone in a segment that names none, and so in a batch without any. */
START_TEST(eight_adapters_and_none_get_the_bits_they_get_alone)
{
	struct random_layer_options shape = { 72, 40, 4, 2, .shared_width = 24 };
	struct fixture fixture = fixture_open(random_layer_create(_i ? &bases[0] : &shape), CLIENTS, 0);
	struct adapter adapters[CLIENTS];
	struct request requests[CLIENTS];
	struct outputs alone[CLIENTS];

	open_clients(&fixture, adapters);
	for (size_t i = 0; i < CLIENTS; i++) {
		requests[i] = request_create(&fixture, (struct request_options){ OP_LAYER, 1, .adapters = &adapters[i],
										 adapters[i].desc != NULL });
		run_requests(&fixture, &requests[i], 1);
		request_check(&fixture, &requests[i]);
		alone[i] = request_take_outputs(&requests[i]);
	}
	run_requests(&fixture, requests, CLIENTS);
	for (size_t i = 0; i < CLIENTS; i++) {
		request_expect_outputs(&requests[i], alone[i], "beside other adapters");
		free(alone[i].bytes);
		request_free(&fixture, &requests[i]);
	}
	close_all(&fixture, adapters, CLIENTS);
}
END_TEST

/* One adapter for all rows, so that it fills whole tiles; then ranks that differ from each row to the next. */
START_TEST(adapters_are_batch_invariant)
{
	struct random_layer_options shape = { 40, 24, 4, 3, .shared_width = 16 };

	if (_i == 2) {
		shape.formats = exact_formats;
		shape.n_formats = ARRAY_SIZE(exact_formats);
	}

	struct fixture fixture = fixture_open(random_layer_create(&shape), INVARIANCE_ROWS, 0);
	struct adapter adapters[] = {
		adapter_open(&fixture, random_adapter_of_rank(16, 1)),
		{ 0 },
		adapter_open(&fixture, random_adapter_of_rank(3, 2)),
		adapter_open(&fixture, (struct random_adapter_options){ { 70, 0, 33 }, .gaps = true }),
	};

	check_invariance(&fixture,
			 (struct request_options){ OP_LAYER, .adapters = adapters, _i ? ARRAY_SIZE(adapters) : 1 });
	close_all(&fixture, adapters, ARRAY_SIZE(adapters));
}
END_TEST

/* More than there are segments in a batch, since each row may name its own. */
START_TEST(hundreds_of_adapters_in_a_batch)
{
	enum {
		N = BATCH_MAX_SEGMENTS + 4
	};
	struct fixture fixture = fixture_open(random_layer_create(&(struct random_layer_options){ 16, 8, 2, 1 }), N, 0);
	struct adapter adapters[N];

	for (size_t i = 0; i < N; i++)
		adapters[i] = adapter_open(&fixture, random_adapter_of_rank(2, i));
	check_batch(&fixture, &(struct request_options){ OP_EXPERTS, N, .adapters = adapters, N }, 1);
	close_all(&fixture, adapters, N);
}
END_TEST

START_TEST(empty_slots_get_no_update)
{
	struct fixture fixture =
		fixture_open(random_layer_create(&(struct random_layer_options){ 24, 16, 4, 2 }), 4, 0);
	struct adapter adapter = adapter_open(&fixture, random_adapter_of_rank(8, 0));
	static const int32_t ids[][3] = { { -1, 2, 2 }, { -1, -1, -1 }, { 4, INT32_MIN, 0 }, { 3, INT32_MAX, 1 } };
	struct request request =
		request_create(&fixture, (struct request_options){ OP_EXPERTS, 4, 3, .adapters = &adapter, 1 });

	for (uint32_t row = 0; row < ARRAY_SIZE(ids); row++)
		memcpy(tensor_row(&request.ids, row), ids[row], sizeof ids[row]);
	run_requests(&fixture, &request, 1);
	request_check(&fixture, &request);
	request_free(&fixture, &request);
	close_all(&fixture, &adapter, 1);
}
END_TEST

START_TEST(an_adapter_takes_little_more_than_its_weights)
{
	struct random_layer_options shape = { 512, 256, 4, 1 };
	struct fixture fixture = fixture_open(random_layer_create(&shape), 1, 0);
	struct adapter adapter = adapter_open(&fixture, random_adapter_of_rank(64, 0));
	uint64_t weights = (uint64_t)3 * 64 * (shape.hidden + shape.width) * shape.experts * sizeof(uint16_t);

	ck_assert_uint_ge(adapter.loaded->bytes, weights);
	ck_assert_uint_le(adapter.loaded->bytes, weights + weights / 10);
	close_all(&fixture, &adapter, 1);
}
END_TEST

static int fail_to_read(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows, void *out,
			struct error *err)
{
	return error_set(err, -EIO, "the adapter is on fire");
}

/* A larger one grows the scratch memory, and a smaller one may get the address of one that is gone. */
START_TEST(adapters_come_and_go)
{
	struct random_layer_options shape = { 40, 24, 4, 2, .shared_width = 16 };
	struct fixture fixture = fixture_open(random_layer_create(&shape), 4, 0);
	struct adapter kept = adapter_open(&fixture, random_adapter_of_rank(4, 0));
	struct request request =
		request_create(&fixture, (struct request_options){ OP_LAYER, 4, .adapters = &kept, 1 });

	run_requests(&fixture, &request, 1);

	struct outputs before = request_take_outputs(&request);

	for (uint32_t rank = ADAPTER_MAX_RANK; rank >= 2; rank /= 8) {
		struct adapter passing = adapter_open(&fixture, random_adapter_of_rank(rank, rank));

		check_batch(&fixture, &(struct request_options){ OP_LAYER, 4, .adapters = &passing, 1 }, 1);
		adapter_close(&fixture, &passing);
	}

	struct backend *backend = fixture.backend;
	struct adapter_desc broken = *kept.desc;
	struct backend_adapter *unused;
	struct error err;

	broken.shared.down.b.read = fail_to_read;
	assert_fails(backend_load_adapter(backend, fixture.layer, &broken, &unused, &err), -EIO, "is on fire");
	broken.routed.up.a.cols++;
	assert_fails(backend_load_adapter(backend, fixture.layer, &broken, &unused, &err), -EINVAL, "4 x 41");

	run_requests(&fixture, &request, 1);
	request_expect_outputs(&request, before, "after other adapters");
	free(before.bytes);
	request_free(&fixture, &request);
	close_all(&fixture, &kept, 1);
}
END_TEST

TCase *adapter_tests(void)
{
	TCase *tests = tcase_create("adapters");

	tcase_add_loop_test(tests, every_rank, 0, ARRAY_SIZE(floats));
	tcase_add_test(tests, any_choice_of_matrices);
	tcase_add_loop_test(tests, every_kind_of_base, 0, ARRAY_SIZE(bases));
	tcase_add_loop_test(tests, an_update_sees_the_input_unrounded, 0, 2);
	tcase_add_loop_test(tests, eight_adapters_and_none_get_the_bits_they_get_alone, 0, 2);
	tcase_add_loop_test(tests, adapters_are_batch_invariant, 0, 3);
	tcase_add_test(tests, hundreds_of_adapters_in_a_batch);
	tcase_add_test(tests, empty_slots_get_no_update);
	tcase_add_test(tests, an_adapter_takes_little_more_than_its_weights);
	tcase_add_test(tests, adapters_come_and_go);
	return tests;
}
