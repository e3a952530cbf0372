/* How the daemon is started: as whom, with what limits, and where its log and metrics go. */
#include <fcntl.h>
#include <ftw.h>
#include <grp.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "tests/soak/soak.h"

#define NOBODY 65534
#define MAX_FILES 1024
#define PORT_PREFIX "metrics on http://127.0.0.1:"

static int log_pipe[2] = { -1, -1 };

static int give_away(const char *path, const struct stat *status, int type, struct FTW *place)
{
	return lchown(path, NOBODY, NOBODY);
}

void confine(const char *folder)
{
	const char *program = getenv("MOED");
	char path[32];

	if (!program || setrlimit(RLIMIT_NOFILE, &(struct rlimit){ MAX_FILES, MAX_FILES }) < 0)
		fail("cannot find the daemon or limit its descriptors");
	if (geteuid() != 0)
		return;

	/* The other user may not be able to reach the build folder. */
	snprintf(path, sizeof path, "/proc/self/fd/%d", open(program, O_PATH | O_CLOEXEC));
	if (setenv("MOED", path, 1) < 0 || nftw(folder, give_away, 8, FTW_PHYS) < 0 || setgroups(0, NULL) < 0 ||
	    setgid(NOBODY) < 0 || setuid(NOBODY) < 0 || prctl(PR_SET_DUMPABLE, 1) < 0)
		fail("cannot become another user: %s", strerror(errno));
}

/* Returns what the log has so far, and leaves the pipe full. */
static void block_log(char *text, size_t size)
{
	static const char blanks[4096];

	if (read(log_pipe[0], text, size - 1) < 0 || fcntl(log_pipe[1], F_SETPIPE_SZ, sizeof blanks) < 0 ||
	    write(log_pipe[1], blanks, (size_t)fcntl(log_pipe[1], F_GETPIPE_SZ)) < 0)
		fail("cannot fill the log's pipe: %s", strerror(errno));
	close(log_pipe[1]);
}

void start_daemon(const char *device, bool unread_log)
{
	char model[80], log[4096] = "";
	const char *arguments[] = { "--model", model,	   "--device", device, "--max-batch-tokens", "24", "--metrics",
				    "0",       "--direct", "cpu",      NULL };
	struct error err;

	snprintf(model, sizeof model, MODEL "=%s", soak->models[0]);
	if (unread_log && pipe2(log_pipe, O_CLOEXEC) < 0)
		fail("cannot make a pipe: %s", strerror(errno));
	must(test_daemon_start_logging(&soak->daemon, arguments, log_pipe[1], &err));
	if (unread_log)
		block_log(log, sizeof log);
	else
		test_daemon_log(&soak->daemon, log, sizeof log);

	const char *line = strstr(log, PORT_PREFIX);
	if (!line)
		fail("the daemon has named no metrics port");
	soak->metrics_port = (uint16_t)strtoul(line + strlen(PORT_PREFIX), NULL, 10);
}

int connect_to_metrics(int flags)
{
	const struct sockaddr_in address = { AF_INET, htons(soak->metrics_port), { htonl(INADDR_LOOPBACK) } };
	int fd = socket(AF_INET, SOCK_STREAM | flags, 0);

	if (connect(fd, (const struct sockaddr *)&address, sizeof address) < 0 && errno != EINPROGRESS)
		fail("cannot reach the metrics port: %s", strerror(errno));
	return fd;
}

void await_metrics(void)
{
	int fd = connect_to_metrics(0);
	char text[4096] = "";

	if (send(fd, SCRAPE, strlen(SCRAPE), MSG_NOSIGNAL) < 0 || recv(fd, text, sizeof text - 1, MSG_WAITALL) < 0 ||
	    !strstr(text, "moed_build_info"))
		fail("the metrics port does not answer");
	while (recv(fd, text, sizeof text, 0) > 0)
		continue;
	close(fd);
}

/* The pipe is read to its end, since a sanitizer would wait for ever to write its report there. */
int stop_daemon(void)
{
	char text[4096];

	kill(soak->daemon.pid, SIGTERM);
	while (log_pipe[0] >= 0 && read(log_pipe[0], text, sizeof text) > 0)
		continue;
	return test_daemon_wait(&soak->daemon);
}
