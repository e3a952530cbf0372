#include "tests/support/daemon.h"

#include <fcntl.h>
#include <moe.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_ARGUMENTS 64
#define RETRY_US 2000

static pid_t spawn(const struct test_daemon *daemon, char *const *argv, int log_fd)
{
	pid_t pid = fork();

	if (pid == 0) {
		int log = log_fd >= 0 ? log_fd : open(daemon->log, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);

		prctl(PR_SET_PDEATHSIG, SIGKILL);
		dup2(log, STDOUT_FILENO);
		dup2(log, STDERR_FILENO);
		execv(argv[0], argv);
		perror(argv[0]);
		_exit(127);
	}
	return pid;
}

void test_daemon_log(const struct test_daemon *daemon, char *text, size_t size)
{
	int fd = open(daemon->log, O_RDONLY | O_CLOEXEC);
	off_t end = lseek(fd, 0, SEEK_END), room = (off_t)size - 1;
	ssize_t n = pread(fd, text, (size_t)room, end > room ? end - room : 0);

	text[n > 0 ? n : 0] = '\0';
	close(fd);
}

static void remove_files(const struct test_daemon *daemon)
{
	unlink(daemon->socket);
	unlink(daemon->admin_socket);
	unlink(daemon->log);
	rmdir(daemon->folder);
}

static int exit_status(int status)
{
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static int wait_until_ready(const struct test_daemon *daemon, struct error *err)
{
	const struct moe_connect_options options = { sizeof options, MOE_FOREVER };
	struct moe_client *client;
	char log[440];
	int status;

	while (moe_connect(daemon->socket, &options, &client, NULL) < 0) {
		if (waitpid(daemon->pid, &status, WNOHANG) == daemon->pid) {
			test_daemon_log(daemon, log, sizeof log);
			return error_set(err, -ECHILD, "moed exited with %d: %s", exit_status(status), log);
		}
		usleep(RETRY_US);
	}
	moe_disconnect(client);
	return 0;
}

int test_daemon_start(struct test_daemon *daemon, const char *const *arguments, struct error *err)
{
	return test_daemon_start_logging(daemon, arguments, -1, err);
}

int test_daemon_start_logging(struct test_daemon *daemon, const char *const *arguments, int log_fd, struct error *err)
{
	const char *argv[MAX_ARGUMENTS + 4] = { getenv("MOED"), "--socket", daemon->socket };

	if (!argv[0])
		return error_set(err, -EINVAL, "MOED does not name the daemon");
	for (size_t i = 0; arguments[i]; i++) {
		if (i == MAX_ARGUMENTS)
			return error_set(err, -E2BIG, "too many arguments");
		argv[3 + i] = arguments[i];
	}

	*daemon = (struct test_daemon){ .folder = "/tmp/moed-test-XXXXXX" };
	if (!mkdtemp(daemon->folder))
		return error_errno(err, "cannot make a temporary folder");
	snprintf(daemon->socket, sizeof daemon->socket, "%s/sock", daemon->folder);
	snprintf(daemon->admin_socket, sizeof daemon->admin_socket, "%s/sock.admin", daemon->folder);
	snprintf(daemon->log, sizeof daemon->log, "%s/log", daemon->folder);

	daemon->pid = spawn(daemon, (char *const *)argv, log_fd);
	int r = daemon->pid < 0 ? error_errno(err, "cannot fork") : wait_until_ready(daemon, err);
	if (r < 0)
		remove_files(daemon);
	return r;
}

int test_daemon_wait(struct test_daemon *daemon)
{
	char log[16384];
	int status = 0;

	waitpid(daemon->pid, &status, 0);
	if (status != 0) {
		test_daemon_log(daemon, log, sizeof log);
		fputs(log, stderr);
	}
	remove_files(daemon);
	return exit_status(status);
}

int test_daemon_stop(struct test_daemon *daemon)
{
	kill(daemon->pid, SIGTERM);
	return test_daemon_wait(daemon);
}
