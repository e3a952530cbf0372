/* The memory that the device may touch during one kernel or copy.
 *
 * Device memory is mapped PROT_NONE, so that the host faults on it. A piece is revealed when the device first touches
 * it and hidden again when that kernel or copy ends. This needs neither protection keys nor a second process, and never
 * accuses a correct program; it overlooks a host access only while the device is using that same piece. */
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <vector>

namespace gpusim
{

struct Range {
	uintptr_t begin = 0;
	size_t size = 0;
	bool hidden = false;
	bool writable = true;

	bool holds(uintptr_t address, size_t bytes) const
	{
		return bytes <= size && address - begin <= size - bytes;
	}
};

class AddressSpace
{
      public:
	/* mprotect() takes time for every page, and a kernel often touches little of a large allocation. */
	static constexpr size_t PIECE_BYTES = 256 << 10;

	explicit AddressSpace(std::vector<Range> disjoint_ranges);
	AddressSpace(const AddressSpace &) = delete;
	~AddressSpace();

	/* If one range holds all these bytes, makes a part of it around them accessible and returns that part. */
	std::optional<Range> reach(uintptr_t address, size_t bytes);

	/* Returns whether the address is in a piece that was hidden until now. */
	bool reveal(uintptr_t address);

      private:
	std::vector<Range> ranges;
	std::set<std::pair<uintptr_t, size_t>> revealed;
};

constexpr size_t round_up(size_t n, size_t unit)
{
	return (n + unit - 1) / unit * unit;
}

size_t page_size();

} // namespace gpusim
