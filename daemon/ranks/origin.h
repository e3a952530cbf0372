/* How rank 0 tells the others where to read a layer or an adapter, and how they do. */
#pragma once

#include <limits.h>

#include "checkpoint/checkpoint.h"
#include "daemon/ranks/sharded.h"

struct origin {
	uint64_t serial; /* of rank 0's opening of the folder. The others open it as often */
	uint64_t identity;
	uint32_t layer;
	enum layer_mode mode;
	char folder[PATH_MAX];
};

/* Calls shard_serve() with a finder that reads what each struct origin names. */
int origin_serve(const struct rank_setup *setup, struct error *err);
