/* All kernels as one module, since nvcc makes a fatbin from a single source. */
#include "kernels/cuda/gemm.cu"
#include "kernels/cuda/route.cu"
#include "kernels/cuda/rows.cu"
#include "kernels/cuda/shrink.cu"
#include "kernels/cuda/transform.cu"
