/* The table of all memory that the driver knows. */
#pragma once

#include "tests/gpusim/driver/driver.h"

namespace gpusim
{

/* Counts against the device's memory for as long as it lives. */
class Charge
{
      public:
	/* Returns null if the device is full. */
	static std::shared_ptr<Charge> take(size_t bytes);

	explicit Charge(size_t bytes);
	Charge(const Charge &) = delete;
	~Charge();

	const size_t bytes;
	const CUdevice device = current_device();
};

/* Addresses with an inaccessible page on either side. Whatever is mapped into them goes with them. */
class Reservation
{
      public:
	static std::shared_ptr<Reservation> make(size_t size, size_t alignment);

	Reservation(void *mapping, size_t mapping_size, Range usable);
	Reservation(const Reservation &) = delete;
	~Reservation();

	const Range usable;

      private:
	void *mapping;
	size_t mapping_size;
};

struct Region {
	enum Kind {
		ALLOCATED,
		IMPORTED,
		VMM,
		PINNED,
		REGISTERED
	} kind;
	Range range;
	std::shared_ptr<Reservation> reservation = nullptr;
	std::shared_ptr<Charge> charge = nullptr;
	bool accessible = true;		    /* VMM: not before cuMemSetAccess */
	Fd file{};			    /* ALLOCATED: what importers open */
	Ticket ticket = {};		    /* ALLOCATED and IMPORTED */
	unsigned opens = 1;		    /* IMPORTED */
	CUdevice device = current_device(); /* the only one whose kernels reach it */
};

std::map<uintptr_t, Region> &regions();

/* Each returns null if there is no such region. */
Region *find_region(uintptr_t address, size_t bytes = 1);
Region *find_accessible(uintptr_t address, size_t bytes);
Region *find_base(uintptr_t address, Region::Kind kind);

bool overlaps_region(uintptr_t address, size_t bytes);
void add_region(Region region);
/* Returns once the device has stopped using it. */
void remove_region(uintptr_t base);
/* As the driver's calls that free memory do, waits for all queued work first. */
CUresult free_region(uintptr_t base, Region::Kind kind);

std::vector<Range> accessible_ranges(CUdevice device);

/* For the device thread: the memory of a queued operation may have been unmapped since. */
CUresult reach(AddressSpace &memory, uintptr_t address, size_t bytes);
/* As reach(), and a mapping that is read-only faults. */
CUresult reach_to_write(AddressSpace &memory, uintptr_t address, size_t bytes);

} // namespace gpusim
