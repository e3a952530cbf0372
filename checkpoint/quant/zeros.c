#include "checkpoint/quant/zeros.h"

#include "checkpoint/layer/block.h"

/* A zero of 0 is stored as a field of all ones. GPTQModel subtracts from the whole word, so the field above has then
 * lent it 1. Other writers leave that field alone, and AutoGPTQ fills all those above with ones. A word in which no
 * field but the top one is all ones means the same whoever wrote it, and one addition restores it. */
int zeros_restore(const struct matrix *matrix, struct lines words, size_t count, size_t n_words, struct error *err)
{
	const uint32_t bits = coding_bits(matrix->scheme->format->coding);
	const uint32_t ones = UINT32_MAX / ((1U << bits) - 1);
	uint32_t carries = 0, word;

	for (size_t line = 0; line < count; line++) {
		for (uint8_t *at = line_at(words, line); at < line_at(words, line) + n_words * sizeof word;
		     at += sizeof word) {
			memcpy(&word, at, sizeof word);
			carries |= ((word + ones) ^ word ^ ones) & ones;
			word += ones;
			memcpy(at, &word, sizeof word);
		}
	}
	if (carries && !matrix->scheme->zeros_borrow)
		return tensor_refuse(
			matrix->zeros.tensor, -ENOTSUP, err,
			"has a zero point of 0, which GPTQ's writers store in different ways, and " CONFIG_FILE
			" does not say which wrote it; choose a symmetric or gptq_v2 release, or one from GPTQModel");
	return 0;
}
