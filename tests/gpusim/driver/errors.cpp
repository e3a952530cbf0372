#include "tests/gpusim/driver/driver.h"

namespace gpusim
{
namespace
{

struct Error {
	CUresult code;
	const char *name, *text;
};

#define ERROR(name, text)                                                                                              \
	{                                                                                                              \
		CUDA_ERROR_##name, "CUDA_ERROR_" #name, text                                                           \
	}

const Error errors[] = {
	{ CUDA_SUCCESS, "CUDA_SUCCESS", "no error" },
	ERROR(INVALID_VALUE, "invalid argument"),
	ERROR(OUT_OF_MEMORY, "out of memory"),
	ERROR(NOT_INITIALIZED, "the driver is not initialised in this process"),
	ERROR(NO_DEVICE, "no CUDA-capable device is detected"),
	ERROR(INVALID_DEVICE, "invalid device ordinal"),
	ERROR(INVALID_IMAGE, "invalid kernel image"),
	ERROR(INVALID_CONTEXT, "invalid device context"),
	ERROR(MAP_FAILED, "mapping failed"),
	ERROR(NO_BINARY_FOR_GPU, "no kernel image for this device"),
	ERROR(ECC_UNCORRECTABLE, "uncorrectable ECC error"),
	ERROR(OPERATING_SYSTEM, "a system call failed"),
	ERROR(INVALID_HANDLE, "invalid resource handle"),
	ERROR(NOT_FOUND, "named symbol not found"),
	ERROR(NOT_READY, "device not ready"),
	ERROR(ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
	ERROR(LAUNCH_OUT_OF_RESOURCES, "too many resources requested for launch"),
	ERROR(LAUNCH_TIMEOUT, "the launch timed out"),
	ERROR(CONTEXT_IS_DESTROYED, "the context is destroyed"),
	ERROR(HOST_MEMORY_ALREADY_REGISTERED, "part of the memory is already registered"),
	ERROR(HOST_MEMORY_NOT_REGISTERED, "the memory is not registered"),
	ERROR(MISALIGNED_ADDRESS, "misaligned address"),
	ERROR(LAUNCH_FAILED, "unspecified launch failure"),
	ERROR(ILLEGAL_STATE, "the operation is not valid in this state"),
	ERROR(NOT_PERMITTED, "operation not permitted"),
	ERROR(NOT_SUPPORTED, "operation not supported"),
	ERROR(STREAM_CAPTURE_UNSUPPORTED, "the operation is not permitted while a stream is capturing"),
	ERROR(STREAM_CAPTURE_INVALIDATED, "an earlier error has ended the capture"),
	ERROR(UNKNOWN, "unknown error"),
};

CUresult describe(CUresult code, const char *Error::*field, const char **ret)
{
	*ret = nullptr;
	for (const Error &error : errors)
		if (error.code == code)
			*ret = error.*field;
	return *ret ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

} // namespace

CUresult api::GetErrorName(CUresult code, const char **ret)
{
	return describe(code, &Error::name, ret);
}

CUresult api::GetErrorString(CUresult code, const char **ret)
{
	return describe(code, &Error::text, ret);
}

} // namespace gpusim
