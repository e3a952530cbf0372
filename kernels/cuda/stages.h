/* The launches of one batch, in order. */
#pragma once

#include "kernels/cuda/launches.h"

void launch_stages(struct batch *b);
