/* Implements struct transport with MPI. This file is built into moed-mpi.so. */
#include "daemon/ranks/transport.h"

#include <mpi.h>
#include <sched.h>
#include <stdlib.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

_Static_assert(sizeof(MPI_Request) <= sizeof(uint64_t), "a request is kept in one");

static int check(int result, const char *what, struct error *err)
{
	char text[MPI_MAX_ERROR_STRING] = "";
	int length;

	if (result == MPI_SUCCESS)
		return 0;
	MPI_Error_string(result, text, &length);
	return error_set(err, -EIO, "%s failed: %s", what, text);
}

#define CALL(err, name, ...) check(name(__VA_ARGS__), #name, err)

static int mpi_send(struct transport *transport, struct message m, uint64_t *ret_request, struct error *err)
{
	return CALL(err, MPI_Isend, m.data, (int)m.size, MPI_BYTE, (int)m.peer, (int)m.tag, MPI_COMM_WORLD,
		    (MPI_Request *)ret_request);
}

static int mpi_receive(struct transport *transport, struct message m, uint64_t *ret_request, struct error *err)
{
	return CALL(err, MPI_Irecv, m.data, (int)m.size, MPI_BYTE, (int)m.peer, (int)m.tag, MPI_COMM_WORLD,
		    (MPI_Request *)ret_request);
}

static int mpi_test(struct transport *transport, uint64_t request, struct error *err)
{
	int ended = 0, r = CALL(err, MPI_Test, (MPI_Request *)&request, &ended, MPI_STATUS_IGNORE);

	return r < 0 ? r : ended != 0;
}

static void mpi_cancel(struct transport *transport, uint64_t request)
{
	MPI_Cancel((MPI_Request *)&request);
	MPI_Request_free((MPI_Request *)&request);
}

static void mpi_close(struct transport *transport)
{
	MPI_Finalize();
}

/* Counts the ranks on this host that have the same CPU affinity as this one. They have to be asked, since launchers
 * differ in whether and how they bind ranks to cores. */
static int count_on_these_cores(struct transport *transport, MPI_Comm host, struct error *err)
{
	cpu_set_t own = { 0 }, *all = calloc(transport->local_size, sizeof *all);

	if (!all)
		return error_no_memory(err);
	sched_getaffinity(0, sizeof own, &own);

	int r = CALL(err, MPI_Allgather, &own, sizeof own, MPI_BYTE, all, sizeof own, MPI_BYTE, host);
	for (uint32_t i = 0; r == 0 && i < transport->local_size; i++)
		transport->on_these_cores += CPU_EQUAL(&own, &all[i]);
	free(all);
	return r;
}

static int find_neighbours(struct transport *transport, struct error *err)
{
	MPI_Comm host;

	int r = CALL(err, MPI_Comm_split_type, MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
	if (r < 0)
		return r;
	MPI_Comm_rank(host, (int *)&transport->local_rank);
	MPI_Comm_size(host, (int *)&transport->local_size);
	r = count_on_these_cores(transport, host, err);
	MPI_Comm_free(&host);
	return r;
}

__attribute__((visibility("default"))) int moed_mpi_open(struct transport **ret, struct error *err)
{
	static struct transport transport = { .send = mpi_send, mpi_receive, mpi_test, mpi_cancel, mpi_close };
	int level = MPI_THREAD_SINGLE;

	if (MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level) != MPI_SUCCESS)
		return error_set(err, -EIO, "MPI cannot be started");
	if (level < MPI_THREAD_SERIALIZED)
		return error_set(err, -ENOTSUP, "this MPI cannot be called from several threads, even in turn");
	MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
	MPI_Comm_rank(MPI_COMM_WORLD, (int *)&transport.rank);
	MPI_Comm_size(MPI_COMM_WORLD, (int *)&transport.size);
#if defined(MPIX_CUDA_AWARE_SUPPORT) || defined(MPIX_GPU_SUPPORT_CUDA)
	transport.takes_gpu_memory = MPIX_Query_cuda_support();
#endif
	*ret = &transport;
	return find_neighbours(&transport, err);
}
