/* A rank other than 0. One thread obeys orders, and another runs waves, so that a load holds up no batch. */
#include "common/thread.h"
#include "kernels/shard/share.h"

/* Without an order for so long, a load is over and its files are closed. */
#define REST_NS (500 * NS_PER_MS)

/* One of the two waves that may be under way. */
struct lane {
	struct transfer wave, inputs, outcome, sums;
	struct outcome result;
};

struct worker {
	struct link *link;
	struct finder *finder;
	struct share share;
	struct memory waves; /* [2] */
	struct lane lanes[2];
	pthread_mutex_t running; /* a layer's stage is in use until its last sums have left */
	struct order order;
	struct answer answer;
};

/* ---- Waves ---- */

static struct wave *wave_of(const struct worker *worker, int lane)
{
	return (struct wave *)((char *)worker->waves.host + lane * MAX_WAVE_SIZE);
}

static void expect_wave(struct worker *worker, int lane)
{
	link_receive(worker->link, &worker->lanes[lane].wave,
		     (struct message){ 0, TAG_WAVE, wave_of(worker, lane), MAX_WAVE_SIZE });
}

static void expect_inputs(struct worker *worker, const struct share_layer *layer, int lane)
{
	const struct stage_layout at = share_stage_layout(layer);

	link_receive(worker->link, &worker->lanes[lane].inputs,
		     (struct message){ 0, TAG_INPUTS, stage_pointer(layer->stage, at.inputs[lane]), at.room });
}

static int finish_replying(struct worker *worker, int lane)
{
	link_wait_eagerly(worker->link, &worker->lanes[lane].outcome, NULL);
	return link_wait_eagerly(worker->link, &worker->lanes[lane].sums, NULL);
}

/* Its inputs are expected already. */
static int run_wave(struct worker *worker, int index)
{
	const struct wave *wave = wave_of(worker, index);
	const struct share_layer *layer = wave->layer;
	const struct stage_layout at = share_stage_layout(layer);
	const uint64_t inputs = at.inputs[index], sums = at.sums[index];
	const uint64_t stage = layer->stage->memory.address;
	struct lane *lane = &worker->lanes[index];

	link_wait_eagerly(worker->link, &lane->inputs, NULL);

	int r = finish_replying(worker, index);
	if (r < 0)
		return r;
	share_run(&worker->share, wave, worker->waves.address + index * MAX_WAVE_SIZE, stage + inputs, stage + sums,
		  &lane->result);
	link_send(worker->link, &lane->outcome, (struct message){ 0, TAG_OUTCOME, &lane->result, sizeof lane->result });
	link_send(worker->link, &lane->sums,
		  (struct message){ 0, TAG_SUMS, stage_pointer(layer->stage, sums),
				    sizeof(float) * wave->rows * layer->hidden });
	return 0;
}

/* From its first wave, which has come. Leaves *lane at the next batch's. */
static void run_batch(struct worker *worker, int *lane)
{
	const struct share_layer *layer = wave_of(worker, *lane)->layer;
	bool more;

	link_hurry(worker->link, wave_of(worker, *lane)->more);
	expect_inputs(worker, layer, *lane);
	do {
		more = wave_of(worker, *lane)->more;
		if (more)
			expect_inputs(worker, layer, !*lane);
		more &= run_wave(worker, *lane) == 0;
		expect_wave(worker, *lane);
		*lane = !*lane;
	} while (more && link_wait(worker->link, &worker->lanes[*lane].wave, NULL) == 0);
	link_hurry(worker->link, false);
	finish_replying(worker, *lane);
	finish_replying(worker, !*lane);
}

static void *run_batches(void *argument)
{
	struct worker *worker = argument;
	int lane = 0;

	expect_wave(worker, 0);
	expect_wave(worker, 1);
	while (link_wait(worker->link, &worker->lanes[lane].wave, NULL) == 0) {
		pthread_mutex_lock(&worker->running);
		run_batch(worker, &lane);
		pthread_mutex_unlock(&worker->running);
	}
	link_wait(worker->link, &worker->lanes[!lane].wave, NULL);
	return NULL;
}

/* ---- Orders ---- */

static int obey_with_adapter(void *context, const struct adapter_desc *desc, struct error *err)
{
	struct worker *worker = context;

	share_obey(&worker->share, &worker->order, &(struct subject){ .adapter = desc }, &worker->answer);
	return worker->answer.failure.code;
}

static void obey(struct worker *worker)
{
	const struct order *order = &worker->order;
	struct error *failure = &worker->answer.failure;
	struct finder *finder = worker->finder;
	struct subject subject = { 0 };

	worker->answer = (struct answer){ 0 };
	if (order->kind == ORDER_LOAD_ADAPTER) {
		const struct share_layer *layer = order->handle;

		if (layer)
			failure->code = finder->with_adapter(finder, order->origin, layer->notes, obey_with_adapter,
							     worker, failure);
		return;
	}
	if (order->kind == ORDER_MEASURE || order->kind == ORDER_LOAD)
		failure->code = finder->find_layer(finder, order->origin, &subject.layer, &subject.notes, failure);
	if (order->kind == ORDER_UNLOAD) {
		pthread_mutex_lock(&worker->running);
		pthread_mutex_unlock(&worker->running);
	}
	if (failure->code == 0)
		share_obey(&worker->share, order, &subject, &worker->answer);
}

static int await_order(struct worker *worker, struct error *err)
{
	struct transfer transfer;

	link_receive(worker->link, &transfer, (struct message){ 0, TAG_ORDER, &worker->order, sizeof worker->order });

	int r = link_wait_for(worker->link, &transfer, REST_NS, err);
	if (r < 0)
		worker->finder->rest(worker->finder);
	return r == -ETIMEDOUT ? link_wait(worker->link, &transfer, err) : r;
}

static void tell(struct worker *worker, enum tag tag, void *data, size_t size)
{
	struct transfer transfer;

	link_send(worker->link, &transfer, (struct message){ 0, tag, data, size });
	link_wait(worker->link, &transfer, NULL);
}

/* A rank that cannot start says why, and then waits like the others for rank 0 to stop, which it does at once. */
int shard_serve(const struct rank_setup *setup, struct finder *finder, struct error *err)
{
	struct worker worker = { setup->link, finder, .running = PTHREAD_MUTEX_INITIALIZER };
	struct greeting greeting;
	struct error *failure = &greeting.failure;
	pthread_t thread;
	int r;

	if (share_open(&worker.share, setup, &greeting) == 0)
		failure->code = pin_new(worker.share.backend, 2 * MAX_WAVE_SIZE, &worker.waves, failure);
	if (failure->code == 0)
		failure->code = thread_start(&thread, "moed-waves", run_batches, &worker, failure);

	const bool started = failure->code == 0;
	tell(&worker, TAG_GREETING, &greeting, sizeof greeting);
	while ((r = await_order(&worker, err)) == 0) {
		obey(&worker);
		tell(&worker, TAG_ANSWER, &worker.answer, sizeof worker.answer);
	}
	if (started)
		pthread_join(thread, NULL);
	pin_free(worker.share.backend, &worker.waves);
	share_close(&worker.share);
	return r == -ESHUTDOWN ? 0 : r;
}
