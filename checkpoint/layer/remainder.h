/* The tensors that a client keeps, which are all but the routed experts'. */
#pragma once

#include "checkpoint/layer/block.h"

/* This is checkpoint_visit_remainder(). */
int remainder_visit(const struct model_config *config, const struct schemes *schemes, const struct shards *shards,
		    remainder_visitor *visit, void *context, struct error *err);
