/* What the back-end tests share: the back end under test, requests in guarded memory, and comparison with the
 * reference. Every function fails the running test rather than return an error. */
#pragma once

#include <check.h>

#include "kernels/backend.h"
#include "tests/kernels/random_layer.h"

/* Check writes to a file for each assertion that passes, which is too slow for one per value. */
#define expect(condition, ...)                                                                                         \
	do {                                                                                                           \
		if (!(condition))                                                                                      \
			ck_abort_msg(__VA_ARGS__);                                                                     \
	} while (0)

#define CPU_TOLERANCE 1e-4
#define CUDA_TOLERANCE 1.5e-2

/* Several times the usual error of a sum of products: of F32 values, and of BF16 values. */
#define CPU_DOUBT 2e-6
#define CUDA_DOUBT 0x1p-7

struct target {
	int (*open)(const struct backend_options *options, struct backend **ret, struct error *err);
	const char *isa;  /* on a GPU, the tactic */
	double tolerance; /* relative L2 error, before y is rounded to its dtype */
	double doubt;	  /* the most by which one intermediate value may be off, as reference_multiply()'s lean */
	uint32_t nodes;	  /* as in struct backend_options */
};

/* Set by main(). */
extern struct target target;

/* A back end with one layer loaded. */
struct fixture {
	struct backend *backend;
	struct context *context;
	struct layer_desc *desc;
	struct backend_layer *layer;
	uint64_t random;
};

/* Takes over `desc`, a random layer. */
struct fixture fixture_open(struct layer_desc *desc, uint32_t max_rows, uint32_t threads);
void fixture_close(struct fixture *fixture);

/* A random adapter, loaded into a fixture's layer. A zeroed one stands for none. */
struct adapter {
	struct adapter_desc *desc;
	struct backend_adapter *loaded;
};

struct adapter adapter_open(struct fixture *fixture, struct random_adapter_options options);
void adapter_close(struct fixture *fixture, struct adapter *adapter);

/* Ends exactly at an unmapped page, so it is aligned no better than its size. The gaps between rows hold a pattern. */
struct tensor {
	struct view view;
	uint32_t rows, cols;
	char *data;
	char *mapping;
	struct memory memory;
};

/* `padding` is the gap between rows, in elements. DTYPE_NONE gives an absent tensor. */
struct tensor tensor_create(struct fixture *fixture, enum dtype dtype, uint32_t rows, uint32_t cols, uint64_t padding);
void tensor_free(struct fixture *fixture, struct tensor *tensor);
void *tensor_row(const struct tensor *tensor, uint32_t row);
void tensor_set_id(const struct tensor *tensor, uint32_t row, uint32_t col, int64_t id);
int64_t tensor_id(const struct tensor *tensor, uint32_t row, uint32_t col);

/* These set a whole row of a float tensor. */
void tensor_set_row(const struct tensor *tensor, uint32_t row, const float *values);
void tensor_fill_row(const struct tensor *tensor, uint32_t row, float value);

/* Dense floats; release them with free(). */
float *tensor_floats(const struct tensor *tensor);

void tensor_check_gaps(const struct tensor *tensor, const char *name);

struct request_options {
	enum op op;
	uint32_t rows;
	uint32_t top_k;		 /* the router's by default */
	enum dtype x, y;	 /* F32 by default */
	enum dtype ids, weights; /* I32 and F32 by default */
	bool no_ids, no_weights;
	bool in_place; /* y is x */
	bool want_logits;
	uint64_t padding;
	float x_scale, y_scale;	 /* for FP8 */
	enum dtype token_ids;	 /* I32 by default, where they are needed */
	enum dtype given_logits; /* absent by default */

	/* Rows take them in turn. */
	const struct adapter *adapters;
	size_t n_adapters;
};

/* Inputs start out random, and may be changed before it runs. */
struct request {
	struct request_options options;
	struct tensor x, y, ids, weights, token_ids, given_logits;
	const struct backend_adapter **adapters; /* [rows], or NULL */

	/* Copies from the latest run. */
	float *input;
	int32_t *used_ids;
	float *logits;
	struct router_health health;
};

struct request request_create(struct fixture *fixture, struct request_options options);
void request_free(struct fixture *fixture, struct request *request);
struct segment request_segment(const struct request *request, uint32_t first_row, uint32_t rows);

/* As one batch. */
void run_segments(struct fixture *fixture, struct segment *segments, size_t n);
void run_requests(struct fixture *fixture, struct request *requests, size_t n);

/* Compares every output of the latest run with the reference, and checks the gaps between rows. */
void request_check(const struct fixture *fixture, const struct request *request);

/* Only the router's health, which is also defined for rows that hold NaN. */
void request_check_health(const struct fixture *fixture, const struct request *request);

/* Only y, but each value by itself: it may be off by the target's tolerance, plus `floor` times its row's largest. */
void request_check_values(const struct fixture *fixture, const struct request *request, double floor);

/* Creates, runs, checks and frees. */
void check_batch(struct fixture *fixture, const struct request_options *options, size_t n);

/* Each of the three operations, in one batch. Takes over `desc`. */
void check_all_operations(struct layer_desc *desc, uint32_t rows);

/* The bytes of a request's outputs, which it then overwrites so that the next run must produce them anew. */
struct outputs {
	char *bytes;
	size_t size;
};

struct outputs request_take_outputs(const struct request *request);
void request_expect_outputs(const struct request *request, struct outputs expected, const char *circumstance);

/* Checks a request against the reference, and then that no row's bits change in smaller batches, in another order or
 * beside NaN, infinity and huge values. It chooses the number of rows; the fixture needs room for INVARIANCE_ROWS. */
#define INVARIANCE_ROWS 80
void check_invariance(struct fixture *fixture, struct request_options options);

/* The same for the layer operation, followed by a check of the experts operation. Takes over `desc`. */
void check_layer_invariance(struct layer_desc *desc);

/* The parts of the suite. */
TCase *accuracy_tests(void);
TCase *invariance_tests(void);
TCase *interface_tests(void);
TCase *feature_tests(void);
TCase *fp8_tests(void);
TCase *gguf_tests(void);
TCase *health_tests(void);
TCase *quantized_tests(void);
TCase *rounding_tests(void);
TCase *adapter_tests(void);
TCase *limit_tests(void);
TCase *full_batch_tests(int usual_seeds);
TCase *large_tests(void);
TCase *cpu_tests(void);
TCase *cpu_tile_tests(void);
