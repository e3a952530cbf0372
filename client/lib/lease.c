/* Borrows weights from the daemon a layer at a time, and gives them back. */
#include <stdlib.h>

#include "client/lib/direct.h"

void lease_give_back(struct direct *direct, struct lease *lease)
{
	Moe__GiveBack give_back = MOE__GIVE_BACK__INIT;

	if (!lease->layers)
		return;
	for (uint32_t i = 0; i < lease->n_layers; i++) {
		if (lease->layers[i].image.size)
			lease->mapper->unmap(lease->mapper, &lease->layers[i].image);
		free(lease->layers[i].weights);
	}
	free(lease->layers);
	*lease = (struct lease){ 0 };
	give_back.lease = lease_number(direct, lease);
	rpc_notify(direct->client, COMMAND(GIVE_BACK, give_back, &give_back));
}

static struct lease *find_or_begin(struct direct *direct, const struct call_weights *weights, uint64_t adapter)
{
	struct lease *const end = direct->leases + direct->n_leases, *unused = end;
	const struct layer_name *name = &weights->name;

	for (struct lease *lease = direct->leases; lease < end; lease++) {
		if (!lease->layers)
			unused = lease;
		else if (lease->mapper == weights->mapper && lease->model == name->model && lease->adapter == adapter &&
			 !lease->is_retired)
			return lease;
	}
	if (unused == direct->leases + MAX_LEASES)
		return NULL;

	struct borrowed *layers = calloc(name->n_layers, sizeof *layers);
	if (!layers)
		return NULL;
	direct->n_leases += unused == end;
	*unused = (struct lease){ name->model, adapter, .n_layers = name->n_layers, layers, weights->mapper };
	return unused;
}

/* Only some refusals are for good. The daemon passes no descriptor while earlier replies are unread, for example. A
 * call on the CPU then just goes through the daemon once, but one on a GPU would do so for ever, and so waits. */
static int borrow(struct direct *direct, struct lease *lease, uint32_t number, struct borrowed *borrowed,
		  struct error *err)
{
	struct image_mapper *mapper = lease->mapper;
	Moe__Borrow wanted = MOE__BORROW__INIT;
	struct rpc rpc;

	wanted.lease = lease_number(direct, lease);
	wanted.model = lease->model;
	wanted.adapter = lease->adapter;
	wanted.layer = number;
	wanted.on_gpu = mapper->on_gpu;

	int r = rpc_call_for_fd(direct->client, COMMAND(BORROW, borrow, &wanted), MOE__REPLY__BODY_IMAGE,
				mapper->on_gpu ? direct->client->timeout_ms : MOE_NO_WAIT, &rpc, err);
	if (r == -ENOTSUP)
		borrowed->state = BORROWED_NEVER;
	if (r < 0)
		return r;

	const Moe__Image *image = rpc.reply->image;
	lease->experts_only = image->experts_only;
	r = image->is_empty ? 0 : mapper->map(mapper, rpc.fd, image, lease->adapter, borrowed, err);
	borrowed->state = r == 0 ? BORROWED_HELD : BORROWED_NEVER;
	rpc_clear(direct->client, &rpc);
	return r;
}

/* Gives the lease on the model's own weights or on an adapter's, with the call's layer mapped. A revoked lease's handle
 * may have passed to a new copy of the weights. Only its mailbox knows when a GPU has done with the old one. */
static int lease_get(struct direct *direct, const struct call_weights *weights, uint64_t adapter, struct lease **ret,
		     struct error *err)
{
	struct lease *lease = find_or_begin(direct, weights, adapter);

	if (lease && !weights->mapper->on_gpu && lease_is_revoked(direct, lease)) {
		lease_give_back(direct, lease);
		lease = find_or_begin(direct, weights, adapter);
	}
	if (!lease)
		return error_set(err, -ENOSPC, "there is no room to map a further model or adapter");

	struct borrowed *borrowed = &lease->layers[weights->name.index];
	*ret = lease;
	if (borrowed->state == BORROWED_NEVER)
		return error_set(err, -ENOTSUP, "layer %u could not be mapped for an earlier call",
				 weights->name.number);
	return borrowed->state == BORROWED_HELD ? 0 : borrow(direct, lease, weights->name.number, borrowed, err);
}

/* ---- The weights of a call ---- */

static int borrow_range(struct direct *direct, struct call_weights *weights, size_t index, struct error *err)
{
	Moe__AdapterRange *const *ranges = weights->submit->adapters;
	const struct op_info *op = &op_table[weights->submit->op];
	struct range_weights *own = &weights->ranges[index];

	/* A second lookup could find the lease revoked, and unmap what the first one gave. */
	for (size_t same = 0; same < index; same++) {
		if (ranges[same]->adapter == ranges[index]->adapter) {
			*own = weights->ranges[same];
			return 0;
		}
	}

	int r = lease_get(direct, weights, ranges[index]->adapter, &own->lease, err);
	if (r != 0)
		return r;
	if (own->lease->experts_only && op->routes)
		return error_set(err, -ENOTSUP, "the adapter serves only the experts operation");
	own->adapter = op->runs_experts ? own->lease->layers[weights->name.index].weights : NULL;
	return 0;
}

int call_weights_borrow(struct direct *direct, struct call_weights *weights, struct error *err)
{
	int r = lease_get(direct, weights, 0, &weights->lease, err);

	if (r == 0)
		weights->layer = weights->lease->layers[weights->name.index].weights;
	for (size_t i = 0; r == 0 && i < weights->submit->n_adapters; i++)
		r = borrow_range(direct, weights, i, err);
	return r;
}

void call_weights_list_adapters(const struct call_weights *weights, uint32_t first_row, uint32_t rows,
				const struct backend_adapter **out)
{
	const Moe__Submit *submit = weights->submit;

	memset(out, 0, rows * sizeof(struct backend_adapter *));
	for (size_t i = 0; i < submit->n_adapters; i++) {
		const Moe__AdapterRange *range = submit->adapters[i];
		const uint64_t end = MIN(range->first_row + range->rows, (uint64_t)first_row + rows);

		for (uint64_t row = MAX(range->first_row, first_row); row < end; row++)
			out[row - first_row] = weights->ranges[i].adapter;
	}
}
