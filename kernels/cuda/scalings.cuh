/* Chooses a quantized matrix's main loop. scaling_of() in pack.c gives a layout only the scalings that it has here. */
#pragma once

#include "kernels/cuda/gguf.cuh"

template <typename Visit>
DEVICE void with_e2m1_scaling(enum scaling scaling, Visit visit)
{
	if (scaling == SCALING_MXFP4)
		visit(Folded<SCALE_E8M0, false>{});
	else if (scaling == SCALING_NVFP4)
		visit(Folded<SCALE_E4M3, false>{});
	else if (scaling == SCALING_MXFP4_ROUNDED)
		visit(Folded<SCALE_E8M0, true>{});
	else if (scaling == SCALING_NVFP4_ROUNDED)
		visit(Folded<SCALE_E4M3, true>{});
	else
		visit(AnySpans{});
}

template <typename Visit>
DEVICE void with_e4m3_scaling(enum scaling scaling, Visit visit)
{
	if (scaling == SCALING_LONG)
		visit(LongSpans{});
	else if (scaling == SCALING_E8M0)
		visit(SpansOf32<SCALE_E8M0>{});
	else
		visit(AnySpans{});
}

template <typename Visit>
DEVICE void with_integer_scaling(enum scaling scaling, Visit visit)
{
	if (scaling == SCALING_LONG)
		visit(LongSpans{});
	else if (scaling == SCALING_F16)
		visit(SpansOf32<SCALE_F16>{});
	else if (scaling == SCALING_BF16)
		visit(SpansOf32<SCALE_BF16>{});
	else
		visit(AnySpans{});
}

template <typename Visit>
DEVICE void with_gguf_scaling(enum scaling scaling, Visit visit)
{
	if (scaling == SCALING_Q4_K)
		visit(Gguf<0, 2, 2>{});
	else if (scaling == SCALING_Q6_K)
		visit(Gguf<2, 1, 1>{});
	else if (scaling == SCALING_Q5_K)
		visit(Gguf<1, 2, 2>{});
	else if (scaling == SCALING_Q5_0)
		visit(Gguf<1, 2, 1>{});
	else if (scaling == SCALING_IQ4_XS)
		visit(Gguf<NON_LINEAR, 2, 1>{});
	else if (scaling == SCALING_Q3_K)
		visit(Gguf<0, 1, 1>{});
	else if (scaling == SCALING_Q2_K)
		visit(Gguf<0, 1, 2>{});
	else
		visit(Gguf<ANY_CODING, 1, 2>{});
}

/* Calls visit() with the scaling's type. */
template <enum layout LAYOUT, typename Visit>
DEVICE void with_scaling(enum scaling scaling, Visit visit)
{
	if constexpr (LAYOUT == LAYOUT_E2M1)
		with_e2m1_scaling(scaling, visit);
	else if constexpr (LAYOUT == LAYOUT_E4M3)
		with_e4m3_scaling(scaling, visit);
	else if constexpr (LAYOUT == LAYOUT_GGUF)
		with_gguf_scaling(scaling, visit);
	else
		with_integer_scaling(scaling, visit);
}
