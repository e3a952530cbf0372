/* Blocks that draw tickets and pass a value on in their order, with faults that can be switched on. */
#pragma once

#include <cstdint>

enum class RelayFlaw {
	NONE,
	READS_BEFORE_ITS_TURN,
	NEVER_AWAITS_ITS_TURN,
	NO_WAIT,
	COUNTS_BEFORE_STORE,
	WAITS_FOR_LATER_TICKET,
	GOES_BY_BLOCK_NUMBER,
};

constexpr unsigned RELAY_BLOCKS = 24;

/* values[ticket + 1] = values[ticket] + 1 */
struct RelayArgs {
	uint32_t *tickets, *counters, *values;
	RelayFlaw flaw;
};

/* Reads or writes a word ahead of its turn. */
struct AheadArgs {
	uint32_t *word;
	bool writes;
};
