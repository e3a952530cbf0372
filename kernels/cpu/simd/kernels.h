/* The kernels, written once over the compiler's vector types. A family's file defines these, includes this, and
 * supplies the functions that vector.h and dot.h declare:
 *
 *     FAMILY, FAMILY_NAME, LANES
 *     SUM_REGISTERS	how many a tile's sums may take
 *     DOT_REGISTERS	the same for dot products, or 0 for none
 *     WIDEN_ROWS	from how many rows a chunk is widened to F32 once, rather than in each tile
 *     STREAM_LEAD_BYTES	see gemm.h
 */
#pragma once

#include "kernels/cpu/simd/gemm.h"
#include "kernels/cpu/simd/rowwise.h"

const struct family FAMILY = {
	.name = FAMILY_NAME,
	.lanes = LANES,
	.panel_width = PANEL_WIDTH,
	.gemm = run_gemm,
	.activate = activate,
	.round = round_row,
	.round_to_bytes = DOT_REGISTERS ? round_to_bytes : NULL,
	.combine = combine,
};
