/* The tests of graphs, which contract.c runs among its own. */
#pragma once

#include "tests/bundle/gpu_test.h"

struct graph_contract {
	const TTest *capture, *fill, *host_function, *gate, *copies, *branches; /* These need one process. */
	const TTest *other_process;
};

struct graph_contract graph_contract(void);
