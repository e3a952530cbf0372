#include "kernels/cpu/layer.h"

#include "kernels/cpu/image_header.h"

/* A region is whole huge pages, which a smaller one would waste. */
#define MIN_REGION_SIZE (8 * HUGE_PAGE_SIZE)

/* The stacks of a layer. */
struct recipes {
	size_t n;
	struct recipe list[4 * N_ROLES];
};

static void add(struct recipes *recipes, struct recipe recipe)
{
	if (recipe.count)
		recipes->list[recipes->n++] = recipe;
}

static void add_experts(struct recipes *recipes, struct packed_experts *packed, const struct experts *experts,
			bool gated)
{
	uint32_t count = experts->count;

	add(recipes,
	    (struct recipe){ &packed->matrices[ROLE_GATE], &experts->gate, gated ? count : 0, experts->gate_bias });
	add(recipes, (struct recipe){ &packed->matrices[ROLE_UP], &experts->up, count, experts->up_bias });
	add(recipes, (struct recipe){ &packed->matrices[ROLE_DOWN], &experts->down, count, experts->down_bias });
}

static struct recipes layer_recipes(struct cpu_layer *layer, const struct layer_desc *desc)
{
	struct recipes recipes = { 0 };

	add(&recipes, (struct recipe){ &layer->router, &desc->router.weight, 1, desc->router.logit_bias });
	if (layer_holds_experts(desc))
		add_experts(&recipes, &layer->routed, &desc->routed, layer->base.sizes.gated);
	add_experts(&recipes, &layer->shared, &desc->shared, layer->base.sizes.gated);
	if (desc->latent) {
		add(&recipes, (struct recipe){ &layer->to_latent, &desc->to_latent, 1 });
		add(&recipes, (struct recipe){ &layer->from_latent, &desc->from_latent, 1 });
	}
	return recipes;
}

static image_offset place_floats(struct arena *arena, const float *values, uint32_t n)
{
	return image_copy(arena, values, n, sizeof *values);
}

static void place_rule(struct cpu_layer *layer, const struct layer_desc *desc, struct arena *arena)
{
	const struct router *source = &desc->router;
	struct router *rule = &layer->rule;

	*rule = *source;
	rule->weight = (struct matrices){ 0 };
	rule->pre_norm = rule->logit_bias = rule->select_bias = rule->expert_scale = NULL;
	rule->token_experts = NULL;
	layer->router_norm = place_floats(arena, source->pre_norm, desc->hidden);
	layer->select_bias = place_floats(arena, source->select_bias, layer_experts(desc));
	layer->expert_scale = place_floats(arena, source->expert_scale, layer_experts(desc));
	layer->token_experts =
		image_copy(arena, source->token_experts, source->vocabulary, source->top_k * sizeof(int32_t));
}

static void place_experts(struct packed_experts *packed, const struct experts *experts, uint32_t hidden,
			  struct arena *arena)
{
	if (experts->count == 0)
		return;
	*packed = (struct packed_experts){ experts->count, experts->width, hidden };
	packed->pre_norm = place_floats(arena, experts->pre_norm, hidden);
	packed->post_norm = place_floats(arena, experts->post_norm, hidden);
}

/* The arena is the region of the first NUMA node. */
static void place_layer(struct cpu_layer *layer, const struct layer_desc *desc, struct arena *arena)
{
	struct recipes recipes = layer_recipes(layer, desc);

	image_place_header(arena, sizeof *layer);
	place_rule(layer, desc, arena);
	place_experts(&layer->routed, &desc->routed, layer->base.sizes.expert_hidden, arena);
	place_experts(&layer->shared, &desc->shared, desc->hidden, arena);
	layer->shared_gate = place_floats(arena, desc->shared_gate, desc->hidden);
	pack_place(recipes.list, recipes.n, &layer->target, arena);
}

static uint64_t measure_region(struct cpu_layer *layer, const struct layer_desc *desc)
{
	struct arena measure = image_arena(NULL, 0);

	place_layer(layer, desc, &measure);
	return measure.used;
}

int layer_plan(struct cpu_layer *layer, const struct layer_desc *desc, struct pack_target target, struct error *err)
{
	const uint32_t nodes = target.nodes;

	int r = layer_check(desc, err);
	if (r < 0)
		return r;

	*layer = (struct cpu_layer){
		.base.sizes = layer_sizes(desc),
		.target = target,
		.array_shape = array_shape_of(desc),
		.activation = desc->activation,
		.shared_activation = layer_shared_activation(desc),
		.weigh_inputs = desc->weigh_inputs,
		.norm_epsilon = desc->norm_epsilon,
		.latent = desc->latent,
	};
	layer->target.allow_integer_inputs = desc->allow_integer_inputs;
	layer->target.allow_bf16_inputs = desc->allow_bf16_inputs;
	layer->base.bytes = measure_region(layer, desc);
	if (nodes > 1 && layer->base.bytes < MIN_REGION_SIZE) {
		layer->target.nodes = 1;
		layer->base.bytes = measure_region(layer, desc);
	} else if (nodes > 1) {
		layer->target.region_size = ROUND_UP(layer->base.bytes, HUGE_PAGE_SIZE);
		layer->base.bytes = nodes * layer->target.region_size;
	}
	return 0;
}

static bool has_one_input_rule(const struct cpu_layer *layer, const struct input_rule *first)
{
	for (enum role role = ROLE_GATE; role <= ROLE_UP; role++) {
		const struct packed *stack = layer_array(layer, layer->routed.matrices[role]);

		for (uint32_t i = 0; stack && i < layer->routed.count; i++)
			if (!input_rules_equal(&stack[i].input, first))
				return false;
	}
	return true;
}

int layer_pack(struct cpu_layer *layer, const struct layer_desc *desc, struct team *team, struct error *err)
{
	const struct memory *image = &layer->base.image;
	const struct recipes recipes = layer_recipes(layer, desc);
	struct arena region = image_arena(image->host, image->size / layer->target.nodes);

	place_layer(layer, desc, &region);

	int r = arena_check(&region, "the layer's weights", err);
	if (r < 0)
		return r;

	const struct packed *up = layer_array(layer, layer->routed.matrices[ROLE_UP]);
	layer->base.rounds_inputs =
		up && (up->input.to_bf16 || (up->input.dot_group && up->input.rounding.kind == ROUNDING_NONE));
	layer->rules_once = up && input_rule_applies(&up->input) && layer->array_shape.ruled_rows &&
			    has_one_input_rule(layer, &up->input);
	image_write_header(image, layer, sizeof *layer);
	return pack_fill(recipes.list, recipes.n, image, team, err);
}

struct backend_layer *layer_attach(const struct memory *image)
{
	_Static_assert(offsetof(struct cpu_layer, base.image) == 0, "a header starts with its image");
	return image_read_header(image, sizeof(struct cpu_layer));
}
