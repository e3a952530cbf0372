#include "daemon/ranks/launcher.h"

#include <stdlib.h>

#include "common/util.h"

#define USE_OWN_LAUNCHER "use the mpirun of the MPI that moed was built with"

/* The first that is set counts, since an mpirun may itself run within a step of Slurm. */
static const struct launcher_claim claims[] = {
	{ "OMPI_COMM_WORLD_SIZE", .remedy = USE_OWN_LAUNCHER },
	{ "PMI_SIZE", .remedy = USE_OWN_LAUNCHER }, /* MPICH, Intel MPI, and srun --mpi=pmi2 */
	{ "MV2_COMM_WORLD_SIZE", .remedy = USE_OWN_LAUNCHER },
	{ "SLURM_STEP_NUM_TASKS", .remedy = "give srun the --mpi option that this MPI needs, such as --mpi=pmix" },
};

struct launcher_claim launcher_read_claim(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(claims); i++) {
		const char *value = getenv(claims[i].variable);

		if (value)
			return (struct launcher_claim){ claims[i].variable, strtoul(value, NULL, 10),
							claims[i].remedy };
	}
	return (struct launcher_claim){ 0 };
}

int launcher_check(const struct launcher_claim *claim, unsigned ranks, struct error *err)
{
	if (ranks > 1 || claim->ranks <= 1)
		return 0;
	return error_set(err, -EPROTO,
			 "the launcher started %lu ranks, as %s says, but MPI sees only this one, so the two do not go "
			 "together; %s",
			 claim->ranks, claim->variable, claim->remedy);
}
