/* A layout that is too small for its batch is found out. These tests spoil the layouts of a loaded layer. */
#include <stdlib.h>

#include "common/util.h"
#include "tests/cuda/cuda_tests.h"

#define ROWS 8
#define HIDDEN 128

struct loaded {
	struct layer_desc *desc;
	struct backend *backend;
	struct context *context;
	struct cuda_layer *layer;
	struct memory rows;
};

static struct loaded load(void)
{
	struct loaded loaded = { random_layer_create(&(struct random_layer_options){ HIDDEN, 8, 2, 1 }) };
	struct backend_layer *layer;

	loaded.backend = open_backend(ROWS, &loaded.context);
	assert_ok(backend_load(loaded.backend, loaded.context, loaded.desc, &layer, &error));
	assert_ok(gpu_alloc_pinned(sizeof(float[ROWS][HIDDEN]), &loaded.rows, &error));
	memset(loaded.rows.host, 0, sizeof(float[ROWS][HIDDEN]));
	loaded.layer = container_of(layer, struct cuda_layer, base);
	return loaded;
}

static int run(const struct loaded *loaded, uint32_t rows)
{
	const struct view view = { DTYPE_F32, loaded->rows.address, sizeof(float[HIDDEN]) };
	struct segment segment = { OP_LAYER, .rows = rows, .top_k = 1, .x = view, .y = view };

	return context_run(loaded->context, &loaded->layer->base, &segment, 1, &error);
}

static void unload(struct loaded *loaded)
{
	gpu_free(&loaded->rows);
	backend_unload(loaded->backend, &loaded->layer->base);
	backend_close(loaded->backend, loaded->context);
	random_layer_free(loaded->desc);
}

START_TEST(a_spoilt_layout_fails_the_batch)
{
	struct loaded loaded = load();
	struct scratch_layout *at = &loaded.layer->layout;
	const struct scratch_layout good = *at;

	/* The host sees these before it launches anything that would overrun. */
	at->x.narrow.bytes--;
	assert_ok(run(&loaded, ROWS - 1));
	assert_fails(run(&loaded, ROWS), -EOVERFLOW, "an array in scratch memory would take");
	*at = good;
	at->device.bytes++;
	assert_fails(run(&loaded, 1), -EOVERFLOW, "scratch memory on the GPU would take");

	/* Only the guards show these: the array is as long as it claims to be, but lies too far on. */
	*at = good;
	at->x.narrow.offset += 16;
	assert_fails(run(&loaded, ROWS), -EOVERFLOW, "of the GPU's scratch memory");
	*at = good;
	at->used_ids.offset += at->used_ids.bytes;
	assert_fails(run(&loaded, ROWS), -EOVERFLOW, "of the pinned scratch memory");

	*at = good;
	assert_ok(run(&loaded, ROWS));
	unload(&loaded);
}
END_TEST

TCase *scratch_tests(void)
{
	TCase *tests = tcase_create("scratch");

	tcase_add_test(tests, a_spoilt_layout_fails_the_batch);
	return tests;
}
