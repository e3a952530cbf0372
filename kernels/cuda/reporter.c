#include "kernels/cuda/reporter.h"

/* A batch writes less than this many words before it publishes them. */
#define BATCH_WORDS ((uint32_t)(PARAMETER_SEGMENTS * sizeof(struct reporter) / sizeof(uint32_t)))

_Static_assert(BATCH_WORDS < REPORT_RING_WORDS / 2, "most of the ring can be read");

extern const unsigned long long cuda_report_image[];

int reporter_open(struct reporter *reporter, CUstream stream, struct error *err)
{
	int r = CUDA_CALL(err, ModuleLoadData, &reporter->module, cuda_report_image);
	if (r == 0)
		r = CUDA_CALL(err, ModuleGetFunction, &reporter->start, reporter->module, "moe_report_start");
	if (r == 0)
		r = CUDA_CALL(err, ModuleGetFunction, &reporter->report, reporter->module, "moe_report");
	if (r == 0)
		r = gpu_alloc_pinned(sizeof(struct report_page), &reporter->page, err);
	if (r == 0)
		r = gpu_alloc(sizeof(struct report_state), &reporter->state, err);
	if (r != 0)
		return r;
	memset(reporter->page.host, 0, offsetof(struct report_page, ring));
	r = CUDA_CALL(err, MemsetD8Async, reporter->state.address, 0, reporter->state.size, stream);
	return stream_drain(stream, r, err);
}

void reporter_close(const struct reporter *reporter)
{
	gpu_free(&reporter->page);
	gpu_free(&reporter->state);
	if (reporter->module)
		cu.ModuleUnload(reporter->module);
}

/* ---- Writing ---- */

static int launch_block(CUfunction kernel, unsigned threads, void *parameter, CUstream stream, struct error *err)
{
	return CUDA_CALL(err, LaunchKernel, kernel, 1, 1, 1, threads, 1, 1, sizeof(uint32_t[PARAMETER_SEGMENTS]),
			 stream, &parameter, NULL);
}

int reporter_start_batch(const struct reporter *reporter, CUstream stream, struct error *err)
{
	return launch_block(reporter->start, 1, &(CUdeviceptr){ reporter->state.address }, stream, err);
}

int reporter_end_batch(const struct reporter *reporter, const struct cuda_batch *b, const struct launcher_call *call,
		       uint32_t first_row, struct error *err)
{
	struct report_params params = { (void *)reporter->page.address, (void *)reporter->state.address, b->size.rows,
					b->device.n_segments };

	for (uint32_t i = 0; i < params.n_parts; i++) {
		const struct segment *segment = b->segments[i];
		const struct health_chunks health = cuda_batch_health(b, i);
		const uint32_t first = first_row + segment->first_row;

		params.parts[i] = (struct report_part){
			{ call->tag, segment->op, segment->rows, segment->top_k, b->device.experts, health.count,
			  first + segment->rows == call->whole.rows, call->is_replay },
			first,
			segment->used_ids,
			health.scored,
			health.squared_logsumexp,
			health.probability,
		};
	}
	return launch_block(reporter->report, REPORT_THREADS, &params, b->gpu->streams.main, err);
}

/* ---- Reading ---- */

static uint32_t load(const uint32_t *word)
{
	return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

uint32_t reporter_position(const struct reporter *reporter)
{
	return load(&((const struct report_page *)reporter->page.host)->appended);
}

static void read_words(struct reporter *reporter, void *out, size_t bytes)
{
	const struct report_page *page = reporter->page.host;
	const uint32_t at = reporter->taken % REPORT_RING_WORDS;
	const size_t before_end = MIN(bytes, (REPORT_RING_WORDS - at) * sizeof(uint32_t));

	memcpy(out, page->ring + at, before_end);
	memcpy((char *)out + before_end, page->ring, bytes - before_end);
	reporter->taken += bytes / sizeof(uint32_t);
}

/* Says whether what has been read from `start` on may have been overwritten first, and then skips all records. */
static bool is_overrun(struct reporter *reporter, uint32_t start)
{
	__sync_synchronize(); /* The reads of the ring come first. */

	const uint32_t end = reporter_position(reporter);
	if (end - start <= REPORT_RING_WORDS - BATCH_WORDS)
		return false;
	reporter->taken = end;
	return true;
}

static struct router_health read_health(struct reporter *reporter, const struct report_header *header)
{
	struct router_health health = { .scored = reporter->scored, .probability = reporter->probability };

	read_words(reporter, reporter->scored, header->chunks * sizeof *reporter->scored);
	read_words(reporter, reporter->squared_logsumexp, header->chunks * sizeof *reporter->squared_logsumexp);
	read_words(reporter, reporter->probability, header->chunks ? header->experts * sizeof(float) : 0);
	for (uint32_t chunk = 0; chunk < header->chunks; chunk++) {
		health.rows += (uint32_t)__builtin_popcount(reporter->scored[chunk]);
		health.squared_logsumexp += reporter->squared_logsumexp[chunk];
	}
	return health;
}

bool reporter_take_record(struct reporter *reporter, struct launcher_record *ret)
{
	const uint32_t start = reporter->taken;
	struct report_header header;

	if (start == reporter_position(reporter))
		return false;
	read_words(reporter, &header, sizeof header);
	if (is_overrun(reporter, start))
		return false;
	read_words(reporter, reporter->ids, sizeof(int32_t) * header.rows * header.top_k);
	*ret = (struct launcher_record){
		header.tag,
		header.ends_call,
		header.is_replay,
		header.compute_ns,
		{ header.op, .rows = header.rows, .top_k = header.top_k, .used_ids = reporter->ids },
	};
	ret->segment.health = read_health(reporter, &header);
	return !is_overrun(reporter, start);
}

bool reporter_take_bad_id(const struct reporter *reporter, struct launcher_bad_id *ret)
{
	struct report_page *page = reporter->page.host;
	const uint32_t failures = load(&page->failures);

	if (failures == page->checked)
		return false;
	*ret = (struct launcher_bad_id){ page->bad_id.tag, page->bad_id.row, page->bad_id.slot, page->bad_id.id };
	__atomic_store_n(&page->checked, failures, __ATOMIC_RELEASE);
	return true;
}
