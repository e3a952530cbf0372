/* Records what happens to requests and batches in the meters of the daemon, the client, the model and the layer. */
#pragma once

#include "daemon/engine/executor.h"

/* A request that is refused has only an outcome. Any other starts and later ends, which counts its outcome too. `code`
 * is 0 or a negative errno. */
void count_request_outcome(const struct request *request, int code, uint64_t now);
void count_request_start(const struct request *request);
void count_request_end(const struct request *request, int code, uint64_t now);

/* These count a batch, from when it has the device. count_batch_routing() does not look at the requests, so it can be
 * called after they have been answered. */
void count_batch_start(struct stats *stats, struct dispatch *dispatch, uint64_t now);
void count_batch_end(struct stats *stats, const struct dispatch *dispatch, uint64_t now);
void count_batch_routing(const struct dispatch *dispatch, uint64_t now);

struct direct_call {
	uint64_t slots, compute_ns;
};

/* These count what a client says that it has run itself. A call is one batch or more. */
void count_direct_batch(struct requester *requester, struct layer *layer, const struct segment *segment,
			uint64_t compute_ns, uint64_t now);
void count_direct_call(struct requester *requester, const struct model *model, const struct layer *layer,
		       struct direct_call call, uint64_t now);
