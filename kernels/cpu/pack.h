/* Turns stacks of matrices into packed ones: first a place for each, then their contents. */
#pragma once

#include "kernels/cpu/family.h"
#include "kernels/cpu/team.h"
#include "kernels/pages.h"

/* One stack. */
struct recipe {
	struct packed **packed; /* [count] */
	const struct matrices *source;
	uint32_t count;	     /* at least 1 */
	const float *bias;   /* [count][rows], or NULL */
	const float *factor; /* [count], or NULL for all 1. A matrix whose factor is 0 is left out */
	bool unscaled;	     /* `factor` says only that */
};

struct pack_target {
	const struct family *family;
	bool allow_integer_inputs;
	uint32_t nodes;
	size_t region_size; /* that each node has; the arena is the first's */
};

/* The outputs that each node holds. */
static inline uint32_t pack_share(const struct pack_target *target, uint32_t outputs)
{
	return ROUND_UP(DIV_ROUND_UP(outputs, target->nodes), target->family->panel_width);
}

/* Lays the stacks out in the arena, with all but their weights and scales. */
void pack_place(const struct recipe *recipes, size_t n, const struct pack_target *target, struct arena *arena);

/* Reads and packs the weights of placed stacks, which take `bytes` in all. */
int pack_fill(const struct recipe *recipes, size_t n, uint64_t bytes, struct team *team, struct error *err);
