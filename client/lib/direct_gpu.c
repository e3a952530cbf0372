#include "client/lib/direct_gpu.h"

#include <stdlib.h>

#include "client/lib/direct.h"
#include "client/lib/gpu_context.h"

_Static_assert(LAUNCHER_RECORD_SLOTS <= CALL_LOG_MAX_SLOTS, "a record of the GPU's fits in one of the log's");

struct gpu_call {
	const struct stream_call *call;
	Moe__Submit submit; /* This has only the operation, the rows and the adapters. */
	struct call_weights weights;
	uint32_t batch_rows;
	uint64_t generation;  /* The weights are valid while this is that of the struct gpu_direct. */
	struct error refusal; /* Why the call is not direct, or no longer; its code is 0 while it is. */
	struct range_weights ranges[];
};

/* The thread that uses the mailbox owns this. It takes the client's direct_lock for the leases and the log. */
struct gpu_direct {
	struct image_mapper mapper;
	struct moe_client *client;
	struct client_gpu *gpu;
	const struct gpu_kernels *kernels;
	struct cuda_launcher *launcher; /* This is NULL until a call needs it. */
	struct error failure;		/* Why no call can be direct; its code is 0 otherwise. */
	uint64_t generation;		/* This grows whenever a lease is retired. */

	const struct backend_adapter **row_adapters;
	uint32_t adapter_rows;
	struct gpu_call *calls[MAILBOX_MAX_CALLS]; /* The call with the id N is at N - 1. */
};

/* ---- Weights ---- */

/* CUDA lets an importer choose its access, so the read-only mapping stops only accidents. */
static int map_image(struct image_mapper *mapper, int fd, const Moe__Image *image, bool is_adapter,
		     struct borrowed *ret, struct error *err)
{
	const struct gpu_direct *direct = container_of(mapper, struct gpu_direct, mapper);
	struct image_description description;
	void *data;

	if (image->description.len != sizeof description)
		return error_set(err, -EPROTO, "the daemon has not described the weights that it lends");
	memcpy(&description, image->description.data, sizeof description);

	int r = client_gpu_map(direct->gpu, fd, description.image_size, false, &data, err);
	if (r < 0)
		return r;
	ret->image = (struct memory){ (uintptr_t)data, description.image_size };
	return direct->kernels->attach(&description, is_adapter, ret->image.address, &ret->weights, err);
}

static void unmap_image(struct image_mapper *mapper, const struct memory *image)
{
	client_gpu_unmap(container_of(mapper, struct gpu_direct, mapper)->gpu, (void *)image->address, image->size);
}

static void wait_for_gpu(const struct gpu_direct *direct)
{
	IN_CONTEXT(direct->gpu, NULL, cuda_check(cu.CtxSynchronize(), "cuCtxSynchronize", NULL));
}

/* A revoked lease is retired, so that no further call uses it. It is given back only if no graph can name it, and once
 * the GPU has done what is queued. No capture may be under way for that. */
static void follow_daemon(struct gpu_direct *direct, bool may_wait)
{
	struct direct *shared = direct->client->direct;

	direct_look_at_daemon(shared);
	for (struct lease *lease = shared->leases; lease < shared->leases + shared->n_leases; lease++) {
		if (lease->mapper != &direct->mapper || !lease_is_revoked(shared, lease))
			continue;
		direct->generation += !lease->is_retired;
		lease->is_retired = true;
		if (may_wait && !lease->is_in_a_graph) {
			wait_for_gpu(direct);
			lease_give_back(shared, lease);
		}
	}
}

static int borrow_and_reserve(struct gpu_direct *direct, struct gpu_call *own, struct error *err)
{
	const struct segment *whole = &own->call->whole;

	int r = call_weights_borrow(direct->client->direct, &own->weights, err);
	if (r < 0)
		return r;
	return IN_CONTEXT(direct->gpu, err,
			  direct->kernels->reserve(direct->launcher, own->weights.layer, whole->rows, whole->top_k,
						   &own->batch_rows, err));
}

/* Returns whether the call is still direct. Its handles may have passed to a new copy of the same weights. */
static bool renew(struct gpu_direct *direct, struct gpu_call *own)
{
	if (!own->refusal.code && own->generation != direct->generation) {
		own->generation = direct->generation;
		borrow_and_reserve(direct, own, &own->refusal);
	}
	return !own->refusal.code;
}

/* ---- Opening and closing ---- */

int gpu_direct_open(struct moe_client *client, struct client_gpu *gpu, struct gpu_direct **ret, struct error *err)
{
	struct gpu_direct *direct = *ret = calloc(1, sizeof *direct);

	if (!direct)
		return error_no_memory(err);
	direct->mapper = (struct image_mapper){ map_image, unmap_image, .on_gpu = true };
	direct->client = client;
	direct->gpu = gpu;
	direct->generation = 1;
	return 0;
}

static int open_launcher(struct gpu_direct *direct, struct error *err)
{
	CUuuid uuid;

	int r = CUDA_CALL(err, DeviceGetUuid, &uuid, direct->gpu->device);
	if (r == 0 && memcmp(uuid.bytes, direct->client->gpu_uuid, GPU_UUID_SIZE) != 0)
		return error_set(err, -ENOTSUP, "the mailbox is on another GPU than the daemon's weights");
	if (r == 0)
		r = direct_prepare_gpu(direct->client, &direct->kernels, err);
	if (r != 0)
		return r;
	return IN_CONTEXT(direct->gpu, err, direct->kernels->open(direct->gpu->device, &direct->launcher, err));
}

static void close_launcher(struct gpu_direct *direct)
{
	struct direct *shared = direct->client->direct;

	wait_for_gpu(direct);
	gpu_direct_check(direct, NULL);
	pthread_mutex_lock(&direct->client->direct_lock);
	for (struct lease *lease = shared->leases; lease < shared->leases + shared->n_leases; lease++)
		if (lease->mapper == &direct->mapper)
			lease_give_back(shared, lease);
	pthread_mutex_unlock(&direct->client->direct_lock);
	if (client_gpu_enter(direct->gpu, NULL) == 0) {
		direct->kernels->close(direct->launcher);
		client_gpu_leave(0);
	}
}

/* A forked child has none of what is on the GPU. */
void gpu_direct_close(struct gpu_direct *direct)
{
	if (direct->launcher && client_check_process(direct->client, NULL) == 0)
		close_launcher(direct);
	for (size_t i = 0; i < MAILBOX_MAX_CALLS; i++) {
		if (direct->calls[i])
			free(direct->calls[i]->submit.adapters);
		free(direct->calls[i]);
	}
	free(direct->row_adapters);
	free(direct);
}

/* ---- Preparing ---- */

static int make_room_for_adapters(struct gpu_direct *direct, uint32_t rows, struct error *err)
{
	if (rows <= direct->adapter_rows)
		return 0;

	const struct backend_adapter **more =
		reallocarray(direct->row_adapters, rows, sizeof(struct backend_adapter *));
	if (!more)
		return error_no_memory(err);
	direct->row_adapters = more;
	direct->adapter_rows = rows;
	return 0;
}

static int admit(struct gpu_direct *direct, const struct prepared_call *given, struct error *err)
{
	if (direct->client->direct_options.policy == MOE_DIRECT_NEVER)
		return error_set(err, -ENOTSUP, "the client's policy for direct calls is never");
	if (direct_needs_daemon(&given->submit))
		return error_set(err, -ENOTSUP,
				 "a call that has a priority, a deadline or no rows goes through the daemon");
	if (!direct->launcher && !direct->failure.code)
		open_launcher(direct, &direct->failure);
	if (direct->failure.code)
		return error_set(err, direct->failure.code, "%s", direct->failure.message);
	return given->submit.n_adapters ? make_room_for_adapters(direct, (uint32_t)given->submit.rows, err) : 0;
}

int gpu_direct_add(struct gpu_direct *direct, const struct stream_call *call, struct prepared_call *given,
		   struct error *err)
{
	Moe__Submit *from = &given->submit;
	struct gpu_call *own = calloc(1, sizeof *own + from->n_adapters * sizeof *own->ranges);

	if (!own)
		return error_no_memory(err);
	own->call = call;
	own->submit = (Moe__Submit){
		.op = from->op, .rows = from->rows, .n_adapters = from->n_adapters, .adapters = from->adapters
	};
	from->adapters = NULL;
	own->weights = (struct call_weights){ &direct->mapper, &own->submit, own->ranges };
	layer_name_find(given->model, (uint32_t)from->layer, &own->weights.name);
	direct->calls[call->id - 1] = own;

	pthread_mutex_lock(&direct->client->direct_lock);
	if (admit(direct, given, &own->refusal) == 0) {
		follow_daemon(direct, true);
		renew(direct, own);
	}
	pthread_mutex_unlock(&direct->client->direct_lock);
	return 0;
}

int gpu_direct_check_call(const struct gpu_direct *direct, uint32_t id, struct error *err)
{
	const struct error *refusal = &direct->calls[id - 1]->refusal;

	return refusal->code ? error_because(err, refusal->code, refusal->reason, "%s", refusal->message) : 0;
}

/* ---- Running ---- */

static bool hold_weights(struct gpu_direct *direct, struct gpu_call *own, bool is_capturing)
{
	pthread_mutex_lock(&direct->client->direct_lock);
	follow_daemon(direct, !is_capturing);

	const bool is_direct = renew(direct, own);
	if (is_direct && is_capturing) {
		own->weights.lease->is_in_a_graph = true;
		for (size_t i = 0; i < own->submit.n_adapters; i++)
			own->ranges[i].lease->is_in_a_graph = true;
	}
	pthread_mutex_unlock(&direct->client->direct_lock);
	return is_direct;
}

static int launch(struct gpu_direct *direct, struct gpu_call *own, const struct segment *whole, CUstream stream,
		  struct error *err)
{
	CUstreamCaptureStatus capture;

	int r = CUDA_CALL(err, StreamIsCapturing, stream, &capture);
	if (r < 0 || !hold_weights(direct, own, capture != CU_STREAM_CAPTURE_STATUS_NONE))
		return r;

	struct launcher_call call = { own->weights.layer, own->batch_rows, *whole, own->call->id,
				      capture != CU_STREAM_CAPTURE_STATUS_NONE };
	if (own->submit.n_adapters) {
		call_weights_list_adapters(&own->weights, 0, whole->rows, direct->row_adapters);
		call.whole.adapters = direct->row_adapters;
	}
	r = direct->kernels->run(direct->launcher, &call, stream, err);
	return r < 0 ? r : 1;
}

int gpu_direct_run(struct gpu_direct *direct, uint32_t id, const struct segment *whole, void *stream, struct error *err)
{
	struct gpu_call *own = direct->calls[id - 1];

	return own->refusal.code ? 0 : IN_CONTEXT(direct->gpu, err, launch(direct, own, whole, stream, err));
}

/* ---- Afterwards ---- */

static bool has_lost_its_weights(const struct gpu_call *own)
{
	return own->refusal.code == -ESTALE || own->refusal.code == -ECONNRESET || own->refusal.code == -ESHUTDOWN;
}

/* Returns a call that a graph has run on weights which are no longer served, if there has been one. */
static const struct gpu_call *log_records(struct gpu_direct *direct)
{
	const struct gpu_call *stale = NULL;
	struct launcher_record record;

	while (direct->kernels->take_record(direct->launcher, &record)) {
		struct gpu_call *own = direct->calls[record.tag - 1];

		if (!renew(direct, own))
			stale = !stale && record.is_replay && has_lost_its_weights(own) ? own : stale;
		else if (!segment_find_bad_id(&record.segment, own->call->sizes.experts))
			direct_log(direct->client->direct, &own->weights, &record.segment, record.ends_call,
				   record.compute_ns);
	}
	return stale;
}

int gpu_direct_check(struct gpu_direct *direct, struct error *err)
{
	struct launcher_bad_id bad;

	if (!direct->launcher)
		return 0;
	pthread_mutex_lock(&direct->client->direct_lock);
	follow_daemon(direct, true);

	const struct gpu_call *failed = log_records(direct);
	pthread_mutex_unlock(&direct->client->direct_lock);

	int r = failed ? gpu_direct_check_call(direct, failed->call->id, err) : 0;
	if (direct->kernels->take_bad_id(direct->launcher, &bad) && !failed) {
		failed = direct->calls[bad.tag - 1];
		r = segment_refuse_id(&failed->call->whole, &failed->call->sizes, bad.row, bad.slot, bad.id, err);
	}
	if (failed)
		error_prefix(err, "prepared call %u", failed->call->id);
	return r;
}
