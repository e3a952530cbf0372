#include "tests/sim/sim.h"

#include <math.h>
#include <stdlib.h>

#include "common/util.h"

#define MAX_ROWS 4096
#define JITTER 0.2 /* every duration varies by up to this share, either way */
#define START_NS NS_PER_S

struct client {
	struct sched_client sched;
	const struct sim_group *group;
	uint64_t requests;
};

/* One sequence of requests. */
struct walk {
	struct client *client;
	struct sched_job job;
	uint32_t position;
	enum {
		WALK_ANSWERED,
		WALK_PAUSING,
		WALK_QUEUED,
	} state;
	uint64_t next_ns; /* when that ends; for a queued job, its deadline */
	uint64_t arrived_ns;
};

struct sim {
	const struct sim_setup *setup;
	unsigned short random[3];
	uint64_t now, scored_ns; /* the score counts from then */

	struct sched sched;
	struct sched_model models[SIM_MAX_MODELS];
	struct sched_queue queues[SIM_MAX_MODELS][SIM_MAX_LAYERS];
	struct client clients[SIM_MAX_CLIENTS];
	struct walk walks[SIM_MAX_CLIENTS + SIM_MAX_DEPTH];
	size_t n_clients, n_walks;

	struct sched_batch batch;
	bool busy;
	uint64_t next_ns;     /* when the batch ends, or else the scheduler wants to be asked */
	const void *resident; /* the process that the device ran last */
	uint64_t free_ns;

	struct sim_score score;
	uint64_t batches;
};

static uint64_t ns(double us)
{
	return (uint64_t)(us * NS_PER_US);
}

static uint64_t roughly(struct sim *sim, double us)
{
	return ns(us * (1 + JITTER * (2 * erand48(sim->random) - 1)));
}

/* Returns when the work ends. */
static uint64_t occupy(struct sim *sim, const void *process, uint64_t work_ns)
{
	uint64_t switch_ns = process == sim->resident ? 0 : ns(sim->setup->machine.switch_us);

	sim->resident = process;
	return sim->free_ns = MAX(sim->now, sim->free_ns) + switch_ns + work_ns;
}

static struct sim_group_score *score_of(struct sim *sim, const struct client *client)
{
	return &sim->score.groups[client->group - sim->setup->groups];
}

static uint32_t route_length(const struct sim *sim, const struct sim_group *group)
{
	return group->n_layers ? group->n_layers : sim->setup->machine.n_layers;
}

static void answer(struct sim *sim, struct walk *walk)
{
	const struct sim_group *group = walk->client->group;
	bool stops = group->stop_us && sim->now >= START_NS + ns(group->stop_us);

	sched_remove(&sim->sched, &walk->job, sim->now);
	if (group->reconnects) {
		sched_client_leave(&walk->client->sched);
		sched_client_init(&walk->client->sched);
	}
	walk->state = WALK_ANSWERED;
	walk->next_ns = stops ? NEVER : sim->now + roughly(sim, sim->setup->machine.socket_us);
	walk->position = (walk->position + 1) % route_length(sim, group);
}

static void advance(struct sim *sim, struct walk *walk)
{
	const struct sim_group *group = walk->client->group;
	const struct sim_machine *machine = &sim->setup->machine;

	if (walk->state == WALK_ANSWERED) {
		uint64_t pause_ns = roughly(sim, group->pause_us + (walk->position ? 0 : group->token_pause_us));

		walk->state = WALK_PAUSING;
		walk->next_ns = machine->shared ? occupy(sim, walk->client, pause_ns) : sim->now + pause_ns;
	} else if (walk->state == WALK_PAUSING) {
		walk->state = WALK_QUEUED;
		walk->arrived_ns = sim->now;
		walk->next_ns = group->deadline_us ? sim->now + ns(group->deadline_us) : NEVER;
		walk->job = (struct sched_job){
			.queue = &sim->queues[group->model][group->first_layer + walk->position],
			.client = &walk->client->sched,
			.rows = group->rows,
			.top_k = machine->shape.top_k,
			.priority = group->priority,
			.deadline_ns = walk->next_ns,
		};
		sched_add(&sim->sched, &walk->job, sim->now);
	} else {
		score_of(sim, walk->client)->dropped += sim->now >= sim->scored_ns;
		answer(sim, walk);
	}
}

static void finish(struct sim *sim)
{
	bool scored = sim->now >= sim->scored_ns;

	sched_finish(&sim->sched, &sim->batch, sim->now);
	sim->busy = false;
	sim->batches += scored;
	sim->score.clients_per_batch += scored * sim->batch.clients;
	for (const struct sched_part *part = sim->batch.parts; part < sim->batch.parts + sim->batch.n_parts; part++) {
		struct walk *walk = container_of(part->job, struct walk, job);
		struct sim_group_score *score = score_of(sim, walk->client);
		double latency_us = scored * (double)(sim->now - walk->arrived_ns) / NS_PER_US;

		if (part->job->rows_issued < part->job->rows) {
			walk->next_ns = MAX(part->job->deadline_ns, sim->now);
			continue;
		}
		walk->client->requests += scored;
		score->mean_us += latency_us;
		score->longest_us = fmax(score->longest_us, latency_us);
		answer(sim, walk);
	}
}

static void launch(struct sim *sim)
{
	const struct sim_machine *machine = &sim->setup->machine;

	sim->busy = sched_next(&sim->sched, sim->now, &sim->batch, &sim->next_ns);
	if (!sim->busy)
		return;
	sim->next_ns = occupy(sim, sim, roughly(sim, machine->layer_us(&machine->shape, sim->batch.rows)));
	for (size_t i = 0; i < sim->batch.n_parts; i++)
		container_of(sim->batch.parts[i].job, struct walk, job)->next_ns = NEVER;
}

static void take_event(struct sim *sim)
{
	struct walk *walk = NULL;
	uint64_t when = sim->next_ns;

	for (struct walk *w = sim->walks; w < sim->walks + sim->n_walks; w++)
		if (w->next_ns < when)
			when = (walk = w)->next_ns;
	if (!sim->busy && sim->next_ns != NEVER && sim->now >= sim->scored_ns)
		sim->score.held_us += (double)(when - sim->now) / NS_PER_US;
	sim->now = when;
	if (walk)
		advance(sim, walk);
	else if (sim->busy)
		finish(sim);
	if (!sim->busy && when != NEVER)
		launch(sim);
}

static void add_group(struct sim *sim, const struct sim_group *group)
{
	for (uint32_t i = 0; i < group->clients; i++) {
		struct client *client = &sim->clients[sim->n_clients++];

		sched_client_init(&client->sched);
		client->group = group;
		for (uint32_t d = 0; d < MAX(group->depth, 1); d++)
			sim->walks[sim->n_walks++] = (struct walk){
				.client = client,
				.position = (uint32_t)nrand48(sim->random) % route_length(sim, group),
				.next_ns = START_NS + ns(group->start_us) + roughly(sim, 1000),
			};
	}
}

static void total_up(struct sim *sim)
{
	sim->score.clients_per_batch /= (double)sim->batches;
	for (const struct client *client = sim->clients; client < sim->clients + sim->n_clients; client++) {
		struct sim_group_score *score = score_of(sim, client);
		double rate = (double)client->requests * client->group->rows / sim->setup->seconds;
		bool first = client == sim->clients || client[-1].group != client->group;

		score->least_rate = first ? rate : fmin(score->least_rate, rate);
		score->rate += rate;
	}
	for (size_t i = 0; i < ARRAY_SIZE(sim->score.groups); i++)
		if (sim->score.groups[i].rate > 0)
			sim->score.groups[i].mean_us *=
				sim->setup->groups[i].rows / (sim->score.groups[i].rate * sim->setup->seconds);
}

struct sim_score sim_run(const struct sim_setup *setup)
{
	static struct sim sim;
	const struct sim_machine *machine = &setup->machine;

	sim = (struct sim){
		.setup = setup,
		.random = { 0x330e, setup->seed, 1 },
		.scored_ns = START_NS + (uint64_t)(setup->warm_up_s * NS_PER_S),
		.next_ns = NEVER,
	};
	sched_init(&sim.sched, MAX_ROWS, !setup->no_batching);
	for (size_t m = 0; m < SIM_MAX_MODELS; m++) {
		sched_add_model(&sim.sched, &sim.models[m], machine->shared);
		for (size_t i = 0; i < machine->n_layers; i++)
			sched_add_queue(&sim.models[m], &sim.queues[m][i], machine->shape,
					MAX_ROWS * machine->shape.top_k);
	}
	for (size_t i = 0; i < ARRAY_SIZE(setup->groups); i++)
		add_group(&sim, &setup->groups[i]);

	while (sim.now < sim.scored_ns + (uint64_t)(setup->seconds * NS_PER_S))
		take_event(&sim);
	total_up(&sim);
	return sim.score;
}
