#include "client/ggml/block.h"

#include <math.h>

#include "client/ggml/buffer.h"
#include "common/util.h"

/* The places of some operations' parameters. */
enum {
	GLU_SWAPPED = 1,
	GLU_ALPHA = 2,
	GLU_LIMIT = 3
};
enum {
	CLAMP_MIN = 0,
	CLAMP_MAX = 1
};
enum {
	SCALE_FACTOR = 0,
	SCALE_OFFSET = 1
};

/* ---- Which nodes are the back end's ---- */

/* Every node before the sum has the previous one as its first source. */
static bool precedes_sum(const struct ggml_tensor *node)
{
	struct experts_name name;

	for (; node && node->op != GGML_OP_ADD && node->op != GGML_OP_CONT; node = node->src[0])
		if (buffer_holds(node, &name) || (node->op == GGML_OP_ADD_ID && buffer_holds(node->src[1], &name)))
			return true;
	return false;
}

static bool is_slot(const struct ggml_tensor *node)
{
	return node->op == GGML_OP_VIEW && precedes_sum(node);
}

bool block_contains(const struct ggml_tensor *node)
{
	if (node->op == GGML_OP_ADD)
		return is_slot(node->src[1]);
	if (node->op == GGML_OP_CONT)
		return is_slot(node->src[0]);
	return precedes_sum(node);
}

/* ---- Matching, from the sum back to the inputs ---- */

struct matcher {
	struct block block;
	int n_nodes;			 /* how many nodes other than views have been matched */
	const struct ggml_tensor *fault; /* the first node that did not match */
};

static bool reject(struct matcher *m, const struct ggml_tensor *node)
{
	if (!m->fault)
		m->fault = node;
	return false;
}

static float real_parameter(const struct ggml_tensor *node, int index)
{
	float value;

	memcpy(&value, &node->op_params[index], sizeof value);
	return value;
}

/* Compares with ggml's name for an operation. The lists of gated and unary operations differ between its releases. */
static bool is_named(const struct ggml_tensor *node, const char *name)
{
	return strcmp(ggml_op_desc(node), name) == 0;
}

/* Counts a node that has the expected operation. */
static bool expect(struct matcher *m, const struct ggml_tensor *node, enum ggml_op op)
{
	m->n_nodes++;
	return node->op == op || reject(m, node);
}

/* Records an input at its first use. Every later use must be of the same tensor. */
static bool same_input(const struct ggml_tensor **known, const struct ggml_tensor *tensor)
{
	if (!*known)
		*known = tensor;
	return *known == tensor;
}

static bool uses_tensor(struct matcher *m, const struct ggml_tensor *tensor, enum experts_matrix matrix,
			enum experts_part part)
{
	struct block *block = &m->block;
	struct experts_name name;

	if (!buffer_holds(tensor, &name) || name.matrix != matrix || name.part != part)
		return false;
	if (!block->tensors) {
		block->model = buffer_experts(tensor);
		block->layer = name.layer;
	}
	block->tensors |= held_tensor_bit(name);
	return block->model == buffer_experts(tensor) && block->layer == name.layer;
}

/* Matches a bias, if there is one, and steps back over it. */
static bool match_bias(struct matcher *m, const struct ggml_tensor **cursor, enum experts_matrix matrix)
{
	const struct ggml_tensor *node = *cursor;

	if (node->op != GGML_OP_ADD_ID)
		return true;
	*cursor = node->src[0];
	m->n_nodes++;
	return (uses_tensor(m, node->src[1], matrix, EXPERTS_BIAS) && same_input(&m->block.ids, node->src[2])) ||
	       reject(m, node);
}

/* Returns the product's input, or NULL. */
static const struct ggml_tensor *match_product(struct matcher *m, const struct ggml_tensor *node,
					       enum experts_matrix matrix)
{
	if (!match_bias(m, &node, matrix) || !expect(m, node, GGML_OP_MUL_MAT_ID))
		return NULL;
	if (matrix != EXPERTS_DOWN)
		m->block.rounds_x = node->src[0]->type == GGML_TYPE_BF16 && (!m->block.x || m->block.rounds_x);
	if (uses_tensor(m, node->src[0], matrix, EXPERTS_WEIGHT) && same_input(&m->block.ids, node->src[2]))
		return node->src[1];
	reject(m, node);
	return NULL;
}

static bool match_product_of_x(struct matcher *m, const struct ggml_tensor *node, enum experts_matrix matrix)
{
	const struct ggml_tensor *x = match_product(m, node, matrix);

	return x && (same_input(&m->block.x, x) || reject(m, node));
}

static bool is_half(const struct ggml_tensor *view, const struct ggml_tensor *whole, size_t index)
{
	return view->op == GGML_OP_VIEW && view->src[0] == whole && 2 * view->ne[0] == whole->ne[0] &&
	       view->view_offs == index * view->ne[0] * whole->nb[0] && view->nb[1] == whole->nb[1] &&
	       view->nb[2] == whole->nb[2];
}

static bool match_gate_and_up(struct matcher *m, const struct ggml_tensor *gate, const struct ggml_tensor *up)
{
	if (gate->op != GGML_OP_VIEW)
		return match_product_of_x(m, gate, EXPERTS_GATE) && match_product_of_x(m, up, EXPERTS_UP);

	const struct ggml_tensor *merged = gate->src[0];
	if (!is_half(gate, merged, 0) || !is_half(up, merged, 1))
		return reject(m, gate);
	return match_product_of_x(m, merged, EXPERTS_GATE_UP);
}

static bool match_glu(struct matcher *m, const struct ggml_tensor *node)
{
	struct moe_experts_info *arithmetic = &m->block.arithmetic;

	arithmetic->activation = MOE_ACTIVATION_SWIGLU;
	if (is_named(node, "SWIGLU_OAI")) {
		arithmetic->alpha = real_parameter(node, GLU_ALPHA);
		arithmetic->beta = 1;
		arithmetic->limit = real_parameter(node, GLU_LIMIT);
	} else if (is_named(node, "SWIGLU_CLAMP")) {
		arithmetic->limit = real_parameter(node, GLU_LIMIT);
	} else if (is_named(node, "GEGLU")) {
		arithmetic->activation = MOE_ACTIVATION_GEGLU_TANH;
	} else if (is_named(node, "GEGLU_ERF")) {
		arithmetic->activation = MOE_ACTIVATION_GEGLU;
	} else if (!is_named(node, "SWIGLU")) {
		return reject(m, node);
	}
	if (!node->src[1] || node->op_params[GLU_SWAPPED])
		return reject(m, node);
	return match_gate_and_up(m, node->src[0], node->src[1]);
}

static bool match_clamp(struct matcher *m, const struct ggml_tensor *node, float min, float max)
{
	return expect(m, node, GGML_OP_CLAMP) &&
	       ((real_parameter(node, CLAMP_MIN) == min && real_parameter(node, CLAMP_MAX) == max) || reject(m, node));
}

static bool match_unary(struct matcher *m, const struct ggml_tensor *node, const char *name)
{
	return expect(m, node, GGML_OP_UNARY) && (is_named(node, name) || reject(m, node));
}

/* The node is clamp(silu(gate)) * clamp(up). */
static bool match_swiglu_step(struct matcher *m, const struct ggml_tensor *node)
{
	const struct ggml_tensor *gate = node->src[0], *up = node->src[1];
	const float limit = real_parameter(gate, CLAMP_MAX);

	m->block.arithmetic.activation = MOE_ACTIVATION_SWIGLU_STEP;
	m->block.arithmetic.limit = limit;
	return match_clamp(m, gate, -INFINITY, limit) && match_clamp(m, up, -limit, limit) &&
	       match_unary(m, gate->src[0], "SILU") && match_gate_and_up(m, gate->src[0]->src[0], up->src[0]);
}

static bool match_scale(struct matcher *m, const struct ggml_tensor *node, float factor)
{
	return expect(m, node, GGML_OP_SCALE) &&
	       ((real_parameter(node, SCALE_FACTOR) == factor && real_parameter(node, SCALE_OFFSET) == 0) ||
		reject(m, node));
}

/* The node is cap * tanh(input / cap). Returns that input, or NULL. */
static const struct ggml_tensor *match_soft_cap(struct matcher *m, const struct ggml_tensor *node, float *ret_cap)
{
	*ret_cap = real_parameter(node, SCALE_FACTOR);
	if (!match_scale(m, node, *ret_cap) || !match_unary(m, node->src[0], "TANH"))
		return NULL;

	const struct ggml_tensor *divided = node->src[0]->src[0];
	return match_scale(m, divided, 1 / *ret_cap) ? divided->src[0] : NULL;
}

/* The node is (soft_cap(gate) * sigmoid(gate)) * up, where up may have a soft cap too. */
static bool match_situ(struct matcher *m, const struct ggml_tensor *node)
{
	struct moe_experts_info *arithmetic = &m->block.arithmetic;
	const struct ggml_tensor *gated = node->src[0], *sigmoid = gated->src[1], *up = node->src[1];
	const struct ggml_tensor *gate = match_soft_cap(m, gated->src[0], &arithmetic->alpha);

	m->n_nodes++;
	arithmetic->activation = MOE_ACTIVATION_SITU;
	if (!gate || !match_unary(m, sigmoid, "SIGMOID") || sigmoid->src[0] != gate)
		return reject(m, sigmoid);
	if (up->op == GGML_OP_SCALE)
		up = match_soft_cap(m, up, &arithmetic->limit);
	return up && match_gate_and_up(m, gate, up);
}

static bool match_ungated(struct matcher *m, const struct ggml_tensor *node, enum moe_activation activation)
{
	m->block.arithmetic.activation = activation;
	return match_product_of_x(m, node->src[0], EXPERTS_UP);
}

static bool match_activation(struct matcher *m, const struct ggml_tensor *node)
{
	m->n_nodes++;
	if (node->op == GGML_OP_GLU)
		return match_glu(m, node);
	if (node->op == GGML_OP_MUL)
		return node->src[0]->op == GGML_OP_MUL ? match_situ(m, node) : match_swiglu_step(m, node);
	if (node->op == GGML_OP_SQR)
		return match_unary(m, node->src[0], "RELU") &&
		       match_ungated(m, node->src[0], MOE_ACTIVATION_RELU_SQUARED);
	if (is_named(node, "RELU"))
		return match_ungated(m, node, MOE_ACTIVATION_RELU);
	if (is_named(node, "SILU"))
		return match_ungated(m, node, MOE_ACTIVATION_SILU);
	if (is_named(node, "GELU"))
		return match_ungated(m, node, MOE_ACTIVATION_GELU_TANH);
	return reject(m, node);
}

/* The node repeats the scales for each token, and then picks those of the token's experts. */
static bool match_scales(struct matcher *m, const struct ggml_tensor *node)
{
	if (!expect(m, node, GGML_OP_GET_ROWS) || !expect(m, node->src[0], GGML_OP_REPEAT))
		return false;

	const struct ggml_tensor *column = node->src[0]->src[0], *scales = column->src[0];
	m->block.scales = scales;
	return (column->op == GGML_OP_RESHAPE && uses_tensor(m, scales, EXPERTS_DOWN, EXPERTS_SCALE) &&
		scales->type == GGML_TYPE_F32 && column->ne[1] == scales->ne[0] &&
		same_input(&m->block.ids, node->src[1])) ||
	       reject(m, node);
}

/* The node is down(activation / s) * s, where s is one number for each slot, computed from the activation alone. That
 * keeps the activation within the range of F16. The daemon leaves s out, since it cancels. */
static bool match_rescaled_down(struct matcher *m, const struct ggml_tensor *node)
{
	const struct ggml_tensor *product = node->src[0], *s = node->src[1];

	m->n_nodes++;
	if (product->op != GGML_OP_MUL_MAT_ID) /* s would multiply a bias too */
		return reject(m, product);

	const struct ggml_tensor *divided = match_product(m, product, EXPERTS_DOWN);
	if (!divided || !expect(m, divided, GGML_OP_DIV) || divided->src[1] != s || s->ne[0] != 1)
		return reject(m, node);

	const struct ggml_tensor *activation = divided->src[0];
	for (; s != activation; s = s->src[0], m->n_nodes++)
		if (!s->src[0] || s->src[1])
			return reject(m, s);
	return match_activation(m, activation);
}

/* The node has every slot's output: [T][top_k][hidden]. */
static bool match_slots(struct matcher *m, const struct ggml_tensor *node)
{
	if (node->op == GGML_OP_MUL && !precedes_sum(node->src[1])) {
		m->n_nodes++;
		m->block.weights = node->src[1];
		node = node->src[0];
	}
	m->block.arithmetic.weighs_inputs = !m->block.weights;
	if (node->op == GGML_OP_MUL && m->block.weights) {
		if (!precedes_sum(node->src[1]))
			return reject(m, node);
		if (node->src[1]->op != GGML_OP_GET_ROWS)
			return match_rescaled_down(m, node);
		m->n_nodes++;
		if (!match_scales(m, node->src[1]))
			return false;
		node = node->src[0];
	}

	const struct ggml_tensor *activation = match_product(m, node, EXPERTS_DOWN);
	return activation && match_activation(m, activation);
}

static bool match_slot(struct matcher *m, const struct ggml_tensor *view, const struct ggml_tensor *slots, uint32_t k)
{
	return (view->op == GGML_OP_VIEW && view->src[0] == slots && view->ne[0] == slots->ne[0] &&
		view->ne[1] == slots->ne[2] && view->nb[1] == slots->nb[2] && view->view_offs == k * slots->nb[1]) ||
	       reject(m, view);
}

/* The node is ((slot 0 + slot 1) + slot 2) + ..., or else a copy of slot 0. */
static bool match_sum(struct matcher *m, const struct ggml_tensor *node)
{
	const struct ggml_tensor *first = node;

	for (m->block.top_k = 1; first->op == GGML_OP_ADD; first = first->src[0])
		m->block.top_k++;
	if (m->block.top_k == 1) {
		m->n_nodes++;
		first = node = node->src[0];
	}

	const struct ggml_tensor *slots = first->src[0];
	for (uint32_t k = m->block.top_k - 1; k > 0; k--, node = node->src[0])
		if (!expect(m, node, GGML_OP_ADD) || !match_slot(m, node->src[1], slots, k))
			return false;
	return match_slot(m, first, slots, 0) && match_slots(m, slots);
}

/* ---- Checks of the whole ---- */

static bool has_rows_of(const struct ggml_tensor *tensor, enum ggml_type type)
{
	return tensor->type == type && tensor->nb[0] == 4 && tensor->ne[3] == 1;
}

/* Weighted inputs differ from slot to slot, but the daemon takes one input for a token. */
static bool has_plain_inputs(const struct block *block)
{
	const struct ggml_tensor *x = block->x, *weights = block->weights;

	if (!has_rows_of(x, GGML_TYPE_F32) || !has_rows_of(block->ids, GGML_TYPE_I32) || x->ne[0] != block->y->ne[0] ||
	    (x->ne[1] > 1 && block->top_k > 1))
		return false;
	return !weights || (has_rows_of(weights, GGML_TYPE_F32) && weights->ne[0] == 1 &&
			    weights->ne[1] == block->ids->ne[0] && weights->ne[2] == x->ne[2]);
}

static bool is_view(const struct ggml_tensor *node)
{
	return node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE || node->op == GGML_OP_PERMUTE ||
	       node->op == GGML_OP_TRANSPOSE || node->op == GGML_OP_NONE;
}

/* Counts the nodes that are not views, and finds the last of them. */
static int count_nodes(struct ggml_cgraph *graph, struct ggml_tensor **ret_last)
{
	int count = 0;

	for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
		if (!is_view(ggml_graph_node(graph, i))) {
			*ret_last = ggml_graph_node(graph, i);
			count++;
		}
	}
	return count;
}

int block_match(struct ggml_cgraph *graph, struct block *ret, struct error *err)
{
	struct matcher m = { .block.arithmetic = { .alpha = 1, .limit = INFINITY } };

	const int n_nodes = count_nodes(graph, &m.block.y);
	const struct ggml_tensor *y = m.block.y;
	if (!y)
		return 0;
	if (y->op != GGML_OP_ADD && y->op != GGML_OP_CONT)
		return error_set(err, -ENOTSUP,
				 "llama.cpp needs a value from within the experts, %s (%s), but moed gives only their "
				 "sum. Either the model has a step that moed lacks, or the program records such values",
				 y->name, ggml_op_desc(y));
	if (!match_sum(&m, y))
		return error_set(err, -ENOTSUP, "llama.cpp's experts have a step that moed does not compute: %s (%s)",
				 m.fault->name, ggml_op_desc(m.fault));
	if (m.n_nodes != n_nodes)
		return error_set(err, -ENOTSUP, "the experts of layer %u have %d steps, but llama.cpp asks for %d",
				 m.block.layer, m.n_nodes, n_nodes);
	if (!has_plain_inputs(&m.block))
		return error_set(err, -ENOTSUP,
				 "the experts of layer %u have inputs or weights of a form that moed does not take",
				 m.block.layer);

	const struct held_layer *held = held_find(m.block.model, m.block.layer);
	if (!held || held->tensors != m.block.tensors)
		return error_set(err, -ENOTSUP,
				 "llama.cpp leaves out a tensor of the experts of layer %u, but moed uses all",
				 m.block.layer);
	*ret = m.block;
	return 1;
}
