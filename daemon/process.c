#include "daemon/process.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/thread.h"
#include "common/util.h"

/* libuv documents these two numbers, but has no call that tells the size of its pool. */
#define DEFAULT_POOL_THREADS 4
#define MAX_POOL_THREADS 1024

static struct listeners listeners = { { -1 }, { -1 }, -1 };
static volatile sig_atomic_t exit_status;

void process_fill_standard_streams(void)
{
	int fd;

	while ((fd = open("/dev/null", O_RDWR)) >= 0 && fd <= STDERR_FILENO)
		continue;
	if (fd >= 0)
		close(fd);
}

void process_raise_file_limit(void)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
		limit.rlim_cur = limit.rlim_max;
		setrlimit(RLIMIT_NOFILE, &limit);
	}
}

int process_check_thread_pool(struct error *err)
{
	const char *setting = getenv("UV_THREADPOOL_SIZE");
	const unsigned long threads = setting ? strtoul(setting, NULL, 10) : DEFAULT_POOL_THREADS;

	return threads_check_room(MIN(MAX(threads, 1), MAX_POOL_THREADS), "libuv's pool", err);
}

static sigset_t stop_signals(void)
{
	sigset_t set;

	sigemptyset(&set);
	sigaddset(&set, SIGTERM);
	sigaddset(&set, SIGINT);
	return set;
}

static void on_signal(int signal)
{
	listeners_close(&listeners);
	_exit(exit_status);
}

void process_exit_on_signal(int status)
{
	const struct sigaction action = { .sa_handler = on_signal, .sa_mask = stop_signals() };

	exit_status = status;
	sigaction(SIGTERM, &action, NULL);
	sigaction(SIGINT, &action, NULL);
	signal(SIGHUP, SIG_IGN);
	signal(SIGPIPE, SIG_IGN);
}

int process_listen(const struct config *config, struct listeners **ret, struct error *err)
{
	const sigset_t signals = stop_signals();

	pthread_sigmask(SIG_BLOCK, &signals, NULL);
	int r = listeners_open(&listeners, config, err);
	pthread_sigmask(SIG_UNBLOCK, &signals, NULL);
	*ret = &listeners;
	return r;
}
