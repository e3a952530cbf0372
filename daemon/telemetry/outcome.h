/* The metrics sort requests into these classes by how they ended. */
#pragma once

#include <errno.h>

enum request_outcome {
	OUTCOME_COMPLETED,
	OUTCOME_INVALID,
	OUTCOME_OVERLOADED,
	OUTCOME_CANCELLED,
	OUTCOME_EXPIRED,
	OUTCOME_FAILED,
	N_OUTCOMES
};

static inline const char *outcome_name(enum request_outcome outcome)
{
	return (const char *[N_OUTCOMES]){
		"completed", "invalid", "overloaded", "cancelled", "expired", "failed"
	}[outcome];
}

/* `code` is 0 or a negative errno. */
static inline enum request_outcome outcome_of(int code)
{
	switch (-code) {
	case 0:
		return OUTCOME_COMPLETED;
	case E2BIG:
	case EINVAL:
	case ENOENT:
	case ENOTSUP:
	case ERANGE:
	case ESTALE:
		return OUTCOME_INVALID;
	case EAGAIN:
		return OUTCOME_OVERLOADED;
	case ECANCELED:
	case ECONNRESET:
	case ESHUTDOWN:
		return OUTCOME_CANCELLED;
	case ETIME:
		return OUTCOME_EXPIRED;
	default:
		return OUTCOME_FAILED;
	}
}
