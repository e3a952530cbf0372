/* The stages that sort a batch's entries by expert and multiply them. */
#include "kernels/cpu/stages.h"

/* Threads finish a stage within one task of each other. */
#define TASKS_PER_THREAD 64

/* More output than this would leave the caches before it is summed, and push weights and inputs out as it went. */
#define CACHED_OUTPUT_BYTES (8 << 20)

static uint32_t nodes_of(const struct member *member)
{
	return batch_of(member)->layer->target.nodes;
}

/* Into how many tasks to cut each node's share of each of several GEMMs. */
static uint32_t count_pieces(const struct member *member, uint32_t gemms)
{
	return member->count > 1 ? DIV_ROUND_UP(member->count * TASKS_PER_THREAD, MAX(gemms, 1) * nodes_of(member)) : 1;
}

/* ---- Sorting ---- */

static void add_jobs(struct cpu_batch *batch, const struct packed_experts *experts, uint32_t expert, uint32_t first,
		     uint32_t count)
{
	for (uint32_t jobs = DIV_ROUND_UP(count, GEMM_MAX_ROWS); jobs > 0; jobs--) {
		uint32_t share = DIV_ROUND_UP(count, jobs);

		batch->jobs[batch->n_jobs++] = (struct job){ experts, expert, first, share };
		first += share;
		count -= share;
	}
}

static const struct cpu_adapter *adapter_of(const struct row *row)
{
	const struct backend_adapter *adapter = row->segment->adapters ? row->segment->adapters[row->index] : NULL;

	return adapter ? container_of(adapter, struct cpu_adapter, base) : NULL;
}

static void set_entry(struct cpu_batch *batch, uint32_t entry, float *input, float *middle, float *output,
		      const struct cpu_adapter *adapter)
{
	batch->inputs[entry] = input;
	batch->middles[entry] = middle;
	batch->outputs[entry] = output;
	batch->adapters[entry] = adapter;
	batch->has_adapters |= adapter != NULL;
}

/* Returns the number of entries. */
static uint32_t enter_shared(struct cpu_batch *batch)
{
	const struct packed_experts *shared = &batch->layer->shared;
	uint32_t n = 0;

	for (const struct row *row = batch->rows; row < batch->rows + batch->n_rows; row++) {
		if (!row->shared_out)
			continue;
		set_entry(batch, n, row->shared_in, batch->shared_middles + n * pitch(shared->width), row->shared_out,
			  adapter_of(row));
		n++;
	}
	add_jobs(batch, shared, 0, 0, n);
	return n;
}

/* Leaves each cursor at its expert's first place among the routed entries. */
static void add_routed_jobs(struct cpu_batch *batch, uint32_t first_entry)
{
	const struct packed_experts *routed = &batch->layer->routed;
	uint32_t *cursors = memset(batch->cursors, 0, routed->count * sizeof *cursors);

	for (const struct row *row = batch->rows; row < batch->rows + batch->n_rows; row++)
		for (uint32_t slot = row->first_slot; slot < row->first_slot + row->segment->top_k; slot++)
			if (slot_is_live(batch, row, slot))
				cursors[batch->ids[slot]]++;

	for (uint32_t expert = 0, start = 0; expert < routed->count; expert++) {
		uint32_t count = cursors[expert];

		add_jobs(batch, routed, expert, first_entry + start, count);
		cursors[expert] = start;
		start += count;
	}
}

static void enter_routed(struct cpu_batch *batch, uint32_t first_entry)
{
	const struct cpu_layer *layer = batch->layer;

	add_routed_jobs(batch, first_entry);
	for (const struct row *row = batch->rows; row < batch->rows + batch->n_rows; row++) {
		for (uint32_t slot = row->first_slot; slot < row->first_slot + row->segment->top_k; slot++) {
			if (!slot_is_live(batch, row, slot))
				continue;

			uint32_t n = batch->cursors[batch->ids[slot]]++;
			float *output = slot_row(batch, slot);

			batch->ruled_inputs[first_entry + n] = row->ruled_in;
			set_entry(batch, first_entry + n, layer->weigh_inputs ? output : row->routed_in,
				  batch->routed_middles + n * pitch(layer->routed.width), output, adapter_of(row));
		}
	}
}

static void put_tall_jobs_first(struct job *jobs, uint32_t n)
{
	uint64_t rows = 0;

	for (uint32_t i = 0; i < n; i++)
		rows += jobs[i].count;
	for (uint32_t i = 0, tall = 0; i < n; i++) {
		const struct job job = jobs[i];

		if ((uint64_t)job.count * n > rows) {
			jobs[i] = jobs[tall];
			jobs[tall++] = job;
		}
	}
}

static uint32_t find_longest_run(const struct member *member, const struct cpu_batch *batch)
{
	uint64_t total = 0, most = 1;

	for (const struct job *job = batch->jobs; job < batch->jobs + batch->n_jobs; job++) {
		const uint64_t cost = (uint64_t)MAX(job->count, KNEE) * job->experts->width * job->experts->hidden;

		total += cost;
		most = MAX(most, cost);
	}
	return (uint32_t)MAX(total * batch->job_pieces / most / 2 / member->count, 1);
}

/* A stage ends most evenly on small tasks. So the shared expert, which is often the widest, goes first, and then the
 * experts that skewed routing favours. */
void sort_entries(const struct member *member, uint32_t task)
{
	struct cpu_batch *batch = batch_of(member);

	const uint32_t entries = enter_shared(batch), shared_jobs = batch->n_jobs;

	enter_routed(batch, entries);
	put_tall_jobs_first(batch->jobs + shared_jobs, batch->n_jobs - shared_jobs);
	batch->job_pieces = count_pieces(member, batch->n_jobs);
	batch->longest_run = find_longest_run(member, batch);
}

/* ---- Tasks ---- */

/* Some of a matrix's outputs, and perhaps none. */
struct output_range {
	uint32_t first, end;
};

/* What is left of a thread's run of tasks. A stage's tasks go by node, then by GEMM, and then by piece. */
struct task_run {
	uint32_t next, end;
	uint32_t gemms, pieces; /* The stage has so many GEMMs, of so many pieces for each node. */
};

static uint32_t next_gemm(const struct task_run *run)
{
	return run->next / run->pieces % run->gemms;
}

/* Takes all of the run's pieces of that GEMM at once, so that each matrix is read in one stream. */
static struct output_range take_outputs(struct task_run *run, const struct cpu_layer *layer, uint32_t outputs)
{
	const uint32_t width = layer->target.panel_width, share = pack_share(&layer->target, outputs);
	const uint32_t start = run->next / run->pieces / run->gemms * share, panels = share / width;
	const uint64_t first = run->next % run->pieces, end = MIN(first + (run->end - run->next), run->pieces);

	run->next += end - first;
	return (struct output_range){ start + panels * first / run->pieces * width,
				      MIN(start + panels * end / run->pieces * width, outputs) };
}

/* ---- Adapters ---- */

/* Consecutive entries of a job with one adapter, which has an update for the matrix. */
struct update_run {
	uint32_t first; /* within the job */
	struct low_rank_product product;
	float *low_ranks[GEMM_MAX_ROWS];
};

/* Steps to the next run, from a zeroed one at first. */
static bool next_run(const struct cpu_batch *batch, const struct job *job, enum role role, struct update_run *run)
{
	const struct cpu_adapter *const *adapters = batch->adapters + job->first;
	const bool is_shared = job->experts == &batch->layer->shared;
	struct low_rank_product *product = &run->product;

	for (uint32_t i = run->first + product->rows; i < job->count; i++) {
		const struct cpu_adapter *own = adapters[i];

		if (!own ||
		    !adapter_find_update(own, (is_shared ? own->shared : own->routed) + role, job->expert, product))
			continue;

		const enum role maker = product->update->reuses_a ? ROLE_GATE : role;
		run->first = i;
		product->low_ranks = run->low_ranks;
		for (product->rows = 0; i < job->count && adapters[i] == own; i++)
			run->low_ranks[product->rows++] =
				batch->low_ranks + (((size_t)job->first + i) * N_ROLES + maker) * ADAPTER_MAX_RANK;
		return true;
	}
	return false;
}

static float *const *input_of(const struct cpu_batch *batch, const struct job *job, enum role role)
{
	return (role == ROLE_DOWN ? batch->middles : batch->inputs) + job->first;
}

static void multiply_a(const struct cpu_batch *batch, const struct job *job, enum role role)
{
	for (struct update_run run = { 0 }; next_run(batch, job, role, &run);)
		if (!run.product.update->reuses_a)
			batch->family->multiply_by_a(&run.product, input_of(batch, job, role) + run.first);
}

static void add_b(const struct cpu_batch *batch, const struct job *job, enum role role, struct output_range range,
		  float *const *out)
{
	for (struct update_run run = { 0 }; next_run(batch, job, role, &run);)
		batch->family->add_product_of_b(&run.product, range.first, range.end, out + run.first);
}

static void gate_up_a_task(const struct member *member, uint32_t task)
{
	const struct cpu_batch *batch = batch_of(member);

	multiply_a(batch, &batch->jobs[task / 2], task % 2 ? ROLE_UP : ROLE_GATE);
}

static void down_a_task(const struct member *member, uint32_t task)
{
	const struct cpu_batch *batch = batch_of(member);

	multiply_a(batch, &batch->jobs[task], ROLE_DOWN);
}

/* ---- Experts ---- */

static void multiply_role(struct workspace *workspace, const struct job *job, enum role role, struct output_range range,
			  float *const *out)
{
	const struct cpu_batch *batch = workspace->batch;
	const struct packed *weights = layer_array(batch->layer, job->experts->matrices[role]);
	struct gemm gemm = {
		weights + job->expert, range.first, range.end, job->count, input_of(batch, job, role), out
	};

	gemm.bypass_cache = role == ROLE_DOWN && !batch->has_adapters &&
			    (size_t)batch->n_slots * job->experts->hidden * sizeof(float) > CACHED_OUTPUT_BYTES;
	if (batch->layer->rules_once && job->experts == &batch->layer->routed && role != ROLE_DOWN) {
		gemm.in = batch->ruled_inputs + job->first;
		multiply_ruled(batch->family, gemm);
	} else {
		multiply(workspace, gemm);
	}
	if (batch->has_adapters)
		add_b(batch, job, role, range, out);
}

static void run_gate_up(struct workspace *workspace, const struct job *job, struct output_range range)
{
	const struct cpu_batch *batch = workspace->batch;
	const struct cpu_layer *layer = batch->layer;
	float *gates[GEMM_MAX_ROWS], *const *middles = batch->middles + job->first;
	const uint32_t rows = job->count;

	for (uint32_t i = 0; i < rows; i++)
		gates[i] = workspace->gates + i * pitch(job->experts->width);
	if (layer->base.sizes.gated)
		multiply_role(workspace, job, ROLE_GATE, range, gates);
	multiply_role(workspace, job, ROLE_UP, range, middles);
	for (uint32_t i = 0; i < rows; i++)
		batch->family->activate(job->experts == &layer->shared ? &layer->shared_activation : &layer->activation,
					gates[i] + range.first, middles[i] + range.first, range.end - range.first);
}

static void run_jobs(const struct member *member, uint32_t first, uint32_t count, bool down)
{
	struct workspace *workspace = member->context;
	const struct cpu_batch *batch = workspace->batch;

	for (struct task_run run = { first, first + count, batch->n_jobs, batch->job_pieces }; run.next < run.end;) {
		const struct job *job = &batch->jobs[next_gemm(&run)];
		const struct output_range range =
			take_outputs(&run, batch->layer, down ? job->experts->hidden : job->experts->width);

		if (range.first >= range.end)
			continue;
		if (down)
			multiply_role(workspace, job, ROLE_DOWN, range, batch->outputs + job->first);
		else
			run_gate_up(workspace, job, range);
	}
}

static void gate_up_tasks(const struct member *member, uint32_t first, uint32_t count)
{
	run_jobs(member, first, count, false);
}

static void down_tasks(const struct member *member, uint32_t first, uint32_t count)
{
	run_jobs(member, first, count, true);
}

void run_experts(struct member *member)
{
	const struct cpu_batch *batch = batch_of(member);
	const struct task_list tasks = { nodes_of(member), batch->n_jobs * batch->job_pieces, batch->longest_run };
	uint32_t adapted_jobs = batch->has_adapters ? batch->n_jobs : 0;

	team_stage(member, 2 * adapted_jobs, gate_up_a_task);
	team_stage_by_node(member, tasks, gate_up_tasks);
	team_stage(member, adapted_jobs, down_a_task);
	team_stage_by_node(member, tasks, down_tasks);
}

/* ---- Latent projections ---- */

static uint32_t count_projections(const struct member *member)
{
	return DIV_ROUND_UP(batch_of(member)->n_projected, GEMM_MAX_ROWS);
}

static void project(const struct member *member, uint32_t first_task, uint32_t count, bool back)
{
	struct workspace *workspace = member->context;
	const struct cpu_batch *batch = workspace->batch;
	const struct cpu_layer *layer = batch->layer;
	const struct packed *weights = layer_array(layer, back ? layer->from_latent : layer->to_latent);
	float *const *in = back ? batch->projected_latent : batch->projected_x;
	float *const *out = back ? batch->projected_x : batch->projected_latent;
	const uint32_t gemms = count_projections(member);

	for (struct task_run run = { first_task, first_task + count, gemms, count_pieces(member, gemms) };
	     run.next < run.end;) {
		const uint32_t first = next_gemm(&run) * GEMM_MAX_ROWS;
		const uint32_t rows = MIN(batch->n_projected - first, GEMM_MAX_ROWS);
		const struct output_range range = take_outputs(&run, layer, weights->outputs);

		if (range.first < range.end)
			multiply(workspace,
				 (struct gemm){ weights, range.first, range.end, rows, in + first, out + first });
	}
}

static void to_latent_tasks(const struct member *member, uint32_t first, uint32_t count)
{
	project(member, first, count, false);
}

static void from_latent_tasks(const struct member *member, uint32_t first, uint32_t count)
{
	project(member, first, count, true);
}

void project_latent(struct member *member, bool back)
{
	const uint32_t gemms = count_projections(member);
	const struct task_list tasks = { nodes_of(member), gemms * count_pieces(member, gemms), UINT32_MAX };

	team_stage_by_node(member, tasks, back ? from_latent_tasks : to_latent_tasks);
}
