#include "kernels/cuda/properties.h"

#include "common/util.h"

#define MIN_MAJOR 8 /* for cp.async and BF16 tensor cores */

static int describe_device(struct gpu_properties *properties, struct error *err)
{
	const struct {
		CUdevice_attribute attribute;
		int *value;
	} queries[] = {
		{ CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &properties->major },
		{ CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &properties->minor },
		{ CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, (int *)&properties->limits.multiprocessors },
		{ CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
		  (int *)&properties->limits.block_shared_bytes },
		{ CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
		  (int *)&properties->limits.multiprocessor_shared_bytes },
		{ CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, (int *)&properties->limits.l2_bytes },
		{ CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, &properties->uses_host_addresses },
	};

	int r = CUDA_CALL(err, DeviceGetName, properties->name, sizeof properties->name, properties->device);
	if (r == 0)
		r = CUDA_CALL(err, DeviceGetUuid, &properties->uuid, properties->device);
	for (size_t i = 0; r == 0 && i < ARRAY_SIZE(queries); i++)
		r = CUDA_CALL(err, DeviceGetAttribute, queries[i].value, queries[i].attribute, properties->device);
	if (r == 0 && properties->major < MIN_MAJOR)
		return error_set(err, -ENODEV, "%s has compute capability %d.%d, but moed needs %d.0 or newer",
				 properties->name, properties->major, properties->minor, MIN_MAJOR);
	return r;
}

int gpu_find(struct gpu_properties *properties, uint32_t ordinal, struct error *err)
{
	int count = 0;

	int r = cuda_driver_load(err);
	if (r == 0)
		r = CUDA_CALL(err, DeviceGetCount, &count);
	if (r == 0 && ordinal >= (uint32_t)count)
		return error_set(err, -ENODEV, "there is no cuda:%u: the number of GPUs is %d", ordinal, count);
	if (r == 0)
		r = CUDA_CALL(err, DeviceGet, &properties->device, (int)ordinal);
	return r < 0 ? r : describe_device(properties, err);
}
