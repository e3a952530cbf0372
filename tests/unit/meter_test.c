#include <math.h>

#include "daemon/telemetry/layer_meter.h"
#include "tests/support/suite.h"

#define WINDOW_NS (10 * NS_PER_S)
#define START_NS (1001 * NS_PER_S)

START_TEST(a_bucket_includes_its_upper_bound)
{
	static const uint64_t values[] = { 0, 1, 2, 3, 4, 16384, 16385 };
	struct histogram histogram = { 0 };

	for (size_t i = 0; i < ARRAY_SIZE(values); i++)
		histogram_observe(&histogram, &size_scale, values[i]);
	ck_assert_mem_eq(histogram.buckets, ((uint64_t[16]){ 2, 1, 2, [14] = 1, 1 }), sizeof(uint64_t[16]));
	ck_assert(histogram.count == 7 && histogram.sum == 32779 && histogram.min == 0 && histogram.max == 16385);
	ck_assert_double_eq(scale_bound(&duration_scale, 0), 10e-6);
	ck_assert(isinf(scale_bound(&size_scale, 15)));
}
END_TEST

START_TEST(quantiles_stay_within_what_was_seen)
{
	struct histogram even = { 0 }, same = { 0 }, sum = { 0 };

	ck_assert(isnan(histogram_quantile(&even, &duration_scale, 0.5)));
	for (uint64_t us = 1; us <= 4000; us++) {
		histogram_observe(&even, &duration_scale, us * NS_PER_US);
		histogram_observe(&same, &duration_scale, 100 * NS_PER_S);
	}
	ck_assert_double_eq_tol(histogram_quantile(&even, &duration_scale, 0.6), 2400e-6, 1e-9);
	ck_assert_double_eq_tol(histogram_quantile(&even, &duration_scale, 0.99), 3960e-6, 1e-9);
	histogram_add(&sum, &same);
	histogram_add(&sum, &(struct histogram){ 0 });
	ck_assert_double_eq(histogram_quantile(&sum, &duration_scale, 0.5), 100);
}
END_TEST

/* One token a second, from the middle of a slice. */
START_TEST(the_window_forgets_and_the_total_does_not)
{
	static struct meter meter;
	uint64_t now = START_NS;

	meter_init(&meter, WINDOW_NS, now);
	for (uint64_t n = 1; n <= 30; n++, now += NS_PER_S) {
		meter_add_work(&meter, &(struct batch_outline){ n, 1, 1 }, &(struct work){ .tokens = 1 }, now);

		struct usage recent = meter_read(&meter, PERIOD_RECENT, now + NS_PER_S - 1);
		ck_assert_uint_eq(recent.work.tokens, n < 10 ? n : 9 + n % 2);
		ck_assert_uint_eq(recent.elapsed_ns + 1, recent.work.tokens * NS_PER_S);
		ck_assert_uint_eq(meter_read(&meter, PERIOD_ALL, now).work.tokens, n);
	}
	now += WINDOW_NS;
	ck_assert_uint_eq(meter_read(&meter, PERIOD_RECENT, now).work.tokens, 0);
	meter_add_failure(&meter, now);
	ck_assert_uint_eq(meter_read(&meter, PERIOD_RECENT, now).requests_failed, 1);
	ck_assert_uint_eq(meter_read(&meter, PERIOD_ALL, now).histograms[MEASURE_BATCH_TOKENS].count, 30);
}
END_TEST

/* Four experts of 100 weights in 50 bytes each. */
static const struct layer_footprint footprint = { .router = { 10, 20 }, .routed = { 400, 200 }, .dense = { 300, 600 } };

START_TEST(a_batch_reads_each_expert_once)
{
	const struct segment segments[] = {
		{ OP_EXPERTS, .rows = 2, .top_k = 2, .used_ids = (int32_t[]){ 0, EXPERT_NONE, 1, 77 } },
		{ OP_ROUTE, .rows = 1, .top_k = 2, .used_ids = (int32_t[]){ 2, 3 } },
		{ OP_LAYER, .rows = 1, .top_k = 2, .used_ids = (int32_t[]){ 1, 0 } },
	};
	struct layer_meter meter;
	struct work shares[3];

	ck_assert(layer_meter_init(&meter, footprint, (struct layer_sizes){ .experts = 4 }, WINDOW_NS));
	layer_meter_divide(&meter, segments, 1, 8, shares);
	ck_assert_mem_eq(shares, (&(struct work){ 2, 8, 100, 400 }), sizeof *shares);
	layer_meter_divide(&meter, segments, 3, 8, shares);
	ck_assert_mem_eq(shares, ((struct work[]){ { 2, 4, 360, 400 }, { 1, 2, 180, 20 }, { 1, 2, 180, 1020 } }),
			 sizeof shares);
	layer_meter_destroy(&meter);
}
END_TEST

START_TEST(an_identity_expert_has_a_load_and_costs_nothing)
{
	const struct segment segment = { OP_EXPERTS, .rows = 2, .top_k = 2, .used_ids = (int32_t[]){ 0, 5, 1, 5 } };
	struct layer_meter meter;
	struct work share;

	ck_assert(layer_meter_init(&meter, footprint, (struct layer_sizes){ .experts = 6, .identity_experts = 2 },
				   WINDOW_NS));
	layer_meter_divide(&meter, &segment, 1, 8, &share);
	ck_assert_mem_eq(&share, (&(struct work){ 2, 8, 100, 400 }), sizeof share);
	layer_meter_add(&meter, &segment, START_NS);
	ck_assert_uint_eq(layer_meter_read(&meter, PERIOD_ALL, START_NS)->counts[5], 2);
	layer_meter_destroy(&meter);
}
END_TEST

START_TEST(routing_alone_shows_in_the_health_and_not_in_the_load)
{
	struct segment segment = { OP_ROUTE, .rows = 1, .top_k = 1, .used_ids = (int32_t[]){ 3 },
				   .health = { 1, (uint32_t[]){ 1 }, 9, (float[]){ 0, 0, 0, 1 } } };
	struct layer_meter meter;

	ck_assert(layer_meter_init(&meter, footprint, (struct layer_sizes){ .experts = 4 }, WINDOW_NS));
	layer_meter_add(&meter, &segment, START_NS);
	segment.op = OP_EXPERTS;
	segment.health.rows = 0;
	layer_meter_add(&meter, &segment, START_NS + WINDOW_NS);

	const struct routing_tally *tally = layer_meter_read(&meter, PERIOD_ALL, START_NS + WINDOW_NS);
	ck_assert(tally->rows == 1 && tally->counts[3] == 1);
	ck_assert(routing_report(tally, 1).load_balance_loss == 4 && routing_report(tally, 1).z_loss == 9);
	tally = layer_meter_read(&meter, PERIOD_RECENT, START_NS + WINDOW_NS);
	ck_assert(tally->counts[3] == 1 && isnan(routing_report(tally, 1).z_loss));
	layer_meter_destroy(&meter);
}
END_TEST

int main(void)
{
	Suite *suite = suite_create("meter");
	TCase *tests = tcase_create("meters");

	tcase_add_test(tests, a_bucket_includes_its_upper_bound);
	tcase_add_test(tests, quantiles_stay_within_what_was_seen);
	tcase_add_test(tests, the_window_forgets_and_the_total_does_not);
	tcase_add_test(tests, a_batch_reads_each_expert_once);
	tcase_add_test(tests, an_identity_expert_has_a_load_and_costs_nothing);
	tcase_add_test(tests, routing_alone_shows_in_the_health_and_not_in_the_load);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
