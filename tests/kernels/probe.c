#include "tests/kernels/probe.h"

#include <check.h>
#include <stdlib.h>

#include "common/util.h"
#include "tests/support/e2m1.h"

static void encode(const struct matrices *stack, enum coding coding, float value, void *out, size_t at)
{
	uint8_t *codes = out;

	if (coding == CODING_FLOAT)
		dtype_from_f32(codes + at * dtype_size(stack->dtype), stack->dtype, &value, 1);
	else if (coding == CODING_E4M3)
		codes[at] = f32_to_e4m3(value);
	else if (coding == CODING_E2M1)
		codes[at] = f32_to_e2m1(value);
	else
		codes[at] = (coding == CODING_UINT4 ? 8 : 128) + (int)value;
}

static int read_identity(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows, void *out,
			 struct error *err)
{
	for (size_t i = 0; i < n_rows; i++)
		for (size_t col = 0; col < stack->cols; col++)
			encode(stack, matrix_quantization(stack, index)->coding, col == first_row + i, out,
			       i * stack->cols + col);
	return 0;
}

static int read_ones(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows,
		     struct weight_group *out, struct error *err)
{
	size_t groups = DIV_ROUND_UP(stack->cols, stack->quantization[index].group);

	for (size_t i = 0; i < n_rows * groups; i++)
		out[i] = (struct weight_group){ 1, 0, 1, 1 };
	return 0;
}

struct layer_desc *probe_layer(struct random_layer_options options)
{
	options.width = options.hidden;
	options.shared_width = options.shared_width ? options.hidden : 0;
	options.latent = options.latent ? options.hidden : 0;
	options.experts = MAX(options.experts, 1);
	options.top_k = 1;

	struct layer_desc *desc = random_layer_create(&options);
	struct matrices *stacks[] = {
		&desc->routed.gate, &desc->routed.up,	&desc->routed.down, &desc->shared.gate,
		&desc->shared.up,   &desc->shared.down, &desc->to_latent,   &desc->from_latent,
	};

	for (size_t i = 0; i < ARRAY_SIZE(stacks); i++)
		if (stacks[i]->read)
			stacks[i]->read = read_identity;

	/* A softmax over one logit, which no order of operations can make inexact. */
	desc->router.score = ROUTER_SPARSE_MIXER;
	desc->router.renormalize = false;
	return desc;
}

struct quantization *probe_quantize(struct layer_desc *layer, struct matrices *stack, uint32_t count,
				    const struct random_format *format)
{
	struct quantization *all = random_quantize(random_layer_pool(layer), stack, count, format, 1, 0);

	stack->read_groups = read_ones;
	return all;
}

struct request probe_request(struct fixture *fixture, enum op op, uint32_t rows)
{
	return request_create(fixture, (struct request_options){ op, rows, .x = DTYPE_BF16, .no_weights = true });
}

void probe_check_columns(struct layer_desc *layer, uint32_t size, double floor)
{
	struct fixture fixture = fixture_open(layer, size, 0);
	struct request request = probe_request(&fixture, OP_EXPERTS, size);
	float *values = calloc(size, sizeof *values);

	ck_assert_ptr_nonnull(values);
	for (uint32_t row = 0; row < size; row++) {
		values[row] = 1;
		tensor_set_row(&request.x, row, values);
		values[row] = 0;
	}
	free(values);
	run_requests(&fixture, &request, 1);
	request_check_values(&fixture, &request, floor);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
