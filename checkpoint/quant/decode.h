/* Turns quantized matrices into floats, for the few that are not multiplied as they are stored. */
#pragma once

#include "kernels/matrices.h"

/* Presents a stack in F32, with each matrix's input_scale and input_order folded in. The stack must outlive the result.
 * Every matrix of it is quantized, in a format of safetensors files. */
struct matrices decoded_view(const struct matrices *stored);
