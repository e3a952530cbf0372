/* What the scheduler promises, in simulated time. Each test runs with several seeds. */
#include "common/util.h"
#include "tests/sim/sim.h"
#include "tests/support/suite.h"

#define SEEDS 5

#define DECODERS(n, ...)                                                                                               \
	{                                                                                                              \
		n, 2, 200, __VA_ARGS__                                                                                 \
	}
#define PREFILL(...)                                                                                                   \
	{                                                                                                              \
		1, 4096, 200, __VA_ARGS__                                                                              \
	}

/* For the body of a loop test. */
#define SIMULATE(...) simulate((struct sim_setup){ .seed = _i, __VA_ARGS__ })

static struct sim_score simulate(struct sim_setup setup)
{
	if (!setup.machine.layer_us)
		setup.machine = sim_cpu;
	if (setup.seconds == 0)
		setup.seconds = 5;
	return sim_run(&setup);
}

struct comparison {
	struct sim_score with, without; /* batching */
	double gain[2], least_gain[2];	/* of each group, and of its slowest client */
};

#define COMPARE(...) compare((struct sim_setup){ .seed = _i, .groups = { __VA_ARGS__ } })

static struct comparison compare(struct sim_setup setup)
{
	struct comparison c = { simulate(setup) };

	setup.no_batching = true;
	c.without = simulate(setup);
	for (int i = 0; i < 2; i++) {
		c.gain[i] = c.with.groups[i].rate / c.without.groups[i].rate;
		c.least_gain[i] = c.with.groups[i].least_rate / c.without.groups[i].least_rate;
	}
	return c;
}

START_TEST(clients_fall_into_step)
{
	struct comparison c = COMPARE(DECODERS(8));

	ck_assert_double_gt(c.with.clients_per_batch, 7.5);
	ck_assert_double_gt(c.least_gain[0], 3);
	ck_assert_double_eq(c.without.clients_per_batch, 1);
}
END_TEST

START_TEST(a_lone_client_never_waits)
{
	ck_assert_double_eq(SIMULATE(.groups = { DECODERS(1) }).held_us, 0);
	ck_assert_double_eq(SIMULATE(.groups = { PREFILL() }).held_us, 0);
	ck_assert_double_eq(SIMULATE(.groups = { DECODERS(1, .depth = 3) }).held_us, 0);
	ck_assert_double_eq(SIMULATE(.groups = { DECODERS(1), DECODERS(7, .stop_us = 1e6) }, .warm_up_s = 1.02).held_us,
			    0);
}
END_TEST

START_TEST(newcomers_join_within_a_few_laps)
{
	struct sim_score score =
		SIMULATE(.groups = { DECODERS(4), DECODERS(4, .start_us = 1e6) }, .warm_up_s = 1.1, .seconds = 0.1);

	ck_assert_double_eq(score.clients_per_batch, 8);
}
END_TEST

START_TEST(clients_that_fall_idle_are_forgotten)
{
	struct sim_score score =
		SIMULATE(.groups = { DECODERS(16, .stop_us = 1e6), DECODERS(4, .start_us = 1e6) }, .warm_up_s = 1.3);

	ck_assert_double_eq(score.clients_per_batch, 4);
}
END_TEST

START_TEST(a_slow_client_neither_holds_up_the_rest_nor_starves)
{
	double before = SIMULATE(.groups = { DECODERS(7), DECODERS(1) }).groups[0].rate;

	for (int pause_us = 500; pause_us <= 32000; pause_us *= 2) {
		struct comparison c = COMPARE(DECODERS(7), { 1, 2, pause_us });

		ck_assert_double_gt(c.with.groups[0].rate / before, 0.85);
		ck_assert_double_gt(c.gain[1], 0.6);
		ck_assert_double_lt(c.with.groups[1].longest_us, 2.5 * c.without.groups[1].longest_us);
	}
}
END_TEST

START_TEST(a_pause_between_tokens_does_not_scatter_them)
{
	ck_assert_double_gt(SIMULATE(.groups = { DECODERS(8, .token_pause_us = 5000) }).clients_per_batch, 7.5);
}
END_TEST

/* Merging saves about 7 ms. */
START_TEST(long_pauses_cost_nothing)
{
	for (int pause_us = 2000; pause_us <= 32000; pause_us += pause_us / 4)
		ck_assert_double_gt(COMPARE({ 8, 2, pause_us }).gain[0], 0.98);
}
END_TEST

START_TEST(clients_that_never_meet_share_fairly)
{
	struct comparison ones = COMPARE(DECODERS(1, .n_layers = 1), DECODERS(1, .first_layer = 1, .n_layers = 1));
	struct comparison stages = COMPARE(DECODERS(4, .n_layers = 6), DECODERS(4, .first_layer = 6, .n_layers = 6));
	struct comparison models = COMPARE(DECODERS(4), DECODERS(4, .model = 1));

	for (int i = 0; i < 2; i++) {
		ck_assert_double_gt(ones.gain[i], 0.9);
		ck_assert_double_gt(stages.least_gain[i], 1.7);
		ck_assert_double_gt(models.least_gain[i], 1.7);
	}
}
END_TEST

START_TEST(a_flood_takes_half_of_the_time)
{
	double alone = SIMULATE(.groups = { DECODERS(4) }).groups[0].least_rate;
	struct sim_score score = SIMULATE(.groups = { DECODERS(4), { 1, 2, .depth = SIM_MAX_DEPTH } });

	ck_assert_double_gt(score.groups[0].least_rate / alone, 0.35);
}
END_TEST

START_TEST(prefill_and_decode_share_the_time_by_priority)
{
	static const double shares[] = { 0.2, 0.5, 0.8 };
	struct sim_group_score decode = SIMULATE(.groups = { { 1, 1, 200 } }).groups[0];
	struct sim_group_score prefill = SIMULATE(.groups = { PREFILL() }, .seconds = 40).groups[0];

	for (int priority = PRIORITY_LOW; priority <= PRIORITY_HIGH; priority++) {
		struct sim_score both =
			SIMULATE(.groups = { { 1, 1, 200 }, PREFILL(.priority = priority) }, .seconds = 40);

		ck_assert_double_eq_tol(both.groups[1].rate / prefill.rate, shares[priority + 1], 0.02);
		ck_assert_double_eq_tol(both.groups[0].rate / decode.rate, 1 - shares[priority + 1], 0.02);
		ck_assert_double_lt(both.groups[0].longest_us, prefill.mean_us / 8);
	}
}
END_TEST

START_TEST(prefill_does_not_wait_for_a_client_that_rarely_comes)
{
	double alone = SIMULATE(.groups = { PREFILL() }, .seconds = 20).groups[0].rate;

	ck_assert_double_gt(SIMULATE(.groups = { PREFILL(), { 1, 1, 30000 } }, .seconds = 20).groups[0].rate / alone,
			    0.9);
}
END_TEST

START_TEST(prefills_share_by_priority)
{
	struct sim_score score = SIMULATE(.groups = { PREFILL(), PREFILL(.priority = PRIORITY_HIGH) }, .seconds = 60);

	ck_assert_double_eq_tol(score.groups[1].rate / score.groups[0].rate, 4, 0.6);
}
END_TEST

/* Bulk and quick requests, at each priority. The groups keep to different layers, so they never share a batch. */
START_TEST(reconnecting_for_each_request_gains_nothing)
{
	static const uint32_t rows[] = { 384, 2 };

	for (size_t i = 0; i < 6; i++) {
		struct sim_setup setup = { .seed = _i, .seconds = i % 2 ? 5 : 40 };

		setup.groups[0] = (struct sim_group){ 1, rows[i % 2], .priority = (int)i / 2 - 1, .n_layers = 6 };
		setup.groups[1] = (struct sim_group){ 4, rows[i % 2], .first_layer = 6, .n_layers = 6 };
		double beside_steady = simulate(setup).groups[0].rate;

		setup.groups[1].reconnects = true;
		ck_assert_double_gt(simulate(setup).groups[0].rate / beside_steady, 0.85);
	}
}
END_TEST

START_TEST(priority_gives_a_straggler_more_turns)
{
	double rates[3];

	for (int i = 0; i < 3; i++)
		rates[i] = SIMULATE(.groups = { DECODERS(7), { 1, 2, 2000, .priority = i - 1 } }).groups[1].rate;
	ck_assert(rates[0] > 0 && rates[1] > 1.5 * rates[0] && rates[2] > 1.5 * rates[1]);
}
END_TEST

START_TEST(a_deadline_that_would_hold_without_batching_holds)
{
	struct sim_score score =
		SIMULATE(.groups = { DECODERS(7), { 1, 2, 2000, .deadline_us = 14000 } }, .warm_up_s = 0.2);

	ck_assert_uint_eq(score.groups[1].dropped, 0);
}
END_TEST

START_TEST(deadlines_buy_no_more_than_a_fair_share)
{
	double before = SIMULATE(.groups = { DECODERS(7), DECODERS(1) }).groups[0].rate;
	struct sim_score score = SIMULATE(.groups = { DECODERS(7), DECODERS(1, .deadline_us = 500) });

	ck_assert_double_gt(score.groups[0].rate / before, 0.75);
}
END_TEST

START_TEST(a_crowd_merges_on_a_shared_gpu)
{
	struct sim_setup setup = { sim_h100, { { 64, 16, 150 } }, .warm_up_s = 3, .seconds = 1, .seed = _i };

	setup.machine.switch_us = 25;
	struct comparison c = compare(setup);
	ck_assert_double_gt(c.with.clients_per_batch, 32);
	ck_assert_double_gt(c.least_gain[0], 2);
}
END_TEST

/* ---- Two devices ---- */

/* Gives the scores on an H100 that takes 50 us to start a batch: with the next one queued ahead, and without. */
static struct comparison compare_queueing(struct sim_setup setup, bool is_shared)
{
	setup.machine = sim_h100;
	setup.machine.shared = is_shared;
	setup.machine.launch_us = 50;
	setup.machine.switch_us = is_shared ? 25 : 0;
	setup.warm_up_s = setup.seconds = 3;

	struct comparison c = { .without = sim_run(&setup) };
	setup.queues_ahead = true;
	c.with = sim_run(&setup);
	for (int i = 0; i < 2; i++)
		c.gain[i] = c.with.groups[i].rate / c.without.groups[i].rate;
	return c;
}

#define QUEUEING(is_shared, ...)                                                                                       \
	compare_queueing((struct sim_setup){ .seed = _i, .groups = { __VA_ARGS__ } }, is_shared)

/* A chunk takes about 830 us, so at most 6% can be gained. */
START_TEST(queueing_ahead_hides_the_start_of_a_batch)
{
	ck_assert_double_gt(QUEUEING(false, { 1, 65536, 200 }).gain[0], 1.04);
	ck_assert_double_gt(QUEUEING(false, { 4, 4096, 200 }).gain[0], 1.04);
}
END_TEST

START_TEST(queueing_ahead_spoils_neither_merging_nor_the_shares)
{
	for (int is_shared = 0; is_shared < 2; is_shared++) {
		for (uint32_t clients = 1; clients <= 8; clients *= 8) {
			const struct comparison alone = QUEUEING(is_shared, DECODERS(clients));
			const struct comparison mixed = QUEUEING(is_shared, DECODERS(clients), { 2, 8192, 200 });

			ck_assert_double_gt(alone.with.clients_per_batch, 0.97 * alone.without.clients_per_batch);
			ck_assert_double_gt(alone.gain[0], 0.98);
			ck_assert_double_gt(MIN(mixed.gain[0], mixed.gain[1]), 0.95);
		}
	}
}
END_TEST

static struct sim_machine two_cpus(uint64_t first_model, uint64_t second_model)
{
	struct sim_machine machine = sim_cpu;

	machine.second = &sim_cpu;
	machine.second_layers[0] = first_model;
	machine.second_layers[1] = second_model;
	return machine;
}

/* A scheduler for each device must do as well as one for both, which sees every request of the model. */
static void expect_clients_in_step(struct sim_setup setup)
{
	const struct sim_score own = simulate(setup);

	setup.one_scheduler = true;
	const struct sim_score common = simulate(setup);
	ck_assert_double_gt(own.clients_per_batch, 0.9 * setup.groups[0].clients);
	ck_assert_double_gt(own.clients_per_batch, 0.95 * common.clients_per_batch);
	ck_assert_double_gt(own.groups[0].rate, 0.97 * common.groups[0].rate);
}

START_TEST(clients_stay_in_step_across_a_gpu_and_the_cpu)
{
	/* The CPU has the last layer, the last 8, the second half, or every sixth. */
	static const uint64_t on_cpu[] = { 0x800000000000, 0xff0000000000, 0xffffff000000, 0x820820820820 };

	for (size_t i = 0; i < ARRAY_SIZE(on_cpu); i++) {
		struct sim_setup setup = {
			sim_h100_and_cpu, { { 8, 1, 150 } }, .warm_up_s = 10, .seconds = 10, .seed = _i
		};

		setup.machine.second_layers[0] = on_cpu[i];
		expect_clients_in_step(setup);
	}
}
END_TEST

START_TEST(clients_stay_in_step_across_equal_devices)
{
	static const uint64_t on_second[] = { 0xfc0, 0xc00, 0xaaa };

	for (size_t i = 0; i < ARRAY_SIZE(on_second); i++)
		expect_clients_in_step(
			(struct sim_setup){ two_cpus(on_second[i], 0), { DECODERS(8) }, .warm_up_s = 1, .seed = _i });
}
END_TEST

START_TEST(a_lone_client_never_waits_between_devices)
{
	ck_assert_double_eq(SIMULATE(.machine = sim_h100_and_cpu, .groups = { DECODERS(1) }).held_us, 0);
}
END_TEST

START_TEST(a_model_on_the_cpu_does_not_slow_one_on_the_gpu)
{
	struct sim_setup setup = { sim_h100_and_cpu, { DECODERS(8, .model = 1) }, .warm_up_s = 1, .seed = _i };

	setup.machine.second_layers[0] = UINT64_MAX;
	const double alone = simulate(setup).groups[0].rate;

	setup.groups[1] = (struct sim_group){ 1, 64, 200 };
	const struct sim_score both = simulate(setup);
	ck_assert_double_gt(both.groups[0].rate / alone, 0.95);
	ck_assert_double_gt(both.groups[1].rate, 0);

	setup.one_scheduler = true;
	ck_assert_double_lt(simulate(setup).groups[0].rate / alone, 0.6);
}
END_TEST

START_TEST(no_device_is_held_for_clients_that_have_moved_to_another)
{
	struct sim_score score = SIMULATE(.machine = two_cpus(0, UINT64_MAX),
					  .groups = { PREFILL(), DECODERS(1, .moves_us = 1e6) }, .warm_up_s = 2);

	ck_assert_double_eq(score.held_us, 0);
	ck_assert(score.groups[0].rate > 0 && score.groups[1].rate > 0);
}
END_TEST

START_TEST(prefill_does_not_starve_the_decoding_of_a_split_model)
{
	struct sim_setup setup = {
		sim_h100_and_cpu, { { 4, 1, 150 }, PREFILL() }, .warm_up_s = 5, .seconds = 60, .seed = _i
	};
	const struct sim_score own = simulate(setup);

	setup.one_scheduler = true;
	const struct sim_score common = simulate(setup);
	for (int i = 0; i < 2; i++)
		ck_assert_double_gt(own.groups[i].rate, 0.95 * common.groups[i].rate);
}
END_TEST

int main(void)
{
	const TTest *const all[] = {
		clients_fall_into_step,
		a_lone_client_never_waits,
		newcomers_join_within_a_few_laps,
		clients_that_fall_idle_are_forgotten,
		a_slow_client_neither_holds_up_the_rest_nor_starves,
		a_pause_between_tokens_does_not_scatter_them,
		long_pauses_cost_nothing,
		clients_that_never_meet_share_fairly,
		a_flood_takes_half_of_the_time,
		prefill_and_decode_share_the_time_by_priority,
		prefill_does_not_wait_for_a_client_that_rarely_comes,
		prefills_share_by_priority,
		reconnecting_for_each_request_gains_nothing,
		priority_gives_a_straggler_more_turns,
		a_deadline_that_would_hold_without_batching_holds,
		deadlines_buy_no_more_than_a_fair_share,
		a_crowd_merges_on_a_shared_gpu,
		queueing_ahead_hides_the_start_of_a_batch,
		queueing_ahead_spoils_neither_merging_nor_the_shares,
		clients_stay_in_step_across_a_gpu_and_the_cpu,
		clients_stay_in_step_across_equal_devices,
		a_lone_client_never_waits_between_devices,
		a_model_on_the_cpu_does_not_slow_one_on_the_gpu,
		no_device_is_held_for_clients_that_have_moved_to_another,
		prefill_does_not_starve_the_decoding_of_a_split_model,
		NULL,
	};
	Suite *suite = suite_create("policy");
	TCase *tests = tcase_create("simulated");

	tcase_set_timeout(tests, 60);
	for (size_t i = 0; all[i]; i++)
		tcase_add_loop_test(tests, all[i], 0, SEEDS);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
