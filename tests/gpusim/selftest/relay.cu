#include <ptx_sm90.cuh>

#include "tests/gpusim/selftest/relay.h"

#define FLAWED(name) (args.flaw == RelayFlaw::name)

extern "C" __global__ void flawed_relay(RelayArgs args)
{
	if ((FLAWED(READS_BEFORE_ITS_TURN) && args.values[0] == 1) || FLAWED(NEVER_AWAITS_ITS_TURN))
		return;
	await_turn();
	named_barrier(1, warpSize);
	if (threadIdx.x)
		return;

	const uint32_t ticket = FLAWED(GOES_BY_BLOCK_NUMBER) ? blockIdx.x : atomicAdd(args.tickets, 1U);

	if (FLAWED(WAITS_FOR_LATER_TICKET))
		await_count(&args.counters[ticket + 2], 1);
	if (FLAWED(NO_WAIT))
		atomicAdd(&args.counters[RELAY_BLOCKS], 1U); /* where another block may get ahead */
	else if (ticket)
		await_count(&args.counters[ticket - 1], 1);
	if (FLAWED(COUNTS_BEFORE_STORE))
		count_up(&args.counters[ticket]);
	args.values[ticket + 1] = args.values[ticket] + 1;
	count_up(&args.counters[ticket]);
}

extern "C" __global__ void touch_ahead(AheadArgs args)
{
	run_ahead();
	if (args.writes)
		*args.word = 1;
	else
		(void)*(volatile uint32_t *)args.word;
	await_turn();
}
