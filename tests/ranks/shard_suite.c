/* The sharded back end, with threads for ranks: shard_suite cpu|cuda. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/util.h"
#include "tests/kernels/fixture.h"
#include "tests/ranks/threads.h"
#include "tests/support/suite.h"

#define TIMEOUT_S 600

static const struct rank_grid grids[] = { { 1, 1 }, { 3, 1 }, { 1, 2 }, { 2, 3 }, { 8, 1 } };

static const struct random_layer_options plain = { 40, 24, 6, 2 };

static struct fixture open_plain(uint32_t rows)
{
	return fixture_open(random_layer_create(&plain), rows, 1);
}

static void check_with_adapters(struct layer_desc *desc)
{
	struct random_adapter_options gappy = random_adapter_of_rank(5, 2);
	struct fixture fixture = fixture_open(desc, 32, 1);

	gappy.gaps = true;
	gappy.shared = (struct random_ranks){ 0 };

	struct adapter adapters[] = { adapter_open(&fixture, random_adapter_of_rank(3, 1)),
				      { 0 },
				      adapter_open(&fixture, gappy) };
	const struct request_options requests[] = {
		{ OP_EXPERTS, 7, 5, DTYPE_F16, .adapters = adapters, .n_adapters = 3 },
		{ OP_ROUTE, 2 },
		{ OP_LAYER, 8, .x = DTYPE_BF16, .adapters = adapters, .n_adapters = 3 },
	};

	for (size_t first = 0; first < ARRAY_SIZE(requests); first += 2)
		check_batch(&fixture, requests + first, ARRAY_SIZE(requests) - first);
	adapter_close(&fixture, &adapters[0]);
	adapter_close(&fixture, &adapters[2]);
	fixture_close(&fixture);
}

/* The last grid has more ranks than there are experts. */
START_TEST(every_grid_runs_every_kind_of_layer)
{
	static const struct random_layer_options shapes[] = {
		{ 43, 29, 5, 3, .shared_width = 17, .shared_gate = true, .biases = true },
		{ 40, 24, 5, 2, .shared_width = 8, .norms = true, .activation = ACTIVATION_GEGLU_TANH },
		{ 27, 33, 5, 2, .shared_width = 9, .latent = 35, .activation = ACTIVATION_RELU_SQUARED },
		{ 24, 16, 5, 2, .biases = true, .vocabulary = 50 },
	};
	struct layer_desc *desc = random_layer_create(&shapes[_i % 4]);

	desc->weigh_inputs = _i % 4 == 3;
	job_options.grid = grids[_i / 4];
	check_with_adapters(desc);
}
END_TEST

START_TEST(identity_experts_stay_on_the_first_rank)
{
	job_options.grid = (struct rank_grid){ 2, 2 };
	check_with_adapters(random_layer_create(&(struct random_layer_options){ 40, 24, 7, 3, .identity_experts = 3 }));
}
END_TEST

static const struct random_format formats[] = {
	{ CODING_UINT4, SCALE_F16, 32, true, .input_order = true, .input_scale = true },
	{ CODING_E4M3, SCALE_F32, 64 },
	{ CODING_FLOAT },
	{ CODING_UINT8, SCALE_BF16, .asymmetric = true, .input_scale = true },
	{ CODING_E2M1, SCALE_E4M3, 16, .rounding = ROUNDING_NVFP4 },
	{ CODING_UINT4, SCALE_BF16, 16 },
	{ CODING_E4M3, SCALE_F32, .rounding = ROUNDING_E4M3_STATIC },
};

/* 280 columns are five units, the last of them short, and more than one run of picked rows. */
START_TEST(quantized_experts_are_sliced_between_their_groups)
{
	job_options.grid = grids[2 + _i];
	check_with_adapters(random_layer_create(&(struct random_layer_options){
		48, 280, 7, 2, .biases = true, .formats = formats, .n_formats = ARRAY_SIZE(formats) }));
}
END_TEST

START_TEST(slices_are_batch_invariant)
{
	job_options.grid = (struct rank_grid){ 2, 2 };
	check_layer_invariance(random_layer_create(&(struct random_layer_options){ 40, 24, 5, 3, .shared_width = 8 }));
}
END_TEST

/* Rank 1 has no token in the first waves. */
START_TEST(waves_change_no_bit)
{
	const uint32_t rows = 1100, top_k = _i ? 7 : 2, batch = _i ? rows * 2 / top_k : rows;

	job_options.grid = (struct rank_grid){ 2, 1 + _i };

	struct fixture fixture = open_plain(rows);
	struct request request =
		request_create(&fixture, (struct request_options){ OP_EXPERTS, batch, top_k, DTYPE_BF16 });

	for (uint32_t slot = 0; slot < batch * top_k * 3 / 4; slot++)
		tensor_set_id(&request.ids, slot / top_k, slot % top_k, (int)(slot % 4) - 1);
	run_requests(&fixture, &request, 1);
	request_check(&fixture, &request);

	struct outputs whole = request_take_outputs(&request);

	for (uint32_t row = 0; row < batch; row += 101) {
		struct segment segment = request_segment(&request, row, MIN(101, batch - row));

		run_segments(&fixture, &segment, 1);
	}
	request_expect_outputs(&request, whole, "in batches of one wave");
	free(whole.bytes);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

START_TEST(a_token_goes_once_to_each_owner_and_to_no_other)
{
	static const uint16_t owners[] = { 2, 0, 2, 2, 3, 2 };
	static const int ids[2][4] = { { 0, 2, 2, 4 }, { 5, -1, 3, -1 } };
	static const uint64_t rows[] = { 0, 0, 2, 1 }, slots[] = { 0, 0, 5, 1 };
	struct layer_desc *desc = random_layer_create(&plain);

	desc->owners = owners;
	job_options.grid = (struct rank_grid){ 4, 1 };

	struct fixture fixture = fixture_open(desc, 4, 1);
	struct request request = request_create(&fixture, (struct request_options){ OP_EXPERTS, 2, 4, DTYPE_BF16 });
	const struct rank_stats *ranks = fixture.backend->ranks;

	for (uint32_t slot = 0; slot < 8; slot++)
		tensor_set_id(&request.ids, slot / 4, slot % 4, ids[slot / 4][slot % 4]);
	run_requests(&fixture, &request, 1);
	request_check(&fixture, &request);
	for (size_t i = 0; i < ARRAY_SIZE(rows); i++) {
		ck_assert(ranks[i].rows == rows[i] && ranks[i].slots == slots[i]);
		ck_assert_int_eq(ranks[i].busy_ns > 0, rows[i] > 0);
		ck_assert_int_eq(ranks[i].transferred_bytes > 0, rows[i] > 0);
	}
	ck_assert(ranks[1].weight_bytes == 0 && ranks[2].weight_bytes > 2 * ranks[3].weight_bytes);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

static uint64_t held(const struct backend *backend)
{
	uint64_t sum = 0;

	for (uint32_t i = 0; i < backend->n_ranks; i++)
		sum += backend->ranks[i].weight_bytes;
	return sum;
}

START_TEST(a_load_that_one_rank_fails_leaves_nothing_on_any)
{
	struct fixture fixture = open_plain(4);
	struct backend *backend = fixture.backend;
	const struct random_adapter_options options = random_adapter_of_rank(2, 1);
	struct adapter_desc *updates = random_adapter_create(fixture.desc, &options);
	struct backend_adapter *adapter;
	struct backend_layer *layer;
	struct error err;

	ck_assert_uint_eq(held(backend), fixture.layer->bytes);
	job_spoil(backend, 1);
	assert_fails(backend_load(backend, fixture.context, fixture.desc, &layer, &err), -EIO, "rank 1 on ");
	job_spoil(backend, 2);
	assert_fails(backend_load_adapter(backend, fixture.layer, updates, &adapter, &err), -EIO, "on fire");
	ck_assert_uint_eq(held(backend), fixture.layer->bytes);
	check_batch(&fixture, &(struct request_options){ OP_LAYER, 4 }, 1);
	random_adapter_free(updates);
	fixture_close(&fixture);
}
END_TEST

START_TEST(what_cannot_be_split_is_refused_with_the_sizes)
{
	static const struct random_format unsplittable[] = {
		{ CODING_UINT4, SCALE_F16, 128 },
		{ CODING_E2M1, SCALE_E4M3, 16, .input_order = true, .rounding = ROUNDING_NVFP4 },
	};
	static const char *const causes[] = { "width 200 over 3 tensor ranks: their columns go in groups of 128",
					      "reordered" };
	struct layer_desc *desc = random_layer_create(
		&(struct random_layer_options){ 32, 200, 2, 1, .formats = &unsplittable[_i], .n_formats = 1 });
	struct backend_layer *layer;
	struct error err;

	job_options.grid = (struct rank_grid){ 1, 3 };

	struct fixture fixture = open_plain(4);

	assert_fails(backend_load(fixture.backend, fixture.context, desc, &layer, &err), _i ? -ENOTSUP : -EINVAL,
		     causes[_i]);
	random_layer_free(desc);
	fixture_close(&fixture);
}
END_TEST

#define DEVICE_BYTES 6000

static uint8_t fake_gpus;

static int fixed_free_memory(struct backend *backend, uint64_t *ret, struct error *err)
{
	*ret = DEVICE_BYTES;
	return 0;
}

/* Deals the ranks out to the fake GPUs, or leaves them on the CPU if there are none. Every device has the same name. */
static int open_fake_device(const struct backend_options *options, struct backend **ret, struct error *err)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static struct backend_ops ops;
	static struct device devices[8];
	static unsigned opened;

	int r = cpu_backend_open(options, ret, err);
	if (r < 0 || options->max_rows == 1) /* That is rank 0's dense part. */
		return r;
	pthread_mutex_lock(&lock);
	if (opened++ == 0) {
		ops = *(*ret)->ops;
		ops.free_memory = fixed_free_memory;
	}
	(*ret)->ops = &ops;
	devices[opened] = cpu_device;
	(*ret)->device = &devices[opened];
	(*ret)->device->uuid[0] = fake_gpus ? 1 + opened % fake_gpus : 0;
	pthread_mutex_unlock(&lock);
	return 0;
}

START_TEST(only_ranks_on_the_very_same_device_divide_its_memory)
{
	static const uint64_t most_sharers[] = { 3, 3, 2, 1 };
	struct backend *backend;
	struct error err;
	uint64_t bytes;

	fake_gpus = _i;
	job_options.open = open_fake_device;
	assert_ok(job_open(&(struct backend_options){ 1, 1 }, &backend, &err));
	assert_ok(backend->ops->free_memory(backend, &bytes, &err));
	ck_assert_uint_eq(bytes, DEVICE_BYTES / most_sharers[_i]);
	backend->ops->close(backend);
}
END_TEST

START_TEST(a_rank_of_another_build_is_refused)
{
	struct backend *backend;
	struct error err;

	job_options.odd_rank = 2;
	assert_fails(job_open(&(struct backend_options){ 1, 1 }, &backend, &err), -EPROTO, "another build");
	ck_assert_ptr_nonnull(strstr(err.message, "rank 2"));
}
END_TEST

/* A process would exit now, so nothing is freed. */
START_TEST(a_silent_rank_fails_the_batch)
{
	struct error err;

	job_options.timeout_ms = 500;

	struct fixture fixture = open_plain(40);
	struct request request = request_create(&fixture, (struct request_options){ OP_LAYER, 40 });
	struct segment segment = request_segment(&request, 0, 40);

	job_cut_off(fixture.backend, 2);
	assert_fails(context_run(fixture.context, fixture.layer, &segment, 1, &err), -ENOTRECOVERABLE,
		     "rank 2 has been silent for 0.5 s");
	_Exit(EXIT_SUCCESS);
}
END_TEST

START_TEST(rows_stay_on_the_gpu_if_the_transport_takes_them_there)
{
	job_options.grid = (struct rank_grid){ 2, 2 };
	job_options.takes_gpu_memory = true;
	check_with_adapters(random_layer_create(&plain));
}
END_TEST

static void add(Suite *suite, TCase *tests)
{
	tcase_set_timeout(tests, TIMEOUT_S);
	suite_add_tcase(suite, tests);
}

int main(int argc, char **argv)
{
	const bool on_cpu = argc == 2 && strcmp(argv[1], "cpu") == 0;
	Suite *suite = suite_create("shards");
	TCase *tests = tcase_create("shards");

	if (!on_cpu && (argc != 2 || strcmp(argv[1], "cuda") != 0)) {
		fputs("usage: shard_suite cpu|cuda\n", stderr);
		return EXIT_FAILURE;
	}
	job_options = (struct job_options){ { 3, 1 }, on_cpu ? cpu_backend_open : cuda_backend_open };
	target = on_cpu ? (struct target){ job_open, NULL, CPU_TOLERANCE, CPU_DOUBT }
			: (struct target){ job_open, NULL, CUDA_TOLERANCE, CUDA_DOUBT };

	/* Each rank on a GPU first checks its kernels, which takes the stand-in driver some time. */
	tcase_add_loop_test(tests, every_grid_runs_every_kind_of_layer, on_cpu ? 0 : 4,
			    on_cpu ? 4 * ARRAY_SIZE(grids) : 8);
	tcase_add_loop_test(tests, quantized_experts_are_sliced_between_their_groups, 0, on_cpu ? 2 : 1);
	tcase_add_loop_test(tests, waves_change_no_bit, 0, on_cpu ? 2 : 1);
	if (on_cpu) {
		tcase_add_test(tests, slices_are_batch_invariant);
		tcase_add_test(tests, identity_experts_stay_on_the_first_rank);
		tcase_add_test(tests, a_token_goes_once_to_each_owner_and_to_no_other);
		tcase_add_test(tests, a_load_that_one_rank_fails_leaves_nothing_on_any);
		tcase_add_loop_test(tests, what_cannot_be_split_is_refused_with_the_sizes, 0, 2);
		tcase_add_loop_test(tests, only_ranks_on_the_very_same_device_divide_its_memory, 0, 4);
		tcase_add_test(tests, a_rank_of_another_build_is_refused);
		tcase_add_exit_test(tests, a_silent_rank_fails_the_batch, EXIT_SUCCESS);
		add(suite, accuracy_tests());
		add(suite, invariance_tests());
		add(suite, feature_tests());
		add(suite, fp8_tests());
		add(suite, health_tests());
		add(suite, full_batch_tests(6));
		add(suite, adapter_tests());
	} else {
		tcase_add_test(tests, rows_stay_on_the_gpu_if_the_transport_takes_them_there);
	}
	add(suite, tests);
	return run_suite(suite);
}
