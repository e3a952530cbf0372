#include "checkpoint/layer/fingerprint.h"

#include <stdlib.h>

#include "checkpoint/layer/block.h"
#include "common/hash.h"
#include "common/util.h"

#define SAMPLES 64 /* for each of the two kinds of tensor */
#define SAMPLE_BYTES 32
#define TENSOR_STEP UINT64_C(1000003)		 /* a prime above any count, so no tensor comes up twice in a round */
#define OFFSET_STEP UINT64_C(0x9e3779b97f4a7c15) /* scatters the samples, whatever the period of the layout */

static void mix_text(uint64_t *hash, const char *text)
{
	*hash = hash_add(*hash, text, strlen(text) + 1);
}

static int mix_samples(uint64_t *hash, const struct tensor **tensors, size_t count, struct error *err)
{
	for (uint64_t i = 0; count > 0 && i < SAMPLES; i++) {
		const struct tensor *tensor = tensors[i * TENSOR_STEP % count];
		uint64_t offset = (i + 1) * OFFSET_STEP % MAX(tensor->size, 1);
		size_t size = MIN(tensor->size - offset, SAMPLE_BYTES);
		uint8_t sample[SAMPLE_BYTES];

		int r = file_read(tensor->file, tensor->offset + offset, size, sample, err);
		if (r < 0)
			return r;
		*hash = hash_add(*hash, sample, size);
	}
	return 0;
}

int fingerprint(struct tensor_list tensors, size_t prefix_length, uint64_t *ret, struct error *err)
{
	const struct tensor **kind = calloc(tensors.count + 1, sizeof(struct tensor *));
	int r = 0;

	if (!kind)
		return error_no_memory(err);
	*ret = HASH_START;
	for (size_t i = 0; i < tensors.count; i++) {
		mix_text(ret, tensors.items[i]->name + prefix_length);
		mix_text(ret, tensors.items[i]->type);
		mix_text(ret, shape_show(&tensors.items[i]->shape).text);
	}

	/* Sampled apart, or hundreds of experts would crowd out the router and the shared expert. */
	for (int per_expert = 0; r == 0 && per_expert <= 1; per_expert++) {
		size_t count = 0;

		for (size_t i = 0; i < tensors.count; i++)
			if (belongs_to_one_expert(tensors.items[i]->name + prefix_length) == per_expert)
				kind[count++] = tensors.items[i];
		r = mix_samples(ret, kind, count, err);
	}
	free(kind);
	return r;
}
