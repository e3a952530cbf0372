/* What the interface promises beyond one blocking batch: images work at any address, stages can be queued apart, and
 * contexts are independent. The sharded back end promises none of that. */
#include <stdlib.h>
#include <sys/mman.h>

#include "kernels/arena.h"
#include "tests/kernels/fixture.h"

#define ROWS 5

/* Between them, the two layers have every kind of array that an image can hold. */
static struct fixture open_layer(bool latent)
{
	const struct random_format format = { CODING_UINT4, .group = 16, .input_scale = true, .input_order = true };
	const struct random_layer_options options = {
		48,
		32,
		4,
		2,
		.shared_width = 16,
		.shared_gate = true,
		.biases = true,
		.select_bias = !latent,
		.expert_scale = true,
		.norms = !latent,
		.latent = latent ? 32 : 0,
		.vocabulary = latent ? 9 : 0,
	};
	struct layer_desc *desc = random_layer_create(&options);

	random_quantize(random_layer_pool(desc), &desc->routed.down, options.experts, &format, 1, 0);
	return fixture_open(desc, ROWS, 0);
}

/* The old image is freed only once the new one exists, so that the address really changes. */
static void move_image(struct device *device, struct memory *image)
{
	struct row_copy copy = { image->address, image->size, malloc(image->size), image->size, 1 };
	struct memory moved;
	struct error err;

	if (image->host)
		arena_unpoison(image->host, image->size);
	expect(device->ops->allocate(device, image->size, &moved, &err) == 0, "%s", err.message);
	expect(device->ops->copy_rows(device, COPY_TO_HOST, &copy, 1, &err) == 0, "%s", err.message);
	copy.address = moved.address;
	expect(device->ops->copy_rows(device, COPY_FROM_HOST, &copy, 1, &err) == 0, "%s", err.message);
	if (moved.host)
		ck_assert_int_eq(mprotect(moved.host, moved.size, PROT_READ), 0);
	device->ops->release(device, image);
	*image = moved;
	free(copy.host);
}

START_TEST(images_give_the_same_bits_at_another_address)
{
	struct fixture fixture = open_layer(_i);
	struct adapter adapter = adapter_open(&fixture, random_adapter_of_rank(4, 1));
	struct request request = request_create(
		&fixture, (struct request_options){ OP_LAYER, ROWS, .adapters = &adapter, .n_adapters = 1 });

	run_requests(&fixture, &request, 1);
	request_check(&fixture, &request);

	const struct outputs before = request_take_outputs(&request);

	move_image(fixture.backend->device, &fixture.layer->image);
	move_image(fixture.backend->device, &adapter.loaded->image);
	run_requests(&fixture, &request, 1);
	request_expect_outputs(&request, before, "after the images have moved");
	free(before.bytes);
	request_free(&fixture, &request);
	adapter_close(&fixture, &adapter);
	fixture_close(&fixture);
}
END_TEST

START_TEST(two_contexts_can_interleave_their_stages)
{
	struct fixture fixture = open_layer(_i);
	struct context *contexts[2] = { fixture.context };
	struct request requests[2];
	struct outputs expected[2];
	struct segment segments[2];
	struct batch batches[2];
	struct error err;

	ck_assert_int_eq(fixture.backend->ops->open_context(fixture.backend, &contexts[1], &err), 0);
	ck_assert_int_eq(contexts[1]->ops->reserve(contexts[1], fixture.layer, &err), 0);
	for (int i = 0; i < 2; i++) {
		requests[i] = request_create(&fixture, (struct request_options){ OP_LAYER, ROWS - i });
		run_requests(&fixture, &requests[i], 1);
		expected[i] = request_take_outputs(&requests[i]);
		segments[i] = request_segment(&requests[i], 0, ROWS - i);
		batches[i] = (struct batch){ fixture.layer, &segments[i], 1 };
	}
	for (unsigned stage = STAGE_ROUTE; stage <= STAGE_FINISH; stage <<= 1) {
		for (int i = 0; i < 2; i++)
			expect(contexts[i]->ops->enqueue(contexts[i], &batches[i], stage, &err) == 0, "%s",
			       err.message);
		for (int i = 0; i < 2; i++)
			expect(contexts[i]->ops->wait(contexts[i], &err) == 0, "%s", err.message);
	}
	for (int i = 0; i < 2; i++) {
		request_expect_outputs(&requests[i], expected[i], "stage by stage");
		free(expected[i].bytes);
		request_free(&fixture, &requests[i]);
	}
	backend_close(NULL, contexts[1]);
	fixture_close(&fixture);
}
END_TEST

TCase *interface_tests(void)
{
	TCase *tests = tcase_create("interface");

	tcase_add_loop_test(tests, images_give_the_same_bits_at_another_address, 0, 2);
	tcase_add_loop_test(tests, two_contexts_can_interleave_their_stages, 0, 2);
	return tests;
}
