/* Direct mode on a GPU: a mailbox's call becomes launches of the daemon's kernels on the caller's stream. Every call is
 * prepared in the daemon too, and is posted there if it cannot run here. See docs/internals/direct.md. */
#pragma once

#include "client/lib/mailbox.h"

/* This is cheap. The kernels are loaded for the first call that can use them. */
int gpu_direct_open(struct moe_client *client, struct client_gpu *gpu, struct gpu_direct **ret, struct error *err);

/* Waits for the GPU if any call has been direct, and gives all weights back. */
void gpu_direct_close(struct gpu_direct *direct);

/* Makes the call direct if it can be, and otherwise remembers why not. It keeps `call`, and takes the adapter ranges
 * out of `given`. */
int gpu_direct_add(struct gpu_direct *direct, const struct stream_call *call, struct prepared_call *given,
		   struct error *err);

/* Returns 0 if the call is direct. */
int gpu_direct_check_call(const struct gpu_direct *direct, uint32_t id, struct error *err);

/* Returns 1 if it has queued the call with these rows and views, and 0 if the daemon has to run it. */
int gpu_direct_run(struct gpu_direct *direct, uint32_t id, const struct segment *whole, void *stream,
		   struct error *err);

/* Logs the batches that have run since the last time, and returns the first of their failures. */
int gpu_direct_check(struct gpu_direct *direct, struct error *err);
