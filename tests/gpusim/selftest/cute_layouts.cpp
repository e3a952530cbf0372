/* A layout that the emulator and the kernels both got wrong in the same way would pass every other test. Here each
 * position comes from CuTe, NVIDIA's own description of the instructions. */
#include <cmath>
#include <cstring>
#include <numeric>

#include <cute/tensor.hpp>

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

extern "C" {
#include "kernels/cuda/pack.h"
}
#include "kernels/cuda/descriptor.h"
#include "tests/gpusim/emulator/device.h"
#include "tests/gpusim/selftest/fragments.h"
#include "tests/gpusim/selftest/harness.h"

using gpusim::WARP_SIZE;

namespace
{

constexpr int M = 16, N = 8, K = 16;

template <class Args, class Lane>
void run_warps(const char *kernel, const Args &args, std::vector<Lane> &lanes, size_t shared_bytes)
{
	gpusim::AddressSpace memory({ range_of(lanes) });
	gpusim::Outcome outcome = run(
		{ gpusim::find_kernel(kernel), &args, unsigned(lanes.size() / WARP_SIZE), WARP_SIZE, shared_bytes, 1 },
		memory);

	ck_assert_msg(outcome.fault == gpusim::Fault::NONE, "%s", outcome.report.c_str());
}

/* All column-major, as CuTe numbers them: a is M x K, b is N x K and c is M x N. */
template <class Value>
struct Problem {
	Value a[M * K], b[N * K];
	float c[M * N];
};

/* Adds a * b to c in each problem, and compares with the same sum done plainly. */
template <class Traits, class Value = typename Traits::ValTypeA>
void check_mma(const std::vector<Problem<Value>> &problems)
{
	std::vector<MmaLane> lanes(problems.size() * WARP_SIZE);

	for (size_t i = 0; i < lanes.size(); i++) {
		const Problem<Value> &p = problems[i / WARP_SIZE];
		const int lane = int(i % WARP_SIZE);
		for (int v = 0; v < 8; v++)
			lanes[i].a[v / 2] |= uint32_t{ p.a[typename Traits::ALayout{}(lane, v)].raw() } << v % 2 * 16;
		for (int v = 0; v < 4; v++) {
			lanes[i].b[v / 2] |= uint32_t{ p.b[typename Traits::BLayout{}(lane, v)].raw() } << v % 2 * 16;
			lanes[i].d[v] = p.c[typename Traits::CLayout{}(lane, v)];
		}
	}
	run_warps("one_mma", MmaArgs{ lanes.data(), std::is_same_v<Value, cute::half_t> }, lanes, 0);

	for (size_t i = 0; i < lanes.size() * 4; i++) {
		const Problem<Value> &p = problems[i / 4 / WARP_SIZE];
		const int at = typename Traits::CLayout{}(int(i / 4 % WARP_SIZE), int(i % 4));
		const float got = lanes[i / 4].d[i % 4];
		float sum = p.c[at];
		for (int k = 0; k < K; k++)
			sum += float(p.a[at % M + M * k]) * float(p.b[at / M + N * k]);
		if (got != sum && !(std::isnan(got) && std::isnan(sum)))
			ck_abort_msg("row %d, column %d is %g, not %g", at % M, at / M, got, sum);
	}
}

template <class Operation, class Traits = cute::MMA_Traits<Operation>, class Value = typename Traits::ValTypeA>
void check_layout_and_every_value()
{
	gpusim::Random random{ 1 };
	auto small_integer = [&] { return float(random.below(129)) - 64; };
	std::vector<Problem<Value>> problems(1);

	std::generate_n(problems[0].a, M * K, [&] { return Value(small_integer()); });
	std::generate_n(problems[0].b, N * K, [&] { return Value(small_integer()); });
	std::generate_n(problems[0].c, M * N, small_integer);
	check_mma<Traits>(problems);

	/* One value a row, so that infinities and NaNs keep to themselves. */
	problems.assign((UINT16_MAX + 1) / M, {});
	for (unsigned bits = 0; bits <= UINT16_MAX; bits++) {
		problems[bits / M].a[bits % M * (M + 1)] = Value::bitcast(bits);
		std::fill_n(problems[bits / M].b, N * K, Value(1.0F));
	}
	check_mma<Traits>(problems);
}

START_TEST(mma_bf16)
{
	check_layout_and_every_value<cute::SM80_16x8x16_F32BF16BF16F32_TN>();
}
END_TEST

START_TEST(mma_f16)
{
	check_layout_and_every_value<cute::SM80_16x8x16_F32F16F16F32_TN>();
}
END_TEST

START_TEST(ldmatrix_x4)
{
	using Traits = cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>;
	constexpr int BITS = 16, VALUES = 8; /* copy layouts count in bits */
	std::vector<LdmatrixLane> lanes(WARP_SIZE);

	for (int lane = 0; lane < int{ WARP_SIZE }; lane++)
		for (int v = 0; v < VALUES; v++)
			lanes[lane].row[v] = Traits::SrcLayout{}(lane, v * BITS) / BITS;
	run_warps("one_ldmatrix", LdmatrixArgs{ lanes.data() }, lanes, LDMATRIX_SHARED_BYTES);
	for (int lane = 0; lane < int{ WARP_SIZE }; lane++)
		for (int v = 0; v < VALUES; v++)
			ck_assert_uint_eq(lanes[lane].loaded[v / 2] >> v % 2 * BITS & UINT16_MAX,
					  Traits::DstLayout{}(lane, v * BITS) / BITS);
}
END_TEST

/* A whole tile and a ragged one, which the packer fills in different ways. */
START_TEST(packed_tiles_are_wgmma_s_k_major_sw128)
{
	constexpr int COLUMNS = 2 * PACK_TILE - 3, TILE_VALUES = PACK_TILE * PACK_TILE;
	alignas(1024) static uint16_t tiles[2 * TILE_VALUES]; /* the swizzle works on addresses */
	const quantization floats = {};
	const packing shape = packing_of(&floats, DTYPE_BF16, 1, PACK_TILE, COLUMNS);
	const auto layout = cute::tile_to_shape(cute::GMMA::Layout_K_SW128_Atom<uint16_t>{},
						cute::Shape<cute::Int<PACK_TILE>, cute::Int<PACK_TILE>>{});
	uint16_t values[COLUMNS];

	ck_assert_uint_eq(packing_bytes(&shape), sizeof tiles);
	for (int row = 0; row < PACK_TILE; row++) {
		std::iota(values, values + COLUMNS, row * COLUMNS);
		pack_row(&shape, tiles, row, values, DTYPE_BF16);
	}
	for (int column = 0; column < COLUMNS; column++) {
		auto tile = cute::make_tensor(cute::make_smem_ptr(tiles + column / PACK_TILE * TILE_VALUES), layout);
		for (int row = 0; row < PACK_TILE; row++)
			ck_assert_uint_eq(tile(row, column % PACK_TILE), row * COLUMNS + column);
	}
}
END_TEST

/* CuTe can find an address in shared memory only on a GPU, and prints an error here. So the start is put in afterwards.
 */
template <class Tensor>
uint64_t descriptor_by_cute(const Tensor &tile, int step, uint32_t address)
{
	using namespace cute;
	GmmaDescriptor descriptor = GMMA::make_gmma_desc<GMMA::Major::K>(
		local_tile(tile, make_shape(size<0>(tile), size<1>(tile) / Int<4>{}), make_coord(0, step)));

	descriptor.bitfield.start_address_ = address >> 4;
	ck_assert_uint_eq(SWIZZLED_DESCRIPTOR(address), descriptor.desc_);
	return descriptor;
}

template <class Value>
void check_wgmma(int step, bool from_registers)
{
	constexpr int ROWS = 64, THREADS = 128, LINE = PACK_ROW_BYTES / sizeof(Value), STEP = LINE / 4;
	constexpr int PER_WORD = sizeof(uint32_t) / sizeof(Value);
	constexpr bool E4M3 = std::is_same_v<Value, cute::float_e4m3_t>;
	using ALayout = std::conditional_t<E4M3, cute::GMMA::ALayout_64x32, cute::GMMA::ALayout_64x16>;
	alignas(1024) static Value shared[WGMMA_SHARED_BYTES / sizeof(Value)];
	auto tile_at = [](Value *at, auto rows) {
		return cute::make_tensor(cute::make_smem_ptr(at),
					 cute::tile_to_shape(cute::GMMA::Layout_K_SW128_Atom<Value>{},
							     cute::make_shape(rows, cute::Int<LINE>{})));
	};
	auto a = tile_at(shared, cute::Int<ROWS>{});
	auto b = tile_at(shared + ROWS * LINE, cute::Int<WGMMA_N>{});
	const uint32_t start = gpusim::shared_address_of(gpusim::shared_base()) + step * STEP * sizeof(Value);
	std::vector<WgmmaLane> lanes(THREADS);
	gpusim::Random random{ 2 };

	std::generate(std::begin(shared), std::end(shared), [&] { return Value(float(random.below(33)) - 16); });
	for (int thread = 0; thread < THREADS; thread++) {
		for (int v = 0; v < 4 * PER_WORD; v++) {
			const int at = ALayout{}(thread, v);
			lanes[thread].a[v / PER_WORD] |= uint32_t{ a(at % ROWS, step * STEP + at / ROWS).raw() }
							 << v % PER_WORD * 8 * sizeof(Value);
		}
		for (int v = 0; v < int{ WGMMA_N } / 2; v++)
			lanes[thread].d[v / 4][v % 4] = float(thread + v);
	}

	const WgmmaArgs args = { lanes.data(),
				 shared,
				 from_registers ? 0 : descriptor_by_cute(a, step, start),
				 descriptor_by_cute(b, step, start + ROWS * PACK_ROW_BYTES),
				 std::is_same_v<Value, cute::half_t>,
				 E4M3 };
	gpusim::AddressSpace memory({ range_of(lanes) });
	gpusim::Outcome outcome =
		run({ gpusim::find_kernel("one_wgmma"), &args, 1, THREADS, sizeof shared, 1 }, memory);
	ck_assert_msg(outcome.fault == gpusim::Fault::NONE, "%s", outcome.report.c_str());

	for (int thread = 0; thread < THREADS; thread++) {
		for (int v = 0; v < int{ WGMMA_N } / 2; v++) {
			const int at = cute::GMMA::CLayout_64xN<WGMMA_N>{}(thread, v);
			auto sum = float(thread + v);
			for (int k = step * STEP; k < (step + 1) * STEP; k++)
				sum += float(a(at % ROWS, k)) * float(b(at / ROWS, k));
			if (lanes[thread].d[v / 4][v % 4] != sum)
				ck_abort_msg("row %d, column %d is wrong", at % ROWS, at / ROWS);
		}
	}
}

START_TEST(wgmma_at_each_step_of_a_tile)
{
	check_wgmma<cute::bfloat16_t>(_i / 2, _i % 2);
	check_wgmma<cute::half_t>(_i / 2, _i % 2);
	check_wgmma<cute::float_e4m3_t>(_i / 2, true);
}
END_TEST

} // namespace

int main()
{
	TCase *tests = tcase_create("all");

	tcase_add_test(tests, mma_bf16);
	tcase_add_test(tests, mma_f16);
	tcase_add_test(tests, ldmatrix_x4);
	tcase_add_test(tests, packed_tiles_are_wgmma_s_k_major_sw128);
	tcase_add_loop_test(tests, wgmma_at_each_step_of_a_tile, 0, 2 * PACK_TILE / K);
	return run_tests("CuTe layouts", tests);
}
