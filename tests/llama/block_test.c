/* The matcher, on graphs that no test model has. The tests of whole models cover the usual ones. */
#include <math.h>

#include "client/ggml/block.h"
#include "client/ggml/buffer.h"
#include "common/util.h"
#include "tests/support/suite.h"

enum {
	HIDDEN = 16,
	WIDTH = 8,
	EXPERTS = 4,
	TOP_K = 2,
	TOKENS = 3
};

static struct ggml_context *ctx;
static ggml_backend_buffer_t buffer;
static struct ggml_tensor *gate_weight, *up_weight, *down_weight, *x, *ids, *weights;
static struct block block;
static struct error err;

/* Adds a tensor to the back end's model without setting it, since that would consult the daemon. */
static struct ggml_tensor *hold(const char *text, int64_t columns, int64_t rows, int64_t experts)
{
	static const float zeros[HIDDEN * WIDTH * EXPERTS];
	struct ggml_tensor *tensor = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, columns, rows, experts);
	struct experts_name name;

	ggml_set_name(tensor, text)->buffer = buffer;
	ck_assert(buffer_holds(tensor, &name));
	assert_ok(held_add((struct held_experts *)buffer_experts(tensor), tensor, name, zeros, &err));
	return tensor;
}

static void set_up(void)
{
	ctx = ggml_init((struct ggml_init_params){ .mem_size = 1 << 20, .no_alloc = true });
	buffer = ggml_backend_buft_alloc_buffer(&buffer_type, 4096);
	gate_weight = hold("blk.5.ffn_gate_exps.weight", HIDDEN, WIDTH, EXPERTS);
	up_weight = hold("blk.5.ffn_up_exps.weight", HIDDEN, WIDTH, EXPERTS);
	down_weight = hold("blk.5.ffn_down_exps.weight", WIDTH, HIDDEN, EXPERTS);
	x = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, HIDDEN, 1, TOKENS);
	ids = ggml_new_tensor_2d(ctx, GGML_TYPE_I32, TOP_K, TOKENS);
	weights = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, 1, TOP_K, TOKENS);
}

static void tear_down(void)
{
	ggml_backend_buffer_free(buffer);
	ggml_free(ctx);
}

static struct ggml_tensor *product(struct ggml_tensor *weight, struct ggml_tensor *input)
{
	return ggml_mul_mat_id(ctx, weight, input, ids);
}

static struct ggml_tensor *swiglu(void)
{
	return ggml_swiglu_split(ctx, product(gate_weight, x), product(up_weight, x));
}

static struct ggml_tensor *weighted_down(struct ggml_tensor *activation)
{
	return ggml_mul(ctx, product(down_weight, activation), weights);
}

static struct ggml_tensor *slot(struct ggml_tensor *slots, size_t k)
{
	return ggml_view_2d(ctx, slots, HIDDEN, TOKENS, slots->nb[2], k * slots->nb[1]);
}

static struct ggml_tensor *sum(struct ggml_tensor *slots)
{
	return ggml_add(ctx, slot(slots, 0), slot(slots, 1));
}

static int match(struct ggml_tensor *last)
{
	struct ggml_cgraph *graph = ggml_new_graph(ctx);

	ggml_build_forward_expand(graph, last);
	return block_match(graph, &block, &err);
}

static struct ggml_tensor *step(float gate_limit, float up_limit)
{
	struct ggml_tensor *gate = ggml_clamp(ctx, ggml_silu(ctx, product(gate_weight, x)), -INFINITY, gate_limit);

	return ggml_mul(ctx, gate, ggml_clamp(ctx, product(up_weight, x), -up_limit, up_limit));
}

static struct ggml_tensor *soft_cap(struct ggml_tensor *input, float divisor, float factor)
{
	return ggml_scale(ctx, ggml_tanh(ctx, ggml_scale(ctx, input, 1 / divisor)), factor);
}

static struct ggml_tensor *situ(struct ggml_tensor *capped, struct ggml_tensor *gate, struct ggml_tensor *up)
{
	return sum(weighted_down(ggml_mul(ctx, ggml_mul(ctx, capped, ggml_sigmoid(ctx, gate)), up)));
}

static struct ggml_tensor *slot_scale(struct ggml_tensor *activation)
{
	return ggml_exp(ctx, ggml_pool_1d(ctx, ggml_abs(ctx, activation), GGML_OP_POOL_MAX, WIDTH, WIDTH, 0));
}

static struct ggml_tensor *divided_down(struct ggml_tensor *activation, struct ggml_tensor *divisor)
{
	return product(down_weight, ggml_div(ctx, activation, divisor));
}

static struct ggml_tensor *scaled_sum(struct ggml_tensor *slots, struct ggml_tensor *factor)
{
	return sum(ggml_mul(ctx, ggml_mul(ctx, slots, factor), weights));
}

START_TEST(the_block_ends_at_the_sum)
{
	struct ggml_tensor *y = sum(weighted_down(swiglu()));
	struct ggml_tensor *residual = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, HIDDEN, TOKENS);

	ck_assert(block_contains(y) && block_contains(y->src[0]->src[0]));
	ck_assert(!block_contains(ggml_add(ctx, y, residual)) && !block_contains(ggml_add(ctx, residual, y)));
	ck_assert(!block_contains(ggml_scale(ctx, y, 2)) && !block_contains(ggml_scale(ctx, x, 2)));

	ck_assert_int_eq(match(y), 1);
	ck_assert(block.layer == 5 && block.top_k == TOP_K && block.y == y);
	ck_assert(block.x == x && block.ids == ids && block.weights == weights && !block.scales);
}
END_TEST

START_TEST(x_is_rounded_only_if_gate_and_up_are_both_bf16)
{
	struct ggml_tensor *y = sum(weighted_down(swiglu()));

	gate_weight->type = _i & 1 ? GGML_TYPE_BF16 : GGML_TYPE_F32;
	up_weight->type = _i & 2 ? GGML_TYPE_BF16 : GGML_TYPE_F32;
	ck_assert_int_eq(match(y), 1);
	ck_assert_int_eq(block.rounds_x, _i == 3);
}
END_TEST

START_TEST(the_arithmetic_is_read_from_the_graph)
{
	const struct moe_experts_info *found = &block.arithmetic;
	struct ggml_tensor *gate = product(gate_weight, x), *up = product(up_weight, x);

	assert_ok(match(sum(weighted_down(step(3, 3)))));
	ck_assert(found->activation == MOE_ACTIVATION_SWIGLU_STEP && found->limit == 3 && !found->weighs_inputs);

	assert_ok(match(sum(weighted_down(ggml_swiglu_oai(ctx, gate, up, 1.5f, 4)))));
	ck_assert(found->activation == MOE_ACTIVATION_SWIGLU);
	ck_assert(found->alpha == 1.5f && found->beta == 1 && found->limit == 4);

	assert_ok(match(sum(weighted_down(ggml_geglu_erf_split(ctx, gate, up)))));
	ck_assert(found->activation == MOE_ACTIVATION_GEGLU && found->limit == INFINITY);
}
END_TEST

START_TEST(situ_is_read_from_its_steps)
{
	const struct moe_experts_info *found = &block.arithmetic;
	struct ggml_tensor *gate = product(gate_weight, x), *up = product(up_weight, x);

	ck_assert_int_eq(match(situ(soft_cap(gate, 3, 3), gate, soft_cap(up, 25, 25))), 1);
	ck_assert(found->activation == MOE_ACTIVATION_SITU && found->alpha == 3 && found->limit == 25);
	ck_assert_int_eq(match(situ(soft_cap(gate, 3, 3), gate, up)), 1);
	ck_assert(found->activation == MOE_ACTIVATION_SITU && found->alpha == 3 && found->limit == INFINITY);

	assert_fails(match(situ(soft_cap(gate, 2, 3), gate, up)), -ENOTSUP, "(SCALE)");
	assert_fails(match(situ(soft_cap(gate, 3, 3), gate, soft_cap(up, 2, 3))), -ENOTSUP, "(SCALE)");
	assert_fails(match(situ(soft_cap(gate, 3, 3), up, up)), -ENOTSUP, "(SIGMOID)");
}
END_TEST

START_TEST(a_scale_around_the_down_product_must_cancel)
{
	struct ggml_tensor *activation = swiglu(), *s = slot_scale(activation), *down = divided_down(activation, s);

	ck_assert_int_eq(match(scaled_sum(down, s)), 1);
	ck_assert(block.arithmetic.activation == MOE_ACTIVATION_SWIGLU && block.weights == weights && !block.scales);

	assert_fails(match(scaled_sum(down, ggml_scale(ctx, s, 2))), -ENOTSUP, "(MUL)");
	assert_fails(match(scaled_sum(product(down_weight, activation), s)), -ENOTSUP, "(SWIGLU)");

	struct ggml_tensor *for_each_column = ggml_abs(ctx, activation);
	assert_fails(match(scaled_sum(divided_down(activation, for_each_column), for_each_column)), -ENOTSUP, "(MUL)");

	struct ggml_tensor *bias = hold("blk.5.ffn_down_exps.bias", HIDDEN, EXPERTS, 1);
	assert_fails(match(scaled_sum(ggml_add_id(ctx, down, bias, ids), s)), -ENOTSUP, "(ADD_ID)");
}
END_TEST

START_TEST(an_unknown_step_is_named)
{
	struct ggml_tensor *gate = product(gate_weight, x), *up = product(up_weight, x);
	struct ggml_tensor *normed = ggml_set_name(ggml_rms_norm(ctx, product(down_weight, swiglu()), 1e-6f), "norm-5");

	assert_fails(match(sum(ggml_mul(ctx, normed, weights))), -ENOTSUP, "norm-5 (RMS_NORM)");
	assert_fails(match(sum(weighted_down(ggml_scale(ctx, swiglu(), 2)))), -ENOTSUP, "(SCALE)");
	assert_fails(match(sum(weighted_down(ggml_reglu_split(ctx, gate, up)))), -ENOTSUP, "(REGLU)");
	assert_fails(match(sum(weighted_down(step(3, 4)))), -ENOTSUP, "(CLAMP)");
	assert_fails(match(sum(ggml_mul(ctx, weighted_down(swiglu()), weights))), -ENOTSUP, "(MUL)");
	assert_fails(match(sum(weighted_down(ggml_swiglu_split(ctx, gate, ggml_add(ctx, up, up))))), -ENOTSUP, "(ADD)");
}
END_TEST

START_TEST(known_steps_with_other_operands_are_refused)
{
	struct ggml_tensor *gate = product(gate_weight, x), *slots = weighted_down(swiglu());
	struct ggml_tensor *wrong_ups[] = {
		product(gate_weight, x),
		product(up_weight, ggml_dup_tensor(ctx, x)),
		ggml_mul_mat_id(ctx, up_weight, x, ggml_dup_tensor(ctx, ids)),
		product(hold("blk.6.ffn_up_exps.weight", HIDDEN, WIDTH, EXPERTS), x),
	};

	for (size_t i = 0; i < ARRAY_SIZE(wrong_ups); i++)
		assert_fails(match(sum(weighted_down(ggml_swiglu_split(ctx, gate, wrong_ups[i])))), -ENOTSUP,
			     "(MUL_MAT_ID)");
	assert_fails(match(ggml_add(ctx, slot(slots, 0), slot(slots, 0))), -ENOTSUP, "(VIEW)");

	x = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, HIDDEN, TOP_K, TOKENS);
	assert_fails(match(sum(weighted_down(swiglu()))), -ENOTSUP, "inputs or weights of a form");
}
END_TEST

START_TEST(a_graph_must_be_the_whole_block_and_no_more)
{
	assert_fails(match(ggml_set_name(swiglu(), "swiglu-5")), -ENOTSUP, "from within the experts, swiglu-5");

	struct ggml_tensor *plain_x = x;
	x = ggml_scale(ctx, x, 2);
	assert_fails(match(sum(weighted_down(swiglu()))), -ENOTSUP, "have 6 steps, but llama.cpp asks for 7");

	x = plain_x;
	hold("blk.5.ffn_down_exps.bias", HIDDEN, EXPERTS, 1);
	assert_fails(match(sum(weighted_down(swiglu()))), -ENOTSUP, "leaves out a tensor");
}
END_TEST

START_TEST(reading_a_value_that_was_never_computed_ends_the_program)
{
	struct ggml_tensor *activation = swiglu();
	float value;

	ggml_backend_tensor_alloc(buffer, activation, ggml_backend_buffer_get_base(buffer));
	ggml_backend_tensor_get(activation, &value, 0, sizeof value);
}
END_TEST

int main(void)
{
	Suite *suite = suite_create("block");
	TCase *tests = tcase_create("block");

	tcase_add_checked_fixture(tests, set_up, tear_down);
	tcase_add_test(tests, the_block_ends_at_the_sum);
	tcase_add_loop_test(tests, x_is_rounded_only_if_gate_and_up_are_both_bf16, 0, 4);
	tcase_add_test(tests, the_arithmetic_is_read_from_the_graph);
	tcase_add_test(tests, situ_is_read_from_its_steps);
	tcase_add_test(tests, a_scale_around_the_down_product_must_cancel);
	tcase_add_test(tests, an_unknown_step_is_named);
	tcase_add_test(tests, known_steps_with_other_operands_are_refused);
	tcase_add_test(tests, a_graph_must_be_the_whole_block_and_no_more);
	tcase_add_exit_test(tests, reading_a_value_that_was_never_computed_ends_the_program, EXIT_FAILURE);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
