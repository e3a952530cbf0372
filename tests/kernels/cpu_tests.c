/* What only the CPU back end promises. */
#include <math.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "common/util.h"
#include "kernels/cpu/select.h"
#include "tests/kernels/cpu_exact_tests.h"
#include "tests/kernels/fixture.h"
#include "tests/support/suite.h"

START_TEST(an_unknown_family_lists_the_choices)
{
	struct backend *backend;
	struct error err;

	ck_assert_int_eq(cpu_backend_open(&(struct backend_options){ 1, .isa = "mmx" }, &backend, &err), -ENOTSUP);
	ck_assert_ptr_nonnull(strstr(err.message, "'mmx'"));
	ck_assert_ptr_nonnull(strstr(err.message, "portable"));
}
END_TEST

static struct family sound;

/* Each of these spoils one output of one kernel slightly, for some batches or formats only. */
static void gemm_wrong_for_five_rows(const struct gemm *gemm)
{
	sound.gemm(gemm);
	if (gemm->rows == 5)
		gemm->out[4][gemm->first] *= 1 + 0x1p-16f;
}

static void gemm_wrong_for_6_bits(const struct gemm *gemm)
{
	(gemm->weights->input.dot_group ? sound.dot_gemm : sound.gemm)(gemm);
	for (uint32_t i = 0; gemm->weights->coding == CODING_UINT6 && i < gemm->rows; i++)
		gemm->out[i][gemm->first] *= 1.01f;
}

static void activate_to_nan(const struct activation *activation, const float *gate, float *up, uint32_t length)
{
	sound.activate(activation, gate, up, length);
	up[0] = NAN;
}

START_TEST(a_wrong_family_is_passed_over)
{
	struct family families[MAX_FAMILIES];
	const size_t n = family_list(families);
	const struct family *chosen;
	struct error err;

	for (size_t i = 0; i < n; i++) {
		sound = families[i];

		struct family list[] = { sound, sound, sound, sound, families[n - 1] };

		list[0].gemm = gemm_wrong_for_five_rows;
		*(sound.dot_gemm ? &list[1].dot_gemm : &list[1].gemm) = gemm_wrong_for_6_bits;
		list[2].activate = activate_to_nan;
		assert_ok(family_first_right(list, ARRAY_SIZE(list), &chosen, &err));
		ck_assert_int_eq(chosen - list, 3);
	}
}
END_TEST

/* Where the machine has fewer nodes than are asked for, the weights are still divided. */
START_TEST(threads_and_nodes_change_nothing)
{
	static const uint32_t threads[] = { 1, 2, 3, 17, 2, 4, 1 }, nodes[] = { 1, 1, 1, 1, 2, 3, 16 };
	static const struct random_format formats[] = { { CODING_FLOAT }, { CODING_UINT4, SCALE_F16, 32, true } };
	struct random_layer_options shape = { 530,
					      300,
					      5,
					      2,
					      .shared_width = 2100,
					      .shared_gate = true,
					      .biases = true,
					      .formats = formats,
					      .n_formats = ARRAY_SIZE(formats) };
	struct outputs first = { 0 };

	for (size_t i = 0; i < ARRAY_SIZE(threads); i++) {
		target.nodes = nodes[i];

		struct fixture fixture = fixture_open(random_layer_create(&shape), 60, threads[i]);
		struct adapter adapter = adapter_open(&fixture, random_adapter_of_rank(9, 1));
		struct request request =
			request_create(&fixture, (struct request_options){ OP_LAYER, _i ? 60 : 1, .adapters = &adapter,
									   .n_adapters = 1 });

		run_requests(&fixture, &request, 1);
		if (i == 0) {
			request_check(&fixture, &request);
			first = request_take_outputs(&request);
		} else {
			request_expect_outputs(&request, first, "with more threads or nodes");
		}
		request_free(&fixture, &request);
		adapter_close(&fixture, &adapter);
		fixture_close(&fixture);
	}
	target.nodes = 0;
	free(first.bytes);
}
END_TEST

static long sleeps_so_far(void)
{
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	return usage.ru_nvcsw;
}

/* A thread that was woken for each batch would go back to sleep after each. */
START_TEST(tiny_batches_wake_nobody)
{
	enum {
		BATCHES = 500
	};
	struct fixture fixture =
		fixture_open(random_layer_create(&(struct random_layer_options){ 64, 32, 8, 2 }), 4, 4);
	struct request request = request_create(&fixture, (struct request_options){ OP_LAYER, 4 });
	struct segment segment = request_segment(&request, 0, 4);
	long before = sleeps_so_far();

	for (int i = 0; i < BATCHES; i++)
		run_segments(&fixture, &segment, 1);
	ck_assert_int_lt(sleeps_so_far() - before, BATCHES / 10);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

static uint64_t peak_memory(void)
{
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	return (uint64_t)usage.ru_maxrss * 1024;
}

START_TEST(loading_takes_little_more_than_the_weights)
{
	struct random_layer_options shape = { 2048, 2048, 2, 1 };
	uint64_t weights = (uint64_t)3 * shape.hidden * shape.width * shape.experts * sizeof(uint16_t);
	uint64_t before = peak_memory();
	struct fixture fixture = fixture_open(random_layer_create(&shape), 2048, 8);

	ck_assert_uint_ge(fixture.layer->bytes, weights);
	ck_assert_uint_lt(fixture.layer->bytes, weights + weights / 100);
	ck_assert_uint_lt(peak_memory() - before, weights + weights / 4);
	fixture_close(&fixture);
}
END_TEST

static void expect_refusal(const struct fixture *fixture, const struct layer_desc *desc, const char *cause)
{
	struct backend_layer *layer;
	struct error err;

	ck_assert_int_lt(backend_load(fixture->backend, fixture->context, desc, &layer, &err), 0);
	ck_assert_msg(strstr(err.message, cause), "'%s' does not say '%s'", err.message, cause);
}

START_TEST(a_malformed_layer_is_refused)
{
	struct fixture fixture =
		fixture_open(random_layer_create(&(struct random_layer_options){ 24, 16, 8, 3 }), 4, 0);
	struct layer_desc desc = *fixture.desc;

	desc.router.n_groups = 3;
	expect_refusal(&fixture, &desc, "3 equal groups");
	desc.router.n_groups = 4;
	expect_refusal(&fixture, &desc, "top_k");

	desc = *fixture.desc;
	desc.routed.down.cols = 17;
	expect_refusal(&fixture, &desc, "down weights are");

	desc = *fixture.desc;
	desc.router.weight.dtype = DTYPE_I32;
	expect_refusal(&fixture, &desc, "router weights are not BF16");
	desc.routed.count = LAYER_MAX_EXPERTS + 1;
	expect_refusal(&fixture, &desc, "8193");
	fixture_close(&fixture);
}
END_TEST

START_TEST(an_oversized_batch_is_refused)
{
	static const struct request_options batches[] = {
		{ OP_LAYER, 5 },
		{ OP_EXPERTS, 4, 9 },
		{ OP_ROUTE, 1, 1 },
	};
	struct fixture fixture =
		fixture_open(random_layer_create(&(struct random_layer_options){ 24, 16, 8, 3 }), 4, 0);
	struct request request = request_create(&fixture, batches[_i]);
	struct segment segment = request_segment(&request, 0, request.options.rows);

	ck_assert_int_eq(context_run(fixture.context, fixture.layer, &segment, 1, NULL), -EINVAL);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

TCase *cpu_tests(void)
{
	TCase *tests = tcase_create("cpu");

	tcase_add_test(tests, an_unknown_family_lists_the_choices);
	tcase_add_test(tests, a_wrong_family_is_passed_over);
	tcase_add_loop_test(tests, threads_and_nodes_change_nothing, 0, 2);
	tcase_add_test(tests, tiny_batches_wake_nobody);
	tcase_add_test(tests, loading_takes_little_more_than_the_weights);
	tcase_add_test(tests, a_malformed_layer_is_refused);
	tcase_add_loop_test(tests, an_oversized_batch_is_refused, 0, 3);
	add_cpu_exact_tests(tests);
	return tests;
}
