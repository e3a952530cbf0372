/* A context on the GPU: its own streams, and scratch memory that it shares with its twin. */
#pragma once

#include "kernels/cuda/device.h"

/* This is backend_ops.open_context(). */
int cuda_context_open(struct backend *backend, struct context **ret, struct error *err);
