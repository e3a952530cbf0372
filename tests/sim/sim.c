#include "tests/sim/sim.h"

#include <math.h>
#include <stdlib.h>

#include "common/util.h"

#define MAX_ROWS 4096
#define JITTER 0.2 /* every duration varies by up to this share, either way */
#define START_NS NS_PER_S

struct client {
	struct sched_client sched[SIM_MAX_DEVICES];
	struct sched_pauses pauses;
	const struct sim_group *group;
	uint64_t requests;
};

/* One sequence of requests. */
struct walk {
	struct client *client;
	struct sched_job job;
	struct sim_dispatcher *dispatcher; /* that has the job */
	uint32_t position;
	enum {
		WALK_ANSWERED,
		WALK_PAUSING,
		WALK_QUEUED,
	} state;
	uint64_t next_ns; /* when that ends; for a queued job, its deadline */
	uint64_t arrived_ns;
	uint32_t model;
};

struct sim_dispatcher {
	struct sched sched;
	struct sched_model models[SIM_MAX_MODELS];
	struct sched_batch batch, queued;
	bool busy, has_queued;
	uint64_t ends_ns, queued_ends_ns;
	uint64_t next_ns; /* when the batch ends, or the scheduler wants to be asked */
};

struct sim {
	const struct sim_setup *setup;
	unsigned short random[3];
	uint64_t now, scored_ns; /* the score counts from then */

	struct sim_dispatcher dispatchers[SIM_MAX_DEVICES];
	struct sched_queue queues[SIM_MAX_MODELS * SIM_MAX_LAYERS];
	struct client clients[SIM_MAX_CLIENTS];
	struct walk walks[SIM_MAX_CLIENTS + SIM_MAX_DEPTH];
	size_t n_clients, n_walks;

	const void *resident; /* the process that the first device ran last */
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

static const struct sim_machine *device_of(const struct sim *sim, const struct sched_queue *queue)
{
	const struct sim_machine *machine = &sim->setup->machine;
	const size_t index = (size_t)(queue - sim->queues);

	return machine->second_layers[index / SIM_MAX_LAYERS] >> index % SIM_MAX_LAYERS & 1 ? machine->second : machine;
}

static size_t dispatcher_index(const struct sim *sim, const struct sched_queue *queue)
{
	return !sim->setup->one_scheduler && device_of(sim, queue) != &sim->setup->machine;
}

static void answer(struct sim *sim, struct walk *walk)
{
	const struct sim_group *group = walk->client->group;
	bool stops = group->stop_us && sim->now >= START_NS + ns(group->stop_us);

	sched_remove(&walk->dispatcher->sched, &walk->job, sim->now);
	for (size_t i = 0; group->reconnects && i < SIM_MAX_DEVICES; i++) {
		sched_client_leave(&walk->client->sched[i]);
		sched_client_init(&walk->client->sched[i], &walk->client->pauses);
	}
	if (group->reconnects)
		walk->client->pauses = (struct sched_pauses){ 0 };
	if (group->moves_us && sim->now >= START_NS + ns(group->moves_us))
		walk->model = 1;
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
		struct sched_queue *queue =
			&sim->queues[walk->model * SIM_MAX_LAYERS + group->first_layer + walk->position];

		walk->dispatcher = &sim->dispatchers[dispatcher_index(sim, queue)];
		walk->state = WALK_QUEUED;
		walk->arrived_ns = sim->now;
		walk->next_ns = group->deadline_us ? sim->now + ns(group->deadline_us) : NEVER;
		walk->job = (struct sched_job){
			.queue = queue,
			.client = &walk->client->sched[dispatcher_index(sim, queue)],
			.rows = group->rows,
			.top_k = machine->shape.top_k,
			.priority = group->priority,
			.deadline_ns = walk->next_ns,
		};
		sched_add(&walk->dispatcher->sched, &walk->job, sim->now);
	} else {
		score_of(sim, walk->client)->dropped += sim->now >= sim->scored_ns;
		answer(sim, walk);
	}
}

static void finish(struct sim *sim, struct sim_dispatcher *dispatcher)
{
	const struct sched_batch *batch = &dispatcher->batch;
	bool scored = sim->now >= sim->scored_ns;

	sched_finish(&dispatcher->sched, batch, sim->now);
	sim->batches += scored;
	sim->score.clients_per_batch += scored * batch->clients;
	for (const struct sched_part *part = batch->parts; part < batch->parts + batch->n_parts; part++) {
		struct walk *walk = container_of(part->job, struct walk, job);
		struct sim_group_score *score = score_of(sim, walk->client);
		double latency_us = scored * (double)(sim->now - walk->arrived_ns) / NS_PER_US;

		if (part->first_row + part->rows < part->job->rows) {
			walk->next_ns = MAX(part->job->deadline_ns, sim->now);
			continue;
		}
		walk->client->requests += scored;
		score->mean_us += latency_us;
		score->longest_us = fmax(score->longest_us, latency_us);
		answer(sim, walk);
	}
	dispatcher->busy = dispatcher->has_queued;
	dispatcher->has_queued = false;
	if (dispatcher->busy) {
		dispatcher->batch = dispatcher->queued;
		dispatcher->ends_ns = dispatcher->queued_ends_ns;
	}
}

/* Returns when the batch ends. */
static uint64_t start(struct sim *sim, const struct sched_batch *batch)
{
	const struct sim_machine *device = device_of(sim, batch->queue);
	const uint64_t work_ns = roughly(sim, device->layer_us(&device->shape, batch->rows));

	for (size_t i = 0; i < batch->n_parts; i++)
		container_of(batch->parts[i].job, struct walk, job)->next_ns = NEVER;
	if (device != &sim->setup->machine)
		return sim->now + work_ns;
	sim->free_ns = MAX(sim->free_ns, sim->now + ns(device->launch_us));
	return occupy(sim, sim, work_ns);
}

static void launch(struct sim *sim, struct sim_dispatcher *d)
{
	uint64_t wake_ns = NEVER;

	if (!d->busy && (d->busy = sched_next(&d->sched, sim->now, &d->batch, &wake_ns)))
		d->ends_ns = start(sim, &d->batch);
	if (d->busy && !d->has_queued && sim->setup->queues_ahead && d == sim->dispatchers &&
	    (d->has_queued = sched_next_ahead(&d->sched, &d->batch, sim->now, &d->queued, &wake_ns)))
		d->queued_ends_ns = start(sim, &d->queued);
	d->next_ns = d->busy ? MIN(d->ends_ns, wake_ns) : wake_ns;
}

static void take_event(struct sim *sim)
{
	struct sim_dispatcher *first = sim->dispatchers, *end = first + SIM_MAX_DEVICES;
	struct walk *walk = NULL;

	for (struct sim_dispatcher *d = sim->dispatchers; d < end; d++)
		if (d->next_ns < first->next_ns)
			first = d;

	uint64_t when = first->next_ns;
	for (struct walk *w = sim->walks; w < sim->walks + sim->n_walks; w++)
		if (w->next_ns < when)
			when = (walk = w)->next_ns;
	for (const struct sim_dispatcher *d = sim->dispatchers; d < end; d++)
		if (!d->busy && d->next_ns != NEVER && sim->now >= sim->scored_ns)
			sim->score.held_us += (double)(when - sim->now) / NS_PER_US;
	sim->now = when;
	if (walk)
		advance(sim, walk);
	else if (first->busy && when == first->ends_ns)
		finish(sim, first);

	struct sim_dispatcher *concerned = walk ? walk->dispatcher : first;
	if (concerned && when != NEVER)
		launch(sim, concerned);
}

static void add_model(struct sim *sim, size_t model)
{
	const struct sim_machine *machine = &sim->setup->machine;
	const bool is_mixed = sim->setup->one_scheduler && machine->second_layers[model];

	for (size_t i = 0; i < machine->n_layers; i++) {
		struct sched_queue *queue = &sim->queues[model * SIM_MAX_LAYERS + i];
		const struct sim_machine *device = device_of(sim, queue);
		struct sim_dispatcher *dispatcher = &sim->dispatchers[dispatcher_index(sim, queue)];
		struct sched_model *lane = &dispatcher->models[model];

		if (lane->n_layers == 0)
			sched_add_model(&dispatcher->sched, lane, device->shared && !is_mixed);
		sched_add_queue(lane, queue, device->shape, MAX_ROWS * device->shape.top_k);
	}
}

static void add_group(struct sim *sim, const struct sim_group *group)
{
	for (uint32_t i = 0; i < group->clients; i++) {
		struct client *client = &sim->clients[sim->n_clients++];

		for (size_t d = 0; d < SIM_MAX_DEVICES; d++)
			sched_client_init(&client->sched[d], &client->pauses);
		client->group = group;
		for (uint32_t d = 0; d < MAX(group->depth, 1); d++)
			sim->walks[sim->n_walks++] = (struct walk){
				.client = client,
				.model = group->model,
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

	sim = (struct sim){
		.setup = setup,
		.random = { 0x330e, setup->seed, 1 },
		.scored_ns = START_NS + (uint64_t)(setup->warm_up_s * NS_PER_S),
	};
	for (size_t i = 0; i < SIM_MAX_DEVICES; i++) {
		sched_init(&sim.dispatchers[i].sched, MAX_ROWS, !setup->no_batching);
		sim.dispatchers[i].next_ns = NEVER;
	}
	for (size_t i = 0; i < SIM_MAX_MODELS; i++)
		add_model(&sim, i);
	for (size_t i = 0; i < ARRAY_SIZE(setup->groups); i++)
		add_group(&sim, &setup->groups[i]);

	while (sim.now < sim.scored_ns + (uint64_t)(setup->seconds * NS_PER_S))
		take_event(&sim);
	total_up(&sim);
	return sim.score;
}
