#include "tests/checkpoint/fixture.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "common/json_file.h"
#include "common/util.h"

#define NAME_SIZE 128

enum part {
	GATE,
	UP,
	DOWN,
	SHARED_GATE,
	SHARED_UP,
	SHARED_DOWN,
	SHARED_WEIGHT,
	ROUTER,
	ROUTER_BIAS,
	GATE_BIAS,
	UP_BIAS,
	DOWN_BIAS,
};

static const char *const proj[] = { "gate_proj.weight", "up_proj.weight", "down_proj.weight" };
static const char *const w123[] = { "w1.weight", "w3.weight", "w2.weight" };
static const char *const fused[] = { "experts.gate_up_proj", NULL, "experts.down_proj" };
static const char *const granite[] = { "input_linear.weight", NULL, "output_linear.weight" };

#define QWEN "num_experts", "moe_intermediate_size", "mlp", "gate.weight"
#define DEEPSEEK "n_routed_experts", "moe_intermediate_size", "mlp", "gate.weight"
#define LOCAL "num_local_experts", "intermediate_size"
#define SELECT_BIAS "gate.e_score_correction_bias"

static const struct form_row {
	const char *model_type, *experts_key, *width_key, *block, *router;
	const char *const *names;
	const char *shared, *router_bias;
} forms[N_FORMS] = {
	[FORM_QWEN3] = { "qwen3_moe", QWEN, proj },
	[FORM_QWEN3_FUSED] = { "qwen3_moe", QWEN, fused },
	[FORM_QWEN2] = { "qwen2_moe", QWEN, proj, "shared_expert" },
	[FORM_OLMOE] = { "olmoe", "num_experts", "intermediate_size", "mlp", "gate.weight", proj },
	[FORM_MIXTRAL] = { "mixtral", LOCAL, "block_sparse_moe", "gate.weight", w123 },
	[FORM_MIXTRAL_FUSED] = { "mixtral", LOCAL, "mlp", "gate.weight", fused },
	[FORM_GRANITE] = { "granitemoe", LOCAL, "block_sparse_moe", "router.layer.weight", granite },
	[FORM_GRANITE_FUSED] = { "granitemoe", LOCAL, "block_sparse_moe", "router.weight", fused },
	[FORM_DEEPSEEK_V2] = { "deepseek_v2", DEEPSEEK, proj, "shared_experts" },
	[FORM_DEEPSEEK_V3] = { "deepseek_v3", DEEPSEEK, proj, "shared_experts", SELECT_BIAS },
	[FORM_DEEPSEEK_V3_FUSED] = { "deepseek_v3", DEEPSEEK, fused, "shared_experts", SELECT_BIAS },
	[FORM_GLM4] = { "glm4_moe", DEEPSEEK, proj, "shared_experts", SELECT_BIAS },
	[FORM_GPT_OSS] = { "gpt_oss", LOCAL, "mlp", "router.weight", fused, NULL, "router.bias" },
};

/* Names one matrix, or one expert's bias. */
struct place {
	uint32_t layer;
	enum part part;
	uint32_t expert;
};

/* Exact in every dtype. */
static float element(struct place place, uint32_t row, uint32_t col)
{
	const uint32_t keys[] = { place.layer, place.part, place.expert, row, col };
	uint32_t hash = 0;

	for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
		hash = (hash + keys[i] + 1) * 0x9e3779b1, hash ^= hash >> 15;
	return (float)((int)(hash % 511) - 255) / 64;
}

struct tensor_out *fixture_find(const struct fixture *fixture, const char *name)
{
	for (size_t i = 0; i < fixture->count; i++)
		if (strcmp(fixture->tensors[i].name, name) == 0)
			return &fixture->tensors[i];
	return NULL;
}

static struct tensor_out *append(struct fixture *fixture, const char *name, enum dtype dtype, struct tensor_shape shape)
{
	if (fixture->count == fixture->capacity) {
		fixture->capacity = 2 * fixture->capacity + 16;
		fixture->tensors = reallocarray(fixture->tensors, fixture->capacity, sizeof *fixture->tensors);
	}

	struct tensor_out tensor = { strdup(name), dtype, shape, calloc(shape_elements(&shape), dtype_size(dtype)) };
	if (!fixture->tensors || !tensor.name || !tensor.data) /* an assertion that passes costs a system call */
		abort();
	fixture->tensors[fixture->count] = tensor;
	return &fixture->tensors[fixture->count++];
}

static void free_tensor(const struct tensor_out *tensor)
{
	free((void *)tensor->name);
	free((void *)tensor->data);
}

void fixture_drop(struct fixture *fixture, const char *name)
{
	struct tensor_out *tensor = fixture_find(fixture, name);

	ck_assert_msg(tensor, "there is no %s", name);
	free_tensor(tensor);
	*tensor = fixture->tensors[--fixture->count];
}

void fixture_put(struct fixture *fixture, const char *name, enum dtype dtype, struct tensor_shape shape)
{
	if (fixture_find(fixture, name))
		fixture_drop(fixture, name);
	append(fixture, name, dtype, shape);
}

static struct tensor_out *add(struct fixture *fixture, uint32_t layer, const char *module, const char *name,
			      struct tensor_shape shape)
{
	char path[NAME_SIZE];

	snprintf(path, sizeof path, "model.layers.%u.%s.%s%s%s", layer, forms[fixture->form].block, module,
		 *module ? "." : "", name);
	return append(fixture, path, fixture->dtype, shape);
}

static void store(const struct tensor_out *tensor, size_t index, float value)
{
	dtype_from_f32((char *)tensor->data + index * dtype_size(tensor->dtype), tensor->dtype, &value, 1);
}

static void add_matrix(struct fixture *fixture, struct place place, const char *module, const char *name,
		       struct tensor_shape shape)
{
	const struct tensor_out *tensor = add(fixture, place.layer, module, name, shape);
	size_t rows = shape.rank > 1 ? shape.dims[0] : 1, cols = shape.dims[shape.rank - 1];

	for (size_t i = 0; i < rows * cols; i++)
		store(tensor, i, element(place, i / cols, i % cols));
}

static void add_mlp(struct fixture *fixture, struct place gate, const char *module, const char *const *names,
		    uint32_t width)
{
	uint32_t hidden = fixture->sizes.hidden;

	for (int i = GATE; i <= DOWN; i++)
		add_matrix(fixture, (struct place){ gate.layer, gate.part + i, gate.expert }, module, names[i],
			   i == DOWN ? SHAPE(hidden, width) : SHAPE(width, hidden));
}

/* With two parts, `first` and the next share the tensor. With no `cols`, it holds biases. */
static void add_stacked(struct fixture *fixture, struct place first, uint32_t parts, const char *name, uint32_t rows,
			uint32_t cols)
{
	bool gpt_oss = fixture->form == FORM_GPT_OSS;
	size_t experts = fixture->sizes.experts, outputs = parts * rows, inputs = MAX(cols, 1);
	struct tensor_shape shape = gpt_oss ? SHAPE(experts, inputs, outputs) : SHAPE(experts, outputs, inputs);
	const struct tensor_out *tensor = add(fixture, first.layer, "", name, cols ? shape : SHAPE(experts, outputs));

	for (size_t i = 0; i < experts * outputs * inputs; i++) {
		size_t within = i % (outputs * inputs);
		size_t output = gpt_oss ? within % outputs : within / inputs;
		size_t input = gpt_oss ? within / outputs : within % inputs;
		size_t part = gpt_oss ? output % parts : output / rows, row = gpt_oss ? output / parts : output % rows;
		struct place place = { first.layer, first.part + part, i / (outputs * inputs) };

		store(tensor, i, cols ? element(place, row, input) : element(place, 0, row));
	}
}

static void add_layer(struct fixture *fixture, uint32_t layer)
{
	const struct form_row *form = &forms[fixture->form];
	uint32_t hidden = fixture->sizes.hidden, width = fixture->sizes.width, experts = fixture->sizes.experts;

	add_matrix(fixture, (struct place){ layer, ROUTER }, "", form->router, SHAPE(experts, hidden));
	if (form->router_bias)
		add_matrix(fixture, (struct place){ layer, ROUTER_BIAS }, "", form->router_bias, SHAPE(experts));
	for (uint32_t expert = 0; form->names[UP] && expert < experts; expert++) {
		char module[NAME_SIZE / 4];

		snprintf(module, sizeof module, "experts.%u", expert);
		add_mlp(fixture, (struct place){ layer, GATE, expert }, module, form->names, width);
	}
	if (!form->names[UP]) {
		add_stacked(fixture, (struct place){ layer, GATE }, 2, form->names[GATE], width, hidden);
		add_stacked(fixture, (struct place){ layer, DOWN }, 1, form->names[DOWN], hidden, width);
	}
	if (fixture->form == FORM_GPT_OSS) {
		add_stacked(fixture, (struct place){ layer, GATE_BIAS }, 2, "experts.gate_up_proj_bias", width, 0);
		add_stacked(fixture, (struct place){ layer, DOWN_BIAS }, 1, "experts.down_proj_bias", hidden, 0);
	}
	if (form->shared)
		add_mlp(fixture, (struct place){ layer, SHARED_GATE }, form->shared, proj, 2 * width);
	if (fixture->form == FORM_QWEN2)
		add_matrix(fixture, (struct place){ layer, SHARED_WEIGHT }, "shared_expert_gate", "weight",
			   SHAPE(1, hidden));
}

void fixture_configure(struct fixture *fixture, const char *patch)
{
	json_object *changes = json_tokener_parse(patch);

	ck_assert_msg(changes, "not JSON: %s", patch);
	json_object_object_foreach (changes, key, value) {
		if (value && strcmp(json_object_get_string(value), "absent") == 0)
			json_object_object_del(fixture->config, key);
		else
			json_object_object_add(fixture->config, key, json_object_get(value));
	}
	json_object_put(changes);
}

struct fixture fixture_make(enum form form, struct sizes sizes, enum dtype dtype)
{
	struct fixture fixture = { form, sizes, dtype, json_object_new_object() };
	char keys[512];

	snprintf(keys, sizeof keys,
		 "{'model_type': '%s', 'hidden_size': %u, '%s': %u, '%s': %u, 'num_hidden_layers': %u, "
		 "'num_experts_per_tok': 2, 'first_k_dense_replace': 0, 'n_group': 1, 'topk_group': 1, "
		 "'n_shared_experts': 2, 'shared_expert_intermediate_size': %u}",
		 forms[form].model_type, sizes.hidden, forms[form].width_key, sizes.width, forms[form].experts_key,
		 sizes.experts, sizes.layers, 2 * sizes.width);
	fixture_configure(&fixture, keys);
	for (uint32_t layer = 0; layer < sizes.layers; layer++)
		add_layer(&fixture, layer);
	return fixture;
}

static void save_shards(const struct fixture *fixture, uint32_t shards)
{
	struct tensor_out *dealt = calloc(fixture->count, sizeof *dealt);
	json_object *index = json_object_new_object(), *map = json_object_new_object();
	struct error err;

	ck_assert_ptr_nonnull(dealt);
	for (uint32_t shard = 0; shard < shards; shard++) {
		char path[NAME_SIZE];
		size_t count = 0;

		snprintf(path, sizeof path, FOLDER "/shard-%u.safetensors", shard);
		for (size_t i = shard; i < fixture->count; i += shards) {
			dealt[count++] = fixture->tensors[i];
			json_object_object_add(map, fixture->tensors[i].name,
					       json_object_new_string(path + sizeof FOLDER));
		}
		assert_ok(safetensors_write(path, dealt, count, &err));
	}
	json_object_object_add(index, "weight_map", map);
	write_text(FOLDER "/model.safetensors.index.json", json_show(index));
	json_object_put(index);
	free(dealt);
}

void fixture_save(struct fixture *fixture, uint32_t shards)
{
	struct error err;

	ck_assert_int_eq(mkdir(FOLDER, 0700), 0);
	write_text(FOLDER "/config.json", json_show(fixture->config));
	if (shards == 1)
		assert_ok(safetensors_write(FOLDER "/model.safetensors", fixture->tensors, fixture->count, &err));
	else
		save_shards(fixture, shards);

	for (size_t i = 0; i < fixture->count; i++)
		free_tensor(&fixture->tensors[i]);
	free(fixture->tensors);
	json_object_put(fixture->config);
	*fixture = (struct fixture){ fixture->form, fixture->sizes, fixture->dtype };
}

/* The buffer is exactly as large as the piece, so that a sanitizer sees any write past it. */
static void verify_piece(const struct matrices *stack, struct place place, uint32_t first_row, uint32_t rows)
{
	size_t size = dtype_size(stack->dtype), n = (size_t)rows * stack->cols;
	char *piece = malloc(MAX(n * size, 1));
	struct error err = { 0 };

	if (!piece || stack->read(stack, place.expert, first_row, rows, piece, &err) < 0)
		ck_abort_msg("cannot read: %s", err.message);
	for (size_t i = 0; i < n; i++) {
		float value;

		dtype_to_f32(&value, piece + i * size, stack->dtype, 1);
		if (value != element(place, first_row + i / stack->cols, i % stack->cols))
			ck_abort_msg("part %d of expert %u is wrong at [%zu][%zu]", place.part, place.expert,
				     first_row + i / stack->cols, i % stack->cols);
	}
	free(piece);
}

static void verify_stack(const struct matrices *stack, struct place place, uint32_t count, uint32_t rows, uint32_t cols)
{
	ck_assert_uint_eq(stack->rows, rows);
	ck_assert_uint_eq(stack->cols, cols);
	for (place.expert = 0; place.expert < count; place.expert++) {
		verify_piece(stack, place, 0, rows);
		for (uint32_t row = 0, n = 1; row < rows; row += n, n += 7)
			verify_piece(stack, place, row, MIN(n, rows - row));
	}
}

static void verify_experts(const struct experts *experts, struct place gate, uint32_t count, uint32_t width,
			   uint32_t hidden)
{
	ck_assert_uint_eq(experts->count, count);
	ck_assert_uint_eq(experts->width, width);
	ck_assert_int_eq(experts->gate.dtype, experts->up.dtype);
	verify_stack(&experts->gate, gate, count, width, hidden);
	verify_stack(&experts->up, (struct place){ gate.layer, gate.part + UP }, count, width, hidden);
	verify_stack(&experts->down, (struct place){ gate.layer, gate.part + DOWN }, count, hidden, width);
}

static void verify_vectors(const float *values, bool present, struct place place, uint32_t count, uint32_t length)
{
	ck_assert_msg(!!values == present, "part %d should%s be there", place.part, present ? "" : " not");
	for (place.expert = 0; values && place.expert < count; place.expert++)
		for (uint32_t i = 0; i < length; i++)
			if (*values++ != element(place, 0, i))
				ck_abort_msg("part %d of expert %u is wrong at %u", place.part, place.expert, i);
}

void fixture_verify(const struct fixture *fixture, uint32_t number, const struct layer_desc *desc)
{
	const struct form_row *form = &forms[fixture->form];
	uint32_t hidden = fixture->sizes.hidden, width = fixture->sizes.width, experts = fixture->sizes.experts;
	bool gpt_oss = fixture->form == FORM_GPT_OSS;

	ck_assert_uint_eq(desc->hidden, hidden);
	verify_stack(&desc->router.weight, (struct place){ number, ROUTER }, 1, experts, hidden);
	verify_experts(&desc->routed, (struct place){ number, GATE }, experts, width, hidden);
	if (form->shared)
		verify_experts(&desc->shared, (struct place){ number, SHARED_GATE }, 1, 2 * width, hidden);
	else
		ck_assert_uint_eq(desc->shared.count, 0);

	verify_vectors(desc->router.logit_bias, gpt_oss, (struct place){ number, ROUTER_BIAS }, 1, experts);
	verify_vectors(desc->router.select_bias, form->router_bias && !gpt_oss, (struct place){ number, ROUTER_BIAS },
		       1, experts);
	verify_vectors(desc->routed.gate_bias, gpt_oss, (struct place){ number, GATE_BIAS }, experts, width);
	verify_vectors(desc->routed.up_bias, gpt_oss, (struct place){ number, UP_BIAS }, experts, width);
	verify_vectors(desc->routed.down_bias, gpt_oss, (struct place){ number, DOWN_BIAS }, experts, hidden);
	verify_vectors(desc->shared_gate, fixture->form == FORM_QWEN2, (struct place){ number, SHARED_WEIGHT }, 1,
		       hidden);
}

int open_all(const char *folder, struct error *err)
{
	struct checkpoint *checkpoint;
	size_t count;
	int r = checkpoint_open(folder, &checkpoint, err);

	if (r < 0)
		return r;
	const uint32_t *numbers = model_config_layers(checkpoint_config(checkpoint), &count);
	for (size_t i = 0; r == 0 && i < count; i++) {
		struct checkpoint_layer *layer = NULL;

		r = checkpoint_layer_open_as(checkpoint, numbers[i], LAYER_EXACT, &layer, err);
		checkpoint_layer_close(layer);
	}
	checkpoint_close(checkpoint);
	return r;
}

struct opened open_layer(const char *folder, uint32_t number)
{
	struct opened opened;
	struct error err;

	assert_ok(checkpoint_open(folder, &opened.checkpoint, &err));
	assert_ok(checkpoint_layer_open_as(opened.checkpoint, number, LAYER_EXACT, &opened.layer, &err));
	return opened;
}

void close_layer(struct opened opened)
{
	checkpoint_layer_close(opened.layer);
	checkpoint_close(opened.checkpoint);
}
