/* mbarriers with the copies that they count, named barriers, and the proxy fence.
 *
 * Such a copy's bytes move at once. They count as written when the barrier's phase ends, so to touch them without
 * having waited for that is a race. */
#include <algorithm>
#include <utility>

#include "tests/gpusim/emulator/device.h"
#include "tests/gpusim/emulator/memory.h"

namespace gpusim
{
namespace
{

constexpr size_t MBARRIER_BYTES = 8;
constexpr unsigned NAMED_BARRIERS = 16;

struct Sleepers {
	uint32_t lanes[MAX_WARPS];

	void sleep()
	{
		lanes[this_warp()] |= 1U << this_lane();
		suspend();
	}

	void wake()
	{
		for (unsigned w = 0; w < block.n_warps; w++)
			block.warps[w].ready |= std::exchange(lanes[w], 0);
	}
};

struct Barrier {
	unsigned arrivals, missing;
	uint32_t phase;	       /* how many have ended */
	Knowledge open, ended; /* what the arrivals so far have released; that as of the last phase's end */
	Sleepers sleepers;

	void reset(unsigned n)
	{
		arrivals = missing = n;
		phase = 0;
		open.clear();
		ended.clear();
		sleepers = {};
	}

	void end_phase()
	{
		phase++;
		missing = arrivals;
		ended = open;
		sleepers.wake();
	}
};

struct Mbarrier : Barrier {
	size_t offset;
	Event initialised;
	int64_t missing_bytes;
};

/* Never destroyed: a process may exit while a kernel runs. */
Mbarrier *const mbarriers = new Mbarrier[MAX_MBARRIERS];
Barrier *const named = new Barrier[NAMED_BARRIERS];
unsigned n_mbarriers;
PerBlock own_mbarriers(mbarriers, MAX_MBARRIERS), own_named(named, NAMED_BARRIERS), own_count(&n_mbarriers);

Mbarrier &find(uint32_t address, bool async = false)
{
	const size_t offset = shared_offset(address, MBARRIER_BYTES);
	Mbarrier *found =
		std::find_if(mbarriers, mbarriers + n_mbarriers, [&](const Mbarrier &b) { return b.offset == offset; });

	if (found == mbarriers + n_mbarriers)
		fail(Fault::RACE, "no mbarrier has been initialised at shared byte %zu", offset);
	order_require(found->initialised, async, offset);
	return *found;
}

Event end_of_phase(const Mbarrier &barrier)
{
	return { mbarrier_agent(&barrier - mbarriers), barrier.phase + 1 };
}

void settle(Mbarrier &barrier)
{
	if (barrier.missing == 0 && barrier.missing_bytes == 0) {
		barrier.open.seen[end_of_phase(barrier).agent] = end_of_phase(barrier).time;
		barrier.end_phase();
	}
	if (block.schedule == Schedule::SHUFFLED)
		offer_turn();
}

void count_arrival(Mbarrier &barrier)
{
	if (barrier.missing == 0)
		fail(Fault::RACE, "the mbarrier at shared byte %zu has had too many arrivals", barrier.offset);
	barrier.missing--;
	settle(barrier);
}

} // namespace

void barriers_reset()
{
	n_mbarriers = 0;
	for (unsigned id = 0; id < NAMED_BARRIERS; id++)
		named[id].arrivals = 0;
}

void sync_named(unsigned id, unsigned threads)
{
	if (id == 0 || id >= NAMED_BARRIERS || threads == 0 || threads % WARP_SIZE)
		fail(Fault::UNSUPPORTED, "barrier %u for %u threads", id, threads);
	order_begin();

	Barrier &barrier = named[id];
	if (barrier.arrivals == 0)
		barrier.reset(threads);
	if (barrier.arrivals != threads)
		fail(Fault::DIVERGENCE, "barrier %u is for both %u and %u threads", id, barrier.arrivals, threads);
	order_release(barrier.open);
	if (--barrier.missing) {
		barrier.sleepers.sleep();
	} else {
		barrier.end_phase();
		offer_turn();
	}
	order_knowledge().join(barrier.ended);
}

void mbarrier_init(uint32_t address, unsigned arrivals)
{
	if (n_mbarriers == MAX_MBARRIERS || arrivals == 0)
		fail(Fault::UNSUPPORTED, "mbarrier number %u, for %u arrivals", n_mbarriers + 1, arrivals);
	order_begin();

	Mbarrier &barrier = mbarriers[n_mbarriers++];
	barrier.reset(arrivals);
	barrier.offset = shared_offset(address, MBARRIER_BYTES);
	barrier.initialised = order_now();
	barrier.missing_bytes = 0;

	/* As if its phases had no end, so that any other use of these bytes is a race. */
	order_access(barrier.offset, MBARRIER_BYTES, Access::WRITE, { end_of_phase(barrier).agent, UNFINISHED - 1 },
		     false);
}

void mbarrier_arrive(uint32_t address, uint32_t expected_bytes)
{
	Mbarrier &barrier = find(address);

	barrier.missing_bytes += expected_bytes;
	order_release(barrier.open);
	count_arrival(barrier);
}

void mbarrier_arrive_after_copies(uint32_t address)
{
	Mbarrier &barrier = find(address);

	async_finish_all(end_of_phase(barrier));
	count_arrival(barrier);
}

void mbarrier_wait(uint32_t address, uint32_t parity)
{
	Mbarrier &barrier = find(address);

	while (barrier.phase % 2 == parity)
		barrier.sleepers.sleep();
	order_knowledge().join(barrier.ended);
}

void bulk_copy(uint32_t shared, const void *global, uint32_t bytes, uint32_t address)
{
	Mbarrier &barrier = find(address, true);

	bulk_move(shared, global, bytes, end_of_phase(barrier));
	refilled |= barrier.phase > 0;
	barrier.missing_bytes -= bytes;
	settle(barrier);
}

/* What this thread writes next is of a later time, which the fence does not cover. */
void fence_proxy_async()
{
	order_begin();

	Knowledge &own = order_knowledge();
	own.fenced = own.seen;
	own.seen[this_thread()]++;
}

} // namespace gpusim
