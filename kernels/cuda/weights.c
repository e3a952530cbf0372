#include "kernels/cuda/weights.h"

#include "common/util.h"
#include "kernels/cuda/pack.h"

/* ---- Layers ---- */

struct layer_upload {
	struct weights *weights;
	const struct layer_desc *desc;
};

static image_offset upload_floats(struct uploader *up, const float *values, uint32_t n)
{
	return upload_array(up, values, n * sizeof *values);
}

/* Converts them, and pads them with zeros to `length`. NULL values are all zeros. */
static void send_floats(struct uploader *up, image_offset to, enum dtype dtype, const float *values, uint32_t n,
			uint32_t length)
{
	uint8_t *staged = upload_begin(up, length * dtype_size(dtype));

	if (staged && values)
		dtype_from_f32(staged, dtype, values, n);
	upload_send(up, to, staged, length * dtype_size(dtype));
}

static void upload_router(struct uploader *up, struct weights *weights, const struct layer_desc *desc)
{
	const struct router *router = &desc->router;
	const uint32_t experts = layer_experts(desc), pitch = row_pitch(desc->hidden);
	const uint64_t columns = shape_logit_columns(&weights->shape);
	const enum dtype dtype = weights->shape.wide_router ? DTYPE_F32 : DTYPE_BF16;

	weights->router = upload_reserve(up, columns * pitch * dtype_size(dtype));
	upload_plain(up, weights->router, &router->weight, 0, dtype, experts, pitch);
	if (weights->shape.shared_gate && upload_is_live(up))
		send_floats(up, weights->router + dtype_size(dtype) * experts * pitch, dtype, desc->shared_gate,
			    desc->hidden, pitch);
	weights->logit_bias = upload_reserve(up, columns * sizeof(float));
	send_floats(up, weights->logit_bias, DTYPE_F32, router->logit_bias, experts, columns);
	weights->router_norm = upload_floats(up, router->pre_norm, desc->hidden);

	weights->rule = (struct routing_rule){
		.score = router->score,
		.top_k = router->top_k,
		.vocabulary = router->vocabulary,
		.n_groups = router->n_groups,
		.top_groups = router->top_groups,
		.group_leaders = router->group_leaders,
		.renormalize = router->renormalize,
		.renormalize_epsilon = router->renormalize_epsilon,
		.scale = router->scale,
		.jitter = router->jitter,
	};
	weights->select_bias = upload_floats(up, router->select_bias, experts);
	weights->expert_scale = upload_floats(up, router->expert_scale, experts);
	if (router->vocabulary)
		weights->token_experts =
			upload_array(up, router->token_experts, sizeof(int32_t) * router->vocabulary * router->top_k);
}

static void upload_mlp(struct uploader *up, struct mlp_weights *mlp, const struct experts *experts,
		       const struct weights *weights)
{
	const struct projection_part gate_up[] = { { &experts->gate, experts->gate_bias },
						   { &experts->up, experts->up_bias } };
	const struct projection_part down = { &experts->down, experts->down_bias };
	const bool gated = weights->shape.gated, interleaved = gated && gate_and_up_match(experts);
	const enum dtype compute = weights->shape.compute;

	if (gated && !interleaved)
		mlp->gate = upload_projection(up, gate_up, 1, experts->count, compute);
	mlp->up = upload_projection(up, gate_up + !interleaved, 1 + interleaved, experts->count, compute);
	mlp->down = upload_projection(up, &down, 1, experts->count, compute);
}

static void upload_norms(struct uploader *up, struct mlp_weights *mlp, const struct experts *experts, uint32_t hidden)
{
	mlp->pre_norm = upload_floats(up, experts->pre_norm, hidden);
	mlp->post_norm = upload_floats(up, experts->post_norm, hidden);
}

static void upload_layer(struct uploader *up, void *context)
{
	struct weights *weights = ((struct layer_upload *)context)->weights;
	const struct layer_desc *desc = ((struct layer_upload *)context)->desc;
	const enum dtype compute = weights->shape.compute;

	weights->activation = desc->activation;
	weights->shared_activation = layer_shared_activation(desc);
	weights->norm_epsilon = desc->norm_epsilon;
	upload_router(up, weights, desc);
	if (layer_holds_experts(desc))
		upload_mlp(up, &weights->routed, &desc->routed, weights);
	upload_norms(up, &weights->routed, &desc->routed, layer_expert_hidden(desc));
	upload_norms(up, &weights->shared, &desc->shared, desc->hidden);
	if (desc->shared.count)
		upload_mlp(up, &weights->shared, &desc->shared, weights);
	if (desc->latent) {
		weights->to_latent =
			upload_projection(up, &(struct projection_part){ &desc->to_latent }, 1, 1, compute);
		weights->from_latent =
			upload_projection(up, &(struct projection_part){ &desc->from_latent }, 1, 1, compute);
	}
}

int cuda_weights_measure(struct weights *weights, const struct layer_desc *desc, uint64_t *ret_bytes, struct error *err)
{
	return upload_measure(upload_layer, &(struct layer_upload){ weights, desc }, ret_bytes, err);
}

int cuda_weights_load(struct weights *weights, const struct gpu *gpu, const struct layer_desc *desc,
		      const struct memory *image, struct error *err)
{
	return upload_all(gpu, upload_layer, &(struct layer_upload){ weights, desc }, image, err);
}

/* ---- Adapters ---- */

struct adapter_upload {
	struct cuda_adapter *adapter;
	const struct shape *shape;
	const struct adapter_desc *desc;
};

/* `twin` is an earlier update with the same A, or NULL. */
static struct device_update upload_update(struct uploader *up, image_offset table, const struct update *update,
					  const struct device_update *twin, uint32_t count, enum dtype compute)
{
	const uint64_t rank = ROUND_UP(update->rank, FRAGMENT);
	const uint64_t cols = ROUND_UP(update->a.cols, PACK_TILE), rows = ROUND_UP(update->b.rows, PACK_TILE);
	const uint64_t a_bytes = rank * cols * sizeof(uint16_t), b_bytes = rows * rank * sizeof(uint16_t);
	const image_offset a = twin ? table + twin->a : upload_reserve(up, count * a_bytes);
	const image_offset b = upload_reserve(up, count * b_bytes);

	for (uint32_t i = 0; i < count && upload_is_live(up); i++) {
		if (update->factor[i] == 0) /* no kernel reads it */
			continue;
		if (!twin)
			upload_plain(up, a + i * a_bytes, &update->a, i, compute, rank, cols);
		upload_plain(up, b + i * b_bytes, &update->b, i, compute, rows, rank);
	}
	return (struct device_update){ a - table, b - table, upload_floats(up, update->factor, count) - table, rank };
}

static void upload_adapter(struct uploader *up, void *context)
{
	const struct adapter_upload *upload = context;
	const struct expert_updates *routed = &upload->desc->routed, *shared = &upload->desc->shared;
	const struct update *updates[TARGET_COUNT] = { &routed->gate, &routed->up, &routed->down,
						       &shared->gate, &shared->up, &shared->down };
	const struct shape *shape = upload->shape;
	const uint32_t routed_count = shape->experts - shape->identity_experts;
	struct device_adapter device = { 0 };
	const image_offset table = upload->adapter->table = upload_reserve(up, sizeof device);

	for (enum target i = 0; i < TARGET_COUNT; i++) {
		const bool shares_a = (updates[i] == &routed->up && routed->up_shares_a) ||
				      (updates[i] == &shared->up && shared->up_shares_a);

		if (updates[i]->rank)
			device.updates[i] =
				upload_update(up, table, updates[i], shares_a ? &device.updates[i - 1] : NULL,
					      i < TARGET_SHARED_GATE ? routed_count : 1, shape->compute);
		upload->adapter->ranks[i] = device.updates[i].rank;
	}
	upload_copy(up, table, &device, sizeof device);
}

uint64_t cuda_adapter_measure(const struct shape *shape, const struct adapter_desc *desc)
{
	struct cuda_adapter adapter;
	uint64_t bytes;

	upload_measure(upload_adapter, &(struct adapter_upload){ &adapter, shape, desc }, &bytes, NULL);
	return bytes;
}

int cuda_adapter_load(struct cuda_adapter *adapter, const struct gpu *gpu, const struct shape *shape,
		      const struct adapter_desc *desc, const struct memory *image, struct error *err)
{
	adapter->base = (struct backend_adapter){ *image, image->size };
	return upload_all(gpu, upload_adapter, &(struct adapter_upload){ adapter, shape, desc }, image, err);
}
