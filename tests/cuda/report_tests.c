/* The ring in which batches on a client's stream leave their results. The tests launch its kernel by itself. */
#include <stdlib.h>

#include "kernels/cuda/reporter.h"
#include "tests/cuda/cuda_tests.h"

#define TOP_K 32
#define ROWS (LAUNCHER_RECORD_SLOTS / TOP_K)
#define EXPERTS 1000
#define RECORDS_IN_RING (REPORT_RING_WORDS / LAUNCHER_RECORD_SLOTS)

static struct gpu gpu;
static struct reporter reporter;
static struct memory ids;

static int32_t id_of(uint32_t tag, uint32_t slot)
{
	return (int32_t)((tag + slot) % EXPERTS);
}

static void report(uint32_t tag)
{
	struct report_params params = { (void *)reporter.page.address, (void *)reporter.state.address, ROWS, 1 };

	params.parts[0] = (struct report_part){ { tag, OP_EXPERTS, ROWS, TOP_K, EXPERTS }, .ids = (void *)ids.address };
	for (uint32_t slot = 0; slot < LAUNCHER_RECORD_SLOTS; slot++)
		((int32_t *)ids.host)[slot] = id_of(tag, slot);
	assert_ok(CUDA_CALL(&error, LaunchKernel, reporter.report, 1, 1, 1, REPORT_THREADS, 1, 1, sizeof(uint32_t),
			    gpu.streams.main, (void *[]){ &params }, NULL));
	assert_ok(gpu_drain(&gpu, 0, &error));
}

static void expect_record(uint32_t tag)
{
	struct launcher_record record;
	uint32_t wrong = 0;

	ck_assert(reporter_take_record(&reporter, &record));
	ck_assert_uint_eq(record.tag, tag);
	for (uint32_t slot = 0; slot < LAUNCHER_RECORD_SLOTS; slot++)
		wrong += record.segment.used_ids[slot] != id_of(tag, slot);
	ck_assert_uint_eq(wrong, 0);
}

START_TEST(records_wrap_around_and_an_overrun_loses_them_whole)
{
	struct launcher_record record;
	uint32_t tag = 1;

	assert_ok(gpu_open(&gpu, 0, &error));
	assert_ok(reporter_open(&reporter, gpu.streams.main, &error));
	assert_ok(gpu_alloc_pinned(sizeof(int32_t[LAUNCHER_RECORD_SLOTS]), &ids, &error));
	for (; tag <= RECORDS_IN_RING + 1; tag += 2) {
		report(tag);
		report(tag + 1);
		expect_record(tag);
		expect_record(tag + 1);
		ck_assert(!reporter_take_record(&reporter, &record));
	}
	for (uint32_t i = 0; i < RECORDS_IN_RING; i++)
		report(tag++);
	ck_assert(!reporter_take_record(&reporter, &record));
	report(tag);
	expect_record(tag);

	gpu_free(&ids);
	reporter_close(&reporter);
	gpu_close(&gpu);
}
END_TEST

TCase *report_tests(void)
{
	TCase *tests = tcase_create("reports");

	tcase_add_test(tests, records_wrap_around_and_an_overrun_loses_them_whole);
	return tests;
}
