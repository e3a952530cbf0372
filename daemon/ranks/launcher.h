/* A launcher of another MPI starts every process as a job of one rank, and neither it nor the library complains. */
#pragma once

#include "common/error.h"

/* What the launcher has told this process about the job. */
struct launcher_claim {
	const char *variable; /* This is NULL without a launcher. */
	unsigned long ranks;
	const char *remedy;
};

/* Call it before MPI starts, which may set such variables itself. */
struct launcher_claim launcher_read_claim(void);

/* Fails if MPI has found this process alone although the launcher started several. */
int launcher_check(const struct launcher_claim *claim, unsigned ranks, struct error *err);
