/* Scratch memory is shared by the layers that run in one context, and is as large as the largest of them needs. A load
 * may need more while a batch is running in it, so larger memory waits beside it until the next batch starts. */
#pragma once

#include <pthread.h>

#include "kernels/device.h"

struct scratch {
	struct device *device;
	bool on_host;  /* Whether the memory comes from allocate_host(). */
	uint64_t size; /* Size that the next batch will get. Only the thread that reserves may use this field. */
	struct memory current, larger;
	pthread_mutex_t lock; /* Lock that guards `larger`. */
};

static inline struct scratch scratch_new(struct device *device, bool on_host)
{
	return (struct scratch){ device, on_host, .lock = PTHREAD_MUTEX_INITIALIZER };
}

/* Frees the memory. A zeroed struct is accepted too. */
void scratch_free(struct scratch *scratch);

/* Makes sure that the next batch gets at least `size` bytes. One thread at a time may call this. */
int scratch_reserve(struct scratch *scratch, uint64_t size, struct error *err);

/* Returns the memory for a batch that is starting. What earlier batches left there may be gone. */
const struct memory *scratch_take(struct scratch *scratch);
