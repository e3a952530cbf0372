#include "tests/bench/paths.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/util.h"
#include "tests/kernels/random_layer.h"

int paths_open(struct paths *paths, struct subject_options options, struct error *err)
{
	struct subject *subject = &paths->subject;

	*paths = (struct paths){ 0 };
	options.direct = true;

	int r = subject_open(subject, options, err);
	if (r < 0)
		return r;

	const size_t values = (size_t)options.max_rows * subject->layer->expert_hidden;
	const size_t slots = (size_t)options.max_rows * subject->layer->top_k;

	r = moe_buffer_create(subject->client, MOE_BUFFER_HOST, 2 * (values + slots) * sizeof(float), &paths->buffer,
			      MOE_ERROR(err));
	if (r < 0)
		return r;
	paths->x = moe_buffer_data(paths->buffer);
	paths->y = paths->x + values;
	paths->weights = paths->y + values;
	paths->ids = (int32_t *)(paths->weights + slots);
	random_fill(paths->x, values, 1, &subject->random);
	random_fill(paths->weights, slots, 1, &subject->random);
	return moe_direct_check(subject->client, MOE_ERROR(err));
}

void paths_draw(struct paths *paths, uint32_t rows)
{
	const uint32_t experts = paths->subject.layer->experts, top_k = paths->subject.layer->top_k;
	uint32_t latest_row[LAYER_MAX_EXPERTS] = { 0 }; /* Rows count from 1 here. */
	int32_t *ids = paths->ids;

	paths->layer = (paths->layer + 1) % moe_model_describe(paths->subject.model)->n_layers;
	paths->rows = rows;
	paths->live_experts = 0;
	for (uint32_t row = 1; row <= rows; row++) {
		for (uint32_t chosen = 0; chosen < top_k;) {
			const uint32_t id = (uint32_t)random() % experts;

			if (latest_row[id] == row)
				continue;
			paths->live_experts += latest_row[id] == 0;
			latest_row[id] = row;
			*ids++ = (int32_t)id;
			chosen++;
		}
	}
}

static struct moe_tensor tensor_at(const struct paths *paths, const void *data, enum moe_dtype dtype)
{
	return (struct moe_tensor){ paths->buffer, (const char *)data - (const char *)paths->x, .dtype = dtype };
}

int paths_run(struct paths *paths, enum path path, unsigned pause_us, struct call_time *ret, struct error *err)
{
	const struct moe_call call = {
		.size = sizeof call,
		.op = MOE_OP_EXPERTS,
		.model = paths->subject.model,
		.layer = paths->layer,
		.rows = paths->rows,
		.top_k = paths->subject.layer->top_k,
		.flags = MOE_CALL_BLOCKING,
		.x = tensor_at(paths, paths->x, MOE_F32),
		.y = tensor_at(paths, paths->y, MOE_F32),
		.ids = tensor_at(paths, paths->ids, MOE_I32),
		.weights = tensor_at(paths, paths->weights, MOE_F32),
	};
	const struct moe_direct_options options = { sizeof options,
						    path == PATH_DIRECT ? MOE_DIRECT_ALWAYS : MOE_DIRECT_NEVER };
	struct moe_client *client = paths->subject.client;
	struct moe_request *request = NULL;

	int r = moe_direct_configure(client, &options, MOE_ERROR(err));
	if (pause_us)
		usleep(pause_us);

	const uint64_t start = now_ns();
	if (r == 0)
		r = moe_request_create(client, &call, &request, MOE_ERROR(err));
	if (r == 0)
		r = moe_submit(request, MOE_ERROR(err));
	if (r == 0)
		r = moe_wait(request, MOE_FOREVER, MOE_ERROR(err));
	ret->seconds = (double)(now_ns() - start) / NS_PER_S;
	if (r == 0)
		ret->added_seconds = ret->seconds - (double)moe_request_result(request)->compute_ns / NS_PER_S;
	moe_request_free(request);
	return r;
}
