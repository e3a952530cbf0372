#include "daemon/engine/engine.h"

#include "common/spin.h"
#include "common/thread.h"
#include "common/util.h"
#include "kernels/segment.h"

static int run_segments(struct engine_batch *batch, struct error *err)
{
	const struct batch rows = { batch->weights, batch->segments, batch->n_segments };

	int r = batch->staging ? staging_copy_in(batch->staging, &rows, batch->buffers, err) : 0;
	if (r == 0)
		r = context_run(batch->context, batch->weights, batch->segments, batch->n_segments, err);
	return r == 0 && batch->staging ? staging_copy_out(batch->staging, err) : r;
}

static void run_batch(struct engine_batch *batch)
{
	uint64_t start = now_ns();

	batch->error.code = run_segments(batch, &batch->error);
	batch->compute_ns = now_ns() - start;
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
		run_batch(&engine->batch);
		sem_post(&engine->finished);
		uv_async_send(&engine->done);
	}
}

int engine_open(struct engine *engine, uv_loop_t *loop, uv_async_cb on_done, struct error *err)
{
	int r = uv_async_init(loop, &engine->done, on_done);
	if (r < 0)
		return error_set(err, r, "cannot set up the engine: %s", uv_strerror(r));
	uv_unref((uv_handle_t *)&engine->done);
	sem_init(&engine->started, 0, 0);
	sem_init(&engine->finished, 0, 0);
	r = thread_start(&engine->thread, "moed-engine", work, engine, err);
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
	uv_ref((uv_handle_t *)&engine->done);
	sem_post(&engine->started);
}

void engine_collect(struct engine *engine)
{
	sem_trywait(&engine->finished);
	uv_unref((uv_handle_t *)&engine->done);
}
