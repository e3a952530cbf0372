#include "client/lib/call.h"

#include <stdlib.h>

#include "common/util.h"

#define KNOWN_FLAGS (MOE_CALL_REPORT | MOE_CALL_ALPHA | MOE_CALL_BLOCKING)

ASSERT_WIRE_ENUMS(MOE_OP_, MOE_);

static int check_owner(const struct moe_client *client, const struct client_handle *handle, const char *name,
		       struct error *err)
{
	if (handle->client != client)
		return error_set(err, -EINVAL, "the call's %s belongs to another connection", name);
	return 0;
}

static int add_tensors(struct prepared_call *call, const struct moe_client *client, const struct moe_call *from,
		       struct error *err)
{
	Moe__Submit *submit = &call->submit;
	const struct {
		const char *name;
		const struct moe_tensor *given;
		Moe__Tensor **field;
	} tensors[ARRAY_SIZE(call->tensors)] = {
		[TENSOR_X] = { "x", &from->x, &submit->x },
		[TENSOR_Y] = { "y", &from->y, &submit->y },
		[TENSOR_IDS] = { "ids", &from->ids, &submit->ids },
		[TENSOR_WEIGHTS] = { "weights", &from->weights, &submit->weights },
		[TENSOR_TOKEN_IDS] = { "token_ids", &from->token_ids, &submit->token_ids },
		[TENSOR_LOGITS] = { "logits", &from->logits, &submit->logits },
	};

	for (size_t i = 0; i < ARRAY_SIZE(tensors); i++) {
		const struct moe_tensor *given = tensors[i].given;

		call->buffers[i] = given->buffer;
		if (!given->buffer)
			continue;

		int r = check_owner(client, &given->buffer->resource.handle, tensors[i].name, err);
		if (r < 0)
			return r;

		Moe__Tensor *tensor = *tensors[i].field = &call->tensors[i];
		moe__tensor__init(tensor);
		tensor->buffer = given->buffer->resource.id;
		tensor->offset = given->offset;
		tensor->row_stride = given->row_stride;
		tensor->dtype = (Moe__Dtype)given->dtype;
		tensor->scale = given->scale;
	}
	return 0;
}

static int add_ranges(Moe__Submit *submit, const struct moe_client *client, const struct moe_adapter_range *ranges,
		      size_t n, struct error *err)
{
	submit->adapters = malloc(n * (sizeof(Moe__AdapterRange *) + sizeof(Moe__AdapterRange)));
	if (!submit->adapters)
		return error_no_memory(err);

	Moe__AdapterRange *out = (Moe__AdapterRange *)(submit->adapters + n);
	for (const struct moe_adapter_range *range = ranges; range < ranges + n; range++) {
		if (!range->adapter)
			continue;

		int r = check_owner(client, &range->adapter->handle, "adapter", err);
		if (r < 0)
			return r;
		moe__adapter_range__init(out);
		out->adapter = range->adapter->id;
		out->first_row = range->first_row;
		out->rows = range->rows;
		submit->adapters[submit->n_adapters++] = out++;
	}
	return 0;
}

static int add_adapters(Moe__Submit *submit, const struct moe_client *client, const struct moe_call *from,
			struct error *err)
{
	if (from->adapter && from->n_adapter_ranges)
		return error_set(err, -EINVAL, "a call has an adapter or adapter_ranges, not both");
	if (from->adapter)
		return add_ranges(submit, client, &(struct moe_adapter_range){ from->adapter, 0, from->rows }, 1, err);
	if (from->n_adapter_ranges == 0)
		return 0;
	if (!from->adapter_ranges)
		return error_set(err, -EINVAL, "the call counts %u adapter_ranges, and has none",
				 from->n_adapter_ranges);
	if (from->n_adapter_ranges > MAX_ADAPTER_RANGES) /* the daemon would hang up on a frame that is too large */
		return error_set(err, -E2BIG, "a call may have %d adapter_ranges, not %u", MAX_ADAPTER_RANGES,
				 from->n_adapter_ranges);
	return add_ranges(submit, client, from->adapter_ranges, from->n_adapter_ranges, err);
}

static void add_scalars(Moe__Submit *submit, const struct moe_call *from)
{
	submit->model = from->model->id;
	submit->layer = from->layer;
	submit->op = (Moe__Op)from->op;
	submit->rows = from->rows;
	submit->top_k = from->top_k;
	submit->ready_event = from->ready ? from->ready->resource.id : 0;
	submit->report = from->flags & MOE_CALL_REPORT;
	submit->priority = from->priority;
	submit->deadline_us = from->deadline_us;
	if (from->flags & MOE_CALL_ALPHA) {
		submit->alpha_case = MOE__SUBMIT__ALPHA_LOAD_BALANCE_ALPHA;
		submit->load_balance_alpha = from->load_balance_alpha;
	}
}

int prepared_call_init(struct prepared_call *call, const struct moe_client *client, const struct moe_call *given,
		       struct error *err)
{
	struct moe_call from;

	int r = copy_sized(&from, sizeof from, SIZE_UP_TO(struct moe_call, load_balance_alpha), given, "moe_call", err);
	if (r < 0)
		return r;
	if (from.flags & ~KNOWN_FLAGS)
		return error_set(err, -ENOTSUP, "libmoe " MOED_VERSION " does not know the flags %#x",
				 from.flags & ~KNOWN_FLAGS);
	if (!from.model)
		return error_set(err, -EINVAL, "the call names no model");

	call->is_blocking = from.flags & MOE_CALL_BLOCKING;
	call->model = from.model;
	moe__submit__init(&call->submit);
	add_scalars(&call->submit, &from);
	r = check_owner(client, &from.model->handle, "model", err);
	if (r == 0 && from.ready)
		r = check_owner(client, &from.ready->resource.handle, "event", err);
	if (r == 0)
		r = add_tensors(call, client, &from, err);
	if (r == 0)
		r = add_adapters(&call->submit, client, &from, err);
	if (r < 0)
		prepared_call_destroy(call);
	return r;
}

void prepared_call_destroy(struct prepared_call *call)
{
	free(call->submit.adapters);
}

int prepared_call_locate(const struct prepared_call *call, const struct layer_sizes *sizes,
			 const uint64_t addresses[N_TENSORS], struct segment *ret, struct error *err)
{
	const Moe__Submit *submit = &call->submit;
	struct call_tensor tensors[N_TENSORS] = { 0 };
	struct memory memories[N_TENSORS];

	for (int i = 0; i < N_TENSORS; i++) {
		const struct moe_buffer *buffer = call->buffers[i];
		const Moe__Tensor *tensor = &call->tensors[i];

		if (!buffer)
			continue;
		memories[i] = (struct memory){ addresses[i], MAX(buffer->size, buffer->mapped) };
		tensors[i] = (struct call_tensor){ true,	   (enum dtype)tensor->dtype, tensor->buffer,
						   tensor->offset, tensor->row_stride,	      tensor->scale,
						   &memories[i] };
	}
	return segment_of_call(sizes, (int)submit->op, submit->rows, submit->top_k, tensors, ret, err);
}
