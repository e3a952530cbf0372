/* Functions that can fail return 0 or a negative errno, and explain a failure in a struct error that the caller owns.
 */
#pragma once

#include <errno.h>
#include <stdint.h>
#include <string.h>

/* A reason tells apart the uses of one errno, where a client would act on the difference. The values are those of
 * Reason in moe.proto and of enum moe_reason, which describes each. */
enum reason {
	REASON_NONE,
	REASON_NO_DAEMON,
	REASON_NO_MODEL,
	REASON_NO_LAYER,
	REASON_NO_ADAPTER,
	REASON_NO_RESOURCE,
	REASON_STALE_MODEL,
	REASON_STALE_ADAPTER,
	REASON_DEADLINE,
	REASON_LATE_INPUT,
	REASON_BAD_ID,
	REASON_CONNECTION_LIMIT,
	REASON_DAEMON_LIMIT,
	REASON_NO_PATH,
};

/* libmoe casts its caller's struct moe_error to this struct, so the two have the same size. The public struct cannot
 * grow, so the reason lies in the last byte of its message. */
struct __attribute__((may_alias)) error {
	int code;	   /* A negative errno. */
	char message[507]; /* Text that names the cause, in lower case and without a final stop. */
	uint8_t reason;	   /* An enum reason. */
};

/* Lets moed's own clients give such a struct to libmoe. */
#define MOE_ERROR(err) ((struct moe_error *)(err))

/* Sets the code and the message, and resets the reason to REASON_NONE. `err` may be NULL. */
void error_format(struct error *err, int code, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* Puts "context: " before the message. */
void error_prefix(struct error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

void error_append(struct error *err, const char *text);

/* Adds a reason to an error that has just been set. `err` may be NULL. */
void error_set_reason(struct error *err, enum reason reason);

/* A name list builds text such as "a, b, c", for a message that lists the valid choices. It starts zeroed, and a long
 * list is cut short. */
struct name_list {
	char text[sizeof(struct error)];
};

void name_list_add(struct name_list *list, const char *name);

/* These fill *err, which may be NULL, and yield the code. They are macros so that analysers see it is negative. */
#define error_set(err, code, ...)                                                                                      \
	({                                                                                                             \
		int code_ = (code);                                                                                    \
		error_format(err, code_, __VA_ARGS__);                                                                 \
		code_ < 0 ? code_ : -1;                                                                                \
	})
#define error_because(err, code, reason, ...)                                                                          \
	({                                                                                                             \
		int result_code_ = error_set(err, code, __VA_ARGS__);                                                  \
		error_set_reason(err, reason);                                                                         \
		result_code_;                                                                                          \
	})
#define error_no_memory(err) error_set(err, -ENOMEM, "out of memory")

/* Reports a failed system call: the code is -errno, and strerror()'s text follows the message. */
#define error_errno(err, format, ...) error_set(err, -errno, format ": %s", ##__VA_ARGS__, strerror(errno))
