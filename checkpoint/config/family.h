/* What sets one model family apart from another, as data. Defaults are those of transformers, or else of the makers. */
#pragma once

#include "common/json_reader.h"
#include "kernels/layer.h"

struct model_config;

/* In a list of choices the published form comes first, and then what transformers 5 or a quantizer may save instead. */
#define FAMILY_MAX_CHOICES 4
typedef const char *choices[FAMILY_MAX_CHOICES];

/* How MLPs are named and stored. The names are those of unquantized weights. */
struct mlp_layout {
	const char *numbered; /* expert N is the module of this name and N; NULL if each tensor holds every expert */
	const char *gate, *up, *down; /* `gate` is not used by an activation without one */
	const char *gate_up;	      /* one weight that holds both gate and up; or NULL */
	bool transposed;	      /* a matrix is stored as [inputs][outputs] */
	bool interleaved;	      /* gate_up's outputs alternate; otherwise the gate's come first */
	bool down_transposed;	      /* only the down matrix is stored as [inputs][outputs] */
	bool flat; /* the experts have no axis of their own, and follow one another along the first */
};

/* Something that a config may turn on or off. */
struct feature {
	bool on;
	const char *key; /* the config key that decides, or NULL */
};

/* A tensor that a family may lack: it has none if there are no names. */
struct optional_tensor {
	choices names;
	const char *key; /* the config key that turns it on or off, or NULL */
	bool off;	 /* it is off unless the config turns it on */
};

/* Which layers have experts. */
enum layer_rule {
	LAYERS_ALL,
	LAYERS_SPARSE_STEP,    /* every decoder_sparse_step-th, less mlp_only_layers */
	LAYERS_AFTER_DENSE,    /* all but the first few, or as a list says */
	LAYERS_PERIODIC,       /* every expert_layer_period-th, from expert_layer_offset on */
	LAYERS_INTERLEAVED,    /* moe_layers, or every interleave_moe_layer_step-th */
	LAYERS_RANGE,	       /* every moe_layer_interval-th from moe_layer_start_index to moe_layer_end_index */
	LAYERS_PATTERN,	       /* by layers_block_type or hybrid_override_pattern */
	LAYERS_IF_ENABLED,     /* all, if enable_moe_block */
	LAYERS_ENCODER_DECODER /* by a step in each of two stacks; the decoder's layers are numbered after the others */
};

enum renormalize_rule {
	RENORMALIZE_ALWAYS,
	RENORMALIZE_NEVER,
	RENORMALIZE_DEFAULT_OFF, /* norm_topk_prob decides */
	RENORMALIZE_DEFAULT_ON,
};

/* A value of topk_method. */
struct topk_method {
	const char *name;
	uint32_t group_leaders; /* as in struct router; 0 if n_group and topk_group are not read */
};

struct shared_rule {
	choices modules; /* none in a family without a shared expert */
	const struct mlp_layout *layouts[FAMILY_MAX_CHOICES];
	const char *width_key;	     /* NULL if the width is a routed expert's */
	const char *count_key;	     /* the key that multiplies the width, or NULL */
	uint32_t default_count;	     /* of use with count_key */
	bool may_ignore_count;	     /* transformers saves one expert's width whatever count_key says */
	bool optional;		     /* there is none if width_key is absent */
	bool unclamped;		     /* swiglu_limit is for the routed experts alone */
	const char *bias_key;	     /* the key that gives its matrices biases, or NULL */
	struct optional_tensor gate; /* a [1][hidden] matrix that weighs the shared expert's output */
};

/* The names of the norms' weights, each of shape [hidden]; NULL where the family has no such norm. The router's weights
 * are also divided by sqrt(hidden). */
struct norm_names {
	const char *router, *routed_pre, *routed_post, *shared_pre, *shared_post;
};

/* The config keys of the router's rules. */
struct router_keys {
	const char *renormalize, *scale, *groups, *top_groups;
};

/* A second name that a config may have for a key. */
struct spelling {
	const char *key, *other;
};

/* A key that may be absent, and is served with only one value. False is 0, and true is 1. */
struct fixed_key {
	const char *key;
	double value;
};

/* Tensor names are relative to the block, "STACK.L.BLOCK.". A field that is left out has its commonest value. */
struct model_family {
	const char *model_types[5]; /* its name, then its aliases; each may also have "_text" at its end */
	const char *class_prefix;   /* how `architectures` starts in a config that has no model_type, or NULL */
	const char *text_type;	    /* a model_type in its text_config that does not select another family, or NULL */

	const char *stack;			   /* "model.layers" */
	choices blocks;				   /* "" if the block is the layer itself; then it has `members` */
	const char *members[6];			   /* how the names of such a block's tensors start */
	const char *image_bias;			   /* the selection bias of image tokens, which is left out; or NULL */
	const char *decoder_stack, *decoder_block; /* for LAYERS_ENCODER_DECODER */
	choices routers;			   /* "gate.weight" */
	const struct mlp_layout *layouts[FAMILY_MAX_CHOICES];
	struct optional_tensor logit_bias, select_bias;
	const char *token_experts;	     /* the table of hash-routed layers, or NULL */
	const char *expert_scale;	     /* or NULL */
	const char *to_latent, *from_latent; /* NULL if latent_key is not read */
	struct optional_tensor latent_norm;  /* of the routed experts' sum, before from_latent */
	struct norm_names norms;
	struct shared_rule shared;

	const char *section;	/* an object whose keys count as the config's own, or NULL */
	const char *layers_key; /* "num_hidden_layers" */
	const char *latent_key; /* "moe_latent_size" */
	const char *hidden_key; /* "hidden_size" */
	choices experts_keys;
	const char *width_key;		/* "moe_intermediate_size" */
	const char *top_k_key;		/* "num_experts_per_tok" */
	const char *activation_key;	/* "hidden_act" */
	struct router_keys router_keys; /* "norm_topk_prob", "routed_scaling_factor", "n_group" and "topk_group" */
	struct spelling spellings[5];
	struct fixed_key fixed_keys[2];
	enum layer_rule layer_rule;
	const char *dense_key; /* for LAYERS_AFTER_DENSE: "first_k_dense_replace" */
	uint32_t default_dense_layers, default_hash_layers;

	enum router_score score;
	uint32_t fixed_top_k; /* 0 if the config gives it */
	enum renormalize_rule renormalize;
	bool keeps_single_weight; /* if K is 1, the weight is not renormalised */
	float renormalize_epsilon;
	float default_scale;				     /* 0 if routed_scaling_factor is not read */
	struct topk_method topk_methods[FAMILY_MAX_CHOICES]; /* the default first: "greedy" */
	uint32_t default_groups, default_top_groups;
	struct feature weigh_inputs, expert_bias;

	struct activation activation; /* SwiGLU. swiglu_limit can change a limit, and swiglu_alpha an alpha */
	const char *limits_key, *shared_limits_key; /* lists with a limit for each layer, where 0 is none; or NULL */
	bool generic;				    /* the config chooses the activation and the scores freely */

	const char *identity_key; /* the number of identity experts; NULL in a family that has none */
	uint32_t default_identity_experts;

	/* Reads what only this family has, after all else. It may be NULL. */
	void (*read_rest)(const struct json_reader *reader, struct model_config *config);
};

extern const struct model_family family_table[]; /* It ends with a row that has no model type. */

/* These fill in what the row leaves out, and return false if there is no such family. */
bool family_of_type(const char *model_type, struct model_family *ret);
bool family_of_class(const char *class_name, struct model_family *ret);

/* As family_of_type(), but returns -ENOTSUP for an unknown model_type. */
int family_find(const char *model_type, struct model_family *ret, struct error *err);
