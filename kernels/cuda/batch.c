#include "kernels/cuda/batch.h"

#include "kernels/cuda/stages.h"

int cuda_scratch_check(const struct cuda_scratch *scratch, const struct scratch_layout *layout, struct error *err)
{
	const struct arena device = { .size = scratch->device.size, .used = layout->device.bytes };
	const struct arena pinned = { .size = scratch->pinned.size, .used = layout->pinned.bytes };

	int r = arena_check(&device, "the layer's scratch memory on the GPU", err);
	return r < 0 ? r : arena_check(&pinned, "the layer's pinned scratch memory", err);
}

static void *on_host(const struct cuda_batch *b, uint64_t offset)
{
	return (uint8_t *)b->scratch->pinned.host + offset;
}

static struct view logits_of(const struct cuda_batch *b, const struct segment *segment)
{
	const uint64_t stride = sizeof(float) * shape_logit_columns(&b->weights->shape);

	if (!op_table[segment->op].routes)
		return segment->given_logits;
	return (struct view){ DTYPE_F32, (uintptr_t)on_device(b, b->at->logits.offset) + b->size.rows * stride,
			      stride };
}

static uint32_t chunks_of(const struct segment *segment)
{
	return op_table[segment->op].routes || segment->given_logits.dtype
		       ? DIV_ROUND_UP(segment->rows, HEALTH_CHUNK_ROWS)
		       : 0;
}

/* Finds a row's adapter on the device, and makes room for its ranks. */
static const struct device_adapter *use_adapter(struct cuda_batch *b, const struct segment *segment, uint32_t row)
{
	if (!segment->adapters || !segment->adapters[row])
		return NULL;

	const struct cuda_adapter *adapter = container_of(segment->adapters[row], struct cuda_adapter, base);

	for (enum target i = 0; i < TARGET_COUNT; i++)
		b->ranks[i] = MAX(b->ranks[i], adapter->ranks[i]);
	return image_at(&adapter->base.image, adapter->table);
}

static void add_segment(struct cuda_batch *b, struct device_segment *table, struct segment *segment)
{
	const struct op_info *op = &op_table[segment->op];
	const bool want_logits = segment->want_logits && op->routes;
	const float *logits = (float *)on_host(b, b->at->host_logits.offset) + (size_t)b->size.rows * b->device.experts;
	const uint32_t slots = segment->rows * segment->top_k;

	b->segments[b->device.n_segments] = segment;
	table[b->device.n_segments++] = (struct device_segment){
		.x = segment->x,
		.y = segment->y,
		.ids = segment->ids,
		.weights = segment->weights,
		.token_ids = segment->token_ids,
		.logits = logits_of(b, segment),
		.adapter = use_adapter(b, segment, 0),
		.first_row = b->size.rows,
		.first_slot = b->size.slots,
		.first_chunk = b->chunks,
		.rows = segment->rows,
		.top_k = segment->top_k,
		.routes = op->routes,
		.runs_experts = op->runs_experts,
		.is_whole = op->is_whole,
		.want_logits = want_logits,
	};
	segment->first_row = b->size.rows;
	segment->first_slot = b->size.slots;
	segment->used_ids = (int32_t *)on_host(b, b->at->used_ids.offset) + b->size.slots;
	segment->logits = want_logits ? logits : NULL;

	b->size.layer_rows += op->is_whole ? segment->rows : 0;
	b->size.router_rows += op->routes ? segment->rows : 0;
	b->size.rows += segment->rows;
	b->size.slots += slots;
	b->size.expert_slots += op->runs_experts ? slots : 0;
	b->chunks += chunks_of(segment);
}

/* Fills the table in the order of struct batch_size. */
static void add_segments(struct cuda_batch *b, struct device_segment *table)
{
	static const enum op order[] = { OP_LAYER, OP_ROUTE, OP_EXPERTS };

	for (size_t i = 0; i < ARRAY_SIZE(order); i++)
		for (size_t j = 0; j < b->given->n_segments; j++)
			if (b->given->segments[j].op == order[i])
				add_segment(b, table, &b->given->segments[j]);
}

static bool has_adapters(const struct batch *given)
{
	for (size_t i = 0; i < given->n_segments; i++)
		if (given->segments[i].adapters)
			return true;
	return false;
}

/* Says whether the kernels' parameters can describe the batch: it has few segments, and none that mixes adapters. */
static bool fits_in_parameters(const struct batch *given)
{
	if (given->n_segments > PARAMETER_SEGMENTS)
		return false;
	for (const struct segment *segment = given->segments; segment < given->segments + given->n_segments; segment++)
		for (uint32_t row = 1; segment->adapters && row < segment->rows; row++)
			if (segment->adapters[row] != segment->adapters[0])
				return false;
	return true;
}

/* One copy brings the segments and any adapters. */
static int upload_segments(struct cuda_batch *b)
{
	struct device_segment *table = on_host(b, b->at->host_upload.offset);
	const struct device_adapter **end = (void *)(table + b->given->n_segments);

	add_segments(b, table);
	for (size_t i = 0; b->adapters && i < b->device.n_segments; i++)
		for (uint32_t row = 0; row < b->segments[i]->rows; row++)
			*end++ = use_adapter(b, b->segments[i], row);
	b->device.uploaded = on_device(b, b->at->upload.offset);
	return CUDA_CALL(b->err, MemcpyHtoDAsync, (CUdeviceptr)b->device.uploaded, table,
			 (size_t)((char *)end - (char *)table), b->stream);
}

struct health_chunks cuda_batch_health(const struct cuda_batch *b, size_t index)
{
	const struct device_segment *table =
		b->device.uploaded ? on_host(b, b->at->host_upload.offset) : b->device.segments;
	const size_t first = table[index].first_chunk;

	return (struct health_chunks){
		chunks_of(b->segments[index]),
		(uint32_t *)on_host(b, b->at->scored.offset) + first,
		(double *)on_host(b, b->at->squared_logsumexp.offset) + first,
		(float *)on_host(b, b->at->probability.offset) + first * b->device.experts,
	};
}

/* Adds each segment's chunks up into its first. */
void cuda_batch_collect(const struct cuda_batch *b)
{
	const size_t experts = b->device.experts;

	for (size_t i = 0; i < b->device.n_segments; i++) {
		const struct health_chunks chunks = cuda_batch_health(b, i);
		struct router_health *health = &b->segments[i]->health;

		*health = (struct router_health){ .scored = chunks.scored, .probability = chunks.probability };
		for (uint32_t c = 0; c < chunks.count; c++) {
			health->rows += (uint32_t)__builtin_popcount(chunks.scored[c]);
			health->squared_logsumexp += chunks.squared_logsumexp[c];
			for (size_t e = 0; c > 0 && e < experts; e++)
				chunks.probability[e] += chunks.probability[c * experts + e];
		}
	}
}

static enum tactic tactic_for(const struct cuda_layer *layer, const struct batch_size *size)
{
	return layer->tactics[tactic_range_of(size->expert_slots / layer->weights.rule.top_k)];
}

int cuda_batch_begin(struct cuda_batch *b, const struct gpu *gpu, const struct cuda_scratch *scratch,
		     struct batch *given, const struct plan *plan, struct error *err)
{
	const struct cuda_layer *layer = cuda_layer_of(given->layer);
	const struct shape *shape = &layer->weights.shape;

	*b = (struct cuda_batch){
		gpu, scratch, &layer->layout, &layer->weights, given, .stream = gpu->streams.main, .err = err
	};

	int r = cuda_scratch_check(scratch, b->at, err);
	if (r < 0)
		return r;
	b->device.counts = on_device(b, b->at->counts.offset);
	b->device.experts = shape->experts;
	b->device.identity_experts = shape->identity_experts;
	if (has_adapters(given))
		b->adapters = on_device(b, b->at->upload.offset + given->n_segments * sizeof(struct device_segment));
	if (fits_in_parameters(given))
		add_segments(b, b->device.segments);
	else
		b->result = upload_segments(b);
	b->device.slots = device_array(b, b->at->slots, b->size.slots, sizeof(struct slot));
	b->device.used_ids = pinned_array(b, b->at->used_ids, b->size.slots, sizeof(int32_t));
	b->plan =
		plan ? *plan
		     : plan_batch(shape, &b->size, tactic_for(layer, &b->size), gpu->properties.limits.multiprocessors);
	return b->result < 0 ? gpu_drain(gpu, b->result, err) : 0;
}

int cuda_batch_enqueue(struct cuda_batch *b, unsigned stages, struct error *err)
{
	b->err = err;
	b->after_kernel = false;
	launch_stages(b, stages);
	return b->result < 0 ? gpu_drain(b->gpu, b->result, err) : 0;
}

int cuda_batch_run(const struct gpu *gpu, const struct cuda_scratch *scratch, const struct cuda_layer *layer,
		   struct segment *segments, size_t n_segments, const struct plan *plan, struct error *err)
{
	struct batch given = { &layer->base, segments, n_segments };
	struct cuda_batch b;

	int r = batch_check(&given, err);
	if (r == 0)
		r = cuda_batch_begin(&b, gpu, scratch, &given, plan, err);
	if (r == 0)
		r = cuda_batch_enqueue(&b, ALL_STAGES, err);
	if (r == 0 && (r = gpu_drain(gpu, 0, err)) == 0)
		cuda_batch_collect(&b);
	return r;
}
