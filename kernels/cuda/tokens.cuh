/* A projection's tokens, and the adapters that they carry. */
#pragma once

#include "kernels/cuda/device.cuh"

/* In a fragment, four neighbouring lanes share a row of A or a column of B. */
DEVICE uint32_t quad_id()
{
	return lane_id() / 4;
}

DEVICE uint32_t lane_in_quad()
{
	return lane_id() % 4;
}

DEVICE void mma(enum dtype dtype, float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
	if (dtype == DTYPE_BF16)
		mma_bf16(d, a, b0, b1);
	else
		mma_f16(d, a, b0, b1);
}

DEVICE token_tile tile_at(const token_list &tokens, uint32_t index)
{
	if (tokens.tiles)
		return tokens.tiles[index];

	const uint32_t first = index * tokens.tile_tokens;

	return { 0, first, smaller(tokens.tile_tokens, tokens.dense_rows - first), tokens.n_tiles == 1 };
}

/* The tokens that one fragment holds, from number `first` of a tile on. */
DEVICE token_tile fragment_of(const token_tile &tile, uint32_t first)
{
	return { tile.expert, tile.first + first, smaller(tile.count - first, FRAGMENT), false };
}

/* What overhangs a tile stands for its last token, and its results are dropped. */
DEVICE uint32_t place_of(const token_tile &tile, uint32_t token)
{
	return tile.first + smaller(token, tile.count - 1);
}

DEVICE uint32_t row_of(const token_list &tokens, uint32_t place)
{
	return tokens.rows ? tokens.rows[place] : place;
}

DEVICE uint32_t input_row(const token_list &tokens, const token_input &input, uint32_t place)
{
	return input.by_row ? row_of(tokens, place) : place;
}

DEVICE uint16_t *shrunk_input(const token_updates &updates, uint32_t place, uint32_t target)
{
	return updates.shrunk + ((uint64_t)place * 2 + target % 2) * ADAPTER_MAX_RANK;
}

/* A struct device_update with its matrices found. */
struct Update {
	const uint16_t *a, *b;
	uint32_t rank;
};

/* For a whole warp: calls visit(update, factor, members) for each adapter that changes the target matrix of a
 * fragment's expert. `members` has a bit for each token that uses it. So adapters need no sort of their own: a
 * request's rows lie together, and where they mix the tensor cores are idle anyway. */
template <typename Visit>
DEVICE void for_each_update(const token_list &tokens, const token_updates &updates, const token_tile &fragment,
			    uint32_t target, Visit visit)
{
	const uint64_t own =
		lane_id() < fragment.count ? (uint64_t)updates.adapters[row_of(tokens, fragment.first + lane_id())] : 0;

	for (uint32_t pending = __ballot_sync(ALL_LANES, own != 0); pending;) {
		const auto *adapter = (const device_adapter *)__shfl_sync(ALL_LANES, own, __ffs((int)pending) - 1);
		const uint32_t members = __ballot_sync(ALL_LANES, own == (uint64_t)adapter);
		const device_update update = adapter->updates[target];
		const float factor = update.rank ? table_array<float>(adapter, update.factor)[fragment.expert] : 0.0F;

		if (factor != 0.0F)
			visit(Update{ table_array<uint16_t>(adapter, update.a),
				      table_array<uint16_t>(adapter, update.b), update.rank },
			      factor, members);
		pending &= ~members;
	}
}
