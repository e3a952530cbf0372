/* One rank's share of the routed experts, in a local back end. Rank 0 has one like any other. */
#pragma once

#include "daemon/ranks/messages.h"
#include "daemon/ranks/sharded.h"
#include "kernels/scratch.h"

struct share_layer {
	struct backend_layer *weights;
	struct cut cut;
	void *notes; /* Copy of the notes that the finder gave with the layer, or NULL. */
};

struct rank_share {
	struct backend *backend;
	struct context *context;
	uint32_t rank;
	struct scratch rows; /* Memory for the inputs and the sums of two waves; see struct wave_layout. */
};

/* Opens the rank's local back end, and fills in its greeting. A failure is described in the greeting too. */
int share_open(struct rank_share *share, const struct rank_setup *setup, struct rank_greeting *greeting);
void share_close(struct rank_share *share);

/* The weights that a command refers to. All fields are zero for a command that needs none. */
struct command_weights {
	const struct layer_desc *layer;
	struct blob notes;
	const struct adapter_desc *adapter;
};

void share_execute(struct rank_share *share, const struct rank_command *command, const struct command_weights *weights,
		   struct rank_answer *answer);

/* Runs one wave. The three addresses are the device's, and the first is that of the wave itself. */
void share_run(struct rank_share *share, const struct wave *wave, uint64_t wave_address, uint64_t inputs, uint64_t sums,
	       struct wave_result *outcome);

/* The offsets of the inputs and the sums of the two waves that may be under way. */
struct wave_layout {
	uint64_t inputs[2], sums[2];
	uint64_t room; /* Bytes in each of those four arrays. */
	uint64_t size;
};

struct wave_layout wave_layout(uint64_t rows, uint32_t columns);

/* Gives the pointer that MPI takes for a place in the waves' memory, which may be on a GPU. */
static inline void *wave_pointer(const struct memory *memory, uint64_t offset)
{
	return memory->host ? (char *)memory->host + offset : (void *)(uintptr_t)(memory->address + offset);
}
