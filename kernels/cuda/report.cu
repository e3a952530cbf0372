/* The first and the last kernel of a batch on a client's stream. Each is one block; report.h says what they are for. */
#include <ptx_clock.cuh>

#include "kernels/cuda/report.h"

constexpr uint32_t NO_SLOT = 0xffffffff;

extern "C" __global__ void __launch_bounds__(1) moe_report_start(report_state *const state)
{
	await_turn();
	state->began_ns = global_time_ns();
}

/* Every thread of the block has its own copy, and all of them move on together. */
struct Writer {
	uint32_t *ring;
	uint32_t position;
};

template <typename Word>
DEVICE void append(Writer &writer, uint32_t count, Word word)
{
	for (uint32_t i = threadIdx.x; i < count; i += REPORT_THREADS)
		writer.ring[(writer.position + i) % REPORT_RING_WORDS] = word(i);
	writer.position += count;
}

DEVICE void append_health(Writer &writer, const report_part &part)
{
	const uint32_t chunks = part.header.chunks, experts = part.header.experts;

	append(writer, chunks, [&](uint32_t i) { return part.scored[i]; });
	append(writer, 2 * chunks, [&](uint32_t i) { return ((const uint32_t *)part.squared_logsumexp)[i]; });
	append(writer, experts, [&](uint32_t expert) {
		float sum = 0.0F;

		for (uint32_t chunk = 0; chunk < chunks; chunk++)
			sum += part.probability[(uint64_t)chunk * experts + expert];
		return __float_as_uint(sum);
	});
}

/* Lowers *first_bad to each slot whose id is outside the layer. */
DEVICE void append_record(Writer &writer, const report_part &part, uint32_t compute_ns, uint32_t *first_bad)
{
	constexpr uint32_t HEADER_WORDS = sizeof(report_header) / sizeof(uint32_t);
	const report_header &header = part.header;

	static_assert(offsetof(report_header, compute_ns) == sizeof(report_header) - sizeof(uint32_t));
	append(writer, HEADER_WORDS,
	       [&](uint32_t i) { return i == HEADER_WORDS - 1 ? compute_ns : ((const uint32_t *)&header)[i]; });
	append(writer, header.rows * header.top_k, [&](uint32_t slot) {
		const int32_t id = part.ids[slot];

		if (id != EXPERT_NONE && (uint32_t)id >= header.experts)
			atomicMin(first_bad, slot);
		return (uint32_t)id;
	});
	if (header.chunks)
		append_health(writer, part);
}

/* For one thread. */
DEVICE void note_bad_id(report_page *page, const report_part &part, uint32_t slot)
{
	const uint32_t failures = *(volatile uint32_t *)&page->failures, top_k = part.header.top_k;

	if (*(volatile uint32_t *)&page->checked == failures)
		page->bad_id = { part.header.tag, part.first_row + slot / top_k, slot % top_k, part.ids[slot] };
	__threadfence_system();
	*(volatile uint32_t *)&page->failures = failures + 1;
}

/* Shared memory holds a word for each part. */
extern "C" __global__ void __launch_bounds__(REPORT_THREADS) moe_report(const __grid_constant__ report_params p)
{
	await_turn();

	const uint64_t batch_ns = global_time_ns() - p.state->began_ns;
	uint32_t *first_bad = (uint32_t *)shared_memory();
	Writer writer = { p.page->ring, p.state->appended };

	if (threadIdx.x < p.n_parts)
		first_bad[threadIdx.x] = NO_SLOT;
	__syncthreads();
	for (uint32_t i = 0; i < p.n_parts; i++) {
		const uint64_t share_ns = batch_ns * p.parts[i].header.rows / p.rows;

		append_record(writer, p.parts[i], share_ns < UINT32_MAX ? share_ns : UINT32_MAX, &first_bad[i]);
	}
	__threadfence_system();
	__syncthreads();
	if (threadIdx.x != 0)
		return;

	for (uint32_t i = 0; i < p.n_parts; i++) {
		if (first_bad[i] != NO_SLOT) {
			note_bad_id(p.page, p.parts[i], first_bad[i]);
			break;
		}
	}
	p.state->appended = writer.position;
	*(volatile uint32_t *)&p.page->appended = writer.position;
}
