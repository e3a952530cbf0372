/* Modules and launches. The image is not run: a name leads to the kernel of that name that was built for the CPU. */
#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "tests/gpusim/driver/driver.h"

namespace gpusim
{
namespace
{

constexpr uint32_t FATBIN_MAGIC = 0xba55ed50;

struct Function {
	const Kernel *kernel;
	size_t max_shared_bytes;
};

struct Module {
	std::map<const Kernel *, CUfunction> functions;
};

struct Code {
	Handles<CUmodule, Module> modules;
	Handles<CUfunction, Function> functions;
	uint64_t launches = 0;
};

Code &code()
{
	return the<Code>();
}

CUresult result_of(Fault fault)
{
	switch (fault) {
	case Fault::NONE:
		return CUDA_SUCCESS;
	case Fault::OUT_OF_BOUNDS:
		return CUDA_ERROR_ILLEGAL_ADDRESS;
	case Fault::MISALIGNED:
		return CUDA_ERROR_MISALIGNED_ADDRESS;
	default:
		return CUDA_ERROR_LAUNCH_FAILED;
	}
}

Operation run_later(Launch launch, const void *parameter)
{
	const uint64_t seed = knob("GPUSIM_SEED", 1);
	const auto *first = static_cast<const uint8_t *>(parameter);
	std::vector<uint8_t> copied(first, first + launch.kernel->parameter_size);

	launch.seed = (seed << 32) + code().launches++;
	if (const Breakage breakage = breakage_of(launch.kernel->name); breakage != Breakage::NONE)
		return { [=](AddressSpace &) {
				return breakage == Breakage::FAULT ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
			},
			 [=] { return breakage != Breakage::HANG; } };
	return { [=](AddressSpace &memory) mutable {
		launch.parameter = copied.data();
		Outcome outcome = run(launch, memory);
		if (outcome.fault != Fault::NONE)
			fprintf(stderr, "gpusim (GPUSIM_SEED=%" PRIu64 "): %s\n", seed, outcome.report.c_str());
		if (outcome.refilled)
			trace("wrapped", launch.kernel->name);
		return result_of(outcome.fault);
	} };
}

} // namespace

void reset_modules()
{
	code().modules.objects.clear();
	code().functions.objects.clear();
}

CUresult api::ModuleLoadData(CUmodule *ret, const void *image)
{
	if (!image)
		return CUDA_ERROR_INVALID_VALUE;
	if (memcmp(image, &FATBIN_MAGIC, sizeof FATBIN_MAGIC) != 0)
		return CUDA_ERROR_INVALID_IMAGE;
	*ret = code().modules.add(std::make_shared<Module>());
	return CUDA_SUCCESS;
}

CUresult api::ModuleUnload(CUmodule handle)
{
	auto module = code().modules.find(handle);

	if (!module)
		return CUDA_ERROR_INVALID_HANDLE;
	for (const auto &[kernel, function] : module->functions)
		code().functions.objects.erase(function);
	code().modules.objects.erase(handle);
	return CUDA_SUCCESS;
}

CUresult api::ModuleGetFunction(CUfunction *ret, CUmodule handle, const char *name)
{
	auto module = code().modules.find(handle);
	const Kernel *kernel = find_kernel(name);

	if (!module)
		return CUDA_ERROR_INVALID_HANDLE;
	if (!kernel)
		return CUDA_ERROR_NOT_FOUND;
	CUfunction &function = module->functions[kernel];
	if (!function)
		function = code().functions.add(std::make_shared<Function>(Function{ kernel, DEFAULT_SHARED_BYTES }));
	*ret = function;
	return CUDA_SUCCESS;
}

CUresult api::FuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value)
{
	auto function = code().functions.find(handle);

	if (!function)
		return CUDA_ERROR_INVALID_HANDLE;
	if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT && value >= -1 && value <= 100)
		return CUDA_SUCCESS;
	if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || size_t(value) > shared_bytes_limit())
		return CUDA_ERROR_INVALID_VALUE;
	function->max_shared_bytes = value;
	return CUDA_SUCCESS;
}

CUresult api::FuncGetAttribute(int *ret, CUfunction_attribute attribute, CUfunction handle)
{
	if (!code().functions.find(handle))
		return CUDA_ERROR_INVALID_HANDLE;
	*ret = int(knob("GPUSIM_PTX", is_hopper() ? 90 : 80));
	return attribute == CU_FUNC_ATTRIBUTE_PTX_VERSION ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult api::LaunchKernelEx(const CUlaunchConfig *config, CUfunction handle, void **parameters, void **extra)
{
	auto function = code().functions.find(handle);

	if (!function)
		return CUDA_ERROR_INVALID_HANDLE;
	if (config->blockDimY > 1 || config->blockDimZ > 1 || extra)
		return CUDA_ERROR_NOT_SUPPORTED;

	Launch launch = { function->kernel,
			  nullptr,
			  { config->gridDimX, config->gridDimY, config->gridDimZ },
			  config->blockDimX * config->blockDimY * config->blockDimZ,
			  config->sharedMemBytes,
			  0 };
	for (unsigned i = 0; i < config->numAttrs; i++) {
		if (config->attrs[i].id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION || !is_hopper())
			return CUDA_ERROR_NOT_SUPPORTED;
		launch.chained = config->attrs[i].value.programmaticStreamSerializationAllowed;
	}
	if (!within_limits(launch) || launch.shared_bytes > function->max_shared_bytes || !parameters || !parameters[0])
		return CUDA_ERROR_INVALID_VALUE;
	return enqueue(config->hStream, run_later(launch, parameters[0]));
}

CUresult api::LaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
			   unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream,
			   void **parameters, void **extra)
{
	const CUlaunchConfig config = { grid_x,	 grid_y,       grid_z, block_x, block_y,
					block_z, shared_bytes, stream, nullptr, 0 };

	return LaunchKernelEx(&config, handle, parameters, extra);
}

} // namespace gpusim
