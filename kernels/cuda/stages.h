/* The launches of one batch, in order. */
#pragma once

#include "kernels/cuda/launches.h"

/* `stages` are flags of enum batch_stage. */
void launch_stages(struct cuda_batch *b, unsigned stages);
