#include "kernels/cpu/pack.h"

/* An input that is rounded to NVFP4 is made of small integers anyway. */
static uint32_t choose_dot_group(const struct packed *packed, const struct quantization *q,
				 const struct pack_target *target)
{
	if (!target->takes_bytes || q->coding == CODING_E4M3)
		return 0;
	if (q->rounding.kind == ROUNDING_NVFP4 && !q->input_order)
		return q->rounding.group;
	if (q->rounding.kind != ROUNDING_NONE || !target->allow_integer_inputs)
		return 0;
	return MIN(packed->group, RUN_INPUTS);
}

/* A group that is not whole runs, such as one of 48, becomes several groups of 16 with the same numbers. */
static void place_quantization(struct packed *packed, const struct quantization *q, const struct pack_target *target,
			       struct arena *arena)
{
	const uint32_t group = q->group >= packed->inputs ? packed->group
			       : q->group % RUN_INPUTS	  ? RUN_INPUTS / 2
							  : q->group;

	packed_set_format(packed, (struct block_format){ q->coding, q->scale_type, group, q->has_offsets,
							 q->has_multipliers, q->asymmetric });
	packed->input.dot_group = choose_dot_group(packed, q, target);
	packed->factor *= q->outer_scale *
			  (q->coding == CODING_E4M3   ? E4M3_FACTOR
			   : q->coding == CODING_E2M1 ? 0.5f
						      : 1) *
			  (q->scale_type == SCALE_E4M3 ? E4M3_FACTOR : 1);
	packed->input.scale = image_copy(arena, q->input_scale, packed->inputs, sizeof *q->input_scale);
	packed->input.order = image_copy(arena, q->input_order, packed->inputs, sizeof *q->input_order);
	packed->input.rounding = q->rounding;
}

/* Places all of a matrix but its panels. */
static struct packed place_matrix(const struct recipe *recipe, uint32_t index, const struct pack_target *target,
				  struct arena *arena)
{
	const struct matrices *source = recipe->source;
	const struct quantization *q = matrix_quantization(source, index);
	struct packed packed = {
		.coding = q->coding,
		.dtype = source->dtype,
		.inputs = source->cols,
		.outputs = source->rows,
		.panel_width = target->panel_width,
		.group = ROUND_UP(source->cols, RUN_INPUTS),
		.block = ROUND_UP(source->cols, RUN_INPUTS),
		.share = pack_share(target, source->rows),
		.region_size = target->region_size,
		.factor = 1,
	};

	if (q->coding != CODING_FLOAT)
		place_quantization(&packed, q, target, arena);
	else if (packed.outputs < target->panel_width)
		packed.panel_width = target->lanes;
	else
		packed.input.to_bf16 = packed_is_bf16(&packed) && target->takes_bf16 && target->allow_bf16_inputs;
	if (recipe->bias)
		packed.bias =
			image_copy(arena, recipe->bias + (size_t)index * source->rows, source->rows, sizeof(float));

	if (q->coding == CODING_FLOAT)
		packed.block_size = packed_lines_size(&packed, packed.block);
	packed.panel_size = (size_t)DIV_ROUND_UP(packed.inputs, packed.block) * packed.head.size +
			    packed_lines_size(&packed, packed.inputs);
	return packed;
}

static void place_stack(const struct recipe *recipe, const struct pack_target *target, struct arena *arena)
{
	struct packed *stack = arena_take(arena, recipe->count, sizeof *stack);

	*recipe->packed = image_offset_of(arena, stack);
	for (uint32_t i = 0; i < recipe->count; i++) {
		struct packed packed = place_matrix(recipe, i, target, arena);

		packed.self = *recipe->packed + i * sizeof packed;
		if (stack)
			stack[i] = packed;
	}
}

static void place_panels(const struct recipe *recipe, const struct pack_target *target, struct arena *arena)
{
	for (uint32_t i = 0; i < recipe->count; i++) {
		/* An arena that only measures has not kept the stack. */
		const struct packed sizes = place_matrix(recipe, i, target, &(struct arena){ 0 });
		const uint32_t panels = DIV_ROUND_UP(MIN(sizes.share, sizes.outputs), sizes.panel_width);
		const void *data = arena_take(arena, panels, sizes.panel_size);

		if (data)
			((struct packed *)(arena->base + *recipe->packed))[i].data = image_offset_of(arena, data);
	}
}

/* The small arrays are written here, by one thread. They lie together, so that it does not fault in every huge page. */
void pack_place(const struct recipe *recipes, size_t n, const struct pack_target *target, struct arena *arena)
{
	for (size_t i = 0; i < n; i++)
		place_stack(&recipes[i], target, arena);
	for (size_t i = 0; i < n; i++)
		place_panels(&recipes[i], target, arena);
}
