/* A transport carries messages between ranks. It offers a few of MPI's calls, in terms that need none of MPI's
 * headers. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/error.h"

/* Messages with one sender and tag arrive in order. A receive may be larger than its message. */
struct message {
	uint32_t peer, tag;
	void *data;
	size_t size; /* Size in bytes, which must be under 2 GiB. */
};

/* Any thread may call the functions, but only one at a time. Transfers make progress only within test(), and a test of
 * any one advances them all. */
struct transport {
	uint32_t rank, size;
	uint32_t local_rank, local_size; /* This rank's number among the ranks on its host, and their count. */
	uint32_t on_these_cores;	 /* Ranks on this host with this rank's CPU affinity, itself included. */
	bool takes_gpu_memory;

	int (*send)(struct transport *transport, struct message message, uint64_t *ret_request, struct error *err);
	int (*receive)(struct transport *transport, struct message message, uint64_t *ret_request, struct error *err);
	/* Returns 1 if the request has completed, which also frees it, and 0 if it has not. */
	int (*test)(struct transport *transport, uint64_t request, struct error *err);
	void (*cancel)(struct transport *transport, uint64_t request);
	/* Closes the transport, and waits for the other ranks to close theirs. */
	void (*close)(struct transport *transport);
};

typedef int mpi_opener(struct transport **ret, struct error *err);

/* This is the only entry of moed-mpi.so, which is loaded on demand so that no other daemon needs MPI installed. Call it
 * once in a process. */
mpi_opener moed_mpi_open;
