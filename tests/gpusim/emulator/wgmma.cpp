/* wgmma, a warp at a time: each multiplies its own 16 rows. cute_layouts.cpp checks the layouts and the descriptors.
 *
 * The sums are worked out at once, but the kernel's registers hold a NaN until it has waited for them. */
#include <algorithm>
#include <cstring>

#include "tests/gpusim/emulator/device.h"
#include "tests/gpusim/emulator/memory.h"
#include "tests/gpusim/emulator/tensor.h"

namespace gpusim
{
namespace
{

constexpr unsigned MAX_COLUMNS = 256, GROUP_WARPS = 4;
constexpr uint32_t IN_FLIGHT = 0xffc0ffee;
constexpr decltype(&product_bf16) PRODUCTS[] = { product_bf16, product_f16, product_e4m3 };

struct Accumulator {
	float *registers;
	std::vector<float> values;
	uint32_t group;
};

/* A register operand, as it was when its wgmma started. */
struct Operand {
	const uint32_t *registers;
	uint32_t values[4];
	uint32_t group;
};

struct Unit {
	Operands operands;
	alignas(64) float products[MAX_COLUMNS / MMA_N][MMA_N][MMA_M];
	uint32_t committed;
	bool fenced; /* since the last commit */
};

Unit units[MAX_WARPS];
/* Never destroyed: a process may exit while a kernel runs. */
std::vector<Accumulator> *const accumulators = new std::vector<Accumulator>[MAX_THREADS];
std::vector<Operand> *const operands = new std::vector<Operand>[MAX_THREADS];
PerBlock own_units(units, MAX_WARPS), own_accumulators(accumulators, MAX_THREADS), own_operands(operands, MAX_THREADS);

/* Stores 32 bytes of a row of a K-major matrix in the 128-byte swizzle. */
template <size_t ROWS>
void load_row(uint32_t (&to)[MMA_K / 2][ROWS], size_t at, uint64_t descriptor, uint32_t row)
{
	constexpr uint64_t FIELD = 0x3fff, LAYOUT_BITS = ~(FIELD | FIELD << 16 | FIELD << 32),
			   SWIZZLE_128 = uint64_t{ 1 } << 62;
	constexpr uint32_t ROW_BYTES = 128, RUN = 8, CHUNK_WORDS = CHUNK_BYTES / sizeof(uint32_t);
	const uint32_t start = (descriptor & FIELD) * CHUNK_BYTES, stride = (descriptor >> 32 & FIELD) * CHUNK_BYTES;
	const Event event = { wgmma_agent(this_warp()), units[this_warp()].committed + 1 };

	if ((descriptor & LAYOUT_BITS) != SWIZZLE_128)
		fail(Fault::UNSUPPORTED, "wgmma is emulated only for the 128-byte swizzle, with no base offset");
	if (start % (RUN * ROW_BYTES) + 2 * CHUNK_BYTES > ROW_BYTES)
		fail(Fault::MISALIGNED, "a swizzled matrix starts at %#x, which is not in the first of eight rows",
		     start);
	for (uint32_t chunk = 0; chunk < 2; chunk++) {
		const uint32_t plain = start + row / RUN * stride + row % RUN * ROW_BYTES + chunk * CHUNK_BYTES;
		const size_t offset = shared_offset(plain ^ plain / ROW_BYTES % RUN * CHUNK_BYTES, CHUNK_BYTES);

		order_access(offset, CHUNK_BYTES, Access::READ, event, true);
		for (uint32_t i = 0; i < CHUNK_WORDS; i++)
			memcpy(&to[chunk * CHUNK_WORDS + i][at], shared_base() + offset + i * sizeof(uint32_t),
			       sizeof(uint32_t));
	}
}

/* A rough model of the tensor cores' short sums for FP8: they cut each product, not just the total. */
void keep_13_bits(float &sum)
{
	uint32_t bits;

	memcpy(&bits, &sum, sizeof bits);
	bits &= UINT32_MAX << (23 - 13);
	memcpy(&sum, &bits, sizeof bits);
}

void require_untouched(const Accumulator &accumulator)
{
	for (size_t i = 0; i < accumulator.values.size(); i++)
		if (memcmp(static_cast<void *>(&accumulator.registers[i]), &IN_FLIGHT, sizeof IN_FLIGHT) != 0)
			fail(Fault::RACE, "a wgmma's sums were written before it had been waited for");
}

/* Forgets those of the groups that are done. */
void require_operands_untouched(uint32_t done)
{
	std::vector<Operand> &own = operands[this_thread()];

	for (const Operand &operand : own)
		if (!std::equal(operand.values, operand.values + 4, operand.registers))
			fail(Fault::RACE, "a wgmma's operand was written before it had been waited for");
	own.erase(std::remove_if(own.begin(), own.end(), [=](const Operand &o) { return o.group <= done; }), own.end());
}

/* `fenced` says whether other uses of the registers are known to be over. */
Accumulator &take(float *registers, size_t n, bool fenced)
{
	std::vector<Accumulator> &own = accumulators[this_thread()];

	for (Accumulator &accumulator : own)
		if (accumulator.registers == registers)
			return accumulator;
	if (!fenced)
		fail(Fault::RACE, "a wgmma takes registers with no wgmma.fence before it");
	own.push_back({ registers, { registers, registers + n }, 0 });
	for (size_t i = 0; i < n; i++)
		memcpy(&registers[i], &IN_FLIGHT, sizeof IN_FLIGHT);
	return own.back();
}

} // namespace

void wgmma_reset()
{
	for (unsigned w = 0; w < block.n_warps; w++) {
		units[w].committed = 0;
		units[w].fenced = false;
	}
	for (unsigned t = 0; t < block.n_warps * WARP_SIZE; t++) {
		accumulators[t].clear();
		operands[t].clear();
	}
}

void wgmma_fence(int line)
{
	meet_warp("wgmma.fence", line, [] { units[this_warp()].fenced = true; });
}

void wgmma_commit(int line)
{
	meet_warp("wgmma.commit_group", line, [] {
		units[this_warp()].committed++;
		units[this_warp()].fenced = false;
	});
}

void wgmma_wait(unsigned pending_groups, int line)
{
	meet_warp("wgmma.wait_group", line, [] { order_begin(); });

	const uint32_t committed = units[this_warp()].committed, done = committed - std::min(committed, pending_groups);
	uint32_t &seen = order_knowledge().seen[wgmma_agent(this_warp())];
	std::vector<Accumulator> &own = accumulators[this_thread()];

	seen = std::max(seen, done);
	require_operands_untouched(done);
	for (auto at = own.begin(); at != own.end();) {
		require_untouched(*at);
		if (at->group > done) {
			++at;
			continue;
		}
		std::copy(at->values.begin(), at->values.end(), at->registers);
		at = own.erase(at);
	}
}

void wgmma(const Wgmma &op, int line)
{
	Unit &unit = units[this_warp()];

	if (op.columns % MMA_N || op.columns > MAX_COLUMNS || block.n_warps % GROUP_WARPS)
		fail(Fault::UNSUPPORTED, "wgmma for %u columns, in a block of %u warps", op.columns, block.n_warps);

	Accumulator &accumulator = take(op.sums, op.columns / 2, unit.fenced);
	accumulator.group = unit.committed + 1;
	if (op.a_registers && !unit.fenced)
		fail(Fault::RACE, "a wgmma takes registers with no wgmma.fence before it");
	if (const uint32_t *a = op.a_registers) {
		operands[this_thread()].push_back({ a, { a[0], a[1], a[2], a[3] }, accumulator.group });
		place_a(unit.operands, a);
	}

	meet_warp("wgmma", line, [&] {
		order_begin();
		for (uint32_t row = 0; row < MMA_M && !op.a_registers; row++)
			load_row(unit.operands.a, row, op.a, this_warp() % GROUP_WARPS * MMA_M + row);
		for (uint32_t column = 0; column < op.columns; column++) {
			load_row(unit.operands.b, column % MMA_N, op.b, column);
			if (column % MMA_N == MMA_N - 1)
				PRODUCTS[op.type](unit.products[column / MMA_N], unit.operands);
		}
	});
	if (op.overwrites)
		std::fill(accumulator.values.begin(), accumulator.values.end(), 0.0F);
	for (size_t i = 0; i < op.columns / MMA_N; i++)
		add_product(&accumulator.values[4 * i], unit.products[i]);
	if (op.type == Wgmma::E4M3)
		std::for_each(accumulator.values.begin(), accumulator.values.end(), keep_13_bits);
}

} // namespace gpusim
