/* What keeps an overrun from passing in silence, and what the CPU back end says when the system refuses a placement. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "kernels/cpu/batch.h"
#include "tests/kernels/fixture.h"
#include "tests/support/suite.h"

static struct error err;

static void take_three(struct arena *arena, char *arrays[3])
{
	arrays[0] = arena_take(arena, 3, 5);
	arrays[1] = arena_take(arena, 0, 8);
	arrays[2] = arena_take(arena, 100, 4);
}

START_TEST(an_arena_holds_exactly_what_was_measured)
{
	struct arena measure = { 0 };
	struct memory pages;
	char *arrays[3];

	take_three(&measure, arrays);
	ck_assert(!arrays[0] && !arrays[2]);
	assert_ok(pages_map(measure.used, &pages, &err));

	struct arena exact = { pages.host, measure.used }, too_small = { pages.host, measure.used - 1 };

	take_three(&exact, arrays);
	assert_ok(arena_check(&exact, "three arrays", &err));
	ck_assert(arrays[2] >= arrays[0] + 15 && (uintptr_t)arrays[2] % CACHE_LINE == 0);
#if ARENA_RED_ZONE_BYTES
	ck_assert_ptr_eq(__asan_region_is_poisoned(arrays[0], 16), arrays[0] + 15);
	ck_assert_ptr_eq(__asan_region_is_poisoned(arrays[2], 401), arrays[2] + 400);
#endif
	take_three(&too_small, arrays);
	ck_assert_ptr_null(arrays[2]);
	assert_fails(arena_check(&too_small, "three arrays", &err), -EOVERFLOW, "three arrays would take");
	pages_unmap(&pages);
}
END_TEST

START_TEST(a_size_that_wraps_round_does_not_fit)
{
	char memory[CACHE_LINE];
	struct arena arena = { memory, sizeof memory };

	ck_assert_ptr_null(arena_take(&arena, UINT64_C(1) << 62, 4));
	ck_assert_ptr_null(arena_take(&arena, 1, 1));
	ck_assert_int_eq(arena_check(&arena, "an array", NULL), -EOVERFLOW);
}
END_TEST

/* Another mapping, such as a client's buffer, cannot take the place either. */
START_TEST(a_write_beside_pages_faults)
{
	const size_t page = sysconf(_SC_PAGESIZE);
	struct memory pages;

	assert_ok(pages_map(HUGE_PAGE_SIZE, &pages, &err));

	char *beside = _i ? (char *)pages.host - page : (char *)pages.host + pages.size;

	ck_assert_ptr_ne(mmap(beside, page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), beside);
	signal(SIGSEGV, SIG_DFL); /* A sanitizer's handler would turn it into an exit. */
	*(volatile char *)beside = 1;
}
END_TEST

START_TEST(a_batch_that_does_not_fit_fails_and_touches_no_client)
{
	const struct random_layer_options options = { 64, 16, 8, 2, .shared_width = 16, .norms = true };
	struct fixture fixture = fixture_open(random_layer_create(&options), 50, 1);
	struct request request = request_create(&fixture, (struct request_options){ OP_LAYER, 50 });
	struct segment segment = request_segment(&request, 0, 50);
	const struct cpu_layer *layer = container_of(fixture.layer, struct cpu_layer, base);
	const uint64_t size = arrays_size(&layer->array_shape, batch_count(&segment, 1), 1);
	const struct outputs untouched = request_take_outputs(&request);
	struct memory pages;
	struct batch given = { fixture.layer, &segment, 1 };
	struct cpu_batch batch;

	assert_ok(pages_map(size, &pages, &err));
	assert_fails(cpu_batch_begin(&batch, &given, &family_portable, 1, (struct arena){ pages.host, size - 1 }, &err),
		     -EOVERFLOW, "scratch memory");
	request_expect_outputs(&request, untouched, "in a batch that failed");
	assert_ok(cpu_batch_begin(&batch, &given, &family_portable, 1, (struct arena){ pages.host, size }, &err));

	pages_unmap(&pages);
	free(untouched.bytes);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

/* Docker's default profile does the same. */
static void refuse_mbind(void)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mbind, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	ck_assert_int_eq(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
	ck_assert_int_eq(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ ARRAY_SIZE(filter), filter }),
			 0);
}

START_TEST(a_refused_numa_placement_is_reported_once)
{
	const int log = memfd_create("log", 0), saved = dup(STDERR_FILENO);
	struct backend_layer *second;
	char text[1024] = "";

	refuse_mbind();
	target.nodes = 2;
	dup2(log, STDERR_FILENO);

	struct fixture fixture =
		fixture_open(random_layer_create(&(struct random_layer_options){ 1024, 1024, 6, 1 }), 1, 1);

	assert_ok(backend_load(fixture.backend, fixture.context, fixture.desc, &second, &err));
	dup2(saved, STDERR_FILENO);
	ck_assert_int_gt(pread(log, text, sizeof text - 1, 0), 0);
	ck_assert_msg(strstr(text, "warning: cannot spread the weights over 2 NUMA nodes") && strstr(text, "SYS_NICE"),
		      "%s", text);
	ck_assert_ptr_eq(strchr(text, '\n'), strrchr(text, '\n'));
	backend_unload(fixture.backend, second);
	fixture_close(&fixture);
}
END_TEST

int main(void)
{
	Suite *suite = suite_create("memory");
	TCase *tests = tcase_create("memory");

	target = (struct target){ cpu_backend_open, NULL, CPU_TOLERANCE, CPU_DOUBT };
	tcase_set_timeout(tests, 120);
	tcase_add_test(tests, an_arena_holds_exactly_what_was_measured);
	tcase_add_test(tests, a_size_that_wraps_round_does_not_fit);
	tcase_add_loop_test_raise_signal(tests, a_write_beside_pages_faults, SIGSEGV, 0, 2);
	tcase_add_test(tests, a_batch_that_does_not_fit_fails_and_touches_no_client);
	tcase_add_test(tests, a_refused_numa_placement_is_reported_once);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
