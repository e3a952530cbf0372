#include "checkpoint/layer/describe.h"

#include <math.h>

#include "checkpoint/layer/mlp.h"
#include "checkpoint/quant/bind.h"
#include "common/util.h"

/* A NULL name is a vector that the layer does not have. */
static int take_vector(struct layer_block *block, const char *name, uint32_t length, const float **ret,
		       struct error *err)
{
	float *values = NULL;
	int r = name ? block_read_floats(block, name, SHAPE(length), &values, err) : 0;

	*ret = values;
	return r;
}

static const char *optional_name(const struct layer_block *block, const struct optional_tensor *tensor, bool present)
{
	return present ? block_choose(block, tensor->names) : NULL;
}

/* Some quantizers give every matrix a bias of zeros. `format` is NULL for a matrix of floats. */
static int drop_zero_bias(struct layer_block *block, const struct weight *weight, const struct format *format,
			  struct error *err)
{
	if (!format || !format->zero_bias)
		return 0;

	struct tensor_name name = weight_part(weight->name.text, "bias");
	const struct tensor *tensor = block_find(block, name.text);
	float *bias;

	if (!tensor || block_has_taken(block, tensor))
		return 0;
	int r = block_read_floats(block, name.text, SHAPE(weight->rows), &bias, err);
	for (uint32_t i = 0; r == 0 && i < weight->rows; i++)
		if (bias[i] != 0)
			r = tensor_refuse(tensor, -ENOTSUP, err, "is not all zeros, but this family has no such bias");
	return r;
}

static const struct format *format_of(const struct matrix *matrix)
{
	return matrix->scheme ? matrix->scheme->format : NULL;
}

/* A matrix that is not an expert's. */
static int take_matrix(struct layer_block *block, struct weight weight, struct matrices *ret, struct error *err)
{
	struct matrix *matrix = pool_alloc(&block->pool, 1, sizeof *matrix);

	if (!matrix)
		return error_no_memory(err);
	int r = bind_weight(block, &weight, matrix, err);
	if (r == 0)
		r = drop_zero_bias(block, &weight, format_of(matrix), err);
	return r < 0 ? r
		     : matrix_stack(matrix, 1, matrix_common_dtype(matrix, 1), weight.rows, weight.cols, &block->pool,
				    ret, err);
}

static bool is_quantized(const struct layer_block *block, const char *weight)
{
	const struct tensor *part = block_find_part(block, weight);

	return part && !part->gguf_type && !dtype_is_float(part->dtype);
}

/* A matrix that back ends take only as floats. */
static int take_floats(struct layer_block *block, struct weight weight, struct matrices *ret, struct error *err)
{
	const struct format *format;

	weight.as_floats = true;
	if (!is_quantized(block, weight.name.text))
		return take_matrix(block, weight, ret, err);

	int r = bind_decoded(block, &weight, ret, &format, err);
	return r != 0 ? r : drop_zero_bias(block, &weight, format, err);
}

/* ---- Experts ---- */

/* What has been found of a set of MLPs so far. */
struct mlp_tensors {
	struct layer_block *block;
	struct matrix *matrices[N_ROLES]; /* one array: every gate, then every up, then every down */
	float *biases[N_ROLES];		  /* NULL without */
};

static int take_bias(struct mlp_tensors *found, const struct mlp_weight *piece, struct error *err)
{
	const struct weight *weight = &piece->weight;
	uint32_t count = MAX(weight->stacked, 1), rows = piece->n_roles == 2 ? weight->rows / 2 : weight->rows;
	float *stored;

	int r = block_read_floats(found->block, weight_part(weight->name.text, "bias").text,
				  weight->stacked ? SHAPE(count, weight->rows) : SHAPE(weight->rows), &stored, err);
	for (uint32_t part = 0; r == 0 && part < piece->n_roles; part++) {
		float *bias = found->biases[piece->role + part] + (size_t)piece->expert * rows;
		struct row_choice choice = mlp_rows(piece, part);

		for (size_t i = 0; i < count; i++)
			for (size_t row = 0; row < rows; row++)
				*bias++ = stored[i * weight->rows + choice.first + row * choice.step];
	}
	return r;
}

/* Whether the blocks of such a tensor run through, or start afresh with the up matrix, depends on who wrote it. */
static int check_blocks_align(const struct mlp_weight *piece, const struct matrix *matrix, struct error *err)
{
	uint32_t height = matrix->scheme ? MAX(matrix->scheme->block_rows, 1) : 1;

	if (piece->weight.stacked && !piece->interleaved && piece->weight.rows / 2 % height != 0)
		return tensor_refuse(matrix->scales.tensor, -ENOTSUP, err,
				     "has a block of %u rows that spans the gate and the up matrix", height);
	return 0;
}

static int take_weight(void *context, const struct mlp_weight *piece, struct error *err)
{
	struct mlp_tensors *found = context;
	struct matrix *first = found->matrices[piece->role] + piece->expert;

	int r = bind_weight(found->block, &piece->weight, first, err);
	if (r == 0 && piece->n_roles > 1)
		r = check_blocks_align(piece, first, err);
	if (r < 0)
		return r;
	for (uint32_t part = 0; part < piece->n_roles; part++) {
		struct matrix *matrices = found->matrices[piece->role + part] + piece->expert;
		struct row_choice choice = mlp_rows(piece, part);

		for (uint32_t i = 0; i < MAX(piece->weight.stacked, 1); i++) {
			matrices[i] = first[i];
			matrices[i].first_row = choice.first;
			matrices[i].row_step = choice.step;
		}
	}
	if (found->biases[ROLE_UP])
		return take_bias(found, piece, err);
	return drop_zero_bias(found->block, &piece->weight, format_of(first), err);
}

static int make_room(struct mlp_tensors *found, const struct mlps *mlps, struct error *err)
{
	struct pool *pool = &found->block->pool;
	struct matrix *matrices = pool_alloc(pool, N_ROLES * mlps->count, sizeof *matrices);

	if (!matrices)
		return error_no_memory(err);
	for (enum role role = mlps->gated ? ROLE_GATE : ROLE_UP; role < N_ROLES; role++) {
		found->matrices[role] = matrices + role * mlps->count;
		if (mlps->biased)
			found->biases[role] = pool_alloc(pool, mlps->count, mlp_outputs(mlps, role) * sizeof(float));
	}
	return pool->failed ? error_no_memory(err) : 0;
}

static int describe_experts(struct experts *experts, struct layer_block *block, const struct mlps *mlps,
			    const char *pre_norm, const char *post_norm, struct error *err)
{
	struct matrices *stacks[N_ROLES] = { &experts->gate, &experts->up, &experts->down };
	enum role first = mlps->gated ? ROLE_GATE : ROLE_UP;
	struct mlp_tensors found = { block };

	int r = make_room(&found, mlps, err);
	if (r == 0)
		r = mlps_visit(mlps, take_weight, &found, err);
	for (enum role role = first; r == 0 && role < N_ROLES; role++) {
		enum dtype dtype = role == ROLE_DOWN ? matrix_common_dtype(found.matrices[role], mlps->count)
						     : matrix_common_dtype(found.matrices[first],
									   (ROLE_DOWN - first) * mlps->count);

		r = matrix_stack(found.matrices[role], mlps->count, dtype, mlp_outputs(mlps, role),
				 mlp_inputs(mlps, role), &block->pool, stacks[role], err);
	}
	experts->gate_bias = found.biases[ROLE_GATE];
	experts->up_bias = found.biases[ROLE_UP];
	experts->down_bias = found.biases[ROLE_DOWN];
	if (r == 0)
		r = take_vector(block, pre_norm, block->config->layer.hidden, &experts->pre_norm, err);
	if (r == 0)
		r = take_vector(block, post_norm, block->config->layer.hidden, &experts->post_norm, err);
	return r;
}

struct census {
	const struct layer_block *block;
	uint32_t seen;
	int fit;
};

/* Two layouts may share their names, and differ only in the order of the axes. */
static int count_fit(void *context, const struct mlp_weight *piece, struct error *err)
{
	struct census *census = context;
	const struct tensor *part = block_find_part(census->block, piece->weight.name.text);
	struct tensor_shape shape = weight_values(&piece->weight, NULL).shape;
	const uint32_t outputs = shape.rank - (piece->weight.transposed ? 1 : 2); /* an axis that is seldom packed */

	if (part)
		census->fit +=
			1 + shape_equal(&part->shape, &shape) + (part->shape.dims[outputs] == shape.dims[outputs]);
	return ++census->seen == N_ROLES;
}

/* The layout that the first few weights fit best, and the earlier of two that they fit alike. */
static struct mlps choose_layout(const struct layer_block *block, struct mlps mlps,
				 const struct mlp_layout *const *layouts)
{
	const struct mlp_layout *best = layouts[0];
	int best_fit = 0;

	for (size_t i = 0; i < FAMILY_MAX_CHOICES && layouts[i]; i++) {
		struct census census = { block };

		mlps.layout = layouts[i];
		mlps_visit(&mlps, count_fit, &census, NULL);
		if (census.fit > best_fit) {
			best = layouts[i];
			best_fit = census.fit;
		}
	}
	mlps.layout = best;
	return mlps;
}

static struct weight plain_weight(const char *name, uint32_t rows, uint32_t cols)
{
	return (struct weight){ tensor_name("%s", name), .rows = rows, .cols = cols };
}

static int describe_routed(struct layer_desc *desc, struct layer_block *block, struct error *err)
{
	const struct model_family *family = &block->config->family;
	struct mlps mlps = choose_layout(block, routed_mlps(block->config), family->layouts);

	int r = describe_experts(&desc->routed, block, &mlps, family->norms.routed_pre, family->norms.routed_post, err);
	if (r == 0 && desc->latent)
		r = take_matrix(block, plain_weight(family->to_latent, desc->latent, desc->hidden), &desc->to_latent,
				err);
	if (r == 0 && desc->latent)
		r = take_matrix(block, plain_weight(family->from_latent, desc->hidden, desc->latent),
				&desc->from_latent, err);
	if (r == 0 && block->config->latent_norm)
		r = take_vector(block, family->latent_norm.names[0], desc->latent, &desc->routed.post_norm, err);
	return r;
}

static int take_shared_gate(struct layer_desc *desc, struct layer_block *block, struct error *err)
{
	const char *name = block_choose(block, block->config->family.shared.gate.names);
	struct matrices gate;

	if (!is_quantized(block, name))
		return take_vector(block, name, desc->hidden, &desc->shared_gate, err);

	float *values = pool_alloc(&block->pool, desc->hidden, sizeof *values);
	if (!values)
		return error_no_memory(err);
	desc->shared_gate = values;

	int r = take_floats(block, plain_weight(name, 1, desc->hidden), &gate, err);
	return r != 0 || block->mode == LAYER_HEADERS_ONLY ? r : gate.read(&gate, 0, 0, 1, values, err);
}

/* A gate of zeros weighs the shared expert by a half. */
static int halve_output(struct layer_desc *desc, struct layer_block *block, struct error *err)
{
	desc->router.scale /= 2;
	desc->shared_gate = pool_alloc(&block->pool, desc->hidden, sizeof(float));
	return desc->shared_gate ? 0 : error_no_memory(err);
}

static int describe_shared(struct layer_desc *desc, struct layer_block *block, struct error *err)
{
	const struct model_config *config = block->config;
	const struct model_family *family = &config->family;
	struct mlps mlps = shared_mlps(config);

	mlps.module = block_choose_module(block, family->shared.modules);
	mlps = choose_layout(block, mlps, family->shared.layouts);

	int r = describe_experts(&desc->shared, block, &mlps, family->norms.shared_pre, family->norms.shared_post, err);
	if (r == 0 && config->shared_gate)
		r = take_shared_gate(desc, block, err);
	return r == 0 && config->averages ? halve_output(desc, block, err) : r;
}

/* ---- The router ---- */

static int take_router_norm(struct layer_desc *desc, struct layer_block *block, struct error *err)
{
	float *norm;
	int r = block_read_floats(block, block->config->family.norms.router, SHAPE(desc->hidden), &norm, err);

	for (uint32_t i = 0; r == 0 && i < desc->hidden; i++)
		norm[i] /= sqrtf((float)desc->hidden);
	desc->router.pre_norm = norm;
	return r;
}

static int take_token_experts(struct layer_desc *desc, struct layer_block *block, struct error *err)
{
	const char *name = block->config->family.token_experts;
	struct router *router = &desc->router;
	int32_t *table;

	router->vocabulary = block->config->layers.vocabulary;
	int r = block_read_integers(block, name, SHAPE(router->vocabulary, router->top_k), &table, err);
	for (size_t i = 0; r == 0 && i < (size_t)router->vocabulary * router->top_k; i++)
		if ((uint32_t)table[i] >= desc->routed.count)
			r = tensor_refuse(block_find(block, name), -EINVAL, err,
					  "sends token %zu to expert %d, but there are %u", i / router->top_k, table[i],
					  desc->routed.count);
	router->token_experts = table;
	return r;
}

static int describe_router(struct layer_desc *desc, struct layer_block *block, bool hashed, struct error *err)
{
	const struct model_config *config = block->config;
	const struct model_family *family = &config->family;
	struct router *router = &desc->router;
	const uint32_t experts = layer_experts(desc);

	/* The bias comes first, so that it is not taken for a quantizer's bias of zeros. */
	int r = take_vector(block, optional_name(block, &family->logit_bias, config->logit_bias), experts,
			    &router->logit_bias, err);
	if (r == 0)
		r = take_floats(block, plain_weight(block_choose(block, family->routers), experts, desc->hidden),
				&router->weight, err);
	if (r == 0)
		r = take_vector(block, optional_name(block, &family->select_bias, config->select_bias && !hashed),
				experts, &router->select_bias, err);
	if (r == 0)
		r = take_vector(block, family->expert_scale, experts, &router->expert_scale, err);
	if (r == 0 && family->norms.router)
		r = take_router_norm(desc, block, err);
	if (r == 0 && hashed)
		r = take_token_experts(desc, block, err);
	return r;
}

int describe_layer(struct layer_desc *desc, struct layer_block *block, enum layer_kind kind, struct error *err)
{
	const struct model_config *config = block->config;
	const struct tensor *of_mlx = block_find(block, "switch_mlp.gate_proj.weight");

	if (of_mlx)
		return tensor_refuse(of_mlx, -ENOTSUP, err,
				     "is in MLX's layout, which is not served; " OTHER_FORMAT_ADVICE);
	*desc = config->layer;
	if (config->limits[block->number] != 0)
		desc->activation.limit = config->limits[block->number];
	if (config->shared_limits[block->number] != 0)
		desc->shared_limit = config->shared_limits[block->number];

	int r = describe_router(desc, block, kind == LAYER_HASHED, err);
	if (r == 0)
		r = describe_routed(desc, block, err);
	if (r == 0 && desc->shared.count > 0)
		r = describe_shared(desc, block, err);
	return r < 0 ? r : block_check_all_taken(block, err);
}
