/* libuv starts the threads of its pool with the first work that is queued, and aborts if it cannot. */
#pragma once

#include "common/error.h"

/* Fails if those threads could not start. Call it after all other threads have started, and before any work is queued.
 */
int thread_pool_check(struct error *err);
