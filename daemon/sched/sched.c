#include "daemon/sched/sched.h"

#include "common/util.h"
#include "daemon/sched/convoy.h"

/* A batch ends at about this many times the knee. Reading the weights again is then a small part of its cost. */
#define CHUNK_KNEES 12

/* A job with less arithmetic than this is quick whatever the knee, since a batch's overhead is then what counts. */
#define QUICK_FLOP 1e8

/* A batch is queued this long, and an eighth of the running one's cost, before that should end. The first part covers
 * the wake-ups and the launches, and the second an estimate that is too high. */
#define AHEAD_NS (100 * NS_PER_US)
#define AHEAD_SHARE 0.125

/* Part of a queued batch's cost is hidden, so it teaches the cost model nothing. One batch in this many therefore
 * starts on an idle device. */
#define BATCHES_PER_LESSON 32

void sched_init(struct sched *sched, uint32_t max_rows, bool merge)
{
	*sched = (struct sched){ .max_rows = max_rows, .merge = merge };
	TAILQ_INIT(&sched->models);
	TAILQ_INIT(&sched->bulk.clients);
}

void sched_add_model(struct sched *sched, struct sched_model *model, bool shares_device)
{
	*model = (struct sched_model){ .shares_device = shares_device, .step = 1 };
	TAILQ_INIT(&model->lane.clients);
	TAILQ_INSERT_TAIL(&sched->models, model, link);
}

void sched_remove_model(struct sched *sched, struct sched_model *model)
{
	while (!TAILQ_EMPTY(&model->lane.clients))
		convoy_forget(TAILQ_FIRST(&model->lane.clients));
	if (sched->owner == &model->lane)
		sched->owner = NULL;
	TAILQ_REMOVE(&sched->models, model, link);
}

void sched_add_queue(struct sched_model *model, struct sched_queue *queue, struct cost_shape shape, uint32_t max_slots)
{
	double knee_slots = MAX((double)shape.experts * shape.knee, QUICK_FLOP / shape.slot_flop);

	*queue = (struct sched_queue){
		.model = model,
		.shape = shape,
		.max_slots = max_slots,
		.chunk_slots = (uint32_t)MIN(CHUNK_KNEES * knee_slots, max_slots),
		.quick_slots = (uint32_t)MIN(knee_slots, max_slots),
	};
	TAILQ_INIT(&queue->quick);
	TAILQ_INIT(&queue->bulk);
	model->n_layers++;
}

void sched_client_init(struct sched_client *client, struct sched_pauses *pauses)
{
	*client = (struct sched_client){ pauses };
	TAILQ_INIT(&client->quick);
	TAILQ_INIT(&client->bulk);
}

void sched_client_leave(struct sched_client *client)
{
	convoy_forget(client);
}

/* ---- Jobs ---- */

static uint64_t slots_of(const struct sched_job *job, uint32_t rows)
{
	return (uint64_t)rows * job->top_k;
}

/* Puts the job behind its client's jobs of the same or a higher priority. */
static void line_up(struct sched_job *job)
{
	struct sched_jobs *jobs = job->bulk ? &job->client->bulk : &job->client->quick;
	struct sched_job *ahead = TAILQ_LAST(jobs, sched_jobs);

	while (ahead && ahead->priority < job->priority)
		ahead = TAILQ_PREV(ahead, sched_jobs, client_link);
	if (ahead)
		TAILQ_INSERT_AFTER(jobs, ahead, job, client_link);
	else
		TAILQ_INSERT_HEAD(jobs, job, client_link);
}

void sched_add(struct sched *sched, struct sched_job *job, uint64_t now)
{
	struct sched_client *client = job->client;
	struct sched_queue *queue = job->queue;
	uint64_t quick_slots = client->quick_slots + slots_of(job, job->rows);

	/* Many small jobs at once are as much in the way as a large one. */
	job->bulk = job->rows > sched->max_rows || quick_slots > queue->quick_slots;
	job->rows_issued = 0;
	if (job->bulk && TAILQ_EMPTY(&client->bulk)) {
		client->bulk_pass =
			client->bulk_pass > 0 ? MAX(client->bulk_pass, sched->bulk_pass) : sched->bulk_clock;
		TAILQ_INSERT_TAIL(&sched->bulk.clients, client, bulk_link);
	}
	line_up(job);
	sched->waiting_jobs++;
	TAILQ_INSERT_TAIL(job->bulk ? &queue->bulk : &queue->quick, job, queue_link);
	if (job->bulk) {
		client->bulk_jobs++;
		/* The client leaves its convoy, or the convoy would delay this job to wait for that very client. */
		if (!client->overlaps && !client->quick_slots)
			convoy_forget(client);
		return;
	}
	client->quick_slots = quick_slots;
	client->overlaps = client->bulk_jobs > 0;
	if (job == TAILQ_FIRST(&client->quick))
		convoy_place(client, now);
}

static void dequeue(struct sched *sched, struct sched_job *job, uint64_t now)
{
	struct sched_client *client = job->client;
	bool first = job == TAILQ_FIRST(&client->quick);

	sched->waiting_jobs--;
	TAILQ_REMOVE(job->bulk ? &job->queue->bulk : &job->queue->quick, job, queue_link);
	TAILQ_REMOVE(job->bulk ? &client->bulk : &client->quick, job, client_link);
	if (job->bulk && TAILQ_EMPTY(&client->bulk))
		TAILQ_REMOVE(&sched->bulk.clients, client, bulk_link);
	if (first && !TAILQ_EMPTY(&client->quick))
		convoy_place(client, now);
}

void sched_withdraw(struct sched *sched, struct sched_job *job, uint64_t now)
{
	if (job->rows_issued < job->rows)
		dequeue(sched, job, now);
	job->rows_issued = job->rows;
}

void sched_remove(struct sched *sched, struct sched_job *job, uint64_t now)
{
	sched_withdraw(sched, job, now);
	if (job->bulk)
		job->client->bulk_jobs--;
	else
		job->client->quick_slots -= slots_of(job, job->rows);
}

/* ---- Cutting a batch ---- */

/* Returns the size of the job's next chunk. Chunks are equal, so that no short last one reads all of the weights for a
 * few rows. */
static uint32_t chunk_rows(const struct sched_job *job)
{
	uint32_t left = job->rows - job->rows_issued, chunk = job->queue->chunk_slots;
	uint64_t n_chunks = MAX((slots_of(job, left) + chunk / 2) / chunk, 1);

	return chunk == job->queue->max_slots ? MIN(left, chunk / job->top_k) : (uint32_t)DIV_ROUND_UP(left, n_chunks);
}

/* Adds as many of the job's rows as fit. Returns false if none do. */
static bool add_part(struct sched *sched, struct sched_batch *batch, struct sched_job *job)
{
	const struct sched_queue *queue = batch->queue;
	uint32_t most_slots = batch->n_parts ? MAX(queue->chunk_slots, batch->slots) : queue->max_slots;
	uint32_t room = MIN(sched->max_rows - batch->rows, (most_slots - batch->slots) / job->top_k);
	uint32_t rows = MIN(chunk_rows(job), room);

	if (rows == 0 || batch->n_parts == (sched->merge ? BATCH_MAX_SEGMENTS : 1))
		return false;
	batch->parts[batch->n_parts++] = (struct sched_part){ job, job->rows_issued, rows };
	batch->rows += rows;
	batch->slots += rows * job->top_k;
	batch->loads += job_loads(job, rows);
	batch->clients += job->client->last_batch != sched->batches;
	job->client->last_batch = sched->batches;
	return true;
}

static void add_others(struct sched *sched, struct sched_batch *batch, struct sched_jobs *jobs)
{
	struct sched_job *job;

	TAILQ_FOREACH (job, jobs, queue_link)
		if (job != batch->parts[0].job && !add_part(sched, batch, job))
			break;
}

/* Lets the client's other bulk jobs have a turn. */
static void rotate(struct sched_job *job)
{
	TAILQ_REMOVE(&job->client->bulk, job, client_link);
	line_up(job);
}

static void issue(struct sched *sched, const struct proposal *proposal, struct sched_batch *batch, uint64_t now)
{
	struct sched_queue *queue = proposal->job->queue;

	sched->batches++;
	batch->queue = queue;
	batch->rows = batch->slots = batch->loads = batch->clients = 0;
	batch->n_parts = 0;
	batch->is_ahead = sched->next_owner;
	batch->bulk_weight = sched->bulk_weight;

	/* Quick jobs would wait for a bulk batch anyway, so they take what room it leaves. The reverse would delay
	 * them. */
	add_part(sched, batch, proposal->job);
	add_others(sched, batch, &queue->quick);
	if (proposal->job->bulk) {
		add_others(sched, batch, &queue->bulk);
		sched->bulk_pass = MAX(sched->bulk_pass, proposal->job->client->bulk_pass);
		sched->bulk_clock = MAX(sched->bulk_clock, sched->bulk_pass);
	}

	convoy_start(proposal, batch, now);
	batch->step = queue->model->step;
	for (const struct sched_part *part = batch->parts; part < batch->parts + batch->n_parts; part++) {
		if (part->job->bulk)
			rotate(part->job);
		part->job->rows_issued += part->rows;
		if (part->job->rows_issued == part->job->rows)
			dequeue(sched, part->job, now);
	}
}

/* ---- Sharing the device ---- */

/* Proposes a job of the bulk client that has had the least time. */
static struct proposal bulk_proposal(struct sched *sched)
{
	struct proposal proposal = { .lane = &sched->bulk };
	const struct sched_client *client;

	sched->bulk_weight = 0;
	TAILQ_FOREACH (client, &sched->bulk.clients, bulk_link) {
		struct sched_job *job = TAILQ_FIRST(&client->bulk);

		sched->bulk_weight += priority_weight(job->priority);
		proposal.weight = MAX(proposal.weight, priority_weight(job->priority));
		if (!proposal.job || client->bulk_pass < proposal.job->client->bulk_pass)
			proposal.job = job;
	}
	if (proposal.job) {
		const struct sched_queue *queue = proposal.job->queue;

		proposal.cost_ns = cost_ns(&queue->model->cost,
					   cost_work(&queue->shape, job_loads(proposal.job, chunk_rows(proposal.job))));
	}
	return proposal;
}

/* The best proposal of the lanes that have work, and the best of those that only expect some. */
struct best_proposals {
	struct proposal ready, expecting;
};

static void consider(const struct sched *sched, struct best_proposals *best, struct proposal proposal, uint64_t now)
{
	struct proposal *slot = proposal.job ? &best->ready : &best->expecting;

	proposal.lane->pass = MAX(proposal.lane->pass, sched->pass);
	if ((proposal.job || proposal.hold_ns > now) && (!slot->lane || proposal.lane->pass <= slot->lane->pass))
		*slot = proposal;
}

/* A lane that is owed time keeps the device through its clients' pauses, if one batch for each of the other lane's
 * would leave it less than its share. */
static const struct proposal *winner(const struct best_proposals *best, uint64_t now)
{
	const struct proposal *ready = &best->ready, *expecting = &best->expecting;

	if (!expecting->lane || expecting->lane->pass >= ready->lane->pass)
		return ready;

	double share = expecting->weight / (expecting->weight + ready->weight);
	return expecting->due_ns < now + (uint64_t)(share * ready->cost_ns) ? expecting : ready;
}

static void charge_owner(struct sched *sched, uint64_t now)
{
	if (sched->owner)
		sched->owner->pass += (double)(now - sched->owned_ns) / sched->owner_weight;
	sched->owned_ns = now;
}

/* A NULL proposal leaves the device to nobody. */
static void hand_over(struct sched *sched, const struct proposal *proposal, uint64_t now)
{
	charge_owner(sched, now);
	sched->owner = proposal ? proposal->lane : NULL;
	if (proposal) {
		sched->owner_weight = proposal->weight;
		sched->pass = proposal->lane->pass;
	}
}

static struct best_proposals ask_lanes(struct sched *sched, uint64_t now)
{
	struct best_proposals best = { 0 };
	struct sched_model *model;

	consider(sched, &best, bulk_proposal(sched), now);
	TAILQ_FOREACH (model, &sched->models, link)
		consider(sched, &best, convoy_propose(model, sched->merge, now), now);
	return best;
}

bool sched_next(struct sched *sched, uint64_t now, struct sched_batch *ret, uint64_t *ret_wake_ns)
{
	hand_over(sched, NULL, now);

	const struct best_proposals best = ask_lanes(sched, now);
	*ret_wake_ns = NEVER;
	if (!best.ready.job)
		return false;

	const struct proposal *proposal = winner(&best, now);
	if (proposal->hold_ns > now) {
		hand_over(sched, proposal, now);
		*ret_wake_ns = proposal->hold_ns;
		return false;
	}
	hand_over(sched, &best.ready, now);
	sched->started_ns = now;
	issue(sched, &best.ready, ret, now);
	return true;
}

/* The lanes answer as if the running batch had just ended. So a convoy that would wait for its members still does. */
bool sched_next_ahead(struct sched *sched, const struct sched_batch *running, uint64_t now, struct sched_batch *ret,
		      uint64_t *ret_wake_ns)
{
	struct sched_model *model = running->queue->model;
	const uint64_t stepped_ns = model->stepped_ns;
	const double running_ns = cost_ns(&model->cost, cost_work(&running->queue->shape, running->loads));
	const uint64_t due_ns = sched->started_ns + (uint64_t)((1 - AHEAD_SHARE) * running_ns);

	*ret_wake_ns = NEVER;
	if (!sched->waiting_jobs || running_ns == 0 || sched->batches % BATCHES_PER_LESSON == 0)
		return false;
	if (now + AHEAD_NS < due_ns) {
		*ret_wake_ns = due_ns - AHEAD_NS;
		return false;
	}
	charge_owner(sched, now);
	convoy_finish(running, now);

	const struct best_proposals best = ask_lanes(sched, now);
	convoy_take_back_finish(running, stepped_ns);
	if (!best.ready.job || winner(&best, now)->hold_ns > now)
		return false;
	/* Among one model's quick clients, an early choice lets those outside the convoy keep their lead. */
	if (sched->merge && best.ready.lane == sched->owner && best.ready.lane != &sched->bulk)
		return false;
	sched->next_owner = best.ready.lane;
	sched->next_weight = best.ready.weight;
	issue(sched, &best.ready, ret, now);
	return true;
}

/* Divides a batch's time among its bulk jobs by their slots. */
static void charge_bulk(struct sched *sched, const struct sched_batch *batch, double batch_ns)
{
	for (const struct sched_part *part = batch->parts; part < batch->parts + batch->n_parts; part++) {
		const struct sched_job *job = part->job;
		double part_ns = batch_ns * (double)slots_of(job, part->rows) / batch->slots;

		if (!job->bulk)
			continue;
		job->client->bulk_pass += part_ns / priority_weight(job->priority);
		sched->bulk_clock += part_ns / batch->bulk_weight;
	}
}

void sched_finish(struct sched *sched, const struct sched_batch *batch, uint64_t now)
{
	struct sched_queue *queue = batch->queue;
	double batch_ns = (double)(now - sched->started_ns);

	if (!batch->is_ahead)
		cost_learn(&queue->model->cost, cost_work(&queue->shape, batch->loads), batch_ns);
	charge_bulk(sched, batch, batch_ns);
	convoy_finish(batch, now);
	if (sched->next_owner) {
		hand_over(sched, &(struct proposal){ sched->next_owner, sched->next_weight }, now);
		sched->next_owner = NULL;
		sched->started_ns = now;
	}
}
