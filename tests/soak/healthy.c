/* The clients that use libmoe and check every bit, and the operator. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "common/util.h"
#include "tests/soak/soak.h"

#define IN_FLIGHT 3

struct moe_client *connect_patiently(const char *socket)
{
	const struct moe_connect_options options = { sizeof options, PATIENCE_MS };
	struct moe_client *client;
	struct moe_error err;

	must(moe_connect(socket, &options, &client, &err));
	return client;
}

unsigned version_of(const uint64_t fingerprints[N_VERSIONS], uint64_t fingerprint)
{
	for (unsigned i = 0; i < N_VERSIONS; i++)
		if (fingerprints[i] == fingerprint)
			return i;
	fail("the daemon serves weights that it was never given");
}

struct flight {
	struct moe_call call;
	struct moe_request *request;
	uint32_t first_row;
};

static void launch(struct flight *flight, struct moe_client *client, struct moe_adapter *adapter)
{
	struct moe_call *call = &flight->call;
	struct moe_error err;

	call->layer = below(N_LAYERS);
	call->rows = 1 + below(below(8) ? 2 : N_ROWS);
	call->adapter = below(2) ? adapter : NULL;
	call->priority = (int32_t)below(3) - 1;
	call->flags = below(2) ? MOE_CALL_BLOCKING : 0; /* Some of these run directly. */
	flight->first_row = below(N_ROWS - call->rows + 1);
	must(moe_buffer_write(call->x.buffer, 0, soak->inputs[flight->first_row], call->rows * ROW_BYTES, &err));
	must(moe_request_create(client, call, &flight->request, &err));
	must(moe_submit(flight->request, &err));
}

/* Returns false if a handle has gone stale. */
static bool land(struct flight *flight)
{
	const struct moe_call *call = &flight->call;
	float rows[N_ROWS][HIDDEN];
	struct moe_error err;

	int r = moe_wait(flight->request, PATIENCE_MS, &err);
	moe_request_free(flight->request);
	if (r == -ESTALE) {
		soak->stale++;
		return false;
	}
	must(r);
	must(moe_buffer_read(call->y.buffer, 0, rows, call->rows * ROW_BYTES, &err));

	unsigned model = version_of(soak->model_fingerprints, moe_model_layer(call->model, 0)->fingerprint);
	unsigned adapter =
		call->adapter ? version_of(soak->adapter_fingerprints, moe_adapter_describe(call->adapter)->fingerprint)
			      : N_VERSIONS;
	if (!same_bits(rows, soak->outputs[model][adapter][call->layer][flight->first_row], call->rows))
		fail("%u rows of layer %u have the wrong bits", call->rows, call->layer);
	soak->checked++;
	return true;
}

/* Until the weights are replaced. */
static void use_model(struct moe_client *client, struct moe_model *model, struct flight flights[IN_FLIGHT])
{
	struct moe_adapter *adapter = NULL;
	struct moe_error err;
	bool fresh = true;

	int r = moe_adapter_open(model, ADAPTER, &adapter, &err);
	if (r != -ENOENT && r != -ESTALE)
		must(r);
	while (fresh && !soak->ending) {
		unsigned n = 1 + below(IN_FLIGHT);

		for (unsigned i = 0; i < n; i++) {
			flights[i].call.model = model;
			launch(&flights[i], client, adapter);
		}
		for (unsigned i = 0; i < n; i++)
			fresh &= land(&flights[i]);
		usleep(below(20000));
	}
	moe_adapter_close(adapter);
}

void use_library(void)
{
	struct moe_client *client = connect_patiently(soak->daemon.socket);
	struct flight flights[IN_FLIGHT];
	struct moe_model *model;
	struct moe_error err;

	for (struct flight *flight = flights; flight < flights + IN_FLIGHT; flight++) {
		flight->call = (struct moe_call){ sizeof flight->call, MOE_OP_LAYER, .x.dtype = MOE_F32 };
		must(moe_buffer_create(client, MOE_BUFFER_HOST + below(soak->on_gpu ? 3 : 1), N_ROWS * ROW_BYTES,
				       &flight->call.x.buffer, &err));
		flight->call.y = flight->call.x;
	}
	while (below(20) && !soak->ending) {
		int r = moe_model_open(client, MODEL, &model, &err);

		if (r == -ENOENT) {
			usleep(20000);
			continue;
		}
		must(r);
		use_model(client, model, flights);
		moe_model_close(model);
	}
	moe_disconnect(client);
}

void operate(void)
{
	struct moe_client *client = connect_patiently(soak->daemon.admin_socket);
	const struct moe_source *loads[] = { SOURCE(MODEL, NULL, soak->models[below(N_VERSIONS)]),
					     SOURCE(MODEL, NULL, soak->models[below(N_VERSIONS)]),
					     SOURCE(MODEL, ADAPTER, soak->adapters[below(N_VERSIONS)]),
					     SOURCE("spare", NULL, soak->spare),
					     SOURCE(MODEL, NULL, "/no/such/folder") };
	const struct moe_source *unloads[] = { SOURCE(MODEL), SOURCE(MODEL, ADAPTER), SOURCE("spare") };
	unsigned choice = below(12);
	struct moe_error err;

	int r = choice < 9    ? moe_load(client, loads[below(ARRAY_SIZE(loads))], NULL, &err)
		: choice < 11 ? moe_unload(client, unloads[below(ARRAY_SIZE(unloads))], NULL, &err)
			      : moe_reload(client, NULL, &err);
	if (r != -ENOENT)
		must(r);
	soak->changes += r == 0;
	moe_disconnect(client);
	usleep(below(200000));
}
