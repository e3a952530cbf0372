/* A back end whose routed experts are spread over ranks. Rank 0 keeps the rest of each layer, its dense part, and like
 * every other rank has a local back end for its share. docs/internals/ranks.md describes the whole. */
#pragma once

#include "daemon/ranks/link.h"
#include "kernels/backend.h"

#define SHARD_MAX_RANKS 1024

/* One rank of a sharded back end. Any thread may read the counts. */
struct rank_stats {
	char host[64], device[16];
	_Atomic(uint64_t) weight_bytes, rows, slots, busy_ns, transferred_bytes;
};

/* A finder lets a rank other than 0 read the description of a layer or an adapter, from the origin that rank 0
 * sends. */
struct finder {
	/* Finds a layer. The description and the notes are valid until the next call. The rank keeps a copy of the
	 * notes with the layer, and passes it to with_adapter(). */
	int (*find_layer)(struct finder *finder, const void *origin, const struct layer_desc **ret_desc,
			  struct blob *ret_notes, struct error *err);
	int (*with_adapter)(struct finder *finder, const void *origin, const void *notes, adapter_user *use,
			    void *context, struct error *err);
	/* Closes what the finder has kept open. It is called when no command has come for a while. */
	void (*rest)(struct finder *finder);
};

struct rank_setup {
	struct link *link;
	int (*open)(const struct backend_options *options, struct backend **ret, struct error *err);
	struct backend_options options;
	uint64_t build; /* Hash of the program, which must be the same on all ranks. */
};

/* Opens the back end on rank 0. `slices` is the number of ranks in each group, and must divide the number of ranks. */
int sharded_open(const struct rank_setup *setup, uint32_t slices, struct backend **ret, struct error *err);

/* Serves rank 0's commands and waves on any other rank. Returns when rank 0 has stopped, or a rank is lost. */
int shard_serve(const struct rank_setup *setup, struct finder *finder, struct error *err);
