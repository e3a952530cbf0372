#include "tests/gpusim/emulator/block.h"

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <execinfo.h>
#include <numeric>
#include <sstream>
#include <utility>

#include "tests/gpusim/emulator/device.h"
#include "tests/gpusim/emulator/memory.h"

extern "C" {
uint3 gpusim_thread_index, gpusim_block_index, gpusim_block_size, gpusim_grid_size;
}

namespace gpusim
{

constexpr size_t MAX_REPORT_BYTES = 512;
constexpr int MAX_REPORT_FRAMES = 8;

Block block;
bool refilled;

static const Kernel *kernels;
static const Kernel *running;
static void *launcher;
static unsigned first_stack; /* of the running block */
static unsigned stalls;	     /* how often in a row a block has given way because it could only poll */
static PerBlock own_block(&block), own_thread(&gpusim_thread_index), own_index(&gpusim_block_index);
alignas(64) static uint8_t parameter[MAX_PARAMETER_BYTES];

static struct {
	Fault fault;
	char text[MAX_REPORT_BYTES];
	void *frames[MAX_REPORT_FRAMES];
	int n_frames;
} failure;

Kernel::Kernel(const char *name, void (*run)(const void *), size_t parameter_size, unsigned max_threads) noexcept
    : name(name), run(run), parameter_size(parameter_size), max_threads(max_threads), next(kernels)
{
	kernels = this;
}

const Kernel *find_kernel(const char *name)
{
	const Kernel *kernel = kernels;

	while (kernel && strcmp(kernel->name, name) != 0)
		kernel = kernel->next;
	return kernel;
}

[[noreturn]] static void leave_block()
{
	gpusim_fiber_switch(&block.contexts[this_thread()], launcher);
	abort();
}

void fail(Fault fault, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vsnprintf(failure.text, sizeof failure.text, format, args);
	va_end(args);
	failure.fault = fault;
	failure.n_frames = backtrace(failure.frames, MAX_REPORT_FRAMES);
	leave_block();
}

/* Nothing can run. __syncthreads alone cannot wait for ever, so some warp is short of lanes, or a group of arrivals. */
[[noreturn]] static void fail_deadlocked()
{
	unsigned w = 0;

	while (w + 1 < block.n_warps && !block.warps[w].meeting.arrived)
		w++;
	const Warp &warp = block.warps[w];
	if (block.in_groups && !warp.meeting.arrived)
		fail(Fault::DEADLOCK, "deadlock: %u threads wait at an mbarrier or a named barrier",
		     block.n_alive - block.barrier.arrived);
	unsigned alive = __builtin_popcount(warp.alive);
	fail(Fault::DEADLOCK,
	     "deadlock: %u lanes of warp %u wait at %s on line %d; %u are at __syncthreads and %u gone",
	     warp.meeting.arrived, w, warp.meeting.instruction, warp.meeting.line, alive - warp.meeting.arrived,
	     WARP_SIZE - alive);
}

static unsigned preferred_warp()
{
	switch (block.schedule) {
	case Schedule::FIRST_AHEAD:
		return 0;
	case Schedule::LAST_AHEAD:
		return block.n_warps - 1;
	default:
		return block.random.below(block.n_warps);
	}
}

static void wake_pollers()
{
	for (unsigned w = 0; w < block.n_warps; w++)
		block.warps[w].ready |= std::exchange(block.warps[w].polling, 0);
}

static void give_way()
{
	gpusim_fiber_switch(&block.contexts[this_thread()], launcher);
	wake_pollers();
}

void offer_turn_to_block()
{
	if (block.in_groups && block.random.below(2)) {
		stalls = 0;
		give_way();
	}
}

void count_up(uint32_t *counter)
{
	order_begin();
	begin_atomic(counter, sizeof *counter);
	++*counter;
	stalls = 0;
	wake_pollers();
	offer_turn_to_block();
}

void await_count(const uint32_t *counter, uint32_t count)
{
	order_begin();
	check_read(counter, sizeof *counter);
	while (*counter < count) {
		block.warps[this_warp()].polling |= 1U << this_lane();
		suspend();
	}
}

void await_turn()
{
	block.warps[this_warp()].early &= ~(1U << this_lane());
}

void run_ahead()
{
	block.warps[this_warp()].ahead |= 1U << this_lane();
}

static std::optional<unsigned> ready_thread()
{
	unsigned step = block.schedule == Schedule::LAST_AHEAD ? block.n_warps - 1 : 1;

	for (unsigned i = 0, w = preferred_warp(); i < block.n_warps; i++, w = (w + step) % block.n_warps) {
		uint32_t ready = block.warps[w].ready;
		if (!ready)
			continue;
		uint32_t later = ready & ALL_LANES << block.random.below(WARP_SIZE);
		return w * WARP_SIZE + __builtin_ctz(later ? later : ready);
	}
	return std::nullopt;
}

unsigned pick_thread()
{
	for (;;) {
		if (std::optional<unsigned> thread = ready_thread())
			return *thread;
		if (std::none_of(block.warps, block.warps + block.n_warps, [](const Warp &w) { return w.polling; }))
			fail_deadlocked();
		if (++stalls > 2)
			fail(Fault::DEADLOCK, "deadlock: no running block raises a counter that this one waits for");
		give_way();
	}
}

void offer_turn()
{
	block.warps[this_warp()].ready |= 1U << this_lane();
	switch_to(pick_thread());
}

static void release_barrier()
{
	block.barrier.arrived = 0;
	block.synced_at = ++block.clock;
	if (block.in_groups)
		order_meet(0, block.n_warps * WARP_SIZE);
	for (unsigned w = 0; w < block.n_warps; w++)
		block.warps[w].ready = block.warps[w].alive;
}

void sync_block(int line)
{
	if (arrive(block.barrier, "__syncthreads", line) < block.n_alive)
		return suspend();
	release_barrier();
	switch_to(pick_thread());
}

static void thread_main()
{
	async_reset();
	running->run(parameter);
	require_turn();

	/* As on the hardware, a barrier does not wait for threads that have returned. */
	block.warps[this_warp()].alive &= ~(1U << this_lane());
	if (--block.n_alive == 0)
		leave_block();
	if (block.barrier.arrived == block.n_alive)
		release_barrier();
	suspend();
	abort();
}

/* Returns when the block ends or gives way. */
static void run_block(const Launch &launch)
{
	block.n_alive = launch.threads;
	block.n_warps = (launch.threads + WARP_SIZE - 1) / WARP_SIZE;
	block.in_groups = false;
	block.lanes_descend = block.random.below(2);
	block.schedule = launch.schedule;
	if (launch.schedule == Schedule::MIXED)
		block.schedule = static_cast<Schedule>(block.random.below(static_cast<unsigned>(Schedule::MIXED)));

	std::fill_n(block.warps, block.n_warps, Warp{});
	for (unsigned t = 0; t < launch.threads; t++) {
		block.contexts[t] = fiber_create(first_stack + t, thread_main);
		block.warps[t / WARP_SIZE].early |= uint32_t{ launch.chained } << t % WARP_SIZE;
		block.warps[t / WARP_SIZE].alive |= 1U << t % WARP_SIZE;
	}
	release_barrier();
	memset(shared_base(), POISON, launch.shared_bytes);
	race_reset();
	barriers_reset();
	wgmma_reset();

	gpusim_thread_index.x = pick_thread();
	block.warps[this_warp()].ready &= ~(1U << this_lane());
	gpusim_fiber_switch(&launcher, block.contexts[this_thread()]);
}

static std::string describe_failure()
{
	std::ostringstream report;

	report << running->name << ", block (" << gpusim_block_index.x << ", " << gpusim_block_index.y << ", "
	       << gpusim_block_index.z << "), thread " << this_thread() << ": " << failure.text;

	Dl_info image;
	if (!dladdr(&failure, &image))
		return report.str();
	report << "\n  to see where: addr2line -Cfipe " << image.dli_fname << std::hex << std::showbase;
	for (int i = 1; i < failure.n_frames && failure.frames[i]; i++)
		report << ' ' << static_cast<char *>(failure.frames[i]) - static_cast<char *>(image.dli_fbase) - 1;
	return report.str();
}

bool within_limits(const Launch &launch)
{
	auto in = [](unsigned n, unsigned max) { return n >= 1 && n <= max; };

	return in(launch.grid.x, MAX_GRID_X) && in(launch.grid.y, MAX_GRID_YZ) && in(launch.grid.z, MAX_GRID_YZ) &&
	       in(launch.threads, std::min(MAX_THREADS, launch.kernel->max_threads)) &&
	       launch.shared_bytes <= MAX_SHARED_BYTES && launch.kernel->parameter_size <= MAX_PARAMETER_BYTES;
}

static void swap_blocks()
{
	const Random random = block.random;
	const uint64_t clock = block.clock;

	PerBlock::swap_all();
	block.random = random;
	block.clock = clock;
	first_stack ^= MAX_THREADS / 2;
}

/* Two blocks may be under way at once, or by chance only one: a kernel must not count on more. */
template <class StartNext>
static void run_blocks(const Launch &launch, uint64_t unstarted, StartNext start_next)
{
	const bool pairs = launch.threads <= MAX_THREADS / 2 && block.random.below(4);
	bool other = false;

	block.n_alive = first_stack = stalls = 0;
	while (failure.fault == Fault::NONE && (block.n_alive || other || unstarted)) {
		if (!block.n_alive)
			stalls = 0;
		if (block.n_alive ? other || (pairs && unstarted) : !unstarted) {
			const bool resident = block.n_alive;

			swap_blocks();
			if (!std::exchange(other, resident))
				block.n_alive = 0;
		}
		if (block.n_alive) {
			gpusim_fiber_switch(&launcher, block.contexts[this_thread()]);
		} else {
			unstarted--;
			start_next();
		}
	}
}

Outcome run(const Launch &launch, AddressSpace &memory)
{
	if (!within_limits(launch))
		return { Fault::UNSUPPORTED, std::string(launch.kernel->name) + ": the launch exceeds the limits" };

	const dim3 grid = launch.grid;
	running = launch.kernel;
	failure.fault = Fault::NONE;
	refilled = false;
	block.random = { launch.seed };
	gpusim_grid_size = grid;
	gpusim_block_size = { launch.threads, 1, 1 };
	memcpy(parameter, launch.parameter, running->parameter_size);
	memory_begin(memory, launch.shared_bytes);

	/* Any stride that shares no factor with the count visits each block once, with no list to shuffle. */
	const uint64_t n_blocks = uint64_t{ grid.x } * grid.y * grid.z;
	uint64_t b = block.random.next() % n_blocks, stride = block.random.next() % n_blocks;
	while (std::gcd(stride, n_blocks) != 1)
		stride++;

	run_blocks(launch, n_blocks, [&] {
		b = (b + stride) % n_blocks;
		gpusim_block_index = { unsigned(b % grid.x), unsigned(b / grid.x % grid.y),
				       unsigned(b / grid.x / grid.y) };
		run_block(launch);
	});
	return { failure.fault, failure.fault == Fault::NONE ? "" : describe_failure(), refilled };
}

} // namespace gpusim
