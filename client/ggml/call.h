/* Turns a block into one call of libmoe. */
#pragma once

#include "client/ggml/session.h"

/* The session must be attached. A call that fails changes none of the block's tensors, so it can be made again. */
int call_experts(struct session *session, const struct block *block, struct error *err);
