/* The work of a rank other than 0. One thread executes commands, and another runs waves, so that a load holds up no
 * batch. */
#include "common/thread.h"
#include "daemon/ranks/share.h"

/* When no command has come for this long, a load is taken to be over and its files are closed. */
#define REST_NS (500 * NS_PER_MS)

/* The transfers of one wave. Two waves may be under way at once. */
struct wave_transfers {
	struct transfer wave, inputs, outcome, sums;
	struct wave_result result;
};

struct rank_worker {
	struct link *link;
	struct finder *finder;
	struct rank_share share;
	struct memory waves;	   /* Host memory for two struct wave. */
	const struct memory *rows; /* The share's memory for inputs and sums, during the running batch. */
	struct wave_transfers transfers[2];
	pthread_mutex_t running; /* Held until a batch's last sums have been sent; an unload waits for it. */
	struct rank_command command;
	struct rank_answer answer;
};

/* ---- Waves ---- */

static struct wave *wave_of(const struct rank_worker *worker, int turn)
{
	return (struct wave *)((char *)worker->waves.host + turn * MAX_WAVE_SIZE);
}

static void expect_wave(struct rank_worker *worker, int turn)
{
	link_receive(worker->link, &worker->transfers[turn].wave,
		     (struct message){ 0, TAG_WAVE, wave_of(worker, turn), MAX_WAVE_SIZE });
}

static void expect_inputs(struct rank_worker *worker, const struct share_layer *layer, int turn)
{
	const struct wave_layout at = wave_layout(WAVE_ROWS, layer->weights->sizes.hidden);

	link_receive(worker->link, &worker->transfers[turn].inputs,
		     (struct message){ 0, TAG_INPUTS, wave_pointer(worker->rows, at.inputs[turn]), at.room });
}

static int finish_replying(struct rank_worker *worker, int turn)
{
	link_wait_eagerly(worker->link, &worker->transfers[turn].outcome, NULL);
	return link_wait_eagerly(worker->link, &worker->transfers[turn].sums, NULL);
}

/* Runs one wave and starts to send its sums. expect_inputs() must have been called for it. */
static int run_wave(struct rank_worker *worker, int index)
{
	const struct wave *wave = wave_of(worker, index);
	const struct share_layer *layer = wave->layer;
	const struct wave_layout at = wave_layout(WAVE_ROWS, layer->weights->sizes.hidden);
	const uint64_t inputs = at.inputs[index], sums = at.sums[index];
	const uint64_t rows = worker->rows->address;
	struct wave_transfers *own = &worker->transfers[index];

	link_wait_eagerly(worker->link, &own->inputs, NULL);

	int r = finish_replying(worker, index);
	if (r < 0)
		return r;
	share_run(&worker->share, wave, worker->waves.address + index * MAX_WAVE_SIZE, rows + inputs, rows + sums,
		  &own->result);
	link_send(worker->link, &own->outcome, (struct message){ 0, TAG_OUTCOME, &own->result, sizeof own->result });
	link_send(worker->link, &own->sums,
		  (struct message){ 0, TAG_SUMS, wave_pointer(worker->rows, sums),
				    sizeof(float) * wave->rows * layer->weights->sizes.hidden });
	return 0;
}

/* Runs a batch whose first wave has arrived in the buffer *turn. Leaves *turn at the buffer for the next batch's first
 * wave. */
static void run_batch(struct rank_worker *worker, int *turn)
{
	const struct share_layer *layer = wave_of(worker, *turn)->layer;
	bool more;

	worker->rows = scratch_take(&worker->share.rows);
	link_hurry(worker->link, wave_of(worker, *turn)->more);
	expect_inputs(worker, layer, *turn);
	do {
		more = wave_of(worker, *turn)->more;
		if (more)
			expect_inputs(worker, layer, !*turn);
		more &= run_wave(worker, *turn) == 0;
		expect_wave(worker, *turn);
		*turn = !*turn;
	} while (more && link_wait(worker->link, &worker->transfers[*turn].wave, NULL) == 0);
	link_hurry(worker->link, false);
	finish_replying(worker, *turn);
	finish_replying(worker, !*turn);
}

static void *run_batches(void *argument)
{
	struct rank_worker *worker = argument;
	int turn = 0;

	expect_wave(worker, 0);
	expect_wave(worker, 1);
	while (link_wait(worker->link, &worker->transfers[turn].wave, NULL) == 0) {
		pthread_mutex_lock(&worker->running);
		run_batch(worker, &turn);
		pthread_mutex_unlock(&worker->running);
	}
	link_wait(worker->link, &worker->transfers[!turn].wave, NULL);
	return NULL;
}

/* ---- Commands ---- */

static int execute_with_adapter(void *context, const struct adapter_desc *desc, struct error *err)
{
	struct rank_worker *worker = context;

	share_execute(&worker->share, &worker->command, &(struct command_weights){ .adapter = desc }, &worker->answer);
	return worker->answer.failure.code;
}

static void execute(struct rank_worker *worker)
{
	const struct rank_command *command = &worker->command;
	struct error *failure = &worker->answer.failure;
	struct finder *finder = worker->finder;
	struct command_weights weights = { 0 };

	worker->answer = (struct rank_answer){ 0 };
	if (command->kind == RANK_LOAD_ADAPTER) {
		const struct share_layer *layer = command->handle;

		if (layer)
			failure->code = finder->with_adapter(finder, command->origin, layer->notes,
							     execute_with_adapter, worker, failure);
		return;
	}
	if (command->kind == RANK_MEASURE || command->kind == RANK_LOAD)
		failure->code = finder->find_layer(finder, command->origin, &weights.layer, &weights.notes, failure);
	if (command->kind == RANK_UNLOAD) {
		pthread_mutex_lock(&worker->running);
		pthread_mutex_unlock(&worker->running);
	}
	if (failure->code == 0)
		share_execute(&worker->share, command, &weights, &worker->answer);
}

static int await_command(struct rank_worker *worker, struct error *err)
{
	struct transfer transfer;

	link_receive(worker->link, &transfer,
		     (struct message){ 0, TAG_COMMAND, &worker->command, sizeof worker->command });

	int r = link_wait_for(worker->link, &transfer, REST_NS, err);
	if (r < 0)
		worker->finder->rest(worker->finder);
	return r == -ETIMEDOUT ? link_wait(worker->link, &transfer, err) : r;
}

static void tell(struct rank_worker *worker, enum tag tag, void *data, size_t size)
{
	struct transfer transfer;

	link_send(worker->link, &transfer, (struct message){ 0, tag, data, size });
	link_wait(worker->link, &transfer, NULL);
}

/* A rank that cannot start says why, and then waits like the others for rank 0 to stop, which it does at once. */
int shard_serve(const struct rank_setup *setup, struct finder *finder, struct error *err)
{
	struct rank_worker worker = { setup->link, finder, .running = PTHREAD_MUTEX_INITIALIZER };
	struct rank_greeting greeting;
	struct error *failure = &greeting.failure;
	pthread_t thread;
	int r;

	struct device *device = share_open(&worker.share, setup, &greeting) == 0 ? worker.share.backend->device : NULL;
	if (device)
		failure->code = device->ops->allocate_host(device, 2 * MAX_WAVE_SIZE, &worker.waves, failure);
	if (failure->code == 0)
		failure->code = thread_start(&thread, "moed-waves", run_batches, &worker, failure);

	const bool started = failure->code == 0;
	tell(&worker, TAG_GREETING, &greeting, sizeof greeting);
	while ((r = await_command(&worker, err)) == 0) {
		execute(&worker);
		tell(&worker, TAG_ANSWER, &worker.answer, sizeof worker.answer);
	}
	if (started)
		pthread_join(thread, NULL);
	if (device)
		device->ops->release(device, &worker.waves);
	share_close(&worker.share);
	return r == -ESHUTDOWN ? 0 : r;
}
