/* A context and its twin have a batch in flight each, in the same scratch memory. The stand-in would interleave their
 * kernels if nothing kept them in order. */
#include "kernels/noise.h"
#include "tests/cuda/cuda_tests.h"

#define ROWS 3
#define TOP_K 2

struct twin_job {
	struct layer_desc *desc;
	struct backend_layer *layer;
	struct memory rows; /* This has x, y, and the y of a batch that has run by itself. */
	struct segment segment;
	struct batch batch;
};

static void load(struct twin_job *job, struct backend *backend, struct context *context, uint32_t hidden)
{
	const uint64_t stride = sizeof(float) * hidden;

	job->desc = random_layer_create(&(struct random_layer_options){ hidden, 8, 4, TOP_K, .shared_width = 8 });
	assert_ok(backend_load(backend, context, job->desc, &job->layer, &error));
	assert_ok(gpu_alloc_pinned(stride * ROWS * 3, &job->rows, &error));
	for (uint32_t i = 0; i < ROWS * hidden; i++)
		((float *)job->rows.host)[i] = noise_value(hidden, i);
	job->segment = (struct segment){ OP_LAYER,
					 .rows = ROWS,
					 TOP_K,
					 { DTYPE_F32, job->rows.address, stride },
					 { DTYPE_F32, job->rows.address + ROWS * stride, stride } };
	job->batch = (struct batch){ job->layer, &job->segment, 1 };
}

static void check_alone(struct twin_job *job, struct context *context)
{
	const size_t bytes = ROWS * job->segment.y.stride;
	struct segment alone = job->segment;
	int32_t ids[ROWS * TOP_K];

	memcpy(ids, job->segment.used_ids, sizeof ids);
	alone.y.address += bytes;
	assert_ok(context_run(context, job->layer, &alone, 1, &error));
	ck_assert_mem_eq((char *)job->rows.host + bytes, (char *)job->rows.host + 2 * bytes, bytes);
	ck_assert_mem_eq(ids, alone.used_ids, sizeof ids);
}

/* In the first round the second layer is new, and needs more scratch memory than the first is running in. */
START_TEST(a_batch_queued_behind_its_twins_has_the_bits_that_it_has_alone)
{
	struct context *contexts[2];
	struct backend *backend = open_backend(ROWS, &contexts[0]);
	struct twin_job jobs[2];

	contexts[1] = contexts[0]->twin;
	for (size_t round = 0; round < 3; round++) {
		for (size_t i = 0; i < 2; i++) {
			if (round == 0)
				load(&jobs[i], backend, contexts[0], i ? 200 : 24);
			memset((char *)jobs[i].rows.host + jobs[i].rows.size / 3, 0, jobs[i].rows.size / 3);
			assert_ok(contexts[i]->ops->enqueue(contexts[i], &jobs[i].batch, ALL_STAGES, &error));
		}
		for (size_t i = 0; i < 2; i++)
			assert_ok(contexts[i]->ops->wait(contexts[i], &error));
		for (size_t i = 0; i < 2; i++)
			check_alone(&jobs[i], contexts[i]);
	}
	for (size_t i = 0; i < 2; i++) {
		gpu_free(&jobs[i].rows);
		backend_unload(backend, jobs[i].layer);
		random_layer_free(jobs[i].desc);
	}
	backend_close(backend, contexts[0]);
}
END_TEST

TCase *twin_tests(void)
{
	TCase *tests = tcase_create("twins");

	tcase_add_test(tests, a_batch_queued_behind_its_twins_has_the_bits_that_it_has_alone);
	return tests;
}
