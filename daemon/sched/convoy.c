#include "daemon/sched/convoy.h"

#include <math.h>

#include "common/util.h"

/* A round is the time that it takes to run each client by itself. A client outside the convoy gets one turn in this
 * many rounds. With a turn in every round it would keep pace with the convoy, which would never catch up with it. */
#define ROUNDS_PER_TURN 2
/* A client may save up this many turns, so that one which has missed a step can rejoin at once. */
#define SAVED_TURNS 2

/* Clients that keep to different layers never meet. So once the convoy has gone CHASE_LAPS times through the layers
 * without gaining a client, it loses its precedence for the rest of the period. */
#define CHASE_LAPS 4
#define CHASE_PERIOD_LAPS 32

/* A summary of the clients in a lane. */
struct survey {
	const struct sched_client *waiter; /* any client that waits, or NULL */
	double weight;			   /* the highest weight of a client */
	double round_ns;		   /* the time to run each client by itself, multiplied by its weight */
	double together_ns;		   /* the time to run them all in one batch */
	double gain_ns;			   /* what one batch for all saves over one for each */

	/* These describe the members of the convoy that have yet to come back. */
	double absent_weight, heaviest_absent;
	uint64_t shortest_pause_ns;
	uint64_t due_ns;     /* Time at which the first of them is expected back. */
	uint64_t give_up_ns; /* Time until which the lane's waiting clients may be held for the last of them. */
	/* Time until which other lanes may be held. It comes before give_up_ns if a member stays on another device. */
	uint64_t release_ns;
};

/* The waiting client that is best by each of four measures. */
struct candidates {
	/* A client at the layer where most of the convoy waits; NULL if no member waits. */
	const struct sched_client *head;
	/* A client at the layer where most clients wait; NULL if all of them are new. */
	const struct sched_client *crowded;
	/* The client whose wait so far, multiplied by its weight, is longest. */
	const struct sched_client *urgent;
	/* The client whose next turn is due first. */
	const struct sched_client *owed;
};

static struct sched_job *job_of(const struct sched_client *client)
{
	return TAILQ_FIRST(&client->quick);
}

static struct queue_totals *totals_of(const struct sched_client *client)
{
	return &job_of(client)->queue->totals;
}

static bool is_member(const struct sched_client *client)
{
	return client->step == client->model->step;
}

/* ---- Clients ---- */

static void note_pause(struct sched_pauses *pauses, uint64_t pause_ns)
{
	uint64_t sorted[SCHED_PAUSES] = { 0 };

	pauses->recent[pauses->count++ % SCHED_PAUSES] = pause_ns;

	size_t n = MIN(pauses->count, SCHED_PAUSES);
	for (size_t i = 0, at; i < n; i++) {
		for (at = i; at > 0 && sorted[at - 1] > pauses->recent[i]; at--)
			sorted[at] = sorted[at - 1];
		sorted[at] = pauses->recent[i];
	}
	pauses->median_ns = sorted[(n - 1) / 2];
}

void convoy_forget(struct sched_client *client)
{
	if (client->model)
		TAILQ_REMOVE(&client->model->lane.clients, client, link);
	client->model = NULL;
	client->step = 0;
}

void convoy_place(struct sched_client *client, uint64_t now)
{
	const struct sched_job *job = job_of(client);

	if (client->model != job->queue->model) {
		convoy_forget(client);
		client->model = job->queue->model;
		TAILQ_INSERT_TAIL(&client->model->lane.clients, client, link);
	}
	/* A new client has saved no turns, and renews the chase only when it comes back. Otherwise it would pay to
	 * reconnect for each request. */
	if (!client->waiting_ns)
		client->turn_ns = (double)now;
	if (client->pauses->since_ns && !client->pauses->count)
		client->model->fruitless_steps = 0;
	if (client->pauses->since_ns)
		note_pause(client->pauses, now - client->pauses->since_ns);
	client->answered_ns = client->pauses->since_ns = 0;
	client->waiting_ns = now;
	client->weight = priority_weight(job->priority);
	client->loads = job_loads(job, job->rows);
	client->work = cost_work(&job->queue->shape, client->loads);
}

/* A client whose deadline would pass during its usual wait gets its whole share. */
static double turn_interval(const struct sched_client *client, double round_ns)
{
	double fair_ns = round_ns / client->weight, usual_ns = ROUNDS_PER_TURN * fair_ns;

	return (double)job_of(client)->deadline_ns < (double)client->waiting_ns + 2 * usual_ns ? fair_ns : usual_ns;
}

/* The convoy has turns too, or costs that were underestimated would let the others' turns take all of the time. */
static double next_turn(const struct sched_client *client, double round_ns, uint64_t now)
{
	double interval = turn_interval(client, round_ns);

	if (totals_of(client)->convoy_weight > 0)
		return (double)client->waiting_ns + interval;
	return fmax(client->turn_ns, (double)now - SAVED_TURNS * interval) + interval;
}

/* ---- Surveying the lane ---- */

/* Forgets the clients that neither wait nor are expected, and clears the totals. */
static void prune_lane(struct sched_model *model)
{
	for (struct sched_client *client = TAILQ_FIRST(&model->lane.clients), *next; client; client = next) {
		next = TAILQ_NEXT(client, link);
		if (job_of(client))
			*totals_of(client) = (struct queue_totals){ .hold_limit_ns = NEVER };
		else if (!is_member(client) || !client->answered_ns || !client->pauses->count)
			convoy_forget(client);
	}
}

static void count_waiting(const struct sched_client *client)
{
	struct queue_totals *totals = totals_of(client);

	totals->weight += client->weight;
	totals->convoy_weight += is_member(client) ? client->weight : 0;
	totals->loads += client->loads;
	totals->latest_ns = MAX(totals->latest_ns, client->waiting_ns);
	totals->hold_limit_ns = MIN(totals->hold_limit_ns, client->waiting_ns / 2 + job_of(client)->deadline_ns / 2);
}

/* A client that is busy on another device may be back after its next pause, so it counts as having just begun that. */
static void count_absent(struct survey *survey, const struct sched_client *client, double alone_ns, uint32_t n_layers,
			 uint64_t now)
{
	const uint64_t pause_ns = client->pauses->median_ns, grace_ns = 2 * pause_ns + (uint64_t)alone_ns;
	const uint64_t since_ns = client->pauses->since_ns ? client->pauses->since_ns : now;
	const uint64_t lap_end_ns = client->answered_ns + (uint64_t)(n_layers * alone_ns);

	survey->absent_weight += client->weight;
	survey->heaviest_absent = fmax(survey->heaviest_absent, client->weight);
	survey->shortest_pause_ns = MIN(survey->shortest_pause_ns, pause_ns);
	survey->due_ns = MIN(survey->due_ns, since_ns + pause_ns);
	survey->give_up_ns = MAX(survey->give_up_ns, since_ns + grace_ns);
	survey->release_ns = MAX(survey->release_ns, MIN(since_ns, lap_end_ns) + grace_ns);
}

static struct survey take_survey(struct sched_model *model, uint64_t now)
{
	struct survey survey = { .shortest_pause_ns = NEVER, .due_ns = NEVER };
	const struct sched_client *client;
	double loads = 0, apart_ns = 0;

	prune_lane(model);
	TAILQ_FOREACH (client, &model->lane.clients, link) {
		double alone_ns = cost_ns(&model->cost, client->work);

		survey.weight = fmax(survey.weight, client->weight);
		survey.round_ns += alone_ns * client->weight;
		apart_ns += alone_ns;
		loads += client->loads;
		if (job_of(client)) {
			count_waiting(client);
			survey.waiter = client;
		} else {
			count_absent(&survey, client, alone_ns, model->n_layers, now);
		}
	}
	if (survey.waiter)
		survey.together_ns = cost_ns(&model->cost, cost_work(&job_of(survey.waiter)->queue->shape, loads));
	survey.gain_ns = apart_ns - survey.together_ns;
	return survey;
}

struct maximum {
	const struct sched_client **winner;
	double best;
};

static void keep_if_better(struct maximum *maximum, const struct sched_client *client, double merit)
{
	if (merit <= maximum->best)
		return;
	*maximum->winner = client;
	maximum->best = merit;
}

static struct candidates compare_clients(const struct survey *survey, uint64_t now)
{
	struct candidates candidates = { NULL, NULL, survey->waiter, survey->waiter };
	struct maximum head = { &candidates.head }, crowded = { &candidates.crowded }, urgent = { &candidates.urgent };
	struct maximum owed = { &candidates.owed, -INFINITY };
	const struct sched_client *client;

	TAILQ_FOREACH (client, &survey->waiter->model->lane.clients, link) {
		if (!job_of(client))
			continue;
		keep_if_better(&head, client, totals_of(client)->convoy_weight);
		if (client->pauses->count) /* a client that has never come back is not likely to lead a convoy */
			keep_if_better(&crowded, client, totals_of(client)->weight);
		keep_if_better(&urgent, client, client->weight * (double)(now - client->waiting_ns + 1));
		keep_if_better(&owed, client, -next_turn(client, survey->round_ns, now));
	}
	return candidates;
}

/* ---- Deciding ---- */

static struct proposal serve(const struct sched_client *client, enum run_kind kind)
{
	struct sched_job *job = job_of(client);
	double work = cost_work(&job->queue->shape, job->queue->totals.loads);

	return (struct proposal){ .job = job, .kind = kind, .cost_ns = cost_ns(&client->model->cost, work) };
}

/* Clients that are in step all pause at once, and the device stands idle. When they are apart, it works for one while
 * the others pause. */
static bool pays_to_wait(const struct survey *survey)
{
	return (double)survey->shortest_pause_ns < survey->gain_ns;
}

/* Some of the convoy is back, and may wait for the rest. k clients that take a step in time T lose by waiting longer
 * than T / k for one more. */
static struct proposal gather(const struct sched_client *head, const struct survey *survey)
{
	const struct queue_totals *totals = totals_of(head);
	struct proposal proposal = serve(head, RUN_STEP);
	uint64_t stepped_ns = head->model->stepped_ns, latest_ns = MAX(totals->latest_ns, stepped_ns);
	double step_ns = (double)(latest_ns - stepped_ns) + proposal.cost_ns;
	double worth_ns = step_ns * survey->heaviest_absent / totals->weight;
	uint64_t until_ns = latest_ns + (uint64_t)fmin(worth_ns, fmin(survey->gain_ns, survey->together_ns));

	until_ns = MIN(until_ns, totals->hold_limit_ns);
	if (survey->due_ns < until_ns && (pays_to_wait(survey) || head->model->shares_device))
		proposal.hold_ns = until_ns;
	return proposal;
}

/* No member of the convoy is back. Other work would delay them, and advance clients that the convoy is trying to catch.
 */
static struct proposal await(const struct sched_client *urgent, const struct survey *survey, uint64_t now)
{
	const struct sched_model *model = urgent->model;
	bool chasing = model->fruitless_steps % (CHASE_PERIOD_LAPS * model->n_layers) < CHASE_LAPS * model->n_layers;
	bool lost = (double)(now - model->stepped_ns) > model->n_layers * survey->together_ns;

	if (!chasing || lost)
		return serve(urgent, RUN_STEP);

	struct proposal proposal = serve(urgent, RUN_FILLER);
	if (pays_to_wait(survey))
		proposal.hold_ns = MIN(survey->give_up_ns, totals_of(urgent)->hold_limit_ns);
	return proposal;
}

static struct proposal choose(const struct candidates *best, const struct survey *survey, uint64_t now)
{
	double whole_convoy = survey->absent_weight + (best->head ? totals_of(best->head)->convoy_weight : 0);

	if (next_turn(best->owed, survey->round_ns, now) <= (double)now)
		return serve(best->owed, totals_of(best->owed)->convoy_weight > 0 ? RUN_STEP : RUN_TURN);
	if (best->crowded && totals_of(best->crowded)->convoy_weight == 0 &&
	    totals_of(best->crowded)->weight > whole_convoy)
		return serve(best->crowded, RUN_STEP);
	return best->head ? gather(best->head, survey) : await(best->urgent, survey, now);
}

struct proposal convoy_propose(struct sched_model *model, bool merge, uint64_t now)
{
	struct survey survey = take_survey(model, now);
	struct proposal proposal = { .hold_ns = survey.release_ns };

	if (survey.waiter) {
		struct candidates best = compare_clients(&survey, now);

		proposal = merge && survey.gain_ns > 0 ? choose(&best, &survey, now) : serve(best.urgent, RUN_STEP);
	}
	proposal.lane = &model->lane;
	proposal.weight = survey.weight;
	proposal.round_ns = survey.round_ns;
	proposal.due_ns = survey.due_ns;
	return proposal;
}

/* ---- Following the batches ---- */

static void take_step(struct sched_queue *queue, bool grows)
{
	struct sched_model *model = queue->model;
	const struct sched_client *client;
	bool leaves_someone = false;

	TAILQ_FOREACH (client, &model->lane.clients, link)
		leaves_someone |= job_of(client) && job_of(client)->queue != queue;
	model->fruitless_steps = grows ? 0 : model->fruitless_steps + leaves_someone;
	model->step++;
	model->passed = queue;
	model->stepped_ns = NEVER;
}

void convoy_start(const struct proposal *proposal, const struct sched_batch *batch, uint64_t now)
{
	struct sched_model *model = batch->queue->model;
	struct sched_client *served[BATCH_MAX_SEGMENTS];
	size_t n = 0, members = 0;

	for (const struct sched_part *part = batch->parts; part < batch->parts + batch->n_parts; part++)
		if (part->job == job_of(part->job->client))
			members += is_member(served[n++] = part->job->client);

	/* Each client pays for a whole turn, or a group would have a turn for each of its clients, and never be caught.
	 */
	for (size_t i = 0; i < n && proposal->kind == RUN_TURN; i++)
		served[i]->turn_ns = fmin(next_turn(served[i], proposal->round_ns, now), (double)now);

	if (proposal->kind == RUN_STEP || members)
		take_step(batch->queue, members && members < n);
	for (size_t i = 0; i < n && batch->queue == model->passed; i++)
		served[i]->step = model->step;
}

static void set_answered(const struct sched_batch *batch, uint64_t when_ns)
{
	for (const struct sched_part *part = batch->parts; part < batch->parts + batch->n_parts; part++)
		if (!part->job->bulk && !job_of(part->job->client))
			part->job->client->answered_ns = part->job->client->pauses->since_ns = when_ns;
}

void convoy_finish(const struct sched_batch *batch, uint64_t now)
{
	struct sched_model *model = batch->queue->model;

	if (batch->step == model->step) /* Otherwise the next step is queued already. */
		model->stepped_ns = MIN(model->stepped_ns, now);
	set_answered(batch, now);
}

void convoy_take_back_finish(const struct sched_batch *batch, uint64_t stepped_ns)
{
	batch->queue->model->stepped_ns = stepped_ns;
	set_answered(batch, 0);
}
