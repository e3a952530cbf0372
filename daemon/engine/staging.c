#include "daemon/engine/staging.h"

#include <stdlib.h>

#include "kernels/arena.h"
#include "kernels/scratch.h"

struct copy_list {
	size_t count;
	struct row_copy items[BATCH_MAX_SEGMENTS * N_TENSORS];
};

struct staging {
	struct device *home, *device;
	struct scratch pinned;

	/* The running batch needs these copies in each direction: from and to the home GPU's memory, and the host's. */
	struct copy_list by_home[2], by_cpu[2];
};

int staging_create(struct device *home, struct device *device, struct staging **ret, struct error *err)
{
	struct staging *staging = *ret = calloc(1, sizeof *staging);

	if (!staging)
		return error_no_memory(err);
	staging->home = home;
	staging->device = device;
	staging->pinned = scratch_new(device->is_gpu ? device : home, true);
	return 0;
}

void staging_destroy(struct staging *staging)
{
	if (staging)
		scratch_free(&staging->pinned);
	free(staging);
}

/* Reserves for the worst case, in which every tensor has its widest dtype and the most padding after it. */
int staging_reserve(struct staging *staging, const struct backend_layer *layer, struct error *err)
{
	const struct layer_sizes *sizes = &layer->sizes;
	const uint64_t floats = 2 * (uint64_t)MAX(sizes->hidden, sizes->expert_hidden) + sizes->experts;
	const uint64_t size = layer->max_rows * (floats * sizeof(float) + sizeof(int64_t)) +
			      layer->max_slots * (sizeof(int64_t) + sizeof(float)) +
			      (uint64_t)BATCH_MAX_SEGMENTS * N_TENSORS * (CACHE_LINE + ARENA_RED_ZONE_BYTES);

	int r = scratch_reserve(&staging->pinned, size, err);
	if (r < 0)
		error_prefix(err, "no room for the rows on their way to %s", staging->device->name);
	return r;
}

static void stage_tensor(struct staging *staging, struct segment *segment, int tensor, const struct memory *buffer,
			 const struct layer_sizes *sizes, struct arena *arena)
{
	struct view *view = segment_view(segment, tensor);

	if (buffer->host)
		view->address += (uintptr_t)buffer->host - buffer->address;
	if (buffer->host && !staging->device->is_gpu)
		return; /* The CPU works on a host buffer where it is. */

	const uint64_t row_bytes = op_columns(segment->op, tensor, segment->top_k, sizes) * dtype_size(view->dtype);
	char *rows = arena_take(arena, segment->rows, row_bytes);
	struct copy_list *lists = buffer->host ? staging->by_cpu : staging->by_home;
	struct copy_list *list =
		&lists[op_use(segment->op, tensor, sizes) & USE_WRITTEN ? COPY_FROM_HOST : COPY_TO_HOST];

	list->items[list->count++] = (struct row_copy){ view->address, view->stride, rows, row_bytes, segment->rows };
	view->address = (uintptr_t)rows;
	view->stride = row_bytes;
	if (staging->device->is_gpu)
		view->address += staging->pinned.current.address - (uintptr_t)arena->base;
}

static int copy_rows(struct staging *staging, enum copy_direction direction, struct error *err)
{
	const struct copy_list *by_cpu = &staging->by_cpu[direction], *by_home = &staging->by_home[direction];

	int r = cpu_device.ops->copy_rows(&cpu_device, direction, by_cpu->items, by_cpu->count, err);
	if (r == 0 && by_home->count)
		r = staging->home->ops->copy_rows(staging->home, direction, by_home->items, by_home->count, err);
	return r;
}

int staging_copy_in(struct staging *staging, const struct batch *batch, const segment_buffers *buffers,
		    struct error *err)
{
	const struct memory *pinned = scratch_take(&staging->pinned);
	struct arena arena = { pinned->host, pinned->size };

	for (enum copy_direction direction = COPY_TO_HOST; direction <= COPY_FROM_HOST; direction++)
		staging->by_cpu[direction].count = staging->by_home[direction].count = 0;
	for (size_t i = 0; i < batch->n_segments; i++)
		for (int tensor = 0; tensor < N_TENSORS; tensor++)
			if (segment_view(&batch->segments[i], tensor)->dtype)
				stage_tensor(staging, &batch->segments[i], tensor, buffers[i][tensor],
					     &batch->layer->sizes, &arena);

	int r = arena_check(&arena, "the rows on their way to another device", err);
	return r < 0 ? r : copy_rows(staging, COPY_TO_HOST, err);
}

int staging_copy_out(struct staging *staging, struct error *err)
{
	return copy_rows(staging, COPY_FROM_HOST, err);
}
