/* Layers and adapters as the CPU back end keeps them: packed for one kernel family, each in one allocation. */
#pragma once

#include "kernels/backend.h"
#include "kernels/cpu/pack.h"
#include "kernels/cpu/scratch.h"

struct packed_experts {
	uint32_t count, width, hidden;	  /* all 0 if there are none */
	struct packed *matrices[N_ROLES]; /* each [count]; NULL for a gate that the activation does not take */
	const float *pre_norm, *post_norm;
};

struct cpu_layer {
	struct backend_layer base;
	const struct family *family;
	struct pack_target target;
	struct layer_sizes sizes;
	struct scratch_shape scratch_shape;
	struct activation activation;
	struct router rule; /* its weights and logit bias are in `router` instead */
	struct packed *router;
	struct packed_experts routed, shared;
	const float *shared_gate;
	bool weigh_inputs, is_trunk;
	float norm_epsilon;
	uint32_t latent;
	struct packed *to_latent, *from_latent;
	struct pages pages;
	int placement_error; /* A negative errno if the system refused to put the pages on their NUMA nodes. */
};

/* Each is [experts], or NULL if none has an update. The factor is B's. */
struct packed_updates {
	struct packed *a[N_ROLES], *b[N_ROLES];
};

struct cpu_adapter {
	struct backend_adapter base;
	struct packed_updates routed, shared;
	struct pages pages;
};

/* Checks the description and fills in the layer's sizes and rules. Allocates nothing. */
int layer_plan(struct cpu_layer *layer, const struct layer_desc *desc, const struct family *family, uint32_t nodes,
	       struct error *err);

/* Reads and packs the weights of a planned layer. Unmap layer->pages afterwards, even on failure. */
int layer_pack(struct cpu_layer *layer, const struct layer_desc *desc, struct team *team, struct error *err);

/* Checks, reads and packs into a zeroed *adapter. Unmap adapter->pages afterwards, even on failure. */
int adapter_pack(struct cpu_adapter *adapter, const struct cpu_layer *layer, const struct adapter_desc *desc,
		 struct team *team, struct error *err);
