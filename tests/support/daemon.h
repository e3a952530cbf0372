/* Starts and stops a real moed, for tests and benchmarks. */
#pragma once

#include <sys/types.h>

#include "common/error.h"

struct test_daemon {
	pid_t pid;
	char folder[64]; /* temporary; removed by test_daemon_stop() */
	char socket[80], admin_socket[80];
	char log[80];
};

/* Runs $MOED with --socket and the NULL-terminated arguments, and waits until it serves. If it exits first, the error
 * holds the end of its log. The daemon dies with the calling thread. */
int test_daemon_start(struct test_daemon *daemon, const char *const *arguments, struct error *err);

/* The same, with the daemon's output going to `log_fd` instead of the file. */
int test_daemon_start_logging(struct test_daemon *daemon, const char *const *arguments, int log_fd, struct error *err);

/* Sends SIGTERM, and returns the exit status, or 128 plus the signal. Copies the log to standard error unless that is
 * 0. */
int test_daemon_stop(struct test_daemon *daemon);

/* The same without the signal, for a daemon that is ending already. */
int test_daemon_wait(struct test_daemon *daemon);

/* Copies the end of the log. */
void test_daemon_log(const struct test_daemon *daemon, char *text, size_t size);
