/* Functions that can fail return 0 or a negative errno, and explain a failure in a struct error that the caller owns.
 */
#pragma once

#include <errno.h>
#include <string.h>

/* libmoe hands its callers' struct moe_error, of the same layout, to code that takes this. */
struct __attribute__((may_alias)) error {
	int code;	   /* negative errno */
	char message[508]; /* names the cause; lower case, no final stop */
};

void error_format(struct error *err, int code, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* Puts "context: " before the message. */
void error_prefix(struct error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

void error_append(struct error *err, const char *text);

/* "a, b, c", for a message that says what could have been asked for. Starts zeroed; a long list is cut short. */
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
#define error_no_memory(err) error_set(err, -ENOMEM, "out of memory")

/* For a failed system call: the code is -errno, and its text follows the message. */
#define error_errno(err, format, ...) error_set(err, -errno, format ": %s", ##__VA_ARGS__, strerror(errno))
