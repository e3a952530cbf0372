#include "daemon/ranks/ranks.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/hash.h"
#include "common/log.h"
#include "common/machine.h"
#include "common/nvidia.h"
#include "common/util.h"
#include "daemon/ranks/origin.h"

#define PROGRAM "/proc/self/exe"
#define MODULE "moed-mpi.so"
#define USE_OWN_LAUNCHER "use the mpirun of the MPI that moed was built with"

/* Each launcher gives the number of ranks in a variable. The first that is set counts, since an mpirun may itself run
 * within a step of Slurm. */
static const struct launcher {
	const char *variable, *remedy;
} launchers[] = {
	{ "OMPI_COMM_WORLD_SIZE", USE_OWN_LAUNCHER },
	{ "PMI_SIZE", USE_OWN_LAUNCHER }, /* MPICH, Intel MPI, and srun --mpi=pmi2 */
	{ "MV2_COMM_WORLD_SIZE", USE_OWN_LAUNCHER },
	{ "SLURM_STEP_NUM_TASKS", "give srun the --mpi option that this MPI needs, such as --mpi=pmix" },
};

/* A launcher of another MPI starts every process as a job of one rank, and neither it nor the library complains. Its
 * variable is read first, because MPI may set such variables itself. */
static int start_mpi(mpi_opener *open_mpi, struct transport **ret, struct error *err)
{
	const struct launcher *launcher = launchers;
	const char *value = NULL;

	while (launcher < launchers + ARRAY_SIZE(launchers) && !(value = getenv(launcher->variable)))
		launcher++;

	const unsigned long launched = value ? strtoul(value, NULL, 10) : 0;

	int r = open_mpi(ret, err);
	if (r < 0 || (*ret)->size > 1 || launched <= 1)
		return r;
	(*ret)->close(*ret);
	return error_set(err, -EPROTO,
			 "the launcher started %lu ranks, as %s says, but MPI sees only this one, so the two do not go "
			 "together; %s",
			 launched, launcher->variable, launcher->remedy);
}

/* Loads the MPI module, which lies beside the program in a build folder and in MODULE_FOLDER once installed. MPI's own
 * plugins need its symbols to be global. */
static int open_transport(struct transport **ret, struct error *err)
{
	char folder[PATH_MAX], path[2 * PATH_MAX];

	if (!realpath(PROGRAM, folder))
		return error_errno(err, "cannot find this program");
	*strrchr(folder, '/') = '\0';
	snprintf(path, sizeof path, "%s/" MODULE, folder);
	if (access(path, F_OK) < 0)
		snprintf(path, sizeof path, "%s/" MODULE_FOLDER "/" MODULE, folder);
	if (access(path, F_OK) < 0)
		return error_set(err, -ENOTSUP, "--parallel: moed was built without MPI, for there is no %.300s", path);

	void *module = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
	mpi_opener *open_mpi = module ? (mpi_opener *)dlsym(module, "moed_mpi_open") : NULL;
	if (!open_mpi)
		return error_set(err, -ENOTSUP, "--parallel needs the MPI library that moed was built with: %s",
				 dlerror());
	return start_mpi(open_mpi, ret, err);
}

static uint32_t count_gpus(const struct config *config)
{
	struct error err;
	const int count = config->device.kind == DEVICE_CPU ? 0 : cuda_count_gpus(&err);

	if (count < 0 && config->device.kind == DEVICE_AUTO)
		nvidia_log_fallback(err.message);
	return MAX(count, 0);
}

static void choose_device(const struct config *config, const struct transport *transport, struct rank_setup *setup)
{
	const uint32_t gpus = count_gpus(config);
	cpu_set_t allowed;

	setup->open = gpus || config->device.kind == DEVICE_CUDA ? cuda_backend_open : cpu_backend_open;
	setup->options = config_backend_options(config, config->device.ordinal);
	if (config->device.ordinal < gpus)
		setup->options.ordinal = (config->device.ordinal + transport->local_rank) % gpus;
	if (config->threads == 0 && sched_getaffinity(0, sizeof allowed, &allowed) == 0)
		setup->options.threads = MAX(machine_usable_cores("", &allowed) / transport->on_these_cores, 1);
}

int ranks_join(const struct config *config, struct rank_setup *ret, struct error *err)
{
	struct transport *transport;

	*ret = (struct rank_setup){ 0 };

	int r = hash_add_program(HASH_START, &ret->build, err);
	if (r == 0)
		r = open_transport(&transport, err);
	if (r == 0)
		r = link_open(transport, config->rank_timeout_ms, &ret->link, err);
	if (r == 0)
		choose_device(config, transport, ret);
	return r;
}

int ranks_open_backend(const struct rank_setup *setup, const struct config *config, struct backend **ret,
		       struct error *err)
{
	const uint32_t usual = config->parallel == PARALLEL_TENSOR ? link_transport(setup->link)->size : 1;

	int r = sharded_open(setup, config->tensor_ranks ? config->tensor_ranks : usual, ret, err);
	for (uint32_t rank = 0; r == 0 && rank < (*ret)->n_ranks; rank++)
		log_info("rank %u has %s on %s", rank, (*ret)->ranks[rank].device, (*ret)->ranks[rank].host);
	return r;
}

/* A launcher signals every rank at once, but rank 0 needs the others until it has finished its requests. */
int ranks_serve(const struct rank_setup *setup, struct error *err)
{
	signal(SIGTERM, SIG_IGN);
	signal(SIGINT, SIG_IGN);

	int r = origin_serve(setup, err);
	if (r < 0)
		error_prefix(err, "rank %u", link_transport(setup->link)->rank);
	return r;
}
