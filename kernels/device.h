/* A device is the CPU or one GPU, as a place for memory: the daemon's own, and the buffers and events of clients. It
 * knows nothing of layers. Every function may be called from any thread at any time, and all but event_ready() may
 * block. -ENOTRECOVERABLE from any of them means that the device is lost to this process. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/error.h"

#define IPC_HANDLE_SIZE 64
#define DEVICE_UUID_SIZE 16

/* A zeroed struct stands for no memory. */
struct memory {
	uint64_t address; /* Address of the memory, as the device's kernels see it. */
	uint64_t size;
	enum memory_kind {
		MEMORY_HOST, /* Host memory that was given to share_host(). */
		MEMORY_CUDA_IPC,
		MEMORY_CUDA_VMM,
		MEMORY_OWN,	   /* Memory from allocate(). */
		MEMORY_OWN_HOST,   /* Memory from allocate_host(). */
		MEMORY_OWN_SHARED, /* Memory from allocate() that other processes can map; `origin` is its descriptor.
				    */
	} kind;
	void *host;	 /* Address of the memory, as the CPU sees it; NULL for memory on a GPU. */
	uint64_t origin; /* Private value that the device needs in release(). */
};

/* A copy between rows in a device's memory, which may have gaps between them, and packed rows in the host's. */
struct row_copy {
	uint64_t address, stride;
	char *host;
	uint64_t row_bytes;
	uint32_t rows;
};

enum copy_direction {
	COPY_TO_HOST,
	COPY_FROM_HOST,
};

struct device_event;

struct device {
	const struct device_ops *ops;
	char name[16]; /* Either "cpu" or "cuda:N". */
	bool is_gpu;
	uint32_t ordinal;		/* The GPU's number; 0 for the CPU. */
	uint8_t uuid[DEVICE_UUID_SIZE]; /* The GPU's UUID; all zero for the CPU. */

	/* Unless this is 0, give share_host() a large buffer in pieces of this size, so that no call takes long. Pieces
	 * that are adjacent get adjacent addresses, and each is released by itself. */
	uint64_t host_piece_bytes;
};

/* Every entry is filled. The CPU answers those that need a GPU with -ENOTSUP. */
struct device_ops {
	int (*allocate)(struct device *device, uint64_t size, struct memory *ret, struct error *err);
	/* Allocates host memory that this device can address, and that every GPU can copy to and from. */
	int (*allocate_host)(struct device *device, uint64_t size, struct memory *ret, struct error *err);
	/* Lets the device address the caller's host memory. */
	int (*share_host)(struct device *device, void *data, uint64_t size, struct memory *ret, struct error *err);
	/* Opens `size` bytes at `offset` in the allocation of another process that the handle names. */
	int (*import_ipc)(struct device *device, const uint8_t handle[IPC_HANDLE_SIZE], uint64_t offset, uint64_t size,
			  struct memory *ret, struct error *err);
	/* Makes at least `size` zeroed bytes. The caller owns *ret_fd, by which another process can map them. */
	int (*create_vmm)(struct device *device, uint64_t size, struct memory *ret, int *ret_fd, struct error *err);
	/* Releases memory from any of the functions above. It accepts a zeroed struct. */
	void (*release)(struct device *device, const struct memory *memory);

	/* Returns when the rows have been copied. It does not wait for the batches that the device is running. */
	int (*copy_rows)(struct device *device, enum copy_direction direction, const struct row_copy *copies, size_t n,
			 struct error *err);

	int (*event_open)(struct device *device, const uint8_t handle[IPC_HANDLE_SIZE], struct device_event **ret,
			  struct error *err);
	/* Returns 1 if the event's latest record has completed, and 0 if it has not. */
	int (*event_ready)(struct device *device, struct device_event *event, struct error *err);
	void (*event_close)(struct device *device, struct device_event *event);
};

/* The CPU needs no opening. A GPU is opened and closed with its back end. The second differs only in that its
 * allocate() gives MEMORY_OWN_SHARED. */
extern struct device cpu_device, cpu_sharing_device;
