/* The instructions that a warp executes together, and one that feeds them. Fragment layouts follow the PTX manual;
 * cute_layouts.cpp checks them. */
#include <cmath>
#include <cstring>

#include "tests/gpusim/emulator/device.h"
#include "tests/gpusim/emulator/memory.h"
#include "tests/gpusim/emulator/tensor.h"

namespace gpusim
{
namespace
{

constexpr unsigned M = MMA_M, N = MMA_N, K = MMA_K;

using Words = uint32_t __attribute__((vector_size(M * sizeof(uint32_t))));
using Floats = float __attribute__((vector_size(M * sizeof(float))));

struct Rows {
	uint32_t words[WARP_SIZE][CHUNK_BYTES / sizeof(uint32_t)];
};

struct Values {
	uint64_t of_lane[WARP_SIZE];
};

struct alignas(64) Mailbox {
	Operands operands;
	float product[N][M];
	Rows rows_in, rows_out;
	Values values_in, values_out;
};

Mailbox mailboxes[MAX_WARPS];
PerBlock own_mailboxes(mailboxes, MAX_WARPS);

struct Bf16 {
	static void widen(Floats &out, const Words &low_halves)
	{
		out = (Floats)(low_halves << 16);
	}
};

struct F16 {
	static void widen(Floats &out, const Words &low_halves)
	{
		Words magnitude = low_halves & 0x7fff;
		Words finite = (Words)((Floats)(magnitude << 13) * 0x1p112F); /* rebiases subnormals too */
		Words inf_or_nan = (magnitude + 0x400) >> 15;
		out = (Floats)(finite | inf_or_nan * 0x7f800000 | (low_halves & 0x8000) << 16);
	}
};

template <class Type, size_t COLUMNS>
inline void unpack(float (&out)[2][K / 2][COLUMNS], const uint32_t (&in)[K / 2][COLUMNS])
{
	for (unsigned half = 0; half < 2; half++) {
		for (unsigned pair = 0; pair < K / 2; pair += M / COLUMNS) {
			Words words;
			Floats floats;
			memcpy(&words, in[pair], sizeof words);
			Type::widen(floats, words >> 16 * half);
			memcpy(out[half][pair], &floats, sizeof floats);
		}
	}
}

/* Products of 16-bit values are exact in F32, so a fused multiply-add gives the same bits as a separate one. */
template <class Type>
__attribute__((always_inline)) inline void multiply(float (&product)[N][M], const Operands &operands)
{
	alignas(Floats) float a[2][K / 2][M], b[2][K / 2][N];
	float sum[N][M] = {};

	unpack<Type>(a, operands.a);
	unpack<Type>(b, operands.b);
	for (unsigned k = 0; k < K; k++)
#pragma GCC unroll 8
		for (unsigned n = 0; n < N; n++)
#pragma omp simd
			for (unsigned m = 0; m < M; m++)
				sum[n][m] += a[k % 2][k / 2][m] * b[k % 2][k / 2][n];
	memcpy(product, sum, sizeof sum);
}

template <auto PRODUCT>
inline void mma(const char *name, float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int line)
{
	Mailbox &box = mailboxes[this_warp()];
	const size_t group = this_lane() / QUAD, pair = this_lane() % QUAD;

	place_a(box.operands, a);
	box.operands.b[pair][group] = b0;
	box.operands.b[pair + QUAD][group] = b1;
	meet_warp(name, line, [&] { PRODUCT(box.product, box.operands); });
	add_product(d, box.product);
}

void require_all_lanes(uint32_t mask)
{
	if (mask != ALL_LANES)
		fail(Fault::UNSUPPORTED, "mask %#x: only whole warps are emulated", mask);
}

/* A double holds a subnormal BF16 as a normal number, which spares the processor its slow path. */
double high_half(uint32_t word)
{
	float value;

	word &= 0xffff0000;
	memcpy(&value, &word, sizeof value);
	return value;
}

uint32_t exact_fma_of_high_halves(uint32_t a, uint32_t b, uint32_t c)
{
	constexpr double LEAST_NORMAL = 0x1p-126, LEAST = 0x1p-133;
	const double sum = high_half(a) * high_half(b) + high_half(c);
	const double exact = std::abs(sum) < LEAST_NORMAL ? std::nearbyint(sum / LEAST) * LEAST : sum;
	const auto result = static_cast<float>(exact);
	uint32_t word;

	memcpy(&word, &result, sizeof word);
	if (std::isfinite(result) && high_half(word) != exact)
		fail(Fault::UNSUPPORTED, "fma.bf16x2 would have to round %a", exact);
	return word;
}

VECTORISED void vector_product(float (&product)[N][M], const Operands &operands, bool f16)
{
	f16 ? multiply<F16>(product, operands) : multiply<Bf16>(product, operands);
}

} // namespace

void product_bf16(float (&product)[N][M], const Operands &operands)
{
	vector_product(product, operands, false);
}

void product_f16(float (&product)[N][M], const Operands &operands)
{
	vector_product(product, operands, true);
}

/* Every code is a value of F16, whose exponent has a bias 8 larger. The order along K does not matter to a product. */
void product_e4m3(float (&product)[N][M], const Operands &operands)
{
	alignas(64) float halves[2][N][M];
	Operands wide;

	for (unsigned half = 0; half < 2; half++) {
		auto widen = [=](uint32_t word) {
			const uint32_t codes = word >> 8 * half, magnitudes = codes & 0x007f007f;
			const uint32_t nans = (magnitudes + 0x00010001) & 0x00800080;

			return (codes & 0x00800080) << 8 | (magnitudes | nans) << 7;
		};

		for (unsigned k = 0; k < K / 2; k++) {
			std::transform(operands.a[k], operands.a[k] + M, wide.a[k], widen);
			std::transform(operands.b[k], operands.b[k] + N, wide.b[k], widen);
		}
		product_f16(halves[half], wide);
	}
	for (unsigned n = 0; n < N; n++)
		for (unsigned m = 0; m < M; m++)
			product[n][m] = (halves[0][n][m] + halves[1][n][m]) * 0x1p16F;
}

uint32_t exact_fma_bf16x2(uint32_t a, uint32_t b, uint32_t c)
{
	return exact_fma_of_high_halves(a, b, c) | exact_fma_of_high_halves(a << 16, b << 16, c << 16) >> 16;
}

void sync_warp(uint32_t mask, int line)
{
	require_all_lanes(mask);
	meet_warp("__syncwarp", line, [] {
		block.warps[this_warp()].synced_at = ++block.clock;
		if (block.in_groups)
			order_meet(this_warp() * WARP_SIZE, WARP_SIZE);
	});
}

const uint64_t *exchange(uint32_t mask, uint64_t value, int line)
{
	Mailbox &box = mailboxes[this_warp()];

	require_all_lanes(mask);
	box.values_in.of_lane[this_lane()] = value;
	meet_warp("a shuffle or vote", line, [&] { box.values_out = box.values_in; });
	return box.values_out.of_lane;
}

void load_matrices(uint32_t (&r)[4], uint32_t shared, int line)
{
	constexpr size_t ROWS = 8;
	Mailbox &box = mailboxes[this_warp()];
	const size_t lane = this_lane();

	memcpy(box.rows_in.words[lane], read_shared_chunk(shared), CHUNK_BYTES);
	meet_warp("ldmatrix", line, [&] { box.rows_out = box.rows_in; });
	for (size_t matrix = 0; matrix < 4; matrix++)
		r[matrix] = box.rows_out.words[matrix * ROWS + lane / QUAD][lane % QUAD];
}

void multiply_bf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int line)
{
	mma<product_bf16>("mma.bf16", d, a, b0, b1, line);
}

void multiply_f16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int line)
{
	mma<product_f16>("mma.f16", d, a, b0, b1, line);
}

} // namespace gpusim
