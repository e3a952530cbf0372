/* Turns a client's call into segments. The daemon does so, and so does a client that runs a layer itself. */
#pragma once

#include "kernels/batch.h"
#include "kernels/device.h"

/* A tensor as a client gave it. None of this has been checked. */
struct call_tensor {
	bool given;
	enum dtype dtype;
	uint64_t buffer;	     /* the id of one of the client's buffers */
	uint64_t offset;	     /* Start of the first row in the buffer, in bytes. */
	uint64_t row_stride;	     /* Elements from one row to the next; 0 means that the rows are dense. */
	float scale;		     /* Factor of an F8_E4M3 tensor's values; 0 for any other dtype. */
	const struct memory *memory; /* The buffer's memory; NULL if the client has no such buffer. */
};

/* Makes one segment of all of a call's rows, of which there may be none. A `top_k` of 0 selects the layer's. Whatever
 * passes is safe to hand to a back end. */
int segment_of_call(const struct layer_sizes *sizes, int op, uint64_t rows, uint64_t top_k,
		    const struct call_tensor tensors[N_TENSORS], struct segment *ret, struct error *err);

/* Refuses a segment in which an input lies anywhere between the first and the last byte of y. A stream fills y with NaN
 * before the call runs. */
int segment_check_y_apart(struct segment whole, const struct layer_sizes *sizes, struct error *err);

const char *segment_tensor_name(int tensor);

struct segment segment_slice(struct segment whole, uint32_t first_row, uint32_t rows);

/* Returns the first of a segment's used_ids that is outside the layer, or NULL. */
const int32_t *segment_find_bad_id(const struct segment *segment, uint32_t n_experts);

/* Fills *err for such an id, in that slot of that row of a whole call. */
int segment_refuse_id(const struct segment *whole, const struct layer_sizes *sizes, size_t row, size_t slot, int32_t id,
		      struct error *err);
