/* Which kernels run a batch, and on what grids. Plain arithmetic: nothing here needs a GPU. */
#pragma once

#include "kernels/cuda/params.h"
#include "kernels/tactic.h"

/* The least that any supported GPU lets a block have. */
#define PLAN_MAX_SHARED_BYTES (99 * 1024)

#define SORT_SHARED_BYTES(experts) (sizeof(uint32_t[2]) * (ROUTE_WARPS + (experts)))
#define ROUTER_SHARED_BYTES(rows, columns) (sizeof(float[rows][columns]) * ROUTE_WARPS)

/* Each warp of moe_route has its own keys for top-k, which take more room than the sort does. */
#define ROUTE_MAX_EXPERTS 1024
#define ROUTE_SHARED_BYTES(experts, n_groups)                                                                          \
	(ROUTER_SHARED_BYTES(ROUTE_TILE_ROWS, ROUTE_TILE_COLUMNS) + ROUTE_WARPS * TOP_K_SHARED_BYTES(experts, n_groups))

/* Tiles are numbered from the smallest. */
#define X(unused, tokens, ...) GEMM_TILE_##tokens,
enum gemm_tile {
	HOPPER_FLOAT_TILES(X, _) GEMM_TILE_COUNT
};
#undef X

#define X(name, layout, tokens, ...) KERNEL_GEMM_##name##_##tokens,
#define Y(name, layout, tokens, ...) KERNEL_WGMMA_##name##_##tokens,
enum kernel {
	KERNEL_PREPARE,
	KERNEL_ROUTER,
	KERNEL_TOP_K,
	KERNEL_SORT,
	KERNEL_ROUTE,
	KERNEL_NORMALIZE,
	KERNEL_TRANSFORM,
	KERNEL_SHRINK,
	KERNEL_COMBINE,
	KERNEL_FINISH,
	KERNEL_MOVE,
	GEMM_KERNELS(X) HOPPER_KERNELS(Y) KERNEL_COUNT,
	KERNEL_FIRST_HOPPER = KERNEL_WGMMA_bf16_16, /* from here on they are in a module of their own */
};
#undef X
#undef Y

struct kernel_info {
	const char *name;
	uint32_t params_size;
	uint32_t threads;
	uint32_t shared_bytes;	      /* the most that a launch asks for, but for stages that the planner chooses */
	uint32_t tokens, weight_rows; /* that a block of a GEMM covers */
	uint32_t stages;	      /* of a GEMM that is not persistent */
	uint32_t stage_bytes, resident_blocks; /* of a persistent kernel; the second for each multiprocessor */
};

extern const struct kernel_info kernel_table[KERNEL_COUNT];

/* The sizes of a layer that matter to the plan. */
struct shape {
	enum dtype compute; /* BF16 or F16 */
	uint32_t hidden;
	uint32_t experts, identity_experts; /* as in struct layer_sizes */
	uint32_t width;			    /* 0 if the layer does not hold its routed experts */
	uint32_t shared_width;		    /* 0 without a shared expert */
	uint32_t latent;		    /* 0 without a latent space */
	bool gated, shared_gate, weighs_inputs;
	bool norms, routed_norm; /* any that needs room of its own; the one before the routed experts */
	bool transforms;	 /* some input is made anew for each place, or some gate is computed apart */
	uint32_t routed_layouts, dense_layouts; /* a bit for each; the dense matrices are all the others */
	bool fusable;	     /* the routed experts have one layout, and nothing comes between their two GEMMs */
	bool rounds_in_gemm; /* the routed experts' first GEMM can round its output to FP8 for the second, with wgmma */
	bool wide_router;    /* its weights, with any shared gate, are kept in F32 since BF16 does not hold them */
	uint32_t scalings[LAYOUT_COUNT]; /* a bit for each that some matrix of the layout has */
	uint64_t kind;			 /* as in struct backend_need */
};

/* A batch's rows are ordered OP_LAYER, OP_ROUTE, OP_EXPERTS, so that the shared expert and the router each take a
 * prefix of them. */
struct batch_size {
	uint32_t layer_rows, router_rows, rows;
	uint32_t slots;
	uint32_t expert_slots; /* those outside OP_ROUTE */
};

struct plan {
	bool routes_apart; /* in four launches, even if moe_route could take the layer */
	enum gemm_tile routed, dense;
	enum tactic tactic;
};

struct device_limits {
	uint32_t multiprocessors;
	uint32_t block_shared_bytes, multiprocessor_shared_bytes;
	uint32_t l2_bytes;
};

struct gemm_launch {
	uint64_t blocks;
	uint32_t stages, shared_bytes;
};

/* What the fused kernel takes through both GEMMs at a time. It counts token tiles, so where routing is uneven a wave
 * has fewer experts but no less work. */
struct tile_wave {
	uint32_t tiles;
	uint32_t experts; /* at their mean number of slots */
};

/* Returns -EINVAL for a layer that is inconsistent or beyond the kernels' limits. */
int shape_of(const struct layer_desc *desc, struct shape *ret, struct error *err);

/* The length in scratch memory of a row of that many values. */
uint32_t row_pitch(uint32_t cols);

uint32_t shape_expert_hidden(const struct shape *shape);

/* The shared expert's gate is one more column of the logits. */
uint32_t shape_logit_columns(const struct shape *shape);

/* Returns how many spans of a row the first GEMM can round, which is all or none. */
uint32_t shape_rounded_spans(const struct shape *shape);

struct plan plan_batch(const struct shape *shape, const struct batch_size *size, enum tactic tactic,
		       uint32_t multiprocessors);

/* The largest that all of these layouts have a kernel for. */
enum gemm_tile plan_last_tile(enum tactic tactic, uint32_t layouts);
enum kernel plan_gemm_kernel(enum tactic tactic, enum layout layout, enum gemm_tile tile);
uint32_t plan_tile_tokens(enum gemm_tile tile);

/* For a GEMM of so many tiles, of tokens times weight rows. */
struct gemm_launch plan_launch(enum kernel kernel, uint64_t tiles, const struct device_limits *device);

/* The most token tiles that `slots` can fill, however they are routed. */
uint32_t plan_max_tiles(uint32_t slots, uint32_t experts, uint32_t tile_tokens);

/* For the routed experts, on that tile. */
struct tile_wave plan_wave(const struct shape *shape, uint32_t slots, enum gemm_tile tile,
			   const struct device_limits *device);
