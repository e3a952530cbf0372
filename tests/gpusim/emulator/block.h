/* The running block and its scheduler, as the rest of the emulator sees them. */
#pragma once

#include "tests/gpusim/emulator/emulator.h"
#include "tests/gpusim/emulator/fiber.h"
#include "tests/gpusim/emulator/per_block.h"
#include "tests/gpusim/emulator/random.h"

#ifdef __x86_64__
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif

#pragma GCC visibility push(hidden)

/* threadIdx; kernels see it as a constant. */
extern "C" uint3 gpusim_thread_index;

namespace gpusim
{

constexpr unsigned MAX_WARPS = MAX_THREADS / WARP_SIZE;
constexpr uint32_t ALL_LANES = 0xffffffff;

/* Where some threads wait for the rest. */
struct Meeting {
	unsigned arrived;
	const char *instruction;
	int line;
};

struct Warp {
	uint32_t ready; /* the lanes that can run, without the one that is running */
	uint32_t alive;
	uint32_t polling; /* a counter in global memory */
	uint32_t early;	  /* in a chained launch, the lanes that have yet to wait for their turn */
	uint32_t ahead;	  /* those that may touch global memory meanwhile */
	Meeting meeting;
	uint64_t synced_at;
};

struct Block {
	void *contexts[MAX_THREADS];
	Warp warps[MAX_WARPS];
	unsigned n_warps, n_alive;
	Meeting barrier;
	uint64_t clock; /* advances at every __syncthreads and __syncwarp, and never restarts */
	uint64_t synced_at;
	Schedule schedule;
	bool lanes_descend;
	bool in_groups; /* order.h has taken over the race check */
	Random random;
};

extern Block block;

/* For the running launch's Outcome. */
extern bool refilled;

inline unsigned this_thread()
{
	return gpusim_thread_index.x;
}

inline unsigned this_lane()
{
	return this_thread() % WARP_SIZE;
}

inline unsigned this_warp()
{
	return this_thread() / WARP_SIZE;
}

inline bool in_kernel()
{
	char local;
	return reinterpret_cast<uintptr_t>(&local) - fiber_stacks.begin < fiber_stacks.size;
}

/* Abandons the launch. */
[[noreturn]] __attribute__((format(printf, 2, 3), cold)) void fail(Fault fault, const char *format, ...);

inline void require_turn()
{
	if (block.warps[this_warp()].early >> this_lane() & 1)
		fail(Fault::RACE, "a chained kernel goes on without waiting for the one before it");
}

/* For each new block. */
void barriers_reset();
void wgmma_reset();

/* Chooses a thread from any warp; fails if none can run. */
unsigned pick_thread();

/* Stays ready to run, but lets the schedule prefer another thread. */
void offer_turn();

/* Likewise for another block, if this one has started to use order.h. */
void offer_turn_to_block();

inline void switch_to(unsigned thread)
{
	unsigned self = this_thread();

	block.warps[thread / WARP_SIZE].ready &= ~(1U << thread % WARP_SIZE);
	if (thread == self)
		return;
	gpusim_thread_index.x = thread;
	gpusim_fiber_switch(&block.contexts[self], block.contexts[thread]);
}

/* Returns once another thread has made this one ready. */
inline void suspend()
{
	uint32_t ready = block.warps[this_warp()].ready;

	if (!ready)
		return switch_to(pick_thread());
	unsigned lane = block.lanes_descend ? WARP_SIZE - 1 - __builtin_clz(ready) : __builtin_ctz(ready);
	switch_to(this_warp() * WARP_SIZE + lane);
}

inline unsigned arrive(Meeting &meeting, const char *instruction, int line)
{
	if (!meeting.arrived) {
		meeting.instruction = instruction;
		meeting.line = line;
	} else if (meeting.line != line || meeting.instruction != instruction) {
		fail(Fault::DIVERGENCE, "divergence: this thread is at %s on line %d, others at %s on line %d",
		     instruction, line, meeting.instruction, meeting.line);
	}
	return ++meeting.arrived;
}

/* Waits for the whole warp; the last lane to arrive runs `complete`. Lanes leave one by one, so `complete` must move
 * its results away from where the next instruction's inputs go. */
template <class Complete>
inline void meet_warp(const char *instruction, int line, Complete complete)
{
	Warp &warp = block.warps[this_warp()];

	if (arrive(warp.meeting, instruction, line) < WARP_SIZE)
		return suspend();
	complete();
	warp.meeting.arrived = 0;
	warp.ready = ALL_LANES & ~(1U << this_lane());
	if (block.schedule == Schedule::SHUFFLED)
		offer_turn();
}

} // namespace gpusim

#pragma GCC visibility pop
