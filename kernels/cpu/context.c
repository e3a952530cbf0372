#include "kernels/cpu/context.h"

#include <stdlib.h>

#include "kernels/cpu/batch.h"
#include "kernels/scratch.h"

struct cpu_context {
	struct context base;
	struct family family;
	struct team *team;
	struct scratch scratch;
	struct cpu_batch batch;
};

static struct cpu_context *context_of(struct context *context)
{
	return container_of(context, struct cpu_context, base);
}

uint64_t cpu_context_scratch(const struct cpu_layer *layer, uint32_t threads)
{
	const uint32_t rows = layer->base.max_rows;
	const struct batch_counts most = { MIN(rows, BATCH_MAX_SEGMENTS), rows, layer->base.max_slots, rows };

	return arrays_size(&layer->array_shape, most, threads);
}

static void cpu_close_context(struct context *base)
{
	struct cpu_context *context = context_of(base);

	team_destroy(context->team);
	scratch_free(&context->scratch);
	free(context);
}

static int cpu_reserve(struct context *base, const struct backend_layer *layer, struct error *err)
{
	struct cpu_context *context = context_of(base);

	int r = scratch_reserve(
		&context->scratch,
		cpu_context_scratch(container_of(layer, struct cpu_layer, base), team_size(context->team)), err);
	base->scratch_bytes = context->scratch.size;
	return r;
}

static int cpu_enqueue(struct context *base, struct batch *batch, unsigned stages, struct error *err)
{
	struct cpu_context *context = context_of(base);

	if (stages & STAGE_ROUTE) {
		const struct memory *scratch = scratch_take(&context->scratch);

		int r = cpu_batch_begin(&context->batch, batch, &context->family, team_size(context->team),
					(struct arena){ scratch->host, scratch->size }, err);
		if (r < 0)
			return r;
	}
	context->batch.stages |= stages;
	return 0;
}

static int cpu_wait(struct context *base, struct error *err)
{
	struct cpu_context *context = context_of(base);

	if (context->batch.stages)
		cpu_batch_run(&context->batch, context->team);
	return 0;
}

static int cpu_move_rows(struct context *context, const struct row_move *moves, size_t n, struct error *err)
{
	for (size_t i = 0; i < n; i++)
		move_run(&moves[i], context_of(context)->team);
	return 0;
}

int cpu_context_open(const struct family *family, uint32_t threads, team_lender *lender, struct context **ret,
		     struct error *err)
{
	static const struct context_ops ops = { cpu_close_context, cpu_reserve, cpu_enqueue, cpu_wait, cpu_move_rows };
	struct cpu_context *context = malloc(sizeof *context);

	if (!context)
		return error_no_memory(err);
	*context = (struct cpu_context){ { &ops }, *family, .scratch = scratch_new(&cpu_device, false) };

	int r = team_create_borrowing(threads, lender, &context->team, err);
	if (r < 0) {
		free(context);
		return r;
	}
	context->base.threads = team_size(context->team);
	*ret = &context->base;
	return 0;
}
