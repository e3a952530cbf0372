#include "kernels/stage.h"

#include <stdlib.h>
#include <sys/mman.h>

int pin_new(struct backend *backend, uint64_t size, struct memory *ret, struct error *err)
{
	void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (data == MAP_FAILED)
		return error_errno(err, "cannot map memory");

	int r = backend->ops->share_host(backend, data, size, ret, err);
	if (r < 0)
		munmap(data, size);
	return r;
}

void pin_free(struct backend *backend, const struct memory *memory)
{
	if (memory->size)
		backend->ops->release(backend, memory);
	if (memory->host)
		munmap(memory->host, memory->size);
}

int stage_take(struct stages *stages, uint64_t size, struct stage **ret, struct error *err)
{
	if (!stages->largest || stages->largest->memory.size < size) {
		struct stage *stage = calloc(1, sizeof *stage);
		struct backend *backend = stages->backend;

		int r = stage ? (stages->on_device ? backend->ops->allocate : pin_new)(backend, size, &stage->memory,
										       err)
			      : error_no_memory(err);
		if (r != 0) {
			free(stage);
			error_prefix(err, "cannot set %.1f MB aside for rows on their way", (double)size / 1e6);
			return r;
		}
		stages->largest = stage;
	}
	stages->largest->layers++;
	*ret = stages->largest;
	return 0;
}

void stage_put(struct stages *stages, struct stage *stage)
{
	if (!stage || --stage->layers)
		return;
	if (stages->largest == stage)
		stages->largest = NULL;
	pin_free(stages->backend, &stage->memory);
	free(stage);
}
