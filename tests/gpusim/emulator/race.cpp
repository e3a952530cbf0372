#include "tests/gpusim/emulator/race.h"

#include <algorithm>
#include <utility>

#include "tests/gpusim/emulator/order.h"

namespace gpusim
{
namespace
{

/* The latest accesses of one kind, packed as time, scope and thread. Several that nothing orders share one stamp,
 * whose scope says how far apart their threads are. */
using Stamp = uint64_t;

enum Scope : Stamp {
	ONE_THREAD = 0,
	ONE_WARP = 1 << 10,
	MANY_WARPS = 1 << 11
};
constexpr Stamp THREAD_BITS = MAX_THREADS - 1, WARP_BITS = THREAD_BITS & ~Stamp{ WARP_SIZE - 1 };
constexpr unsigned TIME_SHIFT = 12;
constexpr Stamp IN_FLIGHT = ~Stamp{ 0 } << TIME_SHIFT | MANY_WARPS;

struct History {
	Stamp read, write, atomic;
};

/* A chunk has one history until something touches just a part of it. Then each of its words has one, and so on down to
 * bytes. */
struct Cell {
	History history;
	bool split;
};

constexpr size_t PARTS = 4;

template <size_t SIZE>
Cell cells[MAX_SHARED_BYTES / SIZE];

size_t touched_bytes; /* none beyond these has a history */

inline Stamp now()
{
	return block.clock << TIME_SHIFT | this_thread();
}

inline bool same_warp(Stamp stamp)
{
	return !((stamp ^ this_thread()) & (WARP_BITS | MANY_WARPS));
}

inline bool happened_before(Stamp stamp)
{
	uint64_t time = stamp >> TIME_SHIFT;

	if (time < block.synced_at)
		return true;
	if (!same_warp(stamp))
		return false;
	return time < block.warps[this_warp()].synced_at || (stamp & (THREAD_BITS | ONE_WARP)) == this_thread();
}

inline void join(Stamp &stamp)
{
	stamp = now() | (happened_before(stamp) ? ONE_THREAD : same_warp(stamp) ? ONE_WARP : MANY_WARPS);
}

inline void require_order(Stamp earlier, const char *kind, size_t offset)
{
	if (happened_before(earlier))
		return;
	if (earlier == IN_FLIGHT)
		fail(Fault::RACE, "race on shared byte %zu: a cp.async to it has not been waited for", offset);
	fail(Fault::RACE, "race on shared byte %zu: no barrier since %s by thread %u%s", offset, kind,
	     unsigned(earlier & THREAD_BITS), earlier & (ONE_WARP | MANY_WARPS) ? " and others" : "");
}

__attribute__((always_inline)) inline void record(History &history, Access access, size_t offset)
{
	require_order(history.write, "a write", offset);
	if (access != Access::READ)
		require_order(history.read, "a read", offset);
	if (access != Access::ATOMIC)
		require_order(history.atomic, "an atomic", offset);

	if (access == Access::WRITE)
		history.write = now();
	else
		join(access == Access::READ ? history.read : history.atomic);
}

template <size_t SIZE>
inline void record_range(size_t begin, size_t end, Access access)
{
	for (size_t start = begin - begin % SIZE; start < end; start += SIZE) {
		Cell &cell = cells<SIZE>[start / SIZE];
		const bool whole = begin <= start && start + SIZE <= end;

		if (whole && !cell.split) {
			record(cell.history, access, start);
		} else if constexpr (SIZE > 1) {
			if (!std::exchange(cell.split, true))
				std::fill_n(
					&cells<SIZE / PARTS>[start / SIZE * PARTS], PARTS,
					Cell { cell.history, false });
			record_range<SIZE / PARTS>(std::max(begin, start), std::min(end, start + SIZE), access);
			if (whole && access == Access::WRITE)
				cell = { { 0, now(), 0 }, false };
		}
	}
}

} // namespace

void race_reset()
{
	std::fill_n(cells<CHUNK_BYTES>, (std::exchange(touched_bytes, 0) + CHUNK_BYTES - 1) / CHUNK_BYTES, Cell{});
}

void race_check(size_t offset, size_t bytes, Access access)
{
	Cell &chunk = cells<CHUNK_BYTES>[offset / CHUNK_BYTES];

	if (block.in_groups)
		return order_access(offset, bytes, access, order_now(), false);
	touched_bytes = std::max(touched_bytes, offset + bytes);
	if (bytes == CHUNK_BYTES && offset % CHUNK_BYTES == 0 && !chunk.split)
		return record(chunk.history, access, offset);
	record_range<CHUNK_BYTES>(offset, offset + bytes, access);
}

/* The copy's own write has given its target a cell of that size. */
static Stamp &write_of(size_t offset, size_t bytes)
{
	return (bytes == CHUNK_BYTES ? cells<CHUNK_BYTES> : cells<CHUNK_BYTES / PARTS>)[offset / bytes].history.write;
}

void race_copy_started(size_t offset, size_t bytes)
{
	if (block.in_groups)
		return order_access(offset, bytes, Access::WRITE, { this_thread(), UNFINISHED }, false);
	race_check(offset, bytes, Access::WRITE);
	write_of(offset, bytes) = IN_FLIGHT;
}

void race_copy_finished(size_t offset, size_t bytes)
{
	if (block.in_groups)
		return order_finish_copy(offset, order_now());
	write_of(offset, bytes) = now();
}

} // namespace gpusim
