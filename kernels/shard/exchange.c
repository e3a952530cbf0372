/* Rank 0 in the middle of a batch: each row goes once to every rank that has one of its experts, and what comes back is
 * added up in the order of the ranks. After a failure the waves go on all the same, so that no rank is left waiting. */
#include <stdlib.h>

#include "kernels/arena.h"
#include "kernels/shard/root.h"

struct routed_row {
	uint32_t number; /* in the batch */
	uint32_t top_k;
	const int32_t *ids;
	const float *weights;
	const struct sharded_adapter *adapter;
};

/* A group's rows in a wave. */
struct parcel {
	uint32_t first, rows; /* among all groups' */
	uint32_t top_k;
	uint32_t slots; /* of the row at hand */
};

/* A rank's part in a wave. */
struct delivery {
	bool takes_part;
	uint64_t sums; /* where in the stage */
	struct transfer wave, inputs, outcome, sums_transfer;
	struct outcome result;
};

/* One of the two waves that may be under way. */
struct lane {
	struct parcel *parcels;	     /* [groups] */
	struct delivery *deliveries; /* [ranks] */
	uint64_t waves, numbers;     /* where in the pinned memory: [ranks], and the parcels' rows' numbers */
	uint64_t inputs;	     /* where in the stage */
};

struct courier {
	struct memory pinned;
	struct lane lanes[2];
	struct routed_row *rows;	  /* [max_rows] */
	const struct routed_row **sorted; /* a wave's, by parcel */
	struct row_move *moves;		  /* [ranks] */

	/* Of the batch. */
	const struct routed_batch *batch;
	uint32_t n_rows, n_waves;
	enum dtype dtype;
	bool adapted;
	struct error failure;
};

/* ---- Rows ---- */

/* Inputs travel as narrow as they came, if that loses nothing. */
static enum dtype dtype_for(const struct root *root, const struct segment *segment)
{
	const bool changed = segment->op == OP_LAYER && root->layer->changes_inputs;

	return changed || segment->x.dtype == DTYPE_F8_E4M3 ? DTYPE_F32 : segment->x.dtype;
}

static void add_rows(struct courier *courier, const struct segment *segment, const struct segment *given,
		     uint32_t first_row, size_t first_slot)
{
	for (uint32_t i = 0; i < segment->rows; i++) {
		const struct backend_adapter *adapter = given->adapters ? given->adapters[i] : NULL;
		const size_t slot = (size_t)i * segment->top_k;

		courier->rows[courier->n_rows++] = (struct routed_row){
			first_row + i,
			segment->top_k,
			segment->used_ids + slot,
			courier->batch->weights + (first_slot + slot) * courier->batch->weight_step,
			adapter ? container_of(adapter, struct sharded_adapter, base) : NULL,
		};
		courier->adapted |= adapter != NULL;
	}
}

static void plan_batch(struct root *root, const struct routed_batch *batch)
{
	struct courier *courier = root->courier;
	uint32_t row = 0, top_k = root->layer->top_k;
	size_t slot = 0;

	courier->batch = batch;
	courier->n_rows = 0;
	courier->dtype = DTYPE_NONE;
	courier->adapted = false;
	courier->failure.code = 0;
	for (size_t i = 0; i < batch->n_segments; i++) {
		const struct segment *segment = batch->segments[i];
		const enum dtype dtype = dtype_for(root, segment);

		if (segment->op != OP_ROUTE) {
			add_rows(courier, segment, root->given + (segment - root->segments), row, slot);
			courier->dtype = !courier->dtype || courier->dtype == dtype ? dtype : DTYPE_F32;
			top_k = MAX(top_k, segment->top_k);
		}
		row += segment->rows;
		slot += (size_t)segment->rows * segment->top_k;
	}

	/* A caller's larger K makes for shorter waves, as it does for shorter batches. */
	const uint32_t most = MAX(root_wave_rows(root) * root->layer->top_k / top_k, 1);
	courier->n_waves = DIV_ROUND_UP(courier->n_rows, most);
}

/* Gives the parcel that a slot goes into, or NULL if it adds nothing. */
static struct parcel *parcel_of(const struct root *root, const struct lane *lane, int32_t id)
{
	return (uint32_t)id < root->layer->sizes.experts ? &lane->parcels[root->layer->owners[id]] : NULL;
}

/* Counts the row in each parcel that it is for; and lists it there too, once they have their places. */
static void enter_row(struct root *root, const struct lane *lane, const struct routed_row *row, bool listing)
{
	struct courier *courier = root->courier;
	uint32_t *numbers = (uint32_t *)((char *)courier->pinned.host + lane->numbers);
	struct parcel *parcel;

	for (uint32_t k = 0; k < row->top_k; k++)
		if ((parcel = parcel_of(root, lane, row->ids[k])))
			parcel->slots++;
	for (uint32_t k = 0; k < row->top_k; k++) {
		if (!(parcel = parcel_of(root, lane, row->ids[k])) || parcel->slots == 0)
			continue;
		if (listing) {
			courier->sorted[parcel->first + parcel->rows] = row;
			numbers[parcel->first + parcel->rows] = row->number;
		}
		parcel->rows++;
		parcel->top_k = MAX(parcel->top_k, parcel->slots);
		parcel->slots = 0;
	}
}

/* Returns the rows of all parcels. */
static uint32_t fill_parcels(struct root *root, const struct lane *lane, uint64_t wave)
{
	const struct courier *courier = root->courier;
	const struct routed_row *first = courier->rows + courier->n_rows * wave / courier->n_waves;
	const struct routed_row *end = courier->rows + courier->n_rows * (wave + 1) / courier->n_waves;
	uint32_t total = 0;

	memset(lane->parcels, 0, root->grid.groups * sizeof *lane->parcels);
	for (const struct routed_row *row = first; row < end; row++)
		enter_row(root, lane, row, false);
	for (struct parcel *parcel = lane->parcels; parcel < lane->parcels + root->grid.groups; parcel++) {
		parcel->first = total;
		total += parcel->rows;
		parcel->rows = 0;
	}
	for (const struct routed_row *row = first; row < end; row++)
		enter_row(root, lane, row, true);
	return total;
}

/* ---- Waves ---- */

static const struct parcel *parcel_for(const struct root *root, const struct lane *lane, uint32_t rank)
{
	return &lane->parcels[rank / root->grid.slices];
}

static struct wave *wave_for(const struct courier *courier, const struct lane *lane, uint32_t rank)
{
	return (struct wave *)((char *)courier->pinned.host + lane->waves + rank * MAX_WAVE_SIZE);
}

static uint64_t input_bytes(const struct root *root, uint64_t rows)
{
	return rows * root->layer->sizes.expert_hidden * dtype_size(root->courier->dtype);
}

static uint64_t sum_bytes(const struct root *root, uint64_t rows)
{
	return rows * root->layer->sizes.expert_hidden * sizeof(float);
}

static void write_wave(struct root *root, const struct lane *lane, uint32_t rank, bool more)
{
	const struct courier *courier = root->courier;
	const struct parcel *parcel = parcel_for(root, lane, rank);
	struct wave *wave = wave_for(courier, lane, rank);
	uint64_t slots = 0;

	*wave = (struct wave){
		root->layer->holders[rank].handle, parcel->rows, parcel->top_k, courier->dtype, courier->adapted, more
	};

	int32_t *ids = (int32_t *)((char *)wave + wave_ids_at(wave));
	float *weights = (float *)((char *)wave + wave_weights_at(wave));

	for (uint32_t i = 0; i < parcel->rows; i++, ids += parcel->top_k, weights += parcel->top_k) {
		const struct routed_row *row = courier->sorted[parcel->first + i];
		uint32_t n = 0;

		for (uint32_t k = 0; k < row->top_k; k++) {
			if (parcel_of(root, lane, row->ids[k]) == parcel) {
				ids[n] = root->layer->local_ids[row->ids[k]];
				weights[n++] = row->weights[k * courier->batch->weight_step];
			}
		}
		for (slots += n; n < parcel->top_k; n++) {
			ids[n] = EXPERT_NONE;
			weights[n] = 0;
		}
		if (wave->adapted)
			wave->adapters[i] = row->adapter ? row->adapter->holders[rank].handle : NULL;
	}
	root->stats[rank].rows += parcel->rows;
	root->stats[rank].slots += slots;
}

static void send_wave(struct root *root, const struct lane *lane, uint32_t rank)
{
	const struct parcel *parcel = parcel_for(root, lane, rank);
	struct wave *wave = wave_for(root->courier, lane, rank);
	struct delivery *d = &lane->deliveries[rank];
	const struct stage *stage = root->layer->stage;
	const struct message inputs = { rank, TAG_INPUTS,
					stage_pointer(stage, lane->inputs + input_bytes(root, parcel->first)),
					input_bytes(root, parcel->rows) };
	const struct message sums = { rank, TAG_SUMS, stage_pointer(stage, d->sums), sum_bytes(root, parcel->rows) };

	link_receive(root->link, &d->outcome, (struct message){ rank, TAG_OUTCOME, &d->result, sizeof d->result });
	link_receive(root->link, &d->sums_transfer, sums);
	link_send(root->link, &d->wave, (struct message){ rank, TAG_WAVE, wave, wave_size(wave) });
	link_send(root->link, &d->inputs, inputs);
	root->stats[rank].transferred_bytes += wave_size(wave) + inputs.size + sums.size;
}

static void move_rows(struct root *root, size_t n)
{
	struct courier *courier = root->courier;
	struct error failure;

	if (n && courier->failure.code == 0) {
		failure.code = root->trunk->ops->move_rows(root->trunk, courier->moves, n, &failure);
		root_note_failure(root, 0, &failure, &courier->failure);
	}
}

/* A wave that would overrun the stage fails the batch, and goes out empty. Returns the rows that are left. */
static uint32_t fit_parcels(struct root *root, const struct lane *lane, uint32_t total, uint64_t room)
{
	const struct arena sums = { .size = room, .used = sum_bytes(root, total) * root->grid.slices };
	struct error failure;

	if (arena_check(&sums, "the rows for other ranks", &failure) == 0)
		return total;
	root_note_failure(root, 0, &failure, &root->courier->failure);
	memset(lane->parcels, 0, root->grid.groups * sizeof *lane->parcels);
	return 0;
}

/* In a batch of several waves every rank gets each, if only to hear whether more are to come. */
static void start_wave(struct root *root, uint32_t wave)
{
	struct courier *courier = root->courier;
	struct lane *lane = &courier->lanes[wave % 2];
	const struct stage_layout at = root_stage_layout(root, root->layer->top_k, root->layer->sizes.expert_hidden);
	const uint32_t total = fit_parcels(root, lane, fill_parcels(root, lane, wave), at.room);

	lane->inputs = at.inputs[wave % 2];
	*courier->moves = (struct row_move){
		courier->batch->inputs,
		{ courier->dtype, root->layer->stage->memory.address + lane->inputs, input_bytes(root, 1) },
		courier->pinned.address + lane->numbers,
		total,
		root->layer->sizes.expert_hidden,
	};
	move_rows(root, total > 0);

	uint64_t sums = at.sums[wave % 2];
	for (uint32_t rank = 0; rank < root->n_ranks; rank++) {
		const uint32_t rows = parcel_for(root, lane, rank)->rows;
		struct delivery *d = &lane->deliveries[rank];

		d->takes_part = root->layer->holders[rank].handle && (rows || courier->n_waves > 1);
		d->sums = sums;
		sums += sum_bytes(root, rows);
		if (d->takes_part)
			write_wave(root, lane, rank, wave + 1 < courier->n_waves);
		if (d->takes_part && rank)
			send_wave(root, lane, rank);
	}
}

static void finish_sending(struct root *root, const struct lane *lane)
{
	for (struct delivery *d = lane->deliveries + 1; d < lane->deliveries + root->n_ranks; d++) {
		if (d->takes_part) {
			link_wait_eagerly(root->link, &d->wave, NULL);
			link_wait_eagerly(root->link, &d->inputs, NULL);
		}
	}
}

static void collect(struct root *root, const struct lane *lane, uint32_t rank)
{
	struct courier *courier = root->courier;
	struct delivery *d = &lane->deliveries[rank];

	if (rank) {
		link_wait(root->link, &d->outcome, NULL);
		if (link_wait_eagerly(root->link, &d->sums_transfer, &courier->failure) < 0)
			return;
	}
	root->stats[rank].busy_ns += d->result.busy_ns;
	root_note_failure(root, rank, &d->result.failure, &courier->failure);
}

static void finish_wave(struct root *root, uint32_t wave)
{
	struct courier *courier = root->courier;
	const struct lane *lane = &courier->lanes[wave % 2];
	const uint64_t stage = root->layer->stage->memory.address;
	size_t n = 0;

	if (courier->n_waves == 1)
		finish_sending(root, lane);
	if (lane->deliveries->takes_part)
		share_run(&root->share, wave_for(courier, lane, 0), courier->pinned.address + lane->waves,
			  stage + lane->inputs, stage + lane->deliveries->sums, &lane->deliveries->result);
	finish_sending(root, lane);
	for (uint32_t rank = 0; rank < root->n_ranks; rank++) {
		const struct parcel *parcel = parcel_for(root, lane, rank);

		if (lane->deliveries[rank].takes_part)
			collect(root, lane, rank);
		if (parcel->rows)
			courier->moves[n++] = (struct row_move){
				courier->batch->sums,
				{ DTYPE_F32, stage + lane->deliveries[rank].sums, sum_bytes(root, 1) },
				courier->pinned.address + lane->numbers + parcel->first * sizeof(uint32_t),
				parcel->rows,
				root->layer->sizes.expert_hidden,
				.add = true,
			};
	}
	move_rows(root, n);
}

int courier_run(struct exchange *exchange, const struct routed_batch *batch, struct error *err)
{
	struct root *root = container_of(exchange, struct root, exchange);
	struct courier *courier = root->courier;

	plan_batch(root, batch);
	link_hurry(root->link, courier->n_waves > 1);
	for (uint32_t wave = 0; wave <= courier->n_waves; wave++) {
		if (wave < courier->n_waves)
			start_wave(root, wave);
		if (wave > 0)
			finish_wave(root, wave - 1);
	}
	link_hurry(root->link, false);
	if (courier->failure.code && err)
		*err = courier->failure;
	return courier->failure.code;
}

/* ---- Memory ---- */

int courier_open(struct root *root, struct error *err)
{
	const size_t ranks = root->n_ranks, listed = root->grid.groups * (size_t)WAVE_ROWS;
	const size_t lane_size = ranks * MAX_WAVE_SIZE + listed * sizeof(uint32_t);
	struct courier *courier = root->courier = calloc(1, sizeof *courier);

	if (!courier)
		return error_no_memory(err);
	courier->rows = calloc(root->max_rows, sizeof *courier->rows);
	courier->sorted = calloc(listed, sizeof(struct routed_row *));
	courier->moves = calloc(ranks, sizeof *courier->moves);

	bool whole = courier->rows && courier->sorted && courier->moves;
	for (size_t i = 0; i < 2; i++) {
		struct lane *lane = &courier->lanes[i];

		lane->parcels = calloc(root->grid.groups, sizeof *lane->parcels);
		lane->deliveries = calloc(ranks, sizeof *lane->deliveries);
		lane->waves = i * lane_size;
		lane->numbers = lane->waves + ranks * MAX_WAVE_SIZE;
		whole &= lane->parcels && lane->deliveries;
	}
	return whole ? pin_new(root->trunk, 2 * lane_size, &courier->pinned, err) : error_no_memory(err);
}

void courier_close(struct root *root)
{
	struct courier *courier = root->courier;

	if (!courier)
		return;
	pin_free(root->trunk, &courier->pinned);
	for (size_t i = 0; i < 2; i++) {
		free(courier->lanes[i].parcels);
		free(courier->lanes[i].deliveries);
	}
	free(courier->rows);
	free(courier->sorted);
	free(courier->moves);
	free(courier);
}
