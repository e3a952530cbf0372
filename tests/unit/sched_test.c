/* How batches are cut, and the cost model. tests/sim covers which batch runs when. */
#include "common/util.h"
#include "daemon/sched/sched.h"
#include "tests/support/suite.h"

#define MAX_ROWS 16
#define TOP_K 4

/* Up to 64 slots are quick, and a chunk has 768. */
static const struct cost_shape shape = { .experts = 16, .top_k = TOP_K, .knee = 4, .slot_flop = 1e9 };

static struct sched sched;
static struct sched_model model;
static struct sched_queue layers[3];
static struct sched_client clients[BATCH_MAX_SEGMENTS + 5];
static struct sched_pauses pauses[ARRAY_SIZE(clients)];
static struct sched_job jobs[600];
static size_t n_jobs;
static enum priority priority; /* of the next jobs */
static struct sched_batch batch;
static uint64_t now = NS_PER_S, holds;

static void start(uint32_t max_rows, bool merge)
{
	sched_init(&sched, max_rows, merge);
	sched_add_model(&sched, &model, false);
	for (size_t i = 0; i < ARRAY_SIZE(layers); i++)
		sched_add_queue(&model, &layers[i], shape, max_rows * TOP_K);
	for (size_t i = 0; i < ARRAY_SIZE(clients); i++)
		sched_client_init(&clients[i], &pauses[i]);
}

static struct sched_job *add(long layer, long client, uint32_t rows, uint32_t top_k)
{
	jobs[n_jobs] = (struct sched_job){ &layers[layer], &clients[client],	 rows,
					   top_k,	   .priority = priority, .deadline_ns = NEVER };
	sched_add(&sched, &jobs[n_jobs], ++now);
	return &jobs[n_jobs++];
}

/* Waits out any hold. Returns false if nothing waits. */
static bool run_batch(void)
{
	uint64_t wake_ns;

	while (!sched_next(&sched, now, &batch, &wake_ns)) {
		if (wake_ns == NEVER)
			return false;
		ck_assert(wake_ns > now && wake_ns < now + NS_PER_S);
		now = wake_ns;
		holds++;
	}
	now += (uint64_t)(10 * NS_PER_US * (1 + cost_work(&shape, batch.loads)));
	sched_finish(&sched, &batch, now);
	for (size_t i = 0; i < batch.n_parts; i++)
		if (batch.parts[i].job->rows_issued == batch.parts[i].job->rows)
			sched_remove(&sched, batch.parts[i].job, now);
	return true;
}

static void expect_batch(int layer, size_t parts, uint32_t rows, uint32_t n_clients)
{
	ck_assert(run_batch());
	ck_assert_ptr_eq(batch.queue, &layers[layer]);
	ck_assert_uint_eq(batch.n_parts, parts);
	ck_assert_uint_eq(batch.rows, rows);
	ck_assert_uint_eq(batch.clients, n_clients);
}

START_TEST(only_jobs_of_one_layer_merge)
{
	start(MAX_ROWS, true);
	add(1, 7, 2, TOP_K);
	add(0, 8, 1, TOP_K);
	add(1, 9, 3, TOP_K);
	add(1, 7, 4, TOP_K);
	expect_batch(1, 3, 9, 2);
	expect_batch(0, 1, 1, 1);
	ck_assert(!run_batch());
}
END_TEST

START_TEST(without_merging_each_job_runs_alone)
{
	start(MAX_ROWS, false);
	add(0, 1, 2, TOP_K);
	add(0, 2, 3, TOP_K);
	expect_batch(0, 1, 2, 1);
	expect_batch(0, 1, 3, 1);
}
END_TEST

START_TEST(a_long_job_lets_others_in_between_its_chunks)
{
	start(MAX_ROWS, true);
	add(0, 1, 40, TOP_K);
	expect_batch(0, 1, 16, 1);
	add(0, 2, 1, TOP_K);
	add(1, 3, 1, TOP_K);
	expect_batch(0, 1, 1, 1);
	expect_batch(1, 1, 1, 1);
	expect_batch(0, 1, 16, 1);
	ck_assert_uint_eq(batch.parts[0].first_row, 16);
	expect_batch(0, 1, 8, 1);
}
END_TEST

/* A chunk has about 192 rows. */
START_TEST(no_chunk_reads_the_weights_for_a_few_rows)
{
	start(4096, true);
	add(0, 1, 200, TOP_K);
	expect_batch(0, 1, 200, 1);
	add(0, 1, 600, TOP_K);
	for (int i = 0; i < 3; i++)
		expect_batch(0, 1, 200, 1);
}
END_TEST

START_TEST(a_bulk_batch_takes_others_along)
{
	start(4096, true);
	add(1, 0, 1, TOP_K);
	expect_batch(1, 1, 1, 1); /* so that the bulk lane is next */
	add(0, 1, 100, TOP_K);
	add(0, 2, 100, TOP_K);
	add(0, 3, 2, TOP_K);
	expect_batch(0, 3, 192, 3);
	expect_batch(0, 1, 10, 1);
}
END_TEST

/* Prefill and decoding in turn, and then at once. */
START_TEST(a_client_is_waited_for_only_while_it_may_come)
{
	start(4096, true);
	for (int i = 0; i < 20; i++) {
		add(0, 0, i % 4 ? 1 : 100, TOP_K);
		ck_assert(run_batch());
	}
	ck_assert_uint_eq(holds, 0);

	add(0, 0, 1000, TOP_K);
	add(1, 0, 1, TOP_K);
	while (run_batch())
		continue;
	ck_assert_uint_gt(holds, 0);
}
END_TEST

START_TEST(many_small_jobs_are_bulk)
{
	start(4096, true);
	for (int i = 0; i < 20; i++)
		ck_assert(add(i % 3, 1, 1, TOP_K)->bulk == (i >= 16));
	while (run_batch())
		continue;
	ck_assert(!add(0, 1, 16, TOP_K)->bulk);
}
END_TEST

/* As quick jobs, and as bulk ones of two chunks. */
START_TEST(a_clients_own_jobs_go_by_priority)
{
	uint32_t rows = _i ? MAX_ROWS : 1, chunks = 1 + _i;

	start(MAX_ROWS, true);
	for (priority = PRIORITY_LOW; priority <= PRIORITY_HIGH; priority++)
		add(priority + 1, 0, rows * chunks, TOP_K);
	for (uint32_t i = 0; i < 3 * chunks; i++)
		expect_batch(2 - (int)(i / chunks), 1, rows, 1);
}
END_TEST

START_TEST(a_larger_top_k_gets_fewer_rows)
{
	start(MAX_ROWS, true);
	add(0, 1, 3, 32);
	expect_batch(0, 1, 2, 1);
	expect_batch(0, 1, 1, 1);
}
END_TEST

START_TEST(a_batch_has_a_bounded_number_of_parts)
{
	start(4096, true);
	for (int i = 0; i < BATCH_MAX_SEGMENTS + 5; i++)
		add(0, i, 1, 1);
	expect_batch(0, BATCH_MAX_SEGMENTS, BATCH_MAX_SEGMENTS, BATCH_MAX_SEGMENTS);
	expect_batch(0, 5, 5, 5);
}
END_TEST

START_TEST(removed_rows_never_run)
{
	start(MAX_ROWS, true);
	struct sched_job *begun = add(0, 1, 40, TOP_K);

	expect_batch(0, 1, 16, 1);
	sched_remove(&sched, add(1, 2, 1, TOP_K), now);
	add(2, 3, 1, TOP_K);
	sched_remove(&sched, begun, now);
	expect_batch(2, 1, 1, 1);
	ck_assert(!run_batch());
}
END_TEST

static uint32_t rows_done[ARRAY_SIZE(jobs)];

static void check_batch(uint32_t max_rows)
{
	uint32_t slots = 0;

	for (const struct sched_part *part = batch.parts; part < batch.parts + batch.n_parts; part++) {
		ck_assert(part->job->queue == batch.queue && part->rows > 0);
		ck_assert_uint_eq(part->first_row, rows_done[part->job - jobs]);
		rows_done[part->job - jobs] += part->rows;
		slots += part->rows * part->job->top_k;
	}
	ck_assert(slots > 0 && slots <= max_rows * TOP_K && batch.rows <= max_rows);
}

/* Its place goes to a new client, whose memory the scheduler must not mistake for the old one's. */
static void leave(struct sched_client *client)
{
	for (size_t i = 0; i < n_jobs; i++) {
		if (jobs[i].client == client && rows_done[i] < jobs[i].rows) {
			sched_remove(&sched, &jobs[i], now);
			rows_done[i] = jobs[i].rows;
		}
	}
	sched_client_leave(client);
	*client->pauses = (struct sched_pauses){ 0 };
	sched_client_init(client, client->pauses);
}

START_TEST(every_row_runs_once_in_order_and_within_the_limits)
{
	unsigned short seed[3] = { 1, 2, (unsigned short)_i };
	uint32_t max_rows = _i % 2 ? MAX_ROWS : 300;
	bool ran = true;

	start(max_rows, _i % 5);
	while (ran || n_jobs < ARRAY_SIZE(jobs)) {
		for (long n = nrand48(seed) % 3; n > 0 && n_jobs < ARRAY_SIZE(jobs); n--)
			add(nrand48(seed) % 3, nrand48(seed) % 9, 1 + nrand48(seed) % (nrand48(seed) % 16 ? 3 : 500),
			    1 + nrand48(seed) % (_i % 3 ? 4 : 32));
		priority = (int)(nrand48(seed) % 3) - 1;
		if (nrand48(seed) % 20 == 0)
			leave(&clients[nrand48(seed) % 9]);
		ran = run_batch();
		if (ran)
			check_batch(max_rows);
	}
	for (size_t i = 0; i < n_jobs; i++)
		ck_assert_uint_eq(rows_done[i], jobs[i].rows);
}
END_TEST

START_TEST(work_is_the_experts_read_and_the_arithmetic)
{
	ck_assert_double_eq(cost_work(&shape, 0), 0);
	ck_assert_double_eq_tol(cost_work(&shape, TOP_K), 4 + 1, 1e-9);
	ck_assert_double_eq_tol(cost_work(&shape, 2 * TOP_K), 7 + 2, 1e-9);
	ck_assert_double_eq_tol(cost_work(&shape, 4000), 16 + 1000, 1e-9);
}
END_TEST

START_TEST(costs_are_learned_and_a_stall_is_not)
{
	struct cost_model cost = { 0 };

	for (int i = 0; i < 500; i++)
		cost_learn(&cost, 8 + i % 4 * 30, 2e5 + 1e4 * (8 + i % 4 * 30));
	ck_assert_double_eq_tol(cost.overhead_ns / 2e5, 1, 0.01);
	ck_assert_double_eq_tol(cost.ns_per_work / 1e4, 1, 0.01);

	cost_learn(&cost, 8, 1e9);
	ck_assert_double_eq_tol(cost_ns(&cost, 8) / 2.8e5, 1, 0.1);
}
END_TEST

int main(void)
{
	Suite *suite = suite_create("sched");
	TCase *tests = tcase_create("batches");

	tcase_set_timeout(tests, 60);
	tcase_add_test(tests, only_jobs_of_one_layer_merge);
	tcase_add_test(tests, without_merging_each_job_runs_alone);
	tcase_add_test(tests, a_long_job_lets_others_in_between_its_chunks);
	tcase_add_test(tests, no_chunk_reads_the_weights_for_a_few_rows);
	tcase_add_test(tests, a_bulk_batch_takes_others_along);
	tcase_add_test(tests, a_client_is_waited_for_only_while_it_may_come);
	tcase_add_test(tests, many_small_jobs_are_bulk);
	tcase_add_loop_test(tests, a_clients_own_jobs_go_by_priority, 0, 2);
	tcase_add_test(tests, a_larger_top_k_gets_fewer_rows);
	tcase_add_test(tests, a_batch_has_a_bounded_number_of_parts);
	tcase_add_test(tests, removed_rows_never_run);
	tcase_add_loop_test(tests, every_row_runs_once_in_order_and_within_the_limits, 0, 30);
	tcase_add_test(tests, work_is_the_experts_read_and_the_arithmetic);
	tcase_add_test(tests, costs_are_learned_and_a_stall_is_not);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
