#include "tests/gpusim/emulator/memory.h"

#include <cinttypes>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "tests/gpusim/emulator/device.h"

/* The linker's bounds of this image, which holds a kernel's parameter and constant tables. */
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

namespace gpusim
{
namespace
{

/* Not zero, as on the hardware, so that an offset is never mistaken for an address. */
constexpr uint32_t SHARED_ORIGIN = 1024;
/* How far outside shared memory an access is still reported as meant for it. */
constexpr size_t SHARED_MARGIN = 256 << 10;
constexpr size_t RECENT_RANGES = 64, RECENT_GRAIN = 4096;

struct Copy {
	const void *source; /* null for zeros */
	uint32_t offset, bytes;
	unsigned group;
};

struct CopyQueue {
	std::vector<Copy> copies;
	unsigned committed;
};

/* The last two launches that read and that wrote a run of global memory, by the parity of their numbers. Runs that
 * collide in the table forget each other. */
struct Footprint {
	uintptr_t run;
	uint32_t read[2], written[2];
};

constexpr size_t FOOTPRINTS = 1 << 14, FOOTPRINT_BYTES = 128;
Footprint footprints[FOOTPRINTS];
uint32_t launch_number = 1;

alignas(SHARED_ORIGIN) uint8_t shared_window[SHARED_MARGIN + MAX_SHARED_BYTES + SHARED_MARGIN];
size_t shared_size;
AddressSpace *global_memory;
Range recent[RECENT_RANGES];
/* Never destroyed: a process may exit while a kernel runs. */
CopyQueue *const queues = new CopyQueue[MAX_THREADS];
PerBlock own_queues(queues, MAX_THREADS), own_shared(shared_window + SHARED_MARGIN, MAX_SHARED_BYTES);

const char *name_of(Access access)
{
	return access == Access::READ ? "read" : "write";
}

inline void check_shared_bounds(size_t offset, size_t bytes)
{
	if (!Range{ 0, shared_size }.holds(offset, bytes))
		fail(Fault::OUT_OF_BOUNDS, "%zu bytes at offset %td are outside the %zu of shared memory", bytes,
		     static_cast<ptrdiff_t>(offset), shared_size);
}

inline size_t chunk_offset(uint32_t shared)
{
	return shared_offset(shared, CHUNK_BYTES);
}

void land(const Copy &copy)
{
	static const uint8_t zeros[CHUNK_BYTES] = {};

	memcpy(shared_base() + copy.offset, copy.source ? copy.source : zeros, copy.bytes);
}

/* A thread that runs ahead of its turn must not conflict with the launch before. */
inline void check_turn(uintptr_t address, Access access)
{
	const uintptr_t run = address / FOOTPRINT_BYTES;
	const Warp &warp = block.warps[this_warp()];
	const uint32_t before = launch_number - 1;
	Footprint &footprint = footprints[run % FOOTPRINTS];

	if (footprint.run != run)
		footprint = { run, {}, {} };
	(access == Access::READ ? footprint.read : footprint.written)[launch_number % 2] = launch_number;
	if (!((warp.early & warp.ahead) >> this_lane() & 1))
		return require_turn();
	if (footprint.written[before % 2] == before || (access != Access::READ && footprint.read[before % 2] == before))
		fail(Fault::RACE, "a %s at %#" PRIxPTR " runs ahead, but conflicts with the kernel before",
		     name_of(access), address);
}

inline void check_range(uintptr_t address, size_t bytes, Access access)
{
	Range &range = recent[address / RECENT_GRAIN % RECENT_RANGES];

	if (!range.holds(address, bytes)) {
		std::optional<Range> found = global_memory->reach(address, bytes);
		if (!found)
			fail(Fault::OUT_OF_BOUNDS, "%s of %zu bytes at %#" PRIxPTR ", which no allocation holds",
			     name_of(access), bytes, address);
		range = *found;
	}
	if (access != Access::READ && !range.writable)
		fail(Fault::OUT_OF_BOUNDS, "write to read-only memory at %#" PRIxPTR, address);
}

inline void check_global(uintptr_t address, size_t bytes, Access access)
{
	check_turn(address, access);
	check_range(address, bytes, access);
}

void check_off_stack(uintptr_t address, size_t bytes, Access access)
{
	if (address - reinterpret_cast<uintptr_t>(shared_window) < sizeof shared_window) {
		size_t offset = address - reinterpret_cast<uintptr_t>(shared_base());
		check_shared_bounds(offset, bytes);
		return race_check(offset, bytes, access);
	}
	if (access == Access::READ && address >= reinterpret_cast<uintptr_t>(__ehdr_start) &&
	    address < reinterpret_cast<uintptr_t>(_end))
		return;
	check_global(address, bytes, access);
}

inline void check(const void *pointer, size_t bytes, Access access)
{
	auto address = reinterpret_cast<uintptr_t>(pointer);

	if (address - fiber_stacks.begin >= fiber_stacks.size && bytes && in_kernel())
		check_off_stack(address, bytes, access);
}

struct sigaction programs_handler;

/* GCC does not instrument the loads that copy a struct into a call's argument, so a kernel can touch a hidden piece
 * unannounced. The access is repeated when this returns: in the revealed piece, or under the program's own handler. */
void on_segfault(int, siginfo_t *info, void *)
{
	const auto address = reinterpret_cast<uintptr_t>(info->si_addr);

	if (!in_kernel()) {
		sigaction(SIGSEGV, &programs_handler, nullptr);
		if (info->si_code <= 0) /* It was sent, so there is no access to repeat. */
			raise(SIGSEGV);
	} else if (!global_memory->reveal(address)) {
		fail(Fault::OUT_OF_BOUNDS, "an access to %#" PRIxPTR " faulted", address);
	}
}

/* The handler runs on the kernel's stack, which is how in_kernel() knows it, and fail() does not return to it. */
void catch_segfaults()
{
	struct sigaction action = {};

	action.sa_sigaction = on_segfault;
	action.sa_flags = SA_SIGINFO | SA_NODEFER;
	sigaction(SIGSEGV, &action, &programs_handler);
}

} // namespace

void memory_begin(AddressSpace &global, size_t shared_bytes)
{
	if (!global_memory)
		catch_segfaults();
	global_memory = &global;
	launch_number++;
	shared_size = shared_bytes;
	std::fill_n(recent, RECENT_RANGES, Range{});
}

uint8_t *shared_base()
{
	return shared_window + SHARED_MARGIN;
}

uint32_t shared_address_of(const void *pointer)
{
	return reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(shared_base()) + SHARED_ORIGIN;
}

size_t shared_offset(uint32_t shared, size_t bytes)
{
	size_t offset = size_t{ shared } - SHARED_ORIGIN;

	check_shared_bounds(offset, bytes);
	if (offset & (bytes - 1))
		fail(Fault::MISALIGNED, "shared offset %zu is not aligned to %zu", offset, bytes);
	return offset;
}

const uint8_t *read_shared_chunk(uint32_t shared)
{
	size_t offset = chunk_offset(shared);

	race_check(offset, CHUNK_BYTES, Access::READ);
	return shared_base() + offset;
}

void begin_atomic(void *address, size_t bytes)
{
	if (block.schedule == Schedule::SHUFFLED)
		offer_turn();
	offer_turn_to_block();
	if (reinterpret_cast<uintptr_t>(address) % bytes)
		fail(Fault::MISALIGNED, "atomic at %p is not aligned to %zu", address, bytes);
	check(address, bytes, Access::ATOMIC);
}

void check_read(const void *address, size_t bytes)
{
	check(address, bytes, Access::READ);
}

void *checked_copy(void *to, const void *from, size_t bytes)
{
	check(from, bytes, Access::READ);
	check(to, bytes, Access::WRITE);
	return memcpy(to, from, bytes);
}

void *checked_fill(void *to, int value, size_t bytes)
{
	check(to, bytes, Access::WRITE);
	return memset(to, value, bytes);
}

void async_reset()
{
	queues[this_thread()].copies.clear();
	queues[this_thread()].committed = 0;
}

/* A copy lands as late as it may: at the wait that covers it. */
void async_copy(uint32_t shared, const void *global, uint32_t bytes)
{
	size_t offset = chunk_offset(shared);
	auto source = reinterpret_cast<uintptr_t>(global);

	if (bytes != 0 && bytes != CHUNK_BYTES)
		fail(Fault::UNSUPPORTED, "cp.async of %u bytes", bytes);
	if (source % CHUNK_BYTES)
		fail(Fault::MISALIGNED, "cp.async source %p is not aligned to %zu", global, CHUNK_BYTES);
	if (bytes)
		check_global(source, bytes, Access::READ);
	race_copy_started(offset, CHUNK_BYTES);

	CopyQueue &queue = queues[this_thread()];
	queue.copies.push_back(
		{ bytes ? global : nullptr, static_cast<uint32_t>(offset), CHUNK_BYTES, queue.committed });
}

void async_copy_word(uint32_t shared, const void *global)
{
	constexpr uint32_t BYTES = sizeof(uint32_t);
	const size_t offset = shared_offset(shared, BYTES);
	CopyQueue &queue = queues[this_thread()];

	if (reinterpret_cast<uintptr_t>(global) % BYTES)
		fail(Fault::MISALIGNED, "cp.async source %p is not aligned to %u", global, BYTES);
	check_global(reinterpret_cast<uintptr_t>(global), BYTES, Access::READ);
	race_copy_started(offset, BYTES);
	queue.copies.push_back({ global, static_cast<uint32_t>(offset), BYTES, queue.committed });
}

void async_commit()
{
	queues[this_thread()].committed++;
}

void async_wait(unsigned pending_groups)
{
	CopyQueue &queue = queues[this_thread()];
	auto copy = queue.copies.begin();

	for (; copy != queue.copies.end() && copy->group + pending_groups < queue.committed; ++copy) {
		land(*copy);
		race_copy_finished(copy->offset, copy->bytes);
	}
	queue.copies.erase(queue.copies.begin(), copy);
}

void async_finish_all(Event event)
{
	for (const Copy &copy : queues[this_thread()].copies) {
		land(copy);
		order_finish_copy(copy.offset, event);
	}
	queues[this_thread()].copies.clear();
}

void prefetch_line(const void *global)
{
	check_range(reinterpret_cast<uintptr_t>(global), 1, Access::READ);
}

void prefetch_to_l2(const void *global, uint32_t bytes)
{
	auto source = reinterpret_cast<uintptr_t>(global);

	if (source % CHUNK_BYTES || bytes % CHUNK_BYTES || !bytes)
		fail(Fault::MISALIGNED, "a bulk copy of %u bytes from %p is not aligned to %zu", bytes, global,
		     CHUNK_BYTES);
	check_global(source, bytes, Access::READ);
}

void bulk_move(uint32_t shared, const void *global, uint32_t bytes, Event event)
{
	size_t offset = chunk_offset(shared);

	prefetch_to_l2(global, bytes);
	check_shared_bounds(offset, bytes);
	order_access(offset, bytes, Access::WRITE, event, true);
	memcpy(shared_base() + offset, global, bytes);
}

/* Kernels are compiled with -fsanitize=thread,alignment and linked with these instead of the sanitizers' runtimes. */
extern "C" {

#define ACCESS_HOOKS(bytes)                                                                                            \
	void __tsan_read##bytes(const void *p)                                                                         \
	{                                                                                                              \
		check(p, bytes, Access::READ);                                                                         \
	}                                                                                                              \
	void __tsan_write##bytes(const void *p)                                                                        \
	{                                                                                                              \
		check(p, bytes, Access::WRITE);                                                                        \
	}                                                                                                              \
	void __tsan_unaligned_read##bytes(const void *p) __attribute__((alias("__tsan_read" #bytes)));                 \
	void __tsan_unaligned_write##bytes(const void *p) __attribute__((alias("__tsan_write" #bytes)));

ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)

void __tsan_read_range(const void *p, size_t bytes)
{
	check(p, bytes, Access::READ);
}

void __tsan_write_range(const void *p, size_t bytes)
{
	check(p, bytes, Access::WRITE);
}

void __tsan_init()
{
}

void __tsan_func_entry(void *)
{
}

void __tsan_func_exit()
{
}

struct TypeMismatch {
	const char *file;
	uint32_t line, column;
	const void *type;
	uint8_t log2_alignment;
};

/* In a build with all of UBSan this also gets the null pointers and short objects, from anywhere in the image. */
void __ubsan_handle_type_mismatch_v1(const TypeMismatch *site, const void *pointer)
{
	size_t alignment = size_t{ 1 } << site->log2_alignment;

	if (!in_kernel()) {
		fprintf(stderr, "%s:%u: runtime error: bad pointer %p\n", site->file, site->line, pointer);
		abort();
	}
	if (reinterpret_cast<uintptr_t>(pointer) % alignment)
		fail(Fault::MISALIGNED, "%s:%u: %p is not aligned to %zu", site->file, site->line, pointer, alignment);
	fail(Fault::OUT_OF_BOUNDS, "%s:%u: %p points to no such object", site->file, site->line, pointer);
}

void __ubsan_handle_type_mismatch_v1_abort(const TypeMismatch *site, const void *pointer)
	__attribute__((alias("__ubsan_handle_type_mismatch_v1")));
}

} // namespace gpusim
