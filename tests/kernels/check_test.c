/* kernels/check.c: every rule is broken once, and met at its edge. */
#include <math.h>

#include "kernels/check.h"
#include "tests/kernels/random_layer.h"
#include "tests/support/suite.h"

#define HIDDEN 24
#define WIDTH 20
#define EXPERTS 40
#define TOP_K 3
#define SHARED_WIDTH 12
#define LATENT 10
#define RANK 4

static struct error err;
static const float vector[HIDDEN];

/* Each assertion changes a fresh copy of these, which are sound. */
static struct layer_desc *sound_layer, layer;
static struct adapter_desc *sound_adapter, adapter;
static struct layer_sizes sound_sizes, sizes;

/* The last down matrix is quantized as `q` says. */
static struct quantization quantizations[EXPERTS], *const q = &quantizations[EXPERTS - 1];

static void reset(void)
{
	layer = *sound_layer;
	adapter = *sound_adapter;
	sizes = sound_sizes;
	*q = (struct quantization){ CODING_UINT4, SCALE_F16, 16, true, 1 };
}

static void free_sound(void)
{
	random_adapter_free(sound_adapter);
	random_layer_free(sound_layer);
}

/* Replaces the sound layer with one that also has these options. */
static void start_with(struct random_layer_options options)
{
	static const struct random_format format = { CODING_UINT4 };
	struct random_adapter_options ranks = random_adapter_of_rank(RANK, 0);

	options.hidden = HIDDEN;
	options.width = WIDTH;
	options.experts = EXPERTS;
	options.top_k = TOP_K;
	free_sound();
	sound_layer = random_layer_create(&options);
	random_quantize(random_layer_pool(sound_layer), &sound_layer->routed.down, 0, &format, 1, 0);
	sound_layer->routed.down.quantization = quantizations;
	sound_adapter = random_adapter_create(sound_layer, &ranks);
	sound_sizes = layer_sizes(sound_layer);

	reset();
	assert_ok(layer_check(&layer, &err));
	assert_ok(adapter_check(&sizes, &adapter, &err));
}

static void set_up(void)
{
	sound_layer = NULL;
	sound_adapter = NULL;
	start_with((struct random_layer_options){ .shared_width = SHARED_WIDTH, .shared_gate = true, .biases = true });
}

/* The changes are assignments, separated by commas. */
#define accepts(...) assert_ok((reset(), __VA_ARGS__, layer_check(&layer, &err)))
#define refuses(text, ...) assert_fails((reset(), __VA_ARGS__, layer_check(&layer, &err)), -EINVAL, text)
#define accepts_adapter(...) assert_ok((reset(), __VA_ARGS__, adapter_check(&sizes, &adapter, &err)))
#define refuses_adapter(text, ...)                                                                                     \
	assert_fails((reset(), __VA_ARGS__, adapter_check(&sizes, &adapter, &err)), -EINVAL, text)

START_TEST(sizes_have_limits)
{
	refuses("the hidden size is 0", layer.hidden = 0);
	refuses("the hidden size is 1048577", layer.hidden = LAYER_MAX_WIDTH + 1);
	refuses("the number of experts is 0", layer.routed.count = 0);
	refuses("the number of experts is 8193", layer.routed.count = LAYER_MAX_EXPERTS + 1);
	refuses("the number of identity experts is 8192", layer.identity_experts = LAYER_MAX_EXPERTS);
	refuses("the expert width is 0", layer.routed.width = 0);
	refuses("the expert width is 1048577", layer.routed.width = LAYER_MAX_WIDTH + 1);
	refuses("shared expert: the number of experts is 2", layer.shared.count = 2);
	refuses("shared expert: the expert width is 0", layer.shared.width = 0);

	struct layer_desc *largest = random_layer_create(
		&(struct random_layer_options){ LAYER_MAX_WIDTH, LAYER_MAX_WIDTH, LAYER_MAX_EXPERTS, LAYER_MAX_TOP_K });

	assert_ok(layer_check(largest, &err));
	random_layer_free(largest);
}
END_TEST

START_TEST(every_stack_is_checked)
{
	start_with((struct random_layer_options){ .shared_width = SHARED_WIDTH, .latent = LATENT });

	const struct {
		struct matrices *stack;
		const char *name, *shape;
	} stacks[] = {
		{ &layer.router.weight, "the router weights", "should be 40 x 24" },
		{ &layer.routed.gate, "the gate weights", "should be 20 x 10" },
		{ &layer.routed.up, "the up weights", "should be 20 x 10" },
		{ &layer.routed.down, "the down weights", "should be 10 x 20" },
		{ &layer.shared.gate, "shared expert: the gate weights", "should be 12 x 24" },
		{ &layer.shared.up, "shared expert: the up weights", "should be 12 x 24" },
		{ &layer.shared.down, "shared expert: the down weights", "should be 24 x 12" },
		{ &layer.to_latent, "the to_latent weights", "should be 10 x 24" },
		{ &layer.from_latent, "the from_latent weights", "should be 24 x 10" },
	};
	struct matrices *stack = stacks[_i].stack;

	refuses(stacks[_i].name, stack->read = NULL);
	refuses("are not BF16, F16 or F32", stack->dtype = DTYPE_F8_E4M3);
	refuses(stacks[_i].shape, stack->rows++);
	refuses(stacks[_i].shape, stack->cols--);
}
END_TEST

START_TEST(activations_take_only_their_own_parameters)
{
	struct activation *a = &layer.activation;

	accepts(a->alpha = 1.702f, a->beta = -1, a->limit = 7);
	accepts(a->kind = ACTIVATION_SWIGLU_STEP, a->limit = 7);
	refuses("activation 11 is unknown", a->kind = ACTIVATION_SITU + 1);
	refuses("SiTU takes a positive alpha", a->kind = ACTIVATION_SITU, a->alpha = 0);
	refuses("shared expert: the activation's limit is -1", layer.shared_limit = -1);
	refuses("alpha is nan", a->alpha = NAN);
	refuses("beta is inf", a->beta = INFINITY);
	refuses("limit is 0", a->limit = 0);
	refuses("limit is nan", a->limit = NAN);
	refuses("only SwiGLU takes an alpha", a->kind = ACTIVATION_SWIGLU_STEP, a->alpha = 2);
	refuses("only SwiGLU takes an alpha or a beta", a->kind = ACTIVATION_GEGLU, a->beta = 1);
	refuses("take a limit", a->kind = ACTIVATION_GEGLU, a->limit = 7);
}
END_TEST

START_TEST(gates_match_their_activation)
{
	refuses("the gate weights are F16, but the up weights are BF16", layer.routed.gate.dtype = DTYPE_F16);
	refuses("both have a bias, or neither", layer.routed.gate_bias = NULL);
	refuses("both have a bias, or neither", layer.shared.up_bias = NULL);
	accepts(layer.routed.down.dtype = DTYPE_F32, layer.routed.gate_bias = layer.routed.up_bias = NULL);
	refuses("the activation takes none", layer.activation.kind = ACTIVATION_GELU);

	start_with((struct random_layer_options){ .biases = true, .activation = ACTIVATION_GELU });
	refuses("the activation takes none", layer.routed.gate_bias = layer.routed.up_bias);
	refuses("the gate weights are missing", layer.activation.kind = ACTIVATION_GEGLU_TANH);
}
END_TEST

START_TEST(routers_can_make_their_choice)
{
	struct router *r = &layer.router;

	accepts(r->top_k = LAYER_MAX_TOP_K);
	refuses("top_k is 33", r->top_k = LAYER_MAX_TOP_K + 1);
	refuses("top_k is 0", r->top_k = 0);
	accepts(r->n_groups = 20, r->top_groups = 2, r->group_leaders = 2, r->top_k = 4);
	refuses("top_k is 5, but must be from 1 to 4", r->n_groups = 20, r->top_groups = 2, r->top_k = 5);
	refuses("40 experts do not form 0 equal groups", r->n_groups = 0);
	refuses("40 experts do not form 3 equal groups", r->n_groups = 3);
	refuses("top_groups is 0", r->top_groups = 0);
	refuses("top_groups is 5", r->n_groups = 4, r->top_groups = 5);
	refuses("group_leaders is 0", r->group_leaders = 0);
	refuses("group_leaders is 3", r->group_leaders = 3);
	refuses("group_leaders is 2", r->n_groups = r->top_groups = EXPERTS, r->group_leaders = 2);
}
END_TEST

START_TEST(routers_have_sound_numbers)
{
	static const struct quantization fp8 = { CODING_E4M3, SCALE_F32, HIDDEN, .outer_scale = 1 };
	struct router *r = &layer.router;

	refuses("router score 4 is unknown", r->score = ROUTER_SPARSE_MIXER + 1);
	refuses("the routing scale is inf", r->scale = INFINITY);
	refuses("jitter is -1", r->jitter = -1);
	refuses("jitter is nan", r->jitter = NAN);
	refuses("renormalize_epsilon is -1", r->renormalize_epsilon = -1);
	refuses("the router weights cannot be quantized", r->weight.quantization = &fp8);

	accepts(r->score = ROUTER_SPARSE_MIXER, r->jitter = 0.01f);
	refuses("a sparse mixer takes no", r->score = ROUTER_SPARSE_MIXER, r->select_bias = r->logit_bias);
	refuses("a sparse mixer takes no", r->score = ROUTER_SPARSE_MIXER, r->n_groups = 2);
	refuses("a sparse mixer takes no", r->score = ROUTER_SPARSE_MIXER, r->vocabulary = 1);
}
END_TEST

START_TEST(hash_tables_stay_within_the_layer)
{
	int32_t table[2 * TOP_K] = { 0 }, *last = &table[2 * TOP_K - 1];
	struct router *r = &layer.router;

	refuses("needs both a vocabulary and a table", r->vocabulary = 2);
	refuses("needs both a vocabulary and a table", r->token_experts = table);

	sound_layer->router.vocabulary = 2;
	sound_layer->router.token_experts = table;
	accepts(*last = EXPERTS - 1);
	refuses("token 1 is routed to expert 40", *last = EXPERTS);
	refuses("token 1 is routed to expert -1", *last = EXPERT_NONE);
}
END_TEST

START_TEST(norms_have_a_place)
{
	const float **norms[] = {
		&layer.shared.pre_norm,	 &layer.shared.post_norm, &layer.routed.pre_norm,
		&layer.routed.post_norm, &layer.router.pre_norm,
	};

	accepts(*norms[_i] = vector);
	if (_i < 2)
		refuses("but no shared expert", *norms[_i] = vector, layer.shared.count = 0, layer.shared_gate = NULL);
	start_with((struct random_layer_options){ .shared_width = SHARED_WIDTH, .latent = LATENT });
	if (norms[_i] == &layer.routed.post_norm)
		accepts(*norms[_i] = vector);
	else
		refuses("latent projections can have no norm but", *norms[_i] = vector);
}
END_TEST

START_TEST(optional_parts_are_whole)
{
	refuses("norm_epsilon is -1", layer.norm_epsilon = -1);
	refuses("but no shared expert", layer.shared.count = 0);
	refuses("the to_latent weights are missing", layer.latent = HIDDEN);
	refuses("the latent size is 1048577", layer.latent = LAYER_MAX_WIDTH + 1);
}
END_TEST

START_TEST(quantizations_are_checked_matrix_by_matrix)
{
	refuses("down matrix 39: coding 10 is unknown", q->coding = N_CODINGS);
	refuses("scale type 5 is unknown", q->scale_type = SCALE_E8M0 + 1);
	refuses("the outer scale is inf", q->outer_scale = INFINITY);
	refuses("the scales are missing", layer.routed.down.read_groups = NULL);

	accepts(q->coding = CODING_UINT8);
	refuses("only integer weights of 4 or 8 bits can have zero points", q->coding = CODING_E4M3);
	refuses("only integer weights of 4 or 8 bits can have zero points", q->coding = CODING_E2M1);
	refuses("only integer weights of 4 or 8 bits can have zero points", q->coding = CODING_UINT5);
	refuses("offsets and multipliers need F16 scales, no zero points, and whole groups", q->has_offsets = true);
	refuses("offsets and multipliers need F16 scales, no zero points, and whole groups", q->has_multipliers = true);

	accepts(q->group = WIDTH);
	accepts(q->group = LAYER_MAX_WIDTH);
	refuses("a scale covers 0 columns", q->group = 0);
	refuses("a scale covers 8 columns, but must cover all 20 or a multiple of 16", q->group = 8);
	refuses("a scale covers 1048592 columns", q->group = LAYER_MAX_WIDTH + 16);

	accepts(q->coding = CODING_FLOAT, q->group = 3, q->outer_scale = NAN, layer.routed.down.read_groups = NULL);
}
END_TEST

START_TEST(an_input_order_is_a_permutation)
{
	uint32_t order[WIDTH];

	for (uint32_t i = 0; i < WIDTH; i++)
		order[i] = WIDTH - 1 - i;
	accepts(q->input_order = order);
	refuses("column 19 takes input 1", q->input_order = order, order[WIDTH - 1] = 1);
	refuses("column 19 takes input 20", q->input_order = order, order[WIDTH - 1] = WIDTH);
	refuses("column 0 takes input 4294967295", q->input_order = order, order[0] = UINT32_MAX);
}
END_TEST

START_TEST(roundings_have_their_scales_and_groups)
{
	struct rounding *r = &q->rounding;

	refuses("rounding 4 is unknown", r->kind = ROUNDING_NVFP4 + 1);

	accepts(r->kind = ROUNDING_E4M3_STATIC, r->scale = 1e-30f);
	refuses("the activation scale is 0", r->kind = ROUNDING_E4M3_STATIC);
	refuses("the activation scale is inf", r->kind = ROUNDING_E4M3_STATIC, r->scale = INFINITY);

	accepts(r->kind = ROUNDING_E4M3_DYNAMIC, r->group = WIDTH);
	accepts(r->kind = ROUNDING_E4M3_DYNAMIC, r->group = 128);
	refuses("of all 20 inputs, not of 16", r->kind = ROUNDING_E4M3_DYNAMIC, r->group = 16);

	accepts(r->kind = ROUNDING_NVFP4, r->group = 16, r->scale = 1);
	refuses("groups of 16, not of 20", r->kind = ROUNDING_NVFP4, r->group = WIDTH, r->scale = 1);
	refuses("the activation scale is -1", r->kind = ROUNDING_NVFP4, r->group = 16, r->scale = -1);
}
END_TEST

START_TEST(every_update_is_checked)
{
	start_with((struct random_layer_options){ .shared_width = SHARED_WIDTH, .latent = LATENT });

	const struct {
		struct update *update;
		uint32_t count;
		const char *name, *a, *b;
	} updates[] = {
		{ &adapter.routed.gate, EXPERTS, "the adapter's gate update", "be 4 x 10", "be 20 x 4" },
		{ &adapter.routed.up, EXPERTS, "the adapter's up update", "be 4 x 10", "be 20 x 4" },
		{ &adapter.routed.down, EXPERTS, "the adapter's down update", "be 4 x 20", "be 10 x 4" },
		{ &adapter.shared.gate, 1, "the adapter's shared gate update", "be 4 x 24", "be 12 x 4" },
		{ &adapter.shared.up, 1, "the adapter's shared up update", "be 4 x 24", "be 12 x 4" },
		{ &adapter.shared.down, 1, "the adapter's shared down update", "be 4 x 12", "be 24 x 4" },
	};
	struct update *u = updates[_i].update;
	float factors[EXPERTS] = { 0 };

	accepts_adapter(*u = (struct update){ 0 });
	accepts_adapter(u->rank = u->a.rows = u->b.cols = ADAPTER_MAX_RANK);
	refuses_adapter("the rank is 129", u->rank = u->a.rows = u->b.cols = ADAPTER_MAX_RANK + 1);
	refuses_adapter(updates[_i].name, u->a.read = NULL);
	refuses_adapter(updates[_i].a, u->a.cols++);
	refuses_adapter(updates[_i].b, u->b.cols++);
	refuses_adapter("the A weights cannot be quantized", u->a.quantization = q + 1 - updates[_i].count);
	refuses_adapter("the B weights cannot be quantized", u->b.quantization = q + 1 - updates[_i].count);
	refuses_adapter("the factors are missing", u->factor = NULL);
	accepts_adapter(u->factor = factors);
	refuses_adapter("a factor is nan", u->factor = factors, factors[updates[_i].count - 1] = NAN);
}
END_TEST

START_TEST(an_update_needs_its_matrix)
{
	refuses_adapter("adapter's gate update: the layer has no such matrix", sizes.gated = false);
	refuses_adapter("shared gate update: the layer has no such", sizes.gated = false, adapter.routed.gate.rank = 0);

	layer.shared.count = 0;
	sound_sizes = layer_sizes(&layer);
	refuses_adapter("shared up update: the layer has no such matrix", adapter.shared.gate.rank = 0);
	accepts_adapter(adapter.shared = (struct expert_updates){ 0 });
}
END_TEST

int main(void)
{
	Suite *suite = suite_create("check");
	TCase *tests = tcase_create("descriptions");

	tcase_add_checked_fixture(tests, set_up, free_sound);
	tcase_add_test(tests, sizes_have_limits);
	tcase_add_loop_test(tests, every_stack_is_checked, 0, 9);
	tcase_add_test(tests, activations_take_only_their_own_parameters);
	tcase_add_test(tests, gates_match_their_activation);
	tcase_add_test(tests, routers_can_make_their_choice);
	tcase_add_test(tests, routers_have_sound_numbers);
	tcase_add_test(tests, hash_tables_stay_within_the_layer);
	tcase_add_loop_test(tests, norms_have_a_place, 0, 5);
	tcase_add_test(tests, optional_parts_are_whole);
	tcase_add_test(tests, quantizations_are_checked_matrix_by_matrix);
	tcase_add_test(tests, an_input_order_is_a_permutation);
	tcase_add_test(tests, roundings_have_their_scales_and_groups);
	tcase_add_loop_test(tests, every_update_is_checked, 0, 6);
	tcase_add_test(tests, an_update_needs_its_matrix);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
