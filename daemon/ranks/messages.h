/* What ranks tell each other. All run one build and trust each other, so structs go as they are, and a handle is an
 * address in the rank that gave it out. */
#pragma once

#include <limits.h>

#include "common/util.h"
#include "kernels/backend.h"
#include "kernels/cut.h"

/* A longer batch goes in waves, so that one travels while another is computed. */
#define WAVE_ROWS 512

#define MAX_ORIGIN_SIZE (PATH_MAX + 64)

/* Each rank sends this to rank 0 at the start. It must keep its size and its first field, since it is how other builds
 * are found out. */
struct rank_greeting {
	uint64_t build;
	struct error failure; /* its code is 0 if the rank has its device */
	char host[64], device[16];
};

/* Rank 0 sends these to every rank, one at a time. */
struct rank_command {
	enum rank_command_kind {
		RANK_FREE_MEMORY,
		RANK_MEASURE,
		RANK_LOAD,
		RANK_UNLOAD,
		RANK_LOAD_ADAPTER,
		RANK_UNLOAD_ADAPTER,
	} kind;
	struct rank_grid grid;
	void *handle; /* of the layer, or of the adapter to unload; NULL in a rank that has no part in it */
	_Alignas(max_align_t) char origin[MAX_ORIGIN_SIZE];
	uint16_t owners[LAYER_MAX_EXPERTS]; /* only the layer's are sent */
};

struct rank_answer {
	struct error failure;
	void *handle;
	uint64_t bytes; /* free, needed or loaded */
	uint64_t scratch_bytes;
	uint8_t uuid[DEVICE_UUID_SIZE]; /* With the free bytes, this names the GPU that has them. It is zero for a CPU.
					 */
	bool integer_inputs;
};

/* One rank's rows of a wave. Their inputs follow in a message of their own, and an outcome and their sums come back. */
struct wave {
	void *layer;
	uint32_t rows, top_k; /* spare slots hold EXPERT_NONE */
	enum dtype dtype;     /* of the inputs; the sums are F32 */
	bool adapted;
	bool more;				  /* of this batch */
	const struct backend_adapter *adapters[]; /* [rows] if adapted; then the ids, and then the weights */
};

#define MAX_WAVE_SIZE                                                                                                  \
	(sizeof(struct wave) + WAVE_ROWS * (sizeof(void *) + LAYER_MAX_TOP_K * (sizeof(int32_t) + sizeof(float))))

static inline size_t wave_ids_at(const struct wave *wave)
{
	return sizeof *wave + (wave->adapted ? wave->rows * sizeof(void *) : 0);
}

static inline size_t wave_weights_at(const struct wave *wave)
{
	return wave_ids_at(wave) + sizeof(int32_t) * wave->rows * wave->top_k;
}

static inline size_t wave_size(const struct wave *wave)
{
	return wave_weights_at(wave) + sizeof(float) * wave->rows * wave->top_k;
}

struct wave_result {
	uint64_t busy_ns;
	struct error failure;
};
