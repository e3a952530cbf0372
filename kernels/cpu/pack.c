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

static struct head_layout place_head(const struct packed *packed, const struct quantization *q)
{
	const uint32_t bytes = packed->block / packed->group * packed->panel_width;
	const uint32_t scales = (q->has_multipliers ? packed->panel_width : bytes) * scale_size(q->scale_type);
	struct head_layout head = { .size = scales };
	const struct {
		bool present;
		uint32_t *offset, size;
	} arrays[] = {
		{ q->has_offsets, &head.offsets, scales },
		{ q->asymmetric, &head.zeros, bytes },
		{ q->has_multipliers, &head.scale_multipliers, bytes },
		{ q->has_multipliers && q->has_offsets, &head.offset_multipliers, bytes },
	};

	for (size_t i = 0; i < ARRAY_SIZE(arrays); i++) {
		if (arrays[i].present) {
			*arrays[i].offset = head.size;
			head.size += arrays[i].size;
		}
	}
	return head;
}

/* A group that is not whole runs, such as one of 48, becomes several groups of 16 with the same numbers. */
static void place_quantization(struct packed *packed, const struct quantization *q, const struct pack_target *target,
			       struct arena *arena)
{
	if (q->group < packed->inputs)
		packed->group = q->group % RUN_INPUTS ? RUN_INPUTS / 2 : q->group;
	packed->block = q->has_multipliers ? SUPERGROUP : MAX(packed->group, RUN_INPUTS);
	packed->head = place_head(packed, q);
	packed->input.dot_group = choose_dot_group(packed, q, target);
	packed->scale_type = q->scale_type;
	packed->factor *= q->outer_scale *
			  (q->coding == CODING_E4M3   ? E4M3_FACTOR
			   : q->coding == CODING_E2M1 ? 0.5f
						      : 1) *
			  (q->scale_type == SCALE_E4M3 ? E4M3_FACTOR : 1);
	packed->input.scale = image_copy(arena, q->input_scale, packed->inputs, sizeof *q->input_scale);
	packed->input.order = image_copy(arena, q->input_order, packed->inputs, sizeof *q->input_order);
	packed->input.rounding = q->rounding;
}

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
		.factor = recipe->factor && !recipe->unscaled ? recipe->factor[index] : 1,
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

	packed.block_size = packed.head.size + packed_lines_size(&packed, packed.block);
	packed.panel_size = (size_t)DIV_ROUND_UP(packed.inputs, packed.block) * packed.head.size +
			    packed_lines_size(&packed, packed.inputs);

	const uint32_t panels = DIV_ROUND_UP(MIN(packed.share, packed.outputs), packed.panel_width);
	packed.data = image_offset_of(arena, arena_take(arena, panels, packed.panel_size));
	return packed;
}

void pack_place(const struct recipe *recipes, size_t n, const struct pack_target *target, struct arena *arena)
{
	for (const struct recipe *recipe = recipes; recipe < recipes + n; recipe++) {
		struct packed *stack = arena_take(arena, recipe->count, sizeof *stack);

		*recipe->packed = image_offset_of(arena, stack);
		for (uint32_t i = 0; i < recipe->count; i++) {
			struct packed packed = { 0 };

			if (!recipe_leaves_out(recipe, i))
				packed = place_matrix(recipe, i, target, arena);
			packed.self = *recipe->packed + i * sizeof packed;
			if (stack)
				stack[i] = packed;
		}
	}
}
