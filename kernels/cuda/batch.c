#include "kernels/cuda/batch.h"

#include <inttypes.h>

#include "kernels/arena.h"
#include "kernels/cuda/stages.h"

int cuda_scratch_alloc(struct scratch *scratch, struct error *err)
{
	int r = gpu_alloc(scratch->device_bytes, &scratch->device, err);

	if (r == 0)
		r = gpu_alloc_pinned(scratch->pinned_bytes, &scratch->pinned, err);
	if (r < 0) {
		gpu_free(scratch->device);
		*scratch = (struct scratch){ 0 };
	}
	return r;
}

void cuda_scratch_free(const struct scratch *scratch)
{
	gpu_free(scratch->device);
	gpu_free_pinned(&scratch->pinned);
}

int cuda_scratch_check(const struct scratch *scratch, const struct scratch_layout *layout, struct error *err)
{
	const struct arena device = { .size = scratch->device_bytes, .used = layout->device.bytes };
	const struct arena pinned = { .size = scratch->pinned_bytes, .used = layout->pinned.bytes };

	int r = arena_check(&device, "the layer's scratch memory on the GPU", err);
	return r < 0 ? r : arena_check(&pinned, "the layer's pinned scratch memory", err);
}

int cuda_layer_plan(struct cuda_layer *layer, const struct layer_desc *desc, uint32_t max_rows, struct error *err)
{
	int r = shape_of(desc, &layer->weights.shape, err);
	if (r == 0)
		r = plan_scratch(&layer->weights.shape, max_rows, layer_slots_per_row(desc), &layer->layout, err);
	if (r == 0)
		layer->base.max_slots = layer->layout.max_slots;
	return r;
}

int cuda_layer_fill(struct cuda_layer *layer, const struct gpu *gpu, const struct layer_desc *desc, struct error *err)
{
	const struct shape shape = layer->weights.shape;

	int r = cuda_weights_load(&layer->weights, gpu, desc, &shape, err);
	layer->base.bytes = layer->weights.allocation.bytes;
	return r;
}

int cuda_layer_load(struct cuda_layer *layer, const struct gpu *gpu, struct scratch *scratch,
		    const struct layer_desc *desc, uint32_t max_rows, struct error *err)
{
	int r = cuda_layer_plan(layer, desc, max_rows, err);
	if (r < 0)
		return r;
	*scratch = (struct scratch){ .device_bytes = layer->layout.device.bytes,
				     .pinned_bytes = layer->layout.pinned.bytes };
	r = cuda_scratch_alloc(scratch, err);
	return r < 0 ? r : cuda_layer_fill(layer, gpu, desc, err);
}

/* The scratch memory is sized by these limits, so they are not left to the caller. */
static int check_segments(const struct cuda_layer *layer, const struct segment *segments, size_t n, struct error *err)
{
	uint64_t rows = 0, slots = 0;

	if (n < 1 || n > BATCH_MAX_SEGMENTS)
		return error_set(err, -EINVAL, "a batch has %zu segments, not 1 to %d", n, BATCH_MAX_SEGMENTS);
	for (const struct segment *s = segments; s < segments + n; s++) {
		bool routed_here = s->op == OP_LAYER || s->op == OP_ROUTE;
		bool k_fits = routed_here ? s->top_k == layer->weights.rule.top_k
					  : s->op == OP_EXPERTS && s->top_k >= 1 && s->top_k <= LAYER_MAX_TOP_K;

		if (s->rows < 1 || !k_fits)
			return error_set(err, -EINVAL, "operation %d cannot have %u rows of %u slots in this layer",
					 s->op, s->rows, s->top_k);
		rows += s->rows;
		slots += (uint64_t)s->rows * s->top_k;
	}
	if (rows > layer->layout.max_rows || slots > layer->base.max_slots)
		return error_set(err, -EINVAL,
				 "a batch has %" PRIu64 " rows and %" PRIu64 " slots; the limits are %u and %u", rows,
				 slots, layer->layout.max_rows, layer->base.max_slots);
	return 0;
}

static void *on_host(const struct batch *b, uint64_t offset)
{
	return b->scratch->pinned.host + offset;
}

static struct view logits_of(const struct batch *b, const struct segment *segment)
{
	const uint64_t stride = sizeof(float) * shape_logit_columns(&b->weights->shape);

	if (segment->op == OP_EXPERTS)
		return segment->given_logits;
	return (struct view){ DTYPE_F32, (uintptr_t)on_device(b, b->at->logits.offset) + b->size.rows * stride,
			      stride };
}

static uint32_t chunks_of(const struct segment *segment)
{
	return segment->op != OP_EXPERTS || segment->given_logits.dtype ? DIV_ROUND_UP(segment->rows, HEALTH_CHUNK_ROWS)
									: 0;
}

static void add_segment(struct batch *b, struct segment *segment)
{
	struct device_segment *table = on_host(b, b->at->segments);
	const bool want_logits = segment->want_logits && segment->op != OP_EXPERTS;
	const float *logits = (float *)on_host(b, b->at->host_logits.offset) + (size_t)b->size.rows * b->device.experts;
	const uint32_t slots = segment->rows * segment->top_k;

	table[b->device.n_segments++] = (struct device_segment){
		.x = segment->x,
		.y = segment->y,
		.ids = segment->ids,
		.weights = segment->weights,
		.token_ids = segment->token_ids,
		.logits = logits_of(b, segment),
		.first_row = b->size.rows,
		.first_slot = b->size.slots,
		.first_chunk = b->chunks,
		.rows = segment->rows,
		.top_k = segment->top_k,
		.op = segment->op,
		.want_logits = want_logits,
	};
	segment->used_ids = (int32_t *)on_host(b, b->at->used_ids.offset) + b->size.slots;
	segment->logits = want_logits ? logits : NULL;

	b->size.layer_rows += segment->op == OP_LAYER ? segment->rows : 0;
	b->size.router_rows += segment->op != OP_EXPERTS ? segment->rows : 0;
	b->size.rows += segment->rows;
	b->size.slots += slots;
	b->size.expert_slots += segment->op != OP_ROUTE ? slots : 0;
	b->chunks += chunks_of(segment);
}

static void list_adapters(struct batch *b, const struct device_adapter **out, const struct segment *segment)
{
	for (uint32_t row = 0; row < segment->rows; row++) {
		const struct backend_adapter *given = segment->adapters ? segment->adapters[row] : NULL;
		const struct cuda_adapter *adapter = given ? container_of(given, struct cuda_adapter, base) : NULL;

		out[row] = adapter ? adapter->device : NULL;
		for (enum target i = 0; adapter && i < TARGET_COUNT; i++)
			b->ranks[i] = MAX(b->ranks[i], adapter->ranks[i]);
	}
}

/* Puts the segments in the order of struct batch_size. */
static size_t order_segments(struct segment **ordered, struct segment *segments, size_t n)
{
	static const enum op order[] = { OP_LAYER, OP_ROUTE, OP_EXPERTS };
	size_t count = 0;

	for (size_t i = 0; i < ARRAY_SIZE(order); i++)
		for (struct segment *s = segments; s < segments + n; s++)
			if (s->op == order[i])
				ordered[count++] = s;
	return count;
}

/* One copy clears the counts, and brings the segments and any adapters. */
static int upload_segments(struct batch *b, struct segment *const *segments, size_t n)
{
	const uint64_t adapters_at = b->at->segments + n * sizeof(struct device_segment);
	const struct device_adapter **adapters = on_host(b, adapters_at);
	bool adapted = false;

	for (size_t i = 0; i < n; i++)
		adapted |= segments[i]->adapters != NULL;
	memset(on_host(b, 0), 0, b->at->segments);
	for (size_t i = 0; i < n; i++) {
		if (adapted)
			list_adapters(b, adapters + b->size.rows, segments[i]);
		add_segment(b, segments[i]);
	}
	b->adapters = on_device(b, adapters_at);
	return CUDA_CALL(b->err, MemcpyHtoDAsync, b->scratch->device, on_host(b, 0),
			 adapters_at + (adapted ? b->size.rows : 0) * sizeof(struct device_adapter *),
			 b->gpu->track.stream);
}

/* Adds each segment's chunks up into its first. */
static void collect_health(const struct batch *b, struct segment *const *segments, size_t n)
{
	const uint32_t *scored = on_host(b, b->at->scored.offset);
	const double *squared_logsumexp = on_host(b, b->at->squared_logsumexp.offset);
	float *probability = on_host(b, b->at->probability.offset);

	for (size_t i = 0; i < n; i++) {
		struct router_health *health = &segments[i]->health;
		float *sums = probability;

		*health = (struct router_health){ .scored = scored, .probability = sums };
		for (uint32_t c = 0; c < chunks_of(segments[i]); c++, probability += b->device.experts) {
			health->rows += (uint32_t)__builtin_popcount(*scored++);
			health->squared_logsumexp += *squared_logsumexp++;
			for (uint32_t e = 0; c > 0 && e < b->device.experts; e++)
				sums[e] += probability[e];
		}
	}
}

static enum tactic tactic_for(const struct cuda_layer *layer, const struct batch_size *size)
{
	return layer->tactics[tactic_range_of(size->expert_slots / layer->weights.rule.top_k)];
}

void cuda_layer_use(struct cuda_layer *layer, struct tactic_choice choice)
{
	for (uint32_t range = 0; range < TACTIC_RANGES; range++)
		layer->tactics[range] = choice.of_range[range];
}

int cuda_batch_run(const struct gpu *gpu, const struct scratch *scratch, const struct cuda_layer *layer,
		   struct segment *segments, size_t n_segments, const struct plan *plan, struct error *err)
{
	const struct shape *shape = &layer->weights.shape;
	struct segment *ordered[BATCH_MAX_SEGMENTS];
	struct batch b = { .gpu = gpu,
			   .scratch = scratch,
			   .at = &layer->layout,
			   .weights = &layer->weights,
			   .exchange = layer->exchange,
			   .segments = (const struct segment *const *)ordered,
			   .err = err };

	int r = check_segments(layer, segments, n_segments, err);
	if (r == 0)
		r = cuda_scratch_check(scratch, b.at, err);
	if (r < 0)
		return r;
	b.device = (struct device_batch){
		.segments = on_device(&b, b.at->segments),
		.counts = on_device(&b, 0),
		.experts = shape->experts,
	};
	n_segments = order_segments(ordered, segments, n_segments);
	r = upload_segments(&b, ordered, n_segments);
	if (r < 0)
		return r;
	b.device.slots = device_array(&b, b.at->slots, b.size.slots, sizeof(struct slot));
	b.device.used_ids = pinned_array(&b, b.at->used_ids, b.size.slots, sizeof(int32_t));
	b.plan =
		plan ? *plan : plan_batch(shape, &b.size, tactic_for(layer, &b.size), gpu->card.limits.multiprocessors);
	launch_stages(&b);
	r = gpu_drain(gpu, b.result, err);
	if (r == 0)
		collect_health(&b, ordered, n_segments);
	return r;
}
