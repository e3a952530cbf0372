#include "kernels/scratch.h"

#include "kernels/arena.h"

static void release(const struct scratch *scratch, const struct memory *memory)
{
	if (memory->host)
		arena_unpoison(memory->host, memory->size);
	if (memory->size)
		scratch->device->ops->release(scratch->device, memory);
}

void scratch_free(struct scratch *scratch)
{
	release(scratch, &scratch->current);
	release(scratch, &scratch->larger);
}

static struct memory swap_larger(struct scratch *scratch, struct memory given)
{
	pthread_mutex_lock(&scratch->lock);
	const struct memory taken = scratch->larger;
	scratch->larger = given;
	pthread_mutex_unlock(&scratch->lock);
	return taken;
}

int scratch_reserve(struct scratch *scratch, uint64_t size, struct error *err)
{
	const struct device_ops *ops = scratch->device->ops;
	struct memory memory;

	if (size <= scratch->size)
		return 0;

	int r = (scratch->on_host ? ops->allocate_host : ops->allocate)(scratch->device, size, &memory, err);
	if (r < 0)
		return r;
	scratch->size = memory.size;
	memory = swap_larger(scratch, memory);
	release(scratch, &memory);
	return 0;
}

const struct memory *scratch_take(struct scratch *scratch)
{
	const struct memory larger = swap_larger(scratch, (struct memory){ 0 });

	if (larger.size) {
		release(scratch, &scratch->current);
		scratch->current = larger;
	}
	return &scratch->current;
}
