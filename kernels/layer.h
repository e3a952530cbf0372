/* What a MoE layer computes, in terms that name no model family and no file format. */
#pragma once

#include "kernels/matrices.h"

#define LAYER_MAX_EXPERTS 8192
#define LAYER_MAX_TOP_K 32
#define ADAPTER_MAX_RANK 128
#define EXPERT_NONE (-1)

/* In these formulas, g is the output of the gate matrix and u that of the up matrix. */
enum activation_kind {
	ACTIVATION_SWIGLU,	/* g * sigmoid(alpha * g) * (u + beta), after g = min(g, limit) and |u| <= limit */
	ACTIVATION_SWIGLU_STEP, /* min(silu(g), limit) * u, after |u| <= limit */
	ACTIVATION_GEGLU,	/* gelu(g) * u */
	ACTIVATION_GEGLU_TANH,

	/* These have no gate, and are functions of u. */
	ACTIVATION_GELU,
	ACTIVATION_GELU_TANH,
	ACTIVATION_SILU,
	ACTIVATION_RELU,
	ACTIVATION_RELU_SQUARED,
	ACTIVATION_IDENTITY,

	/* soft(g, alpha) * sigmoid(g) * soft(u, limit), where soft(x, c) is c * tanh(x / c), and x if c is infinite */
	ACTIVATION_SITU,
};

struct activation {
	enum activation_kind kind;
	float alpha, beta, limit; /* Parameters of the formula; 1, 0 and INFINITY in a kind that does not use them. */
};

static inline bool activation_is_gated(enum activation_kind kind)
{
	return kind < ACTIVATION_GELU || kind == ACTIVATION_SITU;
}

/* An expert's matrices. */
enum role {
	ROLE_GATE,
	ROLE_UP,
	ROLE_DOWN,
	N_ROLES,
};

/* A stack of `count` experts, each of which computes down(activation(gate x + gate_bias, up x + up_bias)) + down_bias.
 * They read and write rows of the layer's hidden size, or of its latent size if they are routed and it has one. */
struct experts {
	uint32_t count;
	uint32_t width;
	struct matrices gate, up;	  /* [width][hidden], of one dtype; `gate` is zeroed if there is no gate. */
	struct matrices down;		  /* [hidden][width] */
	const float *gate_bias, *up_bias; /* [count][width], or NULL; gated experts have both or neither. */
	const float *down_bias;		  /* [count][hidden], or NULL */
	/* RMS norms of the experts' input and of their weighted sum, or NULL; see norm_epsilon in struct layer_desc. */
	const float *pre_norm, *post_norm;
};

enum router_score {
	ROUTER_SOFTMAX,
	ROUTER_SIGMOID,
	ROUTER_SQRT_SOFTPLUS,
	/* The sparse mixer runs top_k rounds, each of which takes the largest logit m that is left. Its score is its
	 * share of a softmax over the logits z that are left and have m - z <= 2 * jitter * max(|z|, m). Such a router
	 * has no select_bias and no groups. */
	ROUTER_SPARSE_MIXER,
};

/* Scores come from the logits. The top_k experts with the highest rank, which is score plus select_bias, are chosen and
 * listed best first; the lower id wins a tie. A chosen expert's weight is its score, renormalised and then scaled. */
struct router {
	struct matrices weight;	  /* One [experts][hidden] matrix, not quantized. */
	const float *pre_norm;	  /* RMS norm of the router's input, or NULL; see norm_epsilon. */
	const float *logit_bias;  /* [experts], or NULL */
	const float *select_bias; /* [experts], or NULL */
	enum router_score score;
	float jitter;
	uint32_t top_k;
	bool renormalize;
	float renormalize_epsilon; /* Term added to the sum of the chosen scores before dividing by it. */
	float scale;
	const float *expert_scale; /* [experts], or NULL: a further factor of each expert's weight. */

	/* Experts form n_groups equal runs, and only the best top_groups may be chosen from. A group's merit is the sum
	 * of its group_leaders (1 or 2) highest ranks. All three are 1 in a layer without groups. */
	uint32_t n_groups, top_groups, group_leaders;

	/* Hash routing: a token's id chooses its experts, in this order, and their ranks play no part. */
	uint32_t vocabulary;	      /* Number of token ids; 0 unless the layer is hash-routed. */
	const int32_t *token_experts; /* [vocabulary][top_k] expert ids, each within the layer. */
};

struct blob {
	const void *data;
	size_t size;
};

/* A layer's description. The experts operation runs only `routed`, without its norms and the latent projections,
 * because that is where frameworks split a block. */
struct layer_desc {
	uint32_t hidden;
	struct activation activation;
	float shared_limit; /* Unless this is 0, it replaces the activation's limit in the shared expert. */
	struct router router;
	struct experts routed;
	struct experts shared;	  /* The shared expert, if its count is 1; its output is added after the routed sum. */
	const float *shared_gate; /* [hidden], or NULL: the shared expert is weighted by sigmoid(shared_gate . x) */

	/* If this is set, a slot's weight multiplies its expert's input, not its output. Then gate_bias and up_bias are
	 * not scaled by it, and an input is scaled before it is rounded. */
	bool weigh_inputs;

	/* If this is set, a back end may round the input of a matrix of integers or E2M1 that has no rounding of its
	 * own to 8-bit integers, in groups of 32 or 16 of that matrix's columns, where that is faster. */
	bool allow_integer_inputs;

	/* A back end may round the input of an expert's BF16 matrix to BF16, where that is faster. */
	bool allow_bf16_inputs;

	/* A norm is [hidden], or NULL for none, and gives norm * x / sqrt(mean(x^2) + norm_epsilon). */
	float norm_epsilon;

	/* The router also chooses among so many experts that return their input. Their ids follow those of `routed`.
	 * Such a layer has no latent space and no routed.pre_norm. */
	uint32_t identity_experts;

	/* Unless this is 0, the routed experts work in a space of this size. The only norm that such a layer may have
	 * is routed.post_norm, which is then [latent] and comes before from_latent. */
	uint32_t latent;
	struct matrices to_latent, from_latent; /* One matrix each: [latent][hidden] and [hidden][latent]. */

	/* Only a sharded back end looks at these two. */
	struct blob origin;	/* Bytes that tell the other ranks where to find the layer. */
	const uint16_t *owners; /* The group of ranks that holds each expert; NULL for equal runs of experts. */

	uint32_t slots_per_row; /* Slots per row that batches are sized for; 0 selects the router's top_k. */
};

/* A layer may leave its routed experts to the caller, who runs them between two stages of a batch. `routed` then has
 * only its count and its norms. */
static inline bool layer_holds_experts(const struct layer_desc *desc)
{
	return desc->routed.width || desc->routed.up.read;
}

/* Returns the number of experts that the router scores, and that a slot may name. */
static inline uint32_t layer_experts(const struct layer_desc *desc)
{
	return desc->routed.count + desc->identity_experts;
}

static inline struct activation layer_shared_activation(const struct layer_desc *desc)
{
	struct activation activation = desc->activation;

	if (desc->shared_limit != 0)
		activation.limit = desc->shared_limit;
	return activation;
}

static inline uint32_t layer_slots_per_row(const struct layer_desc *desc)
{
	return desc->slots_per_row ? desc->slots_per_row : desc->router.top_k;
}

/* Returns the length of the rows that the routed experts read and write. */
static inline uint32_t layer_expert_hidden(const struct layer_desc *desc)
{
	return desc->latent ? desc->latent : desc->hidden;
}

/* A low-rank update to each matrix W of a stack: W x becomes W x + factor * B (A x). A multiplies the input as it is
 * before the matrix's own input_scale, input_order and rounding. Neither A nor B is quantized. */
struct update {
	/* The largest rank in the stack, to which lower ones are padded with zeros; 0 if the stack has no update. */
	uint32_t rank;
	struct matrices a;   /* [rank][W's cols] */
	struct matrices b;   /* [W's rows][rank] */
	const float *factor; /* The factor of each matrix; 0 for a matrix that has no update. */
};

struct expert_updates {
	struct update gate, up, down;
	/* Whether gate and up are known to have the same A and factors, as in an update to their fused matrix. */
	bool up_shares_a;
};

/* A LoRA adapter's part in one layer. */
struct adapter_desc {
	struct expert_updates routed, shared;
	struct blob origin; /* Bytes that tell the other MPI ranks where to find the adapter. */
};

static inline bool updates_any(const struct expert_updates *updates)
{
	return updates->gate.rank || updates->up.rank || updates->down.rank;
}

typedef int adapter_user(void *context, const struct adapter_desc *desc, struct error *err);
