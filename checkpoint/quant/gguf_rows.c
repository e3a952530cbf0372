#include "checkpoint/quant/gguf_rows.h"

#include "common/util.h"

/* A piece stays in the cache between being read and being unpacked. */
#define PIECE_BYTES (64 << 10)

int gguf_read_weights(const struct tensor *tensor, enum gguf_view view, uint64_t first, uint64_t count, void *out,
		      struct error *err)
{
	const struct gguf_type *type = tensor->gguf_type;
	const uint64_t start = tensor->offset + first / type->block_weights * type->block_bytes;
	const uint64_t blocks = count / type->block_weights;
	uint8_t piece[PIECE_BYTES];

	for (uint64_t done = 0, n; done < blocks; done += n) {
		const uint64_t weights = done * type->block_weights;

		n = MIN(blocks - done, sizeof piece / type->block_bytes);
		int r = file_read(tensor->file, start + done * type->block_bytes, n * type->block_bytes, piece, err);
		if (r < 0)
			return r;
		if (view == GGUF_CODES)
			gguf_unpack_codes(type, (uint8_t *)out + weights, piece, n);
		else if (view == GGUF_GROUPS)
			gguf_unpack_groups(type, (struct weight_group *)out + weights / type->quantization.group, piece,
					   n);
		else
			gguf_dequantize(type, (float *)out + weights, piece, n);
	}
	return 0;
}
