/* The CPU as a device. It addresses host memory where it is, and has no handles or events to open. */
#include "kernels/device.h"

#include "kernels/cpu/pages.h"

static int allocate(struct device *device, uint64_t size, struct memory *ret, struct error *err)
{
	return pages_map(size, ret, err);
}

static int allocate_shared(struct device *device, uint64_t size, struct memory *ret, struct error *err)
{
	return pages_map_shared(size, ret, err);
}

static int share_host(struct device *device, void *data, uint64_t size, struct memory *ret, struct error *err)
{
	*ret = (struct memory){ (uintptr_t)data, size, MEMORY_HOST, data };
	return 0;
}

static void release(struct device *device, const struct memory *memory)
{
	pages_unmap(memory);
}

static int copy_rows(struct device *device, enum copy_direction direction, const struct row_copy *copies, size_t n,
		     struct error *err)
{
	for (const struct row_copy *copy = copies; copy < copies + n; copy++) {
		for (uint64_t row = 0; row < copy->rows; row++) {
			char *spread = (char *)(uintptr_t)(copy->address + row * copy->stride);
			char *packed = copy->host + row * copy->row_bytes;

			if (direction == COPY_TO_HOST)
				memcpy(packed, spread, copy->row_bytes);
			else
				memcpy(spread, packed, copy->row_bytes);
		}
	}
	return 0;
}

static int refuse(struct error *err)
{
	return error_set(err, -ENOTSUP, "the CPU takes no CUDA memory or events");
}

static int import_ipc(struct device *device, const uint8_t handle[IPC_HANDLE_SIZE], uint64_t offset, uint64_t size,
		      struct memory *ret, struct error *err)
{
	return refuse(err);
}

static int create_vmm(struct device *device, uint64_t size, struct memory *ret, int *ret_fd, struct error *err)
{
	return refuse(err);
}

static int event_open(struct device *device, const uint8_t handle[IPC_HANDLE_SIZE], struct device_event **ret,
		      struct error *err)
{
	return refuse(err);
}

static int event_ready(struct device *device, struct device_event *event, struct error *err)
{
	return refuse(err);
}

static void event_close(struct device *device, struct device_event *event)
{
}

#define CPU_DEVICE_OPS(own)                                                                                            \
	{                                                                                                              \
		own, allocate, share_host, import_ipc, create_vmm, release, copy_rows, event_open, event_ready,        \
			event_close                                                                                    \
	}

static const struct device_ops private_ops = CPU_DEVICE_OPS(allocate), sharing_ops = CPU_DEVICE_OPS(allocate_shared);

struct device cpu_device = { &private_ops, "cpu" }, cpu_sharing_device = { &sharing_ops, "cpu" };
