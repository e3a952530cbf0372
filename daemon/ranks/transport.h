/* What carries messages between ranks: a few of MPI's calls, in terms that need none of its headers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/error.h"

/* Messages with one sender and tag arrive in order. A receive may be larger than its message. */
struct message {
	uint32_t peer, tag;
	void *data;
	size_t size; /* under 2 GiB */
};

/* Any thread may call these, but only one at a time. Transfers move on only within test(), whichever it is asked of. */
struct transport {
	uint32_t rank, size;
	uint32_t local_rank, local_size; /* among those on this host */
	uint32_t on_these_cores;	 /* how many of them may use the very cores that this one may */
	bool takes_gpu_memory;

	int (*send)(struct transport *transport, struct message message, uint64_t *ret_request, struct error *err);
	int (*receive)(struct transport *transport, struct message message, uint64_t *ret_request, struct error *err);
	/* Returns 1 if the request has ended, and is gone. */
	int (*test)(struct transport *transport, uint64_t request, struct error *err);
	void (*cancel)(struct transport *transport, uint64_t request);
	/* Waits for the other ranks to do the same. */
	void (*close)(struct transport *transport);
};

typedef int mpi_opener(struct transport **ret, struct error *err);

/* This is the only entry of moed-mpi.so, which is loaded on demand so that no other daemon needs MPI installed. Call it
 * once in a process. */
mpi_opener moed_mpi_open;
