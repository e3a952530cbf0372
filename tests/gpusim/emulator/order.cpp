#include "tests/gpusim/emulator/order.h"

#include <algorithm>

namespace gpusim
{
namespace
{

struct Record {
	Event event;
	uint16_t bytes; /* a bit for each of the chunk's */
	Access access;
	bool async;
};

/* Never destroyed: a process may exit while a kernel runs. */
Knowledge *const knowledge = new Knowledge[MAX_THREADS];
std::vector<Record> *const chunks = new std::vector<Record>[MAX_SHARED_BYTES / CHUNK_BYTES];
size_t touched_chunks;
PerBlock own_knowledge(knowledge, MAX_THREADS), own_chunks(chunks, MAX_SHARED_BYTES / CHUNK_BYTES),
	own_touched(&touched_chunks);

unsigned n_threads()
{
	return block.n_warps * WARP_SIZE;
}

VECTORISED void raise_to(uint32_t *times, const uint32_t *others, size_t n)
{
#pragma omp simd
	for (size_t i = 0; i < n; i++)
		times[i] = std::max(times[i], others[i]);
}

[[noreturn]] void report(const Record &earlier, size_t offset)
{
	const char *kind = earlier.access == Access::READ ? "a read" : "a write";

	if (earlier.event.time == UNFINISHED)
		fail(Fault::RACE, "race on shared byte %zu: a cp.async to it has not been waited for", offset);
	if (earlier.event.agent >= mbarrier_agent(0))
		fail(Fault::RACE, "race on shared byte %zu: the mbarrier of a copy to it has not been waited for",
		     offset);
	if (earlier.event.agent >= wgmma_agent(0))
		fail(Fault::RACE, "race on shared byte %zu: a wgmma of warp %u may still be reading it", offset,
		     earlier.event.agent - wgmma_agent(0));
	fail(Fault::RACE, "race on shared byte %zu: no barrier since %s by thread %u", offset, kind,
	     earlier.event.agent);
}

void require_before(const Record &earlier, bool async, size_t offset)
{
	const Knowledge &own = order_knowledge();

	if (own.seen[earlier.event.agent] < earlier.event.time)
		report(earlier, offset);
	if (async && !earlier.async && own.fenced[earlier.event.agent] < earlier.event.time)
		fail(Fault::RACE, "shared byte %zu reaches the async proxy with no fence.proxy.async since it was %s",
		     offset, earlier.access == Access::READ ? "read" : "written");
}

void access_chunk(std::vector<Record> &records, const Record &now, size_t offset)
{
	for (Record &earlier : records) {
		if (!(earlier.bytes & now.bytes))
			continue;
		if (now.access == Access::WRITE || earlier.access != now.access)
			require_before(earlier, now.async, offset);
		if (now.access == Access::WRITE ||
		    (earlier.access == now.access && earlier.event.agent == now.event.agent))
			earlier.bytes &= ~now.bytes;
	}
	records.erase(std::remove_if(records.begin(), records.end(), [](const Record &r) { return !r.bytes; }),
		      records.end());
	records.push_back(now);
}

} // namespace

void Knowledge::clear()
{
	seen.assign(mbarrier_agent(MAX_MBARRIERS), 0);
	fenced = seen;
}

void Knowledge::join(const Knowledge &other)
{
	raise_to(seen.data(), other.seen.data(), seen.size());
	raise_to(fenced.data(), other.fenced.data(), fenced.size());
}

uint32_t wgmma_agent(unsigned warp)
{
	return n_threads() + warp;
}

uint32_t mbarrier_agent(unsigned index)
{
	return wgmma_agent(block.n_warps) + index;
}

void order_begin()
{
	if (block.in_groups)
		return;
	block.in_groups = true;
	for (unsigned t = 0; t < n_threads(); t++) {
		knowledge[t].clear();
		knowledge[t].seen[t] = 1;
	}
	for (; touched_chunks; touched_chunks--)
		chunks[touched_chunks - 1].clear();
}

Knowledge &order_knowledge()
{
	return knowledge[this_thread()];
}

Event order_now()
{
	return { this_thread(), order_knowledge().seen[this_thread()] };
}

void order_release(Knowledge &to)
{
	to.join(order_knowledge());
	order_knowledge().seen[this_thread()]++;
}

void order_meet(unsigned first_thread, unsigned n)
{
	Knowledge &all = knowledge[first_thread];

	for (unsigned t = first_thread + 1; t < first_thread + n; t++)
		all.join(knowledge[t]);
	for (unsigned t = first_thread + n; t-- > first_thread;) {
		knowledge[t] = all;
		knowledge[t].seen[t]++;
	}
}

void order_require(Event write, bool async, size_t offset)
{
	require_before({ write, 0, Access::WRITE, false }, async, offset);
}

void order_access(size_t offset, size_t bytes, Access access, Event event, bool async)
{
	for (const size_t end = offset + bytes; offset < end;) {
		const size_t within = offset % CHUNK_BYTES, n = std::min(end - offset, CHUNK_BYTES - within);

		touched_chunks = std::max(touched_chunks, offset / CHUNK_BYTES + 1);
		access_chunk(chunks[offset / CHUNK_BYTES],
			     { event, uint16_t(((1U << n) - 1) << within), access, async }, offset);
		offset += n;
	}
}

void order_finish_copy(size_t offset, Event event)
{
	for (Record &record : chunks[offset / CHUNK_BYTES])
		if (record.bytes >> offset % CHUNK_BYTES & 1)
			record.event = event;
}

} // namespace gpusim
