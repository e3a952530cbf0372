/* What a client can and cannot do with the descriptors of direct mode, without libmoe. */
#include <fcntl.h>
#include <math.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/build_id.h"
#include "proto/call_log.h"
#include "tests/e2e/problem.h"
#include "tests/e2e/wire.h"

static int open_log(const char *build)
{
	Moe__OpenLog open = MOE__OPEN_LOG__INIT;

	open.build = (char *)build;
	return wire_call(COMMAND(OPEN_LOG, open_log, &open));
}

static int borrow(uint64_t model, uint32_t lease, uint64_t layer)
{
	Moe__Borrow wanted = MOE__BORROW__INIT;

	wanted.lease = lease;
	wanted.model = model;
	wanted.layer = layer;
	return wire_call(COMMAND(BORROW, borrow, &wanted));
}

/* Leaves the descriptor of layer 0 in wire_fd. */
static struct call_log *open_and_borrow(void)
{
	wire_open();

	const uint64_t model = wire_submission(1)->model;
	assert_ok(open_log(MOED_BUILD_ID));

	struct call_log *log = mmap(NULL, sizeof *log, PROT_READ | PROT_WRITE, MAP_SHARED, wire_fd, 0);
	ck_assert_ptr_ne(log, MAP_FAILED);
	ck_assert_int_lt(ftruncate(wire_fd, 0), 0);
	assert_ok(borrow(model, 0, 0));
	return log;
}

START_TEST(without_the_option_nothing_is_lent)
{
	serve();
	wire_open();
	assert_fails(open_log(MOED_BUILD_ID), -EPERM, "it needs --direct");
	assert_fails(borrow(wire_submission(1)->model, 0, 0), -EPERM, "it needs --direct");
	ck_assert_int_lt(wire_fd, 0);
}
END_TEST

START_TEST(bad_commands_are_refused)
{
	serve("--direct", "cpu");
	wire_open();

	const uint64_t model = wire_submission(1)->model;
	assert_fails(open_log("another"), -ENOTSUP, "of build another");
	assert_fails(borrow(model, 0, 0), -EINVAL, "no call log");
	assert_ok(open_log(MOED_BUILD_ID));
	assert_fails(open_log(MOED_BUILD_ID), -EALREADY, "only one");
	assert_fails(borrow(model, MAX_LEASES, 0), -EINVAL, "leases are numbered");
	assert_fails(borrow(model, 0, 9), -ENOENT, "layer 9");
	assert_fails(borrow(model + 1, 0, 0), -ESTALE, "stale");
	assert_ok(borrow(model, 0, 0));
	assert_ok(moe_load(new_operator()->client, SOURCE(basename(model_folder), NULL, model_folder), NULL, &err));
	assert_fails(borrow(model, 0, 1), -EBUSY, "give it back first");
}
END_TEST

START_TEST(the_weights_cannot_be_changed)
{
	const size_t page = (size_t)getpagesize();
	struct stat status;
	char path[32];

	serve("--direct", "cpu");
	open_and_borrow();
	snprintf(path, sizeof path, "/proc/self/fd/%d", wire_fd);

	const int fd = _i ? open(path, O_RDWR) : wire_fd;
	ck_assert(fstat(fd, &status) == 0 && status.st_size > (off_t)page);
	ck_assert_int_lt(pwrite(fd, "x", 1, (off_t)page), 0);
	ck_assert_int_lt(ftruncate(fd, 0), 0);
	ck_assert_int_lt(ftruncate(fd, status.st_size + 1), 0);
	ck_assert_int_lt(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, status.st_size), 0);
	ck_assert_ptr_eq(mmap(NULL, page, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), MAP_FAILED);

	void *mapped = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARED, fd, 0);
	ck_assert_ptr_ne(mapped, MAP_FAILED);
	ck_assert_int_lt(mprotect(mapped, page, PROT_READ | PROT_WRITE), 0);
	ck_assert_int_lt(madvise(mapped, page, MADV_REMOVE), 0);
	assert_daemon_works();
}
END_TEST

/* The first is honest. */
enum lie {
	NONE,
	LEASE,
	LAYER,
	EXPERT,
	WIDER_LAYER,
	TOO_LONG,
	TOO_FAST,
	SCORES,
	LOGSUMEXP,
	END_OF_LOG,
	NOISE,
	N_LIES
};

static void append_lie(struct call_log *log, enum lie lie)
{
	const int32_t ids[TOP_K] = { 0, 1, 2, lie == EXPERT ? EXPERTS : lie == WIDER_LAYER ? 2 * EXPERTS : 3 };
	const float probability[4 * EXPERTS] = { lie == SCORES ? 1e30f : 1 };
	const struct segment segment = { OP_LAYER, .rows = 1, TOP_K, .used_ids = ids,
					 .health = { 1, &(uint32_t){ 1 }, lie == LOGSUMEXP ? NAN : 1, probability } };
	const struct call_record record = {
		.lease = lie == LEASE,
		.layer = lie == LAYER ? 2 : 0,
		.experts = lie == WIDER_LAYER ? 4 * EXPERTS : EXPERTS,
		.ends_call = true,
		.compute_ns = lie == TOO_LONG	? 3600 * NS_PER_S
			      : lie == TOO_FAST ? 0
						: 1000,
	};

	call_log_append(log, record, &segment);
	if (lie == END_OF_LOG)
		log->appended += 2 * (uint64_t)CALL_LOG_BYTES;
	for (size_t i = 0; lie == NOISE && i < sizeof *log; i++)
		((char *)log)[i] = (char)random();
}

START_TEST(a_client_that_lies_is_not_counted)
{
	serve("--direct", "cpu");
	append_lie(open_and_borrow(), _i);
	assert_ok(wire_call(COMMAND(READ_LOG, read_log, &(Moe__ReadLog)MOE__READ_LOG__INIT)));
	ck_assert_double_eq(statistic("tokens"), _i == NONE);

	struct problem *problem = new_problem(new_peer(), .rows = 2, .flags = MOE_CALL_BLOCKING);
	problem_solve(problem);
	ck_assert_double_eq(statistic("requests_direct"), 1 + (_i == NONE));
}
END_TEST

void add_lending_tests(Suite *suite)
{
	TCase *tests = add_tests(suite, "lending");

	tcase_add_test(tests, without_the_option_nothing_is_lent);
	tcase_add_test(tests, bad_commands_are_refused);
	tcase_add_loop_test(tests, the_weights_cannot_be_changed, 0, 2);
	tcase_add_loop_test(tests, a_client_that_lies_is_not_counted, 0, N_LIES);
}
