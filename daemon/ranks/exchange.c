/* The sharded back end's context. Between the stages of the dense part, each row goes once to every rank that has one
 * of its experts, and what comes back is added up in the order of the ranks. The rows travel in waves of limited size.
 * After a failure the waves still go on, so that no rank is left waiting. */
#include <stdlib.h>

#include "daemon/ranks/root.h"
#include "kernels/arena.h"

struct routed_row {
	uint32_t number; /* The row's number in the batch. */
	uint32_t top_k;
	const int32_t *ids;
	const float *weights;
	const struct sharded_adapter *adapter;
};

/* The rows that one group of ranks gets in a wave. */
struct group_rows {
	uint32_t first, rows; /* The group's range in the wave's list, which has the rows of all groups. */
	uint32_t top_k;
	uint32_t slots; /* Slots of the current row that go to this group; used only by enter_row(). */
};

/* One rank's part in a wave. */
struct rank_part {
	bool takes_part;
	uint64_t sums; /* Offset in `wave_rows` of the sums that this rank returns. */
	struct transfer wave, inputs, outcome, sums_transfer;
	struct wave_result result;
};

/* The state of one wave. There are two slots, since two waves may be under way at once. */
struct wave_slot {
	struct group_rows groups[SHARD_MAX_RANKS];
	struct rank_part parts[SHARD_MAX_RANKS];
	uint64_t waves;	  /* Offset in `pinned` of an array with a struct wave for each rank. */
	uint64_t numbers; /* Offset in `pinned` of an array with each listed row's number in the batch. */
	uint64_t inputs;  /* Offset in `wave_rows` of the listed rows' inputs. */
};

struct exchange {
	struct context base;
	struct root *root;
	struct context *dense;
	struct memory pinned;
	struct wave_slot wave_slots[2];
	struct routed_row *rows;
	const struct routed_row **sorted; /* One wave's rows, sorted by group. */
	struct row_move moves[SHARD_MAX_RANKS];

	/* These belong to the running batch. The dense part runs copies of its segments, with its own adapters. */
	const struct sharded_layer *layer;
	struct batch *given, batch;
	struct segment segments[BATCH_MAX_SEGMENTS];
	const struct backend_adapter **dense_adapters;
	const struct memory *wave_rows;
	bool is_finishing;
	uint32_t n_rows, n_waves;
	enum dtype dtype;
	bool adapted;
	struct error failure;
};

/* ---- Rows ---- */

/* Returns the dtype in which a segment's inputs are sent: the client's own if that loses nothing, and otherwise F32. */
static enum dtype dtype_for(const struct exchange *exchange, const struct segment *segment)
{
	const bool changed = op_table[segment->op].is_whole && exchange->layer->changes_inputs;

	return changed || segment->x.dtype == DTYPE_F8_E4M3 ? DTYPE_F32 : segment->x.dtype;
}

static void add_rows(struct exchange *exchange, const struct segment *segment, const struct segment *given)
{
	const struct routed_rows *routed = &exchange->batch.routed;

	for (uint32_t i = 0; i < segment->rows; i++) {
		const struct backend_adapter *adapter = given->adapters ? given->adapters[i] : NULL;
		const size_t slot = (size_t)i * segment->top_k;

		exchange->rows[exchange->n_rows++] = (struct routed_row){
			segment->first_row + i,
			segment->top_k,
			segment->used_ids + slot,
			routed->weights + (segment->first_slot + slot) * routed->weight_step,
			adapter ? container_of(adapter, struct sharded_adapter, base) : NULL,
		};
		exchange->adapted |= adapter != NULL;
	}
}

static void plan_waves(struct exchange *exchange)
{
	const uint32_t usual_k = exchange->layer->base.sizes.top_k;
	uint32_t top_k = usual_k;

	exchange->n_rows = 0;
	exchange->dtype = DTYPE_NONE;
	exchange->adapted = false;
	for (size_t i = 0; i < exchange->batch.n_segments; i++) {
		const struct segment *segment = &exchange->segments[i];
		const enum dtype dtype = dtype_for(exchange, segment);

		if (!op_table[segment->op].runs_experts)
			continue;
		add_rows(exchange, segment, &exchange->given->segments[i]);
		exchange->dtype = !exchange->dtype || exchange->dtype == dtype ? dtype : DTYPE_F32;
		top_k = MAX(top_k, segment->top_k);
	}

	/* A caller's larger K makes for shorter waves, as it does for shorter batches. */
	const uint32_t most = MAX(root_wave_rows(exchange->root) * usual_k / top_k, 1);
	exchange->n_waves = DIV_ROUND_UP(exchange->n_rows, most);
}

/* Returns the group that holds expert `id`, or NULL if none does. */
static struct group_rows *group_of(const struct exchange *exchange, struct wave_slot *slot, int32_t id)
{
	const struct sharded_layer *layer = exchange->layer;

	return (uint32_t)id < experts_with_weights(&layer->base.sizes) ? &slot->groups[layer->owners[id]] : NULL;
}

/* Counts the row in each group that holds one of its experts. With `listing`, which needs each group's `first` to be
 * set, it also adds the row to those groups' lists. */
static void enter_row(struct exchange *exchange, struct wave_slot *slot, const struct routed_row *row, bool listing)
{
	uint32_t *numbers = (uint32_t *)((char *)exchange->pinned.host + slot->numbers);
	struct group_rows *group;

	for (uint32_t k = 0; k < row->top_k; k++)
		if ((group = group_of(exchange, slot, row->ids[k])))
			group->slots++;
	for (uint32_t k = 0; k < row->top_k; k++) {
		if (!(group = group_of(exchange, slot, row->ids[k])) || group->slots == 0)
			continue;
		if (listing) {
			exchange->sorted[group->first + group->rows] = row;
			numbers[group->first + group->rows] = row->number;
		}
		group->rows++;
		group->top_k = MAX(group->top_k, group->slots);
		group->slots = 0;
	}
}

/* Sorts a wave's rows into their groups, and returns the number of rows summed over the groups. */
static uint32_t fill_groups(struct exchange *exchange, struct wave_slot *slot, uint64_t wave)
{
	const struct routed_row *first = exchange->rows + exchange->n_rows * wave / exchange->n_waves;
	const struct routed_row *end = exchange->rows + exchange->n_rows * (wave + 1) / exchange->n_waves;
	uint32_t total = 0;

	memset(slot->groups, 0, exchange->root->grid.groups * sizeof *slot->groups);
	for (const struct routed_row *row = first; row < end; row++)
		enter_row(exchange, slot, row, false);
	for (struct group_rows *group = slot->groups; group < slot->groups + exchange->root->grid.groups; group++) {
		group->first = total;
		total += group->rows;
		group->rows = 0;
	}
	for (const struct routed_row *row = first; row < end; row++)
		enter_row(exchange, slot, row, true);
	return total;
}

/* ---- Waves ---- */

static const struct group_rows *group_for(const struct exchange *exchange, struct wave_slot *slot, uint32_t rank)
{
	return &slot->groups[rank / exchange->root->grid.slices];
}

static struct wave *wave_for(const struct exchange *exchange, struct wave_slot *slot, uint32_t rank)
{
	return (struct wave *)((char *)exchange->pinned.host + slot->waves + rank * MAX_WAVE_SIZE);
}

static uint64_t input_bytes(const struct exchange *exchange, uint64_t rows)
{
	return rows * exchange->layer->base.sizes.expert_hidden * dtype_size(exchange->dtype);
}

static uint64_t sum_bytes(const struct exchange *exchange, uint64_t rows)
{
	return rows * exchange->layer->base.sizes.expert_hidden * sizeof(float);
}

static void write_wave(struct exchange *exchange, struct wave_slot *slot, uint32_t rank, bool more)
{
	const struct group_rows *group = group_for(exchange, slot, rank);
	struct wave *wave = wave_for(exchange, slot, rank);
	uint64_t slots = 0;

	*wave = (struct wave){ exchange->layer->handles[rank].handle,
			       group->rows,
			       group->top_k,
			       exchange->dtype,
			       exchange->adapted,
			       more };

	int32_t *ids = (int32_t *)((char *)wave + wave_ids_at(wave));
	float *weights = (float *)((char *)wave + wave_weights_at(wave));

	for (uint32_t i = 0; i < group->rows; i++, ids += group->top_k, weights += group->top_k) {
		const struct routed_row *row = exchange->sorted[group->first + i];
		uint32_t n = 0;

		for (uint32_t k = 0; k < row->top_k; k++) {
			if (group_of(exchange, slot, row->ids[k]) == group) {
				ids[n] = exchange->layer->local_ids[row->ids[k]];
				weights[n++] = row->weights[k * exchange->batch.routed.weight_step];
			}
		}
		for (slots += n; n < group->top_k; n++) {
			ids[n] = EXPERT_NONE;
			weights[n] = 0;
		}
		if (wave->adapted)
			wave->adapters[i] = row->adapter ? row->adapter->handles[rank].handle : NULL;
	}
	exchange->root->stats[rank].rows += group->rows;
	exchange->root->stats[rank].slots += slots;
}

static void send_wave(struct exchange *exchange, struct wave_slot *slot, uint32_t rank)
{
	const struct group_rows *group = group_for(exchange, slot, rank);
	struct wave *wave = wave_for(exchange, slot, rank);
	struct rank_part *part = &slot->parts[rank];
	const struct message inputs = {
		rank, TAG_INPUTS, wave_pointer(exchange->wave_rows, slot->inputs + input_bytes(exchange, group->first)),
		input_bytes(exchange, group->rows)
	};
	const struct message sums = { rank, TAG_SUMS, wave_pointer(exchange->wave_rows, part->sums),
				      sum_bytes(exchange, group->rows) };

	link_receive(exchange->root->link, &part->outcome,
		     (struct message){ rank, TAG_OUTCOME, &part->result, sizeof part->result });
	link_receive(exchange->root->link, &part->sums_transfer, sums);
	link_send(exchange->root->link, &part->wave, (struct message){ rank, TAG_WAVE, wave, wave_size(wave) });
	link_send(exchange->root->link, &part->inputs, inputs);
	exchange->root->stats[rank].transferred_bytes += wave_size(wave) + inputs.size + sums.size;
}

static void move_rows(struct exchange *exchange, size_t n)
{
	struct error failure;

	if (n && exchange->failure.code == 0) {
		failure.code = exchange->dense->ops->move_rows(exchange->dense, exchange->moves, n, &failure);
		root_note_failure(exchange->root, 0, &failure, &exchange->failure);
	}
}

/* A wave that would overrun its memory fails the batch, and goes out empty. Returns `total`, or 0 in that case. */
static uint32_t fit_groups(struct exchange *exchange, struct wave_slot *slot, uint32_t total, uint64_t room)
{
	const struct arena sums = { .size = room, .used = sum_bytes(exchange, total) * exchange->root->grid.slices };
	struct error failure;

	if (arena_check(&sums, "the rows for other ranks", &failure) == 0)
		return total;
	root_note_failure(exchange->root, 0, &failure, &exchange->failure);
	memset(slot->groups, 0, exchange->root->grid.groups * sizeof *slot->groups);
	return 0;
}

/* In a batch of several waves, a rank gets even a wave that has no rows for it, to learn whether more are to come. */
static void start_wave(struct exchange *exchange, uint32_t wave)
{
	struct wave_slot *slot = &exchange->wave_slots[wave % 2];
	const struct wave_layout at = root_wave_layout(exchange->root, &exchange->layer->base.sizes);
	const uint32_t total = fit_groups(exchange, slot, fill_groups(exchange, slot, wave), at.room);

	slot->inputs = at.inputs[wave % 2];
	*exchange->moves = (struct row_move){
		exchange->batch.routed.inputs,
		{ exchange->dtype, exchange->wave_rows->address + slot->inputs, input_bytes(exchange, 1) },
		exchange->pinned.address + slot->numbers,
		total,
		exchange->layer->base.sizes.expert_hidden,
	};
	move_rows(exchange, total > 0);

	uint64_t sums = at.sums[wave % 2];
	for (uint32_t rank = 0; rank < exchange->root->n_ranks; rank++) {
		const uint32_t rows = group_for(exchange, slot, rank)->rows;
		struct rank_part *part = &slot->parts[rank];

		part->takes_part = exchange->layer->handles[rank].handle && (rows || exchange->n_waves > 1);
		part->sums = sums;
		sums += sum_bytes(exchange, rows);
		if (part->takes_part)
			write_wave(exchange, slot, rank, wave + 1 < exchange->n_waves);
		if (part->takes_part && rank)
			send_wave(exchange, slot, rank);
	}
}

static void finish_sending(struct exchange *exchange, struct wave_slot *slot)
{
	for (struct rank_part *part = slot->parts + 1; part < slot->parts + exchange->root->n_ranks; part++) {
		if (part->takes_part) {
			link_wait_eagerly(exchange->root->link, &part->wave, NULL);
			link_wait_eagerly(exchange->root->link, &part->inputs, NULL);
		}
	}
}

static void collect(struct exchange *exchange, struct wave_slot *slot, uint32_t rank)
{
	struct rank_part *part = &slot->parts[rank];

	if (rank) {
		link_wait(exchange->root->link, &part->outcome, NULL);
		if (link_wait_eagerly(exchange->root->link, &part->sums_transfer, &exchange->failure) < 0)
			return;
	}
	exchange->root->stats[rank].busy_ns += part->result.busy_ns;
	root_note_failure(exchange->root, rank, &part->result.failure, &exchange->failure);
}

static void finish_wave(struct exchange *exchange, uint32_t wave)
{
	struct wave_slot *slot = &exchange->wave_slots[wave % 2];
	const uint64_t rows = exchange->wave_rows->address;
	size_t n = 0;

	if (exchange->n_waves == 1)
		finish_sending(exchange, slot);
	if (slot->parts->takes_part)
		share_run(&exchange->root->share, wave_for(exchange, slot, 0), exchange->pinned.address + slot->waves,
			  rows + slot->inputs, rows + slot->parts->sums, &slot->parts->result);
	finish_sending(exchange, slot);
	for (uint32_t rank = 0; rank < exchange->root->n_ranks; rank++) {
		const struct group_rows *group = group_for(exchange, slot, rank);

		if (slot->parts[rank].takes_part)
			collect(exchange, slot, rank);
		if (group->rows)
			exchange->moves[n++] = (struct row_move){
				exchange->batch.routed.sums,
				{ DTYPE_F32, rows + slot->parts[rank].sums, sum_bytes(exchange, 1) },
				exchange->pinned.address + slot->numbers + group->first * sizeof(uint32_t),
				group->rows,
				exchange->layer->base.sizes.expert_hidden,
				.add = true,
			};
	}
	move_rows(exchange, n);
}

static void run_waves(struct exchange *exchange)
{
	plan_waves(exchange);
	link_hurry(exchange->root->link, exchange->n_waves > 1);
	for (uint32_t wave = 0; wave <= exchange->n_waves; wave++) {
		if (wave < exchange->n_waves)
			start_wave(exchange, wave);
		if (wave > 0)
			finish_wave(exchange, wave - 1);
	}
	link_hurry(exchange->root->link, false);
}

/* ---- The context ---- */

static struct exchange *exchange_of(struct context *context)
{
	return container_of(context, struct exchange, base);
}

static void begin(struct exchange *exchange, struct batch *given)
{
	const struct backend_adapter **adapters = exchange->dense_adapters;

	exchange->layer = container_of(given->layer, struct sharded_layer, base);
	exchange->given = given;
	exchange->batch = (struct batch){ exchange->layer->dense, exchange->segments, given->n_segments };
	exchange->wave_rows = scratch_take(&exchange->root->share.rows);
	exchange->failure.code = 0;
	for (size_t i = 0; i < given->n_segments; i++) {
		const struct segment *segment = &given->segments[i];

		exchange->segments[i] = *segment;
		exchange->segments[i].adapters = segment->adapters ? adapters : NULL;
		for (uint32_t row = 0; segment->adapters && row < segment->rows; row++) {
			const struct backend_adapter *base = segment->adapters[row];
			const struct sharded_adapter *adapter =
				base ? container_of(base, struct sharded_adapter, base) : NULL;

			*adapters++ = adapter && adapter->updates_dense ? adapter->dense : NULL;
		}
	}
}

/* The host must know the routing to address the other ranks, so the waves and the last stage are left to the wait. */
static int exchange_enqueue(struct context *context, struct batch *batch, unsigned stages, struct error *err)
{
	struct exchange *exchange = exchange_of(context);

	if (stages & STAGE_ROUTE)
		begin(exchange, batch);

	int r = exchange->dense->ops->enqueue(exchange->dense, &exchange->batch, stages & ~STAGE_FINISH, err);
	exchange->is_finishing = r == 0 && stages & STAGE_FINISH;
	return r;
}

/* The dense part is finished even if a wave has failed, since its shared expert may still be running. */
static int exchange_wait(struct context *context, struct error *err)
{
	struct exchange *exchange = exchange_of(context);
	struct context *dense = exchange->dense;

	int r = dense->ops->wait(dense, err);
	if (r < 0 || !exchange->is_finishing)
		return r;
	exchange->is_finishing = false;
	run_waves(exchange);
	r = dense->ops->enqueue(dense, &exchange->batch, STAGE_FINISH, err);
	if (r == 0)
		r = dense->ops->wait(dense, err);
	for (size_t i = 0; i < exchange->batch.n_segments; i++)
		segment_take_results(&exchange->given->segments[i], &exchange->segments[i]);
	if (r == 0 && exchange->failure.code && err)
		*err = exchange->failure;
	return r < 0 ? r : exchange->failure.code;
}

static int exchange_move_rows(struct context *context, const struct row_move *moves, size_t n, struct error *err)
{
	return error_set(err, -ENOTSUP, "a sharded layer runs its routed experts itself");
}

static int exchange_reserve(struct context *context, const struct backend_layer *base, struct error *err)
{
	const struct sharded_layer *layer = container_of(base, struct sharded_layer, base);
	struct exchange *exchange = exchange_of(context);
	struct scratch *rows = &exchange->root->share.rows;

	int r = exchange->dense->ops->reserve(exchange->dense, layer->dense, err);
	if (r == 0)
		r = scratch_reserve(rows, root_wave_layout(exchange->root, &base->sizes).size, err);

	const uint64_t own = exchange->dense->scratch_bytes + rows->size + layer->share_scratch;
	context->scratch_bytes = MAX(context->scratch_bytes, MAX(own, layer->other_scratch));
	return r;
}

static void exchange_close(struct context *context)
{
	struct exchange *exchange = exchange_of(context);
	struct device *device = exchange->root->base.device;

	device->ops->release(device, &exchange->pinned);
	backend_close(NULL, exchange->dense);
	exchange->root->has_context = false;
	free(exchange->dense_adapters);
	free(exchange->rows);
	free(exchange->sorted);
	free(exchange);
}

static int allocate_arrays(struct exchange *exchange, const struct root *root, struct error *err)
{
	const size_t ranks = root->n_ranks, listed = root->grid.groups * (size_t)WAVE_ROWS;
	const size_t slot_size = ranks * MAX_WAVE_SIZE + listed * sizeof(uint32_t);
	struct device *device = root->base.device;

	exchange->dense_adapters = calloc(root->max_rows, sizeof(struct backend_adapter *));
	exchange->rows = calloc(root->max_rows, sizeof *exchange->rows);
	exchange->sorted = calloc(listed, sizeof(struct routed_row *));
	if (!exchange->dense_adapters || !exchange->rows || !exchange->sorted)
		return error_no_memory(err);
	for (size_t i = 0; i < 2; i++) {
		exchange->wave_slots[i].waves = i * slot_size;
		exchange->wave_slots[i].numbers = i * slot_size + ranks * MAX_WAVE_SIZE;
	}
	return device->ops->allocate_host(device, 2 * slot_size, &exchange->pinned, err);
}

int exchange_open(struct backend *backend, struct context **ret, struct error *err)
{
	static const struct context_ops ops = { exchange_close, exchange_reserve, exchange_enqueue, exchange_wait,
						exchange_move_rows };
	struct root *root = container_of(backend, struct root, base);

	if (root->has_context)
		return error_set(err, -EBUSY, "a sharded back end has only one context");

	struct exchange *exchange = calloc(1, sizeof *exchange);
	if (!exchange)
		return error_no_memory(err);
	exchange->base.ops = &ops;
	exchange->root = root;
	root->has_context = true;

	int r = allocate_arrays(exchange, root, err);
	if (r == 0)
		r = root->dense->ops->open_context(root->dense, &exchange->dense, err);
	if (r == 0)
		*ret = &exchange->base;
	else
		exchange_close(&exchange->base);
	return r;
}
