/* The kernels, written once over the compiler's vector types. A family's file defines these, includes this, and
 * supplies the functions that vector.h declares:
 *
 *     FAMILY, LANES
 *     SUM_REGISTERS	how many a tile's sums may take
 *     WIDEN_ROWS	from how many rows a chunk is widened to F32 once, rather than in each tile
 *     BF16_DOT		the name of an instruction that adds two products of BF16, if there may be one
 *     STREAM_LEAD_BYTES	see gemm.h
 */
#pragma once

#include "kernels/cpu/simd/gemm.h"
#include "kernels/cpu/simd/low_rank.h"
#include "kernels/cpu/simd/rowwise.h"
#if LANES == 16
#include "kernels/cpu/simd/direct.h"
#endif

static void run_gemm(const struct gemm *gemm)
{
#if LANES == 16
	if (suits_direct_gemm(gemm)) {
		run_direct_gemm(gemm);
		return;
	}
#endif
	run_tiled_gemm(gemm);
}

const struct family FAMILY = {
	.lanes = LANES,
	.panel_width = PANEL_WIDTH,
	.gemm = run_gemm,
	.multiply_by_a = multiply_by_a,
	.add_product_of_b = add_product_of_b,
	.activate = activate,
	.round = round_row,
	.round_to_bytes = round_to_bytes,
	.round_to_bf16 = round_to_bf16,
	.combine = combine,
};
