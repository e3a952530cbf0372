#include "tests/gpusim/emulator/address_space.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <sys/mman.h>
#include <unistd.h>

namespace gpusim
{

size_t page_size()
{
	return sysconf(_SC_PAGESIZE);
}

static void protect(const Range &range, int protection)
{
	size_t slack = range.begin % page_size();

	if (mprotect(reinterpret_cast<void *>(range.begin - slack), range.size + slack, protection) < 0) {
		perror("gpusim: mprotect");
		abort();
	}
}

AddressSpace::AddressSpace(std::vector<Range> disjoint_ranges) : ranges(std::move(disjoint_ranges))
{
	std::sort(ranges.begin(), ranges.end(), [](const Range &a, const Range &b) { return a.begin < b.begin; });
}

AddressSpace::~AddressSpace()
{
	for (const auto &[begin, size] : revealed)
		protect({ begin, size }, PROT_NONE);
}

std::optional<Range> AddressSpace::reach(uintptr_t address, size_t bytes)
{
	auto above = std::upper_bound(ranges.begin(), ranges.end(), address,
				      [](uintptr_t a, const Range &range) { return a < range.begin; });
	if (above == ranges.begin() || !above[-1].holds(address, bytes))
		return std::nullopt;

	Range part = above[-1];
	if (part.hidden) {
		uintptr_t end = std::min(part.begin + part.size, round_up(address + bytes, PIECE_BYTES));
		part.begin = std::max(part.begin, address - address % PIECE_BYTES);
		part.size = end - part.begin;
		if (revealed.emplace(part.begin, part.size).second)
			protect(part, PROT_READ | PROT_WRITE);
	}
	return part;
}

bool AddressSpace::reveal(uintptr_t address)
{
	const size_t before = revealed.size();

	return reach(address, 1) && revealed.size() > before;
}

} // namespace gpusim
