/* What the back end asks of the driver, and what it does when the driver or a kernel lets it down. The tests stand
 * between the two by replacing entries of the driver's table. */
#include <stdio.h>
#include <unistd.h>

#include "common/util.h"
#include "kernels/cuda/device.h"
#include "tests/cuda/cuda_tests.h"

#define HIDDEN 24
#define ROWS 2
#define TOP_K 2

/* Routing, two GEMMs for the routed experts and two for the shared one, and finish. */
#define LAUNCHES_PER_LAYER 6

static struct cuda_driver real;

static struct {
	unsigned launches, allocations, waits, copies; /* A fill counts as a copy. */
	CUfunction skipped;			       /* is reported as launched */
	unsigned failing_launch;		       /* counted from 1 */
	CUresult launch_result, wait_result;
	unsigned failing_allocation;
} spy;

static CUresult spy_launch(const CUlaunchConfig *config, CUfunction function, void **params, void **extra)
{
	if (++spy.launches == spy.failing_launch)
		return spy.launch_result;
	if (function == spy.skipped)
		return CUDA_SUCCESS;
	return real.LaunchKernelEx(config, function, params, extra);
}

/* Zeroed, so that the kernels after a skipped one find indices that are wrong but harmless. */
static CUresult spy_alloc(CUdeviceptr *ret, size_t bytes)
{
	CUresult result =
		++spy.allocations == spy.failing_allocation ? CUDA_ERROR_OUT_OF_MEMORY : real.MemAlloc(ret, bytes);

	if (result == CUDA_SUCCESS && spy.skipped)
		result = real.MemsetD8Async(*ret, 0, bytes, NULL);
	return result == CUDA_SUCCESS ? real.CtxSynchronize() : result;
}

static CUresult spy_host_alloc(void **ret, size_t bytes, unsigned flags)
{
	return ++spy.allocations == spy.failing_allocation ? CUDA_ERROR_OUT_OF_MEMORY
							   : real.MemHostAlloc(ret, bytes, flags);
}

static CUresult spy_wait(CUstream stream)
{
	CUresult result = real.StreamSynchronize(stream);

	spy.waits++;
	return spy.wait_result ? spy.wait_result : result;
}

static CUresult spy_copy(CUdeviceptr to, const void *from, size_t bytes, CUstream stream)
{
	spy.copies++;
	return real.MemcpyHtoDAsync(to, from, bytes, stream);
}

static CUresult spy_fill(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream)
{
	spy.copies++;
	return real.MemsetD8Async(to, value, bytes, stream);
}

static struct backend *backend;
static struct context *context;
static struct backend_layer *layer;
static struct layer_desc *desc;
static struct memory tensor;

static void set_up(void)
{
	backend = open_backend(ROWS, &context);
	layer = NULL;
	desc = random_layer_create(&(struct random_layer_options){ HIDDEN, 8, 4, TOP_K, .shared_width = 8 });
	assert_ok(gpu_alloc_pinned(sizeof(float[ROWS][HIDDEN]), &tensor, &error));
	memset(tensor.host, 0, sizeof(float[ROWS][HIDDEN]));

	memset(&spy, 0, sizeof spy);
	real = cu;
	cu.LaunchKernelEx = spy_launch;
	cu.MemAlloc = spy_alloc;
	cu.MemHostAlloc = spy_host_alloc;
	cu.StreamSynchronize = spy_wait;
	cu.MemcpyHtoDAsync = spy_copy;
	cu.MemsetD8Async = spy_fill;
}

static void tear_down(void)
{
	cu = real;
	gpu_free(&tensor);
	backend_unload(backend, layer);
	backend_close(backend, context);
	random_layer_free(desc);
}

static int load(void)
{
	int r = backend_load(backend, context, desc, &layer, &error);

	spy.launches = spy.allocations = spy.waits = spy.copies = 0;
	return r;
}

static int run(uint32_t rows, uint32_t top_k)
{
	const struct view view = { DTYPE_F32, tensor.address, sizeof(float[HIDDEN]) };
	struct segment segment = { .op = OP_LAYER, .rows = rows, .top_k = top_k, .x = view, .y = view };

	return context_run(context, layer, &segment, 1, &error);
}

static void use_f16(struct experts *experts)
{
	experts->gate.dtype = experts->up.dtype = experts->down.dtype = DTYPE_F16;
}

START_TEST(a_kernel_that_does_not_work_fails_the_load)
{
	static const struct random_format formats[] = {
		{ CODING_E4M3 }, { CODING_UINT8 }, { CODING_UINT4 }, { CODING_E2M1 }, FORMAT_Q5_0,
	};
	const size_t free_bytes = free_device_bytes();

	if (_i >= KERNEL_GEMM_e4m3_16) {
		random_quantize(random_layer_pool(desc), &desc->shared.down, 1, formats, ARRAY_SIZE(formats),
				(_i - KERNEL_GEMM_e4m3_16) / (GEMM_TILE_64 + 1));
	} else if (_i >= KERNEL_GEMM_f16_16) {
		use_f16(&desc->routed);
		use_f16(&desc->shared);
	}
	spy.skipped = container_of(backend->device, struct gpu_device, base)->gpu.kernels[_i];
	if (_i == KERNEL_MOVE) /* Only a layer that does not hold its routed experts needs that kernel. */
		desc->routed = (struct experts){ desc->routed.count };
	assert_fails(load(), -EIO, "failed the self-check");
	ck_assert_ptr_nonnull(strstr(error.message, "CPU"));
	ck_assert_uint_eq(free_device_bytes(), free_bytes);
}
END_TEST

START_TEST(only_a_passed_check_is_remembered)
{
	struct backend_layer *second;

	spy.skipped = container_of(backend->device, struct gpu_device, base)->gpu.kernels[KERNEL_FINISH];
	assert_fails(load(), -EIO, "output differs");
	assert_fails(load(), -EIO, "output differs");
	spy.skipped = NULL;
	assert_ok(load());

	assert_ok(backend_load(backend, context, desc, &second, &error));
	backend_unload(backend, second);
	ck_assert_uint_eq(spy.launches, 0);

	desc->router.score = ROUTER_SIGMOID;
	assert_ok(backend_load(backend, context, desc, &second, &error));
	backend_unload(backend, second);
	ck_assert_uint_gt(spy.launches, 0);
}
END_TEST

/* The first batch of its size also fills the guards in scratch memory. */
START_TEST(a_batch_waits_once_and_copies_and_allocates_nothing)
{
	assert_ok(load());
	assert_ok(run(ROWS, TOP_K));
	ck_assert_uint_eq(spy.waits, 1);
	spy.launches = spy.copies = spy.waits = 0;
	assert_ok(run(ROWS, TOP_K));
	ck_assert_uint_eq(spy.launches, LAUNCHES_PER_LAYER);
	ck_assert_uint_eq(spy.copies, 0);
	ck_assert_uint_eq(spy.waits, 1);
	ck_assert_uint_eq(spy.allocations, 0);
}
END_TEST

START_TEST(a_failed_launch_ends_the_batch_and_harms_no_other)
{
	assert_ok(load());
	spy.launch_result = CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
	for (spy.failing_launch = 1; spy.failing_launch <= LAUNCHES_PER_LAYER; spy.failing_launch++) {
		spy.launches = spy.waits = 0;
		assert_fails(run(ROWS, TOP_K), -EIO, "moe_");
		ck_assert_uint_eq(spy.launches, spy.failing_launch);
		ck_assert_uint_eq(spy.waits, 2); /* for both streams, so no kernel still uses the client's memory */
	}
	spy.failing_launch = 0;
	assert_ok(run(ROWS, TOP_K));
}
END_TEST

START_TEST(a_lost_device_is_never_hidden_by_a_lesser_error)
{
	assert_ok(load());
	spy.wait_result = CUDA_ERROR_ILLEGAL_ADDRESS;
	assert_fails(run(ROWS, TOP_K), -ENOTRECOVERABLE, "CUDA_ERROR_ILLEGAL_ADDRESS");
	spy.failing_launch = spy.launches + 1;
	spy.launch_result = CUDA_ERROR_INVALID_VALUE;
	assert_fails(run(ROWS, TOP_K), -ENOTRECOVERABLE, "CUDA_ERROR_ILLEGAL_ADDRESS");
}
END_TEST

START_TEST(a_batch_beyond_the_scratch_memory_is_refused)
{
	assert_ok(load());
	assert_fails(run(ROWS + 1, TOP_K), -EINVAL, "3 rows");
	assert_fails(run(0, TOP_K), -EINVAL, "0 rows");
	assert_fails(run(ROWS, TOP_K + 1), -EINVAL, "top_k is 3");
	assert_fails(context_run(context, layer, NULL, 0, &error), -EINVAL, "0 segments");
	ck_assert_uint_eq(spy.launches + spy.copies, 0);
}
END_TEST

/* The allocations of the self-check come first, then the layer's own. */
START_TEST(any_allocation_may_fail)
{
	for (spy.failing_allocation = 1; load() < 0; spy.failing_allocation++) {
		ck_assert_int_eq(error.code, -ENOMEM);
		ck_assert_ptr_nonnull(strstr(error.message, "MiB"));
	}
	ck_assert_uint_gt(spy.failing_allocation, 5);
	assert_ok(run(ROWS, TOP_K));
	backend_unload(backend, layer);

	const size_t free_bytes = free_device_bytes();

	for (spy.failing_allocation = 1; load() < 0; spy.failing_allocation++)
		ck_assert_uint_eq(free_device_bytes(), free_bytes);
	ck_assert_uint_gt(spy.failing_allocation, 2);
}
END_TEST

START_TEST(rounded_weights_are_logged)
{
	FILE *log = tmpfile();
	int saved = dup(STDERR_FILENO);
	char line[256] = "";

	desc->routed.down.dtype = DTYPE_F32;
	ck_assert_int_ge(dup2(fileno(log), STDERR_FILENO), 0);
	assert_ok(load());
	ck_assert_int_ge(dup2(saved, STDERR_FILENO), 0);
	rewind(log);
	ck_assert_ptr_nonnull(fgets(line, sizeof line, log));
	ck_assert_ptr_nonnull(strstr(line, "F32 expert weights are rounded to BF16"));
	fclose(log);
	close(saved);
}
END_TEST

START_TEST(a_missing_gpu_is_named)
{
	struct backend *other;

	assert_fails(cuda_backend_open(&(struct backend_options){ .max_rows = 1, .ordinal = 99 }, &other, &error),
		     -ENODEV, "cuda:99");
}
END_TEST

TCase *fault_tests(void)
{
	TCase *tests = tcase_create("faults");

	tcase_add_checked_fixture(tests, set_up, tear_down);
	tcase_add_loop_test(tests, a_kernel_that_does_not_work_fails_the_load, 0, KERNEL_FIRST_HOPPER);
	tcase_add_test(tests, only_a_passed_check_is_remembered);
	tcase_add_test(tests, a_batch_waits_once_and_copies_and_allocates_nothing);
	tcase_add_test(tests, a_failed_launch_ends_the_batch_and_harms_no_other);
	tcase_add_test(tests, a_lost_device_is_never_hidden_by_a_lesser_error);
	tcase_add_test(tests, a_batch_beyond_the_scratch_memory_is_refused);
	tcase_add_test(tests, any_allocation_may_fail);
	tcase_add_test(tests, rounded_weights_are_logged);
	tcase_add_test(tests, a_missing_gpu_is_named);
	return tests;
}
