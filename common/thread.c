#include "common/thread.h"

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

/* pthread_create() gives EAGAIN for a shortage of tasks and of address space alike. */
#define LIMITS "check `ulimit -u`, `ulimit -v`, and the service's TasksMax= or the container's limit on processes"

struct trial_thread {
	pthread_t thread;
	pid_t id;
	pthread_mutex_t *hold; /* The thread runs until this is unlocked. */
};

int thread_start(pthread_t *ret, const char *name, void *(*run)(void *argument), void *argument, struct error *err)
{
	const int code = pthread_create(ret, NULL, run, argument);

	if (code)
		return error_set(err, -code, "cannot start the thread %s: %s; " LIMITS, name, strerror(code));
	pthread_setname_np(*ret, name);
	return 0;
}

sigset_t signals_block_all(void)
{
	sigset_t all, before;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	return before;
}

void signals_restore(const sigset_t *before)
{
	pthread_sigmask(SIG_SETMASK, before, NULL);
}

static void *wait_for_release(void *argument)
{
	struct trial_thread *trial = argument;

	trial->id = gettid();
	pthread_mutex_lock(trial->hold);
	pthread_mutex_unlock(trial->hold);
	return NULL;
}

/* A thread still counts against the limits for a moment after it has been joined, until its id is gone. */
static void wait_until_gone(const struct trial_thread *trial)
{
	pthread_join(trial->thread, NULL);
	while (tgkill(getpid(), trial->id, 0) == 0)
		sched_yield();
}

int threads_check_room(unsigned count, const char *purpose, struct error *err)
{
	if (count == 0)
		return 0;

	struct trial_thread *trials = calloc(count, sizeof *trials);
	if (!trials)
		return error_no_memory(err);

	pthread_mutex_t hold = PTHREAD_MUTEX_INITIALIZER;
	unsigned started = 0;
	int code = 0;

	pthread_mutex_lock(&hold);
	for (; started < count; started++) {
		trials[started].hold = &hold;
		code = pthread_create(&trials[started].thread, NULL, wait_for_release, &trials[started]);
		if (code)
			break;
	}
	pthread_mutex_unlock(&hold);
	for (unsigned i = 0; i < started; i++)
		wait_until_gone(&trials[i]);
	free(trials);
	if (code)
		return error_set(err, -code, "can start only %u of %u threads for %s: %s; lower --threads, or " LIMITS,
				 started, count, purpose, strerror(code));
	return 0;
}
