/* One layer of an adapter as the CPU back end keeps it. Like a layer's, its image starts with a copy of the struct. */
#pragma once

#include "kernels/cpu/layer.h"

struct cpu_adapter {
	struct backend_adapter base;
	struct packed_update routed[N_ROLES], shared[N_ROLES];
};

uint64_t adapter_measure(const struct cpu_layer *layer, const struct adapter_desc *desc);

/* Reads and packs the factors into the adapter's image. */
int adapter_pack(struct cpu_adapter *adapter, const struct cpu_layer *layer, const struct adapter_desc *desc,
		 struct team *team, struct error *err);

/* Describes an image that another process has packed, or returns NULL if memory is short. Use free() on it. */
struct backend_adapter *adapter_attach(const struct memory *image);

/* Sets all of *product but its rows, and returns whether that expert has an update. */
static inline bool adapter_find_update(const struct cpu_adapter *adapter, const struct packed_update *update,
				       uint32_t expert, struct low_rank_product *product)
{
	const struct memory *image = &adapter->base.image;

	if (!update->rank)
		return false;
	product->update = update;
	product->a = (const char *)image_at(image, update->a.data) + expert * factor_size(&update->a, update->rank);
	product->b = (const char *)image_at(image, update->b.data) + expert * factor_size(&update->b, update->rank);
	product->factor = ((const float *)image_at(image, update->factors))[expert];
	return product->factor != 0;
}
