#include "client/ggml/call.h"

#include <stdio.h>

#include "common/dtype.h"
#include "common/util.h"

/* ---- The daemon's arithmetic ---- */

struct description {
	char text[128];
};

static struct description describe(const struct moe_experts_info *info)
{
	static const char *const names[] = {
		[0] = "an unknown activation",
		[MOE_ACTIVATION_SWIGLU] = "SwiGLU",
		[MOE_ACTIVATION_SWIGLU_STEP] = "SwiGLU that clamps after SiLU",
		[MOE_ACTIVATION_GEGLU] = "GeGLU",
		[MOE_ACTIVATION_GEGLU_TANH] = "GeGLU by tanh",
		[MOE_ACTIVATION_GELU] = "GELU",
		[MOE_ACTIVATION_GELU_TANH] = "GELU by tanh",
		[MOE_ACTIVATION_SILU] = "SiLU",
		[MOE_ACTIVATION_RELU] = "ReLU",
		[MOE_ACTIVATION_RELU_SQUARED] = "squared ReLU",
		[MOE_ACTIVATION_IDENTITY] = "no activation",
		[MOE_ACTIVATION_SITU] = "SiTU",
	};
	struct description description;

	snprintf(description.text, sizeof description.text, "%s (alpha %g, beta %g, limit %g) with weighted %s",
		 names[info->activation < ARRAY_SIZE(names) ? info->activation : 0], info->alpha, info->beta,
		 info->limit, info->weighs_inputs ? "inputs" : "outputs");
	return description;
}

static int check_arithmetic(const struct moe_model *model, const struct block *block, struct error *err)
{
	const struct moe_experts_info *ours = &block->arithmetic,
				      *theirs = moe_model_layer_experts(model, block->layer);

	if (ours->activation == theirs->activation && ours->alpha == theirs->alpha && ours->beta == theirs->beta &&
	    ours->limit == theirs->limit && ours->weighs_inputs == theirs->weighs_inputs)
		return 0;
	return error_set(err, -ENOTSUP, "in layer %u llama.cpp computes %s, but the daemon computes %s", block->layer,
			 describe(ours).text, describe(theirs).text);
}

/* ---- The shared buffer, which has the rows of y, the ids, the weights, and then x ---- */

static int reserve(struct session *session, size_t size, struct error *err)
{
	if (session->buffer) {
		if (moe_buffer_size(session->buffer) >= size)
			return 0;
		size = MAX(size, 2 * moe_buffer_size(session->buffer));

		int r = moe_buffer_release(session->buffer, MOE_ERROR(err));
		session->buffer = NULL;
		if (r < 0)
			return r;
	}
	return moe_buffer_create(session->client, MOE_BUFFER_HOST, size, &session->buffer, MOE_ERROR(err));
}

static void *data_of(const struct moe_tensor *tensor)
{
	return (char *)moe_buffer_data(tensor->buffer) + tensor->offset;
}

static void copy_rows(void *to, const void *from, size_t stride, size_t rows, size_t row_size)
{
	for (size_t row = 0; row < rows; row++)
		memcpy((char *)to + row * row_size, (const char *)from + row * stride, row_size);
}

static void write_x(char *to, enum dtype dtype, const struct ggml_tensor *x, size_t rows)
{
	for (size_t row = 0; row < rows; row++, to += x->ne[0] * dtype_size(dtype))
		dtype_from_f32(to, dtype, (const float *)((const char *)x->data + row * x->nb[2]), x->ne[0]);
}

/* An id that is out of range gets no scale, and the daemon refuses it. */
static float slot_weight(const struct block *block, size_t token, size_t k, int32_t id)
{
	const struct ggml_tensor *weights = block->weights, *scales = block->scales;

	if (!weights)
		return 1;
	const float weight =
		*(const float *)((const char *)weights->data + token * weights->nb[2] + k * weights->nb[1]);
	return scales && id >= 0 && id < scales->ne[0] ? weight * ((const float *)scales->data)[id] : weight;
}

static void write_inputs(const struct moe_call *call, const struct block *block)
{
	int32_t *ids = data_of(&call->ids);
	float *weights = data_of(&call->weights);

	write_x(data_of(&call->x), block->rounds_x ? DTYPE_BF16 : DTYPE_F32, block->x, call->rows);
	copy_rows(ids, block->ids->data, block->ids->nb[1], call->rows, call->top_k * sizeof *ids);
	for (size_t token = 0, slot = 0; token < call->rows; token++)
		for (size_t k = 0; k < call->top_k; k++, slot++)
			weights[slot] = slot_weight(block, token, k, ids[slot]);
}

int call_experts(struct session *session, const struct block *block, struct error *err)
{
	const size_t rows = block->y->ne[1], y_size = ggml_nbytes(block->y),
		     ids_size = rows * block->top_k * sizeof(int32_t);
	const size_t x_offset = ROUND_UP(y_size + 2 * ids_size, 64);

	int r = check_arithmetic(session->model, block, err);
	if (r == 0)
		r = reserve(session, x_offset + y_size, err);
	if (r < 0)
		return r;

	const struct moe_call call = {
		.size = sizeof call,
		.op = MOE_OP_EXPERTS,
		.model = session->model,
		.layer = block->layer,
		.rows = rows,
		.top_k = block->top_k,
		.x = { session->buffer, x_offset, .dtype = block->rounds_x ? MOE_BF16 : MOE_F32 },
		.y = { session->buffer, .dtype = MOE_F32 },
		.ids = { session->buffer, y_size, .dtype = MOE_I32 },
		.weights = { session->buffer, y_size + ids_size, .dtype = MOE_F32 },
	};
	write_inputs(&call, block);
	r = moe_run(session->client, &call, MOE_ERROR(err));
	if (r == 0)
		memcpy(block->y->data, data_of(&call.y), y_size);
	return r;
}
