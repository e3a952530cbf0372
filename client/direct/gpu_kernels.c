#include "client/direct/gpu_kernels.h"

#include "proto/build_id.h"

__attribute__((visibility("default"))) const struct gpu_kernels moe_cuda_kernels = {
	MOED_BUILD_ID,	       cuda_attach,	  cuda_launcher_open,	     cuda_launcher_close,
	cuda_launcher_reserve, cuda_launcher_run, cuda_launcher_take_record, cuda_launcher_take_bad_id,
};
