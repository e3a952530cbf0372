#include "daemon/engine/engine.h"

#include "common/spin.h"
#include "common/thread.h"
#include "common/util.h"
#include "kernels/segment.h"

static void await_turn(const struct engine *engine)
{
	struct engine_order *order = engine->order;

	pthread_mutex_lock(&order->lock);
	while (order->queued != engine->turn)
		pthread_cond_wait(&order->moved_on, &order->lock);
	pthread_mutex_unlock(&order->lock);
}

static void end_turn(struct engine_order *order)
{
	pthread_mutex_lock(&order->lock);
	order->queued++;
	pthread_cond_signal(&order->moved_on);
	pthread_mutex_unlock(&order->lock);
}

static int run_segments(struct engine *engine, struct error *err)
{
	struct engine_batch *batch = &engine->batch;
	struct batch rows = { batch->weights, batch->segments, batch->n_segments };
	struct context *context = batch->context;

	await_turn(engine);

	int r = batch_check(&rows, err);
	if (r == 0 && batch->staging)
		r = staging_copy_in(batch->staging, &rows, batch->buffers, err);
	if (r == 0)
		r = context->ops->enqueue(context, &rows, ALL_STAGES, err);
	end_turn(engine->order);
	if (r == 0)
		r = context->ops->wait(context, err);
	return r == 0 && batch->staging ? staging_copy_out(batch->staging, err) : r;
}

static void run_batch(struct engine *engine)
{
	struct engine_batch *batch = &engine->batch;

	batch->began_ns = now_ns();
	batch->error.code = run_segments(engine, &batch->error);
	batch->ended_ns = now_ns();
	if (batch->error.code < 0)
		return;

	for (size_t i = 0; i < batch->n_segments; i++) {
		const struct segment *segment = &batch->segments[i];

		batch->bad_ids[i] = segment_find_bad_id(segment, batch->weights->sizes.experts);
		if (batch->bad_ids[i] || !batch->reports[i])
			continue;
		routing_tally_load(batch->reports[i], segment);
		routing_tally_health(batch->reports[i], segment);
	}
}

static bool take_start(void *started)
{
	return sem_trywait(started) == 0;
}

static void *work(void *argument)
{
	struct engine *engine = argument;
	struct spin spin = { 0 };

	for (;;) {
		if (!spin_until(&spin, take_start, &engine->started) && sem_wait(&engine->started) < 0)
			continue; /* a signal handler ran */
		if (!engine->is_open)
			return NULL;
		run_batch(engine);
		sem_post(&engine->finished);
		uv_async_send(engine->done);
	}
}

int engine_open(struct engine *engine, struct engine_order *order, uv_async_t *done, struct error *err)
{
	engine->order = order;
	engine->done = done;
	sem_init(&engine->started, 0, 0);
	sem_init(&engine->finished, 0, 0);

	int r = thread_start(&engine->thread, "moed-engine", work, engine, err);
	engine->is_open = r == 0;
	return r;
}

void engine_close(struct engine *engine)
{
	if (!engine->is_open)
		return;
	engine->is_open = false;
	sem_post(&engine->started);
	pthread_join(engine->thread, NULL);
	sem_destroy(&engine->started);
	sem_destroy(&engine->finished);
}

void engine_start(struct engine *engine)
{
	engine->turn = engine->order->started++;
	sem_post(&engine->started);
}

bool engine_collect(struct engine *engine)
{
	return sem_trywait(&engine->finished) == 0;
}
