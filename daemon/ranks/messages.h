/* The messages between ranks. All ranks run one build and trust each other, so structs are sent as raw bytes, and a
 * handle is an address in the rank that gave it out. */
#pragma once

#include <limits.h>

#include "common/util.h"
#include "kernels/backend.h"
#include "kernels/cut.h"

/* A batch with more rows than this is sent in several waves, so that one travels while another is computed. */
#define WAVE_ROWS 512

#define MAX_ORIGIN_SIZE (PATH_MAX + 64)

/* Each rank sends this to rank 0 at the start. It must keep its size and its first field, since rank 0 uses that field
 * to detect a rank of another build. */
struct rank_greeting {
	uint64_t build;
	struct error failure; /* Why the rank could not start; its code is 0 if it did. */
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
	/* The receiving rank's handle of the layer, or of the adapter that is to be unloaded; NULL if the rank holds no
	 * part of it. */
	void *handle;
	_Alignas(max_align_t) char origin[MAX_ORIGIN_SIZE];
	uint16_t owners[LAYER_MAX_EXPERTS]; /* Each expert's group; only the layer's own entries are sent. */
};

struct rank_answer {
	struct error failure;
	void *handle;
	uint64_t bytes; /* Free memory, or the size of the weights that were measured or loaded. */
	uint64_t scratch_bytes;
	/* In an answer to RANK_FREE_MEMORY, the UUID of the rank's GPU; all zero for a CPU. */
	uint8_t uuid[DEVICE_UUID_SIZE];
	bool rounds_inputs;
};

/* One rank's rows of a wave. Their inputs follow in a message of their own, and an outcome and their sums come back. */
struct wave {
	void *layer;
	uint32_t rows, top_k; /* The shape of the ids and weights; unused slots hold EXPERT_NONE. */
	enum dtype dtype;     /* The dtype of the inputs. The sums are always F32. */
	bool adapted;
	bool more; /* Whether another wave of the same batch follows. */
	/* Each row's adapter if `adapted` is set, and otherwise empty. The ids follow this array, and then the
	 * weights. */
	const struct backend_adapter *adapters[];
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
