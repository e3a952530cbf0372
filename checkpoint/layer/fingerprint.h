/* Tells one layer's weights from another's after reading at most 4 KiB of them. Clients compute it too, so it is part
 * of the protocol: docs/internals/protocol.md has the definition. */
#pragma once

#include "checkpoint/container/shards.h"

/* `tensors` is everything under a block, and `prefix_length` what to drop from their names. */
int fingerprint(struct tensor_list tensors, size_t prefix_length, uint64_t *ret, struct error *err);
