/* A stream link is how CUDA streams post calls in a mailbox and wait for them. All that it queues can be captured in a
 * graph, and refers to nothing of libmoe's but the page. */
#pragma once

#include "client/lib/gpu.h"
#include "proto/mailbox.h"

struct stream_link {
	struct client_gpu *gpu;
	struct mailbox_page *page;
	uint64_t device_page;	 /* The page's address on the GPU. */
	bool uses_host_function; /* This is the slower way, for a driver whose stream memory operations will not do. */
};

/* Rows of memory that the GPU can write. */
struct device_rows {
	uint64_t address, stride, row_bytes, count;
};

struct stream_post {
	uint32_t call, rows;
	struct device_rows y;
};

/* Queues the filling of y with NaN, and then the posting of the call. */
int stream_link_post(const struct stream_link *link, const struct stream_post *post, void *stream, struct error *err);

/* Queues a copy between any two addresses of the GPU. */
int stream_link_copy(const struct stream_link *link, uint64_t to, uint64_t from, size_t bytes, void *stream,
		     struct error *err);

/* Queues the wait for the call that was posted last. */
int stream_link_wait(const struct stream_link *link, void *stream, struct error *err);

/* Sets uses_host_function to the first way that works with this driver, by playing the daemon's part against a graph.
 * The daemon must not be polling the page yet. Work that does not end in time may touch the page later. */
int stream_link_probe(struct stream_link *link, uint32_t timeout_ms, struct error *err);
