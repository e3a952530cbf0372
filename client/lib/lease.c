/* Borrows weights from the daemon a layer at a time, and gives them back. */
#include <stdlib.h>

#include "client/lib/direct.h"

void lease_give_back(struct direct *direct, struct lease *lease)
{
	Moe__GiveBack give_back = MOE__GIVE_BACK__INIT;

	if (!lease->layers)
		return;
	for (uint32_t i = 0; i < lease->n_layers; i++) {
		direct->kernels->unmap(&lease->layers[i].image);
		free(lease->layers[i].weights);
	}
	free(lease->layers);
	*lease = (struct lease){ 0 };
	give_back.lease = lease_number(direct, lease);
	rpc_notify(direct->client, COMMAND(GIVE_BACK, give_back, &give_back));
}

static struct lease *find_or_begin(struct direct *direct, const struct moe_model *model, uint64_t adapter)
{
	struct lease *const end = direct->leases + direct->n_leases, *unused = end;

	for (struct lease *lease = direct->leases; lease < end; lease++) {
		if (!lease->layers)
			unused = lease;
		else if (lease->model == model->id && lease->adapter == adapter)
			return lease;
	}
	if (unused == direct->leases + MAX_LEASES)
		return NULL;

	struct borrowed *layers = calloc(model->info.n_layers, sizeof *layers);
	if (!layers)
		return NULL;
	direct->n_leases += unused == end;
	*unused = (struct lease){ model->id, adapter, .n_layers = model->info.n_layers, layers };
	return unused;
}

static int attach(const struct direct_kernels *kernels, int fd, bool is_adapter, struct borrowed *borrowed)
{
	int r = kernels->map(fd, &borrowed->image, NULL);
	if (r < 0)
		return r;
	if (is_adapter)
		borrowed->weights = kernels->attach_adapter(&borrowed->image);
	else
		borrowed->weights = kernels->attach_layer(&borrowed->image);
	return borrowed->weights ? 0 : -ENOMEM;
}

/* Only some refusals are for good. The daemon passes no descriptor while earlier replies are unread, for example. */
static void borrow(struct direct *direct, struct lease *lease, uint32_t number, struct borrowed *borrowed)
{
	Moe__Borrow wanted = MOE__BORROW__INIT;
	struct rpc rpc;

	wanted.lease = lease_number(direct, lease);
	wanted.model = lease->model;
	wanted.adapter = lease->adapter;
	wanted.layer = number;

	int r = rpc_call_for_fd(direct->client, COMMAND(BORROW, borrow, &wanted), MOE__REPLY__BODY_IMAGE, MOE_NO_WAIT,
				&rpc, NULL);
	if (r == -ENOTSUP)
		borrowed->state = BORROWED_NEVER;
	if (r < 0)
		return;
	lease->experts_only = rpc.reply->image->experts_only;
	r = rpc.reply->image->is_empty ? 0 : attach(direct->kernels, rpc.fd, lease->adapter, borrowed);
	borrowed->state = r == 0 ? BORROWED_HELD : BORROWED_NEVER;
	rpc_clear(direct->client, &rpc);
}

struct lease *lease_get(struct direct *direct, const struct moe_model *model, uint64_t adapter, uint32_t index)
{
	struct lease *lease = find_or_begin(direct, model, adapter);

	if (lease && lease_is_revoked(direct, lease)) { /* The handle may have passed to a new copy of the weights. */
		lease_give_back(direct, lease);
		lease = find_or_begin(direct, model, adapter);
	}
	if (!lease)
		return NULL;
	if (lease->layers[index].state == BORROWED_NOT_YET)
		borrow(direct, lease, model->layers[index].number, &lease->layers[index]);
	return lease->layers[index].state == BORROWED_HELD ? lease : NULL;
}
