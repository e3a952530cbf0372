/* The driver and the GPUs, as this process sees them. */
#include "client/moectl/doctor.h"
#include "common/nvidia.h"
#include "proto/uuid.h"

/* Host buffers work without a driver, and on most machines there is none to find. */
static void find_no_driver(struct examination *examination, const char *reason)
{
	struct nvidia_fault fault;

	if (nvidia_diagnose("", &fault) || *examination->daemon_gpu)
		add_finding(examination, "driver", SEVERITY_WARNING,
			    HAVE_CUDA ? fault.remedy : "build moed where nvcc is installed", "%s%s%s", fault.cause,
			    *fault.cause ? "; " : "", reason);
	else
		add_ok(examination, "driver", "not needed, as no NVIDIA GPU shows here (%s)", reason);
}

#if HAVE_CUDA

#include "common/cuda_driver.h"

static int attribute(CUdevice device, CUdevice_attribute which)
{
	int value = 0;

	cu.DeviceGetAttribute(&value, which, device);
	return value;
}

static void examine_gpu(struct examination *examination, int ordinal)
{
	struct error err;
	CUdevice device;
	CUuuid uuid;
	char name[80], check[24];

	snprintf(check, sizeof check, "cuda:%d", ordinal);
	if (CUDA_CALL(&err, DeviceGet, &device, ordinal) < 0 ||
	    CUDA_CALL(&err, DeviceGetName, name, sizeof name, device) < 0 ||
	    CUDA_CALL(&err, DeviceGetUuid, &uuid, device) < 0) {
		add_finding(examination, check, SEVERITY_PROBLEM, "see `nvidia-smi` and the kernel's log", "%s",
			    err.message);
		return;
	}

	struct uuid_text id = uuid_format((const uint8_t *)uuid.bytes);
	int major = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
	bool mps = attribute(device, CU_DEVICE_ATTRIBUTE_MPS_ENABLED);
	bool shared = mps || attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE) == CU_COMPUTEMODE_DEFAULT;
	bool vmm = attribute(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
	const char *remedy = major < 8 ? "moed needs compute capability 8.0; use another GPU, or `device = cpu`"
			     : !shared ? "only one process may use it; run `sudo nvidia-smi -c DEFAULT`, or MPS"
			     : !vmm    ? "use CUDA IPC or host buffers"
				       : NULL;

	add_finding(examination, check, remedy ? SEVERITY_WARNING : SEVERITY_OK, remedy,
		    "%s, compute capability %d.%d, %s%s; VMM %s, IPC events %s, MPS %s", name, major,
		    attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR), id.text,
		    strcmp(id.text, examination->daemon_gpu) == 0 ? ", the daemon's" : "", vmm ? "yes" : "no",
		    attribute(device, CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED) ? "yes" : "no", mps ? "on" : "off");
}

void examine_gpus(struct examination *examination)
{
	int version, count;
	struct error err;

	if (cuda_driver_load(&err) < 0 || CUDA_CALL(&err, DriverGetVersion, &version) < 0 ||
	    CUDA_CALL(&err, DeviceGetCount, &count) < 0) {
		find_no_driver(examination, err.message);
		return;
	}
	if (count == 0) {
		find_no_driver(examination, "the CUDA driver shows no GPU");
		return;
	}

	bool old = version / 1000 < CUDA_VERSION / 1000;
	add_finding(examination, "driver", old ? SEVERITY_PROBLEM : SEVERITY_OK,
		    old ? "upgrade the driver, or build moed with an older toolkit" : NULL,
		    "it is for CUDA %d.%d, and moed was built with %d.%d", version / 1000, version % 1000 / 10,
		    CUDA_VERSION / 1000, CUDA_VERSION % 1000 / 10);
	for (int ordinal = 0; ordinal < count; ordinal++)
		examine_gpu(examination, ordinal);
}

#else

void examine_gpus(struct examination *examination)
{
	find_no_driver(examination, "this build has no CUDA");
}

#endif
