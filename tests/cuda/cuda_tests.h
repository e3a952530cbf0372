/* The parts of cuda_tests, and what they share. Every function fails the running test rather than return an error. */
#pragma once

#include <check.h>

#include "kernels/cuda/batch.h"
#include "tests/kernels/random_layer.h"

/* The first two need no driver. */
TCase *plan_tests(void);
TCase *pack_tests(void);
TCase *report_tests(void);
TCase *scratch_tests(void);
TCase *tile_tests(void);
TCase *twin_tests(void);
TCase *tactic_tests(void);
TCase *fault_tests(void);
TCase *buffer_tests(void);

/* Where a call under test explains itself. */
extern struct error error;

#define assert_ok(call) ck_assert_msg((call) == 0, "%s: %s", #call, error.message)

#define assert_fails(call, expected_code, words)                                                                       \
	do {                                                                                                           \
		ck_assert_int_eq(call, expected_code);                                                                 \
		ck_assert_int_eq(error.code, expected_code);                                                           \
		ck_assert_msg(strstr(error.message, words), "'%s' lacks '%s'", error.message, words);                  \
	} while (0)

/* Opens a context too, unless `ret_context` is NULL. */
struct backend *open_backend(uint32_t max_rows, struct context **ret_context);

/* Of the device whose context is current. */
size_t free_device_bytes(void);
