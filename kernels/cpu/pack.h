/* Turns stacks of matrices into packed ones: first a place for each, then their contents. */
#pragma once

#include "kernels/cpu/family.h"
#include "kernels/cpu/pages.h"
#include "kernels/cpu/team.h"

/* One stack. */
struct recipe {
	image_offset *packed; /* This receives the place of `count` struct packed. */
	const struct matrices *source;
	uint32_t count;	   /* at least 1 */
	const float *bias; /* [count][rows], or NULL */
};

struct pack_target {
	uint32_t lanes, panel_width; /* These are the kernel family's. */
	bool takes_bf16;	     /* The family has a dot product for BF16. */
	bool takes_bytes;	     /* The family has dot products. */
	bool allow_integer_inputs, allow_bf16_inputs;
	uint32_t nodes;
	size_t region_size; /* that each node has; the arena is the first's */
};

/* The outputs that each node holds. */
static inline uint32_t pack_share(const struct pack_target *target, uint32_t outputs)
{
	return ROUND_UP(DIV_ROUND_UP(outputs, target->nodes), target->panel_width);
}

/* Returns an arena for an image, in which nothing is put at offset 0. With NULL the arena only measures. */
static inline struct arena image_arena(void *image, uint64_t size)
{
	return (struct arena){ image, size, .used = 1 };
}

/* Gives the offset of an array that came from such an arena, or 0 for NULL. */
static inline image_offset image_offset_of(const struct arena *arena, const void *array)
{
	return array ? (image_offset)((const char *)array - arena->base) : 0;
}

static inline image_offset image_copy(struct arena *arena, const void *items, uint64_t count, uint64_t item_size)
{
	return image_offset_of(arena, arena_copy(arena, items, count, item_size));
}

/* Lays the stacks out in the arena, with all but their weights and scales. */
void pack_place(const struct recipe *recipes, size_t n, const struct pack_target *target, struct arena *arena);

/* Reads and packs the weights of placed stacks, in an image that started as zeros. */
int pack_fill(const struct recipe *recipes, size_t n, const struct memory *image, struct team *team, struct error *err);
