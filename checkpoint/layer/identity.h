/* Two hashes tell one set of weights from another, without reading it whole: the fingerprint and the identity.
 *
 * An identity is a 64-bit hash of samples of every tensor of every expert, and of the rules that turn those tensors
 * into outputs. It is never 0. docs/models.md says what it covers.
 *
 * A client compares its own result with that of a daemon of another release, so the identity of a checkpoint that is
 * served today must never change. A new rule may therefore be hashed only where it differs from what holds today. */
#pragma once

#include "checkpoint/layer/block.h"

/* Reads at most 4 KiB. Clients compute it too, so it is part of the protocol: docs/internals/protocol.md has the
 * definition. `tensors` is everything under a block, and `prefix_length` what to drop from their names. */
int fingerprint(struct tensor_list tensors, size_t prefix_length, uint64_t *ret, struct error *err);

/* `desc` is what describe_layer() made of the block, in any mode. */
int layer_identity(const struct layer_block *block, const struct layer_desc *desc, uint64_t *ret, struct error *err);

int layer_experts_digest(const struct layer_block *block, uint64_t *ret, struct error *err);

/* Adds layer `number` to an adapter's identity, which starts at 0. `desc` is what describe_updates() made of the block.
 */
int adapter_identity_add(uint64_t *identity, const struct layer_block *block, const struct adapter_desc *desc,
			 uint32_t number, struct error *err);
