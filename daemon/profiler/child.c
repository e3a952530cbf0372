#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/log.h"
#include "daemon/profiler/profiler.h"

static void tell(const struct profiler_message *message)
{
	if (send(STDIN_FILENO, message, sizeof *message, MSG_NOSIGNAL) < 0)
		_exit(EXIT_FAILURE); /* the daemon has gone */
}

static void report(void *context, enum tactic tactic, const struct trial *trial)
{
	tell(&(struct profiler_message){ tactic, *trial });
}

static int run_job(const struct profiler_job *job, struct error *err)
{
	struct checkpoint_layer *layer;
	struct checkpoint *checkpoint;

	int r = checkpoint_open(job->folder, &checkpoint, err);
	if (r < 0)
		return r;
	r = checkpoint_layer_open_as(checkpoint, job->layer, job->mode, &layer, err);
	if (r == 0) {
		r = cuda_trials_run(&job->order, &layer->desc, report, NULL, err);
		checkpoint_layer_close(layer);
	}
	checkpoint_close(checkpoint);
	return r;
}

int profiler_child(void)
{
	struct profiler_message failure = { 0 };
	struct profiler_job job;

	prctl(PR_SET_NAME, "moed-trials");
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (recv(STDIN_FILENO, &job, sizeof job, 0) != sizeof job) {
		log_error(PROFILER_CHILD_FLAG " is for the daemon's own use; see moectl tune");
		return EXIT_FAILURE;
	}
	if (run_job(&job, &failure.error) == 0)
		return EXIT_SUCCESS;
	tell(&failure);
	return EXIT_FAILURE;
}
