/* Runs this process as one rank of an MPI job, for --parallel. */
#pragma once

#include "daemon/config/config.h"
#include "daemon/ranks/sharded.h"

/* Starts MPI, and chooses this rank's device. Release ret->link with link_close(). */
int ranks_join(const struct config *config, struct rank_setup *ret, struct error *err);

/* Opens the sharded back end. Only rank 0 calls this. */
int ranks_open_backend(const struct rank_setup *setup, const struct config *config, struct backend **ret,
		       struct error *err);

/* Serves rank 0 until it stops. This is the whole life of every other rank. */
int ranks_serve(const struct rank_setup *setup, struct error *err);
