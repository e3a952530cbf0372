#include "kernels/stage.h"

#include <stdlib.h>

#include "kernels/pages.h"

int pin_new(struct backend *backend, uint64_t size, struct memory *ret, struct error *err)
{
	struct pages pages;

	int r = pages_map(&pages, size, "pinned memory", err);
	if (r < 0)
		return r;
	r = backend->ops->share_host(backend, pages.data, pages.size, ret, err);
	if (r < 0)
		pages_unmap(&pages);
	return r;
}

void pin_free(struct backend *backend, const struct memory *memory)
{
	if (memory->size)
		backend->ops->release(backend, memory);
	pages_unmap(&(struct pages){ memory->host, memory->size });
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
