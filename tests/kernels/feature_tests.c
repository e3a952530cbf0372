/* What sets the families apart: activations, routing rules, norms, latent projections and weighted inputs. */
#include <math.h>

#include "common/util.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/probe.h"

static const enum dtype floats[] = { DTYPE_BF16, DTYPE_F16, DTYPE_F32 };

/* ---- Activations ---- */

/* The limits are low enough to bite on both sides. */
static const struct activation activations[] = {
	{ ACTIVATION_SWIGLU, 1, 0, 0.75f },	    { ACTIVATION_SWIGLU_STEP, 1, 0, 0.5f },
	{ ACTIVATION_SWIGLU_STEP, 1, 0, INFINITY }, { ACTIVATION_GEGLU, 1, 0, INFINITY },
	{ ACTIVATION_GEGLU_TANH, 1, 0, INFINITY },  { ACTIVATION_GELU, 1, 0, INFINITY },
	{ ACTIVATION_GELU_TANH, 1, 0, INFINITY },   { ACTIVATION_SILU, 1, 0, INFINITY },
	{ ACTIVATION_RELU, 1, 0, INFINITY },	    { ACTIVATION_RELU_SQUARED, 1, 0, INFINITY },
	{ ACTIVATION_IDENTITY, 1, 0, INFINITY },    { ACTIVATION_SITU, 0.75f, 0, 2 },
	{ ACTIVATION_SITU, 4, 0, INFINITY },
};

START_TEST(every_activation)
{
	struct random_layer_options shape = {
		43, 75, 3, 2, floats[_i % 3], 17, .biases = _i % 2, .activation = activations[_i].kind,
	};
	struct layer_desc *desc = random_layer_create(&shape);

	desc->activation = activations[_i];
	check_all_operations(desc, 5);
}
END_TEST

/* Each row spans a narrow range, so that each part of the curve is measured on its own scale. The two GELUs differ by a
 * tenth near -3, and e^x overflows past 89. */
START_TEST(every_activation_value_by_value)
{
	enum {
		SIZE = 16
	};
	static const float starts[] = { -3.25f, -2, -1, -0.125f, 0.625f, 1.25f, 3, 9, 100, 3e4f };
	struct layer_desc *desc =
		probe_layer((struct random_layer_options){ SIZE, .activation = activations[_i].kind });

	desc->activation = activations[_i];

	struct fixture fixture = fixture_open(desc, ARRAY_SIZE(starts), 0);
	struct request request = probe_request(&fixture, OP_EXPERTS, ARRAY_SIZE(starts));

	for (uint32_t row = 0; row < ARRAY_SIZE(starts); row++) {
		float values[SIZE];

		for (int i = 0; i < SIZE; i++)
			values[i] = starts[row] > 10 && i % 2 ? -starts[row] : starts[row] + (float)i / 64;
		tensor_set_row(&request.x, row, values);
	}
	run_requests(&fixture, &request, 1);
	request_check_values(&fixture, &request, target.tolerance);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

/* ---- Routers ---- */

static const struct {
	struct random_layer_options shape;
	struct router rule;
} routers[] = {
	{ { .experts = 40, 6 }, { .score = ROUTER_SQRT_SOFTPLUS, .scale = 1 } },
	{ { .experts = 70, 6, .select_bias = true }, { .score = ROUTER_SQRT_SOFTPLUS, .renormalize = true, 0, 1.5f } },
	{ { .experts = 48, 4, .select_bias = true, .biases = true },
	  { .score = ROUTER_SQRT_SOFTPLUS, .renormalize = true, 0, 1, .n_groups = 6, 2, 2 } },
	{ { .experts = 16, 2 }, { .score = ROUTER_SPARSE_MIXER, .jitter = 0.01f, .scale = 1 } },
	{ { .experts = 70, 3 }, { .score = ROUTER_SPARSE_MIXER, .jitter = 0.2f, .scale = 1 } },
	/* The later rounds have only negative logits left. */
	{ { .experts = 9, 9, .biases = true }, { .score = ROUTER_SPARSE_MIXER, .jitter = 0.3f, .scale = 1 } },
	{ { .experts = 33, 4, .expert_scale = true },
	  { .score = ROUTER_SPARSE_MIXER, .jitter = 0.7f, .renormalize = true, 0.25f, 2 } },
	{ { .experts = 37, 5, .expert_scale = true }, { .score = ROUTER_SOFTMAX, .renormalize = true, 0, 1 } },
	{ { .experts = 35, 6, .vocabulary = 50 }, { .score = ROUTER_SQRT_SOFTPLUS, .renormalize = true, 0, 1.5f } },
	{ { .experts = 5, 5, .vocabulary = 3, .expert_scale = true }, { .score = ROUTER_SOFTMAX, .scale = 2 } },
	{ { .experts = 12, 1, .vocabulary = 70000, .select_bias = true }, { .score = ROUTER_SIGMOID, .scale = 1 } },
};

static struct layer_desc *layer_with_router(size_t index)
{
	struct random_layer_options shape = routers[index].shape;
	const struct router *rule = &routers[index].rule;

	shape.hidden = 40;
	shape.width = 8;
	shape.shared_width = 8;

	struct layer_desc *desc = random_layer_create(&shape);
	struct router *router = &desc->router;

	router->score = rule->score;
	router->jitter = rule->jitter;
	router->renormalize = rule->renormalize;
	router->renormalize_epsilon = rule->renormalize_epsilon;
	router->scale = rule->scale;
	if (rule->n_groups) {
		router->n_groups = rule->n_groups;
		router->top_groups = rule->top_groups;
		router->group_leaders = rule->group_leaders;
	}
	return desc;
}

START_TEST(every_router)
{
	struct fixture fixture = fixture_open(layer_with_router(_i), INVARIANCE_ROWS, 0);
	const struct request_options batch[] = {
		{ OP_LAYER, 2, .token_ids = DTYPE_I64, .padding = 3 },
		{ OP_EXPERTS, 1 },
		{ OP_ROUTE, 5, .x = DTYPE_F16, .ids = DTYPE_I64, .padding = 1 },
	};

	check_batch(&fixture, batch, ARRAY_SIZE(batch));
	check_invariance(&fixture, (struct request_options){ OP_ROUTE });
	fixture_close(&fixture);
}
END_TEST

/* Whatever the logits are, the ids steer addressing. Only a table may name an expert twice. */
START_TEST(nan_gets_valid_experts)
{
	static const float values[] = { NAN, INFINITY, -3e38f, 0 };
	struct fixture fixture = fixture_open(layer_with_router(_i), ARRAY_SIZE(values), 0);
	struct request request = request_create(&fixture, (struct request_options){ OP_ROUTE, ARRAY_SIZE(values) });
	uint32_t top_k = request.options.top_k;

	for (uint32_t row = 0; row < ARRAY_SIZE(values); row++)
		tensor_fill_row(&request.x, row, values[row]);
	run_requests(&fixture, &request, 1);
	for (size_t slot = 0; slot < ARRAY_SIZE(values) * top_k; slot++) {
		int32_t id = request.used_ids[slot];

		expect((uint32_t)id < fixture.desc->routed.count, "slot %zu got expert %d", slot, id);
		for (size_t earlier = slot - slot % top_k; earlier < slot && !fixture.desc->router.vocabulary;
		     earlier++)
			expect(request.used_ids[earlier] != id, "row %zu got expert %d twice", slot / top_k, id);
	}
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

/* Taken literally in F32, log(1 + e^x) is 0 for the first and infinite for the second. */
START_TEST(softplus_holds_far_from_zero)
{
	struct layer_desc *desc = random_layer_create(&(struct random_layer_options){ 24, 8, 8, 3 });
	float bias[8];

	for (size_t i = 0; i < ARRAY_SIZE(bias); i++)
		bias[i] = _i ? 100 : -25;
	desc->router.score = ROUTER_SQRT_SOFTPLUS;
	desc->router.logit_bias = bias;
	check_all_operations(desc, 4);
}
END_TEST

/* All logits are equal, so each round shares its weight among all that are left. */
START_TEST(a_sparse_mixer_breaks_ties_by_id)
{
	struct fixture fixture = fixture_open(layer_with_router(4), 1, 0);
	struct request request = request_create(&fixture, (struct request_options){ OP_ROUTE, 1 });

	tensor_fill_row(&request.x, 0, 0);
	run_requests(&fixture, &request, 1);
	request_check(&fixture, &request);
	for (uint32_t k = 0; k < request.options.top_k; k++)
		ck_assert_int_eq(request.used_ids[k], k);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

/* The last three do not fit 32 bits; cut short, two of them would be good. */
static const int64_t odd_tokens[] = {
	0, -1, 9, 10, INT32_MAX, 5, INT32_MIN, (INT64_C(1) << 32) + 1, INT64_MIN, INT64_MAX,
};

START_TEST(a_bad_token_marks_only_its_row)
{
	struct random_layer_options shape = { 40, 24, 6, 3, .shared_width = 8, .vocabulary = 10 };
	struct fixture fixture = fixture_open(random_layer_create(&shape), 32, 0);
	uint32_t rows = ARRAY_SIZE(odd_tokens) - (_i ? 0 : 3);
	enum dtype dtype = _i ? DTYPE_I64 : DTYPE_I32;
	struct request requests[] = {
		request_create(&fixture, (struct request_options){ OP_LAYER, rows, .token_ids = dtype }),
		request_create(&fixture, (struct request_options){ OP_ROUTE, rows, .token_ids = dtype }),
		request_create(&fixture, (struct request_options){ OP_LAYER, 4 }),
	};

	for (uint32_t row = 0; row < rows; row++) {
		tensor_set_id(&requests[0].token_ids, row, 0, odd_tokens[row]);
		tensor_set_id(&requests[1].token_ids, row, 0, odd_tokens[row]);
	}
	run_requests(&fixture, requests, ARRAY_SIZE(requests));
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
		request_check(&fixture, &requests[i]);

	/* Alone, the second row is a batch in which no routed expert has any work. */
	struct segment idle = request_segment(&requests[0], 1, 1);

	run_segments(&fixture, &idle, 1);
	for (uint32_t k = 0; k < shape.top_k; k++)
		ck_assert_int_eq(idle.used_ids[k], EXPERT_BAD_TOKEN);
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
		request_free(&fixture, &requests[i]);
	fixture_close(&fixture);
}
END_TEST

/* ---- Norms, projections and weighted inputs ---- */

/* Each norm alone, then all. An epsilon as large as the mean square shows where it is added. */
START_TEST(every_norm)
{
	struct random_layer_options shape = {
		75, 24, 5, 2, floats[_i % 3], 40, .shared_gate = _i % 2, .biases = _i % 2, .norms = true,
	};
	struct layer_desc *desc = random_layer_create(&shape);
	const float **norms[] = {
		&desc->router.pre_norm, &desc->routed.pre_norm,	 &desc->routed.post_norm,
		&desc->shared.pre_norm, &desc->shared.post_norm,
	};

	for (int i = 0; i < (int)ARRAY_SIZE(norms) && _i < (int)ARRAY_SIZE(norms); i++)
		if (i != _i)
			*norms[i] = NULL;
	desc->norm_epsilon = 0.5f;
	check_all_operations(desc, 5);
}
END_TEST

START_TEST(the_shared_expert_has_its_own_limit)
{
	struct layer_desc *desc = random_layer_create(&(struct random_layer_options){ 75, 24, 5, 2, floats[0], 40 });

	desc->activation = (struct activation){ ACTIVATION_SWIGLU_STEP, 1, 0, _i ? INFINITY : 0.5f };
	desc->shared_limit = _i ? 0.5f : INFINITY;
	check_all_operations(desc, 5);
}
END_TEST

START_TEST(a_latent_sum_has_a_norm)
{
	struct layer_desc *desc =
		random_layer_create(&(struct random_layer_options){ 75, 24, 5, 2, floats[0], 40, .latent = 20 });
	float norm[20];

	for (size_t i = 0; i < ARRAY_SIZE(norm); i++)
		norm[i] = 0.5f + (float)i / 16;
	desc->routed.post_norm = norm;
	desc->norm_epsilon = 0.25f;
	check_all_operations(desc, 5);
}
END_TEST

/* A residual stream can be beyond the range of F16 although the weights are F16: the norm must come first. */
START_TEST(norms_take_any_size_of_input)
{
	static const float sizes[] = { 0, 1e-6f, 1e-3f, 1, 1e3f, 1e6f };
	struct random_layer_options shape = { 72, 24, 4, 2, DTYPE_F16, 16, .biases = true, .norms = true };
	struct fixture fixture = fixture_open(random_layer_create(&shape), ARRAY_SIZE(sizes), 0);
	struct request request = request_create(&fixture, (struct request_options){ OP_LAYER, ARRAY_SIZE(sizes) });

	for (uint32_t row = 0; row < ARRAY_SIZE(sizes); row++)
		random_fill(tensor_row(&request.x, row), shape.hidden, sizes[row], &fixture.random);
	run_requests(&fixture, &request, 1);
	request_check(&fixture, &request);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

static const struct random_layer_options latent_shapes[] = {
	{ 136, 40, 4, 2, .latent = 24, .shared_width = 56, .activation = ACTIVATION_RELU_SQUARED },
	{ 75, 33, 5, 3, DTYPE_F16, .latent = 17, .biases = true },
	{ 19, 24, 3, 2, DTYPE_F32, .latent = 131, .shared_width = 7, .shared_gate = true, .biases = true },
};

START_TEST(latent_projections)
{
	check_all_operations(random_layer_create(&latent_shapes[_i]), 7);
}
END_TEST

static const struct random_layer_options weighted_shapes[] = {
	{ 72, 40, 4, 1, .shared_width = 40 },
	{ 43, 17, 5, 3, DTYPE_F16, .shared_width = 9, .shared_gate = true, .biases = true },
	{ 43, 17, 5, 2, .shared_width = 9, .norms = true, .biases = true },
	{ 43, 17, 5, 2, .latent = 21, .activation = ACTIVATION_GELU, .biases = true },
};

/* With biases, an expert whose input weighs 0 still adds something, and an empty slot still adds nothing. */
START_TEST(weighted_inputs)
{
	struct layer_desc *desc = random_layer_create(&weighted_shapes[_i]);

	desc->weigh_inputs = true;
	desc->router.score = ROUTER_SIGMOID;
	desc->router.renormalize = false;

	struct fixture fixture = fixture_open(desc, 32, 0);
	struct request requests[] = {
		request_create(&fixture, (struct request_options){ OP_EXPERTS, 6, 2 }),
		request_create(&fixture, (struct request_options){ OP_LAYER, 7 }),
		request_create(&fixture, (struct request_options){ OP_EXPERTS, 3, 3, .no_weights = true }),
	};

	tensor_fill_row(&requests[0].weights, 0, 0);
	tensor_set_id(&requests[0].ids, 1, 0, EXPERT_NONE);
	*(float *)tensor_row(&requests[0].weights, 1) = NAN;
	run_requests(&fixture, requests, ARRAY_SIZE(requests));
	for (size_t i = 0; i < ARRAY_SIZE(requests); i++) {
		request_check(&fixture, &requests[i]);
		request_free(&fixture, &requests[i]);
	}
	fixture_close(&fixture);
}
END_TEST

static const struct random_format e4m3 = { CODING_E4M3, SCALE_F32, 64, .input_scale = true };

/* In the second, every row has more slots than there are experts with weights. */
static const struct random_layer_options identity_shapes[] = {
	{ 43, 17, 9, 4, .identity_experts = 3, .select_bias = true, .biases = true },
	{ 40, 24, 8, 3, DTYPE_F16, .identity_experts = 6, .shared_width = 9, .shared_gate = true },
	{ 128, 64, 6, 2, .identity_experts = 2, .formats = &e4m3, .n_formats = 1 },
};

/* A GPU routes a batch of over 32 rows in other launches. */
START_TEST(identity_experts)
{
	struct fixture fixture = fixture_open(random_layer_create(&identity_shapes[_i]), 64, 0);
	struct adapter adapters[2] = { adapter_open(&fixture, random_adapter_of_rank(4, 1)) };
	const struct request_options requests[] = {
		{ OP_LAYER, 33, .x = DTYPE_BF16, .adapters = adapters, .n_adapters = 2 },
		{ OP_ROUTE, 3, .want_logits = true },
		{ OP_LAYER, 5, .in_place = true, .want_logits = true },
		{ OP_EXPERTS, 7, 5, .given_logits = DTYPE_F32 },
		{ OP_EXPERTS, 4, 1, .no_weights = true, .in_place = true },
	};

	check_batch(&fixture, requests, ARRAY_SIZE(requests));
	check_batch(&fixture, requests + 1, ARRAY_SIZE(requests) - 1);
	adapter_close(&fixture, adapters);
	fixture_close(&fixture);
}
END_TEST

static const struct random_layer_options family_shapes[] = {
	{ 72, 24, 6, 3, .identity_experts = 2 },
	{ 72, 24, 4, 3, .shared_width = 24, .activation = ACTIVATION_GEGLU_TANH, .norms = true, .expert_scale = true },
	{ 72, 24, 4, 3, .shared_width = 24, .activation = ACTIVATION_RELU_SQUARED, .latent = 40 },
	{ 72, 24, 4, 3, .shared_width = 24, .activation = ACTIVATION_GEGLU, .vocabulary = 100 },
};

START_TEST(features_are_batch_invariant)
{
	struct layer_desc *desc = random_layer_create(&family_shapes[_i]);

	desc->weigh_inputs = desc->router.vocabulary;
	check_layer_invariance(desc);
}
END_TEST

TCase *feature_tests(void)
{
	TCase *tests = tcase_create("features");

	tcase_add_loop_test(tests, every_activation, 0, ARRAY_SIZE(activations));
	tcase_add_loop_test(tests, every_activation_value_by_value, 0, ARRAY_SIZE(activations));
	tcase_add_loop_test(tests, every_router, 0, ARRAY_SIZE(routers));
	tcase_add_loop_test(tests, nan_gets_valid_experts, 0, ARRAY_SIZE(routers));
	tcase_add_loop_test(tests, softplus_holds_far_from_zero, 0, 2);
	tcase_add_test(tests, a_sparse_mixer_breaks_ties_by_id);
	tcase_add_loop_test(tests, a_bad_token_marks_only_its_row, 0, 2);
	tcase_add_loop_test(tests, every_norm, 0, 6);
	tcase_add_loop_test(tests, the_shared_expert_has_its_own_limit, 0, 2);
	tcase_add_test(tests, a_latent_sum_has_a_norm);
	tcase_add_test(tests, norms_take_any_size_of_input);
	tcase_add_loop_test(tests, latent_projections, 0, ARRAY_SIZE(latent_shapes));
	tcase_add_loop_test(tests, weighted_inputs, 0, ARRAY_SIZE(weighted_shapes));
	tcase_add_loop_test(tests, identity_experts, 0, ARRAY_SIZE(identity_shapes));
	tcase_add_loop_test(tests, features_are_batch_invariant, 0, ARRAY_SIZE(family_shapes));
	return tests;
}
