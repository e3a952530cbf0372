/* This process as one rank of a job, under --parallel. */
#pragma once

#include "daemon/config/config.h"
#include "daemon/ranks/sharded.h"

/* Starts MPI, and chooses this rank's device. Release ret->link with link_close(). */
int ranks_join(const struct config *config, struct rank_setup *ret, struct error *err);

/* For rank 0. */
int ranks_open_backend(const struct rank_setup *setup, const struct config *config, struct backend **ret,
		       struct error *err);

/* All that another rank does. */
int ranks_serve(const struct rank_setup *setup, struct error *err);
