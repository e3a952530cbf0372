/* The only entry of moed-mpi.so, which is loaded on demand so that no other daemon needs MPI installed. */
#pragma once

#include "daemon/ranks/transport.h"

typedef int mpi_opener(struct transport **ret, struct error *err);

/* Once in a process. */
mpi_opener moed_mpi_open;
