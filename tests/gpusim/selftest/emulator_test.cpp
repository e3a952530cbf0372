/* Every planted fault must be caught, as the right kind and under every schedule, and the clean kernels must pass. */
#include <cmath>
#include <cstring>
#include <iterator>
#include <set>
#include <sys/mman.h>

#include "tests/gpusim/selftest/harness.h"
#include "tests/gpusim/selftest/planted.h"

using namespace gpusim;

namespace
{

constexpr Schedule SCHEDULES[] = { Schedule::FIRST_AHEAD, Schedule::LAST_AHEAD, Schedule::ANY_AHEAD,
				   Schedule::SHUFFLED };
constexpr int SEEDS = 3;

struct Result {
	Outcome outcome;
	bool right;
};

/* Small integers, whose sums are exact. */
std::vector<uint16_t> random_bf16(size_t count, std::vector<float> &ret_values, Random &random)
{
	std::vector<uint16_t> halves(count);

	ret_values.resize(count);
	for (size_t i = 0; i < count; i++) {
		uint32_t bits;
		ret_values[i] = float(random.below(33)) - 16;
		memcpy(&bits, &ret_values[i], sizeof bits);
		halves[i] = bits >> 16;
	}
	return halves;
}

Result gemm_of_depth(int k, Plant plant, Schedule schedule, uint64_t seed)
{
	constexpr int M = 100, N = 2 * TILE;
	Random random{ seed };
	std::vector<float> x, y, c(M * N, NAN);
	std::vector<uint16_t> a = random_bf16(M * k, x, random), b = random_bf16(N * k, y, random);
	const GemmArgs args = { a.data(), b.data(), c.data(), M, N, k, plant };
	const size_t shared = GEMM_SHARED_BYTES - (plant == Plant::SHARED_TOO_SHORT ? 16 : 0);
	AddressSpace memory({ range_of(a), range_of(b), range_of(c) });

	Result result = { run({ find_kernel("planted_gemm"), &args, { 2, 2 }, GEMM_THREADS, shared, seed, schedule },
			      memory),
			  true };
	for (int i = 0; i < M * N && result.right; i++) {
		float sum = 0;
		for (int j = 0; j < k; j++)
			sum += x[i / N * k + j] * y[i % N * k + j];
		result.right = plant == Plant::UNWRITTEN_SHARED ? !std::isnan(c[i]) : c[i] == sum;
	}
	return result;
}

/* The last step is in the first stage, which the epilogue reuses; the short run never fills the last stage. */
Result gemm(Plant plant, Schedule schedule, uint64_t seed)
{
	return gemm_of_depth(plant == Plant::UNWRITTEN_SHARED ? TILE : (STAGES + 1) * TILE, plant, schedule, seed);
}

Result count(Plant plant, Schedule schedule, uint64_t seed)
{
	constexpr unsigned BLOCKS = 101;
	Random random{ seed };
	std::vector<uint16_t> keys(BLOCKS * COUNT_THREADS);
	std::vector<int> totals(BINS + 1), expected(BINS + 1);

	for (uint16_t &key : keys) {
		key = random.below(BINS);
		expected[key]++;
		expected[BINS] += key;
	}
	const CountArgs args = { keys.data(), totals.data(), &totals[BINS], plant };
	AddressSpace memory({ range_of(keys), range_of(totals) });
	Outcome outcome =
		run({ find_kernel("planted_count"), &args, BLOCKS, COUNT_THREADS, COUNT_SHARED_BYTES, seed, schedule },
		    memory);
	return { outcome, totals == expected };
}

/* Where the fault is NONE, the plant must show as a wrong answer. */
const struct Case {
	Result (*kernel)(Plant, Schedule, uint64_t);
	Plant plant;
	Fault fault;
	const char *words;
} cases[] = {
	{ gemm, Plant::NOTHING, Fault::NONE, "" },
	{ gemm, Plant::NO_LOOP_BARRIER, Fault::RACE, "race on shared byte" },
	{ gemm, Plant::NO_BARRIER_BEFORE_REUSE, Fault::RACE, "no barrier since" },
	{ gemm, Plant::NO_EPILOGUE_BARRIER, Fault::RACE, "no barrier since" },
	{ gemm, Plant::DIVERGENT_BARRIER, Fault::DIVERGENCE, "__syncthreads on line" },
	{ gemm, Plant::NO_COPY_WAIT, Fault::RACE, "cp.async" },
	{ gemm, Plant::WAIT_OFF_BY_ONE, Fault::RACE, "cp.async" },
	{ gemm, Plant::NO_COMMIT, Fault::RACE, "cp.async" },
	{ gemm, Plant::UNUSED_READ_PAST_END, Fault::OUT_OF_BOUNDS, "read of 16 bytes" },
	{ gemm, Plant::WRITE_PAST_END, Fault::OUT_OF_BOUNDS, "write of" },
	{ gemm, Plant::MISALIGNED_COPY, Fault::MISALIGNED, "cp.async source" },
	{ gemm, Plant::MISALIGNED_VECTOR, Fault::MISALIGNED, "planted.cu:" },
	{ gemm, Plant::MISALIGNED_LDMATRIX, Fault::MISALIGNED, "shared offset" },
	{ gemm, Plant::SWAPPED_FRAGMENTS, Fault::NONE, "" },
	{ gemm, Plant::SHARED_TOO_SHORT, Fault::OUT_OF_BOUNDS, "of shared memory" },
	{ gemm, Plant::UNWRITTEN_SHARED, Fault::NONE, "" },
	{ count, Plant::NOTHING, Fault::NONE, "" },
	{ count, Plant::NO_BARRIER_AFTER_CLEARING, Fault::RACE, "no barrier since" },
	{ count, Plant::NO_BARRIER_AFTER_ATOMICS, Fault::RACE, "no barrier since" },
	{ count, Plant::PLAIN_SHARED_INCREMENT, Fault::RACE, "no barrier since" },
	{ count, Plant::NO_SYNCWARP, Fault::RACE, "no barrier since" },
	{ count, Plant::NEIGHBOURING_HALVES, Fault::RACE, "no barrier since a write" },
	{ count, Plant::LANE_LEAVES_EARLY, Fault::DEADLOCK, "31 lanes of warp 1 wait at __syncwarp" },
	{ count, Plant::DIVERGENT_SHUFFLE, Fault::DIVERGENCE, "shuffle" },
	{ count, Plant::PARTIAL_MASK, Fault::UNSUPPORTED, "mask 0xffff" },
	{ count, Plant::CLEARING_PAST_END, Fault::OUT_OF_BOUNDS, "of shared memory" },
	{ count, Plant::BLOCK_ORDER_ASSUMED, Fault::NONE, "" },
};

START_TEST(planted_fault)
{
	const Case &c = cases[_i];

	for (Schedule schedule : SCHEDULES) {
		for (int seed = 1; seed <= SEEDS; seed++) {
			const auto [outcome, right] = c.kernel(c.plant, schedule, seed);
			ck_assert_msg(outcome.fault == c.fault && outcome.report.find(c.words) != std::string::npos,
				      "schedule %d, seed %d: \"%s\"", int(schedule), seed, outcome.report.c_str());
			if (c.fault == Fault::NONE)
				ck_assert_int_eq(right, c.plant == Plant::NOTHING);
		}
	}
	ck_assert_msg(c.kernel(Plant::NOTHING, Schedule::MIXED, 0).right, "the fault spoiled the next launch");
}
END_TEST

std::vector<LaneResults> lane_results(uint64_t seed)
{
	constexpr unsigned THREADS = 2 * WARP_SIZE;
	const dim3 grid = { 2, 3, 2 };
	std::vector<LaneResults> results(grid.x * grid.y * grid.z * THREADS);
	std::vector<int> tickets(1);
	const LaneArgs args = { results.data(), tickets.data() };
	AddressSpace memory({ range_of(results), range_of(tickets) });

	ck_assert(run({ find_kernel("lane_results"), &args, grid, THREADS, 0, seed }, memory).fault == Fault::NONE);
	return results;
}

START_TEST(warp_built_ins)
{
	const std::vector<LaneResults> results = lane_results(1);

	for (size_t i = 0; i < results.size(); i++) {
		const LaneResults &r = results[i];
		const int self = int(i % 64), lane = self % 32;
		ck_assert_int_eq(r.indexed, self - lane + 5);
		ck_assert_int_eq(r.up, lane < 3 ? self : self - 3);
		ck_assert_int_eq(r.down, lane > 28 ? self : self + 3);
		ck_assert_int_eq(r.butterfly, lane & 8 ? self ^ 9 : self);
		ck_assert_int_eq(r.narrow_up, lane % 8 < 3 ? self : self - 3);
		ck_assert_int_eq(r.narrow_indexed, self / 8 * 8 + 2);
		ck_assert_uint_eq(r.ballot, 0xeeeeeeee);
		ck_assert_uint_eq(r.match, 0xffU << lane / 8 * 8);
		ck_assert(r.wide == (self ^ 1) + 0.1);
	}
}
END_TEST

std::vector<int> order_of_threads(uint64_t seed)
{
	std::vector<int> tickets;

	for (const LaneResults &r : lane_results(seed))
		tickets.push_back(r.ticket);
	ck_assert_uint_eq(std::set<int>(tickets.begin(), tickets.end()).size(), tickets.size());
	return tickets;
}

START_TEST(the_seed_decides_the_schedule)
{
	ck_assert(order_of_threads(1) == order_of_threads(1));
	ck_assert(order_of_threads(1) != order_of_threads(2));
}
END_TEST

/* The struct lies across two pieces of hidden memory. */
Outcome pass_by_value(size_t allocated, int64_t &ret_sum)
{
	constexpr size_t PIECE = AddressSpace::PIECE_BYTES;
	void *mapping = mmap(nullptr, 3 * PIECE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	ck_assert(mapping != MAP_FAILED);

	const uintptr_t begin = round_up(reinterpret_cast<uintptr_t>(mapping), PIECE);
	const TermsArgs args = { new (reinterpret_cast<int64_t *>(begin + PIECE) - 4) Terms{ { 1, 2, 3, 4, 5, 6 } },
				 &ret_sum };
	AddressSpace memory({ { begin, allocated, true }, { reinterpret_cast<uintptr_t>(&ret_sum), sizeof ret_sum } });

	ck_assert_int_eq(mprotect(mapping, 3 * PIECE, PROT_NONE), 0);
	return run({ find_kernel("pass_by_value"), &args, 1, 1, 0, 1 }, memory);
}

START_TEST(an_argument_is_read_from_hidden_memory)
{
	int64_t sum = 0;

	ck_assert(pass_by_value(2 * AddressSpace::PIECE_BYTES, sum).fault == Fault::NONE);
	ck_assert_int_eq(sum, 21);
}
END_TEST

START_TEST(an_argument_beyond_its_allocation_is_reported)
{
	int64_t sum = 0;

	for (int launch = 0; launch < 2; launch++)
		ck_assert(pass_by_value(AddressSpace::PIECE_BYTES, sum).fault == Fault::OUT_OF_BOUNDS);
}
END_TEST

START_TEST(kernels_are_found_with_their_limits)
{
	const Kernel *kernel = find_kernel("planted_gemm");

	ck_assert_uint_eq(kernel->parameter_size, sizeof(GemmArgs));
	ck_assert_uint_eq(kernel->max_threads, GEMM_THREADS);
	ck_assert_uint_eq(find_kernel("planted_count")->max_threads, MAX_THREADS);
	ck_assert_ptr_null(find_kernel("load_stage"));
}
END_TEST

} // namespace

int main()
{
	TCase *tcase = tcase_create("all");

	tcase_add_loop_test(tcase, planted_fault, 0, std::size(cases));
	tcase_add_test(tcase, warp_built_ins);
	tcase_add_test(tcase, the_seed_decides_the_schedule);
	tcase_add_test(tcase, an_argument_is_read_from_hidden_memory);
	tcase_add_test(tcase, an_argument_beyond_its_allocation_is_reported);
	tcase_add_test(tcase, kernels_are_found_with_their_limits);
	return run_tests("emulator", tcase);
}
