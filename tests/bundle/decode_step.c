#include "tests/bundle/decode_step.h"

#include "common/hash.h"
#include "kernels/cuda/batch.h"
#include "kernels/cuda/device.h"

/* These are the launches of the daemon, with none of what a direct call adds. */
static int queue_own_layer(struct decode_step *step, size_t slot, struct error *err)
{
	struct segment segment = way_segment(step->b, &step->way, slot);
	struct gpu gpu = *device_gpu(step->b->backend->device);
	struct cuda_batch b;

	gpu.streams.main = step->b->stream;

	int r = cuda_batch_begin(&b, &gpu, &step->scratch, &(struct batch){ step->b->layer, &segment, 1 }, NULL, err);
	return r < 0 ? r : cuda_batch_enqueue(&b, ALL_STAGES, err);
}

static int queue_call(const struct decode_step *step, size_t slot, struct error *err)
{
	int r = moe_enqueue(step->mailbox, step->ids[slot], step->b->stream, MOE_ERROR(err));

	return r < 0 ? r : moe_join(step->mailbox, step->b->stream, MOE_ERROR(err));
}

static int queue_step(void *context, CUstream stream, struct error *err)
{
	struct decode_step *step = context;
	int r = 0;

	for (size_t layer = 0; r == 0 && layer < step->layers; layer++)
		if ((r = write_input(step->b, &step->way, layer % SLOTS)) == 0)
			r = step->mailbox ? queue_call(step, layer % SLOTS, err)
					  : queue_own_layer(step, layer % SLOTS, err);
	return r;
}

static int make_scratch(struct decode_step *step, struct error *err)
{
	const struct scratch_layout *layout = &cuda_layer_of(step->b->layer)->layout;

	int r = gpu_alloc(layout->device.bytes, &step->scratch.device, err);
	if (r == 0)
		r = gpu_alloc_pinned(layout->pinned.bytes, &step->scratch.pinned, err);
	return r < 0 ? r : cuda_scratch_clear(&step->scratch, step->b->stream, err);
}

static int prepare_calls(struct decode_step *step, bool is_direct, struct moe_error *err)
{
	const struct moe_direct_options options = { sizeof options, is_direct ? MOE_DIRECT_ALWAYS : MOE_DIRECT_NEVER };

	int r = moe_direct_configure(step->b->client, &options, err);
	if (r == 0)
		r = moe_mailbox_open(step->b->client, &step->mailbox, err);
	for (size_t slot = 0; r == 0 && slot < SLOTS; slot++) {
		const struct moe_call call = way_call(step->b, &step->way, slot);

		r = moe_prepare(step->mailbox, &call, &step->ids[slot], err);
		if (r == 0 && is_direct)
			r = moe_direct_check_call(step->mailbox, step->ids[slot], err);
	}
	return r;
}

/* The output is cleared, so that what an earlier kind of step has left cannot pass for this one's. */
int decode_step_capture(struct decode_step *step, enum step_kind kind)
{
	struct error *err = &step->b->err;

	step->way.tokens = 1;

	int r = kind == STEP_IN_ONE_PROCESS ? make_scratch(step, err)
					    : prepare_calls(step, kind == STEP_DIRECT, MOE_ERROR(err));
	if (r == 0)
		r = CUDA_CALL(err, MemsetD8Async, step->way.memory, 0, (SLOTS + 1) * tensor_bytes(step->b, 1),
			      step->b->stream);
	return r < 0 ? r : cuda_capture(step->b->stream, queue_step, step, &step->graph, err);
}

void decode_step_close(struct decode_step *step)
{
	if (step->graph)
		cu.GraphExecDestroy(step->graph);
	moe_mailbox_close(step->mailbox);
	gpu_free(&step->scratch.device);
	gpu_free(&step->scratch.pinned);
}

int decode_step_run(struct decode_step *step)
{
	struct error *err = &step->b->err;

	if (step->mailbox)
		moe_mailbox_wake(step->mailbox);

	int r = stream_drain(step->b->stream, CUDA_CALL(err, GraphLaunch, step->graph, step->b->stream), err);
	return r == 0 && step->mailbox ? moe_mailbox_check(step->mailbox, MOE_ERROR(err)) : r;
}

int decode_step_bits(struct decode_step *step, uint64_t *ret)
{
	struct bench *b = step->b;
	const size_t bytes = tensor_bytes(b, 1);

	int r = CUDA_CALL(&b->err, MemcpyDtoHAsync, b->got, step->way.memory + SLOTS * bytes, bytes, b->stream);
	r = stream_drain(b->stream, r, &b->err);
	*ret = r == 0 ? hash_add(0, b->got, bytes) : 0;
	return r;
}
