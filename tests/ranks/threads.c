#include "tests/ranks/threads.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "common/util.h"
#include "tests/kernels/allocate.h"
#if HAVE_CUDA
#include "common/cuda_driver.h"
#endif

#define MAX_RANKS 8

struct job_options job_options;

struct posting {
	TAILQ_ENTRY(posting) link;
	struct message message;
	uint32_t rank;
	bool sending, ended;
};

struct rank {
	struct transport transport;
	struct finder finder;
	struct job *job;
	struct rank_setup setup;
	pthread_t thread;
	atomic_bool cut_off, will_be_spoilt, spoilt;
};

struct job {
	struct backend_ops ops; /* those of the sharded back end, but for a few */
	const struct backend_ops *inner;
	pthread_mutex_t lock;
	TAILQ_HEAD(, posting) postings;
	struct rank ranks[MAX_RANKS];
};

/* ---- The transport. As MPI may, it ends no send before the message is received. ---- */

static struct rank *rank_of(struct transport *transport)
{
	return container_of(transport, struct rank, transport);
}

static void deliver(const struct job *job, const struct message *from, const struct message *to)
{
	if (from->size > to->size)
		abort();
#if HAVE_CUDA
	/* The host cannot touch the stand-in device's memory. */
	if (job->ranks->transport.takes_gpu_memory && (from->tag == TAG_INPUTS || from->tag == TAG_SUMS)) {
		CUcontext context;

		if (cu.DevicePrimaryCtxRetain(&context, 0) || cu.CtxPushCurrent(context) ||
		    cu.MemcpyDtoDAsync((uintptr_t)to->data, (uintptr_t)from->data, from->size, NULL) ||
		    cu.StreamSynchronize(NULL) || cu.CtxPopCurrent(NULL) || cu.DevicePrimaryCtxRelease(0))
			abort();
		return;
	}
#endif
	memcpy(to->data, from->data, from->size);
}

static void match(struct job *job, struct posting *own)
{
	struct posting *other;

	if (job->ranks[own->rank].cut_off || job->ranks[own->message.peer].cut_off)
		return;
	TAILQ_FOREACH (other, &job->postings, link) {
		if (!other->ended && other->sending != own->sending && other->rank == own->message.peer &&
		    other->message.peer == own->rank && other->message.tag == own->message.tag) {
			deliver(job, &(own->sending ? own : other)->message, &(own->sending ? other : own)->message);
			own->ended = other->ended = true;
			return;
		}
	}
}

static int post(struct transport *transport, struct message message, bool sending, uint64_t *ret_request)
{
	struct posting *posting = allocate(1, sizeof *posting);
	struct job *job = rank_of(transport)->job;

	*posting = (struct posting){ .message = message, transport->rank, sending };
	pthread_mutex_lock(&job->lock);
	match(job, posting);
	TAILQ_INSERT_TAIL(&job->postings, posting, link);
	pthread_mutex_unlock(&job->lock);
	*ret_request = (uintptr_t)posting;
	return 0;
}

static int post_send(struct transport *transport, struct message message, uint64_t *ret_request, struct error *err)
{
	return post(transport, message, true, ret_request);
}

static int post_receive(struct transport *transport, struct message message, uint64_t *ret_request, struct error *err)
{
	return post(transport, message, false, ret_request);
}

static bool withdraw(struct transport *transport, uint64_t request, bool unless_pending)
{
	struct posting *posting = (struct posting *)(uintptr_t)request;
	struct job *job = rank_of(transport)->job;

	pthread_mutex_lock(&job->lock);
	const bool gone = posting->ended || !unless_pending;
	if (gone) {
		TAILQ_REMOVE(&job->postings, posting, link);
		free(posting);
	}
	pthread_mutex_unlock(&job->lock);
	return gone;
}

static int test(struct transport *transport, uint64_t request, struct error *err)
{
	return withdraw(transport, request, true);
}

static void cancel(struct transport *transport, uint64_t request)
{
	withdraw(transport, request, false);
}

static void close_transport(struct transport *transport)
{
}

/* ---- The finder. An origin is the address of a description. ---- */

static int fail_if_spoilt(struct finder *finder, struct error *err)
{
	if (atomic_exchange(&container_of(finder, struct rank, finder)->spoilt, false))
		return error_set(err, -EIO, "its disk is on fire");
	return 0;
}

static int find_layer(struct finder *finder, const void *origin, const struct layer_desc **ret_desc,
		      struct blob *ret_notes, struct error *err)
{
	*ret_desc = *(const struct layer_desc *const *)origin;
	return fail_if_spoilt(finder, err);
}

static int with_adapter(struct finder *finder, const void *origin, const void *notes, adapter_user *use, void *context,
			struct error *err)
{
	int r = fail_if_spoilt(finder, err);

	return r < 0 ? r : use(context, *(const struct adapter_desc *const *)origin, err);
}

static void rest(struct finder *finder)
{
}

/* ---- The back end ---- */

static struct job *job_of(struct backend *backend)
{
	return container_of(backend->ops, struct job, ops);
}

static int measure(struct backend *backend, const struct layer_desc *desc, struct backend_need *ret, struct error *err)
{
	struct layer_desc told = *desc;

	told.origin = (struct blob){ &desc, sizeof(void *) };
	return job_of(backend)->inner->measure(backend, &told, ret, err);
}

/* A rank is spoilt only now, so that it fails a load and not the measuring before it. */
static struct job *start_load(struct backend *backend)
{
	struct job *job = job_of(backend);

	for (struct rank *rank = job->ranks; rank < job->ranks + MAX_RANKS; rank++)
		rank->spoilt = atomic_exchange(&rank->will_be_spoilt, false);
	return job;
}

static int load(struct backend *backend, const struct layer_desc *desc, const struct memory *image,
		struct backend_layer **ret, struct error *err)
{
	struct layer_desc told = *desc;

	told.origin = (struct blob){ &desc, sizeof(void *) };
	return start_load(backend)->inner->load(backend, &told, image, ret, err);
}

static int load_adapter(struct backend *backend, const struct backend_layer *layer, const struct adapter_desc *desc,
			const struct memory *image, struct backend_adapter **ret, struct error *err)
{
	struct adapter_desc told = *desc;

	told.origin = (struct blob){ &desc, sizeof(void *) };
	return start_load(backend)->inner->load_adapter(backend, layer, &told, image, ret, err);
}

static void end_job(struct job *job)
{
	link_close(job->ranks->setup.link);
	for (uint32_t i = 1; i < job->ranks->transport.size; i++)
		pthread_join(job->ranks[i].thread, NULL);
	for (struct posting *posting = TAILQ_FIRST(&job->postings), *next; posting; posting = next) {
		next = TAILQ_NEXT(posting, link);
		free(posting);
	}
	free(job);
}

static void close_job(struct backend *backend)
{
	struct job *job = job_of(backend);

	job->inner->close(backend);
	end_job(job);
}

static void *serve(void *argument)
{
	struct rank *rank = argument;

	shard_serve(&rank->setup, &rank->finder, NULL);
	link_close(rank->setup.link);
	return NULL;
}

int job_open(const struct backend_options *options, struct backend **ret, struct error *err)
{
	const uint32_t size = job_options.grid.groups * job_options.grid.slices;
	struct job *job = allocate(1, sizeof *job);

	pthread_mutex_init(&job->lock, NULL);
	TAILQ_INIT(&job->postings);
	for (uint32_t i = 0; i < size; i++) {
		job->ranks[i] = (struct rank){
			{ i, size, i, size, size, job_options.takes_gpu_memory, post_send, post_receive, test, cancel,
			  close_transport },
			{ find_layer, with_adapter, rest },
			job,
			{ NULL, job_options.open, *options, .build = i && i == job_options.odd_rank },
		};
		job->ranks[i].setup.options.threads = i ? 1 : options->threads;
	}
	for (struct rank *rank = job->ranks; rank < job->ranks + size; rank++)
		if (link_open(&rank->transport, job_options.timeout_ms ? job_options.timeout_ms : 600000,
			      &rank->setup.link, NULL) < 0 ||
		    (rank > job->ranks && pthread_create(&rank->thread, NULL, serve, rank) != 0))
			abort();

	int r = sharded_open(&job->ranks->setup, job_options.grid.slices, ret, err);
	if (r < 0) {
		end_job(job);
		return r;
	}
	job->inner = (*ret)->ops;
	job->ops = *job->inner;
	job->ops.measure = measure;
	job->ops.load = load;
	job->ops.load_adapter = load_adapter;
	job->ops.close = close_job;
	(*ret)->ops = &job->ops;
	return 0;
}

void job_cut_off(struct backend *backend, uint32_t rank)
{
	job_of(backend)->ranks[rank].cut_off = true;
}

void job_spoil(struct backend *backend, uint32_t rank)
{
	job_of(backend)->ranks[rank].will_be_spoilt = true;
}
