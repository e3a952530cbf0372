/* An origin is what rank 0 sends to tell the other ranks where to read a layer or an adapter. */
#pragma once

#include <limits.h>

#include "checkpoint/checkpoint.h"
#include "daemon/ranks/sharded.h"

struct origin {
	/* Number that changes each time rank 0 opens the folder, which makes the other ranks open it afresh too. */
	uint64_t serial;
	uint64_t identity;
	uint32_t layer;
	enum layer_mode mode;
	char folder[PATH_MAX];
};

/* Calls shard_serve() with a finder that reads what each struct origin names. */
int origin_serve(const struct rank_setup *setup, struct error *err);
