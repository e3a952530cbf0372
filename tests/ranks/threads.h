/* A sharded back end whose ranks are threads of this process, so that the back ends' suite runs on it without MPI. */
#pragma once

#include "daemon/ranks/sharded.h"
#include "kernels/cut.h"

/* Of the next one to be opened. */
extern struct job_options {
	struct rank_grid grid;
	int (*open)(const struct backend_options *options, struct backend **ret, struct error *err);
	bool takes_gpu_memory;
	uint32_t timeout_ms; /* 0 for a long one */
	uint32_t odd_rank;   /* unless it is 0, it claims another build */
} job_options;

int job_open(const struct backend_options *options, struct backend **ret, struct error *err);

/* From now on no message reaches that rank, or comes from it. */
void job_cut_off(struct backend *backend, uint32_t rank);

/* Its next order to read weights fails. */
void job_spoil(struct backend *backend, uint32_t rank);
