/* Every element of every form arrives where the layer description says, and no tensor is passed over. */
#include <stdlib.h>

#include "common/util.h"
#include "tests/checkpoint/fixture.h"
#include "tests/checkpoint/suites.h"

#define MLP "model.layers.0.mlp."

static const enum dtype floats[] = { DTYPE_BF16, DTYPE_F16, DTYPE_F32 };

static void save_and_verify(struct fixture fixture, uint32_t shards)
{
	uint32_t last = fixture.sizes.layers - 1;

	fixture_save(&fixture, shards);
	struct opened opened = open_layer(FOLDER, last);
	fixture_verify(&fixture, last, &opened.layer->desc);
	ck_assert_int_eq(opened.layer->desc.routed.gate.dtype, fixture.dtype);
	ck_assert_int_eq(opened.layer->desc.routed.down.dtype, fixture.dtype);
	close_layer(opened);
}

START_TEST(every_form_in_every_dtype)
{
	struct sizes sizes = { .hidden = 19, .width = 13, .experts = 11, .layers = 2 };

	save_and_verify(fixture_make(_i % N_FORMS, sizes, floats[_i / N_FORMS]), _i % 2 ? 3 : 1);
}
END_TEST

/* Around the edges of a tile and of a band; H = I and H = 2I, where shapes tie; and rows long enough to be skipped. */
static const struct sizes transposed_sizes[] = {
	{ 1, 1, 2, 1 },	  { 1, 9, 2, 1 },    { 9, 1, 2, 1 },	{ 8, 8, 2, 1 },	    { 32, 16, 3, 1 },
	{ 64, 64, 2, 1 }, { 65, 129, 2, 1 }, { 70, 700, 2, 1 }, { 1300, 66, 2, 1 },
};

START_TEST(transposed_matrices_of_any_size)
{
	save_and_verify(fixture_make(FORM_GPT_OSS, transposed_sizes[_i / 2], _i % 2 ? DTYPE_F32 : DTYPE_BF16), 1);
}
END_TEST

START_TEST(four_thousand_experts)
{
	struct fixture fixture =
		fixture_make(_i ? FORM_QWEN3_FUSED : FORM_QWEN3, (struct sizes){ 4, 2, 4096, 1 }, DTYPE_F16);

	fixture_configure(&fixture, "{'num_experts_per_tok': 32}");
	save_and_verify(fixture, 1);
}
END_TEST

START_TEST(a_hundred_thousand_tensors)
{
	struct fixture fixture = fixture_make(FORM_DEEPSEEK_V3, (struct sizes){ 2, 1, 384, 90 }, DTYPE_BF16);
	struct error err;

	ck_assert_uint_gt(fixture.count, 100000);
	save_and_verify(fixture, 160);
	assert_ok(open_all(FOLDER, &err));
}
END_TEST

static void convert(struct fixture *fixture, const char *name, enum dtype dtype)
{
	struct tensor_out *tensor = fixture_find(fixture, name);
	size_t n = shape_elements(&tensor->shape);
	float *values = calloc(n, sizeof *values);
	void *data = calloc(n, dtype_size(dtype));

	dtype_to_f32(values, tensor->data, tensor->dtype, n);
	dtype_from_f32(data, dtype, values, n);
	free(values);
	free((void *)tensor->data);
	tensor->data = data;
	tensor->dtype = dtype;
}

static const struct {
	const char *tensor;
	enum dtype dtype, gate_up, down, shared, router;
} mixtures[] = {
	{ MLP "experts.5.up_proj.weight", DTYPE_F16, DTYPE_F32, DTYPE_BF16, DTYPE_BF16, DTYPE_BF16 },
	{ MLP "experts.0.gate_proj.weight", DTYPE_F32, DTYPE_F32, DTYPE_BF16, DTYPE_BF16, DTYPE_BF16 },
	{ MLP "experts.7.down_proj.weight", DTYPE_F16, DTYPE_BF16, DTYPE_F32, DTYPE_BF16, DTYPE_BF16 },
	{ MLP "shared_experts.up_proj.weight", DTYPE_F32, DTYPE_BF16, DTYPE_BF16, DTYPE_F32, DTYPE_BF16 },
	{ MLP "gate.weight", DTYPE_F32, DTYPE_BF16, DTYPE_BF16, DTYPE_BF16, DTYPE_F32 },
};

START_TEST(mixed_dtypes_widen_only_their_stack)
{
	struct fixture fixture = fixture_make(FORM_DEEPSEEK_V3, SMALL, DTYPE_BF16);

	convert(&fixture, mixtures[_i].tensor, mixtures[_i].dtype);
	fixture_save(&fixture, 1);

	struct opened opened = open_layer(FOLDER, 0);
	const struct layer_desc *desc = &opened.layer->desc;
	fixture_verify(&fixture, 0, desc);
	ck_assert_int_eq(desc->routed.gate.dtype, mixtures[_i].gate_up);
	ck_assert_int_eq(desc->routed.down.dtype, mixtures[_i].down);
	ck_assert_int_eq(desc->shared.gate.dtype, mixtures[_i].shared);
	ck_assert_int_eq(desc->router.weight.dtype, mixtures[_i].router);
	close_layer(opened);
}
END_TEST

START_TEST(selection_bias_is_not_rounded)
{
	struct fixture fixture = fixture_make(FORM_GLM4, SMALL, DTYPE_BF16);
	const char *name = MLP "gate.e_score_correction_bias";

	fixture_put(&fixture, name, DTYPE_F32, SHAPE(8));
	((float *)fixture_find(&fixture, name)->data)[3] = 16.0001f;
	fixture_save(&fixture, 1);

	struct opened opened = open_layer(FOLDER, 0);
	ck_assert_float_eq(opened.layer->desc.router.select_bias[3], 16.0001f);
	close_layer(opened);
}
END_TEST

START_TEST(other_tensors_are_not_read)
{
	struct fixture fixture = fixture_make(FORM_QWEN3, SMALL, DTYPE_BF16);

	fixture_put(&fixture, "model.embed_tokens.weight", DTYPE_BF16, SHAPE(1024, 1024));
	fixture_put(&fixture, "model.layers.0.self_attn.q_proj.qweight", DTYPE_I32, SHAPE(512, 1024));
	fixture_put(&fixture, "model.layers.0.mlp_norm.weight", DTYPE_F32, SHAPE(19));
	fixture_put(&fixture, "mtp.layers.0.mlp.gate.weight", DTYPE_BF16, SHAPE(8, 19));
	fixture_save(&fixture, 1);

	uint64_t before = bytes_read();
	struct opened opened = open_layer(FOLDER, 0);
	fixture_verify(&fixture, 0, &opened.layer->desc);
	ck_assert_uint_lt(bytes_read() - before, 100000);
	ck_assert_uint_eq(opened.layer->bytes, (8 * 3 * 13 * 19 + 8 * 19) * 2);
	close_layer(opened);
}
END_TEST

/* A tensor with no dtype is removed. */
static const struct {
	const char *tensor;
	enum form form;
	enum dtype dtype;
	struct tensor_shape shape;
	const char *cause;
} bad_tensors[] = {
	{ MLP "gate.weight", FORM_QWEN3, .cause = "is missing" },
	{ MLP "experts.0.gate_proj.weight", FORM_QWEN3, .cause = "is missing" },
	{ MLP "experts.7.down_proj.weight", FORM_QWEN3, .cause = "is missing" },
	{ MLP "experts.down_proj", FORM_QWEN3_FUSED, .cause = "is missing" },
	{ MLP "shared_expert_gate.weight", FORM_QWEN2, .cause = "is missing" },
	{ MLP "gate.e_score_correction_bias", FORM_DEEPSEEK_V3, .cause = "is missing" },
	{ MLP "shared_experts.up_proj.weight", FORM_DEEPSEEK_V2, .cause = "is missing" },
	{ MLP "experts.gate_up_proj", FORM_GPT_OSS, .cause = "is missing" },
	{ MLP "experts.gate_up_proj_bias", FORM_GPT_OSS, .cause = "is missing" },
	{ MLP "router.bias", FORM_GPT_OSS, .cause = "is missing" },
	{ MLP "experts.3.up_proj.weight",
	  FORM_QWEN3,
	  DTYPE_BF16,
	  { 2, { 19, 13 } },
	  "has shape [19, 13], but the model's config.json implies [13, 19]" },
	{ MLP "gate.weight", FORM_QWEN3, DTYPE_BF16, { 1, { 152 } }, "has shape [152]" },
	{ MLP "experts.gate_up_proj", FORM_QWEN3_FUSED, DTYPE_BF16, { 3, { 8, 19, 26 } }, "implies [8, 26, 19]" },
	{ MLP "experts.down_proj", FORM_GPT_OSS, DTYPE_BF16, { 3, { 8, 19, 13 } }, "implies [8, 13, 19]" },
	{ MLP "experts.down_proj_bias", FORM_GPT_OSS, DTYPE_BF16, { 2, { 8, 13 } }, "implies [8, 19]" },
	{ MLP "experts.3.up_proj.weight",
	  FORM_QWEN3,
	  DTYPE_I32,
	  { 2, { 13, 19 } },
	  "is I32, but config.json declares no quantization" },
	{ MLP "gate.e_score_correction_bias", FORM_GLM4, DTYPE_I64, { 1, { 8 } }, "is I64" },
	{ MLP "experts.3.up_proj.bias", FORM_QWEN3, DTYPE_BF16, { 1, { 13 } }, "is not expected" },
	{ MLP "experts.3.up_proj.weight_scale", FORM_QWEN3, DTYPE_F32, { 0 }, "is not expected" },
	{ MLP "experts.8.up_proj.weight", FORM_QWEN3, DTYPE_BF16, { 2, { 13, 19 } }, "is not expected" },
	{ MLP "gate.bias", FORM_QWEN3, DTYPE_BF16, { 1, { 8 } }, "is not expected" },
	{ MLP "shared_expert.up_proj.weight", FORM_QWEN3, DTYPE_BF16, { 2, { 13, 19 } }, "is not expected" },
	{ MLP "experts.0.up_proj.weight", FORM_QWEN3_FUSED, DTYPE_BF16, { 2, { 13, 19 } }, "is not expected" },
	{ MLP "gate.e_score_correction_bias", FORM_DEEPSEEK_V2, DTYPE_F32, { 1, { 8 } }, "is not expected" },
};

START_TEST(bad_tensor_is_named)
{
	struct fixture fixture = fixture_make(bad_tensors[_i].form, SMALL, DTYPE_BF16);
	struct error err;

	if (bad_tensors[_i].dtype)
		fixture_put(&fixture, bad_tensors[_i].tensor, bad_tensors[_i].dtype, bad_tensors[_i].shape);
	else
		fixture_drop(&fixture, bad_tensors[_i].tensor);
	fixture_save(&fixture, 1);
	assert_fails(open_all(FOLDER, &err), bad_tensors[_i].cause);
	ck_assert_ptr_nonnull(strstr(err.message, bad_tensors[_i].tensor));
	ck_assert_ptr_nonnull(strstr(err.message, FOLDER "/model.safetensors: "));
}
END_TEST

START_TEST(quantized_tensor_without_a_config_is_named)
{
	struct fixture fixture = fixture_make(FORM_QWEN3, SMALL, DTYPE_BF16);
	struct error err;

	fixture_drop(&fixture, MLP "experts.1.up_proj.weight");
	fixture_put(&fixture, MLP "experts.1.up_proj.qweight", DTYPE_I32, SHAPE(3, 13));
	fixture_save(&fixture, 1);
	assert_fails(open_all(FOLDER, &err), "up_proj.qweight is I32, but config.json declares no quantization");
}
END_TEST

TCase *weights_tests(void)
{
	TCase *tests = tcase_create("weights");

	tcase_add_loop_test(tests, every_form_in_every_dtype, 0, N_FORMS * ARRAY_SIZE(floats));
	tcase_add_loop_test(tests, transposed_matrices_of_any_size, 0, 2 * ARRAY_SIZE(transposed_sizes));
	tcase_add_loop_test(tests, four_thousand_experts, 0, 2);
	tcase_add_test(tests, a_hundred_thousand_tensors);
	tcase_add_loop_test(tests, mixed_dtypes_widen_only_their_stack, 0, ARRAY_SIZE(mixtures));
	tcase_add_test(tests, selection_bias_is_not_rounded);
	tcase_add_test(tests, other_tensors_are_not_read);
	tcase_add_loop_test(tests, bad_tensor_is_named, 0, ARRAY_SIZE(bad_tensors));
	tcase_add_test(tests, quantized_tensor_without_a_config_is_named);
	return tests;
}
