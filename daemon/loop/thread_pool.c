#include "daemon/loop/thread_pool.h"

#include <stdlib.h>

#include "common/thread.h"
#include "common/util.h"

/* libuv documents these two numbers, but has no call that tells the size of its pool. */
#define DEFAULT_THREADS 4
#define MAX_THREADS 1024

int thread_pool_check(struct error *err)
{
	const char *setting = getenv("UV_THREADPOOL_SIZE");
	const unsigned long threads = setting ? strtoul(setting, NULL, 10) : DEFAULT_THREADS;

	return threads_check_room(MIN(MAX(threads, 1), MAX_THREADS), "libuv's pool", err);
}
