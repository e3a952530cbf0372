#include "kernels/cpu/adapter.h"

#include <stdatomic.h>

#include "common/transpose.h"
#include "kernels/cpu/image_header.h"
#include "kernels/cpu/panels.h"

static const struct update *update_of(const struct expert_updates *updates, enum role role)
{
	return role == ROLE_GATE ? &updates->gate : role == ROLE_UP ? &updates->up : &updates->down;
}

/* ---- Placing ---- */

static struct factor_stack place_factors(enum dtype dtype, uint32_t length, uint32_t unit, uint32_t rank,
					 uint32_t count, struct arena *arena)
{
	struct factor_stack stack = { dtype, length, ROUND_UP(length, unit) };

	stack.data = image_offset_of(arena, arena_take(arena, count, factor_size(&stack, rank)));
	return stack;
}

static void place_updates(struct packed_update packed[N_ROLES], const struct expert_updates *updates, uint32_t count,
			  const struct pack_target *target, struct arena *arena)
{
	for (enum role role = 0; role < N_ROLES; role++) {
		const struct update *update = update_of(updates, role);
		const uint32_t rank = packed[role].rank = update->rank;

		if (!rank)
			continue;
		packed[role].factors = image_copy(arena, update->factor, count, sizeof(float));
		packed[role].reuses_a = role == ROLE_UP && updates->up_shares_a;
		if (packed[role].reuses_a)
			packed[role].a = packed[ROLE_GATE].a;
		else
			packed[role].a =
				place_factors(update->a.dtype, update->a.cols, target->lanes, rank, count, arena);
		packed[role].b =
			place_factors(update->b.dtype, update->b.rows, target->panel_width, rank, count, arena);
	}
}

static void place_adapter(struct cpu_adapter *adapter, const struct cpu_layer *layer, const struct adapter_desc *desc,
			  struct arena *arena)
{
	image_place_header(arena, sizeof *adapter);
	place_updates(adapter->routed, &desc->routed, layer->routed.count, &layer->target, arena);
	place_updates(adapter->shared, &desc->shared, layer->shared.count, &layer->target, arena);
}

uint64_t adapter_measure(const struct cpu_layer *layer, const struct adapter_desc *desc)
{
	struct arena measure = image_arena(NULL, 0);

	place_adapter(&(struct cpu_adapter){ 0 }, layer, desc, &measure);
	return measure.used;
}

/* ---- Filling ---- */

/* A task is one expert. The shared expert follows the routed ones. */
struct adapter_filling {
	const struct cpu_adapter *adapter;
	const struct cpu_layer *layer;
	const struct adapter_desc *desc;
	atomic_int result;
	struct error *err; /* The first task to fail writes it. */
};

static int fill_a(const struct matrices *a, uint32_t expert, char *out, size_t row_size, struct error *err)
{
	int r = 0;

	for (uint32_t row = 0; r == 0 && row < a->rows; row++)
		r = a->read(a, expert, row, 1, out + row * row_size, err);
	return r;
}

static int fill_b(const struct matrices *b, uint32_t expert, char *out, uint32_t panel_width, struct error *err)
{
	const size_t size = dtype_size(b->dtype), rank = b->cols;
	float rows[MAX_PANEL_WIDTH * ADAPTER_MAX_RANK];

	for (uint32_t first = 0; first < b->rows; first += panel_width) {
		const uint32_t n = MIN(panel_width, b->rows - first);

		int r = b->read(b, expert, first, n, rows, err);
		if (r < 0)
			return r;
		transpose(out + first * rank * size, panel_width * size, rows, rank * size, 1, rank, n, size);
	}
	return 0;
}

static int fill_expert(const struct adapter_filling *filling, const struct packed_update packed[N_ROLES],
		       const struct expert_updates *updates, uint32_t expert, struct error *err)
{
	int r = 0;

	for (enum role role = 0; r == 0 && role < N_ROLES; role++) {
		const struct update *update = update_of(updates, role);
		struct low_rank_product place;

		if (!adapter_find_update(filling->adapter, &packed[role], expert, &place))
			continue;
		if (!packed[role].reuses_a)
			r = fill_a(&update->a, expert, (char *)place.a, factor_size(&packed[role].a, 1), err);
		if (r == 0)
			r = fill_b(&update->b, expert, (char *)place.b, filling->layer->target.panel_width, err);
	}
	return r;
}

static void fill_task(const struct member *member, uint32_t task)
{
	struct adapter_filling *filling = member->context;
	struct error err = { 0 };
	int none = 0;

	int r = task < filling->layer->routed.count
			? fill_expert(filling, filling->adapter->routed, &filling->desc->routed, task, &err)
			: fill_expert(filling, filling->adapter->shared, &filling->desc->shared, 0, &err);
	if (r < 0 && atomic_compare_exchange_strong(&filling->result, &none, r) && filling->err)
		*filling->err = err;
}

static void fill_experts(struct member *member)
{
	const struct cpu_layer *layer = ((const struct adapter_filling *)member->context)->layer;

	team_stage(member, layer->routed.count + layer->shared.count, fill_task);
}

int adapter_pack(struct cpu_adapter *adapter, const struct cpu_layer *layer, const struct adapter_desc *desc,
		 struct team *team, struct error *err)
{
	const struct memory *image = &adapter->base.image;
	struct arena arena = image_arena(image->host, image->size);
	struct adapter_filling filling = { adapter, layer, desc, .err = err };

	place_adapter(adapter, layer, desc, &arena);
	adapter->base.bytes = arena.used;

	int r = arena_check(&arena, "the adapter's weights", err);
	if (r < 0)
		return r;
	image_write_header(image, adapter, sizeof *adapter);
	team_run(team, false, fill_experts, &filling);
	return filling.result;
}

struct backend_adapter *adapter_attach(const struct memory *image)
{
	_Static_assert(offsetof(struct cpu_adapter, base.image) == 0, "a header starts with its image");
	return image_read_header(image, sizeof(struct cpu_adapter));
}
