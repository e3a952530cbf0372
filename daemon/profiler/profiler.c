#include "daemon/profiler/profiler.h"

#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/log.h"
#include "common/util.h"

#define TICK_MS 200

/* The driver gets this long to take a killed child's work off the GPU. */
#define DYING_NS (20 * NS_PER_S)
#define DYING_POLL_US 5000

struct child {
	pid_t pid;
	int socket;
	enum tactic trying; /* The tactic on trial; TACTIC_COUNT between two trials. */
	int status;
};

/* /proc/self/exe is the running program even after an upgrade has replaced its file. */
static int spawn(struct child *child, int its_socket)
{
	char *argv[] = { "moed", PROFILER_CHILD_FLAG, NULL };
	posix_spawn_file_actions_t actions;

	int r = posix_spawn_file_actions_init(&actions);
	if (r != 0)
		return r;
	r = posix_spawn_file_actions_adddup2(&actions, its_socket, STDIN_FILENO);
	if (r == 0)
		r = posix_spawn(&child->pid, "/proc/self/exe", &actions, NULL, argv, environ);
	posix_spawn_file_actions_destroy(&actions);
	return r;
}

static int start(struct child *child, const struct profiler_job *job, struct error *err)
{
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
		return error_errno(err, "cannot make a socket");
	*child = (struct child){ .socket = ends[0], .trying = TACTIC_COUNT };

	int code = send(ends[0], job, sizeof *job, 0) < 0 ? errno : spawn(child, ends[1]);
	close(ends[1]);
	if (code == 0)
		return 0;
	close(ends[0]);
	return error_set(err, -code, "cannot start a process: %s", strerror(code));
}

/* The child is killed, since it has nothing to save and may hang after a fault. Returns whether it has gone. */
static bool stop(struct child *child)
{
	const uint64_t deadline = now_ns() + DYING_NS;

	kill(child->pid, SIGKILL);
	close(child->socket);
	while (waitpid(child->pid, &child->status, WNOHANG) == 0) {
		if (now_ns() > deadline)
			return false;
		usleep(DYING_POLL_US);
	}
	return true;
}

/* Waits for the child's next message. Returns -ETIME at the time limit, and -EPIPE if the child has ended. */
static int receive(const struct profiler *profiler, const struct child *child, struct profiler_message *ret,
		   struct error *err)
{
	const uint64_t deadline = now_ns() + profiler->limit_ns;

	do {
		int r = profiler->tick(profiler->context,
				       child->trying < TACTIC_COUNT ? tactic_names[child->trying] : "loading", err);
		if (r < 0)
			return r;
		if (now_ns() > deadline)
			return error_set(err, -ETIME, "it was not done within the tune-timeout-ms of %llu",
					 (unsigned long long)(profiler->limit_ns / NS_PER_MS));
	} while (poll(&(struct pollfd){ child->socket, POLLIN }, 1, TICK_MS) <= 0);

	if (recv(child->socket, ret, sizeof *ret, 0) != sizeof *ret)
		return error_set(err, -EPIPE, "its process ended");
	return ret->error.code ? error_set(err, ret->error.code, "%s", ret->error.message) : 0;
}

/* Reads messages until every tactic has a verdict, or one has failed. */
static int follow(const struct profiler *profiler, struct child *child, unsigned *pending, struct trial *trials,
		  struct error *err)
{
	struct profiler_message message;

	do {
		int r = receive(profiler, child, &message, err);
		if (r != 0)
			return r;
		trials[message.tactic] = message.trial;
		child->trying = message.trial.verdict == VERDICT_UNTRIED ? message.tactic : TACTIC_COUNT;
		if (message.trial.verdict == VERDICT_UNTRIED)
			log_debug("process %d is trying %s", child->pid, tactic_names[message.tactic]);
		else
			*pending &= ~(1U << message.tactic);
	} while (*pending && message.trial.verdict <= VERDICT_PASSED);
	return 0;
}

/* Returns whether the child died of a signal that an operator or the kernel sends, which is no fault of a tactic. */
static bool was_stopped(int status)
{
	const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;

	return signal == SIGKILL || signal == SIGTERM || signal == SIGINT || signal == SIGQUIT;
}

/* Runs one child process, and removes from the job each tactic that gets a verdict. */
static int run_child(const struct profiler *profiler, struct profiler_job *job, struct trial *trials, struct error *err)
{
	struct child child;

	int r = start(&child, job, err);
	if (r != 0)
		return r;
	r = follow(profiler, &child, &job->order.tactics, trials, err);
	if (!stop(&child))
		return error_set(err, -EBUSY, "process %d is stuck in the driver; the GPU may need a reset", child.pid);
	if (r == -EPIPE && WIFSIGNALED(child.status))
		error_format(err, r, "its process died: %s", strsignal(WTERMSIG(child.status)));
	if (child.trying == TACTIC_COUNT || !(r == -ETIME || (r == -EPIPE && !was_stopped(child.status))))
		return r;

	struct trial *trial = &trials[child.trying];

	trial->verdict = r == -ETIME ? VERDICT_HUNG : VERDICT_FAULTED;
	snprintf(trial->reason, sizeof trial->reason, "%.255s", err->message);
	job->order.tactics &= ~(1U << child.trying);
	return 0;
}

int profiler_run(const struct profiler *profiler, const struct profiler_job *job, struct trial ret[TACTIC_COUNT],
		 struct error *err)
{
	const struct trial *baseline = &ret[TACTIC_MMA_SYNC];
	struct profiler_job rest = *job;
	int r;

	memset(ret, 0, sizeof *ret * TACTIC_COUNT);
	do
		r = run_child(profiler, &rest, ret, err);
	while (r == 0 && rest.order.tactics && baseline->verdict == VERDICT_PASSED);
	if (r == 0 && baseline->verdict != VERDICT_PASSED)
		return error_set(err, -EIO, "even %s did not pass: %s", tactic_names[TACTIC_MMA_SYNC],
				 baseline->reason);
	return r;
}
