/* libmoe-cuda.so holds the daemon's GPU kernels, as libmoe-cpu.so does the CPU's. */
#pragma once

#include "kernels/cuda/description.h"
#include "kernels/cuda/launcher.h"

#define GPU_KERNELS_FILE "libmoe-cuda.so"
#define GPU_KERNELS_SYMBOL "moe_cuda_kernels"

struct gpu_kernels {
	const char *build;
	__typeof__(cuda_attach) *attach;
	__typeof__(cuda_launcher_open) *open;
	__typeof__(cuda_launcher_close) *close;
	__typeof__(cuda_launcher_reserve) *reserve;
	__typeof__(cuda_launcher_run) *run;
	__typeof__(cuda_launcher_take_record) *take_record;
	__typeof__(cuda_launcher_take_bad_id) *take_bad_id;
};
