#include "checkpoint/lora/updates.h"

#include "checkpoint/layer/mlp.h"
#include "common/util.h"

/* ---- Factors in memory ---- */

/* A or B of one matrix. A fused adapter interleaves its experts' columns, so whole tensors are read first. */
struct factor {
	const char *data;
	enum dtype dtype;
	uint32_t rows, cols;	   /* beyond these it is zero; both are 0 if the matrix has no update */
	size_t row_step, col_step; /* in elements */
};

static struct factor transposed(struct factor factor)
{
	return (struct factor){ factor.data, factor.dtype, factor.cols, factor.rows, factor.col_step, factor.row_step };
}

static struct factor some_rows(struct factor factor, struct row_choice choice, uint32_t rows)
{
	if (factor.data)
		factor.data += choice.first * factor.row_step * dtype_size(factor.dtype);
	factor.row_step *= choice.step;
	factor.rows = rows;
	return factor;
}

static int read_factor(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows, void *out,
		       struct error *err)
{
	const struct factor *factor = (const struct factor *)stack->source + index;
	const size_t size = dtype_size(stack->dtype), stored_size = dtype_size(factor->dtype);

	memset(out, 0, size * n_rows * stack->cols);
	for (size_t row = first_row; row < MIN(first_row + n_rows, factor->rows); row++) {
		for (size_t col = 0; col < factor->cols; col++) {
			const char *from =
				factor->data + (row * factor->row_step + col * factor->col_step) * stored_size;
			void *to = (char *)out + ((row - first_row) * stack->cols + col) * size;

			if (factor->dtype == stack->dtype)
				memcpy(to, from, size);
			else
				dtype_to_f32(to, from, factor->dtype, 1);
		}
	}
	return 0;
}

static struct matrices stack_factors(const struct factor *factors, uint32_t count, uint32_t rows, uint32_t cols)
{
	enum dtype dtype = DTYPE_NONE;

	for (const struct factor *factor = factors; factor < factors + count; factor++)
		if (factor->rows)
			dtype = !dtype || dtype == factor->dtype ? factor->dtype : DTYPE_F32;
	return (struct matrices){ dtype, rows, cols, .read = read_factor, .source = factors };
}

/* ---- Pairs of tensors ---- */

/* What has been found for a set of MLPs so far. */
struct mlp_updates {
	struct layer_block *block;
	const struct adapter_config *config;
	struct mlps mlps;
	struct role_updates {
		struct factor *a, *b; /* one for each expert, like `factors` */
		float *factors;
		uint32_t rank;
	} roles[N_ROLES];
};

struct pair {
	const struct tensor *a, *b;
	struct tensor_name target; /* what PEFT matches its patterns against */
};

/* "experts.0.up_proj" of "experts.0.up_proj.weight". */
static struct tensor_name module_of(const char *weight)
{
	return tensor_name("%.*s", (int)(strrchr(weight, '.') - weight), weight);
}

static struct tensor_name name_in_model(const struct layer_block *block, const char *name)
{
	return tensor_name("%s%s", block->prefix.text + strlen(ADAPTER_ROOT), name);
}

static bool is_targeted(const struct mlp_updates *found, const char *parameter)
{
	return adapter_targets(found->config, name_in_model(found->block, parameter).text);
}

/* PEFT wraps a module once for each parameter that it targets, so the tensors of the first lie a level deeper. */
static struct tensor_name wrapper_of(const struct mlp_updates *found, const struct mlp_weight *piece)
{
	struct tensor_name module = module_of(piece->weight.name.text);
	const char *down = found->mlps.layout->down;
	bool nested = piece->weight.stacked && piece->role != ROLE_DOWN &&
		      strcmp(module.text, module_of(down).text) == 0 && is_targeted(found, down);

	return nested ? tensor_name("%s.base_layer", module.text) : module;
}

/* Returns 1 if the weight has an update, and 0 if it has none. */
static int find_pair(const struct mlp_updates *found, const struct mlp_weight *piece, struct pair *ret,
		     struct error *err)
{
	const char *weight = piece->weight.name.text;
	struct tensor_name wrapper = wrapper_of(found, piece);
	struct tensor_name a = tensor_name("%s.lora_A.weight", wrapper.text),
			   b = tensor_name("%s.lora_B.weight", wrapper.text);
	bool as_parameter = is_targeted(found, weight);

	*ret = (struct pair){
		block_find(found->block, a.text),
		block_find(found->block, b.text),
		name_in_model(found->block, as_parameter ? weight : module_of(weight).text),
	};
	if ((piece->weight.stacked && !as_parameter) || (!ret->a && !ret->b))
		return 0;
	if (!ret->a || !ret->b)
		return block_missing(found->block, ret->a ? b.text : a.text, err);
	return 1;
}

static int find_rank(const struct mlp_updates *found, const struct tensor *a, uint32_t stacked, uint32_t *ret,
		     struct error *err)
{
	uint64_t count = MAX(stacked, 1), rank = a->shape.dims[0] / count;

	if (a->shape.rank != 2 || rank == 0 || rank * count != a->shape.dims[0])
		return tensor_refuse(a, -EINVAL, err, "has shape %s, which gives no rank for %u matrices",
				     shape_show(&a->shape).text, (uint32_t)count);
	if (rank > ADAPTER_MAX_RANK)
		return tensor_refuse(a, -ENOTSUP, err, "has rank %zu, and the limit is %d", (size_t)rank,
				     ADAPTER_MAX_RANK);
	if (found->config->rank && rank != found->config->rank)
		return tensor_refuse(a, -EINVAL, err, "has rank %u, but " ADAPTER_CONFIG_FILE " says %u",
				     (uint32_t)rank, found->config->rank);
	*ret = (uint32_t)rank;
	return 0;
}

/* A shape of three axes stands for a matrix too, whose columns are the last two. */
static int load_factor(struct layer_block *block, const struct tensor *tensor, struct tensor_shape shape,
		       struct factor *ret, struct error *err)
{
	const uint32_t rows = shape.dims[0], cols = shape.dims[1] * (shape.rank == 3 ? shape.dims[2] : 1);

	*ret = (struct factor){ NULL, tensor->dtype, rows, cols, cols, 1 };
	if (!dtype_is_float(tensor->dtype))
		return tensor_refuse(tensor, -ENOTSUP, err, "is %s, but must be BF16, F16 or F32", tensor->type);
	int r = tensor_check_shape(tensor, shape, err);
	block_take(block, tensor);
	if (r < 0 || block->mode == LAYER_HEADERS_ONLY)
		return r;

	char *data = pool_alloc(&block->pool, 1, tensor->size);
	ret->data = data;
	return data ? file_read(tensor->file, tensor->offset, tensor->size, data, err) : error_no_memory(err);
}

/* ---- Fused adapters: whether B A is the update or its transpose depends on the version of PEFT ---- */

enum side {
	SIDE_UNKNOWN,
	SIDE_INPUTS, /* what a row of A spans */
	SIDE_OUTPUTS,
};

static int side_by_shape(void *context, const struct mlp_weight *piece, struct error *err)
{
	const struct weight *weight = &piece->weight;
	struct pair pair;

	if (weight->rows == weight->cols || find_pair(context, piece, &pair, NULL) <= 0)
		return SIDE_UNKNOWN;
	return pair.a->shape.dims[1] == weight->rows ? SIDE_OUTPUTS : SIDE_INPUTS;
}

static enum side side_by_version(const struct mlp_updates *found)
{
	const struct mlp_layout *published = found->block->config->family.layouts[0];
	uint64_t version = found->config->peft_version;

	if (published->transposed && !published->interleaved)
		return SIDE_UNKNOWN; /* that would also depend on the version of transformers */
	if (version < PEFT_VERSION(0, 19, 0))
		return published->transposed ? SIDE_INPUTS : SIDE_OUTPUTS;
	return version == PEFT_VERSION(0, 19, 0) ? SIDE_OUTPUTS : SIDE_INPUTS;
}

static enum side find_side(struct mlp_updates *found, const struct mlp_weight *piece)
{
	if (!piece->weight.stacked)
		return SIDE_INPUTS;

	enum side side = mlps_visit(&found->mlps, side_by_shape, found, NULL);
	return side ? side : side_by_version(found);
}

/* ---- Experts ---- */

/* Of one expert: `a` is [rank][inputs], and `b` [outputs][rank] for all of the piece's roles. */
static void note_update(struct mlp_updates *found, const struct mlp_weight *piece, uint32_t expert, struct factor a,
			struct factor b, float factor)
{
	for (uint32_t part = 0; part < piece->n_roles; part++) {
		struct role_updates *role = &found->roles[piece->role + part];

		role->a[expert] = a;
		role->b[expert] = some_rows(b, mlp_rows(piece, part), b.rows / piece->n_roles);
		role->factors[expert] = factor;
		role->rank = MAX(role->rank, a.rows);
	}
}

/* Unsloth may keep each expert's columns of B together. It says so in the config, or gives B an axis for the experts.
 */
static bool is_declared_grouped(const struct adapter_config *config, const struct mlp_weight *piece)
{
	return piece->weight.stacked && (piece->role == ROLE_DOWN ? config->grouped_down : config->grouped_gate_up);
}

static int take_pair(struct mlp_updates *found, const struct mlp_weight *piece, const struct pair *pair, uint32_t rank,
		     struct error *err)
{
	const struct weight *weight = &piece->weight;
	const uint32_t count = MAX(weight->stacked, 1);
	const enum side side = find_side(found, piece);
	const bool flipped = side == SIDE_OUTPUTS;
	const uint32_t a_cols = flipped ? weight->rows : weight->cols, b_rows = flipped ? weight->cols : weight->rows;
	const bool has_expert_axis = weight->stacked && pair->b->shape.rank == 3;
	const bool grouped = has_expert_axis || is_declared_grouped(found->config, piece);
	struct factor all_a, all_b;
	float factor;

	if (side == SIDE_UNKNOWN)
		return tensor_refuse(pair->a, -ENOTSUP, err,
				     "is for square matrices, so it may or may not be transposed");
	found->block->flips_updates |= flipped;
	found->block->grouped_roles |= (uint32_t)grouped << piece->role;

	int r = adapter_factor(found->config, pair->target.text, rank, &factor, err);
	if (r == 0)
		r = load_factor(found->block, pair->a, SHAPE((uint64_t)count * rank, a_cols), &all_a, err);
	if (r == 0)
		r = load_factor(found->block, pair->b,
				has_expert_axis ? SHAPE(b_rows, count, rank) : SHAPE(b_rows, (uint64_t)count * rank),
				&all_b, err);

	/* An expert has consecutive rows of A, and in PEFT's own layout every count-th column of B. */
	for (uint32_t i = 0; r == 0 && i < count; i++) {
		struct factor a = some_rows(all_a, (struct row_choice){ i * rank, 1 }, rank);
		struct factor b =
			some_rows(transposed(all_b),
				  grouped ? (struct row_choice){ i * rank, 1 } : (struct row_choice){ i, count }, rank);

		note_update(found, piece, piece->expert + i, flipped ? b : a, transposed(flipped ? a : b), factor);
	}
	return r;
}

static int take_weight(void *context, const struct mlp_weight *piece, struct error *err)
{
	struct mlp_updates *found = context;
	struct pair pair;
	uint32_t rank = 0;

	/* A second update of a matrix stays untaken, and is refused as such. */
	if (found->roles[piece->role].a[piece->expert].rows)
		return 0;
	int r = find_pair(found, piece, &pair, err);
	if (r <= 0)
		return r;
	r = find_rank(found, pair.a, piece->weight.stacked, &rank, err);
	return r < 0 ? r : take_pair(found, piece, &pair, rank, err);
}

/* To quantize gpt-oss, Unsloth makes a list of modules of each stack: "experts.down_projs.3" of "experts.down_proj". */
static int take_listed_weights(void *context, const struct mlp_weight *stack, struct error *err)
{
	struct mlp_weight piece = *stack;
	int r = 0;

	piece.weight.stacked = 0;
	for (piece.expert = 0; r == 0 && piece.expert < stack->weight.stacked; piece.expert++) {
		piece.weight.name = tensor_name("%ss.%u.weight", stack->weight.name.text, piece.expert);
		r = take_weight(context, &piece, err);
	}
	return r;
}

static bool up_shares_a(const struct mlp_updates *found)
{
	const struct role_updates *gate = &found->roles[ROLE_GATE], *up = &found->roles[ROLE_UP];

	for (uint32_t i = 0; i < found->mlps.count; i++)
		if (!up->a[i].data || up->a[i].data != gate->a[i].data)
			return false;
	return true;
}

/* An adapter has the layout that the model had in memory, which need not be the one on disk. */
static int describe_experts(struct expert_updates *updates, struct mlp_updates found,
			    const struct mlp_layout *const *layouts, struct error *err)
{
	struct update *outputs[N_ROLES] = { &updates->gate, &updates->up, &updates->down };
	const struct mlps *mlps = &found.mlps;
	int r = 0;

	for (struct role_updates *role = found.roles; role < found.roles + N_ROLES; role++) {
		role->a = pool_alloc(&found.block->pool, mlps->count, sizeof *role->a);
		role->b = pool_alloc(&found.block->pool, mlps->count, sizeof *role->b);
		role->factors = pool_alloc(&found.block->pool, mlps->count, sizeof *role->factors);
		if (!role->a || !role->b || !role->factors)
			return error_no_memory(err);
	}
	for (size_t i = 0; r == 0 && i < FAMILY_MAX_CHOICES && layouts[i]; i++) {
		found.mlps.layout = layouts[i];
		r = mlps_visit(mlps, take_weight, &found, err);
		if (r == 0 && layouts[i]->interleaved)
			r = mlps_visit(mlps, take_listed_weights, &found, err);
	}
	updates->up_shares_a = up_shares_a(&found);
	for (enum role i = 0; r == 0 && i < N_ROLES; i++) {
		const struct role_updates *role = &found.roles[i];

		if (role->rank)
			*outputs[i] = (struct update){
				.rank = role->rank,
				.a = stack_factors(role->a, mlps->count, role->rank, mlp_inputs(mlps, i)),
				.b = stack_factors(role->b, mlps->count, mlp_outputs(mlps, i), role->rank),
				.factor = role->factors,
			};
	}
	return r;
}

int describe_updates(struct adapter_desc *desc, struct layer_block *block, const struct adapter_config *config,
		     struct error *err)
{
	const struct model_config *model = block->config;

	*desc = (struct adapter_desc){ 0 };
	int r = describe_experts(&desc->routed, (struct mlp_updates){ block, config, routed_mlps(model) },
				 model->family.layouts, err);
	if (r < 0 || model->layer.shared.count == 0)
		return r;

	struct mlps shared = shared_mlps(model);
	shared.module = block_choose_module(block, model->family.shared.modules);
	return describe_experts(&desc->shared, (struct mlp_updates){ block, config, shared },
				model->family.shared.layouts, err);
}
