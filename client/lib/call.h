/* A caller's struct moe_call, turned into the message that submits it. */
#pragma once

#include "client/lib/client.h"
#include "kernels/segment.h"

/* It points into itself, so it cannot move. */
struct prepared_call {
	Moe__Submit submit;
	Moe__Tensor tensors[N_TENSORS];

	/* Only a direct call and moe_prepare() follow these pointers, since the handles of any other may be gone. */
	bool is_blocking;
	const struct moe_model *model;
	struct moe_buffer *buffers[N_TENSORS];
};

/* Shapes and bounds are left to the daemon, which has to check them anyway. Destroy the call after a success. */
int prepared_call_init(struct prepared_call *call, const struct moe_client *client, const struct moe_call *given,
		       struct error *err);
void prepared_call_destroy(struct prepared_call *call);

/* Checks the call's tensors as the daemon does, and finds them in buffers that start at `addresses`. */
int prepared_call_locate(const struct prepared_call *call, const struct layer_sizes *sizes,
			 const uint64_t addresses[N_TENSORS], struct segment *ret, struct error *err);
