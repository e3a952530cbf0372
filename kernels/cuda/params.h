/* What the host code and the kernels agree on: launch shapes, the packed layout, and each kernel's one parameter.
 * Every pointer here is a device address. The structs that lie in an image hold no pointers; see table_offset. */
#pragma once

#include "kernels/batch.h"

#define WARP_LANES 32

/* A tensor-core instruction takes this many rows of its A operand, by as many values of K. */
#define FRAGMENT 16

/* Weights are packed in square tiles; pack.h draws the layouts. */
#define PACK_TILE 64
#define PACK_ROW_BYTES 128 /* of 16-bit values */
#define PACK_TILE_BYTES(bits) (PACK_TILE * PACK_TILE * (bits) / 8)
#define PACK_PLANE_BYTES PACK_TILE_BYTES(1)
#define PACK_GATE_RUN 8 /* gate and up rows alternate in runs of this many */

/* The most that a tile's scales and zeros can take: an F32 and a byte for every row of every fragment. */
#define PACK_MAX_SCALE_BYTES (PACK_TILE / FRAGMENT * PACK_TILE * 5)

/* A rounded input has a scale for each run of 2 to the power of this many values. */
#define INPUT_SPAN_SHIFT 7

/* Rows in scratch memory are padded with zeros to whole spans. */
#define ROW_PITCH_UNIT (1 << INPUT_SPAN_SHIFT)

/* A block of prepare or finish covers part of one row, and each thread 16 bytes of 16-bit values. */
#define ROW_THREADS 128
#define ROW_THREAD_COLUMNS 8
#define ROW_BLOCK_COLUMNS (ROW_THREADS * ROW_THREAD_COLUMNS)

#define ROUTE_THREADS 256
#define ROUTE_WARPS (ROUTE_THREADS / WARP_LANES)
#define GEMM_THREADS 128
#define SHRINK_THREADS 256
#define HEALTH_CHUNK_ROWS 32

#define ROW_SHARED_BYTES (sizeof(float) * ROW_THREADS / WARP_LANES)
#define HEALTH_SHARED_BYTES (sizeof(float[4]) * HEALTH_CHUNK_ROWS)
#define SHRINK_SHARED_BYTES (sizeof(float[FRAGMENT][FRAGMENT]) * SHRINK_THREADS / WARP_LANES)
#define TOP_K_SHARED_BYTES(experts, n_groups) (((experts) + (n_groups)) * sizeof(uint32_t)) /* for each warp */

/* A block of the router takes so many rows by so many columns of the logits. In moe_route it is as small as the
 * instruction, so that many multiprocessors fetch the weights. moe_router's loads a third as much a logit. */
#define ROUTE_TILE_ROWS 16
#define ROUTE_TILE_COLUMNS 8
#define ROUTER_TILE_ROWS 32
#define ROUTER_TILE_COLUMNS 32

/* X(..., tokens, weight rows, warps along the weight rows, pipeline stages). Each pipeline fits the 99 KiB that sm_89
 * and sm_120 give a block, and leaves room for two blocks on an SM of sm_90. Quantized weights need a second set of
 * sums, which leaves no registers for 128 tokens; and their warps never share rows, so a weight is decoded once. */
#define FLOAT_TILES(X, ...)                                                                                            \
	X(__VA_ARGS__, 16, 64, 4, 8)                                                                                   \
	X(__VA_ARGS__, 32, 128, 4, 4) X(__VA_ARGS__, 64, 128, 2, 4) X(__VA_ARGS__, 128, 128, 2, 3)
#define QUANTIZED_TILES(X, ...) X(__VA_ARGS__, 16, 64, 4, 8) X(__VA_ARGS__, 32, 128, 4, 5) X(__VA_ARGS__, 64, 128, 4, 4)

/* What a packed tile holds. */
enum layout {
	LAYOUT_BF16,
	LAYOUT_F16,
	LAYOUT_E4M3,
	LAYOUT_FP8, /* the same tiles, of a matrix whose input is E4M3 too and whose scales span at least 128 */
	LAYOUT_UINT8,
	LAYOUT_UINT4,
	LAYOUT_E2M1,
	LAYOUT_GGUF, /* any struct gguf_format */
	LAYOUT_COUNT,
};

/* The tiles of LAYOUT_GGUF vary in size, and this is the room that a pipeline stage gives them. */
#define LAYOUT_BITS(layout) ((layout) <= LAYOUT_F16 ? 16 : (layout) == LAYOUT_UINT4 || (layout) == LAYOUT_E2M1 ? 4 : 8)
#define LAYOUT_IS_QUANTIZED(layout) ((layout) > LAYOUT_F16)

/* How a matrix's scales are found and applied. A GEMM has a main loop for each that its layout can have. */
enum scaling {
	SCALING_ANY,  /* Any type and span, and any rounding of the input. This is the slowest. */
	SCALING_LONG, /* Spans are whole tiles. Floats and LAYOUT_FP8 always have this. */

	/* Spans of 32, with an input that is not rounded. */
	SCALING_F16,
	SCALING_BF16,
	SCALING_E8M0,

	/* The scales are folded into the E2M1 codes as they are decoded. */
	SCALING_MXFP4,
	SCALING_NVFP4,
	SCALING_MXFP4_ROUNDED,
	SCALING_NVFP4_ROUNDED,

	/* Each of these also serves the types of GGUF that differ from it only in having no multipliers. */
	SCALING_Q2_K,
	SCALING_Q3_K,
	SCALING_Q4_K,
	SCALING_Q5_0,
	SCALING_Q5_K,
	SCALING_Q6_K,
	SCALING_IQ4_XS,
	SCALING_COUNT,
};

/* X(name, layout, and a tile's numbers) */
#define EACH_LAYOUT(X, FLOATS, CODES, GGUF)                                                                            \
	FLOATS(X, bf16, LAYOUT_BF16)                                                                                   \
	FLOATS(X, f16, LAYOUT_F16)                                                                                     \
	CODES(X, e4m3, LAYOUT_E4M3)                                                                                    \
	CODES(X, uint8, LAYOUT_UINT8)                                                                                  \
	CODES(X, uint4, LAYOUT_UINT4)                                                                                  \
	CODES(X, e2m1, LAYOUT_E2M1)                                                                                    \
	GGUF(X, gguf, LAYOUT_GGUF)
#define GEMM_KERNELS(X) EACH_LAYOUT(X, FLOAT_TILES, QUANTIZED_TILES, QUANTIZED_TILES)

/* A pipeline stage of the GEMM holds some tiles along K: weights, tokens, and the scales of both. */
#define GEMM_STAGE_BYTES(layout, tokens, rows, k_tiles)                                                                \
	((k_tiles) * ((tokens)*PACK_ROW_BYTES + (rows) / PACK_TILE * PACK_TILE_BYTES(LAYOUT_BITS(layout))) +           \
	 LAYOUT_IS_QUANTIZED(layout) *                                                                                 \
		 ((k_tiles) * (rows) / PACK_TILE * PACK_MAX_SCALE_BYTES + ((tokens)*4 + 127) / 128 * 128))

/* Of a token's results in shared memory. Four spare words spread a fragment's stores over all 32 banks. */
#define RESULT_PITCH_OF(rows) ((rows) + 4)

/* For sm_90a: X(..., tokens, consumer warpgroups), each of which takes 64 weight rows. At one token, narrow tiles and
 * several blocks on a multiprocessor reach all of them. A second set of sums leaves no registers for 192 tokens, and
 * the third that offsets need leaves none for 128. */
#define HOPPER_GGUF_TILES(X, ...) X(__VA_ARGS__, 16, 1) X(__VA_ARGS__, 32, 2) X(__VA_ARGS__, 64, 2)
#define HOPPER_QUANTIZED_TILES(X, ...) HOPPER_GGUF_TILES(X, __VA_ARGS__) X(__VA_ARGS__, 128, 2)
#define HOPPER_FLOAT_TILES(X, ...) HOPPER_QUANTIZED_TILES(X, __VA_ARGS__) X(__VA_ARGS__, 192, 2)
#define HOPPER_KERNELS(X)                                                                                              \
	EACH_LAYOUT(X, HOPPER_FLOAT_TILES, HOPPER_QUANTIZED_TILES, HOPPER_GGUF_TILES)                                  \
	HOPPER_QUANTIZED_TILES(X, fp8, LAYOUT_FP8)

#define HOPPER_THREADS(consumers) (((consumers) + 1) * GEMM_THREADS)
#define HOPPER_PIECE_TOKENS(tokens) ((tokens) < 32 ? (tokens) : 32)
#define HOPPER_RESULT_BYTES(tokens) (sizeof(float) * HOPPER_PIECE_TOKENS(tokens) * RESULT_PITCH_OF(PACK_TILE))
#define HOPPER_BARRIER_BYTES 16 /* for each stage */

/* So many share a multiprocessor. With three, the 360 tiles of gpt-oss's first GEMM at one token all run at once. */
#define HOPPER_BLOCKS(layout, consumers) ((consumers) > 1 ? 1 : LAYOUT_BITS(layout) == 4 ? 3 : 2)

/* A stage has so many tiles along K. A line of FP8 tokens spans two. Other codes take two where a stage's barriers and
 * copies would otherwise cost about as many instructions as its decoding. */
#define HOPPER_K_TILES(layout, tokens)                                                                                 \
	((layout) == LAYOUT_FP8 || (layout) == LAYOUT_E2M1 || (LAYOUT_IS_QUANTIZED(layout) && (tokens) <= 32) ? 2 : 1)
#define HOPPER_FP8_STAGE_BYTES(tokens, rows) (((tokens) + (rows)) * (PACK_ROW_BYTES + 4))

/* The swizzle repeats every 1024 bytes, and works on addresses. */
#define HOPPER_STAGE_BYTES(layout, tokens, consumers)                                                                  \
	((((layout) == LAYOUT_FP8                                                                                      \
		   ? HOPPER_FP8_STAGE_BYTES(tokens, (consumers)*PACK_TILE)                                             \
		   : GEMM_STAGE_BYTES(layout, tokens, (consumers)*PACK_TILE, HOPPER_K_TILES(layout, tokens))) +        \
	  1023) /                                                                                                      \
	 1024 * 1024)

/* A block passes its tickets round in a ring of so many entries, each with two barriers. */
#define HOPPER_TICKETS 2
#define HOPPER_TICKET_BYTES (HOPPER_BARRIER_BYTES + 8)

/* ---- Weights ---- */

/* An array's distance in bytes from the start of the table whose entry names it, or 0 if there is no such array. */
typedef uint64_t table_offset;

/* How a quantized matrix's scales are stored. A span is the run of K that one of them covers. */
struct scale_format {
	uint8_t type; /* an enum scale_type */
	uint8_t size; /* of one scale and any offset, in bytes */
	uint8_t span_shift;
	bool has_zeros;
};

/* An E2M1 code that is moved into the bits of a BF16 is too small by 2 to the power of this. */
#define E2M1_DEFICIT 126

/* A folded scale is a byte: the exponent of a BF16 factor, and for NVFP4 three bits of its fraction too. */
#define FOLDED_SCALE_SHIFT(type) ((type) == SCALE_E8M0 ? 7 : 4)

/* Two words hold a lane's eight pairs of E2M1 codes for two steps. Pair i is one of them, or these bits of the first
 * with the rest of the second, rotated right by E2M1_ROTATION(i) and masked; see pack.h. */
#define E2M1_MASK 0x81c081c0U
#define E2M1_SPARE_BITS 0x60306030U
#define E2M1_ROTATION(i) (0xe8c62a40U >> 4 * (i)&0xf) /* An array would be indexed in local memory. */
#define E2M1_PAIRS_IN_WORD 3

/* What varies within LAYOUT_GGUF. Its scales and offsets are F16. */
struct gguf_format {
	uint16_t tile_bytes;
	uint8_t high_bits; /* A code has so many above its low four. */
	uint8_t zero;
	uint8_t group; /* This is 16 or 32 columns. */
	uint8_t terms; /* This is 1, or 2 if the groups have offsets. */
	bool has_multipliers;
	bool non_linear; /* The coding is NL4. */
};

/* One expert's packed matrix. */
struct __attribute__((aligned(16))) device_matrix {
	table_offset tiles;   /* [row_tiles][k_tiles] */
	table_offset scales;  /* [row_tiles][spans] records; this and what follows are for quantized layouts */
	float outer_scale[2]; /* of the even and the odd runs of rows */
	struct scale_format format;
	enum layout layout;
	struct gguf_format gguf;
	enum scaling scaling;
	uint16_t factor_base; /* The bits of a folded scale's factor are this plus the shifted scale. */
	bool uniform;	      /* Spans are 128 or more, and in each record every pair of scales equals the first. */
};

/* What a matrix does to its input; see struct quantization. */
struct device_transform {
	table_offset scale; /* This has a float for each column. */
	table_offset
		columns; /* This has a uint32_t for each input, which says where it goes: the inverse of input_order. */
	struct rounding rounding;
	bool fp8; /* the matrix has LAYOUT_FP8 */
};

/* The matrices that an adapter can update. Each gate and its up differ in parity, which gives them separate room. */
enum target {
	TARGET_GATE,
	TARGET_UP,
	TARGET_DOWN,
	TARGET_SHARED_GATE,
	TARGET_SHARED_UP,
	TARGET_SHARED_DOWN,
	TARGET_COUNT,
};

/* A and B are in the compute type, and padded with zeros. */
struct __attribute__((aligned(16))) device_update {
	table_offset a;	     /* [experts][rank][k_tiles * PACK_TILE] */
	table_offset b;	     /* [experts][rows, in whole tiles][rank] */
	table_offset factor; /* [experts] floats */
	uint32_t rank;	     /* a multiple of FRAGMENT, or 0 */
};

struct device_adapter {
	struct device_update updates[TARGET_COUNT];
};

/* ---- Batches ---- */

/* Rows in scratch memory, in one precision or both. */
struct row_buffer {
	float *exact;	  /* or NULL */
	uint16_t *narrow; /* in the compute type, or NULL */
	uint32_t cols, pitch;
};

/* A batch's rows are its segments' rows, end to end, and so are its slots and its chunks of health. */
struct device_segment {
	struct view x, y, ids, weights;
	struct view token_ids;
	struct view logits;		      /* the router's, in scratch memory, or the caller's */
	const struct device_adapter *adapter; /* of every row, or NULL; see prepare_step.row_adapters */
	uint32_t first_row, first_slot, first_chunk;
	uint32_t rows, top_k;
	bool routes, runs_experts, is_whole; /* These are from op_table. */
	bool want_logits;
};

/* A slot has this in place of the id of an identity expert. */
#define SLOT_IDENTITY (-2)

/* One choice of an expert by a row. */
struct __attribute__((aligned(16))) slot {
	int32_t expert; /* one with weights; else SLOT_IDENTITY, or EXPERT_NONE if the slot adds nothing */
	uint32_t row;
	uint32_t place; /* among its expert's slots; after the sort, among all slots */
	float weight;
};

/* Consecutive places that belong to one expert. */
struct __attribute__((aligned(16))) token_tile {
	uint32_t expert;
	uint32_t first;
	uint32_t count; /* 0 in a tile that this batch does not need */
	bool is_only;	/* The expert has no other, so its weights are read once. */
};

/* The places that a projection serves. */
struct token_list {
	const struct token_tile *tiles; /* NULL: dense_rows places, all of expert 0 */
	const uint32_t *rows;		/* [places]; NULL where each is the row of its own number */
	uint32_t n_tiles, tile_tokens, dense_rows;
};

/* How far the fused kernel has got. The sort sets it up. */
struct tile_queue {
	struct queue_head {
		uint32_t tiles;	  /* the token tiles that this batch needs */
		uint32_t tickets; /* taken so far */
	} * head;
	uint32_t *finished; /* for each token tile, how many parts of the second GEMM's input are complete */
	uint32_t *arrivals; /* [tiles][spans]: how many consumers have stored their part; see struct output_rounding */
	uint32_t spans;
};

struct token_input {
	const uint16_t *values;
	const float *scales; /* pitch >> INPUT_SPAN_SHIFT for each row of values, or NULL; floats ignore them */
	uint32_t pitch;
	bool by_row; /* otherwise by place */
};

/* The adapters' part in a projection. */
struct token_updates {
	const struct device_adapter *const *adapters; /* [rows]; NULL if none of them updates this projection */
	uint16_t *shrunk;			      /* A x: [places][2][ADAPTER_MAX_RANK], in the compute type */
	enum target target;			      /* of the first part */
};

/* So many segments fit in a kernel's parameter, of which there may be 4 KiB. */
#define PARAMETER_SEGMENTS 8

/* A kernel that reads the segments declares its parameter __grid_constant__, or each thread would copy all of it. */
struct device_batch {
	const struct device_segment *uploaded; /* all segments, or NULL if they are in `segments` */
	struct slot *slots;
	uint32_t *counts;  /* [experts] slots per expert; a batch finds them zero, and leaves them so */
	int32_t *used_ids; /* [slots], in host memory */
	uint32_t n_segments;
	uint32_t experts, identity_experts; /* as in struct layer_sizes */
	struct device_segment segments[PARAMETER_SEGMENTS];
};

/* ---- Parameters ---- */

struct prepare_step {
	struct row_buffer x;
	struct row_buffer expert_x; /* for the rows of OP_EXPERTS */
	uint32_t rows, blocks_per_row;
	enum dtype compute;
	const struct device_adapter **row_adapters; /* [rows], to be filled from the segments; or NULL */
};

/* to = norm * v / sqrt(mean(v^2) + epsilon), where v = from * sigmoid(gate). A block takes one row. */
struct normalize_params {
	const float *from; /* with the pitch of `to`, which it may be */
	struct row_buffer to;
	const float *norm;
	const float *gates; /* [rows][gate_pitch], or NULL */
	uint32_t gate_pitch;
	float epsilon;
	enum dtype compute;
};

/* Makes each place its own input. A block takes one slot. */
struct transform_params {
	const struct slot *slots;		   /* NULL: one for each row, all of expert 0 */
	const struct device_transform *transforms; /* [experts], or NULL */
	struct row_buffer from;
	uint16_t *values; /* these two as in struct token_input */
	float *scales;
	uint32_t pitch;
	bool by_row;   /* of `from` */
	bool weighted; /* by the slot's weight */
	bool as_codes; /* for LAYOUT_FP8: the first half of a row holds E4M3, in the order that pack.h gives */
	enum dtype compute;
};

struct router_step {
	struct view x;	    /* in scratch memory; moe_route reads the segments instead */
	bool x_is_narrow;   /* Every row is BF16, is aligned to 16 bytes, and has a multiple of that. */
	struct view weight; /* [columns] rows of BF16 or F32, padded with zeros to the pitch */
	const float *bias;  /* [columns] */
	float *logits;	    /* [rows][logit_pitch] */
	uint32_t rows, columns, hidden, logit_pitch;
};

/* What follows the logits in struct router. */
struct routing_rule {
	const float *select_bias, *expert_scale;
	const int32_t *token_experts;
	enum router_score score;
	uint32_t top_k, vocabulary;
	uint32_t n_groups, top_groups, group_leaders;
	bool renormalize;
	float renormalize_epsilon, scale, jitter;
};

struct top_k_step {
	struct routing_rule rule;
	const float *logits; /* [rows][logit_pitch] */
	float *host_logits;  /* [rows][experts] */
	uint32_t rows, logit_pitch;
};

struct sort_step {
	uint32_t *rows; /* these two as in struct token_list */
	struct token_tile *tiles;
	struct tile_queue queue;
	uint32_t n_slots, n_tiles, tile_tokens; /* All are 0 if there is nothing to sort. */
};

/* moe_route takes all four steps. Each also has a kernel of its own, which reads just that step. */
struct route_params {
	struct device_batch batch;
	struct prepare_step prepare;
	struct router_step router;
	struct top_k_step top_k;
	struct sort_step sort;
	uint32_t *arrivals; /* counts moe_route's blocks; it finds this zero, and leaves it so */
};

/* updates.shrunk[place] = A[expert] * input[place] */
struct shrink_params {
	struct token_list tokens;
	struct token_input input;
	struct token_updates updates;
	uint32_t parts, rank; /* the batch's largest */
	uint32_t k_tiles;
	enum dtype compute;
};

enum gate_source {
	GATE_NONE,
	GATE_INTERLEAVED, /* the matrix has two parts, and the output is half as wide */
	GATE_IN_OUTPUT,	  /* an earlier GEMM left it in output.exact */
};

/* The first GEMM of LAYOUT_FP8 can round its output for the second, a span at a time, as moe_transform would. */
struct output_rounding {
	const struct device_transform *transforms; /* [experts] of the second GEMM; NULL to round nothing */
	uint16_t *values;			   /* these two as in struct token_input, with the output's pitch */
	float *scales;
};

/* output[place] = activation(matrices[expert] * input[place] + update + bias[expert]) */
struct gemm_params {
	struct token_list tokens;
	struct token_input input;
	struct token_updates updates;
	const struct device_matrix *matrices; /* [experts] */
	const float *bias;		      /* [experts][row_tiles * PACK_TILE] in packed order, or NULL */
	struct row_buffer output;	      /* is written in whole tiles */
	uint32_t row_tiles, k_tiles;
	struct activation activation;
	enum gate_source gate;
	enum layout layout; /* experts of any other are left to other launches */

	/* So many blocks fetch weights under the kernel before this one, which must not be the one that made the tiles.
	 */
	uint32_t early_blocks;
};

/* Without the queue's head, the first GEMM alone. With it, both: the second reads what the first writes, for the same
 * tokens. */
struct hopper_params {
	struct gemm_params gemms[2];
	struct tile_queue queue;
	struct output_rounding rounding; /* of the first */
	uint32_t wave_tiles;		 /* the token tiles that go through both before the next ones start */
	uint32_t stages;
};

/* The routed experts' results, by place: F32, or else BF16. */
struct slot_results {
	struct row_buffer rows;
	const float *inputs; /* by row, with the pitch of `rows`; NULL unless the layer has identity experts */
	bool weighted;	     /* already, at their input */
	bool summed;	     /* already, by the caller who ran them; then they are by row */
};

struct combine_params {
	struct device_batch batch;
	struct slot_results results;
	struct row_buffer sums;
	uint32_t blocks_per_row;
	enum dtype compute;
};

struct health_step {
	uint32_t chunks; /* Each has up to HEALTH_CHUNK_ROWS rows of one segment. */
	enum router_score score;

	/* In host memory, for each chunk. */
	uint32_t *scored; /* a bit for each row */
	double *squared_logsumexp;
	float *probability; /* [chunks][experts] */
};

/* The first blocks take a chunk of health each, and any others the rows. */
struct finish_params {
	struct device_batch batch;
	struct health_step health;
	struct slot_results results;
	const float *routed;	    /* [rows][pitch]; or NULL if OP_LAYER, like OP_EXPERTS, just sums its slots */
	const float *shared;	    /* [rows][pitch], or NULL */
	const float *shared_logits; /* the shared gate's column of the logits, or NULL */
	uint32_t hidden, pitch, logit_pitch;
	uint32_t blocks_per_row;
};

struct move_params {
	struct row_move move;
	uint32_t blocks_per_row;
};
