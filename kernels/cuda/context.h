/* A context on the GPU: its own streams and scratch memory. */
#pragma once

#include "kernels/cuda/device.h"

int cuda_context_open(struct gpu_device *device, struct context **ret, struct error *err);
