/* What only the CUDA back end does; tests/kernels has what every back end must. CK_RUN_CASE=NAME selects one part. */
#include "tests/cuda/cuda_tests.h"

#include "common/util.h"
#include "tests/support/runner.h"

#define TIMEOUT_S 600

struct error error;

struct backend *open_backend(uint32_t max_rows, struct context **ret_context)
{
	struct backend *backend;

	assert_ok(cuda_backend_open(&(struct backend_options){ .max_rows = max_rows }, &backend, &error));
	if (ret_context)
		assert_ok(backend->ops->open_context(backend, ret_context, &error));
	return backend;
}

size_t free_device_bytes(void)
{
	size_t free_bytes, total_bytes;

	assert_ok(CUDA_CALL(&error, MemGetInfo, &free_bytes, &total_bytes));
	return free_bytes;
}

int main(void)
{
	TCase *parts[] = { plan_tests(), pack_tests(),	 scratch_tests(), report_tests(), tile_tests(),
			   twin_tests(), tactic_tests(), fault_tests(),	  buffer_tests() };
	Suite *suite = suite_create("cuda");

	for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
		tcase_set_timeout(parts[i], TIMEOUT_S);
		suite_add_tcase(suite, parts[i]);
	}
	return run_suite(suite);
}
