#include "checkpoint/layer/identity.h"

#include <stdlib.h>

#include "checkpoint/container/gguf_types.h"
#include "common/experts_digest.h"
#include "common/hash.h"
#include "common/util.h"

#define SAMPLE_BYTES 128
#define SCATTER UINT64_C(0x9e3779b97f4a7c15) /* 2^64 over the golden ratio, whose multiples spread evenly */

#define FINGERPRINT_SAMPLES 64 /* for each of the two kinds of tensor */
#define FINGERPRINT_SAMPLE_BYTES 32
#define TENSOR_STEP UINT64_C(1000003) /* a prime above any count, so no tensor comes up twice in a round */

/* ---- Which bytes an identity samples ---- */

/* A visitor gets each sample, with an offset within the tensor. It stops the walk by failing. */
typedef int sample_visitor(void *context, const struct tensor *tensor, uint64_t offset, uint64_t size,
			   struct error *err);

/* Gives a number below `limit`, or 0 if that is 0. */
static uint64_t scatter(uint64_t seed, uint64_t limit)
{
	return limit ? ((seed + 1) * SCATTER >> 32) % limit : 0;
}

/* Counts the rows of all the matrices in a tensor. The bounds are for a dtype that moed does not know, whose shape
 * nothing has checked against its size. */
static uint64_t count_rows(const struct tensor *tensor)
{
	const struct tensor_shape *shape = &tensor->shape;
	uint64_t rows = shape->rank > 2 ? shape->dims[0] * shape->dims[1] : shape->rank == 2 ? shape->dims[0] : 1;

	return MAX(MIN(rows, tensor->size), 1);
}

/* A tensor that stacks the experts is cut into a slice for each, and any other is one slice. A slice gets two samples:
 * one from an even row of its top left quarter, and the mirror image of that, from an odd row of the bottom right.
 *
 *     +---------+---------+      So if a slice holds both gate and up, each gets a sample,
 *     |  ==     |         |      whether they are its upper and lower halves, its left and
 *     +---------+---------+      right halves, or its even and odd rows.
 *     |         |     ==  |
 *     +---------+---------+
 *
 * A tensor that is not one expert's also gives its two middle rows whole. That is all of a vector, and it meets every
 * expert of a fused adapter's B, whose experts take turns along a row. */
static int visit_tensor(const struct tensor *tensor, bool of_one_expert, uint32_t experts, uint64_t seed,
			sample_visitor *visit, void *context, struct error *err)
{
	const struct tensor_shape *shape = &tensor->shape;
	const uint64_t slices = !of_one_expert && shape->rank > 1 && shape->dims[0] % experts == 0 ? experts : 1;
	const uint64_t rows = count_rows(tensor), row_size = tensor->size / rows, slice_size = tensor->size / slices;
	const uint64_t left = row_size / 2, size = MIN(slice_size, SAMPLE_BYTES);
	int r = 0;

	for (uint64_t i = 0; r == 0 && i < slices; i++) {
		uint64_t row = 2 * scatter(seed + i, rows / slices / 4);
		uint64_t start = MIN(row * row_size + scatter(~seed - i, left - MIN(left, size)), slice_size - size);

		r = visit(context, tensor, i * slice_size + start, size, err);
		if (r == 0 && size < slice_size)
			r = visit(context, tensor, (i + 1) * slice_size - start - size, size, err);
	}
	if (r == 0 && !of_one_expert)
		r = visit(context, tensor, (rows - 1) / 2 * row_size, MIN(rows, 2) * row_size, err);
	return r;
}

static int visit_samples(const struct layer_block *block, sample_visitor *visit, void *context, struct error *err)
{
	const uint32_t experts = block->config->layer.routed.count;
	int r = 0;

	for (size_t i = 0; r == 0 && i < block->tensors.count; i++) {
		const struct tensor *tensor = block->tensors.items[i];
		bool of_one_expert = belongs_to_one_expert(tensor->name + strlen(block->prefix.text));

		r = visit_tensor(tensor, of_one_expert, experts, i, visit, context, err);
	}
	return r;
}

/* ---- Tensors ---- */

static int prefetch_sample(void *context, const struct tensor *tensor, uint64_t offset, uint64_t size,
			   struct error *err)
{
	file_will_read(tensor->file, tensor->offset + offset, size);
	return 0;
}

static int hash_sample(void *context, const struct tensor *tensor, uint64_t offset, uint64_t size, struct error *err)
{
	uint64_t *hash = context;
	uint8_t piece[4096];

	for (uint64_t done = 0; done < size; done += sizeof piece) {
		size_t n = MIN(size - done, sizeof piece);

		int r = file_read_unchecked(tensor->file, tensor->offset + offset + done, n, piece, err);
		if (r < 0)
			return r;
		*hash = hash_add(*hash, piece, n);
	}
	return 0;
}

/* Call this after hash_sample(). A file's tensors are mostly neighbours. */
static int check_files(struct tensor_list tensors, struct error *err)
{
	int r = 0;

	for (size_t i = 0; r == 0 && i < tensors.count; i++)
		if (i == 0 || tensors.items[i]->file != tensors.items[i - 1]->file)
			r = file_check_unchanged(tensors.items[i]->file, err);
	return r;
}

/* Tries a byte of the largest tensor, which nothing but a read of the weights has reason to touch. */
static bool seems_cached(struct tensor_list tensors)
{
	const struct tensor *largest = NULL;

	for (size_t i = 0; i < tensors.count; i++)
		if (!largest || tensors.items[i]->size >= largest->size)
			largest = tensors.items[i];
	return largest && file_has_cached(largest->file, largest->offset + largest->size / 3);
}

static uint64_t hash_text(uint64_t hash, const char *text)
{
	return hash_add(hash, text, strlen(text) + 1);
}

static uint64_t hash_headers(uint64_t hash, struct tensor_list tensors, size_t prefix_length)
{
	for (size_t i = 0; i < tensors.count; i++) {
		hash = hash_text(hash, tensors.items[i]->name + prefix_length);
		hash = hash_text(hash, tensors.items[i]->type);
		hash = hash_text(hash, shape_show(&tensors.items[i]->shape).text);
	}
	return hash;
}

/* ---- Rules ---- */

/* Hashes values, not structs, so that neither padding nor the order of fields counts. A double holds each exactly. */
#define HASH_NUMBERS(hash, ...) hash_add(hash, (double[]){ __VA_ARGS__ }, sizeof((double[]){ __VA_ARGS__ }))

/* The family is a rule too: it says how a tensor is laid out, and what it is for. */
static uint64_t hash_arithmetic(uint64_t hash, const char *family, const struct layer_desc *desc)
{
	const struct activation *activation = &desc->activation;
	const struct router *router = &desc->router;

	hash = hash_text(hash, family);
	hash = HASH_NUMBERS(hash, desc->hidden, desc->latent, desc->routed.count, desc->routed.width,
			    desc->shared.width);
	hash = HASH_NUMBERS(hash, activation->kind, activation->alpha, activation->beta, activation->limit);
	hash = HASH_NUMBERS(hash, router->score, router->top_k, router->jitter, router->vocabulary);
	hash = HASH_NUMBERS(hash, router->renormalize, router->renormalize_epsilon, router->scale);
	hash = HASH_NUMBERS(hash, router->n_groups, router->top_groups, router->group_leaders);
	if (desc->shared_limit != 0 && desc->shared_limit != activation->limit)
		hash = HASH_NUMBERS(hash, desc->shared_limit);
	if (desc->identity_experts)
		hash = HASH_NUMBERS(hash, desc->identity_experts);
	return HASH_NUMBERS(hash, desc->weigh_inputs, desc->norm_epsilon);
}

static uint64_t hash_scheme(const struct scheme *scheme)
{
	const struct format *format = scheme->format;
	uint64_t hash = HASH_NUMBERS(HASH_START, format->coding, format->flip, format->outer_divides);

	if (format->scales_divide)
		hash = hash_text(hash, "divide");
	hash = HASH_NUMBERS(hash, format->across_rows, format->transposed, format->field_order != NULL);
	hash = HASH_NUMBERS(hash, scheme->block_rows, scheme->group, scheme->has_zeros, scheme->zero_offset);
	return HASH_NUMBERS(hash, scheme->rounding, scheme->rounding_group, scheme->other_rounding);
}

/* Only the schemes that the block uses count. They are summed, so that their order in the config does not. */
static uint64_t hash_quantization(uint64_t hash, const struct layer_block *block)
{
	const struct schemes *schemes = block->schemes;
	uint64_t sum = 0;

	for (size_t i = 0; i < schemes->count; i++)
		if (block->uses_scheme[i])
			sum += hash_scheme(&schemes->items[i]);
	return hash_add(hash, &sum, sizeof sum);
}

static uint64_t hash_factors(uint64_t hash, const struct expert_updates *updates, uint32_t experts)
{
	const struct update *roles[N_ROLES] = { &updates->gate, &updates->up, &updates->down };

	for (size_t i = 0; i < N_ROLES; i++) {
		hash = HASH_NUMBERS(hash, roles[i]->rank);
		if (roles[i]->rank)
			hash = hash_add(hash, roles[i]->factor, experts * sizeof *roles[i]->factor);
	}
	return hash;
}

/* ---- Identities ---- */

static int finish(uint64_t hash, const struct layer_block *block, uint64_t *ret, struct error *err)
{
	hash = hash_headers(hash, block->tensors, strlen(block->prefix.text));

	/* A disk fetches the samples much sooner if it is asked for all of them at once. */
	if (!seems_cached(block->tensors))
		visit_samples(block, prefetch_sample, NULL, NULL);

	int r = visit_samples(block, hash_sample, &hash, err);
	if (r == 0)
		r = check_files(block->tensors, err);
	if (r == 0)
		*ret = MAX(hash, 1);
	return r;
}

int layer_identity(const struct layer_block *block, const struct layer_desc *desc, uint64_t *ret, struct error *err)
{
	uint64_t hash = hash_arithmetic(HASH_START, block->config->model_type, desc);

	return finish(hash_quantization(hash, block), block, ret, err);
}

int adapter_identity_add(uint64_t *identity, const struct layer_block *block, const struct adapter_desc *desc,
			 uint32_t number, struct error *err)
{
	uint64_t hash = HASH_NUMBERS(*identity, number, block->flips_updates);

	if (block->grouped_roles)
		hash = HASH_NUMBERS(hash, block->grouped_roles);
	hash = hash_factors(hash, &desc->routed, block->config->layer.routed.count);
	return finish(hash_factors(hash, &desc->shared, 1), block, identity, err);
}

/* ---- Digests of a GGUF's experts ---- */

static int prefetch_range(const void *source, uint64_t offset, size_t size, void *out, struct error *err)
{
	memset(out, 0, size);
	return prefetch_sample(NULL, source, offset, size, err);
}

static int read_range(const void *source, uint64_t offset, size_t size, void *out, struct error *err)
{
	const struct tensor *tensor = source;

	return file_read(tensor->file, tensor->offset + offset, size, out, err);
}

static int digest_experts(const struct layer_block *block, experts_reader *read, uint64_t *ret, struct error *err)
{
	int r = 0;

	*ret = 0;
	for (size_t i = 0; r == 0 && i < block->tensors.count; i++) {
		const struct tensor *tensor = block->tensors.items[i];
		const struct tensor_shape *shape = &tensor->shape;
		struct experts_tensor described = { .size = tensor->size, .read = read, .source = tensor };

		if (!tensor->gguf_type || !experts_name_parse(tensor->name, &described.name))
			continue;
		described.type = gguf_type_number(tensor->gguf_type);
		for (uint32_t axis = 0; axis < ARRAY_SIZE(described.dims); axis++)
			described.dims[axis] = axis < shape->rank ? shape->dims[shape->rank - 1 - axis] : 1;
		r = experts_digest_add(ret, &described, err);
	}
	return r;
}

/* The first pass only asks for the samples, so that the disk can fetch them all at once. */
int layer_experts_digest(const struct layer_block *block, uint64_t *ret, struct error *err)
{
	int r = digest_experts(block, prefetch_range, ret, err);

	return r < 0 ? r : digest_experts(block, read_range, ret, err);
}

/* ---- Fingerprints ---- */

int fingerprint(struct tensor_list tensors, size_t prefix_length, uint64_t *ret, struct error *err)
{
	const struct tensor **kind = calloc(tensors.count + 1, sizeof(struct tensor *));
	int r = 0;

	if (!kind)
		return error_no_memory(err);
	*ret = hash_headers(HASH_START, tensors, prefix_length);

	/* The two kinds are sampled apart, or hundreds of experts would crowd out the router and the shared expert. */
	for (int per_expert = 0; per_expert <= 1; per_expert++) {
		size_t count = 0;

		for (size_t i = 0; i < tensors.count; i++)
			if (belongs_to_one_expert(tensors.items[i]->name + prefix_length) == per_expert)
				kind[count++] = tensors.items[i];
		for (uint64_t i = 0; r == 0 && count > 0 && i < FINGERPRINT_SAMPLES; i++) {
			const struct tensor *tensor = kind[i * TENSOR_STEP % count];
			const uint64_t offset = (i + 1) * SCATTER % MAX(tensor->size, 1);

			r = hash_sample(ret, tensor, offset, MIN(tensor->size - offset, FINGERPRINT_SAMPLE_BYTES), err);
		}
	}
	free(kind);
	return r < 0 ? r : check_files(tensors, err);
}
