/* Walks the weights that a layout gives a set of MLPs. Models, adapters and `moectl synth` all go by this. */
#pragma once

#include "checkpoint/config/model_config.h"
#include "checkpoint/quant/weight.h"

struct mlps {
	const struct mlp_layout *layout;
	const char *module; /* the module of a shared expert; NULL for the routed experts */
	uint32_t count, hidden, width;
	bool gated, biased;
};

/* These describe a model's experts in the family's published layout. */
struct mlps routed_mlps(const struct model_config *config);
struct mlps shared_mlps(const struct model_config *config);

static inline uint32_t mlp_outputs(const struct mlps *mlps, enum role role)
{
	return role == ROLE_DOWN ? mlps->hidden : mlps->width;
}

static inline uint32_t mlp_inputs(const struct mlps *mlps, enum role role)
{
	return role == ROLE_DOWN ? mlps->width : mlps->hidden;
}

struct mlp_weight {
	struct weight weight;
	uint32_t expert;  /* the first expert that the weight holds */
	enum role role;	  /* the first role that it holds */
	uint32_t n_roles; /* 2 if it holds gate and up */
	bool interleaved;
};

/* Returns whether a name within a block is that of a routed expert's tensor, in any of the family's layouts. */
bool is_routed_tensor(const struct model_family *family, const char *name);

struct row_choice {
	uint32_t first, step;
};

/* Returns the rows of a weight that belong to its first role (part 0) or its second (part 1). */
struct row_choice mlp_rows(const struct mlp_weight *weight, uint32_t part);

/* mlps_visit() calls the visitor for each weight. It stops at the first result other than 0, and returns that. */
typedef int mlp_visitor(void *context, const struct mlp_weight *weight, struct error *err);
int mlps_visit(const struct mlps *mlps, mlp_visitor *visit, void *context, struct error *err);
