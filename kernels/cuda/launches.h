/* A batch while its kernels are being launched. */
#pragma once

#include "kernels/arena.h"
#include "kernels/cuda/layer.h"

struct cuda_batch {
	const struct gpu *gpu;
	const struct cuda_scratch *scratch;
	const struct scratch_layout *at;
	const struct weights *weights;
	struct batch *given;
	struct segment *segments[BATCH_MAX_SEGMENTS]; /* These are in the order of their rows. */
	struct batch_size size;
	struct plan plan;
	struct device_batch device;
	uint32_t chunks; /* of health */

	const struct device_adapter **adapters; /* [rows], on the device; NULL if no row has one */
	uint32_t ranks[TARGET_COUNT];		/* the largest among them */

	CUstream stream;
	bool after_kernel; /* the last thing that it was given */

	int result; /* after a failure, nothing more is launched */
	struct error *err;
};

static inline void *in_image(const struct cuda_batch *b, image_offset array)
{
	return image_at(&b->given->layer->image, array);
}

static inline void *on_device(const struct cuda_batch *b, uint64_t offset)
{
	return (void *)(b->scratch->device.address + offset);
}

/* A launch says how much of an array it will use. If the layout has less, the batch fails before that launch. */
static inline uint64_t checked_offset(struct cuda_batch *b, struct scratch_array array, uint64_t count,
				      size_t item_size)
{
	if (b->result == 0)
		b->result = arena_check(&(struct arena){ .size = array.bytes, .used = count * item_size },
					"an array in scratch memory", b->err);
	return array.offset;
}

static inline void *device_array(struct cuda_batch *b, struct scratch_array array, uint64_t count, size_t item_size)
{
	return on_device(b, checked_offset(b, array, count, item_size));
}

static inline void *pinned_array(struct cuda_batch *b, struct scratch_array array, uint64_t count, size_t item_size)
{
	return (void *)(b->scratch->pinned.address + checked_offset(b, array, count, item_size));
}

/* A precision that the layer does not keep is NULL. */
static inline struct row_buffer rows_at(struct cuda_batch *b, struct row_arrays at, uint64_t rows, uint32_t cols)
{
	const uint64_t values = rows * row_pitch(cols);

	return (struct row_buffer){ at.exact.bytes ? device_array(b, at.exact, values, sizeof(float)) : NULL,
				    at.narrow.bytes ? device_array(b, at.narrow, values, sizeof(uint16_t)) : NULL, cols,
				    row_pitch(cols) };
}

static inline struct row_buffer only_exact(struct row_buffer rows)
{
	rows.narrow = NULL;
	return rows;
}

static inline void launch_with(struct cuda_batch *b, enum kernel kernel, uint64_t blocks, uint32_t shared_bytes,
			       void *params)
{
	const bool chained = b->after_kernel && b->plan.tactic != TACTIC_MMA_SYNC;

	if (b->result == 0)
		b->result = gpu_launch(b->gpu, &(struct launch){ kernel, blocks, shared_bytes, b->stream, chained },
				       params, b->err);
	b->after_kernel = true;
}

static inline void launch(struct cuda_batch *b, enum kernel kernel, uint64_t blocks, void *params)
{
	launch_with(b, kernel, blocks, kernel_table[kernel].shared_bytes, params);
}
