#include "kernels/cuda/launcher.h"

#include <stdlib.h>
#include <sys/queue.h>

#include "kernels/cuda/reporter.h"
#include "kernels/noise.h"
#include "kernels/segment.h"

/* A graph goes on using the scratch memory that it was captured with, so none is freed before the launcher is. */
struct workspace {
	SLIST_ENTRY(workspace) link;
	struct cuda_scratch scratch; /* The host reads none of it, so its `pinned` part is on the GPU too. */
};

struct probed_kind {
	SLIST_ENTRY(probed_kind) link;
	uint64_t kind;
	enum tactic tactic;
};

struct cuda_launcher {
	struct gpu gpu;
	SLIST_HEAD(, workspace) workspaces; /* The first is the largest, and the one in use. */
	SLIST_HEAD(, probed_kind) probed;
	struct reporter reporter;
};

/* ---- Opening and closing ---- */

static int find_ordinal(CUdevice wanted, uint32_t *ret, struct error *err)
{
	CUdevice device;

	int r = cuda_driver_load(err);
	for (*ret = 0; r == 0; ++*ret)
		if ((r = CUDA_CALL(err, DeviceGet, &device, (int)*ret)) == 0 && device == wanted)
			break;
	return r;
}

int cuda_launcher_open(int device, struct cuda_launcher **ret, struct error *err)
{
	struct cuda_launcher *launcher = calloc(1, sizeof *launcher);
	uint32_t ordinal;

	if (!launcher)
		return error_no_memory(err);

	int r = find_ordinal(device, &ordinal, err);
	if (r == 0)
		r = gpu_open(&launcher->gpu, ordinal, err);
	if (r == 0)
		r = reporter_open(&launcher->reporter, launcher->gpu.streams.main, err);
	if (r < 0)
		cuda_launcher_close(launcher);
	else
		*ret = launcher;
	return r;
}

static void workspace_free(struct workspace *workspace)
{
	gpu_free(&workspace->scratch.device);
	gpu_free(&workspace->scratch.pinned);
	free(workspace);
}

void cuda_launcher_close(struct cuda_launcher *launcher)
{
	for (struct workspace *workspace; (workspace = SLIST_FIRST(&launcher->workspaces));) {
		SLIST_REMOVE_HEAD(&launcher->workspaces, link);
		workspace_free(workspace);
	}
	for (struct probed_kind *probed; (probed = SLIST_FIRST(&launcher->probed));) {
		SLIST_REMOVE_HEAD(&launcher->probed, link);
		free(probed);
	}
	reporter_close(&launcher->reporter);
	gpu_close(&launcher->gpu);
	free(launcher);
}

/* ---- Running ---- */

/* Copies the layer, with scratch memory laid out for smaller batches than the daemon's. */
static int fit_layer(const struct backend_layer *layer, uint32_t rows, uint32_t top_k, struct cuda_layer *ret,
		     struct error *err)
{
	*ret = *cuda_layer_of(layer);
	return plan_scratch(&ret->weights.shape, rows, top_k, &ret->layout, err);
}

/* Cuts the next batch into segments that need no upload, and that each fit in one record. Returns its rows. */
static uint32_t cut_batch(const struct launcher_call *call, uint32_t first_row, struct batch *batch)
{
	const struct segment *whole = &call->whole;
	const uint32_t end = first_row + MIN(whole->rows - first_row, call->batch_rows);
	uint32_t row = first_row;

	while (row < end && batch->n_segments < PARAMETER_SEGMENTS) {
		const uint32_t most = MIN(end - row, LAUNCHER_RECORD_SLOTS / whole->top_k);
		struct segment *segment = &batch->segments[batch->n_segments++];
		uint32_t rows = whole->adapters ? 1 : most;

		while (rows < most && whole->adapters[row + rows] == whole->adapters[row])
			rows++;
		*segment = segment_slice(*whole, row, rows);
		segment->adapters = whole->adapters ? whole->adapters + row : NULL;
		row += rows;
	}
	return row - first_row;
}

static int run_batch(const struct cuda_launcher *launcher, const struct gpu *gpu, const struct launcher_call *call,
		     uint32_t first_row, struct batch *batch, struct error *err)
{
	const struct cuda_scratch *scratch = &SLIST_FIRST(&launcher->workspaces)->scratch;
	struct cuda_batch b;

	int r = reporter_start_batch(&launcher->reporter, gpu->streams.main, err);
	if (r == 0)
		r = cuda_batch_begin(&b, gpu, scratch, batch, NULL, err);
	if (r == 0 && (r = cuda_batch_enqueue(&b, ALL_STAGES, err)) < 0)
		cuda_scratch_clear(scratch, gpu->streams.main, NULL);
	return r != 0 ? r : reporter_end_batch(&launcher->reporter, &b, call, first_row, err);
}

int cuda_launcher_run(struct cuda_launcher *launcher, const struct launcher_call *call, void *stream, struct error *err)
{
	struct gpu gpu = launcher->gpu;
	struct cuda_layer layer;

	gpu.streams.main = stream;

	int r = fit_layer(call->layer, call->batch_rows, call->whole.top_k, &layer, err);
	for (uint32_t row = 0, rows; r == 0 && row < call->whole.rows; row += rows) {
		struct segment segments[PARAMETER_SEGMENTS];
		struct batch batch = { &layer.base, segments };

		rows = cut_batch(call, row, &batch);
		r = run_batch(launcher, &gpu, call, row, &batch, err);
	}
	return r;
}

bool cuda_launcher_take_record(struct cuda_launcher *launcher, struct launcher_record *ret)
{
	while (reporter_take_record(&launcher->reporter, ret))
		if (ret->tag) /* A probe has none. */
			return true;
	return false;
}

bool cuda_launcher_take_bad_id(struct cuda_launcher *launcher, struct launcher_bad_id *ret)
{
	return reporter_take_bad_id(&launcher->reporter, ret);
}

/* ---- Scratch memory ---- */

static int grow_scratch(struct cuda_launcher *launcher, const struct backend_layer *layer, uint32_t rows,
			uint32_t top_k, struct error *err)
{
	const struct workspace *largest = SLIST_FIRST(&launcher->workspaces);
	const struct cuda_scratch old = largest ? largest->scratch : (struct cuda_scratch){ 0 };
	CUstream stream = launcher->gpu.streams.main;
	struct cuda_layer fitted;

	int r = fit_layer(layer, rows, top_k, &fitted, err);
	if (r < 0 || cuda_scratch_check(&old, &fitted.layout, NULL) == 0)
		return r;

	struct workspace *workspace = calloc(1, sizeof *workspace);
	if (!workspace)
		return error_no_memory(err);

	struct cuda_scratch *scratch = &workspace->scratch;
	r = gpu_alloc(MAX(fitted.layout.device.bytes, old.device.size), &scratch->device, err);
	if (r == 0)
		r = gpu_alloc(MAX(fitted.layout.pinned.bytes, old.pinned.size), &scratch->pinned, err);
	if (r == 0)
		r = stream_drain(stream, cuda_scratch_clear(scratch, stream, err), err);
	if (r < 0) {
		workspace_free(workspace);
		return r;
	}
	scratch->pinned.host = (void *)scratch->pinned.address; /* The segments' results are then found by the GPU. */
	SLIST_INSERT_HEAD(&launcher->workspaces, workspace, link);
	return 0;
}

/* ---- Trying the driver out ---- */

struct probe_run {
	struct cuda_launcher *launcher;
	struct launcher_call call;
};

static int queue_probe(void *context, CUstream stream, struct error *err)
{
	struct probe_run *run = context;

	return cuda_launcher_run(run->launcher, &run->call, stream, err);
}

/* `rows` has room for x, two copies of y and a token id. */
static int compare_with_replay(struct cuda_launcher *launcher, const struct backend_layer *layer,
			       const struct memory *rows, struct error *err)
{
	const uint32_t hidden = layer->sizes.hidden;
	const uint64_t bytes = sizeof(float) * hidden;
	const struct view x = { DTYPE_F32, rows->address, bytes }, y = { DTYPE_F32, rows->address + bytes, bytes };
	struct probe_run run = { launcher, { layer, 1, { OP_LAYER, .rows = 1, layer->sizes.top_k, x, y } } };
	CUstream stream = launcher->gpu.streams.main;
	CUgraphExec graph = NULL;
	float *values = memset(rows->host, 0, rows->size);

	for (uint32_t i = 0; i < hidden; i++)
		values[i] = noise_value(0, i);
	run.call.whole.token_ids = (struct view){ DTYPE_I32, rows->address + 3 * bytes, sizeof(int32_t) };

	int r = stream_drain(stream, queue_probe(&run, stream, err), err);
	const uint32_t position = reporter_position(&launcher->reporter);

	run.call.whole.y.address += bytes;
	if (r == 0)
		r = cuda_capture(stream, queue_probe, &run, &graph, err);
	if (r != 0)
		return r;
	r = stream_drain(stream, CUDA_CALL(err, GraphLaunch, graph, stream), err);
	cu.GraphExecDestroy(graph);
	if (r == 0 && memcmp(values + hidden, values + 2 * (size_t)hidden, bytes) != 0)
		return error_set(err, -ENOTSUP, "a graph gives other bits than the launches that it has captured");
	if (r == 0 && reporter_position(&launcher->reporter) == position)
		return error_set(err, -ENOTSUP, "a graph's report does not reach host memory");
	return r;
}

/* The daemon has checked the kernels on this GPU. What is new here is the mapping, and the capture of chained launches
 * and of a second stream. The scratch memory is needed for that, so all earlier work has to end first. */
static int probe(struct cuda_launcher *launcher, const struct backend_layer *layer, enum tactic tactic,
		 struct error *err)
{
	struct cuda_layer copy = *cuda_layer_of(layer);
	struct memory rows = { 0 };

	cuda_layer_use(&copy, tactic_everywhere(tactic));

	int r = gpu_load_tactic(&launcher->gpu, tactic, err);
	if (r == 0)
		r = grow_scratch(launcher, layer, 1, layer->sizes.top_k, err);
	if (r == 0)
		r = gpu_alloc_pinned(sizeof(float) * 3 * layer->sizes.hidden + sizeof(int32_t), &rows, err);
	if (r == 0)
		r = cuda_check(cu.CtxSynchronize(), "cuCtxSynchronize", err);
	if (r == 0)
		r = compare_with_replay(launcher, &copy.base, &rows, err);
	if (r < 0)
		error_prefix(err, "cannot run the tactic %s in this process", tactic_names[tactic]);
	gpu_free(&rows);
	return r;
}

static int probe_once(struct cuda_launcher *launcher, const struct backend_layer *layer, enum tactic tactic,
		      struct error *err)
{
	const uint64_t kind = cuda_layer_of(layer)->weights.shape.kind;
	struct probed_kind *probed;

	SLIST_FOREACH(probed, &launcher->probed, link)
	if (probed->kind == kind && probed->tactic == tactic)
		return 0;
	probed = malloc(sizeof *probed);

	int r = probed ? probe(launcher, layer, tactic, err) : error_no_memory(err);
	if (r < 0) {
		free(probed);
		return r;
	}
	*probed = (struct probed_kind){ .kind = kind, .tactic = tactic };
	SLIST_INSERT_HEAD(&launcher->probed, probed, link);
	return 0;
}

/* Sizes double, so all the scratch memory that is kept for graphs is about as much as that in use. */
int cuda_launcher_reserve(struct cuda_launcher *launcher, const struct backend_layer *layer, uint32_t rows,
			  uint32_t top_k, uint32_t *ret_batch_rows, struct error *err)
{
	const uint32_t most = MIN(layer->max_rows, layer->max_slots / top_k);
	uint32_t doubled = 1;

	while (doubled < MIN(rows, most))
		doubled *= 2;
	*ret_batch_rows = MIN(doubled, most);

	int r = grow_scratch(launcher, layer, *ret_batch_rows, top_k, err);
	for (uint32_t range = 0; r == 0 && range < TACTIC_RANGES; range++)
		r = probe_once(launcher, layer, cuda_layer_of(layer)->tactics[range], err);
	return r;
}
