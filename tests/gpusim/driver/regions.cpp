#include <cinttypes>
#include <cstdio>
#include <sys/mman.h>

#include "tests/gpusim/driver/memory.h"

namespace gpusim
{

static size_t bytes_in_use[MAX_DEVICES];

std::shared_ptr<Charge> Charge::take(size_t bytes)
{
	return bytes <= DEVICE_BYTES - bytes_in_use[current_device()] ? std::make_shared<Charge>(bytes) : nullptr;
}

Charge::Charge(size_t bytes) : bytes(bytes)
{
	bytes_in_use[device] += bytes;
}

Charge::~Charge()
{
	bytes_in_use[device] -= bytes;
}

CUresult api::MemGetInfo(size_t *free, size_t *total)
{
	*free = DEVICE_BYTES - bytes_in_use[current_device()];
	*total = DEVICE_BYTES;
	return CUDA_SUCCESS;
}

std::shared_ptr<Reservation> Reservation::make(size_t size, size_t alignment)
{
	size_t total;

	if (__builtin_add_overflow(size, alignment + page_size(), &total))
		return nullptr;
	void *mapping = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (mapping == MAP_FAILED)
		return nullptr;
	uintptr_t begin = round_up(reinterpret_cast<uintptr_t>(mapping) + 1, alignment);
	return std::make_shared<Reservation>(mapping, total, Range{ begin, size });
}

Reservation::Reservation(void *mapping, size_t mapping_size, Range usable)
    : usable(usable), mapping(mapping), mapping_size(mapping_size)
{
}

Reservation::~Reservation()
{
	munmap(mapping, mapping_size);
}

std::map<uintptr_t, Region> &regions()
{
	return the<std::map<uintptr_t, Region>>();
}

static Region *last_region_from(uintptr_t address)
{
	auto above = regions().upper_bound(address);
	return above == regions().begin() ? nullptr : &std::prev(above)->second;
}

Region *find_region(uintptr_t address, size_t bytes)
{
	Region *region = last_region_from(address);
	return region && region->range.holds(address, bytes) ? region : nullptr;
}

Region *find_accessible(uintptr_t address, size_t bytes)
{
	Region *region = find_region(address, bytes);
	return region && region->accessible ? region : nullptr;
}

Region *find_base(uintptr_t address, Region::Kind kind)
{
	Region *region = find_region(address);
	return region && region->range.begin == address && region->kind == kind ? region : nullptr;
}

bool overlaps_region(uintptr_t address, size_t bytes)
{
	const Region *region = last_region_from(address + bytes - 1);
	return region && region->range.begin + region->range.size > address;
}

void add_region(Region region)
{
	uintptr_t base = region.range.begin;
	regions().emplace(base, std::move(region));
}

void remove_region(uintptr_t base)
{
	auto still_mapped = regions().extract(base);
	wait_for_running_operation();
}

CUresult free_region(uintptr_t base, Region::Kind kind)
{
	if (!find_base(base, kind))
		return CUDA_ERROR_INVALID_VALUE;
	if (CUresult result = wait_for_all_streams())
		return result;
	if (Region *region = find_base(base, kind); region && --region->opens == 0)
		remove_region(base);
	return CUDA_SUCCESS;
}

/* VMM mappings belong to the process, not to a context. */
void reset_memory()
{
	for (auto at = regions().begin(); at != regions().end();)
		at = at->second.kind == Region::VMM ? std::next(at) : regions().erase(at);
}

std::vector<Range> accessible_ranges(CUdevice device)
{
	std::vector<Range> ranges;

	for (const auto &[base, region] : regions())
		if (region.accessible && region.device == device)
			ranges.push_back(region.range);
	return ranges;
}

CUresult reach(AddressSpace &memory, uintptr_t address, size_t bytes)
{
	if (memory.reach(address, bytes))
		return CUDA_SUCCESS;
	fprintf(stderr, "gpusim: %zu bytes at %#" PRIxPTR " were unmapped while a stream needed them\n", bytes,
		address);
	return CUDA_ERROR_ILLEGAL_ADDRESS;
}

CUresult reach_to_write(AddressSpace &memory, uintptr_t address, size_t bytes)
{
	const std::optional<Range> range = memory.reach(address, bytes);

	if (!range || range->writable)
		return reach(memory, address, bytes);
	fprintf(stderr, "gpusim: a stream wrote to read-only memory at %#" PRIxPTR "\n", address);
	return CUDA_ERROR_ILLEGAL_ADDRESS;
}

} // namespace gpusim
