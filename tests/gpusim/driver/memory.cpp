/* Device allocations, their IPC handles, pinned host memory and copies. */
#include <algorithm>
#include <cstring>
#include <sys/mman.h>

#include "tests/gpusim/driver/memory.h"

namespace gpusim
{
namespace
{

constexpr size_t ALLOCATION_ALIGNMENT = 256;

uintptr_t address_of(const void *pointer)
{
	return reinterpret_cast<uintptr_t>(pointer);
}

void *pointer_to(uintptr_t address)
{
	return reinterpret_cast<void *>(address);
}

bool on_host(const Region &region)
{
	return region.kind == Region::PINNED || region.kind == Region::REGISTERED;
}

/* Maps `file` so that the region ends as near to a guard page as its alignment allows. */
bool map_file(Region &region, const Fd &file, size_t size)
{
	const size_t pages = round_up(size, page_size());

	region.reservation = Reservation::make(pages, page_size());
	if (!file || !region.reservation)
		return false;
	uintptr_t begin = region.reservation->usable.begin;
	region.range = { begin + pages - round_up(size, ALLOCATION_ALIGNMENT), size, !on_host(region) };
	return mmap(pointer_to(begin), pages, on_host(region) ? PROT_READ | PROT_WRITE : PROT_NONE,
		    MAP_SHARED | MAP_FIXED, file.get(), 0) != MAP_FAILED;
}

/* A copy's host side is all pinned or all pageable. */
CUresult check_copy(CUdeviceptr device, const void *host, size_t bytes, bool &ret_pinned)
{
	const Region *region = find_region(address_of(host), bytes);

	ret_pinned = region && on_host(*region);
	if (!host || !find_accessible(device, bytes) || (!ret_pinned && overlaps_region(address_of(host), bytes)))
		return CUDA_ERROR_INVALID_VALUE;
	return CUDA_SUCCESS;
}

Operation copy(void *to, const void *from, CUdeviceptr device, size_t bytes, std::shared_ptr<void> staging = nullptr)
{
	return { [=, staging = std::move(staging)](AddressSpace &memory) {
		CUresult result = (device == address_of(to) ? reach_to_write : reach)(memory, device, bytes);
		if (result == CUDA_SUCCESS)
			memcpy(to, from, bytes);
		return result;
	} };
}

} // namespace

CUresult api::MemAlloc(CUdeviceptr *ret, size_t size)
{
	Region region = { Region::ALLOCATED, {}, nullptr, Charge::take(size) };

	if (!size)
		return CUDA_ERROR_INVALID_VALUE;
	if (!region.charge)
		return CUDA_ERROR_OUT_OF_MEMORY;
	region.file = create_poisoned_file("gpusim-memory", round_up(size, page_size()));
	if (!map_file(region, region.file, size))
		return CUDA_ERROR_OUT_OF_MEMORY;
	region.ticket = Ticket::issue(Ticket::MEMORY, region.file, size);
	*ret = region.range.begin;
	add_region(std::move(region));
	return CUDA_SUCCESS;
}

CUresult api::MemFree(CUdeviceptr address)
{
	return address ? free_region(address, Region::ALLOCATED) : CUDA_SUCCESS;
}

CUresult api::MemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
	const Region *region = find_region(address);

	if (!region)
		return CUDA_ERROR_NOT_FOUND;
	if (base)
		*base = region->range.begin;
	if (size)
		*size = region->range.size;
	return CUDA_SUCCESS;
}

CUresult api::PointerGetAttribute(void *ret, CUpointer_attribute attribute, CUdeviceptr address)
{
	const Region *region = find_region(address);
	auto answer = [ret](auto value) {
		memcpy(ret, &value, sizeof value);
		return CUDA_SUCCESS;
	};

	if (!region)
		return CUDA_ERROR_INVALID_VALUE;
	switch (attribute) {
	case CU_POINTER_ATTRIBUTE_CONTEXT:
		return answer(address_of(region->kind == Region::VMM ? nullptr : primary_context()));
	case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
		return answer(on_host(*region) ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
	case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
		return answer(address);
	case CU_POINTER_ATTRIBUTE_HOST_POINTER:
		return on_host(*region) ? answer(address) : CUDA_ERROR_INVALID_VALUE;
	case CU_POINTER_ATTRIBUTE_IS_MANAGED:
	case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
		return answer(0);
	case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
		return answer(int{ region->kind == Region::ALLOCATED });
	case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
		return answer(region->range.begin);
	case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
		return answer(region->range.size);
	default:
		return CUDA_ERROR_NOT_SUPPORTED;
	}
}

/* Like a real driver, this takes an interior pointer and silently exports the base. */
CUresult api::IpcGetMemHandle(CUipcMemHandle *ret, CUdeviceptr address)
{
	const Region *region = find_region(address);

	if (!region || region->kind != Region::ALLOCATED)
		return CUDA_ERROR_INVALID_VALUE;
	memcpy(ret, &region->ticket, sizeof *ret);
	return CUDA_SUCCESS;
}

CUresult api::IpcOpenMemHandle(CUdeviceptr *ret, CUipcMemHandle handle, unsigned flags)
{
	if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
		return CUDA_ERROR_INVALID_VALUE;
	for (auto &[base, open] : regions()) {
		if (open.kind == Region::IMPORTED && memcmp(&open.ticket, &handle, sizeof handle) == 0) {
			open.opens++;
			*ret = base;
			return CUDA_SUCCESS;
		}
	}

	Region region = { Region::IMPORTED, {} };
	Fd file;
	memcpy(&region.ticket, &handle, sizeof handle);
	if (CUresult result = region.ticket.redeem(Ticket::MEMORY, file))
		return result;
	region.charge = Charge::take(region.ticket.size);
	if (!region.charge || !map_file(region, file, region.ticket.size))
		return CUDA_ERROR_OUT_OF_MEMORY;
	*ret = region.range.begin;
	add_region(std::move(region));
	return CUDA_SUCCESS;
}

CUresult api::IpcCloseMemHandle(CUdeviceptr address)
{
	return free_region(address, Region::IMPORTED);
}

CUresult api::MemHostAlloc(void **ret, size_t size, unsigned flags)
{
	Region region = { Region::PINNED, {} };

	if (!size || flags & ~(CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED))
		return CUDA_ERROR_INVALID_VALUE;
	if (size > DEVICE_BYTES ||
	    !map_file(region, create_poisoned_file("gpusim-pinned", round_up(size, page_size())), size))
		return CUDA_ERROR_OUT_OF_MEMORY;
	*ret = pointer_to(region.range.begin);
	add_region(std::move(region));
	return CUDA_SUCCESS;
}

CUresult api::MemFreeHost(void *pointer)
{
	return pointer ? free_region(address_of(pointer), Region::PINNED) : CUDA_SUCCESS;
}

CUresult api::MemHostRegister(void *pointer, size_t size, unsigned flags)
{
	const uintptr_t address = address_of(pointer), slack = address % page_size();

	if (!size || size > ~address ||
	    flags & ~(CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP | CU_MEMHOSTREGISTER_READ_ONLY))
		return CUDA_ERROR_INVALID_VALUE;
	if (overlaps_region(address, size))
		return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
	if (msync(pointer_to(address - slack), size + slack, MS_ASYNC) < 0) /* not all mapped */
		return CUDA_ERROR_INVALID_VALUE;
	add_region({ Region::REGISTERED, { address, size, false, !(flags & CU_MEMHOSTREGISTER_READ_ONLY) } });
	return CUDA_SUCCESS;
}

CUresult api::MemHostUnregister(void *pointer)
{
	if (!find_base(address_of(pointer), Region::REGISTERED))
		return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
	return free_region(address_of(pointer), Region::REGISTERED);
}

CUresult api::MemHostGetDevicePointer(CUdeviceptr *ret, void *pointer, unsigned flags)
{
	const Region *region = find_region(address_of(pointer));

	if (flags || !region || !on_host(*region))
		return CUDA_ERROR_INVALID_VALUE;
	*ret = address_of(pointer);
	return CUDA_SUCCESS;
}

/* Pageable memory is read before the call returns; pinned memory only when the stream gets there. */
CUresult api::MemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream)
{
	bool pinned;

	if (!bytes)
		return CUDA_SUCCESS;
	if (CUresult result = check_copy(to, from, bytes, pinned))
		return result;
	if (pinned)
		return enqueue(stream, copy(pointer_to(to), from, to, bytes));
	if (CUresult result = refuse_capture(stream))
		return result;

	const auto *first = static_cast<const uint8_t *>(from);
	auto staging = std::make_shared<std::vector<uint8_t>>(first, first + bytes);
	return enqueue(stream, copy(pointer_to(to), staging->data(), to, bytes, staging));
}

/* A copy to pageable memory is not asynchronous. */
CUresult api::MemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream)
{
	bool pinned;

	if (!bytes)
		return CUDA_SUCCESS;
	if (CUresult result = check_copy(from, to, bytes, pinned))
		return result;
	if (CUresult result = enqueue(stream, copy(to, pointer_to(from), from, bytes)))
		return result;
	return pinned ? CUDA_SUCCESS : StreamSynchronize(stream);
}

CUresult api::MemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)
{
	auto move = [=](AddressSpace &memory) {
		CUresult result = reach(memory, from, bytes);
		return result ? result : copy(pointer_to(to), pointer_to(from), to, bytes).run(memory);
	};

	if (!bytes)
		return CUDA_SUCCESS;
	return find_accessible(to, bytes) && find_accessible(from, bytes) ? enqueue(stream, { move })
									  : CUDA_ERROR_INVALID_VALUE;
}

/* Pageable memory is not modelled. */
CUresult api::MemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)
{
	return MemcpyDtoDAsync(to, from, bytes, stream);
}

CUresult api::MemsetD32Async(CUdeviceptr address, unsigned value, size_t count, CUstream stream)
{
	auto fill = [=](AddressSpace &memory) {
		CUresult result = reach_to_write(memory, address, count * sizeof value);
		if (result == CUDA_SUCCESS)
			std::fill_n(static_cast<unsigned *>(pointer_to(address)), count, value);
		return result;
	};

	if (address % sizeof value || !find_accessible(address, count * sizeof value))
		return CUDA_ERROR_INVALID_VALUE;
	return enqueue(stream, { fill });
}

CUresult api::MemsetD2D8Async(CUdeviceptr address, size_t pitch, unsigned char value, size_t width, size_t height,
			      CUstream stream)
{
	const size_t bytes = (height - 1) * pitch + width;
	auto fill = [=](AddressSpace &memory) {
		CUresult result = reach_to_write(memory, address, bytes);
		for (size_t row = 0; result == CUDA_SUCCESS && row < height; row++)
			memset(pointer_to(address + row * pitch), value, width);
		return result;
	};

	if (!width || !height)
		return CUDA_SUCCESS;
	return pitch >= width && find_accessible(address, bytes) ? enqueue(stream, { fill }) : CUDA_ERROR_INVALID_VALUE;
}

CUresult api::MemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream)
{
	return MemsetD2D8Async(address, bytes, value, bytes, 1, stream);
}

} // namespace gpusim
