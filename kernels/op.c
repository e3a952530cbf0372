#include "kernels/op.h"

#include <inttypes.h>

#define MAY_READ (USE_READ | USE_OPTIONAL)
#define MAY_WRITE (USE_WRITTEN | USE_OPTIONAL)

/* clang-format off */
const struct op_info op_table[OP_END] = {
	/*                          routes experts whole    x         y            ids          weights    token ids    logits */
	[OP_EXPERTS] = { "experts", false, true,   false, { USE_READ, USE_WRITTEN, USE_READ,    MAY_READ,  USE_IGNORED, MAY_READ } },
	[OP_LAYER]   = { "layer",   true,  true,   true,  { USE_READ, USE_WRITTEN, MAY_WRITE,   MAY_WRITE, USE_READ,    0 } },
	[OP_ROUTE]   = { "route",   true,  false,  false, { USE_READ, 0,           USE_WRITTEN, MAY_WRITE, USE_READ,    0 } },
};
/* clang-format on */

uint32_t op_columns(enum op op, int tensor, uint32_t top_k, const struct layer_sizes *layer)
{
	if (tensor == TENSOR_X || tensor == TENSOR_Y)
		return op_table[op].routes ? layer->hidden : layer->expert_hidden;
	return tensor == TENSOR_TOKEN_IDS ? 1 : tensor == TENSOR_LOGITS ? layer->experts : top_k;
}

int op_check(int op, uint64_t top_k, const struct layer_sizes *layer, struct error *err)
{
	if (op < OP_EXPERTS || op >= OP_END)
		return error_set(err, -ENOTSUP, "unknown operation %d", op);
	if (top_k < 1 || top_k > LAYER_MAX_TOP_K)
		return error_set(err, -EINVAL, "top_k is %" PRIu64 ", and the limit is %d", top_k, LAYER_MAX_TOP_K);
	if (op_table[op].routes && top_k != layer->top_k)
		return error_set(err, -EINVAL, "top_k is %" PRIu64 ", but the layer's router chooses %u experts", top_k,
				 layer->top_k);
	return 0;
}
