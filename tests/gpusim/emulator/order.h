/* The race check for blocks whose threads also meet in groups, at mbarriers and named barriers. It keeps a vector clock
 * for each thread, where race.cpp needs only the times of the last barriers. A block changes to it with its first such
 * barrier, and what it did to shared memory before then is forgotten.
 *
 * An agent is a thread, a warp's wgmma, or an mbarrier, on behalf of the copies that it counts. */
#pragma once

#include <vector>

#include "tests/gpusim/emulator/race.h"

#pragma GCC visibility push(hidden)

namespace gpusim
{

constexpr unsigned MAX_MBARRIERS = 64;

/* For each agent, the latest time of its own that has happened before. */
struct Knowledge {
	std::vector<uint32_t> seen;
	std::vector<uint32_t> fenced; /* the same, with a proxy fence in between */

	void clear();
	void join(const Knowledge &other);
};

struct Event {
	uint32_t agent, time;
};

void order_begin();

uint32_t wgmma_agent(unsigned warp);
uint32_t mbarrier_agent(unsigned index);

/* Of the running thread. */
Knowledge &order_knowledge();
Event order_now();

/* Adds what the running thread knows, and has done so far. */
void order_release(Knowledge &to);

/* Orders all that these threads have done before all that any of them will do. */
void order_meet(unsigned first_thread, unsigned n_threads);

/* Fails unless a write happened before, in a way that the async proxy sees if `async`. */
void order_require(Event write, bool async, size_t offset);

/* Checks an access that the running thread makes or starts, and records it as `event`. */
void order_access(size_t offset, size_t bytes, Access access, Event event, bool async);

/* A cp.async's target was written as UNFINISHED. */
constexpr uint32_t UNFINISHED = UINT32_MAX;
void order_finish_copy(size_t offset, Event event);

} // namespace gpusim

#pragma GCC visibility pop
