/* Every flaw of a warp-specialised pipeline, or of blocks that wait for each other, must be caught, and the sound ones
 * must pass. */
#include <algorithm>
#include <iterator>

#include "tests/gpusim/selftest/harness.h"
#include "tests/gpusim/selftest/pipeline.h"
#include "tests/gpusim/selftest/relay.h"

using namespace gpusim;

namespace
{

/* Where the fault is NONE, a flaw must show as a wrong answer. */
const struct Case {
	Flaw flaw;
	Fault fault;
	const char *words;
} cases[] = {
	{ Flaw::NONE, Fault::NONE, "" },
	{ Flaw::NO_BARRIER_AFTER_INIT, Fault::RACE, "barrier" },
	{ Flaw::NO_FENCE_AFTER_INIT, Fault::RACE, "no fence.proxy.async" },
	{ Flaw::NO_PROXY_FENCE, Fault::RACE, "no fence.proxy.async" },
	{ Flaw::PROXY_FENCE_TOO_EARLY, Fault::RACE, "no fence.proxy.async" },
	{ Flaw::READ_AFTER_PROXY_FENCE, Fault::RACE, "no fence.proxy.async since it was read" },
	{ Flaw::NO_FULL_WAIT, Fault::RACE, "race on shared byte" },
	{ Flaw::NO_EMPTY_WAIT, Fault::RACE, "" },
	{ Flaw::WRONG_PARITY, Fault::DEADLOCK, "wait at an mbarrier" },
	{ Flaw::ARRIVAL_BEFORE_COPIES, Fault::RACE, "a cp.async to it has not been waited for" },
	{ Flaw::TOO_FEW_BYTES_EXPECTED, Fault::DEADLOCK, "wait at an mbarrier" },
	{ Flaw::TOO_MANY_BYTES_EXPECTED, Fault::DEADLOCK, "wait at an mbarrier" },
	{ Flaw::RELEASE_BEFORE_WGMMA_WAIT, Fault::RACE, "may still be reading it" },
	{ Flaw::ONE_WARP_RELEASES, Fault::RACE, "race on shared byte" },
	{ Flaw::NO_WGMMA_FENCE, Fault::RACE, "no wgmma.fence" },
	{ Flaw::NO_WGMMA_COMMIT, Fault::RACE, "may still be reading it" },
	{ Flaw::SUMS_WRITTEN_IN_FLIGHT, Fault::RACE, "sums were written" },
	{ Flaw::OPERAND_WRITTEN_IN_FLIGHT, Fault::RACE, "operand was written" },
	{ Flaw::SUMS_READ_IN_FLIGHT, Fault::NONE, "" },
	{ Flaw::MATRIX_NOT_ALIGNED, Fault::MISALIGNED, "not in the first of eight rows" },
	{ Flaw::BULK_PAST_END, Fault::OUT_OF_BOUNDS, "read of 8192 bytes" },
	{ Flaw::NO_NAMED_BARRIER, Fault::RACE, "no barrier since" },
	{ Flaw::BARRIER_OVERWRITTEN, Fault::RACE, "race on shared byte" },
};

/* A is all 1, and step s of B all 2^s. */
START_TEST(flawed_pipeline)
{
	constexpr uint16_t ONE = 0x3f80, DOUBLING = 0x80;
	const Case &c = cases[_i];
	std::vector<uint16_t> a(PIPELINE_STEPS * A_BYTES / 2, ONE), b(PIPELINE_STEPS * B_BYTES / 2);

	for (size_t i = 0; i < b.size(); i++)
		b[i] = ONE + i / (B_BYTES / 2) * DOUBLING;
	for (int run_number = 0; run_number < 12; run_number++) {
		std::vector<float> sums(128);
		const PipelineArgs args = { reinterpret_cast<uint8_t *>(a.data()),
					    reinterpret_cast<uint8_t *>(b.data()), sums.data(), c.flaw };
		AddressSpace memory({ range_of(a), range_of(b), range_of(sums) });
		const Outcome outcome =
			run({ find_kernel("flawed_pipeline"), &args, 1, PIPELINE_THREADS, PIPELINE_SHARED_BYTES,
			      uint64_t(run_number), static_cast<Schedule>(run_number % 4) },
			    memory);

		ck_assert_msg(outcome.fault == c.fault && outcome.report.find(c.words) != std::string::npos,
			      "run %d: %s", run_number, outcome.report.c_str());
		if (c.fault == Fault::NONE)
			ck_assert_int_eq(std::count(sums.begin(), sums.end(), 64 * ((1 << PIPELINE_STEPS) - 1)),
					 c.flaw == Flaw::NONE ? 128 : 0);
	}
}
END_TEST

/* Where the fault is NONE, a flaw must show as a wrong answer for some seed. */
const struct RelayCase {
	RelayFlaw flaw;
	Fault fault;
} relay_cases[] = {
	{ RelayFlaw::NONE, Fault::NONE },
	{ RelayFlaw::READS_BEFORE_ITS_TURN, Fault::RACE },
	{ RelayFlaw::NEVER_AWAITS_ITS_TURN, Fault::RACE },
	{ RelayFlaw::NO_WAIT, Fault::NONE },
	{ RelayFlaw::COUNTS_BEFORE_STORE, Fault::NONE },
	{ RelayFlaw::WAITS_FOR_LATER_TICKET, Fault::DEADLOCK },
	{ RelayFlaw::GOES_BY_BLOCK_NUMBER, Fault::DEADLOCK },
};

START_TEST(flawed_relay)
{
	const RelayCase &c = relay_cases[_i];
	bool wrong = false;

	for (uint64_t seed = 0; seed < 8; seed++) {
		std::vector<uint32_t> tickets(1), counters(RELAY_BLOCKS + 2), values(RELAY_BLOCKS + 1);
		const RelayArgs args = { tickets.data(), counters.data(), values.data(), c.flaw };
		AddressSpace memory({ range_of(tickets), range_of(counters), range_of(values) });
		const Outcome outcome = run(
			{ find_kernel("flawed_relay"), &args, RELAY_BLOCKS, WARP_SIZE, 0, seed, Schedule::MIXED, true },
			memory);

		ck_assert_msg(outcome.fault == c.fault, "seed %d: %s", int(seed), outcome.report.c_str());
		wrong |= values.back() != RELAY_BLOCKS;
	}
	ck_assert_int_eq(wrong, c.flaw != RelayFlaw::NONE);
}
END_TEST

/* The bits of _i say whether each of two launches writes, and whether a third lies between them. */
START_TEST(running_ahead_conflicts_only_with_the_launch_before)
{
	std::vector<uint32_t> words(1024);
	AddressSpace memory({ range_of(words) });
	auto touch = [&](size_t at, bool writes, bool chained) {
		const AheadArgs args = { &words[at], writes };

		return run({ find_kernel("touch_ahead"), &args, 1, 1, 0, 1, Schedule::MIXED, chained }, memory).fault;
	};

	ck_assert(touch(0, _i & 1, false) == Fault::NONE);
	if (_i & 4)
		ck_assert(touch(words.size() - 1, true, false) == Fault::NONE);
	ck_assert(touch(0, _i & 2, true) == (_i > 0 && _i < 4 ? Fault::RACE : Fault::NONE));
}
END_TEST

} // namespace

int main()
{
	TCase *tests = tcase_create("all");

	tcase_add_loop_test(tests, flawed_pipeline, 0, std::size(cases));
	tcase_add_loop_test(tests, flawed_relay, 0, std::size(relay_cases));
	tcase_add_loop_test(tests, running_ahead_conflicts_only_with_the_launch_before, 0, 8);
	return run_tests("pipelines", tests);
}
