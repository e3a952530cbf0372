/* The log has one line per event on standard error, with a priority prefix if that stream goes to journald. Any thread
 * may log. libmoe must not, since it never prints. */
#pragma once

#include "common/budget.h"
#include "common/error.h"

enum log_level {
	LOG_LEVEL_ERROR,
	LOG_LEVEL_WARNING,
	LOG_LEVEL_INFO,
	LOG_LEVEL_DEBUG,
};

/* Sets the most verbose level that is shown. The default is LOG_LEVEL_INFO. */
void log_set_level(enum log_level level);

void log_line(enum log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* A log_limit limits the rate of one kind of warning that clients can cause, since the journal has one budget for the
 * whole service. It starts zeroed, and belongs to one thread. */
struct log_limit {
	struct budget budget;
	uint64_t left_out;
};

void log_limited(struct log_limit *limit, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* From now on a thread writes the lines, so that a log which nobody reads cannot block the program. Lines that do not
 * fit in its queue are dropped and counted. */
int log_start_writer(struct error *err);

/* Gives the writer thread a moment to write what is queued. Call it before the program exits. */
void log_flush(void);

#define log_error(...) log_line(LOG_LEVEL_ERROR, __VA_ARGS__)
#define log_warning(...) log_line(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_info(...) log_line(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_debug(...) log_line(LOG_LEVEL_DEBUG, __VA_ARGS__)
