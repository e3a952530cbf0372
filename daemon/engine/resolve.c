/* Checks a client's call, and turns its names into addresses. Whatever passes is safe to hand to a back end. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "daemon/engine/executor.h"

static int resolve_tensors(struct request *request, const struct layer_call *call, struct error *err)
{
	const struct layer_sizes *sizes = &request->layer->weights->sizes;
	struct client_resource *buffers[N_TENSORS];
	struct call_tensor tensors[N_TENSORS];

	for (int i = 0; i < N_TENSORS; i++) {
		tensors[i] = call->tensors[i];
		buffers[i] = tensors[i].given ? resource_find(request->requester->resources, tensors[i].buffer) : NULL;
		tensors[i].memory = buffers[i] && !buffers[i]->event ? &buffers[i]->memory : NULL;
	}

	int r = segment_of_call(sizes, call->op, call->rows, call->top_k, tensors, &request->whole, err);
	for (int i = 0; r == 0 && i < N_TENSORS; i++)
		if (op_use(request->whole.op, i, sizes) != USE_IGNORED)
			request->buffers[i] = resource_get(buffers[i]);
	return r;
}

static int resolve_range(struct request *request, struct model *model, const struct call_adapter *range,
			 uint64_t first_free_row, struct error *err)
{
	struct adapter *adapter;

	int r = model_find_adapter_handle(model, range->handle, &request->requester->adapter_owner, &adapter, err);
	if (r < 0)
		return r;
	if (range->first_row > request->whole.rows || range->rows > request->whole.rows - range->first_row)
		return error_set(err, -ERANGE, "%" PRIu64 " rows from row %" PRIu64 " leave a request of %u",
				 range->rows, range->first_row, request->whole.rows);
	if (range->first_row < first_free_row)
		return error_set(err, -EINVAL, "it starts at row %" PRIu64 ", before the one before it ends",
				 range->first_row);
	if (*adapter->unapplied && op_table[request->whole.op].routes)
		return error_set(
			err, -ENOTSUP,
			"adapter %s also updates %s, which the daemon does not apply; run that in the client, and "
			"use the experts operation",
			adapter->entry.source.name, adapter->unapplied);

	const struct backend_adapter *part = adapter->parts[request->layer - model->layers];
	if (part && range->rows && op_table[request->whole.op].runs_experts) {
		adapter->entry.references++;
		request->ranges[request->n_ranges++] =
			(struct adapter_range){ adapter, part, (uint32_t)range->first_row, (uint32_t)range->rows };
	}
	return 0;
}

static int resolve_adapters(struct request *request, struct model *model, const struct layer_call *call,
			    struct error *err)
{
	uint64_t first_free_row = 0;

	if (call->n_adapters > CALL_MAX_ADAPTER_RANGES)
		return error_set(err, -E2BIG, "a request may have %d adapter ranges, not %zu", CALL_MAX_ADAPTER_RANGES,
				 call->n_adapters);
	if (call->n_adapters && !(request->ranges = calloc(call->n_adapters, sizeof *request->ranges)))
		return error_no_memory(err);

	for (size_t i = 0; i < call->n_adapters; i++) {
		int r = resolve_range(request, model, &call->adapters[i], first_free_row, err);
		if (r < 0) {
			error_prefix(err, "adapter range %zu", i);
			return r;
		}
		first_free_row = call->adapters[i].first_row + call->adapters[i].rows;
	}
	return 0;
}

static int resolve_options(struct request *request, const struct layer_call *call, struct error *err)
{
	const double alpha = request->result.load_balance_alpha = call->load_balance_alpha;

	if (!isfinite(alpha) || alpha < 0)
		return error_set(err, -EINVAL, "load_balance_alpha is %g, and must be finite and at least 0", alpha);
	if (call->priority < PRIORITY_LOW || call->priority > PRIORITY_HIGH)
		return error_set(err, -ENOTSUP, "unknown priority %d; they are -1, 0 and 1", call->priority);
	request->priority = call->priority;

	request->deadline_ns = NEVER;
	if (call->deadline_us && call->deadline_us < (NEVER - request->arrived_ns) / NS_PER_US)
		request->deadline_ns = request->arrived_ns + call->deadline_us * NS_PER_US;
	if (!call->ready_event)
		return 0;

	request->event = resource_get(resource_find(request->requester->resources, call->ready_event));
	if (!request->event || !request->event->event)
		return error_because(err, -ENOENT, REASON_NO_RESOURCE, "this connection has no event %" PRIu64,
				     call->ready_event);
	return 0;
}

int request_resolve(struct request *request, const struct layer_call *call, struct error *err)
{
	int r = catalog_find_handle(request->requester->executor->catalog, call->model, &request->model, err);
	if (r != 0)
		return r;
	request->model->entry.references++;
	r = model_find_layer(request->model, call->layer, &request->layer, err);
	if (r == 0)
		r = resolve_tensors(request, call, err);
	if (r == 0)
		r = resolve_adapters(request, request->model, call, err);
	return r < 0 ? r : resolve_options(request, call, err);
}
