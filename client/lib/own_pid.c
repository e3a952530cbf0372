#include "client/lib/own_pid.h"

#include <pthread.h>
#include <unistd.h>

static pid_t known; /* This stays 0 if forks cannot be followed. */

static void remember(void)
{
	known = getpid();
}

__attribute__((constructor)) static void follow_forks(void)
{
	if (pthread_atfork(NULL, NULL, remember) == 0)
		remember();
}

pid_t own_pid(void)
{
	return known ? known : getpid();
}
