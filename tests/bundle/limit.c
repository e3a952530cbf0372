/* usage: limit SECONDS COMMAND...
 *
 * As timeout(1), which a target machine may lack, and which would wait for ever for a process stuck in a GPU driver. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum {
	GRACE_S = 2,
	EXIT_USAGE = 2,
	EXIT_TIMED_OUT = 124,
	EXIT_NOT_FOUND = 127,
	EXIT_SIGNALLED = 128
};

int main(int argc, char **argv)
{
	const long seconds = argc > 2 ? strtol(argv[1], NULL, 10) : 0;
	sigset_t awaited, original;
	int status;

	if (seconds <= 0) {
		fputs("usage: limit SECONDS COMMAND...\n", stderr);
		return EXIT_USAGE;
	}
	sigemptyset(&awaited);
	sigaddset(&awaited, SIGCHLD);
	sigaddset(&awaited, SIGHUP);
	sigaddset(&awaited, SIGINT);
	sigaddset(&awaited, SIGTERM);
	sigprocmask(SIG_BLOCK, &awaited, &original);
	sigaction(SIGCHLD, &(struct sigaction){ .sa_handler = SIG_DFL, .sa_flags = SA_NOCLDSTOP }, NULL);

	pid_t child = fork();
	if (child <= 0) {
		if (child == 0) {
			setsid();
			sigprocmask(SIG_SETMASK, &original, NULL);
			execvp(argv[2], argv + 2);
		}
		perror(argv[2]);
		return EXIT_NOT_FOUND;
	}

	int signal = sigtimedwait(&awaited, NULL, &(struct timespec){ .tv_sec = seconds });
	if (signal == SIGCHLD) {
		kill(-child, SIGKILL); /* whatever it left running would disturb the next command */
		waitpid(child, &status, 0);
		return WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_SIGNALLED + WTERMSIG(status);
	}

	/* SIGTERM first, so that Check passes it on to its tests, which have process groups of their own. */
	kill(-child, SIGTERM);
	sigtimedwait(&awaited, NULL, &(struct timespec){ .tv_sec = GRACE_S });
	kill(-child, SIGKILL);
	return signal < 0 ? EXIT_TIMED_OUT : EXIT_SIGNALLED + signal;
}
