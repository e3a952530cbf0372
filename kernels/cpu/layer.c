#include "kernels/cpu/layer.h"

/* A region is whole huge pages, which a smaller one would waste. */
#define MIN_REGION_SIZE (8 * HUGE_PAGE_SIZE)

/* The stacks of a layer or an adapter. */
struct recipes {
	size_t n;
	struct recipe list[4 * N_ROLES];
};

static void add(struct recipes *recipes, struct recipe recipe)
{
	if (recipe.count)
		recipes->list[recipes->n++] = recipe;
}

/* ---- Layers ---- */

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
	if (!desc->is_trunk)
		add_experts(&recipes, &layer->routed, &desc->routed, layer->sizes.gated);
	add_experts(&recipes, &layer->shared, &desc->shared, layer->sizes.gated);
	if (desc->latent) {
		add(&recipes, (struct recipe){ &layer->to_latent, &desc->to_latent, 1 });
		add(&recipes, (struct recipe){ &layer->from_latent, &desc->from_latent, 1 });
	}
	return recipes;
}

static const float *place_floats(struct arena *arena, const float *values, uint32_t n)
{
	return arena_copy(arena, values, n, sizeof *values);
}

static void place_rule(struct router *rule, const struct layer_desc *desc, struct arena *arena)
{
	const struct router *source = &desc->router;

	*rule = *source;
	rule->weight = (struct matrices){ 0 };
	rule->logit_bias = NULL;
	rule->pre_norm = place_floats(arena, source->pre_norm, desc->hidden);
	rule->select_bias = place_floats(arena, source->select_bias, desc->routed.count);
	rule->expert_scale = place_floats(arena, source->expert_scale, desc->routed.count);
	rule->token_experts =
		arena_copy(arena, source->token_experts, source->vocabulary, source->top_k * sizeof(int32_t));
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

	place_rule(&layer->rule, desc, arena);
	place_experts(&layer->routed, &desc->routed, layer->sizes.expert_hidden, arena);
	place_experts(&layer->shared, &desc->shared, desc->hidden, arena);
	layer->shared_gate = place_floats(arena, desc->shared_gate, desc->hidden);
	pack_place(recipes.list, recipes.n, &layer->target, arena);
}

static uint64_t measure_region(struct cpu_layer *layer, const struct layer_desc *desc)
{
	struct arena measure = { 0 };

	place_layer(layer, desc, &measure);
	return measure.used;
}

int layer_plan(struct cpu_layer *layer, const struct layer_desc *desc, const struct family *family, uint32_t nodes,
	       struct error *err)
{
	int r = layer_check(desc, err);
	if (r < 0)
		return r;

	*layer = (struct cpu_layer){
		.family = family,
		.target = { family, desc->allow_integer_inputs, nodes },
		.sizes = layer_sizes(desc),
		.scratch_shape = scratch_shape_of(desc),
		.activation = desc->activation,
		.weigh_inputs = desc->weigh_inputs,
		.is_trunk = desc->is_trunk,
		.norm_epsilon = desc->norm_epsilon,
		.latent = desc->latent,
	};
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

static int spread_over_nodes(const struct cpu_layer *layer, const struct numa_nodes *nodes)
{
	const size_t size = layer->target.region_size;
	int r = 0;

	for (uint32_t node = 0; r == 0 && node < layer->target.nodes; node++)
		r = pages_prefer_node((char *)layer->pages.data + node * size, size, nodes->ids[node]);
	return r;
}

int layer_pack(struct cpu_layer *layer, const struct layer_desc *desc, struct team *team, struct error *err)
{
	struct recipes recipes = layer_recipes(layer, desc);

	int r = pages_map(&layer->pages, layer->base.bytes, "the layer's weights", err);
	if (r < 0)
		return r;
	if (layer->target.nodes > 1)
		layer->placement_error = spread_over_nodes(layer, team_nodes(team));

	struct arena region = { layer->pages.data, layer->base.bytes / layer->target.nodes };

	place_layer(layer, desc, &region);
	r = arena_check(&region, "the layer's weights", err);
	if (r < 0)
		return r;

	const struct packed *up = layer->routed.matrices[ROLE_UP];
	layer->base.integer_inputs = up && up->dot_group && up->input.rounding.kind == ROUNDING_NONE;
	return pack_fill(recipes.list, recipes.n, layer->base.bytes, team, err);
}

/* ---- Adapters ---- */

static void add_updates(struct recipes *recipes, struct packed_updates *packed, const struct expert_updates *updates,
			uint32_t count)
{
	const struct update *roles[N_ROLES] = { &updates->gate, &updates->up, &updates->down };

	for (enum role role = 0; role < N_ROLES; role++) {
		const struct update *update = roles[role];

		if (update->rank) {
			add(recipes, (struct recipe){ &packed->a[role], &update->a, count, .factor = update->factor,
						      .unscaled = true });
			add(recipes, (struct recipe){ &packed->b[role], &update->b, count, .factor = update->factor });
		}
	}
}

int adapter_pack(struct cpu_adapter *adapter, const struct cpu_layer *layer, const struct adapter_desc *desc,
		 struct team *team, struct error *err)
{
	struct recipes recipes = { 0 };
	struct arena measure = { 0 };
	const struct pack_target target = { layer->family, .nodes = 1 };

	int r = adapter_check(&layer->sizes, desc, err);
	if (r < 0)
		return r;

	add_updates(&recipes, &adapter->routed, &desc->routed, layer->routed.count);
	add_updates(&recipes, &adapter->shared, &desc->shared, layer->shared.count);
	pack_place(recipes.list, recipes.n, &target, &measure);
	adapter->base.bytes = measure.used;
	if (adapter->base.bytes == 0)
		return 0;

	r = pages_map(&adapter->pages, adapter->base.bytes, "the adapter's weights", err);
	if (r < 0)
		return r;

	struct arena arena = pages_arena(&adapter->pages);

	pack_place(recipes.list, recipes.n, &target, &arena);
	r = arena_check(&arena, "the adapter's weights", err);
	return r < 0 ? r : pack_fill(recipes.list, recipes.n, adapter->base.bytes, team, err);
}
