/* What the Check programs share. */
#pragma once

#include <string.h>

#include "tests/support/runner.h"

/* For a call that explains itself in a variable named err. */
#define assert_ok(call)                                                                                                \
	do {                                                                                                           \
		int result_ = (call);                                                                                  \
		ck_assert_msg(result_ >= 0, "%s: %s", #call, err.message);                                             \
	} while (0)

/* The same call must fail with this code, and its message hold this text. */
#define assert_fails(call, code, text)                                                                                 \
	do {                                                                                                           \
		int result_ = (call);                                                                                  \
		ck_assert_msg(result_ < 0, "%s succeeded", #call);                                                     \
		ck_assert_msg(result_ == (code) && strstr(err.message, text), "expected %d and '%s', got %d and '%s'", \
			      code, text, result_, err.message);                                                       \
	} while (0)
