/* Memory in which rows wait on their way between devices or ranks. */
#pragma once

#include "kernels/backend.h"

/* Host memory that the back end can address, between guard pages. pin_free() accepts a zeroed one. */
int pin_new(struct backend *backend, uint64_t size, struct memory *ret, struct error *err);
void pin_free(struct backend *backend, const struct memory *memory);

/* Shared by the layers that it is large enough for, and freed with the last of them. So a load changes nothing that a
 * running batch uses. */
struct stage {
	struct memory memory;
	unsigned layers;
};

struct stages {
	struct backend *backend;
	bool on_device;	       /* otherwise they are pinned */
	struct stage *largest; /* starts as NULL */
};

int stage_take(struct stages *stages, uint64_t size, struct stage **ret, struct error *err);

/* Accepts NULL. */
void stage_put(struct stages *stages, struct stage *stage);

/* For a library that takes either kind of memory. */
static inline void *stage_pointer(const struct stage *stage, uint64_t offset)
{
	return stage->memory.host ? (char *)stage->memory.host + offset
				  : (void *)(uintptr_t)(stage->memory.address + offset);
}
