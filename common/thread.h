/* Starts threads, and explains a refusal: on a shared machine the limit on tasks is often lower than it seems. */
#pragma once

#include <pthread.h>
#include <signal.h>

#include "common/error.h"

/* `name` is what ps shows, and has at most 15 characters. */
int thread_start(pthread_t *ret, const char *name, void *(*run)(void *argument), void *argument, struct error *err);

/* A new thread inherits its creator's mask. So one that is started between these two takes none of the signals, which
 * are meant for the program's own threads. */
sigset_t signals_block_all(void);
void signals_restore(const sigset_t *before);

/* Fails unless this many more threads can run at once. Call it right before a library starts threads and cannot report
 * a refusal: pthreadpool then waits for ever, and libuv aborts. The threads are not reserved, so another process under
 * the same limit can still take them in between. */
int threads_check_room(unsigned count, const char *purpose, struct error *err);
