#include "client/moectl/inspect_layers.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "common/thread.h"
#include "common/util.h"

#define MAX_THREADS 8

struct inspection {
	struct checkpoint *checkpoint;
	const uint32_t *numbers;
	size_t count;

	/* These have an element for each layer, which only one thread touches. */
	json_object *array;
	struct error *errors;

	atomic_size_t next; /* Layers are taken in order, so none before one that fails is left out. */
};

/* The keys are those of `moectl models`, wherever it has them. */
static int add_layer(json_object *out, const struct checkpoint_layer *layer, struct error *err)
{
	const struct layer_desc *desc = &layer->desc;
	uint64_t identity;

	int r = checkpoint_layer_identity(layer, &identity, err);
	if (r < 0)
		return r;
	json_add_count(out, "hidden", desc->hidden);
	json_add_count(out, "width", desc->routed.width);
	json_add_count(out, "experts", layer_experts(desc));
	json_add_count(out, "identity_experts", desc->identity_experts);
	json_add_count(out, "top_k", desc->router.top_k);
	json_add_count(out, "shared_width", desc->shared.width);
	json_add_text(out, "format", layer->format);
	if (layer->shared_format)
		json_add_text(out, "shared_format", layer->shared_format);
	json_add_count(out, "disk_bytes", layer->bytes);
	json_add_count(out, "weight_bytes", layer->resident_bytes);
	json_add_hex(out, "fingerprint", layer->fingerprint);
	json_add_hex(out, "identity", identity);
	return 0;
}

static void *inspect_some(void *argument)
{
	struct inspection *all = argument;

	for (size_t i; (i = all->next++) < all->count;) {
		struct checkpoint_layer *layer = NULL;

		int r = checkpoint_layer_open_as(all->checkpoint, all->numbers[i], LAYER_HEADERS_ONLY, &layer,
						 &all->errors[i]);
		if (r == 0)
			r = add_layer(json_object_array_get_idx(all->array, i), layer, &all->errors[i]);
		checkpoint_layer_close(layer);
		all->errors[i].code = r;
		if (r < 0)
			all->next = all->count;
	}
	return NULL;
}

/* A thread that cannot be started leaves its share to the others. */
static void inspect_all(struct inspection *all)
{
	pthread_t helpers[MAX_THREADS - 1];
	size_t started = 0;

	while (started + 1 < MIN(all->count, MAX_THREADS) &&
	       thread_start(&helpers[started], "inspect", inspect_some, all, NULL) == 0)
		started++;
	inspect_some(all);
	while (started > 0)
		pthread_join(helpers[--started], NULL);
}

int add_layers(json_object *array, struct checkpoint *checkpoint, struct error *err)
{
	struct inspection all = { checkpoint, .array = array };

	all.numbers = model_config_layers(checkpoint_config(checkpoint), &all.count);
	for (size_t i = 0; i < all.count; i++) {
		json_object *out = json_add(array, NULL, json_object_new_object());

		if (!out)
			return error_no_memory(err);
		json_add_count(out, "layer", all.numbers[i]);
	}
	all.errors = calloc(all.count + 1, sizeof *all.errors);
	if (!all.errors)
		return error_no_memory(err);
	inspect_all(&all);

	const struct error *first = all.errors;
	while (first < all.errors + all.count && first->code == 0)
		first++;

	const int r = first->code;
	if (r < 0)
		*err = *first;
	free(all.errors);
	return r;
}
