/* Estimates the memory that a layer will take. */
#include "checkpoint/checkpoint.h"

#include "common/util.h"

static uint64_t row_bytes(const struct matrices *stack, const struct quantization *q)
{
	return q->coding == CODING_FLOAT ? stack->cols * dtype_size(stack->dtype) : quantized_row_bytes(q, stack->cols);
}

/* An absent stack has no rows. */
static void add_stack(struct footprint *sum, const struct matrices *stack, uint32_t count)
{
	sum->weights += (uint64_t)count * stack->rows * stack->cols;
	for (uint32_t i = 0; i < count; i++)
		sum->bytes += stack->rows * row_bytes(stack, matrix_quantization(stack, i));
}

static void add_experts(struct footprint *sum, const struct experts *experts)
{
	add_stack(sum, &experts->gate, experts->count);
	add_stack(sum, &experts->up, experts->count);
	add_stack(sum, &experts->down, experts->count);
}

struct layer_footprint layer_footprint(const struct layer_desc *desc)
{
	struct layer_footprint footprint = { 0 };

	add_stack(&footprint.router, &desc->router.weight, 1);
	add_experts(&footprint.routed, &desc->routed);
	add_experts(&footprint.dense, &desc->shared);
	add_stack(&footprint.dense, &desc->to_latent, 1);
	add_stack(&footprint.dense, &desc->from_latent, 1);
	return footprint;
}
