#include "daemon/ranks/origin.h"

#include <stdlib.h>

#include "common/util.h"

/* A finder that reads checkpoints. It keeps the latest folder open, since a load reads one folder layer by layer. */
struct origin_finder {
	struct finder base;
	uint64_t serial; /* The origin's serial for the open folder; 0 if none is open. */
	struct checkpoint *checkpoint;
	struct checkpoint_layer *layer;
	struct checkpoint_adapter *adapter;
	struct model_config *config; /* Config of the open adapter's model. */
};

static void rest(struct finder *base)
{
	struct origin_finder *finder = container_of(base, struct origin_finder, base);

	checkpoint_layer_close(finder->layer);
	checkpoint_close(finder->checkpoint);
	if (finder->adapter)
		adapter_close(finder->adapter);
	free(finder->config);
	*finder = (struct origin_finder){ *base };
}

static int require_same(const struct origin *origin, uint64_t identity, struct error *err)
{
	if (identity != origin->identity)
		return error_set(err, -ESTALE, "%.300s does not hold the same weights as it does for rank 0",
				 origin->folder);
	return 0;
}

static int find_layer(struct finder *base, const void *data, const struct layer_desc **ret_desc, struct blob *ret_notes,
		      struct error *err)
{
	struct origin_finder *finder = container_of(base, struct origin_finder, base);
	const struct origin *origin = data;
	uint64_t identity;
	int r = 0;

	checkpoint_layer_close(finder->layer);
	finder->layer = NULL;
	if (finder->serial != origin->serial) {
		rest(base);
		r = checkpoint_open(origin->folder, &finder->checkpoint, err);
		finder->serial = r == 0 ? origin->serial : 0;
	}
	if (r == 0)
		r = checkpoint_layer_open_as(finder->checkpoint, origin->layer, origin->mode, &finder->layer, err);
	if (r == 0)
		r = checkpoint_layer_identity(finder->layer, &identity, err);
	if (r != 0)
		return r;
	*ret_desc = &finder->layer->desc;
	*ret_notes = (struct blob){ checkpoint_config(finder->checkpoint), model_config_size };
	return require_same(origin, identity, err);
}

static int with_adapter(struct finder *base, const void *data, const void *notes, adapter_user *use, void *context,
			struct error *err)
{
	struct origin_finder *finder = container_of(base, struct origin_finder, base);
	const struct origin *origin = data;
	int r = 0;

	if (finder->serial != origin->serial || !finder->adapter) {
		rest(base);
		finder->config = model_config_copy(notes);
		r = finder->config ? adapter_open(finder->config, origin->folder, &finder->adapter, err)
				   : error_no_memory(err);
		finder->serial = r == 0 ? origin->serial : 0;
	}
	if (finder->adapter)
		r = require_same(origin, finder->adapter->identity, err);
	return r != 0 ? r : adapter_read_layer(finder->adapter, origin->layer, use, context, err);
}

int origin_serve(const struct rank_setup *setup, struct error *err)
{
	struct origin_finder finder = { { find_layer, with_adapter, rest } };

	return shard_serve(setup, &finder.base, err);
}
